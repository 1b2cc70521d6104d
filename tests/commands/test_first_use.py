"""--help and a newcomer's mistakes, at the command line. They are answered where torch cannot be imported, which is
what makes them quick."""

import http.server
import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.ranks import free_port
from tunebook import cli
from tunebook.models.cosyvoice3.demo import demo_clips, demo_model

pytestmark = pytest.mark.launch

SPEECH = "--model.path builtin:demo --data.path clips"
QUICK = {
    "cosyvoice train": "Did you mean cosyvoice3?",
    "cosyvoice3 trian": "Did you mean train?",
    "train": "the recipe comes first",
    "cosyvoice3 doctor": "needs no recipe",
    "cosyvoice3 --preset lora": "a command comes before --preset",
    "cosyvoice3 train --preset lroa": "Did you mean lora?",
    "cosyvoice3 train --lora.rnak 8": "Did you mean --lora.rank?",
    "cosyvoice3 train --learning_rate 1e-4": "Did you mean --optimizer.lr?",
    "cosyvoice3 train --lora": "Did you mean --lora.enabled?",
    "cosyvoice3 train \u2013preset lora": "A flag starts with two hyphens",
    "cosyvoice3 train clips": "`clips` is not a flag",
    "cosyvoice3 train --optimizer.lr fast": "--optimizer.lr",
    "cosyvoice3 train --training.precision bfloat16": "bf16",
    "cosyvoice3 train --config nowhere.yaml": "nowhere.yaml",
    "cosyvoice3 train --data.path nowhere": "nowhere does not exist",
    "cosyvoice3 train --data.path empty": "empty holds no audio files",
    "cosyvoice3 train --data.path blank.csv": "blank.csv is empty",
    "cosyvoice3 prepare --data.path empty --output new": "empty holds no audio files",
    "cosyvoice3 pairs --data.path empty --output new": "empty holds no audio files",
    "cosyvoice3 evaluate --model.path some/model --data.path empty --output new": "empty holds no audio files",
    "cosyvoice3 voice empty --name a --output new": "empty holds no audio files",
    "neuroflow train --data empty --dry-run": "empty has no .txt",
    "deepseek_v3 train --data empty --dry-run": "only 1 .pdf",
    "cosyvoice3 train --deepspeed accelerate_configs/multi_cpu.yaml": "is an accelerate file",
    "cosyvoice3 train --training.output-dir notes.txt": "notes.txt is a file",
    "cosyvoice3 train --training.output-dir locked/out": "locked is read-only",
    "cosyvoice3 train --model.path llama --data.path clips": "is not a CosyVoice3 model",
    "cosyvoice3 train --num-processes 0": "--num-processes must be at least 1",
    f"cosyvoice3 prepare {SPEECH} --output notes.txt": "notes.txt is a file",
    f"cosyvoice3 prepare {SPEECH} --output locked/set": "locked is read-only",
    f"cosyvoice3 pairs {SPEECH} --output locked/set": "locked is read-only",
    f"cosyvoice3 evaluate {SPEECH} --output locked/scores": "locked is read-only",
    "cosyvoice3 evaluate --run clips": "is not the output folder of a run",
    "cosyvoice3 export --checkpoint notes.txt": "is not a folder",
    "cosyvoice3 synthesize --text Good morning": "a value with spaces needs quotes",
    "cosyvoice3 synthesize --model.path llama --text Hello --output a.wav": "is not a CosyVoice3 model",
    "cosyvoice3 voice nowhere --name a --output new": "nowhere does not exist",
    "cosyvoice3 voice clips --name a --output locked/a": "locked is read-only",
    "cosyvoice3 voice clips --name a --output new --retrian": "Did you mean --retrain?",
    "cosyvoice3 copy locked/mine": "locked",
    "neuroflow train --data nowhere": "nowhere does not exist",
    "neuroflow generate --model.path ./nowhere --prompt a": "does not exist",
    "deepseek_v3 train --model.path ./nowhere --data notes.txt": "does not exist",
    "deepseek_v3 export --checkpoint nowhere": "is not a folder",
    "report": "tunebook report FOLDER",
    "report a b": "a is not the output of a run",
    "report --fast": "there is no flag --fast",
    "report nowhere": "nowhere",
    "cosyvoice3 train --data.path clips": "does not answer",
    "HF_HUB_OFFLINE=1 cosyvoice3 prepare --data.path clips --output new": "HF_HUB_OFFLINE is set",
    "HF_ENDPOINT=$HUB cosyvoice3 train --data.path clips --model.path no/such": "it has no such name",
}
HELP = [
    *(f"{recipe} {verb} --help" for recipe, verbs in cli.RECIPES.items() for verb in ("train", "copy", *verbs)),
    *(f"{command} --help" for command in cli.COMMANDS),
]


class EmptyHub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(404)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("newcomer")
    shutil.copytree(demo_clips(), folder / "clips")
    shutil.copytree(demo_model() / "CosyVoice-BlankEN", folder / "llama")
    (folder / "notes.txt").write_text("mine")
    (folder / "blank.csv").touch()
    (folder / "empty/inner").mkdir(parents=True)
    (folder / "empty/inner/manual.pdf").write_text("neither speech nor text")
    (folder / "locked").mkdir(0o555)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), EmptyHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        lines = {line: line.replace("$HUB", f"http://127.0.0.1:{hub.server_port}") for line in (*QUICK, *HELP)}
        (folder / "commands.json").write_text(json.dumps(list(lines.values())))
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}", "HF_HUB_OFFLINE": "0", "HF_HOME": str(folder / "hf")}
        env |= {"HF_HUB_CACHE": str(folder / "hf/hub"), "NO_PROXY": "127.0.0.1", "COLUMNS": "200"}
        typist = Path(__file__).with_name("typist.py")
        subprocess.run(
            [sys.executable, typist, folder, "torch", "transformers", "scipy"], env=os.environ | env, check=True
        )
        hub.shutdown()
    assert (folder / "notes.txt").read_text() == "mine"
    found = json.loads((folder / "answers.json").read_text())
    return {line: found[typed] for line, typed in lines.items()}


@pytest.mark.parametrize("line", QUICK)
def test_a_mistake_gets_one_message(answers, line):
    status, said = answers[line]
    assert (status, said.count("error: ")) == (2, 1), said
    assert said.startswith("error: ")
    assert QUICK[line] in said


@pytest.mark.parametrize("line", HELP)
def test_help_answers(answers, line):
    status, said = answers[line]
    assert status == 0, said
    assert "usage:" in said
