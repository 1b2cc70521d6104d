"""The scores of speech against its text: error rate, speaker similarity, and runaway or cut-off speech."""

import functools
import re
import string
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jiwer
import numpy as np
import regex

from tunebook.text.languages import SCRIPTS, UNSPACED
from tunebook.text.normalization import normalize

_CHINESE = ("zh", "yue")
_DIGITS = str.maketrans("0123456789〇两幺", "零一二三四五六七八九零二一")
_UNWRITTEN = regex.compile(
    r"['\u02bc\p{Cf}\u0640\u093c]"  # apostrophes, joiners, Arabic's stretching stroke and Devanagari's nukta
    r"|(?<=[\p{Arabic}\p{Hebrew}]\p{Mn}*)\p{Mn}|(?<=\p{Cyrillic})\u0301|(?<=i)\u0307"  # vowel points, stress, İ's dot
)
_ALIKE = str.maketrans("ёأإآيكşţ\u0901", "еااایکșț\u0902")
_ALIKE |= {katakana: katakana - 0x60 for katakana in range(ord("ァ"), ord("ヶ") + 1)}
"""Letters that writers, and Whisper, use for each other."""


@dataclass(frozen=True, kw_only=True)
class ClipScore:
    hypothesis: str
    """What Whisper transcribed."""
    seconds: float
    errors: int
    units: int
    """The text's words; in a script without spaces, its characters."""
    seed_tts_error_rate: float | None
    similarity: float
    runaway: bool
    cut_off: bool

    @property
    def has_failed(self) -> bool:
        return self.runaway or self.cut_off

    def capped(self) -> "ClipScore":
        """Count the clip as at most all wrong. Among few clips, one loop of Whisper's would outweigh the others."""
        return replace(self, errors=min(self.errors, self.units))

    def to_json(self) -> dict[str, Any]:
        """Give the fields under their stored names."""
        return {"heard" if name == "hypothesis" else name: value for name, value in vars(self).items()}


def score_clip(
    text: str,
    hypothesis: str,
    language: str,
    *,
    seconds: float,
    similarity: float,
    real_seconds: float | None = None,
    hit_limit: bool = False,
    spellings: Mapping[str, str] | None = None,
) -> ClipScore:
    """Score one clip of speech against its text.

    Speech runs away if its model had to be stopped, or it lasts over twice the real recording plus a second.
    It is cut off if it is empty, or is shorter than the recording and lacks the last quarter of the text."""
    counts = count_errors(text, hypothesis, language, spellings)
    runaway = hit_limit or (real_seconds is not None and seconds > 2 * real_seconds + 1)
    lacks_end = counts.missing_end >= max(2, counts.units / 4) and (real_seconds is None or seconds < real_seconds)
    return ClipScore(
        hypothesis=hypothesis,
        seconds=seconds,
        errors=counts.errors,
        units=counts.units,
        seed_tts_error_rate=seed_tts_error_rate(text, hypothesis, language),
        similarity=similarity,
        runaway=runaway,
        cut_off=not runaway and (not seconds or lacks_end),
    )


def cosine_similarity(a: np.ndarray, b: np.ndarray) -> float:
    scale = float(np.linalg.norm(a) * np.linalg.norm(b))
    return float(np.vdot(a, b)) / scale if scale else 0.0


METRICS: dict[str, Callable[[ClipScore], tuple[float, float]]] = {
    "error_rate": lambda clip: (clip.errors if clip.units else 0, clip.units),
    "similarity": lambda clip: (clip.similarity, 1),
    "runaway_rate": lambda clip: (clip.runaway, 1),
    "cut_off_rate": lambda clip: (clip.cut_off, 1),
    "failure_rate": lambda clip: (clip.has_failed, 1),
    "seed_tts_error_rate": lambda clip: (clip.seed_tts_error_rate or 0, clip.seed_tts_error_rate is not None),
}
"""Each gives a clip's numerator and denominator. The metric of a set is the ratio of their sums."""


def ratio_terms(clips: Sequence[ClipScore], metric: str) -> np.ndarray:
    """Collect the clips' numerators and denominators, as an array of shape [2, clips]."""
    return np.array([METRICS[metric](clip) for clip in clips], float).reshape(-1, 2).T


def aggregate(clips: Sequence[ClipScore], metric: str) -> float | None:
    """Compute a metric over a set of clips. Returns None if it applies to none of them."""
    numerator, denominator = ratio_terms(clips, metric).sum(axis=1)
    return float(numerator / denominator) if denominator else None


def format_metric(metric: str, value: float) -> str:
    return format(value, ".3f" if metric == "similarity" else ".1%")


