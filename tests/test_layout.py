"""The rules that keep the tree readable."""

import ast
import re
import tomllib

from packaging.requirements import Requirement

from tests.ranks import ROOT

PACKAGE = ROOT / "src/tunebook"
LAYERS = {"config": 1, "data": 2, "device": 2, "audio": 3, "text": 3, "report": 4, "training": 4, "models": 5}
LAYERS |= dict.fromkeys(["cli", "launch", "doctor", "__main__"], 6)


def part_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (f"{prefix}{alias.name}".split(".") for alias in node.names)
            yield from (name[1] for name in names if name[0] == "tunebook" and len(name) > 1)


def test_imports_point_one_way():
    pairs = {(part_of(path), other) for path in PACKAGE.rglob("*.py") for other in imported_parts(path)}
    assert ("models", "training") in pairs
    assert [pair for pair in pairs if LAYERS.get(pair[0], 0) < LAYERS.get(pair[1], 0)] == []


def test_shared_code_names_no_model():
    shared = [path for path in PACKAGE.rglob("*.py") if part_of(path) not in ("models", "cli")]
    assert [path.name for path in shared if re.search("cosyvoice", path.read_text(), re.IGNORECASE)] == []


def test_every_dependency_has_a_pin_inside_its_range():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for file, ranges in (
        ("requirements.txt", project["dependencies"]),
        ("requirements-dev.txt", project["optional-dependencies"]["dev"]),
        ("requirements-float8.txt", project["optional-dependencies"]["float8"]),
    ):
        pins = dict(re.findall(r"^([\w-]+)==(\S+)", (ROOT / file).read_text(), re.MULTILINE))
        wanted = {requirement.name: requirement.specifier for requirement in map(Requirement, ranges)}
        assert pins.keys() == wanted.keys()
        assert all(pins[name] in specifier for name, specifier in wanted.items())
