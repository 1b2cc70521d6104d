"""The texts to read, from a corpus or from a file, and the prepared sets that take their pairs."""

import functools
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from tunebook.audio.clip import Clip
from tunebook.audio.corpora import Corpus
from tunebook.errors import UserError, first_few
from tunebook.models.cosyvoice3.config.data import SpeechDataConfig
from tunebook.models.cosyvoice3.config.pairs import PairsSettings
from tunebook.models.cosyvoice3.data.pipeline import prepare_dataset
from tunebook.models.cosyvoice3.data.report import build_report, summarize
from tunebook.models.cosyvoice3.data.sources import open_source, open_sources
from tunebook.models.cosyvoice3.data.spelling import source_language, spell
from tunebook.models.cosyvoice3.data.splits import LoadedSplits
from tunebook.models.cosyvoice3.data.store import PAIR_SCHEMA, model_digests
from tunebook.models.cosyvoice3.data.transcripts import check_prompt_settings, own_instruction, prompt_for
from tunebook.models.cosyvoice3.evaluation.examples import EvalExample, corpus_examples, has_words
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.inference.synthesizer import Synthesizer
from tunebook.models.cosyvoice3.inference.text_file import read_lines
from tunebook.models.cosyvoice3.inference.voices import Voice
from tunebook.models.cosyvoice3.locate import stored_language
from tunebook.models.cosyvoice3.modeling.loading import flow_config
from tunebook.models.cosyvoice3.modeling.tokenizer import load_tokenizer
from tunebook.models.cosyvoice3.preference.candidates import NO_GOOD, Choice
from tunebook.models.cosyvoice3.preference.readings import Script
from tunebook.utils.console import log_info, warn

_FILE_SOURCE = "texts"


class CorpusTexts:
    """A corpus's transcripts, each read in its clip's own voice. The sets keep every clip, so they are split and judged
    as the corpus is."""

    def __init__(self, settings: PairsSettings, folder: ModelFolder) -> None:
        self._sources = open_sources(settings.data, folder)
        log_info(summarize(build_report(self._sources), settings.data))
        self.texts: list[Script] = []
        no_speaker = [0.0] * flow_config(folder).speaker_size
        for source in self._sources:
            vectors = source.prepared.speaker_vectors()
            for example in corpus_examples(
                [source], _rows_outside_test, settings.max_texts or sys.maxsize, prompted=False
            ):
                [row] = source.clips.slice(example.row, 1).to_pylist()
                voice = Voice(speaker=torch.tensor(vectors[example.row].as_py() or no_speaker))
                ids = row["instruct_tokens"], row["text_tokens"]
                self.texts.append(Script(example, *ids, row["speaker"], voice, row["seconds"]))
        if not self.texts:
            raise UserError("no transcript in --data.path has a word to read")

    def with_pairs(self, choices: Sequence[Choice]) -> list[LoadedSplits]:
        made = {
            (text.example.source, text.example.row): choice for text, choice in zip(self.texts, choices, strict=True)
        }
        return [_attach_pairs(s, [made.get((s.name, row)) for row in range(len(s.clips))]) for s in self._sources]


class FileTexts:
    """A file's texts, all read in one stored voice. In the set, a text's best good reading takes the place of a
    recording, so any preset can train on it."""

    def __init__(self, settings: PairsSettings, folder: ModelFolder) -> None:
        data = replace(settings.data, min_seconds=0, max_seconds=3600)  # those limits are for recordings
        self._path, self._data, self._folder = Path(settings.text_file or "").expanduser(), data, folder
        voice = Synthesizer(folder, device="cpu").voice(settings.voice)
        found = _read_file(self._path, _FILE_SOURCE, data, folder, voice)
        self.texts, self._clips = map(list, zip(*found[: settings.max_texts], strict=True))
        self._vector = np.asarray(voice.speaker).tolist()

    def with_pairs(self, choices: Sequence[Choice]) -> list[LoadedSplits]:
        clips = (
            replace(clip, problem=NO_GOOD)
            if choice.best is None
            else replace(clip, speech_tokens=choice.candidates[choice.best].tokens, embedding=self._vector)
            for clip, choice in zip(self._clips, choices, strict=True)
        )
        path, corpus = str(self._path), Corpus("text file", clips, [self._path])
        found = prepare_dataset(path, self._data, self._folder, model_digests(self._folder), corpus=corpus)
        return [_attach_pairs(open_source(_FILE_SOURCE, path, found, self._data, self._folder), choices)]


