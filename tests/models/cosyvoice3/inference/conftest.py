import pytest
import torch

from tunebook.models import cosyvoice3
from tunebook.models.cosyvoice3.constants import DEMO
from tunebook.models.cosyvoice3.demo import demo_clips


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """The operations are tiny, and on a busy machine threads spend most of their time waiting for each other."""
    threads = torch.get_num_threads()
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # or the command would take every core
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def demo():
    return cosyvoice3.Synthesizer.load(DEMO)


@pytest.fixture(scope="session")
def clip():
    return demo_clips() / "synthetic-00.ogg"
