"""The programs that the docs start, in a process that has its imports already. accelerate's own code reads its flags
and files and sets the environment; only where it would start Python is this process forked instead."""

import argparse
import asyncio
import http.client
import multiprocessing
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import uvicorn
from accelerate.commands import launch
from accelerate.utils import prepare_simple_launcher_cmd_env

from tests.docs import stand_ins
from tests.ranks import ROOT, free_port
from tunebook import cli
from tunebook.commands import doctor
from tunebook.config.base import Settings
from tunebook.web import server

PARSED = 77
"""The status of a command that was stopped once it had accepted its flags."""


def python(*arguments):
    if arguments[:2] == ("-m", "pytest"):  # these tests are among those that it would run
        os.chdir(ROOT)
        sys.exit(pytest.main([*arguments[2:], "--collect-only", "-q", "-n", "0", "-p", "no:cacheprovider"]))
    elif arguments[0] == "-c":
        exec(arguments[1], {})
    elif arguments[0] == "-m":
        sys.argv = list(arguments[1:])
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = list(arguments)
        sys.path.insert(0, str(Path(arguments[0]).parent.absolute()))
        runpy.run_path(arguments[0], run_name="__main__")


def tunebook(*arguments):
    cli.main(list(arguments))


def accelerate(verb, *arguments):
    assert verb == "launch"
    launch.launch_command(launch.launch_command_parser().parse_args(arguments))


def sbatch(*arguments):
    """Pass what follows the script's name to the recipe, as the script does. Only its flags are ever parsed."""
    at = next(at for at, word in enumerate(arguments) if Path(word).is_file())
    tunebook("cosyvoice3", "train", *arguments[at + 1 :])


def pip(*arguments):
    """Resolve against the installed libraries, and install nothing."""
    offline = "--dry-run", "--no-index", "--no-build-isolation", "--disable-pip-version-check"
    sys.exit(subprocess.run([sys.executable, "-m", "pip", *arguments, *offline], cwd=ROOT).returncode)


PROGRAMS = {program.__name__: program for program in (python, tunebook, accelerate, sbatch, pip)}


def _script_of(options):
    return *["-m"] * bool(options.module), options.training_script, *options.training_script_args


def _one_process(options):
    assert options.num_processes == 1, "without accelerators, this starts one process only"
    os.environ.update(prepare_simple_launcher_cmd_env(options)[1])
    python(*_script_of(options))


def _ranks(options):
    assert options.num_machines == 1, "this needs a cluster"

    def rank(number):
        os.environ.update(RANK=number, LOCAL_RANK=number)
        python(*_script_of(options))

    size, port = str(options.num_processes), str(options.main_process_port)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=rank, args=(str(number),)) for number in range(options.num_processes)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    if any(process.exitcode for process in ranks):
        sys.exit("a rank failed")


def _on_a_free_port(options, launch_command=launch.launch_command):
    options.main_process_port = free_port()  # other tests may be launching too
    launch_command(options)


def _on_any_port(_port, *host, listen=server.listen, **options):
    return listen(0, *host, **options)


async def _serve_one_page(running):
    """Take the place of a server's endless loop."""
    connection = http.client.HTTPConnection(*running.servers[0].sockets[0].getsockname())
    connection.request("GET", "/")
    print(f"The front page's status is {(await asyncio.to_thread(connection.getresponse)).status}")


def _replace_process(_path, argv):
    python(*argv[1:])
    sys.exit()


def _forked_python(*arguments):
    process = multiprocessing.get_context("fork").Process(target=python, args=arguments)
    process.start()
    process.join()
    assert process.exitcode == 0


def _stop_after(owner, name, unless=lambda _: False):
    real = getattr(owner, name)

    def stopping(self, *arguments):
        result = real(self, *arguments)
        return result if unless(self) else os._exit(PARSED)

    setattr(owner, name, stopping)


def main(folder, mode, program, *arguments):
    os.chdir(folder)
    stand_ins.install(Path(folder))
    os.execv, launch.simple_launcher, launch._run_torchrun = _replace_process, _one_process, _ranks
    launch.launch_command, doctor._python = _on_a_free_port, _forked_python
    server.listen, uvicorn.Server.main_loop = _on_any_port, _serve_one_page
    if mode == "parse":
        _stop_after(Settings, "check")
        _stop_after(argparse.ArgumentParser, "parse_args", unless=lambda parser: "Accelerate" in parser.prog)
        launch.simple_launcher = launch._run_torchrun = lambda options: python(*_script_of(options))
    PROGRAMS[program](*arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
