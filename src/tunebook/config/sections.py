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
    """Fused operators to swap in, by name. auto is all that suit the device; no value is none."""


@dataclass(frozen=True, kw_only=True)
class DataConfig(Section):
    """What to train on."""

    path: tuple[str, ...] = ()
    """One or more sources: folders, files or hub names."""
    weights: tuple[Annotated[float, Field(gt=0)], ...] = ()
    """Each source's share of the samples in an epoch. By default every sample is seen once."""
    validation_fraction: Annotated[float, Field(ge=0, le=0.9)] = 0.05
    """The share of each source that is held out. 0 turns validation off."""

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
    """Draw a new order for each epoch."""
    shuffle_window: Count | None = None
    """Shuffle only inside consecutive runs of this many samples. By default, the whole set is shuffled."""
    sort_window: Count | None = None
    """After shuffling, sort runs of this many samples by length. Packed batches gain nothing from it."""
    curriculum: bool = False
    """Take the sources one after another, in the order of --data.path. By default they are mixed evenly."""
    replay_ratio: Fraction = 0.0
    """The share of samples that give their place to an earlier one. It lowers forgetting in a curriculum."""
    replay_buffer: Annotated[int, Field(ge=0, le=10**12)] = 10_000
    """How many of the latest samples a replay draws from."""
    num_workers: Annotated[int, Field(ge=0, le=256)] = 0
    """Processes per rank that build batches. 0 builds them in the training process."""
    prefetch_factor: Count = 2
    """Batches that each worker builds ahead."""
    pin_memory: bool = True
    """Keep batches in page-locked memory on the way to an accelerator."""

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
    """The length of the run, its batches and its arithmetic."""

    ALTERNATIVES = (("steps", "epochs"), ("micro_batch_size", "token_budget", "seconds_budget"))

    output_dir: Annotated[str, Field(min_length=1)] = "out"
    """Where the run writes. The same command again resumes from the newest checkpoint in it."""
    steps: Count | None = None
    """Optimizer steps to take, in place of a number of epochs."""
    epochs: Annotated[float, Field(ge=0.001, le=1e6)] | None = 1
    """Passes over the data."""
    seed: Seed = 42
    """Decides the order of the data, dropout and new weights."""
    log_interval: Count = 1
    """Steps between lines of metrics."""
    report_to: tuple[str, ...] = ("tensorboard",)
    """Trackers, by their names in transformers. metrics.jsonl is always written."""
    micro_batch_size: Count | Literal["auto"] | None = 16
    """Samples per rank and forward pass, packed into one row. auto is as many as fit the memory and suit the corpus."""
    token_budget: Count | Literal["auto"] | None = None
    """In place of a count: fill each row with up to this many tokens. It can be auto too."""
    seconds_budget: Annotated[float, Field(ge=0.001, le=1e6)] | None = None
    """In place of a count: fill each row while its longest clip times its count stays within these seconds."""
    gradient_accumulation_steps: Count = 1
    """Forward passes per rank and optimizer step."""
    max_grad_norm: Annotated[float, Field(ge=0)] = 1.0
    """Clip the gradient to this norm. 0 turns clipping off."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The type of the matrix products; weights are updated in fp32. auto is bf16 where the hardware has it."""
    reduce_dtype: Literal["auto", "fp32"] = "auto"
    """The type in which ranks sum gradients. auto is the engine's choice: 16 bits under 16-bit ZeRO, else fp32."""
    device: DeviceName = "auto"
    """auto takes the first of npu, cuda and cpu that is present."""
    recompute: bool = False
    """Recompute each layer's activations in the backward pass, to save memory."""
    swap_optimizer: bool = False
    """Keep Adam's state in host memory. The result is the same."""
    deterministic: bool = False
    """Use only operations that repeat bit for bit on an accelerator. Slower."""
    allow_tf32: bool = False
    """Let fp32 products use TF32 on CUDA or HF32 on NPU."""
    timeout: Count = 1800
    """Seconds that a rank waits for the others inside a step before it gives up."""
    flight_recorder: Annotated[int, Field(ge=0)] = 0
    """Remember this many HCCL or NCCL calls, and write them to the output folder when a rank times out."""

    @property
    def automatic_size(self) -> str | None:
        """The name of the field that is `auto`, until the Trainer has made it a number."""
        return next((name for name in ("micro_batch_size", "token_budget") if getattr(self, name) == "auto"), None)

    @property
    def samples_per_batch(self) -> int:
        """0 if rows are not sized by a count, or not yet."""
        return self.micro_batch_size if isinstance(self.micro_batch_size, int) else 0

    @property
    def tokens_per_row(self) -> int:
        """0 if rows are not sized by tokens, or not yet."""
        return self.token_budget if isinstance(self.token_budget, int) else 0


