"""`where` on tokens and pooling with `over`, in every call, against plain passes."""

import io
import json
import re
import shutil

import numpy as np
import pandas as pd
import plain_tokens as plain
import pyarrow.parquet as pq
import pytest
import saes
import xarray as xr
from matplotlib.figure import Figure
from plain_tokens import KEYS, assert_close, at, keys_of, matching
from safetensors.numpy import load_file

import fcdb
from fcdb import errors

no_catalog = plain.no_catalog
LAYER = 2
DIRECTION = np.random.default_rng(0).normal(size=32).astype(np.float32)
SAE, PLACE = plain.sae(), {"site": "resid", "layer": LAYER, "centre": False, "quiet": True}
REPLY = "span = 'assistant_4'"  # A third of the chats lack it.
# An experiment, a SQL condition, and the same condition in pandas.
SELECTIONS = {
    "a span": ("chats", REPLY, lambda t: t.span == "assistant_4"),
    "a shared prefix, through later queries": (
        "chats",
        "topic = 'b' AND (position BETWEEN 3 AND 8 OR span = 'user_1')",
        lambda t: (t.topic == "b") & (t.position.between(3, 8) | (t.span == "user_1")),
    ),
    "scattered tokens of one run of a pair": (
        "pairs",
        "run = 'incorrect' AND position % 3 = 0",
        lambda t: (t.run == "incorrect") & (t.position % 3 == 0),
    ),
    "a saved table of tokens": ("pairs", "is_marked", lambda t: t.token_id % 2 == 0),
    "a saved table and `tokens`": (
        "pairs",
        "is_marked AND segment = 'answer'",
        lambda t: (t.token_id % 2 == 0) & (t.segment == "answer"),
    ),
}
ONE_RUN = ("pairs", "run = 'incorrect'", lambda t: t.run == "incorrect")
POOLINGS = {
    "mean": lambda states: states.mean(0),
    "max": lambda states: states.max(0),
    "first": lambda states: states[0],
    "last": lambda states: states[-1],
}


@pytest.fixture(scope="module")
def source(tmp_path_factory, llama_folder):
    db = fcdb.open(tmp_path_factory.mktemp("selecting") / "db")
    db.ingest(llama_folder, plain.chats(), name="chats", partition_tokens=256, quiet=True)
    light = {"attention": "none", "sites": "resid,head_out", "quiet": True}
    pairs = db.ingest(llama_folder, plain.pairs(), name="pairs", partition_tokens=128, **light)
    marks = "SELECT query_id, run, position, token_id % 2 = 0 AS is_marked FROM tokens"
    pairs.save("marks", pairs.sql(marks).df())
    for exp in db.select():
        exp.encode(SAE, name="whole", **PLACE)
    return db


@pytest.fixture(scope="module")
def all_tokens(source, llama):
    return {exp.name: plain.plain_tokens(exp, llama[0]) for exp in source.select()}


@pytest.fixture
def db(source, tmp_path):
    return fcdb.open(shutil.copytree(source.path, tmp_path / "db"))


@pytest.fixture(params=[*list(SELECTIONS)[:4], "a run"])
def selected(request, source, all_tokens):
    """An experiment, a condition, and the tokens that meet it."""
    name, where, mask = SELECTIONS.get(request.param, ONE_RUN)
    tokens = all_tokens[name][mask]
    assert 0 < len(tokens) < len(all_tokens[name])
    return source[name], where, tokens


def later(tokens):
    return tokens[tokens.position > 0]


def assert_same_vectors(got, tokens):
    """Each selected token's state is among `got`, which has no other. Shared ones may come once."""
    distances = np.abs(got[:, None] - at(tokens, LAYER)).max(-1)
    assert distances.min(0).max() < 1e-3 and distances.min(1).max() < 1e-3
    assert tokens.prefix.nunique() <= len(got) <= len(tokens)


