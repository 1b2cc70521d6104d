"""`tunebook cosyvoice3 voice`: from one person's recordings to a model that speaks in their voice."""

import itertools
import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Literal

from tunebook.config.base import Settings
from tunebook.config.flags import flag_names, split_flags
from tunebook.config.launcher import Ranks, check_process_count
from tunebook.config.parse import given_flags
from tunebook.config.values import convert
from tunebook.config.yaml_io import read_document
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.checks import check_inputs
from tunebook.models.cosyvoice3.config.presets import lora, voice_name_problems
from tunebook.models.cosyvoice3.voice.request import PROGRAM, Documents, VoiceRequest
from tunebook.training.setup import checked_run
from tunebook.utils.console import log_info

_USAGE = f"{PROGRAM} RECORDINGS --name NAME --output OUT"
_ABOUT = f"""\
{_USAGE} [options] [training flags]

Make one voice: cut and transcribe the recordings, check the clips, train LoRA on the LM and on the flow, keep those
that make the speech better, and export them. The same command again goes on where it stopped. You need the speaker's
consent.

RECORDINGS is one audio or video file, a folder of them, or a corpus that has transcripts.

Every flag of `tunebook cosyvoice3 train --help` works too, and wins over what this command chooses. For example:
  --model.path MODEL          the model to start from
  --data.language en          the language that Whisper hears
  --data.speaker LABEL        whose voice, if not the main speaker's; or --data.speaker-sample FILE
  --data.whisper-model NAME   openai/whisper-small is quicker on a CPU
  --training.epochs N         the most passes over the clips
  --model.train-module flow   train only this network, or only the llm
  --evaluation.scores off     no scores: export the best checkpoints by loss, with audio samples
  --dry-run                   list the stages and the settings, and stop"""


@dataclass(frozen=True, kw_only=True)
class VoiceFlags(Settings):
    """The flags that `voice` has and training has not."""

    # Training's names for the same things, which its messages use.
    ALIASES: ClassVar = {"--export.voice-name": "--name", "--training.output-dir": "--output"}
    REPEATED = ("config", "llm_config", "flow_config")  # RECORDINGS may follow them

    name: str = ""
    """The voice's name in the exported model."""
    output: str = ""
    """The folder for the transcripts, the run and the model."""
    stop_after: Literal["transcription", "check"] | None = None
    """Stop after this stage, so that you can correct the transcripts."""
    merge_speakers: bool = False
    """Treat all speakers as one person, and leave none out."""
    retrain: bool = False
    """If the settings have changed, train again. The earlier run is kept under another name."""
    config: tuple[str, ...] = ()
    """A YAML or JSON file of training settings. Repeat the flag for more files."""
    llm_config: tuple[str, ...] = ()
    """Such a file for the LM's run alone. It wins over the flags."""
    flow_config: tuple[str, ...] = ()
    """Such a file for the flow's run alone. It wins over the flags."""


def main(argv: list[str]) -> None:
    request = parse_request(argv)
    try:
        run = checked_run(request.config(), check_inputs)

        from tunebook.models.cosyvoice3.voice.pipeline import VoicePipeline

        pipeline = VoicePipeline(request, run)
        if run.config.dry_run:
            pipeline.dry_run()
        else:
            pipeline.make_voice()
    except KeyboardInterrupt:
        log_info(f"\nStopped. To go on from here:\n  {request.resume_command}")
        raise


def parse_request(argv: list[str]) -> VoiceRequest:
    """Read the command line: the recordings, this command's own flags, and any of training's."""
    own, rest = split_flags(VoiceFlags(), argv, PROGRAM, _ABOUT, add_help=True)
    if any(word.partition("=")[0] == "--preset" for word in rest):
        raise UserError("--preset has no effect, as this command sizes the lora preset itself: give single flags")
    paths = list(itertools.takewhile(lambda word: not word.startswith("-"), rest))
    rest = rest[len(paths) :]
    flags = given_flags(lora(), rest, PROGRAM, others=flag_names(own)) if rest else {}
    paths += flags.pop("data.path", ())
    if not paths or not paths[0]:
        raise UserError(f"RECORDINGS is needed, ahead of the flags: {_USAGE}")
    if len(paths) > 1:
        raise UserError(f"RECORDINGS is one file or folder, not {len(paths)}: put them in a folder, and give that")
    if not own.name or not own.output:
        raise UserError(f"{'--output' if own.name else '--name'} is needed: {_USAGE}")
    check_process_count(ranks := Ranks.from_environment())
    if ranks.world_size > 1:
        raise UserError(f"{PROGRAM} is one process on one device. For several, use `tunebook cosyvoice3 train`.")
    request = VoiceRequest(
        recordings=paths[0],
        name=_parse_name(own.name),
        output=Path(own.output).expanduser().absolute(),
        stop_after=own.stop_after,
        merge_speakers=own.merge_speakers,
        retrain=own.retrain,
        documents=_read_documents(own.config),
        network_documents={"llm": _read_documents(own.llm_config), "flow": _read_documents(own.flow_config)},
        flags=flags,
        resume_command=f"{PROGRAM} {shlex.join(_without_stops(argv))}",
    )
    request = replace(request, networks=request.asked_networks())
    if request.config().learns_from_readings:
        raise UserError("DPO and GRPO learn no voice: make the voice, then see `tunebook cosyvoice3 pairs --help`")
    request.check()
    return request


def _read_documents(names: tuple[str, ...]) -> Documents:
    return [(name, read_document(Path(name).expanduser())) for name in names]


def _parse_name(name: str) -> str:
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
