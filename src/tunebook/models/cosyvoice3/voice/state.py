"""The folder that `voice` works in: a run's output folder, with the prepared set in data/ and voice.json beside it."""

import contextlib
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tunebook.audio.corpora.recordings import home_of
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.config.presets import CosyVoice3Config
from tunebook.models.cosyvoice3.data.prepare_output import check_apart
from tunebook.models.cosyvoice3.data.store import RECORDINGS
from tunebook.training.output import check_output, claim_output, run_files
from tunebook.utils import files
from tunebook.utils.console import log_info
from tunebook.utils.files import locked
from tunebook.utils.manifest import check_format

FORMAT = 1
STATE = "voice.json"
_LOCK, _LEAVING = ".voice.lock", ".earlier"
_STAYING = "export", "adapter"
"""So that the voice still speaks while its successor is trained."""
_SAVED_AS = ".xlsx", ".xlsm", ".xls", ".ods", ".numbers", ".csv", ".tsv"


class VoiceFolder:
    def __init__(self, root: Path, recordings: str, name: str) -> None:
        """Refuses a folder that is not this voice's. It writes nothing until it is `claimed`."""
        self.root, self.data = root, root / "data"
        local = Path(recordings).expanduser()
        self._whose = {"name": name, "recordings": str(local.resolve()) if local.exists() else recordings}
        check_output(root, "--output", CosyVoice3Config)
        for own in self.data, *map(root.joinpath, (*_STAYING, "evaluation")):
            check_apart(own, [recordings])
        self.state = self._read()

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        with locked(self.root / _LOCK, wait=False) as ours:
            if not ours:
                raise UserError(f"another `voice` command is using {self.root}: wait for it, or give another --output")
            self.state = self._read()
            self.note(**self._whose)
            if (self.root / _LEAVING).exists():
                self.set_aside("it was being set aside when the command was stopped")
            yield

    def note(self, **values: Any) -> None:
        if (state := self.state | values) != self.state:
            files.write_json(self.root / STATE, state)
            self.state = state

    @property
    def home(self) -> Path | None:
        """Where the recordings are cut and transcribed, once that has begun."""
        return next((path for path in sorted((self.data / RECORDINGS).glob("*")) if path.is_dir()), None)

    @property
    def table(self) -> Path | None:
        return table if self.home and (table := self.home / "metadata.csv").is_file() else None

    def follow(self, source: Path) -> None:
        """Keep the transcripts of recordings that moved: rows go by content, but the folder is named by place."""
        if self.home and not (wanted := home_of(source, self.data / RECORDINGS)).exists():
            self.home.rename(wanted)

    def check_table(self) -> None:
        """A spreadsheet offers its own format first, and the corrections in such a copy would go unseen."""
        if (table := self.table) is None:
            return
        for path in table.parent.glob("[!.~]*"):  # not the lock files of office programs
            name = path.name.lower()
            is_copy = name.endswith(_SAVED_AS) or ("metadata" in name and name.endswith(".txt"))
            if is_copy and path.stat().st_mtime > table.stat().st_mtime:
                raise UserError(
                    f"{path} is newer than {table.name}, which alone is read. Save your corrections as {table.name} "
                    "(CSV UTF-8), or move the other file away."
                )

    def set_aside(self, reason: str) -> None:
        """Move the run to earlier-N/. The hidden folder marks the move, so that a kill cannot leave half a run."""
        leaving = self.root / _LEAVING
        with contextlib.ExitStack() as stack:
            claim_output(self.root, stack, "--output", CosyVoice3Config)
            self.note(finished=None)
            leaving.mkdir(exist_ok=True)
            for path in run_files(self.root, CosyVoice3Config):
                if path.name not in _STAYING:
                    path.rename(leaving / path.name)
            names = (self.root / f"earlier-{number}" for number in itertools.count(1))
            aside = leaving.rename(next(name for name in names if not name.exists()))
        log_info(f"Training starts anew, as {reason}. The earlier run is now {aside}.")

    def _read(self) -> dict[str, Any]:
        path = self.root / STATE
        if not path.exists():
            if taken := [
                found.name for found in (*run_files(self.root, CosyVoice3Config), self.data) if found.exists()
            ]:
                raise UserError(
                    f"--output {self.root} holds {', '.join(taken[:4])} of something else: use a new folder"
                )
            return {"format": FORMAT}
        try:
            state = json.loads(path.read_text(encoding="utf-8"))
            check_format(path, state["format"], FORMAT)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f'{path} is damaged. Replace its content with {{"format": {FORMAT}}}.') from error
        if self.data.exists() and all(state.get(key, value) != value for key, value in self._whose.items()):
            raise UserError(
                f"--output {self.root} holds the voice {state['name']}, from {state['recordings']}: "
                "give each voice a folder of its own"
            )
        return state
