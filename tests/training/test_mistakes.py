"""A mistake stops the run before training, with status 2 and one message."""

import shutil

import pytest

from tests.ranks import refusal, train
from tunebook.models.cosyvoice3.demo import demo_model

pytestmark = pytest.mark.launch


@pytest.fixture(scope="module")
def things(tmp_path_factory):
    folder = tmp_path_factory.mktemp("things")
    for name, file in ("cut", "llm.pt"), ("onnx", "campplus.onnx"), ("vocab", "CosyVoice-BlankEN/vocab.json"):
        path = shutil.copytree(demo_model(), folder / name) / file
        path.write_bytes(path.read_bytes()[:1000])
    merges = shutil.copytree(demo_model(), folder / "merges") / "CosyVoice-BlankEN/merges.txt"
    merges.write_text("".join(merges.read_text().splitlines(keepends=True)[:150]))
    (shutil.copytree(demo_model(), folder / "flow") / "flow.pt").write_bytes(b"")
    (shutil.copytree(demo_model(), folder / "blank") / "CosyVoice-BlankEN/model.safetensors").write_text("version 1")
    (folder / "empty").mkdir()
    (folder / "fp16.json").write_text('{"zero_optimization": {"stage": 2}, "fp16": {"enabled": true}}')
    (folder / "typo.json").write_text('{"zero_optimization": {"stage": 2, "overlap_com": true}}')
    (folder / "top.json").write_text('{"zero_optimisation": {"stage": 2}, "a": 1, "b": 2, "c": 3}')
    (folder / "config.yaml").write_text("mine")
    return folder


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model.path {0}/nowhere", "nowhere does not exist"),
        ("--model.path {0}/empty", "is not a CosyVoice3 model"),
        ("--model.path {0}/cut", "llm.pt is damaged"),
        ("--model.path {0}/onnx", "campplus.onnx"),
        ("--model.path {0}/vocab", "tokenizer in"),
        ("--model.path {0}/merges", "merges.txt is cut short"),
        ("--model.path {0}/flow", "flow.pt is damaged"),
        ("--model.path {0}/blank", "model.safetensors is damaged"),
        ("--data.path {0}/nowhere", "nowhere does not exist"),
        ("--data.path {0}/empty", "empty"),
        ("--data.min-seconds 20", "--data.min-seconds"),
        ("--deepspeed {0}/nowhere.json", "nowhere.json"),
        ("--deepspeed {0}/fp16.json", "to change it, remove fp16.enabled from"),
        ("--deepspeed {0}/typo.json", "overlap_com"),
        ("--deepspeed {0}/top.json", "Did you mean zero_optimization?"),
        ("--training.output-dir {0}/fp16.json/out", "fp16.json is a file"),
        ("--training.output-dir {0}", "holds config.yaml, which a run would replace"),
        ("--training.device cuda", "no such device"),
        ("--training.precision fp16", "needs an accelerator"),
        ("--training.report-to wandbb", "wandbb is not installed"),
        ("--training.token-budget 20", "token-budget is 20"),
        ("--lora.enabled --lora.target-modules qproj", "Did you mean q_proj?"),
        ("--checkpoint.load {0}/empty", "is not a tunebook checkpoint"),
    ],
)
def test_one_clear_message(tmp_path, things, flags, message):
    said = refusal(tmp_path / "out", "--preset", "demo", *flags.format(things).split())
    assert message in said
    assert said.count("error: ") == 1
    assert not (tmp_path / "out/metrics.jsonl").exists()


def test_a_degree_that_the_heads_cannot_take_is_refused_with_the_numbers(tmp_path):
    said = refusal(tmp_path / "out", "--parallelism.context-parallel-degree", 4, ranks=4)
    assert "4 must divide the model's 4 query heads and 2 key/value heads: it can be 1 or 2" in said


def test_a_dry_run_prints_settings_that_read_back_and_writes_nothing(tmp_path):
    first = train(tmp_path / "out", "--dry-run", "--lora.enabled", "--deepspeed", "ds_configs/zero3.json")
    assert "# Would run as zero3 on 1 x cpu" in first.output
    assert not first.folder.exists()
    (tmp_path / "printed.yaml").write_text(first.output)
    second = train(tmp_path / "out", "--dry-run", "--config", tmp_path / "printed.yaml")
    assert second.output.partition("# Estimated")[0] == first.output.partition("# Estimated")[0]
