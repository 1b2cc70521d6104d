"""What is refused before anything loads."""

import json
import re
from types import SimpleNamespace

import pytest

from tests.ranks import ROOT, zero
from tunebook.config.engine import choose_engine
from tunebook.config.parse import parse_config
from tunebook.errors import UserError
from tunebook.models import deepseek_v3
from tunebook.models.deepseek_v3.config import DEMO, FLAVOURS

EXPERTS = "--parallelism.expert-parallel-degree"


def check(*flags, ranks=1):
    config = parse_config(deepseek_v3.PRESETS, list(map(str, flags)))
    choose_engine(config, config.parallelism.world_size or ranks)
    deepseek_v3.check_inputs(config)
    return config


@pytest.mark.parametrize("preset", sorted(deepseek_v3.PRESETS))
def test_every_preset_passes_its_checks(preset):
    check("--preset", preset, "--data", DEMO, "--dry-run")


def test_torchtitans_spellings():
    config = check("--optimizer.swap_optimizer", "--training.num_mtp_modules", 3, "--training.mtp_loss_weight", 0.1)
    assert (config.training.swap_optimizer, config.training.num_mtp_modules) == (True, 3)


@pytest.mark.parametrize(
    ("flags", "ranks", "message"),
    [
        ([EXPERTS, 2], 1, "2 does not divide the number of processes, 1"),
        ([EXPERTS, 3], 3, "must divide the model's 8 routed experts: it can be 1, 2, 4, 8"),
        (["--parallelism.context-parallel-degree", 8], 8, "must divide the model's 4 attention heads"),
        ([EXPERTS, 2, *zero(0)], 2, "needs DDP or ZeRO 1 to 3, not zero0"),
        ([EXPERTS, 2, "--parallelism.data-parallel-shard-degree", 2], 2, "needs DDP or ZeRO 1 to 3, not fsdp2"),
        ([EXPERTS, 2, "--training.precision", "fp16"], 2, "fp16's loss scale"),
        (["--optimizer.name", "muon", *zero(1)], 2, "Muon needs whole matrices"),
        (["--optimizer.name", "muon", "--training.swap-optimizer"], 1, "swaps AdamW's state"),
        (["--parallelism.tensor-parallel-degree", 2], 2, "no tensor parallelism"),
        (
            ["--parallelism.enable-custom-context-parallel"],
            2,
            "no effect without --parallelism.context-parallel-degree",
        ),
        (["--training.num-mtp-modules", 0, "--training.mtp-loss-weight", 1], 1, "no effect without"),
        (["--data.max-seq-len", 2], 1, "leaves no target"),
        (["--lora.enabled"], 1, "would freeze random weights"),
        (["--lora.enabled", "--training.balance-rate", 0.01], 1, "an adapter cannot hold the bias"),
        (["--model.path", "builtin:671"], 1, "Did you mean builtin:671b?"),
        (["--model.path", "builtin:671b"], 1, "1 rank(s) here would each build 2,730.5 GB"),
        (["--model.path", "builtin:671b", EXPERTS, 256], 256, "through the first rank's host whole, at 2,730.5 GB"),
    ],
)
def test_mistakes(flags, ranks, message):
    with pytest.raises(UserError) as caught:
        check("--preset", "demo", *flags, ranks=ranks)
    assert message in str(caught.value)


def test_the_ranks_of_a_machine_share_its_memory(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=64e9))
    check("--preset", "671b_debug_16die")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "16")
    with pytest.raises(UserError, match=r"16 rank\(s\) here would each build 16.7 GB"):
        check("--preset", "671b_debug_16die", ranks=16)


def test_the_flag_overrules_a_files_multi_token_layers_aloud(tmp_path, capsys):
    sizes = {"model_type": "deepseek_v3", **FLAVOURS[DEMO], "num_nextn_predict_layers": 2}
    (path := tmp_path / "sizes.json").write_text(json.dumps(sizes))
    for depth in 0, 2:
        check("--preset", "demo", "--model.path", path, "--training.num-mtp-modules", depth)
        assert ("has 2 multi-token layer(s)" in capsys.readouterr().err) == (depth != 2)


