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
    ValidationConfig,
)
from tunebook.models.cosyvoice3.config.data import PROMPT_FIELDS, UNCHECKED, Loudness, Score, SpeechDataConfig
from tunebook.models.cosyvoice3.config.evaluation import EvaluationConfig
from tunebook.models.cosyvoice3.constants import DEMO, PUBLISHED_MODEL, SMALL


@dataclass(frozen=True, kw_only=True)
class SpeechModelConfig(ModelConfig):
    """The model to start from."""

    path: str = PUBLISHED_MODEL
    """A model folder, a weights file inside one (such as llm.rl.pt), or the Hugging Face name of either. MODEL+FILE
    replaces the LM's or the flow's weights with FILE, a checkpoint of CosyVoice's own trainer."""
    train_module: Literal["llm", "flow"] = "llm"
    """The network to train: llm turns text into speech tokens, and flow turns those into a mel spectrogram."""
    interleave_probability: Fraction = 0.5
    """The probability that a sample alternates blocks of text and speech. Such samples keep streaming input working."""
    mix_ratio: tuple[Count, Count] | None = None
    """The numbers of text tokens and of speech tokens in each such block. By default, those of the model folder: 5
    15."""
    compile: Literal["auto", "on", "off"] = "auto"
    """Compile the LM's layers. auto does so on CUDA, if torch.compile works there."""
    skip_work: bool = True
    """Compute a prefix that samples share only once, and train only the rows of the text embedding that the data uses.
    The result is the same."""
    pass_tokens: Annotated[int, Field(ge=0)] | None = None
    """Split a longer micro-batch into forward passes of about this many tokens. The result is the same, with less
    memory. 0 leaves micro-batches as they are. By default the LM's are split at 768 on a CPU with few cores, or at 512
    with LoRA. On an accelerator, those of a step are joined as far as memory allows."""


@dataclass(frozen=True, kw_only=True)
class SpeechLossConfig(LossConfig):
    """How the loss of a step is computed from the losses of its targets."""

    label_smoothing: Annotated[float, Field(ge=0, le=0.99)] = 0.0
    """Label smoothing: the probability that is spread over the wrong tokens. The loss is then a KL divergence."""


@dataclass(frozen=True, kw_only=True)
class SpeechLoraConfig(LoraConfig):
    """LoRA: train small low-rank adapters instead of the model's weights."""

    train_speech_head: bool = False
    """Also train the whole output layer."""
    train_speech_embedding: bool = False
    """Also train the whole embedding of speech tokens."""

    @property
    def also_train(self) -> tuple[str, ...]:
        return ("llm_decoder",) * self.train_speech_head + ("speech_embedding",) * self.train_speech_embedding


@dataclass(frozen=True, kw_only=True)
class SamplingConfig(Section):
    """How the exported model samples speech tokens. The values go into its cosyvoice3.yaml. By default they are the
    base model's."""

    top_p: Annotated[float, Field(ge=0.001, le=1)] | None = None
    """Sample only from the most likely tokens that together have this probability."""
    top_k: Count | None = None
    """Sample only from this many of the most likely tokens."""
    win_size: Count | None = None
    """The number of recent tokens that are checked for repetition."""
    tau_r: Annotated[float, Field(ge=0.001, le=1)] | None = None
    """Sample again if the chosen token already makes up this share of those recent tokens."""


@dataclass(frozen=True, kw_only=True)
class FlowTrainingConfig(Section):
    """Settings for --model.train-module flow."""

    speaker_vector: Literal["utterance", "speaker"] = "utterance"
    """The speaker vector that the flow gets. utterance is each clip's own, as in cloning. speaker is the mean of the
    speaker's clips, as in a stored voice."""
    dropout: Annotated[float, Field(ge=0, le=0.99)] = 0.1
    """Dropout inside each block. Above 0, the result depends on how a step is split among ranks."""
    prompt_probability: Fraction = 0.5
    """The probability that the start of a clip's mel spectrogram is given as a prompt. Such samples keep cloning
    working."""
    chunked_probability: Fraction = 0.5
    """The probability that a clip's frames cannot attend to later chunks. Such samples keep streaming working."""
    min_background: Score | None = None
    """Leave out clips with a lower DNSMOS background score than this. By default 3.1, or less in a source that is noisy
    throughout."""
    min_bandwidth: Annotated[float, Field(ge=0)] | None = None
    """Leave out clips whose sound is cut off under this frequency, in Hz. By default 10,000, or 2,500 under the
    source's median if that is less."""
    min_loudness: Loudness | None = None
    """Leave out clips that are quieter than this, in LUFS. By default -35, or less in a source that is quiet
    throughout."""
    mel_cache_gb: Annotated[float, Field(ge=0)] = 4
    """Cache the mel spectrograms if they fit in this many GB; an hour of audio takes 0.06. Otherwise the audio is
    decoded in each epoch."""


