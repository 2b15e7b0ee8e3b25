"""Tokenised queries, and the interface through which a study produces them."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import pyarrow as pa

from fcdb.ingest.options import Attention, IngestOptions
from fcdb.model.prompting import Prompter
from fcdb.store.layout import SPECIAL, TEMPLATE, Floats
from fcdb.store.parquet import OK, schema

CUT_READOUT_STATUS = "max_tokens would cut off one of its readouts"
CUT_TEXT_STATUS = "max_tokens would leave only the template"


@dataclass(slots=True)
class EncodedRun:
    """The token ids of one run, with each token's segment and span, and the readouts' positions."""

    token_ids: list[int]
    segments: list[str]
    """For each token, the part of the text that it is in, such as `template` or `answer`."""
    spans: list[str | None]
    n_stem: int
    """The number of leading tokens that may be shared with other runs."""
    readouts: dict[str, int] = field(default_factory=dict)
    """The positions of the study's readouts."""
    is_provisional: bool = False
    """Whether the tokens after the stem are placeholders until the model is loaded."""
    columns: dict[str, list[Any]] = field(default_factory=dict)
    """The tokens' character offsets and labels, by their names in `tokens`."""
    texts: list[str] | None = None
    """The tokens' texts, if there is no vocabulary to look them up in."""
    cells: dict[str, Any] | None = None
    """The run's own labels, by their names in `runs`."""

    @property
    def known_ids(self) -> list[int]:
        """The token ids, without any placeholders."""
        return self.token_ids[: self.n_stem] if self.is_provisional else self.token_ids

    def cut(self, length: int) -> "EncodedRun":
        """Return the run truncated to `length` tokens."""
        lists = (self.token_ids[:length], self.segments[:length], self.spans[:length])
        columns = {name: cells[:length] for name, cells in self.columns.items()}
        n_stem = min(self.n_stem, length)
        return EncodedRun(*lists, n_stem, self.readouts, self.is_provisional, columns=columns)

    def enclosed(self, before: list[int], after: list[int]) -> "EncodedRun":
        """Return the run as an encoder reads it: between special tokens, and with no shared stem.

        A text that begins or ends with those tokens already does not get them again.
        """
        before = [] if self.token_ids[: len(before)] == before else before
        after = [] if self.token_ids[len(self.token_ids) - len(after) :] == after else after

        def around(cells: list[Any], filler: Any) -> list[Any]:
            return [filler] * len(before) + cells + [filler] * len(after)

        return replace(
            self,
            token_ids=before + self.token_ids + after,
            segments=around(self.segments, SPECIAL),
            spans=around(self.spans, None),
            n_stem=0,
            readouts={name: at + len(before) for name, at in self.readouts.items()},
            columns={name: around(cells, None) for name, cells in self.columns.items()},
        )

    def followed_by(self, other: "EncodedRun", first: int = 0) -> "EncodedRun":
        """Return the run with the tokens of `other` added, from its position `first` on."""
        gap = [None] * len(other.token_ids)
        return replace(
            self,
            token_ids=self.token_ids + other.token_ids[first:],
            segments=self.segments + other.segments[first:],
            spans=self.spans + other.spans[first:],
            columns={n: own + other.columns.get(n, gap)[first:] for n, own in self.columns.items()},
        )


class Remark(NamedTuple):
    """A note about a query, for the printed plan, which counts the queries that have it.

    The plan's line is headed `label`, and its text is `before`, the count, and then `after`.
    """

    label: str
    before: str
    after: str


class StoredPrompt(NamedTuple):
    """Where a stored query's prompt is, so that further runs of the query can share it."""

    partition: int
    path: list[tuple[int, int, int]]
    """The start, length and pair start of each of the prompt's segments."""


