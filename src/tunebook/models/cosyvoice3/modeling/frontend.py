"""The folder's two ONNX models, which turn 16 kHz audio into speech tokens and a speaker vector."""

import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tunebook.audio.features import kaldi_fbank, whisper_log_mel
from tunebook.errors import UserError, first_line
from tunebook.models.cosyvoice3.constants import SPEAKER_ENCODER, SPEECH_TOKENIZER
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.models.cosyvoice3.modeling.speech_tokenizer import SpeechTokenizer
from tunebook.utils import console

Provider = tuple[str, dict[str, Any]]

ACCELERATORS: tuple[str, ...] = "cuda", "npu"
CHECKED_CLIPS = 4
"""The first clips go through the file's own graph, on the CPU. A device must reproduce them before it gets any."""

_CPU: Provider = ("CPUExecutionProvider", {})
_PROVIDERS: dict[str, tuple[str, dict[str, Any], str]] = {
    # Reduced precision flips tokens. Every clip has a new shape, so a search for the best kernel never pays.
    "cuda": ("CUDAExecutionProvider", {"use_tf32": 0, "cudnn_conv_algo_search": "HEURISTIC"}, "onnxruntime-gpu"),
    "npu": ("CANNExecutionProvider", {"precision_mode": "must_keep_origin_dtype"}, "onnxruntime-cann"),
}
_SMALL_BYTES = 50_000_000  # a tokenizer under this size gains nothing from a device


class Frontend:
    """The speech tokenizer and the speaker encoder. Each loads on first use, so a new instance can be forked."""

    def __init__(
        self, folder: ModelFolder, device: torch.device | None = None, threads: int = 1, insist: bool = False
    ) -> None:
        """Tokenize on `device` where that is possible. With `insist`, it is an error if it is not."""
        self._token_size, self._threads, self._insist = folder.speech_token_size, threads, insist
        self._device = device or torch.device("cpu")
        self._graph = _OnnxModel(folder.root / SPEECH_TOKENIZER, _CPU, threads, os.fspath)
        # CosyVoice runs this one on the CPU too. Other providers may pool in their own way.
        self._encoder = _OnnxModel(folder.root / SPEAKER_ENCODER, _CPU, threads, _pad_segment_pooling)
        self._checked: list[tuple[np.ndarray, np.ndarray]] = []

    @property
    def is_accelerated(self) -> bool:
        return self._device.type in ACCELERATORS

    def speech_tokens(self, wave: torch.Tensor) -> np.ndarray:
        """Tokenize at most 30 s of speech, at 25 tokens a second."""
        return self.tokenize([whisper_log_mel(wave).numpy()])[0]

    def tokenize(self, mels: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Tokenize the Whisper log-mels of several clips: on an accelerator, as one batch."""
        if not self.is_accelerated:
            return list(map(self._run_graph, mels))
        count = CHECKED_CLIPS - len(self._checked)
        first, rest = [(mel, self._run_graph(mel)) for mel in mels[:count]], mels[count:]
        self._checked += first
        later = self._network(rest) if rest and self._network else map(self._run_graph, rest)
        return [*(tokens for _, tokens in first), *later]

    def speaker_vector(self, wave: torch.Tensor) -> np.ndarray:
        """Encode the speaker. The vector is not normalised to unit length."""
        fbank = kaldi_fbank(wave)
        return self._encoder((fbank - fbank.mean(0))[None].numpy()).astype(np.float32)

    def _run_graph(self, mel: np.ndarray) -> np.ndarray:
        tokens = self._graph(mel[None], np.array([mel.shape[1]], np.int32))
        if tokens.dtype.kind not in "iu" or not tokens.size or tokens.min() < 0 or tokens.max() >= self._token_size:
            raise UserError(f"{self._graph.path} does not give this model's {self._token_size} speech tokens")
        return tokens.astype(np.int32)

    @functools.cached_property
    def _network(self) -> SpeechTokenizer | None:
        """Load the tokenizer into torch. If that does not equal the graph, the graph goes on, one clip at a time."""
        path = self._graph.path
        try:
            network = SpeechTokenizer(path, self._device)
            if not network.reproduces(*zip(*self._checked, strict=True)):
                raise ValueError("torch gives other tokens than its graph")
        except (ValueError, KeyError, RuntimeError) as error:  # other nodes or shapes, or no room on the device
            if self._insist or path.stat().st_size > _SMALL_BYTES:
                self._move_graph(f"{path} cannot run in batches ({first_line(error)})")
            return None
        self._graph = _OnnxModel(path, _CPU, self._threads, os.fspath)  # which frees the session's gigabyte
        return network

    def _move_graph(self, problem: str) -> None:
        """Give the graph to onnxruntime's provider for the device, if that is installed."""
        import onnxruntime

        name, options, package = _PROVIDERS[self._device.type]
        if name in onnxruntime.get_available_providers():
            provider = name, {"device_id": self._device.index, **options}
            self._graph = _OnnxModel(self._graph.path, provider, self._threads, os.fspath)
            console.warn(f"{problem}, so onnxruntime takes one clip at a time")
        elif self._insist:
            raise UserError(f"--data.extract-on is {self._device.type}, but {problem}: install {package}")
        else:
            console.warn(f"speech tokens are extracted on the CPU, as {problem}: install {package}")


def _pad_segment_pooling(path: Path) -> bytes:
    """Make CAM++'s segment pooling give what it gives in CosyVoice, whose onnxruntime 1.18 divides the last, short
    segment by the length of a whole one. Later versions divide by its own length, but all agree on explicit padding."""
    import onnx

    model = onnx.load(path)
    for node in (node for node in model.graph.node if node.op_type == "AveragePool"):
        values = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
        sizes = values["kernel_shape"]
        in_segments = values.get("strides") == sizes and not any(values.get("pads", ()))
        if in_segments and values.get("ceil_mode") and values.get("count_include_pad"):
            values |= {"ceil_mode": 0, "pads": [0] * len(sizes) + [size - 1 for size in sizes]}
            del node.attribute[:]
            node.attribute.extend(onnx.helper.make_attribute(*pair) for pair in values.items())
    return model.SerializeToString()


class _OnnxModel:
    def __init__(self, path: Path, provider: Provider, threads: int, read: Callable[[Path], str | bytes]) -> None:
        self.path, self._provider, self._threads, self._read = path, provider, threads, read

    def __call__(self, *inputs: np.ndarray) -> np.ndarray:
        """Run the model. Inputs and outputs go by position, as their names differ between releases."""
        session = self._session
        try:
            feed = {slot.name: value for slot, value in zip(session.get_inputs(), inputs, strict=True)}
            return session.run(None, feed)[0].ravel()
        except Exception as error:  # onnxruntime's errors share no base class
            raise UserError(f"{self.path} failed on {self._provider[0]}: {first_line(error)}") from error

    @functools.cached_property
    def _session(self) -> Any:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = self._threads, 4
        # Idle threads would spin on the cores that decode the next clip.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            session = onnxruntime.InferenceSession(
                self._read(self.path), options, [self._provider], enable_fallback=False
            )
        except Exception as error:
            cause = "is damaged" if self._provider == _CPU else f"is damaged, or {self._provider[0]} cannot run it"
            raise UserError(f"{self.path} {cause}: {first_line(error)}") from error
        if self._provider[0] not in session.get_providers():
            raise UserError(f"{self._provider[0]} did not start: check its libraries, or use onnxruntime's CPU build")
        return session
