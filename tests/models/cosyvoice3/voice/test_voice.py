import csv
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import soundfile
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.models.cosyvoice3.evaluation.hearing import recordings
from tests.ranks import ROOT, Job
from tunebook import cli
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.commands.voice import parse_request
from tunebook.models.cosyvoice3.data import store
from tunebook.models.cosyvoice3.demo import demo_clips
from tunebook.models.cosyvoice3.evaluation.verdict import FEWEST_CLIPS
from tunebook.models.cosyvoice3.inference.voices import read_voices
from tunebook.models.cosyvoice3.locate import open_folder
from tunebook.models.cosyvoice3.voice import sizing
from tunebook.models.cosyvoice3.voice.sizing import CLIPS_FOR_A_VERDICT, choose_settings, choose_sizes, choose_split
from tunebook.models.cosyvoice3.voice.state import VoiceFolder

NAME = "Zoë O'Neil"
SMALL = "--model.path", "builtin:demo", "--training.steps", 6, "--training.report-to"
SILENT = "--evaluation.scores", "off", "--evaluation.samples", 0


def voice(output, source, *flags, status=0, name=NAME, **env):
    job = Job(output, source, "--name", name, *SMALL, *flags, env=env, script=Path(__file__).with_name("entry.py"))
    result = job.finish()
    assert result.statuses == [status], result.output
    assert "Traceback" not in result.output
    return result


def join(path, clips):
    """With pauses so long that each clip is cut apart again."""
    parts = [part for _, samples, rate in clips for part in (samples, np.zeros(3 * rate, np.float32))]
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, np.concatenate(parts), clips[0][2])


def stamps(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and not path.name.endswith(".lock"))
    return {path: path.stat().st_mtime_ns for path in files}


def stages(result):
    return re.findall(r"(?m)^  \d\. (\w+) ", result.output)


def texts(output):
    return store.map_table(output / "data" / store.CLIPS)["text"].to_pylist()[:-1]  # less the damaged file


