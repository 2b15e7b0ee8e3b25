"""The studies with one unlabelled run for each query: texts, token ids and chats."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fcdb.errors import UsageError
from fcdb.ingest.encoded import EncodedQuery, EncodedRun, query_digest
from fcdb.ingest.options import IngestOptions
from fcdb.model.prompting import Prompter
from fcdb.queries.cells import comparable
from fcdb.queries.schema import Record, Run
from fcdb.store.parquet import schema
from fcdb.studies.marking import PROMPT
from fcdb.studies.offsets import CHAR_END, CHAR_START, add_token_labels
from fcdb.studies.study import Study


class Texts(Study):
    """Plain texts, each of which is one run."""

    name = "texts"
    row_noun = "texts"
    columns = schema("text:text")
    advice = "Give a column that holds text, with `--map text=COLUMN`."

    def runs(self, row: Mapping[str, Any]) -> Mapping[str, Run]:
        return {"text": Run(row["text"])}

    def encode(self, row: Record, prompter: Prompter, options: IngestOptions) -> EncodedQuery:
        return add_token_labels(super().encode(row, prompter, options), row.labels)

    def expected_text(self, row: Record, prompter: Prompter) -> str:
        text = row.columns.get("text")
        return prompter.statement(text).text if isinstance(text, str) and not prompter.chat else ""


class TokenIds(Study):
    """Lists of token ids, each of which is one run exactly as it is given."""

    name = "token_ids"
    row_noun = "lists of token ids"
    columns = schema("text:text")

    def with_defaults(self, options: IngestOptions) -> IngestOptions:
        additions = {
            "system": options.system is not None,
            "prefix": options.prefix is not None,
            "template": options.template != "raw",
            "bos": options.bos == "yes",
        }
        for name in (name for name, is_given in additions.items() if is_given):
            raise UsageError(
                f"Token ids are stored exactly as given, so `--{name}` cannot add to them. Leave "
                "it out, and put any such tokens among the ids."
            )
        return replace(super().with_defaults(options), bos="no")

    def encode(self, row: Record, prompter: Prompter, options: IngestOptions) -> EncodedQuery:
        ids = row.token_ids
        assert ids
        text, starts, ends = prompter.decoder.whole_text(ids)
        run = EncodedRun(ids, [PROMPT] * len(ids), [None] * len(ids), len(ids))
        run.columns = {CHAR_START: starts, CHAR_END: ends}
        columns = {name: cell for name, cell in row.columns.items() if name != "text"}
        known = {name: comparable(cell) for name, cell in columns.items() if cell is not None}
        digest = query_digest([known, ids])
        query = EncodedQuery(row.id, {"text": run}, digest, {"text": text}, columns)
        return add_token_labels(query, row.labels)


class Chats(Study):
    """Conversations, each of which is one run in the model's chat template."""

    name = "chats"
    row_noun = "chats"
    columns = schema("text:text messages:text")
    advice = "Give a column that holds lists of turns, with `--map messages=COLUMN`."

    def runs(self, row: Mapping[str, Any]) -> Mapping[str, Run]:
        return {"text": Run(row["messages"] or "", tools=row.get("tools"))}
