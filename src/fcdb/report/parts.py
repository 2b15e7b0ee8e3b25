"""What a section of the report is made of."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

from fcdb.report.charts import Chart
from fcdb.report.exports import Cells
from fcdb.report.results import Results
from fcdb.studies.forced_completion.tables import READOUTS

PAPER = (
    "Marín's [How Transformers Reject Wrong Answers](https://arxiv.org/abs/2603.13259) "
    "(“the paper”)"
)
DESCRIBED_ONLY = "Only described, since a model with random weights can show it too."
PLACES = {"answer": "at the answer's start", "end": "at the answer's end"}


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


class Claim(NamedTuple):
    """How the page words one row of the `findings` table."""

    finding: str
    quantity: str
    """What its estimate measures."""
    rule: str
    """What decides its verdict."""
    topic: str = ""
    """Its name in the summary's lists, for a verdict that has no sentence."""
    sentences: Mapping[str, str] = {}
    """The summary's sentence for some verdicts. `{}` stands for the estimate and its interval."""
    form: str = ".2f"
    """The format of its estimate."""
    caveat: str = ""
    """What the summary adds when it claims this finding."""


class Opening(NamedTuple):
    """The page's heading and first paragraph."""

    title: str
    text: str


Part = Figure | Table
ONE_READOUT = READOUTS[:1]


@dataclass(frozen=True)
class Section:
    name: str
    """Studies ask for it by this name, in `report_sections`."""
    title: str
    text: str
    parts: Sequence[Part] = ()
    find_parts: Callable[[Results], Iterable[Part]] = lambda _: ()
    """Those that depend on what has been stored. They come before `parts`."""
    claims: Sequence[Claim] = ()
    summary: Callable[[Results], Iterable[str]] = lambda _: ()
    """Sentences for the summary, in a section that has no claims."""
    opening: Opening | None = None
    needs_every_state: bool = True
    shown_with: str | None = None
    """A result table without which an experiment does not get the section."""
