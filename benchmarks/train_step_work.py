"""What train_step.py trains on, and the arithmetic that it needs."""

import csv
import json
import math
import os
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from tunebook.data.packing import IGNORE
from tunebook.models.cosyvoice3 import demo
from tunebook.models.cosyvoice3.constants import BACKBONE, LM_WEIGHTS
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.modeling.sequence import CONTROL_ROWS, Layout

SPEECH = Path(os.environ.get("TUNEBOOK_SPEECH") or Path(__file__).resolve().parents[2] / "shared/speech/prompts-en")
LAYOUT = Layout(6561)
SPEECH_VOCABULARY = LAYOUT.speech_token_size + CONTROL_ROWS
INSTRUCT_TOKENS, TOKENS_PER_WORD, TOKENS_PER_SECOND = 7, 1.3, 25
FRAMES_PER_TOKEN, SORT_WINDOW = 2, 500
MIN_SECONDS, MAX_SECONDS = 1, 30
"""CosyVoice trains on no shorter clip, and the speech tokenizer takes no longer one."""


@dataclass(frozen=True)
class Sizes:
    """By default the published model's. The names are those of its config.json."""

    vocab_size: int = 151936
    hidden_size: int = 896
    intermediate_size: int = 4864
    num_hidden_layers: int = 24
    num_attention_heads: int = 14
    num_key_value_heads: int = 2

    @property
    def key_size(self) -> int:
        return self.hidden_size // self.num_attention_heads * self.num_key_value_heads


def describe_model(sizes: Sizes, root: Path) -> ModelFolder:
    """Write the demo's folder with these sizes, and no weights yet."""
    shutil.copytree(demo.demo_clips().with_name("model"), root, copy_function=shutil.copyfile)
    config = root / BACKBONE / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | asdict(sizes) | {"torch_dtype": "bfloat16"}))
    return ModelFolder(root, root / LM_WEIGHTS)


@dataclass(frozen=True)
class Utterance:
    instruct: np.ndarray
    text: np.ndarray
    speech: np.ndarray
    interleave: bool

    def __len__(self) -> int:
        return len(self.instruct) + len(self.text) + len(self.speech) + 2

    def arrays(self) -> dict[str, np.ndarray]:
        return LAYOUT.build(self.instruct, self.text, self.speech, self.interleave)


Batch = list[Utterance]


def utterances(workload: str, vocabulary: int, seed: int) -> list[Utterance]:
    """Draw random tokens in the workload's lengths. Words follow Zipf's law, and half the layouts are interleaved."""
    rng = np.random.default_rng(seed)
    if workload == "audiobook":
        seconds = 1 + 19 * rng.beta(1.5, 4.2, 512)  # 1 to 20 s, with a mean of 6
        words = seconds * 2.6
    elif SPEECH.is_dir():
        with (SPEECH / "metadata.csv").open(encoding="utf-8", newline="") as file:
            clips = [(_flac_seconds(SPEECH / row["file_name"]), row["text"]) for row in csv.DictReader(file)]
        seconds, words = np.array([(length, len(text.split())) for length, text in clips]).T
    else:  # a log-normal with the median and mean of prompts-en
        seconds = 0.6 + rng.lognormal(-0.25, 1.35, 551)
        words = seconds * 2.25
    instruct = rng.integers(vocabulary, size=INSTRUCT_TOKENS)
    return [
        Utterance(
            instruct,
            rng.zipf(1.1, max(1, round(count * TOKENS_PER_WORD))) % vocabulary,
            rng.integers(LAYOUT.speech_token_size, size=math.ceil(length * TOKENS_PER_SECOND)),
            bool(rng.random() < 0.5),
        )
        for length, count in zip(seconds, words, strict=True)
        if MIN_SECONDS <= length <= MAX_SECONDS
    ]


