"""Every command in the docs is run and its results are checked, or it says what it needs and has its flags parsed."""

import os
import re
import shlex
import subprocess
import tomllib

import pytest
from packaging.requirements import Requirement

from tests.docs import outcomes, programs, stand_ins
from tests.docs.manual import PAGES, Command, all_commands, code_spans, commands, files
from tests.ranks import ROOT, TRAIN, run_script

pytestmark = pytest.mark.launch

COMMANDS = all_commands()
NEEDS = re.compile(r"GPU|NPU|cluster|published weights|long benchmark|hub account")
BENCHMARKS_PAGE = "docs/benchmarks.md"
STEPS_PAGE = "docs/data.md"


class Checkout:
    """A folder in which the docs are followed. bash reads each line and runs our scripts, but the programs that it
    finds only note their arguments, and are then run by tests/docs/programs.py."""

    def __init__(self, root):
        self.folder, self._bin, self._done = root / "checkout", root / "bin", {}
        self.folder.mkdir()
        self._bin.mkdir()
        stand_ins.fill(self.folder)
        for name, content in (file for page in PAGES for file in files(page).items()):
            (self.folder / name).write_text(content)
        for name in programs.PROGRAMS:
            (self._bin / name).write_text(f'#!/bin/sh\nprintf "%s\\0" {name} "$@" >"{root}/noted"\n')
            (self._bin / name).chmod(0o755)
        self._noted, self._log = root / "noted", root / "log"

    def run(self, command):
        """Run a command once, after those that make the folders that it names, and check what it has done."""
        if command.text not in self._done:
            for maker in makers_for(command):
                self.run(maker)
            self._done[command.text] = None
            try:
                self._run_and_check(command)
            except AssertionError as error:
                error.add_note(f"{command.page}: {command.text}\n{self._log.read_text()}")
                self._done[command.text] = error
        if error := self._done[command.text]:
            raise error

    def _run_and_check(self, command):
        self._log.write_text("")
        if argv := self._argv(command):
            before = outcomes.file_stamps(self.folder)
            assert self._start(argv, "run") == 0
            written = [path for path, stamp in outcomes.file_stamps(self.folder).items() if before.get(path) != stamp]
            outcomes.check(self.folder, argv, written, self._log.read_text())

    def parse(self, command):
        program, *words = shlex.split(command.text)
        if program in ("source", "pip"):  # not ours to parse
            assert all((ROOT / word).is_file() for word in words if word.startswith("requirements"))
        else:
            status = self._start(self._argv(command), "parse")
            assert status == programs.PARSED, f"{command.page}: {command.text}\n{self._log.read_text()}"

    def _argv(self, command):
        if not command.is_python:
            return self._through_bash(command.text)
        if command.page == STEPS_PAGE:
            (self.folder / "example.py").write_text(train_script_with(command.text))
            return ["python", "example.py", "--training.output-dir", "out/steps"]
        (self.folder / "example.py").write_text(command.text)
        return ["python", "example.py"]

    def _start(self, argv, mode):
        assert argv[0] in programs.PROGRAMS and (argv[0], mode) != ("sbatch", "run"), f"{argv[0]} cannot run here"
        self._log.write_text("")
        return run_script([programs.__file__, self.folder, mode, *argv], self._log)

    def _through_bash(self, line):
        line = line.removeprefix(".venv/bin/")
        words = list(shlex.shlex(line, punctuation_chars=True))
        first = next(word for word in shlex.split(line) if word != "time" and "=" not in word)
        known = first.startswith("scripts/") or first in (*programs.PROGRAMS, "source")
        assert known and not set(words) & {"|", ">", ">>", "<", "&&", "||", ";", "&"}, f"{line} cannot run here"
        if first == "source" and not (self.folder / ".venv/bin/activate").is_file():
            pytest.skip("this Python is not in a virtual environment")
        self._noted.write_text("")
        env = {"PATH": f"{self._bin}:{os.defpath}", "TUNEBOOK_PYTHON": "python", "TUNEBOOK_ASCEND": "0"}
        done = subprocess.run(["bash", "-c", line], cwd=self.folder, env=env, capture_output=True, text=True)
        argv = self._noted.read_text().split("\0")[:-1]
        assert done.returncode == 0 and (argv or first == "source"), f"{line}\n{done.stderr}"
        return argv


