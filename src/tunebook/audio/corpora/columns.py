"""Which column holds what, and the clip that a row of cells makes."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tunebook.audio.clip import AudioRef, Clip
from tunebook.audio.corpora.annotation import MAX_CHARACTERS, clock_seconds, strip_annotations
from tunebook.audio.corpora.locate import plain_name
from tunebook.audio.corpora.names import is_split, split_of
from tunebook.audio.corpus_config import CorpusConfig
from tunebook.config.base import flag
from tunebook.data.tables import column_key
from tunebook.errors import UserError, nearest
from tunebook.utils.console import warn

# The usual names of each column, as `column_key` spells them. The earlier name wins.
_NAMES = {
    "audio": "audiodata audio filename audiofilepath audiopath audiofile audiofilename wavpath wavfile wavfilename "
    "filepath path wav file clip recording 音频 音频路径 音频文件 文件名 文件 路径 音檔 檔名 ファイル名 音声 파일명 "
    "datei dateiname fichier archivo arquivo файл",
    "text": "normalizedtext textnormalized normalizedtranscription text transcript transcription sentence "
    "rawtranscription textoriginal rawtext txt utterance content words 文本 文字 内容 內容 标注 转写 台词 テキスト "
    "텍스트 texte texto testo tekst transkript текст caption",  # beside any other, a caption describes the sound
    "speaker": "speaker speakername speakerid spk spkid clientid voice 说话人 說話人 发音人 角色 話者 화자 sprecher "
    "locuteur hablante диктор",
    "instruct": "instruct instruction instructtext 指令",
    "id": "utt uttid utteranceid id key",
    "split": "split",
    "start": "start starttime offset",
    "end": "end endtime",
    "duration": "duration",
    "tokens": "speechtoken speechtokens",
    "embedding": "uttembedding",
    "rejected": "rejectspeechtoken rejectspeechtokens",
}
NAMES = {role: names.split() for role, names in _NAMES.items()}
LISTS = ("tokens", "embedding", "rejected")
"""The columns whose cells are lists of numbers."""
SELECTABLE = ("audio", "text", "speaker", "instruct")
_TERMINAL_CODES = re.compile(r"\x1b\[[\d;]*m|\x00")
_CLOCK = re.compile(r"(?:\d+:)?\d+:\d+(?:[.,]\d*)?")
# How programs write an empty cell. The second kind can also be said.
_NOT_WORDS = {"nan", "NaN", "<NA>", "\\N"}
_NO_VALUE = {*_NOT_WORDS, "None", "none", "NONE", "null", "NULL", "N/A", "n/a", "NA", "#N/A", "undefined", "-"}


def named_by_flags(config: CorpusConfig) -> dict[str, str]:
    return {role: name for role in SELECTABLE if (name := getattr(config, f"{role}_column")) is not None}


def assign_roles(columns: Sequence[str], config: CorpusConfig, path: Path) -> dict[str, int]:
    """Find the position of each column that a flag or a usual name points to."""
    keys = [column_key(name) for name in columns]
    roles = {}
    for role, name in named_by_flags(config).items():
        if name in columns:
            roles[role] = columns.index(name)
        elif column_key(name) in keys:
            roles[role] = keys.index(column_key(name))
        elif name.isdecimal() and 1 <= int(name) <= len(columns):
            roles[role] = int(name) - 1
        else:
            message = f"{flag('data', role + '_column')}: {path} has no column {name}. {nearest(name, columns)}"
            if len(config.path) <= 1:
                raise UserError(message)
            warn(f"{message} The usual names are tried for this source.")
    for role, names in NAMES.items():
        found = [index for name in names for index, key in enumerate(keys) if key == name]
        found = [index for index in found if index not in roles.values()]
        if found and role not in roles:
            if role in SELECTABLE and keys.count(keys[found[0]]) > 1:
                raise UserError(
                    f"{path} has two columns named {columns[found[0]]}. "
                    f"Rename one, or give its number with {flag('data', role + '_column')}."
                )
            roles[role] = found[0]
    # A lone `start` or `offset` is more often a place in some book or film than in the clip.
    if "start" not in roles or not roles.keys() & {"end", "duration"}:
        roles = {role: index for role, index in roles.items() if role not in ("start", "end", "duration")}
    return roles


def has_text(columns: Sequence[str], config: CorpusConfig) -> bool:
    names = [column_key(config.text_column)] if config.text_column else NAMES["text"]
    return any(column_key(name) in names for name in columns)


def require(role: str, roles: Mapping[str, int], columns: Sequence[str], path: Path, text: str = "") -> None:
    """Stop unless a column has this role, and show how `text`, the file's, begins."""
    if role not in roles:
        raise UserError(
            f"cannot tell which column of {path} holds the {role}: it has {', '.join(columns[:20])}. "
            f"Name it with {flag('data', role + '_column')}.{quote_start(text)}"
        )