def test_top_lists_only_selected_tokens(selected):
    exp, where, tokens = selected
    tokens = later(tokens).assign(score=lambda t: at(t, LAYER) @ DIRECTION)
    rows = exp.top(DIRECTION, LAYER, 10**6, where=where)
    found = matching(tokens, rows)
    assert_close(rows.score, found.score)
    assert set(found.prefix) == set(tokens.prefix) and rows.score.is_monotonic_decreasing
    assert_close(exp.top(DIRECTION, LAYER, 5, where=where).score, rows.score[:5])
    assert_close(exp.top(DIRECTION, LAYER, 1, where=where, lowest=True).score, [tokens.score.min()])


def test_top_of_a_feature_lists_only_selected_tokens(selected):
    exp, where, tokens = selected
    values = saes.standard(SAE, at(tokens := later(tokens), LAYER))
    feature = (values > 0).sum(0).argmax()
    active = tokens.assign(score=values[:, feature]).query("score > 0")
    rows = exp.top(f"feature:whole:{feature}", k=10**6, where=where)
    found = matching(active, rows)
    assert_close(rows.score, found.score)
    assert set(found.prefix) == set(active.prefix)


def test_token_states_and_batches_give_only_selected_tokens(selected):
    exp, where, tokens = selected
    states = exp.token_states(LAYER, where=where)
    found = matching(tokens, states)
    assert keys_of(states) == keys_of(tokens)
    assert_close(states.values, at(found, LAYER))
    for label in ("token_id", "span", "topic"):
        assert states[label].values.tolist() == found[label].tolist()
    for shuffle in (True, False):
        batches = exp.batches(LAYER, 16, where=where, shuffle=shuffle)
        assert_same_vectors(np.concatenate(list(batches)), tokens)


def test_project_scores_only_selected_tokens(selected):
    exp, where, tokens = selected
    rows = exp.project(DIRECTION, LAYER, name="d", where=where, replace=True).df()
    assert keys_of(rows) == keys_of(later(tokens))
    assert_close(rows.score, at(matching(tokens, rows), LAYER) @ DIRECTION)


def test_encode_stores_only_selected_tokens(selected):
    exp, where, tokens = selected
    row = exp.encode(SAE, name="some", where=where, replace=True, **PLACE)
    assert_close(saes.stored(exp, "some", tokens, 24), saes.standard(SAE, at(tokens, LAYER)))
    assert (row["condition"], row["n_queries"]) == (where, tokens.query_id.nunique())


def read_export(path, format):
    """Return an export's labels and its states at `LAYER`, as other libraries read them."""
    if format == "zarr":
        states = xr.open_zarr(path).states.sel(layer=LAYER)
        if "query" in states.dims:
            states = states.stack(row=("query", "run")).T.rename(query="query_id")
        labels = {key: states[key].values.tolist() for key in KEYS if key in states.coords}
        return pd.DataFrame(labels), states.values
    if format == "safetensors":
        tensors = load_file(path)
        return pd.read_parquet(io.BytesIO(tensors["labels"].tobytes())), tensors[f"layer_{LAYER}"]
    rows = pq.read_table(path / "data" if format == "hf" else path).to_pandas()
    return rows, np.stack(rows[f"layer_{LAYER}"])


@pytest.mark.parametrize("format", ["parquet", "safetensors", "hf", "zarr"])
def test_an_export_holds_only_selected_tokens(selected, format, tmp_path):
    exp, where, tokens = selected
    path = exp.export(tmp_path / "out", format, layers=LAYER, where=where, quiet=True)
    labels, states = read_export(path, format)
    assert keys_of(labels) == keys_of(tokens)
    assert_close(states, at(matching(tokens, labels), LAYER))


def mean_difference(states, is_member):
    return states[is_member].mean(0) - states[~is_member].mean(0)


def stored_weights(exp, name):
    statement = "SELECT weights FROM directions WHERE probe = ? AND class = 'b'"
    [(weights,)] = exp.sql(statement, [name]).fetchall()
    return np.array(weights)


MASS_MEAN = {"method": "mass_mean", "layers": LAYER, "permutations": 0, "quiet": True}


def test_a_probe_is_fitted_on_only_selected_tokens(db, all_tokens):
    tokens = all_tokens["chats"].query("span == 'assistant_4'")
    result = db["chats"].probe("topic", where=REPLY, **MASS_MEAN)
    assert (result.n, result.readout) == (len(tokens), "all")
    expected = mean_difference(at(tokens, LAYER), (tokens.topic == "b").to_numpy())
    assert_close(stored_weights(db["chats"], "topic"), expected)


