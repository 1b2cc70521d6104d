"""Reading the training settings of CosyVoice's cosyvoice3.yaml as this recipe's. None of its tags is run."""

import sys
from pathlib import Path
from typing import Any, Literal

from tunebook.config.values import flatten, override
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.config.presets import CosyVoice3Config, unused_settings
from tunebook.models.cosyvoice3.constants import BACKBONE, SETTINGS
from tunebook.models.cosyvoice3.hyperyaml import referred_names, resolved_entry
from tunebook.models.cosyvoice3.importers.mindspeed_keys import FLOW_MEL, KEYS, PROCESSOR, Inert, Mapped, read_value
from tunebook.models.cosyvoice3.locate import open_folder
from tunebook.utils.console import is_main_process

_STAGES = "tokenize", "filter", "resample", "compute_fbank", "parse_embedding", "shuffle", "sort", "batch", "padding"
"""The pipeline stages that have settings. MindSpeed-MM has the same ones, under the same names."""
_PLAIN_STAGES = "parquet_opener", "compute_whisper_fbank"
_ADAM_ONLY = ["optimizer.betas", "optimizer.eps"]
_NETWORK = Inert("the model folder describes its networks")
_RULES = {
    **{key.removeprefix(f"{PROCESSOR}."): rule for key, rule in KEYS.items() if key.startswith(PROCESSOR)},
    **{
        key.replace("model", "llm", 1): rule
        for key, rule in KEYS.items()
        if key.startswith(("model.sampling.", "model.length_normalized_loss", "model.lsm_weight", "model.mix_ratio"))
    },
    **dict.fromkeys(("llm.llm_input_size", "llm.llm_output_size", "llm.speech_token_size"), _NETWORK),
    **dict.fromkeys(("llm.llm.pretrain_path", "tokenize.get_tokenizer"), _NETWORK),
    "compute_fbank.feat_extractor": Inert("it is checked when the flow is trained"),
    "compute_fbank.num_frames": Inert("the mel is always made to fit the speech tokens"),
    "train_conf.optim": Mapped("optimizer.name", Literal["adam", "adamw"], convert=lambda _: "adamw"),
    "train_conf.optim_conf.lr": Mapped("optimizer.lr", float),
    "train_conf.optim_conf.betas": Mapped("optimizer.betas", tuple[float, float]),
    "train_conf.optim_conf.eps": Mapped("optimizer.eps", float),
    "train_conf.optim_conf.weight_decay": Mapped("optimizer.weight_decay", float),
    "train_conf.scheduler": Inert("it is read once the flags are in"),
    "train_conf.scheduler_conf": Inert("it is read with the scheduler"),
    "train_conf.max_epoch": Mapped("training.epochs", int),
    "train_conf.grad_clip": Mapped("training.max_grad_norm", float),
    "train_conf.accum_grad": Mapped("training.gradient_accumulation_steps", int),
    "train_conf.log_interval": Inert("there it thins out only the console's lines"),
    "train_conf.save_per_step": Mapped("checkpoint.interval", int),
}


