"""The verdict of a text run: the export's held-out perplexity beside the base's and that of plain token counts."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import NormalDist
from typing import Any

import numpy as np
import torch

from tunebook import report
from tunebook.data.packing import pack
from tunebook.data.samples import TrainingData
from tunebook.data.seen import is_seen, read_seen, write_seen
from tunebook.models.text_lm.generation import generate
from tunebook.text.tokenizers import TextTokenizer
from tunebook.training.causal_lm import pack_causal_lm
from tunebook.training.checkpoints import Checkpoint
from tunebook.training.context import Run
from tunebook.training.export import MARK
from tunebook.utils.console import log_info

BLOCKS, FEWEST_BLOCKS = 32, 8
"""Held-out samples are compared in blocks of neighbours, as those of one document are not independent."""
COUNTED_SAMPLES = 100_000
UNIGRAM, BASE, TRAINED = "Unigram model", "Base", "Trained"
_SEEN = "this run, or the one that made its base, trained on the same text"
_EXAMPLES, _PROMPT, _CONTINUATION = 3, 8, 32

Block = list[np.ndarray]


def judge_text(
    checkpoint: Path, run: Run, systems: Mapping[str, Callable[[], Any]], tokenizer: TextTokenizer, data: TrainingData
) -> None:
    """Writes judgement.json, which report.html shows. `checkpoint` is the path that was exported. `systems` load a
    causal LM of transformers: the `TRAINED` one, and the `BASE` unless that was new."""
    seen, caveats = _seen_in_training(run, data)
    write_seen(run.output_dir, seen)
    if not data.validation:
        return
    step, judged = Checkpoint.open(checkpoint).progress.step, unseen_samples(data.validation, seen)
    if not judged:
        verdict = report.Verdict("not measured", f"no held-out sample is left to judge on, as {_SEEN}")
        report.write_judgement(run.output_dir, report.Judgement(verdict, step=step))
        log_info(verdict.sentence)
        return
    if left_out := sum(len(s.lengths) for s in data.validation.values()) - sum(map(len, judged.values())):
        caveats.append(f"Left out: {left_out:,} of the held-out samples, as they repeat another, or {_SEEN}.")
    blocks = {name: _blocks(data.validation[name], indices) for name, indices in judged.items()}
    surprise = unigram_surprise(list(data.train.values()), tokenizer.vocab_size)
    losses = {UNIGRAM: _by_block(blocks, lambda block: sum(surprise[ids[1:]].sum() for ids in block))}
    texts = [ids for groups in blocks.values() for group in groups for ids in group if len(ids) > _PROMPT]
    texts = texts[:: math.ceil(len(texts) / _EXAMPLES) or 1]
    takes = [[report.Take("Held out", tokenizer.decode(ids[_PROMPT:][:_CONTINUATION].tolist()))] for ids in texts]
    for label, load in systems.items():
        model = load().eval().to(run.device)
        for ids, own in zip(texts, takes, strict=True):
            count = min(_CONTINUATION, len(ids) - _PROMPT)
            new = generate(model, tokenizer, ids[:_PROMPT].tolist(), count, temperature=0.8, top_k=40)
            own.append(report.Take(label, tokenizer.decode(new)))
        losses[label] = _score(model, blocks, run)
        del model

    targets = _by_block(blocks, lambda block: sum(len(ids) - 1 for ids in block))
    parts = {name: [name] for name in blocks} if len(blocks) > 1 else {}
    parts = {"All sources" if parts else "Perplexity": list(blocks)} | parts

    def joined(values: Mapping[str, np.ndarray], names: Sequence[str] = tuple(blocks)) -> np.ndarray:
        return np.concatenate([values[name] for name in names])

    rows = [
        report.ScoreRow(label, [_perplexity(joined(values, names), joined(targets, names)) for names in parts.values()])
        for label, values in losses.items()
    ]
    verdict = compare({label: joined(values) for label, values in losses.items()}, joined(targets))
    prompts = (tokenizer.decode(ids[:_PROMPT].tolist()) for ids in texts)
    examples = [report.Example(f"Prompt {n + 1}", prompt, takes[n]) for n, prompt in enumerate(prompts)]
    notes = [
        "Lower is better. The intervals are 95% ones, over blocks of neighbouring samples.",
        f"The unigram model counts the tokens of up to {COUNTED_SAMPLES:,} training samples, and knows no context.",
        "These samples also chose the checkpoint, which flatters it a little.",
        *caveats,
    ]
    table = report.ScoreTable("Held-out perplexity", [report.Column(name) for name in parts], rows)
    report.write_judgement(run.output_dir, report.Judgement(verdict, [table], examples, notes=notes, step=step))
    log_info(verdict.sentence)


def unseen_samples(validation: Mapping[str, Any], seen: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    """List by source the samples whose hashes were not `seen`, each text once. A source with none is left out."""
    found, earlier = {}, list(seen)
    for name, samples in validation.items():
        hashes, first = np.unique(samples.hashes, return_index=True)
        if len(indices := np.sort(first[~is_seen(hashes, earlier)])):
            found[name] = indices
        earlier.append(hashes)
    return found


def _seen_in_training(run: Run, data: Any) -> tuple[list[np.ndarray], list[str]]:
    """Gather the hashes of what this run and the runs before it trained on, with a note if some are unknown."""
    seen, base = [samples.hashes for samples in data.train.values()], Path(run.config.model.path).resolve()
    if not (base / MARK).is_file() and base.suffix != ".nfv1":
        return seen, []
    if (record := read_seen(base.parent)) is None:
        return seen, [
            "The base lies beside no record of its training text, and may have been trained on these samples."
        ]
    return [*seen, record], []


def unigram_surprise(sources: Sequence[Any], vocab_size: int) -> np.ndarray:
    """Each token's negative log probability, with Witten-Bell smoothing for those that were not seen."""
    stride = math.ceil(sum(len(source.lengths) for source in sources) / COUNTED_SAMPLES)
    counts = np.zeros(vocab_size)
    for source in sources:
        for index in range(0, len(source.lengths), stride):
            np.add.at(counts, source.tokens(index)[1:], 1)
    kinds = np.count_nonzero(counts)
    return -np.log((counts + kinds / vocab_size) / (counts.sum() + kinds))


