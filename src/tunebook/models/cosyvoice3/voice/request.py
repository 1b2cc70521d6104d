"""What the user asked `voice` for, and the training settings that follow from it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tunebook.config.launch_files import LaunchSettings
from tunebook.config.parse import with_document
from tunebook.config.values import flatten, leaf_fields, override
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.config.presets import CosyVoice3Config, lora, unused_settings
from tunebook.models.cosyvoice3.export.choice import NETWORKS

PROGRAM = "tunebook cosyvoice3 voice"
FLOW_RUN = "flow"
"""The folder of the flow's run inside the LM's, where both are trained."""
_NOT_FOR_A_SECOND_RUN = "lora.target_modules", "checkpoint.load"
"""These name the layers or the checkpoint of one network, and so are taken as the LM's."""
_SHARED = "data.", "evaluation.", "export.", "sampling.", "dpo.", "grpo.", "model.path", "model.train_module", "dry_run"

Documents = list[tuple[str, dict[str, Any]]]


@dataclass(frozen=True, kw_only=True)
class VoiceRequest:
    """The recordings, the voice to make of them, and the training settings that the user gave."""

    recordings: str
    name: str
    output: Path
    stop_after: str | None
    merge_speakers: bool
    retrain: bool
    documents: Documents
    network_documents: dict[str, Documents]
    flags: dict[str, Any]
    resume_command: str
    """The command as it was typed, without the flags that make it stop early."""
    transcribed: bool = False
    """Whether the recordings have turned out to be a corpus with transcripts."""
    networks: tuple[str, ...] = tuple(NETWORKS)
    """The networks to train, in this order. The first one's run is in `output` itself."""

    def asked_networks(self) -> tuple[str, ...]:
        model = self._with_own_settings(lora()).model
        return (model.train_module,) if model.given("train_module") else tuple(NETWORKS)

    def check(self) -> None:
        """Refuse the settings that no run could use."""
        leaves = leaf_fields(lora())
        for network, documents in self.network_documents.items():
            for source, values in documents:
                if network not in self.networks:
                    raise UserError(f"--{network}-config has no effect, as the {NETWORKS[network]} is not trained")
                if shared := [name for name, _ in flatten(values, leaves) if name.startswith(_SHARED)]:
                    raise UserError(f"{source}: {shared[0]} is the same for both networks, so give it with --config")
        for network in self.networks:
            self.config(network=network).check()

    def config(self, chosen: Mapping[str, Any] | None = None, network: str | None = None) -> CosyVoice3Config:
        """Apply `chosen`, then the user's files and flags, to the `lora` preset. The result is for the run of
        `network`, by default the first, and is not yet checked."""
        network = network or self.networks[0]
        is_first = network == self.networks[0]
        preset = override(lora(), {"model.train_module": network, **(chosen or {})}, PROGRAM)
        preset = replace(preset, training=preset.training.as_preset(), optimizer=preset.optimizer.as_preset())
        config = self._with_own_settings(preset)
        if len(self.networks) > 1:  # undo what is meant for the other
            others = "model.train_module", *unused_settings(network), *(() if is_first else _NOT_FOR_A_SECOND_RUN)
            leaves = leaf_fields(preset)
            config = override(config, {name: leaves[name][0] for name in others}, PROGRAM, given=False)
        for source, values in self.network_documents[network]:
            config = with_document(config, values, source)
        config = LaunchSettings(config, world_size=1).config
        data, evaluation = replace(config.data, path=(self.recordings,)), config.evaluation
        uses_whisper = evaluation.scores != "off" or evaluation.asks_for_scores
        if self.transcribed and uses_whisper and not data.needs_whisper:  # only the verdict needs Whisper
            defaults = lora().data
            evaluation = evaluation.following(data)
            data = replace(data, whisper_model=defaults.whisper_model)
        return replace(
            config,
            data=data,
            evaluation=evaluation,
            training=replace(config.training, output_dir=str(self.output if is_first else self.output / FLOW_RUN)),
            export=replace(config.export, voice_name=self.name),
        )

    def is_given(self, name: str, network: str) -> bool:
        """Tell whether a flag or a file of the user's gives this setting, which must be a whole number."""
        return self.config({name: 1}, network) == self.config({name: 2}, network)

    def _with_own_settings(self, config: CosyVoice3Config) -> CosyVoice3Config:
        for source, values in self.documents:
            config = with_document(config, values, source)
        return override(config, self.flags, "the command line")
