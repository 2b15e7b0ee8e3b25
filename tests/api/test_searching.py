"""Top tokens, projections and neighbours, against plain transformers and NumPy."""

import io
import json
import re
import shutil
import sys

import first_release
import numpy as np
import pandas as pd
import pytest
import scanned

import fcdb
from fcdb.errors import FcdbError
from fcdb.store import gather

DIRECTION = np.random.default_rng(0).normal(size=32)
KEYS = ["query_id", "run", "position"]


@pytest.fixture(scope="module")
def exp(tmp_path_factory):
    return scanned.database(tmp_path_factory.getbasetemp())["texts"]


@pytest.fixture
def own(exp, tmp_path):
    """A copy to write to."""
    return fcdb.open(shutil.copytree(exp.path.parent, tmp_path / "db"))["texts"]


@pytest.fixture(autouse=True)
def _small_tasks(monkeypatch):
    monkeypatch.setattr("fcdb.analysis.token_search.TASK_VALUES", 64 * 32)
    monkeypatch.setattr(gather, "LAZY_CHUNK_BYTES", 7 * 32 * 4)


def scored(exp, direction=DIRECTION):
    table, states = scanned.reference(exp.path, 2)
    return table.assign(score=states @ direction)


def assert_are_best(found, candidates, k, lowest=False):
    """The scores are the best, and each is that of the token that its row names."""
    best = candidates["score"].sort_values(ascending=lowest)[:k]
    np.testing.assert_allclose(found["score"], best, atol=1e-3)
    named = found.merge(candidates, on=KEYS, how="left")
    np.testing.assert_allclose(named["score_x"], named["score_y"], atol=1e-3)


@pytest.mark.parametrize("k", [1, 25, 10**6])
def test_top_lists_each_stored_token_once(exp, k):
    found, every = exp.top(DIRECTION, layer=2, k=k), scored(exp).query("position > 0")
    assert isinstance(found, pd.DataFrame) and list(found) == [*KEYS, "score", "context"]
    best = every.drop_duplicates("place")["score"].nlargest(k)
    np.testing.assert_allclose(found["score"], best, atol=1e-3)
    named = found.merge(every, on=KEYS)
    np.testing.assert_allclose(named["score_x"], named["score_y"], atol=1e-3)
    assert named["place"].is_unique and len(named) == len(found)


def test_top_takes_a_unit_a_condition_and_the_lowest_of_each_query(exp):
    found = exp.top(unit=5, layer=-2, k=9, where="topic = 'b'", lowest=True, one_per_query=True)
    ids = [row["id"] for row in scanned.rows() if row["topic"] == "b"]
    tokens = scored(exp, np.eye(32)[5]).query("position > 0")
    tokens = tokens[tokens["query_id"].isin(ids)]
    assert_are_best(found, tokens.loc[tokens.groupby("query_id")["score"].idxmin()], 9, True)
    assert list(exp.top(unit=5, layer=2, where="false")) == list(found)


def test_position_0_is_left_out_unless_asked_for(exp):
    table, states = scanned.reference(exp.path, 2)
    only_first = np.linalg.lstsq(states, table["position"].eq(0).astype(float))[0]
    assert exp.top(only_first, layer=2, k=3, skip_first=False)["position"].tolist() == [0] * 3
    assert exp.top(only_first, layer=2)["position"].min() > 0


def test_a_context_is_the_runs_own_tokens(exp):
    texts = scored(exp).groupby("query_id")["text"].agg(list)
    for row in exp.top(DIRECTION, layer=2, k=60, context=3, skip_first=False).itertuples():
        tokens, at = texts[row.query_id], row.position
        before, after = tokens[max(at - 3, 0) : at], tokens[at + 1 : at + 4]
        assert row.context == "".join([*before, "⟦", tokens[at], "⟧", *after])


def test_text_is_highlighted_and_stays_text(exp):
    found = exp.top(DIRECTION, layer=2, k=3).head(1)
    found["context"] = ["x" * 80 + "$1 \x1b[2J<script>⟦ <b>⟧ $2"]
    page = found._repr_html_()
    assert re.search(r"x{80}\$1 \\x1b\[2J&lt;script&gt;<mark [^>]*> &lt;b&gt;</mark> \$2", page)
    assert "tex2jax_ignore" in page
    assert r"\x1b[2J<script>⟦ <b>⟧ $2" in repr(found)


