"""The README, docs/ and the recipes' READMEs, parsed."""

import functools
import re
from dataclasses import dataclass

from markdown_it import MarkdownIt

from tests.ranks import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("recipes/*/README.md")), *sorted(ROOT.glob("docs/*.md"))]

_PROGRAM = re.compile(
    r"(\w+=\S* )*(time |\S*bin/)?(tunebook|accelerate|python3?|pip|pytest|torchrun|deepspeed|sbatch|srun|source|bash"
    r"|docker|sudo|(\./)?(scripts|\.ci)/\S+) \S"
)
# A command's bare name, a usage line, or a message with a gap in it.
_NO_COMMAND = re.compile(r"tunebook \w+( \w+)?|accelerate (config|launch( --config_file)?)|.*(\[options]|…).*")
_MARK = re.compile(r"# needs (.*)")


@dataclass(frozen=True)
class Command:
    page: str
    text: str
    """A line of shell, or with `is_python` a page's examples."""
    needs: str | None = None
    is_python: bool = False


def name_of(page):
    return str(page.relative_to(ROOT))


@functools.cache
def tokens(text):
    """Blocks, each followed by its inline parts."""
    blocks = MarkdownIt().enable("table").parse(text)
    return [token for block in blocks for token in (block, *(block.children or ()))]


def code_spans(page):
    return [token.content for token in tokens(page.read_text()) if token.type == "code_inline"]


def file_name(block):
    """A block that opens with a comment such as `# mine.yaml` is that file."""
    return (match := re.match(r"# (\S+\.\w+)\n", block.content)) and match[1]


def files(page):
    blocks = (token for token in tokens(page.read_text()) if token.type == "fence")
    return {file_name(block): block.content for block in blocks if file_name(block)}


def commands(page, text):
    """Every line of a block that is not labelled as something else, and every code span that starts a program."""
    found, examples = [], []
    for token in tokens(text):
        if token.type == "code_inline":
            if _PROGRAM.match(token.content) and not _NO_COMMAND.fullmatch(token.content):
                found.append(Command(page, token.content))
        elif token.type not in ("fence", "code_block") or file_name(token):
            continue
        elif token.info == "python":
            examples.append(token.content)
        elif token.info not in ("text", "yaml", "json", "csv"):
            lines = re.sub(r" *\\\n *", " ", token.content).splitlines()
            for_all = _MARK.match(lines[0])
            for line in filter(None, (line for line in lines if not line.startswith("#"))):
                mark = _MARK.search(line) or for_all
                found.append(Command(page, re.sub(r" +# .*", "", line), mark and mark[1]))
    return found + [Command(page, "\n".join(examples), is_python=True)] * bool(examples)


def all_commands():
    return [command for page in PAGES for command in commands(name_of(page), page.read_text())]
