"""Other trainers' DeepSpeed JSONs and accelerate files. accelerate's own launcher makes each file's environment."""

import copy
import functools
import json
import os
import re
from operator import attrgetter
from unittest import mock

import pytest
import torch
import yaml
from accelerate.commands import launch as accelerate_launch
from accelerate.utils import prepare_deepspeed_cmd_env, prepare_multi_gpu_env

from tests.ranks import assert_same_run, train
from tunebook.config.accelerate_file import hide_from_libraries, reshards_after_forward
from tunebook.config.engine import choose_engine
from tunebook.config.launch_files import LaunchSettings
from tunebook.config.launcher import ACCELERATE_FILE
from tunebook.config.parse import dump_config, parse_config
from tunebook.errors import UserError
from tunebook.models import cosyvoice3, deepseek_v3, neuroflow
from tunebook.models.cosyvoice3.commands.voice import parse_request
from tunebook.training.optimizers import lr_factor
from tunebook.training.setup import check_deepspeed_json

SIZE, PASSES = "training.micro_batch_size", "training.gradient_accumulation_steps"
CLIP, PRECISION = "training.max_grad_norm", "training.precision"
SHARDS, CONTEXT = "parallelism.data_parallel_shard_degree", "parallelism.context_parallel_degree"


def environment(path):
    """The variables that `accelerate launch --config_file` adds for its ranks."""
    found = {}
    launchers = {
        "deepspeed_launcher": lambda args: found.update(prepare_deepspeed_cmd_env(args)[1]),
        "multi_gpu_launcher": lambda args: found.update(prepare_multi_gpu_env(args)),
    }
    words = ["--config_file", str(path), "--main_process_port", "0", "train.py"]
    with mock.patch.multiple(accelerate_launch, **launchers):
        accelerate_launch.launch_command(accelerate_launch.launch_command_parser().parse_args(words))
    ours = {name: value for name, value in found.items() if name.startswith(("ACCELERATE", "FSDP", "PARALLELISM"))}
    return ours | {ACCELERATE_FILE: str(path)}


def settle(path, flags="", ranks=2, recipe=cosyvoice3):
    """The settings, engine and summary of a run under that file."""
    words, variables = flags.split(), {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(min(ranks, 2))}
    if path and path.suffix == ".json":
        words += ["--deepspeed", str(path)]
    elif path:
        variables |= environment(path)
    with mock.patch.dict(os.environ, variables):
        launch = LaunchSettings(parse_config(recipe.PRESETS, words), ranks)
        with launch.naming_sources():
            launch.config.check()
            engine = choose_engine(launch.config, ranks, None if launch.config.given(PRECISION) else "fp32")
    if engine.deepspeed:
        check_deepspeed_json(engine.deepspeed, str(path))
    return launch.config, engine, "\n".join(launch.summary())


def write(folder, document):
    is_launcher = "distributed_type" in document
    path = folder / ("launcher.yaml" if is_launcher else "ds.json")
    start = {"compute_environment": "LOCAL_MACHINE", "num_processes": 2, "num_machines": 1}
    path.write_text(yaml.dump(start | document) if is_launcher else json.dumps(document))
    return path


def ds(stage=2, **values):
    return {"zero_optimization": {"stage": stage}} | values


def block(kind, **params):
    return {"type": kind, "params": params}


def inline(mixed_precision=None, **values):
    return {"distributed_type": "DEEPSPEED", "deepspeed_config": values, "mixed_precision": mixed_precision}


def fsdp(degrees=None, **values):
    sizes = {f"parallelism_config_{kind}_size": size for kind, size in (degrees or {}).items()}
    options = {f"fsdp_{key}": value for key, value in ({"version": 2 if sizes else 1} | values).items()}
    return {"distributed_type": "FSDP", "fsdp_config": options, "parallelism_config": sizes}


def assert_settings(config, expected):
    assert {name: attrgetter(name)(config) for name in expected} == expected