def test_a_lens_is_fitted_on_only_selected_tokens(db, all_tokens):
    """Every reply is cut to three tokens, so the number that were fitted on is known."""
    tokens = all_tokens["chats"].query("span == 'assistant_2'").groupby("query_id").head(2)
    db["chats"].save("starts", tokens[KEYS].assign(is_start=True))
    rows = db["chats"].fit_lens(where="is_start", held_out=0.25, quiet=True)
    # Of 24 queries, 6 are held out and 2 choose the penalty.
    assert set(rows.n_fit) == {16 * 2} and set(rows.n_test) == {6 * 2}
    # Ridge weights are combinations of the centred states that they were fitted on.
    few = tokens[tokens.query_id < "c08"]
    db["chats"].fit_lens(where="is_start AND query_id < 'c08'", name="few", quiet=True)
    maps = db["chats"].sql(f"FROM lens_maps WHERE name = 'few' AND layer = {LAYER}").df()
    change = np.stack(maps.sort_values("unit").weights) - np.eye(32)
    assert np.linalg.matrix_rank(change, tol=1e-3) < len(few)


def test_the_commands_select_tokens(db, all_tokens, cli, tmp_path):
    tokens, file = all_tokens["chats"].query("span == 'assistant_4'"), tmp_path / "out.parquet"
    common = ["--where", REPLY, "--db", db.path]
    unit = ["chats", "--unit", 3, "--layer", LAYER, *common]
    code, out, err = cli("top", *unit, "-k", 999, "--format", "json")
    assert code == 0 and keys_of(pd.DataFrame(json.loads(out))) == keys_of(tokens), err
    assert cli("project", *unit, "--name", "shell")[0] == 0
    rows = db["chats"].sql("FROM projections WHERE projection = 'shell'").df()
    assert keys_of(rows) == keys_of(tokens)
    assert_close(rows.score, at(matching(tokens, rows), LAYER)[:, 3])
    assert cli("export", "chats", file, "--layers", LAYER, *common)[0] == 0
    assert keys_of(pd.read_parquet(file)) == keys_of(tokens)


def test_a_condition_that_selects_no_token_gives_nothing_or_a_clear_error(db, tmp_path):
    exp, where = db["chats"], "span = 'absent'"
    assert exp.top(DIRECTION, LAYER, where=where).empty
    assert exp.top("feature:whole:0", where=where).empty
    assert exp.token_states(LAYER, where=where).values.shape == (0, 32)
    for call in (
        lambda: exp.encode(SAE, name="none", where=where, **PLACE),
        lambda: exp.probe("topic", where=where, **MASS_MEAN),
        lambda: exp.probe("topic", over=where, **MASS_MEAN),
        lambda: exp.fit_lens(where=where, quiet=True),
        lambda: exp.export(tmp_path / "out.parquet", where=where),
        lambda: exp.plot.pca(layer=LAYER, over=where),
        lambda: db.compare("chats", over=where),
        lambda: exp.neighbours("c01", LAYER, over=where),
    ):
        with pytest.raises(errors.FcdbError):
            call()


# Calls that take whole runs

ANSWER = "segment = 'answer'"
WHOLE_RUNS = {
    "states": lambda db, _, **given: db["pairs"].states(**given),
    "dataset": lambda db, _, **given: db["pairs"].dataset(**given),
    "neighbours": lambda db, _, **given: db["pairs"].neighbours("drug", LAYER, **given),
    "compare": lambda db, _, **given: db.compare("pairs", **given),
    "pca": lambda db, _, **given: db["pairs"].plot.pca(layer=LAYER, **given),
    "probe": lambda db, _, **given: db["pairs"].probe("topic", readout="last", **given),
    "export": lambda db, to, **given: db["pairs"].export(to / "x.zarr", readout="mean", **given),
    "encode": lambda db, _, **given: db["pairs"].encode(SAE, readout="last", **PLACE, **given),
    "fit_lens": lambda db, _, **given: db["pairs"].fit_lens(readout="last", **given),
    "attribution": lambda db, _, **given: db["pairs"].attribution(**given),
    "steer": lambda db, _, **given: db["pairs"].steer(DIRECTION, LAYER, **given),
    "patch": lambda db, _, **given: db["pairs"].patch("mlp", **given),
    "circuit": lambda db, _, **given: db["pairs"].circuit(**given),
}


