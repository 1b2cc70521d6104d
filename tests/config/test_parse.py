import json
import math
import re
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from tests.ranks import TRAIN
from tunebook.config.parse import dump_config, parse_config
from tunebook.config.sections import OptimizerConfig, RecipeConfig
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.config.presets import PRESETS


def parse(*flags):
    return parse_config(PRESETS, [str(flag) for flag in flags])


def file(tmp_path, text, encoding="utf-8", name="settings.yaml"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return tmp_path / name


def test_the_starting_preset_depends_on_whether_data_is_named(tmp_path):
    assert parse() == PRESETS["demo"]()
    for flags in ["--data.path", "x"], ["--data.path=x"], ["--config", file(tmp_path, "data: {path: x}")]:
        config = parse(*flags)
        assert (config.model, config.data.path) == (PRESETS["full"]().model, ("x",))
    assert parse("--config", file(tmp_path, "preset: lora\ndata.path: x")).lora.enabled


def test_a_real_model_on_the_demos_data_gets_a_warning(capsys):
    parse("--preset", "demo", "--model.path", "real")
    assert not capsys.readouterr().err
    parse("--model.path", "real")
    assert "no --data.path is given" in capsys.readouterr().err


def test_full_is_the_published_recipe():
    config = parse("--data.path", "x")
    training, optimizer = config.training, config.optimizer
    assert (training.micro_batch_size, training.gradient_accumulation_steps, training.max_grad_norm) == (16, 2, 5)
    assert (optimizer.lr, optimizer.schedule, optimizer.warmup_ratio, optimizer.weight_decay) == (
        1e-5,
        "constant",
        0,
        0,
    )


def test_flags_win_over_the_file_and_the_file_over_the_preset(tmp_path):
    path = file(tmp_path, "optimizer: {lr: 3e-4, eps: 1e-6}\ntraining: {steps: 9}")
    config = parse("--preset", "lora", "--config", path, "--optimizer.lr", 0.5, "--data.path", "x")
    assert (config.optimizer.lr, config.optimizer.eps, config.lora.enabled) == (0.5, 1e-6, True)
    assert (config.training.steps, config.training.epochs) == (9, None)
    config = parse("--config", path, "--training.epochs", 2, "--training.token_budget", 900)
    assert (config.training.steps, config.training.micro_batch_size, config.training.token_budget) == (None, None, 900)


def test_a_repeated_list_flag_keeps_every_value():
    assert parse("--data.path", "a", "b", "--training.seed", 1, "--data.path=c").data.path == ("a", "b", "c")


@pytest.mark.parametrize("preset", PRESETS)
def test_the_written_config_reads_back(tmp_path, preset):
    config = parse("--preset", preset, "--data.path", "数据 1", "no", "1e3", "--training.seconds-budget", 40)
    assert parse("--config", file(tmp_path, dump_config(config))) == config


CLEAN = "optimizer:\n  lr: 1.0e-4\n  name: sgd\nlora:\n  enabled: true\ntraining:\n  output_dir: 2026-01-31 é\n"
AS_JSON = {"optimizer": {"lr": 1e-4, "name": "sgd"}, "lora.enabled": True, "training.output-dir": "2026-01-31 é"}


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN.replace("\n", "\r\n"), "utf-8-sig"),
        (CLEAN, "utf-16"),
        ("# My run\n\n" + CLEAN.replace("1.0e-4", "1e-4").replace("true", "Yes"), "utf-8"),
        (CLEAN.replace("1.0e-4", "'0.0001'").replace("sgd", "SGD").replace("optimizer", "Optimizer"), "utf-8"),
        (json.dumps(AS_JSON, indent="\t"), "utf-8-sig"),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, text, encoding):
    expected = parse(
        "--optimizer.lr", 1e-4, "--optimizer.name", "sgd", "--lora.enabled", "--training.output-dir", "2026-01-31 é"
    )
    assert parse("--config", file(tmp_path, text, encoding, "a.json" if text[0] == "{" else "a.yaml")) == expected


