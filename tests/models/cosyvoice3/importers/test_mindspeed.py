"""MindSpeed-MM's YAML: a small one of our own, and the published one from the shared data."""

import copy
import re
import shutil
import subprocess
import sys

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ranks import ROOT, train
from tunebook.config.base import flag
from tunebook.config.engine import choose_engine
from tunebook.config.parse import dump_config, parse_config
from tunebook.config.values import to_mapping
from tunebook.errors import UserError
from tunebook.models.cosyvoice3 import PRESETS, import_config
from tunebook.models.cosyvoice3.importers.mindspeed_keys import KEYS, PROCESSOR, Checked, Inert, Mapped

BATCH = f"{PROCESSOR}.batch"
SMALL = """
parallel: {fully_shard_parallel_size: auto}
training: {micro_batch_size: &size 3, train_iters: 40, lr: 3e-4}  # 每步三条
data:
  dataset_param:
    basic_parameters: {dataset: "a.list, b.list"}
    processor:
      tokenize: {token_path: &text MODEL/CosyVoice-BlankEN/}
      batch: {batch_type: static, batch_size: *size, max_frames_in_batch: 1500}
  dataloader_param: {num_workers: 2, prefetch_factor: 7}
model: {model_name_or_path: MODEL/llm.pt, llm_encoder: *text, llm_input_size: 64}
tools:
  profile: {enable: false, static_param: {start_step: 20, end_step: 23, level: level2}}
  memory_profile: {enable: false, start_step: 2, end_step: 5}
"""


def parse(*argv):
    return parse_config(PRESETS, list(map(str, argv)), import_config)


