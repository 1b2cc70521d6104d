import io
import os
import pickle
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

from tunebook.errors import UserError
from tunebook.models.cosyvoice3.config.data import SpeechDataConfig
from tunebook.models.cosyvoice3.constants import DEMO
from tunebook.models.cosyvoice3.modeling.tokenizer import load_tokenizer


def findings(corpus):
    return {finding["kind"]: finding for finding in corpus.report["findings"]}


def held_out(corpus):
    return {utterance.id for utterance in corpus.sources[0].validation}


def test_every_clip_is_kept_or_dropped_for_one_reason(make_clips, load):
    clips = make_clips(count=8)
    clips.add("blip.wav", seconds=0.01)
    clips.add("short.wav", seconds=0.3)
    clips.add("long.wav", seconds=25)
    clips.add("endless.wav", seconds=31)
    clips.add("phone.wav", rate=8000)
    clips.add("wordy.wav", text="[breath]" * 201, seconds=3)
    clips.add("fast.wav", text="[breath]" * 200)
    clips.add("mute.wav", text=" ")
    clips.add("marks.wav", text="a<|endofprompt|>b<|endofprompt|>c")
    clips.add("hollow.wav", seconds=0)
    clips.add("copy.flac", samples=soundfile.read(clips.root / "0.wav", dtype="int16")[0])
    clips.add("gone.wav"), clips.add("broken.wav")
    (clips.root / "gone.wav").unlink()
    (clips.root / "broken.wav").write_bytes(b"not audio" * 50)
    corpus = load(clips.root, max_seconds=20)
    assert corpus.report["kept"] == 8
    assert corpus.report["dropped"] == {
        "too_short": ["blip.wav", "short.wav"],
        "too_long": ["long.wav"],
        "too_long_to_tokenize": ["endless.wav"],
        "low_sample_rate": ["phone.wav"],
        "text_too_long": ["wordy.wav"],
        "too_much_text": ["fast.wav"],
        "empty_text": ["mute.wav"],
        "invalid_text": ["marks.wav"],
        "empty_audio": ["hollow.wav"],
        "duplicate": ["copy.flac"],
        "missing_audio": ["gone.wav"],
        "corrupt_audio": ["broken.wav"],
    }
    assert corpus.report["kept_hours"] == pytest.approx(12 / 3600, abs=1e-6)
    assert corpus.report["dropped_hours"]["too_long"] == pytest.approx(25 / 3600, abs=1e-6)
    assert all(sum(histogram["counts"]) == 8 for histogram in corpus.report["histograms"].values())
    assert "--data.max-seconds is 20" in corpus.summary

    loose = load(clips.root, min_seconds=0, max_seconds=400, min_sample_rate=0)
    assert loose.report["kept"] == 11
    assert loose.report["dropped"]["too_long_to_tokenize"] == ["endless.wav"]
    assert loose.report["dropped"]["too_short_to_tokenize"] == ["blip.wav"]


def test_a_copy_with_a_bad_transcript_does_not_cost_the_good_one(clips, load):
    shutil.copy(clips.root / "0.wav", clips.root / "copy.wav")
    clips.rows |= {"0.wav": {"text": "[breath]" * 300}, "copy.wav": {"text": "Fine."}}
    clips.save()
    assert load(clips.root).report["dropped"] == {"text_too_long": ["0.wav"]}


def test_a_hopeless_corpus_stops_before_extraction(clips, load, extractions):
    with pytest.raises(UserError, match=r"no usable clip.*\n  6 too_short \(--data.min-seconds is 5\): 0.wav"):
        load(clips.root, min_seconds=5)
    for number in range(4):
        (clips.root / f"{number}.wav").unlink()
    with pytest.raises(UserError, match=r"most clips .* \(4 of 6\):\n  4 missing_audio.*0.wav.*metadata.csv"):
        load(clips.root)
    assert extractions() == 0


def test_listing_a_few_of_the_files_is_no_fault(clips, load):
    clips.rows = {"0.wav": clips.rows["0.wav"]}
    clips.save()
    [source] = load(clips.root).sources
    assert (len(source.train), len(source.validation)) == (1, 0)


