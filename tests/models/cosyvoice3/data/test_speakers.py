"""Speakers of the same name in several sources."""

import numpy as np
import pyarrow.parquet as pq
import pytest

from tunebook.config.parse import parse_config
from tunebook.errors import UserError
from tunebook.models.cosyvoice3 import PRESETS, load_data
from tunebook.models.cosyvoice3.config.presets import ExportConfig
from tunebook.models.cosyvoice3.data import store
from tunebook.models.cosyvoice3.export import voices as export_voices
from tunebook.models.cosyvoice3.modeling.tokenizer import load_tokenizer


@pytest.fixture
def sources(make_clips):
    roots = []
    for seed, (name, speakers) in enumerate({"news": ["1", "1", "ann"], "books": ["1", "1", "bob"]}.items()):
        clips = make_clips(name, count=0, seed=seed)
        for number, speaker in enumerate(speakers):
            clips.add(f"{name}{number}.wav", speaker=speaker)
        roots.append(clips.root)
    return roots


@pytest.fixture
def voices(model):
    def voices(path):
        flags = ["--data.path", str(path), "--data.validation-fraction", "0"]
        data = load_data(parse_config(PRESETS, flags), model)
        found = export_voices._choose_voices(data.train, ExportConfig(), resumed=None)
        assert set(data.report["speakers"]) == set(found)
        return found

    return voices


def test_each_source_has_its_own_speakers(sources, prepare, voices, model):
    output = prepare(*sources, "--parquet", "--data.speaker-template", "Speak as {speaker}.")
    found = voices(output)
    assert set(found) == {"news/1", "books/1", "ann", "bob"}
    for name, voice in found.items():
        assert f"Speak as {name}.<|endofprompt|>" in load_tokenizer(model).decode(voice.prompt)
    for name in "news", "books":
        vectors = store.map_table(output / "sources" / name / store.VECTORS)["speaker_vector"].to_pylist()
        np.testing.assert_allclose(found[f"{name}/1"].speaker, np.mean(vectors[:2], 0), atol=1e-6)
    shards = (output / "parquet/data.list").read_text().splitlines()
    assert {name for shard in shards for name in pq.read_table(shard)["spk"].to_pylist()} == set(found)


def test_sources_can_share_their_speakers(sources, prepare, voices, load):
    assert set(voices(prepare(*sources, "--data.shared-speakers"))) == {"1", "ann", "bob"}
    with pytest.raises(UserError, match="no effect with one source"):
        load(sources[0], shared_speakers=True)
