"""Word and character errors of a speech recogniser's hypothesis. Two spellings of the same speech count as equal."""

import functools
import re
import string
import unicodedata
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import jiwer
import regex

_UNSPACED = regex.compile(
    r"(?=[\p{Han}\p{Hiragana}\p{Katakana}ー\p{Hangul}\p{Thai}\p{Lao}\p{Myanmar}\p{Khmer}\p{Tibetan}])\X"
)
"""Korean has spaces, but writers differ on where they go."""
_CHINESE = ("zh", "yue")
_SCRIPTS = {"ja": r"[\p{Hiragana}\p{Katakana}]", "ko": r"\p{Hangul}", "th": r"\p{Thai}", "lo": r"\p{Lao}"}
_SCRIPTS |= {"my": r"\p{Myanmar}", "km": r"\p{Khmer}", "bo": r"\p{Tibetan}", "zh": r"\p{Han}"}
_DIGITS = str.maketrans("0123456789〇两幺", "零一二三四五六七八九零二一")
_UNWRITTEN = regex.compile(
    r"['\u02bc\p{Cf}\u0640\u093c]"  # apostrophes, joiners, Arabic's stretching stroke and Devanagari's nukta
    r"|(?<=[\p{Arabic}\p{Hebrew}]\p{Mn}*)\p{Mn}|(?<=\p{Cyrillic})\u0301|(?<=i)\u0307"  # vowel points, stress, İ's dot
)
_ALIKE = str.maketrans("ёأإآيكşţ\u0901", "еااایکșț\u0902")
_ALIKE |= {katakana: katakana - 0x60 for katakana in range(ord("ァ"), ord("ヶ") + 1)}
"""Letters that writers, and Whisper, use for each other."""


class Errors(NamedTuple):
    errors: int
    """Substitutions, deletions and insertions."""
    units: int
    """The text's words; in a script without spaces, its characters."""
    missing_end: int
    """How many of the last units are missing from the hypothesis."""


def language_by_script(text: str) -> str | None:
    """Find Whisper's code for the language, if the script settles it. One quoted word in such a script does not."""
    rest, letters = _UNSPACED.subn(" ", text)
    if letters <= len(regex.findall(r"\p{L}[\p{L}\p{M}]*", rest)):
        return None
    return next((code for code, script in _SCRIPTS.items() if regex.search(script, text)), None)


def counts_characters(language: str) -> bool:
    return language in (*_SCRIPTS, *_CHINESE)


def count_errors(text: str, hypothesis: str, language: str, spellings: Mapping[str, str] | None = None) -> Errors:
    """Align a hypothesis with its text. `spellings` maps British words to American ones, as Whisper's table does."""
    # Whether 2024 is read as an amount or digit by digit is not in the writing, so either reading is right.
    readings = [_tokenize_readings(words, language, spellings) for words in (text, hypothesis)]
    best = min(_align(*pair) for pair in zip(*readings, strict=True))
    # The units follow from the text alone, or two models' error rates would have different denominators.
    return best._replace(units=min(map(len, readings[0])))


def _tokenize_readings(text: str, language: str, spellings: Mapping[str, str] | None) -> list[list[str]]:
    """Split a text into units, with numbers as amounts and, in English, Chinese and Japanese, also digit by digit."""
    text = re.sub(r"\[[^\]]*\]", " ", unicodedata.normalize("NFKC", text).replace("’", "'"))
    text = re.sub(r"\d", lambda digit: str(int(digit[0])), text)  # of any script
    text = re.sub(
        r"(?<=\d)[,.](?=\d{3}\b)" if language not in ("en", "ja", *_CHINESE) else r"(?<=\d),(?=\d{3})", "", text
    )
    if language == "en":
        text = _normalize_english(text, spellings)
        readings = [text, re.sub(r"\d", r" \g<0> ", re.sub(r"\bone\b", "1", text))]
    elif language in ("ja", *_CHINESE):
        text = _simplifier().convert(text) if language in _CHINESE else text
        readings = [_normalize_basic(form.translate(_DIGITS)) for form in (_spell_numbers(text, language), text)]
    else:
        readings = [_normalize_basic(text.replace("I", "ı") if language in ("tr", "az") else text)]
    return [_UNSPACED.sub(r" \g<0> ", reading).split() for reading in readings]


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


def _spell_numbers(text: str, language: str) -> str:
    import cn2an

    def japanese(number: re.Match[str]) -> str:
        return re.sub("一(?=[十百千])|(?<=.)零", "", cn2an.an2cn(int(number[0]))).replace("亿", "億")

    if language == "ja":
        return re.sub(r"\d{1,12}", japanese, text)
    with warnings.catch_warnings(action="ignore"):  # about a number that is too long, which stays digits
        return cn2an.transform(text, "an2cn")


@functools.cache
def _simplifier() -> Any:
    import opencc

    return opencc.OpenCC("t2s")
