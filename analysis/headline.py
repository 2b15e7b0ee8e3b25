"""An experiment's main figures, read from its result tables."""

import pandas as pd

from fcdb.store.catalog import Session
from fcdb.store.layout import READOUTS

_CURVES = """
    WITH kappas AS (
        SELECT readout, layer,
               avg(kappa) FILTER (run = 'correct') AS kappa_correct,
               avg(kappa) FILTER (run = 'incorrect') AS kappa_incorrect
        FROM commitment GROUP BY ALL
    )
    SELECT readout, layer, depth, kappa_correct, kappa_incorrect,
           avg(trajectory_cos) AS trajectory_cos, avg(displacement_cos) AS displacement_cos,
           abs(avg(norm_ratio) - 1) AS delta, count(*) - count(displacement_cos) AS n_undefined
    FROM geometry JOIN kappas USING (readout, layer) GROUP BY ALL ORDER BY layer
"""
_BEHAVIOUR = """
    SELECT count(*), count(*) FILTER (prefers_correct)
    FROM behaviour JOIN queries USING (query_id) WHERE category IS DISTINCT FROM 'neutral'
"""


def headline(session: Session) -> str:
    """A short text table of means over queries."""
    curves = session.sql(_CURVES).df()
    columns = {readout: _figures(curves[curves["readout"] == readout]) for readout in READOUTS}
    width = max(map(len, columns["answer"]))
    lines = [f"{'':<{width}}  {'answer readout':<22}end readout"]
    for label, at_answer in columns["answer"].items():
        lines.append(f"{label:<{width}}  {at_answer:<22}{columns['end'][label]}")
    [(name, model, dtype, n_queries, n_stored, n_skipped)] = session.sql(
        "SELECT experiment, model, dtype, n_queries, n_stored, n_skipped FROM experiments"
    ).fetchall()
    [(n_scored, n_right)] = session.sql(_BEHAVIOUR).fetchall()
    opening = [f"{name}: {model} in {dtype}, {n_stored:,} of {n_queries:,} queries"]
    if n_skipped:
        opening.append(f"{n_skipped:,} could not be run; queries.status says why.")
    if n_scored:
        opening.append(
            f"The model prefers the correct answer in {n_right:,} of the {n_scored:,} queries "
            f"that are not neutral ({n_right / n_scored:.0%})."
        )
    closing = "The cosines do not change when the labels are swapped, so they cannot show truth."
    return "\n".join([*opening, "", *lines, "", closing])


def _figures(curve: pd.DataFrame) -> dict[str, str]:
    first, last, after_first = curve.iloc[0], curve.iloc[-1], curve.iloc[1:]

    def lowest(column: str) -> str:
        if after_first[column].isna().all():
            return "undefined"
        row = after_first.loc[after_first[column].idxmin()]
        return f"{row[column]:.3f} at depth {row['depth']:.2f}"

    return {
        "Lowest trajectory cosine": lowest("trajectory_cos"),
        "Lowest displacement cosine": lowest("displacement_cos"),
        "Largest |norm ratio - 1|": f"{curve['delta'].max():.3f}",
        "Undefined displacements": f"{curve['n_undefined'].sum():,}",
        "Final kappa, correct run": f"{last['kappa_correct']:.3f}",
        "Lowest kappa, incorrect run": lowest("kappa_incorrect"),
        "Layer 0 kappa, both runs": f"{first.kappa_correct:.3f} and {first.kappa_incorrect:.3f}",
    }
