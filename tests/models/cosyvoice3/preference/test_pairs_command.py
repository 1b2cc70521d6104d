"""`tunebook cosyvoice3 pairs`, with a stand-in for Whisper, and the run that follows it."""

import json
import shutil

import numpy as np
import pytest
import torch

from tests.models.cosyvoice3.evaluation import hearing
from tests.models.cosyvoice3.preference.corpus import data_of, targets
from tests.ranks import Job, train
from tunebook import cli
from tunebook.audio.metrics import ClipScore
from tunebook.config.parse import parse_config
from tunebook.errors import UserError
from tunebook.models.cosyvoice3 import PRESETS, Synthesizer, Voice, check_inputs, write_voices
from tunebook.models.cosyvoice3.config.pairs import PairsSettings
from tunebook.models.cosyvoice3.constants import DEMO
from tunebook.models.cosyvoice3.data.store import map_table
from tunebook.models.cosyvoice3.demo import demo_clips
from tunebook.models.cosyvoice3.evaluation import scorer
from tunebook.models.cosyvoice3.inference import decoding
from tunebook.models.cosyvoice3.inference.voices import read_voices
from tunebook.models.cosyvoice3.locate import open_folder
from tunebook.models.cosyvoice3.preference.candidates import Candidate, choose

TEXTS = ["One more.", "Two or so.", "Three, then.", "Four at most.", "Five it is.", "Six to go.", "Seven up.", "Eight."]
LENIENT = ["--max-error-rate", 100, "--candidates", 3, "--sampling.max-ratio", 3]
HELD_OUT = ["--data.validation-fraction", 0.15]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The demo's, with a stored voice, and made to end a reading about as often as not."""
    root = shutil.copytree(open_folder(DEMO).root, tmp_path_factory.mktemp("pairs") / "model")
    weights = torch.load(root / "llm.pt")
    weights["speech_embedding.weight"][:, 0] = 0.1
    weights["llm_decoder.weight"][:, 0] = 0
    weights["llm_decoder.weight"][6562, 0] = 0.5
    torch.save(weights, root / "llm.pt")
    prompt = Synthesizer.load(root).clone(demo_clips() / "synthetic-00.ogg", "Speak as Anna.<|endofprompt|>").prompt
    write_voices(root / "spk2info.pt", {"anna": Voice(speaker=torch.ones(192), prompt=prompt, trained=True)})
    return root


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "metadata.csv"
    rows = (f'{demo_clips()}/synthetic-0{number}.ogg,"{text}"\n' for number, text in enumerate(TEXTS))
    path.write_text("".join(["file_name,text\n", *rows]))
    return path


RENDER = Synthesizer.render_batch


def render(_synthesizer, readings, _voices, speed=1):
    """Noise that follows from the tokens. The flow and Griffin-Lim would take most of these tests' time."""
    for tokens in readings:
        yield np.random.default_rng(list(tokens)).uniform(-0.5, 0.5, 960 * len(tokens)).astype(np.float32)


def install():
    hearing.install()
    Synthesizer.render_batch = render


@pytest.fixture
def pairs(tmp_path, model, monkeypatch):
    """Runs the command with a cache of its own, and returns its report. `batches` are those that the LM decoded."""
    monkeypatch.setattr(scorer, "Transcriber", hearing.Whisper)
    monkeypatch.setattr(hearing.Whisper, "calls", 0)
    monkeypatch.setattr(Synthesizer, "render_batch", render)
    steps = decoding.steps

    def run(*flags, output="pairs"):
        flags = ["--model.path", model, "--data.cache-dir", tmp_path / "cache", *LENIENT, *flags]
        cli.main(["cosyvoice3", "pairs", "--output", str(tmp_path / output), *map(str, flags)])
        return json.loads((tmp_path / output / "pairs_report.json").read_text())

    run.batches = []
    monkeypatch.setattr(decoding, "steps", lambda lm, batch, how: run.batches.append(batch) or steps(lm, batch, how))
    return run


def reading(errors=0, similarity=0.8, runaway=False, cut_off=False, tokens=3):
    faults = {"errors": errors, "similarity": similarity, "runaway": runaway, "cut_off": cut_off}
    score = ClipScore(hypothesis="", seconds=1, units=10, seed_tts_error_rate=None, **faults)
    return Candidate(np.arange(tokens), runaway, score)


