"""Which column holds what, and the clip that a row of cells makes."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tunebook.audio.clip import AudioRef, Clip
from tunebook.audio.corpora.corpus import is_split, split_of
from tunebook.audio.corpus_config import CorpusConfig
from tunebook.config.base import flag
from tunebook.console import warn
from tunebook.data.tables import column_key
from tunebook.errors import UserError, nearest

# The usual names of each column, as `column_key` spells them. The earlier name wins.
_NAMES = {
    "audio": "audiodata audio filename audiofilepath audiopath audiofile audiofilename wavpath wavfile wavfilename "
    "filepath path wav file clip recording 音频 音频路径 音频文件 文件名 文件 路径 音檔 檔名 ファイル名 音声 파일명 "
    "datei dateiname fichier archivo arquivo файл",
    "text": "normalizedtext textnormalized normalizedtranscription text transcript transcription sentence "
    "rawtranscription textoriginal rawtext txt caption content words 文本 文字 内容 內容 标注 转写 台词 テキスト "
    "텍스트 texte texto testo tekst transkript текст",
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
_CLOCK = re.compile(r"(?:(\d+):)?(\d+):(\d+(?:\.\d*)?)")


def chosen(config: CorpusConfig) -> dict[str, str]:
    """The columns that flags name."""
    return {role: name for role in SELECTABLE if (name := getattr(config, f"{role}_column")) is not None}


def assign(columns: Sequence[str], config: CorpusConfig, path: Path) -> dict[str, int]:
    """The position of each column that a flag or a usual name points to."""
    keys = [column_key(name) for name in columns]
    roles = {}
    for role, name in chosen(config).items():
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


def require(role: str, roles: Mapping[str, int], columns: Sequence[str], path: Path) -> None:
    if role not in roles:
        raise UserError(
            f"cannot tell which column of {path} holds the {role}: it has {', '.join(columns[:20])}. "
            f"Name it with {flag('data', role + '_column')}."
        )


def as_text(cell: Any) -> str:
    """A cell on one line, with single spaces."""
    if isinstance(cell, str):
        text = " ".join(_TERMINAL_CODES.sub("", cell).split())
        return text if text.isascii() else text.encode(errors="replace").decode()  # JSON can hold half a character
    if isinstance(cell, float):
        return "" if math.isnan(cell) else str(cell).removesuffix(".0")
    return str(cell) if isinstance(cell, int) else ""


def seconds(cell: Any) -> float | None:
    """A time such as 75.5, 75,5 or 1:15.5. Raises ValueError for anything else."""
    text = as_text(cell).replace(",", ".")
    if not text:
        return None
    clock = _CLOCK.fullmatch(text)
    value = int(clock[1] or 0) * 3600 + int(clock[2]) * 60 + float(clock[3]) if clock else float(text)
    if not 0 <= value < 1e7:
        raise ValueError(text)
    return value


def make_clip(
    row: Mapping[str, Any], name: str, origin: str, audio: AudioRef | None, problem: str | None, config: CorpusConfig
) -> Clip:
    """The clip for a row's cells, keyed by role. `name` serves if it has no id."""
    if "start" in row:
        try:
            start, end, length = seconds(row["start"]), seconds(row.get("end")), seconds(row.get("duration"))
        except ValueError:
            start, problem = None, problem or "malformed_row"
        if audio and start is not None:
            end = start + length if end is None and length is not None else end
            audio, name = AudioRef(audio.path, audio.row, audio.column, start, end), f"{name}@{start:g}"
    split = None
    if label := as_text(row.get("split")):
        split = config.split if config.split and is_split(label, config.split) else split_of(label)
        if split == "test" != config.split:
            split, problem = None, "other_split"
    return Clip(
        id=as_text(row.get("id")) or name or origin,
        origin=origin,
        audio=audio,
        text=as_text(row.get("text")),
        speaker=as_text(row.get("speaker")),
        instruct=as_text(row.get("instruct")) or None,
        split=split,
        speech_tokens=row.get("tokens"),
        embedding=row.get("embedding"),
        rejected_tokens=row.get("rejected"),
        problem=problem,
    )
