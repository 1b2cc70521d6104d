"""LoRA against full fine-tuning, and the LM against the flow and both, on 5 minutes of an unheard speaker.

python -m benchmarks.speech.methods NLTK_DATA/corpora [--speech SPEECH]
"""

import functools
import json
from collections.abc import Sequence
from pathlib import Path

from benchmarks.speech.common import REAL, SYNTHETIC, Proof, make_parser
from benchmarks.speech.scores import Runs, print_table
from benchmarks.speech.voice import BASE, default_runs
from tunebook.models.cosyvoice3.export.sources import open_export_sources
from tunebook.models.cosyvoice3.inference.synthesizer import Synthesizer
from tunebook.models.cosyvoice3.modeling.loading import load_trained
from tunebook.training.checkpoints import Checkpoint

MINUTES = 5
NETWORKS = {"LM": ["llm"], "flow": ["flow"], "LM and flow": ["llm", "flow"]}


def with_networks(proof: Proof, run: Path, networks: Sequence[str]) -> Synthesizer:
    """Put a run's best checkpoints into the base, whatever `voice` chose to keep."""
    synthesizer, best = proof.base(), json.loads((run / "choice.json").read_bytes())["checkpoints"]
    for network in networks:
        [source] = open_export_sources([checkpoint := Checkpoint.open(run / best[network])], "", None)
        setattr(synthesizer, "lm" if network == "llm" else "flow", load_trained(checkpoint, source.config, source.base))
    return synthesizer


def scores(proof: Proof, speaker: str, runs: Sequence[Path], networks: Sequence[str]) -> Runs:
    exam, voice = proof.exam(speaker), proof.stored_voice(runs[0])
    return [
        exam.sit(
            "-".join([run.name, *networks]),
            functools.partial(with_networks, proof, run, networks),
            lambda _: voice,
            seed,
        )
        for seed, run in enumerate(runs)
    ]


def main() -> None:
    proof = Proof(args := make_parser(__doc__).parse_args())
    speaker = REAL if args.speech else SYNTHETIC
    lora, corpus = default_runs(proof, speaker, MINUTES), proof.corpus(speaker, MINUTES)
    full = [proof.voice(f"{speaker}-{MINUTES}-full", corpus, seed, "--lora.no-enabled") for seed in proof.seeds]
    rows = {BASE: proof.base_scores(speaker, lora[0])}
    rows |= {f"LoRA: {name}": scores(proof, speaker, lora, networks) for name, networks in NETWORKS.items()}
    rows |= {f"Full: {name}": scores(proof, speaker, full, NETWORKS[name]) for name in ("flow", "LM and flow")}
    print_table(rows, ["similarity", "error_rate"], BASE)


if __name__ == "__main__":
    main()
