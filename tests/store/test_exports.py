"""Each export is read back by its own library, and compared with the experiment's own arrays."""

import io
import json
import os

import datasets
import first_release
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import scanned
import xarray as xr
from safetensors import safe_open

import fcdb
from fcdb.errors import FcdbError, NotFoundError, NotStoredError, StoreError, UsageError
from fcdb.store.exports import formats

FORMATS = ["parquet", "safetensors", "hf", "zarr"]


@pytest.fixture(autouse=True)
def _small_batches(monkeypatch):
    monkeypatch.setattr("fcdb.store.exports.rows.BATCH_BYTES", 2**17 + 1000)
    monkeypatch.setattr("fcdb.store.exports.rows.BLOCK_QUERIES", 23)
    monkeypatch.setattr("fcdb.store.exports.rows.GROUP_TOKENS", 700)
    monkeypatch.setattr("fcdb.store.exports.formats.DATASET_FILE_BYTES", 2**17)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


@pytest.fixture
def texts(tmp_path_factory):
    return scanned.database(tmp_path_factory.getbasetemp())["texts"]


def read_back(path, format):
    """Return the labels, the values of each layer, and the provenance."""
    if format == "safetensors":
        with safe_open(path, "np") as file:
            tensors, metadata = {n: file.get_tensor(n) for n in file.keys()}, file.metadata()  # noqa: SIM118
        labels = pd.read_parquet(io.BytesIO(tensors.pop("labels")))
        return labels, tensors, json.loads(metadata["fcdb_export"])
    if format == "zarr":
        opened = xr.open_zarr(path)
        states = opened.states.load()
        if "query" in states.dims:
            states = states.rename(query="query_id").stack(token=["query_id", "run"])
            states = states.reset_index("token").dropna("token").transpose("token", ...)
        labels = {name: c.values for name, c in states.coords.items() if c.dims == ("token",)}
        layers = {f"layer_{n}": states.sel(layer=n).values for n in states.layer.values}
        return pd.DataFrame(labels), layers, json.loads(opened.attrs["fcdb_export"])
    if format == "hf":
        loaded = datasets.load_dataset(str(path), split="train", cache_dir=f"{path}-cache")
        rows, card = loaded.to_pandas(), (path / "README.md").read_text()
        provenance = card.partition("```json")[2].rpartition("```")[0]
    else:
        rows, provenance = pd.read_parquet(path), pq.read_schema(path).metadata[b"fcdb_export"]
    names = [f"layer_{n}" for n in json.loads(provenance)["layers"]]
    return rows.drop(columns=names), {n: np.stack(rows[n]) for n in names}, json.loads(provenance)


@pytest.mark.parametrize("format", FORMATS)
def test_every_token_is_read_back(texts, tmp_path, format):
    where = "topic <> 'b'"
    path = texts.export(tmp_path / "out", format, layers="0,-2", where=where, quiet=True)
    labels, layers, provenance = read_back(path, format)

    layer = texts.manifest.shape.n_layers - 1
    assert list(layers) == ["layer_0", f"layer_{layer}"]
    expected = texts.token_states(layer, where=where)
    np.testing.assert_array_equal(layers[f"layer_{layer}"], expected.values, strict=True)
    for name in ("query_id", "run", "position", "token_id", "text", "topic", "size"):
        assert labels[name].tolist() == expected[name].values.tolist()
    table, states = scanned.reference(texts.path, 0)
    np.testing.assert_allclose(layers["layer_0"], states[scanned.rows_of(table, labels)], atol=1e-5)
    assert provenance["revision"] == texts.manifest.settings.revision
    assert provenance["fcdb_version"] == fcdb.__version__
    assert provenance["n_rows"] == len(labels)
    assert format != "hf" or len(list(path.glob("data/*"))) > 1


