"""Text sources as a recipe's training data, split so that no held-out text is trained on."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tunebook.config.launcher import Ranks
from tunebook.config.sections import TrainingConfig
from tunebook.data.cache import hash_key
from tunebook.data.sampler import check_budget
from tunebook.data.samples import TrainingData
from tunebook.data.seen import find_hashes
from tunebook.errors import UserError
from tunebook.text import tok1
from tunebook.text.config import Preparation, TextDataConfig
from tunebook.text.prepare.folder import MANIFEST, SAMPLES, SCRATCH, TOKENIZER, find_manifest, summarize
from tunebook.text.prepare.listing import check_corpus
from tunebook.text.prepare.pipeline import prepare, train_tokenizer
from tunebook.text.tokenizers import CHARACTERS, TextTokenizer, open_tokenizer, size_to_train
from tunebook.utils import files
from tunebook.utils.console import log_info, warn

_UNITS = {tok1.DOCUMENT: "document", tok1.TEXT: "text", tok1.WINDOW: "sample"}
_DRAWS = 200_000


class Split(NamedTuple):
    """Sample numbers of one source, in order."""

    held: np.ndarray
    copies: np.ndarray = np.empty(0, np.int64)
    """Those that equal a held-out sample of any source, and so are not trained on either."""


@dataclass(frozen=True, eq=False)
class TextSamples:
    """The samples of a file that have these `numbers`, or with `others`, all that do not."""

    file: tok1.Reader
    numbers: np.ndarray
    others: bool

    @cached_property
    def lengths(self) -> np.ndarray:
        lengths = np.delete(self.file.lengths, self.numbers) if self.others else self.file.lengths[self.numbers]
        lengths -= 1  # the last token is only a target
        return lengths

    @property
    def seconds(self) -> np.ndarray:
        return np.broadcast_to(np.float32(0), self.lengths.shape)

    @property
    def hashes(self) -> np.ndarray:
        return np.delete(self.file.hashes, self.numbers) if self.others else self.file.hashes[self.numbers]

    def name(self, index: int) -> str:
        return f"sample {self._number(index) + 1:,} of {self.file.path}"

    def tokens(self, index: int) -> np.ndarray:
        return self.file[self._number(index)]

    def build(self, index: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        ids = self.tokens(index)
        return {"input_ids": ids[:-1], "labels": ids[1:]}

    def _number(self, index: int) -> int:
        return index + int(self._kept_before.searchsorted(index, "right")) if self.others else int(self.numbers[index])

    @cached_property
    def _kept_before(self) -> np.ndarray:
        return self.numbers - np.arange(len(self.numbers))


def check_paths(config: TextDataConfig) -> None:
    """Check quickly that every source is there, and that no setting is for a corpus when none is given."""
    paths = _paths(config)
    if len({path.resolve() for path in paths}) < len(paths):
        raise UserError("--data.path names a source twice; --data.weights gives one a larger share")
    if all([_tok1_file(path) for path in paths]):  # noqa: C419 (each path is checked on the way)
        reason = "on data that is already tokenised"
        if found := config.without_effect("data", "workers", "prepared_dir", reason=reason):
            raise UserError(found[0])


def choose_tokenizer(config: TextDataConfig, default: str = "bpe") -> TextTokenizer:
    """Open the tokenizer that the settings name, or `default`. A prepared source's own wins over training one."""
    name, paths = config.tokenizer or default, _paths(config)
    tokenised = [file for path in paths if (file := _tok1_file(path))]
    if size := size_to_train(name):
        if own := [file.parent / TOKENIZER for file in tokenised if _has_manifest(file)]:
            tokenizer = open_tokenizer(str(own[0]))
            if config.tokenizer and ":" in name and tokenizer.vocab_size > size:
                raise UserError(f"the tokenizer is to be {name}, but {own[0]} has {tokenizer.vocab_size} tokens")
            return tokenizer
        if tokenised:
            raise UserError(f"{tokenised[0]} holds only ids: name the tokenizer that made it with --data.tokenizer")
        _let_first_rank_lead()
        return train_tokenizer(name, paths, config)
    tokenizer = open_tokenizer(name)
    foreign = [file for file in tokenised if not _has_manifest(file)]
    if (
        tokenizer.declared_size
        and foreign
        and not name.startswith(CHARACTERS)
        and _is_character_level(foreign[0], tokenizer)
    ):
        log_info(f"{foreign[0]} has one id per character, so the merges of {name} are left out")
        return open_tokenizer(CHARACTERS + name)
    return tokenizer


