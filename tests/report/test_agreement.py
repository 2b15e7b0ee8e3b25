"""The report's tables, sentences and counts agree with the figures and data that they describe."""

import re
import shutil
import warnings
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from reports import contrast_pairs, draw_without_saving, first_screen, page_text

import fcdb
from fcdb.report import section_views

pytestmark = pytest.mark.slow

# Six prompts have the commonest length. Others are shorter, and one is longer.
LENGTHS = [2, 2, 2, 2, 2, 2, 1, 1, 1, 1, 3]
COMMONEST = "ordinal < 6"
LIGHT = {"attention": "none", "quiet": True}


def report(db, name=None):
    with mock.patch.object(section_views, "render", draw_without_saving):
        return db.report(name, quiet=True)


def table(page, name):
    return pd.read_csv(page.parent / f"tables/{name}.csv")


@pytest.fixture(scope="module")
def exp(tmp_path_factory, llama_folder):
    db = fcdb.open(tmp_path_factory.mktemp("agreement") / "db")
    exp = db.ingest(llama_folder, contrast_pairs(LENGTHS), name="p", **LIGHT)
    with mock.patch.object(fcdb.Experiment, "analyze"):
        exp.patch("contrast", quiet=True)
        exp.patch("attribution", site="mlp", check=2, quiet=True)
        for sweep in ("mlp", "head"):
            exp.patch(sweep, where="ordinal < 8", quiet=True)
        for sweep in ("resample", "zero"):
            exp.patch(sweep, site="attn", where="ordinal < 3", quiet=True)
    exp.analyze(quiet=True)
    return exp


@pytest.fixture(scope="module")
def page(exp):
    return report(fcdb.open(exp.path.parent))


def test_each_strongest_site_is_the_peak_of_its_figure(exp, page):
    rows, best = table(page, "patch_sweeps"), exp.saved("patch_top").df().groupby("sweep").head(1)
    assert len(rows) == 9
    for row, top in zip(rows.itertuples(), best.itertuples(), strict=True):
        drawn = pd.read_csv(page.parent / f"figures/p-patching_{row.sweep}_{row.readout}.csv")
        if "series" in drawn:
            drawn = drawn[drawn.series != "wrong into right"]
        peak = drawn.loc[drawn.value.abs().idxmax()]
        for place in {"layer", "head", "position"} & {*drawn}:
            assert getattr(row, place) == peak[place] == getattr(top, place), row.sweep
        shown = (row.recovery, row.low, row.high)
        if pd.isna(row.recovery):
            shown = (row.effect, row.effect_low, row.effect_high)
        np.testing.assert_allclose(shown, peak[["value", "low", "high"]].astype(float), rtol=1e-5)
        assert (row.n, row.n_sites) == (peak.n, len(drawn))


def test_a_mean_at_a_position_covers_prompts_of_one_length(exp, page):
    patches = exp.sql(
        "from patching join queries using (query_id) where metric = 'logit_diff'"
    ).df()
    patches["effect"] = patches.patched - patches.target
    rows = table(page, "patch_sweeps").set_index("sweep")
    for sweep in ("contrast_residual", "contrast_attn", "contrast_mlp", "attribution_mlp"):
        own = patches[patches.sweep == sweep].query(COMMONEST)
        means, row = own.groupby(["layer", "position"]).effect.mean(), rows.loc[sweep]
        assert (row.layer, row.position) == means.abs().idxmax() and row.n == 6
        assert row.effect == pytest.approx(means[row.layer, row.position])
    assert rows.n["contrast_head"] == 11  # A head is patched at every position, so all line up.

    estimates = table(page, "patch_estimates")
    exact = patches[patches.sweep == "checked_mlp"].groupby(["layer", "position"]).effect.mean()
    assert estimates.effect[0] == rows.effect["attribution_mlp"] and len(estimates) == 2
    assert estimates.exact_effect.tolist() == pytest.approx(
        [exact[place] for place in zip(estimates.layer, estimates.position, strict=True)]
    )
    split = exp.saved("patch_by_knowledge").df().query("not reverse")
    totals = split.groupby(["sweep", "layer", "head", "position"], dropna=False).n.sum()
    assert totals.groupby("sweep").max().drop("checked_mlp").to_dict() == rows.n.to_dict()


