"""No read or write leaves the database through a link, nor does one add a writer."""

import os
import shutil
import warnings
from contextlib import suppress

import pandas as pd
import pytest

import fcdb
from fcdb import errors
from fcdb.store.folder import ExperimentFolder

NOTES = pd.DataFrame({"note": [7]})


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_work_in_a_copy_made_of_links_leaves_the_original_as_it_was(copy, grow, tmp_path):
    copy["tiny"].save("mine", NOTES)
    for lock in (".locks/tiny", ".locks/catalog.duckdb", "tiny/.lock"):
        (copy.path / lock).write_text("kept")
    before = contents(copy.path)
    linked = fcdb.open(shutil.copytree(copy.path, tmp_path / "linked", copy_function=os.link))
    (linked.path / "tiny/activations.zarr/hidden/c/0/0/0").unlink()
    assert [damage.repaired for damage in linked.verify(repair=True, quiet=True)] == [True]
    exp = grow(linked)
    exp.analyze("geometry", quiet=True)
    exp.save("mine", NOTES + 1, replace=True)
    exp.save("more", NOTES)
    assert linked.verify(quiet=True) == [] and exp.info()["n_stored"] == 7
    linked.remove("tiny")
    assert contents(copy.path) == before


def test_a_report_in_a_copy_made_of_links_leaves_the_original_as_it_was(db, llama_folder, tmp_path):
    db.ingest(llama_folder, template="raw", limit=1, name="tiny", quiet=True)
    db.report(quiet=True)
    marker = db.path / "report/.fcdb-report"
    marker.write_text(marker.read_text() + "figures/earlier.png\n")
    before = contents(db.path)
    linked = fcdb.open(shutil.copytree(db.path, tmp_path / "linked", copy_function=os.link))
    (linked.path / "tiny").rename(linked.path / "renamed")
    assert "renamed" in linked.report(quiet=True).read_text()
    assert contents(db.path) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("folder", "write"),
    [
        ("tiny/results", lambda db, _: db["tiny"].save("mine", NOTES + 1, replace=True)),
        ("tiny/results/mine", lambda db, _: db["tiny"].save("mine", NOTES + 1, replace=True)),
        ("tiny/plan", lambda db, grow: grow(db)),
        ("tiny/commits", lambda db, grow: grow(db)),
        ("tiny/activations.zarr", lambda db, grow: grow(db)),
        ("tiny/activations.zarr/hidden", lambda db, grow: grow(db)),
        ("tiny/activations.zarr/hidden/c/0", lambda db, grow: grow(db)),
    ],
)
def test_a_folder_linked_within_the_database_is_read_but_not_written(copy, grow, folder, write):
    copy["tiny"].save("mine", NOTES)
    outside = (copy.path / folder).rename(copy.path / "elsewhere")
    (copy.path / folder).symlink_to(outside)
    before = contents(outside)
    with pytest.raises(errors.StoreError, match=f"{folder} is a link"):
        write(copy, grow)
    assert contents(outside) == before
    assert copy.sql("select note from mine").fetchall() == [(7,)]
    assert copy["tiny"].states().compute().sizes["query"] == 6


SECRET = "the reader's own words"


@pytest.fixture
def received(db, llama_folder):
    exp = db.ingest(llama_folder, ["It is so."], layers=1, name="e", quiet=True)
    exp.save("notes", pd.DataFrame({"note": [SECRET]}))
    return db


def published(db, folder):
    """Copy, index and report on a database as far as it allows, and return what is written."""
    (folder := folder / "published").mkdir()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for publish in (
            lambda: db["e"].copy_to(folder / "copy", quiet=True),
            lambda: db.report(out=folder / "report", quiet=True),
            lambda: shutil.copy(db.write_index(), folder),
        ):
            with suppress(errors.FcdbError):
                publish()
    return list(contents(folder).values())


