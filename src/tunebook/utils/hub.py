"""Names that are a path or else on the Hugging Face hub, on a machine that may have no network."""

import contextlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tunebook.errors import UserError, first_line

REPOSITORY = r"\w[\w.-]*/\w[\w.-]*"
REVISIONS_FILE = "hub_revisions.json"
revisions: dict[str, str] = {}
"""The commit of each hub model that this process uses. It stays, whatever the hub gains meanwhile."""

_MODEL_FILES = "config.json", "tokenizer*.json", "*.safetensors", "*.bin"
_NO_ACCESS = "it has no such name, or that needs access and `hf auth login`"


def is_hub_name(name: str) -> bool:
    """Tell whether `name` is OWNER/NAME. With a folder called OWNER here, it is a path even if it is missing."""
    return re.fullmatch(REPOSITORY, name) is not None and not Path(name).parent.is_dir()


def check_model_name(name: str) -> None:
    """Refuse a path that leads nowhere, unless it could be a name on the hub. Its oldest models have no owner."""
    is_path = name.startswith((".", "~")) or ("/" in name and not is_hub_name(name))
    if is_path and not Path(name).expanduser().exists():
        raise UserError(f"the model {name} does not exist")


def split_model_name(name: str) -> tuple[str, list[str]]:
    """Split BASE+FILE+... into the base and the checkpoints that replace its weights. A path may hold a plus too."""
    if not os.path.exists(os.path.expanduser(name)):  # noqa: PTH110, PTH111 (they never raise)
        for plus in reversed([match.start() for match in re.finditer(r"(?<=.)\+(?=.)", name)]):
            if os.path.exists(os.path.expanduser(last := name[plus + 1 :])):  # noqa: PTH110, PTH111
                base, others = split_model_name(name[:plus])
                return base, [*others, last]
    return name, []


def absolute_model_name(name: str) -> str:
    """Make the local paths in a model's name absolute, so that it means the same from any working folder."""
    base, checkpoints = split_model_name(name)
    paths = ((part, Path(part).expanduser()) for part in (base, *checkpoints))
    return "+".join(str(path.absolute()) if part and path.exists() else part for part, path in paths)


def check_not_lfs_pointers(paths: Iterable[Path]) -> None:
    """Refuse the stubs that `git clone` leaves in place of large files where Git LFS is not installed."""
    for path in paths:
        with contextlib.suppress(OSError):
            if (
                path.is_file()
                and path.stat().st_size < 1024
                and path.read_bytes().startswith(b"version https://git-lfs")
            ):
                raise UserError(f"{path} is only a Git LFS pointer: run `git lfs pull` in its folder")


def use_revisions_of(run: Path) -> None:
    """Take the commits that the run in this folder started from. A run that lists none has its base's fingerprint."""
    with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
        listed = json.loads((run / REVISIONS_FILE).read_bytes())
        revisions.update({name: commit for name, commit in listed.items() if re.fullmatch("[0-9a-f]{40}", commit)})


@contextlib.contextmanager
def fetching(name: str, needed: Sequence[str] = _MODEL_FILES, pinned: str | None = None) -> Iterator[dict[str, Any]]:
    """Yield the keywords with which the hub's client or transformers should load the model `name`; none for a path.
    They name the commit in use, or else the `pinned` one.

    Without the hub they name the cached commit that has most of the `needed` files. The client would take the newest,
    of which a dry run fetches only the settings, and would retry for half a minute on each file that it lacks."""
    if (path := Path(name).expanduser()).exists():
        try:
            yield {}
        except Exception:
            check_not_lfs_pointers(sorted(file for pattern in (*needed, "*.model") for file in path.glob(pattern)))
            raise
        return
    newest, unreachable = ask_hub(name)
    options: dict[str, Any] = {"local_files_only": True} if unreachable else {}
    if commit := _best_cached(name, needed, pinned) if unreachable else revisions.get(name, pinned):
        options["revision"] = commit
    with explain_download_errors(unreachable):
        yield options
    if commit := commit or newest:
        revisions[name] = commit


def ask_hub(name: str, repo_type: str = "model") -> tuple[str | None, str | None]:
    """Ask for a repository's newest commit. Return it if it is told, and the reason if the hub cannot be reached."""
    from huggingface_hub import HfApi, constants, errors

    if constants.is_offline_mode():
        return None, "HF_HUB_OFFLINE is set"
    for _ in range(2):  # one lost connection must not end a run
        try:
            return HfApi().repo_info(name, repo_type=repo_type, timeout=constants.HF_HUB_ETAG_TIMEOUT).sha, None
        except Exception as error:  # the HTTP library changes with the client's version
            is_answer = isinstance(error, errors.HfHubHTTPError) and error.response.status_code < 500
            if is_answer or isinstance(error, errors.HFValidationError):
                return None, None  # the client falls back on its cache, or tells why
            cause = first_line(error)[:70]
    return None, f"{constants.ENDPOINT} does not answer: {cause}; HF_ENDPOINT can name a mirror"


@contextlib.contextmanager
def explain_download_errors(unreachable: str | None) -> Iterator[None]:
    """Put the cause of a failed download in the first line of its error. The caller names the flag."""
    try:
        yield
    except OSError as error:
        if unreachable:
            raise ConnectionError(f"no whole copy is cached, and {unreachable}") from error
        if _is_refusal(error):
            raise FileNotFoundError(_NO_ACCESS) from error
        raise


def _best_cached(name: str, needed: Sequence[str], pinned: str | None) -> str | None:
    """Choose among the cached commits: the one in use, else the most complete, else the pinned, else the newest."""
    from huggingface_hub import constants

    home, main = Path(constants.HF_HUB_CACHE).expanduser() / f"models--{name.replace('/', '--')}", None
    with contextlib.suppress(OSError):
        main = (home / "refs/main").read_text().strip()

    def rank(snapshot: Path) -> tuple[bool, int, bool, bool, float]:
        commit, present = snapshot.name, sum(any(snapshot.glob(pattern)) for pattern in needed)
        return commit == revisions.get(name), present, commit == pinned, commit == main, snapshot.stat().st_mtime

    best = max(home.glob("snapshots/*"), key=rank, default=None)
    return best.name if best else None


def _is_refusal(error: BaseException | None) -> bool:
    """Tell whether the hub denied the repository. The client's own message gives only a status code and an id."""
    from huggingface_hub.errors import RepositoryNotFoundError

    return error is not None and (isinstance(error, RepositoryNotFoundError) or _is_refusal(error.__cause__))
