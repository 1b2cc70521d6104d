"""What a name on the command line leads to: the hub, a path, or a place that the run would write over."""

import pytest

from tunebook.audio.corpora.reading import read_corpus
from tunebook.audio.corpus_config import CorpusConfig
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.checks import check_data_paths
from tunebook.models.cosyvoice3.locate import check_local_folder
from tunebook.text.prepare.sets import is_set
from tunebook.training.setup import check_base_is_safe
from tunebook.utils.hub import check_model_name


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    (tmp_path / "runs").mkdir()
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["runs/lost", "./lost", "../lost", "/lost", "~/lost", "a/b/c", "my runs/lost", "a/"])
def test_a_missing_path_is_not_looked_for_on_the_hub(name):
    assert not is_set(name)
    readers = check_model_name, check_local_folder, lambda x: check_data_paths([x])
    for read in *readers, lambda x: read_corpus(x, CorpusConfig()):
        with pytest.raises(UserError, match="does not exist"):
            read(name)


@pytest.mark.parametrize("name", ["owner/name", "Some-One/model_0.5B"])
def test_owner_and_name_are_left_to_the_hub(name):
    check_model_name(name)
    check_local_folder(name)
    check_local_folder(f"{name}/llm.rl.pt")
    check_data_paths([name])
    assert is_set(name)
    assert is_set(f"{name}:en")


@pytest.mark.parametrize("base", ["runs", "runs/export", "runs/export/part", "runs/final.bin", "elsewhere"])
def test_a_run_does_not_start_from_what_it_will_replace(tmp_path, base):
    (tmp_path / "elsewhere").mkdir()
    if base == "elsewhere":  # an export is written through a link
        (tmp_path / "runs/export").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(UserError, match="would overwrite the model"):
        check_base_is_safe(base, "runs", "final.bin")
    check_base_is_safe(base, "runs/next", "final.bin")