@pytest.mark.parametrize(
    ("format", "readout"), list(zip(FORMATS, ["mean", "last", "end", "answer"], strict=True))
)
def test_a_readout_is_read_back(stored, tmp_path, monkeypatch, format, readout):
    monkeypatch.setattr("fcdb.store.exports.rows.BATCH_BYTES", 6000)
    exp = stored["tiny"]
    path = exp.export(tmp_path / "out", format, readout=readout, quiet=True)
    labels, layers, provenance = read_back(path, format)

    states = exp.states(readout).compute()
    assert len(labels) == int(states.isel(layer=0, unit=0).notnull().sum())
    at = {"query": xr.DataArray([*labels.query_id]), "run": xr.DataArray([*labels.run])}
    np.testing.assert_array_equal(np.stack([*layers.values()], 1), states.sel(at))
    capital = labels[(labels.query_id == "capital") & (labels.run == "correct")].iloc[0]
    assert (capital.year, capital.correct) == (1789, "Paris. It lies on the Seine.")
    assert labels.year.isna().sum() == (labels.query_id != "capital").sum()
    if readout != "mean":
        run = exp.run("capital", "correct")
        assert capital.position == (run.n_stem if readout == "answer" else run.n_tokens - 1)
        assert capital.text == run.text[capital.position]
    assert str(stored.path.parents[1]) not in json.dumps(provenance)


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    """Only readouts of heads, in float16, grown by rows whose columns have other types."""
    database = fcdb.open(tmp_path_factory.mktemp("awkward"))
    odd = {"../up": "x", "layer_1": "mine", "run": 3, "my column": True, "n": 1, "mixed": 1}
    rows = [dict(text="The dose is safe.") | odd, dict(text="A loan.", n=2.5, mixed="b", late=4)]
    options = dict(sites="head_out", layers=1, tokens="last", store_dtype="float16")
    for some in (rows[:1], rows):
        scanned.ingest(database, "odd", queries=some, attention="none", **options)
    return database["odd"]


@pytest.mark.parametrize("format", ["safetensors", "hf", "zarr"])
def test_awkward_columns_and_float16(awkward, tmp_path, format):
    path = awkward.export(tmp_path / "deep" / "out", format, quiet=True)
    labels, layers, provenance = read_back(path, format)

    assert (provenance["site"], provenance["readout"]) == ("head_out", "last")
    expected = awkward.states().values.reshape(2, -1).astype(np.float16)
    np.testing.assert_array_equal(layers["layer_1"].reshape(2, -1), expected, strict=True)
    assert labels.query_text.tolist() == ["The dose is safe.", "A loan."]
    assert (labels.n.tolist(), labels.mixed.tolist()) == ([1, 2.5], ["1", "b"])
    assert (labels.user_layer_1[0], labels.user_run[0], labels.late[1]) == ("mine", 3, 4)
    assert labels["___up" if format == "zarr" else "../up"][0] == "x"
    assert set(os.listdir(path.parent)) <= {"out", "out-cache"}  # noqa: PTH208


def test_format_1_is_exported_without_its_models_path(tmp_path):
    folder = first_release.unpack(tmp_path, "grown")
    file = folder / "db" / "grown" / "manifest.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"model": "/home/ann/tuned"}))
    exp = fcdb.open(folder / "db")["grown"]
    for readout, expected in {None: exp.token_states(1), "end": exp.states("end")[:, :, 1]}.items():
        path = exp.export(tmp_path / f"{readout}.parquet", layers=1, readout=readout, quiet=True)
        labels, layers, provenance = read_back(path, "parquet")
        if readout:
            at = {"query": xr.DataArray([*labels.query_id]), "run": xr.DataArray([*labels.run])}
            expected = expected.sel(at)
        np.testing.assert_array_equal(layers["layer_1"], expected)
        assert provenance["model"] == "./tuned" and b"/home/ann" not in path.read_bytes()


def test_a_batch_is_small_whatever_the_selection(texts, tmp_path, monkeypatch):
    from fcdb.store.arrays import Activations

    sizes, take = [], Activations.take

    def measured(*arguments):
        sizes.append((values := take(*arguments)).nbytes)
        return values

    monkeypatch.setattr(Activations, "take", measured)
    texts.export(tmp_path / "all.safetensors", quiet=True)
    assert max(sizes) <= 2**17 + 1000 < sum(sizes) / 4


@pytest.mark.parametrize("format", ["parquet", "hf", "zarr"])
def test_only_an_export_is_replaced_and_only_if_asked(awkward, tmp_path, snapshot, format):
    path = awkward.export(tmp_path / "out", format, quiet=True)
    before = snapshot(tmp_path)
    with pytest.raises(UsageError, match="overwrite=True"):
        awkward.export(path, format)
    assert snapshot(tmp_path) == before

    awkward.export(path, format, where="late = 4", overwrite=True, quiet=True)
    assert snapshot(tmp_path) != before and len([*tmp_path.iterdir()]) == 1
    if path.is_dir():
        (path / "notes.txt").write_text("Mine")
        with pytest.raises(UsageError, match="may hold work of your own"):
            awkward.export(path, format, overwrite=True)


