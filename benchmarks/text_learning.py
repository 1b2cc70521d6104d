"""What the NeuroFlow recipe learns from English and Chinese text: perplexity beside a Llama's, and replay.

python benchmarks/text_corpus.py CORPUS
python benchmarks/text_learning.py CORPUS

Each run is the recipe's train.py on one thread, so the figures do not depend on the machine's speed or load.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from safetensors import safe_open

from tunebook.report import read_judgement

TRAIN = Path(__file__).parents[1] / "recipes/neuroflow/train.py"
WORDS, WIDTH, BATCH, HELD_OUT, FIRST_SHARE = 4096, 128, 16, 0.1, 0.75
# The same width, layers and heads. Its feed-forward size gives it as many parameters.
LLAMA = {"model_type": "llama", "vocab_size": WORDS, "hidden_size": WIDTH, "intermediate_size": 376}
LLAMA |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": True}


def neuroflow(width: int) -> list[object]:
    return ["--model.hidden-size", width, "--model.num-attention-heads", 4, "--model.active-features", width // 4]


class Runs:
    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.options, self.folder = options, folder

    def train(self, name: str, samples: int, *flags: object) -> Path:
        """Train for one epoch over this many samples of each language."""
        options, output = self.options, self.folder / name
        words = ["--data", options.corpus / "en", options.corpus / "zh", "--max-samples", samples, "--output", output]
        words += ["--tokenizer", f"bpe:{WORDS}", "--data.validation-fraction", HELD_OUT, "--batch-size", BATCH]
        words += ["--lr", options.lr, "--seed", options.seed, "--training.precision", "fp32", "--training.report-to"]
        words += ["--optimizer.warmup-ratio", 0.05]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "TUNEBOOK_CACHE": str(self.folder / "cache")}
        command = [sys.executable, TRAIN, *map(str, [*words, *flags])]
        if (done := subprocess.run(command, env=environment, capture_output=True, text=True)).returncode:
            raise SystemExit(done.stdout[-2000:] + done.stderr[-2000:])
        return output

    def perplexity(self, name: str) -> str:
        (llama := self.folder / f"{name}.json").write_text(json.dumps(LLAMA))
        flags = {"neuroflow": neuroflow(WIDTH), "no-residuals": [*neuroflow(WIDTH), "--model.residuals", "off"]}
        model = flags.get(name, ["--model.path", llama])
        output = self.train(name, self.options.samples, *model, "--optimizer.schedule", "cosine")
        with safe_open(output / "export/model.safetensors", "numpy") as file:
            parameters = sum(file.get_tensor(key).size for key in file.keys())  # noqa: SIM118
        judgement: Any = read_judgement(output)
        unigram, trained = (
            " | ".join(f"{score.value:,.0f}" for score in row.scores) for row in judgement.tables[0].rows
        )
        tokens = json.loads((output / "data_report.json").read_text())["tokens"]
        return f"| {name} | {parameters:,} | {tokens:,} | {trained} | {unigram} |"

    def forgetting(self, ratio: float) -> str:
        """Train on English for most of the steps, so that there is something to forget; then on Chinese, at the same
        learning rate. One validation falls just before the change."""
        samples = self.options.curriculum_samples
        change = int(2 * samples * (1 - 1.25 * HELD_OUT) * FIRST_SHARE) // BATCH
        flags = ["--loader.curriculum", "--data.weights", FIRST_SHARE, 1 - FIRST_SHARE, "--replay-ratio", ratio]
        output = self.train(f"replay-{ratio}", samples, *neuroflow(WIDTH // 2), *flags, "--validation.interval", change)
        assert change * BATCH <= FIRST_SHARE * json.loads((output / "data_report.json").read_text())["train"]
        lines = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
        _, before, *_, end = (line for line in lines if "eval_loss" in line)
        figures = before["eval_perplexity_en"], end["eval_perplexity_en"], end["eval_perplexity_zh"]
        return f"| {ratio} | {' | '.join(f'{figure:,.0f}' for figure in figures)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path, help="a folder with en/ and zh/")
    parser.add_argument("--samples", type=int, default=6000, help="of each language, for the perplexities")
    parser.add_argument("--curriculum-samples", type=int, default=10_000, help="of each language, for replay")
    parser.add_argument("--only", choices=["perplexity", "replay"], help="one of the two tables")
    parser.add_argument("--lr", type=float, default=2e-3)
    parser.add_argument("--seed", type=int, default=42)
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time")
    parser.add_argument("--keep", type=Path, help="keep the runs in this folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.jobs) as pool:
        runs = Runs(options, options.keep or Path(scratch))
        runs.folder.mkdir(parents=True, exist_ok=True)
        tables = {}
        if options.only != "replay":
            header = "| Model | Parameters | Tokens | Perplexity | en | zh | Unigram | en | zh |"
            tables[header] = pool.map(runs.perplexity, ["neuroflow", "no-residuals", "llama"])
        if options.only != "perplexity":
            header = "| Replay ratio | en before the change | en at the end | zh at the end |"
            tables[header] = pool.map(runs.forgetting, [0, 0.25])
        for header, rows in tables.items():
            print(f"\n{header}\n{'|---' * (header.count('|') - 1)}|", flush=True)
            for row in rows:
                print(row, flush=True)


if __name__ == "__main__":
    main()
