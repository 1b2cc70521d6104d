"""Languages: their codes, and telling which one a text is in."""

import functools
from typing import Any

import regex

from tunebook.errors import UserError

AS_TYPED = "digits"
"""In place of a language: leave the numbers as they are typed."""
UNSPACED = regex.compile(
    r"(?=[\p{Han}\p{Hiragana}\p{Katakana}ー\p{Hangul}\p{Thai}\p{Lao}\p{Myanmar}\p{Khmer}\p{Tibetan}])\X"
)
"""Korean has spaces, but writers differ on where they go."""
SCRIPTS = {"ja": r"[\p{Hiragana}\p{Katakana}]", "ko": r"\p{Hangul}", "th": r"\p{Thai}", "lo": r"\p{Lao}"}
SCRIPTS |= {"my": r"\p{Myanmar}", "km": r"\p{Khmer}", "bo": r"\p{Tibetan}", "zh": r"\p{Han}"}
_TAG = regex.compile(r"([a-z]{2,3})(?:[-_]([a-z]{4}))?(?:[-_]([a-z]{2}|\d{3}))?")
_ALIASES = {"tl": "fil", "nb": "no", "jw": "jv", "iw": "he", "cmn": "zh"}
_NOT_WORDS = regex.compile(r"\[[^\[\]]*\]|<[^<>\s]*>|[\d\p{S}]+")
_LONGEST_SAMPLE = 20_000
_LIKELY, _SURE = 0.5, 0.9
"""The probability at which a language is taken, and that at which it overrules the expected one."""
_AHEAD, _FAR_AHEAD = 10, 1000
"""How many times as likely another language must be to rule out English as a guess, and the expected language."""


def parse_language(name: str, flag: str) -> str:
    """Turn a code such as de or pt_br, or an English name, into a tag such as pt-BR."""
    if (plain := name.strip().lower()) == AS_TYPED:
        return plain
    if not (tag := _TAG.fullmatch(plain)):
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        if not (tag := _TAG.fullmatch(TO_LANGUAGE_CODE.get(plain, ""))):
            raise UserError(f"{flag} {name} is not a language's code; examples are en, zh, de and pt-BR")
    code, script, region = tag.groups("")
    return "-".join(filter(None, (_ALIASES.get(code, code), script.title(), region.upper())))


def base_language(tag: str) -> str:
    code = tag.partition("-")[0]
    return _ALIASES.get(code, code)


def language_by_script(text: str) -> str | None:
    """Find Whisper's code for the language, if the script settles it. One quoted word in such a script does not."""
    rest, letters = UNSPACED.subn(" ", text)
    if letters <= len(regex.findall(r"\p{L}[\p{L}\p{M}]*", rest)):
        return None
    return next((code for code, script in SCRIPTS.items() if regex.search(script, text)), None)


def detect_language(text: str, expected: str | None = None) -> str | None:
    """Tell a text's language by its script or its words. The `expected` one, such as a voice's, holds unless the text
    is clearly in another. Return None if the language is not clear."""
    text, code = _NOT_WORDS.sub(" ", text[:_LONGEST_SAMPLE]), base_language(expected or "")
    if expected == AS_TYPED or not any(map(str.isalpha, text)):
        return expected
    if script := language_by_script(text):
        return expected if script == code or (script == "zh" and code in ("ja", "yue")) else script
    chances = {base_language(name): chance for name, chance in identifier().rank(text)}
    best = max(chances, key=chances.__getitem__)
    lead = chances[best] / max(chances.get(code or "en", 1), 1e-30)  # a language that it lacks cannot be refuted
    if expected and (lead <= 1 or (chances[best] < _SURE and lead < _FAR_AHEAD)):
        return expected
    return best if chances[best] >= _LIKELY else "en" if not expected and lead < _AHEAD else None


@functools.cache
def identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
