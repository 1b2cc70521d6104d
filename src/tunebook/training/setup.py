"""Setting a run up, in the order that finds mistakes soonest: settings, device, ranks, output folder."""

import contextlib
import dataclasses
import io
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from tunebook.config import accelerate_file
from tunebook.config.engine import choose_engine
from tunebook.config.launch_files import LaunchSettings
from tunebook.config.launcher import Ranks, check_process_count
from tunebook.config.parse import dump_config
from tunebook.config.profiling import check_profiling
from tunebook.config.sections import RecipeConfig
from tunebook.config.values import override
from tunebook.device.cpu import cores as cpus
from tunebook.device.environment import prepare_environment
from tunebook.device.runtime import BACKENDS, available_cores, resolve_precision, set_up_device
from tunebook.errors import UserError, first_line
from tunebook.training.context import MEMORY_ADVICE, Run, StopRun
from tunebook.training.notices import hide_notices, is_disk_full
from tunebook.training.signals import StopRequest
from tunebook.utils import hub
from tunebook.utils.console import log_info, warn
from tunebook.utils.files import check_writable, write_json

if TYPE_CHECKING:
    from tunebook.training.memory.auto_batch import Sketch

C = TypeVar("C", bound=RecipeConfig)


def checked_run(config: C, check: Callable[[C], object] | None = None) -> Run[C]:
    """The run that these settings would give, to estimate from. It has claimed no folder and met no other rank."""
    ranks = Ranks.from_environment()
    check_process_count(ranks)
    if (planned := config.parallelism.planned_ranks or ranks.world_size) != ranks.world_size and not config.dry_run:
        raise UserError(
            f"--parallelism.world-size is {planned}, but this launch has {ranks.world_size}: "
            "change either, or add --dry-run to plan for those ranks"
        )
    launch = LaunchSettings(config, planned)
    with launch.naming_sources():
        if launch.config != config:
            launch.config.check()
        run = _checked_run(launch.config, dataclasses.replace(ranks, world_size=planned), check)
    accelerate_file.hide_from_libraries()
    return dataclasses.replace(run, from_files=tuple(launch.summary()))


def _checked_run(config: C, ranks: Ranks, check: Callable[[C], object] | None) -> Run[C]:
    stop_request = StopRequest()
    choose_engine(config, ranks.world_size)  # before the imports below, which take seconds
    config = _with_absolute_paths(config)
    if ranks.local_size == ranks.world_size:  # of several machines, only the first needs the folder
        check_writable(Path(config.training.output_dir), "--training.output-dir")
    prepare_environment(config)
    hide_notices()
    _use_earlier_revisions(config)
    if check:
        check(config)

    import torch

    from tunebook.training import preflight
    from tunebook.training.distributed.topology import Topology

    device = set_up_device(config.training)
    precision = resolve_precision(config.training.precision, device)
    engine = choose_engine(config, ranks.world_size, precision)
    _align_libraries(device.type, torch.get_num_threads())
    check_profiling(config.profiling, config.training.steps, ranks.world_size, device.type)
    preflight.check_trackers(config.training.report_to)
    if engine.deepspeed is not None:
        preflight.check_deepspeed_json(engine.deepspeed, config.deepspeed)
    alone = Topology(config, device, needs_group=False, join=False)
    return Run(config, device, precision, engine, alone, None, stop_request)


