"""Compute the activations of each partition, with a model that has passed its checks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from torch import Tensor

from fcdb.errors import NonFiniteError
from fcdb.ingest.costs import blocks_needed, held_bytes
from fcdb.ingest.int8 import judge_partition, quantise
from fcdb.ingest.predicting import Predictor
from fcdb.model.anatomy import Anatomy
from fcdb.model.check import start_runner
from fcdb.model.fingerprint import require_storable
from fcdb.model.hardware import start_download, upload
from fcdb.model.inputs import ModelInput, Read, StartingStates
from fcdb.model.modifications import find_hooks
from fcdb.model.precision import non_finite_state
from fcdb.store.folder import ExperimentFolder
from fcdb.store.layout import (
    FIRST,
    LAST,
    MEAN,
    VALUE_BYTES,
    Floats,
    Indices,
    Partition,
    mean_positions,
    ranges,
)
from fcdb.store.manifest import Manifest
from fcdb.store.plan import attention_readouts, offset_columns
from fcdb.store.shards import Chunk
from fcdb.store.sites import ATTENTION, Capture
from fcdb.store.token_scan import token_capture
from fcdb.terminal import Reporter

# A pass works on about this many vectors of the residual stream's width for each token.
WORKING_VECTORS = 20

# Waits until a partition's values are on the host. Returns them, and any fields that its commit
# should record about them. Raises if any is not finite, or if int8 has changed them too much.
PendingArrays = Callable[[], tuple[dict[Capture, Chunk], dict[str, Any]]]

# For each token to read: its run, its position, and its result row if any row is a mean.
Entries = tuple[Indices, Indices, Indices | None]


class Capturer:
    """Checks a model, chooses its runner and computes the activations of partitions."""

    def __init__(
        self,
        anatomy: Anatomy,
        longest_run: Indices,
        captures: Sequence[Capture],
        dtype: str,
        reporter: Reporter,
        *,
        every_block: bool = False,
    ) -> None:
        require_storable(anatomy, longest_run.tolist(), dtype)
        n_blocks = anatomy.shape.n_layers if every_block else blocks_needed(captures)
        self.runner = start_runner(anatomy, longest_run, dtype, reporter, n_blocks)
        # A user's hook might return another type for some texts.
        self._bfloat16_sites = frozenset() if find_hooks(anatomy.model) else anatomy.bfloat16_sites
        self._reporter, self._results_on_host = reporter, anatomy.device.type == "cpu"
        self.first_block = 0
        """If not 0, the block that starts from the stored residual stream, skipping the others."""

    @property
    def record(self) -> dict[str, Any]:
        """The runner's name (`method`) and the type of `device`, which each commit records."""
        return {"method": self.runner.name, "device": self.runner.anatomy.device.type}

    def compute(
        self,
        folder: ExperimentFolder,
        partition: Partition,
        captures: Sequence[Capture] = (),
        predictor: Predictor | None = None,
        run: Callable[[Sequence[ModelInput], Sequence[Read]], list[Tensor]] | None = None,
    ) -> PendingArrays:
        """Start running the model on a partition's runs, and return a function that awaits them.

        That function returns the arrays to store, by capture, and fields for the commit. `captures`
        defaults to the experiment's arrays. With a `predictor`, the function also stores the
        partition's predictions, so that no commit lacks them. `run` stands in for the runner, if
        the values are known already.
        """
        manifest = folder.manifest
        lists = ["token_ids", *(["segments"] if MEAN in manifest.row_readouts else [])]
        runs = folder.runs([partition.number], [*offset_columns(manifest), *lists])
        wanted = PartitionReads(manifest, partition, runs)
        captures = captures or [c for c in manifest.captures if manifest.find(c.site, c.axis)]
        dtypes, inputs = [manifest.dtype_of(capture) for capture in captures], wanted.inputs()
        reads = list(map(self._narrowed, map(wanted.read, captures), dtypes))
        quantised = [read for read, dtype in zip(reads, dtypes, strict=True) if dtype == "int8"]

        origin = self._starting_states(folder, wanted) if self.first_block else None
        request = predictor.request(partition) if predictor else None

        def start() -> tuple[Callable[[], list[NDArray[Any]]], Callable[[], None] | None]:
            all_reads = reads + request.reads if request else reads
            placed = [replace(read, on_host=self._results_on_host) for read in all_reads]
            computed = (run or partial(self.runner.run, start=origin))(inputs, placed)
            computed, last_states = computed[: len(reads)], computed[len(reads) :]
            store_predictions = request.start(last_states) if request else None
            values, sums, errors = [], [], []
            for read, dtype, array in zip(reads, dtypes, computed, strict=True):
                if dtype == "int8":
                    stored, of_rows = quantise(array, read, folder.calibration())
                    errors.append(of_rows)
                elif array.dtype == torch.bfloat16:
                    stored = array.view(torch.uint16)
                else:
                    stored = array.to(getattr(torch, dtype))
                values.append(stored)
                sums.append(_sums(read, array, stored))
            return start_download([*values, *sums, *errors]), store_predictions

        make_room = partial(self._move_results_to_host, captures, partition)
        wait, store_predictions = self.runner.budget.retrying(start, make_room)

        def arrive() -> tuple[dict[Capture, Chunk], dict[str, Any]]:
            arrays, n = wait(), len(reads)
            for read, sums in zip(reads, arrays[n : 2 * n], strict=True):
                _require_finite(read, sums, runs["query_id"])
            errors = judge_partition(partition.number, quantised, arrays[2 * n :])
            if store_predictions:
                store_predictions()
            return dict(zip(captures, arrays, strict=False)), {"errors": errors} if errors else {}

        return arrive

    def _starting_states(
        self, folder: ExperimentFolder, wanted: "PartitionReads"
    ) -> StartingStates:
        places, rows = np.unique(wanted.token_places(), return_inverse=True)
        resid = token_capture(folder.manifest, "resid")
        [states] = folder.activations().take(resid, places, [self.first_block])
        ends = np.cumsum(wanted.runs["n_tokens"].to_numpy())
        on_device = upload(states, self.runner.anatomy.device)
        return StartingStates(self.first_block, on_device, np.split(rows, ends[:-1]))

    def _narrowed(self, read: Read, store_dtype: str) -> Read:
        """Return `read` in bfloat16 if that is exact, since shards compress faster from it."""
        is_exact = read.site in self._bfloat16_sites and read.rows is None
        return (
            replace(read, dtype=torch.bfloat16) if is_exact and store_dtype == "float32" else read
        )

    def _move_results_to_host(self, captures: Sequence[Capture], partition: Partition) -> bool:
        """After running out of device memory, switch to collecting results in host memory.

        Return whether the switch was made. It is not made if results are on the host already, or if
        the partition's results are smaller than the working memory of a forward pass.
        """
        n_tokens = min(self.runner.budget.n_tokens - 1, partition.size.token)
        of_pass = n_tokens * WORKING_VECTORS * self.runner.anatomy.shape.n_units * VALUE_BYTES
        if self._results_on_host or held_bytes(captures, partition.size) < of_pass:
            return False
        self._results_on_host = True
        self._reporter.say("Out of memory: results are now collected on the host.")
        return True


