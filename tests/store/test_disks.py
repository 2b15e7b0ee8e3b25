"""Disks that are read-only or full, that cannot flush a folder, or that need more than fsync."""

import errno
import fcntl
import os
import stat
from pathlib import Path

import pandas as pd
import pytest
import tiny

import fcdb
from fcdb import errors
from fcdb.store.files import replace_file, writing
from fcdb.store.report_files import write_report_files


def failure(number, *path):
    return OSError(number, os.strerror(number), *path)


@pytest.fixture
def refuse_writes(monkeypatch):
    """Make the system refuse changes under a folder. Permissions would not stop the superuser."""

    def refuse(folder, number):
        def guard(name, is_change=lambda *_, **__: True):
            call = getattr(os, name)

            def guarded(path, *others, **options):
                if Path(path).is_relative_to(folder) and is_change(*others, **options):
                    raise failure(number, str(path))
                return call(path, *others, **options)

            monkeypatch.setattr(os, name, guarded)

        guard("open", lambda flags, *_, **__: flags & (os.O_RDWR | os.O_WRONLY))
        for name in ("mkdir", "rename", "replace", "unlink"):
            guard(name)

    return refuse


WRITES = {
    "analyze": lambda db, _: db["pupil"].analyze(),
    "patch": lambda db, _: db["pupil"].patch("attn"),
    "save": lambda db, _: db["pupil"].save("mine", pd.DataFrame({"x": [1]})),
    "transfer": lambda db, _: db.transfer("pupil", "teacher"),
    "repair": lambda db, _: db.verify(repair=True),
    "remove": lambda db, _: db.remove("pupil"),
    "ingest": lambda db, model: db.ingest(model, tiny.QUERIES, name="new"),
}


@pytest.mark.parametrize("number", [errno.EROFS, errno.EACCES], ids=errno.errorcode.get)
def test_a_read_only_database_is_read_and_says_why_it_is_not_changed(
    transferred, refuse_writes, llama_folder, snapshot, number
):
    before = snapshot(transferred.path)
    refuse_writes(transferred.path, number)
    db = fcdb.open(transferred.path)
    for write in WRITES.values():
        with pytest.raises(errors.StoreError, match=rf"{os.strerror(number)}.*work in a copy"):
            write(db, llama_folder)
    with pytest.raises(errors.StoreError, match="Choose another `out`"):
        write_report_files(db.path / "report", {"index.html": b""})
    # A call with nothing left to do needs no write.
    assert db["teacher"].analyze("probes") == []
    db.transfer("teacher", "pupil")
    assert db["pupil"].patch("mlp", where="ordinal < 2", reverse=False) == 0
    assert db.verify() == [] and snapshot(db.path) == before


def test_a_read_only_experiment_behind_a_link_is_named(copy, refuse_writes, tmp_path):
    (linking := tmp_path / "linking").mkdir()
    (linking / "tiny").symlink_to(copy.path / "tiny")
    refuse_writes(copy.path, errno.EROFS)
    with pytest.raises(errors.StoreError, match=f"Writing to {copy.path / 'tiny'} failed"):
        fcdb.open(linking)["tiny"].save("mine", pd.DataFrame({"x": [1]}))


def test_a_full_disk_is_named_and_another_files_error_is_left_alone(copy, refuse_writes, tmp_path):
    refuse_writes(copy.path / "tiny/results", errno.ENOSPC)
    with pytest.raises(errors.StoreError, match=r"No space left on device. What was committed"):
        copy["tiny"].save("mine", pd.DataFrame({"x": [1]}))
    with pytest.raises(FileNotFoundError), writing(copy.path, ""):
        (tmp_path / "a study's own file").read_text()


def fail_fsync(monkeypatch, is_kind, number):
    def fsync(descriptor):
        if is_kind(os.fstat(descriptor).st_mode):
            raise failure(number)

    monkeypatch.setattr(os, "fsync", fsync)


def test_a_disk_that_cannot_flush_folders_is_written(db, llama_folder, monkeypatch):
    fail_fsync(monkeypatch, stat.S_ISDIR, errno.EINVAL)
    assert db.ingest(llama_folder, tiny.QUERIES[:1]).info()["status"] == "complete"
    assert db.verify() == []


@pytest.mark.parametrize(
    ("is_kind", "number"), [(stat.S_ISDIR, errno.EIO), (stat.S_ISREG, errno.EINVAL)]
)
def test_any_other_failure_to_flush_is_an_error(copy, monkeypatch, is_kind, number):
    fail_fsync(monkeypatch, is_kind, number)
    with pytest.raises(errors.StoreError, match=os.strerror(number)):
        copy["tiny"].save("mine", pd.DataFrame({"x": [1]}))


@pytest.mark.parametrize("is_supported", [True, False])
def test_macos_empties_the_drives_cache_before_and_after_the_rename(
    tmp_path, monkeypatch, is_supported
):
    target, flushes = tmp_path / "file", []

    def control(_, command):
        flushes.append((command, target.exists()))
        if not is_supported:
            raise failure(errno.ENOTSUP)

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    replace_file(target, b"whole")
    assert flushes == [(51, False), (51, True)] and target.read_bytes() == b"whole"


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK], ids=errno.errorcode.get)
def test_a_disk_without_locks_is_read_and_says_why_it_is_not_written(
    transferred, llama_folder, monkeypatch, snapshot, tmp_path, number
):
    def flock(*_):
        raise failure(number)

    (transferred.path / "catalog.duckdb").unlink()  # Opening the database would write it again.
    before, states = snapshot(transferred.path), transferred["pupil"].states().compute()
    monkeypatch.setattr(fcntl, "flock", flock)
    db = fcdb.open(transferred.path)
    elsewhere = (
        lambda db, _: db["pupil"].copy_to(tmp_path / "copy"),
        lambda db, _: db["pupil"].export(tmp_path / "out.parquet", layers=1),
    )
    for write in (*WRITES.values(), *elsewhere):
        with pytest.raises(errors.StoreError, match=r"does not support file locks.*another disk"):
            write(db, llama_folder)
    assert db["pupil"].states().compute().equals(states) and db["teacher"].analyze("probes") == []
    assert db.verify() == [] and snapshot(db.path) == before
