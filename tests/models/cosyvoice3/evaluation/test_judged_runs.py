import json
import shutil
from types import SimpleNamespace

import pytest
import torch

from tests.models.cosyvoice3.evaluation import hearing
from tests.ranks import assert_same_run, refusal, train, zero
from tunebook.config.parse import parse_config
from tunebook.errors import UserError
from tunebook.models.cosyvoice3 import PRESETS, Judge, open_folder
from tunebook.report import read_judgement

pytestmark = pytest.mark.launch

RUN = [
    "--data.validation-fraction",
    0.05,
    "--validation.interval",
    1,
    "--checkpoint.keep",
    0,
    "--checkpoint.interval",
    1,
]
RUN += ["--lora.enabled", "--lora.dropout", 0.1, "--training.micro-batch-size", 2]
SCORED = [*RUN, "--evaluation.at-validation", "scores", "--evaluation.best-by", "similarity", "--evaluation.samples", 1]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return train(tmp_path_factory.mktemp("plain") / "out", *RUN, "--training.steps", 3, "--evaluation.samples", 1)


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    flags = [*SCORED, "--training.steps", 3, "--evaluation.scores", "on"]
    return train(tmp_path_factory.mktemp("scored") / "out", *flags, before=hearing.install)


def test_a_run_on_a_cpu_has_samples_and_names_the_command_that_scores_it(plain, evaluate, whisper, tmp_path):
    judgement = read_judgement(plain.folder)
    assert f"`tunebook cosyvoice3 evaluate --run {plain.folder}` measures it" in judgement.verdict.sentence
    assert judgement.verdict.sentence in plain.output and "warning" not in plain.output
    [example] = judgement.examples
    assert [(take.label, bool(take.mp3)) for take in example.takes] == [
        ("base", True),
        ("checkpoint-3", True),
        ("real", True),
    ]

    run = shutil.copytree(plain.folder, tmp_path / "moved")
    spoken = {path: path.stat().st_mtime_ns for path in run.glob("evaluation/*/*.wav")}
    found = evaluate("--checkpoints", "all", run=run)
    assert list(found["systems"]) == ["real", "base", "checkpoint-1", "checkpoint-2", "checkpoint-3"]
    assert [clip["id"] for clip in found["clips"]] == json.loads((run / "data_report.json").read_text())["sources"][0][
        "test_ids"
    ]
    assert len(spoken) == 2 and spoken == {path: path.stat().st_mtime_ns for path in spoken}
    assert "checkpoint-2 minus base" in (run / "report.html").read_text()
    card = run / "export/README.md"
    assert "checkpoint-2 minus base" in card.read_text() and "measures it" not in card.read_text()
    assert "measures it" not in (run / "export/tunebook.json").read_text()
    # The adapter on its base, on the same clips, is the same system.
    alone = evaluate(
        "--model.path",
        "builtin:demo",
        "--adapter",
        run / "adapter",
        "--data.path",
        "builtin:demo",
        *RUN[:2],
        "--clips",
        "test",
    )
    ours, theirs = (list(scores["clips"][0]["systems"].values())[-1] for scores in (alone, found))
    assert (ours["seconds"], ours["similarity"]) == pytest.approx((theirs["seconds"], theirs["similarity"]), abs=1e-4)

    updated = card.read_text().partition("### Settings")[0]
    assert "had been changed" not in train(run, *RUN, "--training.steps", 3, "--evaluation.samples", 1).output
    assert card.read_text().startswith(updated)

    card.write_text("My own words")
    evaluate(run=run)
    assert card.read_text() == "My own words"


def test_scores_pick_the_checkpoint_and_leave_the_training_alone(plain, scored):
    assert_same_run(scored, plain, tolerance=0)
    similarity = scored.metric("eval_similarity")
    assert list(similarity) == list(scored.metric("eval_error_rate")) == [0, 1, 2, 3]
    best = max([1, 2, 3], key=similarity.get)
    assert json.loads((scored.folder / "export/tunebook.json").read_text())["step"] == best
    assert read_judgement(scored.folder).step == best
    assert "Similarity" in (scored.folder / "export/README.md").read_text()
    assert len(list(scored.folder.glob("evaluation/validation/step-*/*.wav"))) == 4


def test_scores_survive_a_resume_on_sharded_ranks(scored, tmp_path):
    folder = shutil.copytree(scored.folder, tmp_path / "out")
    shutil.rmtree(folder / "checkpoint-3")
    flags = [*SCORED, "--training.steps", 3, "--optimizer.lr", 0, *zero(3)]
    assert "--evaluation.seed" in refusal(folder, *SCORED, "--evaluation.seed", 1, before=hearing.install)
    resumed = train(folder, *flags, ranks=2, before=hearing.install)
    # With a rate of 0, the weights gathered at step 3 are those of step 2.
    before = scored.metric("eval_similarity")
    assert resumed.metric("eval_similarity") == before | {3: before[2]}
    costs = json.loads((folder / "checkpoint-3/checkpoint.json").read_text())["progress"]["costs"]
    assert costs == {"1": -before[1], "2": -before[2], "3": -before[2]}


def test_a_failure_costs_neither_the_run_nor_its_export(tmp_path):
    flags = ["--model.train-module", "flow", "--training.steps", 1, *RUN[:2], *SCORED[-6:], "--evaluation.scores", "on"]
    result = train(tmp_path / "out", *flags, before=hearing.install_one_that_breaks)
    assert "warning: step 1 has no scores: out of memory" in result.output
    judgement = read_judgement(result.folder)
    assert judgement.verdict.sentence.startswith("Not measured: scoring failed (out of memory)")
    base, tuned, _ = judgement.examples[0].takes
    assert base.mp3 != tuned.mp3
    assert (result.folder / "export/flow.pt").is_file()


def test_a_whisper_that_cannot_load_is_refused_before_training(tmp_path):
    message = refusal(tmp_path / "out", "--evaluation.scores", "on", "--evaluation.whisper-model", tmp_path)
    assert "cannot load --evaluation.whisper-model" in message
    assert "give --evaluation.scores off" in message
    assert not (tmp_path / "out/run.json").exists()


def test_with_an_accelerator_auto_scores_and_a_missing_whisper_is_the_reason(plain, tmp_path):
    folder = shutil.copytree(plain.folder, tmp_path / "out")
    flags = ["--config", folder / "config.yaml", "--evaluation.whisper-model", tmp_path, "--evaluation.samples", 0]
    config, topology = parse_config(PRESETS, list(map(str, flags))), SimpleNamespace(on_main=lambda action: action())
    run = SimpleNamespace(config=config, device=torch.device("cuda"), topology=topology, resume=None, output_dir=folder)
    Judge(run, open_folder(config.model.path)).conclude(folder / "checkpoint-3")
    assert "cannot load --evaluation.whisper-model" in read_judgement(folder).verdict.sentence


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--evaluation.best-by similarity", "no effect without --evaluation.at-validation scores"),
        ("--evaluation.scores on --data.test-fraction 0", "needs clips to judge on"),
        ("--evaluation.scores off --evaluation.language en", "no effect with --evaluation.scores off"),
        ("--evaluation.at-validation samples --data.validation-fraction 0", "no effect"),
        ("--data.test-fraction 0.9", "nothing to train on"),
    ],
)
def test_settings_that_cannot_work(flags, message):
    with pytest.raises(UserError, match=message):
        parse_config(PRESETS, flags.split())
