"""What each format version wrote still opens. The files in stored/ are never written again."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.models.cosyvoice3.voice.test_voice import SILENT, voice
from tests.ranks import ROOT, assert_same_run, assert_same_tensors, train
from tunebook import cli
from tunebook.data.packing import pack
from tunebook.models.cosyvoice3.constants import DEMO
from tunebook.models.cosyvoice3.inference.voices import read_voices
from tunebook.models.cosyvoice3.locate import open_folder
from tunebook.models.cosyvoice3.modeling.loading import load_model
from tunebook.models.cosyvoice3.modeling.sequence import Layout
from tunebook.report import read_judgement, write_report

pytestmark = pytest.mark.launch

RELEASED = ROOT / "tests/stored/1/recipes"
"""The scripts as `copy` handed them out. DeepSeek-V3's needs the step in the changelog, so today's stands in."""


@pytest.fixture(params=["1"])
def stored(request, tmp_path):
    """Small prepared sets of the demos' data, and runs of two or three steps on them. continued.json has the metrics
    that the release gave when it trained each run on."""
    return shutil.copytree(ROOT / "tests/stored" / request.param, tmp_path / "stored")


def test_the_settings_set_and_checkpoint_go_on_as_a_new_run_would(stored, tmp_path):
    flags = ["--config", stored / "run/config.yaml", "--data.path", stored / "prepared", "--training.steps", 5]
    flags += ["--data.test-fraction", 0]  # as in that run
    resumed, new = train(stored / "run", *flags), train(tmp_path / "new", *flags)
    assert resumed.run["resumed_from_step"] == 2
    assert_same_run(resumed, new, tolerance=1e-3)
    assert_same_tensors(resumed.tensors("optimizer.exp_avg"), new.tensors("optimizer.exp_avg"), 1e-3)


def test_the_checkpoint_exports_what_the_adapter_holds(stored, tmp_path):
    import peft

    cli.main(["cosyvoice3", "export", "--checkpoint", str(stored / "run"), "--output", str(tmp_path / "model")])
    base, inputs = load_model(open_folder(DEMO)), pack([Layout(6561).build([5], [6, 7], [8, 9])])
    untrained = base(**inputs).logits
    adapted = peft.PeftModel.from_pretrained(base, stored / "run/adapter")(**inputs).logits
    torch.testing.assert_close(load_model(open_folder(str(tmp_path / "model")))(**inputs).logits, adapted)
    assert (adapted - untrained).abs().max() > 1e-3


@pytest.mark.parametrize(
    ("run", "data", "steps", "script"),
    [
        ("run", "prepared", 5, RELEASED / "cosyvoice3/train.py"),
        ("flow", "with_mels", 5, RELEASED / "cosyvoice3/train.py"),
        ("dpo", "pairs", 5, RELEASED / "cosyvoice3/train.py"),
        ("neuroflow", "text", 7, RELEASED / "neuroflow/train.py"),
        ("deepseek_v3", "text", 5, ROOT / "recipes/deepseek_v3/train.py"),
    ],
)
def test_a_run_goes_on_as_it_did_in_its_release(stored, run, data, steps, script):
    flags = ["--config", stored / run / "config.yaml", "--data.path", stored / data, "--training.steps", steps]
    flags += {"run": ["--data.test-fraction", 0], "deepseek_v3": ["--model.path", stored / f"{run}.json"]}.get(run, [])
    flags += ["--evaluation.samples", 0] * (script.parent.name == "cosyvoice3")
    settings = stored / run / "config.yaml"  # as with the same flags again, which name no changed default
    settings.write_text(settings.read_text().replace("  supervised_weight: 0.0\n", ""))
    references = {path: path.stat().st_mtime_ns for path in stored.glob("*/reference.safetensors")}
    result = train(stored / run, *flags, script=script)
    assert {path: path.stat().st_mtime_ns for path in references} == references  # read, and not computed again
    for name, expected in json.loads((stored / "continued.json").read_text())[run].items():
        found = {step: result.metric(name)[int(step)] for step in expected}
        assert found == pytest.approx(expected, rel=1e-3), name


def test_both_forms_of_a_neuroflow_model_continue_a_text_alike(stored, capsys):
    said = []
    for name in "export", "model_final.nfv1":
        cli.main(["neuroflow", "generate", "--model.path", str(stored / "neuroflow" / name), "--prompt", "The mill"])
        said.append(capsys.readouterr().out)
    assert said[0] == said[1]
    assert len(said[0].strip()) > len("The mill")


@pytest.mark.parametrize("run", ["flow", "neuroflow"])
def test_a_judgement_reaches_the_report(stored, run):
    saved, judgement = json.loads((stored / run / "judgement.json").read_text()), read_judgement(stored / run)
    assert [len(table.rows) for table in judgement.tables] == [len(table["rows"]) for table in saved["tables"]]
    assert len(judgement.examples) == len(saved["examples"]) > 0
    assert saved["tables"][0]["title"] in write_report(stored / run).read_text()


def test_a_deepseek_checkpoint_exports_from_its_run_alone(stored, tmp_path):
    (stored / "deepseek_v3.json").unlink()
    cli.main(["deepseek_v3", "export", "--checkpoint", str(stored / "deepseek_v3"), "--output", str(tmp_path / "out")])
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict()
    trained = load_file(stored / "deepseek_v3/checkpoint-3/weights.safetensors")
    assert_same_tensors(exported, {name: trained[name] for name in exported}, 0)


def test_the_expert_load_reaches_the_report(stored):
    assert "mean, in steps 3 to 3." in write_report(stored / "deepseek_v3").read_text()


def test_a_stopped_voice_is_finished_from_its_checkpoint(stored):
    flags = "--merge-speakers", "--lora.rank", 1, "--lora.target-modules", "v_proj", "--checkpoint.keep", 1
    assert voice(stored / "voice", stored / "prepared", *flags, *SILENT, name="ada").run["resumed_from_step"] == 3
    assert list(read_voices(stored / "voice/export/spk2info.pt")) == ["ada"]
    assert not (stored / "voice/flow").exists()


def test_the_voices_open(stored):
    assert list(read_voices(stored / "flow/voices.pt")) == ["synthetic-low", "synthetic-high"]
