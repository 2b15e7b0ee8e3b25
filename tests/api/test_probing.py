import json
import shutil

import numpy as np
import pandas as pd
import pytest
import scanned
import tiny
import torch
from matplotlib.figure import Figure
from safetensors.numpy import save_file
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fcdb
from fcdb.analysis.probe_options import ProbeOptions
from fcdb.analysis.probes.column_probe import ColumnProbe
from fcdb.report.result_charts import probe_curves

QUICK = dict(permutations=19, quiet=True)
ODD = 'it\'s "odd" $x$'


def texts(seed, n=60):
    """The last word gives `kind` and `topic` away. `author` has nothing to do with them."""
    rng = np.random.default_rng(seed)
    return [
        {
            "text": f"{tiny.HEADER * (i % 5 == 0)}{' '.join(rng.choice(scanned.WORDS, 3 + i % 4))} "
            f"{i} {['dose', 'loan', 'car'][i % 3]}",
            "topic": ["drug", "money", "road"][i % 3],
            "kind": i % 3 == 0,
            "author": f"a{i // 4}",
            "size": i % 3 + i / 1000,
            "patchy": None if i < 7 else "rare" if i < 9 else "xy"[i % 2],
            ODD: i % 2,
        }
        for i in range(n)
    ]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    database = fcdb.open(tmp_path_factory.mktemp("probing") / "db")
    scanned.ingest(database, "a", queries=texts(0), attention="none", sites="resid,head_out")
    other = [dict(text=r["text"], is_drug=int(r["kind"]), topic=r["topic"].replace("road", "x"))
             for r in (*texts(0)[:12], *texts(1, 30))]  # fmt: skip
    light = dict(attention="none", sites="resid", tokens="last", store_dtype="float16")
    scanned.ingest(database, "b", queries=other, layers=[1, 2], **light)
    scanned.ingest(database, "foreign", queries=texts(0, 12), seed=1, **light)
    return database


@pytest.fixture
def exp(base, tmp_path):
    return fcdb.open(shutil.copytree(base.path, tmp_path / "db"))["a"]


def planned(exp, column, test=None, **options):
    """The probe before it is fitted, for its folds and permutations, which no result shows."""
    train = ColumnProbe.training_rows(exp.folder, column, checked := ProbeOptions(**options))
    return ColumnProbe.of(exp.folder, column, train, test and test.folder, checked)


def stored_direction(exp, probe, layer, of_class="1"):
    rows = exp.sql("FROM directions WHERE probe = ? AND layer = ?", [probe, layer]).df()
    [row] = rows[rows["class"] == of_class].itertuples()
    return row.weights, row.intercept


def assert_fitted_to(exp, probe, layer, x, y):
    """The stored direction is the one that scikit-learn fits to these states."""
    weights, intercept = stored_direction(exp, probe, layer)
    # The intercept treats the classes as equally common.
    expected = logistic().fit(x, y).decision_function(x) - np.log(np.mean(y) / (1 - np.mean(y)))
    np.testing.assert_allclose(x @ weights + intercept, expected, atol=2e-3)


def assert_projects(exp, direction, layer, *expected, **options):
    scanned.assert_projects(exp, direction, layer, *expected, where="ordinal < 3", **options)


def logistic():
    return make_pipeline(StandardScaler(), LogisticRegression(solver="newton-cholesky", tol=1e-8))


def plain_states(rows, layer):
    model, tokenizer = tiny.make_model("llama")
    with torch.no_grad():
        passes = (
            model(**tokenizer(row["text"], return_tensors="pt"), output_hidden_states=True)
            for row in rows
        )
        return [output.hidden_states[layer][0].numpy().astype(float) for output in passes]


def test_scores_and_directions_match_scikit_learn_on_plain_passes(exp):
    result = exp.probe(ODD, groups="author", layers="1:3", **QUICK)
    folds = planned(exp, ODD, groups="author").design.folds
    x, y = np.array([states[-1] for states in plain_states(texts(0), 2)]), np.arange(60) % 2
    assert (folds.reshape(-1, 4).std(axis=1) == 0).all()
    said = np.empty(60)
    for held_out in folds == np.arange(5)[:, None]:
        said[held_out] = logistic().fit(x[~held_out], y[~held_out]).predict(x[held_out])
    assert result.score.sel(layer=2) == pytest.approx(balanced_accuracy_score(y, said))
    assert (result.p > 0.05).all()

    assert_fitted_to(exp, ODD, 2, x, y)
    weights, intercept = stored_direction(exp, ODD, 2)
    assert_projects(exp, f"probe:{ODD}=0", 2, -weights, -intercept)
    for spec, members in {"kind": 0, "topic=money": 1}.items():
        members = np.arange(60) % 3 == members
        assert_projects(exp, f"mean_difference:{spec}", 2, x[members].mean(0) - x[~members].mean(0))


