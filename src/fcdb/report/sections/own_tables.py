"""The tables of a user's own study, and those that the user saved."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import pandas as pd

from fcdb.report.charts import Curves, series
from fcdb.report.exports import NO_VALUE, Cells
from fcdb.report.parts import ONE_READOUT, Figure, Part, Section, Table
from fcdb.report.results import Results
from fcdb.report.style import PALETTE, literal
from fcdb.store.tables import TABLES

MAX_SHOWN_ROWS, MAX_EXPORTED_ROWS = 20, 1000
MAX_COLUMNS, MAX_CELL_CHARACTERS = 20, 200
MAX_LAYERS = 500
_PLACES = ("layer", "depth", "position", "head", "block", "fold", "unit", "token", "token_id")


def _own_tables(results: Results) -> list[str]:
    return [table for table in results.tables if table not in TABLES or not results.has(table)]


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _columns(results: Results, table: str) -> dict[str, bool]:
    """Return each column's name, and whether it holds numbers."""
    empty = results.sql(f"FROM {_quoted(table)} LIMIT 0").drop(columns="experiment")
    return {name: kind.kind in "iuf" for name, kind in empty.dtypes.head(MAX_COLUMNS).items()}


def _first_rows(table: str, results: Results) -> pd.DataFrame:
    cells = (
        _quoted(name)
        if is_number
        else f"left({_quoted(name)}::VARCHAR, {MAX_CELL_CHARACTERS}) AS {_quoted(name)}"
        for name, is_number in _columns(results, table).items()
    )
    return results.sql(f"SELECT {', '.join(cells)} FROM {_quoted(table)} LIMIT {MAX_EXPORTED_ROWS}")


def _cell(value: Any) -> str:
    if pd.isna(value):
        return NO_VALUE
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _cells(rows: pd.DataFrame) -> Cells:
    shown = rows.head(MAX_SHOWN_ROWS).astype(object)
    return [["", *map(_cell, row)] for row in shown.to_numpy()]


def _by_layer(table: str, column: str, results: Results, _: str) -> Curves:
    rows = results.sql(
        f"SELECT layer, avg({_quoted(column)}) AS mean, count(*) AS n FROM {_quoted(table)} "
        f"WHERE isfinite({_quoted(column)}) GROUP BY ALL ORDER BY ALL LIMIT {MAX_LAYERS}"
    )
    lines = [series(f"mean of {column}", results.matching(rows), PALETTE[0], "-o")]
    return Curves(f"{literal(table, 30)} by layer", literal(column), lines, None, "layer", "Layer")


def _parts(results: Results) -> Iterator[Part]:
    for table in _own_tables(results):
        columns = _columns(results, table)
        values = [name for name, is_number in columns.items() if is_number and name not in _PLACES]
        if columns.get("layer") and values:
            caption = (
                "The mean of the table's first column of values, over all its rows at a layer."
            )
            yield Figure(
                f"table_{table}", caption, partial(_by_layer, table, values[0]), ONE_READOUT
            )
        n_rows = results.sql(f"SELECT count(*) AS n FROM {_quoted(table)}")["n"].iloc[0]
        note = f"It has {n_rows:,} row{'s' * int(n_rows != 1)}."
        if n_rows > MAX_SHOWN_ROWS:
            note += (
                f" These are the first {MAX_SHOWN_ROWS}, and the CSV has up to "
                f"{MAX_EXPORTED_ROWS:,}."
            )
        note += f" At most {MAX_COLUMNS} columns are shown." * (len(columns) == MAX_COLUMNS)
        read = partial(_first_rows, table)
        yield Table(f"{results.name}-{table}", table, note, [*columns], read, _cells, ONE_READOUT)


def _summary(results: Results) -> Iterator[str]:
    if tables := _own_tables(results):
        yield f"Its author's own tables are below: {', '.join(tables)}."


SECTION = Section(
    "own_tables",
    "The author's own tables",
    "These were computed by the author's own code. fcdb has not checked them.",
    find_parts=_parts,
    summary=_summary,
    needs_every_state=False,
)
