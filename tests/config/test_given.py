"""Which settings count as given by the user."""

import dataclasses
import pickle
from types import SimpleNamespace

import pytest

from tunebook.config.parse import dump_config, parse_config, read_saved
from tunebook.models.cosyvoice3.config.presets import PRESETS, CosyVoice3Config

CLIPPING, LIMIT = "training.max_grad_norm", "data.max_seconds"


def parse(*flags):
    return parse_config(PRESETS, ["--data.path", "clips", *map(str, flags)])


def test_flags_files_and_python_give_a_setting_but_a_preset_does_not(tmp_path):
    plain = parse()
    assert (plain.training.max_grad_norm, plain.given(CLIPPING)) == (5, False)
    (file := tmp_path / "mine.yaml").write_text("training: {max_grad_norm: 5}")
    for typed in parse("--training.max-grad-norm", 5), parse("--config", file):
        assert (typed, dump_config(typed)) == (plain, dump_config(plain))
        copy = pickle.loads(pickle.dumps(dataclasses.replace(typed.training, seed=1)))
        assert [copy.given(name) for name in ("max_grad_norm", "seed", "epochs")] == [True, True, False]
    assert dataclasses.replace(plain.training, max_grad_norm=1.0).given("max_grad_norm")


@pytest.mark.parametrize("flags", [(), ("--data.max-seconds", 30)])
def test_a_saved_config_gives_what_its_run_was_given(tmp_path, flags):
    (file := tmp_path / "config.yaml").write_text(dump_config(parse(*flags)))
    for again in parse("--config", file), read_saved(CosyVoice3Config(), file):
        assert again.given(LIMIT) == bool(flags)
        assert not again.given("data.min_seconds")


def test_the_help_has_no_flag_for_it(capsys):
    with pytest.raises(SystemExit):
        parse("--help")
    assert ".origin" not in capsys.readouterr().out


def test_a_typed_default_wins_over_what_a_set_was_prepared_with(tmp_path):
    from tunebook.models.cosyvoice3.data.sources import settings_for

    found = SimpleNamespace(root=tmp_path, manifest={"settings": {"max_seconds": 3, "instruct": "Read."}})
    assert settings_for(parse().data, found).max_seconds == 3
    typed = settings_for(parse("--data.max-seconds", 30, "--data.instruct", "None").data, found)
    assert (typed.max_seconds, typed.instruct) == (30, None)
