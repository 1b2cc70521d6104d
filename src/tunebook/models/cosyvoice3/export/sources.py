"""What an export is made from: checkpoints of the LM, of the flow or of both, and a base that fits them."""

import collections
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tunebook.config.parse import read_saved
from tunebook.config.values import override
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.config.presets import CosyVoice3Config
from tunebook.models.cosyvoice3.data.held_out import DATA_REPORT
from tunebook.models.cosyvoice3.data.store import model_digests
from tunebook.models.cosyvoice3.export.choice import CHOICE, Choice
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.locate import open_folder, stored_language
from tunebook.training.checkpoints import CONFIG, Checkpoint
from tunebook.utils.files import digest
from tunebook.utils.hub import absolute_model_name, use_revisions_of
from tunebook.utils.manifest import read_manifest


@dataclass(frozen=True)
class _ReportedSource:
    language: str | None = None
    kept_hours: float = 0


@dataclass(frozen=True)
class _Report:
    sources: list[_ReportedSource]


@dataclass(frozen=True)
class ExportSource:
    """One network of an export. Several checkpoints are of one run, and are averaged."""

    checkpoints: Sequence[Checkpoint]
    config: CosyVoice3Config
    base_name: str
    base: ModelFolder

    @property
    def module(self) -> str:
        return self.config.model.train_module

    @property
    def run(self) -> Path:
        return self.checkpoints[0].path.parent

    @property
    def steps(self) -> list[int]:
        return [checkpoint.progress.step for checkpoint in self.checkpoints]

    @property
    def new_tags(self) -> tuple[str, ...]:
        return self.config.data.new_tags if self.module == "llm" else ()

    @property
    def language(self) -> str | None:
        """Name the language of most of the run's speech, or else that of its base."""
        hours = collections.defaultdict[str, float](float)
        with contextlib.suppress(UserError):  # a checkpoint exports without its run
            for source in read_manifest(self.run / DATA_REPORT, _Report).sources:
                if source.language:
                    hours[source.language] += source.kept_hours
        return max(hours, key=hours.__getitem__, default=stored_language(self.base.root))

    @property
    def has_adapter(self) -> bool:
        """Tell whether an adapter is exported too. A mean of several gets none, as its rank is higher than theirs."""
        return self.config.lora.enabled and len(self.checkpoints) == 1


def open_export_sources(
    checkpoints: Sequence[Checkpoint], model_path: str = "", config: CosyVoice3Config | None = None
) -> list[ExportSource]:
    """Group checkpoints by the network that they trained, the LM first, and open the base of each."""
    groups: dict[str, tuple[CosyVoice3Config, list[Checkpoint]]] = {}
    for checkpoint in sorted(checkpoints, key=lambda checkpoint: checkpoint.progress.step):
        own = config or read_saved(CosyVoice3Config(), checkpoint.path / CONFIG)
        _, group = groups.get(module := own.model.train_module, (own, []))
        if any(other.path.resolve() == checkpoint.path.resolve() for other in group):
            raise UserError(f"--checkpoint names {checkpoint.path} twice")
        if group and group[0].path.parent.resolve() != checkpoint.path.parent.resolve():
            raise UserError(
                f"{group[0].path} and {checkpoint.path} are of two runs that both trained the {module}. "
                "Give one LM run and one flow run; only checkpoints of the same run are averaged."
            )
        groups[module] = own, [*group, checkpoint]
    sources = []
    for own, group in (groups[module] for module in ("llm", "flow") if module in groups):
        name = absolute_model_name(model_path or own.model.path)  # an adapter finds its base by this name
        use_revisions_of(group[0].path.parent)
        sources.append(ExportSource(group, own, name, open_folder(name)))
    return sources


def open_chosen_sources(run: Path, choice: Choice, model_path: str = "") -> list[ExportSource]:
    """Open the networks that `voice` has trained in this folder, whether it kept them or not."""
    sources = []
    for path in map(run.joinpath, choice.checkpoints.values()):
        if not path.is_dir():
            raise UserError(f"{path}, which {CHOICE} names, has gone: give the `voice` command again")
        checkpoint = Checkpoint.open(path)
        config = override(read_saved(CosyVoice3Config(), path / CONFIG), choice.settings, str(run / CHOICE))
        sources += open_export_sources([checkpoint], model_path, config)
    return sources


def common_base(sources: Sequence[ExportSource]) -> ExportSource:
    """Choose the source whose base gives the export its other files. It must hold what both networks started from."""
    lm, flow = sources[0], sources[-1]
    if lm.base.root.resolve() == flow.base.root.resolve() and lm.base.flow_checkpoint == flow.base.flow_checkpoint:
        return lm
    ours, theirs = model_digests(lm.base), model_digests(flow.base)
    other = [name for name in ours if ours[name] != theirs[name]]
    if not other:
        flows = lm.base.flow_weights, flow.base.flow_weights
        if _have_same_bytes(*flows) and lm.base.section("flow") == flow.base.section("flow"):
            return lm
        if _have_same_bytes(lm.base.weights, flow.base.weights) and lm.base.lm_settings == flow.base.lm_settings:
            return flow
    raise UserError(
        f"{lm.run} and {flow.run} cannot be combined, as they started from different models: {lm.base.root} and "
        f"{flow.base.root} differ in their {' and '.join(other or ['LM', 'flow'])}. "
        "Train the flow from the LM run's base, or from its export."
    )


def _have_same_bytes(first: Path, second: Path) -> bool:
    return first.is_file() and second.is_file() and digest(first) == digest(second)
