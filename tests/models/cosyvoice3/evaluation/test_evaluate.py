import shutil

import numpy as np
import pytest
import soundfile
import torch

from tests.models.cosyvoice3.evaluation.hearing import recordings
from tunebook.audio.clip import AudioRef
from tunebook.audio.metrics import score_clip
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.config.evaluation import ScoringConfig
from tunebook.models.cosyvoice3.constants import DEMO
from tunebook.models.cosyvoice3.demo import demo_clips
from tunebook.models.cosyvoice3.evaluation.comparison import Comparison, compare
from tunebook.models.cosyvoice3.evaluation.examples import EvalExample, Prompt
from tunebook.models.cosyvoice3.evaluation.generate import AudioIndex, EvalContext, load_audio, speaker_vector
from tunebook.models.cosyvoice3.evaluation.scorer import SpeechScorer
from tunebook.models.cosyvoice3.evaluation.seed_tts import read_seed_tts
from tunebook.models.cosyvoice3.inference.decoding import Decoded
from tunebook.models.cosyvoice3.inference.synthesizer import Speech, Synthesizer
from tunebook.models.cosyvoice3.locate import open_folder


@pytest.fixture
def models(tmp_path, monkeypatch, whisper):
    """Folders whose names say how they speak, so that their true scores are known. `asked` logs the requests."""

    def make(name):
        root = shutil.copytree(open_folder(DEMO).root, tmp_path / name)
        with (root / "cosyvoice3.yaml").open("a") as file:
            file.write(f"# {name}\n")
        return root

    def speak(self, texts, voices, **_):
        for text, voice in zip(texts, voices, strict=True):
            name, words = self.folder.root.name, text.rpartition("|>")[2]
            make.asked.append((name, text, voice.prompt, voice.tokens, voice.speaker.tolist()))
            _, wave, rate = recordings()[words]
            forgotten = name == "forgetful" and words in list(recordings())[:10]
            wave = (
                wave[:0] if name == "mute" or forgotten else np.resize(wave, 31 * rate) if name == "endless" else wave
            )
            yield Speech(wave, rate, [Decoded([], 6562)])

    make.asked = []
    monkeypatch.setattr(Synthesizer, "speak", speak)
    return make


def test_models_get_their_true_scores_and_nothing_is_paid_twice(models, evaluate, whisper, tmp_path, capsys):
    flags = ["--model.path", models("perfect"), models("endless"), "--base", models("mute"), "--data.path", DEMO]
    found = evaluate(*flags, "--evaluation.max-clips", 7)
    values = {
        name: [scores[metric]["value"] for metric in ("error_rate", "runaway_rate", "cut_off_rate")]
        for name, scores in found["systems"].items()
    }
    assert values["real"] == values["perfect"] == [0, 0, 0]
    assert values["base"] == [1, 0, 1]
    assert values["endless"][0] > 1 and values["endless"][1:] == [1, 0]
    similarity = found["systems"]["real"]["similarity"]["value"]
    assert found["systems"]["perfect"]["similarity"]["value"] == pytest.approx(similarity, abs=1e-3)
    assert found["systems"]["perfect"]["change"]["error_rate"] == {"value": -1, "low": -1, "high": -1}
    assert {name: v["outcome"] for name, v in found["verdicts"].items()} == {"perfect": "better", "endless": "worse"}
    assert "Better than the base: on 7 clips, the error rate fell from 100.0% to 0.0%" in capsys.readouterr().out
    page = (tmp_path / "scores/report.html").read_text()
    assert "Better than the base" in page and page.count("<audio") == 3 * 2

    assert all(clip["prompt"] != clip["id"] for clip in found["clips"])
    requests = [[request[1:] for request in models.asked if request[0] == name] for name in ("mute", "perfect")]
    assert requests[0] == requests[1] and all(tokens for _, _, tokens, _ in requests[0])

    whisper.calls, models.asked = 0, []
    (tmp_path / "scores/evaluation" / found["clips"][0]["systems"]["perfect"]["audio"]).unlink()
    assert evaluate(*flags, "--evaluation.max-clips", 7) == found
    assert (whisper.calls, len(models.asked)) == (0, 1)
    evaluate(*flags[:2], *flags[-2:], "--evaluation.max-clips", 1, "--evaluation.seed", 1)
    assert (whisper.calls, len(models.asked)) == (1, 2)


