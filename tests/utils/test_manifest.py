import json
import math
from dataclasses import dataclass, field

import pytest

from tunebook.errors import UserError
from tunebook.utils.manifest import read_manifest


@dataclass(frozen=True)
class Stored:
    name: str
    scores: dict[int, float]
    notes: list[str] = field(default_factory=list)


def test_reads_what_json_dumps_wrote(tmp_path):
    path = tmp_path / "stored.json"
    path.write_text(json.dumps({"format": 1, "name": "caf\udce9", "scores": {3: math.inf}, "later": True}))
    assert read_manifest(path, Stored, version=1) == Stored("caf\udce9", {3: math.inf})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "is missing. Make it again."),
        ('{"format": 1, "na', r"is damaged \(Unterminated.*Make it again"),
        ("[]", "it has no format"),
        ('{"format": 2}', "has format 2, but this tunebook reads format 1"),
        ('{"format": 1, "name": "a", "scores": {"3": "x"}}', r"is damaged \(scores.3: .*Make it again"),
    ],
)
def test_names_the_file_and_the_fault(tmp_path, text, message):
    path = tmp_path / "stored.json"
    if text is not None:
        path.write_text(text)
    with pytest.raises(UserError, match=f"stored.json.*{message}"):
        read_manifest(path, Stored, version=1, advice="Make it again.")