def load_text_data(
    config: TextDataConfig,
    tokenizer: TextTokenizer,
    training: TrainingConfig,
    max_positions: int | None = None,
    resumed: str | None = None,
) -> TrainingData:
    """Prepare the corpora that need it, and split them. Every rank calls this.

    `max_positions` is the model's limit, if it has one. `resumed` is the data's fingerprint in the run's checkpoint.
    """
    check_paths(config)
    paths = _paths(config)
    if max_positions and config.max_seq_len - 1 > max_positions and not all(map(_tok1_file, paths)):
        raise UserError(f"--data.max-seq-len is {config.max_seq_len}, but the model has {max_positions} positions")
    readers, reports, drawn, units = [], [], [], []
    for path in paths:
        file, report = _open_source(path, config, tokenizer)
        if max_positions and (longest := int(file.lengths.max(initial=0))) - 1 > max_positions:
            raise UserError(f"{file.path} has samples of {longest} tokens, but the model has {max_positions} positions")
        held, unit = hold_out(file.opens, config.validation_fraction, config.validation_limit)
        readers.append(file)
        reports.append(report)
        drawn.append(held[file.lengths[held] >= 2])
        units.append(unit)
    splits = [Split(held) for held in drawn]
    # A run that began with the copies in training goes on so, and its verdict leaves out what they leak.
    if any(map(len, drawn)) and _fingerprint(readers, splits) != resumed:
        splits = _without_leaks([file.hashes for file in readers], drawn)

    train, validation, sources = {}, {}, []
    for name, path, file, report, (held, copies), unit in zip(
        _source_names(paths), paths, readers, reports, splits, units, strict=True
    ):
        short, label = np.flatnonzero(file.lengths < 2), f"  {name}: " if len(paths) > 1 else "  "
        train[name] = TextSamples(file, np.unique(np.concatenate([held, copies, short])), others=True)
        if not len(train[name].lengths):
            raise UserError(f"{file.path} has no samples of two tokens or more to train on")
        check_budget(train[name], training)
        if len(held):
            validation[name] = TextSamples(file, held, others=False)
            check_budget(validation[name], training)
            log_info(f"{label}{len(held):,} samples are held out" + ("" if unit == "sample" else f", as whole {unit}s"))
        for reason, numbers, why in (
            ("too_short", short, "shorter than two tokens"),
            ("held_out_copy", copies, "copies of held-out ones"),
        ):
            if len(numbers):
                log_info(f"{label}{len(numbers):,} sample(s) left out as {why}")
                report["dropped"][reason] = [f"sample {number + 1}" for number in numbers[:1000].tolist()]
        counts = {"train": len(train[name].lengths), "validation": len(held)}
        counts = {"kept": sum(counts.values()), **counts}
        sources.append({"name": name, "path": str(path), **report, **counts, "split_by": unit})
    if config.validation_fraction and not validation:
        warn("there are too few samples to hold any out, so this run has no validation")
    dropped: dict[str, list[str]] = {}
    for source in sources:
        for reason, names in source["dropped"].items():
            dropped.setdefault(reason, []).extend(f"{source['name']}/{n}" if len(sources) > 1 else n for n in names)
    totals = {key: sum(source[key] for source in sources) for key in ("kept", "train", "validation", "tokens")}
    return TrainingData(
        train=train,
        validation=validation,
        fingerprint=_fingerprint(readers, splits),
        report={**totals, "dropped": dropped, "vocab_size": tokenizer.vocab_size, "sources": sources},
    )


