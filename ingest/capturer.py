"""A model that has passed the start-up check, and computes partitions."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fcdb.errors import NonFiniteError
from fcdb.ingest.costs import blocks_needed, held_bytes
from fcdb.ingest.reads import PartitionReads
from fcdb.model.anatomy import Anatomy
from fcdb.model.check import start_runner
from fcdb.model.device_copies import start_download
from fcdb.model.fingerprint import require_storable
from fcdb.model.precision import non_finite_state
from fcdb.model.trials import Read
from fcdb.store.folder import ExperimentFolder
from fcdb.store.layout import MEAN, VALUE_BYTES, Floats, Indices, Partition
from fcdb.store.selection import offset_columns
from fcdb.store.shards import Chunk
from fcdb.store.sites import ATTENTION, Capture
from fcdb.terminal import Reporter

# A pass works on about this many vectors of the residual stream's width for each token.
WORKING_VECTORS = 20

# It waits until the values are on the host, and raises if one is not finite.
PendingArrays = Callable[[], dict[Capture, Chunk]]


class Capturer:
    def __init__(
        self,
        anatomy: Anatomy,
        longest_run: Indices,
        captures: Sequence[Capture],
        dtype: str,
        reporter: Reporter,
    ) -> None:
        require_storable(anatomy, longest_run.tolist(), dtype)
        self.runner = start_runner(anatomy, longest_run, dtype, reporter, blocks_needed(captures))
        self._reporter, self._results_on_host = reporter, anatomy.device.type == "cpu"

    @property
    def record(self) -> dict[str, Any]:
        """What a commit says of how it was computed."""
        return {"method": self.runner.name, "device": self.runner.anatomy.device.type}

    def compute(self, folder: ExperimentFolder, partition: Partition) -> PendingArrays:
        """Queue a partition's passes and its download. This does not wait for a GPU."""
        manifest = folder.manifest
        lists = ["token_ids", *(["segments"] if MEAN in manifest.row_readouts else [])]
        runs = folder.runs([partition.number], [*offset_columns(manifest), *lists])
        wanted = PartitionReads(manifest, partition, runs)
        captures = [c for c in manifest.captures if manifest.find(c.site, c.axis)]
        reads, trials = [wanted.read(c) for c in captures], wanted.trials()

        def start() -> Callable[[], list[NDArray[Any]]]:
            placed = [replace(read, on_host=self._results_on_host) for read in reads]
            computed = self.runner.run(trials, placed)
            values = [array.to(getattr(torch, manifest.settings.store_dtype)) for array in computed]
            sums = [_sums(*arrays) for arrays in zip(reads, computed, values, strict=True)]
            return start_download([*values, *sums])

        make_room = partial(self._move_results_to_host, captures, partition)
        wait = self.runner.budget.retrying(start, make_room)

        def arrive() -> dict[Capture, Chunk]:
            arrays = wait()
            for read, of_read in zip(reads, arrays[len(reads) :], strict=True):
                _require_finite(read, of_read, runs["query_id"])
            return dict(zip(captures, arrays, strict=False))

        return arrive

    def _move_results_to_host(self, captures: Sequence[Capture], partition: Partition) -> bool:
        """Collect results on the host from now on, if that frees more than a smaller pass would."""
        n_tokens = min(self.runner.budget.n_tokens - 1, partition.size.token)
        of_pass = n_tokens * WORKING_VECTORS * self.runner.anatomy.shape.n_units * VALUE_BYTES
        if self._results_on_host or held_bytes(captures, partition.size) < of_pass:
            return False
        self._results_on_host = True
        self._reporter.say("Out of memory: results are now collected on the host.")
        return True


def _sums(read: Read, computed: Tensor, stored: Tensor) -> Tensor:
    """Return (as computed or as stored, layer, entry). A sum is finite only if its terms are."""
    dim = 1 if read.site == ATTENTION else 2
    first = computed.sum(dim)
    return torch.stack([first, first if stored is computed else stored.sum(dim, dtype=first.dtype)])


def _require_finite(read: Read, sums: Floats, query_ids: Any) -> None:
    if not len(faults := np.argwhere(~np.isfinite(sums))):
        return
    overflows_in_store, layer, entry = faults[0]
    if read.site == ATTENTION:
        entry = np.searchsorted(np.cumsum(read.positions + 1), entry, "right")
    elif read.rows is not None:
        entry = np.argmax(read.rows == entry)
    whose = f" for query {query_ids[int(read.trials[entry])].as_py()!r}"
    if not overflows_in_store:
        raise non_finite_state(read.layers[layer], whose)
    raise NonFiniteError(
        f"Layer {read.layers[layer]} has a value of {read.site}{whose} that overflows float16, "
        "whose largest is 65,504. Leave out --store-dtype, and use a new --name or remove this "
        "experiment."
    )
