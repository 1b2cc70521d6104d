"""Library notices about how the libraries call each other. A user cannot act on them, so they are hidden by name."""

import errno
import logging
import threading
import warnings

_WARNINGS = (
    r"`torch.distributed.\w+` is deprecated",
    "`broadcast_buffers` is deprecated",
    "Slicing a flattened dim from root mesh",
    "This DataLoader will create",  # we say it once, with the flag
)
_LOGGED = {
    "accelerate.accelerator": "Gradient accumulation steps mismatch",
    "DeepSpeed": "untested optimizer",
    "torchao": "Failed to load",  # its compiled kernels, which training does not use
    "torch.utils._pytree": "is an Enum subclass",
}


def hide_notices() -> None:
    for start in _WARNINGS:
        warnings.filterwarnings("ignore", start)
    for name in _LOGGED:
        logging.getLogger(name).addFilter(lambda record: _LOGGED[record.name] not in record.getMessage())
    # TensorBoard's writer prints this error, and then raises it again in the training thread, which explains it.
    usual = threading.excepthook
    threading.excepthook = lambda failure: None if is_disk_full(failure.exc_value) else usual(failure)


def is_disk_full(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
