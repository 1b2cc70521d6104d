import random

import pytest

from tests.text.helpers import tok1_bytes
from tunebook.errors import UserError
from tunebook.text import tok1

SOUND = tok1_bytes([[2, 5, 3], [2, 6, 7, 3]], 10, 4)


@pytest.mark.parametrize("seed", range(5))
def test_it_agrees_with_the_description(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(tok1, "_BLOCK", 1001)
    rng = random.Random(seed)
    samples = [rng.choices(range(128_000), k=rng.randint(0, 20)) for _ in range([0, 1, 256, 700, 1025][seed])]
    (path := tmp_path / "a.tok1").write_bytes(
        tok1.header(128_000, 20, len(samples)) + b"".join(map(tok1.pack, samples))
    )
    assert path.read_bytes() == tok1_bytes(samples, 128_000, 20)
    assert tok1.Reader(path).lengths.tolist() == list(map(len, samples))
    monkeypatch.delattr(tok1.Reader, "_scan")  # the index is made once
    file = tok1.Reader(path)
    assert [file[n].tolist() for n in range(len(file))] == samples
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        *((SOUND[:size], "is truncated") for size in range(len(SOUND))),
        (SOUND[:14] + bytes(4) + SOUND[18:], "writer was interrupted"),
        (b"PK\3\4" + SOUND, "not a TOK1 file"),
        (b"TOK1\2" + SOUND[5:], "version 2"),
        (SOUND + b"x", "1 bytes follow"),
        (tok1_bytes([[2, 3], [2, 10]], 10, 4), "sample 2 holds the id 10"),
        (tok1_bytes([[2, 3], [1] * 5], 10, 4), "sample 2 is longer"),
    ],
    ids=lambda value: value if isinstance(value, str) else len(value),
)
def test_a_faulty_file_is_named_for_what_it_is(tmp_path, data, message):
    (path := tmp_path / "a.tok1").write_bytes(data)
    with pytest.raises(UserError, match=f"a.tok1.*{message}"):
        tok1.Reader(path)