@pytest.mark.parametrize("call", WHOLE_RUNS)
def test_a_call_on_whole_runs_refuses_a_choice_of_tokens(source, call, tmp_path, snapshot):
    before = snapshot(source.path)
    with pytest.raises(errors.UsageError) as refusal:
        WHOLE_RUNS[call](source, tmp_path, where=ANSWER)
    message = str(refusal.value)
    assert "over=" in message and "--" not in message
    assert f"query_id IN (SELECT query_id FROM tokens WHERE {ANSWER})" in message
    assert snapshot(source.path) == before and not snapshot(tmp_path)


@pytest.mark.parametrize("case", SELECTIONS)
def test_the_subquery_in_a_refusal_picks_the_queries_that_have_such_a_token(
    source, all_tokens, case
):
    name, where, mask = SELECTIONS[case]
    with pytest.raises(errors.UsageError) as refusal:
        source[name].states(where=where)
    subquery = re.search(r'"(query_id IN .*)"', str(refusal.value))[1]
    picked = source[name].states(where=subquery)["query"].values
    assert set(picked) == set(all_tokens[name][mask].query_id)


def test_the_refusal_names_flags_in_a_shell(db, cli):
    code, _, err = cli("compare", "pairs", "--where", ANSWER, "--db", db.path)
    assert code == 1 and "--over" in err and "over=" not in err and "query_id IN" in err


# Pooling


def pooled(tokens, readout):
    """Return each run's pooled (layer, unit), by its query and run."""
    runs = tokens.groupby(["query_id", "run"], sort=False)
    return {key: POOLINGS[readout](np.stack(run.state)) for key, run in runs}


@pytest.fixture(params=POOLINGS)
def replies(request, all_tokens):
    """A readout, and the pooled states of the chats that have a second reply, by id."""
    vectors = pooled(all_tokens["chats"].query("span == 'assistant_4'"), request.param)
    return request.param, {query_id: vector for (query_id, _), vector in vectors.items()}


@pytest.mark.parametrize("readout", POOLINGS)
def test_states_pool_the_selected_tokens_and_count_empty_runs(selected, all_tokens, readout):
    exp, over, tokens = selected
    states, vectors = exp.states(readout, over=over).compute(), pooled(tokens, readout)
    expected = xr.full_like(states, np.nan)
    for (query_id, run), vector in vectors.items():
        expected.loc[query_id, run] = vector
    assert_close(states.values, expected.values)
    assert states.n_empty_runs == len(pooled(all_tokens[exp.name], "last")) - len(vectors)


def test_a_probe_pools_and_says_how_many_runs_are_empty(db, replies):
    readout, vectors = replies
    result = db["chats"].probe("topic", readout=readout, over=REPLY, **MASS_MEAN)
    is_member = np.array([int(query_id[1:]) % 2 == 1 for query_id in vectors])
    expected = mean_difference(np.stack([*vectors.values()])[:, LAYER], is_member)
    assert_close(stored_weights(db["chats"], "topic"), expected)
    assert result.n == 16 and any(note.startswith("8 runs with no token") for note in result.notes)
    stored = db["chats"].sql("SELECT readout, pooled_over FROM column_probes").fetchall()
    assert stored == [(readout, REPLY)]


def test_neighbours_pool_both_the_query_and_the_others(source, replies):
    readout, vectors = replies
    units = {key: v[LAYER] / np.linalg.norm(v[LAYER]) for key, v in vectors.items()}
    cosines = pd.Series({key: v @ units["c01"] for key, v in units.items() if key != "c01"})
    rows = source["chats"].neighbours("c01", LAYER, 99, readout=readout, over=REPLY)
    assert rows.query_id.tolist() == cosines.sort_values(ascending=False).index.tolist()
    assert_close(rows.similarity, cosines[rows.query_id])
    assert rows.attrs["n_empty_runs"] == 8
    with pytest.raises(errors.NotApplicableError):
        source["chats"].neighbours("c00", LAYER, readout=readout, over=REPLY)