def leaves(document, prefix=""):
    found = {}
    for key, value in document.items():
        found |= leaves(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return found


def changed(document, changes):
    document = copy.deepcopy(document)
    for key, value in changes.items():
        *sections, name = key.split(".")
        node = document
        for section in sections:
            node = node.setdefault(section, {})
        node[name] = value
    return document


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The demo's folder, 64 wide. The importer opens no weights."""
    folder = tmp_path_factory.mktemp("models") / "voice"
    shutil.copytree(ROOT / "src/tunebook/models/cosyvoice3/demo_files/model", folder)
    (folder / "llm.pt").touch()
    (folder / "llm.rl.pt").touch()
    return folder


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("configs") / "theirs.yaml"

    def load(document, changes=None, *flags):
        path.write_text(yaml.safe_dump(changed(document, changes or {})))
        return parse("--config", path, *flags)

    return load


@pytest.fixture(scope="module")
def small(model):
    return yaml.safe_load(SMALL.replace("MODEL", str(model)))


@pytest.fixture(scope="module")
def published(golden):
    path = golden.parent / "seeds/000_a423be82affac67a.txt"
    if not path.is_file():
        pytest.skip("this set of shared data has no MindSpeed-MM config")
    return path


@pytest.fixture(scope="module")
def active(published, model):
    """The published file with real paths, and with the tools on, so that every key counts."""
    document = yaml.safe_load(published.read_text().replace("<local_path>/Fun-CosyVoice3-0.5B-2512", str(model)))
    sizes = {"model.llm_input_size": 64, "model.llm_output_size": 64}
    return changed(document, sizes | {"tools.profile.enable": True, "tools.memory_profile.enable": True})


def keys(kind):
    return [key for key, rule in KEYS.items() if isinstance(rule, kind)]


def test_the_docs_show_the_table():
    lines = ["| Key | Treatment | Detail |", "|---|---|---|"]
    for key, rule in KEYS.items():
        if isinstance(rule, Mapped):
            detail = f"`{flag(rule.setting)}`" + (f": {rule.note}" if rule.note else "")
        elif isinstance(rule, Checked) and rule.required is not None:
            detail = f"must be `{str(rule.required).lower()}`: {rule.reason}"
        else:
            detail = rule.reason
        lines.append(f"| `{key.replace(PROCESSOR, '…processor')}` | {type(rule).__name__.lower()} | {detail} |")
    page = (ROOT / "docs/migrating.md").read_text()
    assert [line for line in lines if line not in page] == []
    assert "\n".join(lines) + "\n" in page


def test_a_small_file_is_translated_without_heavy_imports(tmp_path, model):
    (path := tmp_path / "theirs.txt").write_text(SMALL.replace("MODEL", str(model)), encoding="utf-8")
    config = parse("--config", path)
    assert (config.training.steps, config.training.micro_batch_size, config.optimizer.lr) == (40, 3, 3e-4)
    assert (config.model.path, config.data.path) == (f"{model}/llm.pt", ("a.list", "b.list"))
    code = "import sys; from tunebook.config.parse import parse_config; from tunebook.models import cosyvoice3 as c;"
    code += "parse_config(c.PRESETS, None, c.import_config); print({'torch', 'numpy', 'transformers'} & {*sys.modules})"
    done = subprocess.run([sys.executable, "-c", code, "--config", path], capture_output=True, text=True)
    assert done.stdout == "set()\n", done.stderr


def test_all_clips_and_all_steps_are_used_unless_a_flag_says_otherwise(load, small, capsys):
    assert load(small).data.validation_fraction == 0
    assert "No clip is held out and the run never stops early" in capsys.readouterr().err
    assert load(small, {}, "--data.validation-fraction", 0.1).validation.patience == 0
    assert "takes every step" in capsys.readouterr().err
    assert load(small, {}, "--data.validation-fraction", 0.1, "--validation.patience", 3).validation.patience == 3
    assert "may stop early" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "flags", "ranks", "engine"),
    [
        ({}, [], 4, "fsdp2"),
        ({}, [], 1, "single"),
        ({}, ["--deepspeed", "ds_configs/zero3.json"], 4, "zero3"),
        ({"training.optimizer": "muon"}, [], 4, "ddp"),
        ({"training.optimizer": "adamw_swap"}, [], 4, "ddp"),
        ({"parallel.fully_shard_parallel_size": 1}, [], 4, "ddp"),
        ({"parallel.fully_shard_parallel_size": 2}, [], 4, "fsdp2"),
    ],
)
def test_auto_is_fsdp2_where_that_can_be_used(load, small, changes, flags, ranks, engine):
    assert choose_engine(load(small, changes, *flags), ranks).name == engine


