"""`tunebook cosyvoice3 synthesize`: speak a text, an article or a file of texts."""

import contextlib
import datetime
import itertools
import sys
from collections.abc import Generator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import numpy as np
from pydantic import Field

from tunebook.config.base import Section
from tunebook.config.parse import parse_flags
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.commands.speaking import SpeakingSettings, choose_voice, load, load_prompter
from tunebook.models.cosyvoice3.inference.output import (
    STANDARD_OUTPUT,
    OutputFolder,
    check_file,
    check_replaceable,
    is_one_file,
    write_pieces,
)
from tunebook.models.cosyvoice3.inference.segmentation import is_speakable, paragraphs
from tunebook.models.cosyvoice3.inference.text_file import Line, is_table, read_article, read_lines
from tunebook.models.cosyvoice3.modeling.sequence import prompt_and_text
from tunebook.utils import console
from tunebook.utils.text_io import is_encoding

if TYPE_CHECKING:  # they import torch, which --help and mistakes in the flags need not wait for
    from tunebook.models.cosyvoice3.inference.narration import Narrator, Piece
    from tunebook.models.cosyvoice3.inference.prompter import Prompter
    from tunebook.models.cosyvoice3.inference.voices import Voice

_SOUND = "reference prompt_audio instruct seed speed pause stream batch_size flow_steps precision device"
"""The settings that change only the sound."""


@dataclass(frozen=True, kw_only=True)
class TextFileFlags(Section):
    """How --text-file is read."""

    encoding: str | None = None
    """The encoding of a --text-file that is not Unicode, such as gbk or cp1252. By default it is detected."""


@dataclass(frozen=True, kw_only=True)
class SynthesizeSettings(SpeakingSettings):
    """Speak a text, an article or a file of texts, in a trained voice or in that of a clip.
    With no --model.path or --adapter, the published model speaks."""

    text: str = ""
    """What to say. A long text is split at sentences."""
    text_file: str | None = None
    """An article or a chapter, to read into one audio file. If --output is a folder: a file with a text on each line,
    or a table with the columns id and text."""
    output: str = ""
    """A .wav, .flac, .ogg or .mp3 file, or - for a WAV on standard output. With --text-file, it can be a folder."""
    print_text: bool = False
    """Print the text as it will be spoken, a segment on each line. Without --output, nothing is spoken."""
    speed: Annotated[float, Field(ge=0.25, le=4)] = 1.0
    """The speaking speed, from 0.25 to 4. The pitch does not change."""
    stream: bool = False
    """Write the audio piece by piece, while the LM is still decoding."""
    batch_size: Annotated[int, Field(ge=1, le=1024)] = 16
    """The number of sentences that the LM decodes at once."""
    data: TextFileFlags = TextFileFlags()

    def problems(self) -> list[str]:
        found = super().problems()
        if self.text_file is not None:
            found += self.without_effect("", "text", reason="with --text-file")
        elif not self.text:
            found.append("there is nothing to say: give --text or --text-file")
        if not self.output and self.print_text:
            found += self.without_effect("", *_SOUND.split(), reason="without --output")
            found += self.sampling.without_effect("sampling", *asdict(self.sampling), reason="without --output")
        elif not self.output:
            found.append("--output is needed")
        if self.stream:
            found += self.without_effect("", "speed", "batch_size", reason="with --stream")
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
    path = None if settings.text_file is None else Path(settings.text_file).expanduser()
    is_one = path is None or settings.stream or (is_one_file(output) if settings.output else not is_table(path))
    if is_one and settings.output:
        check_file(output, inputs)
        check_replaceable(output)
    with contextlib.redirect_stdout(sys.stderr if output == STANDARD_OUTPUT else sys.stdout):
        if path is None:
            lines = [Line("", settings.text, "--text")]
        else:
            lines = [read_article(path, settings.data.encoding)] if is_one else read_lines(path, settings.data.encoding)
        for line in lines:
            _check_text(line, settings.instruct)
        if not any(is_speakable(prompt_and_text(line.text)[1]) for line in lines):
            raise UserError(f"{path or '--text'} has nothing to say: it is empty, or all punctuation")
        if not settings.output:
            _count_segments(settings, lines, *load_prompter(settings))
        elif is_one:
            _speak_into_file(settings, lines[0], output)
        else:
            _speak_into_folder(settings, lines, output, inputs)


