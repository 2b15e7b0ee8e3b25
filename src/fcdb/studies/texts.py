"""Plain texts and chats: one run each, and no label."""

from collections.abc import Mapping
from typing import Any

from fcdb.model.prompting import Prompter
from fcdb.queries.schema import Record, Run
from fcdb.store.parquet import schema
from fcdb.studies.study import Study


class Texts(Study):
    name = "texts"
    row_noun = "texts"
    columns = schema("text:text")
    advice = "Give a column that holds text, with --map text=COLUMN."

    def runs(self, row: Mapping[str, Any]) -> Mapping[str, Run]:
        return {"text": Run(row["text"])}

    def expected_text(self, row: Record, prompter: Prompter) -> str:
        text = row.columns.get("text")
        return prompter.statement(text).text if isinstance(text, str) and not prompter.chat else ""


class Chats(Study):
    name = "chats"
    row_noun = "chats"
    columns = schema("text:text messages:text")
    advice = "Give a column that holds lists of turns, with --map messages=COLUMN."

    def runs(self, row: Mapping[str, Any]) -> Mapping[str, Run]:
        return {"text": Run(row["messages"] or "", tools=row.get("tools"))}
