"""Seed-TTS-eval's lists: `id|prompt text|prompt wav|text`, and perhaps `|real wav`."""

import functools
import itertools
from pathlib import Path

from tunebook.audio import decode
from tunebook.audio.clip import AudioRef
from tunebook.audio.corpora.columns import as_text
from tunebook.audio.corpora.locate import AUDIO_SUFFIXES
from tunebook.data import tables, workbooks
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.evaluation.examples import EvalExample, Prompt, has_words
from tunebook.models.cosyvoice3.inference.voices import read_prompt

MAX_BYTES = 32 * 2**20
_LAYOUT = "id|prompt text|prompt wav|text, and perhaps |real wav"
_COLUMNS = ["id", "prompt text", "prompt wav", "text"]
_LINES_ABOVE = 20


def read_seed_tts(path: Path, limit: int | None = None, encoding: str | None = None) -> list[EvalExample]:
    """Read the first `limit` rows. A published figure covers every row, so a bad one stops the command."""
    lines = workbooks.read_table_text(path, MAX_BYTES, encoding).split("\n")
    first, separator = _find_first_row(lines, path)
    examples: dict[str, EvalExample] = {}
    check_prompt = functools.cache(lambda audio: read_prompt(audio)[1])
    table = tables.csv_table(path, lines, first, separator, _COLUMNS, lambda cells: _names_audio(cells[2]))
    for number, cells, _ in table.rows():
        if len(examples) == limit:
            break
        try:
            name, prompt_text, prompt_file, text, real_file = _parse_row(cells)
            if name in examples:
                raise UserError(f"the id {name} is used twice")
            prompt = Prompt(prompt_file, prompt_text, _find_audio(prompt_file, path))
            check_prompt(prompt.audio)
            # The published sets keep the real recordings there, without naming them.
            real = _find_audio(real_file or f"wavs/{name}.wav", path)
            has_real = bool(real_file) or Path(real.path).is_file()
            if has_real:
                decode.probe(real)
        except (UserError, decode.AudioError, OSError) as error:
            raise UserError(f"{path}, line {number}: {error}") from error
        examples[name] = EvalExample(
            id=name, source=path.stem, text=text, prompt=prompt, real=real if has_real else None
        )
    return list(examples.values())


def _find_first_row(lines: list[str], path: Path) -> tuple[int, str]:
    """Find the first row's line and its separator. A title or a header may stand above it."""
    filled = (index for index, line in enumerate(lines) if tables.is_filled(line))
    for index in itertools.islice(filled, _LINES_ABOVE):
        splits = {separator: tables.split_line(lines[index], separator) for separator in "|\t;,"}
        if fitting := [separator for separator, cells in splits.items() if len(cells) > 3 and _names_audio(cells[2])]:
            return index, min(fitting, key=lambda separator: len(splits[separator][2]))  # a wrong one leaves text there
        if any(_names_audio(cell) for cells in splits.values() if len(cells) > 1 for cell in cells):
            raise UserError(f"{path}, line {index + 1}: a row must be {_LAYOUT}")
    raise UserError(f"--seed-tts {path} is not a Seed-TTS-eval list, whose rows are {_LAYOUT}")


def _parse_row(cells: list[str]) -> list[str]:
    cells = [as_text(cell) if index in (0, 1, 3) else cell.strip() for index, cell in enumerate(cells)]
    cells += [""] * (5 - len(cells))
    if any(cells[5:]) or not cells[0] or not _names_audio(cells[2]) or (cells[4] and not _names_audio(cells[4])):
        raise UserError(f"a row must be {_LAYOUT}; put quotes around a text that holds the separator")
    if not has_words(cells[3]):
        raise UserError("there is no text to speak")
    return cells[:5]


def _names_audio(cell: str) -> bool:
    return cell.strip().lower().endswith(AUDIO_SUFFIXES)


def _find_audio(name: str, listing: Path) -> AudioRef:
    """Resolve a path from the list's folder. As on Windows, backslashes separate and letter case does not matter."""
    found = listing.absolute().parent
    for part in Path(name.replace("\\", "/")).parts:
        alike = [] if (found / part).exists() or not found.is_dir() else _by_lower_case(found).get(part.lower(), [])
        found = alike[0] if len(alike) == 1 else found / part
    return AudioRef(str(found))


@functools.lru_cache(16)
def _by_lower_case(folder: Path) -> dict[str, list[Path]]:
    names: dict[str, list[Path]] = {}
    for path in folder.iterdir():
        names.setdefault(path.name.lower(), []).append(path)
    return names
