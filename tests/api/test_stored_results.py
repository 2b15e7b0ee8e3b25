"""What a stored result rests on, when it is refused or replaced, and the options that say so."""

import importlib
import json
import re
import shutil
import sys
from contextlib import nullcontext

import numpy as np
import pandas as pd
import plain_tokens as plain
import pytest
import saes
import torch
from damage import DAMAGE
from matplotlib.figure import Figure
from plain_tokens import assert_close, at, matching

import fcdb
from fcdb import errors
from fcdb.store import materialize

no_catalog = plain.no_catalog
LAYER, N_TEXTS = 1, 20
FIRST, SECOND = np.random.default_rng(0).normal(size=(2, 32)).astype(np.float32)
PLACE = {"site": "resid", "layer": LAYER, "centre": False}
LIGHT = {"layers": LAYER, "permutations": 0, "method": "mass_mean"}
TOKENS = {"tokens": [" the", " a"]}
PAIRS = [
    dict(id=word, prompt=f"It is {word} the", contrast_prompt=f"It is {word} a", topic="ab"[i % 2])
    | dict(correct="bank", incorrect="one")
    for i, word in enumerate(["in", "of", "and", "or"])
]


@pytest.fixture(scope="module")
def source(tmp_path_factory, llama_folder):
    db = fcdb.open(tmp_path_factory.mktemp("results") / "db")
    for name in ("texts", "other"):
        exp = db.ingest(llama_folder, plain.texts(N_TEXTS), name=name, quiet=True)
        exp.save("labels", labels(0))
    light = {"sites": "resid,head_out", "attention": "none", "template": "raw", "quiet": True}
    db.ingest(llama_folder, PAIRS, name="pairs", **light)
    return db


@pytest.fixture
def db(source, tmp_path):
    return fcdb.open(shutil.copytree(source.path, tmp_path / "db"))


@pytest.fixture
def exp(db):
    return db["texts"]


@pytest.fixture
def grow(db, llama_folder):
    return lambda: db.ingest(llama_folder, plain.texts(2 * N_TEXTS), name="texts", quiet=True)


def labels(seed):
    """Balanced labels `mark`, and `is_kept` for all but four texts."""
    order = np.random.default_rng(seed).permutation(N_TEXTS)
    ids = [text["id"] for text in plain.texts(N_TEXTS)]
    return pd.DataFrame({"query_id": ids, "mark": order % 2, "is_kept": order >= 4})


def state(exp, table):
    return exp.info()["results"][table]


def rows_of(exp, table):
    return exp.sql(f"SELECT * EXCLUDE (experiment) FROM {table} ORDER BY ALL").df()


def probe_of(exp, name):
    """Return the stored weights and intercept of a probe's second class."""
    statement = "SELECT weights, intercept FROM directions WHERE probe = ? ORDER BY class DESC"
    weights, intercept = exp.sql(statement, [name]).fetchall()[0]
    return np.array(weights, np.float32), intercept


def run_advice(db, message):
    """Run the calls that a message names."""
    calls = re.findall(r"run `(db.*?)`(?:,|\.$)", message)
    assert calls, message
    for call in calls:
        eval(call, {"db": db})


# Staleness


def test_a_projection_is_stale_once_its_probe_is_fitted_again(db, exp, llama):
    exp.probe("topic", **LIGHT)
    exp.project("probe:topic", LAYER)
    exp.probe("mark", **LIGHT)
    exp.probe("topic", **LIGHT)
    assert state(exp, "projections") == "current"
    exp.probe("topic", where="ordinal >= 4", replace=True, **LIGHT)
    assert state(exp, "projections") == "stale"
    with pytest.warns(UserWarning, match=r"projections .* is stale") as caught:
        exp.sql("FROM projections")
    run_advice(db, str(caught[0].message))
    rows, (weights, intercept) = rows_of(exp, "projections"), probe_of(exp, "topic")
    tokens = matching(plain.plain_tokens(exp, llama[0]), rows)
    assert_close(rows.score, at(tokens, LAYER) @ weights + intercept)


