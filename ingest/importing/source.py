"""What every reader of imported activations produces: one example for each query."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
from numpy.typing import NDArray

from fcdb.ingest.encoded import EncodedRun
from fcdb.store.layout import UNKNOWN_TOKEN

# The name that a plain text's run has too, so that the two kinds of experiment can be compared.
RUN = "text"
SEGMENT = "prompt"


@dataclass(slots=True)
class Example:
    """One query's activations, with its runs and whatever labels came with them."""

    values: NDArray[Any]
    """(layer, token, unit), with the runs end to end. uint16 holds the bits of bfloat16."""
    runs: dict[str, EncodedRun]
    id: str | None = None
    columns: dict[str, Any] = field(default_factory=dict)
    has_gaps: bool = False
    """Whether some of its runs' tokens are missing, as in an export of selected tokens."""


@dataclass(frozen=True)
class Source:
    """Activations to import, as a stream of examples that can be read once."""

    kind: str
    """One of "arrays", "npy", "safetensors", "vllm" and "export"."""
    examples: Iterator[Example]
    layers: list[int]
    """The number of each layer, in the order in which the examples have them."""
    has_token_axis: bool
    """Whether a run has a vector for each token, and not one in all."""
    description: str
    """How the source is being read, for the user."""
    n_queries: int | None = None
    exported: dict[str, Any] | None = None
    """An export's record of its origin."""
    run_columns: Sequence[pa.Field] = ()
    """The columns that the runs' `cells` fill."""


def new_run(n_tokens: int, token_ids: list[int] | None = None) -> EncodedRun:
    """Return a run whose tokens have no texts, and no ids unless they are given.

    It has no stem, and so shares no prefix, since equal tokens need not mean equal states.
    """
    ids = token_ids or [UNKNOWN_TOKEN] * n_tokens
    return EncodedRun(ids, [SEGMENT] * n_tokens, [None] * n_tokens, 0, texts=[""] * n_tokens)
