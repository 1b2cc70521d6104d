"""`tunebook cosyvoice3 voice` for a forked job, with stand-ins for the slow networks, and the faults asked for."""

import itertools
import os
import signal
import sys
import zlib

from tests.audio.stand_in import SureOfEnglish
from tests.models.cosyvoice3.evaluation import hearing
from tunebook import cli
from tunebook.audio import transcribe
from tunebook.models.cosyvoice3.evaluation import run_models
from tunebook.models.cosyvoice3.export import writer
from tunebook.models.cosyvoice3.inference import synthesizer
from tunebook.models.cosyvoice3.voice import sizing
from tunebook.training.callbacks.loop import StepCallback
from tunebook.training.memory import auto_batch, estimate
from tunebook.training.memory.dry_run import Estimate

_, _, output, *flags = sys.argv
fault = os.environ.get("FAULT", "")


class Whisper(SureOfEnglish):
    batch_size = 4

    def __init__(self, name, *_, **__):
        print(f"loaded Whisper {name}", flush=True)

    def __call__(self, clips):
        return [f"take {zlib.crc32(clip.samples.tobytes()) % 10_000}" for clip in clips]


def before(owner, name, action):
    original = getattr(owner, name)

    def wrapped(*args, **kwargs):
        action(*args)
        return original(*args, **kwargs)

    setattr(owner, name, wrapped)


def send(number, condition=True):
    if condition:
        os.kill(os.getpid(), number)


transcribe.Transcriber = Whisper
hearing.install()
# Griffin-Lim would take most of these runs' time.
run_models.griffin_lim = synthesizer.griffin_lim = lambda mel: mel.T.repeat(1, 6).flatten().sin() / 2
if fault == "kill in transcription":  # with eight clips in the journal, and more on the disk
    calls = itertools.count()
    before(Whisper, "__call__", lambda *_: send(signal.SIGKILL, next(calls) == 2))
if fault == "interrupt in training":
    before(
        StepCallback,
        "on_step_begin",
        lambda _self, _args, state, *_: send(signal.SIGINT, state.global_step == 2),
    )
if fault == "interrupt in the flow":
    before(StepCallback, "on_step_begin", lambda _self, args, *_: send(signal.SIGINT, args.output_dir.endswith("flow")))
if fault == "broken Whisper":
    hearing.install_one_that_breaks()
if fault == "kill in export":
    before(writer, "_complete_folder", lambda *_: send(signal.SIGKILL))
if megabytes := os.environ.get("MEGABYTES"):
    estimate.held_memory = auto_batch.held_memory = lambda device: 0
    estimate._HOST_LIBRARIES = 0
    auto_batch.free_memory = lambda device, ranks: int(float(megabytes) * 1e6)
else:  # tracing takes seconds
    sizing.estimate = lambda *_: Estimate(1, 2, 100, step_seconds=0.1, steps=6)
cli.main(["cosyvoice3", "voice", *flags, "--output", output])
