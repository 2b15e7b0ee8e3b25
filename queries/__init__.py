"""Query sets: their schema, their readers and the built-in sets."""

from fcdb.queries.readers import (
    LabelledSet,
    QuerySet,
    QuerySource,
    RecordSet,
    builtin_queries,
    load_queries,
    load_records,
)
from fcdb.queries.roles import Map
from fcdb.queries.schema import LabelledQuery, Query, Record, Run

__all__ = [
    "LabelledQuery",
    "LabelledSet",
    "Map",
    "Query",
    "QuerySet",
    "QuerySource",
    "Record",
    "RecordSet",
    "Run",
    "builtin_queries",
    "load_queries",
    "load_records",
]
