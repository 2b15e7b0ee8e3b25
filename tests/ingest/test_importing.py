"""Importing activations: every source, against the NumPy arrays that went in."""

import json
import os
import pickle
import shutil
import threading

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

import fcdb
from fcdb.errors import FcdbError, NotFoundError, SettingsMismatchError, UsageError

RNG = np.random.default_rng(0)
VECTORS = RNG.normal(size=(12, 2, 8)).astype(np.float32)
RAGGED = [RNG.normal(size=(2, 1 + n % 5, 8)).astype(np.float32) for n in range(12)]
ROWS = [{"id": f"img{n}", "kind": "ab"[n % 2]} for n in range(12)]
TEXTS = [
    {"id": f"t{n}", "text": text, "topic": topic, "grade": grade}
    for n, (text, topic, grade) in enumerate(
        [("The dose is safe.", "a", 1), ("A loan is not a dose.", "b", 2), ("North.", None, 3)]
    )
]


@pytest.fixture
def put(db):
    return lambda *given, **options: db.import_activations(*given, quiet=True, **options)


def vectors_of(exp):
    return exp.states().isel(run=0).values


def tokens_of(exp):
    layers = exp.manifest.captures[0].layers
    return np.stack([exp.token_states(layer).values for layer in layers])


def as_vllm(file, values, ids):
    states = torch.tensor(values).transpose(0, 1).contiguous().bfloat16()
    save_file({"hidden_states": states, "token_ids": torch.tensor(ids)}, file)
    file.with_name(f"{file.name}.lock").touch()
    return states.transpose(0, 1).float().numpy()


def test_one_vector_for_each_query_and_layer(put):
    exp = put(VECTORS, ROWS, layers=[8, 4], model="vit")
    for readout in ("last", "mean", "max", "first"):
        np.testing.assert_array_equal(exp.states(readout).isel(run=0), VECTORS[:, ::-1])
    states = exp.states()
    assert states["layer"].values.tolist() == [4, 8] and states["depth"].isnull().all()
    assert states["query"].values.tolist() == [row["id"] for row in ROWS]
    assert exp.sql("SELECT model, lens, format_version FROM experiments").fetchall() == [
        ("vit", None, 3)
    ]
    deep = put(VECTORS[:, 0], [f"Text {n}" for n in range(12)], name="flat", layers=6, n_blocks=12)
    assert deep.states()["depth"].item() == 0.5
    assert deep.sql("SELECT text FROM queries").fetchall()[3] == ("Text 3",)


@settings(max_examples=12)
@given(
    lengths=st.lists(st.integers(1, 40), min_size=1, max_size=9),
    dims=st.permutations(["layer", "token", "unit"]),
    dtype=st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64]),
    store_dtype=st.sampled_from([None, "float16", "float32"]),
)
def test_any_lengths_order_and_type(tmp_path_factory, lengths, dims, dtype, store_dtype):
    seeded = torch.Generator().manual_seed(sum(lengths))
    tensors = [torch.randn(3, n, 8, generator=seeded).to(dtype).requires_grad_() for n in lengths]
    axes = [["layer", "token", "unit"].index(dim) for dim in dims]
    db = fcdb.open(tmp_path_factory.mktemp("any"))
    with pytest.MonkeyPatch.context() as patch:  # Partitions of 16 tokens.
        patch.setattr("fcdb.ingest.importing.manifests.MAX_PARTITION_TOKENS", 16)
        exp = db.import_activations(
            (t.permute(axes) for t in tensors), dims=dims, store_dtype=store_dtype, quiet=True
        )
    expected = torch.cat(tensors, 1).detach().double().numpy().astype(store_dtype or "float32")
    np.testing.assert_array_equal(tokens_of(exp), expected)
    assert exp.sql("SELECT list(n_tokens ORDER BY query_id) FROM runs").fetchall() == [(lengths,)]
    assert db.verify(quiet=True) == []


