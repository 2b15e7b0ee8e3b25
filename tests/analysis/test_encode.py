"""An SAE's stored features against plain transformers and NumPy."""

import json
import shutil
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import saes
import scanned
import tiny
from saes import assert_close, weights

import fcdb
from fcdb.analysis.features import encoding, fit
from fcdb.analysis.features.files import read_sae
from fcdb.errors import FcdbError

W = weights()


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    options = dict(sites=["resid", "mlp_out", "head_out"], layers=[1, 2], attention="none")
    return scanned.ingest(fcdb.open(tmp_path_factory.mktemp("saes")), "texts", **options)


@pytest.fixture
def exp(texts, tmp_path):
    return fcdb.open(shutil.copytree(texts.path.parent, tmp_path / "db"))["texts"]


def names(exp):
    return [name for (name,) in exp.sql("SELECT sae FROM saes ORDER BY 1").fetchall()]


def test_every_runs_features_and_their_statistics(exp, texts, tmp_path, monkeypatch):
    monkeypatch.setattr("fcdb.analysis.features.sae.STEP_VALUES", 1)
    monkeypatch.setattr("fcdb.analysis.features.sae.MIN_STEP_TOKENS", 7)
    monkeypatch.setattr(encoding, "TASK_VALUES", 20 * saes.N_FEATURES)
    monkeypatch.setattr(encoding, "ROWS_AT_ONCE", 1000)
    w = W | {"b_enc": np.where(np.arange(96) < 5, np.float32(-1e4), W["b_enc"])}
    row = exp.encode(saes.saelens(tmp_path / "it's", w))

    tokens, x = scanned.reference(texts.path, 1)
    assert tokens.place.duplicated().any()
    features, later = saes.standard(w, x), tokens.position > 0
    assert_close(saes.stored(exp, "it's", tokens), features)
    output = features @ w["W_dec"] + w["b_dec"]
    assert row["fvu"] == pytest.approx(saes.fvu(output[later], x[later]), 1e-5)
    assert row["l0"] == pytest.approx((features[later] > 0).sum(1).mean(), 1e-4)
    assert (row["n_tokens"], row["n_dead"], row["centred"]) == (len(tokens), 5, False)
    assert exp.sql("SELECT * EXCLUDE experiment FROM saes").fetchall() == [tuple(row.values())]
    assert str(tmp_path) not in str(row)

    by_feature = exp.sql("FROM sae_features ORDER BY feature").df()
    np.testing.assert_allclose(by_feature.n_active, (features > 0).sum(0), atol=1)
    assert_close(by_feature.max_value[5:], features.max(0)[5:])
    assert_close((by_feature.mean_value * by_feature.n_active)[5:], features.sum(0)[5:])
    assert by_feature[["mean_value", "max_value"]][:5].isna().all(axis=None)


def test_a_blocks_sae_reads_its_output_and_its_transcoder_its_input(exp, texts, tmp_path):
    (tokens, entering), (_, leaving) = (scanned.reference(texts.path, layer) for layer in (1, 2))
    exp.encode(saes.sparsify(tmp_path / "layers.1"))
    assert_close(saes.stored(exp, "layers.1", tokens), saes.top_k(saes.standard(W, leaving)))

    row = exp.encode(saes.sparsify(tmp_path / "layers.1", transcode=True), name="t")
    features, later = saes.top_k(saes.relu(entering @ W["W_enc"] + W["b_enc"])), tokens.position > 0
    assert_close(saes.stored(exp, "t", tokens), features)
    output = features @ W["W_dec"] + W["b_dec"]
    assert row["fvu"] == pytest.approx(saes.fvu(output[later], leaving[later]), 1e-4)
    assert exp.encode(saes.sparsify(tmp_path / "layers.2", transcode=True))["fvu"] is None


def test_heads_are_read_side_by_side_for_some_queries(exp, tmp_path):
    exp.encode(saes.saelens(tmp_path / "z", hook="blocks.2.attn.hook_z"), where="topic = 'a'")
    states = exp.token_states(2, site="head_out", where="topic = 'a'")
    expected = saes.standard(W, states.values.reshape(len(states), -1))
    assert_close(saes.stored(exp, "z", states.token.to_dataframe()), expected)