@pytest.mark.parametrize(
    ("readings", "settings", "expected"),
    [
        ([reading(2), reading(0, 0.6), reading(4, 0.9), reading(0, 0.7)], {}, (3, 2, None)),
        ([reading(0, runaway=True), reading(5), reading(9)], {}, (1, 0, None)),
        ([reading(0, 0.8), reading(0, 0.7), reading(0, 0.78)], {}, (0, 1, None)),
        ([reading(0, 0.8), reading(0, 0.78)], {}, (None, None, "no_clear_difference")),
        ([reading(0, 0.8), reading(0, 0.78)], {"min_similarity_gap": 0.01}, (0, 1, None)),
        ([reading(0), reading(1), reading(0, 0.5)], {"min_error_gap": 2}, (0, 2, None)),
        ([reading(6), reading(3, cut_off=True)], {}, (None, None, "no_good_candidate")),
        ([reading(6), reading(8)], {"max_error_rate": 0.6}, (0, 1, None)),
        ([reading(0), reading(10, cut_off=True, tokens=0)], {}, (None, None, "no_clear_difference")),
        ([reading(7), reading(8)], {"chosen": "recording"}, (None, 1, None)),
        ([reading(0, 0.1)], {"chosen": "recording"}, (None, None, "no_clear_difference")),
    ],
)
def test_errors_rank_first_and_similarity_second(readings, settings, expected):
    choice = choose(readings, PairsSettings(**settings))
    assert (choice.chosen, choice.rejected, choice.problem) == expected


def test_the_set_holds_the_best_and_worst_readings_of_the_training_prompt(tmp_path, pairs, corpus, model):
    report = pairs("--data.path", corpus, *HELD_OUT, "--data.instruct", "Slowly.", "--batch-size", 16)
    assert [len(batch) for batch in pairs.batches] == [16, 5]  # seven texts, as one is kept to test on
    requests = [request for batch in pairs.batches for request in batch]
    synthesizer, drawn = Synthesizer.load(model), {}
    for request in requests:  # alone, so that this shows too that the batch changes nothing
        [alone] = decoding.decode(synthesizer.decoder, [request], synthesizer.sampling)
        drawn.setdefault(request.input_ids.tobytes(), []).append(alone.tokens + [6562] * (alone.stop_id is not None))

    data = data_of(tmp_path / "pairs")
    [samples], found = data.train.values(), targets(data)
    paired = {text["id"]: text for text in report["texts"] if not text["problem"]}
    assert found.keys() == paired.keys()
    for clip in samples.utterances:
        prompt = samples.layout.build(clip.instruct, clip.text, ())["input_ids"]
        text, readings = paired[clip.id], drawn[prompt.tobytes()]
        assert found[clip.id] == [readings[text["chosen"]], readings[text["rejected"]]]
    assert {rejected[-1] == 6562 for _, rejected in found.values()} == {True, False}, "a runaway has no end to score"

    plain = data_of(corpus, "--data.instruct", "Slowly.", preset="full")
    assert data_of(tmp_path / "pairs", preset="full").fingerprint == plain.fingerprint


def test_nothing_is_sampled_or_heard_twice(tmp_path, pairs, corpus, monkeypatch):
    flags, real = ["--data.path", corpus, "--data.validation-fraction", 0, "--candidates", 5], hearing.Whisper.__call__

    def fail_in_the_second_shard(self, clips, language):
        if list(tmp_path.glob("cache/cosyvoice3/hearings-*/*/*.arrow")):
            raise KeyboardInterrupt
        return real(self, clips, language)

    flags += ["--sampling.max-ratio", 20]
    with monkeypatch.context() as patch, pytest.raises((KeyboardInterrupt, SystemExit)):
        patch.setattr(hearing.Whisper, "__call__", fail_in_the_second_shard)
        pairs(*flags)
    assert (sum(map(len, pairs.batches)), hearing.Whisper.calls) == (40, 32)
    first = pairs(*flags)
    assert (sum(map(len, pairs.batches)), hearing.Whisper.calls) == (40, 40)

    more = pairs(*flags, "--candidates", 6, "--min-error-gap", 2)
    assert (sum(map(len, pairs.batches)), hearing.Whisper.calls) == (48, 48)
    assert [text["candidates"][:5] for text in more["texts"]] == [text["candidates"] for text in first["texts"]]
    other = pairs(*flags, "--seed", 1, "--max-texts", 1)
    assert [text["id"] for text in other["texts"]] == [first["texts"][0]["id"]]
    assert other["texts"][0]["candidates"] != first["texts"][0]["candidates"]

    for setting, sampled in (["--flow-steps", 3], 0), (["--precision", "bf16"], 5):
        pairs.batches, hearing.Whisper.calls = [], 0
        pairs(*flags, "--max-texts", 1, *setting)
        assert (sum(map(len, pairs.batches)), hearing.Whisper.calls) == (sampled, 5)


def test_the_recording_can_be_the_chosen_reading(tmp_path, pairs, corpus, monkeypatch):
    monkeypatch.setattr(Synthesizer, "render_batch", RENDER)
    pairs("--data.path", corpus, "--chosen", "recording", "--candidates", 1, "--max-error-rate", 0.5, "--max-texts", 3)
    data = data_of(tmp_path / "pairs")
    recorded = {clip.id: [*clip.speech, 6562] for clip in data.train["pairs"].utterances}
    assert len(recorded) == 3
    assert {name: chosen for name, (chosen, _) in targets(data).items()} == recorded


