import contextlib
import threading

import openai
import pytest
import torch

from tests.models.cosyvoice3.inference.conftest import one_thread  # noqa: F401
from tests.servers import running
from tunebook.models.cosyvoice3 import Synthesizer, Voice
from tunebook.models.cosyvoice3.inference.decoding import RollingBatch
from tunebook.models.cosyvoice3.inference.narration import Narrator
from tunebook.models.cosyvoice3.serving.api import speech_app


@pytest.fixture(scope="session")
def small():
    return Synthesizer.load("builtin:small", flow_steps=1)


@pytest.fixture(scope="session")
def voices(small):
    generator = torch.Generator().manual_seed(0)
    others = "nova", "小雨", "<b>ليلى</b>"
    return {"alice": small.voice()} | {name: Voice(speaker=torch.randn(192, generator=generator)) for name in others}


@pytest.fixture
def serve(small, voices):
    """Starts a server, and gives OpenAI's client for it."""

    def start(batch_size=16, max_requests=64, api_key=None):
        limits = {"batch_size": batch_size, "max_requests": max_requests}
        url = stack.enter_context(
            running(speech_app(Narrator(small, voices["alice"]), voices, api_key=api_key, **limits))
        )
        return stack.enter_context(openai.OpenAI(base_url=f"{url}/v1", api_key=api_key or "any", max_retries=0))

    with contextlib.ExitStack() as stack:
        yield start


@pytest.fixture
def client(serve):
    return serve()


class Steps:
    """Notes the rows of each step of the LM. Steps from number `hold_from` on wait for `go`."""

    def __init__(self):
        self.rows, self.hold_from, self.held, self.go = [], None, threading.Event(), threading.Event()


@pytest.fixture
def steps(monkeypatch):
    found, real = Steps(), RollingBatch.step

    def step(batch, requests):
        if threading.current_thread().name.startswith("model"):
            if found.hold_from is not None and len(found.rows) >= found.hold_from:
                found.held.set()
                assert found.go.wait(60)
            found.rows.append(len(requests))
        return real(batch, requests)

    monkeypatch.setattr(RollingBatch, "step", step)
    yield found
    found.go.set()
