"""Repair destroys nothing, and removal takes one experiment and all that is derived from it."""

import errno
import shutil

import duckdb
import pandas as pd
import pytest
import tiny
from damage import write_findings

import fcdb
from fcdb import errors
from fcdb.store.folder import ExperimentFolder

NOTES = pd.DataFrame({"note": [7]})


def holders(folder, text):
    """The files that have `text` in their name or their bytes."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return [
        f for f in files if text in str(f.relative_to(folder)) or text.encode() in f.read_bytes()
    ]


@pytest.mark.parametrize(
    "pattern",
    [
        "tiny/results/mine/all.parquet",
        "tiny/results/mine",
        "tiny/results",
        "tiny/commits/000000.json",
        "tiny/commits",
        "tiny/activations.zarr/hidden/c",
        "lenses/*/vocabulary.parquet",
        "lenses",
    ],
)
def test_repair_leaves_what_is_behind_an_unmounted_link(copy, tmp_path, snapshot, pattern):
    copy["tiny"].save("mine", NOTES)
    [path] = copy.path.glob(pattern)
    before = [snapshot(copy.path / name) for name in ("tiny", "lenses")]
    away = path.rename(tmp_path / "away")
    path.symlink_to(tmp_path / "unmounted")
    found = copy.verify(repair=True, quiet=True)
    assert found and all("link that leads out" in d.message and not d.repaired for d in found)
    path.unlink()
    away.rename(path)
    assert [snapshot(copy.path / name) for name in ("tiny", "lenses")] == before


@pytest.mark.parametrize("number", [errno.EACCES, errno.EIO])
def test_repair_leaves_what_the_system_will_not_read(copy, snapshot, monkeypatch, number):
    def refuse(*_, **__):
        raise OSError(number, "refused")

    before = [snapshot(copy.path / name) for name in ("tiny", "lenses")]
    for reader in ("os.pread", "zarr.Array.__getitem__"):
        with monkeypatch.context() as patched:
            patched.setattr(reader, refuse)
            found = copy.verify(repair=True, quiet=True)
        assert found and all("cannot be read" in d.message and not d.repaired for d in found)
    assert [snapshot(copy.path / name) for name in ("tiny", "lenses")] == before


def test_repair_sets_a_damaged_saved_table_aside(copy, cli):
    copy["tiny"].save("mine", NOTES)
    file = copy.path / "tiny/results/mine/all.parquet"
    file.write_bytes(damaged := file.read_bytes()[:-30])
    code, out, _ = cli("verify", "--repair", "--db", copy.path)
    [kept] = file.parent.iterdir()
    assert code == 0 and str(kept) in out and kept.read_bytes() == damaged
    assert copy.verify(quiet=True) == [] and "mine" not in copy["tiny"].info()["results"]


def test_an_experiment_behind_an_unmounted_link_is_not_left_out_in_silence(copy, tmp_path):
    (copy.path / "far").symlink_to(tmp_path / "unmounted")
    with pytest.warns(UserWarning, match="far leads nowhere"):
        assert copy.sql("select experiment from experiments").fetchall() == [("tiny",)]


def test_an_unrelated_folder_is_no_experiment(copy, llama_folder, snapshot):
    for folder in ("plan/0000", "commits", ".staging"):
        (copy.path / "site" / folder).mkdir(parents=True)
        (copy.path / "site" / folder / "notes.txt").write_text("mine")
    (copy.path / "site/manifest.json").write_text('{"name": "site", "format_version": 1}')
    before = snapshot(copy.path / "site")
    assert copy.experiments == ["tiny"] and copy.verify(repair=True, quiet=True) == []
    with pytest.raises(errors.NotFoundError, match="no experiment 'site'"):
        copy.remove("site")
    with pytest.raises(errors.StoreError, match="not an experiment"):
        copy.ingest(llama_folder, tiny.QUERIES, name="site")
    with duckdb.connect(fcdb.open(copy.path).path / "catalog.duckdb", read_only=True) as catalog:
        assert catalog.sql("select experiment from experiments").fetchall() == [("tiny",)]
    assert snapshot(copy.path / "site") == before


@pytest.mark.parametrize("name", ["teacher", "renamed"])
def test_removal_leaves_the_name_in_no_other_experiment(transferred, name):
    write_findings(ExperimentFolder(transferred.path, "pupil"), "The probe of teacher transfers.")
    (transferred.path / "teacher").rename(transferred.path / name)
    transferred.remove(name)
    assert holders(transferred.path, "teacher") == holders(transferred.path, name) == []
    kept = {"patching", "patch_curves", "patch_bands", "patch_tests"}
    assert set(transferred["pupil"].info()["results"]) == kept


def test_removal_keeps_the_transfers_of_other_experiments(transferred):
    shutil.copytree(transferred.path / "teacher", transferred.path / "spare")
    transferred.remove("spare")
    assert transferred["pupil"].info()["results"]["cross_transfer"] == "current"


def test_removal_takes_its_prompts_out_of_the_report_and_the_last_takes_the_catalog(
    db, llama_folder
):
    secret = dict(prompt="Zebedee is", correct="ill", incorrect="well")
    db.ingest(llama_folder, [secret], name="private", quiet=True)
    shutil.copytree(db.path / "private", db.path / "second")
    page = db.report(quiet=True)
    (notes := page.parent / "notes.txt").write_text("mine")
    assert holders(page.parent, "private")
    db.remove("private")
    assert [path for path in page.parent.rglob("*") if path.is_file()] == [notes]
    db.remove("second")
    assert holders(db.path, "second") == [] and not list(db.path.glob("*catalog*"))


@pytest.mark.parametrize(
    ("page", "figure", "is_kept"),
    [
        ("pupil, teacher-2", "pupil-probes.svg", True),
        ("pupil, tested by teacher.", "pupil-probes.svg", False),
        ("pupil, formerly", "formerly-probes.svg", False),
    ],
)
def test_removal_keeps_a_report_of_other_experiments_only(transferred, page, figure, is_kept):
    from fcdb.store.report_files import write_report_files

    out = transferred.path / "report"
    write_report_files(out, {"index.html": page.encode(), f"figures/{figure}": b"drawn"})
    transferred.remove("teacher")
    assert (out / "index.html").exists() == (out / "figures" / figure).exists() == is_kept
