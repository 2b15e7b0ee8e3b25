"""On imported activations, all that needs no model works, and the rest is refused."""

import numpy as np
import pandas as pd
import plain_tokens as plain
import pytest
import saes
from bucket_fixtures import FIXTURES
from matplotlib import pyplot
from reports import draw_without_saving

import fcdb
from fcdb.errors import FcdbError, NotApplicableError, SettingsMismatchError

endpoint, s3, network, bucket = FIXTURES
QUIET = {"quiet": True}
N, WIDTH = 60, 32
RNG = np.random.default_rng(0)
ROWS = pd.DataFrame({"id": [f"i{n}" for n in range(N)], "is_cat": np.arange(N) % 2 == 1})
# (query, layer, patch, unit). Only layer 8 holds the label.
PATCHES = RNG.normal(size=(N, 2, 3, WIDTH)).astype(np.float32)
PATCHES[1::2, 1, :, :4] += 3
VECTORS = PATCHES[:, :, 0]


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    db = fcdb.open(tmp_path_factory.mktemp("imported") / "db")
    for name, values in {"vectors": VECTORS, "patches": PATCHES}.items():
        db.import_activations(values, ROWS, name=name, layers=[4, 8], model="vit", **QUIET)
    return db


@pytest.mark.parametrize(
    ("name", "readout", "n_rows"), [("vectors", None, N), ("patches", "all", 3 * N)]
)
def test_a_probe_uses_every_row_and_finds_only_what_is_there(imported, name, readout, n_rows):
    result = imported[name].probe("is_cat", readout=readout, permutations=39, **QUIET)
    assert (result.n, result.n_groups, result.baseline_kind) == (n_rows, N, "majority")
    assert result.score.sel(layer=8) > 0.95 and result.p.sel(layer=8) <= 0.05
    assert result.p.sel(layer=4) > 0.05
    assert imported[name].plot.probe(result).lines
    pyplot.close("all")


def test_a_probe_groups_duplicates_and_has_a_baseline_of_words(db):
    light = {"layers": 1, "permutations": 0, **QUIET}
    twice = pd.concat([ROWS, ROWS]).drop(columns="id")
    exp = db.import_activations(np.tile(VECTORS, (2, 1, 1)), twice, **QUIET)
    assert exp.probe("is_cat", **light).n_groups == N
    texts = [f"{'cat' if n % 2 else 'dog'} number {n % 30}" for n in range(N)]
    exp = db.import_activations(VECTORS, ROWS.assign(text=texts), name="texts", **QUIET)
    result = exp.probe("is_cat", **light)
    assert (result.n_groups, result.baseline.item(), result.baseline_kind) == (30, 1, "words")
    with pytest.raises(SettingsMismatchError, match="may come from different models"):
        exp.probe("is_cat", test="imported", **light)
    result = exp.probe("is_cat", test="imported", allow_other_model=True, save=False, **light)
    assert result.n == 2 * N and result.score.item() > 0.95


def test_a_probe_can_be_tested_on_an_import_of_the_same_model(imported):
    options = {"test": "patches", "readout": "mean", "layers": 8, "permutations": 0, "save": False}
    assert imported["vectors"].probe("is_cat", **options, **QUIET).score.item() > 0.95


def test_position_0_counts_unless_it_is_a_language_models(imported, db):
    exp, direction = imported["patches"], RNG.normal(size=WIDTH).astype(np.float32)
    scores = (PATCHES[:, 1] @ direction).ravel()
    np.testing.assert_allclose(exp.states("mean")[:, 0], PATCHES.mean(2), atol=1e-6)
    np.testing.assert_allclose(exp.top(direction, 8, 3 * N).score, np.sort(scores)[::-1], atol=1e-4)
    projected = exp.project(direction, 8, name="p").df()
    np.testing.assert_allclose(np.sort(projected.score), np.sort(scores), atol=1e-4)
    assert len(exp.top(direction, 8, 3 * N, skip_first=True)) == 2 * N
    assert len(np.concatenate(list(exp.batches(4, size=64)))) == 3 * N
    means = exp.project(direction, layers=[4, 8], readout="mean", save=False, name="m").df()
    np.testing.assert_allclose(
        np.sort(means.score), np.sort(PATCHES.mean(2) @ direction, None), atol=1e-4
    )
    np.testing.assert_array_equal(exp.dataset().hidden[:, 0], PATCHES)
    np.testing.assert_array_equal(exp.run("i7").hidden, PATCHES[7])

    text = db.import_activations(PATCHES, skip_first=True, **QUIET)
    np.testing.assert_allclose(text.states("mean")[:, 0], PATCHES[:, :, 1:].mean(2), atol=1e-6)
    assert len(text.top(direction, 1, 3 * N)) == 2 * N


