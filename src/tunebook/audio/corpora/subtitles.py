"""SRT and WebVTT subtitles. They are written for viewers, so a cue is kept only if it is plainly one voice's words."""

import html
import itertools
import re
from typing import NamedTuple

CLOCK = r"(?:\d+:)?\d+:\d\d(?:[.,]\d+)?"
TIME_RANGE = re.compile(rf"\[?({CLOCK}) *--?> *({CLOCK})(?:\] *(.*)|.*)")
ANNOTATED, OVERLAPPING = "annotated_subtitle", "overlapping_subtitle"

_OVERLAP_SECONDS = 0.2
_READING = re.compile(r"<(rt|rp)\b[^<>]*>[^<>]*")
_STYLING = re.compile(r"</?[A-Za-z\d][^<>]*>|\{\\[^{}]*\}|[\u200e\u200f\u202a-\u202e]")
_VOICE = re.compile(r"<v[ .]([^<>]*)>")
_TURN = re.compile(r"^(?:>>+|[-‐–—](?!\d)) *")
_SOUND = re.compile(r"[\[(（【〔][^\[\]()（）【】〔〕]*[\])）】〕]|\*[^*]*\*|[♪♫♬♩]")
# Any colon but a time's may end a speaker's name, and a dash after a sentence starts another speaker's turn.
_ANNOTATION = re.compile(r"[\[\]()（）【】〔〕<>{}♪♫♬♩*\\：]|#(?!\w)|(?<!\d):|:(?!\d)|[.!?。！？] *[-‐–—]")


class Cue(NamedTuple):
    """Words, and their place in the recording in seconds if the file says it."""

    text: str
    start: float | None = None
    end: float | None = None
    problem: str | None = None


class _Caption(NamedTuple):
    start: float
    end: float
    lines: list[str]


def read_subtitles(text: str) -> list[Cue]:
    """List the cues without their styling. One that is not just its audio's words has a `problem`."""
    captions: list[_Caption] = []
    several_voices = set()
    for start, end, marked_up in _parse(text):
        if lines := _plain_lines(joined := "\n".join(marked_up)):
            if len(set(_VOICE.findall(joined))) > 1:
                several_voices.add(len(captions))
            captions.append(_Caption(start, end, lines))
    overlapping = {
        index + side for index, pair in enumerate(itertools.pairwise(captions)) if _overlap(*pair) for side in (0, 1)
    }
    # Some broadcasters describe sounds in capitals; others write everything so.
    has_lower_case = not all(line.isupper() for caption in captions for line in caption.lines)
    cues = []
    for index, (start, end, lines) in enumerate(captions):
        lines = [_TURN.sub("", lines[0]), *lines[1:]]
        said = re.sub(r"(?<=[\u3000-\u9fff，！？])\n(?=[\u3000-\u9fff])", "", "\n".join(lines)).replace("\n", " ")
        problem = None
        if not re.search(r"\w", _SOUND.sub("", said)):
            problem = "no_speech"
        elif index in overlapping:
            problem = OVERLAPPING
        elif index in several_voices or any(_is_annotated(line, has_lower_case) for line in lines):
            problem = ANNOTATED
        cues.append(Cue(said, start, end, problem))
    return cues


def clock_seconds(text: str) -> float:
    """Convert a time such as 75.5, 75,5 or 1:15.5."""
    return sum(float(part) * 60**place for place, part in enumerate(reversed(text.replace(",", ".").split(":"))))


def _parse(text: str) -> list[_Caption]:
    captions: list[_Caption] = []
    is_open = False
    for line, following in itertools.pairwise([*text.split("\n"), ""]):
        if times := TIME_RANGE.match(line.strip()):
            captions.append(_Caption(clock_seconds(times[1]), clock_seconds(times[2]), [times[3]] if times[3] else []))
            is_open = True
        elif is_open and line.strip():
            if not (line.strip().isdecimal() and TIME_RANGE.match(following.strip())):  # the next cue's number
                captions[-1].lines.append(line)
        elif is_open:
            is_open = bool(line) and not captions[-1].lines  # YouTube starts a cue with a line of one space
    return captions


def _plain_lines(marked_up: str) -> list[str]:
    text = _STYLING.sub("", _READING.sub("", re.sub(r"\\[Nn]|<br ?/?>", "\n", marked_up))).replace("\\h", " ")
    return [line for line in map(str.strip, html.unescape(text).split("\n")) if line]


def _overlap(first: _Caption, second: _Caption) -> bool:
    """Tell whether two cues are shown together, or the second shows the first's text again, as rolling captions do."""
    before, after = " ".join(first.lines), " ".join(second.lines)
    is_repeated = first.lines[-1] == second.lines[0] or after.startswith(before)
    return second.start < first.end - _OVERLAP_SECONDS or (is_repeated and second.start < first.end + _OVERLAP_SECONDS)


def _is_annotated(line: str, has_lower_case: bool) -> bool:
    """Tell whether a line describes a sound, names a speaker or starts another speaker's turn."""
    in_capitals = has_lower_case and line.isupper() and re.fullmatch(r"[A-Z][A-Z ,'-]{3,}", line) is not None
    return bool(in_capitals or _ANNOTATION.search(line) or _TURN.match(line))