def test_similarity_is_to_the_speakers_other_recordings_and_not_to_the_prompt(tmp_path):
    refs = [AudioRef(str(path)) for path, *_ in recordings().values()][:5]
    prompt = Prompt("", "", refs[0])
    examples = [
        EvalExample(id="", source="s", text="", prompt=prompt, real=ref, speaker=speaker)
        for ref, speaker in zip(refs, "aaaab", strict=True)
    ]
    context = EvalContext(ScoringConfig(), open_folder(DEMO), tmp_path)
    vectors = np.array([speaker_vector(context.frontend, load_audio(ref)) for ref in refs])
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    targets = [vectors[others].mean(0) for others in ([1, 2, 3], [2, 3], [1, 3], [1, 2], [0])]
    expected = [vector @ target / np.linalg.norm(target) for vector, target in zip(vectors, targets, strict=True)]
    found = context.similarities("real", examples, list(map(context.recording, examples)))
    assert found == pytest.approx(expected, abs=1e-5)


def test_other_steps_or_another_precision_speak_again(models, evaluate, monkeypatch):
    flags, speak, used = ["--model.path", models("perfect"), "--data.path", DEMO], Synthesizer.speak, []

    def note(self, *given, **options):
        used.append((self.flow_steps, self._precision))
        return speak(self, *given, **options)

    monkeypatch.setattr(Synthesizer, "speak", note)
    for steps, precision in (3, "fp32"), (2, "fp32"), (3, "int8"), (3, "fp32"):
        evaluate(
            *flags, "--evaluation.max-clips", 1, "--evaluation.flow-steps", steps, "--evaluation.precision", precision
        )
    assert used == [(3, "fp32"), (2, "fp32"), (3, "int8")]


def test_a_recording_saved_over_the_speech_is_neither_replaced_nor_scored(models, evaluate, tmp_path):
    flags = ["--model.path", models("perfect"), "--data.path", DEMO, "--evaluation.max-clips", 1]
    first = evaluate(*flags)["clips"][0]["systems"]["perfect"]
    path = tmp_path / "scores/evaluation" / first["audio"]
    soundfile.write(path, np.sin(np.arange(round(first["seconds"] * 16000)) / 9), 16000)
    recording = path.read_bytes()
    for _ in "with the index", "without it":
        again = evaluate(*flags)["clips"][0]["systems"]["perfect"]
        assert again == first | {"audio": first["audio"].replace(".wav", "-2.wav")}
        assert path.read_bytes() == recording
        (path.parent / "index.json").unlink()
    AudioIndex(path.parent).clear()  # as at a validation after a crash
    assert list(path.parent.iterdir()) == [path]


def test_a_checkpoint_of_cosyvoices_trainer_speaks_on_its_base(evaluate, whisper, tmp_path):
    base = open_folder(DEMO)
    weights = torch.load(base.weights) | {"epoch": 5, "step": 100}
    (folder := tmp_path / "exp/llm").mkdir(parents=True)
    torch.save(weights, folder / "epoch_0_whole.pt")
    torch.save(weights | {"llm_decoder.weight": weights["llm_decoder.weight"].flip(0)}, folder / "epoch_5_whole.pt")
    paths = [f"{DEMO}+{folder}/epoch_{epoch}_whole.pt" for epoch in (5, 0)]
    flags = ["--data.path", DEMO, "--evaluation.max-clips", 1, "--sampling.max-ratio", 2]
    [clip] = evaluate("--model.path", *paths, "--base", base.root, *flags)["clips"]
    sounds = {
        name: (tmp_path / "scores/evaluation" / clip["systems"][name]["audio"]).read_bytes()
        for name in ("base", "epoch_0_whole", "epoch_5_whole")
    }
    assert sounds["base"] == sounds["epoch_0_whole"] != sounds["epoch_5_whole"]
    page = (tmp_path / "scores/report.html").read_text()
    assert page.count("_whole.pt has no record of its training clips") == page.count("has no record") == 2
    assert str(tmp_path) not in page