@pytest.mark.parametrize(
    ("name", "engine", "expected"),
    [
        ("all-auto-zero2.json", "zero2", {"optimizer.schedule": "constant"}),
        (
            "fixed-values-zero2.json",
            "zero2",
            {SIZE: 1, PASSES: 2, CLIP: 5, PRECISION: "fp32", "optimizer.lr": 3e-4, "optimizer.weight_decay": 1e-4},
        ),
        ("wizard-zero2.yaml", "zero2", {PASSES: 2, CLIP: 1, PRECISION: "bf16"}),
        ("inline-zero3.yaml", "zero3", {}),
        ("fsdp1.yaml", "fsdp2", {SHARDS: -1, PRECISION: "fp32"}),
        ("parallelism-config.yaml", "fsdp2", {SHARDS: -1, CONTEXT: 2}),
        ("comment-key.json", "zero2", {}),
        ("compile-block.json", "zero1", {}),
    ],
)
def test_a_file_gives_its_values_and_the_saved_settings_repeat_them(cases, tmp_path, name, engine, expected):
    config, chosen, summary = settle(path := cases / "launch" / name)
    plain = cosyvoice3.PRESETS["demo"]()
    assert chosen.name == engine
    untouched = {key: attrgetter(key)(plain) for key in (SIZE, PASSES, CLIP, PRECISION, "optimizer.lr")}
    assert_settings(config, untouched | expected)
    assert all(f"--{key.replace('_', '-')} {value}" in summary for key, value in expected.items())

    (saved := tmp_path / "config.yaml").write_text(dump_config(config))
    for file in None, path:
        assert settle(file, f"--config {saved}")[:2] == (config, chosen)


@pytest.mark.parametrize("recipe", [neuroflow, deepseek_v3], ids=lambda recipe: recipe.__name__)
def test_the_text_recipes_take_them_too(cases, recipe):
    assert_settings(settle(cases / "launch/fixed-values-zero2.json", recipe=recipe)[0], {SIZE: 1, "optimizer.lr": 3e-4})
    assert_settings(settle(cases / "launch/wizard-zero2.yaml", recipe=recipe)[0], {PASSES: 2, PRECISION: "bf16"})


@pytest.mark.parametrize(
    ("document", "flags", "engine", "expected"),
    [
        (ds(train_batch_size=24), "", "zero2", {SIZE: 4, PASSES: 3}),
        (ds(train_batch_size=12), "", "zero2", {SIZE: 3, PASSES: 2}),
        (ds(train_batch_size=24, gradient_accumulation_steps=2), "", "zero2", {SIZE: 6, PASSES: 2}),
        (ds(train_batch_size=24), "--training.micro-batch-size 2", "zero2", {SIZE: 2, PASSES: 6}),
        (ds(train_batch_size=8, sequence_parallel_size=2), "", "zero2", {SIZE: 4, PASSES: 2, CONTEXT: 2}),
        (ds(train_micro_batch_size_per_gpu=1), "--training.token-budget 900", "zero2", {SIZE: None}),
        (ds(gradient_clipping=3), "--training.max-grad-norm 3", "zero2", {CLIP: 3}),
        (ds(bfloat16={"enabled": True}), "--training.precision auto", "zero2", {PRECISION: "bf16"}),
        (ds(bf16={"enabled": False}), "--training.precision fp16", "zero2", {PRECISION: "fp16"}),
        (ds(torch_autocast={"enabled": True, "dtype": "bfloat16"}), "", "zero2", {PRECISION: "bf16"}),
        (ds(1, tensor_parallel={"autotp_size": 2}), "", "zero1", {"parallelism.tensor_parallel_degree": 2}),
        (ds(optimizer=block("Adam", betas=[0.8, 0.9], eps=1e-6)), "", "zero2", {"optimizer.betas": (0.8, 0.9)}),
        (ds(optimizer=block("SGD", lr=0.1)), "", "zero2", {"optimizer.name": "sgd", "optimizer.lr": 0.1}),
        (
            ds(optimizer=block("AdamW", lr=1), scheduler=block("WarmupLR", warmup_max_lr=0.1)),
            "--optimizer.warmup-type linear --optimizer.warmup-steps 5",
            "zero2",
            {"optimizer.lr": 0.1, "optimizer.warmup_steps": 5, "optimizer.warmup_type": "linear"},
        ),
        (ds(steps_per_print="auto", amp={"enabled": "auto"}, activation_checkpointing={}), "", "zero2", {}),
        ({"zero_optimization": {"stage": 2, "# why": "", "offload_param": {"device": "cpu"}}}, "", "zero2", {}),
        (inline(gradient_accumulation_steps="auto"), "", "zero2", {PASSES: 1}),
        (inline("no", zero_stage=1), "--training.precision bf16", "zero1", {PRECISION: "bf16"}),
        (inline(zero_stage=2, offload_optimizer_device="cpu"), "", "zero2", {"training.swap_optimizer": True}),
        (inline(zero_stage=3), "--deepspeed ds_configs/zero3_offload.json", "zero3", {}),
        (fsdp(sharding_strategy="NO_SHARD"), "", "ddp", {SHARDS: 1}),
        (fsdp(activation_checkpointing=True, auto_wrap_policy="NO_WRAP"), "", "fsdp2", {"training.recompute": True}),
        (fsdp(offload_params=True), "", "zero3", {SHARDS: None}),
        (fsdp({"tp": 2}), "", "zero2", {"parallelism.tensor_parallel_degree": 2}),
        (fsdp({"dp_shard": 2}), "--parallelism.data-parallel-shard-degree -1", "fsdp2", {}),
        (fsdp({"dp_replicate": 2}), "", "ddp", {SHARDS: 1}),
    ],
)
def test_other_shapes_of_file(tmp_path, document, flags, engine, expected):
    config, chosen, _ = settle(write(tmp_path, document), flags)
    assert chosen.name == engine
    assert_settings(config, expected)
    (saved := tmp_path / "config.yaml").write_text(dump_config(config))
    assert settle(None, f"--config {saved}")[:2] == (config, chosen)


