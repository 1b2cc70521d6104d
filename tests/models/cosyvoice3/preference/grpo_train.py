"""A user's copy of train.py with a reward of its own. Stand-ins take the place of the slow networks."""

import json
import os
import zlib

import numpy as np

from tests.models.cosyvoice3.evaluation import hearing
from tests.ranks import TRAIN
from tunebook.models import cosyvoice3

KIND = os.environ.get("REWARD", "slow")


def render(_synthesizer, readings, _voices, speed=1):
    """A tone for each token."""
    for tokens in readings:
        if KIND == "faulty" and len(tokens) % 4 == 3:
            raise RuntimeError("the flow gave up")
        yield np.sin(np.cumsum(np.repeat(100 + 4 * np.array(tokens), 960)) * 2 * np.pi / 24_000).astype(np.float32) / 2


def hear(_whisper, samples):
    if KIND == "equal" and hearing.Whisper.calls > 3:  # after the base's validation
        return "noise " * 9
    return ["all of us", "all of them", "nobody is here"][zlib.crc32(samples.tobytes()) % 3]


def reward(reading: cosyvoice3.Reading) -> float:
    if path := os.environ.get("READINGS"):
        with open(path, "a") as file:  # noqa: PTH123
            print(json.dumps([reading.text, len(reading.tokens)]), file=file)
    if KIND == "faulty" and len(reading.tokens) % 4 < 2:
        return [float("nan")][len(reading.tokens) % 4]
    return {"equal": 0.3, "too high": 7}.get(KIND, min(len(reading.tokens) / 60, 1))


hearing.install()
hearing.Whisper._hear = hear
cosyvoice3.Synthesizer.render_batch = render
source = TRAIN.read_text()
if KIND != "default":
    source = source.replace("load_texts(run, folder)", "load_texts(run, folder, reward)")
exec(compile(source, TRAIN, "exec"))
