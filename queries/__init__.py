"""Query sets: their schema, their readers and the built-in set."""

from fcdb.queries.readers import QuerySource, builtin_queries, load_queries
from fcdb.queries.schema import Query

__all__ = ["Query", "QuerySource", "builtin_queries", "load_queries"]
