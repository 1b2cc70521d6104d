"""Paths are cut down to their last names, and all other text stays."""

import pytest

from tunebook.utils.sharing import shareable, without_paths


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{home}/base has no flow.pt", "base has no flow.pt"),
        ("cannot read '{home}/a/1.wav' (or ~/data/b, ../up/c)", "cannot read '1.wav' (or b, c)"),
        ("/home/ann/.cache/x is slow: 3 tokens/s", "x is slow: 3 tokens/s"),
        ("`tunebook cosyvoice3 evaluate --run '{home}/out'` does", "`tunebook cosyvoice3 evaluate --run FOLDER` does"),
    ],
)
def test_a_path_in_a_sentence(tmp_path, text, expected):
    (home := tmp_path / "Ann Lee/my work").mkdir(parents=True)
    assert without_paths(text.format(home=home)) == expected


@pytest.mark.parametrize(
    "text", ["org/model", "https://example.org/a/b", "and/or 1 / 2", "say /ba/, then /pa/.", "</s><|a|>", "/help"]
)
def test_other_text_stays(text):
    assert without_paths(text) == text


def test_a_whole_value_is_cut_even_if_its_folder_has_gone():
    settings = {"data": {"path": ("/gone/Ann Lee/clips", "org/set")}, "steps": 3}
    assert shareable(settings) == {"data": {"path": ["clips", "org/set"]}, "steps": 3}
