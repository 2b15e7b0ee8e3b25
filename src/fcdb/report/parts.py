"""What a section of the report is made of."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

from fcdb.report.charts import Chart
from fcdb.report.exports import Cells
from fcdb.report.results import Results

# The readouts between which the page can switch.
PLACES = {"answer": "at the answer's start", "end": "at the answer's end"}
READOUTS = tuple(PLACES)


@dataclass(frozen=True)
class Figure:
    name: str
    caption: str
    chart: Callable[[Results, str], Chart]
    readouts: Sequence[str] = READOUTS
    """With only one, the page shows the figure whichever readout is chosen."""
    is_joint: bool = False
    """Whether it shows all the page's experiments, and so is drawn once."""


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    note: str
    """It explains the columns."""
    columns: Sequence[str]
    read: Callable[[Results], pd.DataFrame]
    """Its numbers, as the CSV has them. They have a column `readout` if `readouts` has several."""
    cells: Callable[[pd.DataFrame], Cells]
    """Each row starts with a label in parentheses that tells it from the others, or with ''."""
    readouts: Sequence[str] = READOUTS
    published: str = ""
    """The paper's values: a line for each model, with | between cells."""

    def rows(self, results: Results, readout: str) -> Cells:
        numbers = self.read(results)
        if len(self.readouts) > 1:
            numbers = results.matching(numbers, readout=readout)
        return self.cells(numbers)

    def published_rows(self) -> Cells:
        lines = self.published.strip().splitlines()
        return [[cell.strip() for cell in line.split("|")] for line in lines]


class Opening(NamedTuple):
    """The page's heading and first paragraph."""

    title: str
    text: str


Part = Figure | Table
ONE_READOUT = READOUTS[:1]


@dataclass(frozen=True, eq=False)
class Section:
    name: str
    """Studies ask for it by this name, in `report_sections`."""
    title: str
    text: str
    parts: Sequence[Part] = ()
    find_parts: Callable[[Results], Iterable[Part]] = lambda _: ()
    """Those that depend on what has been stored. They come before `parts`."""
    summary: Callable[[Results], Iterable[str]] = lambda _: ()
    """Sentences for the summary, in a section that has no claims."""
    opening: Opening | None = None


class VerdictView(NamedTuple):
    """The answer to one question, for one experiment and readout."""

    verdict: str
    text: str
    estimate: str
    """The estimate and its interval, formatted."""


class FindingView(NamedTuple):
    """One question that a study tests, with each experiment's answer to it."""

    question: str
    rule: str
    """The criterion that decides the verdict."""
    quantity: str
    """The name of the quantity that is estimated."""
    section: str
    """The name of the section that explains the question."""
    answers: dict[str, dict[str, VerdictView]]
    """The answers by experiment and then by readout."""


class Findings(NamedTuple):
    """The list of findings near the top of the page, which covers all its experiments."""

    views: Sequence[FindingView] = ()
    meanings: Mapping[str, str] = {}
    """The definition of each verdict that occurs."""
    files: Mapping[str, str] = {}
    """The findings as CSV and LaTeX, by path within the report's folder."""