@pytest.mark.parametrize("retype", [str, lambda x: float(x) if type(x) is int else x], ids=["quoted", "decimal"])
def test_numbers_as_people_type_them(tmp_path, retype):
    clean = {"model_type": "deepseek_v3", **FLAVOURS[DEMO], "rms_norm_eps": 1e-5, "norm_topk_prob": False}
    configs = []
    for values in clean, {key: retype(x) if isinstance(x, int | float) else x for key, x in clean.items()}:
        (path := tmp_path / "sizes.json").write_text(json.dumps(values))
        configs.append(deepseek_v3.open_source(check("--preset", "demo", "--model.path", path)).config.to_json_string())
    assert configs[0] == configs[1]


def test_the_readmes_table_says_what_is_refused():
    """benchmarks/moe_layouts.py trains the cells that say yes."""
    sharded = ["--parallelism.data-parallel-shard-degree", 2]
    stages = [zero(name) for name in (1, 2, "2_offload", 3, "3_offload")]
    columns = [(1, [[]]), (2, [[]]), (2, [zero(0)]), (2, stages), (2, [sharded])]
    values = {"--optimizer.name": ["muon"], "--training.recompute": [], "--training.swap-optimizer": []}
    table = (ROOT / "recipes/deepseek_v3/README.md").read_text().partition("## Layouts")[2]
    lines = re.findall(r"(?m)^\| [^|`]*`(--[\w.-]+)[^|]*\|(.*)\|$", table)
    assert len(lines) == 6
    for flag, cells in lines:
        for (ranks, engines), cell in zip(columns, cells.split("|"), strict=True):
            for engine in engines:
                flags = ["--preset", "demo", flag, *values.get(flag, [2]), *engine]
                try:
                    choose_engine(parse_config(deepseek_v3.PRESETS, list(map(str, flags))), ranks)
                except UserError:
                    assert "yes" not in cell, flags
                else:
                    assert "yes" in cell, flags


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "llama"}, "is a llama, not a deepseek_v3"),
        ({"n_group": 3}, "8 experts do not make 3 equal groups"),
        ({"n_group": 4, "num_experts_per_tok": 3}, "do not hold 3 experts"),
        ({"first_k_dense_replace": 3}, "must leave a layer with experts"),
        ({"num_key_value_heads": 2}, "to equal num_attention_heads"),
        ({"num_experts_per_tok": 1}, "the routers cannot learn"),
        ({"n_shared_experts": 0}, "n_shared_experts must be at least 1"),
        ({"attention_dropout": 0.1}, "attention_dropout must be 0"),
        ({"hidden_size": "wide"}, "expected int, got str"),
        ({"hidden_size": 64.5}, "expected int, got float"),
        ({"hidden_act": "gelu"}, "use SiLU"),
        ({"scoring_func": "softmax"}, "only the scoring_func sigmoid"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "depend on the others in its row"),
    ],
)
def test_architectures_that_would_not_train_as_written(tmp_path, change, message):
    (path := tmp_path / "sizes.json").write_text(json.dumps({"model_type": "deepseek_v3", **FLAVOURS[DEMO], **change}))
    with pytest.raises(UserError, match=message):
        check("--preset", "demo", "--model.path", path)


@pytest.mark.parametrize(
    "document", [{"expert_parallel": {"enabled": True}}, {"zero_optimization": {"stage": 2, "reduce_scatter": False}}]
)
def test_deepspeed_settings_that_split_experts_rule_out(tmp_path, document):
    (path := tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": 2}} | document))
    with pytest.raises(UserError, match=r"expert_parallel cannot be used|reduce_scatter set to False"):
        check("--deepspeed", path, EXPERTS, 2, ranks=2)
