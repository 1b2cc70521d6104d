import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

from tunebook import audio
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.data import parquet, store
from tunebook.models.cosyvoice3.data.filters import advice


def edit_manifest(root, **changes):
    path = root / "prepared.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_set_stands_alone_and_can_be_moved(clips, prepare, load, tmp_path):
    clips.add("short.wav", seconds=0.5)
    direct, output = load(clips.root), prepare(clips.root)
    report = json.loads((output / "data_report.json").read_text())
    assert (report["format"], report["kept"], report["dropped"]) == (1, 6, {"too_short": ["short.wav"]})
    row = store.map_table(output / store.CLIPS).to_pylist()[0]
    assert store.audio_ref(row).path == str(clips.root / "0.wav")
    shutil.rmtree(clips.root), shutil.rmtree(tmp_path / "cache")
    moved = load(output.rename(tmp_path / "moved"))
    assert (moved.fingerprint, moved.report["dropped"]) == (direct.fingerprint, report["dropped"])


def test_a_set_keeps_its_settings_unless_a_flag_changes_them(clips, prepare, load):
    clips.add("short.wav", seconds=0.5)
    output = prepare(clips.root, "--data.min-seconds", 0.2, "--data.instruct", "Read.")
    assert load(output).fingerprint == load(clips.root, min_seconds=0.2, instruct="Read.").fingerprint
    assert "as prepared: --data.min-seconds 0.2" in load(output).summary
    assert "give --data.no-as-prepared" in load(output).summary
    assert load(output, as_prepared=False).fingerprint == load(clips.root).fingerprint != load(output).fingerprint
    with pytest.raises(UserError, match="no-as-prepared has no effect"):
        load(clips.root, as_prepared=False)
    changed = {"min_seconds": 0.7, "instruct": "Sing it all."}
    assert load(output, **changed).fingerprint == load(clips.root, **changed).fingerprint
    with pytest.raises(UserError, match=r"prepared already: give --data\.text-column"):
        load(output, text_column="other")


def test_several_sources_stay_apart(make_clips, prepare, load):
    one, two = make_clips("one"), make_clips("two", seed=1)
    prepare(one.root)
    output = prepare(one.root, two.root)
    assert [source.name for source in load(output).sources] == ["one", "two"]
    assert load(output).fingerprint == load(one.root, two.root).fingerprint
    with pytest.raises(UserError, match="sources/two"):
        load(output, weights=(1,))
    assert load(prepare(two.root)).fingerprint == load(two.root).fingerprint
    assert not (output / "sources").exists()


def test_other_peoples_folders_are_left_alone(clips, prepare, tmp_path):
    (other := tmp_path / "other").mkdir()
    (other / "clips.arrow").write_text("mine")
    for output in other, other / "clips.arrow", clips.root, clips.root / "set", tmp_path:
        with pytest.raises(UserError, match="--output"):
            prepare(clips.root, output=output)
    (other / "prepared.json").write_text("{}")
    with pytest.raises(UserError, match="was not written by"):
        prepare(clips.root, output=other)
    assert {path.name: path.read_text() for path in other.iterdir()} == {"clips.arrow": "mine", "prepared.json": "{}"}


def test_a_failed_run_leaves_the_earlier_set(clips, prepare, load):
    before = load(output := prepare(clips.root)).fingerprint
    with pytest.raises(UserError, match="no usable clip"):
        prepare(clips.root, "--data.min-seconds", 9)
    assert load(output).fingerprint == before


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda root: edit_manifest(root, format=2), "format 2"),
        (lambda root: edit_manifest(root, model=None), "damaged"),
        (lambda root: edit_manifest(root, settings={"min_seconds": "x"}), "min_seconds"),
        (lambda root: edit_manifest(root, unfinished=True), "not fully prepared"),
        (lambda root: (root / "prepared.json").write_text("{"), "damaged"),
        (lambda root: os.truncate(root / "clips.arrow", 500), "damaged"),
        (lambda root: (root / "clips.arrow").unlink(), "damaged"),
    ],
)
def test_a_damaged_set_is_refused(clips, prepare, load, damage, message):
    damage(output := prepare(clips.root))
    with pytest.raises(UserError, match=message):
        load(output)


@pytest.mark.parametrize("column", ["speech_tokens", "text_tokens", "instruct_tokens"])
def test_ids_in_a_set_are_range_checked(clips, prepare, load, column):
    output = prepare(clips.root)
    table = store.with_columns(store.map_table(output / store.CLIPS), {column: pa.array([[60_000]] * 6)})
    store.write_set(output, table, pa.nulls(6, store.VECTOR), store.read_manifest(output))
    with pytest.raises(UserError, match=f"{column.replace('_', ' ')} outside"):
        load(output)


def test_parquet_reads_back_the_same(clips, prepare, load, by_id, extractions, monkeypatch):
    monkeypatch.setattr(parquet, "SHARD_ROWS", 4)
    clips.add("a b.wav", speaker="Ann", instruct="Be sad."), clips.add("a_b.wav", speaker="Ann")
    output, direct = prepare(clips.root, "--parquet") / "parquet", by_id(load(clips.root))
    lists = {name: (output / f"{name}.list").read_text().splitlines() for name in ("data", "train.data", "dev.data")}
    assert [pq.read_metadata(shard).num_rows for shard in lists["data"]] == [4, 3, 1]
    assert lists["data"] == lists["train.data"] + lists["dev.data"]

    rows = {row["wav"]: row for shard in lists["data"] for row in pq.read_table(shard).to_pylist()}
    ann = [rows[str(clips.root / name)] for name in ("a b.wav", "a_b.wav")]
    assert ann[0]["audio_data"] == (clips.root / "a b.wav").read_bytes()
    np.testing.assert_allclose(ann[0]["spk_embedding"], np.mean([row["utt_embedding"] for row in ann], 0))

    def tokens(utterances):
        return sorted([part.tolist() for part in utterance[1:]] for utterance in utterances.values())

    extractions()
    assert tokens(by_id(load(output / "data.list"))) == tokens(direct)
    assert tokens(by_id(load(output))) == tokens(direct)
    assert extractions() == 0