def _flac_seconds(path: Path) -> float:
    """Read a file's duration from its header, so that no audio library is needed: 20 bits of rate, 8 of format and 36
    of samples."""
    with path.open("rb") as file:
        fields = int.from_bytes(file.read(26)[18:])
    return (fields & (2**36 - 1)) / (fields >> 44)


def cosyvoice_batches(corpus: Sequence[Utterance], frames: int, seed: int) -> list[Batch]:
    """Batch an epoch as CosyVoice does: shuffle, sort each 500 clips by their audio, and end a batch before its mel
    spectrograms, padded to the longest, would have over `frames`. Text does not count."""
    order = np.random.default_rng(seed).permutation(len(corpus))
    batches: list[Batch] = [[]]
    for first in range(0, len(order), SORT_WINDOW):
        for utterance in sorted((corpus[n] for n in order[first : first + SORT_WINDOW]), key=lambda x: len(x.speech)):
            if batches[-1] and padded_frames([*batches[-1], utterance]) > frames:
                batches.append([])
            batches[-1].append(utterance)
    return batches


def sample(batches: Sequence[Batch], count: int, seed: int) -> list[Batch]:
    """Order the batches by their longest clip, and take the middle one of each of `count` equal ranges, so that a few
    stand for all. They come in a random order."""
    ordered = sorted(batches, key=lambda batch: max(map(len, batch)))
    places = (np.arange(count) + 0.5) / count * len(batches)
    return [ordered[int(place)] for place in np.random.default_rng(seed).permutation(places)]


def padded_frames(batch: Batch) -> int:
    return len(batch) * FRAMES_PER_TOKEN * max(len(utterance.speech) for utterance in batch)


def tokens(batches: Sequence[Batch]) -> int:
    return sum(len(utterance) for batch in batches for utterance in batch)


def padded_tokens(batch: Batch) -> int:
    return len(batch) * max(map(len, batch))


def flops(batches: Sequence[Batch], sizes: Sizes, lora_rank: int = 0, skipping: bool = True) -> float:
    """Count the FLOPs of the forward and backward passes: 6 per weight and real token, or 4 if the weight is frozen,
    and 12 per channel and causal pair of positions. Padding and recomputation never count.

    With `skipping`, neither does work that a trainer can avoid: a shared prefix, such as the instruction, counts once
    per batch; the last layer, but for its keys and values, counts on targets only; and a frozen embedding needs no
    gradient.
    """
    hidden, key, per_weight = sizes.hidden_size, sizes.key_size, 4 if lora_rank else 6
    keys_and_values = 2 * (per_weight * hidden * key + 6 * lora_rank * (hidden + key))
    the_rest = per_weight * hidden * (2 * hidden + 3 * sizes.intermediate_size) + 6 * lora_rank * 4 * hidden
    total = 0
    for batch in batches:
        samples = [utterance.arrays() for utterance in batch]
        for number, sample in enumerate(samples):
            seen = np.arange(1, len(sample["labels"]) + 1)  # the positions that each attends to
            targets = seen[sample["labels"] != IGNORE]
            shared = max((_shared_prefix(sample, earlier) for earlier in samples[:number]), default=0)
            computed = seen[shared:] if skipping else seen
            for layers, queries in (sizes.num_hidden_layers - 1, computed), (1, targets if skipping else seen):
                total += layers * (keys_and_values * len(computed) + the_rest * len(queries))
                total += layers * 12 * hidden * int(queries.sum())
            total += per_weight * hidden * SPEECH_VOCABULARY * len(targets)
            if skipping and lora_rank:
                total -= 2 * hidden * (hidden + 2 * key) * len(computed)
    return total


def _shared_prefix(one: dict[str, np.ndarray], other: dict[str, np.ndarray]) -> int:
    reach = min(len(one["labels"]), len(other["labels"]))
    equal = [one[name][:reach] == other[name][:reach] for name in ("input_ids", "is_speech")]
    return int(np.cumprod(equal[0] & equal[1]).sum())
