"""Cleaning removes what fcdb left, and nothing that a user or a running writer needs."""

import io
import shutil
import threading

import pytest
import scanned
from light import light_database

import fcdb
from fcdb.store.copies.destination import Destination
from fcdb.store.files import atomic_write
from fcdb.store.folder import ExperimentFolder
from fcdb.store.leftovers import cleaning_lenses

light = pytest.fixture(light_database, name="light")
QUIET = {"quiet": True}
UNUSED = "lenses/0123456789abcdef"


@pytest.fixture
def cluttered(light):
    [lens] = (light.path / "lenses").iterdir()
    shutil.copytree(lens, light.path / UNUSED)
    return light


def write(file):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("Some bytes")


def test_only_leftovers_go(cluttered, snapshot, monkeypatch, cli):
    root, exp, draft = cluttered.path, cluttered["tiny"], f".draft-{'0' * 32}"
    for name in [
        *(
            "notes.txt",
            "lenses/mine/a",
            f"lenses/{'f' * 16}/mine.txt",
            ".draft-of-paper/unpublished",
        ),
        *(
            "tiny/commits/mine.json",
            "tiny/results/notes/all.parquet.set-aside-1",
            ".copying/x/mine",
        ),
        "tiny/activations.zarr/hidden/c/0/99/0",
    ]:
        write(root / name)
    last = ExperimentFolder(root, "tiny").commit_file(len([*exp.path.glob("commits/0*")]) - 1)
    last.rename(f"{last}.set-aside-1")
    for folder in (root, exp.path / "results" / "geometry"):
        write(folder / draft / "unpublished")
    write(exp.path / ".staging" / "worker" / "shard")
    write(root / ".copying" / "other" / ".until-manifest.json")
    states, before = exp.states().compute(), snapshot(root)

    listed = cluttered.clean(dry_run=True, **QUIET)
    monkeypatch.setattr("sys.stdin", io.StringIO("n\n"))
    status, out, _ = cli("clean", "--db", root)
    assert status == 1 and UNUSED in out and snapshot(root) == before

    removed = cluttered.clean(**QUIET)
    assert set(removed) == set(listed) and len({each.kind for each in removed}) == 6
    gone = before.keys() - snapshot(root).keys()
    assert gone == {f for f in before if any(f.is_relative_to(each.path) for each in removed)}
    assert not [file for file in gone if "mine" in file.name or "notes" in str(file)]
    assert (root / ".draft-of-paper" / "unpublished").exists()
    assert (exp.path / "activations.zarr/hidden/c/0/99/0").exists()
    assert exp.states().compute().identical(states) and exp.load_lens().vocabulary
    assert cluttered.clean(**QUIET) == []


@pytest.mark.parametrize("doubt", ["manifest", "link", "writer"])
def test_lenses_stay_while_one_may_be_needed(cluttered, tmp_path, doubt):
    if doubt == "manifest":
        write(cluttered.path / "tiny" / "manifest.json")
    if doubt == "link":
        (cluttered.path / "unmounted").symlink_to(tmp_path / "nowhere")
    with ExperimentFolder(cluttered.path, "new" if doubt == "writer" else "tiny").lock():
        assert cluttered.clean(**QUIET) == []
    assert len([*(cluttered.path / "lenses").iterdir()]) == 2


def test_a_writer_of_another_experiment_keeps_only_its_own_files(cluttered):
    with (
        ExperimentFolder(cluttered.path, "tiny").lock(),
        atomic_write(cluttered.path / "a") as draft,
    ):
        draft.write_text("Under way")
        write(cluttered.path / "tiny" / ".staging" / "shard")
        assert [each.path for each in cluttered.clean(**QUIET)] == [cluttered.path / UNUSED]


def test_cleaning_at_every_step_of_a_copy_and_an_ingest(light, db, monkeypatch):
    removed = []

    def after_cleaning(method):
        def call(*arguments):
            removed.extend(db.clean(**QUIET))
            return method(*arguments)

        return call

    monkeypatch.setattr(Destination, "put", after_cleaning(Destination.put))
    for name in ("creating", "commit"):
        monkeypatch.setattr(ExperimentFolder, name, after_cleaning(getattr(ExperimentFolder, name)))
    light["tiny"].copy_to(db, layers=0, **QUIET)
    scanned.ingest(db, "new", queries=["It is."], seed=1)
    assert removed == [] and db.verify(**QUIET) == []

    db.remove("new")
    assert [each.kind for each in db.clean(**QUIET)] == ["unused lens"] and db.verify(**QUIET) == []


@pytest.mark.parametrize("writer", ["copy", "ingest"])
def test_a_new_writer_waits_for_a_cleaning(stored, cluttered, monkeypatch, writer):
    """The cleaning has found the lens unused, and removes it after the writer has begun."""
    [lens] = (stored.path / "lenses").iterdir()
    cluttered.remove("tiny")
    begun, lock = threading.Event(), ExperimentFolder.lock
    monkeypatch.setattr(ExperimentFolder, "lock", lambda self: begun.set() or lock(self))
    write_it = {
        "copy": lambda: stored["tiny"].copy_to(cluttered, **QUIET),
        "ingest": lambda: scanned.ingest(cluttered, "tiny", queries=["It is."]),
    }
    with cleaning_lenses(cluttered.path):
        (thread := threading.Thread(target=write_it[writer])).start()
        begun.wait()
        thread.join(0.5)
        assert cluttered.experiments == []
        shutil.rmtree(cluttered.path / "lenses" / lens.name)
    thread.join()
    assert cluttered.verify(**QUIET) == []


def test_an_empty_folder_is_left_as_it_is(tmp_path):
    assert fcdb.open(tmp_path / "none").clean() == [] and not [*tmp_path.iterdir()]
