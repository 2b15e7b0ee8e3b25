"""The text of `exp.headline`: an experiment's findings and main figures."""

import textwrap
from collections.abc import Iterator

from fcdb.store.catalog import Session
from fcdb.studies.forced_completion.findings.finding import DESCRIPTIVE, INAPPLICABLE
from fcdb.studies.forced_completion.findings.questions import QUESTIONS
from fcdb.studies.forced_completion.tables import READOUTS, saved_sql

_ROTATION = """
    SELECT readout, min(mean) FILTER (layer > 0) AS lowest,
           arg_min(depth, mean) FILTER (layer > 0) AS depth, sum(n_undefined)::BIGINT AS n_undefined
    FROM curves WHERE measure = '{}' AND subset = 'all' GROUP BY readout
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
    saved_sql("table2"): {"Isometry tolerance": "{delta:.3f}"},
    saved_sql("table3"): {
        "Final kappa, correct run": "{kappa_final_correct:.3f}",
        "Lowest kappa, incorrect run": "{kappa_min_incorrect:.3f} at depth {depth:.2f}",
        "Layer 0 kappa, both runs": "{layer0_correct:.3f} and {layer0_incorrect:.3f}",
    },
    saved_sql("table5"): {
        "Deep attention, both runs": "{share_correct:.3f} and {share_incorrect:.3f}",
    },
    f"FROM ({saved_sql('attention_rules')}) WHERE rule = 'paper'": {
        "The same by the paper's rule": "{share_correct:.3f} and {share_incorrect:.3f}",
    },
    f"FROM ({saved_sql('table4')}) WHERE headline": {
        "Probe folds": "{scheme}",
        "Peak probe accuracy": "{peak_accuracy:.3f} at depth {depth:.2f}",
        "Its p against label swaps": "{p:.3f}",
        "Layer 0 probe accuracy": "{layer0_accuracy:.3f}",
        "Best baseline's accuracy": "{baseline:.3f}",
    },
    "FROM transfer_gap WHERE depth = 1": {
        "Final AUROC within, across": "{within:.3f} and {across:.3f}",
        "Interval of that gap": "{low:.3f} to {high:.3f}",
    },
}


def headline(session: Session, precision: str) -> str:
    """Return an experiment's verdicts and a short table of its main figures, as text."""
    parts = (_summary(session, precision), _findings(session), _table(session))
    return "\n\n".join("\n".join(lines) for lines in parts)


def _summary(session: Session, precision: str) -> Iterator[str]:
    [(name, model, n_queries, n_stored, n_skipped)] = session.sql(
        "SELECT experiment, model, n_queries, n_stored, n_skipped FROM experiments"
    ).fetchall()
    yield f"{name}: {model} in {precision}, {n_stored:,} of {n_queries:,} queries"
    if n_skipped:
        yield f"{n_skipped:,} could not be run; queries.status says why."


def _findings(session: Session) -> Iterator[str]:
    """Yield lines with each question's verdict, and its explanation unless it is descriptive."""
    if ("findings",) not in session.sql("SHOW TABLES").fetchall():
        yield "Run `fcdb analyze` for the findings."
        return
    rows = session.sql("FROM findings").df()
    for name, question in QUESTIONS.items():
        found = rows[(rows["finding"] == name) & (rows["verdict"] != INAPPLICABLE)]
        if found.empty:
            continue
        verdicts = found["verdict"].unique()
        if len(verdicts) > 1:
            verdicts = found["verdict"] + " at " + found["readout"]
        yield f"{question.title} {', '.join(verdicts).capitalize()}."
        # Where the readouts agree, the default one speaks for both.
        shown = found[found["verdict"] != DESCRIPTIVE].drop_duplicates("verdict")
        for row in shown.itertuples():
            place = f"({row.readout}) " if len(found) > 1 else ""
            yield textwrap.indent(textwrap.fill(place + row.text, 96), "    ")


def _table(session: Session) -> Iterator[str]:
    yield f"{'':<29}{'answer readout':<22}end readout"
    for statement, figures in _FIGURES.items():
        rows = {row["readout"]: row for row in session.sql(statement).df().to_dict("records")}
        for label, form in figures.items() if rows else ():
            cells = (form.format(**rows[readout]) for readout in READOUTS)
            at_answer, at_end = ("-" if "nan" in cell else cell for cell in cells)
            yield f"{label:<29}{at_answer:<22}{at_end}"
