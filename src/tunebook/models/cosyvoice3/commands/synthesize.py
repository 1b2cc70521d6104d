"""`tunebook cosyvoice3 synthesize`: speak a text, or a file of texts."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from tunebook.config.base import Section, Settings
from tunebook.config.parse import parse_flags
from tunebook.config.sections import DeviceName, ModelSource, TrainingConfig
from tunebook.device.runtime import import_torch, set_up_device
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.config.sampling import SamplingFlags
from tunebook.models.cosyvoice3.config.synthesis import FLOW_STEPS, FlowSteps, Precision, synthesis_precision
from tunebook.models.cosyvoice3.constants import PUBLISHED_MODEL
from tunebook.models.cosyvoice3.inference.output import (
    STANDARD_OUTPUT,
    OutputFolder,
    check_file,
    check_replaceable,
    write_audio,
    write_pieces,
)
from tunebook.models.cosyvoice3.inference.segmentation import is_speakable
from tunebook.models.cosyvoice3.inference.text_file import read_lines
from tunebook.models.cosyvoice3.locate import check_local_folder
from tunebook.models.cosyvoice3.modeling.sequence import prompt_and_text
from tunebook.utils import console
from tunebook.utils.text_io import is_encoding

if TYPE_CHECKING:  # they import torch, which --help and mistakes in the flags need not wait for
    from tunebook.models.cosyvoice3.inference.decoding import Decoded
    from tunebook.models.cosyvoice3.inference.synthesizer import Synthesizer
    from tunebook.models.cosyvoice3.inference.voices import Voice


@dataclass(frozen=True, kw_only=True)
class TextFileFlags(Section):
    """How --text-file is read."""

    encoding: str | None = None
    """The encoding of a --text-file that is not Unicode, such as gbk or cp1252. By default it is detected."""


@dataclass(frozen=True, kw_only=True)
class SynthesizeSettings(Settings):
    """Speak a text, or a file of texts, in a trained voice or in that of a clip.
    With no --model.path or --adapter, the published model speaks."""

    text: str = ""
    """What to say. A long text is split at sentences."""
    text_file: str | None = None
    """A file with a text on each line, or a table with the columns id and text."""
    output: str = ""
    """A .wav, .flac, .ogg or .mp3 file, or - for a WAV on standard output. With --text-file, a folder."""
    voice: str | None = None
    """The name of a voice stored in the model or the adapter. If there is only one, you can leave it out."""
    reference: bool = False
    """Give the LM a trained voice's stored clip as its prompt. By default only the flow gets that clip."""
    prompt_audio: str | None = None
    """A clip of up to 30 s, whose voice is copied."""
    prompt_text: str | None = None
    """The transcript of that clip. With it, the manner of speaking is copied too."""
    instruct: str | None = None
    """An instruction on how to speak, such as "Speak slowly." It is added after the voice's own instruction. If it ends
    in <|endofprompt|>, it replaces that one."""
    adapter: tuple[str, ...] = ()
    """The adapter/ folder of a LoRA run, or two: the LM's and the flow's. --model.path is then by default the adapter's
    base model."""
    seed: Annotated[int, Field(ge=0, le=2**63)] = 0
    """The random seed. The same seed gives the same speech."""
    speed: Annotated[float, Field(ge=0.25, le=4)] = 1.0
    """The speaking speed, from 0.25 to 4. The pitch does not change."""
    stream: bool = False
    """Write the audio piece by piece, while the LM is still decoding."""
    clean: bool = True
    """In a text of several lines, add a full stop after each heading, so that the voice pauses there."""
    batch_size: Annotated[int, Field(ge=1, le=1024)] = 16
    """The number of sentences that the LM decodes at once."""
    flow_steps: FlowSteps = FLOW_STEPS
    """The number of steps in which the flow makes a mel spectrogram. Its time is proportional to them."""
    precision: Precision = "auto"
    """The precision of the matmuls in the LM and the flow. auto is bf16 on an accelerator that supports it, and fp32
    elsewhere. int8 is for CPUs."""
    device: DeviceName = "auto"
    """The kind of device. auto takes the first available of npu, cuda and cpu."""
    model: ModelSource = ModelSource()
    sampling: SamplingFlags = SamplingFlags()
    data: TextFileFlags = TextFileFlags()

    def problems(self) -> list[str]:
        found = []
        if self.text_file is not None:
            found += self.without_effect("", "text", reason="with --text-file")
        elif not self.text:
            found.append("there is nothing to say: give --text or --text-file")
        if not self.output:
            found.append("--output is needed")
        if self.prompt_audio is None:
            found += self.without_effect("", "prompt_text", reason="without --prompt-audio")
        else:
            found += self.without_effect("", "voice", "reference", reason="with --prompt-audio")
        if self.instruct:
            found += self.without_effect("", "prompt_text", "reference", reason="with --instruct: the LM hears no clip")
        if self.stream:
            found += self.without_effect("", "speed", "batch_size", "text_file", reason="with --stream")
            if Path(self.output).suffix.lower() not in ("", ".wav"):
                found.append("--stream writes a WAV, so --output must end in .wav or be -")
        if self.text_file is None:
            found += self.data.without_effect("data", "encoding", reason="without --text-file")
        if self.data.encoding and not is_encoding(self.data.encoding):
            found.append(f"--data.encoding {self.data.encoding} is not an encoding; examples are gbk and cp1252")
        return found