def _speak_into_file(settings: SynthesizeSettings, line: Line, output: Path) -> None:
    narrator = _load_narrator(settings)
    with contextlib.closing(_narrate(settings, [line], narrator)) as pieces:
        samples = write_pieces(output, (piece.wave for piece in pieces), narrator.synthesizer.rate, settings.stream)
    if not samples:
        raise UserError(f"{line.origin} yields no speech")
    console.log_info(f"Wrote {samples / narrator.synthesizer.rate:.1f} s to {output}")


def _speak_into_folder(settings: SynthesizeSettings, lines: list[Line], output: Path, inputs: Sequence[Path]) -> None:
    names = [f"{line.name}.wav" for line in lines]
    folder = OutputFolder(output, names, inputs)
    narrator, written = _load_narrator(settings), 0
    from tunebook.models.cosyvoice3.inference.synthesizer import Speech

    folder.expect(names)
    try:
        for index, group in itertools.groupby(_narrate(settings, lines, narrator), lambda piece: piece.text):
            _, waves, _, segments = zip(*group, strict=True)
            speech = Speech(np.concatenate(waves), narrator.synthesizer.rate, list(filter(None, segments)))
            folder.write(names[index], lines[index].text, speech)
            written += bool(speech.seconds)
    finally:
        folder.save()
    if not written:
        raise UserError(f"no text in {settings.text_file} yields speech")
    console.log_info(f"Wrote {written:,} of {len(lines):,} texts to {output}")


def _narrate(settings: SynthesizeSettings, lines: Sequence[Line], narrator: "Narrator") -> Generator["Piece"]:
    """Speak the texts under a progress bar, and name each segment that fails, with its time in its text's audio."""
    from tunebook.models.cosyvoice3.inference.narration import Piece

    texts = list(map(_with_instruction, lines))
    counts = _count_segments(settings, lines, narrator.synthesizer.prompter, narrator.voice)
    for index in (index for index, count in enumerate(counts) if not count):
        console.warn(f"{lines[index].origin}: the text has nothing to say: it is empty, or all punctuation")
        yield Piece(index, np.zeros(0, np.float32))
    pieces = narrator.stream(*texts) if settings.stream else narrator.speak(texts, settings.speed, settings.batch_size)
    starts, ends = [0] * len(lines), [0] * len(lines)
    with console.progress("speaking", sum(counts), "segment", leave=sum(counts) > 1) as bar:
        for piece in pieces:
            ends[piece.text] += len(piece.wave)
            if fault := _explain_fault(piece):
                time = datetime.timedelta(seconds=starts[piece.text] // narrator.synthesizer.rate)
                console.warn(f"{lines[piece.text].origin}: at {time}, {piece.words.strip()!r} {fault}")
            if piece.decoded or not piece.words:  # the end of a segment, or a pause
                starts[piece.text] = ends[piece.text]
            bar.update(bool(piece.decoded))
            yield piece


def _count_segments(
    settings: SynthesizeSettings, lines: Sequence[Line], prompter: "Prompter", voice: "Voice | None"
) -> list[int]:
    """Count each text's segments, and print them if asked to."""
    counts = []
    for line in lines:
        script = [
            prompter.segments(paragraph, settings.clean, voice) for paragraph in paragraphs(line.text, settings.clean)
        ]
        counts.append(sum(map(len, script)))
        for segments in script if settings.print_text else ():
            console.log_info("".join(f"{segment.strip()}\n" for segment in segments))
    return counts


def _check_text(line: Line, instruct: str | None) -> None:
    """Refuse a text that cannot be tokenized."""
    try:
        (line.text + (instruct or "")).encode()
        prompt_and_text(_with_instruction(line), instruct)
    except UnicodeError:
        raise UserError(f"{line.origin} or --instruct is not UTF-8: check the terminal's encoding") from None
    except UserError as error:
        raise UserError(f"{line.origin}: {error}") from error


def _with_instruction(line: Line) -> str:
    """Put a text behind its row's instruction, as a training corpus would."""
    return "".join(prompt_and_text(line.text, line.instruct)) if line.instruct else line.text


def _load_narrator(settings: SynthesizeSettings) -> "Narrator":
    synthesizer = load(settings)
    from tunebook.models.cosyvoice3.inference.narration import Narrator

    voice = choose_voice(settings, synthesizer)
    return Narrator(synthesizer, voice, settings.instruct, settings.seed, settings.clean, settings.pause)


def _explain_fault(piece: "Piece") -> str | None:
    if piece.decoded and not piece.decoded.tokens:
        return "yields no speech, as the model stopped at once: raise --sampling.min-ratio, or try another --seed"
    if piece.decoded and piece.decoded.stop_id is None:
        return "was cut off, as the model did not stop by itself: try another --seed, or raise --sampling.max-ratio"
    return None
