"""The ranks of a run: who takes which samples, and the little that they tell each other on the host."""

import atexit
import contextlib
import os
import sys
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from tunebook.config.launcher import Ranks
from tunebook.config.sections import RecipeConfig
from tunebook.device.runtime import BACKENDS
from tunebook.errors import UserError, explaining_paths

T = TypeVar("T")

_LONG_TIMEOUT = timedelta(days=7)
_GRACE_SECONDS = 10


class Topology:
    """The process groups of a run, and this rank's place in them."""

    def __init__(self, config: RecipeConfig, device: torch.device) -> None:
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

    def join(self, seconds: int, needs_group: bool) -> None:
        """Meet the other ranks, with this timeout. DeepSpeed `needs_group` even on one process."""
        timeout = timedelta(seconds=seconds)
        if needs_group and "RANK" not in os.environ:
            from accelerate.utils.other import get_free_port

            port = str(get_free_port())
            os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
        if "RANK" in os.environ:
            dist.init_process_group(BACKENDS[self.device.type], timeout=timeout)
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
            # A gloo worker frees an exchange's tensors after the caller has gone on, and aborts the process if Python
            # is shutting down by then. Only dropping the last reference to a group waits for its workers.
            dist.destroy_process_group(self._host)
            dist.destroy_process_group(self._long_timeout_group)
            del self._host, self._long_timeout_group
        if error is None and dist.is_initialized():
            dist.destroy_process_group()


class Watchdog:
    """Ends this rank when another has died. On an accelerator it would otherwise wait in a collective for half an hour.

    Each rank waits in a thread for the exit status of the rank before it. A closed socket means that the rank died.
    The thread then ends its own process, so the failure goes round the ring of ranks.
    """

    def __init__(self, group: Any) -> None:
        self._group = group
        rank, size = dist.get_rank(), dist.get_world_size()
        self._before, self._after = (rank - 1) % size, (rank + 1) % size
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._listen, daemon=True)
        self._thread.start()

    def close(self, error: BaseException | None) -> None:
        if error is None:
            dist.barrier(self._group)  # no rank needs the other groups after it, and it leaves no tensor to free
        elif isinstance(error, RuntimeError):
            self._thread.join(2)  # if another rank's death caused this error, the listener ends the process
        self._closing.set()
        status = 0 if error is None else 2 if isinstance(error, UserError) else 1
        with contextlib.suppress(RuntimeError):
            dist.send(torch.tensor([status]), self._after, self._group)
        self._thread.join(_GRACE_SECONDS if error is None else 1)
        if self._thread.is_alive():
            atexit.register(_exit, status)  # an interpreter cannot shut down around a thread that is inside gloo

    def _listen(self) -> None:
        status = torch.tensor([1])
        try:
            dist.recv(status, self._before, self._group)
        except RuntimeError:
            grace = 0
        else:
            # A rank that fails with a message is usually not alone, so this one gets time to reach its own.
            grace = _GRACE_SECONDS
        if status.item() and not self._closing.wait(grace):
            print(
                f"error: rank {self._before} has stopped, so rank {dist.get_rank()} stops too. "
                "The same command resumes from the last checkpoint.",
                file=sys.stderr,
            )
            _exit(int(status.item()))


def _exit(status: int) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
