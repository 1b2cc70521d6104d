"""Finding a model, and what is said about a bad one."""

import fnmatch
import os
import shutil
from dataclasses import replace

import pytest
import torch

from tunebook.data.packing import pack
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.checks import check_inputs
from tunebook.models.cosyvoice3.config.presets import PRESETS
from tunebook.models.cosyvoice3.demo import demo_model
from tunebook.models.cosyvoice3.locate import open_folder
from tunebook.models.cosyvoice3.modeling.loading import load_model
from tunebook.models.cosyvoice3.modeling.sequence import Layout

NEEDLESS = ["llm.rl.pt", "flow.decoder.estimator.fp32.onnx", "speech_tokenizer_v3.batch.onnx", "README.md"]
FOR_EXPORT = ["flow.pt", "hift.pt", "CosyVoice-BlankEN/model.safetensors", "spk2info.pt", "tunebook.json"]


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(demo_model(), tmp_path / "model")


@pytest.fixture
def hub(model, tmp_path, monkeypatch):
    """Serves the published file names, and returns those that were fetched."""
    for name in NEEDLESS + FOR_EXPORT:
        (model / name).touch()
    names = [str(path.relative_to(model)) for path in model.rglob("*") if path.is_file()]
    fetched = set()

    def download(repository, allow_patterns, **_):
        if repository != "FunAudioLLM/Fun-CosyVoice3-0.5B-2512":
            raise OSError("404 Client Error\nmore lines")
        for name in (name for pattern in allow_patterns for name in fnmatch.filter(names, pattern)):
            (tmp_path / "snapshot" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(model / name, tmp_path / "snapshot" / name)
            fetched.add(name)
        return str(tmp_path / "snapshot")

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr("tunebook.utils.hub.ask_hub", lambda _: (None, None))
    return fetched


@pytest.mark.parametrize("preset", ["full", "lora"])
def test_only_the_needed_files_are_downloaded(hub, preset):
    name = PRESETS[preset]().model.path
    open_folder(name, "inspect")
    assert not [file for file in hub if file.endswith((".pt", ".onnx", ".safetensors"))]
    open_folder(name, "prepare")
    assert not [file for file in hub if file.endswith((".pt", ".safetensors"))]
    assert load_model(open_folder(name)).num_parameters() > 0
    assert hub.issuperset(FOR_EXPORT)
    assert hub.isdisjoint(NEEDLESS)


def test_other_weights_can_be_named_on_the_hub(hub):
    assert open_folder(PRESETS["full"]().model.path + "/llm.rl.pt").weights.name == "llm.rl.pt"
    assert "llm.pt" not in hub


def test_a_flow_run_goes_on_after_a_download_that_broke_off(hub, model, tmp_path):
    config = PRESETS["demo"]()
    config = replace(config, model=replace(PRESETS["full"]().model, train_module="flow"))
    shutil.copy(model / "llm.pt", open_folder(config.model.path, "inspect").root)
    check_inputs(config)
    (model / "flow.pt").unlink()
    for name in "hift.pt", "CosyVoice-BlankEN/model.safetensors":
        (model / name).unlink()
    with pytest.raises(UserError, match=r"lacks flow\.pt"):
        check_inputs(replace(config, model=replace(config.model, path=str(model))))


def test_a_failed_download_is_one_line(hub):
    with pytest.raises(UserError, match=r"could not be downloaded .*\(404 Client Error\)"):
        open_folder("someone/else")


def test_no_code_runs_from_the_yaml_or_the_weights(model, tmp_path):
    witness = tmp_path / "ran"
    with (model / "cosyvoice3.yaml").open("a") as file:
        file.write(f"x: !apply:os.mkdir [{witness}]\ny: !new:no.such.Class\n")
    assert open_folder(str(model)).speech_token_size == 6561

    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(witness),)

    torch.save({"weight": Payload()}, model / "llm.pt")
    with pytest.raises(UserError, match="not a file of plain tensors"):
        load_model(open_folder(str(model)))
    assert not witness.exists()


def rewrite(change):
    def apply(model):
        weights = torch.load(model / "llm.pt")
        change(weights)
        torch.save(weights, model / "llm.pt")

    return apply


def replace_bytes(name, change):
    return lambda model: (model / name).write_bytes(change((model / name).read_bytes()))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (replace_bytes("llm.pt", lambda data: data[: len(data) // 2]), "llm.pt is damaged or cut short"),
        (replace_bytes("llm.pt", lambda data: data[:900_000] + bytes(64) + data[900_064:]), "checksum"),
        *(
            (
                replace_bytes(name, lambda _: b"version https://git-lfs.github.com/spec/v1\n"),
                f"{name} is only a Git LFS",
            )
            for name in ("llm.pt", "flow.pt", "campplus.onnx", "CosyVoice-BlankEN/vocab.json")
        ),
        (rewrite(lambda weights: weights.pop("llm_decoder.weight")), "lacks llm_decoder.weight"),
        (rewrite(lambda weights: weights.update({"llm_embedding.weight": torch.ones(2)})), "unknown llm_embedding"),
        (rewrite(lambda weights: weights.update({"llm_decoder.weight": torch.ones(2)})), r"\(\[2\], not \[6761, 64\]"),
        (rewrite(lambda weights: weights["speech_embedding.weight"][3].fill_(torch.nan)), "not finite"),
        (rewrite(lambda weights: weights.update({"llm.model.lm_head.weight": torch.ones(896, 64)})), "ties the two"),
        (replace_bytes("CosyVoice-BlankEN/config.json", lambda data: data[:50]), r"config\.json, line"),
        (replace_bytes("cosyvoice3.yaml", lambda _: b"flow: {}"), "no `llm` section"),
        (lambda model: (model / "campplus.onnx").unlink(), "lacks campplus.onnx"),
        (lambda model: (model / "cosyvoice3.yaml").rename(model / "cosyvoice2.yaml"), "is not a CosyVoice3 model"),
    ],
)
def test_damage_is_named(model, damage, message):
    damage(model)
    with pytest.raises(UserError, match=message):
        load_model(open_folder(str(model)))


def test_the_model_saves_and_loads_as_any_transformers_model(model, tmp_path):
    ours, inputs = load_model(open_folder(str(model)), 0.1), pack([Layout(6561).build([1], [2], [3, 4])] * 2)
    ours.save_pretrained(tmp_path / "saved")
    assert type(ours).from_pretrained(tmp_path / "saved")(**inputs).loss.item() == pytest.approx(
        ours(**inputs).loss.item()
    )


def test_a_cosyvoice_training_checkpoint_loads(model):
    torch.save(torch.load(model / "llm.pt") | {"epoch": 3, "step": 90}, model / "epoch_3_whole.pt")
    models = [load_model(open_folder(str(path))) for path in (model, model / "epoch_3_whole.pt")]
    assert models[0].fingerprint == models[1].fingerprint
