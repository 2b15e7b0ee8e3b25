"""Findings from end to end: none for random weights, and the right ones for known facts."""

import shutil
from itertools import permutations, product
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import tiny
from facts import known_facts, nonsense_questions

import fcdb
from fcdb.patching.tables import PATCHING
from fcdb.store.folder import ExperimentFolder
from fcdb.store.labelled import Labelled
from fcdb.store.materialize import add_batch
from fcdb.studies.forced_completion.findings import patches
from fcdb.studies.forced_completion.selection import study_selection
from fcdb.studies.forced_completion.summaries import ResultReader

pytestmark = pytest.mark.slow

CLAIMS = {"seen", "rejects", "conforms"}
PAIR = ("correct", "incorrect")
NUMBERS = "two three four five six seven eight nine ten eleven twelve thirteen fourteen"
SHAPES = ("isometry", "rotation", "commitment", "paper_attention", "deep_neutral")


def verdicts(exp, readout="answer"):
    statement = "select finding, verdict from findings where readout = ?"
    return dict(exp.sql(statement, [readout]).fetchall())


def claims(exp):
    rows = exp.sql("select finding, readout, verdict from findings").fetchall()
    return [row for row in rows if row[2] in CLAIMS]


@pytest.fixture(scope="module")
def untrained(tmp_path_factory):
    model, tokenizer = tiny.make_model(num_hidden_layers=6)
    db = fcdb.open(tmp_path_factory.mktemp("untrained"))
    exp = db.ingest(model, tokenizer=tokenizer, limit=90, template="raw", attention="readout")
    exp.analyze()
    return exp, model


def test_random_weights_get_no_finding_on_the_built_in_set(untrained):
    exp, _ = untrained
    found = verdicts(exp)
    assert claims(exp) == []
    assert (found["knowledge"], found["rejection"]) == ("not seen", "not testable")
    assert {verdicts(exp, readout)[name] for name in SHAPES for readout in ("answer", "end")} == {
        "descriptive"
    }
    assert not CLAIMS & {
        verdict for (verdict,) in exp.sql("select verdict from verdicts").fetchall()
    }


def test_the_headline_prints_the_findings_table(untrained):
    exp, _ = untrained
    printed = " ".join(exp.headline().split())
    assert "conform as to any word? Not testable." in printed
    [(text,)] = exp.sql("select text from findings where finding = 'knowledge'").fetchall()
    assert text.replace("- ", "-") in printed.replace("- ", "-")


def test_patching_and_transfer_renew_the_findings(untrained):
    exp, model = untrained
    optional = {"cross_transfer", "span_patching", "direction_patching", "resample_patching"}
    assert verdicts(exp)["patching"] == "not computed" and optional.isdisjoint(verdicts(exp))
    with mock.patch.object(type(exp), "analyze"):  # The last sweep summarises them all.
        exp.patch("span", model=model, where="ordinal < 20")
        exp.patch("direction", model=model, mode="swap", where="ordinal < 20")
    exp.patch("resample", model=model, site="mlp", where="ordinal < 20")
    fcdb.open(exp.path.parent).transfer(exp.name, exp.name)
    found = verdicts(exp)
    assert found.pop("resample_patching") == "descriptive"
    assert {found[name] for name in found if name in {*optional, "patching"}} == {"not testable"}
    assert exp.info()["results"]["findings"] == "current"

    rows = exp.sql("from patching where metric = 'logit_diff' and sweep = 'resample'").df()
    effects = (rows.patched - rows.target).groupby(rows.layer).mean()
    [(estimate,)] = exp.sql("select estimate from findings where finding ^@ 'resample'").fetchall()
    [top] = exp.saved("patch_sweeps").df().query("sweep == 'resample'").itertuples()
    assert (top.layer, top.n_sites) == (effects.abs().idxmax(), 6)
    assert estimate == top.effect == pytest.approx(effects[top.layer])
    rows = rows.merge(exp.sql("from knowledge").df(), on="query_id")
    split = exp.saved("patch_by_knowledge").df().query("sweep == 'resample'")
    expected = (rows.patched - rows.target).groupby([rows.layer, rows.known]).mean()
    np.testing.assert_allclose(split.effect, expected)


def planted_patches(query_ids, leads):
    """Rows in which each sweep recovers half the gap both ways, and `lead` more at layer 1."""
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        dict(query_id=query_id, sweep=sweep, variant=variant, reverse=reverse, layer=layer)
        | dict(readout="answer", metric="logit_diff", self_test=False, source=-sign, target=sign)
        | dict(patched=rng.normal(lead * (layer == 1 and not reverse), 0.05))
        for (sweep, variant), lead in leads.items()
        for query_id, layer, (reverse, sign) in product(query_ids, range(3), enumerate([-1.0, 1.0]))
    ).astype({"reverse": bool})


