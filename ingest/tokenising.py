"""Tokenise a query set in windows of bounded size, and check it against the model's limits."""

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from fcdb.errors import ModelError, QuerySetError
from fcdb.ingest.encoded import (
    CUT_READOUT_STATUS,
    CUT_TEXT_STATUS,
    EncodedQuery,
    QueryEncoder,
    Remark,
)
from fcdb.ingest.options import IngestOptions
from fcdb.model.prompting import Prompter
from fcdb.model.source import ModelSource
from fcdb.queries.schema import report_faults
from fcdb.store.parquet import OK

# Queries that share a prefix are brought together within a window. It is a Parquet row group too.
WINDOW_QUERIES, WINDOW_TOKENS = 1024, 2**19
MAX_RUN_TOKENS = 32_768
# The limits on how much text is tokenised in one batch.
BATCH_ROWS, BATCH_CHARACTERS = 256, 2**17


@dataclass
class Tally:
    """The longest run and the counts of queries, skipped queries and remarks seen in tokenising."""

    n_queries: int = 0
    longest_run: list[int] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)
    _first_skipped: EncodedQuery | None = None
    _remarks: dict[str, Remark] = field(default_factory=dict)
    _n_remarks: Counter[str] = field(default_factory=Counter)
    _id_hashes: "array[int]" = field(default_factory=lambda: array("q"))

    def add(self, query: EncodedQuery) -> None:
        self.n_queries += 1
        self.longest_run = max(self.longest_run, query.longest_run, key=len)
        self._id_hashes.append(hash(query.id))
        if query.status != OK:
            self.skipped[query.status] += 1
            self._first_skipped = self._first_skipped or query
        self.add_remarks(query.remarks)

    def add_remarks(self, remarks: Iterable[Remark]) -> None:
        for remark in remarks:
            self._remarks.setdefault(remark.label, remark)
            self._n_remarks[remark.label] += 1

    def notes(self) -> list[tuple[str, str]]:
        """Return (label, text) lines that count the skipped queries and each kind of remark."""
        return [("Skipped", f"{n:,}: {status}") for status, n in self.skipped.items()] + [
            (label, f"{before}{self._n_remarks[label]:,}{after}")
            for label, before, after in self._remarks.values()
        ]

    def require_runnable(self, advice: str) -> None:
        """Raise QuerySetError if there is no query, or if every query was skipped.

        `advice` is the study's remedy for skipped queries, with which the message ends.
        """
        if self._first_skipped and not self.longest_run:
            query = self._first_skipped
            if query.status in (CUT_READOUT_STATUS, CUT_TEXT_STATUS):
                advice = "Raise `--max-tokens`."
            raise QuerySetError(
                f"No query can be run: in {query.id!r}, for one, {query.status}. {advice}"
            )
        if not self.n_queries:
            raise QuerySetError("The query set holds no queries. Add a row for each.")

    def repeated_hashes(self) -> set[int]:
        """Return the hashes of query ids that occur more than once."""
        hashes = np.sort(np.frombuffer(self._id_hashes, np.int64))
        return set(hashes[1:][hashes[1:] == hashes[:-1]].tolist())


def windows(
    rows: Iterable[Any],
    encoder: QueryEncoder,
    prompter: Prompter,
    source: ModelSource,
    options: IngestOptions,
    tally: Tally,
) -> Iterator[list[EncodedQuery]]:
    """Tokenise `rows`, yield the queries in batches of bounded size, and count them in `tally`.

    `options.limit` and `options.max_tokens` are applied. Raise if a query is too long for the model
    or has a token that it lacks, or if no query can be run. `encoder` turns a row into runs,
    `prompter` applies the template and the tokenizer, and `source` gives the model's limits.
    """
    window, n_tokens = list[EncodedQuery](), 0
    for row in _tokenised_ahead(islice(rows, options.limit), encoder, prompter):
        query = encoder.encode(row, prompter, options)
        if prompter.enclosing is None:
            query = query.truncated(options.max_tokens)
        else:
            query = query.enclosed(*prompter.enclosing, options.max_tokens)
        window.append(query)
        tally.add(query)
        n_tokens += sum(len(run.token_ids) for run in query.runs.values())
        if len(window) == WINDOW_QUERIES or n_tokens >= WINDOW_TOKENS:
            yield _require_within_limits(window, source)
            window, n_tokens = [], 0
    if window:
        yield _require_within_limits(window, source)
    tally.require_runnable(encoder.advice)


def _tokenised_ahead(
    rows: Iterator[Any], encoder: QueryEncoder, prompter: Prompter
) -> Iterator[Any]:
    """Yield the rows, after tokenising their texts in batches to fill the prompter's cache."""
    while True:
        batch, texts, n_characters = [], [], 0
        for row in islice(rows, BATCH_ROWS):
            batch.append(row)
            texts.append(encoder.expected_text(row, prompter))
            n_characters += len(texts[-1])
            if n_characters >= BATCH_CHARACTERS:
                break
        prompter.prepare([text for text in texts if text])
        if not batch:
            return
        yield from batch


def token_limit(source: ModelSource) -> int:
    """Return the most tokens in a run: the model's context length, capped at `MAX_RUN_TOKENS`."""
    return min(source.context_length or MAX_RUN_TOKENS, MAX_RUN_TOKENS)


def _require_within_limits(window: list[EncodedQuery], source: ModelSource) -> list[EncodedQuery]:
    limit = token_limit(source)
    if long := [query for query in window if len(query.longest_run) > limit]:
        faults = [f"query {q.id!r} is too long: {len(q.longest_run):,} tokens" for q in long]
        remedy = (
            f"fcdb can give this model at most {limit:,} tokens. Shorten or remove these queries, "
            f"use a shorter `--template` or `--prefix`, or pass `--max-tokens {limit}`."
        )
        raise report_faults("The query set", faults, remedy)
    ids = ((max(run.token_ids), query.id) for query in window for run in query.runs.values())
    (highest, query_id), n_vocab = max(ids, default=(0, "")), source.expected_shape.n_vocab
    if highest >= n_vocab:
        raise ModelError(
            f"Query {query_id!r} has the token id {highest}, which {source.name} has no embedding "
            f"for: its ids end at {n_vocab - 1}. Use the tokenizer that belongs to the model."
        )
    return window
