"""The texts of a GRPO run: read from each `--data.path`, split, and handed to the Trainer with its rollouts."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from tunebook.audio.corpora import detect, metadata
from tunebook.audio.corpora.locate import is_audio_name
from tunebook.data.cache import hash_key
from tunebook.data.sampler import check_budget
from tunebook.data.samples import TrainingData
from tunebook.data.seen import is_seen, write_seen
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.config.data import TEXT_FILE_FIELDS, SpeechDataConfig
from tunebook.models.cosyvoice3.config.presets import CosyVoice3Config
from tunebook.models.cosyvoice3.data import report
from tunebook.models.cosyvoice3.data.held_out import seen_by_model
from tunebook.models.cosyvoice3.data.sources import open_sources, unique_name
from tunebook.models.cosyvoice3.data.transcripts import hash_words
from tunebook.models.cosyvoice3.evaluation.scorer import SpeechScorer
from tunebook.models.cosyvoice3.evaluation.text_run import held_out_texts
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.inference.synthesizer import Synthesizer
from tunebook.models.cosyvoice3.inference.voices import Voice
from tunebook.models.cosyvoice3.modeling.sequence import Layout
from tunebook.models.cosyvoice3.preference.groups import GroupSamples
from tunebook.models.cosyvoice3.preference.readings import Script
from tunebook.models.cosyvoice3.preference.rewards import Reward, intelligibility
from tunebook.models.cosyvoice3.preference.rollouts import Rollouts
from tunebook.models.cosyvoice3.preference.texts import corpus_scripts, file_scripts
from tunebook.training.context import Run
from tunebook.utils.console import log_info

_SPLITS = "train", "validation", "test"
_SPLITTING = "path", "weights", "validation_fraction", "test_fraction", "max_validation_clips"


@dataclass(frozen=True)
class TextSource:
    name: str
    path: str
    train: list[Script]
    validation: list[Script]
    test: list[Script]


def load_texts(run: Run[CosyVoice3Config], folder: ModelFolder, reward: Reward = intelligibility) -> TrainingData:
    """Read the texts for `--preset grpo`. `reward` takes a `Reading`, and returns a number from 0 to 1."""
    config, voice = run.config, reading_voice(run.config, folder)
    sources = _kept_apart(_read_sources(config, folder, voice), folder)
    trained = _hashes(script for source in sources for script in (*source.train, *source.validation))
    run.deferred_writes.append(lambda: write_seen(run.output_dir, [trained]))
    for source in sources:
        counts = len(source.train), len(source.validation), len(source.test)
        log_info("{}: {:,} texts to train, {:,} to validate, {:,} to test".format(source.name, *counts))

    scorer = _reward_scorer(run)

    def samples(scripts: list[Script]) -> GroupSamples:
        languages = scorer.languages([script.example for script in scripts])
        return GroupSamples(scripts, languages, Layout(folder.speech_token_size), config.grpo)

    train = {source.name: samples(source.train) for source in sources}
    for part in train.values():
        check_budget(part, config.training)
    tokens = [[[(s.instruct_ids, s.text_ids) for s in part] for part in (x.train, x.validation)] for x in sources]
    return TrainingData(
        train=train,
        validation={source.name: samples(source.validation) for source in sources if source.validation},
        fingerprint=hash_key(tokens, voice.speaker.tolist()),
        report=_describe(sources),
        rollouts=Rollouts(run, folder, scorer, reward),
    )


def reading_voice(config: CosyVoice3Config, folder: ModelFolder) -> Voice:
    try:
        return Synthesizer(folder, device="cpu").voice(config.grpo.voice)
    except UserError as error:
        raise UserError(str(error).replace("--voice", "--grpo.voice").partition(": give a clip")[0]) from error


def is_text_file(path: str) -> bool:
    """Tell lines or a table, such as a corpus's metadata.csv, from a recording, shards or a Kaldi file."""
    file = Path(path).expanduser()
    return file.is_file() and not is_audio_name(file.name) and detect.for_file(file).read is metadata.read


