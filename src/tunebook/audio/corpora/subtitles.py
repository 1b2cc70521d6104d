"""Find a recording's subtitles, and reduce their cues to the words that are spoken."""

import collections
import html
import itertools
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

import regex

from tunebook.audio.corpora.annotation import CLOCK, MAX_CHARACTERS, clock_seconds, join_lines
from tunebook.audio.corpora.locate import AudioFolder, fold
from tunebook.audio.corpora.names import is_container

SUFFIXES = (".srt", ".vtt", ".ass", ".ssa")
ANNOTATED, OVERLAPPING = "annotated_subtitle", "overlapping_subtitle"
_FOLDER = re.compile(r"subs?|subtitles?|captions?|srt|vtt|txts?|texts?|transcript(ion)?s?")
_OVERLAP_SECONDS = 0.2

_TIME_RANGE = re.compile(rf"\[?({CLOCK}) *--?> *({CLOCK})(?:\] *(.*)|.*)")
_DIALOGUE = re.compile(r"(?m)^[ \t]*Dialogue:[^,\n]*, *\d+:\d")
_NOT_DIALOGUE = re.compile(r"(?i)sign|song|lyric|kara|title(?<!subtitle)|credit|note|(?<![a-z])(op|ed)(?![a-z])")
"""The names of styles in which ASS files set what nobody says."""
_WORD_TIME = re.compile(rf"<({CLOCK})>")
_STYLING = re.compile(r"<(rt|rp)\b[^<>]*>[^<>]*|</?[A-Za-z][^<>]*>|\{\\[^{}]*\}|[\u200b\u200e\u200f\u202a-\u202e]")
_VOICE = re.compile(r"<v(?:\.[^ <>]*)? ([^<>]*)>")

_MUSIC = re.compile(r"[♪♫♬♩](?: ?[♪♫♬♩])+")
_SONG = re.compile(r"^\W*(?:[♪♫♬♩]|# )|(?:[♪♫♬♩]| #)\W?$")
_SOUND = re.compile(r"[\[【〔][^\[\]【】〔〕]*[\]】〕]|[(（][^()（）]*[)）]|\*[^*]*\*")
_IN_CAPITALS = re.compile(r"(?m)^[A-Z][A-Z ,'-]{3,}$")
# Words that were left out; and brackets, stars or a line in capitals inside a sentence, which may well be spoken.
_DOUBTFUL = re.compile(
    r"(?i)[\[(]\s*(_+|inaudible|unintelligible|indistinct|crosstalk|bleep)|[\w,] *[(（*][^()（）*\n]*[)）*],? *\w"
    r"|(?m-i:\w \*|\w\*\*|\* [a-z]|[a-z,]\n[A-Z][A-Z ,'-]{3,}$|^[A-Z][A-Z ,'-]{3,}\n[a-z])"
)
_TURN = re.compile(r"^(?:>>+|[-‐–—](?!\d)) *")
_LABEL = regex.compile(
    r"^((?:\p{Lu}[\p{L}\p{M}.'’-]*)(?: [\p{Lu}\d#][\w.'’-]*){0,3}|\p{Lo}[\p{Lo}\p{M}\d]{0,7}(?<![说說道问問是]))"
    r" ?(?::(?!\S)|：) *"
)
_LEFT_OVER = re.compile(r"[\[\]()（）【】〔〕<>{}*\\♪♫♬♩]|[.!?。！？] +(?:[-‐–—](?!\d)|[A-Z]{2,}:)")
_LATIN, _LETTER = regex.compile(r"\p{Latin}"), regex.compile(r"\p{L}")


class Cue(NamedTuple):
    """Spoken words, and when they are shown."""

    text: str
    start: float
    end: float
    problem: str | None = None
    new_voice: bool = False
    """Whether the subtitles mark a change of speaker before it."""


class _Caption(NamedTuple):
    start: float
    end: float
    lines: list[str]
    voices: frozenset[str]


def find(folder: AudioFolder) -> dict[str, list[str]]:
    """List each recording's subtitles: `a.srt`, `a.mp4.srt` or `a.en.srt`, beside it or in a folder such as `subs`."""

    def place(path: str) -> str:
        *folders, file = fold(folder.relative(path)).split("/")
        return "/".join([part for part in folders if not (is_container(part) or _FOLDER.fullmatch(part))] + [file])

    paths = [path for path in folder.files if path.lower().endswith(SUFFIXES)]
    owners, found = collections.defaultdict(list), collections.defaultdict(list)
    for audio in folder.audio if paths else ():
        for name in place(audio), place(audio).rpartition(".")[0]:
            owners[name].append(audio)
    for path in sorted(paths, key=lambda path: path.count(".")):
        name = place(path)
        while name and name not in owners:
            name = name.rpartition(".")[0]
        named = owners.get(name, [])
        beside = [audio for audio in named if audio.rpartition("/")[0] == path.rpartition("/")[0]]
        for audio in beside or (named if len({audio.rpartition("/")[0] for audio in named}) == 1 else ()):
            found[audio].append(path)
    return dict(found)


