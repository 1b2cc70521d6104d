"""torchaudio beside any build of torch.

Its wheel links to CUDA, so it fails to import beside a CPU-only torch, which Ascend hosts have too. The resampler and
the filterbanks are pure torch, and need none of the compiled code.
"""

import importlib
import sys
import types
from typing import Any


def import_torchaudio() -> Any:
    """The torchaudio package, without its compiled extension if that cannot load. Do not use it to read files."""
    import torch  # noqa: F401  a broken torch must not be mistaken for a broken extension

    try:
        return importlib.import_module("torchaudio")
    except (OSError, RuntimeError):  # a missing library, or another CUDA version than torch's
        for name in [name for name in sys.modules if name.partition(".")[0] == "torchaudio"]:
            del sys.modules[name]
    extension = types.ModuleType("torchaudio._extension")
    vars(extension).update(_IS_TORCHAUDIO_EXT_AVAILABLE=False, fail_if_no_align=lambda function: function)
    sys.modules[extension.__name__] = extension
    return importlib.import_module("torchaudio")
