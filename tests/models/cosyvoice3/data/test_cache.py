"""Each thing that tokens depend on is in the cache's key, and nothing else redoes the extraction."""

import json
import os
import shutil

import onnx
import pytest

from tunebook.errors import UserError
from tunebook.models.cosyvoice3.constants import BACKBONE, SPEAKER_ENCODER, SPEECH_TOKENIZER
from tunebook.models.cosyvoice3.data import extract, pipeline


def swap_two_letters(model):
    path = model.root / BACKBONE / "vocab.json"
    vocabulary = json.loads(path.read_text(encoding="utf-8"))
    vocabulary["0"], vocabulary["1"] = vocabulary["1"], vocabulary["0"]
    path.write_text(json.dumps(vocabulary), encoding="utf-8")


def change_onnx(path):
    graph = onnx.load(path)
    graph.doc_string = "another release"
    onnx.save(graph, path)


def test_only_changed_audio_is_extracted_again(clips, load, extractions, by_id, tmp_path):
    first = load(clips.root)
    assert extractions() == 6
    assert load(clips.root).fingerprint == first.fingerprint

    before = (clips.root / "2.wav").stat()
    clips.add("2.wav")
    os.utime(clips.root / "2.wav", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (clips.root / "2.wav").stat().st_size == before.st_size
    assert by_id(load(clips.root))["2.wav"].speech.tolist() != by_id(first)["2.wav"].speech.tolist()
    assert extractions() == 1

    clips.add("new.wav")
    clips.rows = {name: clips.rows[name] for name in ["new.wav", "5.wav", "1.wav", "2.wav", "3.wav"]}
    clips.rows["1.wav"]["text"] = "Other words"
    clips.save()
    edited = load(clips.root)
    assert extractions() == 1
    assert by_id(edited)["1.wav"].text.tolist() != by_id(first)["1.wav"].text.tolist()
    assert edited.fingerprint == load(clips.root, cache_dir=str(tmp_path / "empty")).fingerprint != first.fingerprint


def test_a_copy_of_the_corpus_is_the_same_corpus(clips, load, extractions, tmp_path):
    first = load(clips.root)
    assert load(shutil.copytree(clips.root, tmp_path / "elsewhere")).fingerprint == first.fingerprint
    assert extractions() == 6


@pytest.mark.parametrize(
    "settings",
    [{"min_seconds": 0.2}, {"validation_fraction": 0.5}, {"trim_to_mel": True}, {"instruct": "Whisper it."}],
    ids=str,
)
def test_settings_take_effect_with_no_new_extraction(clips, load, extractions, settings):
    clips.add("short.wav", seconds=0.5)
    first = load(clips.root)
    extractions()
    assert load(clips.root, **settings).fingerprint != first.fingerprint
    assert extractions() == 0


def test_another_text_tokenizer_redoes_the_text_alone(clips, load, model, extractions, by_id):
    first = by_id(load(clips.root, spell_numbers=False))
    swap_two_letters(model)
    assert by_id(load(clips.root, spell_numbers=False))["0.wav"].text.tolist() == first["1.wav"].text.tolist()
    assert extractions() == 6


@pytest.mark.parametrize("name", [SPEECH_TOKENIZER, SPEAKER_ENCODER])
def test_another_onnx_model_redoes_the_audio(clips, load, model, extractions, name):
    load(clips.root)
    change_onnx(model.root / name)
    load(clips.root)
    assert extractions() == 12


@pytest.mark.parametrize("part", ["text tokenizer", "speech tokenizer", "speaker encoder"])
def test_a_prepared_set_refuses_another_model(clips, prepare, load, model, part):
    output = prepare(clips.root)
    files = {"speech tokenizer": SPEECH_TOKENIZER, "speaker encoder": SPEAKER_ENCODER}
    change_onnx(model.root / files[part]) if part in files else swap_two_letters(model)
    with pytest.raises(UserError, match=f"another {part} than"):
        load(output)


def test_a_damaged_cache_is_mended(clips, load, tmp_path):
    first = load(clips.root).fingerprint
    for path in (tmp_path / "cache").rglob("*.arrow"):
        path.write_bytes(path.read_bytes()[:200])
    assert load(clips.root).fingerprint == first


def test_audio_that_vanishes_for_a_while_is_not_remembered_as_missing(clips, load, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        real = extract.extract_tokens
        patch.setattr(pipeline, "extract_tokens", lambda *args: clips.root.rename(tmp_path / "away") and real(*args))
        with pytest.raises(UserError, match="changed or vanished"):
            load(clips.root)
    (tmp_path / "away").rename(clips.root)
    assert load(clips.root).report["kept"] == 6


@pytest.mark.slow
def test_workers_give_what_one_process_gives(make_clips, load, tmp_path):
    clips = make_clips(count=40)
    expected = load(clips.root).fingerprint
    assert load(clips.root, processes=2, cache_dir=str(tmp_path / "forked")).fingerprint == expected
