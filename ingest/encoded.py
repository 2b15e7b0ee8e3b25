"""Queries as tokens, and what an ingest needs of a study in order to get them."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import pyarrow as pa

from fcdb.ingest.options import Attention, IngestOptions
from fcdb.model.prompting import Prompter
from fcdb.store.layout import TEMPLATE, Floats
from fcdb.store.parquet import OK, schema

CUT_READOUT_STATUS = "max_tokens would cut off one of its readouts"
CUT_TEXT_STATUS = "max_tokens would leave only the template"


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