def test_one_vector_rows_are_searched_compared_drawn_and_encoded(imported):
    exp, at_8 = imported["vectors"], VECTORS[:, 1]
    assert exp.top(unit=0, layer=-1, k=1).query_id.item() == f"i{at_8[:, 0].argmax()}"
    centred = at_8 - at_8.mean(0)
    centred /= np.linalg.norm(centred, axis=1, keepdims=True)
    nearest = exp.neighbours("i0", 8, k=3, centred=True).similarity
    np.testing.assert_allclose(nearest, np.sort(centred[1:] @ centred[0])[:-4:-1], atol=1e-5)
    cka = imported.compare("vectors", "patches", readout="first", **QUIET)
    np.testing.assert_allclose(cka.values.diagonal(), 1, atol=1e-5)
    assert sum(len(dots.get_offsets()) for dots in exp.plot.pca("is_cat", 8).collections) == N
    pyplot.close("all")
    sae = plain.sae(8, 8)
    exp.encode(sae, name="s", layer=8, **QUIET)
    largest = exp.sql("SELECT max_value FROM sae_features ORDER BY feature").df().max_value
    np.testing.assert_allclose(largest.fillna(0), saes.standard(sae, at_8).max(0), atol=1e-4)


def test_it_compares_with_a_capture_of_the_same_texts(db, llama_folder):
    texts = plain.texts(8)
    exp = db.ingest(llama_folder, texts, name="captured", layers=2, **QUIET)
    db.import_activations(exp.states("last"), texts, **QUIET)
    db.import_activations(VECTORS, name="same_model", model=exp.manifest.model, **QUIET)
    assert db.plan(llama_folder, ["More."], append=True, **QUIET).folder.name == "captured"
    assert db.compare("captured", "imported", **QUIET).item() == pytest.approx(1, abs=1e-5)


def test_a_probe_of_a_capture_is_tested_on_imported_token_ids(db, llama_folder):
    rows = pd.DataFrame(plain.texts(48))
    db.ingest(llama_folder, rows[:24], name="train", layers=2, **QUIET)
    test = db.ingest(llama_folder, rows[24:], name="test", layers=2, **QUIET)
    runs = [test.run(query_id) for query_id in rows.id[24:]]
    given = {"token_ids": [run.token_id.values for run in runs], "model": test.manifest.model}
    db.import_activations([r.hidden.values for r in runs], rows[24:], layers=2, **given, **QUIET)
    options = {"permutations": 0, "save": False, **QUIET}
    got, expected = (db["train"].probe("topic", test=n, **options) for n in ("imported", "test"))
    assert (got.score.item(), got.n, got.n_groups) == (
        pytest.approx(expected.score.item()),
        expected.n,
        expected.n_groups,
    )