def unbiased_hsic(x, y):
    """Song et al. (2012), equation 5."""
    k, m, n = x @ x.T, y @ y.T, len(x)
    k, m = k - np.diag(np.diag(k)), m - np.diag(np.diag(m))
    return np.trace(k @ m) + k.sum() * m.sum() / (n - 1) / (n - 2) - 2 * (k @ m).sum() / (n - 2)


def test_compare_pools(source, replies, capsys):
    readout, vectors = replies
    x, y = np.stack([*vectors.values()]).astype(float).swapaxes(0, 1)[[1, 3]]
    expected = unbiased_hsic(x, y) / np.sqrt(unbiased_hsic(x, x) * unbiased_hsic(y, y))
    result = source.compare("chats", readout=readout, over=REPLY)
    assert_close(result.sel(layer=1, other_layer=3), expected)
    assert result.n_queries == 16 and "8 queries are left out" in capsys.readouterr().err


@pytest.mark.parametrize("format", ["parquet", "safetensors", "hf", "zarr"])
def test_an_export_pools_and_leaves_empty_runs_nan(source, replies, format, tmp_path):
    readout, vectors = replies
    options = {"layers": LAYER, "readout": readout, "over": REPLY, "quiet": True}
    labels, states = read_export(
        source["chats"].export(tmp_path / "out", format, **options), format
    )
    empty = np.full((4, 32), np.nan)
    assert len(labels) == 24
    assert_close(states, [vectors.get(query_id, empty)[LAYER] for query_id in labels.query_id])


def test_an_export_records_what_it_pooled_and_counts_empty_runs(db, tmp_path, capsys):
    file = db["chats"].export(tmp_path / "out.parquet", layers=LAYER, over=REPLY)
    about = json.loads(pq.read_schema(file).metadata[b"fcdb_export"])
    assert (about["readout"], about["n_empty_runs"]) == ("mean", 8)
    assert "8 runs" in capsys.readouterr().err


def test_pca_pools(source, replies):
    readout, vectors = replies
    x = np.stack([*vectors.values()])[:, LAYER]
    left, sizes, _ = np.linalg.svd(x - x.mean(0), full_matrices=False)
    ax = source["chats"].plot.pca(layer=LAYER, readout=readout, over=REPLY, ax=Figure().subplots())
    drawn = np.concatenate([points.get_offsets() for points in ax.collections])
    assert_close(np.sort(np.abs(drawn), 0), np.sort(np.abs(left * sizes)[:, :2], 0))
    assert "8 runs" in ax.get_title()


def test_the_first_token_states_are_read_without_the_rest(db, all_tokens, monkeypatch):
    monkeypatch.setattr("fcdb.store.gather.LAZY_CHUNK_BYTES", 2**12)  # A chunk is read whole.
    exp, tokens = db["chats"], all_tokens["chats"]
    [(partition,)] = exp.sql("SELECT partition FROM runs WHERE query_id = 'c00'").fetchall()
    assert partition > 1
    (exp.path / "activations.zarr/hidden/c/0/1/0").write_bytes(b"")
    first = exp.token_states(LAYER)[:10].compute()
    assert_close(first.values, at(tokens[:10], LAYER))
    assert first.token_id.values.tolist() == tokens.token_id[:10].tolist()
    with pytest.raises(errors.DamagedError):
        exp.token_states(LAYER).compute()


def test_a_users_own_run_and_position_columns_do_not_disturb_a_condition(db, llama_folder):
    rows = [{"text": "The loan is due.", "run": "a", "position": 9}]
    exp = db.ingest(llama_folder, rows, layers=1, quiet=True)
    every = exp.token_states().values
    np.testing.assert_array_equal(exp.token_states(where="tokens.position = 2"), every[2:3])
    np.testing.assert_array_equal(exp.token_states(where="n_tokens > 0"), every)
    pooled = exp.states("last", over="tokens.position <= 3")
    np.testing.assert_array_equal(pooled.squeeze(), every[3])
