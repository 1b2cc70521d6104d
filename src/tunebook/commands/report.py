"""`tunebook report FOLDER`, for a run that is still going or was killed."""

import argparse
from pathlib import Path

from tunebook.errors import UserError
from tunebook.report.judgement import JUDGEMENT
from tunebook.report.page import write_report
from tunebook.utils.console import log_info


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser("tunebook report", description="Write report.html from what a folder holds now.")
    parser.add_argument("folder", type=Path, help="the output folder of a run or an evaluation")
    folder = parser.parse_args(argv).folder.expanduser()
    if not any((folder / name).is_file() for name in ("metrics.jsonl", JUDGEMENT)):
        raise UserError(f"{folder} is not the output of a run or an evaluation: it has no metrics.jsonl or {JUDGEMENT}")
    log_info(f"Wrote {write_report(folder)}")