@dataclass(frozen=True, kw_only=True)
class LossConfig(Section):
    """How the losses of single targets become the loss of a step."""

    normalize: Literal["token", "sample"] = "token"
    """Divide the summed loss by the number of target tokens, or of samples."""
    mean_of_means: bool = False
    """Normalise each micro-batch alone and average those. The result then depends on how a step is split."""


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig(Section):
    """The update rule and the schedule of its rate."""

    ALTERNATIVES = (("warmup_ratio", "warmup_steps"),)
    INHERITED = ("warmup_ratio", "warmup_type", "min_lr_ratio", "muon_adjust_lr_fn")  # from DeepSpeed's defaults

    name: Literal["adamw", "muon", "sgd"] = "adamw"
    """muon updates the layers' matrices, and leaves embeddings, heads, norms and biases to AdamW."""
    lr: Annotated[float, Field(ge=0)] = 1e-5
    """The peak learning rate."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    """Decay of every trained weight."""
    betas: tuple[_Beta, _Beta] = (0.9, 0.999)
    """AdamW's two decay rates."""
    eps: Annotated[float, Field(ge=0)] = 1e-8
    """AdamW's epsilon."""
    fused: bool = True
    """Update each weight in one pass, where the device has a kernel for that."""
    schedule: Literal["constant", "linear", "cosine", "inverse_sqrt"] = "constant"
    """The rate after the warm-up: constant, falling to 0 at the last step, or as 1 / sqrt(step)."""
    decay_steps: Annotated[int, Field(ge=0, le=10**12)] | None = None
    """The step at which the rate ends its fall, if that is not the last."""
    min_lr_ratio: Fraction = 0.0
    """The share of the peak rate at which the fall ends."""
    warmup_ratio: Fraction | None = 0.0
    """The share of all steps, rounded down, over which the rate rises from 0."""
    warmup_steps: Annotated[int, Field(ge=0, le=10**12)] | None = None
    """The length of the warm-up in steps, in place of a share."""
    warmup_type: Literal["linear", "log"] = "linear"
    """The shape of the warm-up. log rises fast at first, as DeepSpeed's schedulers do."""
    warmup_min_ratio: Fraction = 0.0
    """The share of the peak rate at which the warm-up starts."""
    muon_momentum: Fraction = 0.95
    """Muon's momentum."""
    muon_adjust_lr_fn: Literal["match_rms_adamw", "original"] = "match_rms_adamw"
    """How Muon scales its update to a matrix's shape. match_rms_adamw suits the rate that AdamW would take."""
    muon_lr: Annotated[float, Field(ge=0)] | None = None
    """A separate peak rate for Muon's matrices."""

    def problems(self) -> list[str]:
        found = []
        if not (self.warmup_ratio or self.warmup_steps):
            found += self.without_effect("optimizer", "warmup_type", "warmup_min_ratio", reason="without a warm-up")
            if self.schedule == "inverse_sqrt":
                found.append(
                    "--optimizer.schedule inverse_sqrt takes its pace from --optimizer.warmup-steps: give that"
                )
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
    """Train low-rank adapters in place of the weights."""

    enabled: bool = False
    """Freeze the model and train adapters."""
    rank: Annotated[int, Field(ge=1, le=4096)] = 16
    """The inner size of each adapter."""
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
    """When the held-out samples are scored. The first and the last step always are."""

    interval: Count | None = None
    """Steps between scores. By default, an epoch, but at most 500 steps."""
    patience: Annotated[int, Field(ge=0)] = 3
    """Stop after this many scores in a row without a new best. 0 never stops early."""


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig(Section):
    """When the run is saved. A new best score and the last step always are."""

    interval: Count = 500
    """Steps between checkpoints."""
    keep: Annotated[int, Field(ge=0)] = 1
    """How many of the newest checkpoints to keep, beside the best. 0 keeps all."""
    load: str | None = None
    """Resume from this checkpoint, or the newest in this folder, into an output folder that has none yet."""


@dataclass(frozen=True, kw_only=True)
class ParallelismConfig(Section):
    """How ranks share the work. By default each takes its own samples."""

    data_parallel_shard_degree: int | None = None
    """Use FSDP2, sharding over groups of this many ranks; -1 is all. Fewer than all gives hybrid sharding."""
    context_parallel_degree: Count = 1
    """Ulysses: this many ranks split each packed row."""
    tensor_parallel_degree: Count = 1
    """DeepSpeed AutoTP: this many ranks split each layer."""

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
    """For a mixture of experts, which can be too large for the machine that plans its run."""

    expert_parallel_degree: Annotated[int, Field(ge=1, le=2**20)] = 1
    """This many ranks share out each layer's routed experts, and send each other the tokens."""
    world_size: Annotated[int, Field(ge=1, le=2**20)] | None = None
    """The ranks that the run is for. --dry-run plans for that many without starting them; a run with another number
    stops."""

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
        *("lora.", "optimizer.name"),
        *(
            "training.seed",
            "data.weights",
            "loader.shuffle",
            "loader.sort_window",
            "loader.curriculum",
            "loader.replay",
        ),
        "loss.normalize",
    )
    """The starts of the names that give a checkpoint's tensors, data position and scores their meaning."""
    KEEP_THE_WEIGHTS: ClassVar[tuple[str, ...]] = (
        *("model.path", "data."),  # what they load is compared instead
        *("model.converters", "optimizer.fused", "parallelism.", "checkpoint.", "profiling."),
        *(f"loader.{name}" for name in ("num_workers", "prefetch_factor", "pin_memory")),
        *(f"training.{name}" for name in ("output_dir", "log_interval", "report_to", "timeout", "flight_recorder")),
        *(f"training.{name}" for name in ("device", "recompute", "swap_optimizer")),
    )
    """The starts of the names that may differ when a finished run is exported again. FIXED_ON_RESUME comes first."""
    FORMER_DEFAULTS: ClassVar[tuple[tuple[str, float], ...]] = ()
    """Settings with the default of an earlier release. A run that began with one keeps it, unless another is given."""
    EXPORTS: ClassVar[tuple[str, ...]] = ("export", "adapter")
    """The names under which a run leaves its model in the output folder."""
    RUN_FILES: ClassVar[tuple[str, ...]] = ()
    """What else this recipe alone writes there."""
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
    """A DeepSpeed JSON, in place of one that the accelerate file names. Its values fill the settings not given."""
    dry_run: bool = False
    """Resolve, check and print the settings, with estimates of memory and time; train nothing."""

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
