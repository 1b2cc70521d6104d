"""What the DeepSeek-V3 recipe learns from English and Chinese text: AdamW beside Muon, with and without balancing.

python benchmarks/text_corpus.py CORPUS
python benchmarks/moe_learning.py CORPUS

Each run is the recipe's train.py on one thread, so the figures do not depend on the machine's speed or load.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from tunebook.models.deepseek_v3.config import FLAVOURS, SMALL
from tunebook.report import read_judgement

TRAIN = Path(__file__).parents[1] / "recipes/deepseek_v3/train.py"
WORDS, BATCH, SCORES = 4096, 16, 5
# builtin:small at half its width, with one layer less.
SIZES = FLAVOURS[SMALL] | {"model_type": "deepseek_v3", "vocab_size": WORDS, "hidden_size": 128, "num_hidden_layers": 3}
SIZES |= {"q_lora_rank": 64, "kv_lora_rank": 32, "intermediate_size": 192, "moe_intermediate_size": 64}
RUNS = {"adamw": [], "muon": ["--optimizer.name", "muon"], "unbalanced": ["--training.balance-rate", 0]}


def train(name: str, options: argparse.Namespace, folder: Path) -> str:
    (sizes := folder / "sizes.json").write_text(json.dumps(SIZES))
    output, steps = folder / name, options.steps
    words = ["--model.path", sizes, "--data", options.corpus / "en", options.corpus / "zh", "--output", output]
    words += ["--data.max-samples", steps * BATCH * 3 // 5, "--data.validation-limit", 300, "--training.steps", steps]
    words += ["--training.micro-batch-size", BATCH, "--optimizer.lr", options.lr, "--training.seed", options.seed]
    words += ["--validation.interval", steps // SCORES, "--training.log-interval", steps // (2 * SCORES)]
    words += ["--training.precision", "fp32", "--training.report-to", *RUNS[name]]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "TUNEBOOK_CACHE": str(folder / "cache")}
    done = subprocess.run([sys.executable, TRAIN, *map(str, words)], env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stdout[-2000:] + done.stderr[-2000:])
    lines = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    curve = " | ".join(f"{line['eval_perplexity']:,.0f}" for line in lines if "eval_loss" in line and line["step"])
    load = [line["expert_load"] for line in lines if "expert_load" in line][-1]
    judgement: Any = read_judgement(output)
    return f"| {name} | {curve} | {judgement.tables[0].rows[0].scores[0].value:,.0f} | {load:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path, help="a folder with en/ and zh/")
    parser.add_argument("--steps", type=int, default=1000, help="a multiple of 10")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--lr", type=float, default=2e-3)
    parser.add_argument("--seed", type=int, default=42)
    parser.add_argument("--keep", type=Path, help="keep the runs in this folder")
    options = parser.parse_args()
    scored = " | ".join(f"Step {options.steps // SCORES * n}" for n in range(1, SCORES + 1))
    print(f"| Run | {scored} | Unigram | Load in the last tenth |\n{'|---' * (SCORES + 3)}|", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        (folder := options.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        for name in options.runs:
            print(train(name, options, folder), flush=True)


if __name__ == "__main__":
    main()
