"""CosyVoice's own settings file, and the checkpoints that its trainer leaves."""

import shutil

import numpy as np
import pytest
import torch

from tests.ranks import train
from tunebook import cli
from tunebook.config.parse import parse_config
from tunebook.errors import UserError
from tunebook.models.cosyvoice3 import PRESETS, Synthesizer, import_config
from tunebook.models.cosyvoice3.checks import check_inputs
from tunebook.models.cosyvoice3.data.held_out import seen_by_export
from tunebook.models.cosyvoice3.demo import demo_clips, demo_model
from tunebook.models.cosyvoice3.inference.adapters import Adapter, base_of
from tunebook.models.cosyvoice3.locate import open_folder
from tunebook.models.cosyvoice3.modeling.loading import load_flow
from tunebook.models.cosyvoice3.modeling.state_dict_adapter import to_published
from tunebook.training.optimizers import lr_factor

SETTINGS = """
__set_seed3: !apply:torch.manual_seed [7]
made: !apply:os.mkdir [ran]
frames: 1500
llm: !new:no.such.Class
    lsm_weight: 0.1
    length_normalized_loss: True
    mix_ratio: [4, 12]
filter: !name:processor.filter {max_length: 2000, token_max_length: 90}
sort: !name:processor.sort {sort_size: 50}
batch: !name:processor.batch {batch_type: dynamic, max_frames_in_batch: !ref <frames> * 2}
padding: !name:processor.padding {use_spk_embedding: True}
data_pipeline: [!ref <filter>, !ref <batch>, !ref <padding>]
train_conf:
    optim: adam
    optim_conf: {lr: 3e-5}
    scheduler: constantlr
    scheduler_conf: {warmup_steps: 100}
    max_epoch: 9
    grad_clip: 4
    accum_grad: 3
    save_per_step: -1
"""


@pytest.fixture
def parsed(tmp_path, monkeypatch):
    def parse(text, *flags):
        (tmp_path / "conf.yaml").write_text(text)
        argv = ["--config", "conf.yaml", "--model.path", "builtin:demo", "--data.path", "builtin:demo", *flags]
        return parse_config(PRESETS, argv, import_config)

    monkeypatch.chdir(tmp_path)
    return parse


def test_the_training_settings_are_taken_and_no_tag_runs(parsed, tmp_path):
    config = parsed(SETTINGS)
    training, optimizer = config.training, config.optimizer
    assert (training.seed, training.epochs, training.max_grad_norm, training.gradient_accumulation_steps) == (
        7,
        9,
        4,
        3,
    )
    assert (training.seconds_budget, config.data.max_seconds, config.data.max_text_tokens) == (60, 20, 90)
    assert (optimizer.lr, optimizer.weight_decay, lr_factor(optimizer, 500, 0)) == (3e-5, 0, 1)
    assert (config.loss.label_smoothing, config.model.mix_ratio, config.loader.sort_window) == (0.1, (4, 12), None)
    assert not (tmp_path / "ran").exists()
    flow = parsed(SETTINGS, "--model.train-module", "flow", "--optimizer.lr", "1")
    assert (flow.flow.speaker_vector, flow.loss.label_smoothing, flow.optimizer.lr) == ("speaker", 0, 1)
    assert parsed(SETTINGS, "--loss.label-smoothing", "0").loss.label_smoothing == 0
    assert parsed(SETTINGS, "--preset", "dpo").loss.normalize == "sample"


