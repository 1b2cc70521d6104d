"""An article into one file: paragraphs, pauses, drawing again, and the printed text."""

import re
import textwrap

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.models.cosyvoice3.inference.test_command import synthesize
from tunebook import cli
from tunebook.models.cosyvoice3 import Sampling
from tunebook.models.cosyvoice3.constants import DEMO
from tunebook.models.cosyvoice3.inference import decoding, narration
from tunebook.models.cosyvoice3.inference.segmentation import paragraphs, segments
from tunebook.models.cosyvoice3.inference.text_file import read_article

PROSE = [
    "The ferry left the harbour at noon, and Mr. Lee stood at the rail until the town was gone. He did not wave to us.",
    '"Is it far?"',
    "Nobody on board could tell him how far it was, for nobody there had ever made the crossing. So he went below.",
]
CHINESE = ["他来了，又走了。" * 9, "“远吗？”", "没有人知道。"]


@pytest.mark.parametrize(
    "typed",
    [
        "\n\n".join(["The ferry", *PROSE]),
        "\r\n".join(["The ferry", *PROSE]),
        "The ferry\n \n\n* * *\n\n" + "\n\t".join(PROSE) + "\n\n",
        "\n\n".join(textwrap.fill(part, 72) for part in ["The ferry", *PROSE]),
        "\n".join(textwrap.fill(part, 72) for part in ["The ferry", *PROSE]),
    ],
)
def test_paragraphs_are_the_same_however_the_lines_are_broken(typed):
    assert [part.strip() for part in paragraphs(typed)] == ["The ferry.", *PROSE]
    assert paragraphs(typed, clean=False) == [typed]


def test_paragraphs_in_chinese_in_wrapped_prose_and_behind_an_instruction():
    assert [part.strip() for part in paragraphs("第一章\n\n　　" + "\n　　".join(CHINESE))] == ["第一章。", *CHINESE]
    wrapped = textwrap.fill(f"{PROSE[0]} {PROSE[2]} {PROSE[2]}", 91)
    assert "gone.\nHe" in wrapped and len(paragraphs(wrapped)) == 1
    assert paragraphs("Be sad.<|endofprompt|>Go.\n\nNow.") == [
        "Be sad.<|endofprompt|>Go. ",
        "Be sad.<|endofprompt|>Now.",
    ]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["a", "Word ", "long " * 12, "好", ".", "。", ",", "\n", "\n\n", " "])).map("".join))
def test_paragraphs_lose_no_word_and_repeat_none(text):
    spoken = "".join(segment for paragraph in paragraphs(text) for segment in segments(paragraph, len))
    assert re.findall(r"\w", spoken) == re.findall(r"\w", text)


