"""`store_dtype="int8"`, against a float32 store of the same queries."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
import xarray as xr
from bucket_fixtures import FIXTURES
from pretend_gpu import PretendGpus

import fcdb
from fcdb import errors
from fcdb.ingest import capturer
from fcdb.ingest.capturer import Capturer
from fcdb.store.same_model import require_same_model

QUIET = {"quiet": True}
SITES = ["resid", "mlp_out", "head_out"]
PAIRS = dict(sites=SITES, tokens="all,answer,end,mean", partition_tokens=128, quiet=True)

endpoint, s3, network, bucket = FIXTURES


@pytest.fixture(scope="module")
def both(tmp_path_factory, llama_folder):
    db = fcdb.open(tmp_path_factory.mktemp("int8") / "db")
    return [
        db.ingest(llama_folder, tiny.RUNNABLE, name=dtype, store_dtype=dtype, **PAIRS)
        for dtype in ("float32", "int8")
    ]


@pytest.fixture
def own(both, db):
    """An int8 experiment that a test may change."""
    return both[1].copy_to(db.path, **QUIET)


def vectors(exp, layer, site="resid"):
    states = exp.token_states(layer, site=site).values
    return states.reshape(len(states), -1)


def centred_errors(got, exact):
    distances = np.linalg.norm(exact - np.median(exact, 0), axis=1)
    return np.linalg.norm(got - exact, axis=1) / distances


def texts_of(token_ids, n_texts, seed=0, length=12):
    """Random rows for `hand_made`, whose token with id N is the word wN."""
    rows = np.random.default_rng(seed).choice(token_ids, (n_texts, length))
    return [" ".join(f"w{token}" for token in row) for row in rows]


def hand_made(embeddings, **sizes):
    """A model and a tokenizer with no BOS, whose layer 0 has these states."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(len(embeddings))}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    n_vocab, width = embeddings.shape
    sizes = dict(hidden_size=width, head_dim=8, num_hidden_layers=1, vocab_size=n_vocab) | sizes
    model, _ = tiny.make_model("llama", **sizes)
    model.model.embed_tokens.weight.data = torch.tensor(embeddings, dtype=torch.float32)
    return dict(model=model, tokenizer=PreTrainedTokenizerFast(tokenizer_object=words), quiet=True)


@pytest.mark.parametrize("site", SITES)
def test_the_recorded_errors_are_the_true_ones(both, site):
    exact, small = both
    calibration = pd.read_parquet(small.path / "calibration.parquet").set_index(["site", "layer"])
    recorded = small.info()["int8_errors"][site]
    assert list(recorded) == exact.manifest.layers_by_site[site]
    arrays = [
        xr.open_zarr(exp.path / "activations.zarr", consolidated=False, chunks=None) for exp in both
    ]
    names = ("hidden", "readout") if site == "resid" else (site, f"{site}_readout")
    for layer, figures in recorded.items():
        wanted = np.concatenate([arrays[0][name][layer] for name in names])
        got = np.concatenate(
            [
                small.folder.activations().take(capture, places, [layer])[0]
                for capture in small.manifest.captures
                if capture.name in names
                for places in [np.flatnonzero(arrays[1][capture.name][layer, :, -3])]
            ]
        )
        wanted = wanted[~np.isnan(wanted[:, 0])]
        centres = np.stack(calibration.centre.sort_index()[site, layer])
        groups = np.concatenate([arrays[1][name][layer].values[:, -3:] for name in names])
        is_sink = groups[groups[:, 0] > 0, 2] == 1
        distances = np.linalg.norm(wanted - centres[is_sink.astype(int)], axis=-1)
        true = np.linalg.norm(got - wanted, axis=1) / distances.clip(1e-3)
        assert figures["largest"] == pytest.approx(true.max(), rel=0.01) and true.max() < 0.02
        assert figures["median"] == pytest.approx(np.median(true), rel=0.1)


def test_every_reader_gets_the_same_float32(both, tmp_path):
    exact, small = both
    states = vectors(small, 2)
    assert states.dtype == np.float32
    assert 0.002 < np.median(centred_errors(states, vectors(exact, 2))) < 0.01
    known = {row.tobytes() for row in states}
    exported = pd.read_parquet(small.export(tmp_path / "out.parquet", layers=2, **QUIET))
    readers = {
        "export": np.stack(exported.layer_2),
        "batches": np.concatenate(list(small.batches(2, size=7))),
        "run": small.run("drug", "correct").hidden.sel(layer=2).values,
        "states": small.states("answer").sel(layer=2, run="correct").values,
    }
    for name, rows in readers.items():
        assert rows.dtype == np.float32 and {row.tobytes() for row in rows} <= known, name
    best = small.top(unit=3, layer=2, k=1, skip_first=False)
    assert best.score.item() == states[:, 3].max()
    np.testing.assert_allclose(small.states("mean"), exact.states("mean"), atol=0.3)


