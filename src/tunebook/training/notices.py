"""Library notices about how the libraries call each other. A user cannot act on them, so they are hidden by name."""

import logging
import warnings

_WARNINGS = (
    r"`torch.distributed.\w+` is deprecated",
    "`broadcast_buffers` is deprecated",
    "Slicing a flattened dim from root mesh",
)
_LOGGED = {
    "accelerate.accelerator": "Gradient accumulation steps mismatch",
    "DeepSpeed": "untested optimizer",
}


def hide_notices() -> None:
    for start in _WARNINGS:
        warnings.filterwarnings("ignore", start)
    for name in _LOGGED:
        logging.getLogger(name).addFilter(lambda record: _LOGGED[record.name] not in record.getMessage())
