"""Speech to text with Whisper."""

import logging
from collections.abc import Sequence

import torch

from tunebook.audio.decode import Audio
from tunebook.audio.features import WHISPER_RATE, resample
from tunebook.device.runtime import best_device
from tunebook.errors import UserError, first_line


def _is_news(record: logging.LogRecord) -> bool:
    """Whisper's own `generate` makes the call that transformers deprecates, so neither we nor the user can avoid it."""
    return "Passing `generation_config` together with" not in record.getMessage()


class Transcriber:
    """Call it with up to `batch_size` clips of at most 30 s."""

    def __init__(self, name: str, language: str | None = None) -> None:
        from transformers import AutoConfig, WhisperForConditionalGeneration, WhisperProcessor
        from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

        logging.getLogger("transformers.generation.utils").addFilter(_is_news)
        code = language and TO_LANGUAGE_CODE.get(language.lower(), language.lower())
        if code and code not in LANGUAGES:
            raise UserError(f"--data.language {language} is not one of Whisper's; examples are en, zh, ja and de")
        device = best_device()
        self.batch_size = 4 if device.type == "cpu" else 16
        try:
            if (kind := AutoConfig.from_pretrained(name, trust_remote_code=False).model_type) != "whisper":
                raise ValueError(f"it is a {kind} model")
            self._processor = WhisperProcessor.from_pretrained(name)
            dtype = torch.float32 if device.type == "cpu" else torch.float16
            self._model = WhisperForConditionalGeneration.from_pretrained(name, dtype=dtype).to(device).eval()
        except Exception as error:  # the hub client and the loaders raise many unrelated types
            raise UserError(
                f"cannot load --data.whisper-model {name} ({first_line(error)}). Give a Whisper folder or hub name."
            ) from error
        multilingual = getattr(self._model.generation_config, "is_multilingual", False)
        if not multilingual and code not in (None, "en"):
            raise UserError(f"--data.language is {language}, but {name} knows only English")
        self._options = {"task": "transcribe", "language": code} if multilingual else {}

    def __call__(self, clips: Sequence[Audio]) -> list[str]:
        waves = [resample(torch.from_numpy(c.samples.mean(axis=0)), c.rate, WHISPER_RATE).numpy() for c in clips]
        inputs = self._processor(waves, sampling_rate=WHISPER_RATE, return_tensors="pt", return_attention_mask=True)
        # Nobody speaks this fast, so the limit only ends the loops that Whisper can fall into.
        limit = min(20 + 20 * max(map(len, waves)) // WHISPER_RATE, 440)
        with torch.inference_mode():
            ids = self._model.generate(
                inputs.input_features.to(self._model.device, self._model.dtype),
                attention_mask=inputs.attention_mask.to(self._model.device),
                max_length=limit,
                **self._options,
            )
        texts = self._processor.batch_decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return [" ".join(text.split()) for text in texts]