def test_batches_blocks_and_a_reused_buffer(put, monkeypatch):
    def reusing():
        buffer = np.empty_like(VECTORS[:4])
        for start in range(0, 12, 4):
            buffer[:] = VECTORS[start : start + 4]
            yield buffer

    np.testing.assert_array_equal(
        vectors_of(put(reusing(), ROWS, dims="query,layer,unit")), VECTORS
    )
    monkeypatch.setattr("fcdb.ingest.importing.arrays.BLOCK_VALUES", 80)
    sources = {
        "big_endian": (VECTORS.astype(">f4"), None),
        "layers_first": (VECTORS.swapaxes(0, 1), "layer,query,unit"),
        "lists": (VECTORS.tolist(), None),
        "tuples": ([tuple(torch.tensor(query)) for query in VECTORS], None),
        "labelled": (xr.DataArray(VECTORS.T, dims=["unit", "layer", "query"]), None),
    }
    for name, (source, dims) in sources.items():
        exp = put(source, name=name, dims=dims, layers="4,8")
        np.testing.assert_array_equal(vectors_of(exp), VECTORS)
    many = RNG.normal(size=(2100, 4)).astype(np.float32)
    np.testing.assert_array_equal(vectors_of(put(pd.DataFrame(many), name="many"))[:, 0], many)


def test_a_changed_copy_on_write_map_keeps_its_changes(put, tmp_path):
    np.save(tmp_path / "a.npy", VECTORS)
    mapped = np.load(tmp_path / "a.npy", mmap_mode="c")
    mapped += 1
    np.testing.assert_array_equal(vectors_of(put(mapped)), VECTORS + 1)
    np.testing.assert_array_equal(mapped, VECTORS + 1)


def test_files_need_no_torch_and_leave_no_path(db, tmp_path, python):
    np.save(tmp_path / "all.npy", np.asfortranarray(VECTORS))
    narrow = torch.tensor(VECTORS).bfloat16()
    save_file({"acts": narrow, "mask": torch.ones(12)}, tmp_path / "all.safetensors")
    code = """import sys, fcdb
db, folder = fcdb.open(sys.argv[1]), sys.argv[2]
db.import_activations(f"{folder}/all.npy", name="a", model=f"{folder}/my-vit")
db.import_activations(f"{folder}/all.safetensors", name="b", tensor="acts")
print("torch" in sys.modules)"""
    assert python(code, db.path, tmp_path).strip() == "False"
    np.testing.assert_array_equal(vectors_of(db["a"]), VECTORS)
    np.testing.assert_array_equal(vectors_of(db["b"]), narrow.float())
    assert db["a"].manifest.model == "./my-vit"
    assert tmp_path.name not in (db["a"].path / "manifest.json").read_text()
    with pytest.raises(UsageError, match=r"acts, mask|mask, acts"):
        db.import_activations(tmp_path / "all.safetensors")


@pytest.fixture
def files(tmp_path):
    (folder := tmp_path / "acts [1]").mkdir()
    for number, values in enumerate(RAGGED):
        np.save(folder / f"clip_{number}.npy", values)
    return [folder / f"clip_{number}.npy" for number in range(12)]


def test_a_file_for_each_query(put, files, db, cli, tmp_path):
    folder, expected = files[0].parent, np.concatenate(RAGGED, 1)
    for name, source in {"folder": folder, "glob": tmp_path / "*/*.npy", "list": files}.items():
        np.testing.assert_array_equal(tokens_of(put(source, ROWS, name=name)), expected)
    assert put(folder).states()["query"].values.tolist() == [file.stem for file in files]

    order = RNG.permutation(12)
    rows = pd.DataFrame({"audio": [f"raw/clip_{n}.wav" for n in order]})
    rows.to_csv(tmp_path / "rows.csv", index=False)
    options = ["--queries", tmp_path / "rows.csv", "--name", "named", "--db", db.path]
    assert cli("import", *sorted(files), *options)[:2] == (0, "named: 12 queries stored\n")
    shuffled = np.concatenate([RAGGED[n] for n in order], 1)
    np.testing.assert_array_equal(tokens_of(db["named"]), shuffled)

    with pytest.raises(UsageError, match=r"alphabetically, with clip_10.npy before clip_2.npy"):
        put(sorted(files), ROWS, name="doubtful")
    with pytest.raises(UsageError, match=r"names most of the files, but not clip_3.npy"):
        put(folder, rows.replace("raw/clip_3.wav", "typo"), name="doubtful")


