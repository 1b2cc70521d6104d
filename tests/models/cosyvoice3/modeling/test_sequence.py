import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tunebook.data.packing import IGNORE
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.modeling.sequence import Layout, prompt_and_text

MARK = "<|endofprompt|>"
ids = st.integers(0, 99)


def test_both_layouts_worked_out_by_hand():
    layout, _ = Layout(100, (2, 3)), IGNORE
    start, end, task, fill = 100, 101, 102, 103
    whole = layout.build([9], [1, 2, 3], [11, 12, 13, 14, 15])
    assert whole["input_ids"].tolist() == [start, 9, 1, 2, 3, task, 11, 12, 13, 14, 15]
    assert whole["labels"].tolist() == [_, _, _, _, _, 11, 12, 13, 14, 15, end]
    mixed = layout.build([9], [1, 2, 3], [11, 12, 13, 14, 15], interleave=True)
    assert mixed["input_ids"].tolist() == [start, 9, 1, 2, 11, 12, 13, 3, task, 14, 15]
    assert mixed["labels"].tolist() == [_, _, _, 11, 12, 13, fill, _, 14, 15, end]
    assert mixed["is_speech"].tolist() == [1, 0, 0, 0, 1, 1, 1, 0, 1, 1, 1]


@settings(derandomize=True, deadline=None)
@given(st.lists(ids, max_size=8), st.lists(ids, max_size=23), st.lists(ids, min_size=1, max_size=90), st.booleans())
def test_every_token_is_read_once_and_every_speech_token_predicted_once(instruct, text, speech, interleave):
    layout = Layout(100)
    inputs, is_speech, labels = layout.build(instruct, text, speech, interleave).values()
    assert inputs[~is_speech].tolist() == instruct + text
    assert inputs[is_speech & (inputs < 100)].tolist() == speech
    assert labels[(labels >= 0) & (labels != layout.fill)].tolist() == [*speech, layout.end]
    assert (labels[: 1 + len(instruct)] == IGNORE).all()
    assert (labels == layout.fill).sum() == (len(text) // 5 if interleave and len(speech) > 3 * len(text) else 0)


@pytest.mark.parametrize(
    ("text", "instruct", "prompt"),
    [
        ("Hello.", None, "You are a helpful assistant."),
        ("Hello.", "Whisper.", "Whisper."),
        ("Hello.", f"Whisper.{MARK}", "Whisper."),
        (f"Whisper.{MARK}Hello.", None, "Whisper."),
        (f"Whisper.{MARK}Hello.", f"Whisper.{MARK}", "Whisper."),
        (f"{MARK}Hello.", "Whisper.", "Whisper."),
    ],
)
def test_the_marker_ends_up_once_after_the_instruction(text, instruct, prompt):
    assert prompt_and_text(text, instruct) == (prompt + MARK, "Hello.")


@pytest.mark.parametrize(("text", "instruct"), [(f"A{MARK}B{MARK}C", None), ("C", f"A{MARK}B"), (f"A{MARK}C", "B")])
def test_an_ambiguous_marker_is_refused(text, instruct):
    with pytest.raises(UserError):
        prompt_and_text(text, instruct)
