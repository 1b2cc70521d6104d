"""Several clients at once, and clients that leave."""

import gc
import http.client
import json
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.models.cosyvoice3.serving.calls import SENTENCE, SHORT, assert_same_sound, say, send, wait_for_requests
from tunebook.models.cosyvoice3.inference.decoding import RollingBatch
from tunebook.models.cosyvoice3.serving.batcher import Batcher

pytestmark = pytest.mark.slow

LONG = "\n\n".join([SENTENCE] * 12)


@pytest.fixture
def added(monkeypatch):
    """Counts the readings that have reached the batcher."""
    count, real = threading.Semaphore(0), Batcher.add
    monkeypatch.setattr(Batcher, "add", lambda *arguments: (real(*arguments), count.release()))
    return lambda readings: all(count.acquire(timeout=60) for _ in range(readings))


@pytest.mark.parametrize("size", [16, 3])
def test_requests_share_a_batch_and_each_gets_what_it_would_alone(steps, added, serve, small, voices, size):
    client, steps.hold_from = serve(batch_size=size), 5
    asked = [(SHORT if seed % 3 else "Please leave your name.", [*voices][seed % 4], seed) for seed in range(8)]
    with ThreadPoolExecutor(8) as pool:
        answers = pool.map(lambda one: say(client, one[0], voice=one[1], seed=one[2]), asked)
        assert added(8)
        steps.go.set()
        for answer, (text, name, seed) in zip(list(answers), asked, strict=True):
            assert_same_sound(answer, small.stream(text, voices[name], seed=seed))
    assert max(steps.rows) == min(size, 8)


def test_a_long_text_leaves_room_for_a_short_one(steps, added, serve):
    client, steps.hold_from = serve(batch_size=4), 5
    long = send(client, {"input": LONG, "stream": False})
    assert added(12) and steps.held.wait(60)
    short = send(client, {"input": SHORT})
    assert added(1)
    steps.go.set()
    assert short.getresponse().read()
    wait_for_requests(client, 1)
    assert steps.rows[5:7] == [2, 3]
    long.close()


@pytest.mark.parametrize(
    ("fields", "at"), [({}, 3), ({}, 40), ({"stream_format": "sse"}, 40), ({"stream": False}, 40)], ids=str
)
def test_a_client_that_hangs_up_stops_costing_and_leaves_nothing(steps, client, monkeypatch, fields, at):
    steps.hold_from, alive, add = at, weakref.WeakSet(), Batcher.add
    monkeypatch.setattr(Batcher, "add", lambda batcher, reading: (alive.add(reading), add(batcher, reading)))
    connection = send(client, {"input": LONG, **fields})
    assert steps.held.wait(60)
    assert alive
    connection.close()
    wait_for_requests(client, 0)
    steps.go.set()
    assert say(client, "Hi.")
    assert set(steps.rows[at + 1 :]) == {1} and len(steps.rows) < at + 25
    wait_for_requests(client, 0)
    gc.collect()
    assert not alive


def test_a_request_past_the_limit_is_refused_while_the_model_is_busy(steps, serve):
    client, steps.hold_from = serve(batch_size=1, max_requests=2), 0
    connections = [send(client, {"input": SHORT}) for _ in range(2)]
    wait_for_requests(client, 2)
    with pytest.raises(openai.RateLimitError, match="2 requests open"):
        say(client)
    steps.go.set()
    assert [len(connection.getresponse().read()) > 1000 for connection in connections] == [True, True]
    assert say(client)


def test_a_failure_never_looks_like_a_finished_answer_and_the_server_goes_on(client, monkeypatch):
    real, left = RollingBatch.step, iter(())

    def step(batch, requests):
        if next(left, None) == 0:
            raise RuntimeError("out of memory in /private/path")
        return real(batch, requests)

    monkeypatch.setattr(RollingBatch, "step", step)
    expected, left = say(client), iter([0])
    with pytest.raises(openai.InternalServerError, match="its log has the cause"):
        say(client)
    for framing in "audio", "sse":
        left = iter(range(40, -1, -1))
        with pytest.raises(http.client.IncompleteRead) as broken:
            send(client, {"input": SENTENCE, "stream_format": framing}).getresponse().read()
    last = json.loads(broken.value.partial.split(b"data: ")[-1])
    assert (last["type"], last["error"]["type"]) == ("error", "server_error")
    assert say(client) == expected
