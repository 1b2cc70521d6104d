"""The recipe's train.py and commands, on real files."""

import functools
import json
import math
import os
import shutil

import numpy as np
import peft
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tests import ranks
from tests.models.neuroflow.test_inputs import container, original_tensors
from tests.ranks import ROOT, assert_same_run, assert_same_tensors, zero
from tunebook import cli, report
from tunebook.config.parse import parse_config
from tunebook.models import neuroflow
from tunebook.models.neuroflow.config import TextModelConfig
from tunebook.models.neuroflow.nfv1 import read_nfv1
from tunebook.models.text_lm.data import DEMO_TEXT
from tunebook.text.tokenizers import open_tokenizer

pytestmark = pytest.mark.launch
train = functools.partial(ranks.train, script=ROOT / "recipes/neuroflow/train.py")
QUICK = ["--training.report-to", "--log-interval", 1]
# Two sources in turn, with replay. The epoch's last step leaves some rows empty, and the second epoch starts.
CURRICULUM = ["--preset", "demo", "--data", DEMO_TEXT / "mill.txt", DEMO_TEXT / "garden.txt", "--tokenizer", "bpe:300"]
CURRICULUM += ["--loader.curriculum", "--replay-ratio", 0.3, "--replay-buffer", 8, "--grad-clip", 0.8, *QUICK]
CURRICULUM += ["--optimizer.eps", 1e-4]  # Adam would magnify the rounding of tiny gradients
CURRICULUM += ["--optimizer.schedule", "constant", "--model.pooling", "mean", "--model.num-hidden-layers", 1]
CURRICULUM += ["--validation.interval", 3, "--data.validation-fraction", 0.08]
SPLIT = ["--training.steps", 3, "--batch-size", 5, "--grad-accum", 2]


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    return train(tmp_path_factory.mktemp("demo") / "out")


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    return train(tmp_path_factory.mktemp("one") / "out", *CURRICULUM, "--training.steps", 3, "--batch-size", 20)


def weights_of(path):
    source = neuroflow.open_source(TextModelConfig(path=str(path)))
    return neuroflow.load_model(source, source.tokenizer).state_dict()


def generate(capsys, *flags):
    cli.main(["neuroflow", "generate", *map(str, flags)])
    return capsys.readouterr().out


def test_the_demo_beats_a_unigram_model_and_says_so(demo):
    assert "warning" not in demo.output.lower()
    judgement, perplexities = report.read_judgement(demo.folder), demo.metric("eval_perplexity")
    unigram, trained = (row.scores[0].value for row in judgement.tables[0].rows)
    assert trained == pytest.approx(min(perplexities.values()), rel=1e-4)
    assert trained < 0.6 * unigram < 0.6 * perplexities[0]
    assert perplexities == pytest.approx({step: math.exp(loss) for step, loss in demo.metric("eval_loss").items()})
    assert judgement.verdict.outcome == "better"
    assert f"is {trained:.1f}, against {unigram:.1f}" in (demo.folder / "report.html").read_text()


@pytest.mark.parametrize("output", ["out", "."])
def test_a_run_inside_its_corpus_resumes(tmp_path, output):
    corpus = shutil.copytree(DEMO_TEXT, tmp_path / "corpus")
    flags = ["--preset", "demo", "--data", corpus, "--tokenizer", "bpe:300", "--training.steps"]
    train(corpus / output, *flags, 1)
    assert train(corpus / output, *flags, 2).run["resumed_from_step"] == 1


