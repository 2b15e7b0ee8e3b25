"""What the readers return: a list of labelled queries, or a stream of records."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from fcdb.queries.mapping import OWN
from fcdb.queries.query import Record
from fcdb.queries.schema import LabelledKind, LabelledQuery

RecordKind = Literal["texts", "chats", "records"]


@dataclass(frozen=True)
class LabelledSet:
    """Queries that have a right and a wrong side, all checked and held in memory."""

    queries: list[LabelledQuery]
    mapping: str = OWN
    """How its columns were read."""
    stem: str | None = None
    """Its file's name without the suffix, or its folder's name."""
    template: str | None = None
    """The template that it needs, or that suits it."""
    builtin: str | None = None
    """Its name, such as `builtin:facts`, if it ships with fcdb."""

    @property
    def kind(self) -> LabelledKind:
        return self.queries[0].kind


@dataclass(frozen=True)
class RecordSet:
    """Plain texts, chats or general rows, which are read as they are iterated, and only once."""

    queries: Iterable[Record]
    kind: RecordKind
    mapping: str
    """How its columns were read."""
    stem: str | None = None
    """Its file's name without the suffix, or its folder's name."""
    template: str | None = None
    builtin: None = None


# A test of `kind`, or `isinstance`, tells a type checker which of the two it is.
QuerySet: TypeAlias = LabelledSet | RecordSet