def test_a_projection_is_stale_once_its_sae_is_replaced(exp, llama):
    exp.encode(plain.sae(0), name="s", **PLACE)
    exp.project("feature:s:3")
    exp.encode(plain.sae(1), name="another", **PLACE)
    assert state(exp, "projections") == "current"
    exp.encode(plain.sae(1), name="s", replace=True, **PLACE)
    assert state(exp, "projections") == "stale"
    rows = exp.project("feature:s:3").df()
    tokens = matching(plain.plain_tokens(exp, llama[0]), rows)
    assert_close(rows.score, at(tokens, LAYER) @ plain.sae(1)["W_dec"][3])


KEPT = "query_id IN (SELECT query_id FROM labels WHERE is_kept)"
# Calls that read the table `labels` of the experiment `texts`, and a table that each fills.
READERS = {
    "a probe's column": ("directions", lambda db, exp: exp.probe("mark", **LIGHT)),
    "a probe's where": ("directions", lambda db, exp: exp.probe("topic", where="is_kept", **LIGHT)),
    "a probe's subquery": ("directions", lambda db, exp: exp.probe("topic", where=KEPT, **LIGHT)),
    "a probe's over": ("directions", lambda db, exp: exp.probe("topic", over=KEPT, **LIGHT)),
    "a test's column": (
        "column_probes",
        lambda db, exp: db["other"].probe("mark", test=exp, **LIGHT),
    ),
    "a test's where": (
        "column_probes",
        lambda db, exp: db["other"].probe("topic", test="texts", test_where="is_kept", **LIGHT),
    ),
    "project's where": ("projections", lambda db, e: e.project(unit=0, layer=1, where="is_kept")),
    "a mean difference": ("projections", lambda db, e: e.project("mean_difference:mark", 1)),
    "another's mean difference": (
        "projections",
        lambda db, exp: db["other"].project("mean_difference:mark@texts", 1),
    ),
    "another's probe": (
        "projections",
        lambda db, exp: (exp.probe("mark", **LIGHT), db["other"].project("probe:mark@texts", 1)),
    ),
    "encode's where": ("features", lambda db, e: e.encode(plain.sae(), where="is_kept", **PLACE)),
    "fit_lens's where": ("lens_maps", lambda db, exp: exp.fit_lens(where="is_kept")),
    "compare's where": ("comparisons", lambda db, exp: db.compare("other", exp, where="is_kept")),
    "steer's direction": ("steering", lambda db, e: e.steer("mean_difference:mark", 1, **TOKENS)),
}


@pytest.mark.parametrize("case", READERS)
def test_a_result_is_stale_when_a_table_that_it_read_is_replaced(db, exp, llama_folder, case):
    table, call = READERS[case]
    if "test" in case:  # A probe is tested only on texts that it has not seen.
        db.remove("other")
        texts = plain.texts(2 * N_TEXTS)[N_TEXTS:]
        texts = [text | {"mark": number % 2} for number, text in enumerate(texts)]
        db.ingest(llama_folder, texts, name="other", quiet=True)
    call(db, exp)
    holder = db["other"] if table in db["other"].info()["results"] else exp
    exp.save("unrelated", pd.DataFrame({"x": [1]}))
    exp.save("labels", labels(0), replace=True)
    assert state(holder, table) == "current"
    exp.save("labels", labels(1), replace=True)
    assert state(holder, table) == "stale"