def test_a_tuned_model_keeps_its_rate_and_is_not_judged_on_what_its_base_saw(demo, tmp_path):
    texts = [text for file in sorted(DEMO_TEXT.iterdir()) for text in file.read_text().strip().split("\n\n")]
    (tmp_path / "again.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts[::-1]))
    flags = ["--model.path", demo.folder / "export", "--data", tmp_path / "again.jsonl", *QUICK]
    flags += ["--data.validation-fraction", 0.5, "--training.steps"]
    train(tmp_path / "out", *flags, 1, "--preset", "full")  # as the release trained a saved model
    result = train(tmp_path / "out", *flags, 2)
    assert result.metric("lr") == {1: 1e-3, 2: 1e-3}
    judgement, held = report.read_judgement(result.folder), json.loads((result.folder / "data_report.json").read_text())
    [left_out] = [int(note.split()[2]) for note in judgement.notes if note.startswith("Left out")]
    unseen = json.loads((demo.folder / "data_report.json").read_text())["validation"]
    assert 0 < held["validation"] - left_out <= unseen < held["validation"]


def test_both_outputs_hold_the_best_checkpoint_and_generate_alike(demo, tmp_path, capsys):
    moved = tmp_path / "moved.nfv1"
    moved.write_bytes((demo.folder / "model_final.nfv1").read_bytes())
    best = demo.tensors(step=demo.run["best_step"])
    for path in moved, demo.folder / "export":
        assert_same_tensors(weights_of(path), best | {"lm_head.weight": best["model.embed_tokens.weight"]}, 0)

    stock, tokenizer = (kind.from_pretrained(demo.folder / "export") for kind in (AutoModelForCausalLM, AutoTokenizer))
    ids = stock.generate(**tokenizer("The boats", return_tensors="pt"), max_new_tokens=12, use_cache=False)[0]
    flags = ["--prompt", "The boats", "--max-new-tokens", 12]
    for path in moved, demo.folder:
        text = generate(capsys, "--model", path, *flags, "--temperature", 0)
        assert text == tokenizer.decode(ids, skip_special_tokens=True) + "\n" != "The boats\n"
    first, again, other = (generate(capsys, "--model", moved, *flags, "--seed", seed) for seed in (1, 1, 2))
    assert first == again != other


def test_an_export_trains_on_with_lora(demo, tmp_path):
    flags = ["--model.path", demo.folder / "export", "--lora.enabled", "--training.steps", 2, *QUICK]
    result = train(tmp_path / "out", "--preset", "demo", *flags)
    assert result.metric("eval_loss")[0] == pytest.approx(min(demo.metric("eval_loss").values()), rel=1e-5)
    base = AutoModelForCausalLM.from_pretrained(demo.folder / "export")
    merged = peft.PeftModel.from_pretrained(base, result.folder / "adapter").merge_and_unload().state_dict()
    assert_same_tensors(weights_of(result.folder / "model_final.nfv1"), merged, 1e-6)
    assert not torch.equal(merged[name := "model.mixer.up_proj.weight"], weights_of(demo.folder / "export")[name])


def test_an_originals_file_comes_back_whole(demo, tmp_path):
    theirs = original_tensors(words=330)
    turns = np.arange(140)[:, None] / 1e4 ** (np.arange(0, 32, 2) / 32)
    theirs["w_pos"] = np.stack([np.sin(turns), np.cos(turns)], -1).reshape(140, 32).astype("<f4")
    theirs["w_out.weight"] = theirs["w_embed"]
    (path := tmp_path / "lm_head_final.nfv1").write_bytes(container(theirs))
    flags = ["--model.path", path, "--tokenizer", demo.folder / "export", "--training.steps", 1, "--lr", 1e-7, *QUICK]
    ours, _ = read_nfv1(train(tmp_path / "out", "--preset", "demo", *flags).folder / "model_final.nfv1")
    for name, tensor in theirs.items():
        np.testing.assert_allclose(ours[name], tensor, atol=2e-5, strict=True, err_msg=name)


def use_own_cache(folder):
    """As on machines that share no disk, each rank has to train the tokenizer and prepare the corpus."""
    os.environ["TUNEBOOK_CACHE"] = str(folder / f"cache-{os.environ['RANK']}")


@pytest.mark.parametrize("name", ["0", "1", "2", "2_offload", "3", "3_offload", "fsdp2"])
def test_every_engine_equals_one_process(one_process, tmp_path, name):
    engine = ["--parallelism.data-parallel-shard-degree", -1] if name == "fsdp2" else zero(name)
    recompute = ["--training.recompute"] * (name == "3")
    before = functools.partial(use_own_cache, tmp_path) if name == "1" else None
    result = train(tmp_path / "out", *CURRICULUM, *SPLIT, *engine, *recompute, ranks=2, before=before)
    assert len(list(tmp_path.glob("cache-*/text/*/train.tok1"))) == (4 if before else 0)
    assert result.run["engine"] == (name if name == "fsdp2" else f"zero{name[0]}")
    assert_same_run(result, one_process)
    assert result.metric("eval_perplexity_mill") == pytest.approx(one_process.metric("eval_perplexity_mill"), rel=1e-4)
    assert_same_tensors(weights_of(result.folder / "export"), weights_of(one_process.folder / "export"))


def test_a_resume_with_replay_is_exact(one_process, tmp_path):
    for steps in 1, 3:
        result = train(tmp_path / "out", *CURRICULUM, "--training.steps", steps, "--batch-size", 20)
    assert result.run["resumed_from_step"] == 1
    assert_same_run(result, one_process, tolerance=0)


@pytest.mark.parametrize(
    ("family", "sizes", "targets"),
    [
        ("gpt2", dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0), "all-linear"),
        ("qwen2", {"intermediate_size": 24, "num_key_value_heads": 2}, "all-linear lm_head"),
    ],
)
def test_a_stock_model_with_lora_under_zero3(demo, tmp_path, family, sizes, targets):
    tokenizer = open_tokenizer(str(demo.folder / "export"))
    sizes = sizes | {"vocab_size": 416, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes)).save_pretrained(tmp_path / "base")
    tokenizer.save(tmp_path / "base")
    flags = ["--preset", "demo", "--model.path", tmp_path / "base", "--training.steps", 2, "--optimizer.eps", 1e-4]
    flags += ["--lora.enabled", "--lora.target-modules", *targets.split(), "--data.validation-fraction", 0.04, *QUICK]
    result = train(tmp_path / "zero3", *flags, *zero(3), "--batch-size", 4, ranks=2)
    assert "warning" not in result.output.lower()
    assert_same_run(result, train(tmp_path / "one", *flags, "--batch-size", 8))
    _, base, trained = (row.scores[0].value for row in report.read_judgement(result.folder).tables[0].rows)
    assert [base, trained] == pytest.approx(list(result.metric("eval_perplexity").values()), rel=1e-4)