@dataclass(slots=True)
class EncodedQuery:
    """A tokenised query: its id, the tokens of each of its runs, and its row of `queries`."""

    id: str
    runs: dict[str, EncodedRun]
    """The runs by name. It is empty unless the status is `ok`."""
    digest: str
    """A hash of the query and its tokens, used to detect changes when resuming."""
    cells: dict[str, Any]
    """The values of the study's columns that define the query."""
    columns: dict[str, Any]
    """The user's own columns."""
    status: str = OK
    derived: dict[str, Any] = field(default_factory=dict)
    """The values of the study's other columns, which are not compared when resuming."""
    remarks: tuple[Remark, ...] = ()
    has_whole_digest: bool = True
    n_truncated: int = 0
    answers: Sequence[str] = ()
    """The accepted answers, by which generated responses are graded."""
    stored: StoredPrompt | None = None
    """Set if the experiment has this query already, and `runs` are to be added to it."""

    @property
    def prompt(self) -> list[int]:
        """The token ids that its first run may share with others."""
        return next((run.token_ids[: run.n_stem] for run in self.runs.values()), [])

    @property
    def longest_run(self) -> list[int]:
        return max((run.token_ids for run in self.runs.values()), key=len, default=[])

    def enclosed(self, before: list[int], after: list[int], limit: int | None) -> "EncodedQuery":
        """Return the query for an encoder, cut to `limit` tokens with the special ones."""
        query = self.truncated(limit and max(limit - len(before) - len(after), 0))
        if query.n_truncated:
            query.remarks = (*self.remarks, _truncation(limit or 0))
        return replace(
            query, runs={n: run.enclosed(before, after) for n, run in query.runs.items()}
        )

    def truncated(self, max_tokens: int | None) -> "EncodedQuery":
        """Return the query with each run cut to its first `max_tokens` tokens.

        If that would cut off a readout, or leave a run only template tokens, the result has no runs
        and a status that says why.
        """
        if max_tokens is None or (excess := len(self.longest_run) - max_tokens) <= 0:
            return self
        if any(at >= max_tokens for run in self.runs.values() for at in run.readouts.values()):
            return replace(self, runs={}, status=CUT_READOUT_STATUS)
        runs = {name: run.cut(max_tokens) for name, run in self.runs.items()}
        if any(set(run.segments) <= {TEMPLATE} for run in runs.values()):
            return replace(self, runs={}, status=CUT_TEXT_STATUS)
        remarks = (*self.remarks, _truncation(max_tokens))
        return replace(self, runs=runs, n_truncated=excess, remarks=remarks)


def _truncation(max_tokens: int) -> Remark:
    return Remark("Truncated", "", f" to {max_tokens:,} tokens; see queries.n_truncated")


def query_digest(described: object) -> str:
    """Return the `query_hash` of a study's description of a query. Its format must not change."""
    text = json.dumps(described, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


class Vocabulary(NamedTuple):
    """A model's token texts and special ids, and a function that returns its embeddings."""

    texts: list[str]
    special_ids: frozenset[int]
    embeddings: Callable[[], Floats]


class QueryEncoder(ABC):
    """The base class through which an ingest asks a study to tokenise each row of a query set."""

    name: ClassVar[str]
    """The study's name, which experiments record as their `kind`."""
    readouts: ClassVar[Sequence[str]] = ()
    """The named positions in the study's runs, besides `last` and `mean`."""
    attention: ClassVar[Attention] = "none"
    """The default of the `attention` option."""
    columns: ClassVar[pa.Schema] = schema("")
    """The columns that the study adds to the `queries` table."""
    advice: ClassVar[str] = "Correct the queries."
    """The remedy to suggest if no query can be run."""
    can_gain_runs: ClassVar[bool] = False
    """Whether every run of a query continues one prompt, and a later call may add more."""
    needs_causal_model: ClassVar[bool] = False
    """Whether the study is about next tokens, so that a text encoder cannot run it."""

    @property
    def run_columns(self) -> Sequence[pa.Field]:
        """The columns of the runs' `cells`."""
        return ()

    @abstractmethod
    def encode(self, row: Any, prompter: Prompter, options: IngestOptions) -> EncodedQuery: ...

    def expected_text(self, row: Any, prompter: Prompter) -> str:
        """Return the text that `encode` will tokenise, so it can be batched, or "" if unknown."""
        return ""

    def with_defaults(self, options: IngestOptions) -> IngestOptions:
        """Return the options adjusted for this study. By default, `control` is turned off."""
        return replace(options, control=False)

    def coordinates(self, options: IngestOptions) -> tuple[list[str], list[str]]:
        """Return two lists of names of the study's columns of `queries`.

        The first are always attached to labelled arrays as coordinates. The second are only in SQL.
        """
        return [], self.columns.names

    def completer(
        self, vocabulary: Vocabulary, options: IngestOptions
    ) -> Callable[[EncodedQuery], None]:
        """Return a function that fills in a query's provisional tokens once the model is loaded."""
        return lambda _: None
