"""The start-up check that the shared-stem path gives what plain passes give."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fcdb.errors import NonFiniteError
from fcdb.ingest.anatomy import Anatomy
from fcdb.ingest.capture import Batching, Captured, Method, capture
from fcdb.ingest.hardware import is_out_of_memory
from fcdb.ingest.options import IngestOptions
from fcdb.ingest.planning import place_runs
from fcdb.ingest.runs import EncodedQuery
from fcdb.store.layout import ATTENTION, HIDDEN, Extent, Floats

# Rounding alone stays within these, and a wrong mask or position does not.
TOLERANCES = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 8e-2}
# A matrix product this wide rounds as a plain pass's does. That matters where attention scores are
# huge: on a lone token, Pythia-160m's weights move by 1%.
STEADY_WIDTH = 4
_CACHE_FAULTS = (NonFiniteError, AttributeError, IndexError, RuntimeError, TypeError, ValueError)


@dataclass(frozen=True)
class Verdict:
    method: Method
    batching: Batching
    explanation: str
    last_states: Floats
    """A few real states from the last layer, on which to check the lens."""


def extremes(queries: Sequence[EncodedQuery]) -> list[EncodedQuery]:
    """The longest query that can run, and the shortest if that is another."""
    usable = [encoded for encoded in queries if encoded.branchings]
    longest = max(usable, key=lambda encoded: encoded.longest_run)
    shortest = min(usable, key=lambda encoded: len(encoded.branchings[0].stem))
    return [longest] if longest is shortest else [longest, shortest]


def check_shared_stem(
    anatomy: Anatomy, queries: Sequence[EncodedQuery], batching: Batching, options: IngestOptions
) -> Verdict:
    """Try both methods on `queries`, padded into one batch."""
    runs, size = place_runs(queries, Extent(), options.attention)
    plain = capture(anatomy, runs, Extent(), size, "plain", batching)
    last_states = plain[HIDDEN][-1, -4:]
    # Other queries may round worse than these two, so the quicker setting must pass with room.
    quick = replace(batching, faster_linear=True), TOLERANCES[options.dtype] / 5
    steady = replace(batching, min_width=STEADY_WIDTH), TOLERANCES[options.dtype]
    for candidate, allowed in (quick, steady):
        together = replace(candidate, max_padding=batching.max_tokens)
        try:
            shared = capture(anatomy, runs, Extent(), size, "shared-stem", together)
        except _CACHE_FAULTS as fault:
            if is_out_of_memory(fault) and len(queries) > 1:
                # Padding is then untested, so batches get none.
                return check_shared_stem(
                    anatomy, queries[:1], replace(batching, max_padding=0), options
                )
            finding = f"sharing the stem fails in this model ({type(fault).__name__})"
            break
        error = largest_error(shared, plain)
        finding = f"sharing the stem differs from plain passes by {error:.0e}"
        if error <= allowed:
            return Verdict("shared-stem", candidate, finding, last_states)
    return Verdict("plain", batching, finding, last_states)


def largest_error(got: Captured, expected: Captured) -> float:
    """The worst state's error relative to its length, or the worst attention weight's error."""
    lengths = np.linalg.norm(expected[HIDDEN], axis=-1).clip(1e-30)
    states = np.linalg.norm(got[HIDDEN] - expected[HIDDEN], axis=-1) / lengths
    return float(max(states.max(), np.abs(got[ATTENTION] - expected[ATTENTION]).max(initial=0)))
