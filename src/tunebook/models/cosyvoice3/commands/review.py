"""`tunebook cosyvoice3 review OUTPUT`: correct the clips of a `voice` or `prepare` folder in a browser."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field

from tunebook.config.base import Settings
from tunebook.config.parse import parse_flags
from tunebook.errors import UserError
from tunebook.utils.console import log_info, warn
from tunebook.utils.files import check_writable
from tunebook.utils.manifest import read_manifest

PROGRAM = "tunebook cosyvoice3 review"


@dataclass(frozen=True, kw_only=True)
class ReviewConfig(Settings):
    """Serve a page on which you correct, drop and restore clips, the most doubtful first. The next run uses it all."""

    POSITIONAL = "output"

    output: str = ""
    """The --output folder of `voice` or `prepare`."""
    port: Annotated[int, Field(ge=0, le=65535)] = 8001
    """The port on this machine, or 0 for any free one."""

    def problems(self) -> list[str]:
        return [] if self.output else [f"name the output folder of `voice` or `prepare`: {PROGRAM} OUTPUT"]


@dataclass(frozen=True)
class _Voice:
    name: str | None = None


def main(argv: list[str]) -> None:
    config = parse_flags(ReviewConfig(), argv, PROGRAM)
    root, voice = _find_set(Path(config.output).expanduser().resolve())

    from tunebook.web.server import listen, make_server, url_of

    with listen(config.port) as listener:
        from tunebook.models.cosyvoice3.review.app import make_app
        from tunebook.models.cosyvoice3.review.session import Session

        session = Session(root, voice)
        facts, command = [item.facts for item in session.items.values()], "voice" if voice else "prepare"
        if all(clip.heard is None for clip in facts):
            warn(
                "Whisper has not checked these texts, so the page cannot show the wrong words. "
                f"For that, give the `{command}` command again with --data.check-transcripts."
            )
        log_info(f"Review the {len(facts):,} clips at {url_of(listener)}")
        log_info(f"Each edit is saved at once to {', '.join(str(sheet.path) for sheet in session.sheets)}.")
        log_info(f"When you are done, press Ctrl-C, and give the same `{command}` command again.")
        make_server(make_app(session)).run([listener])


def _find_set(output: Path) -> tuple[Path, str | None]:
    """Give the prepared set of a folder, and the name of its voice if `voice` made it."""
    if (output / "voice.json").is_file():
        output /= "data"
    elif output.parent.name == "sources" and (output.parents[1] / "prepared.json").is_file():
        output = output.parents[1]  # which has the tables of all its sources
    if not (output / "prepared.json").is_file():
        raise UserError(f"{output} has no clips to review: give the --output folder of `voice` or `prepare`")
    if (output / "pairs_report.json").exists():
        raise UserError(f"{output} was written by `pairs`, which reads no corrections: review a set from `prepare`")
    check_writable(output, "OUTPUT")
    state = output.with_name("voice.json")
    return output, read_manifest(state, _Voice).name if output.name == "data" and state.is_file() else None