@dataclass(frozen=True, kw_only=True)
class DpoConfig(Section):
    """Preference training on pairs of a chosen and a rejected reading of a text. --preset dpo turns it on."""

    enabled: bool = False
    """Train by direct preference optimisation (DPO). The reference model is the one that the run starts from."""
    beta: Annotated[float, Field(ge=1e-6)] = 0.1
    """DPO's beta. A larger value keeps the model closer to the reference model."""
    log_probs: Literal["sum", "mean"] = "sum"
    """Take a reading's log-probability as the sum over its speech tokens, or as their mean. mean needs a much larger
    beta."""
    supervised_weight: Annotated[float, Field(ge=0)] = 20.0
    """The weight of an added supervised loss: the chosen reading's cross-entropy per token. Without it, both readings
    become less likely, and the speech gets worse while the loss falls."""

    def problems(self) -> list[str]:
        if self.enabled:
            return []
        # A weight of 0 asks for nothing, and saved settings of other runs may have it.
        names = ["beta", "log_probs", *["supervised_weight"] * bool(self.supervised_weight)]
        return self.without_effect("dpo", *names, reason="without --preset dpo or --dpo.enabled")


@dataclass(frozen=True, kw_only=True)
class GrpoConfig(Section):
    """Reinforcement learning on the model's own readings of texts. --preset grpo turns it on."""

    enabled: bool = False
    """Train by group relative policy optimisation (GRPO). Batch sizes then count texts."""
    readings: Annotated[int, Field(ge=2, le=256)] = 8
    """The number of readings of each text, which are compared with each other."""
    top_k: Count = 25
    """Draw the readings only from this many of the most likely tokens."""
    top_p: Annotated[float, Field(ge=0.001, le=1)] = 0.95
    """Draw them only from the most likely tokens that together have this probability."""
    voice: str | None = None
    """The stored voice that reads the texts. If the model has only one, you can leave it out."""
    whisper_model: str | None = None
    """The Whisper model that gives the reward. By default, that of --evaluation.whisper-model, which judges the run."""
    batch_size: Annotated[int, Field(ge=1, le=1024)] = 64
    """The number of readings that a rank decodes at once. It changes them only by rounding."""

    def problems(self) -> list[str]:
        if self.enabled:
            return ["--grpo.top-k 1 would make all readings of a text the same"] * (self.top_k == 1)
        return self.without_effect("grpo", *(field.name for field in fields(self)), reason="without --preset grpo")


_LM_ONLY = {
    "model": ("interleave_probability", "mix_ratio", "converters", "compile", "skip_work"),
    "data": PROMPT_FIELDS,
    "loss": ("label_smoothing",),
    "lora": ("train_speech_head", "train_speech_embedding"),
    "dpo": ("enabled",),
    "grpo": ("enabled",),
    "sampling": tuple(field.name for field in fields(SamplingConfig)),
}
_UNUSED = {"flow": _LM_ONLY, "llm": {"flow": tuple(field.name for field in fields(FlowTrainingConfig))}}
_ATTENTION = {"llm": LoraConfig.target_modules, "flow": ("to_q", "to_k", "to_v", "to_out.0")}
FLOW_VOICE_LAYERS = (*_ATTENTION["flow"], "ff.0.0", "ff.2", "proj", "proj_out")
"""LoRA's targets for a new voice. Attention alone changes the timbre little."""


def unused_settings(train_module: str) -> list[str]:
    """List the settings that apply only to the network that is not trained."""
    return [f"{section}.{name}" for section, names in _UNUSED[train_module].items() for name in names]