def test_vllm_files(put, tmp_path):
    ids = [[5, 6, 7], [5, 9]]
    values = [RNG.normal(size=(3, len(each), 8)).astype(np.float32) for each in ids]
    files = [tmp_path / f"cmpl-{letter * 16}-0.safetensors" for letter in "ba"]
    expected = [as_vllm(*entry) for entry in zip(files, values, ids, strict=True)]
    exp = put(files, ["One.", "Two."], layers=[2, 9, 17])
    np.testing.assert_array_equal(tokens_of(exp), np.concatenate(expected, 1))
    assert exp.token_states(9)["token_id"].values.tolist() == [5, 6, 7, 5, 9]
    np.testing.assert_allclose(exp.states("mean")[0, 0], expected[0][:, 1:].mean(1), atol=1e-6)
    assert exp.manifest.origin.source == "vllm"
    np.testing.assert_array_equal(tokens_of(put(files[0], name="one", layers="1:4")), expected[0])
    with pytest.raises(UsageError, match="eagle_aux_hidden_state_layer_ids"):
        put(files, name="x")
    with pytest.raises(UsageError, match="random names"):
        put(tmp_path, ["One.", "Two."], name="x", layers=[2, 9, 17])


def test_tokens_from_lists_or_a_column(put):
    rows = [
        {"Words": json.dumps([f"w{n}" for n in range(v.shape[1])]), "TEXT": "A"} for v in RAGGED
    ]
    with pytest.raises(FcdbError, match="'pieces', but query 'q001' has only Words, text"):
        put(RAGGED, rows, tokens="pieces")
    exp = put(RAGGED, rows, tokens="words", token_ids=[np.arange(v.shape[1]) for v in RAGGED])
    rows = exp.sql("SELECT DISTINCT position, token_id, text FROM tokens ORDER BY 1").fetchall()
    assert rows == [(n, n, f"w{n}") for n in range(5)]
    with pytest.raises(FcdbError, match=r"'q002' has activations for 2 tokens, but .* has 1"):
        put(RAGGED, name="x", tokens=[["a"]] * 12)


@pytest.fixture(scope="module")
def captured(tmp_path_factory, llama_folder):
    db = fcdb.open(tmp_path_factory.mktemp("captured"))
    options = {"layers": [1, 2], "attention": "none", "quiet": True}
    db.ingest(llama_folder, TEXTS, name="texts", sites="resid,head_out", **options)
    db.ingest(llama_folder, tiny.QUERIES, name="pairs", **options)
    return db


@pytest.mark.parametrize("format", ["parquet", "safetensors", "hf", "zarr"])
def test_exports_come_back_with_their_labels(format, captured, put, db, tmp_path, monkeypatch):
    def again(name, exp, **options):
        return put(exp.export(tmp_path / name, format=format, quiet=True, **options), name=name)

    monkeypatch.setattr("fcdb.store.exports.rows.BATCH_BYTES", 2000)  # Batches end within runs.
    monkeypatch.setattr("fcdb.ingest.importing.exports.MAX_BATCH_ROWS", 5)
    texts, pairs = captured["texts"], captured["pairs"]
    heads = again("heads", texts, site="head_out")
    xr.testing.assert_equal(heads.token_states(2), texts.token_states(2, site="head_out"))
    xr.testing.assert_allclose(heads.states("mean"), texts.states("mean", site="head_out"))
    assert (heads.manifest.model, heads.manifest.settings.revision) == (
        texts.manifest.model,
        texts.manifest.settings.revision,
    )
    assert heads.manifest.origin.export["experiment"] == "texts"
    assert heads.copy_to(tmp_path / "copy", quiet=True) and db.verify(quiet=True) == []

    answers, expected = again("answers", pairs, readout="answer"), pairs.states("answer")
    got = answers.states().sel(run=expected["run"])
    np.testing.assert_array_equal(got, expected.sel(query=got["query"]))
    assert got["prompt"].values.tolist() == expected["prompt"].values.tolist()

    pooled = again("pooled", texts, over="position > 0 AND topic = 'b'")
    assert pooled.sql("SELECT query_id, text, status = 'ok' FROM queries").fetchall() == [
        (row["id"], row["text"], row["topic"] == "b") for row in TEXTS
    ]
    twice = again("twice", heads, site="head_out", layers=2)
    xr.testing.assert_equal(twice.token_states(), heads.token_states(2))


