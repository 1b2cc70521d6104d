"""The stages of `voice`, in order. Each is another command's code, and picks up its own unfinished work."""

import contextlib
import io
import shlex
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tunebook.audio.corpora import read_corpus
from tunebook.config.parse import dump_config
from tunebook.config.values import override
from tunebook.data.cache import hash_key
from tunebook.device.memory import release_memory
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.checks import check_inputs
from tunebook.models.cosyvoice3.config.presets import CosyVoice3Config
from tunebook.models.cosyvoice3.constants import FLOW_WEIGHTS, SPEAKER_ENCODER, SPEECH_TOKENIZER, SYNTHESIS_FILES
from tunebook.models.cosyvoice3.data import prepare_output, store
from tunebook.models.cosyvoice3.data.flow_dataset import only_clean
from tunebook.models.cosyvoice3.data.mels import has_audio
from tunebook.models.cosyvoice3.data.report import build_report, summarize
from tunebook.models.cosyvoice3.data.sources import open_sources
from tunebook.models.cosyvoice3.data.speakers import SpeakerFinder
from tunebook.models.cosyvoice3.data.splits import LoadedSplits, data_fingerprint, select
from tunebook.models.cosyvoice3.data.store import numbers, prepared_root
from tunebook.models.cosyvoice3.dry_run import build_sketch
from tunebook.models.cosyvoice3.evaluation.callback import SCORING_FAILED
from tunebook.models.cosyvoice3.evaluation.verdict import FEWEST_CLIPS
from tunebook.models.cosyvoice3.evaluation.voice_models import check_prompt
from tunebook.models.cosyvoice3.export.choice import NETWORKS, read_choice
from tunebook.models.cosyvoice3.export.model_card import speaking_command
from tunebook.models.cosyvoice3.locate import open_folder
from tunebook.models.cosyvoice3.voice import sizing
from tunebook.models.cosyvoice3.voice.handover import hand_over, why_unscored
from tunebook.models.cosyvoice3.voice.request import FLOW_RUN, VoiceRequest
from tunebook.models.cosyvoice3.voice.runs import resume_conflicts, train_network
from tunebook.models.cosyvoice3.voice.speaker import check_speakers, keep_one_speaker
from tunebook.models.cosyvoice3.voice.state import VoiceFolder
from tunebook.models.cosyvoice3.voice.survey import survey
from tunebook.report import Verdict, read_judgement
from tunebook.training.checkpoints import CONFIG, list_checkpoints, newest_whole
from tunebook.training.context import Run
from tunebook.training.export import MARK
from tunebook.training.jobs import defaults_of_run, finished_exports
from tunebook.utils.console import log_info, warn