def test_pairs_in_float16_at_a_readout(db, tmp_path):
    options = dict(tokens="answer,last,mean", store_dtype="float16", attention="none")
    exp = scanned.ingest(db, "pairs", queries=tiny.QUERIES, sites=["resid"], **options)
    folder = saes.saelens(tmp_path / "sae")
    for readout, message in {
        None: "tokens='all'",
        "mean": "not a token",
        "end": "tokens='end'",
    }.items():
        with pytest.raises(FcdbError, match=message):
            exp.encode(folder, readout=readout)
    for readout, position in {"answer": "answer_position", "last": "n_tokens - 1"}.items():
        exp.encode(folder, readout=readout, replace=True)
        runs = exp.sql(f"SELECT query_id, run, {position} AS position FROM runs").df()
        states = exp.states(readout).sel(layer=1).compute()
        x = np.stack([states.sel(query=run.query_id, run=run.run) for run in runs.itertuples()])
        assert_close(saes.stored(exp, "sae", runs), saes.standard(W, x))


def test_reuse_growth_and_names(exp, tmp_path):
    first = saes.saelens(tmp_path / "a" / "sae")
    row = exp.encode(first)
    written = {file: file.stat().st_ino for file in exp.path.glob("results/*/*")}
    assert exp.encode(first) == exp.encode(shutil.copytree(first, tmp_path / "b" / "sae")) == row
    assert written == {file: file.stat().st_ino for file in exp.path.glob("results/*/*")}

    assert exp.encode(saes.saelens(tmp_path / "c" / "sae", weights(1)))["sae"] == "sae-2"
    with pytest.raises(FcdbError, match="already holds a different result"):
        exp.encode(saes.saelens(first, weights(2)))
    assert exp.encode(first, replace=True)["fvu"] != row["fvu"]
    assert names(exp) == ["sae", "sae-2"]

    more = [*scanned.rows(), dict(id="more", text="One more text", topic="a", size=0.5)]
    options = dict(sites=["resid", "mlp_out", "head_out"], layers=[1, 2], attention="none")
    scanned.ingest(fcdb.open(exp.path.parent), "texts", queries=more, **options)
    assert exp.info()["results"]["features"] == "stale"
    assert exp.encode(first)["n_tokens"] > row["n_tokens"]


