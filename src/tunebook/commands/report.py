"""`tunebook report FOLDER`, for a run that is still going or was killed."""

from dataclasses import dataclass
from pathlib import Path

from tunebook.config.base import Settings
from tunebook.config.parse import parse_flags
from tunebook.errors import UserError
from tunebook.report.judgement import JUDGEMENT
from tunebook.report.page import write_report
from tunebook.utils.console import log_info


@dataclass(frozen=True, kw_only=True)
class ReportSettings(Settings):
    """Write report.html from what a folder holds now."""

    POSITIONAL = "folder"

    folder: str = ""
    """The output folder of a run or an evaluation."""

    def problems(self) -> list[str]:
        return [] if self.folder else ["name the output folder of a run: tunebook report FOLDER"]


def main(argv: list[str]) -> None:
    folder = Path(parse_flags(ReportSettings(), argv, "tunebook report").folder).expanduser()
    if not any((folder / name).is_file() for name in ("metrics.jsonl", JUDGEMENT)):
        raise UserError(f"{folder} is not the output of a run or an evaluation: it has no metrics.jsonl or {JUDGEMENT}")
    log_info(f"Wrote {write_report(folder)}")
