"""What the fork server imports once for all ranks."""

import functools
import gc
import importlib
import os

os.environ["OMP_NUM_THREADS"] = "1"  # OpenMP's threads do not survive a fork
os.environ.setdefault("DS_ACCELERATOR", "cpu")

import cpuinfo
import deepspeed  # noqa: F401
import peft  # noqa: F401
import torch.utils.tensorboard  # noqa: F401
from transformers import Qwen2Tokenizer  # noqa: F401

import tunebook.models.cosyvoice3.data.dataset
import tunebook.models.cosyvoice3.export.writer
import tunebook.models.cosyvoice3.modeling.loading
import tunebook.models.deepseek_v3.evaluation
import tunebook.models.neuroflow.evaluation
import tunebook.training.trainer  # noqa: F401
from tunebook.audio.torchaudio_compat import import_torchaudio

# Each rank would otherwise spend a second on this question, and two more on imports that come late.
cpuinfo.get_cpu_info = functools.cache(cpuinfo.get_cpu_info)
cpuinfo.get_cpu_info()
for name in (
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "torch._inductor.compile_fx",
    "jiwer",
    "tyro",
    "tunebook.models.cosyvoice3.evaluation.callback",
):
    importlib.import_module(name)
import_torchaudio()

gc.freeze()
