"""Seeded damage to sound files. Whatever the bytes, a reader must give a result or a message."""

import random
import re
import traceback
from pathlib import Path

from hypothesis import settings

from tunebook.errors import UserError

quick = settings(derandomize=True, deadline=None, max_examples=40)

MARKS = [*"\n\n\r\t ,;|:#\"'\\/[]{}-~\0\x1a\x85\xa0\u2028\ufeff你²", '""', "```", "//", "\n\n"]
NUMBERS = ["0", "-1", "0.5", "1e999", "nan", "NaN", "Infinity", "99999999999999999999", "9" * 400, "9" * 5000]
JSON = ["null", "true", '""', '"a"', "[]", "{}", "[[]]", '{"a": 1}', r'"\ud800"', r'"\u0000"', "[" * 2000, *NUMBERS]
YAML = ["&a ", "*a", "<<: ", "? ", "---\n", "=", "0x", "0x" + "f" * 4000, ".nan", "1:2", r'"\U99999999"', *JSON]
YAML += [f"!!{tag} " for tag in ("int", "float", "bool", "set", "map", "omap", "binary", "timestamp")]
WORDS = [bytes(4), b"\xff" * 4, b"\xff\xff\xff\x7f", b"\1\0\0\0", b"\0\0", b"\xff\xff"]
_VALUE = re.compile(rb'"[^"\n]*"|[\w.+-]+')


def damaged(sound, pieces, rng):
    """Cut, changed, mixed up or overwritten in a few places; now and then nothing but `pieces`."""
    pieces = [piece.encode() if isinstance(piece, str) else piece for piece in rng.choices(pieces, k=6)]
    if rng.random() < 0.1:
        return b"".join(pieces[: rng.randint(0, 6)])
    data = sound
    for piece in pieces[: rng.choice([1, 1, 1, 2, 3, 6])]:
        start = rng.randint(0, min(len(data), rng.choice([64, len(data), len(data)])))  # headers get more
        if rng.random() < 0.4 and (value := _VALUE.search(data, start)):
            (start, end), new = value.span(), piece
        else:
            new = rng.choice([b"", piece, piece, rng.randbytes(1), sound[rng.randrange(len(sound)) :][:20]])
            end = start + rng.choice([0, 0, 1, len(new), len(new), len(new), 8, len(data)])
        data = data[:start] + new + data[end:]
    return data


def assert_read_or_refused(read, folder, files, pieces, count=300, refusal=UserError):
    """Write `files`, a mapping of names to sound contents, and call `read` with one of them damaged at a time."""
    files = {folder / name: data.encode() if isinstance(data, str) else data for name, data in files.items()}
    for path, data in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    read()
    rng, crashes = random.Random(0), {}
    for path in rng.choices(list(files), k=count):
        path.write_bytes(data := damaged(files[path], pieces, rng))
        try:
            read()
        except refusal:
            pass
        except Exception as error:
            ours = [frame for frame in traceback.extract_tb(error.__traceback__) if "tunebook" in frame.filename]
            place = f"{Path(ours[-1].filename).name}:{ours[-1].lineno}" if ours else "the test"
            crashes.setdefault(f"{type(error).__name__} in {place}", f"{error!r:.150}, for {path.name}: {data!r:.300}")
        path.write_bytes(files[path])
    assert not crashes, "\n".join(f"{kind}: {example}" for kind, example in crashes.items())
