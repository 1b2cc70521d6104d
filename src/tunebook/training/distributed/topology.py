"""The ranks of a run: who takes which samples, and the little that they tell each other on the host."""

import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from tunebook.config.launcher import Ranks
from tunebook.config.sections import RecipeConfig
from tunebook.device.runtime import BACKENDS
from tunebook.errors import UserError, explaining_paths
from tunebook.training.distributed.watchdog import Watchdog

T = TypeVar("T")

_LONG_TIMEOUT = timedelta(days=7)


class Topology:
    """The process groups of a run, and this rank's place in them."""

    def __init__(self, config: RecipeConfig, device: torch.device, needs_group: bool, join: bool = True) -> None:
        """Join the other ranks. DeepSpeed `needs_group` even on one process. A dry run does not `join`."""
        ranks = Ranks.from_environment()
        self.rank, self.device = ranks.rank, device
        self.world_size = config.parallelism.planned_ranks or ranks.world_size
        self.expert_degree = config.parallelism.expert_degree
        self.context_degree = config.parallelism.context_parallel_degree
        self.tensor_degree = config.parallelism.tensor_parallel_degree
        # Neighbouring ranks split a micro-batch or a layer between them, and together are one replica.
        model_parallel_size = self.context_degree * self.tensor_degree
        self.replica, self.replicas = self.rank // model_parallel_size, self.world_size // model_parallel_size
        self.context_rank = self.rank % self.context_degree
        self.context_group: Any = None
        self.expert_group: Any = None
        self._watchdog: Watchdog | None = None
        if not join:
            return

        timeout = timedelta(seconds=config.training.timeout)
        if needs_group and "RANK" not in os.environ:
            _set_launcher_variables()
        if "RANK" in os.environ:
            dist.init_process_group(BACKENDS[device.type], timeout=timeout)
        if self.world_size > 1:
            # Host groups never wait for a device. The long timeout covers preparing data, saving and exporting.
            self._host = dist.new_group(backend="gloo", timeout=timeout)
            self._long_timeout_group = dist.new_group(backend="gloo", timeout=_LONG_TIMEOUT)
            self._watchdog = Watchdog(dist.new_group(backend="gloo", timeout=timedelta(days=365)))
        if self.context_degree > 1:
            self.context_group, _ = dist.new_subgroups(self.context_degree, timeout=timeout)
        if (degree := self.expert_degree) > 1:
            self.expert_group, _ = dist.new_subgroups(degree, timeout=timeout)
            copies = [list(range(first, self.world_size, degree)) for first in range(degree)]  # hold the same experts
            self.expert_replica_group, _ = dist.new_subgroups_by_enumeration(copies, timeout=timeout)
            self.own_group, _ = dist.new_subgroups(1, timeout=timeout)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def all_reduce_sum(self, values: Sequence[float]) -> list[float]:
        """Sum each value over all ranks."""
        if self.world_size == 1:
            return list(values)
        sums = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(sums, group=self._host)
        return sums.tolist()

    def all_gather_object(self, value: T) -> list[T]:
        """Gather every rank's value, however long the slowest takes."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, group=self._long_timeout_group)
        return values

    def on_main(self, action: Callable[[], T]) -> T:
        """Run `action` on the first rank, the only one that touches the output folder. All get its result or error."""
        outcome: Any = None
        if self.is_main:
            try:
                with explaining_paths():
                    outcome = action()
            except UserError as error:
                outcome = error
        outcome = self.all_gather_object(outcome)[0]
        if isinstance(outcome, UserError):
            raise outcome
        return outcome

    def broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        """Send the first rank's tensor to every rank's device."""
        tensor = tensor.to(self.device)
        if self.world_size > 1:
            dist.broadcast(tensor, src=0)
        return tensor

    def close(self, error: BaseException | None) -> None:
        if self._watchdog:
            self._watchdog.close(error)
            self._end_host_groups()
        if error is None and dist.is_initialized():
            dist.destroy_process_group()

    def _end_host_groups(self) -> None:
        """Destroy the host groups, and wait for their workers. A gloo worker frees an exchange's tensors after the
        caller has gone on, and aborts the process if Python is shutting down by then. Only dropping the last reference
        to a group waits for them."""
        dist.destroy_process_group(self._host)
        dist.destroy_process_group(self._long_timeout_group)
        del self._host, self._long_timeout_group


def _set_launcher_variables() -> None:
    from accelerate.utils.other import get_free_port

    port = str(get_free_port())
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
