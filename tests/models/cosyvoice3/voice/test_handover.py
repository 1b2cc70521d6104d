"""What `voice` hands over. It trains once, and each test then decides how well the tuned networks speak."""

import json
import shutil

import numpy as np
import pytest
import torch

from tests.models.cosyvoice3.evaluation import hearing
from tests.models.cosyvoice3.voice.test_voice import SMALL, voice
from tests.ranks import zero
from tunebook import cli
from tunebook.models.cosyvoice3.commands.voice import parse_request
from tunebook.models.cosyvoice3.constants import DEMO
from tunebook.models.cosyvoice3.data.store import map_table
from tunebook.models.cosyvoice3.demo import demo_clips
from tunebook.models.cosyvoice3.evaluation import generate, scorer
from tunebook.models.cosyvoice3.inference.decoding import Decoded
from tunebook.models.cosyvoice3.inference.synthesizer import Speech, Synthesizer
from tunebook.models.cosyvoice3.voice.handover import hand_over
from tunebook.report import read_judgement

pytestmark = pytest.mark.launch

FLAGS = "--merge-speakers", "--data.test-fraction", 0.34, "--data.validation-fraction", 0.2, "--evaluation.samples", 0
FLAGS += "--optimizer.lr", 0.01, "--training.steps", 2


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Stopped in the flow's run, its process's second under DeepSpeed, and then finished with a Whisper that fails."""
    out = tmp_path_factory.mktemp("voice") / "out"
    voice(out, demo_clips(), *FLAGS, *zero(3), name="ann", status=130, FAULT="interrupt in the flow")
    assert not (out / "export").exists()
    result = voice(out, demo_clips(), *FLAGS, name="ann", FAULT="broken Whisper")
    assert json.loads((out / "flow/run.json").read_text())["resumed_from_step"] == 1
    return result


@pytest.fixture
def finish(trained, tmp_path, monkeypatch):
    """Hand over a copy. `manner(tuned networks, is zero-shot, is a test clip)` gives likeness and intelligibility."""
    out = shutil.copytree(trained.folder, tmp_path / "out")
    [source] = json.loads((out / "data_report.json").read_text())["sources"]
    rows = map_table(out / "data/clips.arrow").select(["id", "text"]).to_pylist()
    tests = {row["text"] for row in rows if row["id"] in source["test_ids"]}
    texts = list(hearing.recordings())

    def finish(manner):
        def speak(self, lines, voices, **_):
            tuned = {name for name in ("lm", "flow") if name in vars(self)}
            for text, own in zip(lines, voices, strict=True):
                finish.asked.append((tuned, text in tests, own))
                likeness, is_clear = manner(tuned, bool(own.parts(self.prompter.marker)[1]), text in tests)
                wave = np.zeros(8000, np.float32)
                wave[:2] = likeness, (texts.index(text) + 1) / 100 * is_clear
                yield Speech(wave, 16000, [Decoded([], 6562)])

        def vector(_, audio):
            likeness = audio.samples[0, 0] if audio.samples.shape[1] == 8000 else 1
            return np.array([likeness, np.sqrt(1 - likeness**2)])

        def hear(_, samples):
            return ["", *texts][round(samples[1] * 100)] if len(samples) == 8000 else ""

        monkeypatch.setattr(Synthesizer, "speak", speak)
        monkeypatch.setattr(generate, "speaker_vector", vector)
        monkeypatch.setattr(scorer, "Transcriber", type("Whisper", (hearing.Whisper,), {"_hear": hear}))
        shutil.rmtree(out / "evaluation")
        words = out / "data", "--name", "ann", "--output", out, *SMALL, *FLAGS
        before = json.loads((out / "choice.json").read_text())["checkpoints"]
        best = {network: out / path for network, path in before.items()}
        hand_over(parse_request(list(map(str, words))).config(), best, torch.device("cpu"))
        return json.loads((out / "choice.json").read_text()), read_judgement(out).verdict

    finish.out, finish.asked = out, []
    return finish


def changed(model):
    base = Synthesizer.load(DEMO)
    return [name for name in ("lm", "flow") if not same(getattr(model, name), getattr(base, name))]


def same(network, other):
    weights = other.state_dict()
    return all(torch.allclose(value, weights[name], atol=1e-6) for name, value in network.state_dict().items())


def assert_every_way_gives(out, networks):
    cli.main(["cosyvoice3", "export", "--checkpoint", str(out), "--output", str(out.parent / "again")])
    export = Synthesizer.load(out / "export")
    assert changed(export) == networks
    for model in Synthesizer.load(out.parent / "again"), Synthesizer.load(DEMO, out / "adapter"):
        assert same(model.lm, export.lm) and same(model.flow, export.flow)
        assert model.voice("ann").tokens == export.voice("ann").tokens != ()


def test_after_a_failure_to_score_both_networks_are_exported_and_the_next_command_tries_again(trained):
    assert "scoring failed (out of memory); the same command tries again" in trained.output
    assert json.loads((trained.folder / "voice.json").read_text())["finished"] is None
    assert_every_way_gives(trained.folder, ["lm", "flow"])


def test_an_lm_that_garbles_is_left_out_and_the_flow_is_judged_as_it_will_speak(finish):
    choice, verdict = finish(
        lambda tuned, *_: (0.5 + 0.3 * ("flow" in tuned) + 0.05 * ("lm" in tuned), "lm" not in tuned)
    )
    assert (choice["kept"], verdict.outcome) == (["flow"], "better")
    assert choice["candidates"]["flow"] == pytest.approx(
        {"error_rate": 0, "failure_rate": 0, "similarity": 0.8}, abs=1e-3
    )
    assert (choice["candidates"]["llm+flow"]["error_rate"], choice["candidates"]["llm"]["error_rate"]) == (1, None)
    assert not any(is_test for tuned, is_test, _ in finish.asked if "lm" in tuned)
    stored = Synthesizer.load(finish.out / "export").voice("ann")
    for own in (own for tuned, _, own in finish.asked if tuned):
        assert (own.prompt, own.tokens, own.speaker.tolist()) == (stored.prompt, stored.tokens, stored.speaker.tolist())
    assert_every_way_gives(finish.out, ["flow"])
    for name in "report.html", "export/README.md":
        assert "the export has the tuned flow" in (finish.out / name).read_text()

    asked = len(finish.asked)
    cli.main(["cosyvoice3", "evaluate", "--run", str(finish.out)])
    assert (read_judgement(finish.out).verdict, len(finish.asked)) == (verdict, asked)


def test_a_ruined_run_is_called_worse_and_is_not_handed_over(finish):
    choice, verdict = finish(lambda tuned, *_: (0.9 if tuned else 0.5, not tuned))
    assert (choice["chosen"], choice["kept"], verdict.outcome) == ([], [], "worse")
    assert verdict.reason.endswith("the export has the base's networks with the stored voice")


def test_what_only_the_test_clips_show_to_be_worse_is_not_handed_over(finish):
    choice, verdict = finish(lambda tuned, _, is_test: (0.5 + 0.2 * len(tuned), not (tuned and is_test)))
    assert (choice["chosen"], choice["kept"], verdict.outcome) == (["llm", "flow"], [], "worse")
    assert_every_way_gives(finish.out, [])
    assert all((finish.out / path).is_dir() for path in choice["checkpoints"].values())


@pytest.mark.parametrize(("gain", "zero_shot", "outcome"), [(0, 0.3, "not distinguishable"), (0.1, 0.9, "worse")])
def test_no_difference_in_prompting_passes_for_a_gain(finish, gain, zero_shot, outcome):
    choice, verdict = finish(lambda tuned, is_zero_shot, _: (zero_shot if is_zero_shot else 0.5 + gain * len(tuned), 1))
    assert (choice["kept"], verdict.outcome, choice["reference"]) == ([], outcome, zero_shot > 0.5)
    assert ("--voice ann --reference" in (finish.out / "export/README.md").read_text()) == choice["reference"]
