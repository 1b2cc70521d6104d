"""The distribution that readings are drawn from, and the policy gradient under it."""

import math

import torch

_FIXED_POINT = 1 << 24


def nucleus(probabilities: torch.Tensor, top_k: int, top_p: float) -> tuple[torch.Tensor, torch.Tensor]:
    """List each row's `top_k` ids, likeliest first and the lower id first among equals. Also give their weights in a
    draw, which are 0 beyond `top_p`."""
    size = probabilities.shape[1]
    # Positive floats are in the order of their bits. `topk` alone breaks ties differently on each device.
    order = probabilities.view(torch.int32).long() * size - torch.arange(size, device=probabilities.device)
    ids = order.topk(min(top_k, size)).indices
    weights = probabilities.gather(1, ids)
    shares = (weights * _FIXED_POINT).long()  # CUDA has no deterministic cumulative sum of floats
    return ids, weights * (shares.cumsum(1) - shares < math.ceil(top_p * _FIXED_POINT))


def policy_loss(
    logits: torch.Tensor, drawn: torch.Tensor, advantages: torch.Tensor, top_k: int, top_p: float
) -> torch.Tensor:
    """Sum each drawn token's cross-entropy times its advantage, among the tokens that could have been drawn.

    Over the whole vocabulary the gradient would be that of another policy than the one that was scored."""
    with torch.no_grad():
        ids, weights = nucleus(logits.softmax(1), top_k, top_p)
        rivals = (weights > 0) & (ids != drawn[:, None])
    # The drawn token is always among them, though the sampler's rounding may have put the nucleus's edge elsewhere.
    own = logits.gather(1, drawn[:, None])
    total = torch.cat([own, logits.gather(1, ids).masked_fill(~rivals, -math.inf)], 1).logsumexp(1)
    return (advantages * (total - own[:, 0])).sum()
