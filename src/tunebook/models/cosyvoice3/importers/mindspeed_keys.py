"""Every key of MindSpeed-MM's CosyVoice3 YAML, and what becomes of it. docs/migrating.md shows this table."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from tunebook.config.values import convert
from tunebook.errors import UserError


@dataclass(frozen=True)
class Mapped:
    """A key that gives one of our settings its value."""

    setting: str
    kind: Any
    """The type of their value."""
    note: str = ""
    convert: Callable[[Any], Any] = lambda value: value


@dataclass(frozen=True)
class Checked:
    """A key with no setting of ours, whose value must be one that we can honour."""

    kind: Any
    reason: str
    required: Any = None
    """None where the right value depends on other keys, or on the model folder."""


@dataclass(frozen=True)
class Inert:
    """A key that cannot change the result."""

    reason: str


def read_value(rule: Mapped | Checked | Inert, value: Any, what: str) -> Any:
    """Convert a key's value to its type in their file, and check it. Return None if it sets nothing."""
    if isinstance(rule, Inert):
        return None
    value = convert(value, rule.kind, what)
    if isinstance(rule, Checked) and rule.required is not None:
        required = str(rule.required).lower()
        if str(value).strip().lower() != required:
            raise UserError(f"{what} is {value}, but must be {required}: {rule.reason}")
    return value


def _seconds(setting: str) -> Mapped:
    return Mapped(setting, float, "divided by 100, from units of 10 ms", lambda value: value / 100)


def _per_second(setting: str) -> Mapped:
    return Mapped(setting, float, "times 100, from tokens per 10 ms", lambda value: round(value * 100, 12))


def _under(prefix: str, rules: dict[str, Mapped | Checked | Inert]) -> dict[str, Mapped | Checked | Inert]:
    return {f"{prefix}.{key}": rule for key, rule in rules.items()}


PROCESSOR = "data.dataset_param.processor"

_NO_EXPERTS = Checked(int, "the model has no experts", 1)
_TRIMMING = "speech tokens are trimmed to uncentred frames of 480 samples at 24 kHz"
_NO_MEL = Inert("the LM needs only the number of mel frames; for the flow it must be the published value")
FLOW_MEL = {"mel_n_fft": 1920, "mel_num_mels": 80, "mel_win_size": 1920, "mel_fmin": 0, "mel_fmax": None}
_NOT_PASSED = Inert("MindSpeed-MM does not pass it to this model's loader")
_IN_FOLDER = Checked(str, "must be CosyVoice-BlankEN beside the weights, unless --model.path replaces all three paths")
_SIZE = Checked(int, "must match the model folder; with --model.path, that folder's size is used")