@dataclass(frozen=True, kw_only=True)
class ExportConfig(Section):
    """What the export holds in addition to the weights."""

    voice_name: str | None = None
    """The voice's name, if the run has only one. By default, the name of the speaker, or else of the data."""
    max_voices: Annotated[int, Field(ge=0, le=10_000)] = 20
    """Store the voices of at most this many speakers: those with the most audio."""
    vllm: bool = False
    """Also write vllm/, the LM in the Hugging Face layout that vLLM serves."""

    def problems(self) -> list[str]:
        return voice_name_problems("--export.voice-name", self.voice_name)


def voice_name_problems(flag: str, name: str | None) -> list[str]:
    return [f"{flag} is empty"] if name is not None and not name.strip() else []


@dataclass(frozen=True, kw_only=True)
class CosyVoice3Config(RecipeConfig):
    """All settings of a CosyVoice3 training run."""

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
        "data.new_tags",
        "dpo.",
        "grpo.enabled",
        "grpo.voice",
    )
    KEEP_THE_WEIGHTS = (
        *RecipeConfig.KEEP_THE_WEIGHTS,
        *("model.compile", "model.skip_work", "model.pass_tokens", "flow.mel_cache_gb", "grpo.batch_size"),
        *("sampling.", "export.", "evaluation."),
    )
    FORMER_DEFAULTS = (
        ("data.spell_numbers", False),
        ("dpo.supervised_weight", 0.0),
        ("data.find_speakers", False),
        ("data.check_quality", False),
    )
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
    grpo: GrpoConfig = GrpoConfig()

    @property
    def learns_from_readings(self) -> bool:
        """Tell whether the run trains on the model's own readings, and so learns no voice."""
        return self.dpo.enabled or self.grpo.enabled

    def __post_init__(self, origin: Origin) -> None:
        """Point LoRA at attention's four projections by default, which each network names in its own way."""
        super().__post_init__(origin)
        if self.lora.target_modules in _ATTENTION.values():
            targets = _ATTENTION[self.model.train_module if self.lora.enabled else "llm"]
            object.__setattr__(self, "lora", replace(self.lora, target_modules=targets))

    def problems(self) -> list[str]:
        found, is_flow = super().problems(), self.model.train_module == "flow"
        reason = "when the flow is trained" if is_flow else "without --model.train-module flow"
        for section, names in _UNUSED[self.model.train_module].items():
            found += self.sections()[section].without_effect(section, *names, reason=reason)
        if is_flow and not self.data.check_quality:
            limits = "min_background", "min_bandwidth", "min_loudness"
            found += self.flow.without_effect("flow", *limits, reason=UNCHECKED)
        for name in "context_parallel_degree", "tensor_parallel_degree":
            if is_flow and getattr(self.parallelism, name) > 1:
                found.append(f"the flow cannot be split by {flag('parallelism', name)}: use ZeRO or FSDP2")
        if self.learns_from_readings:
            found += self.loss.without_effect("loss", "label_smoothing", reason="in preference training")
            reason = (
                "in preference training, as only recordings show how a tag sounds: start from an export that has it"
            )
            found += self.data.without_effect("data", "new_tags", reason=reason)
            reason = "in preference training, whose export keeps the voices of its base"
            found += self.export.without_effect("export", "voice_name", "max_voices", reason=reason)
        if self.dpo.enabled:
            found += self.data.without_effect("data", "reuse_tokens", reason="on pairs, which are stored as tokens")
            if self.loss.normalize != "sample":
                found.append("the preference loss is a mean over pairs: give --preset dpo, or --loss.normalize sample")
        return found + self._grpo_problems() + self.evaluation.problems_with(self.data)

    def _grpo_problems(self) -> list[str]:
        if not self.grpo.enabled:
            return []
        rules = {
            "--dpo.enabled and --grpo.enabled are two methods: choose one": self.dpo.enabled,
            "GRPO's readings are drawn without interleaving: give --preset grpo, or --model.interleave-probability 0": (
                self.model.interleave_probability > 0
            ),
            "GRPO's readings are drawn without dropout, so --lora.dropout must be 0": self.lora.dropout > 0,
            "GRPO has no validation loss: give --evaluation.at-validation scores and --evaluation.best-by error_rate": (
                self.data.validation_fraction > 0 and self.evaluation.best_by == "loss"
            ),
        }
        found = [message for message, is_broken in rules.items() if is_broken]
        found += self.model.without_effect("model", "mix_ratio", reason="in GRPO, which does not interleave")
        return found + self.evaluation.without_effect("evaluation", "prompt", reason="in GRPO: see --grpo.voice")


