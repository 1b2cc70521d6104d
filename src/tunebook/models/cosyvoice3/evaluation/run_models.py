"""A training run's systems and clips: its checkpoints against its base, on what it held out."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tunebook.audio.griffin_lim import griffin_lim
from tunebook.audio.metrics.verdict import FEWEST_CLIPS, Verdict
from tunebook.data.cache import hash_key
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.config.evaluation import USUAL_CLIPS
from tunebook.models.cosyvoice3.config.presets import CosyVoice3Config
from tunebook.models.cosyvoice3.constants import VOCODER_WEIGHTS
from tunebook.models.cosyvoice3.data.sources import open_sources
from tunebook.models.cosyvoice3.data.splits import LoadedSplits
from tunebook.models.cosyvoice3.evaluation.comparison import compare
from tunebook.models.cosyvoice3.evaluation.examples import EvalExample, corpus_trials
from tunebook.models.cosyvoice3.evaluation.generate import BASE, EvalContext, EvalModel, folder_identity
from tunebook.models.cosyvoice3.evaluation.held_out import (
    REPORT,
    listed_rows,
    reported_sources,
    seen_by_model,
    seen_by_run,
    unseen,
)
from tunebook.models.cosyvoice3.evaluation.results import FOLDER, publish
from tunebook.models.cosyvoice3.evaluation.scorer import SpeechScorer
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.inference.synthesizer import Synthesizer
from tunebook.models.cosyvoice3.modeling.loading import load_trained
from tunebook.training.checkpoints import WEIGHT, Checkpoint, file_name
from tunebook.utils.console import log_info, warn

NO_TEST_CLIPS = "this run held out no clips to judge on (--data.test-fraction)"
_SEEN = "this run, or the one that made its base, trained or validated on the same words or sound"
ALL_SEEN = f"no test clip is left to judge on, as {_SEEN}"


class RunSystems:
    def __init__(self, config: CosyVoice3Config, folder: ModelFolder, output: Path, device: torch.device) -> None:
        self.config, self.folder, self.output, self.device = config, folder, output, device
        self.scoring = config.evaluation.following(config.data)
        self.sampling = {key: value for key, value in dataclasses.asdict(config.sampling).items() if value is not None}
        self.base = EvalModel(BASE, folder_identity(folder), self._synthesizer)
        self._left_out, self._base_is_known = 0, True

    @property
    def why_no_trials(self) -> str:
        """Say why `test_trials` gave none."""
        return ALL_SEEN if self._left_out else NO_TEST_CLIPS

    def stage(self, root: Path) -> EvalContext:
        """The base samples as the export will, so that only the training differs."""
        return EvalContext(self.scoring, self.folder, root, self.sampling)

    def system(self, checkpoint: Checkpoint) -> EvalModel:
        def load() -> Synthesizer:
            network = load_trained(checkpoint, self.config, self.folder).to(self.device)
            return self._synthesizer(**{"flow" if self.config.model.train_module == "flow" else "lm": network})

        return EvalModel(
            checkpoint.path.name, hash_key(self.base.identity, checkpoint.files.get(file_name(WEIGHT))), load
        )

    def trials(self, rows_of: Callable[[LoadedSplits], np.ndarray], most: int) -> list[EvalExample]:
        return corpus_trials(open_sources(self.config.data, self.folder), rows_of, most)

    def test_trials(self, most: int | None = None) -> list[EvalExample]:
        """Take the test clips in the run's data report, but none that the run or its base has seen in any source."""
        reported, sources = reported_sources(self.output), open_sources(self.config.data, self.folder)
        if len(reported) != len(sources):
            raise UserError(f"the run had {len(reported)} sources, but --data.path gives {len(sources)}")
        pairs = list(zip(sources, reported, strict=True))
        listed = {source.name: listed_rows(source, then) for source, then in pairs}
        wanted = sum(len(then["test_ids"]) for then in reported)
        found = min(sum(map(len, listed.values())), wanted)
        if wanted and not found:
            raise UserError(f"none of the test clips in {self.output / REPORT} is in --data.path")
        if found < wanted:
            warn(f"{wanted - found:,} of the run's test clips are no longer in --data.path")

        seen, self._base_is_known = seen_by_model(self.folder.root, sources)
        seen += seen_by_run(self.output, pairs)
        rows = {source.name: unseen(source, listed[source.name], seen) for source in sources}
        self._left_out = max(found - sum(map(len, rows.values())), 0)
        return corpus_trials(sources, lambda source: rows[source.name], most or self.scoring.max_clips or USUAL_CLIPS)

    def judge(
        self, trials: Sequence[EvalExample], listener: SpeechScorer, best: Checkpoint, others: Sequence[Checkpoint]
    ) -> None:
        checkpoints = sorted([best, *others], key=lambda checkpoint: checkpoint.progress.step)
        result = compare(
            self.stage(self.output / FOLDER), [self.base, *map(self.system, checkpoints)], trials, listener
        )
        name = best.path.name
        notes = [f"The verdict is about {name}. These clips were not trained on, and had no part in picking it."]
        if not self._base_is_known:
            notes = [
                f"The verdict is about {name}. This run did not train on these clips or pick it by them, but its base "
                "is an export with no record of its training clips, and may have seen them."
            ]
        if self._left_out:
            notes.append(f"Left out: {self._left_out:,} of the test clips, as {_SEEN}.")
            log_info(notes[-1])
        outcome, reason = result.verdict(name)
        reason += "; a run with a larger --data.test-fraction has more" * (
            len(trials) < FEWEST_CLIPS and not self.scoring.max_clips
        )
        publish(self.output, result, name, Verdict(outcome, reason), notes, best.progress.step)

    def _synthesizer(self, **trained: Any) -> Synthesizer:
        synthesizer = Synthesizer(self.folder, device=self.device, **trained)
        if not (self.folder.root / VOCODER_WEIGHTS).is_file():
            synthesizer.vocoder = griffin_lim  # without a warning: the export and the report already say so
        return synthesizer