@pytest.mark.parametrize(
    "pattern",
    [
        *("e/results/notes/all.parquet", "e/results/notes", "e/results", "e/model.json"),
        *("e/manifest.json", "e/plan/0000/queries.parquet", "e/commits/000000.json"),
        *("e/activations.zarr/hidden/c/0/0/0", "lenses/*/lens.zarr/gain/c/0", "lenses"),
    ],
)
def test_no_link_is_followed_out_of_a_database(received, tmp_path, pattern):
    [link] = received.path.glob(pattern)
    private = link.rename(tmp_path / "private")
    link.symlink_to(private)
    secrets = [private.read_bytes()] if private.is_file() else contents(private).values()
    outputs = published(received, tmp_path)
    assert not [secret for secret in secrets for output in outputs if secret in output]
    if "results" in pattern:
        assert not any(b"own words" in output for output in outputs)
    found = received.verify(repair=True, quiet=True)
    assert f"{link} is a link that leads out" in found[0].message and link.is_symlink()


def test_a_file_that_was_not_committed_is_not_copied(received, tmp_path):
    (private := tmp_path / "private").write_text(SECRET)
    [lens] = received.path.glob("lenses/*/lens.zarr")
    (lens / "extra/c").mkdir(parents=True)
    (lens / "extra/c/0").symlink_to(private)
    shutil.copy(private, lens / "gain/c/7")
    assert SECRET.encode() not in published(received, tmp_path)
    assert fcdb.open(tmp_path / "published/copy").verify(quiet=True) == []
    assert [str(lens) in each.message for each in received.verify(quiet=True)] == [True, True]


def test_linked_folders_of_locks_and_drafts_are_not_followed(copy, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    for name in ("tiny", "lock", "unpublished"):
        (outside / name).write_text("mine")
    before = contents(outside)
    shutil.rmtree(copy.path / ".locks")
    for name in (".locks", ".draft-1", "tiny/.staging"):
        (copy.path / name).symlink_to(outside)
    copy["tiny"].save("mine", NOTES)
    assert contents(outside) == before and not (copy.path / "tiny/.staging").exists()


def test_a_report_touches_nothing_outside_its_folder(copy, tmp_path):
    from fcdb.store.report_files import MARKER, write_report_files

    out, files = copy.path / "report", {"index.html": b"page", "figures/a.svg": b"drawn"}
    (outside := tmp_path / "outside").mkdir()
    (outside / "a.svg").write_text("mine")
    out.symlink_to(outside)
    with pytest.raises(errors.UsageError, match="report is a link"):
        write_report_files(out, files)
    out.unlink()
    write_report_files(out, files)
    (out / "tables").symlink_to(outside)
    with (out / MARKER).open("a") as marker:
        marker.write(f"tables/a.svg\n../../outside/a.svg\n{outside}/a.svg\n")
    with pytest.raises(errors.UsageError, match="tables is a link"):
        write_report_files(out, files | {"tables/a.svg": b"drawn"})
    write_report_files(out, {"index.html": b"next"})
    assert contents(outside) == {outside / "a.svg": b"mine"}
    assert (out / "index.html").read_bytes() == b"next" and not (out / "figures/a.svg").exists()


@pytest.mark.parametrize("holder", [0, 1, 2])
def test_a_linked_experiment_has_one_writer_under_any_name(copy, tmp_path, holder):
    (tmp_path / "other").mkdir()
    paths = [copy.path / "tiny", copy.path / "alias", tmp_path / "other/linked"]
    for path in paths[1:]:
        path.symlink_to(paths[0])
    experiments = [fcdb.open(path.parent)[path.name] for path in paths]
    with ExperimentFolder(paths[holder].parent, paths[holder].name).lock():
        for exp in experiments:
            with pytest.raises(errors.StoreError, match="Another process is writing"):
                exp.save("mine", NOTES)
    experiments[holder - 1].save("mine", NOTES)
    assert experiments[holder].sql("select note from mine").fetchall() == [(7,)]


def test_a_link_adds_no_writer_to_an_experiment_that_is_being_made(copy):
    with ExperimentFolder(copy.path, "new").lock():
        shutil.copytree(copy.path / "tiny", copy.path / "new")
        (copy.path / "alias").symlink_to(copy.path / "new")
        with pytest.raises(errors.StoreError, match="Another process is writing"):
            copy["alias"].save("mine", NOTES)