@pytest.mark.parametrize("cause", ["labels", "growth"])
def test_a_stale_probe_is_refused_with_the_call_that_renews_it(db, exp, grow, cli, cause):
    exp.probe("mark", name="p", where="is_kept", **LIGHT)
    exp.save("labels", labels(1), replace=True) if cause == "labels" else grow()
    for call in (
        lambda: exp.top("probe:p", LAYER),
        lambda: exp.project("probe:p", LAYER),
        lambda: exp.steer("probe:p", LAYER, **TOKENS),
        lambda: exp.steer(FIRST, LAYER, probe="p"),
        lambda: db["other"].top("probe:p@texts", LAYER),
    ):
        with pytest.raises(errors.StaleError) as refusal:
            call()
    assert not {"projections", "steering", "steers"} & exp.info()["results"].keys()
    code, _, err = cli("top", "texts", "probe:p", "--layer", LAYER, "--db", db.path)
    assert code == 1 and "`fcdb probe texts mark " in err and "--where is_kept" in err
    with pytest.warns(UserWarning, match="has grown") if cause == "growth" else nullcontext():
        run_advice(db, str(refusal.value))
    assert state(exp, "directions") == "current" and len(exp.top("probe:p", LAYER)) == 20


def test_a_stale_lens_or_sae_is_refused(db, exp, grow):
    exp.fit_lens(name="mine", seed=3)
    exp.encode(plain.sae(), name="s", **PLACE)
    grow()
    with pytest.raises(errors.StaleError, match=r"db\['texts'\]\.encode\(sae=SAE, "):
        exp.top("feature:s:0")
    with pytest.raises(errors.StaleError) as refusal:
        exp.lens(exp.states(), fitted="mine")
    run_advice(db, str(refusal.value))
    assert exp.lens(exp.states(), fitted="mine").sizes["query"] == 2 * N_TEXTS


def test_steering_is_partial_after_growth_until_it_is_run_again(exp, grow):
    exp.steer(FIRST, LAYER, name="up", **TOKENS)
    assert state(exp, "steering") == "current"
    grow()
    info = exp.info()
    assert (info["results"]["steering"], info["coverage"]["steering"]) == ("partial", (20, 40))
    with pytest.warns(UserWarning, match="covers 20 of 40 queries"):
        exp.sql("FROM steering")
    exp.steer(FIRST, LAYER, name="up", **TOKENS)
    assert state(exp, "steering") == "current" and rows_of(exp, "steering").query_id.nunique() == 40


def test_a_copy_takes_the_edit_that_replaced_another(exp, tmp_path):
    exp.steer(FIRST, LAYER, name="up", **TOKENS)
    first = rows_of(exp.copy_to(tmp_path / "copy"), "steering")
    exp.steer(SECOND, LAYER, scale=[1, 2], name="up", replace=True, where="ordinal < 9", **TOKENS)
    with pytest.warns(UserWarning, match="The copy had another version"):
        copy = exp.copy_to(tmp_path / "copy")
    for table in ("steering", "steers"):
        pd.testing.assert_frame_equal(rows_of(copy, table), rows_of(exp, table))
    assert len(first) != len(rows_of(copy, "steering"))


