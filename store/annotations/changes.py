"""Working out what rows of labels would change, and refusing those that cannot be applied."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fcdb.errors import SettingsMismatchError, UsageError
from fcdb.store.annotations.cells import KEYS, NOTHING_CHANGED, Cells, Level
from fcdb.store.layout import Indices
from fcdb.store.parquet import CHARACTER_OFFSETS, QUERIES, RESPONSE_PREFIX, TOKEN_PREFIX
from fcdb.store.results import USER_PREFIX

_LEVELS: tuple[Level, ...] = ("queries", "runs", "tokens")
_RESERVED = {"", "experiment", "_file", "_stored", "stored_run", *KEYS, *CHARACTER_OFFSETS}
_TYPE_NAMES = {"bool": "true or false", "int64": "numbers", "double": "numbers"}


@dataclass(frozen=True, eq=False)
class Change:
    """The cells of one column that get another value, in order, with their old and new values."""

    column: str
    cells: Indices
    old: pa.Array
    new: pa.Array
    n_unchanged: int
    """The number of cells that were given the value that they have."""

    @property
    def n_replaced(self) -> int:
        return len(self.old) - int(self.old.null_count)


def find_changes(
    cells: Cells, labels: pa.Table, correctable: Collection[str], *, replace: bool
) -> list[Change]:
    """Return what each column of `labels` would change, or raise if any cannot be applied.

    `correctable` names the study's own columns of `queries` that are labels. Its others, and fcdb's
    own columns, may be among the `labels` only with the values that they have.
    """
    keys, changes = [name for name in labels.column_names if name in KEYS], []
    cells.rows_of(labels)  # An unknown id is refused even in a row with no label.
    names = [name for name in labels.column_names if name not in keys]
    if "experiment" in names and USER_PREFIX + "experiment" not in cells.types:
        _require_one_experiment(cells, labels[names.pop(names.index("experiment"))])
    for given in names:
        column = _stored_name(cells, given)
        is_fixed = column in cells.types and column not in _labels_of(cells, correctable)
        rows = labels.select([*keys, given]).filter(labels[given].is_valid())
        change = _change(cells, column, rows, is_fixed=is_fixed)
        if is_fixed and len(change.cells):
            raise SettingsMismatchError(
                f"{_first_change(cells, change)}. That column is not a label: it describes what "
                "was captured. If the ids are right, rename the column or leave it out with "
                f"`--map ignore={given}`. Other texts need a new experiment. {NOTHING_CHANGED}"
            )
        if change.n_replaced and not replace:
            raise SettingsMismatchError(
                f"{_first_change(cells, change)}. To correct labels, pass `--replace`, which keeps "
                f"the old values in the table `label_history`. {NOTHING_CHANGED}"
            )
        changes += [] if is_fixed else [change]
    if len({change.column for change in changes}) < len(changes):
        raise UsageError(f"Two of the labels' columns are one stored column. {NOTHING_CHANGED}")
    return changes


def _require_one_experiment(cells: Cells, names: pa.ChunkedArray) -> None:
    """Check the column `experiment`, which rows that come from SQL have."""
    if pc.unique(names).to_pylist() != [cells.folder.name]:
        raise UsageError(
            f"The column `experiment` has other values than {cells.folder.name!r}. Filter the "
            f"rows, or leave it out with `--map ignore=experiment`. {NOTHING_CHANGED}"
        )


def _labels_of(cells: Cells, correctable: Collection[str]) -> Collection[str]:
    """Return the existing columns of this level that can be changed."""
    folder, manifest = cells.folder, cells.folder.manifest
    if cells.level != "queries":
        return folder.run_labels() if cells.level == "runs" else folder.token_labels()
    own = {*QUERIES.names, *manifest.coordinates, *manifest.sql_only}
    return (cells.types.keys() - own) | {*correctable}.intersection(manifest.coordinates)


def _stored_name(cells: Cells, given: str) -> str:
    """Return the column that a given one goes in, or raise if its name is taken elsewhere."""
    # SQL ignores case, and an ingest puts a prefix before a name that fcdb uses.
    existing = {name.lower(): name for name in cells.types}
    manifest = cells.folder.manifest
    own = {"experiment", *QUERIES.names, *manifest.coordinates, *manifest.sql_only}
    renamed = existing.get(USER_PREFIX + given.lower()) if given.lower() in own else None
    # The columns of `responses` are fixed, and may come back beside corrected grades.
    renamed = renamed or existing.get(RESPONSE_PREFIX + given.lower())
    if found := renamed or existing.get(given.lower()):
        return found
    remedy = f"Rename it, or leave it out with `--map ignore={given}`. {NOTHING_CHANGED}"
    if given.lower() in _RESERVED or given.lower().startswith((TOKEN_PREFIX, RESPONSE_PREFIX)):
        raise UsageError(f"{given!r} cannot name a column of labels. {remedy}")
    for level in _LEVELS:
        if given.lower() in map(str.lower, Cells(cells.folder, level).types):
            raise UsageError(
                f"The labels are for {cells.level}, but {given!r} is a column of {level}. {remedy}"
            )
    return given


def _change(cells: Cells, column: str, rows: pa.Table, *, is_fixed: bool) -> Change:
    """Compare a column with `rows`, which hold keys and then the given values."""
    given = rows.columns[-1].combine_chunks()
    stored_type = cells.types.get(column, given.type)
    if pa.types.is_nested(stored_type):  # Such as a study's lists of keywords, which are fixed.
        return Change(column, np.empty(0, np.int64), given[:0], given[:0], len(given))
    given = _as_type(column, given, stored_type)
    if "start" in rows.column_names:
        _require_no_overlap(cells, column, rows, given)
    numbers, sources = cells.find(rows)
    order = np.argsort(numbers, kind="stable")
    numbers, given = numbers[order], given.take(sources[order])
    is_repeat = np.diff(numbers, prepend=-1) == 0
    repeats = np.flatnonzero(is_repeat)
    for at in repeats[np.asarray(pc.not_equal(given.take(repeats), given.take(repeats - 1)))][:1]:
        raise UsageError(
            f"The labels conflict: {cells.describe(numbers[at])} has both {_shown(given[at - 1])} "
            f"and {_shown(given[at])} as its {column}. Keep one row. {NOTHING_CHANGED}"
        )
    numbers, given = numbers[~is_repeat], given.filter(~is_repeat)
    stored = cells.values(column, given.type).take(numbers)
    # Reading a file can trim its texts.
    is_trimmed = is_fixed and pa.types.is_string(given.type)
    compared = map(pc.utf8_trim_whitespace, (stored, given)) if is_trimmed else (stored, given)
    differs = np.asarray(pc.not_equal(*compared).fill_null(True))
    old, new = stored.filter(differs), given.filter(differs)
    return Change(column, numbers[differs], old, new, int((~differs).sum()))


def _as_type(column: str, given: pa.Array, stored: pa.DataType) -> pa.Array:
    """Return values in the type of their column. Integers become floats if the values need it."""
    for kind in [stored, pa.float64()] if stored == pa.int64() else [stored]:
        with suppress(pa.ArrowException):
            converted = given.cast(kind)
            is_from_number = kind == pa.bool_() and given.type != pa.string()
            if not is_from_number or converted.cast(given.type).equals(given):  # Not from 2 or -1.
                return converted
    examples = ", ".join(map(_shown, pc.unique(given)[:4]))
    raise UsageError(
        f"Column {column!r} holds {_TYPE_NAMES.get(str(stored), stored)}, but the labels have "
        f"values such as {examples}. Correct them, or give the column a new name. {NOTHING_CHANGED}"
    )


def _require_no_overlap(cells: Cells, column: str, rows: pa.Table, values: pa.Array) -> None:
    """Raise if two spans of one run overlap and have different values."""
    starts, ends = rows["start"].to_numpy(), rows["end"].to_numpy()
    runs = cells.rows_of(rows)
    order = np.lexsort((starts, runs))
    # With the runs far apart, one comparison with the furthest end so far serves them all.
    ranks = np.unique(np.concatenate([starts, ends]), return_inverse=True)[1].reshape(2, -1)
    firsts, lasts = (ranks + runs * ranks.size)[:, order]
    reach = np.maximum.accumulate(lasts)
    furthest = np.maximum.accumulate(np.where(lasts == reach, np.arange(len(order)), 0))
    inside = np.flatnonzero(firsts[1:] < reach[:-1])
    ones, others = order[furthest[inside]], order[inside + 1]
    for at in np.flatnonzero(pc.not_equal(values.take(ones), values.take(others)))[:1]:
        spans = (
            f"{_shown(values[n])} from {starts[n]} to {ends[n]}" for n in (ones[at], others[at])
        )
        raise UsageError(
            f"The labels conflict: query {rows['query_id'][ones[at]].as_py()!r} has the {column} "
            f"{' and '.join(spans)}. Put spans that overlap in different columns. {NOTHING_CHANGED}"
        )


def _first_change(cells: Cells, change: Change) -> str:
    at = max(pc.index(change.old.is_valid(), True).as_py(), 0)
    return (
        f"The {change.column} of {cells.describe(change.cells[at])} is {_shown(change.old[at])}, "
        f"not {_shown(change.new[at])} ({change.n_replaced or len(change.cells):,} differ in all)"
    )


def _shown(value: pa.Scalar) -> str:
    return f"{value.as_py()!r:.60}"
