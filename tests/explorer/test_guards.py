"""What the explorer's server refuses, and what its SQL cannot do."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import buckets
import numpy as np
import psutil
import pytest
from browsing import get, messages, shown

import fcdb
from fcdb.explorer import workers

pytestmark = pytest.mark.slow


def test_every_address_needs_the_token_and_a_local_host(explorer):
    url, port = explorer.url, urlsplit(explorer.url).port
    for path in ("/", "/texts", "/panels/", "/panels/sql"):
        assert get(url, path).status == get(url, path, host="localhost:9").status == 200
        for token in ("", "é", url[-31:]):
            refused = get(url, path, token=token)
            assert refused.status == 403 and url[-20:].encode() not in refused.read()
        for host in (f"example.com:{port}", "127.0.0.1.example.com", "example.localhost"):
            assert get(url, path, host=host).status == 400
    assert get(url, "/nothing").status == 404 and get(url, "/nothing", token="").status == 403
    sockets = psutil.Process().net_connections()
    assert {s.laddr.ip for s in sockets if s.laddr.port == port} == {"127.0.0.1"}


def test_sql_cannot_reach_other_files_the_network_or_the_session(db, explorer, tmp_path):
    (secret := tmp_path / "secret.csv").write_text("word\nswordfish\n")
    links = {"link.csv": secret, "texts/link.csv": secret, "linked": tmp_path}
    for name, target in links.items():
        (db.path / name).symlink_to(target)
    before = sorted(db.path.parent.rglob("*"))
    with buckets.serving(buckets.Site(tmp_path)) as site:
        attempts = [
            *(f"FROM '{path}'" for path in (secret, f"{site.url}/secret.csv")),
            f"FROM 'fcdb://db/{os.path.relpath(secret, db.path)}'",
            *(
                f"FROM 'fcdb://db/{name}'"
                for name in ("link.csv", "texts/link.csv", "linked/secret.csv")
            ),
            f"FROM read_text('{secret}')",
            f"FROM query('FROM read_csv(''{secret}'')')",
            f"FROM glob('{tmp_path}/*')",
            f"COPY (SELECT 1) TO '{tmp_path}/out.csv'",
            "COPY (SELECT 1) TO 'fcdb://db/out.csv'",
            f"ATTACH '{tmp_path}/new.duckdb'",
            f"EXPLAIN ANALYZE COPY (SELECT 1) TO '{tmp_path}/out.csv'",
            *("INSTALL httpfs", "LOAD json", "SET lock_configuration = false", "DROP VIEW queries"),
            *("SELECT 1; CREATE TABLE mine AS SELECT 1", "FROM enable_logging()"),
        ]
        for statement in attempts:
            said = shown(explorer.url, "sql", statement=statement)
            assert (
                re.search("Error|The explorer|not a file|link", said) and "swordfish" not in said
            ), statement
        for where in (
            f"query_id IN (FROM '{secret}')",
            f"true); COPY (SELECT 1) TO '{tmp_path}/out.csv'; SELECT (true",
        ):
            said = shown(explorer.url, "texts", where=where)
            assert re.search("Error|The explorer", said) and "stored quer" not in said
        assert site.requests == []
    assert list(tmp_path.iterdir()) == [secret] and sorted(db.path.parent.rglob("*")) == before
    for name in links:
        (db.path / name).unlink()
    for statement in ("FROM queries", "DESCRIBE queries", "SUMMARIZE SELECT topic FROM queries"):
        assert "topic" in shown(explorer.url, "sql", statement=statement)
    np.save(vector := tmp_path / "vector.npy", np.ones(32))
    said = shown(explorer.url, "direction", of="named:resid", direction=vector)
    assert "Name the direction" in said


def test_sql_has_limits_and_the_explorer_outlives_them(explorer, monkeypatch):
    url = explorer.url
    sorted_rows = "SELECT list(range ORDER BY hash(range))[1] FROM range(500000000)"
    assert "Out of Memory" in shown(url, "sql", statement=sorted_rows)
    assert "Select 100 or fewer" in shown(url, "sql", statement=f"SELECT {'1, ' * 101}")
    assert len(shown(url, "sql", statement="SELECT repeat('x', 10000000)")) < 1000
    monkeypatch.setattr(workers, "SQL_SECONDS", 0.5)
    endless = "SELECT sum(hash(range)) FROM range(10000000000000)"
    assert "more than 0.5 seconds" in shown(url, "sql", statement=endless)
    monkeypatch.undo()
    # DuckDB's own limit does not count a single value.
    monkeypatch.setattr(workers, "SQL_BYTES", 10**8)
    long_value = "SELECT md5(repeat('x', n)) FROM (SELECT 400000000 + range AS n FROM range(9))"
    assert "more than 100.0 MB" in shown(url, "sql", statement=long_value)
    assert "42" in shown(url, "sql", statement="SELECT 6 * 7")


def test_a_scan_reports_its_progress(explorer):
    found = messages(explorer.url, "direction", experiment="texts")
    assert [m["share"] for m in found if m.get("step") == "Scanning the tokens"][-1] == 1


def test_the_command_serves_a_folder_without_writing_to_it(db, tmp_path):
    folder = shutil.copytree(
        db.path, tmp_path / "db", ignore=lambda *_: ["catalog.duckdb", ".locks"]
    )
    (opened := tmp_path / "opened").touch()
    browser = tmp_path / "browser"
    browser.write_text(f'#!/bin/sh\necho "$1" > {opened}\n')
    browser.chmod(0o755)

    def files():
        return {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}

    before, command = files(), [sys.executable, "-m", "fcdb", "explore", "--db", folder]
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    server = psutil.Popen(
        command,
        **pipes,
        text=True,
        env=os.environ | {"BROWSER": str(browser)},
        # A shell's background jobs ignore Ctrl-C, and so would the server if the tests are one.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        url = server.stdout.readline().strip()
        for view in ("", "texts", "text", "direction", "probe", "map", "sql"):
            found = messages(url, view, experiment="texts", query="t3")
            assert found[-1] == {"done": True} and 'class="warning"' not in str(found), view
        # The browser is given a ticket, which works once, and not the token.
        ticket = urlsplit(opened.read_text().strip()).path
        assert url[-20:] not in opened.read_text()
        assert get(url, ticket, token="").getheader("Location") == url
        assert get(url, ticket, token="").status == 403
        [worker] = server.children()
        assert not any("torch" in mapped.path for mapped in worker.memory_maps())
    finally:
        server.send_signal(signal.SIGINT)
        out, errors = server.communicate(timeout=30)
    assert (server.returncode, out) == (0, "") and url[-20:] not in errors
    assert files() == before and not worker.is_running()


def test_a_remote_database(db, tmp_path, monkeypatch):
    monkeypatch.setenv("FCDB_CACHE_DIR", str(tmp_path / "cache"))
    fcdb.open(shutil.copytree(db.path, tmp_path / "db")).write_index()
    with (
        buckets.serving(buckets.Site(tmp_path)) as site,
        fcdb.open(f"{site.url}/db")["texts"].explore() as remote,
    ):
        for view in ("texts", "text", "direction", "probe", "map", "sql"):
            arguments = {"experiment": "texts", "query": "t3"}
            assert shown(remote.url, view, **arguments) == shown(
                db.explore().url, view, **arguments
            )


def test_a_port_in_use_is_refused(db):
    refusal = pytest.raises(fcdb.FcdbError, match="Choose another `port`")
    with socket.create_server(("127.0.0.1", 0)) as taken, refusal:
        db.explore(port=taken.getsockname()[1])