def are_subtitles(text: str) -> bool:
    lines = itertools.islice(filter(None, map(str.strip, text.split("\n"))), 200)
    return any(map(_TIME_RANGE.match, lines)) or _DIALOGUE.search(text) is not None


def read_tracks(text: str, by_word: bool = False) -> list[list[Cue]]:
    """List the cues with speech or song, in order: once, or once for each script of bilingual subtitles.

    With `by_word`, a cue that has the times of its words gives a cue for each. Raise ValueError for a damaged file.
    """
    parsed = _parse_ass(text) if _DIALOGUE.search(text) else _parse_srt(text)
    # A line with an outline or a shadow is in an ASS file once for each layer.
    captions = [_without_styling(*caption) for caption in sorted(dict.fromkeys(parsed), key=lambda cue: cue[0])]
    tracks = (_spoken(_unrolled(track)) for track in _by_script([caption for caption in captions if caption.lines]))
    return [[part for cue in track for part in _parts(cue, by_word)] for track in tracks]


def _parse_ass(text: str) -> Iterator[tuple[float, float, str, str]]:
    import pysubs2

    try:
        events = pysubs2.SSAFile.from_string(text, "ssa" if "[V4 Styles]" in text else "ass")
    except TypeError as error:  # a line with too few fields
        raise ValueError(error) from error
    for event in events:
        if event.is_text and not _NOT_DIALOGUE.search(event.style):
            yield event.start / 1000, event.end / 1000, event.plaintext, event.name


def _parse_srt(text: str) -> Iterator[tuple[float, float, str, str]]:
    """Parse SRT or WebVTT. pysubs2 takes WebVTT's notes for text, and a line with two word times for a new cue."""
    blocks: list[tuple[re.Match[str], list[str]]] = []
    is_open = False
    for line, following in itertools.pairwise([*text.split("\n"), ""]):
        if times := _TIME_RANGE.match(line.strip()):
            blocks.append((times, [times[3]] if times[3] else []))
            is_open = True
        elif is_open and line.strip():
            if not (line.strip().isdecimal() and _TIME_RANGE.match(following.strip())):  # the next cue's number
                blocks[-1][1].append(line)
        elif is_open:
            is_open = not blocks[-1][1]  # YouTube starts a cue with an empty line
    return ((clock_seconds(times[1]), clock_seconds(times[2]), "\n".join(lines), "") for times, lines in blocks)


def _without_styling(start: float, end: float, marked_up: str, voice: str) -> _Caption:
    marked_up = marked_up[:MAX_CHARACTERS]
    text = _STYLING.sub("", re.sub(r"\\[Nn]|<br ?/?>", "\n", marked_up)).replace("\\h", " ")
    lines = [" ".join(line.split()) for line in html.unescape(text).split("\n") if line.strip()]
    return _Caption(start, end, lines, frozenset(filter(None, [voice, *_VOICE.findall(marked_up)])))


def _by_script(captions: list[_Caption]) -> list[list[_Caption]]:
    """Separate the lines in Latin letters from the others, if most captions show both."""

    def is_latin(line: str) -> bool:
        return 5 * len(_LATIN.findall(line)) > 4 * len(_LETTER.findall(line))

    scripts = collections.defaultdict[float, set[bool]](set)
    for caption in captions:
        scripts[caption.start] |= {is_latin(line) for line in caption.lines if _LETTER.search(line)}
    if 2 * sum(len(found) > 1 for found in scripts.values()) <= len(scripts):
        return [captions]
    halves = ([c._replace(lines=[x for x in c.lines if is_latin(x) == latin]) for c in captions] for latin in (0, 1))
    return [[caption for caption in half if caption.lines] for half in halves]