def test_the_scripts_own_command_lines(tmp_path):
    letters = sorted(set("".join(path.read_text() for path in DEMO_TEXT.iterdir())))
    vocab = {token: id_ for id_, token in enumerate(["<pad>", "<s>", "</s>", "<unk>", *letters, "th", "the"])}
    tokenizer, config, data = tmp_path / "tokenizer_128k.json", tmp_path / "config.json", tmp_path / "data"
    tokenizer.write_text(json.dumps({"model_type": "bpe", "vocab": vocab, "merges": ["t h", "th e"]}))
    sizes = {"vocab_size": 200, "hidden_dim": 16, "lm_num_attn_layers": 1, "causal_window_size": 4, "sae_k": 5}
    config.write_text(json.dumps(sizes | {"d_model": 512, "ntm_memory_slots": 3, "lm_pooling": "mean"}))
    lengths = ["--max-seq-len", "128", "--max-samples", "5000000"]
    cli.main(f"neuroflow prepare --corpus {DEMO_TEXT} --tokenizer {tokenizer} --output {data}".split() + lengths)
    numbers = "--epochs 20 --batch-size 64 --lr 3e-5 --grad-clip 4.0 --grad-accum 4 --seed 42 --log-interval 50"
    numbers += " --save-interval 5000 --replay-buffer 10000 --replay-ratio 0.25 --init-weights xavier"
    inputs = ["--config", config, "--tokenizer", tokenizer, "--data", data, "--output", tmp_path / "out"]
    result = train(tmp_path / "out", *inputs, *numbers.split())
    assert result.run["total_steps"] == 20
    assert "d_model" in result.output
    model = neuroflow.open_source(TextModelConfig(path=str(tmp_path / "out/model_final.nfv1"))).config
    assert (model.vocab_size, model.hidden_size, model.active_features, model.memory_slots) == (200, 16, 5, 3)
    assert (model.pooling, model.residuals) == ("mean", False)

    saved = parse_config(neuroflow.PRESETS, ["--config", str(tmp_path / "out/config.yaml")], neuroflow.import_config)
    preset = parse_config(neuroflow.PRESETS, ["--preset", "script", "--data", "x", "--output", str(tmp_path / "out")])
    for section in "training", "loader", "optimizer", "checkpoint":
        assert getattr(saved, section) == getattr(preset, section)


@pytest.mark.parametrize(
    ("change", "outcome"), [(-0.3, "better"), (0.3, "worse"), (-0.01, "not distinguishable"), (None, "not measured")]
)
def test_the_verdict_needs_a_clear_difference_from_the_base(change, outcome):
    from tunebook.models.text_lm.perplexity import BASE, TRAINED, UNIGRAM, decide_verdict

    targets = np.full(20 if change else 4, 100.0)
    trained = (3 + (change or -1) + 0.1 * (-1) ** np.arange(len(targets))) * targets
    assert decide_verdict({UNIGRAM: 6 * targets, BASE: 3 * targets, TRAINED: trained}, targets).outcome == outcome
