"""The command line of `voice`: a few options of its own, and any of training's flags."""

import argparse
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

from tunebook.config.launch_files import LaunchSettings
from tunebook.config.launcher import Ranks, check_process_count
from tunebook.config.parse import given_flags, with_document
from tunebook.config.values import convert, override
from tunebook.config.yaml_io import read_document
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.config.presets import CosyVoice3Config, lora, voice_name_problems

PROGRAM = "tunebook cosyvoice3 voice"
_OPTIONS = "--name", "--output", "--stop-after", "--merge-speakers", "--retrain", "--config"
_ABOUT = """\
Make one voice: cut and transcribe the recordings, check the clips, train LoRA, judge the best checkpoint against
the base, and export it. The same command again goes on where it stopped. You need the speaker's consent.

RECORDINGS is one audio or video file, a folder of them, or a corpus that has transcripts."""
_MORE = """\
Every flag of `tunebook cosyvoice3 train --help` works too, and wins over what this command chooses. For example:
  --model.path MODEL            the model to start from; by default the published one
  --data.language en            the language that Whisper hears; by default it is detected for each clip
  --data.whisper-model NAME     openai/whisper-small is quicker on a CPU
  --training.epochs N           the most passes over the clips
  --evaluation.scores off       no verdict, only audio samples
  --dry-run                     print the plan and its times, and stop"""


@dataclass(frozen=True, kw_only=True)
class Request:
    recordings: str
    name: str
    output: Path
    stop_after: str | None
    merge_speakers: bool
    retrain: bool
    documents: list[tuple[str, dict[str, Any]]]
    flags: dict[str, Any]
    again: str
    """The command as it was typed, less what makes it stop early."""
    transcribed: bool = False
    """Whether the recordings have turned out to be a corpus with transcripts."""

    def config(self, chosen: Mapping[str, Any] | None = None) -> CosyVoice3Config:
        """The `lora` preset, then what this command has `chosen`, then the user's files and flags. Not yet checked."""
        config = override(lora(), chosen or {}, PROGRAM)
        config = replace(config, training=config.training.as_preset(), optimizer=config.optimizer.as_preset())
        for source, values in self.documents:
            config = with_document(config, values, source)
        config = LaunchSettings(override(config, self.flags, "the command line"), world_size=1).config
        data, evaluation = replace(config.data, path=(self.recordings,)), config.evaluation
        listens = evaluation.scores != "off" or evaluation.asks_for_scores
        if self.transcribed and listens and not data.needs_whisper:  # Whisper is left with the verdict to give
            usual = lora().data
            evaluation = evaluation.following(data)
            data = replace(data, whisper_model=usual.whisper_model, language=usual.language)
        return replace(
            config,
            data=data,
            evaluation=evaluation,
            training=replace(config.training, output_dir=str(self.output)),
            export=replace(config.export, voice_name=self.name),
        )

    def sets(self, name: str) -> bool:
        """Whether the user gives this setting, which is a whole number."""
        return self.config({name: 1}) == self.config({name: 2})


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. Usage: {PROGRAM} RECORDINGS --name NAME --output OUT")


def parse_request(argv: list[str]) -> Request:
    parser = _parser()
    own, rest = parser.parse_known_args(argv)
    while rest and not rest[0].startswith("-"):
        own.paths.append(rest.pop(0))
    if not own.paths or not own.paths[0]:
        parser.error("RECORDINGS is needed, ahead of any training flags")
    if len(own.paths) > 1:
        parser.error(f"RECORDINGS is one file or folder, not {len(own.paths)}: put them in a folder, and give that")
    if not own.output:
        parser.error("--output is empty")
    if any(word.partition("=")[0] == "--preset" for word in rest):
        raise UserError("--preset has no effect, as this command sizes the lora preset itself: give single flags")
    check_process_count(ranks := Ranks.from_environment())
    if ranks.world_size > 1:
        raise UserError(f"{PROGRAM} is one process on one device. For several, use `tunebook cosyvoice3 train`.")
    request = Request(
        recordings=own.paths[0],
        name=_checked_name(own.name),
        output=Path(own.output).expanduser().absolute(),
        stop_after=own.stop_after,
        merge_speakers=own.merge_speakers,
        retrain=own.retrain,
        documents=[(name, read_document(Path(name).expanduser())) for name in own.config],
        flags=given_flags(lora(), rest, PROGRAM, others=_OPTIONS) if rest else {},
        again=f"{PROGRAM} {shlex.join(_without_stops(argv))}",
    )
    if (config := request.config()).dpo.enabled:
        raise UserError("preference training needs pairs: make the voice, then see `tunebook cosyvoice3 pairs --help`")
    config.check()
    return request


def _parser() -> _Parser:
    parser = _Parser(
        PROGRAM,
        usage="%(prog)s RECORDINGS --name NAME --output OUT [options] [training flags]",
        description=_ABOUT,
        epilog=_MORE,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--name", required=True, help="the voice's name in the exported model")
    add("--output", required=True, metavar="OUT", help="the folder for the transcripts, the run and the model")
    add("--stop-after", "--stop_after", choices=("transcription", "check"), help="stop there, to correct the text")
    add("--merge-speakers", "--merge_speakers", action="store_true", help="the corpus's speakers are all one person")
    add("--retrain", action="store_true", help="if the settings have changed, set the earlier training aside")
    add("--config", action="append", default=[], metavar="FILE", help="a file of training settings")
    # Training's names for the same things, which its messages use.
    add("--data.path", dest="paths", nargs="+", action="extend", default=[], help=argparse.SUPPRESS)
    add("--export.voice-name", "--export.voice_name", dest="name", help=argparse.SUPPRESS)
    add("--training.output-dir", "--training.output_dir", dest="output", help=argparse.SUPPRESS)
    return parser


def _checked_name(name: str) -> str:
    if problems := voice_name_problems("--name", name):
        raise UserError(problems[0])
    if not name.isprintable() or name != name.strip() or convert(name, str | None, "--name") is None:
        raise UserError(
            f"--name cannot be {name!r}: it must be visible text with no outer spaces, and not none or null"
        )
    return name


def _without_stops(argv: list[str]) -> list[str]:
    kept, words = [], iter(argv)
    for word in words:
        name = word.partition("=")[0].replace("_", "-")
        if name not in ("--stop-after", "--dry-run"):
            kept.append(word)
        elif name == "--stop-after" and "=" not in word:
            next(words)
    return kept
