"""The columns by which tokens and runs can be coloured or grouped, and the colours of values."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from fcdb.database import Experiment
from fcdb.errors import NotApplicableError
from fcdb.explorer.page import Page
from fcdb.explorer.script import Recorded
from fcdb.report.result_charts import MAX_CLASSES, class_label, coloured_classes, is_scale
from fcdb.report.style import PALETTE
from fcdb.store.parquet import QUERIES
from fcdb.store.selection import empty_columns
from fcdb.store.sql_views import sql_name

KEYS = ("query_id", "run", "position")
# A table with one of these columns has several rows for a token, and so no one value.
_OTHER_KEYS = {
    *("layer", "block", "head", "component", "readout", "feature", "scale", "choice"),
    *("intervention", "other_experiment", "column_name", "detector"),
}
_PLAIN_COLUMNS = """
    SELECT table_name, list(column_name ORDER BY ordinal_position) FROM information_schema.columns
    WHERE NOT regexp_matches(data_type, '[]]$|^(STRUCT|MAP|UNION|BLOB)')
    GROUP BY ALL ORDER BY ALL"""


class LabelColumn(NamedTuple):
    """A column that has one value for each query, run or token, as its `keys` say."""

    table: str
    name: str
    keys: list[str]

    def joined_to(self, page: Page, rows: Recorded, where: str | None = None) -> Recorded:
        """Return `rows` with this column as `value`. `where` limits the rows that are read."""
        statement = (
            f"SELECT {', '.join(self.keys)}, {sql_name(self.name)} AS value "
            f"FROM {sql_name(self.table)}{f' WHERE {where}' if where else ''}"
        )
        labels = page.sql("labels", statement)
        if labels.duplicated(self.keys).any():
            raise NotApplicableError(
                f"The table {self.table} has several rows for one {self.keys[-1]}, so {self.name} "
                "has no single value there. Choose another column."
            )
        return rows.merge(page.script["labels"], how="left", on=self.keys)


def columns_of(exp: Experiment, *, of_tokens: bool = True) -> dict[str, LabelColumn]:
    """Return an experiment's columns by TABLE.COLUMN: of queries, runs, tokens and results."""
    folder, tables = exp.folder, dict(exp.sql(_PLAIN_COLUMNS).fetchall())
    empty = empty_columns(folder)
    chosen = {
        "queries": [name for name in tables["queries"] if name not in {*QUERIES.names, *empty}],
        "runs": ["run", "n_tokens", *folder.run_labels()],
        "tokens": ["segment", "span", "text", "position", *folder.token_labels()],
    }
    for table, names in tables.items():
        if "query_id" in names and _OTHER_KEYS.isdisjoint(names):
            chosen.setdefault(table, [name for name in names if name not in KEYS])
    # In these two tables, any other `run` or `position` is one of the user's labels.
    keys = {table: [key for key in KEYS if key in names] for table, names in tables.items()}
    keys |= {"queries": [*KEYS[:1]], "runs": [*KEYS[:2]]}
    return {
        f"{table}.{name}": LabelColumn(table, name, keys[table])
        for table, names in chosen.items()
        for name in names
        if name != "experiment" and name in tables[table]
        if of_tokens or "position" not in keys[table]
    }


def grouping_column(page: Page, columns: dict[str, LabelColumn]) -> str:
    """Return the column that the argument `by` names. The default is one with a few values."""
    default = "runs.run"
    if page.text("by") is None:
        names = [column.name for column in columns.values() if column.table == "queries"][:50]
        counts = ", ".join(["count(*)", *(f"count(DISTINCT {sql_name(n)})" for n in names)])
        [(n_queries, *found)] = page.exp.sql(f"SELECT {counts} FROM queries").fetchall()
        most = min(MAX_CLASSES, n_queries // 2)
        few = (name for name, n in zip(names, found, strict=True) if 1 < n <= most)
        default = next((f"queries.{name}" for name in few), default)
    return page.choice("by", columns, default)


class Colours(NamedTuple):
    """The CSS that colours each of some values, and what a legend needs to explain it."""

    styles: list[str]
    classes: Sequence[tuple[str, str]] = ()
    """Each class's label and style."""
    ends: tuple[float, float] | None = None
    """The values at the two ends of a continuous scale."""


def colours_of(values: pd.Series) -> Colours:
    """Colour a column by its commonest classes, or on a scale if it is a quantity."""
    if is_scale(values):
        return scale_of(values)
    styles = {}
    for place, value in enumerate(coloured_classes(values)):
        ring, colour = divmod(place, len(PALETTE))
        styles[value] = f"--colour: var(--class-{colour}); --strength: 1; --ring: {ring}"
    chosen = ["" if pd.isna(value) else styles.get(value, "") for value in values]
    legend = [(class_label(value), style) for value, style in styles.items()]
    others = [("(others, or no value)", "")] if "" in chosen else []
    return Colours(chosen, legend + others)


def scale_of(values: pd.Series, is_typical: pd.Series | None = None) -> Colours:
    """Colour numbers on a scale that spans the typical ones. With both signs, it diverges."""
    numbers = values.to_numpy(float, na_value=np.nan)
    is_finite = np.isfinite(numbers)
    typical = numbers[is_finite if is_typical is None else is_finite & is_typical.to_numpy()]
    if not len(spanned := typical if len(typical) else numbers[is_finite]):
        return Colours([""] * len(numbers))
    low, high = float(spanned.min()), float(spanned.max())
    if low < 0 < high:
        low, high = min(low, -high), max(high, -low)
        strengths = (numbers / high).clip(-1, 1)
    else:
        strengths = ((numbers - low) / (high - low or 1)).clip(0, 1)
    styles = [
        f"--colour: var(--class-{int(value < 0)}); --strength: {abs(value):.3f}" if is_set else ""
        for value, is_set in zip(strengths, is_finite, strict=True)
    ]
    return Colours(styles, ends=(low, high))
