"""The sections that every recipe shares. A recipe extends them by inheritance."""

import dataclasses
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from tunebook.config.base import Count, Fraction, Section, Seed, Settings
from tunebook.config.profiling import ProfilingConfig

DeviceName = Literal["auto", "npu", "cuda", "cpu"]
_Beta = Annotated[float, Field(ge=0, lt=1)]


@dataclass(frozen=True, kw_only=True)
class ModelSource(Section):
    """Where the model is."""

    path: str = ""
    """A model folder, a weights file inside one, or a name on the Hugging Face hub."""


@dataclass(frozen=True, kw_only=True)
class ModelConfig(ModelSource):
    """The model to start from."""

    converters: tuple[str, ...] = ("auto",)
    """The fused operators to use, by name. auto uses all that suit the device. The flag with no value uses none."""


@dataclass(frozen=True, kw_only=True)
class DataConfig(Section):
    """What to train on."""

    path: tuple[str, ...] = ()
    """One or more sources: folders, files or hub names."""
    weights: tuple[Annotated[float, Field(gt=0)], ...] = ()
    """The share of an epoch's samples that comes from each source. By default, every sample is used once."""
    validation_fraction: Annotated[float, Field(ge=0, le=0.9)] = 0.05
    """The share of each source that is held out for validation. 0 turns validation off."""

    def problems(self) -> list[str]:
        found = []
        if not self.path:
            found.append("--data.path is needed")
        if self.weights and len(self.weights) != len(self.path):
            found.append(f"--data.weights has {len(self.weights)} values, but --data.path has {len(self.path)}")
        return found


@dataclass(frozen=True, kw_only=True)
class LoaderConfig(Section):
    """The order of the samples, and the processes that fetch them."""

    shuffle: bool = True
    """Shuffle the samples again for each epoch."""
    shuffle_window: Count | None = None
    """Shuffle only within consecutive groups of this many samples. By default, the whole set is shuffled."""
    sort_window: Count | None = None
    """After shuffling, sort each group of this many samples by length. Packed batches gain nothing from it."""
    curriculum: bool = False
    """Take the sources one after another, in the order of --data.path. By default they are mixed evenly."""
    replay_ratio: Fraction = 0.0
    """The share of samples that are replaced by a sample seen earlier. It reduces forgetting in a curriculum."""
    replay_buffer: Annotated[int, Field(ge=0, le=10**12)] = 10_000
    """A replayed sample is chosen among this many of the latest samples."""
    num_workers: Annotated[int, Field(ge=0, le=256)] = 0
    """The number of processes per rank that build batches. 0 builds them in the training process."""
    prefetch_factor: Count = 2
    """The number of batches that each worker builds in advance."""
    pin_memory: bool = True
    """Use pinned (page-locked) memory to copy batches to an accelerator."""

    def problems(self) -> list[str]:
        found = []
        if self.replay_ratio and self.replay_buffer < 2:
            found.append(f"--loader.replay-buffer must be at least 2 for a replay, not {self.replay_buffer}")
        if not self.replay_ratio and self.replay_buffer:
            found += self.without_effect("loader", "replay_buffer", reason="without --loader.replay-ratio")
        if not self.shuffle:
            found += self.without_effect("loader", "shuffle_window", reason="with --loader.no-shuffle")
        if not self.num_workers:
            found += self.without_effect("loader", "prefetch_factor", reason="without --loader.num-workers")
        return found


