"""The explorer's web server. It checks each request, and reads nothing of the database itself."""

import base64
import hashlib
import secrets
import socket
from dataclasses import dataclass
from html import escape
from threading import Thread
from typing import Any, Self
from urllib.parse import urlencode

from flask import Flask, Response, abort, redirect, request
from werkzeug.serving import WSGIRequestHandler, make_server

from fcdb.errors import UsageError
from fcdb.explorer.workers import WorkerPool

HOST = "127.0.0.1"
FRAME_HEIGHT = 750
# The page's own script is known by its digest. No other can run, and nothing else can be loaded.
_POLICY = (
    "default-src 'none'; script-src 'sha256-{digest}'; connect-src 'self'; "
    "style-src 'unsafe-inline'; img-src data:; form-action 'none'; base-uri 'none'"
)
_HEADERS = {
    # Every address holds the token.
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
}
_NO_TOKEN = (
    "This address lacks the explorer's token, or has that of an earlier start. Use the one that "
    "fcdb printed."
)


class _Handler(WSGIRequestHandler):
    disable_nagle_algorithm = True  # A view's messages are small, and each should leave at once.

    def log(self, *_: Any) -> None:
        """Log nothing, since a request's line holds the token."""


class Server:
    """A running server of one database's explorer, in threads of this process."""

    def __init__(self, location: str, port: int | None) -> None:
        try:
            listener = socket.create_server((HOST, port or 0))
        except OSError as error:
            raise UsageError(
                f"Port {port} cannot be used ({error.strerror}). Choose another `--port`, or leave "
                "it out for any free one."
            ) from error
        with listener:
            self.port, self.token = listener.getsockname()[1], secrets.token_urlsafe(24)
            self.workers, self.is_running = WorkerPool(location, self.token), True
            self._tickets: dict[str, str] = {}
            self._http = make_server(
                HOST, self.port, self._app(), True, request_handler=_Handler, fd=listener.fileno()
            )
        Thread(target=self._http.serve_forever, args=(0.05,), daemon=True).start()

    def address(self, view: str = "", **arguments: str) -> str:
        return f"http://{HOST}:{self.port}/{view}?{urlencode(arguments | {'token': self.token})}"

    def single_use(self, address: str) -> str:
        """Return an address without the token, which leads to `address` once.

        A browser is started with it, because a program's arguments are visible to other users.
        """
        ticket = secrets.token_urlsafe(24)
        self._tickets[ticket] = address
        return f"http://{HOST}:{self.port}/open/{ticket}"

    def stop(self) -> None:
        if self.is_running:
            self.is_running = False
            self._http.shutdown()
            self.workers.stop()

    def _app(self) -> Flask:
        app, site = Flask(__name__, static_folder=None), self.workers.site
        digest = base64.b64encode(hashlib.sha256(site["script"].encode()).digest())
        policy = _POLICY.format(digest=digest.decode())
        # Another site could otherwise reach the server by pointing its own name at this machine.
        # The port is not checked, since an SSH tunnel may change it.
        app.config["TRUSTED_HOSTS"] = [HOST, "localhost"]

        @app.before_request
        def require_token() -> None:
            if request.routing_exception and request.routing_exception.code == 400:
                raise request.routing_exception
            given = request.args.get("token", "").encode()
            if request.endpoint != "enter" and not secrets.compare_digest(
                given, self.token.encode()
            ):
                abort(403, _NO_TOKEN)

        @app.after_request
        def add_headers(response: Response) -> Response:
            response.headers.update(_HEADERS | {"Content-Security-Policy": policy})
            return response

        @app.get("/open/<ticket>")
        def enter(ticket: str) -> Any:
            return redirect(self._tickets.pop(ticket, "") or abort(403, _NO_TOKEN))

        @app.get("/")
        @app.get("/<view>")
        def page(view: str = "") -> str:
            return str(site["page"]) if view in site["views"] else abort(404)

        @app.get("/panels/")
        @app.get("/panels/<view>")
        def panels(view: str = "") -> Response:
            """Stream a view's messages, one a line. Closing the connection cancels its work."""
            if view not in site["views"]:
                abort(404)
            lines = self.workers.run(view, request.args.to_dict(flat=False))
            return Response(lines, mimetype="application/x-ndjson")

        return app


_SERVERS: dict[tuple[str, int | None], Server] = {}


def server_of(location: str, port: int | None) -> Server:
    """Return a running server for a database. A notebook's cells all share one."""
    server = _SERVERS.get((location, port))
    if server is None or not server.is_running:
        server = _SERVERS[location, port] = Server(location, port)
    return server


@dataclass(frozen=True, repr=False)
class Explorer:
    """A running explorer. A notebook shows it in a frame, and `url` opens it in a browser.

    It runs until `stop` is called, a `with` block on it ends, or Python exits.
    """

    server: Server
    url: str

    def stop(self) -> None:
        """Stop the server, which every explorer of this database and port shares."""
        self.server.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"<fcdb explorer at {self.url}>"

    def _repr_html_(self) -> str:
        url = escape(self.url)
        return (
            f'<iframe src="{url}" title="fcdb explorer" width="100%" height="{FRAME_HEIGHT}" '
            f'style="border: 0"></iframe><a href="{url}" target="_blank">Open in a new tab</a>'
        )