@pytest.mark.parametrize(
    ("column", "options", "task"),
    [
        ("topic", {}, "multiclass"),
        ("size", {}, "regression"),
        ("kind", dict(method="mass-mean"), "binary"),
    ],
)
def test_a_label_that_a_word_gives_away_is_found_by_the_probe_and_the_baseline(
    exp, column, options, task
):
    result = exp.probe(column, layers=0, **options, **QUICK).isel(layer=0)
    assert result.task == task and result.p == 0.05 and result.p_baseline > 0.05
    assert result.score > 0.99 and result.baseline > 0.99


@pytest.mark.parametrize("readout", ["mean", "last"])
def test_other_sites_and_readouts_give_the_states_that_the_experiment_does(exp, readout):
    exp.probe(ODD, site="head_out", readout=readout, layers=1, permutations=0, quiet=True)
    x = exp.states(readout, site="head_out").sel(layer=1).values.reshape(60, -1)
    assert_fitted_to(exp, ODD, 1, x.astype(float), np.arange(60) % 2)


def test_tokens_are_sampled_without_position_0_or_a_repeated_context(exp):
    tokens = exp.sql("SELECT query_id, run, position, token_id % 2 AS parity FROM tokens").df()
    exp.save("tags", tokens)
    lists = "SELECT list(token_id ORDER BY position) FROM tokens JOIN queries USING (query_id)"
    runs = exp.sql(f"{lists} GROUP BY ordinal ORDER BY ordinal").fetchall()
    by_context = {
        tuple(ids[: position + 1]): states[position]
        for (ids,), states in zip(runs, plain_states(texts(0), 2), strict=True)
        for position in range(1, len(ids))
    }
    assert exp.probe("parity", layers=2, permutations=0, quiet=True).n == len(by_context)
    parities = [context[-1] % 2 for context in by_context]
    assert_fitted_to(exp, "parity", 2, np.stack([*by_context.values()]), parities)

    result = exp.probe("tags.parity", layers=0, max_rows=500, **QUICK)
    assert (result.readout, result.baseline_kind, result.p.item()) == ("all", "token", 0.05)
    assert result.n < 500 and "sample of 500" in result.notes[0] and "repeat" in result.notes[1]
    exp.save("tags", tokens.assign(parity=tokens.position % 2), replace=True)
    assert exp.info()["results"]["column_probes"] == "stale"


def test_missing_labels_and_rare_classes_are_left_out_openly(exp, capsys):
    result = exp.probe("patchy", layers=-1, where="ordinal < 50", permutations=0)
    assert (result.n, result.classes, result.layer.item()) == (41, ["x", "y"], 3)
    assert "7 runs with no value" in result.notes[0] and "'rare'" in result.notes[1]
    assert result.notes[1] in capsys.readouterr().err and result.p.isnull().all()


def test_a_test_experiment_is_scored_by_probes_that_never_saw_its_texts(exp):
    other = fcdb.open(exp.path.parent)["b"]
    options = dict(test_column="is_drug", groups="author")
    result = exp.probe("kind", test=other, **options, **QUICK)
    design = planned(exp, "kind", other, **options).design
    folds, y = design.folds, design.labels
    assert (folds[60:72] == folds[:12]).all() and (folds[72:] == -1).all()
    x = np.concatenate([e.states().sel(layer=2).values[:, 0] for e in (exp, other)]).astype(float)
    said = np.empty(len(x))
    for fold in np.unique(folds):
        train = (folds != fold) & (np.arange(len(x)) < 60)
        scores = logistic().fit(x[train], y[train]).decision_function(x[folds == fold])
        said[folds == fold] = scores > np.log(y[train].mean() / (1 - y[train].mean()))
    assert result.layer.values.tolist() == [1, 2] and result.n == 42
    assert result.score[1] == pytest.approx(balanced_accuracy_score(y[60:], said[60:]))
    assert result.p[0] == 0.05

    partly = exp.probe("topic", test="b", layers=1, **QUICK)
    assert partly.n == 28 and partly.chance == 0.5 and "'x'" in partly.notes[0]
    light = dict(attention="none", sites="resid", layers=[1])
    borrower = scanned.ingest(fcdb.open(exp.path.parent), "c", queries=texts(2, 3), **light)
    assert_projects(borrower, "probe:topic=money@a", 1, *stored_direction(exp, "topic", 1, "money"))
    shutil.rmtree(other.path)
    assert exp.info()["results"] == {
        "column_probes": "stale",
        "directions": "current",
        "probe_predictions": "stale",
    }


