"""How one kind of stored result, such as probes or steering, becomes a section of the report."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import pandas as pd

from fcdb.report.charts import Chart
from fcdb.report.exports import NO_VALUE, Cells, number
from fcdb.report.parts import ReportFigure, ReportTable, Section, SectionPart
from fcdb.report.query_cells import cell_text
from fcdb.report.results import Results
from fcdb.store.results import part_name
from fcdb.store.tables import TABLES

# An experiment can hold hundreds of results of one kind. The table lists them all.
MAX_DESCRIBED = 6
# One result's charts, by the ends of their files' names.
Charts = dict[str, Chart]


@dataclass(frozen=True, eq=False, kw_only=True)
class ResultKind:
    """What the report shows of a kind of result, of which an experiment can hold several.

    Each result has a label, such as a probe's name, and gets its own figures and a sentence. One
    table lists them all.
    """

    name: str
    """The section's id, and the start of its files' names."""
    table_title: str
    title: str
    text: str
    tables: Sequence[str]
    """The tables that hold this kind. An experiment gets the section if it has the first."""
    read: Callable[[Results], pd.DataFrame]
    """A function that returns the rows of all the results, with their labels as `result`."""
    charts: Callable[[Results, str, pd.DataFrame], Charts]
    """Given a result's label and rows, it returns the charts."""
    caption: str
    sentence: Callable[[str, pd.DataFrame], str]
    """Given a result's label and rows, it returns the summary's sentence."""
    listed: Callable[[pd.DataFrame], pd.DataFrame]
    """Given a result's rows, it returns those that the table shows."""
    columns: Mapping[str, tuple[str, str]]
    """By the table's headings, the name of a column and its format, which is "" for text."""
    note: str
    is_stored: Callable[[Results], bool] | None = None
    """For a kind that has no result table, a function that says whether an experiment has it."""

    @cached_property
    def section(self) -> Section:
        return Section(self.name, self.title, self.text, (), self._parts, self._summary)

    def applies_to(self, results: Results) -> bool:
        return self.is_stored(results) if self.is_stored else results.has(self.tables[0])

    def _results(self, results: Results) -> list[tuple[str, pd.DataFrame]]:
        """Return each result's label and rows. Stale rows could mislead, and are not shown."""
        if self.tables:
            results.require_usable(*self.tables)
        return list(self.read(results).groupby("result"))

    def _summary(self, results: Results) -> Iterator[str]:
        for label, rows in self._results(results)[:MAX_DESCRIBED]:
            yield self.sentence(label, rows)

    def _parts(self, results: Results) -> Iterator[SectionPart]:
        if not (found := self._results(results)):
            return
        for label, rows in found[:MAX_DESCRIBED]:
            # A label is any text, and so may not suit a file's name.
            safe = label if re.fullmatch(r"[a-z0-9_]{0,40}", label) else part_name(label)
            for ending, chart in self.charts(results, label, rows).items():
                name = "_".join(filter(None, (self.name, ending, safe)))
                yield ReportFigure(name, self.caption, partial(_given, chart))
        columns = ["experiment", "result", *(column for column, _ in self.columns.values())]
        table = pd.concat(self.listed(rows).assign(result=label) for label, rows in found)
        table = table.assign(experiment=results.name)[columns]
        note = f"{self.note} Figures are drawn for the first {MAX_DESCRIBED} results."
        note = note if len(found) > MAX_DESCRIBED else self.note
        yield ReportTable(
            self.name, self.table_title, note, [*self.columns], lambda _: table, self._cells
        )

    def _cells(self, rows: pd.DataFrame) -> Cells:
        def cell(value: object, form: str) -> str:
            return number(value, form) if form else cell_text(value) or NO_VALUE

        return [
            [
                f"({row['result']})" if row["result"] else "",
                *(cell(row[column], form) for column, form in self.columns.values()),
            ]
            for row in rows.to_dict("records")
        ]


def _given(chart: Chart, _results: Results, _readout: str) -> Chart:
    return chart


def query(results: Results, statement: str, table: str) -> pd.DataFrame:
    """Run SQL in which `table` has all its declared columns, as an earlier release's may not."""
    present = results.sql(f"FROM {table} LIMIT 0", table).columns
    absent = [name for name in TABLES[table].schema.names if name not in present]
    added = "".join(f', NULL::VARCHAR AS "{name}"' for name in absent)
    return results.sql(f"WITH {table} AS (SELECT *{added} FROM main.{table}) {statement}")


def every_row(rows: pd.DataFrame) -> pd.DataFrame:
    return rows


def quoted(label: str) -> str:
    """Return a user's name for a result, to stand in a sentence."""
    return f"“{cell_text(label)}”"


def best(rows: pd.DataFrame, by: pd.Series, n: int = 1) -> pd.DataFrame:
    """Return the `n` rows with the highest values of `by`. Missing values come last."""
    return rows.loc[by.sort_values(ascending=False, kind="stable").index[:n]]
