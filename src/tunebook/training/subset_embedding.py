"""Training only the rows of an embedding table that the data uses.

Any other row never has a gradient. Its moments stay 0 and, without weight decay, no update rule moves it. So leaving
it out of the gradient, the optimizer and the ranks' traffic gives the very same model.
"""

import numpy as np
import torch
from torch import nn


class SubsetEmbedding(nn.Embedding):
    """Stands in for a table and looks up any of its ids, but `weight` holds only the rows that are trained."""

    frozen: torch.Tensor
    slots: torch.Tensor

    def __init__(self, table: nn.Embedding, ids: np.ndarray) -> None:
        # Plain attributes, so that they stay on the host in fp32 whatever an engine does to the module.
        whole = table.weight.detach()
        used = torch.from_numpy(np.setdiff1d(ids, [] if table.padding_idx is None else [table.padding_idx])).long()
        super().__init__(len(used), table.embedding_dim, _weight=whole[used])
        self._whole, self._used = whole, used
        self.frozen = nn.Buffer(whole, persistent=False)
        slots = torch.full((len(whole),), -1).index_copy_(0, used, torch.arange(len(used)))
        self.slots = nn.Buffer(slots, persistent=False)

    @property
    def whole_shape(self) -> torch.Size:
        return self._whole.shape

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        slots = self.slots[ids]
        trained = super().forward(slots.clamp(min=0))
        return torch.where(slots[..., None] < 0, self.frozen[ids].to(trained.dtype), trained)

    def widen(self, rows: torch.Tensor, is_weight: bool) -> torch.Tensor:
        """Expand the trained rows to the whole table, or to the whole of a moment."""
        whole = self._whole if is_weight else torch.zeros_like(self._whole)  # no lookup reads the rows written here
        return whole.index_copy_(0, self._used, rows.to(whole))

    def narrow(self, whole: torch.Tensor, is_weight: bool) -> torch.Tensor:
        """Take the trained rows from a whole table or moment. A table's other rows are loaded too, as an earlier part
        of the run may have decayed them."""
        if is_weight:
            self.frozen.copy_(self._whole.copy_(whole))
        return whole[self._used]


def subset_embeddings(model: nn.Module) -> dict[str, SubsetEmbedding]:
    """Find the model's subset embeddings, by the names of their weights."""
    return {f"{name}.weight": module for name, module in model.named_modules() if isinstance(module, SubsetEmbedding)}
