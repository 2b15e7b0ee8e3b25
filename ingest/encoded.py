"""Tokenised queries, the interface of the studies that produce them, and the encoding loop."""

import hashlib
import json
from abc import ABC, abstractmethod
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa

from fcdb.errors import ModelError, QuerySetError
from fcdb.ingest.options import Attention, IngestOptions
from fcdb.model.prompting import Prompter
from fcdb.model.source import ModelSource
from fcdb.queries.schema import report_faults
from fcdb.store.layout import TEMPLATE, Floats
from fcdb.store.parquet import OK, schema

CUT_READOUT_STATUS = "max_tokens would cut off one of its readouts"
CUT_TEXT_STATUS = "max_tokens would leave only the template"

# Queries that share a prefix are brought together within a window. It is a Parquet row group too.
WINDOW_QUERIES, WINDOW_TOKENS = 1024, 2**19
MAX_RUN_TOKENS = 32_768
# About so much text is tokenised at once.
BATCH_ROWS, BATCH_CHARACTERS = 256, 2**17


@dataclass(slots=True)
class EncodedRun:
    token_ids: list[int]
    segments: list[str]
    """For each token, the part of the text that it is in, such as `template` or `answer`."""
    spans: list[str | None]
    n_stem: int
    """Its first so many tokens may be shared with other runs. The rest are its own."""
    readouts: dict[str, int] = field(default_factory=dict)
    """The positions of the study's readouts."""
    is_provisional: bool = False
    """Whether its own tokens are chosen only once the model is loaded."""

    def cut(self, length: int) -> "EncodedRun":
        """Return its first tokens."""
        lists = (self.token_ids[:length], self.segments[:length], self.spans[:length])
        return EncodedRun(*lists, min(self.n_stem, length), self.readouts, self.is_provisional)


class Remark(NamedTuple):
    """A line for the plan. The number of queries with this `label` goes between the two texts."""

    label: str
    before: str
    after: str


@dataclass(slots=True)
class EncodedQuery:
    id: str
    runs: dict[str, EncodedRun]
    """Empty, unless the status is `ok`."""
    digest: str
    """It changes if the query or its tokens do."""
    cells: dict[str, Any]
    """The study's columns that say what the query is."""
    columns: dict[str, Any]
    """The user's own columns."""
    status: str = OK
    derived: dict[str, Any] = field(default_factory=dict)
    """The study's other columns."""
    remarks: tuple[Remark, ...] = ()
    has_whole_digest: bool = True
    n_truncated: int = 0

    @property
    def longest_run(self) -> list[int]:
        return max((run.token_ids for run in self.runs.values()), key=len, default=[])

    def truncated(self, max_tokens: int | None) -> "EncodedQuery":
        """Return the query with no longer run. It is skipped if that would lose a readout."""
        if max_tokens is None or (excess := len(self.longest_run) - max_tokens) <= 0:
            return self
        if any(at >= max_tokens for run in self.runs.values() for at in run.readouts.values()):
            return replace(self, runs={}, status=CUT_READOUT_STATUS)
        runs = {name: run.cut(max_tokens) for name, run in self.runs.items()}
        if any(set(run.segments) == {TEMPLATE} for run in runs.values()):
            return replace(self, runs={}, status=CUT_TEXT_STATUS)
        remark = Remark("Truncated", "", f" to {max_tokens:,} tokens; see queries.n_truncated")
        return replace(self, runs=runs, n_truncated=excess, remarks=(*self.remarks, remark))


def query_digest(described: object) -> str:
    """Return the `query_hash` of what a study says of a query. Stored hashes depend on this."""
    text = json.dumps(described, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


class Vocabulary(NamedTuple):
    texts: list[str]
    special_ids: frozenset[int]
    embeddings: Callable[[], Floats]


class QueryEncoder(ABC):
    """The side of a study that an ingest sees."""

    name: ClassVar[str]
    """Experiments record it as their `kind`."""
    readouts: ClassVar[Sequence[str]] = ()
    """Named positions in its runs, besides `last` and `mean`."""
    attention: ClassVar[Attention] = "none"
    """How much attention is stored unless the user says."""
    columns: ClassVar[pa.Schema] = schema("")
    """What it adds to the `queries` table."""
    advice: ClassVar[str] = "Correct the queries."
    """What to do if no query can be run."""

    @abstractmethod
    def encode(self, row: Any, prompter: Prompter, options: IngestOptions) -> EncodedQuery: ...

    def expected_text(self, row: Any, prompter: Prompter) -> str:
        """Return what `encode` will tokenise, if that is cheap to say, for batching."""
        return ""

    def with_defaults(self, options: IngestOptions) -> IngestOptions:
        return replace(options, control=False)

    def coordinates(self, options: IngestOptions) -> tuple[list[str], list[str]]:
        """Return which of its columns always label arrays, and which never do."""
        return [], self.columns.names

    def completer(
        self, vocabulary: Vocabulary, options: IngestOptions
    ) -> Callable[[EncodedQuery], None]:
        """Return a function that fills in what had to wait for the model."""
        return lambda _: None


@dataclass
class Tally:
    """What the queries so far have in all."""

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
        """Return labelled lines on the queries that were skipped or remarked on."""
        return [("Skipped", f"{n:,}: {status}") for status, n in self.skipped.items()] + [
            (label, f"{before}{self._n_remarks[label]:,}{after}")
            for label, before, after in self._remarks.values()
        ]

    def require_runnable(self, advice: str) -> None:
        if self._first_skipped and not self.longest_run:
            query = self._first_skipped
            if query.status in (CUT_READOUT_STATUS, CUT_TEXT_STATUS):
                advice = "Raise --max-tokens."
            raise QuerySetError(
                f"No query can be run: in {query.id!r}, for one, {query.status}. {advice}"
            )
        if not self.n_queries:
            raise QuerySetError("The query set holds no queries. Add a row for each.")

    def repeated_hashes(self) -> set[int]:
        """Return the hashes that several ids have."""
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
    """Yield the encoded queries, a few at a time, and count them in `tally`."""
    window, n_tokens = list[EncodedQuery](), 0
    for row in _tokenised_ahead(islice(rows, options.limit), encoder, prompter):
        window.append(query := encoder.encode(row, prompter, options).truncated(options.max_tokens))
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
    while True:
        batch, texts, n_characters = [], [], 0
        for row in islice(rows, BATCH_ROWS):
            batch.append(row)
            texts.append(encoder.expected_text(row, prompter))
            if (n_characters := n_characters + len(texts[-1])) >= BATCH_CHARACTERS:
                break
        prompter.prepare([text for text in texts if text])
        if not batch:
            return
        yield from batch


def token_limit(source: ModelSource) -> int:
    return min(source.context_length or MAX_RUN_TOKENS, MAX_RUN_TOKENS)


def _require_within_limits(window: list[EncodedQuery], source: ModelSource) -> list[EncodedQuery]:
    limit = token_limit(source)
    if long := [query for query in window if len(query.longest_run) > limit]:
        faults = [f"query {q.id!r} is too long: {len(q.longest_run):,} tokens" for q in long]
        remedy = (
            f"fcdb can give this model at most {limit:,} tokens. Shorten or remove these queries, "
            f"use a shorter --template or --prefix, or pass --max-tokens {limit}."
        )
        raise report_faults("The query set", faults, remedy)
    highest = max((max(run.token_ids) for q in window for run in q.runs.values()), default=0)
    if highest >= source.expected_shape.n_vocab:
        raise ModelError(
            f"The tokenizer gives tokens that {source.name} has no embedding for. "
            "Use the tokenizer that belongs to the model."
        )
    return window