def train_script_with(steps):
    """Put a user's steps into a copy of train.py, as their page says."""
    [call] = (span for span in code_spans(ROOT / STEPS_PAGE) if "steps=[" in span)
    before, after = TRAIN.read_text().split("cosyvoice3.load_data(config, folder)")
    return f"{steps}\n{before}{call}{after}"


def makers_for(command):
    """List the commands that first write the folders that a command names. One that stops halfway comes before the
    one that finishes its work."""
    first = {("out/small", True): Command("README.md", "scripts/run_train.sh")}
    for maker in COMMANDS:
        match = re.search(r"--(?:training\.)?output(?:-dir)? (\w+/\S+)", maker.text)
        if match and not maker.is_python and not needs(maker):
            first.setdefault((match[1], "--stop-after" not in maker.text), maker)
    return [
        maker
        for (folder, finishes), maker in sorted(first.items())
        if re.search(rf"(?<![\w/-]){re.escape(folder)}(?![\w-])", command.text)
        and maker.text != command.text
        and not (finishes and "--stop-after" in command.text)
    ]


def needs(command):
    if not command.is_python and re.search(r"\bbenchmarks[./]", command.text):
        assert command.needs or command.page == BENCHMARKS_PAGE, f"{command.text} # needs a long benchmark's time"
        return command.needs or "long benchmark"
    return command.needs


def follow(checkout, command):
    if reason := needs(command):
        assert NEEDS.search(reason), f"`# needs {reason}` is no reason not to run {command.text}"
        checkout.parse(command)
    elif command.text == "pip install -r requirements.txt":  # pip would need an index wherever other versions are tried
        assert_pins_satisfy_the_project()
    else:
        checkout.run(command)


def assert_pins_satisfy_the_project():
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    pins = dict(line.lower().split("==") for line in lines if "==" in line)
    needed = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    assert [str(need) for need in needed if pins[need.name.lower()] not in need.specifier] == []
    assert "-e ." in lines


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    return Checkout(tmp_path_factory.mktemp("docs"))


@pytest.mark.parametrize("command", COMMANDS, ids=lambda c: f"{c.page}: {'Python' if c.is_python else c.text[:70]}")
def test_a_command(checkout, command):
    follow(checkout, command)


@pytest.mark.parametrize(
    ("page", "complaint"),
    [
        ("```bash\ntunebook cosyvoice3 train --training.device npu\n```", "sees no such device"),
        ("```\naccelerate launch --num_processes 8 recipes/neuroflow/train.py\n```", "one process only"),
        ("Then run `tunebook cosyvoice3 prepare --data.path ELSEWHERE --output new`.", "does not exist"),
        ("    npu-smi info", "cannot run here"),
        ("```bash\nscripts/run_train.sh --dry-run | less\n```", "cannot run here"),
        ("```bash\nscripts/run_train.sh --lora.rnak 8  # needs a GPU\n```", "there is no flag"),
        ("```bash\n# needs patience\nscripts/run_train.sh\n```", "no reason"),
        ("`python -m benchmarks.synthesis`", "long benchmark"),
        ("```python\nfrom tunebook.report import Nothing\n```", "ImportError"),
        ("```python\nimport tunebook\n```", "nothing was written"),
    ],
)
def test_a_new_command_that_neither_runs_nor_is_marked_fails(checkout, page, complaint):
    [command] = commands("new.md", page)
    with pytest.raises(AssertionError, match=complaint):
        follow(checkout, command)