def test_auto_gives_way_to_the_json_of_an_accelerate_file(load, small, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    monkeypatch.setenv("ACCELERATE_DEEPSPEED_CONFIG_FILE", "ds_configs/zero2.json")
    assert choose_engine(load(small), 2).name == "zero2"


def test_values_of_features_that_are_off_wait_for_their_switch(load, small):
    assert load(small).profiling == PRESETS["full"]().profiling
    profiling = load(small, {}, "--profiling.enabled", "--profiling.snapshot").profiling
    assert (profiling.first_step, profiling.last_step, profiling.npu_level) == (21, 23, "level2")
    assert (profiling.snapshot_first_step, profiling.snapshot_last_step) == (2, 4)
    assert load(small, {}, "--loader.num-workers", 0).loader.num_workers == 0
    with pytest.raises(UserError, match="first-step has no effect"):
        load(small, {}, "--profiling.first-step", 3)


def test_each_network_passes_over_the_keys_of_the_other(load, small):
    both = {"model.lsm_weight": 0.1, f"{PROCESSOR}.padding.use_spk_embedding": True}
    lm, flow = (load(small, both | {"model.train_moudule": name}) for name in ("llm", "flow"))
    assert (lm.loss.label_smoothing, lm.flow.speaker_vector) == (0.1, "utterance")
    assert (flow.loss.label_smoothing, flow.flow.speaker_vector) == (0, "speaker")
    with pytest.raises(UserError, match="mel_fmax is 8000, but must be empty"):
        load(small, {f"{PROCESSOR}.compute_fbank.mel_fmax": 8000}, "--model.train-module", "flow")


def test_dynamic_batches_and_whole_shuffles(load, small):
    changes = {f"{BATCH}.batch_type": "dynamic", "training.micro_batch_size": 99}
    config = load(small, changes | {"data.dataset_param.shuffle": True, f"{PROCESSOR}.shuffle.shuffle_size": 9})
    assert (config.training.micro_batch_size, config.training.seconds_budget) == (None, 30)
    assert (config.loader.shuffle, config.loader.shuffle_window) == (True, None)


def test_model_path_replaces_the_three_paths_and_the_sizes(load, small, model, capsys):
    paths = ["model.model_name_or_path", "model.llm_encoder", f"{PROCESSOR}.tokenize.token_path"]
    changes = dict.fromkeys(paths, "<local_path>/x") | {"model.llm_input_size": 896}
    assert load(small, changes, "--model.path", model).model.path == str(model)
    assert f"model.llm_input_size is 896, but {model} has 64, which is used" in capsys.readouterr().err
    for key in [*paths, "training.save", "data.dataset_param.basic_parameters.dataset"]:
        with pytest.raises(UserError, match=f"{key} still holds the placeholder <local_path>"):
            load(small, {key: "<local_path>/x"})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"training.lr_warmup_ration": 0}, "no key training.lr_warmup_ration. Did you mean lr_warmup_ratio?"),
        ({"trainning.lr": 0}, "Did you mean training.lr?"),
        ({"parallel.param_dtype": "bf16"}, "Did you mean parallel.fsdp_plan.param_dtype?"),
        ({"lora.enabled": True}, "a MindSpeed-MM config has no key lora.enabled"),
        ({"parallel.fsdp_plan": 3}, "parallel.fsdp_plan is a section"),
        ({"training.lr": None}, "training.lr must be a number, not empty"),
        ({"training.LR": 1}, "training.lr is given twice"),
        ({"parallel.fully_shard_parallel_size": "half"}, "parallel.fully_shard_parallel_size"),
        ({"model.model_name_or_path": "/no/llm.pt"}, "model.model_name_or_path cannot be used"),
        ({"model.llm_input_size": 896}, "model.llm_input_size is 896, but"),
        ({"data.dataset_param.basic_parameters": None}, "has no data.dataset_param.basic_parameters.dataset"),
        ({BATCH: {"batch_type": "dynamic"}}, "dynamic batches need"),
    ],
)
def test_mistakes_name_their_key(load, small, changes, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load(small, changes)


def test_a_slip_in_a_file_of_ours_is_not_taken_for_theirs(load):
    with pytest.raises(UserError, match=r"there is no setting training\.lr"):
        load({"training": {"lr": 1e-4, "micro_batch_size": 2}})


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    key=st.sampled_from(list(KEYS)),
    value=st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "auto", "1e-5", "/no/x"]),
        lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("a"), inner),
        max_leaves=2,
    ),
)
@pytest.mark.slow
def test_any_value_is_read_or_refused(load, small, key, value):
    try:
        config = load(small, {key: value})
    except UserError:
        return
    assert load(yaml.safe_load(dump_config(config))) == config


@pytest.mark.golden
def test_the_table_has_every_published_key_and_no_other(published):
    assert {*leaves(yaml.safe_load(published.read_text())), "training.load"} == set(KEYS)  # `load` is commented out


@pytest.mark.golden
def test_the_published_values_arrive_in_our_units(published, golden):
    ours = leaves(to_mapping(parse("--config", published, "--model.path", golden / "tiny-model", "--data.path", "x")))
    expected = {
        "data": {"min_seconds": 1, "max_seconds": 409.6, "min_tokens_per_second": 0.05, "max_tokens_per_second": 100,
                 "trim_to_mel": True, "validation_fraction": 0},
        "loader": {"shuffle": True, "shuffle_window": 1000, "sort_window": 500, "num_workers": 16},
        "training": {"steps": 5000, "epochs": None, "micro_batch_size": 16, "gradient_accumulation_steps": 2,
                     "precision": "bf16", "reduce_dtype": "fp32", "max_grad_norm": 5},
        "loss": {"normalize": "token", "mean_of_means": True},
        "optimizer": {"lr": 1e-5, "schedule": "constant", "fused": False},
        "checkpoint": {"interval": 10000, "keep": 0},
    }  # fmt: skip
    assert {key: ours[key] for key in leaves(expected)} == leaves(expected)


