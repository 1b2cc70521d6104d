"""Tokens per second and peak memory of real runs at the published 0.5B size, with random weights.

python benchmarks/real_size.py --data.path RECORDINGS
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from tunebook.models.cosyvoice3 import demo
from tunebook.models.cosyvoice3.folder import BACKBONE, LM_WEIGHTS, ModelFolder

TRAIN = Path(__file__).parents[1] / "recipes/cosyvoice3/train.py"
PUBLISHED_SIZES = {
    "vocab_size": 151936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "torch_dtype": "bfloat16",
}
METHODS = {"full": [], "lora": ["--lora.enabled"], "lora+recompute": ["--lora.enabled", "--training.recompute"]}


def describe_real_model(root: Path) -> ModelFolder:
    """The demo's folder with the published sizes, and no weights yet."""
    shutil.copytree(demo.demo_model(), root, ignore=shutil.ignore_patterns(LM_WEIGHTS))
    config = root / BACKBONE / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | PUBLISHED_SIZES))
    return ModelFolder(root, root / LM_WEIGHTS)


def measure(output: Path, flags: list[str]) -> dict[str, float]:
    command = [sys.executable, str(TRAIN), "--preset", "full", "--training.output-dir", str(output), *flags]
    subprocess.run(command, check=True, stdout=sys.stderr)
    lines = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    steps = [line for line in lines if "loss" in line][1:]  # the first also allocates the optimizer's state
    shutil.rmtree(output)
    return {
        "tokens_per_step": round(statistics.mean(s["tokens_per_second"] * s["step_seconds"] for s in steps)),
        "tokens_per_second": round(statistics.harmonic_mean(*zip(*map(_speed_and_tokens, steps), strict=True)), 1),
        "peak_gb": round(max(step["memory_gb"] for step in steps), 1),
    }


def _speed_and_tokens(step: dict[str, float]) -> tuple[float, float]:
    return step["tokens_per_second"], step["tokens_per_second"] * step["step_seconds"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to train.py.")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    options, flags = parser.parse_known_args()
    defaults = ["--training.steps", "3", "--training.gradient-accumulation-steps", "1"]
    with tempfile.TemporaryDirectory() as scratch:
        folder = describe_real_model(Path(scratch) / "model")
        demo.write_random_weights(folder.root)
        flags = ["--model.path", str(folder.root), "--data.validation-fraction", "0", *defaults, *flags]
        for method in options.methods:
            print(json.dumps({method: measure(Path(scratch) / "out", flags + METHODS[method])}), flush=True)


if __name__ == "__main__":
    main()