def test_a_set_is_pointed_at_audio_that_moved(clips, prepare, load, tmp_path):
    old, new, again = prepare(clips.root), tmp_path / "disk", tmp_path / "again"
    new.mkdir()
    moved = clips.root.rename(new / "voice")
    with pytest.raises(UserError, match=r"--data\.audio-dir"):
        prepare(old, "--parquet", output=again)
    for folder in new, moved:
        prepare(old, "--parquet", "--data.audio-dir", folder, output=again)
        assert store.map_table(again / store.CLIPS)["audio_path"][5].as_py() == bytes(moved / "5.wav")
    assert load(again).fingerprint == load(old).fingerprint
    soundfile.write(moved / "3.wav", clips.sound(seconds=3), 16000)
    with pytest.raises(UserError, match=r"3\.wav is not the audio"):
        prepare(old, "--data.audio-dir", moved, output=again)
    with pytest.raises(UserError, match="does not hold"):
        prepare(old, "--data.audio-dir", old, output=again)


def test_transcripts_edited_after_prepare_are_pointed_out(clips, prepare, load, capsys):
    table = prepare(clips.root) / "recordings/talk/metadata.csv"
    table.parent.mkdir(parents=True)
    table.write_text("file_name,text")
    os.utime(table, (0, 0))
    load(table.parents[2])
    assert "newer than the set" not in capsys.readouterr().err
    os.utime(table, (time.time() + 5,) * 2)
    load(table.parents[2])
    assert f"{table} is newer than the set" in capsys.readouterr().err


def test_text_that_a_spreadsheet_destroyed_is_dropped(clips, load):
    lost = {"a.wav": "????, 3 ???.", "b.wav": "#NAME?", "c.wav": "Gr\ufffd\ufffde"}
    for name, text in {**lost, "d.wav": "What???"}.items():
        clips.add(name, text)
    assert load(clips.root).report["dropped"] == {"invalid_text": list(lost)}


def test_every_reason_of_the_readers_has_advice():
    source = "".join(path.read_text() for path in Path(audio.__file__).parent.rglob("*.py"))
    reasons = set(re.findall(r'"([a-z]+_(?:audio|rows?|transcript|speech|changed|subtitle))"', source))
    assert {"ambiguous_audio", "malformed_row", "conflicting_rows", "unreadable_transcript"} <= reasons
    assert [reason for reason in reasons if advice(reason, None) == advice("unheard_of", None)] == []


def test_help_needs_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "tunebook", "cosyvoice3", "prepare", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--data.min-seconds" in result.stdout
    assert not {"torch", "pyarrow"} & {line.split("|")[-1].strip() for line in result.stderr.splitlines()}


# The real command, with each tokenized clip logged. It stalls once the log has STALL_AT lines.
LOGGED = """
import os, pathlib, time
from tunebook import cli
from tunebook.audio import quality
from tunebook.models.cosyvoice3.modeling.frontend import Frontend

def logged(self, wave, real=Frontend.speech_tokens, log=pathlib.Path(__file__).with_name("log")):
    with log.open("a") as file:
        file.write(os.environ.get("RANK", "0") + "\\n")
    while len(set(log.read_text().split())) < int(os.environ.get("WORLD_SIZE", 1)):
        time.sleep(0.01)
    if len(log.read_text().split()) == int(os.environ.get("STALL_AT", 0)):
        time.sleep(1000)
    return real(self, wave)

Frontend.speech_tokens = logged
quality.measure = lambda _: {}
cli.main()
"""


@pytest.fixture
def logged_command(make_clips, model, tmp_path):
    (tmp_path / "logged.py").write_text(LOGGED), (tmp_path / "log").touch()
    flags = ["--model.path", model.root, "--data.path", make_clips(count=70).root, "--output", tmp_path / "set"]
    flags += ["--data.cache-dir", tmp_path / "cache", "--data.processes", "1"]
    return [tmp_path / "logged.py", "cosyvoice3", "prepare", *flags]


@pytest.mark.launch
def test_a_killed_run_redoes_one_shard(logged_command, prepare, load, extractions, tmp_path):
    with subprocess.Popen([sys.executable, *logged_command], env={**os.environ, "STALL_AT": "50"}) as process:
        while len((tmp_path / "log").read_text().split()) < 50 and process.poll() is None:
            time.sleep(0.05)
        process.kill()
    with pytest.raises(UserError, match="not fully prepared"):
        load(tmp_path / "set")
    prepare(tmp_path / "voice")
    assert extractions() == 70 - 32
    assert load(tmp_path / "set").fingerprint == load(tmp_path / "voice", cache_dir=str(tmp_path / "new")).fingerprint


@pytest.mark.launch
def test_two_ranks_prepare_once(logged_command, load, tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [*launcher, "--nproc-per-node", "2", *logged_command]
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=300)
    ranks = (tmp_path / "log").read_text().split()
    assert (len(ranks), set(ranks)) == (70, {"0", "1"})
    assert result.stdout.count("kept 70 of 70") == 1
    assert load(tmp_path / "set").report["kept"] == 70
