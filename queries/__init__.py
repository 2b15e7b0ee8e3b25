"""Query sets: their schema, their readers and the built-in sets."""

from fcdb.queries.query import Query, Record, Run
from fcdb.queries.query_set import LabelledSet, QuerySet, RecordSet
from fcdb.queries.readers import QuerySource, builtin_queries, load_queries, load_records
from fcdb.queries.roles import Map
from fcdb.queries.schema import LabelledQuery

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
