"""Loading a model folder, and writing one."""

import json
import shutil
from functools import partial

import pytest
import torch

from tests.models.cosyvoice3.stock import StockLM
from tests.ranks import assert_same_tensors, train, zero
from tunebook import cli
from tunebook.data.packing import pack
from tunebook.models.cosyvoice3.demo import demo_model
from tunebook.models.cosyvoice3.locate import open_folder
from tunebook.models.cosyvoice3.modeling.loading import load_model
from tunebook.models.cosyvoice3.modeling.sequence import Layout

pytestmark = pytest.mark.launch

UNTRAINED = ["--preset", "demo", "--training.steps", 1, "--optimizer.lr", 0]
CLIP = [5, 6], [7, 8, 9], [10, 11, 12, 13]


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_same_weights_file(ours, theirs):
    ours, theirs = (torch.load(path, weights_only=True) for path in (ours, theirs))
    assert ours.keys() == theirs.keys()
    assert all(ours[key].numpy().tobytes() == tensor.numpy().tobytes() for key, tensor in theirs.items())
    assert ours["llm.model.lm_head.weight"].data_ptr() == ours["llm.model.model.embed_tokens.weight"].data_ptr()


@pytest.mark.golden
def test_load_then_export_gives_the_folder_back_bit_for_bit(golden, tmp_path):
    base = golden / "tiny-model"
    export = train(tmp_path / "out", *UNTRAINED, "--model.path", base).folder / "export"
    assert_same_weights_file(export / "llm.pt", base / "llm.pt")
    ours, theirs = contents(export), contents(base)
    del ours["llm.pt"], theirs["llm.pt"], ours["tunebook.json"], ours["README.md"], ours["spk2info.pt"]
    del ours["seen.npy"]
    assert ours == theirs


def test_a_bfloat16_config_rounds_nothing_and_stale_files_stay_behind(tmp_path):
    base = shutil.copytree(demo_model(), tmp_path / "base")
    config = base / "CosyVoice-BlankEN/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"torch_dtype": "bfloat16"}))
    weights = {key: tensor * 1.001 for key, tensor in torch.load(base / "llm.pt").items()}
    torch.save(weights, base / "llm.rl.pt")
    (base / "vllm").mkdir()
    (base / "vllm/model.safetensors").write_text("old")
    torch.save({"weight": torch.ones(1)}, tmp_path / "blob")
    (base / "flow.pt").unlink()
    (base / "flow.pt").symlink_to(tmp_path / "blob")  # as in the hub's cache

    sampling = ["--sampling.top-k", 40, "--sampling.tau-r", 0.25, "--model.mix-ratio", 4, 12]
    result = train(tmp_path / "out", *UNTRAINED, "--model.path", base / "llm.rl.pt", *sampling)
    export = result.folder / "export"
    assert_same_weights_file(export / "llm.pt", base / "llm.rl.pt")
    assert not (export / "vllm").exists()
    assert not (export / "llm.rl.pt").exists()
    assert not (export / "flow.pt").is_symlink()
    assert "CosyVoice also needs hift.pt" in result.output
    text = (base / "cosyvoice3.yaml").read_text()
    for old, new in ("top_k: 25", "top_k: 40"), ("tau_r: 0.1", "tau_r: 0.25"), ("[5, 15]", "[4, 12]"):
        text = text.replace(old, new)
    assert (export / "cosyvoice3.yaml").read_text() == text


@pytest.fixture(scope="module")
def lora_run(tmp_path_factory):
    flags = ["--lora.enabled", "--lora.train-speech-head", "--lora.alpha", 64, "--optimizer.lr", 0.01]
    flags += ["--training.steps", 2, "--checkpoint.interval", 1, "--checkpoint.keep", 0]
    return train(tmp_path_factory.mktemp("lora") / "out", *flags, *zero(3), ranks=2)


def test_the_merged_export_and_the_adapter_give_the_same_logits(lora_run):
    import peft

    base, inputs = load_model(open_folder(str(demo_model()))), pack([Layout(6561).build(*CLIP)])
    untrained = base(**inputs).logits
    adapted = peft.PeftModel.from_pretrained(base, lora_run.folder / "adapter")(**inputs).logits
    _, merged = StockLM(lora_run.folder / "export")([CLIP])
    torch.testing.assert_close(merged, adapted, atol=1e-5, rtol=0)
    assert (adapted - untrained).abs().max() > 0.1

    before, after = (torch.load(folder / "llm.pt") for folder in (demo_model(), lora_run.folder / "export"))
    changed = {key.split(".")[-2] for key in before if not before[key].equal(after[key])}
    assert changed == {"q_proj", "k_proj", "v_proj", "o_proj", "llm_decoder"}


def export(*flags):
    cli.main(["cosyvoice3", "export", *map(str, flags)])


def test_the_command_exports_any_checkpoint(lora_run, tmp_path):
    export("--checkpoint", lora_run.folder, "--output", tmp_path / "best")
    assert_same_weights_file(tmp_path / "best/llm.pt", lora_run.folder / "export/llm.pt")
    adapters = tmp_path / "best-adapter", lora_run.folder / "adapter"
    assert len({(folder / "adapter_model.safetensors").read_bytes() for folder in adapters}) == 1

    moved = shutil.copytree(demo_model(), tmp_path / "moved")
    export("--checkpoint", lora_run.folder / "checkpoint-1", "--output", tmp_path / "best", "--model.path", moved)
    head = {"head": torch.load(tmp_path / "best/llm.pt")["llm_decoder.weight"]}
    assert_same_tensors(head, {"head": lora_run.tensors(step=1)["llm_decoder.weight"]}, tolerance=0)


def test_an_export_that_the_user_changed_is_kept_and_a_link_is_followed(lora_run, tmp_path):
    (tmp_path / "disk").mkdir()
    (tmp_path / "model").symlink_to(tmp_path / "disk")
    export_checkpoint = partial(export, "--checkpoint", lora_run.folder, "--output", tmp_path / "model")
    export_checkpoint()
    export_checkpoint()
    assert not list(tmp_path.glob("*.old-*"))
    (tmp_path / "model/spk2info.pt").write_text("mine")
    export_checkpoint()
    assert (tmp_path / "disk.old-1/spk2info.pt").read_text() == "mine"
    assert (tmp_path / "model").is_symlink()
    assert (tmp_path / "model/llm.pt").is_file()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--output", "{tmp}"], "is not an earlier export"),
        (["--output", "{run}/export", "--model.path", "{run}/export"], "holds the base model"),
        (["--output", "{tmp}/new", "--model.path", "{run}/export"], "is not the model that"),
        (["--output", "{run}/.."], "holds the checkpoint"),
        (["--checkpoint", "{tmp}"], "is not a checkpoint"),
    ],
)
def test_the_command_refuses_to_harm_or_mix_up(lora_run, tmp_path, capsys, flags, message):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(SystemExit, match="2"):
        export("--checkpoint", lora_run.folder, *(flag.format(tmp=tmp_path, run=lora_run.folder) for flag in flags))
    assert message in capsys.readouterr().err
    assert contents(tmp_path) == {"notes.txt": b"mine"}
