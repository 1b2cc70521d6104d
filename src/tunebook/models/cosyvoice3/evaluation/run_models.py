"""Evaluating a training run: its checkpoints against its base, on the clips that it held out."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tunebook.audio.griffin_lim import griffin_lim
from tunebook.data.cache import hash_key
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.config.evaluation import USUAL_CLIPS
from tunebook.models.cosyvoice3.config.presets import CosyVoice3Config
from tunebook.models.cosyvoice3.constants import VOCODER_WEIGHTS
from tunebook.models.cosyvoice3.data.held_out import (
    DATA_REPORT,
    listed_rows,
    reported_sources,
    seen_by_model,
    seen_by_run,
    unseen_rows,
)
from tunebook.models.cosyvoice3.data.sources import open_run_sources
from tunebook.models.cosyvoice3.data.splits import LoadedSplits
from tunebook.models.cosyvoice3.evaluation.comparison import FOLDER, Comparison, compare, write_results
from tunebook.models.cosyvoice3.evaluation.examples import EvalExample, corpus_examples
from tunebook.models.cosyvoice3.evaluation.generate import BASE, EvalContext, EvalModel, folder_identity
from tunebook.models.cosyvoice3.evaluation.scorer import SpeechScorer
from tunebook.models.cosyvoice3.evaluation.verdict import FEWEST_CLIPS
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.inference.synthesizer import Synthesizer
from tunebook.models.cosyvoice3.inference.voices import Voice
from tunebook.models.cosyvoice3.modeling.loading import load_trained
from tunebook.report import Verdict
from tunebook.text.languages import AS_TYPED
from tunebook.training.checkpoints import WEIGHT, Checkpoint, file_name
from tunebook.utils.console import log_info, warn

NO_TEST_CLIPS = "this run held out no clips to judge on (--data.test-fraction)"
_SEEN = "this run, or the one that made its base, trained or validated on the same words or sound"
ALL_SEEN = f"no test clip is left to judge on, as {_SEEN}"


class NothingToJudge(UserError):
    """The run has no test clip that its models have not seen. Another try would change nothing."""


class RunEvaluator:
    def __init__(self, config: CosyVoice3Config, folder: ModelFolder, output: Path, device: torch.device) -> None:
        self.config, self.folder, self.output, self.device = config, folder, output, device
        self.scoring = config.evaluation.following(config.data)
        self._options = self.scoring.synthesis_options(device)
        self.base = EvalModel(BASE, hash_key(folder_identity(folder), self._options), self._synthesizer)
        self.voice: Voice | None = None
        """If set, every model speaks in it, and no example has a prompt."""
        self.sample_notes: list[str] = []
        self._left_out, self._base_has_record = 0, True

    def context(self, root: Path) -> EvalContext:
        """Make the conditions for audio under `root`. The base samples as the export will, so only training differs."""
        return EvalContext(self.scoring, self.folder, root, self.config.sampling, self.voice)

    def checkpoint_model(self, checkpoint: Checkpoint) -> EvalModel:
        return self.tuned_model(checkpoint.path.name, [(checkpoint, self.config)])

    def tuned_model(self, name: str, trained: Sequence[tuple[Checkpoint, CosyVoice3Config]]) -> EvalModel:
        """Put into the base the network of each checkpoint, which comes with its run's settings."""

        def load() -> Synthesizer:
            networks = {
                "flow" if config.model.train_module == "flow" else "lm": load_trained(checkpoint, config, self.folder)
                for checkpoint, config in trained
            }
            return self._synthesizer(**{role: network.to(self.device) for role, network in networks.items()})

        weights = (checkpoint.files.get(file_name(WEIGHT)) for checkpoint, _ in trained)
        return EvalModel(name, hash_key(self.base.identity, *weights), load)

    def draw_examples(self, rows_of: Callable[[LoadedSplits], np.ndarray], limit: int) -> list[EvalExample]:
        sources = open_run_sources(self.config.data, self.folder, self.output)
        return corpus_examples(sources, rows_of, limit, prompted=not self.voice)

    def validation_examples(self, limit: int) -> list[EvalExample]:
        return self.draw_examples(lambda source: source.selection.validation, limit)

    def sample_examples(self) -> list[EvalExample]:
        """Take the few clips to listen to: test clips, or else training clips, of which `sample_notes` then warns."""
        count = self.scoring.samples
        if not (examples := self.test_examples(count)):
            examples = self.draw_examples(lambda source: source.selection.train, count)
            self.sample_notes = ["These clips were trained on, so they may sound better than new texts will."]
        if not examples:
            raise UserError("no clip has another of its speaker to prompt with")
        return examples[:count]

    def test_examples(self, limit: int | None = None) -> list[EvalExample]:
        """Take the test clips in the run's data report, but none that the run or its base has seen in any source."""
        reported, sources = reported_sources(self.output), open_run_sources(self.config.data, self.folder, self.output)
        if len(reported) != len(sources):
            raise UserError(f"the run had {len(reported)} sources, but --data.path gives {len(sources)}")
        pairs = list(zip(sources, reported, strict=True))
        listed = {source.name: listed_rows(source, then) for source, then in pairs}
        wanted = sum(len(then["test_ids"]) for then in reported)
        found = min(sum(map(len, listed.values())), wanted)
        if wanted and not found:
            raise UserError(f"none of the test clips in {self.output / DATA_REPORT} is in --data.path")
        if found < wanted:
            warn(f"{wanted - found:,} of the run's test clips are no longer in --data.path")

        seen, self._base_has_record = seen_by_model(self.folder, sources)
        seen += seen_by_run(self.output, pairs)
        rows = {source.name: unseen_rows(source, listed[source.name], seen) for source in sources}
        self._left_out = max(found - sum(map(len, rows.values())), 0)
        limit = limit or self.scoring.max_clips or USUAL_CLIPS
        return corpus_examples(sources, lambda source: rows[source.name], limit, prompted=not self.voice)

    def judged_examples(self) -> list[EvalExample]:
        if not (examples := self.test_examples()):
            raise NothingToJudge(ALL_SEEN if self._left_out else NO_TEST_CLIPS)
        return examples

    def evaluate(self, best: Checkpoint, others: Sequence[Checkpoint] = ()) -> None:
        """Score the base and the checkpoints on the test clips, and write the verdict on `best`."""
        examples, name = self.judged_examples(), best.path.name
        checkpoints = sorted([best, *others], key=lambda checkpoint: checkpoint.progress.step)
        models = [self.base, *map(self.checkpoint_model, checkpoints)]
        result = compare(self.context(self.output / FOLDER), models, examples, SpeechScorer(self.scoring, self.device))
        write_results(
            self.output, result, name, self.verdict_on(result, name), self.test_notes(name), best.progress.step
        )

    def verdict_on(self, result: Comparison, name: str) -> Verdict:
        verdict = result.verdict(name)
        if len(result.examples) < FEWEST_CLIPS and not self.scoring.max_clips:
            return Verdict(verdict.outcome, f"{verdict.reason}; a run with a larger --data.test-fraction has more")
        return verdict

    def test_notes(self, name: str) -> list[str]:
        """Say how far the test clips are new to the model of this name."""
        notes = [f"The verdict is about {name}. These clips were not trained on, and had no part in picking it."]
        if not self._base_has_record:
            notes = [
                f"The verdict is about {name}. This run did not train on these clips or pick it by them, but its base "
                "has no record of its training clips, and may have seen them."
            ]
        if self._left_out:
            notes.append(f"Left out: {self._left_out:,} of the test clips, as {_SEEN}.")
            log_info(notes[-1])
        return notes

    def _synthesizer(self, **trained: Any) -> Synthesizer:
        folder = self.folder.with_tags(self.config.data.new_tags) if "lm" in trained else self.folder
        language = self.config.data.language_tag if self.config.data.spell_numbers else AS_TYPED
        synthesizer = Synthesizer(folder, language=language, device=self.device, **self._options)
        vars(synthesizer).update(trained)  # as its own networks, which it converts and captures only once
        if not (self.folder.root / VOCODER_WEIGHTS).is_file():
            synthesizer.vocoder = griffin_lim  # without a warning: the export and the report already say so
        return synthesizer
