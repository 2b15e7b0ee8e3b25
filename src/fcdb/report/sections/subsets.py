"""The kinds of query that several sections tell apart, with one colour and wording for each."""

from contextlib import suppress

from fcdb.report.charts import Series, series
from fcdb.report.results import MissingResultError, Results
from fcdb.report.style import BLUE, GREEN, ORANGE, PURPLE, VERMILLION

SUBSET_COLOURS = {
    "deep": VERMILLION,
    "control": BLUE,
    "neutral": GREEN,
    "known": PURPLE,
    "unknown": ORANGE,
}
CATEGORIES = (
    "In a *deep* query a surface cue favours the wrong answer, in a *control* query the cues "
    "agree, and a *neutral* one has no wrong answer."
)


def all_labelled(results: Results) -> str:
    """Return what to call the queries that have a right answer."""
    return (
        "all but neutral" if "neutral" in set(results.rows("curves")["subset"]) else "all queries"
    )


def subset_lines(
    results: Results, measure: str, readout: str, subsets: tuple[str, ...], **run: str
) -> list[Series]:
    """Return a thin line for each of these subsets that has some queries, but not all."""
    lines, n_all = [], results.curve(measure, readout, **run)["n"].max()
    for subset in subsets:
        with suppress(MissingResultError):
            curve = results.curve(measure, readout, subset, **run)
            if curve["n"].max() < n_all:
                lines.append(series(f"{subset} queries", curve, SUBSET_COLOURS[subset], width=1))
    return lines