def test_results_are_stored_reused_and_replaced(exp, snapshot):
    before = snapshot(exp.path)
    unsaved = exp.probe("kind", layers=[1], save=False, **QUICK)
    assert snapshot(exp.path) == before
    exp.probe("kind", layers=[1], method="ridge", **QUICK)
    with pytest.warns(UserWarning, match="has been replaced"):
        exp.probe("kind", layers=[1, 2], **QUICK)
    first = exp.probe("kind", layers=[1], replace=True, **QUICK)
    stored = exp.sql("SELECT method, layer, score FROM column_probes ORDER BY 1").fetchall()
    assert [row[:2] for row in stored] == [("logistic", 1), ("ridge", 1)]
    assert stored[0][2] == first.score.item()
    assert exp.sql("SELECT DISTINCT method FROM directions").fetchall() == [("logistic",)]

    def written():
        return {file: file.stat().st_ino for file in exp.path.glob("results/*/*")}

    before = written()
    assert exp.probe("kind", layers=[1], **QUICK).identical(first) and first.identical(unsaved)
    assert written() == before
    for change in (dict(seed=1), dict(groups="author"), dict(where="ordinal > 0")):
        with pytest.warns(UserWarning, match="has been replaced"):
            exp.probe("kind", layers=[1], **change, **QUICK)
        exp.probe("kind", layers=[1], replace=True, **QUICK)


def test_pairs_and_choices_are_probed_by_run(db, llama_folder):
    light = dict(attention="none", layers=[1], quiet=True)
    pairs = db.ingest(llama_folder, name="pairs", limit=40, template="raw", **light)
    design = planned(pairs, "run").design
    n_kept = len(pairs.sql("FROM queries WHERE category <> 'neutral'"))
    assert design.target.classes == ("incorrect", "correct") and len(design.rows) == 2 * n_kept < 80
    assert (design.folds[::2] == design.folds[1::2]).all()
    assert (design.labelings(5, 0).reshape(6, -1, 2).sum(axis=-1) == 1).all()
    assert set(planned(pairs, "domain").design.rows.run) == {"query"}
    assert set(planned(pairs, "domain", run="control").design.rows.run) == {"control"}
    assert "none" in planned(pairs, "span", run="query").design.target.classes

    questions = [
        dict(prompt=f"{n} is", choices=["a", "the", "no"], answer=n % 3) for n in range(12)
    ]
    choices = db.ingest(llama_folder, questions, name="choices", **light)
    rows = planned(choices, "run").design.rows
    assert rows.run[rows.label == 1].tolist() == [f"choice_{n % 3}" for n in range(12)]
    assert len(rows) == 24


@pytest.mark.parametrize(
    ("column", "options", "message"),
    [
        ("topik", {}, "no column 'topik'. Choose from topic"),
        ([0, 1], {}, "column's name"),
        ("text", {}, "too rare"),
        ("status", {}, "one value"),
        ("topic", dict(groups="topic"), "finer groups"),
        ("topic", dict(groups="token_id"), "cannot group"),
        ("topic", dict(method="svm"), "method must be one of"),
        ("topic", dict(task="regression"), "needs numbers"),
        ("size", dict(method="logistic"), "needs classes"),
        ("topic", dict(where="false"), "no stored runs"),
        ("topic", dict(layers=9), "out of range"),
        ("topic", dict(site="mlp_out"), "sites='mlp_out'"),
        ("topic", dict(run="correct"), "no run 'correct'"),
        ("topic", dict(readout="middle"), "no readout"),
        ("position", dict(readout="last"), "each token"),
        ("topic", dict(permutations=-1), "permutations must"),
        ("topic", dict(name="\udcff"), "printable text"),
        ("topic", dict(test=3), "of the same database"),
        ("topic", dict(test="foreign"), "different models"),
        ("topic", dict(test="nobody"), "no experiment"),
        ("topic", dict(test="b", test_column="is_drug"), "classes are 'drug'"),
        ("topic", dict(test="b", layers=0), "layers=0"),
        ("topic", dict(test="b", readout="all"), "tokens='all'"),
    ],
)
def test_bad_requests_are_refused(base, column, options, message):
    with pytest.raises(fcdb.FcdbError, match=message):
        base["a"].probe(column, **options)


