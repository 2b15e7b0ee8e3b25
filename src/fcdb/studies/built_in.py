"""The registry of fcdb's own studies, and of their saved SQL statements."""

from typing import NamedTuple

from fcdb.errors import NotFoundError
from fcdb.studies.continuations import Continuations
from fcdb.studies.forced_completion.choices import MultipleChoice
from fcdb.studies.forced_completion.study import Generated, Pairs, Statements
from fcdb.studies.imported import Imported
from fcdb.studies.study import Study
from fcdb.studies.surprise.study import Surprise
from fcdb.studies.texts import Chats, Texts, TokenIds

BUILT_IN: dict[str, type[Study]] = {
    study.name: study
    for study in (
        Pairs,
        MultipleChoice,
        Statements,
        Generated,
        Texts,
        TokenIds,
        Chats,
        Continuations,
        Imported,
        Surprise,
    )
}


class SavedStatement(NamedTuple):
    """A ready-made SQL statement. Its description is the first line of its file."""

    name: str
    description: str
    sql: str


def saved_statements() -> list[SavedStatement]:
    """Return the saved SQL statements of all the built-in studies, sorted by name."""
    folders = {study.sql_folder for study in BUILT_IN.values() if study.sql_folder}
    files = (file for folder in folders for file in folder.glob("*.sql"))
    texts = {file.stem: file.read_text(encoding="utf-8") for file in files}
    return [
        SavedStatement(name, text.partition("\n")[0].removeprefix("-- "), text)
        for name, text in sorted(texts.items())
    ]


def saved_statement(name: str) -> SavedStatement:
    """Return the saved SQL statement of this name, or raise an error that lists the names."""
    statements = {statement.name: statement for statement in saved_statements()}
    if name not in statements:
        raise NotFoundError(
            f"There is no saved statement {name!r}. Choose from {', '.join(statements)}."
        )
    return statements[name]
