import pytest
import soundfile

from tunebook.errors import UserError
from tunebook.models.cosyvoice3.data import extract, transcripts


@pytest.mark.parametrize(
    ("text", "heard", "rate"),
    [
        ("Don't [breath]stop, now!", " don’t stop now", 0),
        ("red green blue black", "red grin blue", 0.5),
        ("你好，世界。", "你好世间", 0.25),
        ("नमस्ते दुनिया", "नमस्ते", 0.5),
        ("Words", "", 1),
        ("Room twenty-one, Mr. Lee", "room 21 mister Lee", 0),
        ("共有二十一个", "共有21個", 0),
        ("[laughter]", "ha", None),
    ],
)
def test_word_error_rate(text, heard, rate):
    assert transcripts.word_error_rate(text, heard) == rate


def test_wrong_transcripts_are_reported_or_dropped_and_heard_once(clips, load, prepare, monkeypatch):
    heard = []

    names = {soundfile.read(clips.root / name, dtype="float32")[0].tobytes(): name for name in clips.rows}

    class Transcriber:
        batch_size = 4

        def __init__(self, name, language):
            pass

        def __call__(self, batch):
            heard.extend(batch)
            return [f"this is {names[audio.samples.tobytes()]}" for audio in batch]

    monkeypatch.setattr(extract, "Transcriber", Transcriber)
    assert not load(clips.root, check_transcripts=True).report["findings"]
    clips.rows["3.wav"]["text"] = "Quite other words"
    clips.save()
    [finding] = load(clips.root, check_transcripts=True).report["findings"]
    assert (finding["kind"], finding["ids"]) == ("transcript_mismatch", ["3.wav"])
    assert load(clips.root, max_word_error_rate=0.5).report["dropped"] == {"wrong_transcript": ["3.wav"]}
    assert load(prepare(clips.root, "--data.check-transcripts"), max_word_error_rate=0.5).report["kept"] == 5
    assert len(heard) == 6

    def mend(dataset):
        return dataset.map(lambda clip: {"text": f"This is {clip['id']}"})

    assert load(clips.root, max_word_error_rate=0.5, steps=[mend]).report["kept"] == 6
    checked = prepare(clips.root, "--data.max-word-error-rate", 0.5)
    with pytest.raises(UserError, match="Whisper's check of the old ones"):
        load(checked, steps=[mend])
    assert not load(checked, as_prepared=False, steps=[mend]).report["findings"]
    assert len(heard) == 6
    load(clips.root, check_transcripts=True, language="en")
    assert len(heard) == 12

    with pytest.raises(UserError, match="whisper-model has no effect"):
        load(clips.root, whisper_model="other")
    with pytest.raises(UserError, match="not checked with Whisper"):
        load(prepare(clips.root), max_word_error_rate=0.5)


def test_a_language_that_whisper_lacks_stops_the_run_before_extraction(clips, load, extractions, tmp_path):
    (tmp_path / "generation_config.json").write_text('{"is_multilingual": true, "lang_to_id": {"<|zh|>": 50260}}')
    with pytest.raises(UserError, match="does not know Cantonese"):
        load(clips.root, check_transcripts=True, whisper_model=str(tmp_path), language="yue")
    assert extractions() == 0
