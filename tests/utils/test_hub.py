"""Models and sets by their hub names, through the real clients and a small hub on loopback."""

import hashlib
import http.server
import io
import json
import re
import threading
from functools import partial
from pathlib import Path
from urllib.parse import unquote, urlsplit

import datasets
import pytest
import torch
from huggingface_hub import HfFileSystem, constants

from tests.ranks import train
from tunebook import cli
from tunebook.audio.corpora import read_corpus
from tunebook.audio.corpus_config import CorpusConfig
from tunebook.errors import UserError
from tunebook.models.cosyvoice3.constants import PINNED_COMMITS
from tunebook.models.cosyvoice3.demo import demo_model
from tunebook.models.cosyvoice3.locate import open_folder
from tunebook.text.config import Preparation
from tunebook.text.prepare import sets
from tunebook.text.prepare.reading import TextReader
from tunebook.training import pretrained
from tunebook.utils import hub

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
LLAMA = {"model_type": "llama", "vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if not self.server.is_up:
            return  # the connection closes with no answer
        path, commits = unquote(urlsplit(self.path).path), self.server.commits
        match = re.fullmatch(r"(?:/api)?(?:/models|/datasets)?/owner/name(?:/([\w-]+)/(\w+)/?(.*))?", path)
        if not match:
            return self.answer(b"", 404, {"X-Error-Code": "RepoNotFound"})
        verb, revision, name = match.groups()
        commit = revision if revision in commits else list(commits)[-1]
        files, headers = commits[commit], {"X-Repo-Commit": commit}
        if verb in (None, "revision"):
            return self.answer(json.dumps({"id": "owner/name", "sha": commit}).encode())
        if verb == "resolve" and name in files:
            return self.answer(files[name], 200, headers | {"ETag": hashlib.sha1(files[name]).hexdigest()})
        listed = [
            {"type": "file", "path": file, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for file, data in files.items()
            if file.startswith(name)
        ]
        if verb == "resolve" or not listed:
            return self.answer(b"", 404, headers | {"X-Error-Code": "EntryNotFound"})
        return self.answer(json.dumps(listed).encode())

    def do_HEAD(self):
        self.do_GET()

    def answer(self, body, status=200, headers=()):
        self.send_response(status)
        for header in {"Content-Length": str(len(body)), **dict(headers)}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class Hub(http.server.ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits, self.is_up, self.url = {}, True, f"http://127.0.0.1:{self.server_port}"

    def commit(self, files):
        self.commits[name := str(len(self.commits) + 1) * 40] = files
        return name


@pytest.fixture
def server(tmp_path, monkeypatch):
    with Hub() as served:
        threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("TUNEBOOK_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(hub, "revisions", {})
        for holder, name, value in (
            (constants, "ENDPOINT", served.url),
            (constants, "HUGGINGFACE_CO_URL_TEMPLATE", served.url + "/{repo_id}/resolve/{revision}/{filename}"),
            (constants, "HF_HUB_CACHE", str(tmp_path / "hf/hub")),
            (constants, "HF_HUB_OFFLINE", False),
            (constants, "HF_HUB_DISABLE_TELEMETRY", True),
            (constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True),
            (datasets.config, "HF_ENDPOINT", served.url),
            (datasets.config, "HUB_DATASETS_URL", served.url + "/datasets/{repo_id}/resolve/{revision}/{path}"),
            (datasets.config, "HF_DATASETS_CACHE", tmp_path / "hf/datasets"),
            (datasets.config, "HF_HUB_OFFLINE", False),
            (datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False),  # these two would ask other hosts
            (datasets.config, "USE_PARQUET_EXPORT", False),
        ):
            monkeypatch.setattr(holder, name, value)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", served.url)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)  # it remembers its endpoint
        yield served
        served.shutdown()
    HfFileSystem.clear_instance_cache()


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def parquet(**columns):
    datasets.Dataset.from_dict(columns).to_parquet(buffer := io.BytesIO())
    return buffer.getvalue()


def go_offline(server, monkeypatch, how):
    hub.revisions.clear()  # as in a new process
    server.is_up = False
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", how == "variable")


@pytest.mark.parametrize("how", ["variable", "network"])
def test_a_dry_run_does_not_cost_the_cached_model(server, monkeypatch, how):
    first = server.commit(files := files_of(demo_model()))
    assert open_folder("owner/name").root.name == first
    second = server.commit(files | {"README.md": b"new"})
    assert open_folder("owner/name").root.name == first
    hub.revisions.clear()
    assert open_folder("owner/name", "inspect").root.name == second
    go_offline(server, monkeypatch, how)
    assert [open_folder("owner/name", purpose).root.name for purpose in ("inspect", "train")] == [first, first]
    with pytest.raises(UserError, match=r"no whole copy is cached, and (HF_HUB_OFFLINE is set|.* does not answer)"):
        open_folder("owner/other")


def test_the_published_model_keeps_its_commit(server, monkeypatch):
    first = server.commit(files := files_of(demo_model()))
    server.commit(files | {"README.md": b"new"})
    assert open_folder("owner/name").root.name != first  # so the cache has the newest too
    hub.revisions.clear()
    monkeypatch.setitem(PINNED_COMMITS, "owner/name", first)
    assert open_folder("owner/name").root.name == first
    hub.revisions.clear()
    go_offline(server, monkeypatch, "network")
    assert open_folder("owner/name").root.name == first


def point_at(url, cache):
    constants.ENDPOINT, constants.HF_HUB_CACHE, constants.HF_HUB_OFFLINE = url, cache, False
    constants.HUGGINGFACE_CO_URL_TEMPLATE = url + "/{repo_id}/resolve/{revision}/{filename}"
    constants.HF_HUB_DISABLE_TELEMETRY = constants.HF_HUB_DISABLE_IMPLICIT_TOKEN = True


@pytest.mark.launch
def test_a_run_keeps_its_commit_when_the_hub_gains_other_weights(server, tmp_path):
    first = server.commit(files := files_of(demo_model()))
    flags = tmp_path / "out", "--preset", "demo", "--model.path", "owner/name", "--training.steps"
    before = partial(point_at, server.url, constants.HF_HUB_CACHE)
    train(*flags, 1, before=before)
    torch.save({key: 2 * value for key, value in torch.load(demo_model() / "llm.pt").items()}, buffer := io.BytesIO())
    second = server.commit(files | {"llm.pt": buffer.getvalue()})
    assert open_folder("owner/name").root.name == second
    assert train(*flags, 2, before=before).checkpoints()[-1] == 2
    cli.main(["cosyvoice3", "export", "--checkpoint", "out", "--output", "again"])
    assert json.loads((tmp_path / "out/hub_revisions.json").read_text()) == {"owner/name": first}


def test_a_text_model_too(server, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"num_attention_heads": 2}))
    model = pretrained.new_model(pretrained.open_config("config.json"))
    model.save_pretrained(folder := tmp_path / "saved")
    server.commit(files_of(folder))
    pretrained.load_pretrained("owner/name", pretrained.open_config("owner/name"))
    server.commit(files_of(folder) | {"README.md": b"new"})
    hub.revisions.clear()
    pretrained.open_config("owner/name")
    go_offline(server, monkeypatch, "network")
    loaded = pretrained.load_pretrained("owner/name", pretrained.open_config("owner/name"))
    assert torch.equal(loaded.lm_head.weight, model.lm_head.weight)

    (folder / "model.safetensors").write_bytes(POINTER)
    with pytest.raises(UserError, match=r"model\.safetensors is only a Git LFS pointer"):
        pretrained.load_pretrained(str(folder), model.config)


def test_a_speech_set_opens_offline_as_it_did(server, monkeypatch):
    def read(**options):
        return list(read_corpus("owner/name", CorpusConfig(**options)).clips)

    rows = {
        split: parquet(audio=[{"bytes": b"a", "path": "a.wav"}], text=[split]) for split in ("train", "dev", "test")
    }
    server.commit({f"{split}.parquet": data for split, data in rows.items()})
    online = read()
    assert [(clip.text, clip.split) for clip in online] == [("train", "train"), ("dev", "validation")]
    go_offline(server, monkeypatch, "network")
    assert read() == online
    with pytest.raises(UserError, match="no whole copy is cached"):
        read(split="test")
    Path(online[0].audio.path).unlink()
    with pytest.raises(UserError, match="no whole copy is cached"):
        read()


def test_a_speech_set_of_audio_files_too(server, monkeypatch):
    audio = b"never decoded here"
    server.commit({"a.wav": audio, "b.wav": audio, "metadata.csv": b"file_name,text\na.wav,One.\nb.wav,Two.\n"})
    online = list(read_corpus("owner/name", CorpusConfig()).clips)
    assert [clip.text for clip in online] == ["One.", "Two."]
    go_offline(server, monkeypatch, "variable")
    assert list(read_corpus("owner/name", CorpusConfig()).clips) == online


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_a_text_set_too(server, monkeypatch, suffix):
    data = parquet(text=["One.", "Two."]) if suffix == "parquet" else b'{"text": "One."}\n{"text": "Two."}\n'
    server.commit({f"train.{suffix}": data})
    online = sets.corpus_of("owner/name")
    reader = TextReader(str(online), Preparation(min_text_len=1))
    assert [text for shard in online.iterdir() for text, _ in reader.texts(shard.name)] == ["One.", "Two."]
    go_offline(server, monkeypatch, "network")
    assert sets.corpus_of("owner/name") == online
