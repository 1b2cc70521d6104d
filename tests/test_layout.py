"""The rules that keep the tree readable."""

import ast
import functools
import graphlib
import importlib
import re
import tomllib
from importlib.util import resolve_name

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.ranks import ROOT
from tunebook.cli import RECIPES
from tunebook.device.versions import LOWEST

PACKAGE = ROOT / "src/tunebook"
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}
LAYERS = {"config": 1, "data": 2, "device": 2, "audio": 3, "text": 3, "report": 4, "web": 5, "training": 5, "models": 6}
LAYERS |= dict.fromkeys(["cli", "commands", "__main__"], 7)


def imported_modules(source):
    """Those inside functions and under TYPE_CHECKING too, as they can hide a circle."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


@functools.cache
def imports():
    return {
        (name, other)
        for name, path in MODULES.items()
        for other in imported_modules(path.read_text())
        if other in MODULES
    }


def find_circle(pairs, depth):
    """Among the files and folders at this depth, each folder counting as one. None if there is none."""
    graph = graphlib.TopologicalSorter()
    for pair in pairs:
        first, second = (name.split(".")[:depth] for name in pair)
        shared = min(len(first), len(second))
        if first[:shared] != second[:shared] or first + second == ".".join(pair).split("."):
            graph.add(".".join(first), ".".join(second))
    try:
        graph.prepare()
    except graphlib.CycleError as error:
        return " <- ".join(error.args[1])


def part_of(name, depth=1):
    return "".join(name.split(".")[depth : depth + 1])


@pytest.mark.parametrize("depth", range(2, 6))
def test_no_files_or_folders_import_each_other(depth):
    assert find_circle(imports(), depth) is None


def test_a_circle_is_found_between_files_and_between_folders():
    assert find_circle({("t.a.x", "t.a.y"), ("t.a.y", "t.a.x")}, 3)
    folders = {("t.a.x", "t.b.x"), ("t.b.y", "t.a.y")}
    assert find_circle(folders, 2)
    assert not find_circle(folders, 3)
    assert list(imported_modules("def f():\n from tunebook.data import sampler")) == ["tunebook.data.sampler"]


def test_imports_point_one_way():
    pairs = {(part_of(name), part_of(other)) for name, other in imports()}
    assert ("models", "training") in pairs
    assert [pair for pair in pairs if LAYERS.get(pair[0], 0) < LAYERS.get(pair[1], 0)] == []


def test_shared_code_names_no_model_and_none_of_its_files():
    shared = [path for name, path in MODULES.items() if part_of(name) not in ("models", "cli")]
    names = [re.match("[a-z]+", recipe)[0] for recipe in RECIPES]
    files = [r"\b(llm|flow|hift|voices|spk2info)\.pt", r"reference\.safetensors", r"\.nfv1", r"expert_load\.json"]
    assert [path.name for path in shared if re.search("|".join(names + files), path.read_text(), re.IGNORECASE)] == []


def test_a_model_imports_no_other():
    pairs = {(part_of(name, 2), part_of(other, 2)) for name, other in imports() if part_of(name) == "models"}
    assert {pair for pair in pairs if pair[1] in RECIPES} == {(recipe, recipe) for recipe in RECIPES}


@pytest.mark.parametrize("package", ["tunebook.training", *(f"tunebook.models.{recipe}" for recipe in RECIPES)])
def test_editors_and_mypy_see_what_a_package_exports_lazily(package):
    nodes = list(ast.walk(ast.parse(MODULES[package].read_text())))
    [table] = (ast.literal_eval(node) for node in nodes if isinstance(node, ast.Dict))
    [block] = (node for node in nodes if isinstance(node, ast.If))
    declared = {alias.asname: node.module for node in block.body for alias in node.names}
    assert declared == {name: resolve_name(f".{module}", package) for name, module in table.items()}
    assert all(hasattr(importlib.import_module(package), name) for name in declared)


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
        ("requirements-lowest.txt", project["dependencies"]),
        ("requirements-dev.txt", project["optional-dependencies"]["dev"]),
        ("requirements-serve.txt", project["optional-dependencies"]["serve"]),
        ("requirements-float8.txt", project["optional-dependencies"]["float8"]),
    ):
        pins = dict(re.findall(r"^([\w-]+)==(\S+)", (ROOT / file).read_text(), re.MULTILINE))
        wanted = {requirement.name: requirement.specifier for requirement in map(Requirement, ranges)}
        assert pins.keys() == wanted.keys()
        assert all(pins[name] in specifier for name, specifier in wanted.items())


def test_the_lowest_versions_are_those_that_are_allowed_and_not_refused():
    needs = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    floors = {need.name: Version(part.version) for need in needs for part in need.specifier if part.operator == ">="}
    pins = re.findall(r"^([\w-]+)==(\S+)", (ROOT / "requirements-lowest.txt").read_text(), re.MULTILINE)
    assert {name: Version(version) for name, version in pins} == floors
    assert {name: Version(version) for name, version in LOWEST.items()}.items() <= floors.items()
