"""A stand-in for Whisper that knows the demo's clips, and makes up words for any other sound."""

import csv
import functools
import zlib

import numpy as np
import soundfile
from transformers.integrations import is_deepspeed_zero3_enabled

from tunebook.models.cosyvoice3.demo import demo_clips
from tunebook.models.cosyvoice3.evaluation import scorer


@functools.cache
def recordings():
    """Each clip's text, with its file, samples and rate."""
    with (demo_clips() / "metadata.csv").open() as file:
        paths = {row["text"]: demo_clips() / row["file_name"] for row in csv.DictReader(file)}
    return {text: (path, *soundfile.read(path, dtype="float32")) for text, path in paths.items()}


class Whisper:
    batch_size, multilingual, spellings = 4, True, None
    calls = 0

    def __init__(self, name, language, section, device):
        assert not is_deepspeed_zero3_enabled(), "the real one would wait for the other ranks"
        self.language = language

    def __call__(self, clips, language):
        Whisper.calls += len(clips)
        assert all(clip.samples.shape[1] <= 30 * clip.rate for clip in clips)
        return [self._hear(clip.samples[0]) for clip in clips]

    def detect_language(self, clips, ruled_out):
        return "en"

    def _hear(self, samples):
        for text, (_, known, _) in recordings().items():
            if len(known) == len(samples) and np.allclose(known, samples, atol=1e-3):
                return text
        return "noise " * (10 + zlib.crc32(samples.tobytes()) % 30)


def install():
    scorer.Transcriber = Whisper


def install_one_that_breaks():
    class Broken(Whisper):
        def __call__(self, clips, language):
            raise RuntimeError("out of memory")

    scorer.Transcriber = Broken