def test_a_json_wins_over_what_the_voice_command_chose(cases, tmp_path):
    words = [str(tmp_path), "--name", "ann", "--output", str(tmp_path / "out")]
    words += ["--deepspeed", f"{cases}/launch/fixed-values-zero2.json"]
    config = parse_request(words).config({SIZE: 4, "optimizer.lr": 1e-5, "training.epochs": 7})
    assert_settings(config, {SIZE: 1, "optimizer.lr": 3e-4, "training.epochs": 7})


@pytest.mark.parametrize("words", ["--config a takes --config b", "--config=a --config b takes"])
def test_the_recordings_of_the_voice_command_may_follow_a_settings_file(tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a").write_text("lora: {rank: 4, alpha: 2}")
    (tmp_path / "b").write_text("lora: {rank: 5}")
    config = parse_request([*words.split(), "--name", "ann", "--output", "out"]).config()
    assert_settings(config, {"data.path": ("takes",), "lora.rank": 5, "lora.alpha": 2})


def test_inline_offloading_reaches_deepspeed(tmp_path):
    document = inline(zero_stage=3, offload_optimizer_device="cpu", offload_param_device="cpu")
    section = settle(write(tmp_path, document))[1].deepspeed["zero_optimization"]
    assert section["offload_optimizer"]["device"] == section["offload_param"]["device"] == "cpu"


def test_fsdp1s_strategy_is_kept_and_the_libraries_do_not_see_it(tmp_path):
    path = write(tmp_path, fsdp(sharding_strategy="HYBRID_SHARD_ZERO2"))
    assert settle(path, ranks=4)[1].shard_degree == 2
    with mock.patch.dict(os.environ, environment(path)):
        hide_from_libraries()
        assert not reshards_after_forward()
        assert [name for name in os.environ if "FSDP" in name] == ["FSDP_RESHARD_AFTER_FORWARD"]


def test_an_inline_stage_still_holds_when_the_engine_is_chosen_again(tmp_path):
    launcher = write(tmp_path, inline(zero_stage=3))
    config, engine, _ = settle(launcher, f"--deepspeed {write(tmp_path, ds('auto'))}")
    with mock.patch.dict(os.environ, environment(launcher)):
        hide_from_libraries()
        assert choose_engine(config, 2, "fp32").name == engine.name == "zero3"  # as for an automatic batch size


def test_the_summary_names_what_is_not_used(cases):
    assert re.search(r"Not used from .*compile-block.json: compile", settle(cases / "launch/compile-block.json")[2])


def without(document, key):
    """Remove a dotted key, or one that lies in any section of an accelerate file."""
    document = copy.deepcopy(document)
    *parents, leaf = key.split(".")
    node = functools.reduce(dict.get, parents, document)
    del next(place for place in (node, *node.values()) if isinstance(place, dict) and leaf in place)[leaf]
    return document


@pytest.mark.parametrize(
    ("document", "flags", "theirs", "ours"),
    [
        (ds(train_micro_batch_size_per_gpu=8), "--training.micro-batch-size 4", "8", "4"),  # the preset's, but typed
        (ds(train_micro_batch_size_per_gpu=8), "--training.token-budget 900", "8", "900"),
        (ds(train_batch_size=8), "--training.micro-batch-size auto", "8", "auto"),
        (ds(gradient_clipping=1.0), "--training.max-grad-norm 5", "1.0", "5.0"),
        (ds(bf16={"enabled": True}), "--training.precision fp32", "true", "fp32"),
        (ds(bf16={"enabled": False}), "--training.precision bf16", "false", "bf16"),
        (ds(optimizer=block("AdamW", lr=0.1)), "--optimizer.lr 0.2", "0.1", "0.2"),
        (ds(optimizer=block("AdamW", betas=[0.8, 0.9])), "--optimizer.name sgd", "AdamW", "sgd"),
        (ds(scheduler=block("WarmupLR")), "--optimizer.schedule cosine", "WarmupLR", "cosine"),
        (ds(scheduler=block("WarmupLR", warmup_num_steps=7)), "--optimizer.warmup-ratio 0.1", "7", "0.1"),
        (inline(gradient_accumulation_steps=2), "--training.gradient-accumulation-steps 1", "2", "1"),
        (inline("bf16"), "--training.precision fp32", "bf16", "fp32"),
        (inline(zero_stage=3), "--deepspeed ds_configs/zero2.json", "3", "2"),
        (fsdp({"cp": 2}), "--parallelism.context-parallel-degree 1", "2", "1"),
    ],
)
def test_two_given_values_are_named_and_either_remedy_works(tmp_path, document, flags, theirs, ours):
    with pytest.raises(UserError) as refusal:
        settle(path := write(tmp_path, document), flags)
    pattern = rf"{path} sets \S+ to {theirs}, but \S+ \w+ {ours}: leave out (\S+), or remove (?:the )?(\S+)"
    option, key = re.search(pattern, str(refusal.value)).groups()
    assert option == flags.split()[0]
    settle(path)
    settle(write(tmp_path, without(document, key)), flags)


def test_a_value_from_a_settings_file_is_named_with_that_file(cases, tmp_path):
    (mine := tmp_path / "mine.yaml").write_text("optimizer: {lr: 0.5}")
    with pytest.raises(UserError, match=f"but {mine} sets optimizer.lr to 0.5: give --optimizer.lr 0.0003, or"):
        settle(path := cases / "launch/fixed-values-zero2.json", f"--config {mine}")
    assert settle(path, f"--config {mine} --optimizer.lr 0.0003")[0].optimizer.lr == 3e-4


def test_two_files_that_differ_are_both_named(cases):
    with pytest.raises(UserError, match=r"zero2.json sets gradient_clipping to 5, but \S+zero2.yaml sets \w+ to 1.0"):
        settle(cases / "launch/wizard-zero2.yaml", f"--deepspeed {cases}/launch/fixed-values-zero2.json")


@pytest.mark.parametrize(
    ("document", "flags"),
    [
        (ds(train_batch_size=7), ""),
        (ds(train_batch_size=8, train_micro_batch_size_per_gpu=3), ""),
        (ds(gradient_clipping=-1), ""),
        (ds(optimizer=block("Lamb", lr=0.1)), ""),
        (ds(optimizer=block("Adam", adam_w_mode=False, weight_decay=0.1)), ""),
        (ds(optimizer=block("SGD", momentum=0.9)), ""),
        (ds(scheduler=block("OneCycle", cycle_min_lr=0)), ""),
        (ds(compile={"deepcompile": True}), ""),
        (ds(bf16={"check_grad_overflow": False}), ""),
        (ds(1, data_types={"grad_accum_dtype": "fp32"}), ""),
        (fsdp(), "--parallelism.tensor-parallel-degree 2"),
        (fsdp(), "--deepspeed ds_configs/zero2.json"),
        (fsdp(), "--optimizer.name muon"),
        (fsdp(), "--training.swap-optimizer"),
        (inline(zero_stage=3), "--optimizer.name muon"),
        (inline("fp16", zero_stage=0), ""),
    ],
)
def test_what_cannot_work_has_a_remedy_that_does(tmp_path, document, flags):
    with pytest.raises(UserError) as refusal:
        settle(write(tmp_path, document), flags)
    message = str(refusal.value)
    if more := re.search(r"give ((?:--\S+ [^\s,]+ ?)+)", message):
        flags += f" {more[1]}"
    if key := re.search(r"remove (?:the )?(\S+) (?:from|block)|: (\S+)(?: \S+)? cannot be used.*remove it", message):
        document = without(document, key[1] or key[2])
    settle(write(tmp_path, document), flags)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (ds(4), "must be 0, 1, 2 or 3"),
        (ds(bf16=True), "bf16 must be an object"),
        (ds(gradient_accumulation_steps="two"), "must be a whole number"),
        (ds(bf16={"enabled": True}, fp16={"enabled": True}), "sets fp16.enabled to true, but"),
    ],
)
def test_a_malformed_json_is_named(tmp_path, document, message):
    with pytest.raises(UserError, match=rf"ds\.json.*{message}"):
        settle(write(tmp_path, document))


