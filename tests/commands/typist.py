"""Types `tunebook` commands, each in a fork of this process: python typist.py FOLDER [MODULES TO DO WITHOUT].
FOLDER/commands.json holds the lines; answers.json gets each one's status and output."""

import ctypes
import json
import multiprocessing
import os
import runpy
import shlex
import sys
from pathlib import Path


def give_up_privileges():
    """Root may write anywhere. Without its capabilities, a file's mode binds it like any owner."""
    version_3, no_capabilities = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert os.getuid() or ctypes.CDLL(None).capset(version_3, no_capabilities) == 0


class Without:
    def __init__(self, modules):
        self.modules = modules

    def find_spec(self, name, *_):
        assert name not in self.modules, f"{name} is imported first"


def run_in_place(_python, argv):
    sys.argv = argv[1:]
    runpy.run_path(argv[1], run_name="__main__")
    sys.exit()


def type_line(line, log):
    from tunebook import cli

    for stream in 1, 2:
        os.dup2(log.fileno(), stream)
    words = shlex.split(line)
    while words and "=" in words[0]:
        os.environ.update([words.pop(0).split("=", 1)])
    os.execv = run_in_place
    give_up_privileges()
    cli.main(words)


def main(folder, *absent):
    os.chdir(folder)
    sys.meta_path.insert(0, Without(absent))
    import tyro  # noqa: F401

    import tunebook.commands.launch  # noqa: F401

    answers = {}
    for line in json.loads(Path("commands.json").read_text()):
        with Path("log").open("w") as log:
            process = multiprocessing.get_context("fork").Process(target=type_line, args=(line, log))
            process.start()
            process.join(120)
            process.kill()
        answers[line] = process.exitcode, Path("log").read_text()
    Path("answers.json").write_text(json.dumps(answers))


if __name__ == "__main__":
    main(*sys.argv[1:])