def _fingerprint(readers: list[tok1.Reader], splits: list[Split]) -> str:
    return hash_key(
        [
            hash_key(file.checksum, len(file), held.tobytes(), *[copies.tobytes()] * bool(len(copies)))
            for file, (held, copies) in zip(readers, splits, strict=True)
        ]
    )


def _paths(config: TextDataConfig) -> list[Path]:
    return [Path(name).expanduser() for name in config.path]


def _source_names(paths: list[Path]) -> list[str]:
    names = [path.resolve().stem or "text" for path in paths]
    while len(set(names)) < len(names):  # a numbered name may be a third source's own
        names = [name if names.count(name) == 1 else f"{name}-{number}" for number, name in enumerate(names, 1)]
    return names


def _tok1_file(path: Path) -> Path | None:
    """Find the TOK1 file of a source that is tokenised already. Return None for a corpus."""
    if (path / SAMPLES).is_file():
        return path / SAMPLES
    if (path / SCRATCH).exists() or (path / MANIFEST).exists():
        raise UserError(f"{path} is only partly prepared. Run the command that began it again, to finish it.")
    try:
        if path.is_file():
            with path.open("rb") as file:
                if path.suffix.lower() == ".tok1" or file.read(6) == tok1.MAGIC + b"\1\0":
                    return path
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    check_corpus(path)
    return None


def _has_manifest(file: Path) -> bool:
    return file.name == SAMPLES and (file.parent / MANIFEST).is_file()


def _let_first_rank_lead() -> None:
    """Delay the other ranks: whoever takes the lock does the work, and only the first rank shows progress."""
    if Ranks.from_environment().rank:
        time.sleep(0.2)


def _open_source(path: Path, config: TextDataConfig, tokenizer: TextTokenizer) -> tuple[tok1.Reader, dict[str, Any]]:
    if not (location := _tok1_file(path)):
        root = Path(config.prepared_dir).expanduser() if config.prepared_dir else files.cache_root() / "text"
        key = hash_key(str(path.resolve()), config.sample_settings(), tokenizer.fingerprint)
        location = root / f"{path.resolve().stem[:40]}-{key[:16]}" / SAMPLES
        _let_first_rank_lead()
        prepare(path, location.parent, tokenizer, config, "--data.")
    file = tok1.Reader(location)
    manifest = find_manifest(location.parent) if _has_manifest(location) else None
    if manifest and manifest.checksum == file.checksum:
        if manifest.tokenizer != tokenizer.fingerprint:
            raise UserError(
                f"{path} was prepared with another tokenizer than this run's. Use {location.parent / TOKENIZER}, "
                "or prepare the corpus again."
            )
        _check_settings(config, manifest.settings, file)
        log_info(summarize(manifest.report, location.parent, "--data."))
        return file, manifest.report
    backend = tokenizer.backend
    sizes = tokenizer.vocab_size, tokenizer.declared_size, backend.get_vocab_size(with_added_tokens=False)
    # A vocabulary with gaps in its ids may have been counted by its entries.
    entries = sum(not token.startswith("<unused ") for token in backend.get_vocab())
    plausible = file.vocab_size in sizes or (tokenizer.declared_size and file.vocab_size == entries)
    if not plausible or file.top_id >= tokenizer.vocab_size:
        raise UserError(
            f"{location} was made with a vocabulary of {file.vocab_size:,} (its ids reach {file.top_id:,}), "
            f"but this run's tokenizer has {tokenizer.vocab_size:,}"
        )
    _check_settings(config, {"max_seq_len": file.max_seq_len}, file)
    tokens = int(file.lengths.sum(dtype=np.int64))
    log_info(f"{location}: {len(file):,} samples, {tokens:,} tokens")
    return file, {"tokens": tokens, "dropped": {}}


