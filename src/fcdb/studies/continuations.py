"""The study of prompts and chats that are followed by the model's own responses."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from fcdb.errors import QuerySetError
from fcdb.ingest.encoded import EncodedQuery, EncodedRun, query_digest
from fcdb.ingest.options import IngestOptions
from fcdb.model.chat import Rendering
from fcdb.model.decoding import moved
from fcdb.model.options import Decoding
from fcdb.model.prompting import Prompter, decode_response
from fcdb.queries.cells import as_text, comparable
from fcdb.queries.grading import accepted_answers, grade
from fcdb.queries.schema import Chat, Record
from fcdb.store.parquet import GRADES, RESPONSE_PREFIX, RESPONSES, schema
from fcdb.studies.marking import dropped_parts, errors_in_query, marked
from fcdb.studies.offsets import CHAR_END, CHAR_START, add_token_labels
from fcdb.studies.study import EMPTY_STATUS, Study

if TYPE_CHECKING:
    from fcdb.model.sampling import Response
    from fcdb.report.contents import ExperimentReport
    from fcdb.report.results import Results

# The span and the segment of a response's tokens.
GENERATED, RESPONSE = "generated", "response"
# The run that takes the likeliest tokens, and the start of the other runs' names.
GREEDY_RUN, SAMPLE = "text", "sample_"


class Continuations(Study):
    """Prompts or chats, each with a run for every response that the model generated.

    The ids are stored as generated, since tokenising a response's text could split it differently.
    `runs` names the responses to each prompt. `are_chats` says whether the prompts are in the
    column `messages`, and not in `text`. `answers` is the column of accepted answers, if any.
    """

    name = "continuations"
    needs_causal_model = True
    row_noun = "prompts, each continued in its own words"
    columns = schema("text:text messages:text response:text max_new_tokens:int")
    advice = "Give a column that holds prompts, with `--map text=COLUMN`."
    can_gain_runs = True

    def __init__(
        self,
        decoding: Decoding | None = None,
        runs: Sequence[str] = (GREEDY_RUN,),
        *,
        are_chats: bool = False,
        answers: str | None = None,
    ) -> None:
        self.decoding, self._runs, self._answers = decoding or Decoding(0), runs, answers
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

    def encode(self, row: Record, prompter: Prompter, options: IngestOptions) -> EncodedQuery:
        """Tokenise a prompt, and follow it with placeholders for the longest possible response."""
        length = self.decoding.max_new_tokens
        columns = {name: cell for name, cell in row.columns.items() if name not in self._given}
        answers = accepted_answers(row.id, columns, self._answers) if self._answers else []
        if self._answers:  # The grades take these names.
            columns = {
                f"user_{n}" if n.lower() in GRADES.names else n: c for n, c in columns.items()
            }
        cells: dict[str, Any] = {"text": None, "messages": None, "max_new_tokens": length}
        cells |= {name: as_text(row.columns[name]) for name in self._given}
        known = {name: comparable(cell) for name, cell in row.columns.items() if cell is not None}
        if (rendering := self._rendering(row, prompter)) is None:
            return EncodedQuery(row.id, {}, query_digest([known]), cells, columns, EMPTY_STATUS)
        prompt = marked(prompter.encode(rendering), rendering, {})
        digest, remarks = query_digest([known, prompt.token_ids]), dropped_parts(rendering)
        query = EncodedQuery(row.id, {GREEDY_RUN: prompt}, digest, cells, columns, remarks=remarks)
        add_token_labels(query, row.labels)
        longest = replace(prompt.followed_by(_response_run([0] * length)), is_provisional=True)
        return replace(query, runs=dict.fromkeys(self._runs, longest), answers=answers)

    def seed(self, query_id: str, run: str) -> Sequence[int] | None:
        """Return the seed of a run's response, or None if it takes the likeliest tokens."""
        if run == GREEDY_RUN:
            return None
        key = json.dumps([self.decoding.seed, query_id, int(run.removeprefix(SAMPLE))])
        return memoryview(hashlib.sha256(key.encode()).digest()).cast("I").tolist()

    def answered(
        self, query: EncodedQuery, responses: "Mapping[str, Response]", prompter: Prompter
    ) -> EncodedQuery:
        """Return the query with only the runs named in `responses`, which complete them."""
        runs, origin = {}, len(query.cells["text"] or "")
        for name, response in responses.items():
            _, starts, ends = decode_response(prompter, response.token_ids)
            new = _response_run(response.token_ids)
            new.columns = {CHAR_START: moved(starts, origin), CHAR_END: moved(ends, origin)}
            cells = {RESPONSE_PREFIX + n: cell for n, cell in self._row(name, response).items()}
            if query.answers:
                cells |= grade(response.text, query.answers)._asdict()
            run = query.runs[name].cut(query.runs[name].n_stem).followed_by(new)
            runs[name] = replace(run, is_provisional=False, cells=cells)
        greedy = responses.get(GREEDY_RUN)
        return replace(query, runs=runs, derived={RESPONSE: greedy and greedy.text})

    @property
    def run_columns(self) -> Sequence[pa.Field]:
        stored = [field.with_name(RESPONSE_PREFIX + field.name) for field in RESPONSES]
        return [*stored, *GRADES] if self._answers else stored

    def report_contents(self, results: "Results") -> "ExperimentReport":
        from fcdb.studies.early_warning.report import EarlyWarningReport
        from fcdb.studies.early_warning.tables import FINDINGS

        if results.has(FINDINGS.name):
            return EarlyWarningReport(results, self.row_noun, self.columns.names)
        return super().report_contents(results)

    def settings(self, run: str) -> dict[str, Any]:
        """Return the cells of `responses` that say how a run is generated."""
        decoding = self.decoding
        stop = json.dumps(sorted(decoding.stop), ensure_ascii=False) if decoding.stop else None
        if run == GREEDY_RUN:
            return {"stop": stop}
        names = ("temperature", "top_p", "top_k")
        return {name: getattr(decoding, name) for name in names} | {"stop": stop}

    def _row(self, run: str, response: "Response") -> dict[str, Any]:
        n_tokens = len(response.token_ids)
        row: dict[str, Any] = {RESPONSE: response.text, "finish_reason": response.finish_reason}
        for name in ("logprob", "entropy"):
            total = sum(float(record[name]) for record in response.summaries)
            row |= {f"sum_{name}": total, f"mean_{name}": total / n_tokens}
        return row | {"n_generated": n_tokens} | self.settings(run)


def _response_run(token_ids: list[int]) -> EncodedRun:
    return EncodedRun(token_ids, [RESPONSE] * len(token_ids), [GENERATED] * len(token_ids), 0)
