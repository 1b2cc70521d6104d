"""Voices: made from a clip, and stored by name in `spk2info.pt` as CosyVoice reads them."""

import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tunebook.audio import decode
from tunebook.audio.clip import AudioRef
from tunebook.audio.features import MEL_RATE, WHISPER_RATE, log_mel_24k, resample
from tunebook.errors import UserError, first_line
from tunebook.models.cosyvoice3.modeling.flow import FRAMES_PER_TOKEN
from tunebook.models.cosyvoice3.modeling.flow_network import MEL_BINS
from tunebook.models.cosyvoice3.modeling.frontend import Frontend
from tunebook.models.cosyvoice3.modeling.sequence import prompt_and_text
from tunebook.models.cosyvoice3.modeling.tokenizer import END_OF_PROMPT
from tunebook.utils.files import atomic

SHORTEST_PROMPT, LONGEST_PROMPT = 0.25, 30
_QUIETEST = 10 ** (-70 / 20)
_INSTRUCT, _LANGUAGE = "instruct_token", "language"
"""Our additions to an entry; the first is for a voice with no clip. CosyVoice ignores them."""

AudioSource = str | Path | AudioRef | decode.Audio


@dataclass(frozen=True, kw_only=True, eq=False)
class Voice:
    """What the LM and the flow are given to sound like one speaker."""

    speaker: Any
    """The speaker vector that the flow gets: an array or tensor of 192 values."""
    prompt: tuple[int, ...] = ()
    """Text ids: an instruction and its end marker, then the clip's transcript. Either may be missing."""
    tokens: tuple[int, ...] = ()
    """The speech tokens of the reference clip, if there is one."""
    mel: torch.Tensor = field(default_factory=lambda: torch.zeros(0, MEL_BINS), repr=False)
    """[2 * tokens, 80] of that clip."""
    trained: bool = False
    """Whether a run was trained on this voice, so that the LM needs no clip."""
    language: str | None = None
    """The language that it was trained in. Numbers are read in it, unless a text is clearly in another."""

    def parts(self, marker: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Split the prompt into instruction and transcript, given the id of the marker between them."""
        cut = self.prompt.index(marker) + 1 if marker in self.prompt else 0
        return self.prompt[:cut], self.prompt[cut:]

    def instruction(self, tokenizer: Any) -> str:
        """Give the voice's own instruction without its marker, or "" if it has none."""
        own, _ = self.parts(tokenizer.convert_tokens_to_ids(END_OF_PROMPT))
        return tokenizer.decode(own[:-1], clean_up_tokenization_spaces=False)

    def with_clip(self, tokens: Sequence[int], mel: torch.Tensor) -> "Voice":
        """Add a reference clip. Its tokens and mel are cut to the shorter, at two frames to a token."""
        count = min(len(tokens), len(mel) // FRAMES_PER_TOKEN)
        return replace(self, tokens=tuple(tokens[:count]), mel=mel[: count * FRAMES_PER_TOKEN])


def clone_voice(audio: AudioSource, text: str, frontend: Frontend, tokenizer: Any) -> Voice:
    """Make a voice from a clip. `text` is its transcript, or empty. An instruction and its marker may precede it."""
    prompt, transcript = prompt_and_text(text)
    wave, rate = read_prompt(audio)
    narrow = resample(wave, rate, WHISPER_RATE)
    voice = Voice(
        speaker=torch.from_numpy(frontend.speaker_vector(narrow)),
        prompt=tuple(tokenizer.encode(prompt + " ".join(transcript.split()))),
    )
    return voice.with_clip(frontend.speech_tokens(narrow).tolist(), log_mel_24k(resample(wave, rate, MEL_RATE)))


def read_prompt(audio: AudioSource) -> tuple[torch.Tensor, int]:
    """Read a clip as mono samples and their rate. Refuse one that cannot serve as a prompt."""
    if isinstance(audio, str | Path):
        audio = AudioRef(str(Path(audio).expanduser().absolute()))
    name = f"the voice prompt {audio.path}" if isinstance(audio, AudioRef) else "the voice prompt"

    def check(seconds: float, rate: int) -> None:
        if not SHORTEST_PROMPT <= seconds <= LONGEST_PROMPT:
            limits = f"it must last {SHORTEST_PROMPT} to {LONGEST_PROMPT} s, and 3 to 10 s is best"
            raise UserError(f"{name} lasts {seconds:.2f} s: {limits}")
        if rate < WHISPER_RATE:
            raise UserError(f"{name} is sampled at {rate} Hz: record it at {WHISPER_RATE} Hz or more")

    if isinstance(audio, AudioRef):
        try:
            check(*decode.probe(audio))  # before hours of audio are decoded
            audio = decode.load(audio)
        except decode.AudioError as error:
            raise UserError(f"cannot read the voice prompt {error}") from error
    mono = decode.Audio(np.array(audio.samples, np.float32, ndmin=2), audio.rate).mono()
    check(len(mono) / audio.rate, audio.rate)
    if not mono.std() > _QUIETEST:
        raise UserError(f"{name} is silent: give a clip in which the voice is heard")
    return torch.from_numpy(mono), audio.rate


def read_voices(path: Path) -> dict[str, Voice]:
    """Read the voices in a file. A missing file holds none."""
    voices = {}
    for name, entry in _entries(path).items():
        try:
            voices[str(name)] = replace(_from_entry(entry), language=str(entry.get(_LANGUAGE, "")) or None)
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            fault = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
            raise UserError(f"{path}: {name} is neither a trained nor a cloned voice ({fault})") from error
    return voices


def write_voices(path: Path, voices: Mapping[str, Voice], keep: Path | None = None) -> None:
    """Save voices as CosyVoice reads them. The entries of the file `keep` are carried over, unless replaced."""
    entries = _entries(keep) if keep else {}
    for name, voice in voices.items():
        entries[name] = _to_entry(voice) | ({_LANGUAGE: voice.language} if voice.language else {})
    with atomic(path) as temporary, temporary.open("wb") as file:
        torch.save(entries, file)


def _entries(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        if zipfile.is_zipfile(path):  # torch.save writes checksums, but torch.load does not compare them
            with zipfile.ZipFile(path) as archive:
                if archive.testzip():
                    raise zipfile.BadZipFile
        entries = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # unpickling damaged bytes can raise anything
        raise UserError(f"{path} is damaged, or holds more than plain tensors: copy it again") from error
    if not isinstance(entries, dict) or not all(isinstance(entry, dict) for entry in entries.values()):
        raise UserError(f"{path} does not hold voices by name")
    return entries


def _to_entry(voice: Voice) -> dict[str, torch.Tensor]:
    """Build a voice's entry. CosyVoice reads only the keys of the mode in use, so it can be trained and cloned."""
    speaker = torch.tensor(np.asarray(voice.speaker), dtype=torch.float32).view(1, -1)
    prompt, tokens = (torch.tensor([ids], dtype=torch.int32) for ids in (voice.prompt, voice.tokens))
    if not voice.tokens:
        return {"embedding": speaker} | ({_INSTRUCT: prompt} if voice.prompt else {})
    entry = {
        "prompt_text": prompt,
        "llm_prompt_speech_token": tokens,
        "flow_prompt_speech_token": tokens,
        "prompt_speech_feat": voice.mel[None].clone(),
    }
    entry |= {f"{key}_len": torch.tensor([value.shape[1]], dtype=torch.int32) for key, value in entry.items()}
    entry |= {"llm_embedding": speaker, "flow_embedding": speaker}
    return entry | ({"embedding": speaker} if voice.trained else {})


def _from_entry(entry: Mapping[str, Any]) -> Voice:
    def ids(key: str) -> tuple[int, ...]:
        return tuple(torch.as_tensor(entry.get(key, [])).long().flatten().tolist())

    trained = "embedding" in entry
    speaker = torch.as_tensor(entry["embedding" if trained else "flow_embedding"]).detach().float().flatten()
    if not (tokens := ids("flow_prompt_speech_token")):
        return Voice(speaker=speaker, prompt=ids(_INSTRUCT), trained=trained)
    mel = torch.as_tensor(entry["prompt_speech_feat"]).detach().float().reshape(-1, MEL_BINS)
    return Voice(speaker=speaker, prompt=ids("prompt_text"), trained=trained).with_clip(tokens, mel)