@pytest.mark.parametrize("shape", [{}, {"warmup_type": "linear"}])
@pytest.mark.parametrize(
    ("kind", "params"),
    [
        ("WarmupLR", {"warmup_max_lr": 0.01}),
        ("WarmupLR", {"warmup_min_lr": 0.001, "warmup_max_lr": 0.01, "warmup_num_steps": 7}),
        ("WarmupDecayLR", {"warmup_min_lr": 1e-3, "warmup_max_lr": 0.01, "warmup_num_steps": 7, "total_num_steps": 30}),
        ("WarmupCosineLR", {"warmup_num_steps": 7, "total_num_steps": 30}),
        (
            "WarmupCosineLR",
            {"warmup_num_steps": 7, "total_num_steps": 30, "warmup_min_ratio": 0.1, "cos_min_ratio": 0.2},
        ),
    ],
)
def test_the_rate_follows_deepspeeds_own_scheduler(tmp_path, kind, params, shape):
    from deepspeed.runtime import lr_schedules

    document = ds(optimizer=block("AdamW", lr=0.02), scheduler=block(kind, **params, **shape))
    settings = settle(write(tmp_path, document))[0].optimizer
    scheduler = getattr(lr_schedules, kind)(torch.optim.SGD([torch.zeros(1)], lr=0.02), **params, **shape)
    for step in range(40):
        scheduler.step(step)
        ahead = kind == "WarmupCosineLR" and step >= 7  # its fall alone counts from 1
        assert settings.lr * lr_factor(settings, 40, step + ahead) == pytest.approx(scheduler.get_last_lr()[0])