def test_mixed_prompts_give_only_the_base_a_clip_and_any_changed_file_speaks_again(models, evaluate):
    flags = ["--model.path", tuned := models("tuned"), "--base", models("stock"), "--data.path", DEMO]
    flags += ["--evaluation.max-clips", 1, "--evaluation.prompt", "mixed"]
    evaluate(*flags)
    with (tuned / "CosyVoice-BlankEN/vocab.json").open("a") as file:
        file.write(" ")
    evaluate(*flags)
    clips = [(name, bool(tokens)) for name, _, _, tokens, _ in models.asked]
    assert clips == [("stock", True), ("tuned", False), ("tuned", False)]


def test_no_clip_prompts_itself_and_each_source_is_scored(models, evaluate, tmp_path):
    for name, texts in ("old", list(recordings())[:2]), ("new", list(recordings())[10:13]):
        (tmp_path / name).mkdir()
        rows = (f"{recordings()[text][0]}|{text}\n" for text in texts)
        (tmp_path / name / "metadata.csv").write_text("file_name|text\n" + "".join(rows))
    flags = ["--data.path", tmp_path / "old", tmp_path / "new", "--evaluation.prompt", "vector"]
    found = evaluate("--model.path", models("forgetful"), *flags)
    assert len(found["clips"]) == 5 and all(clip["prompt"] != clip["id"] for clip in found["clips"])
    assert not any(tokens for _, _, _, tokens, _ in models.asked)
    rates = {name: scores["forgetful"]["error_rate"]["value"] for name, scores in found["sources"].items()}
    assert rates == {"old": 1, "new": 0}


def test_the_verdict_names_a_source_that_got_worse():
    def heard(words, count):
        return [score_clip("red green blue", words, "en", seconds=1, similarity=0)] * count

    sources = ["new"] * 30 + ["old"] * 10
    examples = [EvalExample(id="", source=source, text="", prompt=None, real=None) for source in sources]
    scores = {"base": heard("no no no", 30) + heard("red green blue", 10)}
    scores["tuned"] = heard("red green blue", 30) + heard("pink green blue", 10)
    verdict = Comparison(None, examples, {}, scores=scores).verdict("tuned")
    assert verdict.outcome == "better" and verdict.reason.endswith("; but it is worse on old")

    scores = {"base": heard("no " * 9, 40), "tuned": heard("", 40), "real": heard("red green blue", 40)}
    assert Comparison(None, examples, {}, scores=scores).verdict("tuned").reason.endswith("still mostly not understood")
    scores["real"] = heard("no", 40)
    assert "in the real recordings too" in Comparison(None, examples, {}, scores=scores).verdict("tuned").reason


@pytest.mark.slow
def test_whisper_finds_the_language_and_understands_real_speech(prompts_en, tmp_path):
    clip = AudioRef(str(prompts_en / "audio/agent-pass.flac"))
    text = "Please enter your [breath] password, followed by the pound key."
    examples = [EvalExample(id="a", source="s", text=text, prompt=Prompt("a", text, clip), real=clip)]
    config = ScoringConfig(whisper_model="openai/whisper-tiny")
    scorer = SpeechScorer(config, torch.device("cpu"))
    result = compare(EvalContext(config, open_folder(DEMO), tmp_path), [], examples, scorer)
    [score] = result.clips("real")
    assert (result.languages, score.units, score.similarity) == (["en"], 9, pytest.approx(1))
    assert score.errors <= 1

    short = AudioRef(str(prompts_en / "audio/digits-20.flac"))  # which this Whisper takes for Chinese
    examples = [EvalExample(id="b", source=text, text=text, prompt=None, real=short) for text in ("Twenty.", "20")]
    assert scorer.languages(examples) == ["en", "zh"]


