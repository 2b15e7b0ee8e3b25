"""A model that has passed the start-up check, and computes partitions."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fcdb.errors import NonFiniteError
from fcdb.ingest.costs import blocks_needed
from fcdb.ingest.reads import PartitionReads
from fcdb.model.anatomy import Anatomy
from fcdb.model.check import choose_runner
from fcdb.model.device_copies import start_download
from fcdb.model.fingerprint import require_storable
from fcdb.model.precision import non_finite_state
from fcdb.model.trials import Read
from fcdb.store.captures import ATTENTION, Capture
from fcdb.store.folder import ExperimentFolder
from fcdb.store.layout import MEAN, Floats, Indices, Partition
from fcdb.store.selection import offset_columns
from fcdb.store.shards import Chunk
from fcdb.terminal import Reporter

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
        self.runner, why = choose_runner(anatomy, longest_run, dtype, blocks_needed(captures))
        self._reporter = reporter
        reporter.say(f"{'Runner':<13} {self.runner.name}: {why}")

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
        reads, max_tokens = [wanted.read(c) for c in captures], self.runner.max_tokens
        computed = self.runner.run(wanted.trials(), reads)
        if self.runner.max_tokens < max_tokens:
            self._reporter.say(f"Out of memory: passes now take {self.runner.max_tokens:,} tokens.")
        values = [array.to(getattr(torch, manifest.settings.store_dtype)) for array in computed]
        sums = [_sums(*arrays) for arrays in zip(reads, computed, values, strict=True)]
        wait = start_download([*values, *sums])

        def arrive() -> dict[Capture, Chunk]:
            arrays = wait()
            for read, of_read in zip(reads, arrays[len(reads) :], strict=True):
                _require_finite(read, of_read, runs["query_id"])
            return dict(zip(captures, arrays, strict=False))

        return arrive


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