@pytest.mark.launch
def test_a_run_trains_and_resumes_with_the_values_of_two_files(tmp_path):
    schedule = block("WarmupDecayLR", warmup_min_lr=1e-3, warmup_max_lr=4e-3, warmup_num_steps=2, total_num_steps=6)
    path = write(tmp_path, ds(train_batch_size=8, optimizer=block("AdamW", weight_decay=0.1), scheduler=schedule))
    launcher = environment(write(tmp_path, inline("no", zero_stage=2, gradient_accumulation_steps=2)))
    for steps in 2, 4:
        ours = train(tmp_path / "ours", "--deepspeed", path, "--training.steps", steps, ranks=2, env=launcher)
    assert (ours.run["engine"], ours.run["resumed_from_step"]) == ("zero2", 2)
    assert re.search(rf"From {path}: .*--optimizer.lr 0.004", ours.output)
    assert list(ours.metric("lr").values()) == pytest.approx([1e-3, 4e-3, 4e-3, 3.25e-3])
    flags = "--training.steps 4 --training.micro-batch-size 8 --optimizer.lr 4e-3 --optimizer.weight-decay 0.1"
    flags += " --optimizer.schedule linear --optimizer.decay-steps 6 --optimizer.warmup-steps 2"
    flags += " --optimizer.warmup-type log --optimizer.warmup-min-ratio 0.25 --optimizer.min-lr-ratio 0.25"
    assert_same_run(ours, train(tmp_path / "alone", *flags.split()))
