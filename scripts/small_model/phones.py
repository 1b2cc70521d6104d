"""The speech tokens of `builtin:small`: one English phone, or silence, for every 40 ms."""

import difflib
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import isotonic_regression

from tunebook.models.cosyvoice3.data.store import TOKENS_PER_SECOND
from tunebook.models.cosyvoice3.inference.decoding import SILENT_TOKENS

PAUSE = "pau"
# ARPAbet, as Flite writes it, and the IPA that eSpeak NG writes for each.
_IPA = {
    "aa": "ɑ ɒ", "ae": "æ a", "ah": "ʌ", "ao": "ɔ o", "aw": "aʊ", "ax": "ə ɐ", "ay": "aɪ", "eh": "ɛ e", "er": "ɚ ɜ",
    "ey": "eɪ", "ih": "ɪ ᵻ", "iy": "i", "ow": "oʊ əʊ", "oy": "ɔɪ", "uh": "ʊ", "uw": "u",
    "b": "b", "ch": "tʃ", "d": "d", "dh": "ð", "f": "f", "g": "ɡ", "hh": "h", "jh": "dʒ", "k": "k x",
    "l": "l ɬ", "m": "m", "n": "n", "ng": "ŋ", "p": "p", "r": "ɹ r", "s": "s", "sh": "ʃ", "t": "t ʔ ɾ", "th": "θ",
    "v": "v", "w": "w", "y": "j", "z": "z", "zh": "ʒ", PAUSE: ", . ! ?",
}  # fmt: skip
_BY_IPA = {symbol: phone for phone, symbols in _IPA.items() for symbol in symbols.split()}
_SYMBOL = re.compile(f"([ˈˌ]?)({'|'.join(map(re.escape, sorted(_BY_IPA, key=len, reverse=True)))})ː?")

VOCABULARY = 48
TOKENS = dict(zip(_IPA, (token for token in range(VOCABULARY) if token not in SILENT_TOKENS), strict=False))
"""CosyVoice shortens runs of its own silent tokens, so no phone takes one of those."""
TOKENS[PAUSE] = min(SILENT_TOKENS)


class Phone(NamedTuple):
    name: str
    stressed: bool = False
    seconds: float = 0.0


def read_ipa(ipa: str) -> list[tuple[Phone, tuple[int, int]]]:
    """Find the phones in eSpeak NG's IPA, each with the span of its characters."""
    return [(Phone(_BY_IPA[match[2]], match[1] == "ˈ"), match.span()) for match in _SYMBOL.finditer(ipa)]


def respell(timed: Sequence[Phone], wanted: Sequence[Phone]) -> list[Phone]:
    """Give the `wanted` phones the lengths of `timed`, another spelling of the same speech."""
    groups: list[tuple[list[Phone], float]] = []
    matcher = difflib.SequenceMatcher(None, *([phone.name for phone in side] for side in (timed, wanted)), False)
    for kind, start, end, first, last in matcher.get_opcodes():
        seconds = [phone.seconds for phone in timed[start:end]]
        if end - start == last - first:
            groups += zip(([phone] for phone in wanted[first:last]), seconds, strict=True)
        elif kind == "replace" or not groups:
            groups.append((list(wanted[first:last]), sum(seconds)))
        else:  # a phone that only one spelling has is part of the one before it
            groups[-1] = groups[-1][0] + list(wanted[first:last]), groups[-1][1] + sum(seconds)
    return [phone._replace(seconds=seconds / len(phones)) for phones, seconds in groups for phone in phones]


def to_tokens(phones: Sequence[Phone]) -> np.ndarray:
    """Give each phone at least one token, and move the edges as little as that allows."""
    ends, least = np.cumsum([phone.seconds for phone in phones]) * TOKENS_PER_SECOND, np.arange(1, len(phones) + 1)
    spare = isotonic_regression(ends - least).x.clip(min=0).round().astype(int)
    return np.repeat([TOKENS[phone.name] for phone in phones], np.diff(spare + least, prepend=0))
