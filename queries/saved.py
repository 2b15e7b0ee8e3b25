"""The saved SQL statements in `sql/`. Each file's first line describes it."""

from pathlib import Path
from typing import NamedTuple

from fcdb.errors import NotFoundError


class SavedStatement(NamedTuple):
    name: str
    description: str
    sql: str


def saved_statements() -> list[SavedStatement]:
    files = sorted((Path(__file__).parent / "sql").glob("*.sql"))
    texts = {file.stem: file.read_text(encoding="utf-8") for file in files}
    return [
        SavedStatement(name, text.partition("\n")[0].removeprefix("-- "), text)
        for name, text in texts.items()
    ]


def saved_statement(name: str) -> SavedStatement:
    statements = {statement.name: statement for statement in saved_statements()}
    if name not in statements:
        raise NotFoundError(
            f"There is no saved statement {name!r}. Choose from {', '.join(statements)}."
        )
    return statements[name]