@pytest.fixture
def listing(tmp_path):
    (tmp_path / "set/wavs").mkdir(parents=True)
    shutil.copytree(demo_clips(), tmp_path / "set/prompt-wavs")
    (prompt_text, (prompt, *_)), (first, (real, *_)), (second, _) = list(recordings().items())[:3]
    shutil.copy(real, tmp_path / "set/wavs/a.wav")
    rows = [[name, prompt_text, f"prompt-wavs/{prompt.name}", text] for name, text in (("a", first), ("b", second))]

    def write(text="", change=lambda row: "|".join(row) + "\n", encoding="utf-8"):
        (tmp_path / "set/meta.lst").write_bytes((text + "".join(map(change, rows))).encode(encoding))
        return tmp_path / "set/meta.lst"

    return write


def test_a_seed_tts_list_is_scored_in_its_own_way_too(models, evaluate, listing, capsys):
    found = evaluate("--model.path", models("perfect"), "--seed-tts", listing())
    assert [list(clip["systems"]) for clip in found["clips"]] == [["real", "perfect"], ["perfect"]]
    assert found["systems"]["perfect"]["seed_tts_error_rate"]["value"] == 0
    output = capsys.readouterr().out
    assert "Seed-TTS WER" in output and "Not measured: there is no base" in output


def test_a_list_reads_the_same_however_it_was_saved(listing):
    clean = read_seed_tts(listing())
    assert [example.id for example in clean] == ["a", "b"]
    assert (
        read_seed_tts(
            listing("My list\r\n\r\nid\tprompt\twav\ttext\r\n", lambda r: "\t".join(r) + "\t\r\n\t\t\r\n", "utf-16")
        )
        == clean
    )
    assert read_seed_tts(listing("", lambda row: ",".join(f'"{cell}"' for cell in row) + "\n", "utf-8-sig")) == clean
    windows = read_seed_tts(listing("", lambda r: " | ".join([*r[:2], r[2].upper().replace("/", "\\"), r[3]]) + "\n"))
    assert [(example.text, example.prompt.audio) for example in windows] == [(t.text, t.prompt.audio) for t in clean]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda row: [row[0], row[3]], "is not a Seed-TTS-eval list"),
        (lambda row: row[:3], "line 1: a row must be"),
        (lambda row: [*row, "more words"], "line 1: a row must be"),
        (lambda row: ["same", *row[1:]], "line 2: the id same is used twice"),
        (lambda row: [*row[:2], "gone.wav", row[3]], "line 1: cannot read the voice prompt .*gone.wav"),
        (lambda row: [*row, "gone.wav"], "line 1: .*gone.wav"),
        (lambda row: [*row[:3], "..."], "line 1: there is no text"),
    ],
)
def test_a_bad_list_names_its_line(listing, change, message):
    with pytest.raises(UserError, match=message):
        read_seed_tts(listing("", lambda row: "|".join(change(row)) + "\n"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "give one of --run, --data.path and --seed-tts"),
        ("--run x", "--output has no effect with --run"),
        ("--seed-tts x --voice me", "--voice has no effect with --seed-tts"),
        (f"--data.path {DEMO} --model.path {DEMO} --base /gone", "--base /gone does not exist"),
        (f"--data.path {DEMO} --model.path {DEMO} --voice me", "no voice me"),
        (f"--data.path {DEMO} --model.path {DEMO} --evaluation.language elvish", "--evaluation.language elvish"),
    ],
)
def test_mistakes(evaluate, flags, message, tmp_path):
    with pytest.raises(UserError, match=message):
        evaluate(*flags.split())
    assert not (tmp_path / "scores").exists()
