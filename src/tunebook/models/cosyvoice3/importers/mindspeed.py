"""Reading MindSpeed-MM's CosyVoice3 YAML as this recipe's settings, by the table in mindspeed_keys.py."""

import re
import sys
from collections.abc import Iterator, Mapping
from operator import attrgetter
from pathlib import Path
from typing import Any

from tunebook.config.profiling import fields_without_effect
from tunebook.config.values import convert, override
from tunebook.config.yaml_io import read_document
from tunebook.config.zero import uses_deepspeed
from tunebook.errors import UserError, nearest
from tunebook.models.cosyvoice3.config.presets import CosyVoice3Config, unused_settings
from tunebook.models.cosyvoice3.constants import BACKBONE
from tunebook.models.cosyvoice3.importers.mindspeed_keys import FLOW_MEL, KEYS, PROCESSOR, Inert, Mapped
from tunebook.models.cosyvoice3.locate import open_folder
from tunebook.utils.console import is_main_process

_MARKS = "parallel.", "tools.", "training.train_iters", "data.dataset_param.", "model.model_id"
"""Keys that none of our files has, even by a likely slip."""
_SECTIONS = {key[:end] for key in KEYS for end, letter in enumerate(key) if letter == "."}
_IMPLIED = {"data.validation_fraction": 0, "validation.patience": 0, "loss.mean_of_means": True, "checkpoint.keep": 0}
"""What MindSpeed-MM always does, and so has no key for."""
_WEIGHTS = "model.model_name_or_path"
_DATASET = "data.dataset_param.basic_parameters.dataset"
_BATCH = f"{PROCESSOR}.batch"
_SHARDS = "parallelism.data_parallel_shard_degree"
_DEFAULTS = CosyVoice3Config()


def import_config(document: dict[str, Any], name: str) -> "MindSpeedFile | None":
    """Read the document, if it is one of MindSpeed-MM's."""
    leaves = list(_leaves(document))
    return MindSpeedFile(leaves, name) if any(key.startswith(_MARKS) for key, _ in leaves) else None