KEYS: dict[str, Mapped | Checked | Inert] = {
    **_under("parallel", {
        "tensor_parallel_size": Mapped("parallelism.tensor_parallel_degree", int, "above 1 it needs ZeRO-1 or ZeRO-2"),
        "fully_shard_parallel_size": Mapped(
            "parallelism.data_parallel_shard_degree", str, "`auto` is all ranks, where FSDP2 can be used",
            lambda value: -1 if value.strip().lower() == "auto" else value,
        ),
        "fsdp_plan.param_dtype": Mapped("training.precision", Literal["bf16", "fp16", "fp32"]),
        "fsdp_plan.reduce_dtype": Mapped(
            "training.reduce_dtype", Literal["bf16", "fp16", "fp32"], "16 bits become `auto`, the engine's choice",
            lambda value: "fp32" if value == "fp32" else "auto",
        ),
        "recompute": Mapped("training.recompute", bool),
        "context_parallel_size": Checked(int, "there is no ring attention; use ulysses_parallel_size", 1),
        "ulysses_parallel_size": Mapped("parallelism.context_parallel_degree", int),
        "expert_parallel_size": _NO_EXPERTS,
        "expert_fully_shard_parallel_size": _NO_EXPERTS,
    }),
    **_under("training", {
        "micro_batch_size": Checked(int, "must equal batch_size when batches are static"),
        "gradient_accumulation_steps": Mapped("training.gradient_accumulation_steps", int),
        "seed": Mapped("training.seed", int),
        "lr": Mapped("optimizer.lr", float),
        "lr_decay_style": Mapped("optimizer.schedule", Literal["constant", "linear", "cosine"]),
        "lr_warmup_ratio": Mapped("optimizer.warmup_ratio", float),
        "weight_decay": Mapped("optimizer.weight_decay", float),
        "train_iters": Mapped("training.steps", int),
        "clip_grad": Mapped("training.max_grad_norm", float),
        "init_model_with_meta_device": Inert("the model is always built on the meta device"),
        "optimizer": Mapped(
            "optimizer.name", Literal["adamw", "adamw_swap", "muon"], "`adamw_swap` adds --training.swap-optimizer",
            lambda value: value.removesuffix("_swap"),
        ),
        "adam_fused": Mapped("optimizer.fused", bool),
        "save_interval": Mapped("checkpoint.interval", int),
        "save": Mapped("training.output_dir", str | None),
        "load": Mapped("checkpoint.load", str | None, "takes tunebook's checkpoints only"),
        "use_deter_comp": Mapped("training.deterministic", bool),
        "allow_hf32": Mapped("training.allow_tf32", bool, "here it covers matmuls too"),
        "log_interval": Mapped("training.log_interval", int),
        "plugin": Inert("the model and the data readers are built in"),
    }),
    **_under("data.dataset_param", {
        "dataset_type": Checked(str, "this recipe reads speech", "cosyvoice"),
        "preprocess_parameters": Inert("MindSpeed-MM does not read it for this model"),
        "basic_parameters.dataset_dir": Inert("MindSpeed-MM does not read it for this model"),
        "basic_parameters.dataset": Mapped(
            "data.path", tuple[str, ...], "split at commas",
            lambda lists: [path.strip() for text in lists for path in text.split(",") if path.strip()],
        ),
        "shuffle": Mapped(
            "loader.shuffle_window", bool, "`true` shuffles the whole set, in place of the window", lambda _: None
        ),
        "partition": Checked(bool, "ranks always take different samples", True),
    }),
    **_under(PROCESSOR, {
        "tokenize.token_path": _IN_FOLDER,
        "tokenize.skip_special_tokens": Inert("it affects only decoding"),
        "tokenize.allowed_special": Inert("MindSpeed-MM's tokenizer ignores it"),
        "filter.max_length": _seconds("data.max_seconds"),
        "filter.min_length": _seconds("data.min_seconds"),
        "filter.token_max_length": Mapped("data.max_text_tokens", int),
        "filter.token_min_length": Mapped("data.min_text_tokens", int),
        "filter.min_output_input_ratio": _per_second("data.min_tokens_per_second"),
        "filter.max_output_input_ratio": _per_second("data.max_tokens_per_second"),
        "resample.resample_rate": Checked(int, _TRIMMING, 24000),
        "resample.min_sample_rate": Mapped("data.min_sample_rate", int),
        "compute_fbank.token_mel_ratio": Mapped("data.trim_to_mel", Literal[0, 2], "2 trims, and 0 does not", bool),
        "compute_fbank.mel_n_fft": _NO_MEL,
        "compute_fbank.mel_num_mels": _NO_MEL,
        "compute_fbank.mel_sampling_rate": Checked(int, _TRIMMING, 24000),
        "compute_fbank.mel_hop_size": Checked(int, _TRIMMING, 480),
        "compute_fbank.mel_win_size": _NO_MEL,
        "compute_fbank.mel_fmin": _NO_MEL,
        "compute_fbank.mel_fmax": _NO_MEL,
        "compute_fbank.mel_center": Checked(bool, _TRIMMING, False),
        "parse_embedding.normalize": Inert("the LM takes no speaker vector, and the flow always normalises it"),
        "shuffle.shuffle_size": Mapped("loader.shuffle_window", int),
        "sort.sort_size": Mapped("loader.sort_window", int),
        "batch.batch_type": Checked(Literal["static", "dynamic"], "`static` or `dynamic`: picks one of the next two"),
        "batch.batch_size": Mapped("training.micro_batch_size", int, "when static"),
        "batch.max_frames_in_batch": Mapped(
            "training.seconds_budget", int, "when dynamic; divided by 50, from mel frames", lambda value: value / 50
        ),
        "padding.use_spk_embedding": Mapped(
            "flow.speaker_vector", bool, "for the flow: `speaker` if true, else `utterance`",
            lambda value: "speaker" if value else "utterance",
        ),
    }),
    **_under("data.dataloader_param", {
        "dataloader_mode": _NOT_PASSED,
        "sampler_type": _NOT_PASSED,
        "num_workers": Mapped("loader.num_workers", int),
        "prefetch_factor": Mapped("loader.prefetch_factor", int | None),
        "pin_memory": Mapped("loader.pin_memory", bool),
        "shuffle": _NOT_PASSED,
        "drop_last": _NOT_PASSED,
        "collate_param.model_name": _NOT_PASSED,
    }),
    **_under("model", {
        "model_id": Checked(str, "this recipe trains no other model", "cosyvoice3_lm"),
        "model_name_or_path": Mapped("model.path", str, "a missing file is an error"),
        "trust_remote_code": Inert("no code is ever run from a model folder"),
        "train_moudule": Mapped(
            "model.train_module", Literal["llm", "flow"], "keys that only the other network uses are then passed over"
        ),
        "llm_input_size": _SIZE,
        "llm_output_size": _SIZE,
        "speech_token_size": _SIZE,
        "length_normalized_loss": Mapped(
            "loss.normalize", bool, "`token` if true, else `sample`", lambda value: "token" if value else "sample"
        ),
        "lsm_weight": Mapped("loss.label_smoothing", float),
        "mix_ratio": Mapped("model.mix_ratio", tuple[int, int]),
        "llm_encoder": _IN_FOLDER,
        "sampling.top_p": Mapped("sampling.top_p", float),
        "sampling.top_k": Mapped("sampling.top_k", int),
        "sampling.win_size": Mapped("sampling.win_size", int),
        "sampling.tau_r": Mapped("sampling.tau_r", float),
    }),
    **_under("tools.profile", {
        "enable": Mapped("profiling.enabled", bool),
        "profile_type": Checked(str, "the window is fixed before the run", "static"),
        "ranks": Mapped("profiling.ranks", tuple[int, ...]),
        "static_param.level": Mapped("profiling.npu_level", str),
        "static_param.with_stack": Mapped("profiling.with_stack", bool),
        "static_param.with_memory": Mapped("profiling.with_memory", bool),
        "static_param.record_shapes": Mapped("profiling.record_shapes", bool),
        "static_param.with_cpu": Mapped("profiling.with_cpu", bool),
        "static_param.save_path": Mapped("profiling.output_dir", str),
        "static_param.start_step": Mapped(
            "profiling.first_step", int, "plus 1, as it counts the steps to skip", lambda value: value + 1
        ),
        "static_param.end_step": Mapped("profiling.last_step", int),
        "static_param.data_simplification": Mapped("profiling.npu_simplify", bool),
        "static_param.aic_metrics_type": Mapped("profiling.npu_metrics", str),
    }),
    **_under("tools.memory_profile", {
        "enable": Mapped("profiling.snapshot", bool),
        "start_step": Mapped("profiling.snapshot_first_step", int),
        "end_step": Mapped(
            "profiling.snapshot_last_step", int, "minus 1, as that step is left out", lambda value: value - 1
        ),
        "save_path": Mapped("profiling.snapshot_dir", str),
        "dump_ranks": Mapped("profiling.snapshot_ranks", tuple[int, ...]),
        "stacks": Mapped("profiling.snapshot_stacks", str),
        "max_entries": Mapped("profiling.snapshot_max_entries", int | None),
        "mem_info": Mapped("profiling.step_peaks", bool),
    }),
}  # fmt: skip
