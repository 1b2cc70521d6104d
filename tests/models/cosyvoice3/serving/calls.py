"""What the tests of the server ask it, and what they expect."""

import http.client
import json
import time

import numpy as np

from tunebook.audio.encode import to_pcm

SHORT, SENTENCE = "Good night.", "Please leave your name and number, and I will call."


def say(client, text=SHORT, model="tts-1", voice="alloy", response_format="pcm", speed=1, instructions="", **extras):
    fields = {"response_format": response_format, "speed": speed, "instructions": instructions}
    return client.audio.speech.create(input=text, model=model, voice=voice, **fields, extra_body=extras).content


def send(client, body):
    """Posts a body as it is, and gives the open connection."""
    connection = http.client.HTTPConnection(client.base_url.host, client.base_url.port, timeout=60)
    body = body if isinstance(body, bytes) else json.dumps(body)
    connection.request("POST", "/v1/audio/speech", body, {"Content-Type": "application/json"})
    return connection


def wait_for_requests(client, count):
    deadline = time.monotonic() + 60
    while client.get(str(client.base_url.join("/health")), cast_to=object) != {"status": "ok", "requests": count}:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def assert_same_sound(pcm, pieces):
    expected = to_pcm(np.concatenate([piece.wave for piece in pieces]))
    assert np.abs(expected).max() > 300
    np.testing.assert_array_equal(np.frombuffer(pcm, "<i2"), expected)
