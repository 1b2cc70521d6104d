"""The recipe's train.py on real ranks, against one process."""

import functools
import json
import re

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests import ranks
from tests.ranks import ROOT, assert_same_run, assert_same_tensors, zero
from tunebook import report
from tunebook.models.deepseek_v3.model import BIAS

pytestmark = pytest.mark.launch
SCRIPT = ROOT / "recipes/deepseek_v3/train.py"
train, refusal = (functools.partial(action, script=SCRIPT) for action in (ranks.train, ranks.refusal))

BASE = ["--preset", "demo", "--training.report-to", "--training.log-interval", 1, "--optimizer.schedule", "constant"]
BASE += ["--training.num-mtp-modules", 2, "--training.max-grad-norm", 0.5, "--training.balance-rate", 0.01]
BASE += ["--data.max-seq-len", 32, "--data.validation-fraction", 0, "--checkpoint.keep", 0, "--checkpoint.interval", 2]
BASE += ["--optimizer.eps", 1e-4]  # Adam would magnify the rounding of tiny gradients
BASE += ["--training.steps", 3]
EXPERTS = ["--parallelism.expert-parallel-degree", 2]
ULYSSES = ["--parallelism.enable-custom-context-parallel", "--parallelism.context-parallel-degree", 2]
MUON = ["--optimizer.name", "muon"]
STACK = "model.layers.1.mlp.experts.down_proj"


def rows(size, passes=1):
    return ["--training.micro-batch-size", size, "--training.gradient-accumulation-steps", passes]


def prepare_rank():
    """Experts 4 to 7 of the first layer get no token, which under expert parallelism leaves a whole rank idle there.
    The rank then says how many experts it holds, how much optimizer state, and how often its last router ran."""
    from tunebook.models import deepseek_v3
    from tunebook.training.trainer import RecipeTrainer

    load, fit, calls = deepseek_v3.load_model, RecipeTrainer.fit, []

    def starved(*arguments):
        model = load(*arguments)
        getattr(model.model.layers[1].mlp.gate, BIAS)[4:] = -10
        [*model.moe_blocks().values()][-1].gate.register_forward_hook(lambda *_: calls.append(None))
        return model

    def fit_and_tell(self):
        best = fit(self)
        [stack] = (weight for name, weight in self.model.named_parameters() if name.endswith(STACK))
        state = sum(x["exp_avg"].numel() for x in self.loop.engine_state.optimizer.state.values() if "exp_avg" in x)
        print(f"holds {getattr(stack, 'ds_shape', stack.shape)[0]} experts and {state} moments", flush=True)
        print(f"routed {len(calls)} times", flush=True)
        return best

    deepseek_v3.load_model, RecipeTrainer.fit = starved, fit_and_tell


def short(folder, *flags, **options):
    return train(folder, *BASE, *flags, before=prepare_rank, **options)


def assert_same_training(ours, theirs, tolerance=1e-4):
    assert_same_run(ours, theirs, tolerance)
    assert ours.metric("mtp_loss") == pytest.approx(theirs.metric("mtp_loss"), rel=tolerance, abs=0)
    assert ours.metric("expert_load") == theirs.metric("expert_load")
    assert load_of(ours) == load_of(theirs)


def load_of(result):
    return json.loads((result.folder / "expert_load.json").read_text())


def holdings(result):
    return [tuple(map(int, pair)) for pair in re.findall(r"holds (\d+) experts and (\d+) moments", result.output)]


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    return train(tmp_path_factory.mktemp("demo") / "out")


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    return short(tmp_path_factory.mktemp("one") / "out", *rows(12))


def test_the_demo_learns_routes_and_reports(demo):
    assert "warning" not in demo.output.lower()
    judgement = report.read_judgement(demo.folder)
    unigram, trained = (row.scores[0].value for row in judgement.tables[0].rows)
    assert trained == pytest.approx(min(demo.metric("eval_perplexity").values()), rel=1e-4)  # by the stock class
    assert trained < 0.7 * unigram
    assert judgement.verdict.outcome == "better"
    losses, load = demo.metric("mtp_loss"), load_of(demo)
    assert losses[max(losses)] < 0.6 * losses[min(losses)]
    assert f"| mtp {losses[max(losses)]:.4f} | load " in demo.output
    assert list(load["tokens"]) == ["1", "2", "3"]
    assert demo.metric("expert_load")[load["last_step"]] == pytest.approx(
        max(8 * max(tokens) / sum(tokens) for tokens in load["tokens"].values())
    )
    page = (demo.folder / "report.html").read_text()
    assert all(title in page for title in ("The busiest expert of each layer", "Layer 3", "Multi-token loss"))


