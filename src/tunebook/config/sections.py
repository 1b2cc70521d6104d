"""The sections that every recipe shares. A recipe extends them by inheritance."""

import dataclasses
import math
from dataclasses import dataclass
from typing import ClassVar, Literal

from tunebook.config.base import Section, Settings
from tunebook.config.profiling import ProfilingConfig

DeviceName = Literal["auto", "npu", "cuda", "cpu"]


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
    weights: tuple[float, ...] = ()
    """Each source's share of the samples in an epoch. By default every sample is seen once."""
    validation_fraction: float = 0.05
    """The share of each source that is held out. 0 turns validation off."""

    def problems(self) -> list[str]:
        found = self.out_of_range("data", "validation_fraction", low=0, high=0.9)
        if not self.path:
            found.append("--data.path is needed")
        if self.weights and len(self.weights) != len(self.path):
            found.append(f"--data.weights has {len(self.weights)} values, but --data.path has {len(self.path)}")
        if not all(0 < weight < math.inf for weight in self.weights):
            found.append("--data.weights must all be above 0")
        return found


@dataclass(frozen=True, kw_only=True)
class LoaderConfig(Section):
    """The order of the samples, and the processes that fetch them."""

    shuffle: bool = True
    """Draw a new order for each epoch."""
    shuffle_window: int | None = None
    """Shuffle only inside consecutive runs of this many samples. By default, the whole set is shuffled."""
    sort_window: int | None = None
    """After shuffling, sort runs of this many samples by length. Packed batches gain nothing from it."""
    curriculum: bool = False
    """Take the sources one after another, in the order of --data.path. By default they are mixed evenly."""
    replay_ratio: float = 0.0
    """The share of samples that give their place to an earlier one. It lowers forgetting in a curriculum."""
    replay_buffer: int = 10_000
    """How many of the latest samples a replay draws from."""
    num_workers: int = 0
    """Processes per rank that build batches. 0 builds them in the training process."""
    prefetch_factor: int = 2
    """Batches that each worker builds ahead."""
    pin_memory: bool = True
    """Keep batches in page-locked memory on the way to an accelerator."""

    def problems(self) -> list[str]:
        found = self.out_of_range("loader", "shuffle_window", "sort_window", "prefetch_factor", low=1)
        found += self.out_of_range("loader", "num_workers", low=0, high=256)
        found += self.out_of_range("loader", "replay_ratio", low=0, high=1)
        found += self.out_of_range("loader", "replay_buffer", low=2 if self.replay_ratio else 0, high=1e12)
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

    output_dir: str = "out"
    """Where the run writes. The same command again resumes from the newest checkpoint in it."""
    steps: int | None = None
    """Optimizer steps to take, in place of a number of epochs."""
    epochs: float | None = 1
    """Passes over the data."""
    seed: int = 42
    """Decides the order of the data, dropout and new weights."""
    log_interval: int = 1
    """Steps between lines of metrics."""
    report_to: tuple[str, ...] = ("tensorboard",)
    """Trackers, by their names in transformers. metrics.jsonl is always written."""
    micro_batch_size: int | Literal["auto"] | None = 16
    """Samples per rank and forward pass, packed into one row. auto is as many as fit the memory and suit the corpus."""
    token_budget: int | Literal["auto"] | None = None
    """In place of a count: fill each row with up to this many tokens. It can be auto too."""
    seconds_budget: float | None = None
    """In place of a count: fill each row while its longest clip times its count stays within these seconds."""
    gradient_accumulation_steps: int = 1
    """Forward passes per rank and optimizer step."""
    max_grad_norm: float = 1.0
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
    timeout: int = 1800
    """Seconds that a rank waits for the others inside a step before it gives up."""
    flight_recorder: int = 0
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

    def problems(self) -> list[str]:
        counts = "steps", "log_interval", "micro_batch_size", "token_budget", "gradient_accumulation_steps", "timeout"
        return [
            *self.out_of_range("training", *(name for name in counts if name != self.automatic_size), low=1),
            *self.out_of_range("training", "epochs", "seconds_budget", low=0.001, high=1e6),
            *self.out_of_range("training", "max_grad_norm", "flight_recorder", low=0),
            *self.out_of_range("training", "seed", low=0, high=2**32 - 1),
            *([] if self.output_dir else ["--training.output-dir is empty"]),
        ]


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
    lr: float = 1e-5
    """The peak learning rate."""
    weight_decay: float = 0.0
    """Decay of every trained weight."""
    betas: tuple[float, float] = (0.9, 0.999)
    """AdamW's two decay rates."""
    eps: float = 1e-8
    """AdamW's epsilon."""
    fused: bool = True
    """Update each weight in one pass, where the device has a kernel for that."""
    schedule: Literal["constant", "linear", "cosine", "inverse_sqrt"] = "constant"
    """The rate after the warm-up: constant, falling to 0 at the last step, or as 1 / sqrt(step)."""
    decay_steps: int | None = None
    """The step at which the rate ends its fall, if that is not the last."""
    min_lr_ratio: float = 0.0
    """The share of the peak rate at which the fall ends."""
    warmup_ratio: float | None = 0.0
    """The share of all steps, rounded down, over which the rate rises from 0."""
    warmup_steps: int | None = None
    """The length of the warm-up in steps, in place of a share."""
    warmup_type: Literal["linear", "log"] = "linear"
    """The shape of the warm-up. log rises fast at first, as DeepSpeed's schedulers do."""
    warmup_min_ratio: float = 0.0
    """The share of the peak rate at which the warm-up starts."""
    muon_momentum: float = 0.95
    """Muon's momentum."""
    muon_adjust_lr_fn: Literal["match_rms_adamw", "original"] = "match_rms_adamw"
    """How Muon scales its update to a matrix's shape. match_rms_adamw suits the rate that AdamW would take."""
    muon_lr: float | None = None
    """A separate peak rate for Muon's matrices."""

    def problems(self) -> list[str]:
        found = self.out_of_range("optimizer", "lr", "muon_lr", "weight_decay", "eps", low=0)
        found += self.out_of_range("optimizer", "warmup_ratio", "muon_momentum", low=0, high=1)
        found += self.out_of_range("optimizer", "warmup_min_ratio", "min_lr_ratio", low=0, high=1)
        found += self.out_of_range("optimizer", "warmup_steps", "decay_steps", low=0, high=1e12)
        if not (self.warmup_ratio or self.warmup_steps):
            found += self.without_effect("optimizer", "warmup_type", "warmup_min_ratio", reason="without a warm-up")
            if self.schedule == "inverse_sqrt":
                found.append(
                    "--optimizer.schedule inverse_sqrt takes its pace from --optimizer.warmup-steps: give that"
                )
        if self.schedule in ("constant", "inverse_sqrt"):
            reason = f"with --optimizer.schedule {self.schedule}"
            found += self.without_effect("optimizer", "decay_steps", "min_lr_ratio", reason=reason)
        if not all(0 <= beta < 1 for beta in self.betas):
            found.append("--optimizer.betas must be at least 0 and under 1")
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
    rank: int = 16
    """The inner size of each adapter."""
    alpha: float = 32
    """An adapter's output is scaled by alpha / rank."""
    dropout: float = 0.0
    """Dropout on an adapter's input."""
    target_modules: tuple[str, ...] = ("q_proj", "k_proj", "v_proj", "o_proj")
    """The linear layers that get adapters, by the last part of their names."""

    def problems(self) -> list[str]:
        found = self.out_of_range("lora", "rank", low=1, high=4096)
        found += self.out_of_range("lora", "alpha", low=0.001) + self.out_of_range("lora", "dropout", low=0, high=0.99)
        if not self.target_modules:
            found.append("--lora.target-modules is empty")
        if not self.enabled:
            names = [field.name for field in dataclasses.fields(self)]
            found += self.without_effect("lora", *names, reason="without --lora.enabled")
        return found