@pytest.mark.golden
@pytest.mark.parametrize("key", keys(Mapped))
def test_each_mapped_key_changes_its_setting_and_no_other(load, active, model, key):
    others = {
        "fully_shard_parallel_size": 2, "param_dtype": "fp32", "reduce_dtype": "bf16", "lr_decay_style": "cosine",
        "optimizer": "muon", "load": "earlier", "token_mel_ratio": 0, "model_name_or_path": f"{model}/llm.rl.pt",
        "level": "level2", "aic_metrics_type": "ArithmeticUtilization", "stacks": "python", "max_entries": 9,
        "lr_warmup_ratio": 0.1, "lsm_weight": 0.1, "mix_ratio": [2, 6], "ranks": [-1], "dump_ranks": [1],
        "train_moudule": "flow",
    }  # fmt: skip
    windows = {"tools.profile.static_param.end_step": 20, "tools.memory_profile.end_step": 9}
    base = changed(active, windows | {"parallel.fully_shard_parallel_size": 1})
    if key.endswith("max_frames_in_batch"):
        base = changed(base, {f"{BATCH}.batch_type": "dynamic"})
    if key.endswith("use_spk_embedding"):
        base = changed(base, {"model.train_moudule": "flow"})
    old = leaves(base).get(key)
    steps = {bool: lambda: not old, int: lambda: old + 1, float: lambda: old / 2, str: lambda: old + "2"}
    new = others[name] if (name := key.rpartition(".")[2]) in others else steps[type(old)]()
    changes = {key: new} | ({"training.micro_batch_size": new} if name == "batch_size" else {})
    before, after = (leaves(to_mapping(load(base, change))) for change in ({}, changes))
    moved = {setting for setting in before if before[setting] != after[setting]}
    assert KEYS[key].setting in moved
    assert len(moved) == 1 or name in ("enable", "train_moudule")


@pytest.mark.golden
@pytest.mark.parametrize("key", keys(Checked))
def test_each_checked_key_can_fail(load, active, key):
    old = leaves(active)[key]
    with pytest.raises(UserError, match=re.escape(key)):
        load(active, {key: not old if isinstance(old, bool) else old * 2})


@pytest.mark.golden
def test_inert_keys_change_nothing(load, active):
    assert load(active, {key: {"any": "thing"} for key in keys(Inert)}) == load(active)


@pytest.mark.golden
@pytest.mark.launch
def test_the_published_file_trains_unchanged_on_two_ranks(published, golden, tmp_path):
    if not (data := golden / "parquet/data.list").is_file():
        pytest.skip("this set of shared data has no parquet/")
    flags = ["--config", published, "--model.path", golden / "tiny-model", "--data.path", data, "--training.steps", 3]
    result = train(tmp_path / "out", *flags, ranks=2)
    assert (result.run["engine"], result.run["world_size"], result.run["precision"]) == ("fsdp2", 2, "bf16")
    assert result.metric("lr") == {1: 1e-5, 2: 1e-5, 3: 1e-5}
    assert list(result.metric("loss")) == [1, 2, 3] and not result.metric("eval_loss")
    assert result.output.count("is read as a MindSpeed-MM config") == 1
    assert (result.folder / "export/llm.pt").is_file()
    flags = [*flags, "--evaluation.samples", 0]  # as in every forked run
    assert parse("--config", result.folder / "config.yaml") == parse(*flags, "--training.output-dir", result.folder)
