"""Counting the errors in what was heard, so that two spellings of the same speech do not differ."""

import functools
import re
import string
import unicodedata
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import jiwer
import regex

_UNSPACED = regex.compile(r"(?=[\p{Han}\p{Hiragana}\p{Katakana}ー\p{Thai}\p{Lao}\p{Myanmar}\p{Khmer}\p{Tibetan}])\X")
_CHINESE = ("zh", "yue")
_SCRIPTS = {"ja": r"[\p{Hiragana}\p{Katakana}]", "ko": r"\p{Hangul}", "th": r"\p{Thai}", "lo": r"\p{Lao}"}
_SCRIPTS |= {"my": r"\p{Myanmar}", "km": r"\p{Khmer}", "bo": r"\p{Tibetan}", "zh": r"\p{Han}"}
_DIGITS = str.maketrans("0123456789〇两幺", "零一二三四五六七八九零二一")


class Errors(NamedTuple):
    errors: int
    """Substitutions, deletions and insertions."""
    units: int
    """The text's words; in a script without spaces, its characters."""
    missing_end: int
    """How many of the last units have nothing in what was heard."""


def language_by_script(text: str) -> str | None:
    """Whisper's code, where the script all but settles it."""
    return next((code for code, letters in _SCRIPTS.items() if regex.search(letters, text)), None)


def counts_characters(language: str) -> bool:
    return language in (*_SCRIPTS, *_CHINESE) and language != "ko"


def count_errors(text: str, heard: str, language: str, spellings: Mapping[str, str] | None = None) -> Errors:
    """`spellings` maps British words to American ones; Whisper's tokenizer brings such a table."""
    # Whether 2024 is read as an amount or digit by digit is not in the writing, so either reading is right.
    readings = (False, True) if language in _CHINESE and re.search(r"\d", text + heard) else (False,)
    return min(_align(*(units_of(t, language, spellings, by_digit) for t in (text, heard))) for by_digit in readings)


def units_of(text: str, language: str, spellings: Mapping[str, str] | None = None, by_digit: bool = False) -> list[str]:
    text = unicodedata.normalize("NFKC", text).replace("’", "'")
    if language == "en":
        from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

        # It would drop words in parentheses, which a voice does read.
        text = EnglishTextNormalizer(spellings or {})(re.sub("[()]", " ", text))
    elif language in _CHINESE:
        text = _simplifier().convert(text)
        text = (text if by_digit else _with_numbers_in_words(text)).translate(_DIGITS)
    if language != "en":
        # Not Whisper's basic normaliser: that removes vowel signs, and so breaks the words of Indic scripts apart.
        text = regex.sub(r"[\p{P}\p{S}]", " ", regex.sub(r"['\p{Cf}]", "", text.casefold()))
    return _UNSPACED.sub(r" \g<0> ", text).split()


def seed_tts_error_rate(text: str, heard: str, language: str) -> float | None:
    """A clip's rate as Seed-TTS-eval counts it, for its two languages: without punctuation, but numbers as written."""
    if language not in ("en", "zh"):
        return None
    marks = rf"(?!')[\p{{P}}{regex.escape(string.punctuation)}＋＜＝＞＾｀｜～＄]"
    text, heard = (regex.sub(marks, "", words) for words in (text, heard))
    if language == "zh":
        text, heard = " ".join(text), " ".join(_simplifier().convert(heard))
    else:
        text, heard = text.lower(), heard.lower()
    errors, units, _ = _align(text.split(), heard.split())
    return errors / units if units else None


def _align(written: list[str], heard: list[str]) -> Errors:
    if not written or not heard:
        return Errors(len(written) + len(heard), len(written), len(written))
    result = jiwer.process_words(" ".join(written), " ".join(heard))
    # Equally cheap alignments put the gap in different places, so the end is what follows the last right unit.
    right = [chunk for chunk in result.alignments[0] if chunk.type == "equal"]
    written_end, heard_end = (right[-1].ref_end_idx, right[-1].hyp_end_idx) if right else (0, 0)
    missing = max(0, (len(written) - written_end) - (len(heard) - heard_end))
    return Errors(result.substitutions + result.deletions + result.insertions, len(written), missing)


def _with_numbers_in_words(text: str) -> str:
    import cn2an

    with warnings.catch_warnings(action="ignore"):  # about a number that is too long, which stays digits
        return cn2an.transform(re.sub(r"(?<=\d),(?=\d{3})", "", text), "an2cn")


@functools.cache
def _simplifier() -> Any:
    import opencc

    return opencc.OpenCC("t2s")
