"""Aliases, revisions, adapters and refusals, against a stand-in for the hub on the loopback."""

import hashlib
import json
import os
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlparse

import pytest
import tiny
from peft import LoraConfig, get_peft_model
from reference import assert_matches_plain_passes

import fcdb

FIRST, SECOND, EARLY, TUNED, VISION, BOTH = (letter * 40 for letter in "abcdef")
QWEN = "Qwen/Qwen2-1.5B"
FILE = re.compile(r"/(?P<repo>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<file>.+)")
INFO = re.compile(r"/api/models/(?P<repo>[^/]+/[^/]+)(/(revision|tree)/(?P<revision>[^/]+).*)?")


class Hub(BaseHTTPRequestHandler):
    """Serves the folder of each commit in `server.refs`, and gates Meta's models."""

    def do_GET(self):
        path, server = urlparse(self.path).path, self.server
        if path == "/move-main":
            server.refs[QWEN]["main"] = SECOND
        server.is_limiting |= path == "/limit-rate"
        if server.is_limiting:
            return self.reply(200 if path == "/limit-rate" else 429)
        if "meta-llama/" in path:
            return self.reply(401, error="GatedRepo")
        if not (asked := INFO.fullmatch(path) or FILE.fullmatch(path)):
            return self.reply(200)
        if (refs := server.refs.get(asked["repo"])) is None:
            return self.reply(404, error="RepoNotFound")
        commit = refs.get(asked["revision"] or "main", asked["revision"])
        if not (folder := server.folder / commit).is_dir():
            return self.reply(404, error="RevisionNotFound")
        if asked.re is INFO:
            siblings = [{"rfilename": file.name} for file in folder.iterdir()]
            info = {"id": asked["repo"], "sha": commit, "siblings": siblings}
            return self.reply(200, json.dumps([] if "/tree/" in path else info).encode())
        if not (file := folder / asked["file"]).is_file():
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
import json, os, sys, time, urllib.request, fcdb
db, queries, outcomes = fcdb.open(sys.argv[1]), json.loads(sys.argv[2]), {}
def attempt(label, model, limit=1, **options):
    try:
        outcomes[label] = db.ingest(model, queries, limit=limit, quiet=True, **options).info()
    except fcdb.FcdbError as error:
        outcomes[label] = str(error)
def tell_the_hub(what):
    urllib.request.urlopen(os.environ["HF_ENDPOINT"] + what)

attempt("early", "qwen2-1.5b", revision="step1000")
for name in ("qwen2-1.5b", "llama-3.2-1b", "no/such", "a b", "lab/tuned", "lab/vision", "lab/both"):
    attempt(name, name)
attempt("no such revision", "qwen2-1.5b", revision="step9")
attempt("mixed", "qwen2-1.5b", revision="step1000", name="qwen2-1.5b")
attempt("tagged", "qwen2-1.5b", revision="v1")

tell_the_hub("/move-main")
attempt("moved", "qwen2-1.5b", 2)
attempt("pinned", "Qwen/Qwen2-1.5B", 2, revision="a" * 40)
outcomes["other commit"] = db.plan("qwen2-1.5b", queries, revision="b" * 40).folder.name
attempt("base moved", "lab/tuned", 2)
attempt("base pinned", "lab/tuned", 2, revision=outcomes["lab/tuned"]["revision"])