def test_attention_weights_are_float16(both, llama_folder, db):
    exact, small = (exp.run("drug", "correct").attention.values for exp in both)
    np.testing.assert_array_equal(small, exact.astype(np.float16))
    plan = db.plan(llama_folder, tiny.RUNNABLE, store_dtype="int8")
    assert "in int8, but attention weights in float16" in str(plan)


def test_attribution_allows_for_the_error_and_patching_has_none(both, db):
    exact, small = (exp.copy_to(db.path, **QUIET) for exp in both)
    for exp in (exact, small):
        exp.attribution(**QUIET)
    assert small.sql("from attribution").shape == exact.sql("from attribution").shape
    wanted, got = (
        exp.patch("residual", where="query_id = 'drug'", save=False, **QUIET).rows
        for exp in (exact, small)
    )
    pd.testing.assert_frame_equal(
        *(rows.select_dtypes("number") for rows in (got, wanted)), atol=1e-4
    )


def test_findings_say_that_their_states_were_rounded(both, db):
    for exp in (each.copy_to(db.path, **QUIET) for each in both):
        exp.analyze(**QUIET)
        page = db.report(exp.name, **QUIET).read_text()
        for text in (exp.headline(), page, exp._repr_html_()):
            assert ("float32, stored as int8" in text) == (exp.name == "int8")


def test_only_an_int8_experiment_has_the_new_format(both, cli):
    manifests = [json.loads((exp.path / "manifest.json").read_text()) for exp in both]
    assert [(m["format_version"], "calibration" in m) for m in manifests] == [(2, False), (3, True)]
    assert "int8_errors" not in both[0].info()
    largest = max(layer["largest"] for layer in both[1].info()["int8_errors"]["mlp_out"].values())
    [line] = (
        s
        for s in cli("info", "int8", "--db", both[1].path.parent)[1].splitlines()
        if "mlp_out e" in s
    )
    assert line.endswith(f"largest {largest:.2%}")


def test_copies_and_drops_keep_each_layers_values_and_errors(own, bucket, tmp_path):
    before, recorded = vectors(own, 2), own.info()["int8_errors"]["resid"]
    there = own.copy_to(bucket.url, layers=[1, 2], sites="resid", **QUIET)
    own.drop(layers=[0, 1], **QUIET)
    for exp, layers in ((there, [1, 2]), (own, [2, 3])):
        np.testing.assert_array_equal(vectors(exp, 2), before)
        assert exp.info()["int8_errors"]["resid"] == {layer: recorded[layer] for layer in layers}
        assert exp.info()["format_version"] == 3
    assert fcdb.open(bucket.url).verify(**QUIET) == fcdb.open(own.path.parent).verify(**QUIET) == []