def test_a_failed_export_leaves_the_earlier_one(texts, tmp_path, monkeypatch, snapshot):
    path = texts.export(tmp_path / "out.safetensors", layers=0, quiet=True)
    before = snapshot(tmp_path)

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(formats.shutil, "copyfileobj", full_disk)
    with pytest.raises(StoreError, match="No space left"):
        texts.export(path, overwrite=True, quiet=True)
    monkeypatch.setattr("fcdb.store.exports.exporting.free_bytes", lambda _: 1000)
    with pytest.raises(StoreError, match=r"1\.0 kB is free"):
        texts.export(path, overwrite=True)
    assert snapshot(tmp_path) == before


def test_no_database_is_written_into(texts, awkward, tmp_path):
    (tmp_path / "link").symlink_to(texts.path)
    for folder in (texts.path.parent, tmp_path / "link", awkward.path.parent / "exports"):
        with pytest.raises(UsageError, match="is in the database"):
            texts.export(folder / "out.parquet")


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("out.csv", {}, UsageError, "names no format"),
        ("out", {"format": "npy"}, UsageError, "must be one of parquet"),
        ("out.zarr", {"format": "parquet"}, UsageError, "not zarr"),
        ("out.zarr", {"layers": 0}, NotStoredError, "layers=0"),
        ("out.zarr", {"layers": 99}, UsageError, "out of range"),
        ("out.zarr", {"layers": []}, UsageError, "at least one"),
        ("out.zarr", {"site": "resid"}, NotStoredError, "sites='resid'"),
        ("out.zarr", {"readout": "mean"}, NotStoredError, "tokens='mean'"),
        ("out.zarr", {"where": "false"}, NotFoundError, "nothing to export"),
        ("out.zarr", {"layer": 1}, FcdbError, "Did you mean layers"),
    ],
)
def test_bad_requests_write_nothing(awkward, tmp_path, name, options, error, message):
    with pytest.raises(error, match=message):
        awkward.export(tmp_path / name, **options)
    assert not [*tmp_path.iterdir()]


def add_a_variable(path):
    xr.Dataset({"mine": ("other", [1, 2])}).to_zarr(path, mode="a")


def add_a_column(path):
    table = pq.read_table(path)
    pq.write_table(table.append_column("mine", table["position"]), path)


def change_a_byte(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


EDITS = [
    ("a.zarr", "zarr", add_a_variable),
    ("a.zarr", "zarr", lambda path: change_a_byte(path / "states/0.0.0")),
    ("a", "hf", lambda path: change_a_byte(path / "README.md")),
    ("a", "hf", lambda path: (path / "data/train-00001.parquet").write_text("mine")),
    ("a.parquet", "parquet", add_a_column),
    ("a.parquet", "parquet", lambda path: pq.read_table(path).to_pandas().to_parquet(path)),
    ("a.safetensors", "safetensors", change_a_byte),
    ("a.bin", "safetensors", change_a_byte),
]


@pytest.mark.parametrize(("name", "format", "edit"), EDITS)
def test_an_export_that_was_edited_is_never_overwritten(
    stored, tmp_path, snapshot, name, format, edit
):
    def export(layer):
        stored["tiny"].export(tmp_path / name, format, layers=layer, overwrite=True, quiet=True)
        return snapshot(tmp_path)

    assert export(0) != export(1)
    edit(tmp_path / name)
    before = snapshot(tmp_path)
    with pytest.raises(fcdb.FcdbError, match="may hold work of your own"):
        export(2)
    assert snapshot(tmp_path) == before


KILLED_EXPORT = """
import os, sys, fcdb
database, target, n_renames = sys.argv[1:]
left = [int(n_renames)]

def stop_at_a_rename(event, arguments):
    if event == "os.rename" and target in map(str, arguments[:2]):
        left[0] -= 1
        if left[0] < 0:
            os._exit(0)

sys.addaudithook(stop_at_a_rename)
fcdb.open(database)["tiny"].export(target, layers=1, overwrite=True, quiet=True)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("n_renames", "layer"), [(0, 0), (1, 0), (2, 1)])
def test_a_killed_overwrite_leaves_one_whole_export(stored, tmp_path, python, n_renames, layer):
    target = stored["tiny"].export(tmp_path / "a.zarr", layers=0, quiet=True)
    python(KILLED_EXPORT, stored.path, target, n_renames)
    stored["tiny"].export(tmp_path / "b.zarr", layers=0, quiet=True)  # It clears drafts away.
    [left] = tmp_path.glob("a.zarr*")
    np.testing.assert_array_equal(
        xr.open_zarr(left)["states"].squeeze(), stored["tiny"].token_states(layer)
    )