@contextlib.contextmanager
def start_run(
    config: C, check: Callable[[C], object] | None = None, sketch: "Callable[[Run[C]], Sketch] | None" = None
) -> Iterator[Run[C]]:
    """Everything before the model and the data. `check` is the recipe's own look at its inputs, and should be quick.
    A dry run prints the settings after it, estimates memory and time from the recipe's `sketch`, and exits."""
    run = checked_run(config, check)

    import torch

    from tunebook.device import converters
    from tunebook.training import ending, jobs, output, workarounds
    from tunebook.training.distributed.topology import Topology

    config, device, engine, folder = run.config, run.device, run.engine, run.output_dir
    summary = f"{engine.name} on {run.topology.world_size} x {device.type}, {run.precision}"
    if engine.deepspeed is not None:
        summary += f", with {config.deepspeed}"
    if config.dry_run:
        output.check_output(folder, recipe=type(config))
        log_info(f"{dump_config(config)}# Would run as {summary}")
        for line in run.from_files:
            log_info(f"# {line}")
        if engine.deepspeed is not None:
            log_info(f"# The JSON resolves to {json.dumps(engine.deepspeed)}")
        if run.topology.is_main:
            _forecast(run, sketch)
        raise SystemExit(0)

    for line in f"Running as {summary}", *run.from_files:
        log_info(line)
    if device.type == "cpu":
        log_info(f"Using {cpus.describe()}")
    if (workers := config.loader.num_workers) > (cores := available_cores()):
        warn(f"--loader.num-workers is {workers} on {cores} cores; one worker is enough for any rank")
    topology = Topology(config, device, needs_group=engine.deepspeed is not None)
    with contextlib.ExitStack() as stack:
        stack.push(lambda _type, error, _trace: topology.close(error))
        stack.enter_context(_explaining_failures(config.training.timeout))
        topology.on_main(lambda: output.claim_output(folder, stack, recipe=type(config)))
        resume = topology.on_main(lambda: output.find_resume(config, folder))
        config = override(config, topology.on_main(lambda: jobs.kept_defaults(config, folder, resume)), str(folder))
        hub.revisions.update(topology.on_main(lambda: _record_revisions(config)))
        if engine.deepspeed is not None or topology.context_degree > 1:
            workarounds.start_deepspeed(BACKENDS[device.type])
            if device.type == converters.DEVICE_TYPE:
                workarounds.keep_deepspeed_from_float64()

        torch.manual_seed(config.training.seed)  # new weights, such as adapters, start alike on every rank
        reporting = ending.finalize_run(folder) if topology.rank == 0 else contextlib.nullcontext()
        with contextlib.suppress(StopRun), reporting:
            yield dataclasses.replace(run, config=config, topology=topology, resume=resume)


def _use_earlier_revisions(config: RecipeConfig) -> None:
    """Give a run that goes on from a checkpoint the commit of the hub's model that it started from."""
    load = [Path(config.checkpoint.load).expanduser().absolute()] if config.checkpoint.load else []
    for folder in *(path.parent for path in load), *load, Path(config.training.output_dir):
        if any(folder.glob("checkpoint-*")):
            hub.use_revisions_of(folder)


def _record_revisions(config: RecipeConfig) -> dict[str, str]:
    _use_earlier_revisions(config)  # without the hub, the checks may have had to look at another commit
    if hub.revisions:
        write_json(Path(config.training.output_dir) / hub.REVISIONS_FILE, hub.revisions)
    return hub.revisions


def _forecast(run: Run[C], sketch: "Callable[[Run[C]], Sketch] | None") -> None:
    """As comments, so that the output stays a settings file."""
    from tunebook.training.memory.auto_batch import forecast

    if sketch is None:
        log_info("# No estimate of memory or time, as this train.py gives start_run no sketch")
        return
    with contextlib.redirect_stdout(io.StringIO()):  # what a real run would say as it loads
        drawn = sketch(run)
    for line in forecast(run, drawn):
        log_info(f"# {' '.join(line.split())}")


@contextlib.contextmanager
def _explaining_failures(seconds: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:  # from a tracker; our own files say so where they are written
        if not is_disk_full(error):
            raise
        raise UserError(
            f"cannot write the run's logs: {error.strerror}. Make room; the same command resumes."
        ) from error
    except RuntimeError as error:
        if "out of memory" in str(error) or "can't allocate memory" in str(error):
            raise UserError(f"the memory ran out ({first_line(error)}). {MEMORY_ADVICE}") from error
        if "Timed out waiting" not in str(error):
            raise
        raise UserError(
            f"a rank has not answered for {seconds} s. If it is only slow, raise --training.timeout; "
            "the same command resumes from the last checkpoint."
        ) from error


def _with_absolute_paths(config: C) -> C:
    """So that config.yaml and the checkpoints mean the same from any working folder."""

    def absolute(name: str) -> str:
        path = Path(name).expanduser()
        return str(path.absolute()) if name and path.exists() else name

    replace = dataclasses.replace
    return replace(
        config,
        model=replace(config.model, path=hub.absolute_model_name(config.model.path)),
        data=replace(config.data, path=tuple(map(absolute, config.data.path))),
        training=replace(config.training, output_dir=str(Path(config.training.output_dir).expanduser().absolute())),
    )


def _align_libraries(device_type: str, threads: int) -> None:
    """We have chosen the device and the threads, and tell the libraries; left alone, each would choose again."""
    os.environ.pop("ACCELERATE_USE_CPU", None)  # with it, accelerate silently drops DeepSpeed
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    os.environ.setdefault("DS_ACCELERATOR", device_type)
