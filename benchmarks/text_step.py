"""The NeuroFlow recipe's step at the size of its `script` preset, against this machine's matmul speed.

python benchmarks/text_corpus.py CORPUS python benchmarks/text_step.py CORPUS

The recipe's train.py runs on full samples of 128 tokens of the corpus, and is ended before it saves. A step is one
micro-batch and an update, which is four times as many updates as the preset has. It needs about 12 GB.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from train_step_limit import Limit
from train_step_work import Sizes

from tunebook.config.sections import TrainingConfig
from tunebook.device.runtime import set_up_device
from tunebook.models.neuroflow.config import SCRIPT, TextModelConfig
from tunebook.models.neuroflow.loading import empty_model, open_source
from tunebook.text import tok1
from tunebook.text.tokenizers import open_tokenizer

TRAIN = Path(__file__).parents[1] / "recipes/neuroflow/train.py"
LENGTH = 128


def write_samples(corpus: Path, folder: Path, count: int) -> None:
    """Write only full samples, so that the batch is the largest that the script can meet."""
    texts = [path.read_text() for language in ("en", "zh") for path in sorted((corpus / language).rglob("*.txt"))[:50]]
    tokenizer = open_tokenizer("bpe", texts)
    tokenizer.save(folder / "tokenizer")
    ids = list(itertools.chain.from_iterable(map(tokenizer.encode, texts)))
    samples = [ids[start : start + LENGTH] for start in range(0, len(ids) - LENGTH, LENGTH)]
    packed = b"".join(map(tok1.pack, samples[:: len(samples) // count][:count]))
    (folder / "text.tok1").write_bytes(tok1.header(tokenizer.vocab_size, LENGTH, count) + packed)


def steps_of(folder: Path, batch: int, steps: int, width: int) -> list[dict]:
    flags = ["--preset", "script", "--data", folder / "text.tok1", "--tokenizer", folder / "tokenizer"]
    flags += ["--output", folder / "out", "--batch-size", batch, "--grad-accum", 1, "--log-interval", 1]
    flags += ["--data.validation-fraction", 0, "--training.precision", "fp32", "--training.device", "cpu"]
    flags += ["--model.hidden-size", width]
    metrics, environment = folder / "out/metrics.jsonl", os.environ | {"TUNEBOOK_CACHE": str(folder / "cache")}
    with subprocess.Popen([sys.executable, TRAIN, *map(str, flags)], env=environment) as process:
        try:
            while not metrics.exists() or metrics.read_text().count("\n") < steps:
                if process.poll() is not None:
                    raise SystemExit("the run ended early")
                time.sleep(0.2)
        finally:
            process.kill()
    return [json.loads(line) for line in metrics.read_text().splitlines()[:steps]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path, help="a folder with en/ and zh/")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--steps", type=int, default=1, help="the first is the slowest: it pays for all new memory")
    parser.add_argument("--width", type=int, default=2048, help="a smaller one, to try this script")
    options = parser.parse_args()

    model = empty_model(open_source(TextModelConfig(path=SCRIPT, hidden_size=options.width)))
    # Only the linear layers count as work: not attention, the convolution, the loss or the update.
    weights = sum(module.weight.numel() for module in model.modules() if isinstance(module, torch.nn.Linear))
    width = options.width
    limit = Limit(Sizes(), 1024, set_up_device(TrainingConfig(device="cpu")), "fp32")
    # The output layer is timed as slices of the feed-forward block's shape.
    limit.weights = [((4 * width, width), 2 + model.config.vocab_size // (4 * width)), ((width, 4 * width), 1)]
    limit.weights.append(((width, width), 10))
    with tempfile.TemporaryDirectory() as scratch:
        write_samples(options.corpus, Path(scratch), options.batch_size * options.steps)
        limit.probe()
        lines = steps_of(Path(scratch), options.batch_size, options.steps, width)
        limit.probe()
    peak = limit.rate(lora=False)
    print(f"\n{model.num_parameters():,} parameters, {torch.get_num_threads()} threads, peak {peak / 1e9:.1f} GFLOP/s")
    for line in lines:
        rate = 6 * weights * line["tokens_per_second"]
        print(
            f"step {line['step']}: {line['step_seconds']:.1f} s, {line['tokens_per_second']:.1f} tokens/s, "
            f"{rate / 1e9:.1f} GFLOP/s, {rate / peak:.1%} of the peak, {line['memory_gb']:.1f} GB"
        )


if __name__ == "__main__":
    main()