tell_the_hub("/limit-rate")
time.sleep = lambda _: None  # The hub's client waits before it tries again.
attempt("limited", "qwen2-1.5b", 2, revision="step1000")
attempt("not cached", "lab/other")
outcomes["patched"] = db["tuned"].patch("mlp", where="query_id = 'short'", quiet=True)
print(json.dumps(outcomes))
"""
QUERIES = tiny.RUNNABLE[1::-1]


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """A folder with each commit's files, and each commit's model and tokenizer."""
    folder = tmp_path_factory.mktemp("hub")
    models = {c: tiny.make_model("qwen2", seed) for seed, c in enumerate((FIRST, SECOND, EARLY))}
    models[VISION] = tiny.make_multimodal("mistral3")
    for commit, model in models.items():
        tiny.save(folder / commit, *model)
    base, tokenizer = tiny.make_model("qwen2")
    adapted = get_peft_model(base, LoraConfig(r=2, init_lora_weights=False)).eval()
    adapted.peft_config["default"].base_model_name_or_path = QWEN
    adapted.save_pretrained(folder / TUNED, save_embedding_layers=False)
    adapted.peft_config["default"].base_model_name_or_path = "lab/both"
    both = shutil.copytree(folder / FIRST, folder / BOTH)
    adapted.save_pretrained(both, save_embedding_layers=False)
    return folder, models | dict.fromkeys((TUNED, BOTH), (adapted, tokenizer))


@pytest.fixture(scope="module")
def outcomes(hub, python):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.is_limiting = hub[0], False
        server.refs = {
            QWEN: {"main": FIRST, "v1": FIRST, "step1000": EARLY},
            "lab/tuned": {"main": TUNED},
            "lab/both": {"main": BOTH},
            "lab/vision": {"main": VISION},
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        # The hub's client reads these once, so it needs a process of its own.
        environment = {name: value for name, value in os.environ.items() if name[:3] != "HF_"} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(hub[0] / "cache"),
            "no_proxy": "127.0.0.1",
        }
        arguments = (hub[0] / "db", json.dumps(QUERIES))
        try:
            return json.loads(python(SCRIPT, *arguments, env=environment, timeout=240))
        finally:
            server.shutdown()


def test_an_alias_downloads_its_model_and_records_the_commit(outcomes):
    info = outcomes["qwen2-1.5b"]
    assert (info["experiment"], info["model"]) == ("qwen2-1.5b", QWEN)
    assert (info["revision"], info["status"]) == (FIRST, "complete")


@pytest.mark.parametrize(
    ("name", "commit", "n_queries"),
    [
        ("qwen2-1.5b", FIRST, 2),
        ("qwen2-1.5b-step1000", EARLY, 2),
        ("tuned", TUNED, 2),
        ("vision", VISION, 1),
        ("both", BOTH, 1),
    ],
)
def test_each_experiment_has_its_own_commits_states(hub, outcomes, name, commit, n_queries):
    exp = fcdb.open(hub[0] / "db")[name]
    assert_matches_plain_passes(exp, *hub[1][commit], QUERIES[:n_queries])


def test_revisions_get_names_of_their_own_and_are_never_mixed(outcomes):
    assert outcomes["early"]["revision"] == EARLY
    assert outcomes["other commit"] == "qwen2-1.5b-bbbbbbbb"
    assert outcomes["tagged"]["experiment"] == "qwen2-1.5b"  # It has these weights already.
    assert f"revision '{FIRST}', not '{EARLY}'" in outcomes["mixed"]
    assert "has no such revision" in outcomes["no such revision"]


def test_another_revision_is_refused_until_the_first_is_pinned(outcomes):
    assert f"`revision='{FIRST}'`" in outcomes["moved"]
    assert (outcomes["pinned"]["experiment"], outcomes["pinned"]["n_stored"]) == ("qwen2-1.5b", 2)


def test_an_adapter_stays_on_the_commit_of_its_base(outcomes):
    info = outcomes["lab/tuned"]
    assert info["model"] == f"lab/tuned (adapter 'default'; on {QWEN})"
    assert info["revision"] == f"{TUNED}+{FIRST}"
    assert f"`revision='{TUNED}+{FIRST}'`" in outcomes["base moved"]
    assert outcomes["base pinned"]["n_stored"] == 2 and outcomes["patched"] > 0


def test_a_hub_that_limits_the_rate_stops_only_what_is_not_cached(outcomes):
    assert (outcomes["limited"]["revision"], outcomes["limited"]["n_stored"]) == (EARLY, 2)
    assert "limiting this machine's requests (429)" in outcomes["not cached"]


def test_a_gated_model_says_how_to_get_access(outcomes):
    assert "is gated" in outcomes["llama-3.2-1b"]
    assert "hf auth login" in outcomes["llama-3.2-1b"]


@pytest.mark.parametrize("name", ["no/such", "a b"])
def test_an_unknown_model_points_to_the_aliases(outcomes, name):
    assert f"There is no model {name!r}" in outcomes[name]
    assert "fcdb models" in outcomes[name]
