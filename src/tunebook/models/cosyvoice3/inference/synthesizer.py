"""From text to speech: the LM, the flow and the vocoder in a chain."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.functional import interpolate

from tunebook.audio.features import MEL_RATE
from tunebook.audio.griffin_lim import griffin_lim
from tunebook.config.base import validate
from tunebook.device.inference import for_inference
from tunebook.device.memory import free_memory
from tunebook.device.runtime import best_device, expect_changing_shapes
from tunebook.errors import UserError, nearest
from tunebook.models.cosyvoice3.config.synthesis import FLOW_STEPS, FlowSteps, synthesis_precision
from tunebook.models.cosyvoice3.constants import SETTINGS, VOCODER_WEIGHTS, VOICES
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.hyperyaml import read_entry
from tunebook.models.cosyvoice3.inference import decoding
from tunebook.models.cosyvoice3.inference.adapters import Adapter, open_adapters
from tunebook.models.cosyvoice3.inference.decoding import Decoded, Decoder, thin_silence
from tunebook.models.cosyvoice3.inference.output import check_file, write_audio
from tunebook.models.cosyvoice3.inference.prompter import Prompter
from tunebook.models.cosyvoice3.inference.sampling import Sampling, folder_sampling
from tunebook.models.cosyvoice3.inference.streaming import PieceRenderer
from tunebook.models.cosyvoice3.inference.voices import AudioSource, Voice, clone_voice, read_voices
from tunebook.models.cosyvoice3.locate import open_folder, stored_language
from tunebook.models.cosyvoice3.modeling.flow import Utterance
from tunebook.models.cosyvoice3.modeling.flow_stream import Past
from tunebook.models.cosyvoice3.modeling.frontend import Frontend
from tunebook.models.cosyvoice3.modeling.loading import flow_config, load_flow, load_model, load_vocoder
from tunebook.utils.console import warn

_ROW_TOKENS = 4096
"""The most tokens, prompts included, that the flow takes at once on an accelerator. A CPU gains nothing by it."""


@dataclass(frozen=True)
class Speech:
    """A spoken text, or a piece of one."""

    wave: np.ndarray
    """float32, mono. Empty if the text yields no speech."""
    rate: int
    segments: list[Decoded]
    """What the LM made of each part of the text."""

    @property
    def seconds(self) -> float:
        return len(self.wave) / self.rate

    @property
    def tokens(self) -> list[int]:
        return [token for segment in self.segments for token in segment.tokens]

    @property
    def hit_limit(self) -> bool:
        """Tell whether the LM had to be stopped: the speech ran away, or is cut off."""
        return any(segment.stop_id is None for segment in self.segments)

    def save(self, path: str | Path) -> None:
        """Write a .wav, .flac, .ogg or .mp3 file that is tagged as synthetic speech."""
        check_file(Path(path), [])
        write_audio(Path(path), self.wave, self.rate)


class Synthesizer:
    """Text to speech with one model. Each network loads on first use. One that is passed in keeps its device, and is
    read anew at each call, as it may be in training."""

    rate = MEL_RATE

    def __init__(
        self,
        folder: ModelFolder,
        lm: Any = None,
        flow: Any = None,
        device: str | torch.device = "auto",
        *,
        precision: str = "auto",
        flow_steps: int = FLOW_STEPS,
        language: str | None = None,
    ) -> None:
        self.folder = folder
        self.device = best_device(device) if device in ("auto", "npu", "cuda", "cpu") else torch.device(device)
        expect_changing_shapes(self.device)
        synthesis_precision(precision, self.device)  # refuses before any network loads
        self._precision, self.flow_steps = precision, validate(flow_steps, FlowSteps, "--flow-steps")
        self._row_tokens = 0 if self.device.type == "cpu" else _ROW_TOKENS
        self._borrowed = lm, flow
        self._ready: dict[str, tuple[Any, Any]] = {}
        self.sampling = folder_sampling(folder)
        self.prompter = Prompter(folder, language)
        self._adapters: dict[str, Adapter] = {}
        if lm is not None:
            self.lm = lm
        if flow is not None:
            self.flow = flow

    @classmethod
    def load(
        cls,
        path: str | Path,
        adapter: str | Path | Sequence[str | Path] | None = None,
        device: str = "auto",
        *,
        precision: str = "auto",
        flow_steps: int = FLOW_STEPS,
        language: str | None = None,
    ) -> "Synthesizer":
        """Open a model as `--model.path` does. `adapter` is the folder of a LoRA adapter, or one for each network."""
        adapters = open_adapters([adapter] if isinstance(adapter, str | Path) else adapter or ())
        if len({item.module for item in adapters}) < len(adapters):
            raise UserError("--adapter takes at most one adapter of the LM and one of the flow")
        folder = open_folder(str(path), "synthesize").with_tags([tag for item in adapters for tag in item.tags])
        synthesizer = cls(folder, device=device, precision=precision, flow_steps=flow_steps, language=language)
        for item in adapters:
            name = "lm" if item.module == "llm" else "flow"
            setattr(synthesizer, name, item.merge_into(getattr(synthesizer, name), str(path)))
            synthesizer._adapters[item.module] = item
            if item.module == "llm":
                synthesizer.prompter.expected_language = stored_language(item.root)
        return synthesizer

    @functools.cached_property
    def lm(self) -> Any:
        return load_model(self.folder).to(self.device).eval()

    @functools.cached_property
    def flow(self) -> Any:
        return load_flow(self.folder).to(self.device)

    @property
    def decoder(self) -> Decoder:
        return self._prepared("lm", Decoder)

    @functools.cached_property
    def vocoder(self) -> Callable[..., torch.Tensor]:
        if (self.folder.root / VOCODER_WEIGHTS).is_file():
            return load_vocoder(self.folder, self.device)
        if read_entry(self.folder.root / SETTINGS, "hift"):  # a model that describes no vocoder is not missing one
            _mention_griffin_lim()
        return griffin_lim

    @functools.cached_property
    def voices(self) -> dict[str, Voice]:
        """Read the voices stored with the model and its adapters.

        As in an export, a trained voice has the LM's instruction, so the flow's adapter never displaces one.
        """
        voices = read_voices(self.folder.root / VOICES)
        added = {module: read_voices(adapter.root / VOICES) for module, adapter in self._adapters.items()}
        trained = {name: voice for name, voice in voices.items() if voice.trained}
        return voices | added.get("flow", {}) | trained | added.get("llm", {})

    def clone(self, audio: AudioSource, text: str = "") -> Voice:
        """Copy the voice in a clip of at most 30 s. With its transcript, the manner of speaking is copied too."""
        return clone_voice(audio, self.prompter.spoken_transcript(text), self._frontend, self.prompter.tokenizer)

    def voice(self, name: str | None = None, reference: bool = False) -> Voice:
        """Get a stored voice: with no name the only one, or an arbitrary one if none is stored.

        For a trained voice the LM is prompted as in training, and only the flow hears the stored clip. With
        `reference`, the LM continues that clip too.
        """
        if name is None and len(self.voices) > 1:
            raise UserError(f"this model has several voices; give --voice and one of: {', '.join(sorted(self.voices))}")
        if name is not None and name not in self.voices:
            advice = nearest(name, self.voices) if self.voices else "It stores none: give a clip with --prompt-audio."
            raise UserError(f"this model has no voice {name}. {advice}")
        arbitrary = Voice(speaker=torch.zeros(self._flow_config.speaker_size))
        voice = next(iter(self.voices.values()), arbitrary) if name is None else self.voices[name]
        if reference and not voice.tokens:
            raise UserError("--reference: no clip is stored with this voice; give one with --prompt-audio")
        if voice.trained and not reference:  # with no transcript, the LM is not given the clip
            return replace(voice, prompt=voice.parts(self.prompter.marker)[0])
        return voice

    def speak(
        self,
        texts: str | Sequence[str],
        voice: Voice | Sequence[Voice],
        *,
        instruct: str | None = None,
        seed: int = 0,
        speed: float = 1.0,
        sampling: Sampling | None = None,
        clean: bool = True,
        batch_size: int = 16,
    ) -> list[Speech]:
        """Speak each text, with a result that does not depend on the others. `voice` is for all, or one for each."""
        _check_speed(speed)
        decoded = self.decode(
            texts, voice, instruct=instruct, seed=seed, sampling=sampling, clean=clean, batch_size=batch_size
        )
        voices = [own for parts, own in zip(decoded, self._per_text(voice, len(decoded)), strict=True) for _ in parts]
        waves = self.render_batch([segment.tokens for parts in decoded for segment in parts], voices, speed=speed)
        silence = np.zeros(0, np.float32)
        return [
            Speech(np.concatenate([silence, *itertools.islice(waves, len(parts))]), self.rate, parts)
            for parts in decoded
        ]

    def decode(
        self,
        texts: str | Sequence[str],
        voice: Voice | Sequence[Voice],
        *,
        instruct: str | None = None,
        seed: int = 0,
        sampling: Sampling | None = None,
        clean: bool = True,
        batch_size: int = 16,
    ) -> list[list[Decoded]]:
        """Decode the speech tokens of each text's segments. This is the first half of `speak`."""
        if batch_size < 1:
            raise UserError(f"--batch-size must be at least 1, not {batch_size}")
        texts, sampling = [texts] if isinstance(texts, str) else texts, sampling or self.sampling
        pairs = zip(texts, self._per_text(voice, len(texts)), strict=True)
        requests = [self.prompter.requests(text, own, instruct, seed, sampling, clean) for text, own in pairs]
        every = list(itertools.chain.from_iterable(requests))
        results = iter(decoding.decode(self.decoder, every, sampling, batch_size) if every else ())
        return [list(itertools.islice(results, len(own))) for own in requests]

    def render(self, tokens: Sequence[int], voice: Voice, *, speed: float = 1.0) -> np.ndarray:
        """Turn one segment's tokens into a wave."""
        return next(self.render_batch([tokens], [voice], speed=speed))

    def render_batch(
        self, tokens: Sequence[Sequence[int]], voices: Sequence[Voice], *, speed: float = 1.0
    ) -> Iterator[np.ndarray]:
        """Yield the wave of each segment's tokens in its voice. This is the second half of `speak`."""
        for mel in self._mels(tokens, voices, speed):
            yield self.vocoder(mel).numpy() if mel.shape[1] else np.zeros(0, np.float32)

    def mel(self, tokens: Sequence[int], voice: Voice, *, speed: float = 1.0) -> torch.Tensor:
        """Turn one segment's tokens into the log-mel [80, frames] that the vocoder gets."""
        return next(self._mels([tokens], [voice], speed))

    def stream(
        self,
        text: str,
        voice: Voice,
        *,
        instruct: str | None = None,
        seed: int = 0,
        sampling: Sampling | None = None,
        clean: bool = True,
    ) -> Iterator[Speech]:
        """Yield pieces of speech while the LM is still decoding. The last piece of a segment has it in `segments`."""
        sampling = sampling or self.sampling
        for request in self.prompter.requests(text, voice, instruct, seed, sampling, clean):
            segment, pieces = Decoded(), self.piece_renderer(voice)
            for _, token in decoding.steps(self.decoder, [request], sampling):
                segment.add(token, self.lm.config.speech_token_size)
                if pieces.is_due(segment.tokens):
                    yield Speech(pieces.render(segment.tokens), self.rate, [])
            yield Speech(pieces.render(segment.tokens), self.rate, [segment])

    def piece_renderer(self, voice: Voice, streams: int = 1) -> PieceRenderer:
        """Begin to stream one segment. So many `streams` share half of the free memory."""
        flow = self._ready_flow()
        past = Past(max_bytes=free_memory(flow.device, local_ranks=1) // (2 * streams))

        def make_mel(tokens: list[int], final: bool) -> torch.Tensor:
            # As in CosyVoice, the last piece is made with no mask, so it alone goes over the whole segment.
            utterance = self._utterance(tokens, voice)
            return _to_host(flow.generate(*utterance, chunked=not final, final=final, steps=self.flow_steps, past=past))

        return PieceRenderer(make_mel, self.vocoder, self._flow_config, voice)

    def _mels(self, tokens: Sequence[Sequence[int]], voices: Sequence[Voice], speed: float) -> Iterator[torch.Tensor]:
        _check_speed(speed)
        pairs = zip(tokens, self._per_text(voices, len(tokens)), strict=True)
        utterances = [self._utterance(list(thin_silence(part)), voice) for part, voice in pairs]
        flow: Any = self._ready_flow() if utterances else None
        for row in _rows(utterances, self._row_tokens):
            for mel in map(_to_host, flow.generate_batch(row, steps=self.flow_steps)):
                if speed != 1 and mel.shape[1]:
                    mel = interpolate(mel[None], max(1, int(mel.shape[1] / speed)), mode="linear")[0]
                yield mel

    def _utterance(self, tokens: Sequence[int], voice: Voice) -> Utterance:
        config = self._flow_config
        if len(voice.speaker) != config.speaker_size:
            raise UserError(f"the voice's speaker vector has {len(voice.speaker)} values, not {config.speaker_size}")
        if not all(0 <= token < config.vocab_size for token in (*voice.tokens, *tokens)):
            raise UserError(f"speech tokens must be from 0 to {config.vocab_size - 1}")
        return Utterance(tokens, voice.tokens, voice.mel, voice.speaker)

    def _ready_flow(self) -> Any:
        return self._prepared("flow", functools.partial(for_inference, inside=("attn", "ff")))

    def _prepared(self, name: str, prepare: Callable[[Any, str], Any]) -> Any:
        """Put the LM or the flow into the precision of synthesis: once, unless the network is the caller's."""
        network = getattr(self, name)
        if network in self._borrowed or self._ready.get(name, (None,))[0] is not network:
            precision = synthesis_precision(self._precision, next(network.parameters()).device)
            self._ready[name] = network, prepare(network, precision)
        return self._ready[name][1]

    @functools.cached_property
    def _flow_config(self) -> Any:
        return self.flow.config if "flow" in vars(self) else flow_config(self.folder)

    @functools.cached_property
    def _frontend(self) -> Frontend:
        return Frontend(self.folder, self.device, torch.get_num_threads())

    @staticmethod
    def _per_text(voice: Voice | Sequence[Voice], count: int) -> Sequence[Voice]:
        if not isinstance(voice, Voice) and len(voice) != count:
            raise UserError(f"there are {count} texts and {len(voice)} voices: give one voice, or one for each text")
        return [voice] * count if isinstance(voice, Voice) else voice


def _rows(utterances: Iterable[Utterance], most_tokens: int) -> Iterator[list[Utterance]]:
    """Group the utterances, in order, into rows of at most this many tokens. A longer one has a row of its own."""
    row, filled = list[Utterance](), 0
    for utterance in utterances:
        size = len(utterance.prompt_tokens) + len(utterance.tokens)
        if row and filled + size > most_tokens:
            yield row
            row, filled = [], 0
        row.append(utterance)
        filled += size
    if row:
        yield row


def _to_host(mel: torch.Tensor) -> torch.Tensor:
    if not (mel := mel.cpu()).isfinite().all():
        raise UserError("the flow's output is not finite: its weights or the voice are damaged")
    return mel


def _check_speed(speed: float) -> None:
    if not 0.25 <= speed <= 4:
        raise UserError(f"--speed must be from 0.25 to 4, not {speed}")


@functools.cache
def _mention_griffin_lim() -> None:
    warn(f"the model has no {VOCODER_WEIGHTS}, so Griffin-Lim stands in: add the published one for a cleaner sound")
