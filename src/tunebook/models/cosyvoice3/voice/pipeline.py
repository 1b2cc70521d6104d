"""The stages of `voice`, in order. Each is another command's code, and picks up its own unfinished work."""

import contextlib
import io
import os
import runpy
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from tunebook.audio.corpora import read_corpus
from tunebook.config.parse import dump_config
from tunebook.data.cache import hash_key
from tunebook.device.memory import release_memory
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.config.presets import CosyVoice3Config
from tunebook.models.cosyvoice3.data import prepare_output, store
from tunebook.models.cosyvoice3.data.filters import examples
from tunebook.models.cosyvoice3.data.report import build_report, summarize
from tunebook.models.cosyvoice3.data.sources import open_sources
from tunebook.models.cosyvoice3.data.splits import LoadedSplits, data_fingerprint, select
from tunebook.models.cosyvoice3.data.store import numbers, prepared_root
from tunebook.models.cosyvoice3.dry_run import sketch
from tunebook.models.cosyvoice3.export.model_card import speaking_command
from tunebook.models.cosyvoice3.locate import open_folder
from tunebook.models.cosyvoice3.voice import plan
from tunebook.models.cosyvoice3.voice.request import Request
from tunebook.models.cosyvoice3.voice.resume import Done, conflicts, work_done
from tunebook.models.cosyvoice3.voice.sizing import choices, describe, fit_memory, sizes_for
from tunebook.models.cosyvoice3.voice.state import VoiceFolder
from tunebook.models.cosyvoice3.voice.survey import survey
from tunebook.models.cosyvoice3.voice.timing import Timer
from tunebook.report import read_judgement
from tunebook.training.checkpoints import newest_whole
from tunebook.training.context import Run
from tunebook.training.export import MARK
from tunebook.training.jobs import finished_exports
from tunebook.training.memory.auto_batch import Estimate
from tunebook.utils.bundled import bundled_root
from tunebook.utils.console import log_info, warn

_TIMING = "Timing this machine on a sample of the work"


