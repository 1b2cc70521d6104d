"""From a text as typed to the segments that the LM speaks one by one."""

import functools
import re
import unicodedata
from collections.abc import Callable, Iterator
from typing import Any

from tunebook.models.cosyvoice3.tokenizer import added_tokens

Length = Callable[[str], int]

_FULL, _ENOUGH, _SHORT = 80, 60, 20
_LONGEST_SENTENCE = 120
_ENDS = ".?!;:。？！；：।॥؟۔။។።։"
_CHINESE = re.compile("[\u4e00-\u9fff]")
_CHINESE_SPELLINGS = {"²": "平方", "³": "立方", **dict.fromkeys("（）【】`", "")}
_NUMBER = re.compile(r"([0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:(st|nd|rd|th)\b|\.([0-9]+))?")
_SPAN = re.compile(r"<(\w+)>.{0,1000}?</\1>")
_PAUSES = r"(?<=[,，、،—])(?![0-9])", r"(?=\s)", ""


def segments(text: str, count_tokens: Length, clean: bool = True) -> list[str]:
    """Whole sentences, gathered to about 80 tokens (characters, in Chinese). Empty if there is nothing to say.

    `clean` applies CosyVoice's spelling rules, which spare control tags and any text with a `<|marker|>`.
    Without it the segments add up to the text, with single spaces.
    """
    clean = clean and not ("<|" in text and "|>" in text)
    chinese = bool(_CHINESE.search(text))
    ends, length = (_ENDS + "、", len) if chinese else (_ENDS, count_tokens)
    text = " ".join((text.replace("\n", "") if clean and chinese else text).split())
    if clean:
        text = _clean_chinese(text) if chinese else _spell_numbers(text)
        if not text.rstrip('"”').endswith(tuple(ends)):
            text += "。" if chinese else "."
        text = re.sub(f'(?:^|(?<=[{ends}])|(?<=[{ends}]["”]))[{ends}]+', "", text)

    found, current = [], ""
    for piece in (piece for sentence in _sentences(text, ends) for piece in _pieces(sentence, length)):
        if length(current + piece) > _FULL and length(current) > _ENOUGH:
            found.append(current)
            current = ""
        current += piece
    if found and length(current) < _SHORT:
        current = found.pop() + current
    return [part for part in (*found, current) if is_speakable(part)]


def is_speakable(text: str) -> bool:
    return any(unicodedata.category(character)[0] in "LN" for character in text)


def _clean_chinese(text: str) -> str:
    text = re.sub(r"(?<![!-~]) | (?![!-~])", "", text).translate(str.maketrans(_CHINESE_SPELLINGS))
    text = re.sub(r"(?<![0-9])\.|\.(?![0-9])", "。", text).replace(" - ", "，").replace("——", " ")
    return re.sub("(?<![，,、])[，,、]+$", "。", text)


def _spell_numbers(text: str) -> str:
    """Only in a text that could be English. Elsewhere the digits are left to the model."""
    parts = _tags().split(text)
    if any(character.isalpha() and not character.isascii() for part in parts[::2] for character in part):
        return text
    parts[::2] = [_NUMBER.sub(_spelled, part) for part in parts[::2]]
    return "".join(parts)


def _spelled(number: re.Match[str]) -> str:
    english, digits = _english(), number[1].replace(",", "")

    def one_by_one(digits: str) -> str:
        return " ".join(map(english.number_to_words, digits))

    words = one_by_one(digits) if digits.startswith("0") or len(digits) > 15 else english.number_to_words(digits)
    if number[2]:
        words = english.ordinal(words)
    elif number[3]:
        words += f" point {one_by_one(number[3])}"
    before, after = number.string[number.start() - 1 : number.start()], number.string[number.end() : number.end() + 1]
    return " " * before.isalpha() + words + " " * after.isalpha()


def _sentences(text: str, ends: str) -> Iterator[str]:
    """Not cut inside 3.5 or example.com, nor between an opening and a closing tag."""
    inside = {place for span in _SPAN.finditer(text) for place in range(span.start() + 1, span.end())}
    start = 0
    for end in re.finditer(f'[{ends}]+["”]?', text):
        following = text[end.end() : end.end() + 1]
        if end.end() not in inside and not (end[0] in ".:" and following.isascii() and following.isalnum()):
            yield text[start : end.end()]
            start = end.end()
    yield text[start:]


def _pieces(sentence: str, length: Length, level: int = 0) -> Iterator[str]:
    """The model loses its way in a very long sentence, so that is cut at commas, else at spaces, else anywhere."""
    if level == len(_PAUSES) or length(sentence) <= _LONGEST_SENTENCE:
        yield sentence
        return
    pause = _PAUSES[level]
    for part in re.split(pause, sentence) if pause else re.findall(f"{_tags().pattern}|(.)", sentence):
        yield from _pieces("".join(part), length, level + 1)


@functools.cache
def _tags() -> re.Pattern[str]:
    return re.compile(f"({'|'.join(map(re.escape, added_tokens()))})")


@functools.cache
def _english() -> Any:
    import inflect

    return inflect.engine()