def test_texts_with_no_recordings_are_read_in_the_stored_voice(tmp_path, pairs, model):
    (tmp_path / "hard.txt").write_text("\n".join([*TEXTS[:3], "...", TEXTS[0], "Fast.<|endofprompt|>The last."]))
    report = pairs("--text-file", tmp_path / "hard.txt", "--sampling.min-ratio", 5, "--sampling.max-ratio", 20)
    assert [text["text"] for text in report["texts"]] == [*TEXTS[:3], "The last."]
    data = data_of(tmp_path / "pairs")
    assert len(targets(data)) == report["pairs"] == 4
    clips = list(data.train["pairs"].utterances)
    assert {tuple(clip.instruct) for clip in clips[:3]} == {read_voices(model / "spk2info.pt")["anna"].prompt}
    prompts = {request.input_ids[1:-1].tobytes() for batch in pairs.batches for request in batch}
    assert prompts == {np.concatenate([clip.instruct, clip.text], dtype=np.int64).tobytes() for clip in clips}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "give one of --data.path and --text-file"),
        ("--data.path CORPUS --candidates 1", "--candidates must be at least 2"),
        ("--data.path CORPUS --voice anna", "--voice has no effect"),
        ("--data.path CORPUS --max-texts 1 --max-error-rate 0", "1 no_good_candidate"),
        ("--text-file TEXT --data.min-seconds 2", "--data.min-seconds has no effect with --text-file"),
        ("--text-file TEXT --voice bob", "no voice bob"),
        ("--text-file TEXT --data.max-text-tokens 5", "hard.txt, line 2 has"),
    ],
)
def test_a_mistake_ends_in_one_message_and_leaves_no_set(tmp_path, pairs, corpus, capsys, flags, message):
    (tmp_path / "hard.txt").write_text("A.\nThis one is a good deal longer.\n")
    with pytest.raises(SystemExit) as stop:
        pairs(*({"CORPUS": corpus, "TEXT": tmp_path / "hard.txt"}.get(word, word) for word in flags.split()))
    assert (stop.value.code, message in capsys.readouterr().err) == (2, True)
    assert not list(tmp_path.glob("pairs/*"))


def test_a_set_from_prepare_is_not_replaced_nor_taken_for_pairs(tmp_path, pairs, corpus, model, capsys):
    folder = tmp_path / "pairs"
    cli.main(["cosyvoice3", "prepare", "--model.path", str(model), "--data.path", str(corpus), "--output", str(folder)])
    before = (folder / "prepared.json").read_bytes()
    with pytest.raises(SystemExit):
        pairs("--data.path", corpus)
    assert "holds a set from `prepare`" in capsys.readouterr().err
    assert (folder / "prepared.json").read_bytes() == before
    with pytest.raises(UserError, match="holds no pairs"):
        check_inputs(parse_config(PRESETS, ["--preset", "dpo", "--model.path", DEMO, "--data.path", str(folder)]))


@pytest.mark.launch
def test_two_ranks_make_the_same_set_and_a_run_on_it_is_judged_and_exported(tmp_path, pairs, corpus, model):
    flags = ["--data.path", corpus, *HELD_OUT, "--candidates", 5]
    pairs(*flags)
    words = ["--model.path", model, *LENIENT, *flags, "--output", tmp_path / "two"]
    script = tmp_path / "launch.py"
    script.write_text(f"from tunebook import cli\ncli.main({['cosyvoice3', 'pairs', *map(str, words)]!r})\n")
    result = Job(tmp_path / "two", ranks=2, script=script, before=install).finish()
    assert result.statuses == [0, 0], result.output
    assert map_table(tmp_path / "two/pairs-1.arrow") == map_table(tmp_path / "pairs/pairs-1.arrow")

    flags = ["--preset", "dpo", "--model.path", model, "--data.path", tmp_path / "two", *HELD_OUT, "--lora.enabled"]
    run = train(tmp_path / "run", *flags, "--training.steps", 1, "--training.report-to")
    assert list(run.metric("eval_reward_margin")) == [0, 1]
    assert list(read_voices(run.folder / "export/spk2info.pt")) == ["anna"]
    cli.main(["cosyvoice3", "evaluate", "--run", str(run.folder), "--sampling.max-ratio", "3"])
    judged = json.loads((run.folder / "evaluation/scores.json").read_text())["clips"]
    assert [clip["id"] for clip in judged] == data_of(corpus, *HELD_OUT, preset="full").report["sources"][0]["test_ids"]
    assert set(judged[0]["systems"]) == {"real", "base", "checkpoint-1"}
