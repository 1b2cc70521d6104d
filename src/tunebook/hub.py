"""Names that are a path or else on the Hugging Face hub, on a machine that may have no network."""

import contextlib
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from tunebook.errors import UserError, first_line

REPOSITORY = r"\w[\w.-]*/\w[\w.-]*"


def is_hub_name(name: str) -> bool:
    """Whether `name` is OWNER/NAME. With a folder called OWNER here, it is a path even if it is missing."""
    return re.fullmatch(REPOSITORY, name) is not None and not Path(name).parent.is_dir()


def check_model_name(name: str) -> None:
    """Refuse a path that leads nowhere, unless it could be a name on the hub. Its oldest models have no owner."""
    is_path = name.startswith((".", "~")) or ("/" in name and not is_hub_name(name))
    if is_path and not Path(name).expanduser().exists():
        raise UserError(f"the model {name} does not exist")


@contextlib.contextmanager
def fetching(name: str) -> Iterator[None]:
    """Around the loading of `name`, which may be on the hub. If that does not answer, only the cache is used: the
    client would spend half a minute and a dozen warnings on each file that it lacks. The caller names the flag."""
    if Path(name).expanduser().exists():
        yield
    elif reason := why_unreachable():
        try:
            with offline():
                yield
        except OSError as error:
            raise ConnectionError(f"no whole copy is cached, and {reason}") from error
    else:
        try:
            yield
        except OSError as error:
            if _is_refusal(error):
                raise FileNotFoundError("it has no such name, or that needs access and `hf auth login`") from error
            raise


def why_unreachable() -> str | None:
    from huggingface_hub import constants, get_session, is_offline_mode

    if is_offline_mode():
        return "HF_HUB_OFFLINE is set"
    patience, start = constants.HF_HUB_ETAG_TIMEOUT, time.monotonic()
    for pause in 0, 0.5:  # one lost connection must not end a run
        time.sleep(pause)
        try:
            get_session().head(constants.ENDPOINT, timeout=patience, follow_redirects=False)
        except Exception as error:  # the HTTP library changes with the client's version
            cause = first_line(error)[:70]
        else:
            return None
        if time.monotonic() - start >= patience:
            break
    return f"{constants.ENDPOINT} does not answer: {cause}; HF_ENDPOINT can name a mirror"


@contextlib.contextmanager
def offline() -> Iterator[None]:
    """Each library reads the variable once, at import, and `datasets` takes no `local_files_only`."""
    from huggingface_hub import constants

    usual = [(holder, holder.HF_HUB_OFFLINE) for holder in (constants, sys.modules.get("datasets.config")) if holder]
    for holder, _ in usual:
        vars(holder)["HF_HUB_OFFLINE"] = True
    try:
        yield
    finally:
        for holder, value in usual:
            vars(holder)["HF_HUB_OFFLINE"] = value


def _is_refusal(error: BaseException | None) -> bool:
    """The client's own first line is a status code and a request's id."""
    from huggingface_hub.errors import RepositoryNotFoundError

    return error is not None and (isinstance(error, RepositoryNotFoundError) or _is_refusal(error.__cause__))
