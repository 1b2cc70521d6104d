"""The demo's clips as CosyVoice's shards for DPO, with made-up tokens; and the samples that come of a set."""

import csv
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tunebook.config.parse import parse_config
from tunebook.models.cosyvoice3 import PRESETS, load_data
from tunebook.models.cosyvoice3.constants import DEMO
from tunebook.models.cosyvoice3.demo import demo_clips
from tunebook.models.cosyvoice3.locate import open_folder


def pair_rows(count=16):
    """Readings of unequal lengths, some of which begin alike."""
    rng, rows = np.random.default_rng(0), []
    with (demo_clips() / "metadata.csv").open() as file:
        for number, clip in enumerate(list(csv.DictReader(file))[:count]):
            chosen, rejected = (rng.integers(6561, size=rng.integers(8, 40)).tolist() for _ in range(2))
            row = {"utt": f"u{number}", "audio_data": (demo_clips() / clip["file_name"]).read_bytes()}
            text = " ".join(clip["text"].split()[:3]) + f" {number}"
            rejected = chosen[: number % 7] + rejected
            rows.append(row | {"text": text, "speech_token": chosen, "reject_speech_token": rejected})
    return rows


def write_shard(path, rows):
    pq.write_table(pa.Table.from_pylist(rows), path)
    return path


def data_of(path, *flags, preset="dpo"):
    flags = ["--preset", preset, "--data.path", path, "--data.validation-fraction", 0, *flags]
    return load_data(parse_config(PRESETS, list(map(str, flags))), open_folder(DEMO))


def built(data):
    """Each pair's two sequences, by its name."""
    [samples] = data.train.values()
    samples, found = replace(samples, reference=np.zeros((len(samples.lengths), 2))), {}
    for index, length in enumerate(samples.lengths):
        sample = samples.build(index, np.random.default_rng())
        assert len(sample["labels"]) == length
        found[samples.name(index)] = np.split(sample["labels"], np.flatnonzero(sample["breaks"]) + 1)
    return found


def targets(data):
    return {name: [labels[labels >= 0].tolist() for labels in both] for name, both in built(data).items()}
