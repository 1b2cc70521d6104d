"""Speech to text with Whisper."""

import collections
import contextlib
import copy
import logging
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tunebook.audio.decode import Audio
from tunebook.audio.features import WHISPER_RATE, resample
from tunebook.config.base import flag
from tunebook.device.runtime import current_device
from tunebook.errors import UserError, first_line
from tunebook.utils.files import digest
from tunebook.utils.hub import fetching

_LONGEST_REPEAT = 4
_LEAST_CONFIDENCE = math.exp(-1)  # below it, Whisper's authors count a decoding as failed
_SURE_OF_LANGUAGE = 0.95
_OTHER_CODES = {"cmn": "zh", "fil": "tl", "iw": "he", "jv": "jw", "nb": "no"}  # standard ones, and Whisper's


class Transcript(NamedTuple):
    """What Whisper hears in a clip."""

    text: str
    confidence: float
    """The geometric mean of the probabilities of the text's tokens."""
    language: str
    """The code of the language that it was transcribed in."""
    has_speech: bool = True
    """False for the words that Whisper invents for silence or music."""
    is_translated: bool = False
    """Whether Whisper is sure that another language is spoken, which it then translates."""


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Filter out a deprecation notice that Whisper's own `generate` causes, which no caller can avoid."""
    return "Passing `generation_config` together with" not in record.getMessage()


