"""No run takes another's results, and what a run hands out is true and holds nothing of the user's machine."""

import json
import os
import re
import shutil
import stat
from functools import partial

import pytest
import yaml

from tests.ranks import ROOT, refusal, train
from tests.training import faults
from tunebook import cli
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.demo import demo_clips, demo_model
from tunebook.models.cosyvoice3.inference.adapters import Adapter, base_of

pytestmark = pytest.mark.launch

STORED = ROOT / "tests/stored/1"
FLAGS = ["--model.path", "base", "--data.path", "alice", "--training.steps", 2, "--optimizer.lr", 0.001]
speech_only = pytest.mark.parametrize("recipe", ["cosyvoice3"], indirect=True)


def enter(home):
    os.chdir(home)
    os.umask(0o027)


def launch(how, recipe, home, *flags, folder=None, ranks=1):
    """Runs in `home`, with relative paths."""
    own = ["--lora.enabled", "--lora.rank", 2] + ["--data.max-seq-len", 32] * (recipe != "cosyvoice3")
    options = {"before": partial(enter, home), "script": ROOT / f"recipes/{recipe}/train.py"}
    given = dict(zip(FLAGS[::2], FLAGS[1::2], strict=True)) | dict(zip(flags[::2], flags[1::2], strict=True))
    flags = [part for pair in given.items() if pair[1] is not None for part in pair]
    return how(folder or home / "out", *flags, *own, ranks=ranks, **options)


@pytest.fixture(scope="module")
def homes(tmp_path_factory):
    return tmp_path_factory.mktemp("jane.doe") / "private client work"


@pytest.fixture(params=["cosyvoice3", "neuroflow", "deepseek_v3"])
def recipe(request):
    return request.param


@pytest.fixture
def home(recipe, homes):
    """A folder with a base model, two corpora, and in out/ a finished run on the first."""
    if (home := homes / recipe).exists():
        return home
    if recipe == "cosyvoice3":
        shutil.copytree(demo_model(), home / "base")
        shutil.copytree(demo_clips(), home / "alice")
        shutil.copytree(STORED / "prepared", home / "bob")
    else:
        for name in "alice", "bob":
            (home / name).mkdir(parents=True)
            lines = (json.dumps({"text": f"On day {day}, {name} walked to the mill and back."}) for day in range(40))
            (home / name / "diary.jsonl").write_text("\n".join(lines))
        if recipe == "neuroflow":
            shutil.copytree(STORED / "neuroflow/export", home / "base")
        else:
            cli.main([recipe, "export", "--checkpoint", str(STORED / recipe), "--output", str(home / "base")])
    launch(train, recipe, home)
    return home


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def copy_of(home, tmp_path, *deleted):
    return shutil.copytree(home / "out", tmp_path / "out", ignore=shutil.ignore_patterns(*deleted))


def test_what_is_shared_holds_no_path(home):
    files = {
        name: data
        for name, data in contents(home / "out").items()
        if re.match("export|adapter|model_|voices|report", str(name))
    }
    assert {"export/tunebook.json", "report.html"} <= set(map(str, files))
    assert [name for name, data in files.items() if re.search(rb"jane\.doe|private\s+client|client\s+work", data)] == []


def test_files_get_the_mode_of_the_umask(home):
    modes = {path: stat.S_IMODE(path.stat().st_mode) for path in (home / "out").rglob("[!.]*")}
    assert {path: oct(mode) for path, mode in modes.items() if mode != (0o750 if path.is_dir() else 0o640)} == {}


def test_a_finished_run_stops_and_names_changed_settings(recipe, home, tmp_path):
    before = contents(folder := copy_of(home, tmp_path))
    flags = "--optimizer.lr", 0.5, "--training.log-interval", 9
    message = launch(refusal, recipe, home, *flags, folder=folder, ranks=2 if recipe == "cosyvoice3" else 1)
    assert "(--optimizer.lr was 0.001, is 0.5)" in message
    assert contents(folder) == before


@pytest.mark.parametrize("recipe", ["neuroflow"], indirect=True)
def test_a_length_that_leaves_no_step_does_not_hide_a_change(recipe, home, tmp_path):
    flags = "--training.steps", None, "--training.epochs", 0.9, "--optimizer.lr", 0.5
    launch(train, recipe, home, *flags, folder=(folder := copy_of(home, tmp_path)))
    assert "(--optimizer.lr was 0.5, is 0.1)" in launch(refusal, recipe, home, *flags[:-1], 0.1, folder=folder)


def test_an_export_outlives_its_checkpoints_and_the_next_job(recipe, home, tmp_path):
    before = contents(folder := copy_of(home, tmp_path, "checkpoint-*"))
    assert "of another run (--data.path was" in launch(refusal, recipe, home, "--data.path", "bob", folder=folder)
    assert contents(folder) == before