@dataclass(frozen=True, kw_only=True)
class TrainingConfig(Section):
    """The length of the run, its batch size, precision and device."""

    ALTERNATIVES = (("steps", "epochs"), ("micro_batch_size", "token_budget", "seconds_budget"))

    output_dir: Annotated[str, Field(min_length=1)] = "out"
    """The folder that the run writes to. Running the same command again resumes from its newest checkpoint."""
    steps: Count | None = None
    """The number of optimizer steps. Give this or a number of epochs."""
    epochs: Annotated[float, Field(ge=0.001, le=1e6)] | None = 1
    """The number of passes over the data."""
    seed: Seed = 42
    """The random seed for the data order, dropout and new weights."""
    log_interval: Count = 1
    """Log metrics every this many steps."""
    report_to: tuple[str, ...] = ("tensorboard",)
    """The experiment trackers to log to, by their names in transformers. metrics.jsonl is always written."""
    micro_batch_size: Count | Literal["auto"] | None = 16
    """The number of samples per rank in one forward pass. They are packed without padding. auto chooses the largest
    number that fits in memory and suits the size of the corpus."""
    token_budget: Count | Literal["auto"] | None = None
    """Instead of a number of samples: fill each micro-batch with up to this many tokens. It can also be auto."""
    seconds_budget: Annotated[float, Field(ge=0.001, le=1e6)] | None = None
    """Instead of a number of samples: add clips to a micro-batch while their number times the longest one's length
    stays within this many seconds."""
    gradient_accumulation_steps: Count = 1
    """The number of micro-batches per rank in one optimizer step."""
    max_grad_norm: Annotated[float, Field(ge=0)] = 1.0
    """Clip the gradient to this norm. 0 turns clipping off."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The data type of matmuls. Weights are always updated in fp32. auto is bf16 if the hardware supports it."""
    reduce_dtype: Literal["auto", "fp32"] = "auto"
    """The data type in which ranks sum gradients. auto is 16 bits for ZeRO in bf16 or fp16, and otherwise fp32."""
    device: DeviceName = "auto"
    """The kind of device. auto takes the first available of npu, cuda and cpu."""
    recompute: bool = False
    """Gradient checkpointing: compute each layer's activations again in the backward pass, to save memory."""
    swap_optimizer: bool = False
    """Keep AdamW's state in host memory, to save device memory. The result is the same."""
    deterministic: bool = False
    """Use only deterministic operations, so that a run on an accelerator repeats exactly. It is slower."""
    allow_tf32: bool = False
    """Let fp32 matmuls use TF32 on CUDA, or HF32 on NPU."""
    timeout: Count = 1800
    """The seconds that a rank waits for the others during a step, before it stops with an error."""
    flight_recorder: Annotated[int, Field(ge=0)] = 0
    """Keep the last this many HCCL or NCCL calls, and write them to the output folder if a rank times out."""

    @property
    def automatic_size(self) -> str | None:
        """Name the batch size field that is `auto`, if the Trainer has not yet replaced it with a number."""
        return next((name for name in ("micro_batch_size", "token_budget") if getattr(self, name) == "auto"), None)

    @property
    def samples_per_batch(self) -> int:
        """Give the micro-batch size in samples, or 0 if it is a budget or still `auto`."""
        return self.micro_batch_size if isinstance(self.micro_batch_size, int) else 0

    @property
    def tokens_per_batch(self) -> int:
        """Give the token budget, or 0 if there is none or it is still `auto`."""
        return self.token_budget if isinstance(self.token_budget, int) else 0