def test_a_failure_leaves_the_earlier_features(exp, tmp_path, snapshot, monkeypatch):
    exp.encode(saes.saelens(tmp_path / "sae"))
    before = snapshot(exp.path)
    monkeypatch.setattr(encoding.FeatureTotals, "summary", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        exp.encode(saes.saelens(tmp_path / "sae", weights(1)), replace=True)
    assert snapshot(exp.path) == before


def test_a_features_direction_outlives_the_files(exp, tmp_path):
    exp.encode(saes.sparsify(tmp_path / "layers.1"), name="a:b")
    shutil.rmtree(tmp_path / "layers.1")
    scanned.assert_projects(exp, "feature:a:b:95", 2, W["W_dec"][95], where="ordinal < 3")
    for spec, layer, message in [
        ("feature:a:b:95", 1, "resid at layer 2"),
        ("feature:a:b:96", 2, "0 to 95"),
        ("feature:a:0", 2, "It has 'a:b'"),
    ]:
        with pytest.raises(FcdbError, match=message):
            exp.project(spec, layer)


@pytest.mark.parametrize(
    ("written", "asked", "message"),
    [
        (dict(arrays=weights(width=48)), {}, "48 units.* has 32"),
        (dict(hook="blocks.0.hook_resid_pre"), {}, "layers=0"),
        (dict(hook="blocks.20.hook_resid_pre"), {}, "no layer 20"),
        (dict(hook="blocks.1.hook_attn_out"), {}, "sites='attn_out'"),
        (dict(hook="blocks.1.attn.hook_pattern"), dict(site="resid", layer=1), "not a site"),
        (dict(hook=None), dict(layer=1), "which site"),
        (dict(hook=None), dict(site="resid"), "which layer"),
        ({}, dict(layer=2), "resid at layer 1, and not resid at layer 2"),
        ({}, dict(site="mlp_out"), "not mlp_out"),
        (dict(clip_input=3.0), {}, "clip_input"),
        (
            dict(
                hook="blocks.1.attn.hook_z",
                metadata=dict(model_from_pretrained_kwargs=dict(fold_value_biases=True)),
            ),
            {},
            "fold_value_biases",
        ),
        ({}, dict(where="false"), "no such tokens"),
        ({}, dict(layer="1"), "must be a whole number"),
        ({}, dict(name=""), "name"),
        ({}, dict(input_scale=0), "positive"),
    ],
)
def test_an_sae_that_does_not_fit_is_refused(texts, tmp_path, written, asked, message):
    with pytest.raises(FcdbError, match=message):
        texts.encode(saes.saelens(tmp_path, **written), **asked)
    assert texts.info()["results"] == {}


def test_the_command(exp, tmp_path, cli):
    folder, database = saes.saelens(tmp_path / "sae", clip_input=3.0), ["--db", exp.path.parent]
    status, _, err = cli("encode", folder, *database)
    assert status == 1 and "--force" in err
    status, out, err = cli("encode", "texts", folder, "--layer", "-2", "--force", *database)
    assert status == 0 and "fvu" in out and "The SAE is untrained" in err
    _, out, err = cli("encode", "--sae", folder, "--layer=2", "--force", "--format=json", *database)
    assert json.loads(out)["layer"] == 2 and "already has" in err


def autoencoder(basis, scale=1):
    """Return weights that give back whatever lies in the span of some orthonormal columns."""
    both = np.hstack([basis, -basis]).astype(np.float32)
    zeros = np.zeros(both.shape[1], np.float32)
    return dict(W_enc=both * scale, W_dec=both.T, b_enc=zeros, b_dec=0 * W["b_dec"])


def test_centring_follows_the_config_or_else_clear_evidence(db, tmp_path):
    rows = [{"text": row["text"].removeprefix(tiny.HEADER)} for row in scanned.rows()]
    exp = scanned.ingest(db, "gpt2", "gpt2", rows, sites=["resid"], attention="none")
    tokens = scanned.tokens(exp)
    x = np.concatenate([exp.run(id).hidden.values[1] for id in tokens.query_id.unique()])
    centred = x - x.mean(1, keepdims=True)
    # As in a trained one, the encoder responds to a mean that it has never seen.
    of_centred = autoencoder(np.linalg.svd(centred, full_matrices=False)[2][:31].T)
    of_centred["W_enc"] += 0.005
    of_plain = autoencoder(np.eye(32))
    for arrays, said, asked, expected in [
        (of_centred, None, None, (True, "reconstruction")),
        (of_plain, None, None, (False, "default")),
        (W, None, None, (False, "default")),
        (W, True, None, (True, "config")),
        (of_centred, False, None, (False, "config")),
        (W, True, False, (False, "asked")),
    ]:
        metadata = dict(model_from_pretrained_kwargs=dict(center_writing_weights=said))
        folder = saes.saelens(tmp_path / "sae", arrays, metadata=metadata)
        row = exp.encode(folder, centre=asked, replace=True)
        assert (row["centred"], row["centred_because"]) == expected
        features = saes.standard(arrays, centred if expected[0] else x)
        assert_close(saes.stored(exp, "sae", tokens, features.shape[1]), features)


def test_states_under_rms_norm_are_not_centred_whatever_the_config_says(exp, texts, tmp_path):
    tokens, x = scanned.reference(texts.path, 1)
    metadata = dict(model_from_pretrained_kwargs=dict(center_writing_weights=True))
    row = exp.encode(saes.saelens(tmp_path / "sae", metadata=metadata))
    assert (row["centred"], row["centred_because"]) == (False, "model")
    assert_close(saes.stored(exp, "sae", tokens), saes.standard(W, x))


def test_a_missing_scale_is_asked_for_only_if_it_clearly_matters(exp, texts, tmp_path):
    x = scanned.reference(texts.path, 1)[1]
    scale = 32**0.5 / np.linalg.norm(x, axis=1).mean()
    # It is exact for values up to 2, which nearly all the scaled ones are.
    w = autoencoder(np.eye(32))
    w |= dict(b_enc=w["b_enc"] + 2, W_dec=w["W_dec"] / 2)
    options = dict(normalize_activations="expected_average_only_in")
    with pytest.raises(FcdbError, match="input_scale"):
        exp.encode(saes.saelens(tmp_path / "sae", w, **options))
    assert exp.encode(tmp_path / "sae", input_scale=scale)["fvu"] < 0.01
    assert exp.encode(saes.saelens(tmp_path / "other", W, **options))["input_scale"] == 1


def test_an_sae_of_another_model_is_refused_if_it_fails_on_this_one(texts, tmp_path):
    x = scanned.reference(texts.path, 1)[1]
    settings = replace(texts.manifest.settings, revision="a" * 40)
    manifest = replace(texts.manifest, model="openai-community/gpt2", settings=settings)

    def check(arrays, model):
        saved, _ = read_sae(saes.saelens(tmp_path, arrays, metadata=dict(model_name=model)))
        fit.require_same_model(manifest, saved, saved.sae, x)

    check(W, "gpt2-small")
    check(autoencoder(np.eye(32)), "pythia-160m")
    with pytest.raises(FcdbError, match="trained on 'pythia-160m'"):
        check(W, "pythia-160m")


def test_an_mlps_output_is_refused_where_the_block_adds_something_else(texts, tmp_path):
    saved, _ = read_sae(saes.sparsify(tmp_path / "layers.1.mlp"))

    def place(model):
        return fit.choose_site_layer(
            replace(texts.manifest, model=model), saved, None, None, force=False
        )

    assert place("google/gemma-2b") == ("mlp_out", 1)
    with pytest.raises(FcdbError, match="those differ"):
        place("google/gemma-2-2b")


def test_a_wide_dense_sae_is_never_held_whole(exp, monkeypatch):
    monkeypatch.setattr("fcdb.analysis.scheduling.CPU_COUNT", 1)
    monkeypatch.setattr("fcdb.analysis.features.encoding.SAMPLE_VALUES", 1)
    monkeypatch.setattr("fcdb.analysis.features.sae.STEP_VALUES", 1)
    monkeypatch.setattr("fcdb.analysis.features.sae.MIN_STEP_TOKENS", 4)
    monkeypatch.setattr(encoding, "TASK_VALUES", 2**15)
    monkeypatch.setattr(encoding, "ROWS_AT_ONCE", 2**14)
    w = weights(n_features=2048) | dict(b_enc=np.full(2048, 1e3), apply_b_dec_to_input=False)
    exp.encode(w, site="resid", layer=1, where="ordinal < 1", name="few")  # This does the imports.
    tracemalloc.start()
    try:
        row = exp.encode(w, site="resid", layer=1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert row["l0"] == 2048 and peak < row["n_tokens"] * 2048 * 4 / 2


def test_a_readout_is_taken_from_the_stored_tokens(db, tmp_path):
    rows = [row | {"prompt": tiny.HEADER + row["prompt"]} for row in tiny.RUNNABLE[:3]]
    exp = scanned.ingest(db, "pairs", queries=rows, sites=["resid"], tokens="all", attention="none")
    exp.encode(saes.saelens(tmp_path / "sae"), readout="answer")
    runs = exp.sql("SELECT query_id, run, answer_position AS position FROM runs").df()
    x = [exp.run(q, run).hidden.values[1, at] for q, run, at in runs.itertuples(index=False)]
    assert_close(saes.stored(exp, "sae", runs), saes.standard(W, np.stack(x)))
