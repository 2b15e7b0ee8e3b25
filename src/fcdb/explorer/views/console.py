"""A read-only SQL console. `store/sandbox.py` confines it, and `workers.py` limits it."""

from fcdb.errors import UsageError
from fcdb.explorer.page import Page
from fcdb.explorer.workers import SQL_SECONDS

MAX_ROWS, MAX_COLUMNS, MAX_CHARACTERS = 1000, 100, 300
MAX_CELLS = 20_000
# The columns that say which text a row is about, by the argument of the text's address.
_LINKED = {"experiment": "experiment", "query": "query_id", "run": "run", "position": "position"}


def show(page: Page) -> None:
    experiments, scope = page.db.experiments, page.text("experiment")
    owner = page.calls if scope or not experiments else page.script["db"]
    only = experiments[0] if len(experiments) == 1 else scope
    with page.panel("form") as add:
        add(page.html.controls(MAX_ROWS, SQL_SECONDS))
    with page.panel("rows") as add:
        statement = page.text("statement") or "SHOW TABLES"
        relation = page.script.keep("rows", owner.sql(statement))
        if len(names := relation.columns) > MAX_COLUMNS:
            raise UsageError(
                f"The result has {len(names):,} columns. Select {MAX_COLUMNS} or fewer."
            )
        limit = min(MAX_ROWS, MAX_CELLS // len(names))
        # DuckDB writes each value, so it reads as it does in any other client. An id stays whole.
        cells = (
            f"#{n}::VARCHAR" if name == "query_id" else f"left(#{n}::VARCHAR, {MAX_CHARACTERS + 1})"
            for n, name in enumerate(names, 1)
        )
        rows = relation.limit(limit + 1).project(", ".join(cells)).fetchall()
        links = [_link(page, dict(zip(names, row, strict=True)), only) for row in rows[:limit]]
        add(page.html.rows(names, rows[:limit], links, len(rows) > limit))


def _link(page: Page, row: dict[str, str | None], experiment: str | None) -> str | None:
    """Return the address of the text that a row is about, or of a table that SHOW TABLES lists.

    `experiment` is the only one that the statement could read, if there is just one.
    """
    if page.text("statement") is None:
        return page.here(statement=f"FROM {row['name']}")
    arguments = {argument: row.get(column) for argument, column in _LINKED.items()}
    arguments["experiment"] = arguments["experiment"] or experiment
    return (
        page.link("text", **arguments) if arguments["experiment"] and arguments["query"] else None
    )
