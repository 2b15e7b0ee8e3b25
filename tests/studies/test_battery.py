"""The whole of `analyze` on a store: its tables, its saved SQL, and sets that it partly fits."""

import json
import shutil
from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest
import tiny
from scipy import stats
from sklearn.metrics import roc_auc_score

import fcdb
from fcdb import analysis
from fcdb.queries import builtin_queries
from fcdb.queries.roles import OPTIONAL_ROLES, ROLES
from fcdb.store.tables import TABLES
from fcdb.studies.built_in import saved_statements
from fcdb.studies.forced_completion import jobs, per_layer, tables
from fcdb.studies.forced_completion.measures import transfer as corridors

pytestmark = pytest.mark.slow

ANALYZED = [name for name in tables.SCHEMAS if TABLES[name].made_by == "fcdb analyze"]
BATTERY = [name for name in ANALYZED if name != "responses"]
KEYS = {
    *("query_id", "run", "readout", "scheme", "measure", "comparison", "test", "subset"),
    *("train_domain", "test_domain", "layer", "block", "fold", "finding"),
    *("first_domain", "second_domain"),
}


def rows_of(queries):
    return [
        {k: v for k, v in asdict(query).items() if k in ROLES[:3] + OPTIONAL_ROLES}
        for query in queries
    ]


@pytest.fixture(scope="module")
def exp(tmp_path_factory, llama_folder):
    db = fcdb.open(tmp_path_factory.mktemp("battery"))
    experiment = db.ingest(llama_folder, limit=90, template="raw", partition_tokens=1500)
    experiment.analyze()
    return experiment


def table(exp, name, **equal_to):
    if name == "queries":
        rows = exp.sql("from queries order by all").df()
    else:  # The file opens many times faster than its view.
        rows = pd.read_parquet(exp.path / "results" / name / "all.parquet")
        rows = rows.sort_values([key for key in rows if key in KEYS], ignore_index=True)
    for column, value in equal_to.items():
        rows = rows[rows[column] == value]
    return rows


def by_query(exp, name, column, **equal_to):
    return table(exp, name, **equal_to).set_index("query_id")[column]


@pytest.mark.parametrize("name", BATTERY)
def test_each_table_has_one_row_for_each_key_and_no_nan(exp, name):
    rows = table(exp, name)
    assert len(rows) > 0
    assert not rows.duplicated([key for key in KEYS if key in rows]).any()
    has_nan = " or ".join(f'isnan("{column}")' for column in rows.select_dtypes(float))
    assert exp.sql(f"from {name} where {has_nan}").fetchall() == []


def test_stored_probes_are_the_functions_results(exp):
    states = exp.states("end").sel(layer=[2])
    result = analysis.probe(states).isel(layer=0)
    where = {"readout": "end", "layer": 2, "scheme": analysis.headline_scheme(states).scheme}
    folds = table(exp, "probes", **where)
    assert folds.headline.all()
    np.testing.assert_allclose(folds.accuracy, result.accuracy.sel(fold=range(5)))

    scores, directions = (
        table(exp, "probe_scores", **where),
        table(exp, "probe_directions", **where),
    )
    held_out = scores[scores.fold.notna()].groupby("fold")
    aurocs = [roc_auc_score(rows.run == "correct", rows.score) for _, rows in held_out]
    np.testing.assert_allclose(folds.auroc, aurocs)
    # Each score comes from the stored probe of its fold. Neutral queries have the fold NULL.
    values = states.isel(layer=0).compute()
    for row in scores.merge(directions, on="fold").itertuples():
        state = values.sel(query=row.query_id, run=row.run).values
        assert row.score == pytest.approx(state @ row.weights + row.intercept, abs=1e-4)
    neutral = table(exp, "queries", category="neutral").query_id
    assert set(scores.query_id[scores.fold.isna()]) == set(neutral)