@pytest.mark.launch
def test_from_recordings_to_a_voice_through_stops_and_corrections(tmp_path, monkeypatch):
    source, out, clips = tmp_path / "takes", tmp_path / "my voice", list(recordings().values())
    join(source / "monday/a.flac", clips[:18])
    join(source / "tuesday/b.wav", clips[18:])
    (source / "tuesday/c.flac").write_bytes((source / "monday/a.flac").read_bytes()[:9000])  # cut short
    originals, flags = stamps(source), ("--data.test-fraction", 0.3, "--data.whisper-model", "small")

    killed = voice(out, source, *flags, status=-signal.SIGKILL, FAULT="kill in transcription")
    assert stages(killed) == ["transcribe", "check", "train", "judge", "export"]
    assert killed.output.index("5. export") < killed.output.index("cutting a.flac")
    [journal] = out.rglob("journal")
    heard = [name for line in journal.read_text().split("\n")[1:] for name in json.loads(line)]
    begun = {path: stamp for path, stamp in stamps(journal.parent).items() if path.name in heard}
    assert len(begun) == 8

    paused = voice(out, source, *flags, "--stop-after", "transcription")
    assert begun.items() <= stamps(out).items()
    assert not (out / "data" / store.CLIPS).exists()
    assert "--stop-after" not in paused.output.splitlines()[-1]
    [table] = out.rglob("metadata.csv")
    assert str(table) in paused.output
    head, first, _deleted, *rest = csv.reader(table.read_text("utf-8-sig").splitlines())
    assert len(rest) == len(clips) - 2
    first[1] = "Ça va; très bien, merci."
    with table.open("w", encoding="utf-16", newline="") as file:
        csv.writer(file, delimiter=";").writerows([head, first, *rest])
    corrected = table.read_bytes()

    stopped = voice(out, source, *flags, status=130, FAULT="interrupt in training")
    assert "Stopped. To go on from here" in stopped.output
    assert "dropped 1 corrupt_audio" in stopped.output
    assert texts(out) == [row[1] for row in (first, *rest)]
    assert stopped.checkpoints() == [3]
    assert "Listen" not in stopped.output

    exporting = voice(out, source, *flags, status=-signal.SIGKILL, FAULT="kill in export")
    assert (exporting.run["resumed_from_step"], list(exporting.metric("loss"))) == (3, [1, 2, 3, 4, 5, 6])
    assert not (out / "export").exists()
    work = {path: stamp for path, stamp in stamps(out).items() if path.suffix in (".wav", ".flac", ".arrow", ".jsonl")}

    done = voice(out, source, *flags)
    assert work.items() <= stamps(out).items()
    scores = {step: loss for step, loss in done.metric("eval_loss").items() if step}
    choice = json.loads((out / "choice.json").read_text())
    assert choice["checkpoints"]["llm"] == f"checkpoint-{min(scores, key=scores.get)}"
    assert (choice["by"], list(choice["candidates"])) == ("speech", ["base", "llm", "flow", "llm+flow"])
    assert list(read_voices(out / "export/spk2info.pt")) == [NAME]
    verdict = json.loads((out / "judgement.json").read_text())["verdict"]
    assert verdict["outcome"] != "not measured"
    assert verdict["reason"][:30] in (out / "report.html").read_text()
    assert "consent" in (out / "export/README.md").read_text()
    monkeypatch.chdir(tmp_path)
    program, *words = shlex.split(done.output.splitlines()[-1])
    cli.main(words)
    assert (program, soundfile.info("hello.wav").frames > 0) == ("tunebook", True)

    finished = stamps(out)
    again = voice(out, source, *flags)
    assert stamps(out) == finished
    assert "loaded Whisper" not in again.output
    assert verdict["reason"] in again.output
    assert again.output.splitlines()[-1] == done.output.splitlines()[-1]
    assert (table.read_bytes(), stamps(source)) == (corrected, originals)

    # A later correction, with the recordings moved meanwhile.
    table.write_text(table.read_text("utf-16").replace("merci", "madame"), "utf-8")
    anew = voice(out, source.rename(tmp_path / "moved"), *flags, *SILENT)
    assert "loaded Whisper" not in anew.output
    assert texts(out) == ["Ça va; très bien, madame.", *(row[1] for row in rest)]
    assert (anew.run["resumed_from_step"], anew.run["ended"]) == (None, "finished")
    assert all((out / "earlier-1" / path).is_dir() for path in choice["checkpoints"].values())
    assert "the best checkpoints by validation loss were taken; the export has the tuned LM and flow" in anew.output
    assert stamps(out)[out / "export/llm.pt"] > finished[out / "export/llm.pt"]


