"""What each format version wrote still opens. The files in stored/ are never written again."""

import shutil

import pytest
import torch

from tests.ranks import ROOT, assert_same_run, assert_same_tensors, train
from tunebook import cli
from tunebook.data.packing import pack
from tunebook.models.cosyvoice3.folder import DEMO, open_folder
from tunebook.models.cosyvoice3.loading import load_model
from tunebook.models.cosyvoice3.sequence import Layout

pytestmark = pytest.mark.launch


@pytest.fixture(params=["1"])
def stored(request, tmp_path):
    """A prepared set of eight demo clips, and a LoRA run of two steps on it."""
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
