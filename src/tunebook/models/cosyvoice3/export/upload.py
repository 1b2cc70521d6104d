"""Uploading an export to the Hugging Face hub."""

import contextlib
import fnmatch
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, constants, errors
from tqdm import tqdm

from tunebook.data.seen import SEEN
from tunebook.errors import UserError, first_few, first_line
from tunebook.models.cosyvoice3.constants import VOICES
from tunebook.models.cosyvoice3.export.model_card import CARD
from tunebook.models.cosyvoice3.export.writer import DERIVED
from tunebook.models.cosyvoice3.inference.voices import read_voices
from tunebook.training.export import MARK, read_mark
from tunebook.utils.console import log_info, warn

_REMARKS = {CARD: "the model card, with the settings and scores", SEEN: "hashes of the clips that the model has seen"}


@dataclass(frozen=True)
class Repository:
    name: str
    is_public: bool
    files: frozenset[str] | None
    """None if it is yet to be made."""
    exported: frozenset[str] = frozenset()
    """Those that an earlier export put there. The others are the user's."""

    @property
    def url(self) -> str:
        return f"{constants.ENDPOINT}/{self.name}"


def find_repository(name: str, public: bool) -> Repository:
    """Check the login, and that an upload would neither show more than was asked for nor replace another model."""
    api = HfApi(token=True)
    with _explaining_errors(f"--push-to-hub {name}"):
        user = api.whoami()["name"]
        name = name if "/" in name else f"{user}/{name}"
        try:
            info = api.model_info(name)
        except errors.RepositoryNotFoundError:
            return Repository(name, public, None)
        files = frozenset(file.rfilename for file in info.siblings or ())
        with tempfile.TemporaryDirectory() as folder:  # in the cache, it would look like a part of a download
            if MARK in files:
                api.hf_hub_download(name, MARK, local_dir=folder)
            exported = files.intersection(read_mark(Path(folder)).get("files", ()))
    if not info.private and not public:
        raise UserError(f"{name} is public, so anyone could take the voice: add --public, or choose another name")
    if info.private and public:
        raise UserError(f"{name} is private. --public does not publish its history: change its settings on the hub")
    if MARK not in files and (others := sorted(files - {".gitattributes", CARD})):
        raise UserError(f"{name} holds files that are not an export ({first_few(others)}): choose another name")
    return Repository(name, public, files, exported)


def upload(export: Path, repository: Repository) -> None:
    """List the files, ask if there is someone to ask, and upload just those in one commit."""
    names, present = sorted([*read_mark(export)["files"], MARK]), repository.files or frozenset()
    stale, users = sorted(repository.exported - {*names}), present - repository.exported - {*names}
    remarks = _REMARKS | {VOICES: _describe_voices(export)}
    log_info(f"To {repository.url}, which is {'PUBLIC' if repository.is_public else 'private'}:")
    for name in names:
        size, remark = tqdm.format_sizeof((export / name).stat().st_size, "B"), remarks.get(name)
        log_info(f"  {'replace' if name in present else 'add':7} {size:>7}  {name}{f': {remark}' if remark else ''}")
    for name in stale:
        log_info(f"  {'delete':15}  {name}")
    if derived := sorted(name for pattern in chain(*DERIVED.values()) for name in fnmatch.filter(users, pattern)):
        warn(f"you added {first_few(derived)} there, which CosyVoice can use in place of the new weights")
    if sys.stdin.isatty() and not _is_confirmed():
        raise UserError(f"nothing was uploaded. The export is in {export}")
    api = HfApi(token=True)
    with _explaining_errors(f"{export} was written, but its upload failed"):
        if repository.files is None:
            api.create_repo(repository.name, private=not repository.is_public)
        added, deleted = [CommitOperationAdd(name, export / name) for name in names], map(CommitOperationDelete, stale)
        api.create_commit(repository.name, [*added, *deleted], commit_message="Upload a tunebook export")
    log_info(f"Uploaded to {repository.url}")


def _describe_voices(export: Path) -> str:
    if clips := [name for name, voice in read_voices(export / VOICES).items() if voice.tokens]:
        count = "a clip" if len(clips) == 1 else f"{len(clips):,} clips"
        return f"the voices, with {count} of {first_few(clips)}, from which the recorded audio can be rebuilt"
    return "the voices, with no clip"


def _is_confirmed() -> bool:
    print("Upload these files? [y/N] ", end="", flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


@contextlib.contextmanager
def _explaining_errors(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub client raises many unrelated types
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
        if status in (401, 403) or isinstance(error, errors.LocalTokenNotFoundError):
            raise UserError(f"{what}: log in with `hf auth login`, with a token that may write there") from error
        reason = getattr(error, "server_message", None) or first_line(error)
        detail = " ".join(str(error).split())[:400] if type(error) is ValueError else reason  # a card's faults
        raise UserError(f"{what}: {constants.ENDPOINT}: {detail}") from error
