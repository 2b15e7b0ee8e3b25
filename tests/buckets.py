"""Servers on loopback for tests of remote databases: S3, a faulty network before it, and a site.

S3 is moto, unless FCDB_TEST_MINIO names MinIO's program. Clients always get static keys and an
endpoint, so that they look nowhere else for credentials.
"""

import http.client
import logging
import os
import re
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote

KEY, SECRET = "test-key-id", "test-secret-value"
MINIO = os.environ.get("FCDB_TEST_MINIO")


def environment(endpoint, cache):
    return {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "FCDB_CACHE_DIR": str(cache),
    }


def is_provider_variable(name):
    return name.startswith(("AWS_", "GOOGLE_", "SERVICE_ACCOUNT", "AZURE_"))


def admin(endpoint):
    """Return a client that is independent of fcdb's."""
    import boto3

    keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
    return boto3.client("s3", endpoint_url=endpoint, region_name="us-east-1", **keys)


@contextmanager
def serving(server):
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


@contextmanager
def moto():
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    with serving(make_server("127.0.0.1", 0, create_backend_app("s3"), threaded=True)) as server:
        yield f"http://127.0.0.1:{server.server_port}"


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"127.0.0.1:{free.getsockname()[1]}"


@contextmanager
def minio(program):
    with tempfile.TemporaryDirectory() as folder:
        address = free_address()
        with minio_process(program, folder, address):
            yield f"http://{address}"


@contextmanager
def minio_process(program, folder, address):
    """Run MinIO on the data in `folder`, and kill it at the end. A missing program is an error."""
    settings = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    settings |= {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
    command = [program, "server", f"{folder}/data", "--address", address, "--quiet"]
    env = {"PATH": os.environ["PATH"], "HOME": str(folder)} | settings
    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL) as server:
        try:
            while not _is_ready(address):
                assert server.poll() is None, "MinIO did not start."
                time.sleep(0.2)
            yield server
        finally:
            server.kill()


def _is_ready(address):
    with suppress(OSError):
        (connection := http.client.HTTPConnection(address)).request("GET", "/minio/health/cluster")
        return connection.getresponse().status == 200


def s3():
    return moto() if MINIO is None else minio(MINIO)


class Request(NamedTuple):
    method: str
    path: str
    n_bytes: int
    """In the answer's body."""
    authorization: str | None


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, handler, port=0):
        super().__init__(("127.0.0.1", port), handler)
        self.url, self.requests = f"http://127.0.0.1:{self.server_port}", []

    def handle_error(self, *_):
        """Clients are killed on purpose."""

    def count(self, action):
        """Return the result of a call, and the requests that it made."""
        self.requests.clear()
        return action(), list(self.requests)


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", headers=(), cut=False):
        sent = b"" if self.command == "HEAD" else body[: len(body) // 2] if cut else body
        request = self.command, unquote(self.path), len(sent), self.headers["Authorization"]
        self.server.requests.append(Request(*request))
        self.send_response_only(status)
        headers = {name.title(): value for name, value in dict(headers).items()}
        headers.pop("Transfer-Encoding", None)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(sent)
        self.close_connection |= cut


class Network(Server):
    """It passes requests on to S3, and counts them. `fault(method, path)` may wait, and may return:

    "drop" or a key of `ERRORS` to fail before S3 has the request; "cut" to lose some or all of the
    answer; "stall" to answer only after `stall_seconds`; or a function to call after S3 has it.
    """

    def __init__(self, endpoint, port=0):
        super().__init__(_Relay, port)
        self.upstream, self.fault = endpoint.removeprefix("http://"), lambda *_: None
        self.stall_seconds = 0


ERRORS = {
    "503": (503, "SlowDown"),
    "proxy": (502, None),
    "forbidden": (403, "AccessDenied"),
    "expired": (400, "ExpiredToken"),
    "too large": (400, "EntityTooLarge"),
    "full": (507, "XMinioStorageFull"),
}


class _Relay(Handler):
    connection_on = None

    def relay(self):
        body = self.rfile.read(size := int(self.headers.get("Content-Length", 0)))
        fault = self.server.fault(self.command, unquote(self.path))
        if fault == "drop" or len(body) < size:
            self.close_connection = True
            return
        if fault in ERRORS:
            status, code = ERRORS[fault]
            error = f"<Error><Code>{code}</Code><AWSAccessKeyId>{KEY}</AWSAccessKeyId></Error>"
            return self.answer(status, error.encode() if code else b"")
        self.connection_on = self.connection_on or http.client.HTTPConnection(self.server.upstream)
        self.connection_on.request(self.command, self.path, body, dict(self.headers))
        content = (response := self.connection_on.getresponse()).read()
        if callable(fault):
            fault()
        if fault == "stall":
            time.sleep(self.server.stall_seconds)
        if fault == "cut" and not content:
            self.close_connection = True
        else:
            self.answer(response.status, content, response.getheaders(), cut=fault == "cut")

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


class Site(Server):
    """It serves a folder's files, with no listing and no ETag. It also acts as the hub would.

    The hub wants a token, and sends a client on to another host, which must not get that.
    `limit()` may return the headers with which to answer a request with 429.
    """

    def __init__(self, folder, *, ranges=True, token=None, files_at=None):
        super().__init__(_Files)
        self.folder, self.ranges, self.token, self.files_at = folder, ranges, token, files_at
        self.limit = lambda: None


class _Files(Handler):
    def serve(self):
        site, path = self.server, self.path
        if self.headers["Authorization"] != (site.token and f"Bearer {site.token}"):
            return self.answer(401)
        if headers := site.limit():
            return self.answer(429, headers=headers)
        if site.files_at:
            if not (
                found := re.fullmatch(r"/datasets/lab/states/resolve/refs%2Fpr%2F1(/.*)", path)
            ):
                return self.answer(404)
            return self.answer(302, headers={"Location": f"{site.files_at}{found[1]}?signed=1"})
        if not (file := site.folder / unquote(path[1:].partition("?")[0])).is_file():
            return self.answer(404)
        data, headers = file.read_bytes(), {"Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}
        if site.ranges and (
            asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        ):
            first, last = int(asked[1]), min(int(asked[2]), len(data) - 1)
            headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
            return self.answer(206, data[first : last + 1], headers)
        self.answer(200, data, headers)

    do_GET = do_HEAD = serve
