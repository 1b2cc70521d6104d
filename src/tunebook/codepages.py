"""Telling which legacy code page a text is in, or that there is no telling."""

import contextlib
import re
from pathlib import Path

from tunebook.console import warn
from tunebook.errors import UserError

# What Notepad and Excel write on Windows in each locale, and Excel's Macintosh and MS-DOS formats.
_CANDIDATES = ["gb18030", "cp950", "cp932", "cp949", "cp874", "mac_roman", "cp850", "cp866"]
_CANDIDATES += [f"cp{number}" for number in range(1250, 1259)]
_WESTERN = ("äöüß", "àâæçéèêëîïôœùûü", "áéíñóúü", "àáâãçéêíóôõú", "àèéìòù", "åäöé", "åæøé")
_NOT_LATIN = "\u0370-\u0e7f"
# What a wrong code page makes and people do not write: alphabets mixed in a word, a capital or a sign inside one.
_GARBLE = re.compile(
    rf"[A-Za-z][{_NOT_LATIN}]|[{_NOT_LATIN}][A-Za-z]|[a-z][À-ÖØ-ÞŠŽŒŸ]|[A-Za-z][¡-³µ¶¸-¿×÷‚„†‡ˆ‰‹›˜ƒ][A-Za-z]"
    r"|[\x80-\x9f\u2500-\u259f\ue000-\uf8ff]"
)


def guess(data: bytes, path: Path) -> str:
    """The code page of `data`. The choice is announced, and a close call is refused."""
    name, evidence = identify(data)
    if not name:
        raise UserError(
            f"{path} is not UTF-8, and its encoding is in doubt.{evidence} Save it as UTF-8, or set --data.encoding."
        )
    if evidence:
        warn(f"{path} is not UTF-8; reading it as {name} ({evidence}). If that is wrong, set --data.encoding.")
    return name


def identify(data: bytes) -> tuple[str, str]:
    """The code page and an excerpt; or, for a close call, no name and a sentence on each reading."""
    lines = [line for line in data.splitlines() if not line.isascii()]
    damaged = data.decode(errors="replace")
    if 3 * damaged.count("\ufffd") < len(damaged) - len(damaged.encode("ascii", "ignore")) > 8:
        return "utf-8", ""  # with a few bad bytes, whose line the caller names
    sample = b"\n".join(lines[:: len(lines) // 1000 + 1])
    readings = _readings(sample)
    if readings:
        text, (name, score) = next(iter(readings.items()))
        runner_up = max((other for _, other in list(readings.values())[1:]), default=0)
        if score < max(1.5 * runner_up, 0.05):
            # A few accents give statistics little to go by. Windows' Western page wins if they spell one language.
            text = sample.decode("cp1252", "replace")
            letters = {letter for letter in text.lower() if letter.isalpha() and not letter.isascii()}
            fits = text in readings and any(letters <= set(alphabet) for alphabet in _WESTERN)
            name = "cp1252" if fits and (readings[text][1] >= 0.9 * score or not letters) else ""
        if name:
            return name, _excerpt(text)
    return "", "".join(f" As {name} it reads {_excerpt(text)}." for text, (name, _) in list(readings.items())[:3])


def _readings(sample: bytes) -> dict[str, tuple[str, float]]:
    """The different texts that the bytes may be, likeliest first, each with its code page and score."""
    import chardet

    found: dict[str, tuple[str, float]] = {}
    for result in chardet.detect_all(sample, ignore_threshold=True, include_encodings=_CANDIDATES):
        name = str(result["encoding"]).lower().replace("big5", "cp950")
        with contextlib.suppress(UnicodeError, LookupError):
            text = sample.decode(name)
            if 30 * len(_GARBLE.findall(text)) < len(text) - len(text.encode("ascii", "ignore")):
                found.setdefault(text, (name, result["confidence"]))
    return found


def _excerpt(text: str) -> str:
    first = next((index for index, letter in enumerate(text) if not letter.isascii()), 0)
    return repr(text[max(first - 10, 0) : first + 20].partition("\n")[0])