@pytest.mark.parametrize("format", ["parquet", "safetensors", "hf", "zarr"])
def test_exported_labels_of_runs_and_tokens_stay_with_them(format, captured, put, tmp_path):
    exp = captured["pairs"].copy_to(tmp_path / "labelled", quiet=True)
    tokens = exp.sql("SELECT query_id, run, position FROM tokens WHERE position % 3 > 0").df()
    is_odd = tokens.position % 2 == 1
    exp.annotate(tokens.assign(**{"a/b": is_odd, "a_b": tokens.position, "tag": tokens.run}))
    exp.annotate(exp.sql("SELECT query_id, run, n_tokens / 2 AS half FROM runs").df()[1:])
    back = put(exp.export(tmp_path / "all", format=format, quiet=True))
    of_runs = "SELECT query_id, run, half FROM runs ORDER BY ALL"
    of_tokens = 'SELECT query_id, run, position, "a/b", a_b, tag FROM tokens ORDER BY ALL'
    for statement in (of_runs, of_tokens):
        pd.testing.assert_frame_equal(back.sql(statement).df(), exp.sql(statement).df())
    assert "tag" not in back.sql("FROM queries").columns
    labels = [each.token_states(1, where="a_b = 2") for each in (back, exp)]
    assert labels[0]["half"].sum() == labels[1]["half"].sum() > 0
    pooled = put(exp.export(tmp_path / "mean", format=format, readout="mean", quiet=True), name="m")
    assert pooled.sql(of_runs).fetchall() == exp.sql(of_runs).fetchall()


def test_damaged_and_unsafe_exports_are_refused(captured, put, db, tmp_path):
    file, folder = (
        captured["texts"].export(tmp_path / n, quiet=True) for n in ("a.safetensors", "a.zarr")
    )
    with pytest.raises(FcdbError, match="Row 1 has the id 't2'"):
        put(file, TEXTS[::-1])
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    with pytest.raises(UsageError, match="has changed"):
        put(file)
    metadata = folder / "run" / ".zarray"
    metadata.write_text(metadata.read_text().replace("vlen-utf8", "pickle"))
    with pytest.raises(UsageError, match="codec 'pickle'"):
        put(folder)
    assert db.experiments == []


class Trap:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return open, (str(self.file), "w")


def test_no_pickle_is_loaded(put, tmp_path):
    trap = Trap(tmp_path / "sprung")
    np.save(tmp_path / "objects.npy", np.array([trap]))
    (tmp_path / "many").mkdir()
    for name in ("a.pt", "a.pkl", "many/0.pt", "renamed.npy"):
        (tmp_path / name).write_bytes(pickle.dumps(trap))
    for name in ("objects.npy", "a.pt", "a.pkl", "many"):
        with pytest.raises(UsageError, match="load it yourself"):
            put(tmp_path / name)
    with pytest.raises(UsageError, match="cannot be read"):
        put(tmp_path / "renamed.npy")
    with pytest.raises(NotFoundError, match="no file or folder"):
        put(tmp_path / "absent.npy")
    assert not trap.file.exists()


