"""The recipe's settings and its presets."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Annotated, Literal

from pydantic import Field

from tunebook.config.base import Count, Fraction, Origin, Section, flag
from tunebook.config.sections import (
    CheckpointConfig,
    LoraConfig,
    LossConfig,
    ModelConfig,
    OptimizerConfig,
    RecipeConfig,
    TrainingConfig,
)
from tunebook.models.cosyvoice3.config.data import PROMPT_FIELDS, SpeechDataConfig
from tunebook.models.cosyvoice3.config.evaluation import EvaluationConfig
from tunebook.models.cosyvoice3.constants import DEMO, PUBLISHED_MODEL


@dataclass(frozen=True, kw_only=True)
class SpeechModelConfig(ModelConfig):
    """The model to start from."""

    path: str = PUBLISHED_MODEL
    """A model folder, a weights file inside one (such as llm.rl.pt), or either by its Hugging Face name.
    MODEL+FILE puts a checkpoint of CosyVoice's own trainer in place of the LM's or the flow's weights."""
    train_module: Literal["llm", "flow"] = "llm"
    """The network to train: llm turns text into speech tokens, and flow turns those into a mel spectrogram."""
    interleave_probability: Fraction = 0.5
    """How often a sample alternates blocks of text and speech, which keeps streamed input working."""
    mix_ratio: tuple[Count, Count] | None = None
    """Text and speech tokens in each such block. By default the folder's: 5 15."""
    compile: Literal["auto", "on", "off"] = "auto"
    """Compile the LM's norm, rotation and SwiGLU. auto does so on CUDA, if torch.compile works there."""
    skip_work: bool = True
    """Compute the start that samples share once, and train only the text rows in use. The result is the same."""
    pass_tokens: Annotated[int, Field(ge=0)] | None = None
    """Take a longer row in passes of about this many tokens, for the same result in less memory. By default 1,024 on a
    CPU with few cores, and 0, which leaves rows whole, on an accelerator."""


@dataclass(frozen=True, kw_only=True)
class SpeechLossConfig(LossConfig):
    """How the losses of single targets become the loss of a step."""

    label_smoothing: Annotated[float, Field(ge=0, le=0.99)] = 0.0
    """The probability that is spread over the wrong tokens, in a KL divergence."""


@dataclass(frozen=True, kw_only=True)
class SpeechLoraConfig(LoraConfig):
    """Train low-rank adapters in place of the weights."""

    train_speech_head: bool = False
    """Also train the whole output layer."""
    train_speech_embedding: bool = False
    """Also train the whole table of speech tokens."""

    @property
    def also_train(self) -> tuple[str, ...]:
        return ("llm_decoder",) * self.train_speech_head + ("speech_embedding",) * self.train_speech_embedding


@dataclass(frozen=True, kw_only=True)
class SamplingConfig(Section):
    """How the exported model draws speech tokens. Each goes into its cosyvoice3.yaml; by default the base's stays."""

    top_p: Annotated[float, Field(ge=0.001, le=1)] | None = None
    """Draw among the likeliest tokens that together have this probability."""
    top_k: Count | None = None
    """Draw among at most this many."""
    win_size: Count | None = None
    """Look for repetition among this many recent tokens."""
    tau_r: Annotated[float, Field(ge=0.001, le=1)] | None = None
    """Draw again when the token already makes up this share of them."""


@dataclass(frozen=True, kw_only=True)
class FlowTrainingConfig(Section):
    """For --model.train-module flow."""

    speaker_vector: Literal["utterance", "speaker"] = "utterance"
    """Give the flow each clip's own vector, as cloning does, or its speaker's mean, as a stored voice does."""
    dropout: Annotated[float, Field(ge=0, le=0.99)] = 0.1
    """Dropout inside each block. Above 0, the result depends on how a step is split among ranks."""
    prompt_probability: Fraction = 0.5
    """How often the start of a clip's mel is given as a prompt, which keeps cloning working."""
    chunked_probability: Fraction = 0.5
    """How often a clip's frames see no further than their own chunk, which keeps streaming working."""
    mel_cache_gb: Annotated[float, Field(ge=0)] = 4
    """Keep the mels in the cache if they fit in this; an hour takes 0.06. Otherwise each epoch decodes the audio."""


