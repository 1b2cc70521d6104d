"""A prepared folder: train.tok1 with its index, its tokenizer, and the record of how it was made."""

import collections
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunebook.text.prepare.listing import MANIFEST, Listing
from tunebook.text.prepare.reading import NO_TEXT, PARTLY_READ, UNREADABLE
from tunebook.text.prepare.writer import PROBLEMS, State
from tunebook.utils.manifest import read_manifest

FORMAT = 1
TOKENIZER, REPORT = "tokenizer", "data_report.json"
_NAMED = 1000  # files of each kind of problem in the report; PROBLEMS has them all
_PROBLEMS = {UNREADABLE: "could not be read", PARTLY_READ: "could be read only in part", NO_TEXT: "had no text"}


@dataclass
class Manifest:
    """What a prepared folder was made from."""

    inputs: str
    settings: dict[str, Any]
    tokenizer: str
    checksum: int
    report: dict[str, Any]

    def __post_init__(self) -> None:
        try:
            summarize(self.report, None, "")  # which reads all that is ever needed of it
        except (TypeError, KeyError, AttributeError) as error:
            raise ValueError("its report is incomplete") from error


def find_manifest(folder: Path) -> Manifest | None:
    """Read the folder's manifest, if it has one."""
    return _read_manifest(folder) if (folder / MANIFEST).is_file() else None


def _read_manifest(folder: Path) -> Manifest:
    return read_manifest(folder / MANIFEST, Manifest, version=FORMAT, advice=f"Delete {folder}, and prepare it again.")


def build_report(listing: Listing, state: State, problems: Path) -> dict[str, Any]:
    """Collect what data_report.json holds."""
    counts, walk = state.counts, listing.walk
    named: dict[str, dict[str, str]] = collections.defaultdict(dict)
    with problems.open("rb") as lines:
        for problem in map(json.loads, lines):
            if len(named[problem["kind"]]) < _NAMED:
                named[problem["kind"]][problem["file"]] = problem["cause"]
    by_folder: collections.Counter[str] = collections.Counter()
    for (folder, _), cursor in zip(listing.groups, state.cursors, strict=True):
        by_folder[folder[0].decode(errors="replace") if folder else "."] += cursor.samples
    totals = "tokens", "texts", "documents", "files_read", "bytes_read", "short_texts", "damaged_texts"
    return {
        "corpus": str(walk.corpus),
        "kept": counts["samples"],
        "files": walk.files,
        "bytes": walk.size,
        **{name: counts[name] for name in (*totals, "unknown_tokens")},
        "capped": any(cursor.file in files for (_, files), cursor in zip(listing.groups, state.cursors, strict=True)),
        "samples_by_folder": dict(by_folder) if len(listing.groups) > 1 else {},
        "encodings": {key.partition(":")[2]: n for key, n in sorted(counts.items()) if key.startswith("encoding:")},
        "other_files": dict(sorted(walk.other_files.items())),
        "dropped_counts": {kind: counts[kind] for kind in named},
        "dropped": {kind: list(files) for kind, files in named.items()},
        "causes": {name: cause for files in named.values() for name, cause in files.items()},
    }


def describe(folder: Path) -> str:
    """Summarize a folder that the `prepare` command has made."""
    return summarize(_read_manifest(folder).report, folder, "--")


def summarize(report: dict[str, Any], folder: Path | None, prefix: str) -> str:
    """Put a report into words. `prefix` starts the flags' names, and `folder` holds the full list of problems."""
    lines = [
        f"{report['corpus']}: {report['kept']:,} samples, {report['tokens']:,} tokens, "
        f"from {report['files_read']:,} of {report['files']:,} files"
    ]
    if report["capped"]:
        lines.append(f"  {prefix}max-samples was reached; the folders have equal shares, as far as they fill them")
    if set(report["encodings"]) - {"utf-8", "utf-8-sig"}:
        lines.append(f"  encodings: {_tally(report['encodings'])}; if one is wrong, set {prefix}encoding")
    if report["short_texts"]:
        lines.append(f"  {report['short_texts']:,} text(s) left out as shorter than {prefix}min-text-len")
    if report["damaged_texts"]:
        lines.append(f"  {report['damaged_texts']:,} text(s) left out as damaged")
    if report["other_files"]:
        lines.append(f"  files of other kinds, not read: {_tally(report['other_files'])}")
    if report["unknown_tokens"]:
        lines.append(f"  {report['unknown_tokens']:,} token(s) stand for characters that the tokenizer lacks")
    for kind, names in report["dropped"].items():
        lines.append(f"  {report['dropped_counts'][kind]:,} file(s) {_PROBLEMS[kind]}:")
        lines += [f"    {name}: {report['causes'][name]}" for name in names[:5]]
    causes = " ".join(report["causes"].values())
    if "bytes that are not" in causes:
        lines.append(f"  {prefix}encoding names the encoding; with utf-8, a bad byte costs only its own text")
    if "key or column" in causes or "no column" in causes:
        lines.append(f"  {prefix}text-fields names the keys or columns that hold the text")
    if folder and report["dropped"]:
        lines.append(f"  {folder / PROBLEMS} lists them all")
    return "\n".join(lines).encode(errors="backslashreplace").decode()


def _tally(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in collections.Counter(counts).most_common(8))