class Chain:
    def __init__(self, request: Request, run: Run) -> None:
        """Looks at the recordings and the output folder, and refuses what it can tell from them."""
        self.run, self.output = run, VoiceFolder(request.output, request.recordings, request.name)
        self.output.check_table()
        config: Any = run.config
        data = replace(request, transcribed=bool(prepared_root(request.recordings))).config().data
        is_read_again = Path(request.recordings).expanduser().exists() and not config.dry_run
        with _quietly() if is_read_again else contextlib.nullcontext():
            found = survey(data, config.model.path, self.output.home)
        failed = self.output.state.get("failed", ())
        backlog = {path: times for path, times in found.backlog.items() if _file_key(path) not in failed}
        self.found = found = replace(found, backlog=backlog)
        self.request = replace(request, transcribed=found.source is None)
        if found.source is None and request.stop_after == "transcription":
            raise UserError(f"{request.recordings} has transcripts, so there is no transcription to stop after")
        if found.source is None and len(named := sorted(found.speakers - {""})) > 1 and not request.merge_speakers:
            raise UserError(
                f"{request.recordings} has {len(named):,} speakers ({examples(named)}). If they are one person, give "
                "--merge-speakers; for several voices in one model, use `tunebook cosyvoice3 train`."
            )
        self.folder = open_folder(config.model.path)
        self.chosen: dict[str, Any] = {}

    def advance(self) -> None:
        request, found, output = self.request, self.found, self.output
        log_info(f"The voice {request.name}, from {request.recordings}. Make it only with the speaker's consent.")
        # With no new audio the check comes from the cache, and then tells exactly what is left to do.
        unchecked = len(found.seconds) > output.state.get("checked", 0) and request.stop_after != "transcription"
        planned = bool(found.backlog) or unchecked
        if self.run.config.dry_run:
            return self._dry_run(None if planned else self._last_check())
        if planned:
            self._plan_from_survey()

        with prepare_output.claim_output(output.data, [request.recordings]):
            if found.source:
                output.follow(found.source)
            if request.stop_after == "transcription":
                read_corpus(request.recordings, self._config().data, output.data / store.RECORDINGS)
                return self._pause()
            source = self._check()
        if request.stop_after:
            log_info(summarize(build_report([source]), source.config))
            return self._pause()

        read_at, wanted = _stamp(output.table), self._result_key()
        if self._is_finished():
            log_info("Nothing has changed since this voice was finished.")
            log_info(self._verdict())
        else:
            self._train(self._fitted(source, planned))
            if "scoring failed" not in self._verdict():  # or the next command tries again
                output.note(finished=wanted)
        if _stamp(output.table) != read_at:
            warn(f"{output.table} was edited during the training. To train on that text, give this command again.")
        log_info(f"Listen to it in {output.root / 'report.html'}. To speak in it, with the speaker's consent:")
        log_info(f"  {speaking_command(str(output.root / 'export'), [request.name])}")

    def _dry_run(self, checked: LoadedSplits | None) -> None:
        if checked is None:
            if not self.found.backlog and not len(self.found.seconds):
                raise UserError(f"{self.request.recordings} has no usable clip; without --dry-run, the check says why")
            return self._plan_from_survey()
        log_info("If the clips and their text are as they were at the last check:")
        if self._is_finished():
            log_info("This voice is finished, and nothing is left to do.")
        else:
            self._fitted(checked, planned=False)

    def _last_check(self) -> LoadedSplits | None:
        """The prepared set, unless the table or the settings show that it is out of date."""
        output, table = self.output, self.output.table
        with contextlib.suppress(UserError, OSError):
            is_edited = table and table.stat().st_mtime > (output.data / store.MANIFEST).stat().st_mtime
            if output.state.get("prepared") and not is_edited:
                self._choose(output.state["sizes"])
                return open_sources(self._config(on_set=True).data, self.folder)[0]
        return None

    def _config(self, way: dict[str, Any] | None = None, on_set: bool = False) -> CosyVoice3Config:
        """The settings so far. Training reads the prepared set, where the earlier stages read the recordings."""
        config = self.request.config(self.chosen | (way or {}))
        config.check()
        model = replace(config.model, path=self.run.config.model.path)  # made absolute
        data = replace(config.data, path=(str(self.output.data),)) if on_set else config.data
        return replace(config, model=model, data=data)

    def _choose(self, sizes: dict[str, Any]) -> None:
        self.chosen = choices(self.request, sizes, plan.can_speak(self.folder))

    def _fit(self, config: CosyVoice3Config, seconds: np.ndarray) -> tuple[dict[str, Any], Estimate | None]:
        release_memory(self.run.device)
        run = replace(self.run, config=config)
        with _quietly():
            return fit_memory(self.request, self.chosen, run, sketch(run, plan.training_clips(config, seconds)))

    def _plan_from_survey(self) -> None:
        log_info(_TIMING)
        plan.check_disk(self.output.root, self.folder)
        timer = Timer(self.found, self._config(), self.folder, self.run.device)
        self._choose(sizes_for(timer.seconds))
        way, estimate = self._fit(self._config(), timer.seconds)
        config = self._config(way)
        stages = plan.data_stages(timer, self.found, config, self.output.state.get("checked", 0))
        self._show(stages | plan.run_stages(timer, config, self.folder, self.run.device.type, estimate, Done()))

    def _show(self, stages: dict[str, plan.Stage]) -> None:
        plan.show(stages, self.run.device.type, self.request.stop_after)
        if not self.run.config.dry_run:
            self.output.note(plan={name: stage.seconds for name, stage in stages.items()})

    def _check(self) -> LoadedSplits:
        """Transcribe and extract what is new, size the settings to the kept clips, and write the prepared set."""
        output = self.output
        release_memory(self.run.device)
        [source] = open_sources(self._config().data, self.folder, output.data / store.RECORDINGS)
        if self.found.source:  # a recording that is damaged past its header is never listed, and is no work to plan
            origins = source.clips["origin"].filter(source.clips["audio_path"].is_null()).to_pylist()
            output.note(failed=[_file_key(path) for path in origins if os.path.isfile(path)])  # noqa: PTH113
        kept = source.selection.kept
        speech = hash_key(source.clips["sound_hash"].take(kept).to_pylist())
        if output.state.get("speech") != speech or not output.state.get("sizes"):  # a later release may choose others
            output.note(speech=speech, sizes=sizes_for(numbers(source.clips, "seconds")[kept]))
        self._choose(output.state["sizes"])
        data = self._config().data
        split = {"validation_fraction": data.validation_fraction, "test_fraction": data.test_fraction}
        settings = replace(source.config, **split)  # type: ignore[arg-type]
        source = self._as_one_speaker(replace(source, config=settings, selection=select(source.clips, settings)))

        version = hash_key(source.prepared.manifest, repr(settings), _stamp(output.table), self.request.name)
        if output.state.get("prepared") != version or not (output.data / store.CLIPS).exists():
            output.note(prepared=None)
            prepare_output.publish(output.data, [source], build_report([source]))
            output.note(prepared=version, checked=max(len(source.clips), len(self.found.seconds)))
        return source

    def _as_one_speaker(self, source: LoadedSplits) -> LoadedSplits:
        """The folders of raw recordings count as speakers, but here they are one person's sessions."""
        labels = source.clips["speaker"].unique().to_pylist()
        if len(labels) < 2:
            return source
        log_info(f"The clips of {examples(sorted(filter(None, labels)))} are all taken as {self.request.name}'s.")
        speaker = pa.repeat(pa.scalar(self.request.name, pa.large_string()), len(source.clips))
        clips = store.with_columns(source.clips, {"speaker": speaker})
        manifest = source.prepared.manifest | {"prompts": None}  # made anew, as they may name the speaker
        return replace(
            source, clips=clips, prepared=replace(source.prepared, clips=clips, manifest=manifest, relocated=True)
        )

    def _pause(self) -> None:
        if self.found.source and not self.output.table:
            raise UserError(f"no speech was found in {self.request.recordings}")
        text = self.output.table if self.found.source else f"the text of {self.request.recordings}"
        log_info(f"Correct {text} in a spreadsheet or an editor, and go on with:\n  {self.request.again}")

    def _result_key(self) -> str:
        """Of all that the export and the report depend on. The way of fitting the memory changes neither."""
        clips = store.read_manifest(self.output.data)["files"]
        return hash_key(dump_config(self._config(on_set=True)), clips, _stamp(self.folder.weights))

    def _is_finished(self) -> bool:
        results = (self.output.root / name for name in (f"export/{MARK}", "report.html"))
        return self.output.state.get("finished") == self._result_key() and all(map(Path.is_file, results))

    def _verdict(self) -> str:
        judgement = read_judgement(self.output.root)
        return judgement.verdict.sentence if judgement else "Not measured: the run has no judgement.json."

    def _fitted(self, source: LoadedSplits, planned: bool) -> CosyVoice3Config:
        """The run's settings, having said what is left if that has not been said."""
        seconds = numbers(source.clips, "seconds")[source.selection.kept]
        config = self._config(on_set=True)
        done = self._done(config, len(source.selection.train))
        way, estimate = self._fit(config, seconds)
        config = self._config(way, on_set=True)
        if planned:
            log_info(f"For {plan.duration(seconds.sum())} of speech: {describe(config, estimate)}")
        else:
            log_info(_TIMING)
            plan.check_disk(self.output.root, self.folder)
            timer = Timer(replace(self.found, seconds=seconds), config, self.folder, self.run.device)
            self._show(plan.run_stages(timer, config, self.folder, self.run.device.type, estimate, done))
        if estimate and estimate.need > estimate.room:
            warn(f"the memory may run out: training needs {estimate.memory}")
        return config

    def _done(self, config: CosyVoice3Config, clips: int) -> Done:
        """By the run in the folder. One that cannot go on is set aside."""
        if (checkpoint := newest_whole(self.output.root)) is None:
            if finished_exports(config, self.output.root) and not self.run.config.dry_run:
                self.output.set_aside("its checkpoints were deleted")
            return Done()
        with _quietly():
            fingerprint = data_fingerprint(open_sources(config.data, self.folder))
        if checkpoint.identity.get("data") != fingerprint:
            reason = "the clips, their text or their split have changed"
        elif not (reason := "; ".join(conflicts(self.request, config, checkpoint, self.folder, clips))):
            return work_done(config, checkpoint, clips)
        elif not self.request.retrain:
            raise UserError(
                f"the training in {self.output.root} cannot take these settings now ({reason}). Restore them, or add "
                "--retrain to train anew on the same transcripts."
            )
        if self.run.config.dry_run:
            log_info(f"Training would start anew, as {reason}.")
        else:
            self.output.set_aside(reason)
        return Done()

    def _train(self, config: CosyVoice3Config) -> None:
        """The recipe's train.py trains, judges, exports and reports: in this process, so that no kill orphans it."""
        self.output.note(finished=None)
        release_memory(self.run.device)
        script, argv = str(bundled_root() / "recipes/cosyvoice3/train.py"), sys.argv
        exported = _stamp(self.output.root / "export" / MARK)
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".yaml") as file:
            file.write(dump_config(config))
            file.flush()
            sys.argv = [script, "--preset", "lora", "--config", file.name]
            try:
                runpy.run_path(script)["main"].__wrapped__()
            finally:
                sys.argv = argv
        if _stamp(self.output.root / "export" / MARK) == exported:  # it was asked to stop, and has saved itself
            raise KeyboardInterrupt


def _stamp(path: Path | None) -> tuple[int, int] | None:
    return (path.stat().st_size, path.stat().st_mtime_ns) if path and path.exists() else None


def _file_key(path: str) -> str:
    return hash_key(Path(path).name, _stamp(Path(path)))


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """For a look ahead at work that says the same when it is done."""
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        yield
