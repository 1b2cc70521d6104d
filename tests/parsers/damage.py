"""Seeded damage to sound files. A reader must give a message, or a result that the damaged bytes justify.

TUNEBOOK_FUZZ_CASES caps the number of cases in each check.
"""

import os
import random
import re
import traceback
from pathlib import Path

from hypothesis import settings

from tunebook.errors import UserError

MAX_CASES = int(os.environ.get("TUNEBOOK_FUZZ_CASES") or 300)
quick = settings(derandomize=True, deadline=None, max_examples=min(40, MAX_CASES))

MARKS = [*"\n\n\r\t ,;|:#\"'\\/[]{}-~\0\x1a\x85\xa0\u2028\ufeff你²", '""', "```", "//", "\n\n"]
NUMBERS = ["0", "-1", "0.5", "1e999", "nan", "NaN", "Infinity", "99999999999999999999", "9" * 400, "9" * 5000]
JSON = ["null", "true", '""', '"a"', "[]", "{}", "[[]]", '{"a": 1}', r'"\ud800"', r'"\u0000"', "[" * 2000, *NUMBERS]
YAML = ["&a ", "*a", "<<: ", "? ", "---\n", "=", "0x", "0x" + "f" * 4000, ".nan", "1:2", r'"\U99999999"', *JSON]
YAML += [f"!!{tag} " for tag in ("int", "float", "bool", "set", "map", "omap", "binary", "timestamp")]
WORDS = [bytes(4), b"\xff" * 4, b"\xff\xff\xff\x7f", b"\1\0\0\0", b"\0\0", b"\xff\xff"]
_VALUE = re.compile(rb'"[^"\n]*"|[\w.+-]+')


def damaged(sound, pieces, rng):
    """Cut, change or overwrite the bytes in a few places. Now and then, return nothing but `pieces`."""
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


def assert_read_or_refused(read, folder, files, pieces, count=300, refusal=UserError, verify=None):
    """Write `files`, a mapping of names to sound contents, and call `read` with one of them damaged at a time.

    `verify(result, data)` asserts that a result is right for the damaged bytes. Without it only crashes are found.
    """
    files = {folder / name: data.encode() if isinstance(data, str) else data for name, data in files.items()}
    for path, data in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    read()
    rng = random.Random(0)
    cases = [(path, damaged(files[path], pieces, rng)) for path in rng.choices(list(files), k=count)]
    _run_cases(read, cases, refusal, verify)


def assert_damage_stays_in_its_row(read, path, header, rows, pieces, count=100):
    """Damage one row of a file at a time. `read` gives a value for each row that it keeps.

    The other rows must come back unchanged and in order. Only the one above may be lost, as the start of a wrapped row.
    Most damaged files must be read, so that a reader cannot pass by refusing.
    """
    lines = [line.encode() for line in (*header, *rows)]
    path.write_bytes(b"\n".join(lines))
    sound, rng, places = read(), random.Random(0), {}
    assert len(set(sound)) == len(sound) == len(rows)
    while len(places) < min(count, MAX_CASES):
        row = rng.randrange(1, len(rows))  # the first row can decide what the columns are
        at = len(header) + row
        places[b"\n".join([*lines[:at], damaged(lines[at], pieces, rng), *lines[at + 1 :]])] = row

    def verify(found, data):
        row = places[data]
        before, after = sound[: row - 1], sound[row + 1 :]
        assert (found[: len(before)], found[len(found) - len(after) :]) == (before, after)
        assert len(found) <= len(header) + data.count(b"\n") + data.count(b"\r") + 1

    assert 2 * _run_cases(read, [(path, data) for data in places], UserError, verify) > len(places)


def _run_cases(read, cases, refusal, verify):
    """Read each damaged file, and fail with an example of each kind of fault. Return how many were not refused."""
    faults, accepted = {}, 0
    for path, data in cases[:MAX_CASES]:
        sound = path.read_bytes()
        path.write_bytes(data)
        try:
            result = read()
            accepted += 1
            if verify:
                verify(result, data)
        except refusal:
            pass
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            frame = next((frame for frame in reversed(frames) if "/src/tunebook/" in frame.filename), frames[-1])
            place = f"{type(error).__name__} in {Path(frame.filename).name}:{frame.lineno}"
            faults.setdefault(place, f"{error!r:.300}, for {path.name}: {data!r:.600}")
        path.write_bytes(sound)
    assert not faults, "\n".join(f"{kind}: {example}" for kind, example in faults.items())
    return accepted
