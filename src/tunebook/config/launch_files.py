"""One rule for DeepSpeed JSONs and accelerate files: "auto" takes the setting, a value in a file is used where the user
gave none, and two given values that differ are refused."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any, Generic, TypeVar

from tunebook.config import accelerate_file, zero
from tunebook.config.base import flag, refuse
from tunebook.config.file_values import FileValue, LaunchFile, format_value
from tunebook.config.launcher import Ranks
from tunebook.config.sections import RecipeConfig
from tunebook.config.values import override
from tunebook.errors import UserError
from tunebook.utils.files import find_file

C = TypeVar("C", bound=RecipeConfig)

_SIZE, _ACCUMULATION = "training.micro_batch_size", "training.gradient_accumulation_steps"
_WARMUP_SHAPE = "optimizer.warmup_type", "optimizer.warmup_min_ratio"


class LaunchSettings(Generic[C]):
    """Settings with the launch files' values in them. Applying the files a second time changes nothing."""

    def __init__(
        self, config: C, world_size: int | None = None, file_of: Callable[[str], str | None] = lambda _: None
    ) -> None:
        """Apply the launch files to `config`. Without `world_size`, a JSON's train_batch_size is left for a later
        pass. `file_of` names the settings file that gave a setting, if one did."""
        self.config, self._file_of = config, file_of
        self._taken: dict[str, FileValue] = {}
        self._problems: list[str] = []
        launcher = accelerate_file.read_accelerate_file()
        json = self._choose_json(launcher)
        self._files = [launcher, json] if json else [launcher]
        values = [value for file in self._files for value in file.values if value.setting != "deepspeed"]
        # The warm-up's shape depends on its length, and its floor on the peak learning rate.
        values.sort(key=lambda v: (v.setting in _WARMUP_SHAPE or v.key == zero.WARMUP_FLOOR, v.implied))
        for value in values:
            self._apply(value)
        if json:
            self._check_precision(json)
            if json.global_batch is not None and world_size:
                self._split_batch(json, json.global_batch, world_size)
        self._problems += [problem for file in self._files for problem in file.problems]
        refuse(self._problems, "this run cannot start")

    def summary(self) -> list[str]:
        lines = []
        for file in self._files:
            if taken := [_as_flag(v) for v in self._taken.values() if v.file == file.name and v.value is not False]:
                lines.append(f"From {file.name}: {' '.join(taken)}")
            if file.unused:
                lines.append(f"Not used from {file.name}: {'; '.join(file.unused)}")
        return lines

    @contextlib.contextmanager
    def naming_sources(self) -> Iterator[None]:
        """Add to an error about a flag the key that set it, as that is what the user has to change."""
        try:
            yield
        except UserError as error:
            flags = set(re.findall(r"--[\w.-]*\w", str(error)))
            notes = [
                f"{flag(setting)} comes from a file, where {value.key} is {format_value(value.written)}: "
                f"to change it, {value.removal}"
                for setting, value in self._taken.items()
                if flag(setting) in flags and not value.implied
            ]
            if not notes:
                raise
            raise UserError("\n  ".join([str(error), *notes])) from error

    def _choose_json(self, launcher: LaunchFile) -> zero.DeepSpeedJson | None:
        """Take ours, else the one that the accelerate file names, else the shipped one that fits its options."""
        name = self.config.deepspeed or accelerate_file.named_json()
        shipped = next((value for value in launcher.values if value.setting == "deepspeed"), None)
        if shipped and not (name and self.config.given("deepspeed")):
            name = shipped.value
        if not name:
            return None
        json = zero.read_json(name)
        self.config = dataclasses.replace(self.config, deepspeed=json.name)
        if shipped and json.name == str(find_file(shipped.value)):
            self._taken["deepspeed"] = shipped

        inline: dict[str, tuple[Any, Any]] = {"zero_stage": (accelerate_file.inline_stage(), json.stage)}
        if json.stage == 3:
            device = json.get("zero_optimization.offload_param.device") or "none"
            inline["offload_param_device"] = accelerate_file.inline_offload("param"), device
        for key, (theirs, ours) in inline.items():
            if theirs not in (None, ours) and not launcher.problems:
                other = "remove deepspeed_config_file" if accelerate_file.named_json() else "leave out --deepspeed"
                self._problems.append(
                    f"{launcher.name} sets {key} to {theirs}, but {json.name} has {ours}: "
                    f"{other}, or remove {key} from {launcher.name}"
                )
        return json

    def _apply(self, value: FileValue) -> None:
        setting, optimizer = value.setting, self.config.optimizer
        if setting in _WARMUP_SHAPE and not (optimizer.warmup_steps or optimizer.warmup_ratio):
            return
        if setting == _SIZE and value.value == 1 and self.config.training.micro_batch_size is None:
            return  # a micro-batch that is filled to a budget is one batch to DeepSpeed
        if value.key == zero.WARMUP_FLOOR:
            value = dataclasses.replace(value, value=value.value / (optimizer.lr or math.inf))
        changed = override(self.config, {setting: value.value}, f"{value.file}, {value.key}")
        value = dataclasses.replace(value, value=attrgetter(setting)(changed))
        existing = self._given(setting)
        if existing is None:
            self.config = changed
        elif existing != setting or not _same_value(setting, attrgetter(setting)(self.config), value.value):
            if not value.implied:
                self._report_conflict(value, existing)
            return
        self._taken.setdefault(setting, value)

    def _given(self, setting: str) -> str | None:
        """Name the setting, or the alternative to it, that already has a value from the user or a file."""
        prefix, _, name = setting.partition(".")
        section = getattr(self.config, prefix)
        group = next((group for group in section.ALTERNATIVES if name in group), (name,))
        given = [field for field in group if section.given(field) and getattr(section, field) is not None]
        if not given or (name == "precision" and section.precision == "auto"):
            return None
        return f"{prefix}.{given[0]}"

    def _report_conflict(self, value: FileValue, existing: str) -> None:
        ours = format_value(attrgetter(existing)(self.config))
        if other := self._taken.get(existing):
            statement, remedy = other.statement, other.removal
        elif file := self._file_of(existing):
            statement = f"{file} sets {existing} to {ours}"
            has_flag = value.value is not None and not isinstance(value.value, bool)
            remedy = f"give {_as_flag(value)}" if has_flag else f"remove that from {file}"
        else:
            statement, remedy = f"{flag(existing)} is {ours}", f"leave out {flag(existing)}"
        self._problems.append(f"{value.statement}, but {statement}: {remedy}, or {value.removal}")

    def _check_precision(self, json: zero.DeepSpeedJson) -> None:
        setting, kind = "training.precision", self.config.training.precision
        if kind in json.excluded_precisions:
            self._report_conflict(FileValue(setting, None, json.name, f"{kind}.enabled", False), setting)

    def _split_batch(self, json: zero.DeepSpeedJson, total: int, world_size: int) -> None:
        """Meet train_batch_size with whichever of the micro-batch size and the accumulation nobody gave."""
        training, replicas = self.config.training, self.config.parallelism.replicas(world_size)
        size, passes, share = training.samples_per_batch or 1, training.gradient_accumulation_steps, total // replicas
        if min(size, passes) < 1:
            return  # the settings' own check says so
        size_is_free = training.samples_per_batch and not self._given(_SIZE)
        if size_is_free and size * passes != share:
            if self._given(_ACCUMULATION):
                size = max(1, share // passes)
            else:  # no larger than the preset's, so that it fits as well
                size = next(count for count in range(size, 0, -1) if share % count == 0)
        if not self._given(_ACCUMULATION):
            passes = max(1, share // size)
        if training.automatic_size == "micro_batch_size":
            self._report_conflict(FileValue(_SIZE, None, json.name, "train_batch_size", total), _SIZE)
        elif size * passes * replicas != total:
            self._problems.append(
                f"{json.name} sets train_batch_size to {total}, but {flag(_SIZE)} {size} x {flag(_ACCUMULATION)} "
                f"{passes} x {replicas} ranks is {size * passes * replicas}: remove train_batch_size from {json.name}"
            )
        else:
            for setting, count in (_SIZE, size), (_ACCUMULATION, passes):
                self._apply(FileValue(setting, count, json.name, "train_batch_size", total))


def _same_value(setting: str, ours: Any, theirs: Any) -> bool:
    if setting == "parallelism.data_parallel_shard_degree" and ours == -1:
        return theirs in (-1, Ranks.from_environment().world_size)
    return math.isclose(ours, theirs) if isinstance(theirs, float) else bool(ours == theirs)


def _as_flag(value: FileValue) -> str:
    return flag(value.setting) if value.value is True else f"{flag(value.setting)} {format_value(value.value)}"