@pytest.mark.parametrize("name", ["007", "2026_01_31", "12:30", "0x1f", "+1", "42"])
def test_digits_are_read_as_they_were_written(tmp_path, name):
    text = f"training:\n  output_dir: {name}\n  steps: 010\n  timeout: 1_000"
    training = parse("--config", file(tmp_path, text)).training
    assert (training.output_dir, training.steps, training.timeout) == (name, 10, 1000)


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}]\n" for i in range(1, 30))
MERGE_BOMB = "a0: &a0 {x: 1}\n" + "".join(f"a{i}: &a{i} {{<<: [*a{i - 1}, *a{i - 1}]}}\n" for i in range(1, 30))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("training: {step: 3}", "there is no setting training.step. Did you mean training.steps?"),
        ("training: {steps: 2.5}", "training.steps must be a whole number, not 2.5"),
        ("training: {steps: true}", "training.steps must be a whole number"),
        ("training: 3", "training is a section"),
        ("optimizer:\n  lr: 0,001", "optimizer.lr must be a number, not '0,001'"),
        ("optimizer:\n  lr: 1\n  lr: 2", "line 3: `lr` is given twice"),
        ("optimizer: {lr: 1}\noptimizer.lr: 2", "is given twice"),
        ("a:\n\tb: 1", "line 2"),
        ("x: !!python/object/apply:os.getcwd []", "line 1: could not determine a constructor"),
        ("preset: LORA", "there is no preset LORA. Did you mean lora?"),
        ("format: 2", "has format 2"),
        ("", "it is empty"),
        ("hi", "as in `name: value`, but it holds none"),
        ("0", "it holds none"),
        ("- steps: 3", "it holds a list"),
        ("a: " + "[" * 5000, "past the limit"),
        (BOMB, "past the limit"),
        (MERGE_BOMB, "past the limit"),
        ("a: &a [*a]", "past the limit"),
        ("lora:\n\xa0\xa0rank: 4", "line 2: replace the no-break space"),
        ("lora:\n  rank:\xa04", "line 2: replace the no-break space"),
        ("training: {device: tpu}", "training.device must be one of auto, npu, cuda or cpu, not 'tpu'"),
        ("training: {output_dir: 1.50}", "must be text (put it in quotes), not 1.5"),
    ],
    ids=lambda value: value[:20],
)
def test_a_fault_in_a_file_is_named_with_the_file(tmp_path, text, message):
    with pytest.raises(UserError, match=rf"settings\.yaml.*{re.escape(message)}"):
        parse("--config", file(tmp_path, text))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--preset loar", "Did you mean lora?"),
        ("--config", "--config needs a file"),
        ("--training.steps many --optimizer.lr fast", "number, not 'many'\n  - --optimizer.lr must be a number"),
        ("--optimizer.betas 0.9", "--optimizer.betas must be a list of 2 values"),
        ("--optimizer.betas 0.9 1", "--optimizer.betas must be under 1, not 1.0"),
        ("--training.token-budget 0", "--training.token-budget must be at least 1, not 0"),
        ("--profiling.enabled --profiling.last-step 0", "--profiling.last-step must be at least 1"),
        ("--num_processes 2", "--num_processes is a flag of the launcher"),
        ("--training.step 3", "Did you mean --training.steps?"),
        ("--lr 3", "Did you mean --optimizer.lr?"),
        ("--lora.enabled true", "takes no value"),
        ("--lora.rank 4", "--lora.rank has no effect without --lora.enabled"),
        ("--optimizer.muon-lr 0.1", "has no effect with --optimizer.name adamw"),
        ("--training.steps 3 --training.epochs 1", "exactly one of --training.steps, --training.epochs"),
        ("--training.steps 0 --optimizer.lr nan", "at least 1, not 0\n  - --optimizer.lr must be a finite number"),
        ("--data.validation-fraction 0 --validation.patience 9", "has no effect"),
        ("--data.path a --data.weights 1 2", "has 2 values"),
        ("--preset full", "--data.path is needed"),
        ("--model.train-module flow --loss.label-smoothing 0.1", "label-smoothing has no effect when the flow"),
        ("--model.train-module flow --parallelism.context-parallel-degree 2", "flow cannot be split"),
        ("--flow.dropout 0", "--flow.dropout has no effect without --model.train-module flow"),
    ],
)
def test_a_mistake_in_the_flags_is_named(flags, message):
    with pytest.raises(UserError, match=re.escape(message)):
        parse(*flags.split())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": 1,\n "a": 2}', "`a` is given twice"),
        ('{\n// a note\n"a": 1}', "line 2, column 1: this is not JSON"),
        ('{"a": ' + "[" * 40 + "]" * 40 + "}", "past the limit"),
        ("\n", "it is empty"),
    ],
)
def test_a_fault_in_json_is_named_with_the_file(tmp_path, text, message):
    with pytest.raises(UserError, match=rf"a\.json.*{message}"):
        parse("--config", file(tmp_path, text, name="a.json"))


