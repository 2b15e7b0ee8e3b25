"""No write reaches a file outside the database through a link, and no link adds a writer."""

import os
import shutil

import pandas as pd
import pytest

import fcdb
from fcdb import errors
from fcdb.store.folder import ExperimentFolder

NOTES = pd.DataFrame({"note": [7]})


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
@pytest.mark.parametrize("link", [os.link, os.symlink], ids=["hard", "symbolic"])
def test_work_in_a_copy_made_of_links_leaves_the_original_as_it_was(copy, grow, tmp_path, link):
    copy["tiny"].save("mine", NOTES)
    for lock in (".locks/tiny", ".locks/catalog.duckdb", "tiny/.lock"):
        (copy.path / lock).write_text("kept")
    before = contents(copy.path)
    linked = fcdb.open(shutil.copytree(copy.path, tmp_path / "linked", copy_function=link))
    (linked.path / "tiny/activations.zarr/hidden/c/0/0/0").unlink()
    assert [damage.repaired for damage in linked.verify(repair=True, quiet=True)] == [True]
    exp = grow(linked)
    exp.analyze("geometry", quiet=True)
    exp.save("mine", NOTES + 1, replace=True)
    exp.save("more", NOTES)
    assert linked.verify(quiet=True) == [] and exp.info()["n_stored"] == 7
    linked.remove("tiny")
    assert contents(copy.path) == before


@pytest.mark.parametrize("link", [os.link, os.symlink], ids=["hard", "symbolic"])
def test_a_report_in_a_copy_made_of_links_leaves_the_original_as_it_was(
    db, llama_folder, tmp_path, link
):
    db.ingest(llama_folder, template="raw", limit=1, name="tiny", quiet=True)
    db.report(quiet=True)
    marker = db.path / "report/.fcdb-report"
    marker.write_text(marker.read_text() + "figures/earlier.png\n")
    before = contents(db.path)
    linked = fcdb.open(shutil.copytree(db.path, tmp_path / "linked", copy_function=link))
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
def test_a_linked_folder_is_read_but_not_written(copy, grow, tmp_path, folder, write):
    copy["tiny"].save("mine", NOTES)
    outside = (copy.path / folder).rename(tmp_path / "outside")
    (copy.path / folder).symlink_to(outside)
    before = contents(outside)
    with pytest.raises(errors.StoreError, match=f"{folder} is a link"):
        write(copy, grow)
    assert contents(outside) == before
    assert copy.sql("select note from mine").fetchall() == [(7,)]
    assert copy["tiny"].states().compute().sizes["query"] == 6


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
