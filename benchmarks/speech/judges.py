"""Judges that took no part in any training: a recogniser for the words, and Resemblyzer's encoder for the voice."""

import functools
import importlib.metadata
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jiwer
import numpy as np
import torch
from torch import nn
from transformers import pipeline

from tunebook.audio.decode import Audio
from tunebook.audio.features import WHISPER_RATE, import_torchaudio, resample
from tunebook.audio.transcribe import Transcriber

_WINDOW_SECONDS, _GAP_SECONDS = 27, 0.5
_PARTIAL_FRAMES, _SHORTEST_SAMPLES = 160, 400


def at_16k(audio: Audio) -> np.ndarray:
    return resample(torch.from_numpy(audio.mono()), audio.rate, WHISPER_RATE).numpy()


@functools.cache
def whisper(name: str) -> Transcriber:
    return Transcriber(name)


@functools.cache
def ctc(name: str) -> Any:
    return pipeline("automatic-speech-recognition", name)


def spellings(name: str) -> dict[str, str]:
    return whisper(name).spellings if "whisper" in name else {}


def transcribe(name: str, waves: Sequence[np.ndarray], texts: Sequence[str], language: str) -> list[str]:
    """Transcribe 16 kHz clips several to a window, as Whisper takes as long for 3 s as for 30.

    `texts` only decide which clip each of its words is counted against. Any other recogniser hears each clip alone."""
    if "whisper" not in name:
        return [ctc(name)(np.pad(wave, (0, _SHORTEST_SAMPLES)))["text"] for wave in waves]
    windows, gap, heard = list(_fill_windows(waves)), np.zeros(round(_GAP_SECONDS * WHISPER_RATE), np.float32), []
    joined = [Audio(np.concatenate([x for i in own for x in (waves[i], gap)])[None], WHISPER_RATE) for own in windows]
    for start in range(0, len(joined), 8):
        heard += whisper(name)(joined[start : start + 8], language)
    return [part for own, words in zip(windows, heard, strict=True) for part in divide(words, [texts[i] for i in own])]


def _fill_windows(waves: Sequence[np.ndarray]) -> Iterator[list[int]]:
    window, seconds = [], 0.0
    for index, wave in enumerate(waves):
        length = len(wave) / WHISPER_RATE + _GAP_SECONDS
        if window and seconds + length > _WINDOW_SECONDS:
            yield window
            window, seconds = [], 0.0
        window.append(index)
        seconds += length
    yield window


def divide(transcript: str, texts: Sequence[str]) -> list[str]:
    """Give each word of a transcript to the text that it aligns with. No word is lost or counted twice."""
    heard, wanted = transcript.split(), [word for text in texts for word in text.split()]
    owners = [index for index, text in enumerate(texts) for _ in text.split()]
    keys = (" ".join("w" + "".join(filter(str.isalnum, word.lower())) for word in side) for side in (wanted, heard))
    parts: list[list[str]] = [[] for _ in texts]
    for chunk in jiwer.process_words(*keys).alignments[0]:
        for offset, word in enumerate(heard[chunk.hyp_start_idx : chunk.hyp_end_idx]):
            at = max(chunk.ref_start_idx - 1, 0) if chunk.type == "insert" else chunk.ref_start_idx + offset
            parts[owners[at]].append(word)
    return list(map(" ".join, parts))


class SpeakerEncoder(nn.Module):
    """GE2E (Wan et al., 2018) with the weights of Resemblyzer, which were trained on real speakers."""

    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.linear = nn.LSTM(40, 256, 3, batch_first=True), nn.Linear(256, 256)
        try:  # only its weights are used: its code needs librosa and a compiler
            path = importlib.metadata.distribution("resemblyzer").locate_file("resemblyzer/pretrained.pt")
        except importlib.metadata.PackageNotFoundError:
            raise SystemExit("similarity needs `pip install --no-deps resemblyzer==0.1.4`") from None
        state = torch.load(str(path), map_location="cpu", weights_only=True)["model_state"]
        self.load_state_dict({name: state[name] for name in self.state_dict()})
        options = {"hop_length": 160, "n_mels": 40, "norm": "slaney", "mel_scale": "slaney"}
        self.mel = import_torchaudio().transforms.MelSpectrogram(WHISPER_RATE, 400, **options)

    @torch.no_grad()
    def forward(self, wave: np.ndarray) -> np.ndarray:
        """Embed 16 kHz speech at -30 dB, without its silence, as the mean over spans of 1.6 s."""
        if len(wave) < WHISPER_RATE // 10 or not wave.any():
            return np.zeros(256, np.float32)
        mel = self.mel(torch.from_numpy(wave / wave.std() * 10 ** (-30 / 20))).T
        power = nn.functional.max_pool1d(mel.sum(1)[None], 11, 1, 5)[0]
        mel = mel[power > 1e-3 * power.mean()]
        size = min(len(mel), _PARTIAL_FRAMES)
        starts = np.linspace(0, len(mel) - size, 1 + -(size - len(mel)) // 80).astype(int)
        _, (hidden, _) = self.lstm(torch.stack([mel[start : start + size] for start in starts]))
        partials = nn.functional.normalize(self.linear(hidden[-1]).relu())
        return nn.functional.normalize(partials.mean(0), dim=0).numpy()


speaker_encoder = functools.cache(SpeakerEncoder)


def voiceprint(waves: Iterator[np.ndarray], count: int = 30) -> np.ndarray:
    return np.mean(list(map(speaker_encoder(), itertools.islice(waves, count))), axis=0)
