"""The declarations from which a report is built: sections, figures, tables and findings."""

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
class ReportFigure:
    """A report figure's name and caption, with the function that builds its chart."""

    name: str
    caption: str
    chart: Callable[[Results, str], Chart]
    """A function that builds the chart, given an experiment's results and a readout."""
    readouts: Sequence[str] = READOUTS
    """The readouts to draw. With only one, that figure stays whichever readout is selected."""
    is_joint: bool = False
    """Whether one drawing covers all the page's experiments."""


@dataclass(frozen=True)
class ReportTable:
    """A report table's title, note and columns, with functions that read and format its rows."""

    name: str
    title: str
    note: str
    """The text under the table, which explains its columns."""
    columns: Sequence[str]
    read: Callable[[Results], pd.DataFrame]
    """A function that returns the table's data, with a `readout` column if there are several."""
    cells: Callable[[pd.DataFrame], Cells]
    """A function that formats the data. A row's first cell is a label in parentheses, or ""."""
    readouts: Sequence[str] = READOUTS
    published: str = ""
    """Published values to show below, with a line for each model and | between cells."""

    def rows(self, results: Results, readout: str) -> Cells:
        """Return the formatted rows of one experiment at one readout."""
        numbers = self.read(results)
        if len(self.readouts) > 1:
            numbers = results.matching(numbers, readout=readout)
        return self.cells(numbers)

    def published_rows(self) -> Cells:
        """Return the text in the field `published`, a paper's values, as rows of cells."""
        lines = self.published.strip().splitlines()
        return [[cell.strip() for cell in line.split("|")] for line in lines]


class Opening(NamedTuple):
    """The page's heading and first paragraph."""

    title: str
    text: str


SectionPart = ReportFigure | ReportTable
ONE_READOUT = READOUTS[:1]


@dataclass(frozen=True, eq=False)
class Section:
    """The declaration of a section of the report: its text, figures and tables."""

    name: str
    """The section's id in the page."""
    title: str
    text: str
    parts: Sequence[SectionPart] = ()
    find_parts: Callable[[Results], Iterable[SectionPart]] = lambda _: ()
    """A function that yields figures and tables that depend on what is stored. They come first."""
    summary: Callable[[Results], Iterable[str]] = lambda _: ()
    """A function that yields sentences for the experiment's summary."""
    opening: Opening | None = None
    """The page's opening, if this is the first section that has one."""


class VerdictView(NamedTuple):
    """The verdict, explanation and estimate of one finding, for one experiment and readout."""

    verdict: str
    text: str
    estimate: str
    """The estimate and its interval, formatted."""


class FindingView(NamedTuple):
    """A question that a study tests, its decision rule and each experiment's answer, as shown."""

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
    """The report's findings on all its experiments, their verdicts' meanings and their files."""

    views: Sequence[FindingView] = ()
    meanings: Mapping[str, str] = {}
    """The definition of each verdict that occurs."""
    files: Mapping[str, str] = {}
    """The findings as CSV and LaTeX, by path within the report's folder."""
