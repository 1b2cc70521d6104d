"""The folder that `voice` works in: a run's output folder, with the prepared set in data/ and voice.json beside it."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from tunebook.audio.corpora.recordings import home_of
from tunebook.errors import UserError, first_few
from tunebook.models.cosyvoice3.config.presets import CosyVoice3Config
from tunebook.models.cosyvoice3.data.prepare_output import check_apart
from tunebook.models.cosyvoice3.data.store import RECORDINGS
from tunebook.models.cosyvoice3.export.choice import CHOICE
from tunebook.models.cosyvoice3.voice.request import FLOW_RUN
from tunebook.training.output import check_output, claim_output, run_files
from tunebook.utils import files
from tunebook.utils.console import log_info
from tunebook.utils.manifest import read_manifest

FORMAT = 1
STATE = "voice.json"
_LOCK, _LEAVING = ".voice.lock", ".earlier"
_STAYING = "export", "adapter"
"""These stay when a run is set aside, so that the voice still speaks while its successor is trained."""
_SAVED_AS = ".xlsx", ".xlsm", ".xls", ".ods", ".numbers", ".csv", ".tsv"


@dataclass(frozen=True)
class VoiceState:
    """The content of voice.json."""

    name: str | None = None
    recordings: str | None = None
    inputs: int | None = None
    """The number of recordings or clips that the last check was given."""
    speech: str | None = None
    """A hash of the audio that `sizes` were chosen for."""
    sizes: dict[str, int | float] = field(default_factory=dict)
    """The chosen settings that all runs share."""
    networks: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Those of each network. A folder that has only `sizes` is from when `voice` trained one network."""
    prepared: str | None = None
    """A hash of what the set in data/ was made from."""
    finished: str | None = None
    """A hash of what the export and the report were made from."""


class VoiceFolder:
    """The output folder of one voice. It writes nothing until `lock` is entered."""

    def __init__(self, root: Path, recordings: str, name: str) -> None:
        """Refuse a folder that holds another voice, or files that `voice` did not write."""
        self.root, self.data = root, root / "data"
        local = Path(recordings).expanduser()
        self._name, self._recordings = name, str(local.resolve()) if local.exists() else recordings
        check_output(root, "--output", CosyVoice3Config)
        for own in self.data, *map(root.joinpath, (*_STAYING, "evaluation", FLOW_RUN)):
            check_apart(own, [recordings])
        self.state = self._read()

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Keep other `voice` commands out, and finish a move that a kill interrupted."""
        with files.locked(self.root / _LOCK, wait=False) as ours:
            if not ours:
                raise UserError(f"another `voice` command is using {self.root}: wait for it, or give another --output")
            self.state = self._read()
            self.update(name=self._name, recordings=self._recordings)
            if (self.root / _LEAVING).exists():
                self.set_aside("it was being set aside when the command was stopped")
            yield

    def update(self, **values: Any) -> None:
        """Change fields of the state, and save it if it differs."""
        if (state := replace(self.state, **values)) != self.state:
            files.write_json(self.root / STATE, {"format": FORMAT, **asdict(state)})
            self.state = state

    @property
    def workdir(self) -> Path | None:
        """Find the folder in which the recordings are cut and transcribed, once that has begun."""
        return next((path for path in sorted((self.data / RECORDINGS).glob("*")) if path.is_dir()), None)

    @property
    def table(self) -> Path | None:
        """Find the transcripts of the recordings, or else the corrections to a corpus."""
        return table if (table := (self.workdir or self.data) / "metadata.csv").is_file() else None

    def follow_move(self, source: Path) -> None:
        """Rename the work folder after the recordings' new place, so that a voice has only one, and one table."""
        if self.workdir and not (wanted := home_of(source, self.data / RECORDINGS)).exists():
            self.workdir.rename(wanted)

    def check_table(self) -> None:
        """Refuse a newer copy of the table in a spreadsheet's own format, as its corrections would go unseen."""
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
        """Move the runs to earlier-N/. The hidden folder marks the move, so that a kill cannot leave half a run."""
        leaving = self.root / _LEAVING
        with contextlib.ExitStack() as stack:
            claim_output(self.root, stack, "--output", CosyVoice3Config)
            self.update(finished=None)
            leaving.mkdir(exist_ok=True)
            for path in self._results():
                if path.name not in _STAYING:
                    path.rename(leaving / path.name)
            names = (self.root / f"earlier-{number}" for number in itertools.count(1))
            aside = leaving.rename(next(name for name in names if not name.exists()))
        log_info(f"Training starts anew, as {reason}. The earlier run is now {aside}.")

    def _results(self) -> list[Path]:
        own = (path for path in (self.root / FLOW_RUN, self.root / CHOICE) if path.exists())
        return [*run_files(self.root, CosyVoice3Config), *own]

    def _read(self) -> VoiceState:
        path = self.root / STATE
        if not path.exists():
            ours = *self._results(), self.data
            if taken := [found.name for found in ours if found.exists()]:
                raise UserError(f"--output {self.root} holds {first_few(taken)} of something else: use a new folder")
            return VoiceState()
        advice = f'Replace its content with {{"format": {FORMAT}}}.'
        state = read_manifest(path, VoiceState, version=FORMAT, advice=advice)
        # One of the two may change: the voice is renamed, or its recordings have moved.
        if self.data.exists() and state.name not in (None, self._name) and state.recordings != self._recordings:
            raise UserError(
                f"--output {self.root} holds the voice {state.name}, from {state.recordings}: "
                "give each voice a folder of its own"
            )
        return state