def test_summaries_that_pooled_all_lengths_are_stale_and_are_not_shown(exp, page, tmp_path):
    db = fcdb.open(shutil.copytree(exp.path.parent, tmp_path / "db"))
    shutil.rmtree(db.path / "p/results/patch_curves")
    lining_up = "fcdb.studies.forced_completion.patch_summaries._lined_up"
    with (  # Version 0.2.0 neither lined up the positions nor recorded the call.
        mock.patch(lining_up, lambda _source, _sweep, rows: rows),
        mock.patch("fcdb.operation._recorded", return_value={}),
    ):
        db["p"].analyze(quiet=True)
    assert db["p"].info()["results"]["patch_curves"] == "stale"
    with warnings.catch_warnings(action="ignore"):
        text = page_text(report(db))
    assert "out of date. To renew it, run fcdb analyze p." in text and "strongest site" not in text
    assert "patch_curves" in db["p"].analyze(quiet=True) and db["p"].analyze(quiet=True) == []
    assert db["p"].saved("patch_sweeps").fetchall() == exp.saved("patch_sweeps").fetchall()


def test_checks_of_prompts_that_are_no_longer_the_commonest_are_left_out(db, llama_folder):
    queries = contrast_pairs([1, 2, 2])
    for n_queries, check in ((1, 1), (3, 0)):
        exp = db.ingest(llama_folder, queries[:n_queries], name="p", **LIGHT)
        exp.patch("attribution", site="mlp", check=check, quiet=True)
    top = exp.saved("patch_top").df()
    assert set(top.n) == {2} and top.exact_effect.isna().all()


def test_the_counts_of_patched_queries_are_true(page):
    assert (
        "covers 11 of the 11 queries in 5 of its 9 sweeps, 8 queries in 2 more, and 3 queries in 2 "
        "more." in first_screen(page)
    )
    # Tracing has every query, but it goes one way only, and so has no part in this finding.
    assert "with 8 of the 11 queries patched" in page_text(page)


def test_each_estimate_names_its_quantity(exp, page):
    rows = table(page, "findings").dropna(subset="estimate")
    named = rows.groupby("quantity").estimate.first()
    lowest = """select min(mean) from curves where measure = 'displacement_cos' and layer > 0
                and subset = 'all' and readout = 'answer'"""
    [(cosine,)] = exp.sql(lowest).fetchall()
    assert named["Lowest cosine of the displacements"] == pytest.approx(cosine)
    assert rows.groupby("question").quantity.nunique().eq(1).all() and len(named) > 5
    assert f"Lowest cosine of the displacements: {cosine:.2f} (" in page_text(page)

    source = (page.parent / "tables/findings.tex").read_text().replace(r"$\kappa$", "κ")
    latex = re.sub(r"\\mbox|\\allowbreak|[{}]", "", source).replace("$-$", "-")
    for row in rows.itertuples():
        heading = f"{row.question} Estimate: {row.quantity}."
        shown = re.search(
            r"&[^&]*?([-+]?\d+\.?\d*)(\\%)?[^&]*tabularnewline", latex.split(heading)[1]
        )
        value = float(shown[1]) / (100 if shown[2] else 1)
        assert row.readout == "end" or value == pytest.approx(row.estimate, abs=0.0051)
        assert f"{row.quantity}: " in page_text(page)


def test_each_note_on_groups_is_true_of_its_table(db, llama_folder):
    """Twins with a contrast prompt each: two groups for knowledge, and one for the asymmetry."""
    queries = contrast_pairs([1] * 10)
    for first, second in zip(queries[::2], queries[1::2], strict=True):
        second |= {"correct": first["incorrect"], "incorrect": first["correct"]}
    exp = db.ingest(llama_folder, queries, name="twins", **LIGHT)
    exp.analyze("knowledge_curve,verdicts", quiet=True)
    page = report(db)
    assert set(table(page, "knowledge_by_depth").n_groups) == {10}
    assert table(page, "rejection").set_index("subset").n_groups["labelled"] == 5
    knowledge, rejection = (
        page_text(page, f'<section id="{name}"', "</section>")
        for name in ("knowledge", "rejection")
    )
    assert "A shared answer word joins queries only if the bias for it could not be" in knowledge
    assert "if they have the same two answers with right and wrong reversed" in rejection
    assert "share a prompt or an answer word" not in page_text(page)
