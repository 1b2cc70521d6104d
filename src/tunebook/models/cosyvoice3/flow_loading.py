"""A flow.pt with new weights, for `load_flow` to start from. Users import this module by its path."""

import math
from pathlib import Path

import numpy as np
import torch

from tunebook.models.cosyvoice3.constants import FLOW_WEIGHTS, LM_WEIGHTS
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.modeling.flow_network import MEL_BINS
from tunebook.models.cosyvoice3.modeling.loading import empty_flow
from tunebook.utils.files import atomic

_TYPICAL_LOG_MEL = -5.0


def write_random_flow(root: Path, seed: int = 0) -> None:
    """Write a flow.pt of the sizes that the folder describes, to train from scratch.

    Each block starts near the identity and the output near a typical mel. Near, since gates of exactly zero would
    leave adapters with no gradient."""
    rng = np.random.RandomState(seed)  # numpy promises that this stream never changes
    state = empty_flow(ModelFolder(root, root / LM_WEIGHTS)).state_dict()
    for name, like in sorted(state.items()):
        if not like.is_meta:
            continue
        if name.endswith("bias"):
            values = np.full(like.shape, _TYPICAL_LOG_MEL if "proj_out" in name else 0.0)
            if "attn_norm" in name:
                values.reshape(2, 3, -1)[:, 2] = 0.1  # the gates
        elif name == "input_embedding.weight":
            values = rng.normal(0, 0.5, like.shape)
        else:
            gain = 0.1 if "norm" in name or "proj_out" in name else 1
            values = rng.normal(0, gain / math.sqrt(like[0].numel()), like.shape)
            if "input_embed.proj" in name:
                values[:, : 2 * MEL_BINS] /= 3  # log-mel values are several times larger than the other inputs
        state[name] = torch.from_numpy(values.astype(np.float32))
    with atomic(root / FLOW_WEIGHTS) as temporary, temporary.open("wb") as file:
        torch.save(dict(state), file)