def test_warmuplr_is_the_noam_schedule(parsed):
    optimizer = parsed(SETTINGS.replace("constantlr", "warmuplr").replace("adam", "adamw")).optimizer
    assert optimizer.weight_decay == torch.optim.AdamW([torch.ones(1)]).defaults["weight_decay"]
    for step in 1, 40, 100, 101, 400:
        assert lr_factor(optimizer, 500, step) == pytest.approx(100**0.5 * min(step**-0.5, step * 100**-1.5))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("lr: 3e-5", "amsgrad: true", "optim_conf.amsgrad has no counterpart"),
        ("lr: 3e-5", "weight_decay: 0.1", "write optim: adamw"),
        ("constantlr", "NoamHoldAnnealing", "choose one with --optimizer.schedule"),
        ("[!ref <filter>,", "[!ref <frames>,", "data_pipeline has frames"),
        ("max_epoch: 9", "max_epoch: many", "train_conf.max_epoch must be a whole number"),
        (SETTINGS, "optimizer: {lr: !ref <x>}", "could not determine a constructor"),
    ],
)
def test_what_cannot_be_taken_is_named(parsed, old, new, message):
    with pytest.raises(UserError, match=message):
        parsed(SETTINGS.replace(old, new))


@pytest.mark.golden
@pytest.mark.parametrize("module", ["llm", "flow"])
def test_a_model_folders_own_file_names_its_model(golden, module):
    argv = ["--config", str(golden / "tiny-model/cosyvoice3.yaml"), "--data.path", "builtin:demo"]
    config = parse_config(PRESETS, [*argv, "--model.train-module", module], import_config)
    assert (config.model.path, config.training.seconds_budget) == (str(golden / "tiny-model"), 40)
    check_inputs(config)


def scaled(module, factor):
    weights = torch.load(demo_model() / f"{module}.pt")
    return {key: tensor if "inv_freq" in key else tensor * factor for key, tensor in weights.items()}


def assert_scaled(file, factor):
    torch.testing.assert_close(torch.load(file), scaled(file.stem, factor))


@pytest.fixture
def exp(tmp_path, monkeypatch):
    """Epoch N holds the demo's weights times N + 1. The flow's last is as DeepSpeed saves it."""
    (root := tmp_path / "c++").mkdir()
    monkeypatch.chdir(root)
    for module in "llm", "flow":
        (folder := root / "exp" / module).mkdir(parents=True)
        for epoch, loss in enumerate([3.1, 2.5, 2.9]):
            torch.save(scaled(module, epoch + 1) | {"epoch": epoch, "step": 9}, folder / f"epoch_{epoch}_whole.pt")
            (folder / f"epoch_{epoch}_whole.yaml").write_text(f"loss_dict:\n  loss: {loss}\nx: !!python/tuple [1]\n")
    (root / "exp/flow/epoch_3_whole").mkdir()
    torch.save({"module": scaled("flow", 4), "global_steps": 9}, "exp/flow/epoch_3_whole/mp_rank_00_model_states.pt")
    shutil.copytree(demo_model(), "base")
    return root


def export(*flags):
    cli.main(["cosyvoice3", "export", "--model.path", "base", "--output", "model", "--checkpoint", *flags])


def test_checkpoints_are_exported_and_averaged(exp):
    (exp / "base/flow.decoder.estimator.fp32.onnx").write_text("made from the old flow")
    export("exp/llm/epoch_2_whole.pt")
    assert_scaled(exp / "model/llm.pt", 3)
    assert_scaled(exp / "model/flow.pt", 1)
    export("exp/llm", "exp/flow", "--average-best", "2")
    assert_scaled(exp / "model/llm.pt", 2.5)
    assert_scaled(exp / "model/flow.pt", 2.5)
    assert not list(exp.glob("model/flow.*.onnx"))
    assert "with CosyVoice" in (card := (exp / "model/README.md").read_text())
    assert str(exp) not in card + (exp / "model/tunebook.json").read_text()
    shutil.rmtree("model")
    export("exp/flow/epoch_0_whole.pt", "exp/flow/epoch_3_whole")
    assert_scaled(exp / "model/flow.pt", 2.5)


