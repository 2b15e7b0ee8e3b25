"""The studies with one unlabelled run for each query: texts, token ids, chats and continuations."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from fcdb.errors import QuerySetError, UsageError
from fcdb.ingest.encoded import EncodedQuery, EncodedRun, query_digest
from fcdb.ingest.options import IngestOptions
from fcdb.model.chat import Rendering
from fcdb.model.decoding import moved
from fcdb.model.prompting import Prompter, decode_response
from fcdb.queries.cells import as_text, comparable
from fcdb.queries.schema import Chat, Record, Run
from fcdb.store.folder import ExperimentFolder
from fcdb.store.parquet import schema
from fcdb.studies.marking import PROMPT, dropped_parts, errors_in_query, marked
from fcdb.studies.offsets import CHAR_END, CHAR_START, add_token_labels
from fcdb.studies.study import EMPTY_STATUS, Study

GENERATED = "generated"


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


class Continuations(Study):
    """Prompts or chats, each followed by the token ids that the model generated.

    The ids are stored as generated, since tokenising the response's text could split it
    differently.
    """

    name = "continuations"
    row_noun = "prompts, each continued in its own words"
    columns = schema("text:text messages:text response:text max_new_tokens:int")
    advice = "Give a column that holds prompts, with `--map text=COLUMN`."

    def __init__(
        self,
        generated: Mapping[str, Sequence[int]] = {},
        max_new_tokens: int = 0,
        *,
        are_chats: bool = False,
    ) -> None:
        """Take the token ids that the model `generated`, by query id.

        A query that has none gets `max_new_tokens` placeholder tokens, so that an ingest can be
        planned before generating. `are_chats` says whether the prompts are in the column
        `messages`, and not in `text`.
        """
        self._generated, self._max_new_tokens = generated, max_new_tokens
        self._given = ("text", "messages") if are_chats else ("text",)

    def _rendering(self, row: Record, prompter: Prompter) -> Rendering | None:
        prompt = row.columns[self._given[-1]]
        if not (prompt.strip() if isinstance(prompt, str) else prompt):
            return None
        if not isinstance(prompt, str) and prompt[-1]["role"] == "assistant":
            raise QuerySetError(
                f"The chat {row.id!r} ends with the assistant's turn, so there is nothing to "
                "answer. Remove that turn, or store the chats as they are with `fcdb ingest`."
            )
        if not isinstance(prompt, str):
            prompt = Chat(prompt, row.columns.get("tools") or ())
        with errors_in_query(row.id):
            return prompter.opening(prompt)

    def opening(self, row: Record, prompter: Prompter) -> EncodedRun | None:
        """Return the tokens that the model continues, or None if the prompt is empty."""
        rendering = self._rendering(row, prompter)
        return rendering and marked(prompter.encode(rendering), rendering, {})

    def encode(self, row: Record, prompter: Prompter, options: IngestOptions) -> EncodedQuery:
        columns = {name: cell for name, cell in row.columns.items() if name not in self._given}
        cells = dict.fromkeys(self.columns.names) | {"max_new_tokens": self._max_new_tokens}
        cells |= {name: as_text(row.columns[name]) for name in self._given}
        known = {name: comparable(cell) for name, cell in row.columns.items() if cell is not None}
        if (rendering := self._rendering(row, prompter)) is None:
            return EncodedQuery(row.id, {}, query_digest([known]), cells, columns, EMPTY_STATUS)
        run = marked(prompter.encode(rendering), rendering, {})
        new = list(self._generated.get(row.id, [0] * self._max_new_tokens))
        digest = query_digest([known, run.token_ids])
        cells["response"], starts, ends = decode_response(prompter, new)
        response = EncodedRun(new, ["response"] * len(new), [GENERATED] * len(new), 0)
        origin = len(row.columns["text"] or "")
        response.columns = {CHAR_START: moved(starts, origin), CHAR_END: moved(ends, origin)}
        runs, remarks = {"text": run.followed_by(response)}, dropped_parts(rendering)
        query = EncodedQuery(row.id, runs, digest, cells, columns, remarks=remarks)
        return add_token_labels(query, row.labels)


def stored_continuations(folder: ExperimentFolder) -> dict[str, list[int]]:
    """Return the generated token ids that an experiment already holds, by query id."""
    if not folder.exists() or folder.manifest.settings.kind != Continuations.name:
        return {}
    numbers = [partition.number for partition in folder.partitions()]
    runs = folder.runs(numbers, ["query_id", "token_ids", "spans"]).to_pylist()
    return {
        run["query_id"]: run["token_ids"][len(run["spans"]) - run["spans"].count(GENERATED) :]
        for run in runs
    }
