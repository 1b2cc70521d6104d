"""What the user asked `voice` for, and the training settings that follow from it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tunebook.config.launch_files import LaunchSettings
from tunebook.config.parse import with_document
from tunebook.config.values import override
from tunebook.models.cosyvoice3.config.presets import CosyVoice3Config, lora

PROGRAM = "tunebook cosyvoice3 voice"


@dataclass(frozen=True, kw_only=True)
class VoiceRequest:
    """The recordings, the voice to make of them, and the training settings that the user gave."""

    recordings: str
    name: str
    output: Path
    stop_after: str | None
    merge_speakers: bool
    retrain: bool
    documents: list[tuple[str, dict[str, Any]]]
    flags: dict[str, Any]
    resume_command: str
    """The command as it was typed, without the flags that make it stop early."""
    transcribed: bool = False
    """Whether the recordings have turned out to be a corpus with transcripts."""

    def config(self, chosen: Mapping[str, Any] | None = None) -> CosyVoice3Config:
        """Apply `chosen`, then the user's files and flags, to the `lora` preset. The result is not yet checked."""
        config = override(lora(), chosen or {}, PROGRAM)
        config = replace(config, training=config.training.as_preset(), optimizer=config.optimizer.as_preset())
        for source, values in self.documents:
            config = with_document(config, values, source)
        config = LaunchSettings(override(config, self.flags, "the command line"), world_size=1).config
        data, evaluation = replace(config.data, path=(self.recordings,)), config.evaluation
        uses_whisper = evaluation.scores != "off" or evaluation.asks_for_scores
        if self.transcribed and uses_whisper and not data.needs_whisper:  # only the verdict needs Whisper
            defaults = lora().data
            evaluation = evaluation.following(data)
            data = replace(data, whisper_model=defaults.whisper_model, language=defaults.language)
        return replace(
            config,
            data=data,
            evaluation=evaluation,
            training=replace(config.training, output_dir=str(self.output)),
            export=replace(config.export, voice_name=self.name),
        )

    def is_given(self, name: str) -> bool:
        """Tell whether a flag or a file of the user's gives this setting, which must be a whole number."""
        return self.config({name: 1}) == self.config({name: 2})
