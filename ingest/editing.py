"""The edits under which an ingest runs its model, which become part of the model's identity."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np
from torch import Tensor

from fcdb.analysis.directions import given_array, is_named_direction
from fcdb.errors import UsageError
from fcdb.ingest.options import IngestOptions
from fcdb.model.anatomy import Anatomy
from fcdb.model.check import choose_runner
from fcdb.model.edit_hooks import with_means
from fcdb.model.edits import MAX_AVERAGED, Edit, depends_on_text, position_mask, single_layer_edits
from fcdb.model.inputs import ModelInput, Read
from fcdb.store.layout import Indices
from fcdb.store.manifest import Shape


def checked_edits(options: IngestOptions, shape: Shape) -> list[Edit]:
    """Return an ingest's edits, one for each layer and with their files read."""
    for edit in options.edits or ():
        if depends_on_text(edit):
            raise UsageError(
                f"The edit {str(edit)!r} chooses tokens by their text, but runs share the states "
                "of their first tokens. For an ingest, give positions from the start, such as 3 or "
                "5:. `intervene` takes any."
            )
        if is_named_direction(edit.value):
            raise UsageError(
                f"An ingest cannot look up {edit.value}. Give the edit its vector, such as "
                "exp.load_probe(NAME).weights, or a .npy file."
            )
    read = (
        e if e.value is None else replace(e, value=given_array(e.value))
        for e in options.edits or ()
    )
    return single_layer_edits(read, shape)


def edits_to_apply(
    options: IngestOptions, queries: Iterable[Sequence[Sequence[int]]], max_length: int
) -> Callable[[Anatomy], list[Edit]]:
    """Return a function that gives a new experiment's edits for its model, with any means.

    `queries` has the token ids of each query's runs, and is read only if a mean is needed. No run
    is longer than `max_length`.
    """

    def for_model(anatomy: Anatomy) -> list[Edit]:
        def texts() -> list[Indices]:
            return [
                np.array(ids, np.int64) for runs in islice(queries, MAX_AVERAGED) for ids in runs
            ]

        def run(inputs: Sequence[ModelInput], reads: Sequence[Read]) -> list[Tensor]:
            longest = max((each.token_ids for each in inputs), key=len)
            return choose_runner(anatomy, longest, options.dtype).runner.run(inputs, reads)

        edits = checked_edits(options, anatomy.shape)
        for edit in (e for e in edits if not position_mask(e.positions, max_length).any()):
            raise UsageError(
                f"The edit {str(edit)!r} selects no token. Give positions below {max_length:,}."
            )
        return with_means(edits, anatomy.description, run, texts, skip_first=not anatomy.is_encoder)

    return for_model