@dataclass(frozen=True, kw_only=True)
class DpoConfig(Section):
    """Preference training, on pairs of a chosen and a rejected reading. --preset dpo turns it on."""

    enabled: bool = False
    """Train by direct preference optimisation, against the model that the run starts from."""
    beta: Annotated[float, Field(ge=1e-6)] = 0.1
    """A reward is this times the rise in a reading's log-probability. More keeps the model nearer to its start."""
    log_probs: Literal["sum", "mean"] = "sum"
    """A reading's log-probability: the sum over its speech tokens, or their mean, which needs a far larger beta."""
    supervised_weight: Annotated[float, Field(ge=0)] = 20.0
    """Add this much of the chosen reading's cross-entropy per token. Without it both readings grow unlikely, and the
    speech gets worse while the loss falls."""

    def problems(self) -> list[str]:
        if self.enabled:
            return []
        # A weight of 0 asks for nothing, and saved settings of other runs may have it.
        names = ["beta", "log_probs", *["supervised_weight"] * bool(self.supervised_weight)]
        return self.without_effect("dpo", *names, reason="without --preset dpo or --dpo.enabled")


_LM_ONLY = {
    "model": ("interleave_probability", "mix_ratio", "converters", "compile", "skip_work", "pass_tokens"),
    "data": PROMPT_FIELDS,
    "loss": ("label_smoothing",),
    "lora": ("train_speech_head", "train_speech_embedding"),
    "dpo": ("enabled",),
    "sampling": tuple(field.name for field in fields(SamplingConfig)),
}
_ATTENTION = {"llm": LoraConfig.target_modules, "flow": ("to_q", "to_k", "to_v", "to_out.0")}


def unused_settings(train_module: str) -> dict[str, tuple[str, ...]]:
    """By section, the settings that only the other network has."""
    return _LM_ONLY if train_module == "flow" else {"flow": tuple(field.name for field in fields(FlowTrainingConfig))}


@dataclass(frozen=True, kw_only=True)
class ExportConfig(Section):
    """What the export holds beside the weights."""

    voice_name: str | None = None
    """The name of the run's only voice. By default its speaker's, or else that of its data."""
    max_voices: Annotated[int, Field(ge=0, le=10_000)] = 20
    """Store the voices of at most this many speakers, those with the most audio."""
    vllm: bool = False
    """Also write vllm/, the LM in the Hugging Face layout that vLLM serves."""

    def problems(self) -> list[str]:
        return voice_name_problems("--export.voice-name", self.voice_name)


def voice_name_problems(flag: str, name: str | None) -> list[str]:
    return [f"{flag} is empty"] if name is not None and not name.strip() else []


