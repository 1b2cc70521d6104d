"""Real servers on a loopback port, for tests."""

import contextlib
import threading

from tunebook.web.server import listen, make_server, url_of


@contextlib.contextmanager
def running(app):
    """Yields the URL. Requests wait in the listener's backlog until the server is up."""
    server = make_server(app)
    with listen(0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield url_of(listener)
        finally:
            server.should_exit = True
            thread.join()
