"""`tunebook RECIPE prepare`: tokenise a corpus once, into a folder that `--data.path` opens."""

from dataclasses import dataclass
from pathlib import Path

from tunebook.config.base import Settings
from tunebook.config.parse import parse_flags
from tunebook.text.config import Preparation
from tunebook.utils.console import log_info


@dataclass(frozen=True, kw_only=True)
class PrepareConfig(Preparation, Settings):
    """Tokenise a corpus into OUTPUT/train.tok1. The same command again resumes, or does nothing if nothing changed."""

    corpus: str = ""
    """A .txt, .md, .json, .jsonl, .csv, .tsv or .xlsx file, or a folder with any number of them at any depth; or a
    `datasets` set."""
    output: str = ""
    """The folder for the result."""

    def problems(self) -> list[str]:
        missing = [f"--{name} is needed" for name in ("corpus", "output") if not getattr(self, name)]
        return missing + self.preparation_problems("")


def main(argv: list[str]) -> None:
    config = parse_flags(PrepareConfig(tokenizer="bpe"), argv, prog="tunebook RECIPE prepare")

    from tunebook.text.prepare import sets
    from tunebook.text.prepare.folder import find_manifest, summarize
    from tunebook.text.prepare.pipeline import check_folders, prepare, train_tokenizer
    from tunebook.text.tokenizers import open_tokenizer, size_to_train

    output, name = Path(config.output).expanduser(), config.tokenizer
    corpus = sets.corpus_of(config.corpus) if sets.is_set(config.corpus) else Path(config.corpus).expanduser()
    check_folders(corpus, output)
    tokenizer = train_tokenizer(name, [corpus], config) if size_to_train(name) else open_tokenizer(name)
    if not prepare(corpus, output, tokenizer, config):
        log_info(f"{output} is up to date")
    if manifest := find_manifest(output):
        log_info(f"{summarize(manifest.report, output, '--')}\nTrain with --data.path {output}")
