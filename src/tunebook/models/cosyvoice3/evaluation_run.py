"""A training run's systems and clips: its checkpoints against its base, on what it held out."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tunebook.audio.griffin_lim import griffin_lim
from tunebook.audio.scores_verdict import FEWEST_CLIPS, Verdict
from tunebook.console import warn
from tunebook.data.shards import key_of
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.config_registry import CosyVoice3Config
from tunebook.models.cosyvoice3.corpus import open_sources
from tunebook.models.cosyvoice3.data_report import OpenSource
from tunebook.models.cosyvoice3.evaluation import compare
from tunebook.models.cosyvoice3.evaluation_config import USUAL_CLIPS
from tunebook.models.cosyvoice3.evaluation_listener import Listener
from tunebook.models.cosyvoice3.evaluation_results import FOLDER, publish
from tunebook.models.cosyvoice3.evaluation_speech import BASE, Stage, System, folder_identity
from tunebook.models.cosyvoice3.evaluation_trials import Trial, corpus_trials, rows_named
from tunebook.models.cosyvoice3.folder import VOCODER_WEIGHTS, ModelFolder
from tunebook.models.cosyvoice3.synthesis import Synthesizer
from tunebook.models.cosyvoice3.trained import load_trained
from tunebook.training.checkpoints import WEIGHT, Checkpoint, file_name

NO_TEST_CLIPS = "this run held out no clips to judge on (--data.test-fraction)"


class RunSystems:
    def __init__(self, config: CosyVoice3Config, folder: ModelFolder, output: Path, device: torch.device) -> None:
        self.config, self.folder, self.output, self.device = config, folder, output, device
        self.scoring = config.evaluation.following(config.data)
        self.sampling = {key: value for key, value in dataclasses.asdict(config.sampling).items() if value is not None}
        self.base = System(BASE, folder_identity(folder), self._synthesizer)

    def stage(self, root: Path) -> Stage:
        """The base samples as the export will, so that only the training differs."""
        return Stage(self.scoring, self.folder, root, self.sampling)

    def system(self, checkpoint: Checkpoint) -> System:
        def load() -> Synthesizer:
            network = load_trained(checkpoint, self.config, self.folder).to(self.device)
            return self._synthesizer(**{"flow" if self.config.model.train_module == "flow" else "lm": network})

        return System(checkpoint.path.name, key_of(self.base.identity, checkpoint.files.get(file_name(WEIGHT))), load)

    def trials(self, rows_of: Callable[[OpenSource], np.ndarray], most: int) -> list[Trial]:
        return corpus_trials(open_sources(self.config.data, self.folder), rows_of, most)

    def test_trials(self, most: int | None = None) -> list[Trial]:
        """By the names in the run's data report, so that clips added since then cannot bring in trained ones."""
        path, sources = self.output / "data_report.json", open_sources(self.config.data, self.folder)
        try:
            listed = [source["test_ids"] for source in json.loads(path.read_text(encoding="utf-8"))["sources"]]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path} is missing or damaged, so the run's test clips are not known") from error
        if len(listed) != len(sources):
            raise UserError(f"the run had {len(listed)} sources, but --data.path gives {len(sources)}")
        rows = {source.name: rows_named(source, ids) for source, ids in zip(sources, listed, strict=True)}
        if gone := sum(map(len, listed)) - sum(map(len, rows.values())):
            if not any(map(len, rows.values())):
                raise UserError(f"none of the test clips in {path} is in --data.path")
            warn(f"{gone:,} of the run's test clips are no longer in --data.path")

        def hashes(source: OpenSource, column: str, among: np.ndarray) -> np.ndarray:
            return source.clips[column].take(among).to_numpy()

        # Each source was split alone, so another may validate on a test clip's text, or train on the very clip.
        picking = np.concatenate([hashes(source, "text_hash", source.selection.validation) for source in sources])

        def apart(source: OpenSource) -> np.ndarray:
            own = rows[source.name]
            own = own[~np.isin(hashes(source, "text_hash", own), picking)]
            for other in (other for other in sources if other is not source):
                own = own[
                    ~np.isin(hashes(source, "token_hash", own), hashes(other, "token_hash", other.selection.train))
                ]
            return own

        return corpus_trials(sources, apart, most or self.scoring.max_clips or USUAL_CLIPS)

    def judge(
        self, trials: Sequence[Trial], listener: Listener, best: Checkpoint, others: Sequence[Checkpoint]
    ) -> None:
        checkpoints = sorted([best, *others], key=lambda checkpoint: checkpoint.progress.step)
        result = compare(
            self.stage(self.output / FOLDER), [self.base, *map(self.system, checkpoints)], trials, listener
        )
        name = best.path.name
        note = f"The verdict is about {name}. These clips were not trained on, and had no part in picking it."
        outcome, reason = result.verdict(name)
        reason += "; a run with a larger --data.test-fraction has more" * (
            len(trials) < FEWEST_CLIPS and not self.scoring.max_clips
        )
        publish(self.output, result, name, Verdict(outcome, reason), [note], best.progress.step)

    def _synthesizer(self, **trained: Any) -> Synthesizer:
        synthesizer = Synthesizer(self.folder, device=self.device, **trained)
        if not (self.folder.root / VOCODER_WEIGHTS).is_file():
            synthesizer.vocoder = griffin_lim  # without a warning: the export and the report already say so
        return synthesizer