def test_the_multi_token_weight_scales_those_layers_gradient(tmp_path):
    def moment(weight):
        flags = "--training.steps", 1, "--training.max-grad-norm", 0, "--training.mtp-loss-weight", weight
        return short(tmp_path / str(weight), *flags).tensors("optimizer.exp_avg")["mtp.0.eh_proj.weight"]

    light = moment(0.1)
    assert light.any()
    assert_same_tensors({"moment": moment(0.5)}, {"moment": 5 * light})


def test_a_step_moves_the_bias_by_its_own_tokens(one_process):
    tokens = torch.tensor(load_of(one_process)["tokens"]["2"]).double()
    change = 0.01 * (tokens.mean() - tokens).sign()
    before, after = (one_process.tensors(step=step)[f"model.layers.2.mlp.gate.{BIAS}"] for step in (2, 3))
    assert before.any()
    torch.testing.assert_close(after - before, (change - change.mean()).float())
    assert load_of(one_process)["tokens"]["1"][4:] == [0] * 4
    assert not one_process.tensors("optimizer.exp_avg")[STACK][4:].any()


@pytest.mark.parametrize(
    ("engine", "flags", "experts", "share"),
    [
        ("zero1", [*zero(1), *rows(3, 2), "--training.swap-optimizer"], 8, 0.5),
        ("zero2", [*zero(2), *rows(6), "--training.recompute"], 8, 0.5),
        ("zero3", [*zero(3), *rows(6)], 8, 0.5),
        ("ddp", [*ULYSSES, *rows(12)], 8, 1),
        ("ddp", [*EXPERTS, *rows(3, 2), "--training.recompute"], 4, None),
        ("zero2", [*EXPERTS, *zero("2_offload"), *rows(6)], 4, 0.5),
    ],
    ids=["zero1", "zero2", "zero3", "ulysses", "experts-ddp", "experts-zero2"],
)
def test_two_ranks_match_one_process(one_process, tmp_path, engine, flags, experts, share):
    result = short(tmp_path / "out", *flags, ranks=2)
    assert (result.run["engine"], result.run["world_size"]) == (engine, 2)
    assert_same_training(result, one_process)
    ((_, whole),), held = holdings(one_process), holdings(result)
    assert [count for count, _ in held] == [experts] * 2
    passes = 3 * flags[flags.index("--training.gradient-accumulation-steps") + 1]
    assert result.output.count(f"routed {passes * (1 + ('--training.recompute' in flags))} times") == 2
    assert share is None or [moments for _, moments in held] == pytest.approx([share * whole] * 2, rel=0.01)


@pytest.mark.parametrize("engine", [rows(3), [*zero("3_offload"), *ULYSSES, *rows(6)]], ids=["ddp", "zero3"])
def test_four_ranks_hold_each_expert_twice_and_take_over_a_checkpoint(one_process, tmp_path, engine):
    flags = [*EXPERTS, *engine, "--checkpoint.load", one_process.folder / "checkpoint-2"]
    result = short(tmp_path / "out", *flags, ranks=4)
    assert result.metric("grad_norm") == pytest.approx({3: one_process.metric("grad_norm")[3]}, rel=1e-4)
    for file in "weights", "optimizer.exp_avg":
        assert_same_tensors(result.tensors(file), one_process.tensors(file))


def test_split_experts_resume_exactly(one_process, tmp_path):
    flags = [*EXPERTS, *zero(1), *rows(6)]
    straight = short(tmp_path / "straight", *flags, ranks=2)
    assert_same_training(straight, one_process)
    resumed = short(tmp_path / "resumed", *flags, "--checkpoint.load", straight.folder / "checkpoint-2", ranks=2)
    assert resumed.metric("loss") == {3: straight.metric("loss")[3]}
    for file in "weights", "optimizer.exp_avg", "optimizer.exp_avg_sq":
        assert_same_tensors(resumed.tensors(file), straight.tensors(file), 0)
    assert load_of(resumed) == load_of(straight)


