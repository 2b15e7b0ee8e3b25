import gc
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from hypothesis import settings

import fcdb

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

os.environ["MPLBACKEND"] = "Agg"
REPOSITORY = Path(__file__).parents[1]
# A third of a short process's time would go to collecting garbage, as it imports and as it ends.
RARE_COLLECTIONS = "import atexit, gc; gc.set_threshold(50_000); atexit.register(gc.freeze)\n"


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


def pytest_collection_finish():
    # Otherwise every full collection goes through the million objects that the imports made.
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True, scope="session")
def _no_waiting_for_the_disk():
    """Flushing matters only if the power fails. `test_guards.py` checks that it is asked for."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: None)
        yield


@pytest.fixture(autouse=True)
def _no_database_from_the_environment(monkeypatch):
    monkeypatch.delenv("FCDB_DB", raising=False)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.fixture(autouse=True)
def _no_catalog_unless_it_is_tested(request, monkeypatch):
    """Writing catalog.duckdb is a third of a tiny ingest, and only other programs read it."""
    if request.path.parent.name not in ("api", "store", "system"):
        monkeypatch.setattr("fcdb.store.catalog_file._write", lambda *_: None)


@pytest.fixture
def checked_anew(monkeypatch):
    """For a test that breaks fcdb's own runners, which no model's signature covers."""
    monkeypatch.setattr("fcdb.model.fingerprint.model_signature", lambda *_: None)


@pytest.fixture
def db(tmp_path):
    return fcdb.open(tmp_path / "db")


@pytest.fixture(scope="session")
def llama():
    return tiny.make_model("llama")


@pytest.fixture(scope="session")
def llama_folder(tmp_path_factory, llama):
    return tiny.save(tmp_path_factory.mktemp("models") / "tiny-llama", *llama)


@pytest.fixture(scope="session")
def stored(tmp_path_factory, llama_folder):
    """For tests that only read: one analysed experiment, in several uneven partitions."""
    database = fcdb.open(tmp_path_factory.mktemp("stored") / "db")
    database.ingest(llama_folder, tiny.QUERIES, name="tiny", partition_tokens=64).analyze()
    return database


@pytest.fixture
def copy(stored, tmp_path):
    """The stored database, for a test that changes it."""
    return fcdb.open(shutil.copytree(stored.path, tmp_path / "db"))


@pytest.fixture(scope="session")
def _transferred(tmp_path_factory, llama_folder):
    database = fcdb.open(tmp_path_factory.mktemp("transferred") / "db")
    light = {"limit": 15, "template": "raw", "attention": "none", "quiet": True}
    for name in ("teacher", "pupil"):
        database.ingest(llama_folder, name=name, **light)
    database.transfer("teacher", "pupil", quiet=True)
    database["pupil"].patch("mlp", where="ordinal < 2", reverse=False, quiet=True)
    return database


@pytest.fixture
def transferred(_transferred, tmp_path):
    """A database to change, in which `pupil` has patches and has been tested by `teacher`."""
    return fcdb.open(shutil.copytree(_transferred.path, tmp_path / "db"))


@pytest.fixture
def grow(llama_folder):
    """Add a query to the experiment `tiny` of a copy of the stored database."""
    more = dict(id="more", prompt="Snow is", correct="cold", incorrect="hot")
    return lambda database, name="tiny": database.ingest(
        llama_folder, [*tiny.QUERIES, more], name=name, quiet=True
    )


@pytest.fixture
def public_data():
    """Find a public data file. They are not fcdb's to ship: see docs/development.md."""

    def find(name):
        folder = os.environ.get("FCDB_TEST_DATA")
        if not folder or not Path(folder, name).exists():
            pytest.skip(f"FCDB_TEST_DATA does not name a folder with the public file {name}")
        return Path(folder, name).resolve()

    return find


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run the command line in this process. Returns its exit code, stdout and stderr."""
    from fcdb.cli import main

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["fcdb", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code or 0, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def python():
    """Run Python code in a new process, and return its stdout."""

    def run(code, *arguments, **options):
        command = [sys.executable, "-c", RARE_COLLECTIONS + code, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on the path")
    quiet = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=quiet)


@pytest.fixture
def snapshot():
    """A digest of every file under a folder, to show that nothing changed."""
    return lambda folder: {
        path: hashlib.sha256(path.read_bytes()).hexdigest()
        for path in Path(folder).rglob("*")
        if path.is_file() and ".locks" not in path.parts
    }