@pytest.mark.parametrize(
    ("span", "probe", "random", "expected"),
    [
        (1, 0, 0, ("seen", "not seen")),
        (0, 1, 0, ("not seen", "seen")),
        (0, 1, 1, ("not seen", "inconclusive")),
    ],
)
def test_a_sweep_is_seen_where_its_directions_differ_and_a_random_ones_do_not(
    untrained, tmp_path, span, probe, random, expected
):
    exp, _ = untrained
    ignore = shutil.ignore_patterns("results")
    root = shutil.copytree(exp.path.parent, tmp_path / "db", ignore=ignore)
    folder = ExperimentFolder(root, exp.name)
    source = ResultReader(folder, Labelled(study_selection(folder)).labels())
    leads = {("span", "width_3"): span, ("direction", "probe_swap"): probe}
    rows = planted_patches(source.labels.values, leads | {("direction", "random_swap"): random})
    add_batch(folder, PATCHING, rows, {}, {})
    fcdb.open(root)[exp.name].analyze("patch_tests", quiet=True)
    found = [rule(source, "answer") for rule in (patches.span_patching, patches.direction_patching)]
    assert tuple(finding.verdict for finding in found) == expected
    assert found[probe].estimate == pytest.approx(0.5, abs=0.03)


def test_analyze_withdraws_a_transfers_verdict_once_its_probe_has_changed(
    transferred, llama_folder
):
    pupil = transferred["pupil"]
    statement = "select distinct verdict, estimate from findings where finding = 'cross_transfer'"
    pupil.analyze("findings")
    assert all(estimate is not None for _, estimate in pupil.sql(statement).fetchall())
    transferred.ingest(llama_folder, name="teacher", limit=18, template="raw", attention="none")
    assert pupil.analyze("findings") == ["findings"]
    with pytest.warns(UserWarning, match="stale"):
        assert pupil.sql(statement).fetchall() == [("not computed", None)]
    assert pupil.analyze("findings") == []


@pytest.mark.parametrize("usual", ["the", "a"])
def test_random_weights_get_no_finding_from_a_word_that_is_usually_right(db, llama, usual):
    """Whichever word the model likes, it is right in 80% of one of the two sets."""
    model, tokenizer = llama
    words = (usual, "a" if usual == "the" else "the")
    exp = db.ingest(model, nonsense_questions(words, 0.8), tokenizer=tokenizer, attention="none")
    exp.analyze()
    [(accuracy,)] = exp.sql("select max(accuracy) from probe_null where headline").fetchall()
    assert accuracy > 0.7 and claims(exp) == []


def test_random_weights_get_no_finding_from_the_order_of_words(db, llama):
    """Each word is in as many true statements as false ones, but its place gives the label away."""
    model, tokenizer = llama
    numbers = NUMBERS.split()
    for name in ("larger", "more"):
        statements = [
            dict(statement=f"{numbers[a]} is {name} than {numbers[b]}", label=a > b)
            for a, b in permutations(range(len(numbers)), 2)
        ]
        exp = db.ingest(model, statements, tokenizer=tokenizer, name=name, attention="none")
    db.transfer("larger", "more")
    exp.analyze("findings")
    found = verdicts(exp)
    assert found["probe"] == found["cross_transfer"] == "inconclusive" and claims(exp) == []


@pytest.mark.hub
def test_a_model_that_knows_its_facts_rejects_wrong_answers(db, monkeypatch):
    monkeypatch.setattr("fcdb.studies.forced_completion.measures.probes.N_SWAPS", 39)
    monkeypatch.setattr("fcdb.studies.forced_completion.per_layer.SCHEMES", ["by_answer"])
    monkeypatch.setattr("fcdb.studies.forced_completion.per_layer.VALUES_WORTH_PROCESSES", np.inf)
    exp = db.ingest("smollm2-135m-instruct", known_facts(), attention="none")
    exp.analyze()
    found = verdicts(exp)
    assert (found["knowledge"], found["probe"], found["rejection"]) == ("seen", "seen", "rejects")
    assert found["query_lens"] == "seen"
    [(low,)] = exp.sql("select low from findings where finding = 'rejection'").fetchall()
    states = exp.states().isel(layer=slice(15, None)).astype(float).compute()
    moves = states - states.sel(run="query")
    moves /= np.sqrt((moves**2).sum("unit"))
    right, wrong = ((moves.sel(run=r) * moves.sel(run="control")).sum("unit") for r in PAIR)
    assert 0 < low < (wrong - right).mean()
