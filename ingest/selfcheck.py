"""The start-up check that a fast method gives what plain passes give."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product

import numpy as np

from fcdb.errors import NonFiniteError
from fcdb.ingest.capture import Method, capture
from fcdb.ingest.kernels import has_faster_linear
from fcdb.ingest.options import IngestOptions
from fcdb.ingest.packed import DESIGN_FAULTS, can_pack
from fcdb.ingest.planning import place_runs
from fcdb.ingest.recorder import Arriving, Captured
from fcdb.ingest.stretches import Batching, Stretch, stems_of
from fcdb.model.anatomy import Anatomy
from fcdb.model.hardware import is_out_of_memory
from fcdb.model.modifications import find_hooks
from fcdb.model.rounding import MARGIN, rounding_noise
from fcdb.store.layout import ATTENTION, HIDDEN, Extent, Floats
from fcdb.store.same_model import TOLERANCES, state_errors
from fcdb.studies.forced_completion.encoding import EncodedQuery

# Other queries may round worse than those tried, so float32 must pass with this much room.
ROOM = 5
# However badly a model rounds, a larger error could be a wrong mask or position.
MAX_ERROR = TOLERANCES["bfloat16"]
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
    if hooks := find_hooks(anatomy.model):
        # A hook may act on queries that are not tried here, and expects one text at a time.
        return Verdict(PLAIN, batching, f"the model has a {hooks[0]}", last_states)

    @cache
    def rounding() -> Floats:
        with rounding_noise(anatomy.model):
            noisy = capture(anatomy, runs, Extent(), size, PLAIN, batching)()
        return np.asarray(MARGIN * _errors(noisy, plain))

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
        errors = _errors(fast, plain)
        finding = f"sharing the stem differs from plain passes by {errors.max():.0e}"
        if is_rounding(errors, options.dtype, rounding):
            if errors.max() > TOLERANCES[options.dtype]:
                finding += ", which is within this model's own rounding"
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


def is_rounding(errors: Floats, dtype: str, rounding: Callable[[], Floats]) -> bool:
    """Whether each error is tiny, or within the model's own rounding there, which is then measured.

    Going layer by layer keeps the early layers strict in a model whose late ones round badly.
    """
    tolerance = TOLERANCES[dtype] / (ROOM if dtype == "float32" else 1)
    if errors.max() <= tolerance:
        return True
    return bool(errors.max() <= MAX_ERROR and (errors <= rounding().clip(tolerance)).all())


def _errors(got: Captured, expected: Captured) -> Floats:
    """The worst relative error in each layer's states, then the worst in each block's attention."""
    states = state_errors(got[HIDDEN], expected[HIDDEN]).max(1)
    weights = np.abs(got[ATTENTION] - expected[ATTENTION]).max((1, 2), initial=0)
    return np.concatenate([states, weights])
