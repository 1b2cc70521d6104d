"""Speech to text with Whisper."""

import collections
import logging
from collections.abc import Sequence
from typing import Any

import torch

from tunebook.audio.decode import Audio
from tunebook.audio.features import WHISPER_RATE, resample
from tunebook.config.base import flag
from tunebook.device.runtime import best_device
from tunebook.errors import UserError, first_line
from tunebook.hub import fetching


def _is_news(record: logging.LogRecord) -> bool:
    """Whisper's own `generate` makes the call that transformers deprecates, so neither we nor the user can avoid it."""
    return "Passing `generation_config` together with" not in record.getMessage()


class Transcriber:
    """Call it with up to `batch_size` clips of at most 30 s."""

    def __init__(
        self, name: str, language: str | None = None, section: str = "data", device: torch.device | None = None
    ) -> None:
        """`section` is where the caller's settings have `whisper_model` and `language`, for the messages."""
        from transformers import AutoConfig, WhisperForConditionalGeneration, WhisperProcessor
        from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

        logging.getLogger("transformers.generation.utils").addFilter(_is_news)
        model_flag, language_flag = flag(section, "whisper_model"), flag(section, "language")
        code = language and TO_LANGUAGE_CODE.get(language.lower(), language.lower())
        if code and code not in LANGUAGES:
            raise UserError(f"{language_flag} {language} is not one of Whisper's; examples are en, zh, ja and de")
        device = device or best_device()
        self.batch_size = 4 if device.type == "cpu" else 16
        try:
            with fetching(name) as options:
                if (
                    kind := AutoConfig.from_pretrained(name, trust_remote_code=False, **options).model_type
                ) != "whisper":
                    raise ValueError(f"it is a {kind} model")
                self._processor = WhisperProcessor.from_pretrained(name, **options)
                dtype = torch.float32 if device.type == "cpu" else torch.float16
                model = WhisperForConditionalGeneration.from_pretrained(name, dtype=dtype, **options)
                self._model = model.to(device).eval()
        except Exception as error:  # the hub client and the loaders raise many unrelated types
            raise UserError(
                f"cannot load {model_flag} {name} ({first_line(error)}). Give a Whisper folder or hub name."
            ) from error
        self.multilingual: bool = getattr(self._model.generation_config, "is_multilingual", False)
        if not self.multilingual and code not in (None, "en"):
            raise UserError(f"{language_flag} is {language}, but {name} knows only English")
        self.language = code if self.multilingual else "en"
        self.spellings: dict[str, str] = self._processor.tokenizer.english_spelling_normalizer or {}

    def __call__(self, clips: Sequence[Audio], language: str | None = None) -> list[str]:
        """`language` is one of Whisper's codes, for these clips only."""
        inputs = self._inputs(clips)
        # Nobody speaks this fast, so the limit only ends the loops that Whisper can fall into.
        # Its vocabulary is mostly English: a letter of Hindi or Thai can take three tokens.
        per_second = 20 if (language or self.language) == "en" else 60
        limit = min(20 + max(per_second * clip.samples.shape[1] // clip.rate for clip in clips), 440)
        options = {"task": "transcribe", "language": language or self.language} if self.multilingual else {}
        with torch.inference_mode():
            ids = self._model.generate(
                inputs.input_features, attention_mask=inputs.attention_mask, max_length=limit, **options
            )
        texts = self._processor.batch_decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return [" ".join(text.split()) for text in texts]

    def detect_language(self, clips: Sequence[Audio]) -> str:
        """The code of the language that most of them are in."""
        with torch.inference_mode():
            ids = self._model.detect_language(self._inputs(clips).input_features).tolist()
        [(commonest, _)] = collections.Counter(ids).most_common(1)
        return self._processor.tokenizer.convert_ids_to_tokens(commonest).strip("<|>")

    def _inputs(self, clips: Sequence[Audio]) -> Any:
        waves = [resample(torch.from_numpy(c.mono()), c.rate, WHISPER_RATE).numpy() for c in clips]
        inputs = self._processor(waves, sampling_rate=WHISPER_RATE, return_tensors="pt", return_attention_mask=True)
        return inputs.to(self._model.device, self._model.dtype)
