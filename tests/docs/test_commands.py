"""Every command in the docs is run, or says what it needs and has its flags parsed."""

import os
import re
import shlex
import subprocess

import pytest

from tests.docs import programs, stand_ins
from tests.docs.manual import PAGES, Command, all_commands, commands, files
from tests.ranks import ROOT, run_script

pytestmark = pytest.mark.launch

COMMANDS = all_commands()
NEEDS = re.compile(r"GPU|NPU|cluster|published weights|long benchmark")
RUN_ELSEWHERE = {
    "scripts/test.sh": (".ci/run", "exec scripts/test.sh"),
    "pip install -r requirements.txt": ("scripts/setup.sh", "files=(requirements.txt"),  # which .ci/run goes through
    "pip install .": ("tests/commands/test_launches.py", "def test_a_wheel_trains_"),
    "tunebook doctor": ("tests/commands/test_doctor.py", "def test_a_sound_machine_passes_"),
}
BENCHMARKS = "docs/benchmarks.md", "Every script in `benchmarks/` is a long benchmark"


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
        for name in *programs.PROGRAMS, "pip":
            (self._bin / name).write_text(f'#!/bin/sh\nprintf "%s\\0" {name} "$@" >"{root}/noted"\n')
            (self._bin / name).chmod(0o755)
        self._noted, self._log = root / "noted", root / "log"

    def run(self, command):
        """After the commands that make the folders that it names. One that the docs repeat is run once."""
        if command.text not in self._done:
            for folder, maker in makers().items():
                if maker.text != command.text and re.search(rf"(?<![\w/-]){re.escape(folder)}(?![\w-])", command.text):
                    self.run(maker)
            self._done[command.text] = self._start(command, "run")
        status, output = self._done[command.text]
        assert status == 0, f"{command.page}: {command.text}\n{output}"

    def parse(self, command):
        program, *words = shlex.split(command.text)
        if program in ("source", "pip"):  # not ours to parse
            assert all((ROOT / word).is_file() for word in words if word.startswith("requirements"))
        else:
            status, output = self._start(command, "parse")
            assert status == programs.PARSED, f"{command.page}: {command.text}\n{output}"

    def _start(self, command, mode):
        if command.is_python:
            (self.folder / "example.py").write_text(command.text)
            argv = ["python", "example.py"]
        elif not (argv := self._through_bash(command.text)):
            return 0, ""
        assert argv[0] in programs.PROGRAMS and (argv[0], mode) != ("sbatch", "run"), f"{argv[0]} cannot run here"
        self._log.unlink(missing_ok=True)
        status = run_script([programs.__file__, self.folder, mode, *argv], self._log)
        return status, self._log.read_text()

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


def makers():
    """For each output folder, the first command that writes it."""
    found = {"out/demo": Command("README.md", "scripts/run_train.sh")}
    for command in COMMANDS:
        match = re.search(r"--(?:training\.)?output(?:-dir)? (\w+/\S+)", command.text)
        if match and not needs(command) and "--stop-after" not in command.text:
            found.setdefault(match[1], command)
    return found


def needs(command):
    if not command.is_python and re.search(r"\bbenchmarks[./]", command.text):
        assert command.needs or command.page == BENCHMARKS[0], f"{command.text} # needs a long benchmark's time"
        return command.needs or "long benchmark"
    return command.needs


def follow(checkout, command):
    if reason := needs(command):
        assert NEEDS.search(reason), f"`# needs {reason}` is no reason not to run {command.text}"
        checkout.parse(command)
    elif command.text in RUN_ELSEWHERE:
        path, words = RUN_ELSEWHERE[command.text]
        assert words in (ROOT / path).read_text()
    else:
        checkout.run(command)


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    return Checkout(tmp_path_factory.mktemp("docs"))


@pytest.mark.parametrize("command", COMMANDS, ids=lambda c: f"{c.page}: {'Python' if c.is_python else c.text[:70]}")
def test_a_command(checkout, command):
    follow(checkout, command)


def test_the_exceptions_are_in_use_and_visible():
    assert RUN_ELSEWHERE.keys() <= {command.text for command in COMMANDS}
    assert BENCHMARKS[1] in " ".join((ROOT / BENCHMARKS[0]).read_text().split())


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
        ("`python -m benchmarks.decode`", "long benchmark"),
        ("```python\nfrom tunebook.report import Nothing\n```", "ImportError"),
    ],
)
def test_a_new_command_that_neither_runs_nor_is_marked_fails(checkout, page, complaint):
    [command] = commands("new.md", page)
    with pytest.raises(AssertionError, match=complaint):
        follow(checkout, command)