def test_worker_processes_give_what_threads_give(exp, tmp_path, monkeypatch):
    ignore = shutil.ignore_patterns("results")
    again = fcdb.open(shutil.copytree(exp.path.parent, tmp_path / "db", ignore=ignore))[exp.name]
    monkeypatch.setattr(per_layer, "VALUES_WORTH_PROCESSES", 0)
    monkeypatch.setattr("fcdb.analysis.scheduling.CPU_COUNT", 1)
    monkeypatch.setattr(
        "fcdb.analysis.probes.logistic.solve", None
    )  # Only another process can still fit.
    for name in again.analyze("probes,transfer"):
        pd.testing.assert_frame_equal(table(again, name), table(exp, name))


def test_stored_transfer_and_null_bands_are_the_functions_results(exp):
    states = exp.states("answer")
    expected = analysis.transfer(states).auroc.to_series().dropna()
    stored = table(exp, "transfer", readout="answer").set_index(expected.index.names).auroc
    np.testing.assert_allclose(stored.loc[expected.index], expected)
    assert len(stored) == len(expected)
    assert len(stored.groupby(["train_domain", "test_domain", "layer"])) == 9 * 4
    band = analysis.null_band(analysis.label_swap_accuracy(states))
    stored = table(exp, "probe_null", readout="answer", headline=True)
    np.testing.assert_allclose(stored.p_fwer, band.p_fwer)


@pytest.mark.parametrize(
    ("source", "measure", "where", "comparison"),
    [
        ("geometry", "displacement_cos", {}, "deep_vs_neutral"),
        ("geometry", "norm_ratio", {}, "deep_vs_neutral"),
        ("commitment", "kappa", {"run": "correct"}, "deep_vs_neutral"),
        ("attention", "deep_share", {"run": "incorrect"}, "deep_vs_neutral_in_incorrect"),
    ],
)
def test_deep_against_neutral(exp, source, measure, where, comparison):
    rows = table(exp, source, readout="answer", **where).merge(table(exp, "queries"), on="query_id")
    layers = rows.dropna(subset=measure).groupby("block" if source == "attention" else "layer")
    expected = [
        stats.mannwhitneyu(*(g[measure][g.category == c] for c in ("deep", "neutral"))).pvalue
        for _, g in layers
    ]
    stored = table(exp, "tests", readout="answer", measure=measure, comparison=comparison)
    np.testing.assert_allclose(stored.p, expected)
    np.testing.assert_allclose(stored.p_fdr, stats.false_discovery_control(expected))


def test_the_summary_of_deep_against_neutral(exp):
    rows = table(exp, "commitment", readout="end", run="incorrect").query("layer > 0")
    means = rows.merge(table(exp, "queries"), on="query_id").groupby("category").kappa.mean()
    place = {"readout": "end", "measure": "kappa"}
    tests = table(exp, "tests", comparison="deep_vs_neutral_in_incorrect", **place)
    [row] = table(exp, "deep_neutral", run="incorrect", **place).itertuples()
    np.testing.assert_allclose([row.deep, row.neutral], means[["deep", "neutral"]])
    assert (row.n_layers, row.n_significant) == (4, (tests.p_fdr < 0.05).sum())
    assert len(table(exp, "deep_neutral")) == 2 * 6


def test_corridors_use_the_probes_of_transfer_and_count_each_group_once(exp):
    states = exp.states("end").isel(layer=-1)
    scores = corridors.domain_scores(states, corridors.corridor_folds(states))
    pooled = table(exp, "transfer", readout="end", depth=1)
    pooled = pooled.groupby(["train_domain", "test_domain"]).pooled_auroc.first()
    groups, weighted = analysis.independent_groups(scores["query"]), {}
    for source, target in pooled.index:
        members = scores.domain.values == target
        values = scores.sel(train_domain=source).values[members].ravel()
        truth, weights = np.tile([1, 0], members.sum()), 1 / np.bincount(groups)[groups[members]]
        assert roc_auc_score(truth, values) == pytest.approx(pooled[source, target], abs=2e-3)
        weighted[source, target] = roc_auc_score(truth, values, sample_weight=weights.repeat(2))
    pairs = table(exp, "corridors", readout="end", subset="labelled")
    named = zip(pairs.first_domain, pairs.second_domain, strict=True)
    both_ways = np.array([(weighted[a, b] + weighted[b, a]) / 2 for a, b in named])
    np.testing.assert_allclose(pairs.gap, both_ways - (both_ways.sum() - both_ways) / 2, atol=1e-9)
    [found] = table(exp, "findings", finding="corridor", readout="end").itertuples()
    assert found.estimate == pairs.gap[pairs.planned].item() and "in advance" in found.text