class Errors(NamedTuple):
    errors: int
    """Substitutions, deletions and insertions."""
    units: int
    """The text's words; in a script without spaces, its characters."""
    missing_end: int
    """How many of the last units are missing from the hypothesis."""


def counts_characters(language: str) -> bool:
    return language in (*SCRIPTS, *_CHINESE)


def count_errors(text: str, hypothesis: str, language: str, spellings: Mapping[str, str] | None = None) -> Errors:
    """Align a hypothesis with its text. Two spellings of the same speech count as equal.

    `spellings` maps British words to American ones, as Whisper's table does."""
    # Whether 2024 is read as an amount or digit by digit is not in the writing, so either reading is right.
    readings = [_tokenize_readings(words, language, spellings) for words in (text, hypothesis)]
    best = min(_align(*pair) for pair in zip(*readings, strict=True))
    # The units follow from the text alone, or two models' error rates would have different denominators.
    return best._replace(units=min(map(len, readings[0])))


def _tokenize_readings(text: str, language: str, spellings: Mapping[str, str] | None) -> list[list[str]]:
    """Split a text into units, once for each way of reading its numbers."""
    text = re.sub(r"\[[^\]]*\]", " ", unicodedata.normalize("NFKC", text).replace("’", "'"))
    spoken = normalize(text, language)
    text = re.sub(r"\d", lambda digit: str(int(digit[0])), text)  # of any script
    text = re.sub(
        r"(?<=\d)[,.](?=\d{3}\b)" if language not in ("en", "ja", *_CHINESE) else r"(?<=\d),(?=\d{3})", "", text
    )
    if language == "en":
        forms = [_normalize_english(form, spellings) for form in (text, spoken)]  # which turns words into digits
        readings = [forms[0], *(re.sub(r"\d", r" \g<0> ", re.sub(r"\bone\b", "1", form)) for form in forms)]
    elif language in ("ja", *_CHINESE):
        forms = [_simplifier().convert(form) if language in _CHINESE else form for form in (spoken, text)]
        readings = [_normalize_basic(form.translate(_DIGITS)) for form in forms]
    else:
        dotless = "ı" if language in ("tr", "az") else "I"
        readings = [_normalize_basic(form.replace("I", dotless)) for form in (spoken, text)]
    return [UNSPACED.sub(r" \g<0> ", reading).split() for reading in readings]


def _normalize_english(text: str, spellings: Mapping[str, str] | None) -> str:
    from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

    # It would drop words in brackets, which a voice does read.
    text = re.sub("[()<>]", " ", text).replace("&", " and ")
    text = re.sub(r"(?i)\b([ap])\.m\b", r"\1m", text)
    return EnglishTextNormalizer({"ok": "okay", **(spellings or {})})(text)


def _normalize_basic(text: str) -> str:
    """Remove case and punctuation. Whisper's basic normaliser would also remove the vowel signs of Indic words."""
    return regex.sub(r"[\p{P}\p{S}]", " ", _UNWRITTEN.sub("", text.casefold()).translate(_ALIKE))


def seed_tts_error_rate(text: str, hypothesis: str, language: str) -> float | None:
    """Compute a clip's error rate as Seed-TTS-eval does, for its two languages: no punctuation, numbers as written."""
    if language not in ("en", "zh"):
        return None
    marks = rf"(?!')[\p{{P}}{regex.escape(string.punctuation)}＋＜＝＞＾｀｜～＄]"
    text, hypothesis = (regex.sub(marks, "", words) for words in (text, hypothesis))
    if language == "zh":
        text, hypothesis = " ".join(text), " ".join(_simplifier().convert(hypothesis))
    else:
        text, hypothesis = text.lower(), hypothesis.lower()
    errors, units, _ = _align(text.split(), hypothesis.split())
    return errors / units if units else None


def _align(reference: list[str], hypothesis: list[str]) -> Errors:
    if not reference or not hypothesis:
        return Errors(len(reference) + len(hypothesis), len(reference), len(reference))
    result = jiwer.process_words(" ".join(reference), " ".join(hypothesis))
    # Equally cheap alignments put the gap in different places, so the end is what follows the last right unit.
    right = [chunk for chunk in result.alignments[0] if chunk.type == "equal"]
    reference_end, hypothesis_end = (right[-1].ref_end_idx, right[-1].hyp_end_idx) if right else (0, 0)
    missing = max(0, (len(reference) - reference_end) - (len(hypothesis) - hypothesis_end))
    return Errors(result.substitutions + result.deletions + result.insertions, len(reference), missing)


@functools.cache
def _simplifier() -> Any:
    import opencc

    return opencc.OpenCC("t2s")
