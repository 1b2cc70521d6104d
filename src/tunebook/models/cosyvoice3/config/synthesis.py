"""The two settings that trade the quality of speech for time, in every command that speaks."""

from typing import TYPE_CHECKING, Annotated, Literal, get_args

from pydantic import Field

from tunebook.device.runtime import import_torch, resolve_precision
from tunebook.errors import UserError

if TYPE_CHECKING:
    import torch

FLOW_STEPS = 4
"""CosyVoice takes 10, which scores no better: see docs/proofs.md."""

FlowSteps = Annotated[int, Field(ge=1, le=100)]
Precision = Literal["auto", "fp32", "bf16", "int8"]


def synthesis_precision(wanted: str, device: "torch.device", flag: str = "--precision") -> str:
    """Resolve `auto`, and refuse a precision that the device lacks. There is no fp16, as the flow overflows in it."""
    if wanted not in get_args(Precision):
        raise UserError(f"{flag} must be one of {', '.join(get_args(Precision))}, not {wanted!r}")
    if device.type == "cpu":
        if wanted == "int8" and not import_torch().backends.mkldnn.is_available():
            raise UserError(f"{flag} int8 needs a build of torch with oneDNN: use fp32")
        return "fp32" if wanted == "auto" else wanted
    best = resolve_precision("auto", device)
    if wanted not in ("auto", "fp32", best):
        raise UserError(f"{flag} {wanted} does not run on this {device.type} device: use {best}")
    return best if wanted == "auto" else wanted
