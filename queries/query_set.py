"""What the readers return: a list of labelled queries, or a stream of records."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from fcdb.queries.mapping import OWN
from fcdb.queries.query import Record
from fcdb.queries.schema import LabelledQuery


@dataclass(frozen=True)
class LabelledSet:
    """Queries that have a right and a wrong side, all checked and held in memory."""

    queries: list[LabelledQuery]
    mapping: str = OWN
    """How its columns were read."""
    stem: str | None = None
    """Its file's name without the suffix, or its folder's name."""

    @property
    def kind(self) -> Literal["pairs", "statements", "generated"]:
        return self.queries[0].kind


@dataclass(frozen=True)
class RecordSet:
    """Plain texts or general rows, which are read as they are iterated, and only once."""

    queries: Iterable[Record]
    kind: Literal["texts", "records"]
    mapping: str
    """How its columns were read."""
    stem: str | None = None
    """Its file's name without the suffix, or its folder's name."""


# A test of `kind`, or `isinstance`, tells a type checker which of the two it is.
QuerySet: TypeAlias = LabelledSet | RecordSet
