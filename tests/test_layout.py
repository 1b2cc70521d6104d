"""The rules that keep the tree readable."""

import ast
import re
import tomllib

import pytest
from packaging.requirements import Requirement

from tests.ranks import ROOT
from tunebook.cli import RECIPES

PACKAGE = ROOT / "src/tunebook"
LAYERS = {"config": 1, "data": 2, "device": 2, "audio": 3, "text": 3, "report": 4, "training": 4, "models": 5}
LAYERS |= dict.fromkeys(["cli", "launch", "doctor", "__main__"], 6)


def part_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def imported_parts(path, depth=1):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (f"{prefix}{alias.name}".split(".") for alias in node.names)
            yield from (name[depth] for name in names if name[0] == "tunebook" and len(name) > depth)


def test_imports_point_one_way():
    pairs = {(part_of(path), other) for path in PACKAGE.rglob("*.py") for other in imported_parts(path)}
    assert ("models", "training") in pairs
    assert [pair for pair in pairs if LAYERS.get(pair[0], 0) < LAYERS.get(pair[1], 0)] == []


def test_shared_code_names_no_model():
    shared = [path for path in PACKAGE.rglob("*.py") if part_of(path) not in ("models", "cli")]
    names = "|".join(re.match("[a-z]+", recipe)[0] for recipe in RECIPES)
    assert [path.name for path in shared if re.search(names, path.read_text(), re.IGNORECASE)] == []


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_model_imports_no_other(recipe):
    found = {part for path in (PACKAGE / "models" / recipe).glob("*.py") for part in imported_parts(path, 2)}
    assert found & RECIPES.keys() == {recipe}


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_recipe_has_the_same_files_and_its_script_shows_the_same_steps_on_one_screen(recipe):
    folder = ROOT / "recipes" / recipe
    assert {path.name for path in folder.glob("*.*")} == {"train.py", "accelerate.yaml", "ds_config.json", "README.md"}
    script = (folder / "train.py").read_text()
    steps = "parse_config", "start_run", "load_data", "load_model", "adapt_model", "add_lora", "RecipeTrainer", "fit"
    assert re.search(r"\(.*".join([*steps, "export_checkpoint"]), script, re.DOTALL)
    assert script.count("\n") <= 45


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
