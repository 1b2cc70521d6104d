"""The model without weights and the corpus without tokens, from which a dry run estimates memory and time."""

import contextlib
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tunebook.audio import decode
from tunebook.audio.corpora import read_corpus
from tunebook.audio.formats import AudioError
from tunebook.data.samples import Samples, TrainingData
from tunebook.errors import UserError
from tunebook.models.cosyvoice3 import demo
from tunebook.models.cosyvoice3.config.data import SpeechDataConfig
from tunebook.models.cosyvoice3.config.presets import CosyVoice3Config
from tunebook.models.cosyvoice3.data import splits, store
from tunebook.models.cosyvoice3.data.pair_dataset import pair_sample, reading_lengths
from tunebook.models.cosyvoice3.data.sources import settings_for
from tunebook.models.cosyvoice3.data.store import TOKENS_PER_SECOND
from tunebook.models.cosyvoice3.data.transcripts import prompt_for
from tunebook.models.cosyvoice3.evaluation.examples import EvalExample
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.locate import open_folder
from tunebook.models.cosyvoice3.modeling import flow
from tunebook.models.cosyvoice3.modeling.loading import empty_flow, empty_model
from tunebook.models.cosyvoice3.modeling.parallelize import adapt_model
from tunebook.models.cosyvoice3.modeling.sequence import Layout
from tunebook.models.cosyvoice3.modeling.tokenizer import load_tokenizer
from tunebook.models.cosyvoice3.preference.groups import GroupSamples
from tunebook.models.cosyvoice3.preference.grpo_data import is_text_file, read_text_file, reading_voice
from tunebook.models.cosyvoice3.preference.readings import Script
from tunebook.training.context import Run, Sketch
from tunebook.training.lora import add_lora

_TEXT_TOKENS_PER_SECOND = 3.5
_OPENED_CLIPS = 2000
"""Of a larger corpus, this many stand for all."""
_GRPO_FACT = (
    "These figures are for the update alone, with readings of the greatest length. Each rank also holds a second LM, "
    "the flow and Whisper, and reading takes most of a step's time."
)
_ASSUMED_SECONDS = np.linspace(2, 15, 4096)


@dataclass(frozen=True)
class _Sizes:
    """The seconds and the text token counts of a source's training clips, and the ids among those tokens."""

    seconds: np.ndarray
    text: np.ndarray
    ids: np.ndarray


