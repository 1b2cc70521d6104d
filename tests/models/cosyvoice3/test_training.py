"""The recipe against a plain loop over stock parts, and what a run leaves behind."""

import json

import pytest
import torch

from tests.models.cosyvoice3.stock import StockLM
from tests.ranks import assert_same_tensors, train
from tunebook.models.cosyvoice3.config.presets import demo
from tunebook.models.cosyvoice3.constants import DEMO
from tunebook.models.cosyvoice3.data.sources import open_sources
from tunebook.models.cosyvoice3.demo import demo_clips
from tunebook.models.cosyvoice3.locate import open_folder

pytestmark = pytest.mark.launch


def ids(utterances):
    clips = (utterances[index] for index in range(len(utterances)))
    return [(clip.instruct.tolist(), clip.text.tolist(), clip.speech.tolist()) for clip in clips]


@pytest.mark.parametrize("mean_of_means", [False, True])
def test_a_run_equals_a_plain_loop_over_stock_parts(tmp_path, mean_of_means):
    flags = ["--training.steps", 3, "--training.micro-batch-size", 2, "--training.max-grad-norm", 1]
    flags += ["--loader.no-shuffle", "--model.interleave-probability", 0, "--loss.label-smoothing", 0.1]
    flags += ["--optimizer.schedule", "linear", "--optimizer.weight-decay", 0.1, "--optimizer.betas", 0.8, 0.9]
    result = train(tmp_path / "out", *flags, *["--loss.mean-of-means"] * mean_of_means, ranks=2)

    folder = open_folder(DEMO)
    [source] = open_sources(demo().data, folder)
    clips, stock = ids(source.utterances(source.selection.train)), StockLM(folder.root)
    optimizer = torch.optim.AdamW(stock.parameters(), betas=(0.8, 0.9), weight_decay=0.1)
    for step in range(3):
        optimizer.param_groups[0]["lr"] = 2e-3 * (1 - step / 3)
        (a, a_logits), (b, b_logits) = (stock(clips[4 * step + i :][:2], 0.1) for i in (0, 2))
        loss = (
            (a / len(a_logits) + b / len(b_logits)) / 2 if mean_of_means else (a + b) / (len(a_logits) + len(b_logits))
        )
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(stock.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        assert result.metric("loss")[step + 1] == pytest.approx(loss.item(), rel=1e-5)
        assert result.metric("grad_norm")[step + 1] == pytest.approx(norm.item(), rel=1e-4)
    assert_same_tensors(StockLM(result.folder / "export").state_dict(), stock.state_dict())
    loss, logits = stock(ids(source.utterances(source.selection.validation)), 0.1)
    assert result.metric("eval_loss")[3] == pytest.approx(loss.item() / len(logits), rel=1e-5)


@pytest.fixture(scope="module")
def standing_still(tmp_path_factory):
    flags = ["--optimizer.lr", 0, "--training.log-interval", 2, "--validation.interval", 2, "--training.steps", 5]
    return train(tmp_path_factory.mktemp("still") / "out", *flags)


def test_validation_gives_the_same_score_each_time(standing_still, tmp_path):
    scores = standing_still.metric("eval_loss")
    assert list(scores) == [0, 2, 4, 5]
    assert len(set(scores.values())) == 1
    other = ["--training.steps", 1, "--training.seed", 7, "--training.token-budget", 200]
    assert train(tmp_path / "a", *other).metric("eval_loss")[0] == pytest.approx(scores[0], rel=1e-6)
    whole = train(tmp_path / "b", "--training.steps", 1, "--model.interleave-probability", 0)
    assert whole.metric("eval_loss")[0] != pytest.approx(scores[0], rel=1e-6)


def test_the_metrics_reach_the_file_the_screen_and_tensorboard(standing_still):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    speeds = "step_seconds", "samples_per_second", "tokens_per_second", "audio_hours_per_hour"
    for name in "loss", "grad_norm", "lr", "accuracy", "memory_gb", "seconds_left", *speeds:
        assert list(standing_still.metric(name)) == [2, 4, 5], name
    assert standing_still.metric("samples_per_second")[2] * standing_still.metric("step_seconds")[2] == pytest.approx(4)
    for unit in "s/step", "samples/s", "tokens/s", "audio h/h", "GB", "left":
        assert unit in standing_still.output
    events = EventAccumulator(str(standing_still.folder / "tensorboard")).Reload()
    for tag, name in ("train/loss", "loss"), ("eval/loss", "eval_loss"):
        assert {event.step: event.value for event in events.Scalars(tag)} == pytest.approx(standing_still.metric(name))
    assert json.loads((standing_still.folder / "data_report.json").read_text())["kept"] == 24


def test_over_training_stops_early_and_exports_the_best(tmp_path):
    flags = ["--data.validation-fraction", 0.8, "--optimizer.lr", 0.02, "--training.steps", 200]
    result = train(tmp_path / "out", *flags, "--validation.patience", 2, "--validation.interval", 2)
    scores = result.metric("eval_loss")
    best, last = min(list(scores)[1:], key=scores.get), max(scores)
    assert last == best + 4 < 200
    assert "Stopped early" in result.output
    assert result.checkpoints() == [best, last]
    exported = torch.load(result.folder / "export/llm.pt")
    assert exported["llm_decoder.weight"].equal(result.tensors(step=best)["llm_decoder.weight"])


def test_a_run_that_does_harm_says_so(tmp_path, standing_still):
    result = train(tmp_path / "out", "--optimizer.lr", 3, "--training.steps", 2)
    assert "warning: the base model scored better on validation than every trained checkpoint" in result.output
    assert "warning" not in standing_still.output.lower()


@pytest.mark.parametrize("budget", [["--training.token-budget", 220], ["--training.seconds-budget", 6]])
def test_an_odd_set_with_one_validation_clip_ends_on_all_ranks(tmp_path, budget):
    flags = ["--data.validation-fraction", 0.01, "--training.epochs", 2, "--training.gradient-accumulation-steps", 2]
    result = train(tmp_path / "out", *flags, *budget, ranks=2)
    assert "22 to train, 1 to validate, 1 to test" in result.output
    seconds = result.metric("step_seconds")
    assert sum(rate * seconds[step] for step, rate in result.metric("samples_per_second").items()) == pytest.approx(44)


def test_each_source_gets_its_own_validation_score(tmp_path):
    rows = (demo_clips() / "metadata.csv").read_text().splitlines()
    for name, part in ("new", rows[1:17]), ("old", rows[17:]):
        (tmp_path / name).mkdir()
        (tmp_path / name / "metadata.csv").write_text("\n".join([rows[0], *(f"{demo_clips()}/{row}" for row in part)]))
    paths = ["--data.path", tmp_path / "new", "--data.path", tmp_path / "old", "--data.weights", 1, 3]
    result = train(tmp_path / "out", "--preset", "demo", *paths, "--training.steps", 1)
    new, old, both = (result.metric(f"eval_loss{suffix}")[1] for suffix in ("_new", "_old", ""))
    assert min(new, old) < both < max(new, old)
