"""report.html, and the judgement that it shows. Imports no torch."""

from tunebook.report.judgement import (
    Bars,
    Column,
    Example,
    Judgement,
    Score,
    ScoreRow,
    ScoreTable,
    Take,
    Verdict,
    read_judgement,
    write_judgement,
)
from tunebook.report.page import write_report

__all__ = [
    "Bars",
    "Column",
    "Example",
    "Judgement",
    "Score",
    "ScoreRow",
    "ScoreTable",
    "Take",
    "Verdict",
    "read_judgement",
    "write_judgement",
    "write_report",
]