def full() -> CosyVoice3Config:
    """Train all weights with CosyVoice's learning rate, accumulation and clipping, and stop early."""
    return CosyVoice3Config(
        training=TrainingConfig(epochs=5, micro_batch_size=16, gradient_accumulation_steps=2, max_grad_norm=5.0),
        optimizer=OptimizerConfig(lr=1e-5),
    )


def lora() -> CosyVoice3Config:
    """Train LoRA adapters on minutes to hours of one voice, on one device."""
    base = full()
    return replace(
        base,
        training=replace(base.training, epochs=20, micro_batch_size=8, gradient_accumulation_steps=1),
        optimizer=replace(base.optimizer, lr=1e-4),
        lora=replace(base.lora, enabled=True),
    )


def dpo() -> CosyVoice3Config:
    """Reduce misreadings, with the pairs of `tunebook cosyvoice3 pairs`."""
    base = full()
    return replace(
        base,
        model=replace(base.model, interleave_probability=0.0),  # the layout that the candidates were sampled in
        training=replace(base.training, epochs=3, micro_batch_size=8),
        loss=replace(base.loss, normalize="sample"),
        optimizer=replace(base.optimizer, lr=1e-6),
        dpo=DpoConfig(enabled=True),
    )


def grpo() -> CosyVoice3Config:
    """Reduce misreadings by reinforcement learning, with a file of texts and no recordings."""
    base = full()
    return replace(
        base,
        model=replace(base.model, interleave_probability=0.0),
        training=TrainingConfig(
            epochs=None, steps=500, micro_batch_size=2, gradient_accumulation_steps=8, log_interval=1
        ),
        validation=ValidationConfig(interval=25, patience=5),
        checkpoint=CheckpointConfig(interval=25),  # as a step is slow
        optimizer=replace(base.optimizer, lr=1e-6),
        evaluation=EvaluationConfig(at_validation="scores", validation_clips=250, best_by="error_rate"),
        grpo=GrpoConfig(enabled=True),
    )


def small() -> CosyVoice3Config:
    """Teach the small built-in model a new voice in a minute, with no download: LoRA on its flow."""
    return CosyVoice3Config(
        model=SpeechModelConfig(path=SMALL, train_module="flow"),
        data=SpeechDataConfig(path=(SMALL,), validation_fraction=0.08, test_fraction=0.2),
        training=TrainingConfig(output_dir="out/small", epochs=None, steps=200, micro_batch_size=4, log_interval=25),
        validation=ValidationConfig(interval=25),
        optimizer=OptimizerConfig(lr=2e-3, schedule="linear"),
        lora=SpeechLoraConfig(enabled=True, target_modules=FLOW_VOICE_LAYERS),
        flow=FlowTrainingConfig(dropout=0.0),
        evaluation=EvaluationConfig(prompt="vector"),
    )


def demo() -> CosyVoice3Config:
    """Train a small random model on a few synthetic clips, with no download."""
    return CosyVoice3Config(
        model=SpeechModelConfig(path=DEMO),
        data=SpeechDataConfig(path=(DEMO,), validation_fraction=0.15),
        training=TrainingConfig(output_dir="out/demo", epochs=None, steps=30, micro_batch_size=4, max_grad_norm=5.0),
        optimizer=OptimizerConfig(lr=2e-3),
        checkpoint=CheckpointConfig(interval=10),
        evaluation=EvaluationConfig(samples=1),
    )


PRESETS: dict[str, Callable[[], CosyVoice3Config]] = {
    "demo": demo,
    "small": small,
    "full": full,
    "lora": lora,
    "dpo": dpo,
    "grpo": grpo,
}
