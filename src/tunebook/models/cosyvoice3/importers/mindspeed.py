"""Reading MindSpeed-MM's CosyVoice3 YAML as this recipe's settings, by the table in mindspeed_keys.py."""

import re
import sys
from operator import attrgetter
from pathlib import Path
from typing import Any

from tunebook.config.base import flag
from tunebook.config.launcher import is_set
from tunebook.config.profiling import fields_without_effect
from tunebook.config.values import convert, flatten, override
from tunebook.config.yaml_io import read_document
from tunebook.errors import UserError, nearest
from tunebook.models.cosyvoice3.config.presets import CosyVoice3Config, unused_settings
from tunebook.models.cosyvoice3.constants import BACKBONE
from tunebook.models.cosyvoice3.importers.mindspeed_keys import FLOW_MEL, KEYS, PROCESSOR, Mapped, read_value
from tunebook.models.cosyvoice3.locate import open_folder
from tunebook.utils.console import is_main_process

_SECTIONS = {key[:end] for key in KEYS for end, letter in enumerate(key) if letter == "."}
_IMPLIED = {"data.validation_fraction": 0, "validation.patience": 0, "loss.mean_of_means": True, "checkpoint.keep": 0}
"""What MindSpeed-MM always does, and so has no key for."""
_WEIGHTS = "model.model_name_or_path"
_DATASET = "data.dataset_param.basic_parameters.dataset"
_BATCH = f"{PROCESSOR}.batch"
_SHARDS = "parallelism.data_parallel_shard_degree"
_DEFAULTS = CosyVoice3Config()


class MindSpeedFile:
    """A MindSpeed-MM config, as settings for `parse_config`."""

    def __init__(self, document: dict[str, Any], name: str) -> None:
        self.name = name
        self._written: dict[str, Any] = {}
        self._given: dict[str, Any] = {}
        for key, value in flatten(document, KEYS):
            self._read(key, value)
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
        unused += unused_settings(config.model.train_module)
        defaults = {name: attrgetter(name)(_DEFAULTS) for name in unused if self._is_from_file(config, name)}
        config = override(config, defaults, self.name)
        if is_main_process():  # not on stdout, where a dry run prints a file that --config reads
            lines = [f"{self.name} is read as a MindSpeed-MM config.", *_describe_run(config), *notes]
            print("\n  - ".join(lines), file=sys.stderr, flush=True)
        return config

    def _read(self, key: str, value: Any) -> None:
        what = f"{self.name}: {key}"
        if key in self._written:
            raise UserError(f"{what} is given twice")
        self._written[key] = value
        if key in _SECTIONS:
            if value not in (None, {}):
                raise UserError(f"{what} is a section of keys, so it cannot be {value!r}")
        elif (rule := KEYS.get(key)) is None:
            raise UserError(f"{self.name}: a MindSpeed-MM config has no key {key}. {_suggest(key)}")
        elif (value := read_value(rule, value, what)) is not None:
            self._given[key] = value
            if isinstance(rule, Mapped):  # against our type too, while the message can still name their key
                override(_DEFAULTS, {rule.setting: rule.convert(value)}, what)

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
        return setting in self.values and attrgetter(setting)(config) == attrgetter(setting)(self._file_config)

    def _check_paths(self, config: CosyVoice3Config) -> None:
        if not config.data.path:
            raise UserError(f"{self.name} has no {_DATASET}: add it, or give --data.path")
        for key in _WEIGHTS, _DATASET, "training.save":
            if isinstance(rule := KEYS[key], Mapped) and self._is_from_file(config, rule.setting):
                self._refuse_placeholder(key, flag(rule.setting))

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
            value = convert(self._written.get(key), float | None, f"{self.name}: {key}")
            if value not in (None, published):
                wanted = "empty" if published is None else published
                raise UserError(
                    f"{self.name}: {key} is {value:g}, but must be {wanted} for the mel that the flow learns"
                )

    def _resolve_auto_sharding(self, config: CosyVoice3Config, notes: list[str]) -> CosyVoice3Config:
        """Turn FSDP2 off where the file's `auto` meets a setting that FSDP2 cannot run with."""
        if config.deepspeed or is_set("ACCELERATE_USE_DEEPSPEED") or config.parallelism.tensor_parallel_degree > 1:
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


def _suggest(key: str) -> str:
    """Find the key that was meant. The usual mistake is a wrong depth; long prefixes make any two keys look alike."""
    section, _, name = key.rpartition(".")
    if section in _SECTIONS:
        beside = {known.rpartition(".")[2] for known in (*KEYS, *_SECTIONS) if known.rpartition(".")[0] == section}
        elsewhere = [known for known in KEYS if known.endswith(f".{name}")]
        return f"Did you mean {' or '.join(elsewhere)}?" if elsewhere else nearest(name, beside)
    suggestion = nearest(key, KEYS)
    return suggestion if suggestion.startswith("Did") else "Our own settings go in flags, or in a second --config file."
