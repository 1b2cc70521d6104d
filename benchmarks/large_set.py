"""What a prepared set of 1,000 hours costs a rank, and how fast one loader worker feeds it.

    python benchmarks/large_set.py --model MODEL

The same training command runs on a small and a large set of synthetic tokens, each from the start and resumed in the
middle of an epoch. Time and peak memory are taken when the first step is logged. The difference is the set's cost.
"""

import argparse
import contextlib
import json
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import torch

from tunebook.data.loader import INFO, PackedDataset, data_loader
from tunebook.data.sampler import GlobalBatchSampler, SamplerState
from tunebook.models.cosyvoice3.config import presets
from tunebook.models.cosyvoice3.data import store
from tunebook.models.cosyvoice3.data.dataset import load_data
from tunebook.models.cosyvoice3.data.transcripts import prompt_for
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.locate import open_folder
from tunebook.models.cosyvoice3.modeling.tokenizer import load_tokenizer

TRAIN = Path(__file__).parents[1] / "recipes/cosyvoice3/train.py"


def make_set(root: Path, folder: ModelFolder, count: int) -> None:
    """Write a prepared set with clips of 8 s on average. About 3% are too short, so that the report has its usual
    work."""
    random, tokenizer = np.random.default_rng(0), load_tokenizer(folder)
    seconds = random.uniform(0.5, 15.5, count)
    names = [f"speaker{number % 2000:04d}/chapter/utterance-{number:08d}.flac" for number in range(count)]

    def lists(lengths: np.ndarray, size: int, kind: type) -> pa.Array:
        offsets = np.concatenate([[0], np.ceil(lengths).astype(np.int64).cumsum()])
        return pa.LargeListArray.from_arrays(offsets, random.integers(size, size=offsets[-1], dtype=kind))

    columns = {field.name: pa.nulls(count, field.type) for field in store.SCHEMA} | {
        "id": names,
        "origin": [f"/data/corpus/metadata.csv, row {number + 2}" for number in range(count)],
        "audio_path": [f"/data/corpus/{name}".encode() for name in names],
        "text": ["some words here " * round(length) for length in seconds],
        "speaker": [name.partition("/")[0] for name in names],
        "seconds": seconds,
        "sample_rate": np.full(count, 24000),
        "clipping": random.exponential(0.0002, count).astype(np.float32),
        "silence": random.uniform(0, 0.505, count).astype(np.float32),
        "reused": np.zeros(count, bool),
        **{f"{name}_hash": random.integers(2**64, size=count, dtype=np.uint64) for name in ("sound", "text", "token")},
        "instruct_tokens": pa.repeat(pa.scalar(tokenizer.encode(prompt_for(presets.full().data))), count),
        "text_tokens": lists(seconds * 3.5, tokenizer.vocab_size, np.int32),
        "speech_tokens": lists(seconds * 25, folder.speech_token_size, np.uint16),
    }
    vectors = lists(np.full(count, 192), 100, np.int8).cast(store.VECTOR)
    manifest = {"layout": "synthetic", "model": store.model_digests(folder), "text_token_size": len(tokenizer)}
    manifest |= {"reading": {}, "settings": {}, "prompts": {"instruct": None, "speaker_template": None}}
    store.write_set(root, pa.table(columns), vectors, manifest)


def until_step(step: int, model: str, data: Path, output: Path) -> dict[str, float]:
    """Train up to `step`, and measure at the moment that it is logged."""
    flags = ["--model.path", model, "--data.path", data, "--training.output-dir", output, "--training.steps", step]
    start, figures = time.perf_counter(), None
    with subprocess.Popen([sys.executable, TRAIN, *map(str, flags)], stdout=subprocess.DEVNULL) as process:
        while figures is None and process.poll() is None:
            time.sleep(0.02)
            with contextlib.suppress(FileNotFoundError, ValueError):
                lines = map(json.loads, (output / "metrics.jsonl").read_text(encoding="utf-8").splitlines())
                if any(line["step"] == step and "loss" in line for line in lines):
                    [peak] = re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
                    cpu = sum(psutil.Process(process.pid).cpu_times()[:2])
                    figures = {"seconds": time.perf_counter() - start, "cpu_seconds": cpu, "peak_mb": int(peak) / 976.6}
    if process.returncode or figures is None:
        raise SystemExit(f"training on {data} failed")
    return figures


def start_and_resume(model: str, data: Path, count: int) -> dict[str, dict[str, float]]:
    output = data.with_name(f"{data.name}-run")
    start = until_step(1, model, data, output)
    # In place of the hours that it takes to train that far.
    path = output / "checkpoint-1/checkpoint.json"
    path.write_text(re.sub(r'"offset": \d+', f'"offset": {count // 2}', path.read_text()))
    return {"start": start, "resume": until_step(2, model, data, output)}


def loader_speed(folder: ModelFolder, data: Path, workers: int, steps: int = 1500) -> float:
    config = presets.full()
    config = replace(config, data=replace(config.data, path=(str(data),)))
    with contextlib.redirect_stdout(sys.stderr):
        sources = list(load_data(config, folder).train.values())
    sampler = GlobalBatchSampler(sources, config.training, replace(config.loader, num_workers=workers))
    start = time.perf_counter()
    tokens = sum(
        batch[INFO].tokens for batch in data_loader(PackedDataset(sampler, SamplerState(), steps), torch.device("cpu"))
    )
    return tokens / (time.perf_counter() - start)


def show(name: str, figures: dict[str, float]) -> None:
    print(json.dumps({"case": name} | {key: round(value, 1) for key, value in figures.items()}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--utterances", type=int, default=450_000)
    parser.add_argument("--baseline", type=int, default=200, help="the utterances in the small set")
    args = parser.parse_args()
    folder = open_folder(args.model)
    with tempfile.TemporaryDirectory() as scratch:
        runs = {}
        for name, count in {"small": args.baseline, "large": args.utterances}.items():
            make_set(Path(scratch, name), folder, count)
            runs[name] = start_and_resume(args.model, Path(scratch, name), count)
        for case, small in runs["small"].items():
            large = runs["large"][case]
            show(f"{case}, small", small)
            show(f"{case}, large", large)
            show(f"{case}, added", {key: large[key] - small[key] for key in small})
        for workers in 0, 1:
            show(
                f"loader, {workers} workers",
                {"tokens_per_second": loader_speed(folder, Path(scratch, "large"), workers)},
            )


if __name__ == "__main__":
    main()
