"""`export --push-to-hub`, through the real client and a stand-in for the hub on loopback."""

import base64
import contextlib
import hashlib
import io
import json
from types import SimpleNamespace

import pytest
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from huggingface_hub import ModelCard, constants

from tests.ranks import train
from tests.report.filled import judgement
from tests.servers import running
from tunebook import cli, report
from tunebook.models.cosyvoice3.export.model_card import update_card
from tunebook.models.cosyvoice3.export.sources import open_export_sources
from tunebook.training.checkpoints import find_checkpoints

pytestmark = pytest.mark.launch


def make_hub(repositories):
    """Ann's account. `repositories` maps each name to its `private` and its `files`."""
    app, stored = FastAPI(), {}

    @app.middleware("http")
    async def authorize(request, proceed):
        if request.headers.get("authorization") == "Bearer hf_ann" or request.url.path.startswith("/storage/"):
            return await proceed(request)
        return JSONResponse({"error": "Invalid credentials"}, 401)

    @app.get("/api/whoami-v2")
    def whoami():
        return {"name": "ann"}

    @app.get("/api/models/{owner}/{name}")
    def info(owner: str, name: str):
        if not (found := repositories.get(name := f"{owner}/{name}")):
            return JSONResponse({}, 404, {"X-Error-Code": "RepoNotFound"})
        return {"id": name, "private": found.private, "siblings": [{"rfilename": file} for file in found.files]}

    @app.api_route("/ann/{name}/resolve/main/{file}", methods=["HEAD", "GET"])
    def download(name: str, file: str):
        data = repositories[f"ann/{name}"].files[file]
        return Response(data, headers={"X-Repo-Commit": "1" * 40, "ETag": hashlib.sha256(data).hexdigest()[:40]})

    @app.post("/api/repos/create")
    def create(body: dict, request: Request):
        if body["organization"] != "ann":
            return JSONResponse({"error": "You have no rights there"}, 403)
        private = body.get("private") or body.get("visibility") == "private"
        repositories[f"ann/{body['name']}"] = SimpleNamespace(private=private, files={".gitattributes": b""})
        return {"url": f"{request.base_url}ann/{body['name']}"}

    @app.post("/api/validate-yaml")
    def validate(body: dict):
        if ModelCard(body["content"]).data.license in (None, "cc-by-4.0"):
            return {}
        return JSONResponse({"errors": [{"message": '"license" must be one of [cc-by-4.0]'}]}, 400)

    @app.post("/api/models/ann/{name}/preupload/main")
    def choose_modes(body: dict):
        modes = {file["path"]: "lfs" if file["path"].endswith(".pt") else "regular" for file in body["files"]}
        return {"files": [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes.items()]}

    @app.post("/ann/{name}.git/info/lfs/objects/batch")
    async def batch(request: Request):
        objects = json.loads(await request.body())["objects"]
        return {"objects": [o | {"actions": {"upload": {"href": f"{request.base_url}storage/1"}}} for o in objects]}

    @app.put("/storage/1")
    async def store(request: Request):
        data = await request.body()
        stored[hashlib.sha256(data).hexdigest()] = data

    @app.post("/api/models/ann/{name}/commit/main")
    async def commit(name: str, request: Request):
        files = repositories[f"ann/{name}"].files
        for key, value in map(dict.values, map(json.loads, (await request.body()).splitlines()[1:])):
            if key == "deletedFile":
                del files[value["path"]]
            else:
                files[value["path"]] = base64.b64decode(value["content"]) if key == "file" else stored[value["oid"]]
        return {"commitUrl": f"{request.base_url}ann/{name}/commit/{'1' * 40}", "commitOid": "1" * 40}

    return app


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with running(make_hub(repositories := {})) as url:
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("HF_TOKEN", "hf_ann")
        settings = {"ENDPOINT": url, "HF_HUB_OFFLINE": False, "HF_TOKEN_PATH": str(tmp_path / "token")}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = url + "/{repo_id}/resolve/{revision}/{filename}"  # for downloads
        for name, value in (settings | {"HF_HUB_DISABLE_XET": True, "HF_HUB_DISABLE_TELEMETRY": True}).items():
            monkeypatch.setattr(constants, name, value)
        yield repositories


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    flags = "--preset", "demo", "--training.steps", 2, "--data.validation-fraction", 0, "--export.max-voices", 1
    folder = train(tmp_path_factory.mktemp("upload") / "run", *flags).folder
    report.write_judgement(folder, judgement())
    return folder