def _check_settings(config: TextDataConfig, used: dict[str, Any], file: tok1.Reader) -> None:
    """Refuse a chosen setting that tokenised data does not meet, as such data is taken as it is."""
    defaults, given = Preparation().sample_settings(), config.sample_settings()
    met = {
        "max_seq_len": file.max_seq_len <= config.max_seq_len,
        "max_samples": len(file) <= (config.max_samples or len(file)),
    }
    for name, value in given.items():
        if value != used.get(name, defaults[name]) and not config.is_default(name) and not met.get(name):
            raise UserError(
                f"--data.{name.replace('_', '-')} {value} cannot apply to {file.path}, which is already tokenised. "
                "Leave it out, or give the corpus as --data.path."
            )


def _is_character_level(path: Path, tokenizer: TextTokenizer) -> bool:
    """Tell whether the file's first samples hold no token longer than a character."""
    file = tok1.Reader(path)
    ids = {id_ for index in range(min(len(file), 1000)) for id_ in file[index].tolist() if id_ > 3}
    return all(len(tokenizer.backend.id_to_token(id_) or "") <= 1 for id_ in ids)


def hold_out(opens: np.ndarray, fraction: float, limit: int) -> tuple[np.ndarray, str]:
    """Choose the samples to hold out. Return their numbers in order, and the unit that is never on both sides.

    That is the largest unit of which there are enough.
    The choice depends on the data alone, so that runs with different seeds are scored on the same samples.
    """
    count = len(opens)
    wanted = min(max(1, round(fraction * count)), limit, count - 1) if fraction else 0
    if wanted <= 0:
        return np.empty(0, np.int64), "sample"
    draws = np.random.default_rng(0).choice(count, min(count, max(_DRAWS, 4 * wanted)), replace=False)
    for level in tok1.DOCUMENT, tok1.TEXT:
        starts = draws[opens[draws] >= level].tolist()
        # A few long documents still make a split, if a coarser one.
        for most in min(wanted + wanted // 4, count - 1), min(count // 3, 2 * limit):
            chosen: list[int] = []
            for start in starts:
                if len(chosen) < wanted and (size := _extent(opens, start, level, most - len(chosen))):
                    chosen += range(start, start + size)
            if 2 * len(chosen) >= wanted:
                return np.sort(chosen), _UNITS[level]
    return np.sort(draws[:wanted]), _UNITS[tok1.WINDOW]


def _without_leaks(hashes: Sequence[np.ndarray], held: Sequence[np.ndarray]) -> list[Split]:
    """Take the copies of the `held` samples out of training, in all sources.

    A text whose copies would cost too much of the training data, such as a footer, is trained on and not held out.
    """
    held_hashes = [own[numbers] for own, numbers in zip(hashes, held, strict=True)]
    keys, first = np.unique(np.concatenate(held_hashes), return_index=True)
    copies = [np.setdiff1d(find_hashes(keys, own), numbers) for own, numbers in zip(hashes, held, strict=True)]
    copied = [keys.searchsorted(own[numbers]) for own, numbers in zip(hashes, copies, strict=True)]

    costs, count = np.bincount(np.concatenate(copied), minlength=len(keys)).astype(float), sum(map(len, held))
    costs[costs > count] = np.inf
    for own, numbers, which in zip(hashes, held, copied, strict=True):
        if len(numbers) + len(which) == len(own):  # every source keeps something to train on
            costs[which[:1]] = np.inf
    order = np.lexsort([first, costs])
    stays = np.empty(len(keys), bool)
    stays[order] = costs[order].cumsum() <= max(count, sum(map(len, hashes)) // 10)
    return [
        Split(numbers[stays[keys.searchsorted(own)]], others[stays[which]])
        for numbers, own, others, which in zip(held, held_hashes, copies, copied, strict=True)
    ]


def _extent(opens: np.ndarray, start: int, level: int, most: int) -> int:
    """Count the samples in the unit that opens at `start`; 0 if there are more than `most`."""
    later = np.flatnonzero(opens[start + 1 : start + 1 + max(most, 0)] >= level)
    size = int(later[0]) + 1 if len(later) else len(opens) - start
    return size if size <= most else 0