def check_settings(config: SpeechDataConfig) -> None:
    """Refuse the settings for recordings, if every source is a file of texts."""
    if all(map(is_text_file, config.path)):
        names = (field.name for field in fields(config) if field.name not in (*TEXT_FILE_FIELDS, *_SPLITTING))
        if unused := config.without_effect("data", *names, reason="on a file of texts"):
            raise UserError("; ".join(unused))


def read_text_file(name: str, path: str, config: SpeechDataConfig, folder: ModelFolder, voice: Voice) -> TextSource:
    """Split a file's texts as a corpus is: those whose words hash lowest validate, and the highest test."""
    scripts = file_scripts(Path(path).expanduser(), name, config, folder, voice)
    order = np.argsort(_hashes(scripts), kind="stable")
    validation, test = (
        min(max(round(share * len(scripts)), bool(share)), config.max_validation_clips)
        for share in (config.validation_fraction, config.test_share)
    )
    if validation + test >= len(scripts):
        raise UserError(f"{path} has {len(scripts)} texts, which leaves none to train on: give some hundreds")
    held, train, judged = np.split(order, [validation, len(scripts) - test])
    return TextSource(name, path, *([scripts[n] for n in part] for part in (np.sort(train), held, judged)))


def _read_sources(config: CosyVoice3Config, folder: ModelFolder, voice: Voice) -> list[TextSource]:
    sources, names = [], set[str]()
    for path in config.data.path:
        if is_text_file(path):
            sources.append(read_text_file(unique_name(path, names), path, config.data, folder, voice))
            continue
        corpora = open_sources(replace(config.data, path=(path,), weights=config.data.weights[:1]), folder)
        log_info(report.summarize(report.build_report(corpora), config.data))
        for corpus in corpora:
            name = unique_name(corpus.name, names)
            rows = (getattr(corpus.selection, split) for split in _SPLITS)
            parts = (corpus_scripts(corpus, name, part, folder, voice) for part in rows)
            sources.append(TextSource(name, path, *parts))
    return sources


def _kept_apart(sources: Sequence[TextSource], folder: ModelFolder) -> list[TextSource]:
    """Train on no words that any source holds out, and test on none that validate or that the base has seen."""
    validated, tested = (_hashes(s for x in sources for s in getattr(x, split)) for split in _SPLITS[1:])
    seen = [validated, *seen_by_model(folder, []).hashes]
    kept = [replace(x, train=_unseen(x.train, [validated, tested]), test=_unseen(x.test, seen)) for x in sources]
    if empty := [source.path for source in kept if not source.train]:
        raise UserError(f"{empty[0]} has no text to train on, apart from those that are held out")
    if lost := len(tested) - sum(len(source.test) for source in kept):
        log_info(f"{lost:,} test texts are left out, as they validate too, or the base has seen them")
    return kept


def _reward_scorer(run: Run[CosyVoice3Config]) -> SpeechScorer:
    scoring, own = run.config.evaluation.following(run.config.data), run.config.grpo.whisper_model
    try:
        return SpeechScorer(replace(scoring, whisper_model=own or scoring.whisper_model), run.device)
    except UserError as error:
        raise UserError(str(error).replace("--evaluation.whisper", "--grpo.whisper", bool(own))) from error


def _hashes(scripts: Iterable[Script]) -> np.ndarray:
    return np.array([hash_words(script.example.text) for script in scripts], np.uint64)


def _unseen(scripts: Sequence[Script], seen: Sequence[np.ndarray]) -> list[Script]:
    return [script for script, is_known in zip(scripts, is_seen(_hashes(scripts), seen), strict=True) if not is_known]


def _describe(sources: Sequence[TextSource]) -> Mapping[str, Any]:
    """Build the content of data_report.json."""
    counts = [{split: len(getattr(source, split)) for split in _SPLITS} for source in sources]
    return {
        "format": report.FORMAT,
        **{split: sum(own[split] for own in counts) for split in _SPLITS},
        "sources": [
            {"name": source.name, "path": source.path, **own}
            | held_out_texts(*([script.example for script in part] for part in (source.validation, source.test)))
            for source, own in zip(sources, counts, strict=True)
        ],
    }
