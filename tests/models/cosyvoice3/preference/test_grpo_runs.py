"""`--preset grpo` through the real train.py, on the small model's LM."""

import functools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.ranks import Job, assert_same_run, refusal, train, zero
from tunebook.config.parse import parse_config
from tunebook.errors import UserError
from tunebook.models.cosyvoice3 import PRESETS, Voice, check_inputs, export_checkpoint, write_voices
from tunebook.models.cosyvoice3.constants import SMALL
from tunebook.models.cosyvoice3.locate import open_folder
from tunebook.report import Judgement, Verdict, write_judgement

SCRIPT = Path(__file__).with_name("grpo_train.py")
TEXTS = [f"{count} of us." for count in ("One", "Two", "Three", "Four", "Five", "Six", "Seven", "Eight")]
# 5 texts in batches of 4 leave one for the epoch's last step, so a rank has none.
COMMON = ["--preset", "grpo", "--grpo.readings", 3, "--data.test-fraction", 0, "--evaluation.samples", 0]
COMMON += ["--training.steps", 3, "--training.report-to", "--checkpoint.keep", 0, "--checkpoint.interval", 2]
COMMON += ["--data.validation-fraction", 0.375, "--validation.interval", 2]
FULL = ["--optimizer.name", "sgd", "--optimizer.lr", 0.02]
LORA = ["--optimizer.name", "sgd", "--optimizer.lr", 0.2, "--lora.enabled", "--lora.train-speech-head"]
MEASURES = "reward", "error_rate", "similarity", "duration_seconds", "pitch_spread_semitones"


def split(size, accumulation=1):
    return ["--training.micro-batch-size", size, "--training.gradient-accumulation-steps", accumulation]


LAYOUTS = {
    "zero2": (LORA, zero(2) + split(2)),
    "zero3": (FULL, zero(3) + split(1, 2)),
    "fsdp2": (FULL, ["--parallelism.data-parallel-shard-degree", -1, *split(2)]),
    "ulysses": (LORA, ["--parallelism.context-parallel-degree", 2, *split(4)]),
}


@pytest.fixture(scope="module")
def common(tmp_path_factory):
    root = shutil.copytree(open_folder(SMALL).root, tmp_path_factory.mktemp("grpo") / "model")
    write_voices(root / "spk2info.pt", {"anna": Voice(speaker=torch.ones(192))})
    (texts := root.with_name("texts.txt")).write_text("\n".join([*TEXTS, "", TEXTS[0]]))
    return [*COMMON, "--model.path", root, "--data.path", texts]


@pytest.fixture(scope="module")
def one_process(tmp_path_factory, common):
    @functools.cache
    def get(*flags):
        return train(tmp_path_factory.mktemp("oracle") / "out", *common, *flags, *split(4), script=SCRIPT)

    return get


@pytest.fixture(scope="module")
def launched(tmp_path_factory, common):
    @functools.cache
    def get(layout):
        flags, own = LAYOUTS[layout]
        return train(tmp_path_factory.mktemp(layout) / "out", *common, *flags, *own, ranks=2, script=SCRIPT)

    return get


@pytest.fixture(scope="module")
def tied(tmp_path_factory, common):
    flags = [*common, *split(5), "--training.steps", 1, "--optimizer.lr", 0.1]
    return train(tmp_path_factory.mktemp("tied") / "out", *flags, script=SCRIPT, env={"REWARD": "equal"})


@pytest.mark.launch
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_engine_matches_one_process(launched, one_process, layout):
    result, expected = launched(layout), one_process(*LAYOUTS[layout][0])
    assert_same_run(result, expected, 1e-3)
    for name in *MEASURES, "eval_error_rate":
        assert len(expected.metric(name)) == 3
        assert result.metric(name) == pytest.approx(expected.metric(name), abs=1e-5), name


@pytest.mark.launch
def test_a_resume_is_exact(tmp_path, common, launched):
    unbroken, (flags, own) = launched("zero3"), LAYOUTS["zero3"]
    folder = shutil.copytree(unbroken.folder, tmp_path / "out", ignore=shutil.ignore_patterns("checkpoint-3", "export"))
    other_judge = refusal(folder, *common, *flags, *split(1, 4), "--data.whisper-model", "other", script=SCRIPT)
    assert "cannot be resumed with another --evaluation.whisper-model" in other_judge
    resumed = train(folder, *common, *flags, *own, ranks=2, script=SCRIPT)
    assert resumed.run["resumed_from_step"] == 2
    assert_same_run(resumed, unbroken, tolerance=0)
    assert resumed.metric("reward") == unbroken.metric("reward")


@pytest.mark.launch
def test_the_model_learns_the_users_reward_but_held_out_speech_picks_the_checkpoint(tmp_path, common):
    flags = [*split(5), "--training.steps", 8, "--optimizer.lr", 3e-4, "--grpo.readings", 6]
    result = train(tmp_path / "out", *common, *flags, script=SCRIPT, env={"READINGS": str(tmp_path / "readings")})
    rewards, errors = result.metric("reward"), result.metric("eval_error_rate")
    assert rewards[8] > 1.15 * rewards[1]
    assert result.run["best_step"] == min([2, 4, 6, 8], key=errors.get)
    assert ("scored better" in result.output) == (errors[0] < errors[result.run["best_step"]])

    texts, lengths = zip(*map(json.loads, (tmp_path / "readings").read_text().splitlines()), strict=True)
    assert rewards[1] == pytest.approx(np.mean(lengths[:30]) / 60)
    assert result.metric("duration_seconds")[1] == pytest.approx(np.mean(lengths[:30]) / 25)
    [source] = json.loads((result.folder / "data_report.json").read_text())["sources"]
    assert sorted({*texts}) == sorted({*TEXTS} - {held["text"] for held in source["validation_texts"]})

    page = (result.folder / "report.html").read_text()
    for title in "Reward", "Error rate", "Similarity", "Duration seconds", "Pitch spread semitones":
        assert f"<figcaption>{title}</figcaption>" in page
    assert "language model, GRPO" in (result.folder / "export/README.md").read_text()


