"""RecipeTrainer as a Trainer: its arguments, its events and its state, seen from a user's own callbacks."""

import dataclasses
import functools
import inspect
import json
import shutil
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest import mock

import pytest

from tests.ranks import assert_same_tensors, refusal, train, zero

pytestmark = pytest.mark.launch
SHORT = "--training.log-interval", 1, "--validation.interval", 2, "--checkpoint.interval", 100, "--checkpoint.keep", 0
FIELDS = "global_step", "epoch", "best_metric", "best_global_step", "best_model_checkpoint", "num_train_epochs"


def add(make):
    """Gives train.py's trainer the callbacks of `make(trainer)`, and a log of the first rank's events."""
    from transformers import TrainerCallback

    from tunebook.training.trainer import RecipeTrainer

    def note(_self, name, args, state, _control, **given):
        if state.is_world_process_zero:
            line = {"event": name, "logs": given.get("logs"), "history": len(state.log_history)}
            line |= {field: getattr(state, field) for field in FIELDS}
            line["saved"] = Path(args.output_dir, f"checkpoint-{state.global_step}", "checkpoint.json").exists()
            with Path(args.output_dir, "events.jsonl").open("a") as file:
                file.write(json.dumps(line) + "\n")

    events = [name for name in vars(TrainerCallback) if name.startswith("on_")]
    log = type("Log", (TrainerCallback,), {name: functools.partialmethod(note, name) for name in events})
    start = RecipeTrainer.__init__

    def with_callbacks(self, *arguments):
        start(self, *arguments, callbacks=[log])
        for callback in make(self):
            self.add_callback(callback)

    RecipeTrainer.__init__ = with_callbacks


def run(folder, make, *flags, launch=train, **options):
    return launch(folder, *SHORT, *flags, before=functools.partial(add, make), **options)


def events(result, *names):
    lines = map(json.loads, (result.folder / "events.jsonl").read_text().splitlines())
    return [line for line in lines if not names or line["event"] in names]


def steps_of(result, name):
    return [line["global_step"] for line in events(result, name)]


def meddler(trainer):
    """Does what users' callbacks do, with no care for the run: it asks for a checkpoint at step 3 and a validation at
    step 5, logs and scores by itself at step 4, looks at a batch, and leaves the model in eval mode. It answers each
    validation with a new control, which asks for a checkpoint after its own scoring at step 1."""
    import torch
    from transformers import TrainerCallback
    from transformers.integrations import TensorBoardCallback

    class Meddler(TrainerCallback):
        def on_train_begin(self, args, state, control, model, train_dataloader, **_):
            assert next(iter(train_dataloader))["labels"].numel()

        def on_pre_optimizer_step(self, args, state, control, model, **_):
            assert all(module.training for module in model.modules())

        def on_step_end(self, args, state, control, model, **_):
            assert trainer.record.total_loss > 0
            control.should_save |= state.global_step == 3
            if state.global_step == 4:
                trainer.log({"own": torch.tensor(0.5), "eval_remark": "fine"})
                trainer.evaluate(trainer.data.validation, metric_key_prefix="same")
                trainer.evaluate(*trainer.data.train.values(), metric_key_prefix="seen")
            if state.global_step == 1:
                trainer.evaluate(trainer.data.validation, metric_key_prefix="early")
            model.eval()
            return dataclasses.replace(control, should_evaluate=True) if state.global_step == 5 else None

        def on_evaluate(self, args, state, control, metrics, **_):
            return dataclasses.replace(control, should_save=control.should_save or "early_loss" in metrics)

    trainer.remove_callback(TensorBoardCallback)
    return [Meddler()]


EPOCHS = "--training.epochs", 2, "--training.micro-batch-size", 3, "--training.gradient-accumulation-steps", 2


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    return run(tmp_path_factory.mktemp("watched") / "out", meddler, *EPOCHS)


