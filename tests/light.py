"""A fixture for tests that copy or change an experiment many times."""

import shutil

import fcdb

TABLES = {"geometry", "commitment"}


def light_database(stored, tmp_path, monkeypatch):
    """The stored database with two of its results. No catalog is kept, since that is slow."""
    for module in (
        "handles",
        "store.materialize",
        "store.copies.copying",
        "store.dropping",
        "store.leftovers",
    ):
        monkeypatch.setattr(f"fcdb.{module}.refresh_catalog", lambda *_, **__: None)

    def left_out(folder, names):
        return {*names} - TABLES if folder.endswith("results") else {"catalog.duckdb"}

    return fcdb.open(shutil.copytree(str(stored.path), tmp_path / "light", ignore=left_out))