@dataclass(frozen=True, kw_only=True)
class ValidationConfig(Section):
    """When the held-out samples are scored. The first and the last step always are."""

    interval: int | None = None
    """Steps between scores. By default, an epoch, but at most 500 steps."""
    patience: int = 3
    """Stop after this many scores in a row without a new best. 0 never stops early."""

    def problems(self) -> list[str]:
        return self.out_of_range("validation", "interval", low=1) + self.out_of_range("validation", "patience", low=0)


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig(Section):
    """When the run is saved. A new best score and the last step always are."""

    interval: int = 500
    """Steps between checkpoints."""
    keep: int = 1
    """How many of the newest checkpoints to keep, beside the best. 0 keeps all."""
    load: str | None = None
    """Resume from this checkpoint, or the newest in this folder, into an output folder that has none yet."""

    def problems(self) -> list[str]:
        return self.out_of_range("checkpoint", "interval", low=1) + self.out_of_range("checkpoint", "keep", low=0)


@dataclass(frozen=True, kw_only=True)
class ParallelismConfig(Section):
    """How ranks share the work. By default each takes its own samples."""

    data_parallel_shard_degree: int | None = None
    """Use FSDP2, sharding over groups of this many ranks; -1 is all. Fewer than all gives hybrid sharding."""
    context_parallel_degree: int = 1
    """Ulysses: this many ranks split each packed row."""
    tensor_parallel_degree: int = 1
    """DeepSpeed AutoTP: this many ranks split each layer."""

    def problems(self) -> list[str]:
        found = self.out_of_range("parallelism", "context_parallel_degree", "tensor_parallel_degree", low=1)
        if self.data_parallel_shard_degree != -1:
            found += self.out_of_range("parallelism", "data_parallel_shard_degree", low=1)
        return found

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

    expert_parallel_degree: int = 1
    """This many ranks share out each layer's routed experts, and send each other the tokens."""
    world_size: int | None = None
    """The ranks that the run is for. --dry-run plans for that many without starting them; a run with another number
    stops."""

    def problems(self) -> list[str]:
        counts = "expert_parallel_degree", "world_size"
        return super().problems() + self.out_of_range("parallelism", *counts, low=1, high=1 << 20)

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
