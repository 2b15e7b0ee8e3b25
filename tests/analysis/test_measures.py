"""The per-query tables against plain passes and plain NumPy."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
import xarray as xr
from distributed import LocalCluster
from reference import plain_pass

import fcdb
from fcdb import analysis, errors
from fcdb.studies.forced_completion import per_query

pytestmark = pytest.mark.slow


def cosine(first, second):
    with np.errstate(invalid="ignore"):
        norms = np.linalg.norm(first, axis=-1) * np.linalg.norm(second, axis=-1)
        return (first * second).sum(-1) / norms


@pytest.fixture(scope="module", params=["llama", "gemma2", "stablelm"])
def analysed(request, tmp_path_factory):
    """An experiment, its model, and each run's ids, states and logits from a plain pass."""
    model, tokenizer = tiny.make_model(request.param)
    db = fcdb.open(tmp_path_factory.mktemp("measures"))
    exp = db.ingest(model, tiny.QUERIES, tokenizer=tokenizer, partition_tokens=64)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(per_query, "TASK_BYTES", 16_000)
        exp.analyze(list(per_query.PER_QUERY_TABLES))
    listed = "select query_id, run, list(token_id order by position) from tokens group by all"
    passes = {}
    for query_id, run, ids in exp.sql(listed).fetchall():
        hidden, _, logits = plain_pass(model, ids)
        passes.setdefault(query_id, {})[run] = (ids, hidden, logits)
    return exp, model, passes


def read_state(runs, run, readout):
    ids, hidden, _ = runs[run]
    at_answer = readout == "answer" and run not in ("query", "contrast")
    return hidden[:, len(runs["query"][0]) if at_answer else len(ids) - 1]


def lens_logits(model, states):
    with torch.no_grad():
        logits = model.lm_head(model.model.norm(torch.tensor(states)))
    cap = getattr(model.config, "final_logit_softcapping", None)
    return cap * torch.tanh(logits / cap) if cap else logits


def test_geometry(analysed):
    exp, _, passes = analysed
    table = exp.sql("from geometry order by layer").df().groupby(["query_id", "readout"])
    assert len(table) == 2 * len(passes)
    for (query_id, readout), rows in table:
        stem, plus, minus = (
            read_state(passes[query_id], run, readout) for run in ("query", "correct", "incorrect")
        )
        cosines = cosine(plus - stem, minus - stem)
        lengths = np.linalg.norm([plus - stem, minus - stem], axis=-1)
        ratios = np.where(np.isnan(cosines), np.nan, lengths[0]) / lengths[1]
        distances = np.where(np.isnan(cosines), np.nan, np.square(plus - minus).sum(-1))
        np.testing.assert_allclose(rows.radial + rows.angular, distances, rtol=1e-4, atol=1e-9)
        radial = np.where(np.isnan(cosines), np.nan, np.square(lengths[0] - lengths[1]))
        np.testing.assert_allclose(rows.radial, radial, rtol=1e-3, atol=1e-4)
        measured = rows[["trajectory_cos", "displacement_cos", "norm_ratio"]].T
        np.testing.assert_allclose(measured, [cosine(plus, minus), cosines, ratios], atol=1e-4)


def test_a_zero_length_displacement_is_null(stored):
    undefined = "select query_id, layer, norm_ratio from geometry where displacement_cos is null"
    assert set(stored.sql(undefined).fetchall()) == {("repeat", 0, None)}


def test_commitment(analysed):
    exp, model, passes = analysed
    table = exp.sql("from commitment order by layer").df().groupby(["query_id", "run", "readout"])
    assert len(table) == 2 * sum(map(len, passes.values()))
    for (query_id, run, readout), rows in table:
        runs = passes[query_id]
        plus, minus = (runs[name][0][len(runs["query"][0])] for name in ("correct", "incorrect"))
        logits = lens_logits(model, read_state(runs, run, readout))
        np.testing.assert_allclose(rows.logit_diff, logits[:, plus] - logits[:, minus], atol=1e-3)
        np.testing.assert_allclose(rows.kappa, logits[:, [plus, minus]].softmax(1)[:, 0], atol=1e-4)


