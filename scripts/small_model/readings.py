"""Texts with the tokens of a reading, for the LM. A token is a phone, so a reading needs no sound: eSpeak NG gives the
phones, and the Piper recordings their usual lengths. That makes an hour in a second."""

import collections
import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from scripts.small_model.phones import PAUSE, TOKENS, Phone, to_tokens
from scripts.small_model.synthesizers import spell
from scripts.small_model.texts import COMMON_WORDS, Texts

_LONGEST_WORDS = 50
_MISHEARD = 0.2
"""The most phones of a prompt that are wrong, as the tokenizer gets some wrong in a real recording."""
_VOWELS = [name for name in TOKENS if name[0] in "aeiou"]
_CONSONANTS = [name for name in TOKENS if name not in (*_VOWELS, PAUSE)]


class Rhythm:
    """The usual length of each phone: stressed or not, and near a pause or not."""

    def __init__(self, recordings: Iterable[Sequence[Phone]]) -> None:
        lengths = collections.defaultdict(list)
        for phones in recordings:
            for phone, kind in zip(phones, _kinds(phones), strict=True):
                lengths[kind].append(phone.seconds)
        self._seconds = {kind: float(np.median(found)) for kind, found in lengths.items()}

    def read(self, text: str, tempo: float, rng: random.Random) -> list[Phone]:
        phones = spell(text)
        seconds = [self._seconds.get(kind, 0.08) * tempo * rng.lognormvariate(0, 0.1) for kind in _kinds(phones)]
        seconds[0], seconds[-1] = rng.uniform(0.04, 0.25), rng.uniform(0.1, 0.3)
        return [Phone(phone.name, phone.stressed, length) for phone, length in zip(phones, seconds, strict=True)]


def write_readings(path: Path, texts: Texts, rhythm: Rhythm, positions: int, start: float = 0) -> None:
    """Write a curriculum of about this many positions, to be read in order. `start` skips that share of it.

    It starts with a few words at one token a phone. From whole sentences at their real length, the LM takes many times
    as long to learn to follow the text. The texts are sentences; lists of words, in which the rarer ones get their
    share; and prompts followed by a sentence, as in cloning."""
    rng, rows, written = random.Random(0), [], start * positions
    sentences, word_lists = itertools.cycle(texts.train), _word_lists(texts, rng)
    while (progress := written / positions) < 1:
        longest = round(np.interp(progress, [0, 0.1, 0.25, 0.5], [3, 12, 24, _LONGEST_WORDS]))
        stretch = np.interp(progress, [0.3, 0.34], [0, 1])
        kind, tempo = rng.random(), rng.uniform(0.9, 1.1)
        text = " ".join(next(word_lists if kind < 0.4 else sentences).split()[:longest])
        phones = rhythm.read(text, tempo, rng)
        if kind > 0.85:
            prompt = " ".join(itertools.islice(sentences, rng.choice((1, 1, 2))))
            if len(f"{prompt} {text}".split()) <= longest:
                heard = _mishear(rhythm.read(prompt, tempo * rng.uniform(0.85, 1.15), rng), rng)
                text, phones = prompt + rng.choice(("", " ")) + text, heard + phones[rng.randint(0, 1) :]
        tokens = to_tokens([phone._replace(seconds=stretch * phone.seconds) for phone in phones])
        rows.append({"text": text, "speech_token": tokens})
        written += len(tokens) + len(text) // 3 + 9  # and the instruction
    pq.write_table(pa.Table.from_pylist(rows), path)


def _kinds(phones: Sequence[Phone]) -> Iterator[tuple[str, bool, bool]]:
    for index, phone in enumerate(phones):
        is_final = any(later.name == PAUSE for later in phones[index + 1 : index + 3])
        yield phone.name, phone.stressed, is_final


def _word_lists(texts: Texts, rng: random.Random) -> Iterator[str]:
    vocabulary, counts = zip(*texts.counts.most_common(2 * COMMON_WORDS), strict=True)
    weights = list(itertools.accumulate(count**0.5 for count in counts))
    while True:
        drawn = rng.choices(vocabulary, cum_weights=weights, k=rng.randint(1, 10))
        cased = (
            word.capitalize() if rng.random() < (0.1 if index else 0.8) else word for index, word in enumerate(drawn)
        )
        yield " ".join(cased) + rng.choice(("", *"....?!"))


def _mishear(phones: Sequence[Phone], rng: random.Random) -> list[Phone]:
    rate, heard = _MISHEARD * rng.random() ** 2, []
    for phone in phones:
        if phone.name != PAUSE and rng.random() < rate:
            wrong = rng.choice(_VOWELS if phone.name in _VOWELS else _CONSONANTS)
            heard += rng.choice(([], [phone._replace(name=wrong)], [Phone(wrong, seconds=0.02), phone]))
        else:
            heard.append(phone)
    return heard