def quote_start(text: str, count: int = 4) -> str:
    """Quote the start of a listing, for the end of a message. What is not text gives nothing."""
    lines = [line for line in text[: 1 << 16].split("\n") if line.strip()][:count]
    if not lines or re.search("[\x01-\x08]", text[:200]):
        return ""
    return " It begins:" + "".join(f"\n  {_TERMINAL_CODES.sub('', line[:160])}" for line in lines)


def as_text(cell: Any) -> str:
    """Return a cell as one line, with single spaces."""
    if isinstance(cell, str):
        text = " ".join((cell if cell.isprintable() else _TERMINAL_CODES.sub("", cell)).split())
        return text if text.isascii() else text.encode(errors="replace").decode()  # JSON can hold half a character
    if isinstance(cell, float):
        return "" if math.isnan(cell) else str(cell).removesuffix(".0")
    return str(cell) if isinstance(cell, int) else ""


def transcript(cell: Any) -> str:
    """Return the words that a cell holds. One that is far too long is cut to a length that still shows it."""
    if isinstance(cell, str) and len(cell) > MAX_CHARACTERS:
        return cell[: MAX_CHARACTERS + 1]
    return "" if (text := as_text(cell)) in _NOT_WORDS else strip_annotations(text)


def label(cell: Any) -> str:
    """Return a name or an instruction, or "" for what programs write where there is none."""
    text = as_text(cell[: 2 * MAX_CHARACTERS] if isinstance(cell, str) else cell)
    return "" if text in _NO_VALUE else text


def parse_seconds(cell: Any) -> float | None:
    """Parse a time such as 75.5, 75,5 or 1:15.5. Raise ValueError for anything else."""
    text = as_text(cell)
    if not text:
        return None
    value = clock_seconds(text) if _CLOCK.fullmatch(text) else float(text.replace(",", "."))
    if not 0 <= value < 1e7:
        raise ValueError(text)
    return value


def make_clip(
    row: Mapping[str, Any], name: str, origin: str, audio: AudioRef | None, problem: str | None, config: CorpusConfig
) -> Clip:
    """Make the clip for a row's cells, keyed by role. `name` serves if it has no id."""
    if "start" in row:
        try:
            start, end, length = (parse_seconds(label(row.get(role))) for role in ("start", "end", "duration"))
        except ValueError:
            problem = problem or "malformed_row"
        else:
            if audio and (start, end, length) != (None, None, None):
                start = start or 0.0
                end = start + length if end is None and length is not None else end
                audio, name = AudioRef(audio.path, audio.row, audio.column, start, end), f"{name}@{start:g}"
    split = None
    if part := label(row.get("split")):
        split = config.split if config.split and is_split(part, config.split) else split_of(part)
        if split == "test" and config.split != "test":
            split, problem = None, "other_split"
    return Clip(
        id=as_text(row.get("id")) or name or origin,
        origin=origin,
        audio=audio,
        text=transcript(row.get("text")),
        speaker=plain_name(label(row.get("speaker"))),
        instruct=label(row.get("instruct")) or None,
        split=split,
        speech_tokens=row.get("tokens"),
        embedding=row.get("embedding"),
        rejected_tokens=row.get("rejected"),
        problem=problem,
    )