def test_a_corrected_column_is_never_passed_over(db, exp, llama):
    corrected = labels(0).assign(topic=lambda rows: np.array(["a", "b"])[rows.mark])
    exp.save("fixed", corrected[["query_id", "topic"]])
    for call in (
        lambda: exp.plot.pca("topic", LAYER),
        lambda: exp.probe("topic", **LIGHT),
        lambda: exp.probe("mark", groups="topic", **LIGHT),
        lambda: db["other"].probe("mark", test="texts", test_column="topic", **LIGHT),
        lambda: exp.top("mean_difference:topic", LAYER),
        lambda: exp.states(where="topic = 'a'"),
        lambda: exp.states(over="topic = 'a'"),
        lambda: exp.top(FIRST, LAYER, where="topic = 'a' AND position > 2"),
        lambda: exp.top(FIRST, LAYER, where="topic = 'a' AND is_kept"),
        lambda: exp.top(FIRST, LAYER, where=f"topic = 'a' AND {KEPT}"),
    ):
        with pytest.raises(errors.UsageError, match=r"fixed\.topic or queries\.topic"):
            call()
    in_fixed = exp.states(where="query_id IN (SELECT query_id FROM fixed WHERE topic = 'b')")
    assert in_fixed["query"].values.tolist() == corrected.query("topic == 'b'").query_id.tolist()
    lasts = plain.plain_tokens(exp, llama[0]).groupby("query_id").tail(1)
    for table, topics in (("fixed", corrected.topic), ("queries", lasts.topic)):
        exp.probe(f"{table}.topic", name=table, readout="last", **LIGHT)
        states, is_b = at(lasts, LAYER), (topics == "b").to_numpy()
        assert_close(probe_of(exp, table)[0], states[is_b].mean(0) - states[~is_b].mean(0))
        picked = exp.states(where=f"{table}.topic = 'b'")["query"].values
        assert picked.tolist() == lasts.query_id[is_b].tolist()
        [points] = exp.plot.pca(layer=LAYER, ax=Figure().subplots()).collections
        groups = exp.plot.pca(f"{table}.topic", LAYER, ax=Figure().subplots()).collections
        assert_close(groups[1].get_offsets().data, points.get_offsets().data[is_b])
    exp.save("twice", pd.concat([labels(0), labels(1)]))
    for column in ("twice.mark", "position"):
        with pytest.raises(errors.UsageError, match="several values for one run"):
            exp.plot.pca(column, LAYER)


def test_a_saved_table_that_repeats_a_column_is_no_obstacle(exp):
    exp.save("same", exp.sql("SELECT query_id, topic FROM queries LIMIT 5").df())
    assert exp.probe("topic", where="topic <> 'c'", **LIGHT).n == N_TEXTS


@pytest.mark.filterwarnings("ignore:.*held a different result")
@pytest.mark.parametrize("save", [True, False])
@pytest.mark.parametrize(
    "call",
    [
        lambda exp, n, **o: exp.probe("mark", where=f"ordinal >= {n}", **LIGHT, **o).n,
        lambda exp, n, **o: exp.fit_lens(seed=n, **o).to_csv(),
        lambda exp, n, **o: str(exp.encode(plain.sae(n), name="s", replace=True, **PLACE, **o)),
    ],
    ids=["probe", "fit_lens", "encode"],
)
def test_a_call_returns_its_own_rows_when_another_writer_replaces_them(
    exp, monkeypatch, call, save
):
    def after_another_writer(file):
        monkeypatch.setattr(materialize, "read_table", read_table)
        others.append(call(exp, 2))
        return read_table(file)

    expected, others, read_table = call(exp, 0), [], materialize.read_table
    monkeypatch.setattr(materialize, "read_table", after_another_writer)
    assert call(exp, 0, save=save) == expected != others[0]


def test_a_projection_is_the_same_whether_or_not_it_is_saved(exp):
    unsaved, saved = (exp.project(unit=1, layer=LAYER, save=save).df() for save in (False, True))
    pd.testing.assert_frame_equal(unsaved, saved)


# Coverage


def test_top_says_which_tokens_a_feature_was_not_computed_for(db, exp):
    exp.encode(plain.sae(), name="s", where="topic = 'a'", **PLACE)
    assert exp.info()["coverage"]["features"] == (10, 20)
    assert "coverage" not in exp.top("feature:s:0", where="topic = 'a' AND ordinal < 9").attrs
    with pytest.warns(UserWarning, match="searches only"):
        assert "selected tokens" in exp.top("feature:s:0").attrs["coverage"]
    with pytest.raises(errors.NotFoundError, match="covers none"):
        exp.top("feature:s:0", where="ordinal = 1")


