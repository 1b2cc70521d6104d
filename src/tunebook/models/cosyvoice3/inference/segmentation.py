"""Cut a text into the segments that the LM speaks one by one. Its words, digits and signs stay as typed."""

import functools
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterator

from tunebook.models.cosyvoice3.modeling.tokenizer import END_OF_PROMPT, added_tokens
from tunebook.text.normalization import TAG

Length = Callable[[str], int]

PARAGRAPH_PAUSE = 0.6
"""In seconds, beside the silence with which speech starts and ends."""
_FULL, _ENOUGH, _SHORT = 80, 60, 20
_LONGEST_SENTENCE = 120
_HEADING_COLUMNS = 50  # prose is wrapped at 60 or more
_HAN = re.compile("[\u4e00-\u9fff]")
_UNSPACED = re.compile("[\u3001-\u30ff\u3400-\u9fff\uff01-\uff9f]")  # Chinese and Japanese, with their punctuation
_CLOSERS = "\"'”’»)）」』"
_END = re.compile(f"[.?!;:。？！；：।॥؟۔။។።։]+[{_CLOSERS}]*")
_LAST_WORD = re.compile(r"[\w.]*$")
_SPAN = re.compile(r"<(\w+)>.{0,1000}?</\1>")
_PAUSES = r"(?<=[,，、،—])(?![0-9])|(?<=\w{5}\.)(?=\s)", r"(?<!\.)(?=\s)", r"(?=\s)", ""


def segments(text: str, count_tokens: Length, clean: bool = True) -> list[str]:
    """Gather whole sentences to about 80 tokens (characters, in Chinese). Return none if there is nothing to say.

    The segments add up to the text with single spaces, as in training. `clean` acts only on line breaks.
    """
    text = " ".join(("".join(_joinable(_lines(text))) if clean else text).split())
    length = len if 2 * len(_HAN.findall(text)) > sum(map(str.isalpha, text)) else count_tokens
    found, current = [], ""
    for piece in (piece for sentence in _sentences(text) for piece in _pieces(sentence, length)):
        if length(current + piece) > _FULL and length(current) > _ENOUGH:
            found.append(current)
            current = ""
        current += piece
    if found and length(current) < _SHORT:
        current = found.pop() + current
    return [part for part in (*found, current) if is_speakable(part)]


def paragraphs(text: str, clean: bool = True) -> list[str]:
    """Cut at empty lines, and at the line breaks that end a sentence and do not just wrap prose.

    Each paragraph is one line, behind the text's instruction if it has one. Without `clean`, the text is not cut.
    """
    if not clean:
        return [text]
    instruction, marker, words = text.rpartition(END_OF_PROMPT)
    lines = _lines(words)
    full = [line for line, following in itertools.pairwise(lines) if following and not _is_short(line)]
    is_wrapped = 2 * sum(map(_has_stop, full)) < len(full)
    found: list[list[str]] = [[]]
    for line, part, following in zip(lines, _joinable(lines), [*lines[1:], ""], strict=False):
        found[-1].append(part)
        if not following or (_has_stop(part) and not following[0].islower() and (_is_short(line) or not is_wrapped)):
            found.append([])
    return [instruction + marker + joined for joined in map("".join, found) if is_speakable(joined)]


def is_speakable(text: str) -> bool:
    return any(unicodedata.category(character)[0] in "LN" for character in text)


def _lines(text: str) -> list[str]:
    return [line.strip() for line in text.strip().splitlines()]


def _joinable(lines: list[str]) -> Iterator[str]:
    """End each line as it joins the next: a heading or an item of a list gets a stop, so that the voice pauses."""
    for line, following in itertools.pairwise(lines):
        words = _words(line)
        unspaced = bool(_UNSPACED.match(words[-1:]))
        is_open = is_speakable(words) and (words[-1] in "%]" or unicodedata.category(words[-1])[0] != "P")
        if is_open and (not following or (_is_short(line) and not following[0].islower())):
            yield line + ("。" if unspaced else ". ")
        else:
            yield line + ("" if unspaced or not line else " ")
    yield from lines[-1:]


def _words(line: str) -> str:
    return _tags().sub("", line).rstrip(_CLOSERS + "*_ ")


def _is_short(line: str) -> bool:
    return len(line) + len(_UNSPACED.findall(line)) < _HEADING_COLUMNS


def _has_stop(line: str) -> bool:
    return (last := _words(line)[-1:]) == "…" or bool(_END.match(last))


def _sentences(text: str) -> Iterator[str]:
    """Cut where a sentence surely ends, and not between an opening and a closing tag."""
    inside = {place for span in _SPAN.finditer(text) for place in range(span.start() + 1, span.end())}
    start = 0
    for end in _END.finditer(text):
        if end.end() not in inside and _ends_sentence(end):
            yield text[start : end.end()]
            start = end.end()
    yield text[start:]


def _ends_sentence(end: re.Match[str]) -> bool:
    """Judge by shape, as the language is not known. A missed end costs little: most are not cut at anyway."""
    text, marks = end.string, end[0].rstrip(_CLOSERS)
    after = text[end.end() : end.end() + 2]
    if not marks.isascii() or _UNSPACED.match(after):
        return True
    if not after.startswith(" "):  # 3.5, 10:30, example.com
        return False
    if marks != ".":
        return True
    word = _LAST_WORD.findall(text[max(end.start() - 8, 0) : end.start()])[0]
    is_title = len(word) <= 4 and word.istitle()  # Mr. Lee, J. Smith
    is_ordinal = len(word) <= 2 and word.isdigit()  # am 3. Mai
    return not (after[1].islower() or after[1].isdigit() or is_title or is_ordinal or "." in word or word == "vs")


def _pieces(sentence: str, length: Length, level: int = 0) -> Iterator[str]:
    """Cut a very long sentence, in which the model would lose its way: at commas, else at spaces, else anywhere."""
    if level == len(_PAUSES) or length(sentence) <= _LONGEST_SENTENCE:
        yield sentence
        return
    pause = _PAUSES[level]
    for part in re.split(pause, sentence) if pause else re.findall(f"({TAG})|(.)", sentence):
        yield from _pieces("".join(part), length, level + 1)


@functools.cache
def _tags() -> re.Pattern[str]:
    return re.compile(f"({'|'.join(map(re.escape, added_tokens()))})")