def main(argv: list[str]) -> None:
    settings = parse_flags(SynthesizeSettings(), argv, prog="tunebook cosyvoice3 synthesize")

    output = STANDARD_OUTPUT if settings.output == "/dev/stdout" else Path(settings.output).expanduser()
    inputs = [Path(name).expanduser() for name in (settings.text_file, settings.prompt_audio) if name]
    if settings.text_file is not None:
        _speak_file(settings, Path(settings.text_file).expanduser(), output, inputs)
        return
    check_file(output, inputs)
    check_replaceable(output)
    with contextlib.redirect_stdout(sys.stderr if output == STANDARD_OUTPUT else sys.stdout):
        _speak_text(settings, settings.text, output)


def _speak_text(settings: SynthesizeSettings, text: str, output: Path) -> None:
    _check_text(text, settings.instruct, "--text")
    if not is_speakable(prompt_and_text(text)[1]):
        raise UserError("--text has nothing to say: it is empty, or all punctuation")
    synthesizer, voice, options = _load(settings)
    segments: list[Decoded] = []

    def waves() -> Iterator[Any]:
        for piece in synthesizer.stream(text, voice, **options):
            segments.extend(piece.segments)
            yield piece.wave

    if settings.stream:
        samples = write_pieces(output, waves(), synthesizer.rate, live=True)
    else:
        [speech] = synthesizer.speak([text], voice, speed=settings.speed, batch_size=settings.batch_size, **options)
        samples, segments = len(speech.wave), speech.segments
        if samples:
            write_audio(output, speech.wave, speech.rate)
    if not samples:
        raise UserError(_explain_fault(segments))
    if fault := _explain_fault(segments):
        console.warn(fault)
    console.log_info(f"Wrote {samples / synthesizer.rate:.1f} s to {output}")


def _speak_file(settings: SynthesizeSettings, path: Path, output: Path, inputs: Sequence[Path]) -> None:
    lines = read_lines(path, settings.data.encoding)
    names = [f"{line.name}.wav" for line in lines]
    folder = OutputFolder(output, names, inputs)
    texts = [_check_text(line.text, settings.instruct, line.origin, line.instruct) for line in lines]
    synthesizer, voice, options = _load(settings)
    size, silent = settings.batch_size, 0
    folder.expect(names)
    try:
        with console.progress("speaking", len(lines), "text") as bar:
            for start in range(0, len(lines), size):
                batch = texts[start : start + size]
                speeches = synthesizer.speak(batch, voice, speed=settings.speed, batch_size=size, **options)
                for line, name, speech in zip(lines[start : start + size], names[start:], speeches, strict=False):
                    if fault := _explain_fault(speech.segments):
                        console.warn(f"{line.origin}: {fault}")
                    folder.write(name, line.text, speech)
                    silent += not speech.seconds
                bar.update(len(batch))
    finally:
        folder.save()
    if silent == len(lines):
        raise UserError(f"no text in {path} yields speech")
    console.log_info(f"Wrote {len(lines) - silent:,} of {len(lines):,} texts to {output}")


def _check_text(text: str, instruct: str | None, origin: str, own_instruct: str = "") -> str:
    """Refuse a text that cannot be tokenized. Return it behind its row's instruction, as a training corpus would."""
    try:
        (text + (instruct or "")).encode()
        text = "".join(prompt_and_text(text, own_instruct)) if own_instruct else text
        prompt_and_text(text, instruct)
    except UnicodeError:
        raise UserError(f"{origin} or --instruct is not UTF-8: check the terminal's encoding") from None
    except UserError as error:
        raise UserError(f"{origin}: {error}") from error
    return text


def _load(settings: SynthesizeSettings) -> tuple["Synthesizer", "Voice", dict[str, Any]]:
    """Load the model and the voice. The dict has the options that `speak` and `stream` share."""
    check_local_folder(settings.model.path or PUBLISHED_MODEL)
    import_torch()  # first, as it explains a torch_npu that does not load
    from tunebook.models.cosyvoice3.inference.adapters import Adapter, base_of
    from tunebook.models.cosyvoice3.inference.synthesizer import Synthesizer
    from tunebook.models.cosyvoice3.inference.voices import read_prompt

    device = set_up_device(TrainingConfig(device=settings.device), "--device")
    precision = synthesis_precision(settings.precision, device)
    if settings.prompt_audio is not None:
        read_prompt(settings.prompt_audio)  # before a download
    adapters = [Adapter.open(path) for path in settings.adapter]
    path = settings.model.path or (base_of(adapters) if adapters else PUBLISHED_MODEL)
    synthesizer = Synthesizer.load(
        path, settings.adapter, settings.device, precision=precision, flow_steps=settings.flow_steps
    )
    if settings.prompt_audio is not None:
        voice = synthesizer.clone(settings.prompt_audio, settings.prompt_text or "")
    else:
        voice = synthesizer.voice(settings.voice, settings.reference)
        if not synthesizer.voices:
            console.log_info(
                "This model stores no voice, so the speaker is arbitrary; --prompt-audio CLIP chooses one."
            )
    sampling = settings.sampling.applied_to(synthesizer.sampling)
    options = {"instruct": settings.instruct, "seed": settings.seed, "sampling": sampling, "clean": settings.clean}
    return synthesizer, voice, options


def _explain_fault(segments: Sequence["Decoded"]) -> str | None:
    """Say why a text gave no speech, or only a part of it."""
    if not segments:
        return "the text has nothing to say: it is empty, or all punctuation"
    if empty := sum(not segment.tokens for segment in segments):
        what = "the text" if empty == len(segments) else "a part of the text"
        return (
            f"{what} yields no speech, as the model stopped at once: raise --sampling.min-ratio, or try another --seed"
        )
    if any(segment.stop_id is None for segment in segments):
        return "the model did not stop by itself, and was cut off: try another --seed, or raise --sampling.max-ratio"
    return None
