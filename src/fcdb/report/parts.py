"""The declarations from which a report is built: sections, figures, tables and findings."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import pandas as pd

from fcdb.report.charts import Chart
from fcdb.report.exports import Cells
from fcdb.report.results import Results
from fcdb.store.layout import LAST


@dataclass(frozen=True)
class ReportFigure:
    """A report figure's name and caption, with the function that builds its chart."""

    name: str
    caption: str
    chart: Callable[[Results, str], Chart]
    """A function that builds the chart, given an experiment's results and a readout."""
    by_readout: bool = True
    """Whether it is drawn at each of its section's readouts, and not only at the first."""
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
    by_readout: bool = True
    """Whether it has rows for each of its section's readouts."""
    published: str = ""
    """Published values to show below, with a line for each model and | between cells."""

    def published_rows(self) -> Cells:
        """Return the text in the field `published`, a paper's values, as rows of cells."""
        lines = self.published.strip().splitlines()
        return [[cell.strip() for cell in line.split("|")] for line in lines]


class Opening(NamedTuple):
    """The page's heading and first paragraph."""

    title: str
    text: str


SectionPart = ReportFigure | ReportTable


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
    readouts: Mapping[str, str] = field(default_factory=lambda: {LAST: "at the last token"})
    """The readouts at which results are shown, each with a phrase for titles."""
    published_heading: str = "Published values"
    """The heading above the `published` rows of its tables."""

    def readouts_of(self, part: SectionPart) -> list[str]:
        """Return the readouts at which a figure or a table is shown in this section."""
        return list(self.readouts)[: None if part.by_readout else 1]


class ReadoutSwitch(NamedTuple):
    """The wording of the control that chooses the readout at which the page shows results."""

    legend: str
    labels: Mapping[str, str]
    """The label of each readout's button. The first is chosen at the start."""
    places: Mapping[str, str]
    """A phrase for each readout, such as "at the last token"."""
    explanation: str
    """A sentence that says where the states are read."""


class VerdictView(NamedTuple):
    """The verdict, explanation and estimate of one finding, for one experiment and readout."""

    verdict: str
    text: str
    estimate: str
    """The estimate and its interval, formatted."""
    is_computed: bool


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
    tones: Mapping[str, str] = {}
    """The colouring, "positive" or "negative", of each verdict that has one."""
    files: Mapping[str, str] = {}
    """The findings as CSV and LaTeX, by path within the report's folder."""


class Mark(NamedTuple):
    """How the query browser shows the tokens of one span or segment."""

    label: str | None
    """Its text in the legend, or None to leave it out of the legend."""
    style: Literal["primary", "secondary", "answer", "template"]


class QueryCurves(NamedTuple):
    """A measure that the query browser draws against depth, with a line for each run."""

    title: str
    name: str
    """The measure's short name, which labels the chart for screen readers."""
    limits: tuple[float, float]
    """The range of the vertical axis."""
    lines: Mapping[str, tuple[str, str]]
    """By run label, the line's CSS colour and its SVG dash pattern."""
    final_columns: Mapping[str, str]
    """By run label, the heading of a column that lists each query's value at the last layer."""
    values: Mapping[str, Any]
    """The list of values at each layer, by query id, then readout, then run label."""
