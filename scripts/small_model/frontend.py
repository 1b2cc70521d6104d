"""The speech tokenizer, which names the phone of every 40 ms, and the speaker encoder. Both are small convolutional
networks that take the published models' calls."""

import collections
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
from torch import nn
from torch.nn import functional

from scripts.small_model.folder import SPEAKER_SIZE
from scripts.small_model.phones import VOCABULARY, to_tokens
from scripts.small_model.recordings import RATE
from tunebook.audio.features import WHISPER_RATE, kaldi_fbank, resample, whisper_log_mel

_FRAMES_PER_TOKEN = 4
_CROP_TOKENS, _BATCH = 40, 32


def _layer(inputs: int, outputs: int, kernel: int, stride: int = 1, dilation: int = 1) -> nn.Sequential:
    conv = nn.Conv1d(inputs, outputs, kernel, stride, dilation * (kernel // 2), dilation)
    return nn.Sequential(conv, nn.BatchNorm1d(outputs), nn.ReLU())


def _layer_2d(inputs: int, outputs: int, kernel: tuple[int, int]) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride=2, padding=(kernel[0] // 2, kernel[1] // 2))
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU())


class SpeechTokenizer(nn.Module):
    def __init__(self, width: int = 160) -> None:
        super().__init__()
        # Convolving along the frequencies too carries over better to a new speaker.
        self.stem = nn.Sequential(_layer_2d(1, 16, (7, 5)), _layer_2d(16, 32, (5, 3)))
        self.project = _layer(32 * 16, width, 1)
        self.blocks = nn.ModuleList(_layer(width, width, 3, dilation=dilation) for dilation in (1, 1, 2, 1, 2))
        self.head = nn.Conv1d(width, VOCABULARY, 1)

    def logits(self, mel: torch.Tensor) -> torch.Tensor:
        mel = mel.maximum(mel.amax((1, 2), keepdim=True) - 1.5)  # rooms differ below -60 dB
        mel = (mel[:, ::2] + mel[:, 1::2]) / 2
        mel = mel - mel.mean(2, keepdim=True)  # the mean is the microphone and the speaker
        x = self.project(self.stem(mel[:, None]).flatten(1, 2))
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)

    def forward(self, mel: torch.Tensor, length: torch.Tensor) -> torch.Tensor:
        return self.logits(mel[:, :, : length[0].long()]).argmax(1).int()


class SpeakerEncoder(nn.Module):
    def __init__(self, width: int = 160) -> None:
        super().__init__()
        self.frames = nn.Sequential(_layer(80, width, 3, 2), _layer(width, width, 3, 2), _layer(width, 2 * width, 1))
        self.head = nn.Sequential(nn.Linear(4 * width, SPEAKER_SIZE), nn.BatchNorm1d(SPEAKER_SIZE, affine=False))

    def forward(self, fbank: torch.Tensor) -> torch.Tensor:
        x = self.frames(fbank.transpose(1, 2))
        return self.head(torch.cat([x.mean(2), (x.var(2, unbiased=False) + 1e-4).sqrt()], 1))


def write_tokenizer(path: Path, clips: Sequence[dict[str, Any]], steps: int) -> None:
    torch.manual_seed(0)
    model, rng, mels, labels = SpeechTokenizer(), random.Random(0), [], []
    for clip in clips:
        mel, tokens = whisper_log_mel(_load(clip)), torch.from_numpy(to_tokens(clip["phones"]))
        count = min(len(tokens), mel.shape[1] // _FRAMES_PER_TOKEN)
        mels.append(mel[:, : count * _FRAMES_PER_TOKEN])
        labels.append(tokens[:count])
    usable = [index for index, tokens in enumerate(labels) if len(tokens) >= 1.2 * _CROP_TOKENS]
    weights = np.cumsum([len(labels[index]) for index in usable]).tolist()

    def crop(index: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Take a random span, at a random tempo."""
        places = torch.arange(_CROP_TOKENS * _FRAMES_PER_TOKEN) * rng.choice((1, rng.uniform(0.65, 1.2)))
        start = _FRAMES_PER_TOKEN * rng.randint(0, len(labels[index]) - 1 - int(places[-1]) // _FRAMES_PER_TOKEN)
        places = start + places.long()
        return mels[index][:, places], labels[index][places[2::_FRAMES_PER_TOKEN] // _FRAMES_PER_TOKEN]

    def loss() -> torch.Tensor:
        crops = map(crop, rng.choices(usable, cum_weights=weights, k=_BATCH))
        mel, targets = map(torch.stack, zip(*crops, strict=True))
        return functional.cross_entropy(model.logits(_distort(mel)), targets)

    _fit(model, loss, steps)
    axes = {"feats": {2: "frames"}, "indices": {1: "tokens"}}
    _export(
        model, (torch.zeros(1, 128, 99), torch.tensor([99]).int()), path, ["feats", "feats_length", "indices"], axes
    )


def write_speaker_encoder(path: Path, clips: Sequence[dict[str, Any]], steps: int) -> None:
    torch.manual_seed(0)
    model, rng, frames = SpeakerEncoder(), random.Random(0), _CROP_TOKENS * _FRAMES_PER_TOKEN
    by_speaker = collections.defaultdict(list)
    for clip in clips:
        if len(fbank := kaldi_fbank(_load(clip))) >= frames:
            by_speaker[clip["speaker"]].append(fbank - fbank.mean(0))
    speakers = list(by_speaker.values())
    centres = nn.Linear(SPEAKER_SIZE, len(speakers), bias=False)

    def loss() -> torch.Tensor:
        targets = rng.choices(range(len(speakers)), k=_BATCH)
        chosen = [rng.choice(speakers[target]) for target in targets]
        crops = torch.stack([fbank.narrow(0, rng.randint(0, len(fbank) - frames), frames) for fbank in chosen])
        vectors = model(crops * torch.empty(_BATCH, 1, 1).uniform_(0.8, 1.2) + 0.3 * torch.randn_like(crops))
        cosines = functional.normalize(vectors) @ functional.normalize(centres.weight).T
        return functional.cross_entropy(8 * cosines, torch.tensor(targets))

    _fit(nn.ModuleList([model, centres]), loss, steps)
    _export(model, (torch.zeros(1, 99, 80),), path, ["input", "output"], {"input": {1: "frames"}})


def _load(clip: dict[str, Any]) -> torch.Tensor:
    return resample(torch.from_numpy(soundfile.read(clip["audio"], dtype="float32")[0]), RATE, WHISPER_RATE)


def _distort(mel: torch.Tensor) -> torch.Tensor:
    """Vary Whisper mels [clips, bins, frames] as other throats and rooms would. One unit is 40 dB."""
    count, bins, frames = mel.shape

    def uniform(low: float, high: float) -> torch.Tensor:
        return torch.empty(count, 1, 1).uniform_(low, high)

    def curve(points: int, size: int = bins) -> torch.Tensor:
        return functional.interpolate(torch.randn(count, 1, points), size, mode="linear", align_corners=True)

    # Each bin becomes a blur of those around another one, which moves the formants and hides the pitch.
    places = torch.arange(bins).float()
    sources = (places * uniform(0.92, 1.08) + 2 * curve(5)).clamp(0, bins - 1).mT
    blur = (1 - (places - sources).abs() / (1 + 4 * uniform(0, 1) ** 2)).relu_()
    mel = blur @ mel / blur.sum(2, keepdim=True)
    mel = mel - uniform(-0.1, 0.4) * mel.amax(1, keepdim=True)  # a compressor
    mel = mel * uniform(0.8, 1.2) + 0.08 * curve(6).mT + 0.05 * curve(6, frames) + 0.04 * torch.randn(bins, frames)
    echo = functional.pad(mel, (3, 0), "replicate")[:, :, :-3] - uniform(0.25, 1.5)
    noise = mel.amax((1, 2), keepdim=True) - uniform(1.0, 2.5) + 0.1 * curve(4).mT
    mel = mel.maximum(echo).maximum(noise)
    hidden = ((places[:, None] - uniform(0, bins)).abs() < uniform(0, 6)) | (places[:, None] > uniform(105, 200))
    return torch.where(hidden, mel.mean((1, 2), keepdim=True), mel)


def _fit(model: nn.Module, loss: Callable[[], torch.Tensor], steps: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, steps, pct_start=0.1, anneal_strategy="linear")
    recent = collections.deque[float](maxlen=100)
    for step in range(1, steps + 1):
        (value := loss()).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        recent.append(value.item())
        if step % 200 == 0:
            print(f"step {step:,} of {steps:,}: loss {np.mean(recent):.3f}", flush=True)


def _export(model: nn.Module, inputs: tuple[torch.Tensor, ...], path: Path, names: list[str], axes: Any) -> None:
    torch.onnx.export(
        model.eval(), inputs, path, input_names=names[:-1], output_names=names[-1:], dynamic_axes=axes, dynamo=False
    )
