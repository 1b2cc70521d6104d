"""The folder's two ONNX models, which turn 16 kHz audio into speech tokens and a speaker vector."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tunebook.audio.features import kaldi_fbank, whisper_log_mel
from tunebook.device.runtime import best_device
from tunebook.errors import UserError, first_line
from tunebook.models.cosyvoice3.constants import SPEAKER_ENCODER, SPEECH_TOKENIZER
from tunebook.models.cosyvoice3.folder import ModelFolder
from tunebook.utils import console

Provider = tuple[str, dict[str, Any]]

CPU: Provider = ("CPUExecutionProvider", {})
_ACCELERATED: dict[str, tuple[str, dict[str, Any], str]] = {
    # Reduced precision flips tokens. Every clip has a new shape, so a search for the best kernel never pays.
    "cuda": ("CUDAExecutionProvider", {"use_tf32": 0, "cudnn_conv_algo_search": "HEURISTIC"}, "onnxruntime-gpu"),
    "npu": ("CANNExecutionProvider", {"precision_mode": "must_keep_origin_dtype"}, "onnxruntime-cann"),
}


def choose_provider(wanted: str = "auto") -> Provider:
    """Choose onnxruntime's provider for this rank's device. With `auto`, the CPU stands in for a missing one."""
    import onnxruntime

    device = best_device(wanted, "--data.extract-on")
    if device.type == "cpu":
        return CPU
    name, options, package = _ACCELERATED[device.type]
    if name in onnxruntime.get_available_providers():
        return name, {"device_id": device.index, **options}
    remedy = f"this onnxruntime cannot use the {device.type} device; install {package} in its place"
    if wanted != "auto":
        raise UserError(f"--data.extract-on is {wanted}, but {remedy}")
    console.warn(f"speech tokens are extracted on the CPU: {remedy}")
    return CPU


class Frontend:
    """The speech tokenizer and the speaker encoder. Each loads on first use, so a new instance can be pickled."""

    def __init__(self, folder: ModelFolder, provider: Provider = CPU, threads: int = 1) -> None:
        self._token_size = folder.speech_token_size
        self._tokenizer = _OnnxModel(folder.root / SPEECH_TOKENIZER, provider, threads, os.fspath)
        # CosyVoice runs this one on the CPU too. Other providers may pool in their own way.
        self._encoder = _OnnxModel(folder.root / SPEAKER_ENCODER, CPU, threads, _pad_segment_pooling)

    def speech_tokens(self, wave: torch.Tensor) -> np.ndarray:
        """Tokenize at most 30 s of speech, at 25 tokens a second."""
        mel = whisper_log_mel(wave).numpy()
        tokens = self._tokenizer(mel[None], np.array([mel.shape[1]], np.int32))
        if tokens.dtype.kind not in "iu" or not tokens.size or tokens.min() < 0 or tokens.max() >= self._token_size:
            raise UserError(f"{self._tokenizer.path} does not give this model's {self._token_size} speech tokens")
        return tokens.astype(np.int32)

    def speaker_vector(self, wave: torch.Tensor) -> np.ndarray:
        """Encode the speaker. The vector is not normalised to unit length."""
        fbank = kaldi_fbank(wave)
        return self._encoder((fbank - fbank.mean(0))[None].numpy()).astype(np.float32)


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
            cause = "is damaged" if self._provider == CPU else f"is damaged, or {self._provider[0]} cannot run it"
            raise UserError(f"{self.path} {cause}: {first_line(error)}") from error
        if self._provider[0] not in session.get_providers():
            raise UserError(f"{self._provider[0]} did not start: check its libraries, or give --data.extract-on cpu")
        return session