@pytest.mark.parametrize("damage", ["missing", "flipped", "another's"])
def test_a_damaged_calibration_is_never_used(own, db, llama_folder, tmp_path, damage):
    file = own.path / "calibration.parquet"
    if damage == "missing":
        file.unlink()
    elif damage == "flipped":
        contents = bytearray(file.read_bytes())
        contents[len(contents) // 3] ^= 1
        file.write_bytes(contents)
    else:
        other = db.ingest(llama_folder, ["It is so."], name="other", store_dtype="int8", **QUIET)
        shutil.copy(other.path / file.name, file)
    for use in (lambda: vectors(own, 2), lambda: own.copy_to(tmp_path / "copy", **QUIET)):
        with pytest.raises(errors.DamagedError, match=r"calibration\.parquet is damaged"):
            use()
    assert ["calibration.parquet" in found.message for found in db.verify(**QUIET)] == [True]


def test_resuming_gives_the_same_bytes_and_growing_keeps_the_calibration(
    both, db, llama_folder, monkeypatch
):
    compute, options = Capturer.compute, dict(name="int8", store_dtype="int8", **PAIRS)

    def interrupted(self, folder, partition, **options):
        if partition.number == 1:
            raise KeyboardInterrupt
        return compute(self, folder, partition, **options)

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(Capturer, "compute", interrupted)
        db.ingest(llama_folder, tiny.RUNNABLE, **options)
    more = [*tiny.RUNNABLE, dict(id="new", prompt="The car is", correct="red", incorrect="no")]
    grown = db.ingest(llama_folder, more, **options)
    assert grown.info()["n_stored"] == len(more) and grown.info()["format_version"] == 3
    files = [both[1].path / "calibration.parquet", *both[1].path.glob("*.zarr/*/c/*/*/*")]
    for file in files:
        assert (grown.path / file.relative_to(both[1].path)).read_bytes() == file.read_bytes()
    assert len(files) > 10 and db.verify(**QUIET) == []


def test_a_change_as_small_as_the_error_still_shows_another_model(db):
    (model, tokenizer), factor = tiny.make_model("llama"), [1.0]
    rare = tokenizer("warfarin").input_ids[-1]

    def scale_one_token(module, arguments, output):
        return output * torch.where(arguments[0] == rare, factor[0], 1.0)[..., None]

    model.model.embed_tokens.register_forward_hook(scale_one_token)
    rows = [dict(text=f"{n} warfarin is so", y=n % 2) for n in range(20)]
    options = dict(tokenizer=tokenizer, layers=0, store_dtype="int8", **QUIET)
    first = db.ingest(model, rows[:19], name="first", **options)
    db.ingest(model, rows, name="first", **options)
    same = db.ingest(model, rows[:3], name="same", **options)
    factor[0] = 1.02
    changed = db.ingest(model, rows[:3], name="changed", **options)
    require_same_model(first.folder, same.folder)
    with pytest.raises(errors.SettingsMismatchError, match="same tokens differ"):
        require_same_model(first.folder, changed.folder)
    with pytest.raises(errors.SettingsMismatchError, match="differs from the stored states"):
        db.ingest(model, rows, name="first", **options)


def test_sinks_and_outlier_units_keep_their_detail_at_a_quarter_of_the_size(db):
    rng = np.random.default_rng(0)
    embeddings = rng.normal(size=(200, 256)) * np.r_[30, 10, np.ones(254)] + 50
    embeddings[:8, 5] += 3000
    texts = texts_of(range(8, 200), 100)
    # Only the last texts have a sink after their first token.
    texts = [f"w{n % 8} {text}" + " w3" * (n > 90) for n, text in enumerate(texts)]
    options = hand_made(embeddings) | dict(queries=texts, layers=0)
    exact, small = (db.ingest(name=d, store_dtype=d, **options) for d in ("float32", "int8"))
    wanted, got = vectors(exact, 0), vectors(small, 0)
    is_sink = wanted[:, 5] > 1000
    assert is_sink.sum() > 100
    for group in (is_sink, ~is_sink):
        assert centred_errors(got[group], wanted[group]).max() < 0.02
    sizes = [sum(f.stat().st_size for f in e.path.glob("*/hidden/c/*/*/*")) for e in (exact, small)]
    assert sizes[0] > 3.7 * sizes[1]


@pytest.mark.parametrize("length", [12, 100, 200])
def test_a_templates_token_keeps_the_small_differences_between_texts(db, length, monkeypatch):
    monkeypatch.setattr("fcdb.ingest.int8.MAX_RUN_TOKENS", 128)
    options = hand_made(
        np.random.default_rng(0).normal(size=(200, 64)) * 40,
        initializer_range=0.05,
        max_position_embeddings=256,
    )
    texts = texts_of(range(1, 200), 60, length=length)
    options |= dict(queries=[f"{text} w0" for text in texts], layers=1)
    exact, small = (db.ingest(name=d, store_dtype=d, **options) for d in ("float32", "int8"))
    wanted, got = (exp.states("last").values[:, 0, 0] for exp in (exact, small))
    assert wanted.std(0).mean() < vectors(exact, 1).std(0).mean() / 20
    assert np.median(centred_errors(got, wanted)) < 0.01


def test_the_sample_covers_the_later_tokens_of_long_texts(db):
    embeddings = np.random.default_rng(0).normal(size=(60, 32))
    embeddings[30:, 0] += 5
    starts, ends = texts_of(range(30), 40, length=40), texts_of(range(30, 60), 40, length=160)
    texts = [f"{start} {end}" for start, end in zip(starts, ends, strict=True)]
    options = hand_made(embeddings, max_position_embeddings=256)
    exp = db.ingest(queries=texts, layers=0, store_dtype="int8", **options)
    assert pd.read_parquet(exp.path / "calibration.parquet").centre[0][0] > 3.5


def test_the_sample_covers_late_texts_and_looks_past_a_shared_header(db):
    embeddings = np.random.default_rng(0).normal(size=(90, 32))
    embeddings[30:60, 0] += 5
    embeddings[60:, 1] += 5
    header = " ".join(texts_of(range(30), 8))
    texts = [
        f"{header} {text}" for text in texts_of(range(30, 60), 150) + texts_of(range(60, 90), 450)
    ]
    exp = db.ingest(queries=texts, layers=0, store_dtype="int8", **hand_made(embeddings))
    centre = pd.read_parquet(exp.path / "calibration.parquet").centre[0]
    assert centre[0] < 1.5 and centre[1] > 3.5


@pytest.mark.parametrize("texts", [["w1"], ["w0 w0 w0 w0"], ["w1 w2"], ["w0", "w1", "w2"]])
def test_tiny_and_constant_data_can_grow(db, texts):
    embeddings = np.random.default_rng(0).normal(size=(50, 32))
    embeddings[0], embeddings[:, :20] = 0, 0
    options = hand_made(embeddings) | dict(name="e", layers=0, store_dtype="int8")
    db.ingest(queries=texts, **options)
    exp = db.ingest(queries=texts + texts_of(range(50), 5), **options)
    got = exp.token_states(0)
    token_ids = exp.sql("select query_id, position, token_id from tokens").df()
    wanted = embeddings[
        got.to_dataset(name="x")[["query_id", "position"]].to_dataframe().merge(token_ids).token_id
    ]
    np.testing.assert_allclose(got, wanted, atol=0.03)


def test_spiky_vectors_are_refused_first_and_stop_a_later_partition(db):
    embeddings = np.random.default_rng(0).normal(size=(2048, 1024))
    # Beside one such value, all of a vector's others round to zero.
    embeddings[np.arange(1024, 2048), np.arange(1024)] = 400
    dense, spiky = texts_of(range(1024), 20), texts_of(range(1024, 2048), 20)
    options = hand_made(embeddings) | dict(name="e", layers=0, store_dtype="int8")
    refusal = r"resid at layer 0: its median error in {} is \d+\.\d%.*float16"
    with pytest.raises(errors.NotApplicableError, match=refusal.format("a sample")):
        db.ingest(queries=spiky, **options)
    assert not db.experiments and not (db.path / "lenses").exists()
    before = vectors(db.ingest(queries=dense, **options), 0)
    with pytest.raises(errors.NotApplicableError, match=refusal.format("partition 1")):
        db.ingest(queries=dense + spiky, **options)
    np.testing.assert_array_equal(vectors(db["e"], 0), before)
    assert db.verify(**QUIET) == []


def test_a_value_that_is_not_finite_is_refused(db):
    embeddings = np.random.default_rng(0).normal(size=(2000, 32))
    options = hand_made(embeddings) | dict(layers=0, store_dtype="int8", name="e")
    options["model"].model.embed_tokens.register_forward_hook(
        lambda _, arguments, output: output / (arguments[0] != 1776)[..., None]
    )
    texts = texts_of(range(50), 5)
    db.ingest(queries=texts, **options)
    for name in ("e", "new"):
        with pytest.raises(errors.NonFiniteError, match="Layer 0 has a non-finite state"):
            db.ingest(queries=[*texts, "w1 w1776"], **options | {"name": name})
    assert db.experiments == ["e"] and db["e"].info()["n_stored"] == 5


def test_only_codes_leave_a_gpu(both, db, llama_folder, monkeypatch):
    downloaded, start_download = [], capturer.start_download

    def noted(tensors):
        downloaded.extend((t.device.type, t.dtype) for t in tensors if t.shape[-1] == 32 + 3)
        return start_download(tensors)

    monkeypatch.setattr(capturer, "start_download", noted)
    with PretendGpus():
        exp = db.ingest(llama_folder, tiny.RUNNABLE, store_dtype="int8", device="cuda", **PAIRS)
    assert ("cuda", torch.int8) in downloaded
    assert centred_errors(vectors(exp, 2), vectors(both[0], 2)).max() < 0.02


@pytest.mark.hub
@pytest.mark.slow
def test_gpt2_keeps_its_probes_and_top_tokens(db, public_data):
    bench = runpy.run_path(str(Path(__file__).parents[2] / "bench" / "int8.py"))
    both = bench["ingest_both"](db, "gpt2", public_data("cities.csv"), layers=[3, 8], limit=400)
    assert bench["size_ratio"](*both) > 3.7
    for layer in (3, 8):
        figures = bench["errors"](*both, layer)
        assert figures["other median"] < 0.012 and figures["other largest"] < 0.04
        assert min(bench["overlaps"](*both, layer)) >= 95
    np.testing.assert_allclose(*bench["probe_scores"](*both, "label", [3, 8]), atol=0.01)
    assert max(layer["largest"] for layer in both[1].info()["int8_errors"]["resid"].values()) < 0.04
