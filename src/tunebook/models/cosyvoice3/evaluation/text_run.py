"""Evaluating a run that had texts and no recordings. Its data report holds the held-out ones."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from tunebook.models.cosyvoice3.config.evaluation import USUAL_CLIPS
from tunebook.models.cosyvoice3.config.presets import CosyVoice3Config
from tunebook.models.cosyvoice3.data.held_out import DATA_REPORT, seen_by_model
from tunebook.models.cosyvoice3.evaluation.examples import EvalExample
from tunebook.models.cosyvoice3.evaluation.generate import EvalContext
from tunebook.models.cosyvoice3.evaluation.run_models import RunEvaluator
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.modeling.sequence import prompt_and_text
from tunebook.utils.manifest import read_manifest


@dataclass(frozen=True)
class _Text:
    id: str
    instruction: str
    text: str
    language: str | None = None


@dataclass(frozen=True)
class _Source:
    name: str
    validation_texts: list[_Text]
    test_texts: list[_Text]


@dataclass(frozen=True)
class _Report:
    sources: list[_Source]


def held_out_texts(validation: Sequence[EvalExample], test: Sequence[EvalExample]) -> dict[str, Any]:
    """Give what a source's entry in the data report needs for `TextRunEvaluator`."""
    parts = {"validation_texts": validation, "test_texts": test}
    return {
        key: [vars(_Text(x.id, x.instruction, x.text, x.language)) for x in examples] for key, examples in parts.items()
    }


class TextRunEvaluator(RunEvaluator):
    """Every model speaks in the stored voice that the run read in, and under the same instructions."""

    def __init__(self, config: CosyVoice3Config, folder: ModelFolder, output: Path, device: torch.device) -> None:
        super().__init__(config, folder, output, device)
        synthesizer = self._synthesizer()
        self.voice = synthesizer.voice(config.grpo.voice)
        self._own_instruction, _ = prompt_and_text("", self.voice.instruction(synthesizer.prompter.tokenizer))
        self._base_has_record = seen_by_model(folder, []).complete

    def context(self, root: Path) -> EvalContext:
        return replace(super().context(root), instructed=True)

    def validation_examples(self, limit: int) -> list[EvalExample]:
        return self._examples("validation_texts", limit)

    def test_examples(self, limit: int | None = None) -> list[EvalExample]:
        return self._examples("test_texts", limit or self.scoring.max_clips or USUAL_CLIPS)

    def sample_examples(self) -> list[EvalExample]:
        return self.judged_examples()[: self.scoring.samples]

    def _examples(self, key: str, limit: int) -> list[EvalExample]:
        """Take up to `limit` texts of each source. The sources alternate, so the first few cover all."""
        found = [
            [self._example(text, source.name) for text in getattr(source, key)]
            for source in read_manifest(self.output / DATA_REPORT, _Report).sources
        ]
        return [
            example for turn in itertools.islice(itertools.zip_longest(*found), limit) for example in turn if example
        ]

    def _example(self, text: _Text, source: str) -> EvalExample:
        # An instruction in the text would raise the length limit above that of `synthesize`.
        instruction = "" if text.instruction == self._own_instruction else text.instruction
        return EvalExample(**vars(replace(text, instruction=instruction)), source=source, prompt=None, real=None)


def run_evaluator(config: CosyVoice3Config, folder: ModelFolder, output: Path, device: torch.device) -> RunEvaluator:
    return (TextRunEvaluator if config.grpo.enabled else RunEvaluator)(config, folder, output, device)