def test_a_feature_is_searched_by_its_stored_values(own, exp):
    w = np.random.default_rng(1).normal(size=(32, 40)).astype(np.float32)
    own.encode(dict(W_enc=w, b_enc=np.zeros(40), W_dec=w.T), layer=2, name="it's:a", quiet=True)
    active = scored(exp, w[:, 3]).query("score > 0 and position > 0")
    assert active.nlargest(30, "score")["place"].duplicated().any()
    assert_are_best(own.top("feature:it's:a:3", k=30), active.drop_duplicates("place"), 30)
    some = active[active["query_id"].isin(["t1", "t2", "t4"])]
    some = some.loc[some.groupby("query_id")["score"].idxmax()]
    found = own.top("feature:it's:a:3", 2, where="ordinal IN (1, 2, 4)", one_per_query=True)
    assert_are_best(found, some, 20)
    assert own.top("feature:it's:a:3", where="false", layer=-2).empty
    projected = own.project("feature:it's:a:3").df().sort_values(["query_id", "run", "position"])
    expected = scored(exp, w[:, 3]).query("position > 0")["score"]
    np.testing.assert_allclose(projected["score"], expected, atol=1e-3)
    for spec, options, message in [
        ("feature:it's:a:40", {}, "0 to 39"),
        ("feature:a:" + "9" * 5000, {}, "names no feature"),
        ("feature:other:1", {}, "no SAE named 'other'"),
        ("feature:it's:a:3", {"layer": 1}, "at layer 2"),
        ("feature:it's:a:3", {"run": "x"}, "no run 'x'"),
    ]:
        with pytest.raises(FcdbError, match=message):
            own.top(spec, **options)


def test_a_projection_joins_every_runs_tokens(own, exp):
    own.project(-DIRECTION, 2, name="it's")
    own.project(unit=3, layer=2, where="ordinal = 1", skip_first=False)
    with pytest.warns(UserWarning, match="has been replaced"):
        assert len(own.project(DIRECTION, 2, name="it's").df()) == len(scored(exp)) - 40
    joined = own.sql("""
        SELECT score FROM tokens JOIN projections USING (experiment, query_id, run, position)
        WHERE projection = 'it''s' ORDER BY query_id, run, position""").df()
    expected = scored(exp).query("position > 0")["score"]
    np.testing.assert_allclose(joined["score"], expected, atol=1e-3)
    of_unit = own.sql("FROM projections WHERE projection = 'unit:3' ORDER BY position").df()
    expected = scored(exp, np.eye(32)[3]).query("query_id == 't1'")["score"]
    np.testing.assert_allclose(of_unit["score"], expected, atol=1e-3)


def cosines(vectors, vector):
    return vectors @ vector / np.linalg.norm(vectors, axis=1) / np.linalg.norm(vector)


@pytest.mark.parametrize(("readout", "centred"), [(None, False), ("mean", True)])
def test_neighbours_have_the_highest_cosines(exp, readout, centred):
    vectors = scanned.vectors(exp, 2, readout or "last")
    centre = vectors.mean() * centred
    expected = cosines(vectors - centre, vectors.loc["t7"] - centre).sort_values(ascending=False)
    options = dict(layer=2, k=6, readout=readout, centred=centred)
    for query, wanted in (("t7", expected[1:7]), (vectors.loc["t7"].to_numpy(), expected[:6])):
        found = exp.neighbours(query, **options)
        assert list(found) == ["query_id", "run", "similarity"]
        assert found["query_id"].tolist() == wanted.index.tolist()
        np.testing.assert_allclose(found["similarity"], wanted, atol=1e-4)
    assert len(exp.neighbours("t7", 2, k=100, where="topic = 'a'")) == 14


