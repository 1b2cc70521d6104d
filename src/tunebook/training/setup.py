"""Setting a run up, in the order that finds mistakes soonest: settings, device, ranks, output folder."""

import contextlib
import dataclasses
import gc
import io
import json
import logging
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from tunebook.config import accelerate_file
from tunebook.config.engine import choose_engine
from tunebook.config.launch_files import LaunchSettings
from tunebook.config.launcher import Ranks, check_process_count
from tunebook.config.parse import dump_config
from tunebook.config.profiling import check_profiling
from tunebook.config.sections import RecipeConfig
from tunebook.config.values import override
from tunebook.device.cpu import cores
from tunebook.device.runtime import BACKENDS, available_cores, prepare_environment, resolve_precision, set_up_device
from tunebook.device.versions import check_versions
from tunebook.errors import UserError, disk_full_reason, first_line, nearest
from tunebook.training.context import MEMORY_ADVICE, Run, Sketch, StopRequest, StopRun
from tunebook.utils import hub
from tunebook.utils.console import log_info, warn
from tunebook.utils.files import check_writable, write_json

C = TypeVar("C", bound=RecipeConfig)

_HIDDEN_WARNINGS = (
    r"`torch.distributed.\w+` is deprecated",
    "`broadcast_buffers` is deprecated",
    "Slicing a flattened dim from root mesh",
    "This DataLoader will create",  # we say it once, with the flag
)
_HIDDEN_LOG_LINES = {
    "accelerate.accelerator": "Gradient accumulation steps mismatch",
    "DeepSpeed": "untested optimizer",
    "transformers.trainer_callback": "without load_best_model_at_end",  # fit() returns the best checkpoint
    "torchao": "Failed to load",  # its compiled kernels, which training does not use
    "torch.utils._pytree": "is an Enum subclass",
}


def checked_run(config: C, check: Callable[[C], object] | None = None) -> Run[C]:
    """Check the settings, and make the `Run` that they would give. It has locked no folder and met no other rank."""
    ranks = Ranks.from_environment()
    check_process_count(ranks)
    if (planned := config.parallelism.planned_ranks or ranks.world_size) != ranks.world_size and not config.dry_run:
        raise UserError(
            f"--parallelism.world-size is {planned}, but this launch has {ranks.world_size}: "
            "change either, or add --dry-run to plan for those ranks"
        )
    launch = LaunchSettings(config, planned)
    with launch.naming_sources(), _without_gc_of_imports():
        if launch.config != config:
            launch.config.check()
        run = _check_and_set_up(launch.config, planned, check)
    accelerate_file.hide_from_libraries()
    return dataclasses.replace(run, from_files=tuple(launch.summary()))


def _check_and_set_up(config: C, world_size: int, check: Callable[[C], object] | None) -> Run[C]:
    stop_request = StopRequest()
    choose_engine(config, world_size)  # before the imports below, which take seconds
    config = _with_absolute_paths(config)
    if Ranks.from_environment().local_size == world_size:  # of several machines, only the first needs the folder
        check_writable(Path(config.training.output_dir), "--training.output-dir")
    prepare_environment(config)
    _hide_notices()
    _use_earlier_revisions(config)
    if check:
        check(config)

    import torch

    from tunebook.training.distributed.topology import Topology

    device = set_up_device(config.training)
    precision = resolve_precision(config.training.precision, device)
    engine = choose_engine(config, world_size, precision)
    # Left alone, each library would choose the device and the threads again.
    os.environ.pop("ACCELERATE_USE_CPU", None)  # with it, accelerate silently drops DeepSpeed
    os.environ.setdefault("OMP_NUM_THREADS", str(torch.get_num_threads()))
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    check_profiling(config.profiling, config.training.steps, world_size, device.type)
    _check_trackers(config.training.report_to)
    if engine.deepspeed is not None:
        check_deepspeed_json(engine.deepspeed, config.deepspeed)
    return Run(config, device, precision, engine, Topology(config, device), None, stop_request)


@contextlib.contextmanager
def start_run(
    config: C, check: Callable[[C], object] | None = None, sketch: Callable[[Run[C]], Sketch] | None = None
) -> Iterator[Run[C]]:
    """Set up everything that comes before the model and the data, and yield the `Run`.

    `check` is the recipe's own check of its inputs, and should be quick. A dry run then prints the settings, estimates
    memory and time from the recipe's `sketch`, and exits.
    """
    given, run = config, checked_run(config, check)

    import torch

    from tunebook.device import converters
    from tunebook.training import jobs, output, workarounds

    config, device, engine, topology, folder = run.config, run.device, run.engine, run.topology, run.output_dir
    summary = f"{engine.name} on {topology.world_size} x {device.type}, {run.precision}"
    if engine.deepspeed is not None:
        summary += f", with {config.deepspeed}"
    if config.dry_run:
        output.check_output(folder, recipe=type(config))
        log_info(f"{dump_config(config)}# Would run as {summary}")
        for line in run.from_files:
            log_info(f"# {line}")
        if engine.deepspeed is not None:
            log_info(f"# The JSON resolves to {json.dumps(engine.deepspeed)}")
        if topology.is_main:
            _print_forecast(run, sketch)
        raise SystemExit(0)

    for line in f"Running as {summary}", *run.from_files:
        log_info(line)
    if device.type == "cpu":
        log_info(f"Using {cores.describe()}")
    if (workers := config.loader.num_workers) > (count := available_cores()):
        warn(f"--loader.num-workers is {workers} on {count} cores; one worker is enough for any rank")
    topology.join(config.training.timeout, needs_group=engine.deepspeed is not None)
    with contextlib.ExitStack() as stack:
        stack.push(lambda _type, error, _trace: topology.close(error))
        stack.enter_context(_explaining_failures(config.training.timeout))
        topology.on_main(lambda: output.claim_output(folder, stack, recipe=type(config)))
        resume = topology.on_main(lambda: jobs.find_resume(config, folder))
        if kept := topology.on_main(lambda: jobs.kept_defaults(config, folder, resume)):
            config = override(config, kept, str(folder))
            # A train.py goes on to read its own object, as in `load_data(config)`, so that has them during the run.
            stack.callback(vars(given).update, dict(vars(given)))
            vars(given).update(vars(override(given, kept, str(folder))))
        hub.revisions.update(topology.on_main(lambda: _record_revisions(config)))
        if engine.deepspeed is not None or topology.context_degree > 1:
            workarounds.start_deepspeed(BACKENDS[device.type])
            if device.type == converters.DEVICE_TYPE:
                workarounds.keep_deepspeed_from_float64()

        torch.manual_seed(config.training.seed)  # new weights, such as adapters, start alike on every rank
        finalizing = output.finalize_run(folder) if topology.is_main else contextlib.nullcontext()
        with contextlib.suppress(StopRun), finalizing:
            yield dataclasses.replace(run, config=config, resume=resume)


