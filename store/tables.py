"""Declaring a result table. `materialize` fills one, and `results` reads and judges it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

# Every table that fcdb can fill, by name. Declaring one adds it.
TABLES: dict[str, "Table"] = {}
# The tables of users' studies, by the study's name and the table's.
STUDY_TABLES: dict[tuple[str, str], "Table"] = {}


class QueryCoverage(NamedTuple):
    """How many of an experiment's stored queries a table has rows for."""

    n_covered: int
    n_stored: int
    is_outgrown: bool
    """Whether the table lacks queries that were added later, or that its call did not reach."""


@dataclass(frozen=True, eq=False)
class Table:
    """The declaration of a result table: its name, its columns and when it becomes stale.

    It holds no rows. Creating one registers it in `TABLES` or `STUDY_TABLES`.
    """

    name: str
    columns: str | None
    """Words of the form name:type, as `parquet.schema` reads them. If None, the rows decide."""
    made_by: str = "fcdb analyze"
    """The command or method that fills it, for error messages."""
    version: int = 2
    """The method's version. Raise it when the definition changes, to make stored rows stale."""
    is_costly: bool = False
    """Whether replacing a result that was made with other options needs `replace=True`."""
    grows: bool = False
    """Whether existing rows stay valid when queries are added, making it partial and not stale."""
    key: tuple[str, ...] = ()
    """For a table that is filled in batches: the columns whose values no two batches share."""
    file_per: str | None = None
    """A column whose value names each of the table's files, if there is one."""
    conflicts: Callable[[Any, Any], bool] | None = None
    """Given two batches' parameters, returns whether they cannot both be in the table."""
    coverage: Callable[[Any], QueryCoverage | None] | None = None
    """Given an experiment's folder, returns how many of its queries the table covers."""
    is_outdated: Callable[[Any, Any], bool] | None = None
    """Given the folder and one file, returns whether it is stale for a table-specific reason."""
    is_reserved: bool = False
    """Whether a user can never save a table of this name. Other names are free until filled."""
    study: str | None = None
    """The user's study that declares the table. Other experiments can still use its name."""
    needs_other: bool = False
    """Whether the command `made_by` takes another experiment's name before this one's."""
    must_be_named: bool = False
    """Whether a condition or a column's name must say TABLE.COLUMN to refer to it. Otherwise its
    columns, such as `label`, would make the names of users' own columns ambiguous."""

    def __post_init__(self) -> None:
        if self.study is None:
            TABLES[self.name] = self
        else:
            STUDY_TABLES[self.study, self.name] = self

    @cached_property
    def schema(self) -> Any:
        """The columns as an Arrow schema, or None if the table declares no columns."""
        from fcdb.store.parquet import schema

        return None if self.columns is None else schema(self.columns)
