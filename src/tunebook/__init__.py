"""Training recipes on Accelerate and DeepSpeed."""

__version__ = "0.1.0"