def test_every_event_fires_when_it_should(watched):
    per_epoch = -(-json.loads((watched.folder / "data_report.json").read_text())["train"] // 6)
    steps = list(range(1, 2 * per_epoch + 1))
    assert [line["event"] for line in events(watched)[:2]] == ["on_init_end", "on_train_begin"]
    assert steps_of(watched, "on_step_end") == steps
    for name in "on_step_begin", "on_substep_end", "on_pre_optimizer_step", "on_optimizer_step":
        assert steps_of(watched, name) == [step - 1 for step in steps], name
    assert steps_of(watched, "on_epoch_begin") == [0, per_epoch]
    ends = [(line["global_step"], line["epoch"], line["num_train_epochs"]) for line in events(watched, "on_epoch_end")]
    assert ends == [(per_epoch, 1, 2), (2 * per_epoch, 2, 2)]
    validated = sorted({0, 5, *steps[1::2]})
    assert list(watched.metric("eval_loss")) == validated
    assert list(watched.metric("loss")) == steps
    assert watched.metric("own") == {4: 0.5}
    assert steps_of(watched, "on_evaluate") == sorted([*validated, 1, 4, 4])
    assert set(steps_of(watched, "on_prediction_step")) == {*validated, 1}
    assert steps_of(watched, "on_save") == watched.checkpoints()
    assert {1, 3, steps[-1]} <= {*watched.checkpoints()}
    assert all(line["saved"] for line in events(watched, "on_save"))


def test_the_state_names_the_best_checkpoint(watched):
    first, *later = events(watched, "on_save", "on_train_end")
    assert (first["global_step"], first["best_model_checkpoint"]) == (1, None)  # only the base has been validated
    for line in later:
        losses = {step: loss for step, loss in watched.metric("eval_loss").items() if 0 < step <= line["global_step"]}
        best = min(losses, key=losses.get)
        assert (line["best_global_step"], line["best_metric"]) == (best, losses[best])
        assert line["best_model_checkpoint"] == str(watched.folder / f"checkpoint-{best}")
    assert best == watched.run["best_step"]


def test_each_epoch_trains_on_every_sample(watched):
    lines = [line["logs"] for line in events(watched, "on_log") if "lr" in line["logs"]]
    samples = sum(line["samples_per_second"] * line["step_seconds"] for line in lines)
    assert samples == pytest.approx(2 * json.loads((watched.folder / "data_report.json").read_text())["train"])


def test_the_last_line_holds_the_mean_loss(watched):
    [totals] = [line["logs"] for line in events(watched, "on_log") if "train_loss" in line["logs"]]
    losses = watched.metric("loss").values()
    assert totals["train_loss"] == pytest.approx(sum(losses) / len(losses))


def test_evaluate_scores_the_samples_that_it_is_given(watched):
    [(step, same)], [seen] = watched.metric("same_loss").items(), watched.metric("seen_loss").values()
    assert same == watched.metric("eval_loss")[step]
    assert seen != same


def test_a_resumed_run_has_the_state_of_one_that_went_through(watched, tmp_path):
    folder = shutil.copytree(watched.folder, tmp_path / "out", ignore=shutil.ignore_patterns("events.jsonl"))
    for path in [*(folder / f"checkpoint-{step}" for step in watched.checkpoints() if step > 3), folder / "export"]:
        shutil.rmtree(path)
    resumed = run(folder, meddler, *EPOCHS)
    [begin], [then] = (
        events(resumed, "on_train_begin"),
        [x for x in events(watched, "on_save") if x["global_step"] == 3],
    )
    for field in "global_step", "epoch", "best_metric", "best_global_step", "history":
        assert begin[field] == then[field], field
    assert begin["best_model_checkpoint"] == str(folder / f"checkpoint-{then['best_global_step']}")
    assert_same_tensors(resumed.tensors(), watched.tensors(), 0)


def impatient(_trainer):
    from transformers import EarlyStoppingCallback

    return [EarlyStoppingCallback(early_stopping_patience=3, early_stopping_threshold=100)]  # no gain is enough


def test_early_stopping_of_transformers_works_across_a_resume(tmp_path):
    first = run(tmp_path / "out", impatient, "--training.steps", 4)
    assert "Stopped early" not in first.output
    assert "load_best_model_at_end" not in first.output
    result = run(tmp_path / "out", impatient, "--training.steps", 20, *zero(2), ranks=2)
    assert "Stopped early at step 8: a callback asked" in result.output  # the best of step 2, then 4, 6 and 8
    assert result.checkpoints()[-1] == max(result.metric("loss")) == 8
    assert (result.folder / "export/llm.pt").is_file()


def with_trackers():
    """Gives transformers' callbacks for W&B and DVCLive stand-ins for their clients, which print each upload."""

    def upload(tracker, folder, kind):
        print(f"{tracker} got {Path(folder).name} as {kind}: {Path(folder, 'weights.safetensors').is_file()}")

    def log_artifact(artifact, aliases):
        for call in artifact.add_dir.call_args_list:
            upload("wandb", *call.args, aliases[-1])

    wandb, dvclive = (mock.MagicMock(__spec__=ModuleSpec(name, None)) for name in ("wandb", "dvclive"))
    wandb.Artifact = lambda **_: mock.MagicMock()
    wandb.summary, wandb.log_artifact, wandb.run.log_artifact = {}, log_artifact, log_artifact
    live = dict.fromkeys(["log_params", "log_metric", "next_step", "end"], mock.Mock())
    dvclive.Live = type("Live", (), live | {"log_artifact": lambda _, path, name, **__: upload("dvclive", path, name)})
    sys.modules |= dict.fromkeys(["wandb", "wandb.sdk.lib.config_util"], wandb)
    sys.modules |= dict.fromkeys(["dvclive", "dvclive.plots", "dvclive.utils"], dvclive)
    add(stopper)


def stopper(_trainer):
    from transformers import TrainerCallback

    class Stopper(TrainerCallback):
        def on_save(self, args, state, control, **_):
            return dataclasses.replace(control, should_training_stop=state.global_step == 3)

    return [Stopper()]


def test_trackers_upload_whole_checkpoints_from_a_sharded_run_that_on_save_stops(tmp_path):
    flags = "--training.steps", 9, "--checkpoint.interval", 3, "--training.report-to", "wandb", "dvclive", *zero(3)
    env = {"WANDB_LOG_MODEL": "checkpoint", "HF_DVCLIVE_LOG_MODEL": "true"}
    result = train(tmp_path / "out", *SHORT, *flags, ranks=2, before=with_trackers, env=env)
    assert "Stopped early at step 3: a callback asked" in result.output
    best = f"checkpoint-{result.run['best_step']}"
    assert [line for line in result.output.splitlines() if " got " in line] == [
        *(f"wandb got checkpoint-{step} as checkpoint_global_step_{step}: True" for step in (2, 3)),
        f"wandb got {best} as final_model: True",
        f"dvclive got {best} as best: True",
    ]


def skipper(_trainer):
    from transformers import TrainerCallback

    class Skipper(TrainerCallback):
        def on_optimizer_step(self, args, state, control, **_):
            control.should_epoch_stop = True

    return [Skipper()]


def test_a_callback_cannot_skip_the_rest_of_an_epoch(tmp_path):
    assert "should_epoch_stop" in run(tmp_path / "out", skipper, *EPOCHS, launch=refusal)


def test_each_argument_of_trainer_works_or_is_refused():
    from transformers import Trainer

    from tunebook.errors import UserError
    from tunebook.training import RecipeTrainer

    theirs, ours = (inspect.signature(kind.__init__).parameters.keys() for kind in (Trainer, RecipeTrainer))
    assert theirs & ours == {"self", "model", "callbacks", "processing_class"}
    for name in theirs - ours:
        with pytest.raises(UserError, match=f"takes no {name}: (?!it is not)"):
            RecipeTrainer(None, None, None, "", **{name: object()})
    for name in "predict", "evaluation_loop", "save_model", "push_to_hub", "hyperparameter_search":
        with pytest.raises(UserError, match=f"has no {name}"):
            getattr(RecipeTrainer, name)(None)


def test_a_change_to_the_arguments_works_or_is_refused(tmp_path):
    from transformers import TrainingArguments

    from tunebook.errors import UserError
    from tunebook.training.arguments import refuse_changes

    arguments = TrainingArguments(str(tmp_path), use_cpu=True)
    original = dict(vars(arguments))
    arguments.eval_steps, arguments.run_name = 7, "mine"
    refuse_changes(arguments, original)
    for name, value in ("learning_rate", 1.0), ("load_best_model_at_end", True):
        setattr(arguments, name, value)
        with pytest.raises(UserError, match=f"trainer.args.{name} cannot be changed"):
            refuse_changes(arguments, original)