def test_describing_and_maintaining(imported, tmp_path, cli, monkeypatch):
    monkeypatch.setattr("fcdb.report.section_views.render", draw_without_saving)
    assert "vit" in repr(imported["vectors"]) and "60 queries" in repr(imported)
    assert imported["vectors"].info()["kind"] == "imported"
    assert cli("info", "--db", imported.path)[0] == 0
    assert imported["vectors"].analyze(**QUIET) == []
    assert "were imported" in imported.report(out=tmp_path / "report", **QUIET).read_text()

    exp = imported["patches"].copy_to(tmp_path / "copy", **QUIET)
    exp.drop(layers=4, **QUIET)
    np.testing.assert_array_equal(exp.token_states(), PATCHES[:, 1].reshape(-1, WIDTH))
    db = fcdb.open(tmp_path / "copy")
    assert db.verify(**QUIET) == [] == db.clean(**QUIET)
    next(exp.path.glob("activations.zarr/hidden/c/*/*/*")).write_bytes(b"damaged")
    assert [damage.repaired for damage in db.verify(repair=True, **QUIET)] == [True]
    db.remove("patches")
    assert db.experiments == []


def test_labels_can_be_added_and_corrected(db):
    words = [["A", " big", " cat"]] * N
    exp = db.import_activations(PATCHES, ROWS[["id"]], **QUIET)
    exp.annotate(ROWS)
    assert exp.probe("is_cat", layers=1, permutations=0, **QUIET).score.item() > 0.95
    exp.annotate([{"id": "i3", "position": 2, "part": "tail"}])
    np.testing.assert_array_equal(exp.token_states(1, where="part = 'tail'"), PATCHES[3, 1, 2:])
    assert set(exp.info()["results"].values()) == {"current"}
    exp.annotate([{"id": "i3", "is_cat": False}], replace=True)
    assert set(exp.info()["results"].values()) == {"stale"}
    db.import_activations(PATCHES, ROWS[["id"]], **QUIET)
    assert not exp.states().is_cat.sel(query="i3") and db.verify(**QUIET) == []

    rows, span = ROWS.assign(text="A big cat"), [{"id": "i3", "start": 2, "end": 5, "part": "size"}]
    spelled = db.import_activations(PATCHES, rows, name="spelled", tokens=words, **QUIET)
    spelled.annotate(span)
    assert spelled.sql("SELECT text FROM tokens WHERE part = 'size'").fetchall() == [(" big",)]
    with pytest.raises(FcdbError, match="Label them by `position`"):
        db.import_activations(PATCHES, rows, name="unspelled", **QUIET).annotate(span)


def test_whatever_needs_a_model_is_refused_alike(imported, llama_folder):
    exp = imported["patches"]
    calls = [
        exp.load_lens,
        exp.fit_lens,
        exp.attribution,
        exp.circuit,
        exp.predictions,
        lambda: imported.divergence("patches", "vectors"),
        lambda: exp.extend(layers=4),
        lambda: exp.extend(layers=6, model=llama_folder),
        lambda: exp.lens(exp.states()),
        lambda: exp.show("i0"),
        lambda: exp.patch("mlp"),
        lambda: exp.steer(np.ones(WIDTH), 4, model=llama_folder),
        lambda: imported.ingest(llama_folder, ["A text."], name="patches"),
        lambda: imported.ingest(llama_folder, ["A text."], name="patches", append=True),
        lambda: imported.generate(llama_folder, ["A text."], name="patches"),
    ]
    for call in calls:
        with pytest.raises(NotApplicableError, match="'patches' was imported, so it has no model"):
            call()


def test_in_a_bucket(bucket, network, tmp_path):
    db = fcdb.open(bucket.url)
    with pytest.raises(FcdbError, match="NaN"):
        db.import_activations(PATCHES * np.nan, **QUIET)
    network.fault = lambda _, path: "forbidden" if path.endswith("/manifest.json") else None
    with pytest.raises(FcdbError):
        db.import_activations(VECTORS, **QUIET)
    network.fault = lambda *_: None
    assert db.experiments == []
    assert [each.kind for each in db.clean(dry_run=True)] == ["unfinished experiment"]
    exp = db.import_activations(PATCHES, ROWS, **QUIET)
    np.testing.assert_array_equal(
        exp.copy_to(tmp_path / "back", **QUIET).dataset().hidden[:, 0], PATCHES
    )
    assert exp.sql("SELECT count(*) FROM tokens").fetchall() == [(3 * N,)]
    assert db.verify(**QUIET) == [] == db.clean(**QUIET)
