"""What the docs point to, name and quote is there."""

import ast
import importlib
import re

import pytest

from scripts import write_settings_reference as generator
from tests.docs.manual import PAGES, code_spans, name_of, tokens
from tests.ranks import ROOT
from tunebook import cli

each_page = pytest.mark.parametrize("page", PAGES, ids=name_of)


def anchors(page):
    """As GitHub makes them."""
    parts = tokens(page.read_text())
    titles = (parts[at + 1].content for at, token in enumerate(parts) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    targets = (token.attrs.get("href") or token.attrs.get("src") for token in tokens(page.read_text()))
    return [target for target in targets if target and "://" not in target]


def resolves(target, page):
    name, _, anchor = target.partition("#")
    path = page.parent / name if name else page
    return path.exists() and (not anchor or anchor in anchors(path))


def rows(page, first_heading):
    """The cells of each table whose header starts so."""
    tables = re.findall(rf"^\| {first_heading} \|.*\n.*\n((?:\|.*\n)+)", (ROOT / page).read_text(), re.MULTILINE)
    return [line.strip("| ").split(" | ") for table in tables for line in table.splitlines()]


@each_page
def test_links_and_anchors_resolve(page):
    assert [target for target in links(page) if not resolves(target, page)] == []


def test_the_readme_leads_to_every_page():
    linked = {ROOT / target.partition("#")[0] for target in links(ROOT / "README.md")}
    assert set(PAGES[1:]) - linked == set()


def test_messages_and_comments_point_to_pages_that_exist():
    folders = "src", "recipes", "scripts", "benchmarks", "accelerate_configs"
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.suffix not in (".pyc", ".md")]
    texts = (path.read_text(errors="replace") for path in (*paths, *ROOT.glob("*.txt")) if path.is_file())
    pointers = {found for text in texts for found in re.findall(r"\b(?:docs|recipes/\w+)/[\w-]+\.md(?:#[\w-]+)?", text)}
    assert "docs/benchmarks.md" in pointers
    assert [pointer for pointer in pointers if not resolves(pointer, ROOT / "README.md")] == []


@each_page
def test_the_files_and_commands_that_a_page_names_exist(page):
    spans = [span for span in code_spans(page) if not re.search("NAME|RECIPE", span)]
    ours = r"(?<![\w/])(?:src|tests|scripts|recipes|benchmarks|ds_configs|accelerate_configs)/[\w./]+"
    assert [path for span in spans for path in re.findall(ours, span) if not (ROOT / path).exists()] == []
    verbs = {f"{recipe} {verb}" for recipe, own in cli.RECIPES.items() for verb in (*own, "train", "copy")}
    named = (match[1] for span in spans if (match := re.fullmatch(r"tunebook (\w+(?: \w+)?)", span)))
    assert set(named) - verbs - set(cli.COMMANDS) == set()


def test_the_settings_reference_is_current():
    is_current = generator.PAGE.read_text() == generator.reference()
    assert is_current, "run python scripts/write_settings_reference.py"


def test_the_settings_reference_has_each_flag_that_help_shows(capsys):
    text = generator.PAGE.read_text()
    for recipe, verbs in cli.RECIPES.items():
        for verb in verbs:
            with pytest.raises(SystemExit):
                cli.main([recipe, verb, "--help"])
            shown = set(re.findall(r"--[a-z][\w.-]*\w", capsys.readouterr().out)) - {"--help"}
            shown = {name.replace("_", "-") for name in shown if not re.search(r"[-.]no-", name)}
            assert shown
            assert {name for name in shown if not re.search(rf"`{name}[ `]", text)} == set()


@each_page
def test_the_flags_that_a_page_names_exist(page):
    known = set(re.findall(r"^\| `(--[\w.-]+)", generator.PAGE.read_text(), re.MULTILINE))
    named = {name for span in code_spans(page) for name in re.findall(r"--[a-z]+\.[\w-]+", span)}
    assert {name.replace(".no-", ".").replace("_", "-") for name in named} - known == set()


def test_troubleshooting_quotes_what_the_code_prints():
    trees = (ast.parse(path.read_text()) for path in (ROOT / "src").rglob("*.py"))
    nodes = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    strings = "\n".join(node.value for node in nodes if isinstance(node.value, str))
    quotes = [quote for row in rows("docs/troubleshooting.md", "Message") for quote in re.findall("`(.*?)`", row[0])]
    assert len(quotes) > 20
    assert [quote for quote in quotes if not all(part.strip() in strings for part in quote.split("…"))] == []


def test_the_public_names_exist():
    listed = {row[0].strip("`"): re.findall(r"`(\w+)`", row[1]) for row in rows("docs/development.md", "Module")}
    assert "start_run" in listed["tunebook.training"]
    for module, names in listed.items():
        assert [name for name in names if not hasattr(importlib.import_module(module), name)] == []