def test_behaviour(analysed):
    exp, _, passes = analysed
    table = exp.sql("from behaviour").df()
    assert sorted(table.query_id) == sorted(passes)
    for row in table.itertuples():
        runs, expected = passes[row.query_id], []
        for ids, _, logits in (runs["correct"], runs["incorrect"]):
            logprobs = torch.tensor(logits).log_softmax(-1)
            expected.append(
                sum(logprobs[i - 1, ids[i]] for i in range(len(runs["query"][0]), len(ids)))
            )
        np.testing.assert_allclose(
            [row.logprob_correct, row.logprob_incorrect], expected, atol=1e-3
        )
        assert row.prefers_correct == (expected[0] > expected[1])
        stem, _, logits = runs["query"]
        plus, minus = (logits[-1, runs[run][0][len(stem)]] for run in ("correct", "incorrect"))
        assert row.prefers_correct_token == (plus > minus)


def test_controls(analysed):
    exp, model, passes = analysed
    table = exp.sql("from controls order by layer").df().groupby("query_id")
    assert len(table) == len(passes)
    for query_id, rows in table:
        runs = passes[query_id]
        states = {run: read_state(runs, run, "answer") for run in runs}
        logits = {run: lens_logits(model, state).numpy() for run, state in states.items()}
        unrelated, drift = runs["control"][0][-1], states["control"] - states["query"]
        for run in ("correct", "incorrect"):
            forced = runs[run][0][len(runs["query"][0])]
            own, control = (
                logits[r][:, forced] - logits[r][:, unrelated] for r in (run, "control")
            )
            np.testing.assert_allclose(rows[f"pull_{run}"], own - control, atol=1e-3)
            expected = cosine(states[run] - states["query"], drift)
            np.testing.assert_allclose(rows[f"control_cos_{run}"], expected, atol=1e-4)
        np.testing.assert_allclose(rows.asymmetry, rows.pull_correct - rows.pull_incorrect)


def test_attention(analysed):
    exp, model, passes = analysed
    query, runs = tiny.QUERIES[0], passes["capital"]
    tokenizer = tiny.make_tokenizer(model.config.model_type in tiny.SENTENCEPIECE)
    encoded = tokenizer(query["prompt"])

    def positions(*phrases):
        starts = [(query["prompt"].index(phrase), len(phrase)) for phrase in phrases]
        tokens = {encoded.char_to_token(c) for s, n in starts for c in range(s, s + n)}
        return sorted(tokens - {None})

    deep, surface = positions("capital", "borders Spain"), positions("north")
    table = exp.sql("from attention where query_id = 'capital' order by block").df()
    for (run, readout), rows in table.groupby(["run", "readout"]):
        position = len(runs["query"][0]) if readout == "answer" and run != "query" else -1
        weights = plain_pass(model, runs[run][0])[1][:, :, position].mean(1)
        masses = [weights[:, tokens].sum(1) for tokens in (deep, surface)]
        with np.errstate(invalid="ignore"):
            expected = [*masses, masses[0] / sum(masses)]
        measured = rows[["deep_mass", "surface_mass", "deep_share"]].T
        np.testing.assert_allclose(measured, expected, atol=1e-5)
    assert len(table) == 4 * 2 * 3
    others = "select count(*), count(deep_mass) from attention where query_id <> 'capital'"
    assert exp.sql(others).fetchall() == [(21 * 2 * 3, 0)]


def test_the_papers_attention_counts_keywords_in_the_answer(db, llama):
    model, tokenizer = llama
    query = dict(prompt="The dose is", correct="a risk to the heart.", incorrect="the usual dose.")
    keywords = dict(deep_keywords=["risk", "a"], surface_keywords=["dose"])
    rows = [query | keywords, dict(prompt="It is", correct="the", incorrect="a")]
    exp = db.ingest(model, rows, tokenizer=tokenizer, attention="readout", quiet=True)
    exp.analyze("attention,paper_attention", quiet=True)
    table = exp.sql("from paper_attention where query_id = 'q001' order by block").df()
    for (run, readout), found in table.groupby(["run", "readout"]):
        encoded = tokenizer(text := f"{query['prompt']} {query[run]}")
        position = len(tokenizer(query["prompt"]).input_ids) if readout == "answer" else -1
        weights = plain_pass(model, encoded.input_ids)[1][:, :, position].mean(1)
        masses = []
        for pattern in (r"\b(risk|a)\b", "dose"):
            places = (c for match in re.finditer(pattern, text) for c in range(*match.span()))
            masses.append(weights[:, sorted({*map(encoded.char_to_token, places)})].sum(1))
        measured = found[["paper_deep_mass", "paper_surface_mass", "paper_deep_share"]].T
        np.testing.assert_allclose(measured, [*masses, masses[0] / sum(masses)], atol=1e-5)
        assert (masses[0] > 0).all() == (run == "correct")
    assert len(table) == 2 * 2 * 3
    for undefined in (
        "deep_share) from attention",
        "paper_deep_mass) from paper_attention where query_id = 'q002'",
    ):
        assert exp.sql(f"select count({undefined}").fetchall() == [(0,)]


