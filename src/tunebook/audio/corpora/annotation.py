"""Separate a transcript's words from what corpora write among them: times, readings, prosody marks and lost letters."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

MAX_CHARACTERS = 20_000
"""No clip says more. A longer cell is not processed, as that takes a hundred times its size in memory."""

_HAN = "[\u3007\u3005\u3400-\u9fff\U00020000-\U0003134f]"
_PINYIN = "[a-zü:]{1,7}[1-6]"
_HAS_HAN = re.compile(_HAN)
_INTERLEAVED = re.compile(rf"(?:{_HAN}+ {_PINYIN}(?: ?[^\w\s])*(?: |$))+")
_BREAK = re.compile(r"#[1-4](?!\d)")
_FINAL_BREAK = re.compile(r"\S#[34]\W*$")
_RUBY = re.compile(rf"(?<={_HAN})(?:[(（《](?:[ぁ-ゖー]+|{_PINYIN}(?: {_PINYIN})*)[)）》])")
_KANA_READING = re.compile(r"(?<=[。？！?!」]),[ァ-ヺー、。？！?!・「」 ]+$")
_WRITTEN_AND_SPOKEN = re.compile(r"\([^()]+\)/\(([^()]*[가-힣][^()]*)\)")

CLOCK = r"(?:\d{1,9}:)?\d{1,9}:\d\d(?:[.,]\d+)?"

# The labels of aligners and audio editors.
_SILENCES = {"sil", "silb", "sile", "sp", "spn", "pau", "h#", "epi", "ssil", "<sil>", "<eps>", "<s>", "</s>", "!sil"}
_PHONE = re.compile(
    # ARPAbet and TIMIT's additions, Japanese, pinyin with its tone, and HTS's labels with context.
    r"(?i)(?:[a-z]|a[aehowxy]|ax-h|axr|[cdhjstz]h|dx|e[hlmnry]|eng|hv|i[hxy]|n[gx]|o[wy]|u[hwx]|[bdgkpt]?cl|"
    rf"ts|[bghkmnpr]y)[0-2]?|{_PINYIN}|\S+-\S+\+\S+"
)
_STAMP = re.compile(rf"^(?:\[{CLOCK}\] *)+")
_NUMBER = r"\d{1,15}(?:[.,]\d+)?"
_LABEL = re.compile(rf"({_NUMBER})(\s+)({_NUMBER})(?:\s+(.*))?")
_TWO_TIMES = re.compile(r'"?\d+[.,]\d+"?(?:\s+|[,;|])"?\d+[.,]\d+"?(?:\t|[,;|]\S|$)')
_NOT_A_LABEL = re.compile(r"(?i)\\\t|#|```|start\w*\s+end")  # the first is Audacity's range of frequencies

_LOWER = "[a-zß-öø-ÿ]"
# Before the rest of a word, at the start of a text, or as a run where no question ends. A URL's query is neither.
_SURELY_LOST = re.compile(rf"\?{_LOWER}(?!\w*=)|[A-Z]\?[A-Z]+\b|^\W*\?+ ?\w|\?\?(?:,|\.(?!\.)| \?)| \?\?+ {_LOWER}")
# Careless typing and old books have these too.
_LIKELY_LOST = re.compile(rf"\?(?:[,.;:]| {_LOWER})|\?\?")


class Cue(NamedTuple):
    """Words, and their place in the recording in seconds if the file says it."""

    text: str
    start: float | None = None
    end: float | None = None


def strip_annotations(text: str) -> str:
    """Remove the readings and prosody marks from a transcript of one line."""
    if text.isascii() or len(text) > MAX_CHARACTERS:
        return text
    text = _WRITTEN_AND_SPOKEN.sub(r"\1", text)  # KsponSpeech
    if not _HAS_HAN.search(text):
        return _KANA_READING.sub("", text)
    if _INTERLEAVED.fullmatch(text):  # AISHELL-3
        return re.sub(f"{_PINYIN}| ", "", text)
    # One #1 may be a rank, but Baker marks every phrase and the sentence's end.
    if _FINAL_BREAK.search(text) or len(re.findall(f"{_HAN}{_BREAK.pattern}", text)) > 2:
        text = " ".join(_BREAK.sub("", text).split())
    if re.search(rf"{_HAN}\$$", text):  # AISHELL-3's prosody labels
        text = re.sub(f"(?<={_HAN})[%$]", "", text)
    return _KANA_READING.sub("", _RUBY.sub("", text))  # ITA, ROHAN


def is_reading(line: str) -> bool:
    """Tell whether a line is mostly pinyin with tone numbers, or its initials and finals."""
    if len(line) > MAX_CHARACTERS or _HAS_HAN.search(line):
        return False
    words = [word for word in re.findall(r"[\w:]+", line) if word not in _SILENCES]
    return 2 * sum(re.fullmatch(_PINYIN, word) is not None for word in words) >= len(words) > 1


def with_lost_letters(texts: Sequence[str]) -> list[int]:
    """Find the texts whose code page turned some letters into `?`, among a source's texts that hold one.

    A lost last letter looks like a question, so the more texts are surely damaged, the less doubt the rest get.
    """
    sure = [index for index, text in enumerate(texts) if _SURELY_LOST.search(text)]
    if len(sure) > 2 and 2 * len(sure) > len(texts):
        return list(range(len(texts)))
    if 10 * len(sure) > len(texts):
        return [index for index, text in enumerate(texts) if _SURELY_LOST.search(text) or _LIKELY_LOST.search(text)]
    return sure


def read_cues(text: str) -> list[Cue] | str:
    """Read a sidecar: plain text, or the labels of Audacity, TIMIT or HTK. Or name its problem."""
    lines = [line for line in map(str.strip, text.split("\n")) if line]
    # Festival's labels follow a header that ends with #.
    if "#" in lines[:5] and (labels := _parse_labels(lines[lines.index("#") + 1 :], ordered=False)):
        return _spoken_labels([Cue(label.text) for label in labels])
    if labels := _parse_labels([line for line in lines if not _NOT_A_LABEL.match(line)]):
        return _spoken_labels(labels)
    if any(map(_TWO_TIMES.match, lines)):
        return "malformed_row"
    if lines and _HAS_HAN.search(lines[0]):  # Baker and THCHS-30 give the reading below the words
        lines = [line for line in lines if not is_reading(line)]
    elif lines and all(is_reading(line) and len(line.split()) > 3 for line in lines):
        return "phonetic_labels"
    return [Cue(" ".join(_STAMP.sub("", line) for line in lines))]


def _parse_labels(lines: list[str], ordered: bool = True) -> list[Cue]:
    """Read lines of `start end label`. A sentence that merely starts with two numbers gives none."""
    rows = [row for row in map(_LABEL.fullmatch, lines) if row]
    if not rows or len(rows) < len(lines):
        return []
    spans = [(clock_seconds(row[1]), clock_seconds(row[3])) for row in rows]
    if ordered and any(start > end for start, end in spans):
        return []
    in_seconds = all(row[2] == "\t" or not (row[1].isdecimal() or row[3].isdecimal()) for row in rows)
    in_seconds = in_seconds and not all(row[3].isdecimal() and int(row[3]) > 1000 for row in rows)
    in_samples = spans[0][1] >= (1000 if spans[0][0] == 0 else 10_000) and re.search(r"[^\W\d]", lines[0])
    if not (in_seconds or in_samples or (len(rows) > 1 and all(a <= b for a, b in itertools.pairwise(spans)))):
        return []
    # HTK may put a score after a label.
    texts = [re.sub(r"^(\S+) -\d+\.\d+$", r"\1", row[4] or "") for row in rows]
    return [Cue(text, *span) if in_seconds else Cue(text) for text, span in zip(texts, spans, strict=True)]


def _spoken_labels(labels: list[Cue]) -> list[Cue] | str:
    words = [label for label in labels if label.text and label.text.lower() not in _SILENCES]
    phones = sum(_PHONE.fullmatch(label.text) is not None for label in words)
    return "phonetic_labels" if len(words) > 1 and phones >= 0.8 * len(words) else words


def join_lines(lines: Iterable[str]) -> str:
    """Join with spaces, but for Chinese and Japanese, which are written without."""
    return re.sub(r"(?<=[\u3000-\u9fff，！？])\n(?=[\u3000-\u9fff])", "", "\n".join(lines)).replace("\n", " ")


def clock_seconds(text: str) -> float:
    """Convert a time such as 75.5, 75,5 or 1:15.5."""
    return sum(float(part) * 60**place for place, part in enumerate(reversed(text.replace(",", ".").split(":"))))