class CosyVoiceFile:
    """The training part of a cosyvoice3.yaml, as settings for `parse_config`."""

    def __init__(self, document: dict[str, Any], name: str) -> None:
        self.name, self._document = name, document
        stages = referred_names(document.get("data_pipeline", []))
        if unknown := [stage for stage in stages if stage not in (*_STAGES, *_PLAIN_STAGES)]:
            raise UserError(f"{name}: data_pipeline has {unknown[0]}, which is code and is never run: remove it")
        sections = ["llm", "train_conf", *(stage for stage in _STAGES if stage in stages or not stages)]
        self._given = _leaves({section: self._entry(section) for section in sections})
        values = {"loss.mean_of_means": True, "model.path": self._model_path(), "data.path": [], **self._translate()}
        # The flags have yet to choose the network, the loss and the optimizer, and another's settings are refused.
        late = {*unused_settings("llm"), *unused_settings("flow"), "loss.normalize", *_ADAM_ONLY}
        self.values = {setting: value for setting, value in values.items() if setting not in late}
        self._late = {setting: value for setting, value in values.items() if setting in late}

    def settle(self, config: CosyVoice3Config) -> CosyVoice3Config:
        if not config.data.path:
            raise UserError(f"{self.name} names no data: give CosyVoice's --train_data as --data.path")
        unused = unused_settings(config.model.train_module)
        unused += _ADAM_ONLY * (config.optimizer.name == "sgd")
        unused += ["loss.normalize", "loss.label_smoothing"] * config.dpo.enabled
        values = self._late | self._schedule(config)
        values = {setting: value for setting, value in values.items() if setting not in unused}
        config = override(config, {s: value for s, value in values.items() if not config.given(s)}, self.name)
        if not config.loader.shuffle and config.loader.shuffle_window == self.values.get("loader.shuffle_window"):
            config = override(config, {"loader.shuffle_window": None}, self.name)
        notes = [f"The model is {config.model.path}.", *self._check_network(config)]
        if config.data.validation_fraction:
            stops = " and may stop early (see --validation.patience)" * bool(config.validation.patience)
            notes.append(f"The run holds clips out for validation{stops}, and exports its best checkpoint.")
        if is_main_process():  # not on stdout, where a dry run prints a file that --config reads
            print("\n  - ".join([f"{self.name} is read as a CosyVoice config.", *notes]), file=sys.stderr, flush=True)
        return config

    def _entry(self, name: str) -> Any:
        return resolved_entry(self._document, name, self.name)

    def _translate(self) -> dict[str, Any]:
        given, values = dict(self._given), {}
        is_dynamic = given.get("batch.batch_type") == "dynamic"
        given.pop("batch.batch_size" if is_dynamic else "batch.max_frames_in_batch", None)
        for key, value in given.items():
            if (rule := _RULES.get(key)) is None:
                raise UserError(f"{self.name}: {key} has no counterpart here: remove it")
            value = read_value(rule, value, f"{self.name}: {key}")
            if isinstance(rule, Mapped):
                values[rule.setting] = rule.convert(value)
        if (interval := values.pop("checkpoint.interval", 0)) > 0:  # it validates whenever it saves
            values |= {"checkpoint.interval": interval, "validation.interval": interval}
        if str(given.get("train_conf.optim")).strip().lower() == "adamw":
            values.setdefault("optimizer.weight_decay", 0.01)  # torch's default
        elif values.get("optimizer.weight_decay"):
            raise UserError(f"{self.name}: adam's weight_decay is an L2 penalty, which we lack: write optim: adamw")
        if isinstance(seed := self._entry("__set_seed3"), list) and seed:
            values["training.seed"] = seed[0]
        return values

    def _schedule(self, config: CosyVoice3Config) -> dict[str, Any]:
        scheduler = self._given.get("train_conf.scheduler", "constantlr")
        if scheduler == "constantlr":  # which takes no warm-up, whatever scheduler_conf says
            return {"optimizer.schedule": "constant"}
        if scheduler != "warmuplr":
            if config.given("optimizer.schedule"):
                return {}
            raise UserError(
                f"{self.name}: the scheduler {scheduler} has no counterpart here: choose one with --optimizer.schedule"
            )
        options = self._given.get("train_conf.scheduler_conf")
        steps = options.get("warmup_steps", 25_000) if isinstance(options, dict) else 25_000
        warmup = {} if config.given("optimizer.warmup_ratio") else {"optimizer.warmup_steps": steps}
        return {"optimizer.schedule": "inverse_sqrt", **warmup}

    def _model_path(self) -> str:
        """Take the model folder that the file names or lies in, else the published model."""
        backbone = Path(str(self._entry("qwen_pretrain_path") or "")).expanduser()
        if backbone.name == BACKBONE:
            return str(backbone.parent)
        home = Path(self.name).expanduser().parent
        return (
            str(home) if (home / SETTINGS).is_file() and (home / BACKBONE).is_dir() else CosyVoice3Config().model.path
        )

    def _check_network(self, config: CosyVoice3Config) -> list[str]:
        """Refuse a mel or a flow objective that the model does not have. Return a note if its sizes differ."""
        module, folder = config.model.train_module, open_folder(config.model.path, "inspect")
        stated, own = (_leaves({module: section}) for section in (self._entry(module), folder.section(module)))
        other = [key for key, value in stated.items() if own.get(key, value) != value and "pretrain_path" not in key]
        other = [key for key in other if not isinstance(_RULES.get(key), Mapped)]
        if objective := [key for key in other if ".cfm_params." in key]:
            raise UserError(
                f"{self.name}: {objective[0]} is {stated[objective[0]]}, but it is read from {folder.root / SETTINGS}, "
                f"which has {own[objective[0]]}. Make the two agree."
            )
        mel = self._given.get("compute_fbank.feat_extractor")
        if module == "flow" and isinstance(mel, dict):
            for key, wanted in (FLOW_MEL | {"mel_hop_size": 480, "mel_center": False}).items():
                if (value := mel.get(name := key.removeprefix("mel_"), wanted)) != wanted:
                    raise UserError(f"{self.name}: feat_extractor.{name} is {value}, but the flow's mel has {wanted}")
        return [f"The model's own sizes are used, and not this file's {', '.join(other)}."] if other else []


def _leaves(entries: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in flatten(entries, _RULES) if value not in (None, {})}
