"""Query sets: their schema, their readers and the built-in set."""

from fcdb.queries.readers import QuerySet, QuerySource, builtin_queries, load_queries
from fcdb.queries.schema import LabelledQuery

__all__ = ["LabelledQuery", "QuerySet", "QuerySource", "builtin_queries", "load_queries"]