@dataclass(frozen=True, kw_only=True)
class CosyVoice3Config(RecipeConfig):
    FIXED_ON_RESUME = (
        *RecipeConfig.FIXED_ON_RESUME,
        "loss.label_smoothing",
        "model.interleave",
        "model.mix_ratio",
        "model.train_module",
        "flow.speaker_vector",
        "flow.prompt",
        "flow.chunked",
        "evaluation.best_by",
        "dpo.",
    )
    KEEP_THE_WEIGHTS = (
        *RecipeConfig.KEEP_THE_WEIGHTS,
        *("model.compile", "model.skip_work", "model.pass_tokens", "flow.mel_cache_gb"),
        *("sampling.", "export.", "evaluation."),
    )
    FORMER_DEFAULTS = (("dpo.supervised_weight", 0.0),)
    RUN_FILES = ("voices.pt", "reference.safetensors")

    model: SpeechModelConfig = SpeechModelConfig()
    data: SpeechDataConfig = SpeechDataConfig()
    loss: SpeechLossConfig = SpeechLossConfig()
    lora: SpeechLoraConfig = SpeechLoraConfig()
    sampling: SamplingConfig = SamplingConfig()
    export: ExportConfig = ExportConfig()
    flow: FlowTrainingConfig = FlowTrainingConfig()
    evaluation: EvaluationConfig = EvaluationConfig()
    dpo: DpoConfig = DpoConfig()

    def __post_init__(self, origin: Origin) -> None:
        """By default LoRA adapts attention's four projections, which each network names in its own way."""
        super().__post_init__(origin)
        if self.lora.target_modules in _ATTENTION.values():
            targets = _ATTENTION[self.model.train_module if self.lora.enabled else "llm"]
            object.__setattr__(self, "lora", replace(self.lora, target_modules=targets))

    def problems(self) -> list[str]:
        found, is_flow = super().problems(), self.model.train_module == "flow"
        reason = "when the flow is trained" if is_flow else "without --model.train-module flow"
        for section, names in unused_settings(self.model.train_module).items():
            found += self.sections()[section].without_effect(section, *names, reason=reason)
        for name in "context_parallel_degree", "tensor_parallel_degree":
            if is_flow and getattr(self.parallelism, name) > 1:
                found.append(f"the flow cannot be split by {flag('parallelism', name)}: use ZeRO or FSDP2")
        if self.dpo.enabled:
            found += self.loss.without_effect("loss", "label_smoothing", reason="in preference training")
            reason = "in preference training, whose export keeps the voices of its base"
            found += self.export.without_effect("export", "voice_name", "max_voices", reason=reason)
            found += self.data.without_effect("data", "reuse_tokens", reason="on pairs, which are stored as tokens")
            if self.loss.normalize != "sample":
                found.append("the preference loss is a mean over pairs: give --preset dpo, or --loss.normalize sample")
        return found + self.evaluation.problems_with(self.data)


def full() -> CosyVoice3Config:
    """The published recipe's update, with validation and early stopping on top."""
    return CosyVoice3Config(
        training=TrainingConfig(epochs=5, micro_batch_size=16, gradient_accumulation_steps=2, max_grad_norm=5.0),
        optimizer=OptimizerConfig(lr=1e-5),
    )


def lora() -> CosyVoice3Config:
    """For minutes to hours of one voice, on one card."""
    base = full()
    return replace(
        base,
        training=replace(base.training, epochs=20, micro_batch_size=8, gradient_accumulation_steps=1),
        optimizer=replace(base.optimizer, lr=1e-4),
        lora=replace(base.lora, enabled=True),
    )


def dpo() -> CosyVoice3Config:
    """Repairs misreadings, from the pairs of `tunebook cosyvoice3 pairs`."""
    base = full()
    return replace(
        base,
        model=replace(base.model, interleave_probability=0.0),  # the layout that the candidates were drawn in
        training=replace(base.training, epochs=3, micro_batch_size=8),
        loss=replace(base.loss, normalize="sample"),
        optimizer=replace(base.optimizer, lr=1e-6),
        dpo=DpoConfig(enabled=True),
    )


def demo() -> CosyVoice3Config:
    """A small random model on a few synthetic clips, with no download."""
    return CosyVoice3Config(
        model=SpeechModelConfig(path=DEMO),
        data=SpeechDataConfig(path=(DEMO,), validation_fraction=0.15),
        training=TrainingConfig(output_dir="out/demo", epochs=None, steps=30, micro_batch_size=4, max_grad_norm=5.0),
        optimizer=OptimizerConfig(lr=2e-3),
        checkpoint=CheckpointConfig(interval=10),
        evaluation=EvaluationConfig(samples=1),
    )


PRESETS: dict[str, Callable[[], CosyVoice3Config]] = {"demo": demo, "full": full, "lora": lora, "dpo": dpo}
