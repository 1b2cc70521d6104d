"""Listening on a port, and running an app there."""

import asyncio
import errno
import ipaddress
import logging
import socket

import uvicorn
from starlette.types import ASGIApp

from tunebook.errors import UserError

_SECONDS_TO_FINISH = 5


def listen(port: int, host: str = "127.0.0.1", *, has_key: bool = False) -> socket.socket:
    """Take a port, or any free one for 0. Call it before the slow work, so that a busy port is reported at once."""
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 if there are both
        if not has_key and not ipaddress.ip_address(address[0]).is_loopback:
            raise UserError(f"--host {host} lets other machines in, so it needs an API key: set TUNEBOOK_API_KEY")
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise UserError(f"port {port} is in use: choose another --port, or 0 for any free one") from None
        raise UserError(f"cannot listen on {host}, port {port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio does so only for sockets that it makes
    return listener


def url_of(listener: socket.socket) -> str:
    """Give the address at which a browser on this machine finds the listener."""
    host, port, *_ = listener.getsockname()
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def make_server(app: ASGIApp) -> uvicorn.Server:
    """Make a quiet server. Its `run([listener])` ends at Ctrl-C or SIGTERM, once open requests have had a moment."""
    config = uvicorn.Config(
        app,
        log_level="warning",
        loop="asyncio",  # the same server, whichever of uvicorn's extras another package has installed
        http="h11",
        ws="none",
        timeout_graceful_shutdown=_SECONDS_TO_FINISH,
    )
    logging.getLogger("uvicorn.error").addFilter(_is_news)
    return uvicorn.Server(config)


def _is_news(record: logging.LogRecord) -> bool:
    """uvicorn says how many requests it cancels as it stops, and would then print a traceback for each."""
    return not (record.exc_info and record.exc_info[0] is asyncio.CancelledError)
