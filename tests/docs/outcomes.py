"""What a command of the docs must have done, beyond ending with status 0."""

import json
import math
import re
from pathlib import Path

import numpy as np
import soundfile

from tests.ranks import ROOT, Result
from tunebook import cli

# The files that each kind of command writes.
WRITES = {
    "train": ("run.json", "checkpoint-*/weights.safetensors", "report.html"),
    "prepare": ("data_report.json", "prepared*.json"),
    "export": ("tunebook.json",),
    "evaluate": ("evaluation/scores.json", "report.html"),
    "synthesize": ("*.[wm][ap][v3]",),  # WAV or MP3
    "voice": ("voice.json", "export/spk2info.pt"),
    "copy": ("train.py", "accelerate.yaml"),
    "report": ("*.html",),
}
# The tests that the quick tier keeps from those that launch.
QUICK_RUNS = (
    "test_training.py::test_a_run_equals_a_plain_loop_over_stock_parts",
    "test_engines.py::test_lora_matches_one_process_and_its_adapter_is_whole[zero2]",
    "test_resume.py::test_three_steps_and_three_more_equal_six",
)


def file_stamps(folder):
    """Give each file a value that changes when it is written or replaced."""
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def check(folder, argv, written, printed):
    """Check the files that `argv` has written in `folder`, and what it has printed."""
    assert "Traceback" not in printed
    kind = _kind(argv)
    if "--help" in argv:
        assert "usage:" in printed
    elif "--dry-run" in argv:
        assert "# Would run as" in printed
        assert not written
    elif "--print-text" in argv and "--output" not in argv:
        assert not written and "." in printed
    elif kind == "generate":
        assert re.search(rf"{re.escape(_value(argv, '--prompt'))}\s*\S", printed)
    elif kind == "doctor":
        assert re.findall(r"^ok +(\w+) demo: one step", printed, re.MULTILINE) == list(cli.RECIPES)
    elif kind in ("serve", "review"):
        assert "http://127.0.0.1:" in printed and "The front page's status is 200" in printed
    elif kind == "pip":
        assert "Would install tunebook" in printed
    elif kind == "pytest":
        _check_collected(printed, quick="-m" in argv[2:])
    else:
        output = folder / (_value(argv, "--output", "--training.output-dir") or "")
        inside = [path for path in written if path.is_relative_to(output)]
        assert inside, f"nothing was written to {output}"
        if "--stop-after" in argv:
            assert not any(output.glob("checkpoint-*"))
        else:
            assert [name for name in WRITES.get(kind, ()) if not any(path.match(name) for path in inside)] == []
        for path in inside:
            _check_file(path, argv)


def _kind(argv):
    """Find the verb of a `tunebook` command, or its like for another program."""
    names = (Path(word).stem for word in argv)
    kinds = *WRITES, "generate", "doctor", "serve", "review", "pip", "pytest"
    return next((name for name in names if name in kinds), None)


def _value(argv, *flags):
    return next((argv[at + 1] for at, word in enumerate(argv) if word.replace("_", "-") in flags), None)


def _check_file(path, argv):
    if path.name == "run.json":
        _check_run(Result(path.parent, [0], ""), argv)
    elif path.name == "scores.json" and "evaluate" in argv:
        assert min(system["clips"] for system in json.loads(path.read_text())["systems"].values()) > 0
    elif path.suffix in (".wav", ".mp3"):
        wave, _ = soundfile.read(path)
        assert len(wave) and np.abs(wave).max() > 0, f"{path} is silent"


def _check_run(result, argv):
    assert result.run["ended"] == "finished"
    losses = result.metric("loss").values()
    assert losses and all(map(math.isfinite, losses))
    if ranks := _value(argv, "--num-processes"):
        assert result.run["world_size"] == int(ranks)
    if zero := _value(argv, "--deepspeed"):
        assert result.run["engine"] in Path(zero).name
    if "--lora.enabled" in argv or _value(argv, "--preset") == "lora":
        assert (result.folder / "adapter/adapter_model.safetensors").is_file()


def _check_collected(printed, quick):
    if quick:
        assert [name for name in QUICK_RUNS if name not in printed] == []
        assert "test_launches.py::test_a_bare_launch" not in printed
    else:
        assert "deselected" not in printed.splitlines()[-1]
        files = (str(path.relative_to(ROOT)) for path in ROOT.glob("tests/**/test_*.py"))
        assert [file for file in files if f"{file}:" not in printed] == []