def compare(losses: Mapping[str, np.ndarray], targets: np.ndarray) -> report.Verdict:
    """From each system's summed loss on each block. Beating random weights would show nothing, so a new model's base
    is the unigram model."""
    shown = {label: f"{_perplexity(values, targets).value:,.1f}" for label, values in losses.items()}
    reason = f"the perplexity on {targets.sum():,.0f} held-out tokens is {shown[TRAINED]}, against "
    if BASE in losses:
        reason += f"{shown[BASE]} for the base and {shown[UNIGRAM]} for a unigram model"
    else:
        reason += f"{shown[UNIGRAM]} for a unigram model, which stands for the base of a new model"
    if len(targets) < FEWEST_BLOCKS:
        return report.Verdict("not measured", f"a verdict needs {FEWEST_BLOCKS} held-out samples; {reason}")
    change, margin = _mean(losses[TRAINED] - losses.get(BASE, losses[UNIGRAM]), targets)
    if abs(change) <= max(margin, 0.001):  # a smaller change does not count, however steady it is
        return report.Verdict("not distinguishable", reason)
    return report.Verdict("better" if change < 0 else "worse", reason)


def _mean(sums: np.ndarray, targets: np.ndarray) -> tuple[float, float]:
    """Per target, and half the width of its 95% interval (Student's, to first order)."""
    mean, count, z = float(sums.sum() / targets.sum()), len(sums), NormalDist().inv_cdf(0.975)
    if count < FEWEST_BLOCKS:
        return mean, math.nan
    error = np.std(sums - mean * targets, ddof=1) / math.sqrt(count) / targets.mean()
    return mean, float((z + (z**3 + z) / (4 * (count - 1))) * error)


def _perplexity(sums: np.ndarray, targets: np.ndarray) -> report.Score:
    mean, margin = _mean(sums, targets)
    return report.Score(*np.exp(np.minimum([mean, mean - margin, mean + margin], 700)).tolist())


def _blocks(samples: Any, indices: np.ndarray) -> list[Block]:
    groups = np.array_split(indices, min(BLOCKS, len(indices)))
    return [[samples.tokens(index) for index in group.tolist()] for group in groups]


def _by_block(blocks: Mapping[str, list[Block]], measure: Callable[[Block], float]) -> dict[str, np.ndarray]:
    return {name: np.array([measure(block) for block in groups], float) for name, groups in blocks.items()}


@torch.no_grad()
def _score(model: Any, blocks: Mapping[str, list[Block]], run: Run) -> dict[str, np.ndarray]:
    pack_causal_lm(model)
    size = min(8, run.config.training.samples_per_batch or 1)

    def loss(samples: Block) -> float:
        row = pack([{"input_ids": ids[:-1], "labels": ids[1:]} for ids in samples])
        row = {name: value.to(run.device) if torch.is_tensor(value) else value for name, value in row.items()}
        return model(**row, num_items_in_batch=1).loss.item()

    return _by_block(blocks, lambda block: sum(loss(block[at : at + size]) for at in range(0, len(block), size)))
