"""The verdict of a text run: the export's held-out perplexity beside the base's and that of plain token counts."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tunebook import report
from tunebook.data.packing import pack
from tunebook.data.samples import TrainingData
from tunebook.data.seen import is_seen, read_seen, write_seen
from tunebook.models.text_lm.generation import generate
from tunebook.report.stats import t_interval
from tunebook.text.tokenizers import TextTokenizer
from tunebook.training.causal_lm import pack_causal_lm
from tunebook.training.checkpoints import Checkpoint
from tunebook.training.context import Run
from tunebook.training.export import MARK
from tunebook.utils.console import log_info

BLOCKS, FEWEST_BLOCKS = 32, 8
"""Held-out samples are compared in blocks of neighbours, as those of one document are not independent."""
COUNTED_SAMPLES = 100_000
_MIN_CHANGE = 0.001
"""A smaller change of the loss does not count, however significant it is."""
_MAX_LOSS = 700
"""Above it, the perplexity would overflow."""
UNIGRAM, BASE, TRAINED = "Unigram model", "Base", "Trained"
_SEEN = "this run, or the one that made its base, trained on the same text"
_EXAMPLES, _PROMPT, _CONTINUATION = 3, 8, 32

Block = list[np.ndarray]


def judge_text(
    checkpoint: Path, run: Run, models: Mapping[str, Callable[[], Any]], tokenizer: TextTokenizer, data: TrainingData
) -> None:
    """Score the held-out text, and write judgement.json. `checkpoint` is the path that was exported. Each of `models`
    loads a causal LM of transformers: the `TRAINED` one, and the `BASE` unless that was new."""
    seen, caveats = _seen_in_training(run, data, has_base=BASE in models)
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
    blocks = {name: _split_into_blocks(data.validation[name], indices) for name, indices in judged.items()}
    neg_log_probs = unigram_neg_log_probs(list(data.train.values()), tokenizer.vocab_size)
    losses = {UNIGRAM: _map_blocks(blocks, lambda block: sum(neg_log_probs[ids[1:]].sum() for ids in block))}
    texts = [ids for groups in blocks.values() for group in groups for ids in group if len(ids) > _PROMPT]
    texts = texts[:: math.ceil(len(texts) / _EXAMPLES) or 1]
    takes = [[report.Take("Held out", tokenizer.decode(ids[_PROMPT:][:_CONTINUATION].tolist()))] for ids in texts]
    for label, load in models.items():
        model = load().eval().to(run.device)
        for ids, own in zip(texts, takes, strict=True):
            count = min(_CONTINUATION, len(ids) - _PROMPT)
            new = generate(model, tokenizer, ids[:_PROMPT].tolist(), count, temperature=0.8, top_k=40)
            own.append(report.Take(label, tokenizer.decode(new)))
        losses[label] = _sum_losses(model, blocks, run)
        del model

    targets = _map_blocks(blocks, lambda block: sum(len(ids) - 1 for ids in block))
    parts = {name: [name] for name in blocks} if len(blocks) > 1 else {}
    parts = {"All sources" if parts else "Perplexity": list(blocks)} | parts

    def concatenate(values: Mapping[str, np.ndarray], names: Sequence[str] = tuple(blocks)) -> np.ndarray:
        return np.concatenate([values[name] for name in names])

    rows = [
        report.ScoreRow(
            label, [_perplexity(concatenate(values, names), concatenate(targets, names)) for names in parts.values()]
        )
        for label, values in losses.items()
    ]
    verdict = decide_verdict({label: concatenate(values) for label, values in losses.items()}, concatenate(targets))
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


def _seen_in_training(run: Run, data: Any, has_base: bool) -> tuple[list[np.ndarray], list[str]]:
    """Gather the hashes of what this run and the runs before it trained on, with a note if some are unknown."""
    seen, base = [samples.hashes for samples in data.train.values()], Path(run.config.model.path).resolve()
    if not has_base or not (base.is_file() or (base / MARK).is_file()):  # neither a run's model file nor its export
        return seen, []
    if (record := read_seen(base.parent)) is None:
        return seen, [
            "The base lies beside no record of its training text, and may have been trained on these samples."
        ]
    return [*seen, record], []


def unigram_neg_log_probs(sources: Sequence[Any], vocab_size: int) -> np.ndarray:
    """Compute each token's negative log probability, with Witten-Bell smoothing for those that were not seen."""
    stride = math.ceil(sum(len(source.lengths) for source in sources) / COUNTED_SAMPLES)
    counts = np.zeros(vocab_size)
    for source in sources:
        for index in range(0, len(source.lengths), stride):
            np.add.at(counts, source.tokens(index)[1:], 1)
    distinct = np.count_nonzero(counts)
    return -np.log((counts + distinct / vocab_size) / (counts.sum() + distinct))


def decide_verdict(losses: Mapping[str, np.ndarray], targets: np.ndarray) -> report.Verdict:
    """Compare the models by their summed loss on each block. Beating random weights would show nothing, so the base of
    a new model is the unigram model."""
    shown = {label: f"{_perplexity(values, targets).value:,.1f}" for label, values in losses.items()}
    reason = f"the perplexity on {targets.sum():,.0f} held-out tokens is {shown[TRAINED]}, against "
    if BASE in losses:
        reason += f"{shown[BASE]} for the base and {shown[UNIGRAM]} for a unigram model"
    else:
        reason += f"{shown[UNIGRAM]} for a unigram model, which stands for the base of a new model"
    if len(targets) < FEWEST_BLOCKS:
        return report.Verdict("not measured", f"a verdict needs {FEWEST_BLOCKS} held-out samples; {reason}")
    change = t_interval(losses[TRAINED] - losses.get(BASE, losses[UNIGRAM]), targets)
    if not change.excludes_zero or abs(change.value) <= _MIN_CHANGE:
        return report.Verdict("not distinguishable", reason)
    return report.Verdict("better" if change.value < 0 else "worse", reason)


def _perplexity(losses: np.ndarray, targets: np.ndarray) -> report.Score:
    """Compute the perplexity from each block's summed loss, with an interval if there are enough blocks."""
    mean = t_interval(losses, targets) if len(losses) >= FEWEST_BLOCKS else report.Score(losses.sum() / targets.sum())
    return report.Score(*(math.exp(min(loss, _MAX_LOSS)) for loss in vars(mean).values() if loss is not None))


def _split_into_blocks(samples: Any, indices: np.ndarray) -> list[Block]:
    groups = np.array_split(indices, min(BLOCKS, len(indices)))
    return [[samples.tokens(index) for index in group.tolist()] for group in groups]


def _map_blocks(blocks: Mapping[str, list[Block]], measure: Callable[[Block], float]) -> dict[str, np.ndarray]:
    return {name: np.array([measure(block) for block in groups], float) for name, groups in blocks.items()}


@torch.no_grad()
def _sum_losses(model: Any, blocks: Mapping[str, list[Block]], run: Run) -> dict[str, np.ndarray]:
    pack_causal_lm(model)
    size = min(8, run.config.training.samples_per_batch or 1)

    def loss(samples: Block) -> float:
        batch = pack([{"input_ids": ids[:-1], "labels": ids[1:]} for ids in samples])
        batch = {name: value.to(run.device) if torch.is_tensor(value) else value for name, value in batch.items()}
        return model(**batch, num_items_in_batch=1).loss.item()

    return _map_blocks(blocks, lambda block: sum(loss(block[at : at + size]) for at in range(0, len(block), size)))