def test_the_first_releases_pairs_can_be_searched(tmp_path):
    pairs = fcdb.open(first_release.unpack(tmp_path, only="all") / "db")["all"]
    tokens = pairs.token_states(1).compute()
    values = tokens[(tokens["run"] == "incorrect") & (tokens["position"] > 0), 3]
    assert pairs.top(unit=3, layer=1, k=1, run="incorrect")["score"][0] == values.max()
    seen = np.concatenate(list(pairs.batches(1, 9)))
    assert np.array_equal(np.unique(seen, axis=0), np.unique(tokens, axis=0))

    states = pairs.states().sel(layer=1).compute()
    for run, runs in ((None, states["run"].values), ("correct", ["correct"])):
        others = states.drop_sel(query="p1").sel(run=runs).stack(row=["query", "run"]).dropna("row")
        expected = cosines(others.T.values, states.sel(query="p1", run=run or "query").values)
        found = pairs.neighbours("p1", 1, k=99, run=run)
        np.testing.assert_allclose(found["similarity"], np.sort(expected)[::-1], atol=1e-5)
        assert tuple(found.iloc[0, :2]) == others["row"].values[expected.argmax()]


def test_half_precision_heads_and_stores_of_readouts(db):
    options = dict(sites=["head_out"], layers=[1], attention="none", store_dtype="float16")
    heads = scanned.ingest(db, "heads", queries=scanned.rows()[:9], **options)
    values = heads.token_states().values.reshape(-1, 32)
    assert heads.top(unit=13, k=1, skip_first=False)["score"][0] == values[:, 13].max()
    seen = np.concatenate(list(heads.batches(size=11)))
    assert np.array_equal(np.unique(seen, axis=0), np.unique(values, axis=0))

    means = scanned.ingest(db, "means", queries=scanned.rows()[:9], tokens="mean", **options)
    pd.testing.assert_frame_equal(
        means.neighbours("t2"), heads.neighbours("t2", readout="mean"), atol=2e-3
    )
    for method in (means.top, means.project):
        with pytest.raises(FcdbError, match="tokens='all'"):
            method(unit=1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda exp: exp.top(layer=2), "either a direction or a unit"),
        (lambda exp: exp.top(DIRECTION, 2, unit=1), "either a direction or a unit"),
        (lambda exp: exp.top(unit=32, layer=2), "0 to 31"),
        (lambda exp: exp.top(unit=-1, layer=2), "unit must be"),
        (lambda exp: exp.top(DIRECTION, 2, k=0), "k must be"),
        (lambda exp: exp.top(DIRECTION, 2, site="mlp_act"), "48 numbers"),
        (lambda exp: exp.project(DIRECTION, 2), "Give the projection a name"),
        (lambda exp: exp.project(DIRECTION, 2, name="\udcff"), "printable text"),
        (lambda exp: exp.neighbours("t99", 2), "no query 't99'"),
        (lambda exp: exp.neighbours("t1", 2, run="correct"), "no run 'correct'"),
        (lambda exp: exp.neighbours("t1", 2, readout="answer"), "no readout 'answer'"),
        (lambda exp: exp.neighbours(np.zeros(32), 2), "is zero"),
    ],
)
def test_bad_input_is_refused(exp, call, message):
    with pytest.raises(FcdbError, match=message):
        call(exp)


def test_the_commands_print_what_the_methods_return(exp, cli, tmp_path, monkeypatch):
    np.save(file := tmp_path / "direction.npy", DIRECTION)
    options = ("--layer", 2, "-k", 4, "--db", exp.path.parent)
    expected = exp.top(DIRECTION, 2, 4)
    status, out, _ = cli("top", "texts", file, *options, "--format", "json")
    assert (status, json.loads(out)) == (0, expected.to_dict("records"))
    _, out, _ = cli("neighbours", "texts", "--vector", file, *options, "--format", "csv")
    nearest = pd.DataFrame(exp.neighbours(DIRECTION, 2, 4))
    pd.testing.assert_frame_equal(pd.read_csv(io.StringIO(out)), nearest)
    assert cli("neighbours", "texts", *options)[0] == 1

    piped = cli("top", "texts", file, *options)[1]
    assert piped.count("⟦") == 4 and "\x1b" not in piped
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    shown = cli("top", "texts", file, *options)[1]
    assert shown == piped.replace("⟦", "\x1b[7m").replace("⟧", "\x1b[0m")


def test_searching_imports_neither_torch_nor_scikit_learn(exp, python):
    code = """if True:
        import sys, fcdb
        exp = fcdb.open(sys.argv[1])["texts"]
        exp.top(unit=1, layer=2), next(exp.batches(2))
        print({"torch", "sklearn"} & set(sys.modules))"""
    assert python(code, exp.path.parent) == "set()\n"