def test_results_are_split_by_known_and_unknown_facts(exp):
    scheme = table(exp, "probes", headline=True).scheme.iloc[0]
    scores = table(exp, "probe_scores", readout="end", scheme=scheme).merge(table(exp, "knowledge"))
    right = ((scores.score > 0) == (scores.run == "correct")).groupby([scores.known, scores.layer])
    saved = exp.saved("by_knowledge").df().query("readout == 'end'").set_index("result")
    peak = right.sum().groupby("layer").sum().idxmax()
    for subset, known in (("known", True), ("unknown", False)):
        curve = table(exp, "probe_curves", readout="end", subset=subset)
        np.testing.assert_allclose(curve.accuracy, right.mean()[known])
        last = scores[(scores.known == known) & (scores.depth == 1)]
        assert curve.auroc.iloc[-1] == pytest.approx(
            roc_auc_score(last.run == "correct", last.score)
        )
        assert saved[subset]["peak probe accuracy"] == pytest.approx(right.mean()[known, peak])
        for name in ("curves", "verdicts", "corridors"):
            assert len(table(exp, name, subset=subset))


def test_the_knowledge_curve_is_knowledge_at_each_layer(exp):
    margins = analysis.logit_diff(exp.states(), exp.load_lens()).reindex(run=["query", "contrast"])
    for row in table(exp, "knowledge_curve").query("layer > 0").itertuples():
        known = analysis.knowledge(*margins.sel(layer=row.layer).transpose("run", ...).compute())
        assert (row.share, row.low) == pytest.approx((known.share, known.low))


def test_kappa_tests_and_curves(exp):
    at = {"readout": "end", "layer": 3}
    kappa = {
        run: by_query(exp, "commitment", "kappa", run=run, **at) for run in exp.states().run.values
    }
    labelled = by_query(exp, "queries", "category") != "neutral"
    for comparison, test, expected in (
        ("correct_vs_incorrect", "wilcoxon", stats.wilcoxon(kappa["correct"], kappa["incorrect"])),
        (
            "correct_vs_incorrect",
            "mann_whitney",
            stats.mannwhitneyu(kappa["correct"], kappa["incorrect"]),
        ),
        ("incorrect_vs_half", "t", stats.ttest_1samp(kappa["incorrect"], 0.5)),
        ("query_vs_half", "t", stats.ttest_1samp(kappa["query"][labelled], 0.5)),
    ):
        stored = table(exp, "tests", measure="kappa", comparison=comparison, test=test, **at)
        np.testing.assert_allclose(stored[["statistic", "p"]].values[0], expected[:2])
    [curve] = table(
        exp, "curves", measure="kappa", run="query", subset="labelled", **at
    ).itertuples()
    values = kappa["query"][labelled]
    assert (curve.mean, curve.n) == (pytest.approx(values.mean()), len(values))
    assert curve.high - curve.low == pytest.approx(2 * 1.96 * values.sem(), rel=0.12)


def test_the_papers_transfer_test(exp):
    folds = table(exp, "transfer", readout="end", layer=2)
    within = folds.train_domain == folds.test_domain
    stored = table(exp, "tests", readout="end", layer=2, test="paper_mann_whitney")
    expected = stats.mannwhitneyu(folds.auroc[within], folds.auroc[~within])
    assert stored.p.item() == pytest.approx(expected.pvalue)


