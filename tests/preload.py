"""What the fork server does once, so that no rank has to."""

import functools
import gc
import importlib
import os
import pkgutil

os.environ["OMP_NUM_THREADS"] = "1"  # OpenMP's threads do not survive a fork
os.environ.setdefault("DS_ACCELERATOR", "cpu")

import tunebook
from tunebook.audio import quality
from tunebook.audio.features import import_torchaudio
from tunebook.text.languages import identifier

# The libraries that a run imports late.
LIBRARIES = (
    "accelerate.commands.launch",
    "av",
    "chardet",
    "datasets",
    "deepspeed.module_inject.auto_ep_layer",
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "onnx",
    "onnxruntime",
    "pandas",
    "peft",
    "pyarrow.acero",
    "scipy.stats",
    "torch._inductor.compile_fx",
    "torch.distributed.fsdp",
    "torch.utils.tensorboard",
    "transformers.models.qwen2.tokenization_qwen2",
    "tyro",
)


def import_everything():
    ours = (module.name for module in pkgutil.walk_packages(tunebook.__path__, "tunebook."))
    for name in (*LIBRARIES, *ours, "tests.ranks"):
        if name != "tunebook.__main__":
            importlib.import_module(name)
    import_torchaudio()
    identifier()


def probe_the_machine():
    """Ask the questions that DeepSpeed would ask on every rank, with subprocesses and a compiler."""
    import cpuinfo
    import deepspeed

    cpuinfo.get_cpu_info = functools.cache(cpuinfo.get_cpu_info)
    cpuinfo.get_cpu_info()
    deepspeed.ops.__compatible_ops__  # noqa: B018


def measure_if_asked(ref, measure=quality.measure):
    """Spare all tests but its own the 0.1 s that it takes for each clip."""
    return measure(ref) if os.environ.get("MEASURE_QUALITY") else {}


quality.measure = measure_if_asked
gc.disable()
import_everything()
probe_the_machine()
gc.freeze()
gc.enable()