def test_all_faults_of_a_file_come_at_once(tmp_path):
    with pytest.raises(UserError, match=r"(?s)training\.steps must be.*no setting lora\.rnak.*dry_run must be"):
        parse("--config", file(tmp_path, "training: {steps: x}\nlora: {rnak: 1}\ndry_run: maybe"))


def test_a_flag_without_its_value_ends_with_status_2(capsys):
    with pytest.raises(SystemExit, match="2"):
        parse("--optimizer.lr", "--dry-run")
    assert "--optimizer.lr" in capsys.readouterr().err


def test_every_spelling_of_a_flag():
    config = parse("--loader.no_shuffle", "--optimizer.lr=1e-3", "--model.converters", "--data.instruct=--a=b c")
    assert (config.loader.shuffle, config.optimizer.lr) == (False, 1e-3)
    assert (config.model.converters, config.data.instruct) == ((), "--a=b c")
    config = parse("--parallelism.data-parallel-shard-degree", -1, "--training.micro-batch-size", "auto")
    assert (config.parallelism.data_parallel_shard_degree, config.training.micro_batch_size) == (-1, "auto")
    config = parse("--training.seed", 1, "--training.seed", 2, "--model.mix-ratio", "None", "--data.path", "007")
    assert (config.training.seed, config.model.mix_ratio, config.data.path) == (2, None, ("007",))


@dataclass(frozen=True, kw_only=True)
class MyOptimizer(OptimizerConfig):
    lr: float = 0.5
    ceiling: float = math.inf
    """The user's own words."""
    state: Path = Path("state")
    milestones: list[int] = field(default_factory=list)

    def problems(self):
        return super().problems() + ["--optimizer.ceiling is too low"] * (self.ceiling < 1)


@dataclass(frozen=True, kw_only=True)
class MyConfig(RecipeConfig):
    optimizer: MyOptimizer = field(default_factory=MyOptimizer)


def test_a_users_subclass_gets_flags_help_checks_and_the_inherited_ranges(capsys, tmp_path):
    def mine(*flags):
        return parse_config({"full": MyConfig, "demo": MyConfig}, ["--data.path", "x", *flags])

    assert mine().optimizer == MyOptimizer()
    config = mine("--optimizer.ceiling", "3", "--optimizer.state", "a", "--optimizer.milestones", "7")
    assert config.optimizer == MyOptimizer(ceiling=3.0, state=Path("a"), milestones=[7])
    assert mine("--config", str(file(tmp_path, dump_config(config)))) == config
    with pytest.raises(UserError, match=r"lr must be at least 0, not -1.0\n  - --optimizer.ceiling is too low"):
        mine("--optimizer.ceiling", "0", "--optimizer.lr", "-1")
    with pytest.raises(SystemExit):
        mine("--help")
    assert "The user's own words. (default: inf)" in capsys.readouterr().out


def test_help_explains_the_flags_without_importing_torch():
    done = subprocess.run([sys.executable, "-X", "importtime", TRAIN, "--help"], capture_output=True, text=True)
    assert done.returncode == 0
    assert all(word in done.stdout for word in ("--lora.rank", "inner size", "--preset", "--deepspeed"))
    assert not re.search(r"\| +(torch|transformers|datasets)$", done.stderr, re.MULTILINE)
