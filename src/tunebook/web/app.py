"""An app with a static page, which only its user can reach."""

import re
import secrets
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tunebook.errors import UserError

_THIS_MACHINE = re.compile(r"(localhost|127(\.\d{1,3}){3}|\[::1\])(:\d+)?", re.IGNORECASE)
_PUBLIC = re.compile(r"/(|health|shared\.css|static/.*)")
"""The paths that hold nothing of the user's."""
_STYLES = Path(__file__).parents[1] / "report" / "style.css", Path(__file__).with_name("controls.css")
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; media-src 'self' blob:; img-src 'self' data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # another command may have this port tomorrow
}


class Refusal(HTTPException):
    """An answer that is an error. `param` names the field of the request that is at fault."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(status, message)
        self.param, self.code = param, code


def create_app(page: Path, *, max_body: int, api_key: str | None = None, **options: Any) -> FastAPI:
    """Make an app that serves `page`/index.html at /, that folder at /static/, and the pages' style at /shared.css.

    Every error has OpenAI's shape, and a UserError is a 400. `options` are FastAPI's."""
    app = FastAPI(openapi_url=None, **options)  # its pages of docs load scripts from elsewhere
    app.add_middleware(_Guard, max_body=max_body, api_key=api_key)
    if api_key:  # a page of another site may then call, as it gets nothing without the key
        app.add_middleware(CORSMiddleware, allow_origins=["*"], allow_methods=["*"], allow_headers=["*"])
    for kind in HTTPException, RequestValidationError, UserError, Exception:
        app.add_exception_handler(kind, _answer_error)
    style = "".join(path.read_text(encoding="utf-8") for path in _STYLES)
    app.add_route("/", lambda _: FileResponse(page / "index.html"))
    app.add_route("/shared.css", lambda _: Response(style, media_type="text/css"))
    app.mount("/static", StaticFiles(directory=page))
    return app


def error_response(error: Exception) -> JSONResponse:
    """Describe an error as OpenAI's API does. What is not the user's mistake is told only to the server's log."""
    if isinstance(error, RequestValidationError):
        problem = error.errors()[0]
        field = next((part for part in problem["loc"][1:2] if isinstance(part, str)), None)
        message = f"{field}: {problem['msg']}" if field else "the body must be a JSON object, sent as application/json"
        error = Refusal(400, message, field)
    elif isinstance(error, UserError):
        error = Refusal(400, str(error))
    elif not isinstance(error, HTTPException):
        error = Refusal(500, "the server failed: its log has the cause")
    body = {
        "message": error.detail.encode(errors="backslashreplace").decode(),  # it may quote half a surrogate pair
        "type": "server_error" if error.status_code >= 500 else "invalid_request_error",
        "param": getattr(error, "param", None),
        "code": getattr(error, "code", None),
    }
    return JSONResponse({"error": body}, error.status_code, error.headers)


async def _answer_error(_: Request, error: Exception) -> JSONResponse:
    return error_response(error)


class _Guard:
    """Middleware that refuses strangers and large bodies, and adds the headers that confine a page."""

    def __init__(self, app: ASGIApp, max_body: int, api_key: str | None) -> None:
        self._app, self._max_body, self._api_key = app, max_body, api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers, received = Headers(scope=scope), 0

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            self._check_size(received)  # a chunked body states no length
            return message

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                own = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    own.setdefault(name, value)
            await send(message)

        app = self._app
        try:
            self._check_caller(headers, is_public=bool(_PUBLIC.fullmatch(scope["path"])))
            self._check_size(int(headers.get("content-length", 0)))
        except Refusal as refusal:
            app = error_response(refusal)
        await app(scope, receive_within_limit, send_with_headers)

    def _check_size(self, size: int) -> None:
        if size > self._max_body:  # Starlette's own limit answers in plain text, which clients do not show
            raise Refusal(413, f"the body is over the limit of {self._max_body:,} bytes", code="request_too_large")

    def _check_caller(self, headers: Headers, is_public: bool) -> None:
        if self._api_key:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            has_key = scheme.lower() == "bearer" and secrets.compare_digest(key.encode(), self._api_key.encode())
            if not has_key and not is_public:
                raise Refusal(401, "the API key is missing or wrong", code="invalid_api_key")
            return
        # A site can point its own name at this machine (DNS rebinding), but the browser then sends that name.
        host = headers.get("host", "")
        if not _THIS_MACHINE.fullmatch(host):
            raise Refusal(403, "a server with no API key answers only at localhost or 127.0.0.1")
        # A browser says which site a request is from. Other programs send neither header.
        is_own = headers.get("origin", f"http://{host}") == f"http://{host}"
        if not is_public and not (is_own and headers.get("sec-fetch-site", "none") in ("same-origin", "none")):
            raise Refusal(403, "a server with no API key does not answer the pages of other sites")
