"""OpenAI's contract, through its own client."""

import base64
import io
import json
import typing
import wave
from dataclasses import replace

import av
import numpy as np
import openai
import pytest
import soundfile
from openai.types.audio import speech_create_params

from tests.models.cosyvoice3.serving.calls import SENTENCE, SHORT, assert_same_sound, say, send
from tunebook.models.cosyvoice3.inference.narration import Narrator
from tunebook.models.cosyvoice3.serving.api import SpeechRequest, _find_voice

pytestmark = pytest.mark.slow


def test_every_field_format_and_voice_of_the_client_is_known(voices):
    theirs = typing.get_type_hints(speech_create_params.SpeechCreateParams)
    assert set(SpeechRequest.model_fields) == {*theirs, "stream", "seed"}
    for name in "response_format", "stream_format":
        assert SpeechRequest.model_fields[name].annotation == theirs[name]
    names = typing.get_args(typing.get_args(speech_create_params.Voice)[1])
    assert {name for name in names if _find_voice(voices, name) is not voices["alice"]} == {"nova"}  # a stored one


@pytest.mark.parametrize("stream", [True, False])
def test_each_format_holds_the_same_sound_and_says_that_it_is_synthetic(client, stream):
    pcm = np.frombuffer(say(client, stream=stream), "<i2") / 32768
    for kind, codec, media in (
        (openai.omit, "mp3", "mpeg"),
        ("opus", "opus", "ogg"),
        ("aac", "aac", "aac"),
        ("flac", "flac", "flac"),
        ("wav", "pcm_s16le", "wav"),
    ):
        answer = client.audio.speech.create(
            input=SHORT, model="gpt-4o-mini-tts", voice="coral", response_format=kind, extra_body={"stream": stream}
        )
        assert answer.response.headers["content-type"] == f"audio/{media}"
        with av.open(io.BytesIO(answer.content)) as file:
            track, resampler = file.streams.audio[0], av.AudioResampler("flt", "mono", 24000)
            assert track.codec.canonical_name == codec
            assert "Synthetic speech" in (file.metadata | track.metadata).values()
            heard = np.hstack(
                [part.to_ndarray()[0] for frame in file.decode(track) for part in resampler.resample(frame)]
            )
        assert abs(len(heard) - len(pcm)) < 2400
        match = np.correlate(np.pad(heard, (0, 2400)), pcm).max() / np.linalg.norm(heard) / np.linalg.norm(pcm)
        assert match > 0.9, kind
    if not stream:
        with wave.open(io.BytesIO(answer.content)) as file:
            assert file.getnframes() == len(pcm)


@pytest.mark.parametrize("kind", ["mp3", "opus", "flac", "wav"])
def test_libsndfile_reads_what_is_sent_by_default(client, kind):
    samples, rate = soundfile.read(io.BytesIO(say(client, response_format=kind)))
    assert len(samples) / rate == pytest.approx(len(say(client)) / 48000, abs=0.1)


def test_the_fields_mean_what_the_flags_of_synthesize_do(client, small, voices):
    text, narrator = "Hello\n\nGood night.", Narrator(small, voices["小雨"], "Speak slowly.", seed=3)
    fields = {"voice": {"id": "小雨"}, "instructions": "Speak slowly.", "seed": 3}
    assert_same_sound(say(client, text, **fields, stream=False), narrator.speak([text]))
    assert_same_sound(say(client, text, **fields, speed=2), narrator.speak([text], speed=2))
    assert (
        say(client, seed=4)
        != say(client)
        == send(client, {"input": SHORT, "seed": None, "response_format": "pcm"}).getresponse().read()
    )


def test_audio_arrives_while_the_lm_is_still_decoding(steps, client, small):
    steps.hold_from = 40
    create = client.audio.speech.with_streaming_response.create
    with create(input=SENTENCE, model="tts-1", voice="alice", response_format="pcm") as answer:
        chunks = answer.iter_bytes()
        first = next(chunks)
        assert len(steps.rows) <= 40
        steps.go.set()
        assert_same_sound(first + b"".join(chunks), small.stream(SENTENCE, small.voice()))
    assert len(steps.rows) > 60