def test_muon_with_split_experts_goes_on_as_one_process_does(tmp_path):
    alone = short(tmp_path / "alone", *MUON, *rows(12))
    flags = [*MUON, *EXPERTS, *rows(6), "--checkpoint.load", alone.folder / "checkpoint-2"]
    split = short(tmp_path / "split", *flags, ranks=2)
    assert_same_tensors(split.tensors(), alone.tensors())
    assert split.tensors("optimizer.momentum_buffer")[STACK].shape == (8, 64, 32)


def test_lora_leaves_the_experts_and_the_bias_and_may_split_them(demo, tmp_path):
    flags = ["--preset", "demo", "--model.path", demo.folder / "export", "--lora.enabled", "--training.report-to"]
    flags += ["--training.steps", 2, "--training.log-interval", 1, "--optimizer.eps", 1e-4, "--optimizer.lr", 1e-3]
    alone = train(tmp_path / "alone", *flags, *rows(6))
    assert alone.metric("eval_loss")[0] == pytest.approx(min(demo.metric("eval_loss").values()), rel=1e-5)
    split = train(tmp_path / "split", *flags, *rows(3), *EXPERTS, *zero(2), ranks=2)
    assert_same_training(split, alone)
    assert split.metric("eval_loss") == pytest.approx(alone.metric("eval_loss"), rel=1e-4)
    base, merged = (AutoModelForCausalLM.from_pretrained(run.folder / "export") for run in (demo, split))
    changed = {name for name, x in base.state_dict().items() if not torch.equal(x, merged.state_dict()[name])}
    assert {"model.layers.0.mlp.up_proj.weight", "model.layers.1.mlp.shared_experts.down_proj.weight"} < changed
    assert not [name for name in changed if ".experts." in name or ".gate." in name]
    adapted = peft.PeftModel.from_pretrained(base, split.folder / "adapter").merge_and_unload()
    assert_same_tensors(adapted.state_dict(), merged.state_dict(), 1e-6)


def test_bf16_stays_near_fp32_with_an_exact_bias(one_process, tmp_path):
    flags = [*EXPERTS, *zero(2), *rows(6), "--training.precision", "bf16", "--training.steps", 2]
    result = short(tmp_path / "out", *flags, ranks=2)
    for name in "loss", "grad_norm":
        assert result.metric(name) == pytest.approx({n: one_process.metric(name)[n] for n in (1, 2)}, rel=0.03)
    name = f"model.layers.1.mlp.gate.{BIAS}"  # in bf16, 10 could not take a step of 0.01
    assert torch.equal(result.tensors()[name], one_process.tensors(step=2)[name])


def test_a_dry_run_plans_for_ranks_that_it_does_not_start(tmp_path):
    (sizes := tmp_path / "config.json").write_text(
        '{"model_type": "deepseek_v3", "num_hidden_layers": 1, "first_k_dense_replace": 0}'
    )
    output = train(tmp_path / "out", "--preset", "671b", "--model.path", sizes, "--dry-run").output
    assert not (tmp_path / "out").exists()
    assert "# Would run as zero3 on 128 x" in output
    whole, active, later, held = (
        int(re.search(pattern, output)[1].replace(",", ""))
        for pattern in (r"Parameters: ([\d,]+),", r"uses ([\d,]+);", r"and ([\d,]+) for multi", r"sharding: ([\d,]+),")
    )
    expert = 3 * 7168 * 2048
    assert (whole - active, whole + later - held) == (248 * expert, 2 * 252 * expert)
    total, lasting = map(float, re.search(r"about (\S+) GB on each of 128 accelerators, (\S+) GB", output).groups())
    # In bf16, with the optimizer on the host: a shard; the largest weight and ZeRO-3's 1e9 live ones; a bucket.
    assert lasting == pytest.approx(2 * ((whole + later) / 128 + 129_280 * 7168 + 1e9 + 25e6) / 1e9, abs=0.01)
    assert total > lasting + 4096 * 7168 * 2 / 1e9
    assert (
        f"builds {4 * held / 1e9:.2f} GB of weights there, and the first needs {4 * (whole + later) / 1e9:.2f}"
        in output
    )


def test_rows_of_size_auto(tmp_path):
    result = short(tmp_path / "out", "--training.micro-batch-size", "auto", "--training.steps", 1)
    assert "--training.micro-batch-size auto is 16, which needs about" in result.output


def test_a_launch_of_another_size_than_planned_stops(tmp_path):
    message = refusal(tmp_path / "out", "--preset", "671b")
    assert "--parallelism.world-size is 128, but this launch has 1" in message
