"""Does size or architecture set the results? This is the paper's §5.2, across experiments."""

from collections.abc import Iterator

import pandas as pd

from fcdb.queries.saved import saved_statement
from fcdb.report.charts import Intervals
from fcdb.report.exports import NO_VALUE, Cells, interval, number
from fcdb.report.parts import ONE_READOUT, Figure, Part, Section, Table
from fcdb.report.results import Results
from fcdb.store.catalog import session
from fcdb.store.sql_views import sql_text

_MEASURES = {
    "knowledge": "knowledge",
    "probe_accuracy": "probe accuracy",
    "rejection": "asymmetry",
    "sigma": "σ",
}


def _compared(results: Results) -> pd.DataFrame:
    """Return the rows of the page's experiments that share their queries with another model."""
    if len({folder.manifest.model for folder in results.beside}) < 2 or not results.has("findings"):
        raise results.inapplicable()
    names = ", ".join(sql_text(folder.name) for folder in results.beside)
    # Otherwise a row could name a peer that the page's author left out.
    own = f"WITH experiments AS (FROM main.experiments WHERE experiment IN ({names}))"
    rows = (
        session(results.folder.root, None).sql(f"{own} FROM ({saved_statement('scale').sql})").df()
    )
    models = rows["experiment"].map({f.name: f.manifest.model for f in results.beside})
    return results.matching(rows[models.groupby(rows["query_set"]).transform("nunique") > 1])


def _size(parameters: int) -> str:
    for limit, letter in ((1e9, "B"), (1e6, "M")):
        if parameters >= limit:
            return f"{parameters / limit:.3g}{letter}"
    return f"{parameters:,}"


def _chart(rows: pd.DataFrame, results: Results) -> Intervals:
    rows = results.matching(rows, measure="sigma")
    labels = rows["family"] + " " + rows["parameters"].map(_size)
    if rows["query_set"].nunique() > 1:
        labels += ", set " + rows["query_set"].astype(str)
    shown = rows[["experiment", "value", "low", "high"]].assign(label=labels, reference=0.0)
    return Intervals("σ by family and size", "σ: 0.5 less the lowest κ", shown, "no preference")


def _cells(rows: pd.DataFrame) -> Cells:
    def against(other: str, difference: float) -> str:
        return NO_VALUE if pd.isna(other) else f"{number(difference, '+.3f')} on {other}"

    return [
        [
            f"(set {row.query_set})",
            _MEASURES[row.measure],
            "about " * (row.size_from == "shape") + _size(row.parameters),
            "yes" if row.knows else "not shown",
            interval(row.value, row.low, row.high, ".3f"),
            against(row.smaller, row.change_with_size),
            against(row.peer, row.gap_to_peer),
        ]
        for row in rows.itertuples()
    ]


def _parts(results: Results) -> Iterator[Part]:
    rows = _compared(results)
    yield Figure(
        "scale",
        "σ is how far the model's preference for the right answer (κ) falls under 0.5 when it is "
        "made to say the wrong one. Lines are 95% intervals over queries. Random weights have a σ "
        "too.",
        lambda own, _: _chart(rows, own),
        ONE_READOUT,
        is_joint=True,
    )
    yield Table(
        "scale",
        "Each model beside a smaller relative and a peer",
        "A relative is the next smaller model of the family, and a peer is of another family and "
        "within a factor of 2 in size. Only models that know the answers, on the same set and "
        "template, are compared. Ranges are 95% intervals over queries, not over models.",
        ("Result", "Parameters", "Knows the answers", "Value", "Lead on relative", "Lead on peer"),
        lambda own: own.matching(rows, experiment=own.name),
        _cells,
        ONE_READOUT,
    )


SECTION = Section(
    "scale",
    "Does size or architecture matter more?",
    "The paper suggests that architecture, and not size alone, sets how far a model follows a "
    "forced answer. A few models allow comparisons but no test, and two families differ in their "
    "training as well as their design. Families and sizes are read from the models' names.",
    find_parts=_parts,
)