def _unrolled(captions: list[_Caption]) -> list[_Caption]:
    """Leave each line only where it is first shown, if the captions roll. Elsewhere a repeat is spoken twice."""
    pairs = list(itertools.pairwise(captions))
    fresh = [_new_lines(a.lines, b.lines) if b.start < a.end + _OVERLAP_SECONDS else b.lines for a, b in pairs]
    if 3 * sum(lines != b.lines for lines, (_, b) in zip(fresh, pairs, strict=True)) > max(len(pairs), 3):
        kept = captions[:1]
        for lines, caption in zip(fresh, captions[1:], strict=True):
            kept.append(caption._replace(lines=lines) if lines else kept.pop()._replace(end=caption.end))
        captions, pairs = kept, list(itertools.pairwise(kept))
    # In another form of rolling, a line stays on the screen beside the next.
    if 2 * sum(a.start < b.start < a.end - _OVERLAP_SECONDS for a, b in pairs) > max(len(pairs), 2):
        captions = [*(a._replace(end=min(a.end, b.start)) for a, b in pairs), captions[-1]]
    return captions


def _new_lines(before: list[str], after: list[str]) -> list[str]:
    """Remove the start of a caption that repeats the last lines of the one before."""
    old, new = ([_WORD_TIME.sub("", line) for line in lines[:10]] for lines in (before, after))
    for count in range(min(len(old), len(new)), 0, -1):
        if old[-count:-1] == new[: count - 1] and new[count - 1].startswith(old[-1]):
            return list(filter(None, [new[count - 1][len(old[-1]) :].strip(), *after[count:]]))
    return after


def _spoken(captions: list[_Caption]) -> list[Cue]:
    """Remove sounds and speakers' labels. Mark songs, and the cues of which it is unclear who says what."""
    lines = [_TURN.sub("", line) for caption in captions for line in caption.lines]
    labels = collections.Counter(label[1] for label in map(_LABEL.match, lines) if label)
    # Some broadcasters describe sounds in capitals; others write everything so.
    has_lower_case = 2 * sum(map(str.isupper, lines)) < len(lines)
    cues: list[Cue] = []
    speaker: Collection[str] = ()
    for start, end, shown, voices in captions:
        text = "\n".join(shown)
        if not re.search(r"\w", text):
            continue
        if _SONG.search(_MUSIC.sub("", text)) or (_MUSIC.match(text) and text[-1] in "♪♫♬♩"):
            cues.append(Cue("", start, end, "no_speech"))
            continue
        text = _MUSIC.sub("", text)
        is_unclear = len(voices) > 1 or _DOUBTFUL.search(_WORD_TIME.sub("", text)) is not None
        text = _SOUND.sub("", _IN_CAPITALS.sub("", text) if has_lower_case else text)
        said: list[str] = []
        new_voice = False
        for line in map(str.strip, text.split("\n")):
            line, turns = _TURN.subn("", line)
            if label := _LABEL.match(line):
                # A word before a colon is spoken as often as not, unless it is in capitals or comes back.
                is_unclear |= labels[label[1]] < 2 and not (has_lower_case and label[1].isupper())
                line, voices = line[label.end() :], frozenset([label[1]])
            is_turn = bool(turns or (voices and voices != speaker))
            speaker = voices or speaker
            new_voice |= is_turn
            if re.search(r"\w", _WORD_TIME.sub("", line)):
                is_unclear |= is_turn and bool(said)
                said.append(line.lstrip(":： "))
        words = re.sub(r" +([ ,.])(?![\w.])", r"\1", " ".join(join_lines(said).split()))
        if is_unclear or re.search(r"\w", _WORD_TIME.sub("", words)):
            is_unclear |= end <= start or _LEFT_OVER.search(_WORD_TIME.sub("", words)) is not None
            cues.append(Cue(words, start, end, ANNOTATED if is_unclear else None, new_voice))
    latest = 0
    for index, cue in enumerate(cues[1:], 1):
        if cue.start < cues[latest].end - _OVERLAP_SECONDS:
            cues[latest], cues[index] = (cues[at]._replace(problem=OVERLAPPING) for at in (latest, index))
        latest = index if cue.end > cues[latest].end else latest
    return cues


def _parts(cue: Cue, by_word: bool) -> list[Cue]:
    pieces = _WORD_TIME.split(cue.text)
    if not by_word or cue.problem or len(pieces) == 1:
        return [cue._replace(text=" ".join("".join(pieces[::2]).split()))]
    words = [(pieces[0], cue.start)]
    for time, text in zip(map(clock_seconds, pieces[1::2]), pieces[2::2], strict=True):
        last, start = words[-1]
        starts_word = " " in last[-1:] + text[:1] or " " not in join_lines([last[-1:], text[:1]])
        if starts_word and last.strip() and text.strip() and start < time < cue.end:
            words.append((text, time))
        else:
            words[-1] = (last + text, start)
    ends = [*(start for _, start in words[1:]), cue.end]
    return [
        Cue(text.strip(), start, end, None, cue.new_voice and start == cue.start)
        for (text, start), end in zip(words, ends, strict=True)
    ]