@contextlib.contextmanager
def _loading(name: str, section: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the name and the keywords for `from_pretrained`, which does not expand `~`."""
    try:
        with fetching(name) as options:
            yield os.path.expanduser(name), options  # noqa: PTH111 (a hub name is no path)
    except Exception as error:  # the hub client and the loaders raise many unrelated types
        raise UserError(
            f"cannot load {flag(section, 'whisper_model')} {name} ({first_line(error)}). "
            "Give a Whisper folder or hub name."
        ) from error


def whisper_identity(name: str) -> str:
    """Identify a model for a cache: a folder by the digest of its files, and a hub model by its name."""
    folder = Path(name).expanduser()
    return digest(*sorted(filter(Path.is_file, folder.iterdir()))) if folder.is_dir() else name


def language_code(name: str, language: str | None, section: str = "data") -> str | None:
    """Return Whisper's code for a language, or refuse one that this model lacks. No weights are fetched."""
    from transformers import GenerationConfig
    from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

    if not language:
        return None
    plain = re.sub(r"([-_]([a-z]{2}|[a-z]{4}|\d{3}))+$", "", language.lower())  # no region or script, as in zh-CN
    code, language_flag = (TO_LANGUAGE_CODE | _OTHER_CODES).get(plain, plain), flag(section, "language")
    if code not in LANGUAGES:
        raise UserError(f"{language_flag} {language} is not one of Whisper's; examples are en, zh, ja and de")
    if code == "en":
        return code
    with _loading(name, section) as (path, options):
        config: Any = GenerationConfig.from_pretrained(path, **options)
    if not getattr(config, "is_multilingual", False):
        raise UserError(f"{language_flag} is {language}, but {name} knows only English")
    if f"<|{code}|>" not in getattr(config, "lang_to_id", ()):
        raise UserError(
            f"{language_flag} is {language}, but {name} does not know {LANGUAGES[code].title()}: "
            f"give {flag(section, 'whisper_model')} openai/whisper-large-v3-turbo"
        )
    return code


class Transcriber:
    """A Whisper model that turns clips into text."""

    def __init__(
        self, name: str, language: str | None = None, section: str = "data", device: torch.device | None = None
    ) -> None:
        """Load the model. `section` is where the caller's settings have `whisper_model` and `language`."""
        from transformers import AutoConfig, WhisperForConditionalGeneration, WhisperProcessor

        logging.getLogger("transformers.generation.utils").addFilter(_is_worth_logging)
        code = language_code(name, language, section)
        device = device or current_device()
        self.batch_size = 4 if device.type == "cpu" else 16
        with _loading(name, section) as (path, options):
            kind = AutoConfig.from_pretrained(path, trust_remote_code=False, **options).model_type
            if kind != "whisper":
                raise ValueError(f"it is a {kind} model")
            self._processor = WhisperProcessor.from_pretrained(path, **options)
            dtype = torch.float32 if device.type == "cpu" else torch.float16
            model = WhisperForConditionalGeneration.from_pretrained(path, dtype=dtype, **options)
            self._model = model.to(device).eval()
        self.multilingual: bool = getattr(self._model.generation_config, "is_multilingual", False)
        self.language = code if self.multilingual else "en"
        self.spellings: dict[str, str] = self._processor.tokenizer.english_spelling_normalizer or {}

    def __call__(self, clips: Sequence[Audio], language: str | None = None) -> list[str]:
        """Transcribe up to `batch_size` clips of at most 30 s. `language` is a code, for these clips only."""
        return [self._text(ids) for ids in self._decode(clips, *self._encode(clips), language)]

    @torch.inference_mode()
    def judge(self, clips: Sequence[Audio], language: str | None = None) -> list[Transcript]:
        """Transcribe clips in one language, by default their likeliest, and tell how far each text can be trusted."""
        encoded, mask = self._encode(clips)
        config, states = self._model.generation_config, encoded.last_hidden_state
        # The first position predicts the language, or that nobody speaks.
        start = torch.full((len(clips), 1), config.decoder_start_token_id, device=states.device)
        first = self._model(encoder_outputs=encoded, decoder_input_ids=start).logits[:, 0].float().softmax(-1)
        codes = {tag.strip("<|>"): token for tag, token in config.lang_to_id.items()} if self.multilingual else {}
        language = language or self.language or max(codes, key=lambda code: first[:, codes[code]].sum().item())
        others = [token for code, token in codes.items() if code != language]
        transcripts = []
        for at, ids in enumerate(self._decode(clips, encoded, mask, language)):
            confidence = self._confidence(states[at], ids)
            has_speech = confidence >= max(first[at, config.no_timestamps_token_id - 1].item(), _LEAST_CONFIDENCE)
            is_translated = bool((first[at, others] > _SURE_OF_LANGUAGE).any())
            transcripts.append(Transcript(self._text(ids), confidence, language, has_speech, is_translated))
        return transcripts

    @torch.inference_mode()
    def _encode(self, clips: Sequence[Audio]) -> tuple[Any, torch.Tensor]:
        inputs = self._inputs(clips)
        return self._model.get_encoder()(inputs.input_features), inputs.attention_mask

    @torch.inference_mode()
    def _decode(
        self, clips: Sequence[Audio], encoded: Any, mask: torch.Tensor, language: str | None
    ) -> list[torch.Tensor]:
        # Nobody speaks this fast, so the limit only ends the loops that Whisper can fall into.
        # Its vocabulary is mostly English: a letter of Hindi or Thai can take three tokens.
        per_second = 20 if (language or self.language) == "en" else 60
        limit = min(20 + max(per_second * clip.samples.shape[1] // clip.rate for clip in clips), 440)
        options = {"task": "transcribe", "language": language or self.language} if self.multilingual else {}

        def generate(rows: slice, **more: Any) -> torch.Tensor:
            # With a single call, the ids keep the prompt that they were decoded after.
            return self._model.generate(
                encoder_outputs=type(encoded)(encoded.last_hidden_state[rows]),
                attention_mask=mask[rows],
                max_length=limit,
                force_unique_generate_call=True,
                **options | more,
            )

        ids = list(generate(slice(None)))
        for at, row in enumerate(ids):
            if row[-1] != self._processor.tokenizer.eos_token_id:  # a loop, which would count as the speaker's
                [ids[at]] = generate(slice(at, at + 1), no_repeat_ngram_size=_LONGEST_REPEAT)
        return ids

    def _text(self, ids: torch.Tensor) -> str:
        decode = self._processor.tokenizer.decode
        return " ".join(decode(ids.tolist(), skip_special_tokens=True, clean_up_tokenization_spaces=False).split())

    def detect_language(self, clips: Sequence[Audio], ruled_out: Callable[[str], bool]) -> str:
        """Return the code of the language that most of the clips are in, among those that are not ruled out."""
        config = copy.copy(self._model.generation_config)
        config.lang_to_id = {tag: token for tag, token in config.lang_to_id.items() if not ruled_out(tag.strip("<|>"))}
        with torch.inference_mode():
            ids = self._model.detect_language(self._inputs(clips).input_features, generation_config=config).tolist()
        [(commonest, _)] = collections.Counter(ids).most_common(1)
        return self._processor.tokenizer.convert_ids_to_tokens(commonest).strip("<|>")

    def _confidence(self, states: torch.Tensor, ids: torch.Tensor) -> float:
        logits = self._model(encoder_outputs=(states[None],), decoder_input_ids=ids[None, :-1]).logits
        scores = logits[0].float().log_softmax(-1).gather(1, ids[1:, None])
        is_text = ids[1:] < self._processor.tokenizer.eos_token_id
        return scores[is_text].mean().exp().item() if is_text.any() else 0.0

    def _inputs(self, clips: Sequence[Audio]) -> Any:
        waves = [resample(torch.from_numpy(c.mono()), c.rate, WHISPER_RATE).numpy() for c in clips]
        inputs = self._processor(waves, sampling_rate=WHISPER_RATE, return_tensors="pt", return_attention_mask=True)
        return inputs.to(self._model.device, self._model.dtype)