@dataclass(frozen=True)
class _DummySamples:
    sizes: _Sizes
    instruct: list[int]
    layout: Layout
    speaker_size: int | None
    """Set for the flow."""
    paired: bool = False
    """Each stands for a pair of readings, both as long as the clip."""

    @property
    def seconds(self) -> np.ndarray:
        return self.sizes.seconds

    @property
    def lengths(self) -> np.ndarray:
        speech = np.ceil(self.seconds * TOKENS_PER_SECOND).astype(np.int64)
        return speech if self.speaker_size else (speech + self.sizes.text + len(self.instruct) + 2) * (1 + self.paired)

    def name(self, index: int) -> str:
        return f"a clip of {self.seconds[index]:.1f} s"

    def text_ids(self) -> np.ndarray:
        return np.union1d(self.sizes.ids, self.instruct)

    def build(self, index: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        speech = np.zeros(math.ceil(self.seconds[index] * TOKENS_PER_SECOND), np.int64)
        if not self.speaker_size:
            text = rng.choice(self.sizes.ids, self.sizes.text[index])
            one, other = (self.layout.build(self.instruct, text, speech + token) for token in range(2))
            return pair_sample(one, other, np.zeros(2)) if self.paired else one
        mel, speaker = np.zeros((flow.FRAMES_PER_TOKEN * len(speech), flow.MEL_BINS)), np.ones(self.speaker_size)
        draws: dict[str, Any] = {"time": 0.5, "known_frames": 0, "conditioned": True, "chunked": rng.random() < 0.5}
        return flow.flow_sample(speech, mel, speaker, noise=mel, **draws)


def build_sketch(run: Run[CosyVoice3Config], assumed: np.ndarray = _ASSUMED_SECONDS) -> Sketch:
    """Build the model on the meta device, and dummy data of the sizes that a prepared set or a corpus's headers give.
    Nothing is decoded or downloaded. Any other source is `assumed` to have training clips of these lengths."""
    config = run.config
    folder, is_flow = open_folder(config.model.path, "inspect"), config.model.train_module == "flow"
    model = empty_flow(folder, config.flow.dropout) if is_flow else empty_model(folder, config.loss.label_smoothing)
    tokenizer, layout = load_tokenizer(folder), Layout(folder.speech_token_size)
    instruct, speaker_size = tokenizer.encode(prompt_for(config.data)), model.config.speaker_size if is_flow else None

    train: dict[str, Samples] = {}
    unread = []
    for number, path in enumerate(config.data.path):
        if config.grpo.enabled and is_text_file(path):
            scripts = read_text_file("", path, config.data, folder, reading_voice(config, folder)).train
            train[str(number)] = GroupSamples(scripts, (), layout, config.grpo)
            continue
        if (sizes := _read_sizes(path, config.data, folder, tokenizer, config.dpo.enabled)) is None:
            unread.append(path)
            text = np.ceil(assumed * _TEXT_TOKENS_PER_SECOND).astype(np.int64)
            sizes = _Sizes(assumed, text, np.arange(tokenizer.vocab_size // 10))
        if config.grpo.enabled:
            example = EvalExample(id="a text", source="", text="", prompt=None, real=None)
            voice, ids = reading_voice(config, folder), sizes.ids.tolist()
            scripts = [Script(example, instruct, ids[:count], "", voice) for count in sizes.text]
            train[str(number)] = GroupSamples(scripts, (), layout, config.grpo)
        else:
            train[str(number)] = _DummySamples(sizes, instruct, layout, speaker_size, config.dpo.enabled)
    data = TrainingData(train=train, fingerprint="", report={})
    model = add_lora(adapt_model(model, run, data), config.lora, config.lora.also_train)
    assumption = f"clips of 2 to 15 s in {', '.join(unread)}; after `tunebook cosyvoice3 prepare` their sizes are known"
    return Sketch(model, data, assumption if unread else "", [_GRPO_FACT] * config.grpo.enabled)


def _read_sizes(
    path: str, config: SpeechDataConfig, folder: ModelFolder, tokenizer: Any, paired: bool
) -> _Sizes | None:
    """Measure a source. Return None for a set on the hub, for raw recordings, and for what a real run will refuse."""
    source = Path(demo.data_location(path)).expanduser()
    root = store.prepared_root(str(source))
    with contextlib.suppress(UserError):
        if source.exists():
            sizes = _sizes_of_set(root, config, folder, paired) if root else _sizes_of_corpus(source, config, tokenizer)
            return sizes if len(sizes.seconds) else None
    return None


def _sizes_of_set(root: Path, config: SpeechDataConfig, folder: ModelFolder, paired: bool) -> _Sizes:
    parts = []
    for member in store.member_sets(root):
        prepared = store.open_set(member, folder, digests={})
        clips, settings = prepared.clips, settings_for(config, prepared)
        rows, tokens = splits.select(clips, settings).train, splits.speech_lengths(clips, settings)
        if paired and (pairs := prepared.pairs()) is not None:
            chosen, rejected = reading_lengths(pairs, tokens).T
            rows, tokens = rows[rejected[rows] > 0], (chosen + rejected) / 2
        seconds = tokens[rows] / TOKENS_PER_SECOND
        ids = np.unique(store.ragged(clips["text_tokens"])[0])
        parts.append((seconds, store.lengths(clips, "text_tokens")[rows], ids))
    return _Sizes(*map(np.concatenate, zip(*parts, strict=True)))


def _sizes_of_corpus(source: Path, config: SpeechDataConfig, tokenizer: Any) -> _Sizes:
    clips = read_corpus(str(source), config, transcribe=False).clips
    usable = [(clip.audio, clip.text) for clip in clips if clip.audio and not clip.problem and clip.text.strip()]
    opened = usable[:: math.ceil(len(usable) / _OPENED_CLIPS) or 1]
    seconds, texts = [], []
    for audio, text in opened:
        with contextlib.suppress(AudioError, UnicodeError):
            length, ids = decode.probe(audio)[0], tokenizer.encode(text.encode().decode())
            if config.min_seconds <= length <= config.max_seconds:
                seconds.append(length)
                texts.append(ids)
    kept = round(len(seconds) * len(usable) / max(1, len(opened)))
    shares = config.validation_fraction, config.test_share
    count = kept - sum(min(round(share * kept), config.max_validation_clips) for share in shares)
    lengths, counts = (np.resize(values, max(0, count)) for values in (seconds, [len(ids) for ids in texts]))
    return _Sizes(lengths, counts, np.unique([token for ids in texts for token in ids]))