def test_events_carry_the_same_bytes_and_end_with_the_usage(client, small):
    answer = client.audio.speech.create(input=SENTENCE, model="any", voice="alloy", stream_format="sse")
    assert answer.response.headers["content-type"].startswith("text/event-stream")
    *deltas, done = openai.Stream(cast_to=object, response=answer.response, client=client)
    assert len(deltas) > 1 and {delta["type"] for delta in deltas} == {"speech.audio.delta"}
    assert b"".join(base64.b64decode(delta["audio"]) for delta in deltas) == say(
        client, SENTENCE, response_format="mp3"
    )
    given = len(small.prompter.tokenizer.encode(f"You are a helpful assistant.<|endofprompt|>{SENTENCE}"))
    spoken = len(small.decode(SENTENCE, small.voice())[0][0].tokens)
    usage = {"input_tokens": given, "output_tokens": spoken, "total_tokens": given + spoken}
    assert done == {"type": "speech.audio.done", "usage": usage}


def test_the_lists_have_the_shapes_that_clients_read(client, voices):
    assert [model.id for model in client.models.list()] == ["cosyvoice3"]
    assert client.models.retrieve("tts-1").id == "tts-1"
    assert [model["id"] for model in client.get("/audio/models", cast_to=object)["models"]] == ["cosyvoice3"]
    assert client.get("/audio/voices", cast_to=object) == {"voices": [{"id": name, "name": name} for name in voices]}


def test_a_text_with_nothing_to_say_is_a_short_silence(client):
    assert say(client, "... 😊") == bytes(12000)


def test_a_bad_request_is_refused_by_its_field_before_the_model_runs(steps, client, tmp_path):
    for param, fields in (
        ("input", {"text": " \n"}),
        ("input", {"text": "a" * 4097}),
        ("voice", {"voice": "alicia"}),
        ("voice", {"voice": str(tmp_path / "clip.wav")}),
        ("voice", {"voice": {"name": "alice"}}),
        ("prompt_audio", {"prompt_audio": "clip.wav"}),
        ("response_format", {"response_format": "ogg"}),
        ("stream_format", {"stream_format": "text"}),
        ("speed", {"speed": 4.1}),
        ("seed", {"seed": -1}),
        ("instructions", {"instructions": "a" * 4097}),
        (None, {"instructions": "雨" * 4096}),
        (None, {"text": "a<|endofprompt|>b<|endofprompt|>c"}),
    ):
        with pytest.raises(openai.BadRequestError) as refusal:
            say(client, **fields)
        assert (refusal.value.param, refusal.value.type) == (param, "invalid_request_error"), fields
    bodies = b"", b"[]", b"{}", b'{"input": ', b"\xff", b"[" * 100_000, rb'{"input": "a\ud800"}'
    for body in *bodies, rb'{"input": "a", "instructions": "\ud800"}', b'{"input": "a", "speed": NaN}':
        answer = send(client, body).getresponse()
        assert (answer.status, set(json.load(answer)["error"])) == (400, {"message", "type", "param", "code"}), body
    assert send(client, {"input": "a" * 140_000}).getresponse().status == 413
    assert send(client, {"input": "😊" * 4096, "instructions": "😊" * 4096}).getresponse().status != 413
    assert steps.rows == []


def test_a_key_guards_all_but_the_health_check(serve):
    client = serve(api_key="secret")
    stranger = client.with_options(api_key="wrong")
    for call in stranger.models.list, lambda: say(stranger), lambda: stranger.get("/audio/voices", cast_to=object):
        with pytest.raises(openai.AuthenticationError):
            call()
    assert stranger.get(str(client.base_url.join("/health")), cast_to=object)["status"] == "ok"
    assert say(client)


def test_what_is_cut_off_is_drawn_again_unless_it_was_heard(steps, client, small, monkeypatch, capsys):
    lengths = [len(small.decode(SENTENCE, small.voice(), seed=seed)[0][0].tokens) for seed in range(4)]
    seed, words = int(np.argmax(lengths)), len(small.prompter.tokenizer.encode(SENTENCE))
    monkeypatch.setattr(small, "sampling", replace(small.sampling, max_ratio=(max(lengths) - 1.5) / words))
    narrator = Narrator(small, small.voice(), seed=seed)
    [again] = narrator.speak([SENTENCE])
    assert again.decoded.stop_id is not None
    assert_same_sound(say(client, SENTENCE, seed=seed, stream=False), [again])
    assert "cut off" not in capsys.readouterr().err
    assert_same_sound(say(client, SENTENCE, seed=seed), narrator.stream(SENTENCE))
    assert "1 of the 1 segment(s) of a request were cut off" in capsys.readouterr().err
    monkeypatch.setattr(small, "sampling", replace(small.sampling, min_ratio=0, max_ratio=1))
    assert_same_sound(say(client), replace(narrator, seed=0).speak([SHORT]))
