"""The start-up check that the shared-stem path gives what plain passes give."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fcdb.errors import NonFiniteError
from fcdb.ingest.anatomy import Anatomy
from fcdb.ingest.capture import Batching, Captured, Method, capture
from fcdb.ingest.planning import place_runs
from fcdb.ingest.runs import EncodedQuery
from fcdb.store.layout import ATTENTION, HIDDEN, Extent, Floats

# Rounding alone stays within these, and a wrong mask or position does not.
TOLERANCES = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 8e-2}


@dataclass(frozen=True)
class Verdict:
    method: Method
    explanation: str
    last_states: Floats
    """A few real states from the last layer, on which to check the lens."""


def check_shared_stem(
    anatomy: Anatomy, queries: Sequence[EncodedQuery], batching: Batching, dtype: str
) -> Verdict:
    """Try both methods on the longest and the shortest query, padded into one batch."""
    longest = max(queries, key=lambda encoded: encoded.longest_run)
    shortest = min(queries, key=lambda encoded: len(encoded.branchings[0].stem))
    runs, size = place_runs([longest] if longest is shortest else [longest, shortest], Extent())
    plain = capture(anatomy, runs, Extent(), size, "plain", batching)
    last_states = plain[HIDDEN][-1, -4:]
    together = replace(batching, max_padding=batching.max_tokens)
    try:
        shared = capture(anatomy, runs, Extent(), size, "shared-stem", together)
    except (NonFiniteError, AttributeError, IndexError, RuntimeError, TypeError, ValueError) as e:
        return Verdict("plain", f"sharing the stem fails here ({type(e).__name__})", last_states)
    error = largest_error(shared, plain)
    method: Method = "shared-stem" if error <= TOLERANCES[dtype] else "plain"
    return Verdict(
        method, f"sharing the stem differs from plain passes by {error:.0e}", last_states
    )


def largest_error(got: Captured, expected: Captured) -> float:
    """The worst state's error relative to its length, or the worst attention weight's error."""
    lengths = np.linalg.norm(expected[HIDDEN], axis=-1).clip(1e-30)
    states = np.linalg.norm(got[HIDDEN] - expected[HIDDEN], axis=-1) / lengths
    return float(max(states.max(), np.abs(got[ATTENTION] - expected[ATTENTION]).max()))