@pytest.mark.launch
def test_a_corpus_with_transcripts_on_little_memory_and_then_with_other_settings(tmp_path):
    out, corpus = tmp_path / "out", shutil.copytree(demo_clips(), tmp_path / "clips")
    rows = [f'{path.name},"{text}",take-{n % 2}' for n, (text, (path, *_)) in enumerate(recordings().items())]
    (corpus / "metadata.csv").write_text("\n".join(["file_name,text,speaker", *rows]))
    assert "2 speakers (take-0, take-1)" in voice(out, corpus, status=2).output
    assert not out.exists()

    flags = *SILENT, "--merge-speakers", "--model.train-module", "llm"
    sizes = choose_sizes(np.ones(1), sizing.network_widths(open_folder(SMALL[1])))["llm"]
    update, rank = sizes["training.micro_batch_size"], sizes["lora.rank"]
    tight = voice(out, corpus, *flags, MEGABYTES="14")
    config = yaml.safe_load((out / "config.yaml").read_text())
    size, passes = (config["training"][name] for name in ("micro_batch_size", "gradient_accumulation_steps"))
    assert (size < update, size * passes) == (True, update)
    assert (config["lora"]["rank"], config["lora"]["alpha"], (out / "flow").exists()) == (rank, 2 * rank, False)
    assert stages(tight) == ["check", "train", "export"]
    assert list(read_voices(out / "export/spk2info.pt")) == [NAME]

    assert "nothing is left to do" in voice(out, corpus, *flags, "--dry-run").output
    other = shutil.copytree(out / "export", tmp_path / "other")
    assert "is not the model that it started from" in voice(out, corpus, *flags, "--model.path", other, status=2).output

    flags += "--optimizer.lr", 0.00123
    refused = voice(out, corpus, *flags, status=2).output
    assert f"(--optimizer.lr was {sizes['optimizer.lr']}, is 0.00123). Restore them, or add --retrain" in refused
    roomy = voice(out, corpus, *flags, "--retrain", name="Ann")
    assert roomy.metric("lr")[1] == pytest.approx(0.00123)
    assert yaml.safe_load((out / "config.yaml").read_text())["training"]["micro_batch_size"] == update
    assert list(read_voices(out / "export/spk2info.pt")) == ["Ann"]
    # The first step sees the same clips and weights, so passes must give the loss that one row gives.
    earlier = json.loads(next(x for x in (out / "earlier-1/metrics.jsonl").read_text().splitlines() if '"loss"' in x))
    assert earlier["loss"] == pytest.approx(roomy.metric("loss")[1], rel=1e-5)
    assert list(read_voices(out / "export.old-1/spk2info.pt")) == [NAME]

    for checkpoint in out.glob("checkpoint-*"):
        shutil.rmtree(checkpoint)
    last = voice(out, corpus, *flags, "--lora.rank", rank + 1, name="Ann").output
    assert "as its checkpoints were deleted" in last
    assert re.search(r"Earlier models take \d+ MB: export.old-1, export.old-2\.", last)
    assert list(read_voices(out / "export.old-2/spk2info.pt")) == ["Ann"]


@pytest.mark.launch
def test_what_cannot_work_is_refused_before_whisper_loads_and_a_dry_run_writes_nothing(tmp_path):
    out, long = tmp_path / "out", tmp_path / "in/long.wav"
    join(long, list(recordings().values())[:4])
    dry = voice(out, long, "--dry-run", *SILENT, MEGABYTES="1000")
    assert stages(dry) == ["transcribe", "check", "train", "export"]
    assert f"cut {soundfile.info(long).duration:.0f} s at its pauses" in dry.output
    assert "loaded Whisper" not in dry.output
    assert "of 1.0 GB" in dry.output
    assert not out.exists()
    pinned = "--merge-speakers", "--training.micro-batch-size", 2, "--training.no-recompute"
    for source, flags, env, words in (
        (long, ["--lora.target-modules", "q_prj"], {}, "q_prj"),
        (long, ["--data.min-sample-rate", 96000], {}, "all of it would be dropped"),
        (demo_clips(), ["--stop-after", "transcription"], {}, "has transcripts"),
        (demo_clips(), pinned, {"MEGABYTES": "0.1"}, "run out"),
    ):
        refused = voice(out, source, *flags, status=2, **env).output
        assert (words in refused, "loaded Whisper" in refused) == (True, False), refused


@pytest.mark.launch
def test_a_set_whose_audio_has_gone_trains_only_the_lm(tmp_path):
    corpus, out = shutil.copytree(demo_clips(), tmp_path / "clips"), tmp_path / "out"
    cli.main(["cosyvoice3", "prepare", *SMALL[:2], "--data.path", str(corpus), "--output", str(tmp_path / "set")])
    shutil.rmtree(corpus)
    result = voice(out, tmp_path / "set", "--merge-speakers", *SILENT, "--training.steps", 1)
    assert "Only the LM is trained, as the flow learns from audio" in result.output
    assert (json.loads((out / "choice.json").read_text())["kept"], (out / "flow").exists()) == (["llm"], False)


