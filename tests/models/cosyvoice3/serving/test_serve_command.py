"""`tunebook cosyvoice3 serve` as a process, and its flags."""

import functools
import os
import re
import shutil
import signal
from dataclasses import replace

import openai
import pytest
import soundfile

from tests.docs.manual import files
from tests.models.cosyvoice3.serving.calls import SHORT, assert_same_sound, say
from tests.ranks import ROOT, Job
from tunebook import cli
from tunebook.models.cosyvoice3 import Synthesizer, write_voices
from tunebook.models.cosyvoice3.commands.serve import ServeSettings, _voices
from tunebook.models.cosyvoice3.demo import demo_clips
from tunebook.models.cosyvoice3.inference.narration import Narrator
from tunebook.web import server

CLIP = demo_clips() / "synthetic-00.ogg"


@pytest.fixture(scope="module")
def export(small, voices, tmp_path_factory):
    folder = shutil.copytree(small.folder.root, tmp_path_factory.mktemp("serve") / "export")
    stored = {"cloned": small.clone(CLIP, "Hello."), "小雨": replace(voices["小雨"], trained=True)}
    write_voices(folder / "spk2info.pt", stored)
    return folder


def serve_from(flags):
    cli.main(["cosyvoice3", "serve", *map(str, flags)])


def serve_impatiently(flags):
    """Takes the place of the script that a Job would run."""
    server._SECONDS_TO_FINISH = 0.1
    serve_from(flags)


@pytest.mark.launch
def test_it_serves_an_export_to_the_example_in_the_docs_until_ctrl_c(export, tmp_path, monkeypatch):
    flags = "--model.path", export, "--port", 0, "--flow-steps", 2, "--seed", 5
    job = Job(
        tmp_path / "unused", before=functools.partial(serve_impatiently, flags), env={"TUNEBOOK_API_KEY": "secret"}
    )
    try:
        job.wait_for(lambda: "Ctrl-C stops" in job.output)
        url = re.search(r"base URL (http://127\.0\.0\.1:\d+/v1)", job.output)[1]
        client = openai.OpenAI(base_url=url, api_key="secret")
        synthesizer = Synthesizer.load(export, flow_steps=2)
        assert_same_sound(say(client), Narrator(synthesizer, synthesizer.voice("小雨"), seed=5).stream(SHORT))
        with pytest.raises(openai.AuthenticationError):
            say(client.with_options(api_key="wrong"))
        example = files(ROOT / "docs/serving.md")["speak.py"]
        monkeypatch.chdir(tmp_path)
        exec(example.replace("http://127.0.0.1:8000/v1", url).replace('"unused"', '"secret"'), {})
        assert soundfile.read("morning.mp3")[0].std() > 0.003
        create = client.audio.speech.with_streaming_response.create
        with create(input="Good night to you all. " * 170, model="tts-1", voice="cloned"):
            os.kill(job.processes[0].pid, signal.SIGINT)
            result = job.finish()
        assert "Cancel 1 running task" in result.output
    finally:
        job.kill()
    assert result.statuses == [130] and "Traceback" not in result.output and "secret" not in result.output


@pytest.mark.slow
def test_the_flags_choose_the_default_voice(export, small):
    synthesizer = Synthesizer.load(export)
    assert [*_voices(ServeSettings(), synthesizer)] == ["小雨", "cloned"]
    assert [*_voices(ServeSettings(voice="cloned", reference=True), synthesizer)] == ["cloned", "小雨"]
    with_clip = _voices(ServeSettings(prompt_audio=str(CLIP)), synthesizer)
    assert [*with_clip] == ["default", "cloned", "小雨"] and with_clip["default"].tokens == with_clip["cloned"].tokens
    assert [*_voices(ServeSettings(), small)] == ["default"]


def test_mistakes_are_refused_before_the_model_is_looked_for(monkeypatch, capsys):
    def refusal(*flags):
        with pytest.raises(SystemExit, match="2"):
            serve_from(["--model.path", "./absent", *flags])
        return capsys.readouterr().err

    monkeypatch.delenv("TUNEBOOK_API_KEY", raising=False)
    assert "needs an API key" in refusal("--host", "0.0.0.0")
    with server.listen(0) as taken:
        assert "is in use" in refusal("--port", taken.getsockname()[1])
    for key in "", "two words", "密码":
        monkeypatch.setenv("TUNEBOOK_API_KEY", key)
        assert "TUNEBOOK_API_KEY is empty" in refusal("--port", 0)