def test_each_finding_names_flags_that_drop_its_clips(clips, load):
    clips.add("loud.wav", samples=(clips.sound() * 8).clip(-1, 1))
    clips.add("idle.wav", samples=np.concatenate([clips.sound(0.5), np.zeros(16000)]))
    clips.add("tag.wav", text="Oh [gasp] [breath] no")
    clips.add("rush.wav", text="Far too many words for so short a clip. " * 3)
    found = findings(load(clips.root))
    expected = {"clipping": "loud.wav", "silence": "idle.wav", "unknown_tags": "tag.wav", "speaking_rate": "rush.wav"}
    assert {kind: finding["ids"] for kind, finding in found.items()} == {k: [name] for k, name in expected.items()}
    assert found["unknown_tags"]["tags"] == {"[gasp]": 1}
    for kind, name in expected.items():
        flags = [flag.split() for flag in found[kind]["flag"].removesuffix("drops them").split("--data.")[1:]]
        settings = {flag[0].replace("-", "_"): float(flag[1]) if flag[1:] else True for flag in flags}
        assert list(load(clips.root, **settings).report["dropped"].values()) == [[name]]


def test_the_split_survives_a_new_order_and_keeps_a_sentence_on_one_side(make_clips, load):
    clips = make_clips(count=20)
    first = held_out(load(clips.root, validation_fraction=0.2))
    assert len(first) == 4
    assert len(held_out(load(clips.root, validation_fraction=0.001))) == 1
    assert not held_out(load(clips.root, validation_fraction=0))
    limited = load(clips.root, validation_fraction=0.5, max_validation_clips=4)
    assert held_out(limited) == first
    assert "--data.max-validation-clips is 4" in limited.summary
    clips.rows = dict(reversed(clips.rows.items()))
    for name in first:
        clips.add(f"again-{name}", text=clips.rows[name]["text"].upper() + "!")
    again = load(clips.root, validation_fraction=0.33)
    assert held_out(again) == first | {f"again-{name}" for name in first}
    again = load(clips.root, validation_fraction=0.21)  # 5 clips would part a pair
    assert "text_leakage" not in findings(again)


def test_the_test_clips_are_apart_from_training_and_validation(make_clips, load):
    def split(**settings):
        corpus = load(clips.root, **settings)
        parts = [{u.id for u in getattr(corpus.sources[0], name)} for name in ("train", "validation", "test")]
        assert sum(map(len, parts)) == len(set.union(*parts)) == corpus.report["kept"] == len(clips.rows)
        assert set(corpus.report["sources"][0]["test_ids"]) == parts[2]
        return parts

    clips = make_clips(count=20)
    _, validation, test = split(validation_fraction=0.2)
    assert len(test) == 4
    assert split(validation_fraction=0.2, test_fraction=0)[1:] == [validation, set()]
    assert split(validation_fraction=0, test_fraction=0.2)[1:] == [set(), test]
    assert split(validation_fraction=0.5, max_validation_clips=4)[1:] == [validation, test]
    assert list(map(len, split(validation_fraction=0))) == [20, 0, 0]
    assert list(map(len, split(validation_fraction=0.8))) == [2, 16, 2]
    clips.rows = dict(reversed(clips.rows.items()))
    clips.add("own.wav", text=clips.rows[min(test)]["text"].upper(), split="validation")
    assert test - split(test_fraction=0.2)[2] == {min(test)}


def test_a_corpus_may_bring_its_own_split(clips, load):
    clips.add("a.wav", text="this is 0.wav", split="validation")
    clips.add("b.wav", split="validation")
    corpus = load(clips.root)
    assert held_out(corpus) == {"a.wav", "b.wav"}
    assert findings(corpus)["text_leakage"]["ids"] == ["a.wav"]
    assert len(load(clips.root, validation_fraction=0).sources[0].train) == 8


def test_several_sources_are_split_and_reported_apart(make_clips, load):
    old, new = make_clips("old/voice", count=4), make_clips("new/voice", count=3, seed=1)
    [name] = held_out(load(old.root))
    new.add("train.wav", text="Other words", samples=soundfile.read(old.root / name, dtype="int16")[0], split="train")
    new.add("held.wav", split="validation")
    corpus = load(old.root, new.root, test_fraction=0)
    assert [(s.name, len(s.train), len(s.validation)) for s in corpus.sources] == [("voice", 3, 1), ("voice-2", 4, 1)]
    assert [source["kept"] for source in corpus.report["sources"]] == [4, 5]
    assert findings(corpus)["audio_leakage"]["ids"] == [name]


