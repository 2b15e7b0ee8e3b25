"""The start-up check that a fast method gives what plain passes give."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import numpy as np

from fcdb.errors import NonFiniteError
from fcdb.ingest.anatomy import Anatomy
from fcdb.ingest.capture import Method, capture
from fcdb.ingest.hardware import is_out_of_memory
from fcdb.ingest.kernels import has_faster_linear
from fcdb.ingest.options import IngestOptions
from fcdb.ingest.packed import DESIGN_FAULTS, can_pack
from fcdb.ingest.planning import place_runs
from fcdb.ingest.recorder import Arriving, Captured
from fcdb.ingest.runs import EncodedQuery
from fcdb.ingest.stretches import Batching, Stretch, stems_of
from fcdb.store.layout import ATTENTION, HIDDEN, Extent, Floats

# Rounding alone stays within these, and a wrong mask or position does not.
TOLERANCES = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 8e-2}
ROOM = 5
PLAIN = Method("plain")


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


def choose_method(
    anatomy: Anatomy, queries: Sequence[EncodedQuery], batching: Batching, options: IngestOptions
) -> Verdict:
    """The fastest method that matches plain passes on `queries`, taken together in one batch."""
    runs, size = place_runs(queries, Extent(), options.attention)
    plain = capture(anatomy, runs, Extent(), size, PLAIN, batching)()
    last_states = plain[HIDDEN][-1, -4:].copy()
    unlimited = len(queries) * size.token
    together = replace(batching, max_tokens=unlimited, max_padding=unlimited)
    for method in _fast_methods(anatomy):
        try:
            fast, tried = _within_memory(
                partial(capture, anatomy, runs, Extent(), size, method), together
            )
        except (NonFiniteError, *DESIGN_FAULTS) as fault:
            finding = f"sharing the stem fails in this model ({type(fault).__name__})"
            continue
        error = largest_error(fast, plain)
        finding = f"sharing the stem differs from plain passes by {error:.0e}"
        # Other queries may round worse than these, so a method must pass with room, unless it
        # rounds as plain passes do. In half precision, all round alike, and too much for that.
        needs_room = options.dtype == "float32" and method != Method("shared-stem")
        if error <= TOLERANCES[options.dtype] / (ROOM if needs_room else 1):
            if not _pads(tried, stems_of(runs, Extent())):  # What is untested is not used.
                batching = replace(batching, max_padding=0)
            return Verdict(method, batching, finding, last_states)
    return Verdict(PLAIN, batching, finding, last_states)


def _within_memory(
    run: Callable[[Batching], Arriving], together: Batching
) -> tuple[Captured, Batching]:
    try:
        return run(together)(), together
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
    # Only now is the failed pass's memory free.
    apart = replace(together, max_tokens=1)
    return run(apart)(), apart


def _pads(batching: Batching, stems: list[Stretch]) -> bool:
    """Whether the longest stem shares its batch with a shorter one."""
    return len({len(stems[place]) for place in next(batching.padded(stems))}) > 1


def _fast_methods(anatomy: Anatomy) -> list[Method]:
    names = ["packed", "shared-stem"] if can_pack(anatomy) else ["shared-stem"]
    kernels = [True, False] if has_faster_linear(anatomy.model) else [False]
    return [Method(*choice) for choice in product(names, kernels)]


def largest_error(got: Captured, expected: Captured) -> float:
    """The worst state's error relative to its length, or the worst attention weight's error."""
    lengths = np.linalg.norm(expected[HIDDEN], axis=-1).clip(1e-30)
    states = np.linalg.norm(got[HIDDEN] - expected[HIDDEN], axis=-1) / lengths
    return float(max(states.max(), np.abs(got[ATTENTION] - expected[ATTENTION]).max(initial=0)))