class MindSpeedFile:
    """A MindSpeed-MM config, as settings for `parse_config`."""

    def __init__(self, leaves: list[tuple[str, Any]], name: str) -> None:
        self.name, self._leaves = name, dict(leaves)
        self._given: dict[str, Any] = {}
        for key, value in leaves:
            if key in self._given:
                raise UserError(f"{name}: {key} is given twice")
            self._given[key] = self._read(key, value)
        self._given = {key: value for key, value in self._given.items() if value is not None}
        self.values = self._translate()
        self._file_config = override(_DEFAULTS, self.values, name)

    def settle(self, config: CosyVoice3Config) -> CosyVoice3Config:
        self._check_paths(config)
        notes = self._check_model(config)
        if config.model.train_module == "flow":
            self._check_mel()
        if self._is_from_file(config, _SHARDS) and self._file_config.parallelism.data_parallel_shard_degree == -1:
            config = self._resolve_auto_sharding(config, notes)
        # Their file keeps values for features that are off. Ours would be refused as having no effect.
        unused = [f"profiling.{field}" for field in fields_without_effect(config.profiling)]
        unused += [] if config.loader.num_workers else ["loader.prefetch_factor"]
        unused += [] if config.loader.shuffle else ["loader.shuffle_window"]
        unused += [] if config.data.validation_fraction else ["validation.patience"]
        unused += [f"{part}.{n}" for part, names in unused_settings(config.model.train_module).items() for n in names]
        config = override(config, {s: _get(_DEFAULTS, s) for s in unused if self._is_from_file(config, s)}, self.name)
        if is_main_process():  # not on stdout, where a dry run prints a file that --config reads
            lines = [f"{self.name} is read as a MindSpeed-MM config.", *_describe_run(config), *notes]
            print("\n  - ".join(lines), file=sys.stderr, flush=True)
        return config

    def _read(self, key: str, value: Any) -> Any:
        """Convert and check the value of one key. Return None if it sets nothing."""
        if (rule := KEYS.get(key)) is None:
            if key not in _SECTIONS:
                raise UserError(f"{self.name}: a MindSpeed-MM config has no key {key}. {_suggest(key)}")
            if value is not None:
                raise UserError(f"{self.name}: {key} is a section of keys, so it cannot be {value!r}")
            return None
        if isinstance(rule, Inert):
            return None
        value = convert(value, rule.kind, f"{self.name}: {key}")
        if isinstance(rule, Mapped):  # against our type too, while the message can still name their key
            if value is not None:
                override(_DEFAULTS, {rule.setting: rule.convert(value)}, f"{self.name}: {key}")
        elif rule.required is not None and str(value).strip().lower() != (wanted := str(rule.required).lower()):
            raise UserError(f"{self.name}: {key} is {value}, but must be {wanted}: {rule.reason}")
        return value

    def _translate(self) -> dict[str, Any]:
        given = dict(self._given)
        self._choose_batching(given)
        shuffle_all = "data.dataset_param.shuffle"
        given.pop(f"{PROCESSOR}.shuffle.shuffle_size" if given.get(shuffle_all) else shuffle_all, None)
        rules = {key: rule for key in given if isinstance(rule := KEYS[key], Mapped)}
        values = _IMPLIED | {rule.setting: rule.convert(given[key]) for key, rule in rules.items()}
        if "training.optimizer" in given:
            values["training.swap_optimizer"] = given["training.optimizer"] == "adamw_swap"
        # Without these two, the demo's would be trained on.
        return {"model.path": _DEFAULTS.model.path, "data.path": []} | values

    def _choose_batching(self, given: dict[str, Any]) -> None:
        """Remove from `given` the batch size key that the batch type does not use."""
        count, frames = f"{_BATCH}.batch_size", f"{_BATCH}.max_frames_in_batch"
        if given.get(f"{_BATCH}.batch_type") == "dynamic":
            given.pop(count, None)
            if frames not in given:
                raise UserError(f"{self.name}: dynamic batches need {frames}")
            return
        given.pop(frames, None)
        if (size := given.get("training.micro_batch_size")) is not None and given.setdefault(count, size) != size:
            raise UserError(f"{self.name}: training.micro_batch_size is {size}, but {count} is {given[count]}")

    def _is_from_file(self, config: CosyVoice3Config, setting: str) -> bool:
        """Tell whether the setting still has the value that this file gave it."""
        return setting in self.values and _get(config, setting) == _get(self._file_config, setting)

    def _check_paths(self, config: CosyVoice3Config) -> None:
        if not config.data.path:
            raise UserError(f"{self.name} has no {_DATASET}: add it, or give --data.path")
        for key, option in (_WEIGHTS, "--model.path"), (_DATASET, "--data.path"):
            if self._is_from_file(config, option.removeprefix("--")):
                self._refuse_placeholder(key, option)
        if self._is_from_file(config, "training.output_dir"):
            self._refuse_placeholder("training.save", "--training.output-dir")

    def _refuse_placeholder(self, key: str, option: str) -> None:
        if found := re.search(r"<[\w -]+>", str(self._given.get(key, ""))):
            raise UserError(f"{self.name}: {key} still holds the placeholder {found[0]}. Fill it in, or give {option}.")

    def _check_model(self, config: CosyVoice3Config) -> list[str]:
        """Check the file's paths and sizes against the model. Return a note for each size that --model.path changes."""
        replaced = not self._is_from_file(config, "model.path")
        try:
            folder = open_folder(config.model.path, "inspect")
        except UserError as error:
            raise error if replaced else UserError(f"{self.name}: {_WEIGHTS} cannot be used: {error}") from None
        backbone = folder.root / BACKBONE
        for key in f"{PROCESSOR}.tokenize.token_path", "model.llm_encoder":
            if not replaced and key in self._given:
                self._refuse_placeholder(key, "--model.path")
                if Path(self._given[key]).expanduser().resolve() != backbone.resolve():
                    raise UserError(
                        f"{self.name}: {key} is {self._given[key]}, but the weights' folder has its own, {backbone}. "
                        "Give the model folder as --model.path, which replaces all three paths."
                    )
        width = read_document(backbone / "config.json").get("hidden_size")
        sizes = {"llm_input_size": width, "llm_output_size": width, "speech_token_size": folder.speech_token_size}
        stated = {name: self._given.get(f"model.{name}", size) for name, size in sizes.items()}
        differences = [
            f"model.{n} is {stated[n]}, but {folder.root} has {s}" for n, s in sizes.items() if stated[n] != s
        ]
        if differences and not replaced:
            raise UserError(f"{self.name}: {'; '.join(differences)}")
        return [f"{difference}, which is used." for difference in differences]

    def _check_mel(self) -> None:
        for name, published in FLOW_MEL.items():
            key = f"{PROCESSOR}.compute_fbank.{name}"
            value = convert(self._leaves.get(key), float | None, f"{self.name}: {key}")
            if value not in (None, published):
                wanted = "empty" if published is None else published
                raise UserError(
                    f"{self.name}: {key} is {value:g}, but must be {wanted} for the mel that the flow learns"
                )

    def _resolve_auto_sharding(self, config: CosyVoice3Config, notes: list[str]) -> CosyVoice3Config:
        """Turn FSDP2 off where the file's `auto` meets a setting that FSDP2 cannot run with."""
        if uses_deepspeed(config) or config.parallelism.tensor_parallel_degree > 1:
            degree, engine = None, "DeepSpeed"
        elif config.optimizer.name == "muon" or config.training.swap_optimizer:
            degree, engine = 1, "DDP, as this optimizer cannot run under FSDP2"
        else:
            return config
        notes.append(f"fully_shard_parallel_size: auto gives way to {engine}.")
        return override(config, {_SHARDS: degree}, self.name)


def _describe_run(config: CosyVoice3Config) -> list[str]:
    """Say how this run will differ from what a user of either trainer expects."""
    if not config.data.validation_fraction:
        run = "No clip is held out and the run never stops early; --data.validation-fraction 0.02 adds validation."
    else:
        stops = "may stop early" if config.validation.patience else "takes every step (see --validation.patience)"
        run = f"Clips are held out for validation. The run {stops}, and exports its best checkpoint."
    return [
        run,
        "Unlike there, copies of a clip are dropped, and clips with no instruction get one (see --data.instruct).",
    ]


def _leaves(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in section.items():
        key = prefix + str(name).strip().lower().replace("-", "_")
        if isinstance(value, Mapping) and key not in KEYS:
            yield from _leaves(value, f"{key}.") if value else [(key, None)]
        else:
            yield key, value


def _suggest(key: str) -> str:
    """Find the key that was meant. The usual mistake is a wrong depth; long prefixes make any two keys look alike."""
    section, _, name = key.rpartition(".")
    if section in _SECTIONS:
        beside = {known.rpartition(".")[2] for known in (*KEYS, *_SECTIONS) if known.rpartition(".")[0] == section}
        elsewhere = [known for known in KEYS if known.endswith(f".{name}")]
        return f"Did you mean {' or '.join(elsewhere)}?" if elsewhere else nearest(name, beside)
    suggestion = nearest(key, KEYS)
    return suggestion if suggestion.startswith("Did") else "Our own settings go in flags, or in a second --config file."


def _get(config: CosyVoice3Config, setting: str) -> Any:
    return attrgetter(setting)(config)