def test_the_verdict_leaves_out_neutral_queries_and_early_layers(exp):
    rows = table(exp, "controls").merge(table(exp, "queries"), on="query_id").query("depth >= 0.5")
    for subset, chosen in (
        ("labelled", rows.category != "neutral"),
        ("neutral", rows.category == "neutral"),
    ):
        for measure, column in (("lens", "asymmetry"), ("cosine", "cos_asymmetry")):
            [verdict] = table(exp, "verdicts", subset=subset, measure=measure).itertuples()
            means = rows[chosen].groupby("query_id")[column].mean()
            groups = analysis.independent_groups(exp.states().sel(query=means.index.to_list()))
            assert verdict.asymmetry == pytest.approx(means.groupby(groups).mean().mean())
            assert verdict.n_queries == rows.query_id[chosen].nunique()


def test_swapping_the_labels_flips_the_asymmetries_and_keeps_the_cosines(exp, db, llama_folder):
    rows = rows_of(builtin_queries()[:6])
    swapped = [row | {"correct": row["incorrect"], "incorrect": row["correct"]} for row in rows]
    other = db.ingest(llama_folder, swapped)
    other.analyze("controls,geometry")
    for name, columns, sign in (
        ("controls", ["asymmetry", "cos_asymmetry"], -1),
        ("geometry", ["trajectory_cos", "displacement_cos"], 1),
    ):
        after = table(other, name)[columns]
        np.testing.assert_allclose(after, sign * table(exp, name)[columns][: len(after)], atol=1e-4)


def test_the_papers_tables(exp):
    saved = {n: exp.saved(f"table{n}").df().query("readout == 'end'") for n in (2, 3, 4, 5)}
    ratios = table(exp, "geometry", readout="end").groupby("layer").norm_ratio
    assert saved[2].layer.tolist() == [1, 1, 2, 3]
    np.testing.assert_allclose(saved[2].sd, ratios.std()[[1, 1, 2, 3]])
    delta = analysis.isometry_tolerance(analysis.geometry(exp.states("end")).norm_ratio)
    np.testing.assert_allclose([*saved[2].delta, delta], (ratios.mean() - 1).abs().max())

    kappa = table(exp, "commitment", readout="end").groupby(["run", "layer"]).kappa
    [row], means = saved[3].itertuples(), kappa.mean()
    assert row.layer == means["incorrect"].iloc[1:].idxmin()
    t = stats.ttest_1samp(kappa.get_group(("incorrect", row.layer)), 0.5)
    np.testing.assert_allclose(
        [row.kappa_final_correct, row.sigma, row.t, row.p_fwer],
        [
            means["correct"][3],
            0.5 - means["incorrect"][row.layer],
            t.statistic,
            min(4 * t.pvalue, 1),
        ],
    )

    accuracy = table(exp, "probes", readout="end").groupby(["scheme", "layer"]).accuracy.mean()
    for row in saved[4].itertuples():
        curve = accuracy[row.scheme]
        np.testing.assert_allclose([row.peak_accuracy, row.final_accuracy], [curve.max(), curve[3]])
        place = {"readout": "end", "scheme": row.scheme, "layer": row.layer}
        [null] = table(exp, "probe_null", **place).itertuples()
        assert (row.peak_accuracy, row.p) == (pytest.approx(null.accuracy), null.p_fwer)
    assert saved[4].headline.sum() == 1 and saved[4].bag_of_words.notna().all()

    shares = table(exp, "attention", readout="end").groupby("run").deep_share.mean()
    np.testing.assert_allclose(
        saved[5][["share_correct", "share_incorrect"]].values[0], shares[["correct", "incorrect"]]
    )
    rules = exp.saved("attention_rules").df().query("readout == 'end'").set_index("rule")
    papers = table(exp, "paper_attention", readout="end").groupby("run").paper_deep_share.mean()
    gaps = [means["correct"] - means["incorrect"] for means in (shares, papers)]
    np.testing.assert_allclose(rules.gap[["prompt", "paper"]], gaps)