def test_ambiguous_labels_and_too_many_rows_are_refused(exp, monkeypatch):
    ids = exp.sql("SELECT query_id FROM queries").df()
    exp.save("twice", pd.concat([ids.assign(tag=0), ids.assign(tag=1)]))
    with pytest.raises(fcdb.FcdbError, match="twice has several values"):
        exp.probe("tag")
    monkeypatch.setattr("fcdb.analysis.probes.column_probe.MAX_VALUES", 32 * 50)
    with pytest.raises(fcdb.FcdbError, match=r"50 rows in memory, not 60\. Lower `max_rows`"):
        exp.probe("topic")


def test_directions_are_read_and_checked(exp, tmp_path):
    vector = np.arange(32, dtype=np.float32)
    np.save(tmp_path / "v.npy", vector)
    np.save(tmp_path / "pickled.npy", np.array([{}]))
    save_file({"v": vector}, tmp_path / "v.safetensors")
    tensor = torch.arange(32.0, requires_grad=True).bfloat16()
    for spec in (list(vector), tensor, tmp_path / "v.npy", str(tmp_path / "v.safetensors")):
        assert_projects(exp, spec, 1, vector)
    exp.probe("topic", layers=[1], **QUICK)
    for spec, site, layer, message in [
        (vector[1:], "resid", 1, "32 numbers"),
        (0 * vector, "resid", 1, "zero"),
        (vector + np.nan, "resid", 1, "NaN"),
        (tmp_path / "pickled.npy", "resid", 1, "cannot be read"),
        ("topic", "resid", 1, "not a direction"),
        ("probe:kind", "resid", 1, "no probe 'kind'. Choose from 'topic'"),
        ("probe:topic", "resid", 1, "topic=drug"),
        ("probe:topic=drug", "resid", 2, "has the layers 1, not 2"),
        ("probe:topic=drug", "head_out", 1, "reads resid"),
        ("probe:topic@foreign", "resid", 1, "different models"),
        ("mean_difference:size", "resid", 1, "quantity"),
    ]:
        with pytest.raises(fcdb.FcdbError, match=message):
            exp.top(spec, layer, site=site)


def test_the_command_and_the_figure_show_the_methods_figures(exp, cli):
    arguments = ("probe", "a", "kind", "--permutations", 19, "--db", exp.path.parent)
    status, out, _ = cli(*arguments, "--format", "json")
    result = exp.probe("kind", **QUICK)
    assert status == 0 and [row["score"] for row in json.loads(out)] == result.score.values.tolist()
    assert "balanced_accuracy" in cli(*arguments)[1]

    result["p"][:] = [0.01, 0.5, 0.05, 0.06]
    score, baseline, dots, chance = probe_curves(result, Figure().subplots()).lines
    np.testing.assert_array_equal(score.get_ydata(), result.score)
    np.testing.assert_array_equal(baseline.get_ydata(), result.baseline)
    assert dots.get_xdata().tolist() == [0, 2] and chance.get_ydata()[0] == 0.5


def test_a_few_texts_of_one_token_do_not_swamp_a_direction(db):
    rows = [dict(text=r["text"], kind=r["kind"]) for r in texts(0, 18)]
    rows += [dict(text=letter, kind=n % 2 == 0) for n, letter in enumerate("abcdefghijkl")]
    light = dict(attention="none", sites="resid", layers=[1], partition_tokens=999)
    exp = scanned.ingest(db, "short", "gpt2", rows, **light)
    x, kind = exp.states().values[:18, 0, 0], np.arange(18) % 3 == 0
    assert_projects(exp, "mean_difference:kind", 1, x[kind].mean(0) - x[~kind].mean(0))
    options = dict(permutations=0, save=False, quiet=True)
    assert "12 runs that are read at position 0 are left out." in exp.probe("kind", **options).notes
    assert exp.probe("kind", where="ordinal >= 18", **options).n == 12


def test_removing_the_test_experiment_deletes_only_the_scores_on_it(exp):
    options = dict(method="mass_mean", layers=[1], permutations=0, quiet=True)
    exp.probe("kind", **options)
    exp.probe("kind", test="b", test_column="is_drug", **options)
    exp.save("comparisons", pd.DataFrame({"mine": [1]}))
    database = fcdb.open(exp.path.parent)
    database.remove("b")
    (database.path / "foreign").rename(database.path / "all")  # A saved table's file has that name.
    database.remove("all")
    assert exp.sql("SELECT test_experiment FROM column_probes").fetchall() == [(None,)]
    assert exp.sql("SELECT mine FROM comparisons").fetchall() == [(1,)]
