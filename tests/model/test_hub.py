"""Aliases, revisions and refusals, against a stand-in for the hub on the loopback address."""

import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlparse

import pytest
import tiny

FIRST, SECOND = "a" * 40, "b" * 40


class Hub(BaseHTTPRequestHandler):
    """Serves one model as Qwen/Qwen2-1.5B, and gates Meta's."""

    def do_GET(self):
        path, folder, head = urlparse(self.path).path, self.server.folder, self.server.head
        if path == "/move-main":
            self.server.head = SECOND
            return self.reply(200)
        if "meta-llama/" in path:
            return self.reply(401, error="GatedRepo")
        if "Qwen/Qwen2-1.5B" not in path:
            return self.reply(404, error="RepoNotFound")
        commit = FIRST if FIRST in path else head
        if path.startswith("/api/"):
            siblings = [{"rfilename": file.name} for file in folder.iterdir()]
            info = {"id": "Qwen/Qwen2-1.5B", "sha": commit, "siblings": siblings}
            return self.reply(200, json.dumps([] if "/tree/" in path else info).encode())
        file = folder / path.rpartition("/")[2]
        if not file.is_file():
            return self.reply(404, error="EntryNotFound", commit=commit)
        return self.reply(200, file.read_bytes(), commit=commit)

    do_HEAD = do_GET

    def reply(self, status, body=b"", error="", commit=""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        for name, value in (("X-Error-Code", error), ("X-Repo-Commit", commit)):
            if value:
                self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


SCRIPT = """
import json, os, sys, urllib.request, fcdb
db = fcdb.open(sys.argv[1])
def attempt(model, **options):
    try:
        return db.ingest(model, quiet=True, **options).info()
    except fcdb.FcdbError as error:
        return str(error)
names = ("qwen2-1.5b", "llama-3.2-1b", "no/such", "a b")
outcomes = {name: attempt(name, limit=2) for name in names}
urllib.request.urlopen(os.environ["HF_ENDPOINT"] + "/move-main")
outcomes["moved"] = attempt("qwen2-1.5b", limit=3)
outcomes["pinned"] = attempt("Qwen/Qwen2-1.5B", limit=3, revision="a" * 40)
print(json.dumps(outcomes))
"""


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory, python):
    folder = tmp_path_factory.mktemp("hub")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.head = tiny.save(folder / "model", *tiny.make_model("qwen2")), FIRST
        threading.Thread(target=server.serve_forever, daemon=True).start()
        # The hub's client reads these once, so it needs a process of its own.
        environment = {name: value for name, value in os.environ.items() if name[:3] != "HF_"} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(folder / "cache"),
            "no_proxy": "127.0.0.1",
        }
        try:
            return json.loads(python(SCRIPT, folder / "db", env=environment, timeout=120))
        finally:
            server.shutdown()


def test_an_alias_downloads_its_model_and_records_the_commit(outcomes):
    info = outcomes["qwen2-1.5b"]
    assert (info["experiment"], info["model"]) == ("qwen2-1.5b", "Qwen/Qwen2-1.5B")
    assert (info["revision"], info["status"]) == (FIRST, "complete")


def test_another_revision_is_refused_until_the_first_is_pinned(outcomes):
    assert f"--revision {FIRST}" in outcomes["moved"]
    assert outcomes["pinned"]["n_stored"] == 3


def test_a_gated_model_says_how_to_get_access(outcomes):
    assert "is gated" in outcomes["llama-3.2-1b"]
    assert "hf auth login" in outcomes["llama-3.2-1b"]


@pytest.mark.parametrize("name", ["no/such", "a b"])
def test_an_unknown_model_points_to_the_aliases(outcomes, name):
    assert f"There is no model {name!r}" in outcomes[name]
    assert "fcdb models" in outcomes[name]
