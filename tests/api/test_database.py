"""Where a database can be opened."""

import pytest

import fcdb
from fcdb import errors


@pytest.mark.parametrize("url", ["FTP://b", "file:///x", "cache::s3://b/x"])
def test_a_url_never_becomes_a_local_folder(url, tmp_path, monkeypatch, cli, llama_folder):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(errors.UsageError, match=r"URL.*local or mounted disk"):
        fcdb.open(url)
    code, _, err = cli("ingest", "--model", llama_folder, "--limit", 1, "--db", url)
    assert code == 1 and "URL" in err
    monkeypatch.setenv("FCDB_DB", url)
    with pytest.raises(errors.UsageError, match="URL"):
        fcdb.open()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["run:1", "runs/12:30/db", "./s3:/x"])
def test_a_folder_may_have_a_colon_in_its_name(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert fcdb.open(name).path == tmp_path / name


def test_a_report_is_not_written_to_a_url(stored, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(errors.UsageError, match="starts a URL, but a report"):
        stored.report(out="s3://bucket/report")
    assert not list(tmp_path.iterdir())


def test_an_arrays_label_and_a_torch_device_are_taken_as_arguments(db, llama_folder):
    import torch

    exp = db.ingest(llama_folder, ["a b", "c"], device=torch.device("cpu"), quiet=True)
    label = exp.states()["query"][1]
    for given in (label, label.values):
        assert exp.run(given).identical(exp.run(label.item()))
