"""The `tunebook` command: dispatch only."""

import importlib
import sys

import tunebook
from tunebook.errors import UserError, exit_on_user_error, nearest

_COSYVOICE3 = "tunebook.models.cosyvoice3.commands"

# Each verb's module has `main(argv)`. Every recipe also has `train` and `copy`.
RECIPES = {
    "cosyvoice3": {
        "voice": (f"{_COSYVOICE3}.voice", "make a model with one person's voice, from their recordings"),
        "prepare": (f"{_COSYVOICE3}.prepare", "extract and check the data ahead of training"),
        "review": (f"{_COSYVOICE3}.review", "correct, drop and restore clips in a browser"),
        "pairs": (f"{_COSYVOICE3}.pairs", "sample and rank readings, for preference training"),
        "evaluate": (f"{_COSYVOICE3}.evaluate", "score a run or any model, and compare it with its base"),
        "export": (f"{_COSYVOICE3}.export", "write a checkpoint as a complete model folder"),
        "synthesize": (f"{_COSYVOICE3}.synthesize", "speak a text, or a file of texts"),
        "serve": (f"{_COSYVOICE3}.serve", "serve voices through OpenAI's speech API, with a page to try them"),
    },
    "neuroflow": {
        "prepare": ("tunebook.models.text_lm.prepare", "tokenise a corpus of text, once"),
        "generate": ("tunebook.models.neuroflow.generate", "continue a text with a trained model"),
    },
    "deepseek_v3": {
        "prepare": ("tunebook.models.text_lm.prepare", "tokenise a corpus of text, once"),
        "export": ("tunebook.models.deepseek_v3.export_command", "write a checkpoint in the published layout"),
    },
}
COMMANDS = {
    "doctor": ("tunebook.commands.doctor", "check this machine's devices and libraries"),
    "report": ("tunebook.commands.report", "write report.html for a run that is still going, or compare runs"),
}
_HELP = "-h", "--help", "help"
_SHARED = {"train": "launch the recipe's train.py", "copy": "write an editable copy of the recipe to a folder"}


@exit_on_user_error
def main(argv: list[str] | None = None) -> None:
    first, second, *_ = [*(words := sys.argv[1:] if argv is None else argv), "--help", "--help"]
    if first == "--version":
        print(tunebook.__version__)
    elif first in COMMANDS:
        importlib.import_module(COMMANDS[first][0]).main(words[1:])
    elif first in _HELP or (first in RECIPES and second in _HELP):
        print(_usage())
    elif owners := [f"tunebook {recipe} {first}" for recipe, verbs in RECIPES.items() if first in verbs | _SHARED]:
        raise UserError(f"the recipe comes first: {' or '.join(owners)}")
    elif first not in RECIPES:
        raise UserError(f"there is no recipe or command {first}. {nearest(first, [*RECIPES, *COMMANDS])}")
    elif second in _SHARED:
        getattr(importlib.import_module("tunebook.commands.launch"), second)(first, words[2:])
    elif second in RECIPES[first]:
        importlib.import_module(RECIPES[first][second][0]).main(words[2:])
    elif second in COMMANDS:
        raise UserError(f"{second} needs no recipe: tunebook {second}")
    elif second.startswith("-"):
        raise UserError(f"a command comes before {second}, as in: tunebook {first} train {second}")
    else:
        raise UserError(f"{first} has no command {second}. {nearest(second, [*_SHARED, *RECIPES[first]])}")


def _usage() -> str:
    rows: dict[str, str] = {}
    for recipe, verbs in RECIPES.items():
        summaries = _SHARED | {verb: summary for verb, (_, summary) in verbs.items()}
        rows |= {f"{recipe} {verb}": summary for verb, summary in summaries.items()}
    rows |= {command: summary for command, (_, summary) in COMMANDS.items()}
    width = max(map(len, rows))
    lines = [f"  tunebook {command:<{width}} {summary}" for command, summary in rows.items()]
    return "\n".join(["usage:", *lines, "", "Add --help to a command for its flags."])
