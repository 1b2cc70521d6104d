"""CosyVoice's rejected tokens, from its files to samples."""

import pytest
import torch

from tests.models.cosyvoice3.preference.corpus import built, data_of, pair_rows, targets, write_shard
from tunebook import cli
from tunebook.config.parse import parse_config
from tunebook.errors import UserError
from tunebook.models.cosyvoice3 import PRESETS
from tunebook.models.cosyvoice3.constants import DEMO
from tunebook.models.cosyvoice3.demo import demo_clips


def test_the_column_gives_pairs_and_bad_cells_cost_plain_training_nothing(tmp_path):
    rows = pair_rows(8)
    for row, cell in zip(rows, [None, [], [1, 6561], rows[3]["speech_token"]], strict=False):
        row["reject_speech_token"] = cell
    shard = write_shard(tmp_path / "dpo.parquet", rows)
    data = data_of(shard)
    columns = "speech_token", "reject_speech_token"
    assert targets(data) == {row["utt"]: [[*row[name], 6562] for name in columns] for row in rows[4:]}
    assert data.report["dropped"] == {"no_pair": ["u0"], "invalid_pair": ["u1", "u2", "u3"]}

    bare = write_shard(tmp_path / "bare.parquet", [{k: v for k, v in r.items() if "reject" not in k} for r in rows])
    assert data_of(shard, preset="full").fingerprint == data_of(bare, preset="full").fingerprint
    with pytest.raises(UserError, match=r"holds no pairs.*cosyvoice3 pairs"):
        data_of(bare)

    rows[7]["reject_speech_token"][-1] ^= 1
    assert data_of(write_shard(shard, rows)).fingerprint != data.fingerprint


def test_prepare_keeps_the_pairs_and_damage_to_them_is_named(tmp_path):
    shard, prepared = write_shard(tmp_path / "dpo.parquet", pair_rows(4)), tmp_path / "set"
    cli.main(["cosyvoice3", "prepare", "--model.path", DEMO, "--data.path", str(shard), "--output", str(prepared)])
    assert targets(data_of(prepared)) == targets(data_of(shard))
    (prepared / "pairs-1.arrow").write_bytes((prepared / "pairs-1.arrow").read_bytes()[:-9])
    with pytest.raises(UserError, match=r"damaged \(pairs-1.arrow"):
        data_of(prepared)


def test_a_source_that_gave_no_pair_may_stand_beside_one_that_did(tmp_path):
    rows = pair_rows(8)
    hard = write_shard(tmp_path / "hard.parquet", rows[:4])
    easy = write_shard(tmp_path / "easy.parquet", [r | {"reject_speech_token": r["speech_token"]} for r in rows[4:]])
    assert targets(data_of(hard, "--data.path", easy)) == targets(data_of(hard))
    with pytest.raises(UserError, match=r"easy.parquet has a pair, so --data.weights"):
        data_of(hard, "--data.path", easy, "--data.weights", 1, 1)


def test_a_kaldi_folder_takes_them_from_its_reject_sibling(tmp_path):
    for name, tokens in ("train", {"a": [1, 2, 3], "b": [4, 5]}), ("train_reject", {"b": [6]}):
        (tmp_path / name).mkdir()
        torch.save(tokens, tmp_path / name / "utt2speech_token.pt")
    clips = demo_clips()
    (tmp_path / "train/wav.scp").write_text(f"a {clips / 'synthetic-00.ogg'}\nb {clips / 'synthetic-01.ogg'}\n")
    (tmp_path / "train/text").write_text("a One.\nb Two.\n")
    assert targets(data_of(tmp_path / "train")) == {"b": [[4, 5, 6562], [6, 6562]]}


def test_both_readings_have_one_layout_in_every_epoch(tmp_path):
    rows = pair_rows()
    for row in rows:
        row["speech_token"] *= 20
        row["reject_speech_token"] *= 20
    rows[0]["reject_speech_token"] = [1]  # too short for the blocks
    shard = write_shard(tmp_path / "dpo.parquet", rows)

    def interleaved(probability):
        data = data_of(shard, "--model.interleave-probability", probability, "--model.mix-ratio", 1, 3)
        return {name: tuple(6564 in labels for labels in both) for name, both in built(data).items()}

    assert set(interleaved(0.5).values()) == {(False, False), (True, True)}
    assert interleaved(0.5) == interleaved(0.5)
    assert [name for name, both in interleaved(1).items() if both != (True, True)] == ["u0"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--dpo.beta 0.2", "--dpo.beta has no effect without --preset dpo"),
        ("--dpo.enabled", "--loss.normalize sample"),
        ("--preset dpo --dpo.beta 0", "--dpo.beta must be at least"),
        ("--preset dpo --dpo.supervised-weight -1", "--dpo.supervised-weight must be at least"),
        ("--preset dpo --model.train-module flow", "--dpo.enabled has no effect when the flow is trained"),
        ("--preset dpo --loss.label-smoothing 0.1", "--loss.label-smoothing has no effect"),
        ("--preset dpo --export.voice-name anna", "keeps the voices of its base"),
    ],
)
def test_settings_that_would_do_nothing_are_refused(flags, message):
    with pytest.raises(UserError, match=message):
        parse_config(PRESETS, ["--data.path", "x", *flags.split()])