def test_instructions_and_speakers_reach_the_prompt(make_clips, load, model, by_id):
    clips = make_clips(count=0)
    clips.add("plain.wav", "Hello.", speaker="Ann")
    clips.add("bare.wav", "Hello.", instruct="Be sad.")
    clips.add("marked.wav", "Hello.", instruct="Be sad.<|endofprompt|>", speaker="{Bo}")
    clips.add("inline.wav", "Be glad.<|endofprompt|>Hello.")
    decode = load_tokenizer(model).decode

    def prompts(**settings):
        found = by_id(load(clips.root, **settings))
        assert {decode(utterance.text) for utterance in found.values()} == {"Hello."}
        return [decode(found[name].instruct).replace("<|endofprompt|>", "|") for name in clips.rows]

    assert prompts() == ["You are a helpful assistant.|", "Be sad.|", "Be sad.|", "Be glad.|"]
    named = prompts(instruct="Read.", speaker_template="As {speaker}.")
    assert named == ["Read. As Ann.|", "Be sad.|", "Be sad. As {Bo}.|", "Be glad.|"]
    assert load(clips.root).report["speakers"]["Ann"]["clips"] == 1
    assert load(clips.root).summary.split("\n")[1:4] == [
        '  read plain.wav (speaker Ann): "Hello."',
        '  read bare.wav (no speaker, instruction "Be sad."): "Hello."',
        '  read marked.wav (speaker {Bo}, instruction "Be sad."): "Hello."',
    ]


def test_settings_that_cannot_work_are_refused(clips, load):
    with pytest.raises(UserError, match="no clip has a speaker"):
        load(clips.root, speaker_template="As {speaker}.")
    with pytest.raises(UserError, match=r"--data\.instruct"):
        load(clips.root, instruct="a<|endofprompt|>b")
    problems = SpeechDataConfig(path=("x",), min_seconds=40, speaker_template="{name}", processes=0).all_problems(
        "data"
    )
    assert sorted(problem.split()[0] for problem in problems) == [
        "--data.min-seconds",
        "--data.processes",
        "--data.speaker-template",
    ]


@pytest.mark.parametrize("rate", [24000, 44100])
def test_trimming_to_half_the_mel_frames(make_clips, load, by_id, rate):
    clips = make_clips(count=0)
    for extra in 0, 1, 479, 480, 959:
        clips.add(f"{extra}.wav", seconds=(960 * 30 + extra) / 24000, rate=rate)
    trimmed, whole = load(clips.root, trim_to_mel=True), by_id(load(clips.root))
    assert len(whole["959.wav"].speech) == 31
    for name, utterance in by_id(trimmed).items():
        assert utterance.speech.tolist() == whole[name].speech[:30].tolist()
    train = trimmed.sources[0].train
    assert train.token_counts.tolist() == [len(u.instruct) + len(u.text) + 30 for u in train]


def test_stored_tokens_are_reused_and_range_checked(clips, load, model, by_id, extractions, tmp_path):
    def wav(seconds):
        soundfile.write(buffer := io.BytesIO(), clips.sound(seconds), 16000, format="WAV")
        return buffer.getvalue()

    size = model.speech_token_size
    tokens = {"ok": [0, size - 1], "long": [5], "none": None, "high": [size], "low": [-1], "empty": []}
    audio = [wav(40 if name == "long" else 2) for name in tokens]
    table = {"utt": list(tokens), "text": ["Some words."] * 6, "audio_data": audio, "speech_token": tokens.values()}
    pq.write_table(pa.table(table), tmp_path / "shard.parquet")
    corpus = load(tmp_path / "shard.parquet", max_seconds=60)
    assert corpus.report["dropped"] == {"invalid_speech_tokens": ["high", "low"], "no_speech_tokens": ["empty"]}
    found = by_id(corpus)
    assert (found["ok"].speech.tolist(), found["long"].speech.tolist()) == ([0, size - 1], [5])
    assert (len(found["none"].speech), extractions()) == (50, 1)


def test_a_file_name_that_is_not_unicode(clips, load):
    (clips.root / "metadata.csv").unlink()
    (clips.root / "0.wav").rename(clips.root / os.fsdecode(b"caf\xe9.wav"))
    for path in clips.root.glob("*.wav"):
        path.with_suffix(".txt").write_text("Some words.")
    corpus = load(clips.root)
    assert corpus.report["kept"] == 6


def test_utterances_are_pickled_without_their_tokens(clips, load):
    train = load(clips.root, test_fraction=0).sources[0].train
    data = pickle.dumps(train)
    assert train[0].speech.tobytes() not in data
    assert [(u.id, u.speech.tolist()) for u in pickle.loads(data)] == [(u.id, u.speech.tolist()) for u in train]
    assert train.seconds.tolist() == [1.5] * 5


def test_the_demo_clips(load):
    [source] = load(DEMO).sources
    assert source.name == "demo"
    assert len(source.train) > len(source.validation) > 0
