"""The list of an experiment's queries, with search and a filter."""

from fcdb.explorer.page import Page
from fcdb.report.query_cells import MAX_COLUMNS, shown_columns
from fcdb.store.sql_views import RESPONSES_VIEW, sql_name, sql_text

PAGE_ROWS, MAX_WORDS = 50, 20


def show(page: Page) -> None:
    exp, start = page.exp, page.number("start") or 0
    with page.panel("form") as add:
        add(page.html.controls())
    with page.panel("list") as add:
        searched = shown_columns(exp.folder, exp.study.columns.names)
        source = f"FROM queries WHERE {' AND '.join(_conditions(page, searched))}"
        [total] = page.sql("count", f"SELECT count(*) AS n {source}")["n"]
        listed = ", ".join(["query_id", *map(sql_name, searched[:MAX_COLUMNS])])
        limit = f"LIMIT {PAGE_ROWS} OFFSET {start}"
        rows = page.sql("rows", f"SELECT {listed} {source} ORDER BY ordinal {limit}")
        add(page.html.listing(rows.astype(object), total, start, PAGE_ROWS))


def _conditions(page: Page, columns: list[str]) -> list[str]:
    """Return the SQL conditions on `queries` for the page's search and its filter."""
    exp, conditions = page.exp, ["status = 'ok'"]
    words = (page.text("search") or "").split()[:MAX_WORDS]
    cells = ["query_id", *(f"{sql_name(name)}::VARCHAR" for name in columns)]
    if words and exp.manifest.settings.kind == "continuations":
        cells.append(
            f"(SELECT string_agg(response) FROM {RESPONSES_VIEW} AS written "
            "WHERE written.query_id = queries.query_id)"
        )
    text = f"lower(concat_ws(' ', {', '.join(cells)}))"
    conditions += (f"contains({text}, lower({sql_text(word)}))" for word in words)
    # The filter means what `where` means in every operation, so it can use other tables.
    if condition := exp._view(where=page.text("where")).condition:
        conditions.append(f"query_id IN (SELECT query_id {condition.source})")
    return conditions