def export(run, *flags):
    cli.main(["cosyvoice3", "export", "--checkpoint", str(run), "--voice-name", "Alice", *flags])


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_just_the_listed_files_go_up_privately_with_a_card_that_leads_with_use_and_scores(run, hub, capsys):
    export(run, "--push-to-hub", "voice", "--license", "CC-BY-4.0", "--language", "nb", "pt_br")
    listing, files = capsys.readouterr().out.partition("/ann/voice, which is private:")[2], files_of(run / "export")
    assert hub["ann/voice"].private and hub["ann/voice"].files == files | {".gitattributes": b""}
    assert [line.split()[2].rstrip(":") for line in listing.splitlines() if line.startswith("  add")] == sorted(files)
    assert "spk2info.pt: the voices, with a clip of Alice, from which the recorded audio can be rebuilt" in listing

    card = ModelCard(text := files["README.md"].decode())
    assert (card.data.language, card.data.license) == (["no", "pt"], "cc-by-4.0")
    order = "# Alice", "| Alice | no, pt-BR | cc-by-4.0 |", "--model.path ann/voice --voice Alice", "25.0%", "## Train"
    assert sorted(order, key=text.index) == list(order)
    update_card(run / "export", open_export_sources(find_checkpoints(run, None)))
    assert "has these scores now" in capsys.readouterr().out and (run / "export/README.md").read_text() == text


def test_a_second_upload_removes_the_old_model_files_and_keeps_the_users(run, hub, capsys):
    old, users = ["llm.pt", "vllm/model.safetensors", "flow.plan"], ["sample.wav", "phone/lm.onnx", "flow.mine.onnx"]
    mark = json.dumps({"files": {name: [3, 0] for name in [*old, "deleted-on-the-hub.onnx"]}}).encode()
    earlier = dict.fromkeys(old + users, b"old") | {"tunebook.json": mark}
    hub["ann/voice"] = SimpleNamespace(private=False, files=earlier)
    export(run, "--push-to-hub", "ann/voice", "--public")
    assert hub["ann/voice"].files == files_of(run / "export") | dict.fromkeys(users, b"old")
    printed, warned = (" ".join(text.split()) for text in capsys.readouterr())
    assert "you added flow.mine.onnx there" in warned
    assert "which is PUBLIC" in printed and "delete flow.plan delete vllm/model.safetensors" in printed


@pytest.mark.parametrize("answer", ["", "y\n"])
def test_a_terminal_is_asked_first(run, hub, monkeypatch, answer):
    monkeypatch.setattr("sys.stdin", type("Terminal", (io.StringIO,), {"isatty": lambda _: True})(answer))
    with contextlib.nullcontext() if answer else pytest.raises(SystemExit, match="2"):
        export(run, "--push-to-hub", "voice", "--public")
    assert {name: found.private for name, found in hub.items()} == ({"ann/voice": False} if answer else {})


@pytest.mark.parametrize(
    ("flags", "token", "message", "exports"),
    [
        ("--push-to-hub open", "hf_ann", "ann/open is public, so anyone", False),
        ("--push-to-hub closed --public", "hf_ann", "ann/closed is private", False),
        ("--push-to-hub closed", "hf_ann", "not an export (model.bin)", False),
        ("--push-to-hub new", "", "log in with `hf auth login`", False),
        ("--push-to-hub new", "hf_bob", "log in with `hf auth login`", False),
        ("--push-to-hub a/b/c", "hf_ann", "must be NAME or OWNER/NAME", False),
        ("--public", "hf_ann", "--public has no effect", False),
        ("--license a:b", "hf_ann", "--license must be an identifier", False),
        ("--push-to-hub bob/new", "hf_ann", "was written, but its upload failed: log in", True),
        ("--push-to-hub new --license mine", "hf_ann", '"license" must be one of', True),
    ],
)
def test_mistakes(run, hub, tmp_path, monkeypatch, capsys, flags, token, message, exports):
    hub["ann/open"] = SimpleNamespace(private=False, files={})
    hub["ann/closed"] = SimpleNamespace(private=True, files={"model.bin": b""})
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(SystemExit, match="2"):
        export(run, "--output", str(tmp_path / "model"), *flags.split())
    assert message in capsys.readouterr().err and (tmp_path / "model").exists() == exports
    assert not any("spk2info.pt" in found.files for found in hub.values())