def test_features_that_a_repair_set_aside_are_not_taken_for_silence(db, exp):
    exp.encode(plain.sae(0), name="lost", **PLACE)
    expected, [file] = exp.top("feature:lost:0"), exp.path.glob("results/features/*.parquet")
    exp.encode(plain.sae(1), name="kept", **PLACE)
    DAMAGE["truncated"](file)
    assert [damage.repaired for damage in db.verify(repair=True)] == [True]
    assert state(exp, "features") == "partial"
    with pytest.raises(errors.NotFoundError, match="has lost its rows"):
        exp.top("feature:lost:0")
    exp.encode(plain.sae(0), name="lost", **PLACE)
    pd.testing.assert_frame_equal(exp.top("feature:lost:0"), expected)


# One meaning for a probe's score, and one set of names for the sites


def test_a_probes_score_is_the_same_in_top_project_and_steer(exp, llama):
    exp.probe("topic", readout="last", **LIGHT)
    (weights, intercept), tokens = probe_of(exp, "topic"), plain.plain_tokens(exp, llama[0])
    tokens = tokens.assign(score=at(tokens, LAYER) @ weights + intercept)
    assert abs(intercept) > 0.01 * tokens.score.abs().max()
    for rows in (exp.top("probe:topic", LAYER), exp.project("probe:topic", LAYER).df()):
        assert_close(rows.score, matching(tokens, rows).score)
    exp.steer(FIRST, LAYER, probe="topic", name="up")
    unedited = rows_of(exp, "steering").query("steer == 'up' and scale == 0")
    assert_close(unedited.probe_score, tokens.groupby("query_id").score.last()[unedited.query_id])


def test_both_names_of_a_site_mean_the_same(db, llama):
    exp, model = db["pairs"], llama[0]
    assert exp.patch("contrast", site="resid") > 0 == exp.patch("contrast", site="residual")
    np.testing.assert_array_equal(exp.states(site="head"), exp.states(site="head_out"))
    effects = [exp.steer(FIRST, LAYER, site=site, name="up") for site in ("residual", "resid")]
    pd.testing.assert_frame_equal(*effects)
    ids = exp.run("in", "query").token_id.values.tolist()
    answers = "SELECT correct_token_id, incorrect_token_id FROM queries WHERE query_id = 'in'"
    right, wrong = exp.sql(answers).fetchall()[0]
    add = lambda _, given: (given[0] + torch.from_numpy(FIRST), *given[1:])  # noqa: E731
    with model.model.layers[LAYER].register_forward_pre_hook(add), torch.no_grad():
        logits = model(torch.tensor([ids])).logits[0, -1].numpy()
    edited = rows_of(exp, "steering").query("query_id == 'in' and steer == 'up' and scale == 1")
    assert_close(edited.logit_diff, [logits[right] - logits[wrong]])


STUDY = """
import fcdb, pandas as pd

def helper():
    return {value}  {comment}

class Counted(fcdb.Study):
    name = "counted"

    def runs(self, row):
        return {{"only": fcdb.Run(row["text"])}}

    @fcdb.table()
    def automatic(self, exp):
        return pd.DataFrame({{"x": [helper()]}})

    @fcdb.table(version={version})
    def pinned(self, exp):
        return pd.DataFrame({{"x": [helper()]}})
"""


