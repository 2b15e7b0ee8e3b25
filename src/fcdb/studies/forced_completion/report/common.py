"""The types, wording and colours that the study's report sections share."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pandas as pd

from fcdb.report.charts import Series, series
from fcdb.report.parts import Section
from fcdb.report.results import MissingResultError, Results
from fcdb.report.style import BLUE, GREEN, ORANGE, PURPLE, VERMILLION
from fcdb.studies.forced_completion.tables import saved_sql

PAPER = (
    "Marín's [How Transformers Reject Wrong Answers](https://arxiv.org/abs/2603.13259) "
    "(“the paper”)"
)

PLACES = {"answer": "at the answer's start", "end": "at the answer's end"}
DESCRIBED_ONLY = "Only described, since a model with random weights can show it too."
KAPPA = "κ: preference for the right answer"

KAPPA_LIMITS = (-0.02, 1.02)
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


class Claim(NamedTuple):
    """The wording with which the report presents one finding of the `findings` table."""

    finding: str
    quantity: str
    """The name of the quantity that the finding estimates."""
    rule: str
    """The criterion that decides the verdict."""
    topic: str = ""
    """A short name for the summary's lists, used if the verdict has no entry in `sentences`."""
    sentences: Mapping[str, str] = {}
    """The summary's sentence for some verdicts. `{}` stands for the estimate and its interval."""
    form: str = ".2f"
    """The format specification of the estimate."""
    caveat: str = ""
    """A sentence that the summary adds if the finding is seen."""


@dataclass(frozen=True, eq=False)
class PaperSection(Section):
    """A section of the report that also presents some rows of the `findings` table."""

    readouts: Mapping[str, str] = field(default_factory=PLACES.copy)
    published_heading: str = "Published in the paper: other models, on other queries"
    claims: Sequence[Claim] = ()
    needs_every_state: bool = True
    """Whether the section needs the residual stream at every layer and token."""
    shown_with: str | None = None
    """A result table without which an experiment does not get the section."""


def read_curve(
    results: Results, measure: str, readout: str, subset: str = "all", **run: str
) -> pd.DataFrame:
    """Return one measure's rows of the `curves` table, at the layers where it is defined.

    The rows are sorted by layer. `subset` names a group of queries, such as "deep". For a measure
    that has a curve for each run, pass the run's name as `run=`.
    """
    rows = results.rows("curves", measure=measure, readout=readout, subset=subset, **run)
    return results.matching(rows.dropna(subset="mean").sort_values("layer"))


def all_labelled(results: Results) -> str:
    """Return the legend label for the subset "all" of `curves`, which omits neutral queries.

    It is "all but neutral", or "all queries" if no query is neutral.
    """
    return (
        "all but neutral" if "neutral" in set(results.rows("curves")["subset"]) else "all queries"
    )


def subset_lines(
    results: Results, measure: str, readout: str, subsets: tuple[str, ...], **run: str
) -> list[Series]:
    """Return a chart line of a measure for each of `subsets`, which name groups of queries.

    A subset is left out if it is empty, or has as many queries as the subset "all". The other
    arguments are those of `read_curve`.
    """
    lines, n_all = [], read_curve(results, measure, readout, **run)["n"].max()
    for subset in subsets:
        with suppress(MissingResultError):
            curve = read_curve(results, measure, readout, subset, **run)
            if curve["n"].max() < n_all:
                lines.append(series(f"{subset} queries", curve, SUBSET_COLOURS[subset], width=1))
    return lines


def read_saved(results: Results, name: str, *needs: str, **equal_to: Any) -> pd.DataFrame:
    """Run the saved SQL statement `name`, and return its rows with the column values `equal_to`.

    `needs` names the result tables that the statement reads.
    """
    return results.matching(results.sql(saved_sql(name), *needs), **equal_to)