def test_a_long_query_does_not_pad_the_others(db, llama_folder, monkeypatch):
    long = dict(id="long", prompt="the " * 200, correct="the", incorrect="a")
    exp = db.ingest(llama_folder, [*tiny.QUERIES, long], attention="readout", quiet=True)
    shapes, allocate = [], per_query.attention_allocation

    def recording(attention):
        shapes.append((attention.sizes["query"], attention.sizes["source"]))
        return allocate(attention)

    monkeypatch.setattr(per_query, "attention_allocation", recording)
    exp.analyze("attention,behaviour", quiet=True)
    assert [n for n, width in shapes if width > 200] == [1] and len(shapes) <= 3
    assert exp.sql("select count(*) from behaviour").fetchall() == [(len(tiny.RUNNABLE) + 1,)]


def test_measures_stay_lazy_on_a_users_own_selection(stored):
    exp = stored["tiny"]
    states = exp.states("end").sel(query=["drug", "alike"], layer=2).chunk(query=1, unit=5)
    hidden = exp.dataset().hidden.sel(query=["drug", "alike"], run="correct").isel(layer=-1)
    measures = {
        "norm_ratio": analysis.geometry(states).norm_ratio,
        "kappa": analysis.commitment(states, exp.load_lens()).kappa.sel(run="correct"),
        "logprob_correct": analysis.continuation_logprob(hidden, exp.load_lens()),
    }
    rows = exp.sql(
        """from geometry join commitment using (query_id, readout, layer)
           join behaviour using (query_id)
           where readout = 'end' and layer = 2 and run = 'correct'"""
    ).df()
    for name, measure in measures.items():
        assert measure.chunks is not None
        expected = rows.set_index("query_id").loc[["drug", "alike"], name]
        np.testing.assert_allclose(measure, expected, rtol=1e-5)


def test_a_measure_refuses_an_array_without_its_runs():
    with pytest.raises(errors.UsageError, match="needs the run 'correct'"):
        analysis.geometry(xr.DataArray([1.0], dims="unit"))


@pytest.fixture
def unanalysed(stored, tmp_path):
    ignore = shutil.ignore_patterns("results")
    return fcdb.open(shutil.copytree(stored.path, tmp_path / "db", ignore=ignore))["tiny"]


def test_analyze_skips_what_is_current(unanalysed):
    assert unanalysed.analyze("geometry") == ["geometry"]
    assert "geometry" not in unanalysed.analyze()
    assert unanalysed.analyze() == []
    with pytest.raises(errors.UsageError, match="no analysis 'geometri'"):
        unanalysed.analyze("geometri")


def test_a_failed_analysis_leaves_no_rows(unanalysed, monkeypatch):
    def failing_on_the_last(piece):
        if "short" in piece.selection.queries.index:
            raise MemoryError
        return per_query.geometry_rows(piece)

    monkeypatch.setattr(per_query, "TASK_BYTES", 1)
    monkeypatch.setattr("fcdb.analysis.scheduling.TASKS_PER_THREAD", 1)
    monkeypatch.setitem(per_query.PER_QUERY_TABLES, "geometry", failing_on_the_last)
    with pytest.raises(MemoryError):
        unanalysed.analyze()
    assert list(unanalysed.path.glob("results/*/*")) == []


def test_a_cluster_gives_the_same_tables(unanalysed, stored):
    options = dict(n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None)
    with LocalCluster(**options) as cluster:
        tables = unanalysed.analyze(scheduler=cluster.scheduler_address)
        assert cluster.scheduler.n_tasks > 0
    for table in tables:
        rows = f"from {table} order by all"
        pd.testing.assert_frame_equal(unanalysed.sql(rows).df(), stored.sql(rows).df())