def test_a_users_table_follows_its_helpers_or_the_version_that_is_set(
    db, llama_folder, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(tmp_path)

    def edit(number, **text):
        (tmp_path / f"study_{number}.py").write_text(STUDY.format(**text))
        importlib.invalidate_caches()
        monkeypatch.delitem(sys.modules, f"study_{number}", raising=False)
        return importlib.import_module(f"study_{number}").Counted

    study = edit(0, value=1, version=7, comment="")
    exp = db.ingest(llama_folder, plain.texts(2), study=study, name="own", quiet=True)
    assert exp.analyze() == ["automatic", "pinned"]
    assert "7" in map(str, exp.provenance()["pinned"].parameters.values())
    edit(1, value=1, version=7, comment="# A remark.")
    assert exp.analyze() == []
    edit(2, value=2, version=7, comment="")
    assert exp.info()["results"] == {"automatic": "stale", "pinned": "current"}
    assert exp.analyze() == ["automatic"] and rows_of(exp, "automatic").x.tolist() == [2]
    edit(3, value=2, version=8, comment="")
    assert exp.analyze() == ["pinned"] and rows_of(exp, "pinned").x.tolist() == [2]


# name, save, replace and quiet


def _probe(db, other, **options):
    return db["texts"].probe("topic", where="ordinal >= 4" if other else None, **LIGHT, **options)


def _project(db, other, **options):
    options = {"name": "d"} | options
    rows = db["texts"].project(SECOND if other else FIRST, LAYER, **options)
    return rows.select("query_id, run, position, score").order("ALL").df()


def _compare(db, other, **options):
    return db.compare("texts", "other", skip_first=not other, **options)


def _attribution(db, other, **options):
    return db["pairs"].attribution([" the", " a"] if other else None, **options)


def _fit_lens(db, other, **options):
    return db["texts"].fit_lens(seed=int(other), **options)


def _encode(db, other, **options):
    return db["texts"].encode(plain.sae(), where="is_kept" if other else None, **PLACE, **options)


def _steer(db, other, **options):
    options = {"name": "up"} | options
    return db["texts"].steer(SECOND if other else FIRST, LAYER, **TOKENS, **options)


def _circuit(db, other, **options):
    return db["pairs"].circuit(steps=2 + other, sizes=[5], **options).edges


# A call that makes one of two different results, a table that it fills, and the column of its name.
MAKERS = {
    "probe": (_probe, "directions", "probe"),
    "project": (_project, "projections", "projection"),
    "compare": (_compare, "comparisons", "name"),
    "attribution": (_attribution, "attribution", "name"),
    "fit_lens": (_fit_lens, "lens_maps", "name"),
    "encode": (_encode, "features", "sae"),
    "steer": (_steer, "steering", "steer"),
    "circuit": (_circuit, "edges", "name"),
}
COSTLY = ("encode", "steer", "circuit")


def assert_same_answer(one, other):
    if isinstance(one, pd.DataFrame):
        assert one.to_json(double_precision=6) == other.to_json(double_precision=6)
    else:
        assert one == other if isinstance(one, dict) else one.identical(other)


@pytest.mark.parametrize("verb", MAKERS)
def test_a_result_is_stored_once_and_never_replaced_silently(db, verb, snapshot, capfd):
    (make, table, column), empty = MAKERS[verb], snapshot(db.path)
    unsaved = make(db, False, save=False, quiet=True)
    assert snapshot(db.path) == empty
    assert_same_answer(make(db, False, quiet=True), unsaved)
    printed = "".join(capfd.readouterr()).splitlines()
    assert not [line for line in printed if line and "Loading weights" not in line]  # transformers'
    first, files = rows_of(db, table), snapshot(db.path)
    assert_same_answer(make(db, False), unsaved)
    different = make(db, True, save=False)
    assert snapshot(db.path) == files

    if verb in COSTLY:
        with pytest.raises(errors.SettingsMismatchError, match=r"`name`.*`replace=True`"):
            make(db, True)
        assert snapshot(db.path) == files
        assert_same_answer(make(db, True, replace=True), different)
    else:
        with pytest.warns(UserWarning, match=r"has been replaced.*`name`"):
            assert_same_answer(make(db, True), different)
    second = rows_of(db, table)
    make(db, False, replace=True)
    pd.testing.assert_frame_equal(rows_of(db, table), first)

    make(db, True, name="it's second")
    both = rows_of(db, table)
    is_second = both[column].fillna("").str.startswith("it's second")
    for rows, expected in ((both[~is_second], first), (both[is_second], second)):
        assert_same_answer(
            *(r.drop(columns=column).reset_index(drop=True) for r in (rows, expected))
        )


def test_a_second_sae_from_memory_is_kept_beside_the_first(exp, llama):
    names = [exp.encode(plain.sae(seed), **PLACE)["sae"] for seed in (0, 1, 0)]
    assert names[0] == names[2] != names[1]
    tokens = plain.plain_tokens(exp, llama[0])
    for seed in (0, 1):
        expected = saes.standard(plain.sae(seed), at(tokens, LAYER))
        assert_close(saes.stored(exp, names[seed], tokens, 24), expected)


def test_a_stale_result_is_renewed_freely_but_not_replaced_by_another(db, exp, grow):
    exp.encode(plain.sae(0), name="s", where="topic = 'a'", **PLACE)
    exp.project(FIRST, LAYER, name="d")
    grow()
    with pytest.raises(errors.SettingsMismatchError, match="different result"):
        exp.encode(plain.sae(1), name="s", where="topic = 'a'", **PLACE)
    with pytest.warns(UserWarning, match="has been replaced"):
        exp.project(SECOND, LAYER, name="d")
    assert exp.encode(plain.sae(0), name="s", where="topic = 'a'", **PLACE)["n_queries"] == N_TEXTS


def test_a_probe_with_another_method_is_announced_and_its_options_are_columns(exp):
    exp.probe("topic", **LIGHT)
    options = LIGHT | {"method": "ridge", "where": "is_kept", "seed": 5}
    with pytest.warns(UserWarning, match="its method was 'mass_mean'"):
        exp.probe("topic", **options)
    stored = exp.sql("SELECT DISTINCT method, condition, seed FROM directions").fetchall()
    assert stored == [("ridge", "is_kept", 5)]


def test_the_commands_take_name_save_replace_and_quiet(db, exp, cli, snapshot, tmp_path):
    folder, at_db = saes.saelens(tmp_path / "sae"), ["--db", db.path, "--quiet"]
    before = snapshot(db.path)
    commands = [
        ["encode", "texts", folder],
        ["probe", "texts", "topic", "--layers", 1, "--permutations", 0],
        ["project", "texts", "--unit", 0, "--layer", 1],
        ["fit-lens", "texts"],
    ]
    for command in commands:
        code, out, err = cli(*command, "--no-save", *at_db)
        assert (code, err, snapshot(db.path)) == (0, "", before) and out
    for command in commands:
        assert cli(*command, "--name", "mine", *at_db)[::2] == (0, "")
        other = [*command, "--name", "mine", "--where", "is_kept", *at_db]
        with nullcontext() if command[0] == "encode" else pytest.warns(UserWarning, match="--name"):
            code, _, err = cli(*other)
        if command[0] == "encode":
            assert code == 1 and "--replace" in err and "replace=" not in err
        assert (
            cli(*command, "--name", "mine", "--where", "ordinal > 1", "--replace", *at_db)[0] == 0
        )
    code, out, _ = cli("sql", "SELECT sae, condition FROM saes", "--format", "json", *at_db[:2])
    assert json.loads(out) == [{"sae": "mine", "condition": "ordinal > 1"}]


# run


def test_run_selects_one_run_in_every_call_that_reads_activations(db, llama, tmp_path):
    exp, run = db["pairs"], "incorrect"
    tokens = plain.plain_tokens(exp, llama[0]).query("run == @run")
    later, lasts = tokens[tokens.position > 0], at(tokens.groupby("query_id").tail(1), LAYER)
    assert_close(exp.states("last", run=run).sel(layer=LAYER).values[:, 0], lasts)
    assert exp.dataset(run=run).run.values.tolist() == [run]
    assert_close(exp.token_states(LAYER, run=run).values, at(tokens, LAYER))
    matching(later, exp.top(FIRST, LAYER, 99, run=run))
    projected = exp.project(FIRST, LAYER, name="d", run=run).df()
    assert plain.keys_of(projected) == plain.keys_of(later)
    exported = pd.read_parquet(exp.export(tmp_path / "out.parquet", run=run))
    assert plain.keys_of(exported) == plain.keys_of(tokens)
    batches = np.concatenate(list(exp.batches(LAYER, run=run)))
    assert np.abs(batches[:, None] - at(tokens, LAYER)).max(-1).min(1).max() < 1e-3
    exp.encode(plain.sae(), name="s", run=run, **PLACE)
    assert_close(saes.stored(exp, "s", tokens, 24), saes.standard(plain.sae(), at(tokens, LAYER)))
    matching(later, exp.top("feature:s:0", run=run))
    assert set(exp.neighbours("in", LAYER, run=run).run) == {run}
    assert db.compare("pairs", run=run).run == run
    exp.fit_lens(run=run), exp.attribution(run=run)
    assert {*rows_of(exp, "fitted_lenses").run, *rows_of(exp, "attribution").run} == {run}


def test_a_run_that_does_not_exist_is_refused_in_every_call(db, tmp_path):
    exp = db["pairs"]
    exp.encode(plain.sae(), name="s", **PLACE)
    for call in (
        *(exp.states, exp.dataset, exp.fit_lens, exp.attribution),
        *(lambda f=f, **k: f(layer=LAYER, **k) for f in (exp.token_states, exp.batches)),
        *(lambda f=f, **k: f(FIRST, LAYER, **k) for f in (exp.top, exp.neighbours, exp.steer)),
        lambda **k: exp.project(unit=0, layer=LAYER, **k),
        lambda **k: exp.top("feature:s:0", **k),
        lambda **k: exp.encode(plain.sae(), **PLACE, **k),
        lambda **k: exp.probe("topic", **k),
        lambda **k: exp.export(tmp_path / "out.parquet", **k),
        lambda **k: exp.plot.pca(layer=LAYER, **k),
        lambda **k: db.compare("pairs", **k),
    ):
        with pytest.raises(errors.FcdbError, match=r"'wrong'.*incorrect"):
            call(run="wrong")


# Errors name keywords in Python, and flags in a shell

MISTAKES = [
    ("fit_lens", {"held_out": 2}, "held_out"),
    ("fit_lens", {"site": "nowhere"}, "site"),
    ("fit_lens", {"site": "mlp"}, "site"),
    ("probe", {"column": "topic", "max_rows": 1}, "max_rows"),
    ("probe", {"column": "topic", "test_where": "true"}, "test_where"),
    ("probe", {"column": "topic", "readout": "all", "over": "true"}, "over"),
    ("probe", {"column": "position", "readout": "last"}, "readout"),
    ("top", {"unit": -1}, "unit"),
    ("top", {"unit": 0, "layer": 1, "context": -1}, "context"),
    ("project", {"unit": 0, "layer": 1, "name": "a\nb"}, "name"),
    ("steer", {"direction": "mean_difference:mark"}, "layer"),
    ("steer", {"direction": "mean_difference:mark", "probe_layer": 1}, "probe_layer"),
    ("steer", {"direction": "mean_difference:mark", "length": -1}, "length"),
    ("steer", {"direction": "mean_difference:mark", "mode": "project_out", "length": 1}, "length"),
    ("export", {"path": "out.txt"}, "format"),
    ("export", {"path": "out.zarr", "where": "false"}, "where"),
]


@pytest.mark.parametrize(("verb", "given", "named"), MISTAKES)
def test_errors_name_keywords_or_flags(db, exp, cli, verb, given, named, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(errors.FcdbError) as refusal:
        getattr(exp, verb)(**given)
    assert named in str(refusal.value)
    assert "--" not in re.sub(r"`fcdb .*?`", "", str(refusal.value))
    words = []
    for name, value in given.items():
        is_positional = name in ("column", "path")
        words += [value] if is_positional else [f"--{name.replace('_', '-')}={value}"]
    code, _, err = cli(verb.replace("_", "-"), "texts", *words, "--db", db.path)
    assert code and f"--{named.replace('_', '-')}" in err and "No such option" not in err
