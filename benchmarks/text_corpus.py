"""Gather real English and Chinese text from Debian's packages into OUT/en and OUT/zh.

apt-get install fortunes fortunes-zh python3.11-doc debian-reference-en debian-reference-zh-cn manpages-zh
python benchmarks/text_corpus.py OUT
"""

import argparse
import gzip
import re
from collections.abc import Iterator
from pathlib import Path

SHARE = Path("/usr/share")
CHINESE_FORTUNES = {"chinese", "song100", "tang300"}


def documents() -> Iterator[tuple[str, str]]:
    """Yield the path in the corpus and the text of each document, from the packages that are installed."""
    for path in sorted(SHARE.glob("games/fortunes/*.dat")):
        text = re.sub(r"\x1b\[[\d;]*m|.\x08", "", path.with_suffix("").read_text(errors="ignore"))
        language, sayings = "zh" if path.stem in CHINESE_FORTUNES else "en", text.split("\n%\n")
        for first in range(0, len(sayings), 20):  # small files, so that there are many documents to hold out
            yield f"{language}/fortunes/{path.stem}-{first:04}.txt", "\n\n".join(sayings[first : first + 20])
    for path in sorted(SHARE.glob("doc/python3*/html/_sources/**/*.txt")):
        if not path.parents[-5].is_symlink():
            yield f"en/python/{path.parent.name}-{path.name}", path.read_text()
    for language, name in ("en", "en"), ("zh", "zh-cn"):
        for path in SHARE.glob(f"debian-reference/debian-reference.{name}.txt.gz"):
            paragraphs = re.sub(r"(?m)^ +", "", gzip.decompress(path.read_bytes()).decode()).split("\n\n")
            for first in range(0, len(paragraphs), 50):
                yield f"{language}/reference/{first:05}.txt", "\n\n".join(paragraphs[first : first + 50])
    for path in sorted(SHARE.glob("man/zh_CN/man*/*.gz")):
        if not path.is_symlink():
            page = gzip.decompress(path.read_bytes()).decode(errors="ignore")
            page = re.sub(r"(?m)^[.'].*$", "", re.sub(r"(?m)^\.[BI]R? +", "", page))  # troff's requests
            yield f"zh/manuals/{path.stem}.txt", re.sub(r"\\f[A-Z]|\\&|\\(?=-)", "", page)


def gather(folder: Path) -> None:
    for name, text in documents():
        if text.strip():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8")
    for language in "en", "zh":
        if not (sizes := [path.stat().st_size for path in (folder / language).rglob("*.txt")]):
            raise SystemExit(f"no {language} text was found: install the packages that --help names")
        print(f"{folder / language}: {len(sizes):,} files, {sum(sizes) / 1e6:.1f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    gather(parser.parse_args().out)