@pytest.mark.parametrize("recipe", ["neuroflow"], indirect=True)
def test_the_same_job_is_trained_again_but_other_data_at_the_same_path_is_not(recipe, home, tmp_path):
    other = shutil.copytree(home, tmp_path / "home", ignore=shutil.ignore_patterns("checkpoint-*", "config.yaml"))
    launch(train, recipe, other)
    assert not list((other / "out").glob("*.old-*"))

    shutil.rmtree(other / "out/checkpoint-2")
    shutil.copy(other / "bob/diary.jsonl", other / "alice")
    before = contents(other / "out")
    assert "of another run (it began with other data" in launch(refusal, recipe, other)
    assert contents(other / "out") == before


@speech_only
def test_a_job_that_is_refused_after_loading_its_data_ends_on_all_ranks_and_writes_nothing(recipe, home, tmp_path):
    other = shutil.copytree(home, tmp_path / "home", ignore=shutil.ignore_patterns("checkpoint-*", "config.yaml"))
    shutil.rmtree(other / "alice")
    (other / "bob").rename(other / "alice")
    before = contents(other / "out")
    assert {"voices.pt", "seen.npy"} <= set(map(str, before))
    assert "of another run (it began with other data" in launch(refusal, recipe, other, ranks=2)
    assert contents(other / "out") == before


@pytest.mark.parametrize("recipe", ["neuroflow"], indirect=True)
def test_the_models_beside_an_unfinished_run_are_kept_aside(recipe, home, tmp_path):
    folder = copy_of(home, tmp_path, "checkpoint-*")
    (folder / "run.json").write_text('{"ended": "stopped"}')  # as it was trained on
    launch(train, recipe, home, "--data.path", "bob", folder=folder)
    assert contents(folder / "export.old-1") == contents(home / "out/export") != contents(folder / "export")
    assert (folder / "model_final.old-1.nfv1").read_bytes() == (home / "out/model_final.nfv1").read_bytes()


@speech_only
def test_a_card_gives_the_settings_that_made_its_weights(recipe, home, tmp_path):
    def card(export):
        text = (export / "README.md").read_text()
        return text, yaml.safe_load(re.search("```yaml\n(.*?)```", text, re.DOTALL)[1])["optimizer"]["lr"]

    folder = copy_of(home, tmp_path)
    launch(train, recipe, home, "--training.steps", 3, "--optimizer.lr", 0.002, "--checkpoint.keep", 0, folder=folder)
    for step in 2, 3:
        checkpoint, output = folder / f"checkpoint-{step}", tmp_path / str(step)
        cli.main([recipe, "export", "--checkpoint", str(checkpoint), "--output", str(output)])
    (early, early_rate), (late, late_rate) = card(tmp_path / "2"), card(tmp_path / "3")
    assert (early_rate, late_rate) == (0.001, 0.002)
    change = "--optimizer.lr was 0.001 up to step 2, and then 0.002"
    assert change in late and change not in early
    assert change in (folder / "report.html").read_text()
    assert not list(folder.glob("*.old-*"))


@pytest.mark.parametrize("recipe", ["cosyvoice3", "deepseek_v3"], indirect=True)
def test_the_export_command_leaves_another_runs_export(recipe, home, tmp_path, capsys):
    before = contents(output := shutil.copytree(home / "out/export", tmp_path / "model"))
    other = STORED / ("run" if recipe == "cosyvoice3" else recipe)
    with pytest.raises(SystemExit, match="2"):
        cli.main([recipe, "export", "--checkpoint", str(other), "--output", str(output)])
    assert "is the export of another run" in capsys.readouterr().err
    assert contents(output) == before


@speech_only
def test_an_adapter_finds_its_local_base_only_where_that_is_known(recipe, home, tmp_path, monkeypatch):
    sent = shutil.copytree(home / "out/adapter", tmp_path / "sent")
    assert base_of([Adapter.open(sent)]) == str(home / "base")
    monkeypatch.setenv("TUNEBOOK_CACHE", str(tmp_path / "another cache"))
    assert base_of([Adapter.open(home / "out/adapter")]) == str(home / "base")
    with pytest.raises(UserError, match="the local model base: give that model"):
        base_of([Adapter.open(sent)])


@pytest.mark.parametrize(
    ("recipe", "flags", "limit"),
    [
        pytest.param("cosyvoice3", ["--model.path", "{home}/base", "--data.path", "{home}/alice"], 8192, id="shards"),
        pytest.param("cosyvoice3", [], 300_000, id="demo-model"),
        pytest.param("neuroflow", ["--data.path", "{home}/alice"], 1024, id="text"),
    ],
    indirect=["recipe"],
)
def test_a_full_cache_disk_is_one_line(recipe, flags, limit, home, tmp_path):
    flags = [flag.format(home=home) for flag in flags]
    options = {"env": {"TUNEBOOK_CACHE": str(tmp_path / "cache")}, "script": ROOT / f"recipes/{recipe}/train.py"}
    message = refusal(tmp_path / "out", *flags, before=partial(faults.fill_disk, limit), **options)
    assert re.fullmatch("error: cannot write .*/cache/.*\n", message)