ON_ANALYSES = [statement for statement in saved_statements() if "patch" not in statement.sql]


@pytest.mark.parametrize("statement", ON_ANALYSES, ids=lambda statement: statement.name)
def test_each_saved_statement_is_listed_and_gives_rows(exp, cli, statement):
    assert statement.description in cli("sql", "--list")[1]
    printed = cli("sql", "--saved", statement.name, "--format", "json", "--db", exp.path.parent)[1]
    assert {row["experiment"] for row in json.loads(printed)} == {exp.name}


def test_results_record_their_parameters_and_follow_a_change(copy, monkeypatch):
    exp = copy["tiny"]
    assert exp.provenance()["probes"].parameters["C"] == 1
    before = table(exp, "probes")
    monkeypatch.setitem(jobs.JOBS[1].parameters, "swaps", 9)
    of_probes = {declared.name for declared in jobs.JOBS[1].tables}
    assert set(exp.analyze()) == {*of_probes, "probe_curves", "findings"}
    pd.testing.assert_frame_equal(table(exp, "probes"), before)
    shutil.rmtree(exp.path / "results")
    assert exp.analyze("verdicts") == ["behaviour", "controls", "knowledge", "verdicts"]


def bare(row):
    return {name: row[name] for name in ("prompt", "correct", "incorrect")}


ROWS = rows_of(builtin_queries()[:24])
OF_DOMAINS = {"transfer", "transfer_gap", "corridors"}
# For each set: its ingest's options, the tables that must be empty, and lines that must be said.
PARTIAL_SETS = {
    "bare": (
        [bare(r) for r in ROWS],
        {"control": False},
        {"attention", "paper_attention", "controls", "verdicts", *OF_DOMAINS},
        ["no prompt has a", "no run has an unrelated word"],
    ),
    "yes-no-with-deep-keywords-only": (
        [
            r | dict(correct="no", incorrect="the", category="mine", surface_keywords=["zzz"])
            for r in ROWS
        ],
        {},
        set(),
        ["probe is by_query, because answer", "Deep against neutral does not", "24 keyword(s)"],
    ),
    "three-row-domain": (
        [
            r | {"domain": "few" if n < 3 else "ab"[n % 2], "category": None}
            for n, r in enumerate(ROWS)
        ],
        {},
        {"corridors"},
        ["too small to split: few", "it needs 3 to 40 domains, and has 2"],
    ),
    "all-neutral": (
        [r | {"category": "neutral"} for r in ROWS],
        {},
        {"knowledge", "knowledge_curve", "probe_curves", *OF_DOMAINS},
        ["The by_query probe does not apply"],
    ),
    "one-row": (
        ROWS[:1],
        {},
        {name for name in BATTERY if name.startswith(("probe", "tests", "verdicts"))} | OF_DOMAINS,
        ["Tests and intervals do not apply"],
    ),
}


@pytest.mark.parametrize("name", PARTIAL_SETS)
def test_a_set_gets_what_applies_and_a_line_on_what_does_not(db, capsys, name):
    queries, options, empty, lines = PARTIAL_SETS[name]
    model, tokenizer = tiny.make_model(num_hidden_layers=1)
    exp = db.ingest(model, queries, tokenizer=tokenizer, template="raw", quiet=True, **options)
    exp.analyze()
    said = capsys.readouterr().err
    assert [line for line in lines if line not in said] == []
    # None of these sets has both deep and neutral queries.
    assert {name for name in BATTERY if table(exp, name).empty} == {*empty, "deep_neutral"}
    assert exp.analyze() == [] and lines[0] in capsys.readouterr().err
    headline = exp.headline()
    assert "nan" not in headline.split()
    assert ("reject" in headline) == empty.isdisjoint({"verdicts", "knowledge"})
