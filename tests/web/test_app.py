import http.client
import importlib.util
import json
import runpy
import socket

import pytest
from pydantic import BaseModel

import tunebook.web
from tests.servers import running
from tunebook.errors import UserError
from tunebook.web.app import create_app
from tunebook.web.server import listen

JSON = {"Content-Type": "application/json"}


class Note(BaseModel):
    text: str


def notes(folder, api_key=None):
    (folder / "page").mkdir()
    (folder / "page/index.html").write_text("<h1>Notes</h1>")
    (folder / "private.txt").write_text("private")
    app = create_app(folder / "page", max_body=100, api_key=api_key)

    @app.post("/note")
    def write(note: Note):
        if note.text == "bug":
            raise KeyError("private")
        if note.text != "fine":
            raise UserError(f"{note.text} will not do")

    app.get("/note")(lambda: "private")
    return running(app)


@pytest.fixture(scope="module")
def keyless(tmp_path_factory):
    with notes(tmp_path_factory.mktemp("keyless")) as url:
        yield url


def ask(url, path="/note", headers=(), body=None, method=None):
    connection = http.client.HTTPConnection(url.removeprefix("http://"))
    connection.request(method or ("GET" if body is None else "POST"), path, body, dict(headers))
    answer = connection.getresponse()
    answer.text = answer.read().decode()
    connection.close()
    return answer


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Host": "localhost:9"}, 200),  # through a tunnel
        ({"Host": "[::1]:9", "Origin": "http://[::1]:9", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Host": "site.example", "Origin": "http://site.example", "Sec-Fetch-Site": "same-origin"}, 403),
        ({"Host": "localhost.site.example"}, 403),
        ({"Host": "127.0.0.1.site.example"}, 403),
        ({"Origin": "http://site.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:9", "Origin": "http://localhost:10"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
    ],
)
def test_with_no_key_only_programs_and_the_page_itself_are_answered(keyless, headers, status):
    assert ask(keyless, headers=headers).status == status
    assert ask(keyless, headers=headers | JSON, body='{"text": "fine"}').status == status


def test_a_link_opens_the_page_which_is_confined_to_its_server_and_its_folder(keyless):
    page = ask(keyless, "/", {"Sec-Fetch-Site": "cross-site"})
    assert page.text == "<h1>Notes</h1>"
    assert "default-src 'self'" in page.headers["Content-Security-Policy"]
    assert "--ink:" in ask(keyless, "/shared.css").text
    for path in "/static/../private.txt", "/static/%2e%2e/private.txt", "/static/../note", "/docs":
        assert ask(keyless, path).status == 404


def test_with_a_key_any_caller_that_has_it_is_answered(tmp_path):
    elsewhere = {"Host": "host.docker.internal:8000", "Origin": "http://site.example"}
    with notes(tmp_path, "secret") as url:
        for given, status in {"Bearer secret": 200, "Bearer secre": 401, "secret": 401, "Bearer é": 401}.items():
            assert ask(url, headers=elsewhere | {"Authorization": given}).status == status
        assert (ask(url).status, ask(url, "/").status) == (401, 200)
        preflight = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        assert ask(url, headers=elsewhere | preflight, method="OPTIONS").headers["Access-Control-Allow-Origin"] == "*"


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ("x" * 101, 413, "limit of 100 bytes"),
        ([b"x" * 60, b"x" * 60], 413, "limit of 100 bytes"),
        ("{", 400, "must be a JSON object"),
        ("[]", 400, "must be a JSON object"),
        ('{"text": 1}', 400, "text: Input should be a valid string"),
        ('{"text": "this"}', 400, "this will not do"),
        (r'{"text": "\ud83d"}', 400, ""),
        ('{"text": "bug"}', 500, "its log has the cause"),
    ],
)
def test_every_error_has_one_shape(keyless, body, status, message):
    answer = ask(keyless, headers=JSON, body=body)
    error = json.loads(answer.text)["error"]
    assert (answer.status, list(error)) == (status, ["message", "type", "param", "code"])
    assert message in error["message"]
    assert "private" not in answer.text


def test_a_busy_port_and_a_public_host_with_no_key_are_refused(monkeypatch):
    with listen(0) as first, pytest.raises(UserError, match="is in use: choose another --port"):
        listen(first.getsockname()[1])
    monkeypatch.delattr(socket, "create_server")
    for host in "0.0.0.0", "::":
        with pytest.raises(UserError, match="needs an API key"):
            listen(0, host)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"install tunebook\[serve\]"):
        runpy.run_path(tunebook.web.__file__)
