"""Training recipes on Accelerate and DeepSpeed."""

import os

__version__ = "0.1.0"

# onnxruntime uploads telemetry unless this is set when it is first imported, which a dependency may do.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
