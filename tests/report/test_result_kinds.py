"""Every kind of result has a section, whose numbers are those that its operation gave."""

import re

import browsing
import numpy as np
import pandas as pd
import pytest
import tiny
from reports import draw_without_saving, first_screen, page_text, section_names

import fcdb
import fcdb.operations
from fcdb.report import section_views
from fcdb.report.result_sections import KINDS
from fcdb.store.tables import TABLES

pytestmark = pytest.mark.slow


def test_every_table_belongs_to_a_kind_or_to_a_study():
    covered = {table for kind in KINDS for table in kind.tables}
    studies = ("fcdb analyze", "fcdb analyze-warning", "fcdb transfer")
    others = {name for name, table in TABLES.items() if table.made_by not in studies}
    # The paper's study summarises its own patches, in tables that exist once it is imported.
    assert len(others) > 20 and others - covered <= {"patch_curves", "patch_bands", "patch_tests"}


def test_the_report_shows_each_kind(db, llama_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(section_views, "render", draw_without_saving)
    exp = browsing.texts_with_results(db, llama_folder, tmp_path)
    model, tokenizer = tiny.make_model("olmoe")
    db.ingest(model, browsing.rows(8), tokenizer=tokenizer, name="mixture", sites="router")
    db.ingest(
        tiny.make_model(seed=1)[0], browsing.rows(), tokenizer=tiny.make_tokenizer(), name="other"
    )
    pairs = [
        dict(prompt=f"The {w} a", contrast_prompt=f"The {w} the", correct="a", incorrect="the")
        for w in browsing.WORDS
    ]
    circuit = db.ingest(llama_folder, pairs, name="pairs", template="raw").circuit(
        steps=1, sizes=[5], name="mine"
    )
    two, few = [5, 9], "ordinal < 4"
    np.save(vector := tmp_path / "private.npy", np.ones(32))
    projected = exp.project(vector, layers=[1, 2]).df()
    exp.attribution(two, name="<b>")
    exp.steer("probe:topic", layer=2, scale=[-1, 2], tokens=two, where=few, name="push")
    exp.intervene(["mlp_out 1 zero"], name="cut", where=few)
    exp.patch("mlp", source="t0", target="t5", tokens=two)
    heads, predictions, lens = exp.head_scores(), exp.predictions(), exp.fit_lens()
    cka, divergence = db.compare("texts", "other"), db.divergence("texts", "other")
    db.generate(llama_folder, ["It is", "The"], name="own", template="raw", max_new_tokens=2)
    page = db.report(["texts", "mixture", "pairs", "own"])

    assert {kind.name for kind in KINDS} <= set(section_names(page))
    assert str(tmp_path) not in page.read_text() and "<b>text" not in page.read_text()
    header = page.read_text().partition("</header>")[0]
    assert set(re.findall(r'<a href="#(\w+)"', header)) == {*(k.name for k in KINDS), "capture"}
    assert 'aria-label="Probe kind"' in header and "Circuit mine" in header

    def table(name):
        return pd.read_csv(page.parent / f"tables/{name}.csv")

    def stored(name, experiment="texts"):
        return db[experiment].sql(f"FROM {name}").df()

    peaks = stored("column_probes").groupby("probe").score.max()
    assert dict(table("column_probes").set_index("result").score) == pytest.approx(dict(peaks))
    assert f"is {peaks['kind']:.2f} (" in first_screen(page)
    later = stored("features").query("position > 0")
    n_tokens = (stored("tokens").position > 0).sum()
    assert table("saes").l0[0] == pytest.approx(len(later) / n_tokens, rel=1e-4)
    parts = stored("attribution").dropna(subset="block").query("component in ('head', 'mlp')")
    means = parts.groupby(["block", "head"], dropna=False).logit_diff.mean()
    np.testing.assert_allclose(abs(table("attribution").logit_diff), abs(means).nlargest(5))
    best = table("head_scores").query("pattern == 'sink'")
    np.testing.assert_allclose(best.score, heads.sink.nlargest(3))
    steered = stored("steering").groupby(["steer", "scale"]).logit_diff.mean()
    np.testing.assert_allclose(table("steering").logit_diff, steered)
    assert f"is {steered['push', -1]:+.2f} at scale -1 and" in first_screen(page)
    assert table("interventions").kl[0] == pytest.approx(
        stored("interventions").kl.mean(), rel=1e-5
    )
    patched = (
        stored("patching").query("not reverse and metric == 'logit_diff'").eval("patched - target")
    )
    forward = table("patches").query("not result.str.contains('reversed')")
    assert abs(forward.effect.iloc[0]) == pytest.approx(abs(patched).max())
    assert table("predictions")["mean"][0] == pytest.approx(-predictions.logprob.mean())
    assert table("divergences")["mean"][0] == pytest.approx(divergence.kl.mean())
    assert table("comparisons").cka[0] == pytest.approx(float(cka[-1, -1]))
    np.testing.assert_allclose(table("fitted_lenses").kl_fitted, lens.kl_fitted)
    np.testing.assert_allclose(
        table("projections")["mean"], projected.groupby("layer").score.mean()
    )
    loads = stored("experts", "mixture").groupby("layer").expert.value_counts(normalize=True)
    np.testing.assert_allclose(table("experts").share, loads.groupby("layer").max())
    kept = circuit.faithfulness.query("method == 'integrated_gradients' and n_edges > 0")
    np.testing.assert_allclose(table("circuit").faithfulness, kept.faithfulness)

    # A stale result gives way to the command that renews it, and the others stay.
    exp.annotate(pd.DataFrame({"id": ["t0"], "topic": ["other"]}), replace=True)
    next(exp.path.glob("results/head_scores/*")).write_text("damaged")
    with pytest.warns(UserWarning, match="Left out"):
        page = fcdb.open(db.path).report("texts")
    assert "fcdb verify texts" in page_text(page, '<section id="head_scores"', "</section>")
    probes = page_text(page, '<section id="column_probes"', "</section>")
    assert "fcdb probe texts topic" in probes and "Best layer" not in probes
    assert "The SAE “tiny”" in first_screen(page)


def test_responses_are_counted_by_their_current_grades(db, llama_folder, monkeypatch):
    monkeypatch.setattr(section_views, "render", draw_without_saving)
    questions = [dict(question=f"The {word} is", answers=["zebra"]) for word in browsing.WORDS]
    options = dict(template="raw", samples=3, with_greedy=True, max_new_tokens=9, stop="e")
    exp = db.generate(llama_folder, questions, name="own", quiet=True, **options)
    grades = exp.sql("SELECT query_id, run, n_generated % 2 = 0 AS correct FROM responses").df()
    exp.annotate(grades.assign(is_refusal=False), replace=True, quiet=True)
    page, rows = db.report(quiet=True), exp.sql("FROM responses").df()

    rows["is_cut"], rows["is_sampled"] = rows.finish_reason == "length", rows.run != "text"
    groups = rows.groupby([rows.is_sampled, ~rows.correct.astype(bool)])
    table = pd.read_csv(page.parent / "tables/responses.csv")
    assert list(table.result + " " + table.grade) == [
        f"{kind} {grade}" for kind in ("greedy", "sampled") for grade in ("correct", "incorrect")
    ]
    np.testing.assert_array_equal(table.n, groups.size())
    np.testing.assert_allclose(table.mean_length, groups.n_generated.mean())
    np.testing.assert_allclose(table.share_cut, groups.is_cut.mean())
    by_token = groups.sum_logprob.sum() / groups.n_generated.sum()
    np.testing.assert_allclose(table.mean_logprob, by_token, rtol=1e-5)
    sampled = rows[rows.is_sampled]
    assert (
        f"Of {len(sampled)} sampled responses, {sampled.correct.sum()} are graded correct, and "
        f"{sampled.is_cut.sum()} reach the length limit."
    ) in first_screen(page)

    refusal = dict(id=rows.query_id[0], run="text", correct=False, is_refusal=True)
    exp.annotate([refusal], replace=True, quiet=True)
    table = pd.read_csv(db.report(quiet=True).parent / "tables/responses.csv")
    assert list(table.query("grade == 'refused'").n) == [1]
    assert db.generate(llama_folder, questions, name="own", **options).counts["refused"] == 1
