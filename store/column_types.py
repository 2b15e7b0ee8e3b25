"""Reconciling a column that has different types in the files of one view.

DuckDB would cast it to a type that holds them all, and as text, 9 is more than 100. So numbers
become floats where that loses nothing, and any other mixture becomes a column for each type.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from fcdb.store.files import cached_by_file
from fcdb.store.locations import Location
from fcdb.store.parquet import read_footer, read_table

_MAX_EXACT_IN_FLOAT = 2**53


@dataclass(frozen=True)
class Change:
    """A conversion that is applied to one column when some files are read.

    The column is read as NULL if `is_empty`, under `new_name` if that is given, and otherwise as a
    float.
    """

    column: str
    stored_type: str
    new_name: str | None
    is_empty: bool = False
    """Whether the column is entirely NULL in those files, and so is read as an untyped NULL."""


@dataclass
class Reconciled:
    """The conversions that let files with different column types be read as one table."""

    groups: dict[tuple[Change, ...], list[Location]] = field(default_factory=dict)
    """The files, grouped by the conversions that they need."""
    split: dict[str, list[str]] = field(default_factory=dict)
    """Each column that has been split, with the names of its parts."""
    names: set[str] = field(default_factory=set)
    """Every column's name in lower case, since SQL ignores case."""


def reconcile(files: list[Location]) -> Reconciled:
    """Work out how to read Parquet files as one table, when their columns' types may differ."""
    columns = [read_footer(file).columns for file in files]
    result = Reconciled(names={name.lower() for of_file in columns for name in of_file})
    changes: dict[Location, list[Change]] = {file: [] for file in files}
    if any(of_file != columns[0] for of_file in columns):
        uses = defaultdict[str, dict[Location, tuple[str, pa.DataType]]](dict)
        for file, of_file in zip(files, columns, strict=True):
            for name, kind in of_file.items():
                if not pa.types.is_null(kind):
                    uses[name.lower()].setdefault(file, (name, kind))
        for column, by_file in uses.items():
            for file, change in _changes(column, by_file, result).items():
                changes[file].append(change)
    for file in files:
        result.groups.setdefault(tuple(changes[file]), []).append(file)
    return result


def _changes(
    column: str, uses: dict[Location, tuple[str, pa.DataType]], result: Reconciled
) -> dict[Location, Change]:
    types = {kind for _, kind in uses.values()}
    if len(types) == 1:
        return {}
    # A study's unused column, such as `label`, must not split a user's column of that name.
    filled = {file: use for file, use in uses.items() if use[0] not in read_footer(file).empty}
    if filled and len(filled) < len(uses):
        empty = {file: Change(n, str(kind), None, True) for file, (n, kind) in uses.items()}
        return {file: empty[file] for file in uses.keys() - filled} | _changes(
            column, filled, result
        )
    has_floats = any(map(pa.types.is_floating, types))
    families = {
        file: "integer" if has_floats and name in _large_integers(file) else _family(kind)
        for file, (name, kind) in uses.items()
    }
    new_names: dict[str, str] = {}
    distinct = sorted(set(families.values()))
    if len(distinct) > 1:
        for family in distinct:
            new_names[family] = unused_name(f"{column}_{family}", result.names)
            result.names.add(new_names[family])
        result.split[column] = list(new_names.values())
    elif not (has_floats and any(map(pa.types.is_integer, types))):
        return {}
    return {
        file: Change(name, str(kind), new_names.get(families[file]))
        for file, (name, kind) in uses.items()
    }


def unused_name(name: str, taken: set[str]) -> str:
    """Return `name`, with underscores appended until it is not in `taken`."""
    while name in taken:
        name += "_"
    return name


def _family(kind: pa.DataType) -> str:
    """Return the name of a group of compatible types, such as "number" or "text", for `kind`.

    DuckDB can combine types of one group without changing the values or their order.
    """
    if pa.types.is_dictionary(kind):
        return _family(kind.value_type)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return f"{_family(kind.value_type)}_list"
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        return "number"
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        return "text"
    if pa.types.is_timestamp(kind):
        return "timestamptz" if kind.tz else "timestamp"
    return re.sub(r"\W+", "_", str(kind).lower()).strip("_")


@cached_by_file(2**12)
def _large_integers(file: Location) -> set[str]:
    """Return the columns that have integers which a float would round."""
    names = [name for name, kind in read_footer(file).columns.items() if pa.types.is_integer(kind)]
    table = read_table(file, columns=names)
    bounds = {name: pc.min_max(table[name]).as_py().values() for name in names}
    return {name for name in names if max(abs(n or 0) for n in bounds[name]) > _MAX_EXACT_IN_FLOAT}
