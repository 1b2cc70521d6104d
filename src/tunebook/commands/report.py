"""`tunebook report FOLDER ...`, for a run that is still going or was killed, or to compare runs."""

from dataclasses import dataclass
from pathlib import Path

from tunebook.config.base import Settings
from tunebook.config.parse import parse_flags
from tunebook.errors import UserError
from tunebook.report.judgement import JUDGEMENT
from tunebook.report.page import is_page, write_report
from tunebook.report.sweep import write_sweep
from tunebook.utils.console import log_info

MAX_FOLDERS = 50


@dataclass(frozen=True, kw_only=True)
class ReportSettings(Settings):
    """Write report.html from what a folder holds now, or compare several folders on one page."""

    POSITIONAL = "folder"

    folder: tuple[str, ...] = ()
    """The output folder of a run or an evaluation, or up to 50 of them."""
    output: str = "comparison.html"
    """The page that compares several folders."""

    def problems(self) -> list[str]:
        if not self.folder or not all(self.folder):
            return ["name the output folder of a run: tunebook report FOLDER"]
        if len(self.folder) > MAX_FOLDERS:
            return [f"one page compares at most {MAX_FOLDERS} folders, not {len(self.folder):,}"]
        return self.without_effect("", "output", reason="with one folder") if len(self.folder) == 1 else []


def main(argv: list[str]) -> None:
    settings = parse_flags(ReportSettings(), argv, "tunebook report")
    folders, output = [Path(name).expanduser() for name in settings.folder], Path(settings.output).expanduser()
    for folder in folders:
        if not any((folder / name).is_file() for name in ("metrics.jsonl", JUDGEMENT)):
            raise UserError(
                f"{folder} is not the output of a run or an evaluation: it has no metrics.jsonl or {JUDGEMENT}"
            )
        if [other.resolve() for other in folders].count(folder.resolve()) > 1:
            raise UserError(f"{folder} is named twice")
    if len(folders) == 1:
        output = write_report(folders[0])
    elif output.suffix.lower() != ".html" or (output.exists() and not is_page(output)):
        raise UserError(f"--output {output} must end in .html, and be a new file or an earlier report")
    else:
        write_sweep(folders, output)
    log_info(f"Wrote {output}")