def test_an_article_is_its_paragraphs_with_silence_between(demo, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(narration, "DRAWS", 1)  # as in `speak`
    (tmp_path / "a.txt").write_text("Ferry\n\nIt left, and\nwe stayed.\n\n* * *\n\nSo.\n", encoding="utf-16")
    flags = "--text-file", tmp_path / "a.txt", "--output", tmp_path / "a.flac"
    synthesize(*flags, "--pause", 0.5, "--speed", 2, "--batch-size", 2, "--print-text")
    texts = ["Ferry.", "It left, and we stayed.", "So."]
    printed = capsys.readouterr()
    assert "\n\n".join(texts) in printed.out and "3/3" in printed.err
    first, *rest = demo.speak(texts, demo.voice(), speed=2, sampling=Sampling(max_ratio=3))
    expected = np.concatenate([first.wave, *(np.pad(speech.wave, (6000, 0)) for speech in rest)])
    with soundfile.SoundFile(tmp_path / "a.flac") as sound:
        assert sound.genre == "Synthetic speech" and sound.read() == pytest.approx(expected, abs=5e-3)
    first.save(str(tmp_path / "first.ogg"))
    with soundfile.SoundFile(tmp_path / "first.ogg") as sound:
        assert sound.genre == "Synthetic speech" and sound.frames == len(first.wave)


MARKDOWN = """---
title: Unspoken
---
# The *ferry*
It left [at noon](https://example.org/a_b),
Mr. **Lee** & `I` <a href="x">say</a>.[^1] <!-- a

note -->

![A picture](ferry.png)

- One [breath] item
- <strong>Two</strong><br>items &amp; 2 \\* 3

```python
unspoken()
```

| Port |
|---|
| Oslo |

> So.

    He went below.

[^1]: Twice.
"""


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_markdown_is_read_as_its_page_shows_it(tmp_path, capsys, encoding, newline):
    for name in "a.MD", "a.txt":
        (tmp_path / name).write_text(MARKDOWN, encoding, newline=newline)
    assert [part.strip() for part in paragraphs(read_article(tmp_path / "a.MD").text)] == [
        *("The ferry.", "It left at noon, Mr. Lee & I say.", "One [breath] item."),
        *("<strong>Two</strong> items & 2 * 3.", "Port.", "Oslo.", "So.", "He went below.", "Twice."),
    ]
    assert "1 block(s) of code are not read out" in capsys.readouterr().err
    (tmp_path / "deep.md").write_text("> " * 30 + "If a<b and c>d.")
    assert read_article(tmp_path / "deep.md").text == "If a<b and c>d."
    assert read_article(tmp_path / "a.txt").text.split() == MARKDOWN.split()


@pytest.fixture
def draws(monkeypatch):
    """Scripts the LM: each draw is a number of tokens, and stops by itself unless the number is negative."""
    script, seeds = [], []

    def steps(decoder, requests, sampling):
        for row, request in enumerate(requests):
            seeds.append(tuple(request.seed))
            count = script.pop(0)
            yield from ((row, token) for token in [7] * abs(count) + [6562] * (count >= 0))

    monkeypatch.setattr(decoding, "steps", steps)
    yield script
    assert not script and len(set(seeds)) == len(seeds)


def test_what_is_cut_off_or_empty_is_drawn_again_and_named_with_its_time_if_it_still_fails(draws, tmp_path, capsys):
    draws += [-9, 0, 25, -10, -9, -9, 5, 0, 0, 0]
    text = "One.\n\nTwo.\n\nThree.\n\nFour."
    synthesize("--text", text, "--output", tmp_path / "a.wav", "--pause", 2, "--batch-size", 1)
    assert soundfile.info(tmp_path / "a.wav").duration == pytest.approx((25 + 10 + 5) / 25 + 2 * 2)
    warnings = re.findall(r"warning: --text: at (.*?), as the model", capsys.readouterr().err)
    assert warnings == ["0:00:03, 'Two.' was cut off", "0:00:05, 'Four.' yields no speech"]


def test_a_streamed_article_has_its_pauses_and_is_drawn_once(draws, tmp_path, capsys):
    draws += [25, -60]
    (tmp_path / "a.txt").write_text("One.\nTwo.")
    synthesize("--text-file", tmp_path / "a.txt", "--output", tmp_path / "a.wav", "--pause", 2, "--stream")
    assert soundfile.info(tmp_path / "a.wav").duration == pytest.approx((25 + 60) / 25 + 2)
    assert "a.txt: at 0:00:03, 'Two.' was cut off" in capsys.readouterr().err


def test_the_text_is_printed_without_speaking(draws, tmp_path, capsys):
    (tmp_path / "a.txt").write_text("The \x1b[1mferry\n\n" + textwrap.fill(" ".join(PROSE * 2)))
    synthesize_flags = ["cosyvoice3", "synthesize", "--model.path", DEMO, "--text-file", str(tmp_path / "a.txt")]
    cli.main([*synthesize_flags, "--print-text"])
    title, gap, *lines = capsys.readouterr().out.strip().split("\n")
    assert (title, gap) == ("The ferry.", "") and len(lines) > 1 and " ".join(lines) == " ".join(PROSE * 2)
    assert [path.name for path in tmp_path.iterdir()] == ["a.txt"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--text-file a.csv --output a.wav", "a.csv is a table"),
        ("--text-file a.html --output a.wav", "save it as a .txt file"),
        ("--text-file a.txt --output a.m4b", "must be a file whose name ends"),
        ("--text-file a.txt --output a.csv", "must be a folder, or a file"),
        ("--text-file big.txt --output a.wav", "the limit for such a file is 4 MB"),
        ("--text-file empty.txt --output a.wav", "empty.txt has nothing to say"),
        ("--text-file a.txt --print-text", "--sampling.max-ratio has no effect without --output"),
        ("--text-file a.txt --output a.wav --no-clean --pause 1", "--pause has no effect"),
    ],
)
def test_mistakes(flags, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, text in {
        "a.csv": "Hi",
        "a.html": "Hi",
        "a.txt": "Hi",
        "big.txt": "a" * (5 << 20),
        "empty.txt": "",
    }.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(SystemExit, match="2"):
        synthesize(*flags.split())
    assert message in capsys.readouterr().err and not (tmp_path / "a.wav").exists()