def _sums(read: Read, computed: Tensor, stored: Tensor) -> Tensor:
    """Sum the values before and after the cast for storage, as (2, layer, entry).

    Each sum is over an entry's units, or over its heads for attention weights. A sum is finite only
    if all its terms are, so this is a cheap test for NaN and overflow.
    """
    dim = 1 if read.site == ATTENTION else 2
    first = computed.sum(dim).float()
    can_overflow = stored.dtype == torch.float16
    return torch.stack([first, stored.sum(dim, dtype=first.dtype) if can_overflow else first])


def _require_finite(read: Read, sums: Floats, query_ids: Any) -> None:
    faults = np.argwhere(~np.isfinite(sums))
    if not len(faults):
        return
    overflows_in_store, layer, entry = faults[0]
    if read.site == ATTENTION:
        entry = np.searchsorted(np.cumsum(read.positions + 1), entry, "right")
    elif read.rows is not None:
        entry = np.argmax(read.rows == entry)
    whose = f" for query {query_ids[int(read.inputs[entry])].as_py()!r}"
    if not overflows_in_store:
        raise non_finite_state(read.layers[layer], whose)
    raise NonFiniteError(
        f"Layer {read.layers[layer]} has a value of {read.site}{whose} that overflows float16, "
        "whose largest is 65,504. Leave out `--store-dtype`, and use a new `--name` or remove this "
        "experiment."
    )


