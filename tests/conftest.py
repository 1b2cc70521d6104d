import gc
import os
import shutil
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# A run, a comparison on two ranks and a resume.
SMOKE_TESTS = (
    "test_a_run_equals_a_plain_loop_over_stock_parts[False]",
    "test_lora_matches_one_process_and_its_adapter_is_whole[zero2]",
    "test_three_steps_and_three_more_equal_six",
)

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # threads that wait for a busy core spin on their own
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # also for the tests that import onnxruntime themselves


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector off the modules that the tests import. Each search of them takes half a second."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_itemcollected(item):
    if item.name in SMOKE_TESTS:
        item.add_marker("smoke")


def pytest_collection_modifyitems(items):
    """Start with the files that launch most, so that short ones are left to even out the workers at the end."""
    launches = Counter(item.path for item in items if item.get_closest_marker("launch"))
    items.sort(key=lambda item: -launches[item.path])


def shared_folder(variable, default):
    folder = Path(os.environ.get(variable) or ROOT / default).resolve()
    if not folder.is_dir():
        message = f"{default} is absent; set {variable} to its folder"
        pytest.fail(message) if os.environ.get("CI") else pytest.skip(message)
    return folder


@pytest.fixture(scope="session")
def golden():
    """A tiny model in the published layout, with the reference implementation's outputs for it."""
    return shared_folder("TUNEBOOK_GOLDEN", "../shared/cosyvoice3")


@pytest.fixture(scope="session")
def prompts_en():
    """24 minutes of one recorded voice."""
    return shared_folder("TUNEBOOK_SPEECH", "../shared/speech/prompts-en")


@pytest.fixture(scope="session")
def cases():
    """Launch files shaped like other trainers', and listings shaped like published corpora."""
    return shared_folder("TUNEBOOK_CASES", "../shared/cases")


@pytest.fixture(scope="module")
def browser():
    names = "chromium", "chromium-browser", "google-chrome"
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("there is no chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TUNEBOOK_CACHE", str(tmp_path_factory.mktemp("cache")))
        # The exact comparisons are for fp32 on CPU, also on a machine with an accelerator or with bf16.
        patch.setenv("ONEDNN_MAX_CPU_ISA", "AVX512_CORE")
        for variable in "CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES":
            patch.setenv(variable, "")
        patch.setattr("tunebook.audio.quality.measure", lambda _: {})  # 0.1 s a clip; its own tests put it back
        yield