def request(*flags):
    return parse_request(["takes", "--name", "ann", "--output", "out", *map(str, flags)])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--name a --output o", "RECORDINGS is needed"),
        ("a.wav b.wav --name a --output o", "one file or folder, not 2"),
        ("a.wav --output o", "--name"),
        ("a.wav --name ' ' --output o", "--name is empty"),
        ("a.wav --name None --output o", "--name cannot be"),
        ("a.wav --name a --output o --preset full", "--preset has no effect"),
        ("a.wav --name a --output o --stop-after train", "--stop-after must be one of"),
        ("a.wav --name a --output o --dpo.enabled", "learn no voice"),
        ("a.wav --name a --output o --model.train-module llm --flow.dropout 0", "--flow.dropout has no effect"),
        ("a.wav --name a --output o --lr 1", "Did you mean --optimizer.lr"),
        ("a.wav --name a --output o --lora.rank 0", "--lora.rank must be"),
    ],
)
def test_mistakes_in_the_command_line(words, message):
    with pytest.raises(UserError, match=message):
        parse_request(shlex.split(words))


@pytest.mark.parametrize(
    "words",
    [
        "takes --name ann --output out --lora.rank 4 --merge-speakers",
        "--name=ann --merge_speakers --output out takes --lora.rank=4",
        "--lora.rank 4 --data.path takes --export.voice-name ann --training.output_dir out --merge-speakers",
    ],
)
def test_the_flags_come_in_any_order_and_under_trainings_names(words):
    found = parse_request(words.split())
    assert (found.recordings, found.name, found.output, found.merge_speakers) == (
        "takes",
        "ann",
        Path.cwd() / "out",
        True,
    )
    assert found.flags == {"lora.rank": 4}


def test_help_needs_no_torch():
    code = "import sys, atexit, tunebook.cli; atexit.register(lambda: print('torch' in sys.modules))\n"
    code += "tunebook.cli.main(['cosyvoice3', 'voice', '--help'])"
    shown = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert ("consent" in shown, shown.split()[-1]) == (True, "False")


def config(*flags, network="llm"):
    asked, sizes = request(*flags), choose_split(225) | choose_sizes(np.full(225, 7.0))[network]
    (settled := asked.config(choose_settings(asked, network, sizes, can_speak=True), network)).check()
    return settled


def test_each_network_gets_its_own_sizes_and_settings(tmp_path, monkeypatch):
    rows = {"llm": (3, ["up_proj"], 0.1, "cosine", 7, 5, 2), "flow": (6, ["to_v"], 0.2, "linear", 9, 2, 4)}
    monkeypatch.setattr(sizing, "SIZES", {network: {np.inf: row} for network, row in rows.items()})
    for network, row in rows.items():
        c = config(network=network)
        found = c.lora.rank, list(c.lora.target_modules), c.optimizer.lr, c.optimizer.schedule, c.training.epochs
        assert (*found, c.training.micro_batch_size, c.validation.patience) == row
        config("--lora.no-enabled", "--data.validation-fraction", 0, network=network)

    (file := tmp_path / "flow.yaml").write_text("optimizer: {lr: 0.5}")
    flags = "--optimizer.lr", 0.3, "--training.epochs", 2, "--flow-config", file, "--flow.dropout", 0.2
    flags += "--lora.target-modules", "q_proj", "--sampling.top-k", 5, "--data.instruct", "Whisper."
    lm, flow = (config(*flags, network=network) for network in rows)
    assert (lm.optimizer.lr, lm.training.epochs, lm.lora.target_modules, lm.sampling.top_k) == (0.3, 2, ("q_proj",), 5)
    assert (flow.optimizer.lr, flow.training.epochs, flow.lora.target_modules) == (0.5, 2, ("to_v",))
    assert (flow.flow.dropout, flow.flow.speaker_vector) == (0.2, "speaker")
    assert flow.training.output_dir == f"{lm.training.output_dir}/flow"
    alone = config("--model.train-module", "flow", "--lora.target-modules", "to_q", network="flow")
    assert (alone.training.output_dir, alone.lora.target_modules) == (lm.training.output_dir, ("to_q",))

    with pytest.raises(UserError, match="--flow-config has no effect"):
        request("--model.train-module", "llm", "--flow-config", file)
    file.write_text("data: {test_fraction: 0.5}")
    with pytest.raises(UserError, match="test_fraction is the same for both networks"):
        request("--flow-config", file)