@contextlib.contextmanager
def _without_gc_of_imports() -> Iterator[None]:
    """Keep the garbage collector away from the libraries that the block imports. They live as long as the process,
    and searching them for cycles costs seconds. A process that has used torch may hold models, which must be freed."""
    if "torch" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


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


def _print_forecast(run: Run[C], sketch: Callable[[Run[C]], Sketch] | None) -> None:
    """Print a dry run's estimates as comments, so that its output stays a settings file."""
    from tunebook.training.memory.dry_run import forecast

    if sketch is None:
        log_info("# No estimate of memory or time, as this train.py gives start_run no sketch")
        return
    with contextlib.redirect_stdout(io.StringIO()):  # what a real run would say as it loads
        dummy = sketch(run)
    for line in forecast(run, dummy):
        log_info(f"# {' '.join(line.split())}")


@contextlib.contextmanager
def _explaining_failures(seconds: int) -> Iterator[None]:
    """Turn a full disk, a lack of memory and a rank's timeout into messages with a remedy."""
    try:
        yield
    except OSError as error:  # from a tracker; our own files say so where they are written
        if not (reason := disk_full_reason(error)):
            raise
        raise UserError(f"cannot write the run's logs: {reason}. Make room; the same command resumes.") from error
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
    """Make the local paths absolute, so that config.yaml and the checkpoints mean the same from any folder."""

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


def check_base_is_safe(base: str | Path, output: str | Path, *written: str) -> None:
    """Refuse a run that would overwrite its base model. `written` names the recipe's model files beside export/."""
    base, output = (Path(path).expanduser().resolve() for path in (base, output))
    if base == output or any(base.is_relative_to((output / name).resolve()) for name in ("export", *written)):
        raise UserError(f"a run in {output} would overwrite the model that it starts from: use another output folder")


def _check_trackers(names: Sequence[str]) -> None:
    from transformers.integrations import get_available_reporting_integrations

    available = get_available_reporting_integrations()
    if missing := [name for name in names if name not in available]:
        raise UserError(f"--training.report-to: {', '.join(missing)} is not installed; there is {', '.join(available)}")


def check_deepspeed_json(document: dict[str, Any], name: str | None) -> None:
    """Let DeepSpeed parse the JSON now. It would pass over an unknown top-level key without a word."""
    check_versions("deepspeed")
    from deepspeed import DeepSpeedConfig
    from pydantic import ValidationError

    # The batch size depends on ranks that DeepSpeed has yet to meet.
    recorder = _KeyRecorder(document | {"train_batch_size": None})
    try:
        DeepSpeedConfig(recorder)
    except ValidationError as error:
        fault = error.errors()[0]
        raise UserError(f"{name}: DeepSpeed rejects {'.'.join(map(str, fault['loc']))}: {fault['msg']}") from error
    except Exception as error:  # it also raises AssertionError, ValueError and its own types
        raise UserError(f"{name}: DeepSpeed rejects it: {first_line(error)}") from error
    if unknown := [str(key) for key in document if key not in recorder.asked]:
        raise UserError(f"{name}: DeepSpeed has no setting {unknown[0]}. {nearest(unknown[0], recorder.asked)}")


class _KeyRecorder(dict[str, Any]):
    """A dict that records which keys are looked up."""

    def __init__(self, values: dict[str, Any]) -> None:
        super().__init__(values)
        self.asked: set[str] = set()

    def __contains__(self, key: object) -> bool:
        self.asked.add(str(key))
        return super().__contains__(key)

    def __getitem__(self, key: str) -> Any:
        self.asked.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def keys(self) -> Any:
        return self


def _hide_notices() -> None:
    """Hide, by name, the libraries' notices about how they call each other. A user cannot act on them."""
    for start in _HIDDEN_WARNINGS:
        warnings.filterwarnings("ignore", start)
    for name in _HIDDEN_LOG_LINES:
        logging.getLogger(name).addFilter(lambda record: _HIDDEN_LOG_LINES[record.name] not in record.getMessage())
    # TensorBoard's writer prints this error, and then raises it again in the training thread, which explains it.
    usual = threading.excepthook
    threading.excepthook = lambda failure: None if disk_full_reason(failure.exc_value) else usual(failure)
