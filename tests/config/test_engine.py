import json
import re

import pytest

from tests.ranks import ROOT
from tunebook.config.engine import choose_engine
from tunebook.config.parse import parse_config
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.config_registry import PRESETS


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
    ("document", "message"),
    [
        ({"train_micro_batch_size_per_gpu": 8}, "is 8, but --training.micro-batch-size gives 4"),
        ({"gradient_clipping": 1.0}, "is 1.0, but --training.max-grad-norm gives 5.0"),
        ({"bf16": {"enabled": True}}, "bf16.enabled is True, but --training.precision gives False"),
        ({"optimizer": {"type": "AdamW", "params": {"lr": 1e-3}}}, "its rate is 0.001, and --optimizer.lr is 0.002"),
        ({"scheduler": {"type": "WarmupLR"}}, "remove the scheduler block"),
        ({"tensor_parallel": {"autotp_size": 2}}, "--parallelism.tensor-parallel-degree gives 1"),
        ({"zero_optimization": {"stage": 4}}, "must be 0, 1, 2 or 3"),
        ({"zero_optimization": {"stage": 2, "offload_param": {"device": "cpu"}}}, "no effect below stage 3"),
        ({"bf16": {"check_grad_overflow": False}}, "a non-finite gradient must be skipped"),
        ({"torch_autocast": {"enabled": True}}, "use --training.precision"),
        ({"data_types": {"grad_accum_dtype": "fp32"}}, "needs stage 2 or 3"),
        ({"bf16": True}, "bf16 must be an object"),
    ],
)
def test_a_json_that_contradicts_a_flag_names_both_values(tmp_path, document, message):
    (tmp_path / "own.json").write_text(json.dumps(document))
    with pytest.raises(UserError, match=rf"(?s)own\.json.*{re.escape(message)}"):
        choose(f"--deepspeed {tmp_path}/own.json")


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


def test_the_launcher_may_repeat_a_setting_but_not_change_it(monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    with pytest.raises(UserError, match="the launcher sets mixed_precision to bf16"):
        choose()
    assert choose("--training.precision bf16").name == "ddp"


@pytest.mark.parametrize("key", ["offload_params", "activation_checkpointing", "auto_wrap_policy"])
def test_an_fsdp_option_that_we_would_not_honour_is_refused(monkeypatch, key):
    monkeypatch.setenv(f"FSDP_{key.upper()}", "true")
    with pytest.raises(UserError, match=f"fsdp_{key}"):
        choose()
