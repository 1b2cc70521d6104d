import pytest

from tunebook.models import cosyvoice3
from tunebook.models.cosyvoice3.demo import demo_clips
from tunebook.models.cosyvoice3.folder import DEMO


@pytest.fixture(scope="session")
def demo():
    return cosyvoice3.Synthesizer.load(DEMO)


@pytest.fixture(scope="session")
def clip():
    return demo_clips() / "synthetic-00.ogg"