def test_each_first_try_names_what_works(exp):
    for name, message in (
        ("exp/llm/epoch_1_whole.pt", r"BASE\+exp/llm/epoch_1_whole.pt"),
        ("exp/llm", r"BASE\+exp/llm/epoch_2_whole.pt"),
        ("base+exp/llm", "such as exp/llm/epoch_2_whole.pt"),
        ("base+exp/llm/epoch_9_whole.pt", "does not exist"),
        ("base+exp/llm/epoch_0_whole.pt+exp/llm/epoch_1_whole.pt", "two checkpoints of one network"),
        ("base+base/campplus.onnx", "give a .pt file"),
    ):
        with pytest.raises(UserError, match=message):
            open_folder(name)
    flags = "--data.path", "builtin:demo", "--model.path", "base", "--checkpoint.load", "exp/llm/epoch_1_whole.pt"
    with pytest.raises(UserError, match=r"--model.path base\+exp/llm/epoch_1_whole.pt"):
        check_inputs(parse_config(PRESETS, flags))
    flow = load_flow(open_folder(f"{exp}/base+{exp}/exp/flow/epoch_3_whole"))
    torch.testing.assert_close(dict(flow.state_dict()), scaled("flow", 4))


@pytest.mark.launch
def test_a_run_starts_from_checkpoints_where_they_lie(exp):
    name = f"{exp}/base+{exp}/exp/llm/epoch_1_whole.pt+{exp}/exp/flow/epoch_2_whole.pt"
    flags = "--preset", "demo", "--training.steps", 1, "--optimizer.lr", 0, "--lora.enabled"
    out = train(exp / "out", *flags, "--model.path", name.replace(f"{exp}/", "")).folder
    assert_scaled(out / "export/llm.pt", 2)
    assert_scaled(out / "export/flow.pt", 3)
    [hashes], complete = seen_by_export(out / "export", [])
    assert not complete  # nobody knows what CosyVoice's trainer was given
    assert np.isin(np.load(out / "seen.npy"), hashes).all()
    assert base_of([Adapter.open(out)]) == name
    assert str(exp) not in (out / "export/tunebook.json").read_text()
    by_name = speak(exp, "--model.path", name, "--prompt-audio", demo_clips() / "synthetic-00.ogg")
    assert by_name == speak(exp, "--adapter", out, "--prompt-audio", demo_clips() / "synthetic-00.ogg")
    assert by_name == speak(exp, "--model.path", out / "export", "--prompt-audio", demo_clips() / "synthetic-00.ogg")


def speak(folder, *flags):
    flags += "--text", "Hi.", "--sampling.max-ratio", 3, "--output", folder / "said.wav"
    cli.main(["cosyvoice3", "synthesize", *map(str, flags)])
    return (folder / "said.wav").read_bytes()


def test_synthesis_takes_each_network_from_its_checkpoint(exp):
    for module in "llm", "flow":  # the base needs neither
        (exp / f"base/{module}.pt").unlink()
    synthesizer = Synthesizer.load("base+exp/flow/epoch_3_whole+exp/llm/epoch_1_whole.pt")
    torch.testing.assert_close(to_published(synthesizer.lm.state_dict()), scaled("llm", 2))
    torch.testing.assert_close(dict(synthesizer.flow.state_dict()), scaled("flow", 4))


def test_each_adapter_gets_the_checkpoint_that_its_run_started_from(exp):
    def base(**names):
        return base_of([Adapter(exp / module, module, name, None, {}) for module, name in names.items()])

    root, lm, flow = f"{exp}/base", f"{exp}/exp/llm/epoch_1_whole.pt", f"{exp}/exp/flow/epoch_3_whole"
    assert base(llm=root, flow=f"{root}+{flow}") == f"{root}+{flow}"
    assert base(llm=f"{root}+{lm}", flow=f"{root}+{flow}") == f"{root}+{lm}+{flow}"
    assert base(llm=f"some/repository+{lm}") == f"some/repository+{lm}"
    export("exp/llm/epoch_1_whole.pt")
    assert base(flow=f"{exp}/model+{flow}", llm=f"{root}+{lm}") == f"{root}+{lm}+{flow}"
    for name in root, "builtin:demo", "some/repository":
        with pytest.raises(UserError, match="which has gone: give that model"):
            base(llm=f"{name}+{exp}/deleted.pt")
