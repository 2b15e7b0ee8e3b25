"""CKA against the estimator's own definition, and which queries a comparison matches."""

import json
import shutil

import first_release
import numpy as np
import pytest
import scanned

import fcdb
from fcdb.analysis import similarity
from fcdb.errors import FcdbError, NotApplicableError, SettingsMismatchError
from fcdb.store import gather
from fcdb.terminal import Reporter

LIGHT = dict(sites=["resid"], attention="none", partition_tokens=512)


def hsic(x, y):
    """Equation 5 of Song et al. (2012)."""
    n, (k, m) = len(x), (v @ v.T - np.diag((v * v).sum(1)) for v in (x, y))
    total = np.trace(k @ m) + k.sum() * m.sum() / (n - 1) / (n - 2) - 2 * (k @ m).sum() / (n - 2)
    return total / n / (n - 3)


def plain_cka(first, second):
    first, second = ([np.asarray(v, float) for v in side] for side in (first, second))
    return [[hsic(x, y) / np.sqrt(hsic(x, x) * hsic(y, y)) for y in second] for x in first]


def streamed(first, second):
    blocks = (np.split(layer.astype(np.float32), [1, 4, 11]) for layer in (*first, *second))
    numbers = range(len(first) + len(second))
    return similarity.linear_cka(
        blocks, numbers[: len(first)], numbers[len(first) :], Reporter(True)
    )


@pytest.mark.parametrize(
    ("n_rows", "unused"), [(23, "_products_by_units"), (301, "_products_by_rows")]
)
def test_both_ways_of_summing_give_the_definitions_value(n_rows, unused, monkeypatch):
    monkeypatch.setattr(similarity, "MAX_VALUES", 400)
    monkeypatch.delattr(similarity, unused)
    rng = np.random.default_rng(0)
    common = rng.normal(size=(n_rows, 3))
    layers = [
        common @ rng.normal(size=(3, width)) + rng.normal(50, 1, (n_rows, width))
        for width in (12, 12, 9, 9, 9)
    ]
    expected = plain_cka(layers[:2], layers[2:])
    np.testing.assert_allclose(streamed(layers[:2], layers[2:]), expected, atol=1e-5)


def test_a_rotation_scores_1_and_noise_0_though_units_outnumber_rows():
    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=(2, 100, 300))
    rotated = 5 * x @ np.linalg.qr(rng.normal(size=(300, 300)))[0] + 3
    constant, one_apart = np.full((100, 4), 0.1), np.eye(100, 4) * [1, 0, 0, 0]
    [[same, unrelated, *undefined]] = streamed([x], [rotated, noise, constant, one_apart])
    assert same == pytest.approx(1) and abs(unrelated) < 0.05 and np.isnan(undefined).all()


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    """`other` has another tokenizer, width and order, some of the texts, and one more."""
    base = tmp_path_factory.getbasetemp()
    database = fcdb.open(shutil.copytree(scanned.database(base).path, base / "compared"))
    queries = [*scanned.rows()[:4:-1], dict(id="extra", text="Only here")]
    scanned.ingest(database, "other", "gpt2", queries, layers=[1, 3], **LIGHT)
    return database


@pytest.fixture
def db(compared, tmp_path):
    return fcdb.open(shutil.copytree(compared.path, tmp_path / "db"))


@pytest.mark.parametrize("readout", ["last", "mean"])
def test_two_models_are_matched_by_query(db, readout, monkeypatch, capsys):
    monkeypatch.setattr(gather, "LAZY_CHUNK_BYTES", 9 * 32 * 4)
    result = db.compare("texts", "other", readout=readout)
    assert "6 queries are left out" in capsys.readouterr().err
    ids = [f"t{n}" for n in range(5, 40)]
    first, second = (db[n].states(readout).sel(query=ids, run="text") for n in ("texts", "other"))
    expected = plain_cka(*(states.values.swapaxes(0, 1) for states in (first, second)))
    np.testing.assert_allclose(result, expected, atol=1e-6)
    assert result["other_layer"].values.tolist() == [1, 3] and result.attrs["n_queries"] == 35
    saved = db.sql("SELECT cka FROM comparisons ORDER BY layer, other_layer").df()["cka"]
    np.testing.assert_array_equal(saved, result.values.ravel())


def test_a_comparison_follows_the_other_experiment(db, cli):
    options = ("--db", db.path, "--quiet", "--readout", "mean")
    status, out, _ = cli("compare", "texts", *options, "--format", "json")
    own = {(row["layer"], row["other_layer"]): row["cka"] for row in json.loads(out)}
    assert status == 0 and own[2, 2] == pytest.approx(1) and own[1, 2] == own[2, 1] < 1
    assert "columns of other" in cli("compare", "texts", "other", *options)[1]
    db.compare(db["texts"], db["other"], where="ordinal < 30", save=False, quiet=True)
    counts = "SELECT other_experiment, count(*) FROM comparisons GROUP BY 1 ORDER BY 1"
    assert db.sql(counts).fetchall() == [("other", 8), ("texts", 16)]
    db.remove("other")
    assert db.sql(counts).fetchall() == [("texts", 16)]


def test_other_texts_under_the_same_ids_are_refused(db):
    queries = scanned.rows()[:20]
    queries[4]["text"] = "Something else"
    scanned.ingest(db, "edited", queries=queries, max_tokens=40, layers=[1], **LIGHT)
    with pytest.raises(SettingsMismatchError, match=r"under 1 of their ids.* text of 't4'"):
        db.compare("texts", "edited")
    with pytest.raises(SettingsMismatchError, match="max_tokens cut"):
        db.compare("texts", "edited", where="query_id <> 't4'")
    agreed = db.compare("texts", "edited", where="query_id <> 't4' AND n_truncated = 0", quiet=True)
    assert agreed.sel(layer=1).item() == pytest.approx(1)
    with pytest.raises(NotApplicableError, match="4 queries or more"):
        db.compare("texts", "other", where="query_id = 't9'")
    with pytest.raises(FcdbError, match="sites='mlp_act'"):
        db.compare("texts", "other", site="mlp_act")


def test_pairs_are_compared_on_one_run(stored):
    result = stored.compare("tiny", run="correct", save=False)
    layers = stored["tiny"].states().sel(run="correct").values.swapaxes(0, 1)
    np.testing.assert_allclose(result, plain_cka(layers, layers), atol=1e-6)
    assert stored.compare("tiny", save=False).attrs["run"] == "query"


def test_the_first_releases_experiments_can_be_compared(tmp_path):
    old = fcdb.open(first_release.unpack(tmp_path) / "db")
    result = old.compare("all", "none", run="incorrect", quiet=True)
    np.testing.assert_allclose(np.diagonal(result)[1:], 1, atol=1e-4)
    with pytest.raises(SettingsMismatchError, match="pairs and statements"):
        old.compare("all", "statements", run="correct")