@dataclass(frozen=True)
class PartitionReads:
    """A builder of the model inputs and the reads that compute one partition's activations.

    The reads return their values in the order in which they are stored.
    """

    manifest: Manifest
    partition: Partition
    runs: pa.Table
    """The partition's rows of `runs`, with `token_ids` and `segments`."""

    def inputs(self) -> list[ModelInput]:
        token_ids = self._flat("token_ids")
        stops = np.cumsum(self._column("n_tokens")).tolist()
        return [ModelInput(token_ids[start:stop]) for start, stop in pairwise([0, *stops])]

    def token_places(self) -> Indices:
        """Return the offset on the token axis of every token of the runs, end to end."""
        return ranges(self._flat("path_starts"), self._flat("path_lengths"))

    def read(self, capture: Capture) -> Read:
        if capture.axis == "row":
            entries = self._rows
        elif capture.axis == "token" or self.manifest.settings.attention == "all":
            entries = self._own_tokens
        else:
            entries = self._attention_rows
        return Read(capture.site, capture.layers, *entries)

    @cached_property
    def _own_tokens(self) -> Entries:
        """The run and position of each token that the partition stores, without repeats."""
        starts, lengths = self._flat("path_starts"), self._flat("path_lengths")
        owners = pc.list_parent_indices(self.runs["path_starts"].combine_chunks()).to_numpy()
        n_tokens = self._column("n_tokens")
        firsts = np.cumsum(lengths) - lengths - (np.cumsum(n_tokens) - n_tokens)[owners]
        own = np.flatnonzero((starts >= self.partition.start.token) & (lengths > 0))
        own = own[np.unique(starts[own], return_index=True)[1]]
        return np.repeat(owners[own], lengths[own]), ranges(firsts[own], lengths[own]), None

    @cached_property
    def _rows(self) -> Entries:
        names = self.manifest.row_readouts
        inputs, positions, rows = self._at([name for name in names if name != MEAN], "row")
        if MEAN not in names:
            return inputs, positions, None
        averaged = partial(mean_positions, skip_first=self.manifest.skips_first())
        covered = [averaged(segments) for segments in self.runs["segments"].to_pylist()]
        owners = np.repeat(np.arange(len(covered)), [len(some) for some in covered])
        rows = np.concatenate([rows, self._column("mean_row")[owners]]) - self.partition.start.row
        return np.concatenate([inputs, owners]), np.concatenate([positions, *covered]), rows

    @cached_property
    def _attention_rows(self) -> Entries:
        inputs, positions, _ = self._at(attention_readouts(self.manifest.readouts), "pair_start")
        return inputs, positions, None

    def _at(self, readouts: list[str], suffix: str) -> tuple[Indices, Indices, Indices]:
        """Return the run number, position and storage offset of each distinct readout, by offset.

        The offsets come from the columns `{readout}_{suffix}` of `runs`. Absent readouts are
        omitted.
        """
        last, none = self._column("n_tokens") - 1, np.empty(0, np.int64)
        at = {FIRST: 0 * last, LAST: last}
        at |= {name: self._column(f"{name}_position") for name in self.manifest.readouts}
        positions = np.concatenate([none, *(at[name] for name in readouts)])
        places = np.concatenate([none, *(self._column(f"{name}_{suffix}") for name in readouts)])
        places, firsts = np.unique(places, return_index=True)
        firsts = firsts[places >= 0]
        return firsts % len(last), positions[firsts], places[places >= 0]

    def _column(self, name: str) -> Indices:
        return np.asarray(self.runs[name], np.int64)

    def _flat(self, name: str) -> Indices:
        return np.asarray(pc.list_flatten(self.runs[name]), np.int64)