@pytest.mark.launch
def test_equal_rewards_leave_the_weights_as_they_were(tied):
    assert set(tied.metric("tied_groups").values()) == {1}
    ours, base = (torch.load(folder / "llm.pt") for folder in (tied.folder / "export", open_folder(SMALL).root))
    assert all(torch.equal(ours[name].float(), base[name].float()) for name in base)


@pytest.mark.launch
def test_a_run_that_ends_worse_than_it_began_says_so_wherever_it_hands_over(tied):
    errors = tied.metric("eval_error_rate")
    words = "the base model scored better on validation than checkpoint-1: the error rate went "
    words += f"from {errors[0]:.1%} to {errors[1]:.1%}"
    assert f"warning: {words}" in tied.output
    assert words in (tied.folder / "export/README.md").read_text()
    page = (tied.folder / "report.html").read_text()
    assert words in page and f"Validation error rate, base</dt><dd>{errors[0]:.4g}" in page


@pytest.mark.launch
def test_a_failed_reading_gets_the_lowest_reward_and_the_run_goes_on(tmp_path, common):
    flags = [*split(5), "--training.steps", 1, "--grpo.readings", 4]
    env = {"REWARD": "faulty", "READINGS": str(tmp_path / "readings")}
    result = train(tmp_path / "out", *common, *flags, script=SCRIPT, env=env)
    lengths = [json.loads(line)[1] for line in (tmp_path / "readings").read_text().splitlines()]
    good = [length for length in lengths if length % 4 == 2]
    assert {length % 4 for length in lengths} == {0, 1, 2} and len(lengths) < 20  # so each kind of failure occurs
    assert result.metric("reward")[1] == pytest.approx(sum(good) / 60 / 20)
    assert result.metric("failed_readings")[1] == pytest.approx(1 - len(good) / 20)
    assert f"{20 - len(good)} readings of step 1 could not be scored, and get the lowest reward" in result.output


@pytest.mark.launch
def test_a_reward_out_of_range_is_refused_on_every_rank(tmp_path, common):
    message = refusal(tmp_path / "out", *common, *split(1), ranks=2, script=SCRIPT, env={"REWARD": "too high"})
    assert "the reward function gave 7 for" in message


@pytest.mark.launch
def test_by_default_a_corpus_gives_its_transcripts_and_the_reward_is_what_was_heard(tmp_path):
    flags = ["--preset", "grpo", "--model.path", SMALL, "--data.path", SMALL, "--grpo.readings", 2, *split(1)]
    flags += ["--training.steps", 1, "--evaluation.validation-clips", 1]
    flags += ["--evaluation.max-clips", 2, "--evaluation.samples", 1]
    result = train(tmp_path / "out", *flags, script=SCRIPT, env={"REWARD": "default"})
    assert result.metric("reward")[1] == pytest.approx(1 - result.metric("error_rate")[1])
    assert result.metric("eval_error_rate") and not result.metric("eval_similarity")  # no voice is stored
    judgement = json.loads((result.folder / "judgement.json").read_text())
    assert (len(judgement["tables"]) > 0, len(judgement["examples"])) == (True, 1)


@pytest.mark.launch
@pytest.mark.parametrize("flags", [FULL, LORA], ids=["full", "lora"])
@pytest.mark.parametrize("outcome", ["worse", "not distinguishable"])
def test_only_a_verdict_of_worse_leaves_the_export_with_the_bases_weights(tmp_path, one_process, flags, outcome):
    run = shutil.copytree(one_process(*flags).folder, tmp_path / "run")
    write_judgement(run, Judgement(Verdict(outcome, "by the error rate"), step=3))
    export_checkpoint(run / "checkpoint-3", tmp_path / "export", tmp_path / "adapter")
    ours, base = (torch.load(folder / "llm.pt") for folder in (tmp_path / "export", open_folder(SMALL).root))
    assert all(torch.equal(ours[name].float(), base[name].float()) for name in base) == (outcome == "worse")
    assert ("| not kept |" in (tmp_path / "export/README.md").read_text()) == (outcome == "worse")


@pytest.mark.launch
def test_a_dry_run_can_trace_the_loss(tmp_path, common):
    result = Job(tmp_path / "out", *common, *split(1), "--dry-run").finish()
    assert "Estimated time" in result.output, result.output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--grpo.top-k", 1], "all readings of a text the same"),
        (["--dpo.enabled"], "choose one"),
        (["--lora.enabled", "--lora.dropout", 0.1], "without dropout"),
        (["--model.interleave-probability", 0.5], "without interleaving"),
        (["--evaluation.best-by", "loss"], "no validation loss"),
        (["--model.train-module", "flow"], "--grpo.enabled"),
        (["--data.min-seconds", 2], "on a file of texts"),
        (["--grpo.voice", "bob"], "no voice bob"),
        (["--model.path", SMALL, "--evaluation.best-by", "similarity"], "needs a voice"),
    ],
)
def test_what_cannot_work_is_refused_before_the_model_loads(common, flags, message):
    with pytest.raises(UserError, match=message):
        check_inputs(parse_config(PRESETS, list(map(str, common + flags))))