def file_scripts(path: Path, source: str, data: SpeechDataConfig, folder: ModelFolder, voice: Voice) -> list[Script]:
    """Read a file's texts for one stored voice, each text once."""
    return [script for script, _ in _read_file(path, source, data, folder, voice)]


def corpus_scripts(
    corpus: LoadedSplits, source: str, rows: np.ndarray, folder: ModelFolder, voice: Voice
) -> list[Script]:
    """Take the transcripts of these rows for one stored voice, each text once. No audio is opened."""
    columns = "id", "text", "text_hash", "instruct", "speaker", "text_tokens"
    config, tokenizer = corpus.config, load_tokenizer(folder)
    usual = None if config.instruct or config.speaker_template else voice.instruction(tokenizer)
    encode_prompt = functools.cache(tokenizer.encode)
    found: dict[tuple[str, int], Script] = {}
    for row in corpus.clips.select(columns).take(rows).to_pylist():
        if has_words(row["text"]):
            prompt = prompt_for(config, row["instruct"] or usual, row["speaker"])
            known = {"id": row["id"], "source": source, "text": row["text"], "instruction": prompt}
            example = EvalExample(**known, prompt=None, real=None, language=corpus.language)
            script = Script(example, encode_prompt(prompt), row["text_tokens"], "", voice)
            found.setdefault((prompt, row["text_hash"]), script)
    return list(found.values())


def _read_file(
    path: Path, source: str, data: SpeechDataConfig, folder: ModelFolder, voice: Voice
) -> list[tuple[Script, Clip]]:
    check_prompt_settings(data)
    lines, tokenizer = read_lines(path, data.encoding), load_tokenizer(folder)
    usual = None if data.instruct else voice.instruction(tokenizer) or None
    encode_prompt = functools.cache(tokenizer.encode)

    expected = voice.language or stored_language(folder.root)
    language = source_language(pa.chunked_array([[line.text for line in lines]], pa.string()), data, expected)

    found: dict[tuple[str, str], tuple[Script, Clip]] = {}
    wordless = []
    for line in lines:
        try:
            instruct, words = own_instruction(line.text, line.instruct)
        except UserError as error:
            raise UserError(f"{line.origin}: {error}") from error
        prompt = prompt_for(data, instruct := instruct or usual)
        ids = tokenizer.encode(spell(words, language, is_given=bool(data.language)))
        if len(ids) > data.max_text_tokens:
            limit = f"--data.max-text-tokens is {data.max_text_tokens}"
            raise UserError(f"{line.origin} has {len(ids):,} tokens, and {limit}: divide it")
        if not has_words(words):
            wordless.append(line.origin)
            continue
        example = EvalExample(
            id=line.name, source=source, text=words, instruction=prompt, prompt=None, real=None, language=language
        )
        clip = Clip(id=line.name, origin=line.origin, audio=None, text=words, instruct=instruct, language=language)
        found.setdefault((prompt, words), (Script(example, encode_prompt(prompt), ids, "", voice), clip))
    if not found:
        raise UserError(f"no text in {path} has a word to read")
    if wordless:
        warn(f"{len(wordless):,} texts have no word to read, and are left out: {first_few(wordless)}")
    if repeats := len(lines) - len(wordless) - len(found):
        log_info(f"{repeats:,} texts repeat an earlier one, and are left out")
    return list(found.values())


def _rows_outside_test(source: LoadedSplits) -> np.ndarray:
    return np.union1d(source.selection.train, source.selection.validation)


def _attach_pairs(source: LoadedSplits, choices: Sequence[Choice | None]) -> LoadedSplits:
    rows: list[dict[str, Any]] = [choice.columns() if choice else {} for choice in choices]
    return replace(source, prepared=replace(source.prepared, new_pairs=pa.Table.from_pylist(rows, PAIR_SCHEMA)))
