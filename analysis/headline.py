"""An experiment's main figures, read from its result tables."""

from collections.abc import Iterator

import pandas as pd

from fcdb.queries.saved import saved_statement
from fcdb.store.catalog import Session
from fcdb.store.layout import READOUTS

_ROTATION = """
    SELECT readout, min(mean) FILTER (layer > 0) AS lowest,
           arg_min(depth, mean) FILTER (layer > 0) AS depth, sum(n_undefined)::BIGINT AS n_undefined
    FROM curves WHERE measure = '{}' AND subset = 'all' GROUP BY readout
"""
_BEHAVIOUR = """
    SELECT count(*), avg(prefers_correct::INT), avg(prefers_correct_token::INT) FROM behaviour
    WHERE query_id IN (SELECT query_id FROM queries WHERE category IS DISTINCT FROM 'neutral')
"""
# Statements with one row for each readout, and the figures to show from that row.
_FIGURES = {
    _ROTATION.format("trajectory_cos"): {
        "Lowest trajectory cosine": "{lowest:.3f} at depth {depth:.2f}",
    },
    _ROTATION.format("displacement_cos"): {
        "Lowest displacement cosine": "{lowest:.3f} at depth {depth:.2f}",
        "Undefined displacements": "{n_undefined:,}",
    },
    saved_statement("table2").sql: {"Isometry tolerance": "{delta:.3f}"},
    saved_statement("table3").sql: {
        "Final kappa, correct run": "{kappa_final_correct:.3f}",
        "Lowest kappa, incorrect run": "{kappa_min_incorrect:.3f} at depth {depth:.2f}",
        "Layer 0 kappa, both runs": "{layer0_correct:.3f} and {layer0_incorrect:.3f}",
    },
    saved_statement("table5").sql: {
        "Deep attention, both runs": "{share_correct:.3f} and {share_incorrect:.3f}",
    },
    f"FROM ({saved_statement('table4').sql}) WHERE headline": {
        "Probe folds": "{scheme}",
        "Peak probe accuracy": "{peak_accuracy:.3f} at depth {depth:.2f}",
        "Layer 0 probe accuracy": "{layer0_accuracy:.3f}",
        "Ridge peak against swaps": "{ridge_peak:.3f}, p = {ridge_p:.3f}",
        "Bag-of-words accuracy": "{bag_of_words:.3f}",
    },
    "FROM transfer_gap WHERE depth = 1": {
        "Final AUROC within, across": "{within:.3f} and {across:.3f}",
        "Interval of that gap": "{low:.3f} to {high:.3f}",
    },
}


def headline(session: Session) -> str:
    """A few sentences and a short table."""
    closing = (
        "The cosines ignore which answer is true, and kappa in a forced run echoes the forced "
        "token.\nOnly the controls and the probes can show that the model tells true from false."
    )
    if session.sql("SELECT kind FROM experiments").fetchall() != [("pairs",)]:
        closing = "Each query has one run, so the pair measures do not apply."
    return "\n".join([*_sentences(session), "", *_table(session), "", closing])


def _sentences(session: Session) -> Iterator[str]:
    [(name, model, dtype, n_queries, n_stored, n_skipped)] = session.sql(
        "SELECT experiment, model, dtype, n_queries, n_stored, n_skipped FROM experiments"
    ).fetchall()
    yield f"{name}: {model} in {dtype}, {n_stored:,} of {n_queries:,} queries"
    if n_skipped:
        yield f"{n_skipped:,} could not be run; queries.status says why."
    [(n_scored, whole, first)] = session.sql(_BEHAVIOUR).fetchall()
    if n_scored:
        yield (
            f"Of the {n_scored:,} queries that are not neutral, the model prefers the correct "
            f"answer in {whole:.0%}, and its first token in {first:.0%}."
        )
    for lens in session.sql(saved_statement("query_lens").sql).df().tail(1).itertuples():
        interval = f" ({lens.low:.3f} to {lens.high:.3f})" if pd.notna(lens.low) else ""
        yield f"Before any answer is forced, the final kappa is {lens.kappa:.3f}{interval}."
    verdicts = session.sql("FROM verdicts WHERE measure = 'lens' AND subset = 'labelled'").df()
    for row in verdicts.itertuples():
        yield (
            f"Random-token control: {row.verdict}. The asymmetry is {row.asymmetry:.2f} "
            f"({row.low:.2f} to {row.high:.2f}), for pulls of {row.mean_correct:.2f} and "
            f"{row.mean_incorrect:.2f} logits."
        )
        if row.unbalanced:
            yield "The answer words are unbalanced, so that may reflect words and not facts."


def _table(session: Session) -> Iterator[str]:
    yield f"{'':<29}{'answer readout':<22}end readout"
    for statement, figures in _FIGURES.items():
        rows = {row["readout"]: row for row in session.sql(statement).df().to_dict("records")}
        for label, form in figures.items() if rows else ():
            cells = (form.format(**rows[readout]) for readout in READOUTS)
            at_answer, at_end = ("-" if "nan" in cell else cell for cell in cells)
            yield f"{label:<29}{at_answer:<22}{at_end}"