class VoicePipeline:
    """Transcription, the check of the clips and the training of one voice, in one output folder."""

    def __init__(self, request: VoiceRequest, run: Run[CosyVoice3Config]) -> None:
        """Look at the recordings and the output folder, and refuse what cannot work."""
        self.run, self.output = run, VoiceFolder(request.output, request.recordings, request.name)
        self.output.check_table()
        check_prompt(run.config)
        has_begun = (request.output / CONFIG).is_file() and not request.retrain
        self._former_defaults = defaults_of_run(run.config, request.output) if has_begun else {}
        data = replace(request, transcribed=bool(prepared_root(request.recordings))).config().data
        is_read_again = Path(request.recordings).expanduser().exists() and not run.config.dry_run
        with _silence() if is_read_again else contextlib.nullcontext():
            self.survey = survey(data, run.config.model.path)
        self.request = replace(request, transcribed=self.survey.raw_source is None)
        if self.request.transcribed and request.stop_after == "transcription":
            raise UserError(f"{request.recordings} has transcripts, so there is no transcription to stop after")
        check_speakers(self.request, self.survey)
        self.base = open_folder(run.config.model.path)
        self.can_speak = self.base.flow_weights.is_file()
        self.chosen: dict[str, dict[str, Any]] = {}
        """The settings that this command has chosen for each network, by dotted name. The user's win over them."""
        if not self.can_speak:
            self._leave_out_flow(f"the model has no {FLOW_WEIGHTS}")
        for network in self.request.networks[1:]:  # `run` has checked the first
            check_inputs(self._config(network))

    def make_voice(self) -> None:
        """Run the stages. A signal that stops the training raises KeyboardInterrupt."""
        request, output = self.request, self.output
        with output.lock():
            self._list_stages()
            if (source := self._prepare()) is None or request.stop_after:
                self._pause(source)
                return
            self._settle_networks()
            table_stamp, result_key = _stamp(output.table), self._result_key()
            if self._is_finished():
                log_info("Nothing has changed since this voice was finished.")
            else:
                configs = self._plan_training(source)
                output.update(finished=None)
                best: dict[str, Path] = {}
                for config in configs:
                    release_memory(self.run.device)
                    best[config.model.train_module] = train_network(config)
                release_memory(self.run.device)
                hand_over(configs[0], best, self.run.device)
                if not self._verdict().reason.startswith(SCORING_FAILED):  # or the next command tries again
                    output.update(finished=result_key)
        log_info(self._verdict().sentence)
        if (choice := read_choice(output.root)) and not choice.kept:
            paths = shlex.join(str(output.root / path) for path in choice.checkpoints.values())
            log_info(f"No tuned network is in the export. `export --checkpoint` takes them from {paths}")
        if _stamp(output.table) != table_stamp:
            warn(f"{output.table} was edited during the training. To train on that text, give this command again.")
        if earlier := sorted(output.root.glob("export.old-*")):
            size = _total_size(path for export in earlier for path in export.rglob("*"))
            names = ", ".join(path.name for path in earlier)
            log_info(f"Earlier models take {_format_bytes(size)}: {names}. Delete those that you do not need.")
        log_info(f"Listen to it in {output.root / 'report.html'}. To speak in it, with the speaker's consent:")
        command = speaking_command(str(output.root / "export"), [request.name], bool(choice and choice.reference))
        log_info(f"  {command}")

    def dry_run(self) -> None:
        """List the stages and the settings that training would get. Write nothing."""
        if not len(seconds := self.survey.seconds):
            raise UserError(f"{self.request.recordings} has no usable clip; without --dry-run, the check says why")
        self._list_stages()
        if (source := self._last_check()) is None:
            log_info("If the check keeps every clip:")
            self._choose(
                sizing.choose_split(len(seconds)), sizing.choose_sizes(seconds, sizing.network_widths(self.base))
            )
            self._fit_machine(seconds, on_set=False)
            return
        log_info("If the clips and their text are as they were at the last check:")
        self._settle_networks()
        if self._is_finished():
            log_info("This voice is finished, and nothing is left to do.")
        else:
            self._plan_training(source)

    def _list_stages(self) -> None:
        request, config, stages = self.request, self._config(), {}
        if not request.transcribed:
            length = _format_duration(self.survey.seconds.sum())
            stages["transcribe"] = f"cut {length} at its pauses, for {config.data.whisper_model}"
        stages["check"] = "filter the clips, and extract their speech tokens"
        networks = " and then the ".join(NETWORKS[network] for network in request.networks)
        stages["train"] = f"fine-tune the {networks}, with settings that suit the amount of speech"
        if not why_unscored(config, self.can_speak, self.run.device):
            stages["judge"] = "choose the networks to keep on the validation clips, and judge them on the test clips"
        elif self.can_speak and config.evaluation.samples:
            stages["judge"] = "the base and the best checkpoints say a few test clips"
        stages["export"] = f"a model of {_format_bytes(self._export_size())} with the voice, and the report"
        last = "transcribe" if request.stop_after == "transcription" else request.stop_after
        log_info(f"The voice {request.name}, from {request.recordings}. Make it only with the speaker's consent.")
        log_info("Each stage skips the work that it has done before:")
        for number, (name, work) in enumerate(stages.items(), 1):
            log_info(f"  {number}. {name:<10} {work}")
            if name == last:
                log_info("     It stops here, for you to correct the text.")

    def _config(
        self, network: str | None = None, batch_layout: dict[str, Any] | None = None, on_set: bool = False
    ) -> CosyVoice3Config:
        """Build the settings so far. Training reads the prepared set, and the earlier stages the recordings."""
        network = network or self.request.networks[0]
        config = self.request.config(self.chosen.get(network, {}) | (batch_layout or {}), network)
        config = override(config, self._former_defaults, str(self.output.root))
        config.check()
        model = replace(config.model, path=self.run.config.model.path)  # made absolute
        data = replace(config.data, path=(str(self.output.data),)) if on_set else config.data
        return replace(config, model=model, data=data)

    def _choose(self, shared: dict[str, Any], sizes: dict[str, dict[str, Any]]) -> None:
        self.chosen = {
            network: sizing.choose_settings(self.request, network, shared | sizes.get(network, {}), self.can_speak)
            for network in self.request.networks
        }

    def _settle_networks(self) -> None:
        """Leave out the flow if the folder began without it, or if the prepared set cannot train it."""
        if not self.output.state.networks:
            self._leave_out_flow("this voice was begun without the flow; add --retrain to train both")
        elif not list_checkpoints(self.output.root / FLOW_RUN):
            with _silence():
                [source] = open_sources(self._config(on_set=True).data, self.base)
            if not has_audio(source):
                self._leave_out_flow(f"the flow learns from audio, which {self.request.recordings} lacks")

    def _leave_out_flow(self, reason: str) -> None:
        if len(self.request.networks) > 1:
            log_info(f"Only the LM is trained, as {reason}.")
            self.request = replace(self.request, networks=("llm",))
            self.request.check()

    def _prepare(self) -> LoadedSplits | None:
        """Transcribe what is new, and go on to the check unless the user wants to stop before it."""
        request, output, data = self.request, self.output, self._config().data
        finder = SpeakerFinder(data, self.base)
        finder.check_sample()
        with prepare_output.claim_output(output.data, [request.recordings]):
            if self.survey.raw_source:
                output.follow_move(self.survey.raw_source)
            if request.stop_after != "transcription":
                return self._check(finder)
            read_corpus(request.recordings, data, output.data / store.RECORDINGS, find_encoder=finder.find_encoder)
        return None

    def _check(self, finder: SpeakerFinder) -> LoadedSplits:
        """Extract what is new, choose the settings for the kept clips, and write the prepared set."""
        output, everyone = self.output, replace(self._config().data, speaker=None, speaker_sample=None)
        [source] = open_sources(everyone, self.base, output.data / store.RECORDINGS)
        source = keep_one_speaker(source, self.request, self.survey, finder)
        kept = source.selection.kept
        speech = hash_key(source.clips["sound_hash"].take(kept).to_pylist())
        # A run that has begun keeps its sizes, though a later release may choose others.
        has_begun = output.state.sizes and (output.root / "run.json").exists()
        if output.state.speech != speech or not has_begun or self.request.retrain:
            sizes = sizing.choose_sizes(numbers(source.clips, "seconds")[kept], sizing.network_widths(self.base))
            output.update(speech=speech, sizes=sizing.choose_split(len(kept)), networks=sizes)
        self._choose(output.state.sizes, output.state.networks)
        data = self._config().data
        settings = replace(
            source.config, validation_fraction=data.validation_fraction, test_fraction=data.test_fraction
        )
        source = replace(source, config=settings, selection=select(source.clips, settings))

        version = hash_key(source.prepared.manifest, repr(settings), _stamp(output.table), self.request.name, speech)
        if output.state.prepared != version or not (output.data / store.CLIPS).exists():
            output.update(prepared=None)
            prepare_output.publish(output.data, [source], build_report([source]))
            output.update(prepared=version, inputs=self.survey.inputs)
        return source

    def _last_check(self) -> LoadedSplits | None:
        """Open the prepared set, unless the recordings, the table or the settings show that it is out of date."""
        output, table = self.output, self.output.table
        with contextlib.suppress(UserError, OSError):
            is_edited = table and table.stat().st_mtime > (output.data / store.MANIFEST).stat().st_mtime
            is_outdated = is_edited or (self.request.retrain and not output.state.networks)
            if output.state.prepared and output.state.inputs in (None, self.survey.inputs) and not is_outdated:
                self._choose(output.state.sizes, output.state.networks)
                return open_sources(self._config(on_set=True).data, self.base)[0]
        return None

    def _pause(self, checked: LoadedSplits | None) -> None:
        request, table = self.request, self.output.table
        if checked:
            log_info(summarize(build_report([checked]), checked.config))
        if not request.transcribed and not table:
            raise UserError(f"no speech was found in {request.recordings}")
        text = f"the text of {request.recordings}" if request.transcribed else table
        review = f"tunebook cosyvoice3 review {shlex.quote(str(request.output))}"
        log_info(f"Correct {text} in a spreadsheet or an editor, or listen and correct on a page:\n  {review}")
        log_info(f"Then go on with:\n  {request.resume_command}")

    def _plan_training(self, source: LoadedSplits) -> list[CosyVoice3Config]:
        """Settle each run's settings, and set aside the runs in the folder if one cannot go on with them."""
        reasons = (self._reason_to_restart(network) for network in self.request.networks)
        reason = next(filter(None, reasons), None)
        if "flow" in self.request.networks:  # refuse its limits now, and not once the LM is trained
            only_clean(source, self._config("flow").flow)
        configs = self._fit_machine(numbers(source.clips, "seconds")[source.selection.kept], on_set=True)
        if configs[0].evaluation.scores == "on" and 0 < (count := len(source.selection.test)) < FEWEST_CLIPS:
            warn(
                f"a verdict needs {FEWEST_CLIPS} test clips, and this voice has {count}. It gets them from "
                f"{sizing.CLIPS_FOR_A_VERDICT} clips in all, or with a larger --data.test-fraction."
            )
        if reason and self.run.config.dry_run:
            log_info(f"Training would start anew, as {reason}.")
        elif reason:
            self.output.set_aside(reason)
        return configs

    def _reason_to_restart(self, network: str) -> str | None:
        """Say why a network's run cannot go on. Refuse changed settings, unless the user asked to train anew."""
        config = self._config(network, on_set=True)
        if (checkpoint := newest_whole(folder := Path(config.training.output_dir))) is None:
            return "its checkpoints were deleted" if finished_exports(config, folder) else None
        with _silence():
            [source] = open_sources(config.data, self.base)
        source = only_clean(source, config.flow) if network == "flow" else source
        if checkpoint.identity.get("data") != data_fingerprint([source]):
            return "the clips, their text or their split have changed"
        conflicts = "; ".join(
            resume_conflicts(self.request, config, checkpoint, self.base, len(source.selection.train))
        )
        if conflicts and not self.request.retrain:
            raise UserError(
                f"the training in {folder} cannot take these settings now ({conflicts}). Restore them, or "
                "add --retrain to train anew on the same transcripts."
            )
        return conflicts or None

    def _fit_machine(self, seconds: np.ndarray, on_set: bool) -> list[CosyVoice3Config]:
        """Fit each batch to the memory for clips of these lengths, and refuse a disk that cannot take the export."""
        root = self.output.root
        free = shutil.disk_usage(next(path for path in (root, *root.parents) if path.exists())).free
        if free < (size := self._export_size()):
            raise UserError(
                f"--output {root} has {_format_bytes(free)} free, and the export needs {_format_bytes(size)}"
            )
        return [self._fit_batch(network, seconds, on_set) for network in self.request.networks]

    def _fit_batch(self, network: str, seconds: np.ndarray, on_set: bool) -> CosyVoice3Config:
        release_memory(self.run.device)
        run = replace(self.run, config=self._config(network, on_set=on_set))
        held_out = int(len(seconds) * (run.config.data.validation_fraction + run.config.data.test_share))
        with _silence():
            sketch = build_sketch(run, seconds[held_out:])
            layout, estimate = sizing.fit_memory(self.request, self.chosen[network], run, sketch)
        config, length = self._config(network, layout, on_set), _format_duration(seconds.sum())
        log_info(f"The {NETWORKS[network]}, for {length} of speech: {sizing.describe_training(config, estimate)}")
        if estimate and estimate.peak_bytes > estimate.available_bytes:
            warn(f"the memory may run out: training needs {estimate.memory}")
        return config

    def _export_size(self) -> int:
        others = *SYNTHESIS_FILES, SPEECH_TOKENIZER, SPEAKER_ENCODER
        return _total_size([self.base.weights, *map(self.base.root.joinpath, others)])

    def _result_key(self) -> str:
        """Hash all that the export and the report depend on. The batch layout changes neither."""
        clips = store.read_manifest(self.output.data)["files"]
        configs = (dump_config(self._config(network, on_set=True)) for network in self.request.networks)
        flow = [_stamp(self.base.flow_weights)] if self.output.state.networks else []
        return hash_key(*configs, clips, _stamp(self.base.weights), *flow)

    def _is_finished(self) -> bool:
        results = (self.output.root / name for name in (f"export/{MARK}", "report.html"))
        return self.output.state.finished == self._result_key() and all(map(Path.is_file, results))

    def _verdict(self) -> Verdict:
        judgement = read_judgement(self.output.root)
        return judgement.verdict if judgement else Verdict("not measured", "the run has no judgement.json")


def _stamp(path: Path | None) -> tuple[int, int] | None:
    return (path.stat().st_size, path.stat().st_mtime_ns) if path and path.exists() else None


def _total_size(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths if path.is_file())


def _format_bytes(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.0f} MB"


def _format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    return f"{round(seconds / 60)} min" if seconds < 5400 else f"{seconds / 3600:,.1f} h"


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    """Hide the output of a look ahead, as the real work prints the same again."""
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        yield
