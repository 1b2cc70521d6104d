"""What the fork server imports once for all ranks."""

import gc
import os

os.environ["OMP_NUM_THREADS"] = "1"  # OpenMP's threads do not survive a fork
os.environ.setdefault("DS_ACCELERATOR", "cpu")

import deepspeed  # noqa: F401
import peft  # noqa: F401
import torch.utils.tensorboard  # noqa: F401
from transformers import Qwen2Tokenizer  # noqa: F401

import tunebook.models.cosyvoice3.data
import tunebook.models.cosyvoice3.export_folder
import tunebook.models.cosyvoice3.loading
import tunebook.models.neuroflow.judging
import tunebook.training.trainer  # noqa: F401

gc.freeze()