def test_the_users_settings_win_and_never_clash_with_the_chosen_ones(tmp_path):
    usual = config()
    assert (usual.lora.alpha, usual.evaluation.scores) == (2 * usual.lora.rank, "on")
    (file := tmp_path / "mine.yaml").write_text("lora: {rank: 4}\ntraining: {steps: 9, output_dir: elsewhere}")
    mine = config("--config", file, "--training.steps", 7)
    assert (mine.lora.alpha, mine.training.steps, mine.training.epochs) == (8, 7, None)
    assert mine.training.output_dir == usual.training.output_dir
    assert config("--lora.no-enabled").optimizer.lr == 1e-5
    assert config("--data.test-fraction", 0).evaluation.scores == "auto"
    assert config("--data.validation-fraction", 0).evaluation.scores == "on"


def test_full_fine_tuning_that_an_earlier_release_began_keeps_its_rate():
    sizes = json.loads((ROOT / "tests/stored/1/voice/voice.json").read_text())["sizes"]
    assert choose_settings(request("--lora.no-enabled"), "llm", sizes, can_speak=True)["optimizer.lr"] == 1e-5


def test_a_corpus_with_transcripts_leaves_whisper_to_the_verdict():
    config = replace(request("--data.whisper-model", "small", "--data.language", "de"), transcribed=True).config()
    assert (config.evaluation.whisper_model, config.evaluation.language, config.data.language) == ("small", "de", "de")


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(1, 60) | st.integers(1, 20_000), st.floats(1, 30))
def test_any_amount_of_speech_leaves_most_to_train_and_a_verdict_where_promised(count, seconds):
    sizes = choose_split(count)
    validation, test = (round(sizes[f"data.{name}_fraction"] * count) for name in ("validation", "test"))
    assert validation + test <= 0.4 * count
    assert test >= FEWEST_CLIPS or count < CLIPS_FOR_A_VERDICT
    assert list(choose_sizes(np.full(count, seconds))) == ["llm", "flow"]


def test_a_folder_of_something_else_is_refused(tmp_path):
    with VoiceFolder(tmp_path / "out", "a.wav", "ann").lock():
        (home := tmp_path / "out/data/recordings/a-1").mkdir(parents=True)
        with (
            pytest.raises(UserError, match="another `voice` command"),
            VoiceFolder(tmp_path / "out", "a.wav", "ann").lock(),
        ):
            pass
    with pytest.raises(UserError, match="holds the voice ann"):
        VoiceFolder(tmp_path / "out", "b.wav", "bob")
    (tmp_path / "run/checkpoint-3").mkdir(parents=True)
    with pytest.raises(UserError, match="holds checkpoint-3"):
        VoiceFolder(tmp_path / "run", "a.wav", "ann")
    with pytest.raises(UserError, match="one inside the other"):
        VoiceFolder(tmp_path / "out", str(tmp_path), "ann")
    for age, name in (200, "metadata.csv"), (100, "metadata.xlsx"):
        (home / name).touch()
        os.utime(home / name, (1000 - age, 1000 - age))
    with pytest.raises(UserError, match=r"metadata\.xlsx is newer"):
        VoiceFolder(tmp_path / "out", "a.wav", "ann").check_table()


def test_a_run_that_was_half_set_aside_is_never_resumed(tmp_path):
    with VoiceFolder(tmp_path, "a.wav", "ann").lock():
        for name in ".earlier/checkpoint-2", "checkpoint-5", "export", "notes":
            (tmp_path / name).mkdir(parents=True)
        (tmp_path / ".tunebook").touch()
    with VoiceFolder(tmp_path, "a.wav", "ann").lock():
        folders = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_dir()}
    assert folders == {"earlier-1", "earlier-1/checkpoint-2", "earlier-1/checkpoint-5", "export", "notes"}