@dataclass(frozen=True, kw_only=True)
class LossConfig(Section):
    """How the loss of a step is computed from the losses of its targets."""

    normalize: Literal["token", "sample"] = "token"
    """Divide the summed loss by the number of target tokens, or by the number of samples."""
    mean_of_means: bool = False
    """Normalise each micro-batch's loss on its own, then average them. The result then depends on how a step is split
    into micro-batches."""


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig(Section):
    """The optimizer and the learning rate schedule."""

    ALTERNATIVES = (("warmup_ratio", "warmup_steps"),)
    INHERITED = ("warmup_ratio", "warmup_type", "min_lr_ratio", "muon_adjust_lr_fn")  # from DeepSpeed's defaults

    name: Literal["adamw", "muon", "sgd"] = "adamw"
    """The optimizer. muon updates the layers' matrices, and leaves embeddings, heads, norms and biases to AdamW."""
    lr: Annotated[float, Field(ge=0)] = 1e-5
    """The peak learning rate."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    """The weight decay, applied to every trained weight."""
    betas: tuple[_Beta, _Beta] = (0.9, 0.999)
    """AdamW's beta1 and beta2."""
    eps: Annotated[float, Field(ge=0)] = 1e-8
    """AdamW's epsilon."""
    fused: bool = True
    """Use the fused optimizer kernel, if the device has one."""
    schedule: Literal["constant", "linear", "cosine", "inverse_sqrt"] = "constant"
    """The learning rate after the warm-up. linear and cosine decay to 0 at the last step. inverse_sqrt decays as 1 /
    sqrt(step)."""
    decay_steps: Annotated[int, Field(ge=0, le=10**12)] | None = None
    """The step at which the learning rate stops decaying. By default, the last step."""
    min_lr_ratio: Fraction = 0.0
    """The learning rate at the end of the decay, as a share of the peak."""
    warmup_ratio: Fraction | None = 0.0
    """The length of the warm-up, as a share of all steps (rounded down)."""
    warmup_steps: Annotated[int, Field(ge=0, le=10**12)] | None = None
    """The length of the warm-up in steps. Give this or a share."""
    warmup_type: Literal["linear", "log"] = "linear"
    """The shape of the warm-up. log rises fast at first, as DeepSpeed's schedulers do."""
    warmup_min_ratio: Fraction = 0.0
    """The learning rate at the start of the warm-up, as a share of the peak."""
    muon_momentum: Fraction = 0.95
    """Muon's momentum."""
    muon_adjust_lr_fn: Literal["match_rms_adamw", "original"] = "match_rms_adamw"
    """How Muon scales its update to a matrix's shape. With match_rms_adamw, use the same learning rate as for AdamW."""
    muon_lr: Annotated[float, Field(ge=0)] | None = None
    """A separate peak learning rate for the matrices that Muon updates."""

    def warmup_length(self, total_steps: int) -> int:
        """Count the steps of warm-up in a run of this length."""
        return self.warmup_steps or int(total_steps * (self.warmup_ratio or 0))

    def problems(self) -> list[str]:
        found = []
        if not (self.warmup_ratio or self.warmup_steps):
            found += self.without_effect("optimizer", "warmup_type", "warmup_min_ratio", reason="without a warm-up")
            if self.schedule == "inverse_sqrt":
                found.append("--optimizer.schedule inverse_sqrt needs a warm-up: give --optimizer.warmup-steps")
        if self.schedule in ("constant", "inverse_sqrt"):
            reason = f"with --optimizer.schedule {self.schedule}"
            found += self.without_effect("optimizer", "decay_steps", "min_lr_ratio", reason=reason)
        reason = f"with --optimizer.name {self.name}"
        if self.name != "muon":
            found += self.without_effect("optimizer", "muon_momentum", "muon_adjust_lr_fn", "muon_lr", reason=reason)
        if self.name == "sgd":
            found += self.without_effect("optimizer", "betas", "eps", "fused", reason=reason)
        return found


@dataclass(frozen=True, kw_only=True)
class LoraConfig(Section):
    """LoRA: train small low-rank adapters instead of the model's weights."""

    enabled: bool = False
    """Freeze the model and train adapters."""
    rank: Annotated[int, Field(ge=1, le=4096)] = 16
    """The rank (inner size) of each adapter."""
    alpha: Annotated[float, Field(ge=0.001)] = 32
    """An adapter's output is scaled by alpha / rank."""
    dropout: Annotated[float, Field(ge=0, le=0.99)] = 0.0
    """Dropout on an adapter's input."""
    target_modules: tuple[str, ...] = ("q_proj", "k_proj", "v_proj", "o_proj")
    """The linear layers that get adapters, by the last part of their names."""

    def problems(self) -> list[str]:
        found = [] if self.target_modules else ["--lora.target-modules is empty"]
        if not self.enabled:
            names = [field.name for field in dataclasses.fields(self)]
            found += self.without_effect("lora", *names, reason="without --lora.enabled")
        return found


@dataclass(frozen=True, kw_only=True)
class ValidationConfig(Section):
    """When validation runs. It always runs at the first and the last step."""

    interval: Count | None = None
    """Validate every this many steps. By default, once per epoch, and at least every 500 steps."""
    patience: Annotated[int, Field(ge=0)] = 3
    """Stop after this many validations in a row without a new best score. 0 never stops early."""


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig(Section):
    """When checkpoints are saved. One is always saved at a new best score and at the last step."""

    interval: Count = 500
    """Save a checkpoint every this many steps."""
    keep: Annotated[int, Field(ge=0)] = 1
    """How many of the newest checkpoints to keep, in addition to the best one. 0 keeps all."""
    load: str | None = None
    """Resume from this checkpoint, or from the newest one in this folder. It applies only while the output folder has
    no checkpoint of its own."""


