"""Confining a process's SQL, so that a statement from a browser can only query the database.

There are three restrictions. DuckDB can see only a read-only file system of the experiments' files.
Its settings are locked, with extensions and the network turned off. A statement must be a single
query, and may not call a table function that reads a file or changes the session.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from threading import Event
from typing import Any

import duckdb

from fcdb.errors import UsageError
from fcdb.store.locations import Location

MEMORY_LIMIT = "512MB"
_TABLE_FUNCTIONS = ("range", "generate_series", "unnest", "json_each", "json_tree")
_switch = Event()
# Each statement gets a connection of its own, so any that is running is among the latest.
recent_connections: deque[duckdb.DuckDBPyConnection] = deque(maxlen=8)


def turn_on() -> None:
    """Confine the SQL of every database that this process opens from now on. Nothing undoes it.

    Opening a database then leaves its `catalog.duckdb` as it is, too.
    """
    _switch.set()


def is_on() -> bool:
    return _switch.is_set()


def confine(connection: duckdb.DuckDBPyConnection, root: Callable[[], Location]) -> str:
    """Let a connection read only the database at `root()`, and return the prefix of its paths."""
    from fcdb.store.mounted_files import mount

    folder = mount(connection, root)
    # Each further thread would need its share of the memory, and in DuckDB 1.3 one that waits for
    # the GIL, to read a file, can deadlock.
    connection.execute(f"""
        SET threads = 1;
        SET autoload_known_extensions = false;
        SET memory_limit = '{MEMORY_LIMIT}';
        SET temp_directory = '';
        SET allowed_directories = ['{folder}'];
        SET enable_external_access = false;
        SET disabled_filesystems = 'LocalFileSystem';
        SET lock_configuration = true""")
    return folder


def interrupt() -> None:
    """Stop any running statement, from another thread. DuckDB can be slow to notice a signal."""
    for connection in recent_connections.copy():
        connection.interrupt()


def require_query(parsed: Sequence[duckdb.Statement], calls: Iterable[dict[str, Any]]) -> None:
    """Raise UsageError unless `parsed` is one query that calls only harmless table functions.

    `calls` has the syntax trees of its calls to table functions.
    """
    if [statement.type.name for statement in parsed] != ["SELECT"]:
        raise UsageError(
            "The explorer only reads, and runs one query at a time, such as a SELECT, DESCRIBE or "
            "SHOW TABLES. For other statements, use `fcdb sql`."
        )
    for call in calls:
        if (name := call["function"]["function_name"].lower()) not in _TABLE_FUNCTIONS:
            raise UsageError(
                f"The explorer reads only the database's tables, and does not run {name}(). For "
                "that, use `fcdb sql`."
            )
