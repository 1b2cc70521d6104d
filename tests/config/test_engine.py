import re

import pytest

from tests.ranks import ROOT
from tunebook.config.engine import choose_engine
from tunebook.config.parse import parse_config
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.config.presets import PRESETS


def choose(flags="", ranks=2):
    return choose_engine(parse_config(PRESETS, flags.split()), ranks, None if "precision" in flags else "fp32")


def test_the_flag_wins_over_the_accelerate_file_from_any_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert (choose(ranks=1).name, choose().name) == ("single", "ddp")
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    monkeypatch.setenv("ACCELERATE_DEEPSPEED_CONFIG_FILE", "recipes/cosyvoice3/ds_config.json")
    assert (choose().name, choose("--deepspeed ds_configs/zero3.json").name) == ("zero2", "zero3")


@pytest.mark.parametrize("path", [*ROOT.glob("ds_configs/*.json"), *ROOT.glob("recipes/*/ds_config.json")], ids=str)
def test_a_shipped_json_takes_every_shared_value_from_the_settings(path):
    flags = "--training.micro-batch-size 3 --training.gradient-accumulation-steps 5 --training.max-grad-norm 7"
    document = choose(f"--deepspeed {path} {flags} --training.reduce-dtype fp32").deepspeed
    assert (document["train_batch_size"], document["gradient_clipping"]) == (30, 7)
    assert (document["bf16"]["enabled"], document["communication_data_type"]) == (False, "fp32")


def test_what_a_json_leaves_out_comes_from_the_settings_too(tmp_path):
    (tmp_path / "own.json").write_text('{"zero_optimization": {"stage": 1}}')
    document = choose(f"--deepspeed {tmp_path}/own.json --training.swap-optimizer").deepspeed
    assert document["gradient_clipping"] == 5  # DeepSpeed alone would clip at 1
    assert document["zero_optimization"]["offload_optimizer"] == {"device": "cpu"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--optimizer.name muon --deepspeed ds_configs/zero1.json", "Muon needs whole matrices"),
        ("--optimizer.name muon --parallelism.data-parallel-shard-degree 2", "which fsdp2 splits"),
        ("--parallelism.data-parallel-shard-degree 2 --deepspeed ds_configs/zero1.json", "exclude each other"),
        ("--parallelism.data-parallel-shard-degree 2 --training.swap-optimizer", "does not work under FSDP2"),
        ("--training.precision fp16 --deepspeed ds_configs/zero0.json", "gradients that it never scaled"),
        ("--parallelism.context-parallel-degree 3", "3 does not divide the number of processes, 2"),
        ("--parallelism.tensor-parallel-degree 2", "needs ZeRO-1 or ZeRO-2, not ddp"),
        ("--parallelism.tensor-parallel-degree 2 --deepspeed ds_configs/zero1.json --lora.enabled", "LoRA"),
    ],
)
def test_a_combination_that_would_be_wrong_is_refused(flags, message):
    with pytest.raises(UserError, match=re.escape(message)):
        choose(flags)
