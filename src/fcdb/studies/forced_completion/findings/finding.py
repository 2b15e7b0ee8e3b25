"""The `Finding` record, and helpers for the rules that compute findings."""

from typing import Any, NamedTuple

import pandas as pd

from fcdb.analysis.statistics import grouped_t_test
from fcdb.errors import NotApplicableError
from fcdb.store.results import read_result
from fcdb.studies.forced_completion.measures.labels import PAIR, independent_groups, is_labelled
from fcdb.studies.forced_completion.summaries import ResultReader

SEEN, NOT_SEEN, INCONCLUSIVE = "seen", "not seen", "inconclusive"
DESCRIPTIVE, NOT_TESTABLE = "descriptive", "not testable"
NOT_COMPUTED, INAPPLICABLE = "not computed", "does not apply"
# The paper's text says 0.15 to 0.20, but these are the differences of the values that it tabulates.
PAPER_ATTENTION_GAPS = (
    "The six models that the paper could measure have 0.16 to 0.23 in its Table 5."
)
TOO_FEW = "Too few of the queries are independent: they share their prompts or their answer words."


class Finding(NamedTuple):
    """A verdict on one question, with its explanation, its estimate and the 95% interval."""

    verdict: str
    text: str
    estimate: float | None = None
    low: float | None = None
    high: float | None = None

    @classmethod
    def of(cls, verdict: str, text: str, row: Any, value: str = "mean") -> "Finding":
        """Return a finding whose estimate is `row[value]`, with the row's `low` and `high`."""
        return cls(verdict, text, *(float(row[name]) for name in (value, "low", "high")))


def required_rows(reader: ResultReader, table: str, **equal_to: Any) -> pd.DataFrame:
    """Return the rows of a result table whose columns have the values in `equal_to`.

    Raise `NotApplicableError` if there are none.
    """
    found = read_result(reader.folder, table, **equal_to)
    if found.empty:
        raise NotApplicableError(f"{table} has no rows for it")
    return found


def gap_between_runs(
    reader: ResultReader, table: str, measure: str, readout: str
) -> dict[str, float]:
    """Run a paired t-test of the column `measure` of `table`, correct run minus incorrect run.

    The difference is averaged over layers, neutral queries are left out, and each independent group
    of queries counts once. Return its `mean`, the interval from `low` to `high`, `p` and `n`.
    """
    correct, incorrect = (reader.read(table, [measure], readout=readout, run=run) for run in PAIR)
    if correct is None or incorrect is None:
        raise NotApplicableError(f"{table} has no rows for it")
    gaps = correct[measure].copy(data=correct[measure].values - incorrect[measure].values)
    gaps = gaps.mean("layer").isel(query=is_labelled(reader.labels)).dropna("query")
    if not gaps.size:
        raise NotApplicableError(f"{measure} is not defined for any labelled query")
    return {str(k): float(v) for k, v in grouped_t_test(gaps, independent_groups(gaps)).items()}


def with_interval(row: Any, value: str = "mean", form: str = ".2f") -> str:
    """Format `row[value]`, followed by the interval from the row's `low` and `high`.

    >>> with_interval({"mean": 0.5, "low": 0.25, "high": 0.75}, form=".0%")
    '50% (25% to 75%)'
    """
    low, high = row["low"], row["high"]
    form = form.replace(".", "z.")  # A value that rounds to zero gets no minus sign.
    interval = "no interval" if pd.isna(low) else f"{low:{form}} to {high:{form}}"
    return f"{row[value]:{form}} ({interval})"


def above_zero(row: Any, text: str, value: str = "mean") -> Finding:
    """Return a finding with the verdict "seen" if `row["low"]` is above zero, or else "not seen".

    If the row has no interval, the verdict is "not testable". The estimate is `row[value]`.
    """
    if pd.isna(row["low"]):
        return Finding.of(NOT_TESTABLE, f"{TOO_FEW} {text}", row, value)
    return Finding.of(SEEN if row["low"] > 0 else NOT_SEEN, text, row, value)
