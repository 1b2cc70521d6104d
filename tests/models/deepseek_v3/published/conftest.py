import shutil

import pytest

from tests.models.deepseek_v3.published.saved import save_published, stock_model


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return save_published(tmp_path_factory.mktemp("base") / "model", stock_model())


@pytest.fixture
def folder(base, tmp_path):
    """A copy to change."""
    return shutil.copytree(base, tmp_path / "model")