def spoilt(value, dtype=torch.float32):
    tensors = [torch.tensor(values).to(dtype) for values in RAGGED]
    tensors[9][1, 2, 3] = value
    return tensors


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (spoilt(np.nan), {}, r"'img9' has NaN or infinity at layer 8 \(position 2, unit 3\)"),
        (spoilt(-np.inf, torch.bfloat16), {"layers": [8, 4]}, "'img9' has NaN .* at layer 4"),
        (spoilt(np.inf, torch.float16), {}, "'img9' has NaN or infinity at layer 8"),
        (spoilt(7e4), {"store_dtype": "float16"}, "'img9' .* at layer 8, which overflows float16"),
        (spoilt(1e40, torch.float64), {}, "'img9' .* overflows float32"),
        (VECTORS[:11], {}, "12 rows, but activations for 11 queries"),
        (iter(RAGGED[:11]), {}, "12 rows, but activations for 11 queries"),
        (iter(RAGGED * 2), {}, "12 rows, but activations for 24 queries"),
        (VECTORS, {"layers": 4}, "has 2 layer.*query,token,unit"),
        (VECTORS, {"layers": [4, 4]}, "number once"),
        (VECTORS, {"layers": [0, -1]}, "counted from 0"),
        (VECTORS, {"n_blocks": 6}, "has no layer 8"),
        (VECTORS, {"dims": "query,batch,unit"}, "dimensions cannot be"),
        (VECTORS[:, 0, 0], {}, r"shape \(12,\)"),
        (VECTORS.astype(np.uint16), {}, "holds uint16"),
        ([*RAGGED[:11], RAGGED[0][..., :4]], {}, "Array 11 .* first has 8 units"),
        ([*RAGGED[:11], RAGGED[0][:, :0]], {}, "Array 11 .* empty"),
        ([*RAGGED[:11], RAGGED[0][0]], {}, "Array 11 .* cannot be"),
        ([*RAGGED[:11], RAGGED[0].astype("f2")], {}, "'img11' is in float16"),
        ([], {}, "no activations"),
        ({4: VECTORS}, {}, "np.stack"),
        (VECTORS, {"queries": [{"id": "same"}] * 12}, "Several queries have the id 'same'"),
    ],
)
def test_bad_input_leaves_nothing(source, options, message, put, db, monkeypatch):
    monkeypatch.setattr("fcdb.ingest.importing.manifests.MAX_PARTITION_TOKENS", 8)
    with pytest.raises(FcdbError, match=message):
        put(source, **{"queries": ROWS, "layers": [4, 8]} | options)
    assert db.experiments == [] and db.clean(dry_run=True) == []
    assert not list(db.path.rglob("activations.zarr"))


def test_an_existing_name_is_never_changed(put, db, captured, snapshot):
    before = snapshot(put(VECTORS, ROWS).path)
    assert put(VECTORS.copy(), pd.DataFrame(ROWS)).name == "imported"
    changed = VECTORS.copy()
    changed[7, 0, 0] += 1e-6
    others = [
        {"source": changed},
        {"queries": [*ROWS[:11], ROWS[11] | {"kind": "c"}]},
        {"source": VECTORS[:11], "queries": ROWS[:11]},
        *({"layers": [4, 8]}, {"model": "other"}, {"skip_first": True}, {"n_blocks": 9}),
    ]
    for other in others:
        with pytest.raises(SettingsMismatchError, match="never changes an experiment"):
            put(**{"source": VECTORS, "queries": ROWS} | other)
    assert snapshot(db["imported"].path) == before
    with pytest.raises(SettingsMismatchError, match="was captured from a model"):
        captured.import_activations(VECTORS, name="texts")


def test_a_kill_at_any_rename_leaves_all_or_nothing(db, tmp_path, monkeypatch):
    """The database is copied before each rename, which gives what a kill there would leave."""
    moments, lock = [], threading.Lock()

    def copying_first(rename):
        def renamed(*paths, **options):
            with lock:
                moments.append(tmp_path / f"moment{len(moments)}")
                shutil.copytree(db.path, moments[-1])
                rename(*paths, **options)

        return renamed

    with monkeypatch.context() as patch:
        patch.setattr("fcdb.ingest.importing.pipeline.N_PENDING", 1)
        patch.setattr("fcdb.ingest.importing.manifests.MAX_PARTITION_TOKENS", 32)
        for name in ("replace", "rename"):
            patch.setattr(os, name, copying_first(getattr(os, name)))
        db.import_activations(RAGGED, ROWS, quiet=True)
    assert len(moments) > 12
    for number, moment in enumerate(moments):
        after = fcdb.open(moment)
        assert after.experiments == []
        if number % 2:
            after.clean(quiet=True)
            assert not [file for file in moment.rglob("*.json") if file.is_file()]
        exp = after.import_activations(RAGGED, ROWS, quiet=True)
        np.testing.assert_array_equal(exp.token_states(1), np.concatenate(RAGGED, 1)[1])
        assert after.verify(quiet=True) == [] == after.clean(dry_run=True)