@dataclass(frozen=True, kw_only=True)
class ParallelismConfig(Section):
    """How the work is split among ranks. By default, each rank takes different samples (data parallelism)."""

    data_parallel_shard_degree: int | None = None
    """Use FSDP2, and shard the weights over groups of this many ranks. -1 is all ranks. Smaller groups give hybrid
    sharding."""
    context_parallel_degree: Count = 1
    """Split each micro-batch's sequence among this many ranks (Ulysses sequence parallelism)."""
    tensor_parallel_degree: Count = 1
    """Split each layer among this many ranks (DeepSpeed AutoTP)."""

    def problems(self) -> list[str]:
        degree = self.data_parallel_shard_degree
        if degree is None or degree == -1 or degree >= 1:
            return []
        return [f"--parallelism.data-parallel-shard-degree must be at least 1, or -1 for all ranks, not {degree}"]

    def replicas(self, world_size: int) -> int:
        """Count the groups of ranks that take different samples."""
        return max(1, world_size // (self.context_parallel_degree * self.tensor_parallel_degree))

    @property
    def expert_degree(self) -> int:
        return 1

    @property
    def planned_ranks(self) -> int | None:
        return None


@dataclass(frozen=True, kw_only=True)
class ExpertParallelismConfig(ParallelismConfig):
    """How a mixture of experts is split among ranks."""

    expert_parallel_degree: Annotated[int, Field(ge=1, le=2**20)] = 1
    """Split each layer's routed experts among this many ranks, which send the tokens to each other."""
    world_size: Annotated[int, Field(ge=1, le=2**20)] | None = None
    """The number of ranks that the run is meant for. --dry-run plans for that many without starting them. A real run
    with another number stops with an error."""

    @property
    def expert_degree(self) -> int:
        return self.expert_parallel_degree

    @property
    def planned_ranks(self) -> int | None:
        return self.world_size


@dataclass(frozen=True, kw_only=True)
class RecipeConfig(Settings):
    """All settings of a training run."""

    FIXED_ON_RESUME: ClassVar[tuple[str, ...]] = (
        *("lora.", "optimizer.name", "training.seed", "data.weights", "loss.normalize"),
        *("loader.shuffle", "loader.sort_window", "loader.curriculum", "loader.replay"),
    )
    """Prefixes of the settings that a resume cannot change, as the checkpoint's state depends on them."""
    KEEP_THE_WEIGHTS: ClassVar[tuple[str, ...]] = (
        *("model.path", "data."),  # what they load is compared instead
        *("model.converters", "optimizer.fused", "parallelism.", "checkpoint.", "profiling."),
        *(f"loader.{name}" for name in ("num_workers", "prefetch_factor", "pin_memory")),
        *(f"training.{name}" for name in ("output_dir", "log_interval", "report_to", "timeout", "flight_recorder")),
        *(f"training.{name}" for name in ("device", "recompute", "swap_optimizer")),
    )
    """Prefixes of the settings that may change when a finished run is exported again. FIXED_ON_RESUME comes first."""
    FORMER_DEFAULTS: ClassVar[tuple[tuple[str, float], ...]] = ()
    """Settings with the default of an earlier release. A run that began with one keeps it, unless another is given."""
    EXPORTS: ClassVar[tuple[str, ...]] = ("export", "adapter")
    """The names under which a run leaves its model in the output folder."""
    RUN_FILES: ClassVar[tuple[str, ...]] = ()
    """The other files that only this recipe writes to the output folder."""
    WEIGHT_SUFFIXES: ClassVar[tuple[str, ...]] = ()
    """The suffixes of a --model.path file that holds weights. Any other file describes a new model."""
    REPORTS_PERPLEXITY: ClassVar[bool] = False
    """Whether the loss is a plain cross-entropy of text, whose exponential is worth a metric of its own."""

    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    loader: LoaderConfig = LoaderConfig()
    training: TrainingConfig = TrainingConfig()
    loss: LossConfig = LossConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    lora: LoraConfig = LoraConfig()
    validation: ValidationConfig = ValidationConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    parallelism: ParallelismConfig = ParallelismConfig()
    profiling: ProfilingConfig = ProfilingConfig()
    deepspeed: str | None = None
    """A DeepSpeed JSON. It replaces the one that the accelerate file names. Its values are used for the settings that
    you do not give."""
    dry_run: bool = False
    """Check and print the settings, with estimates of memory and time. Nothing is trained."""

    def problems(self) -> list[str]:
        found = []
        if not self.data.validation_fraction:
            found += self.validation.without_effect(
                "validation", "interval", "patience", reason="with --data.validation-fraction 0"
            )
        if len(self.data.path) < 2:
            found += self.loader.without_effect("loader", "curriculum", reason="with one --data.path")
        if self.training.swap_optimizer and self.optimizer.name != "adamw":
            found.append(f"--training.swap-optimizer swaps AdamW's state, not that of {self.optimizer.name}")
        return found
