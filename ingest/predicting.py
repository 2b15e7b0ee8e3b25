"""Fill the table `predictions` during an ingest, from last states that need not be stored."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from fcdb.analysis.predictions import files
from fcdb.analysis.predictions.distributions import (
    Records,
    as_records,
    predict,
    prediction_type,
    summarise,
    tile_tokens,
)
from fcdb.analysis.predictions.tables import PREDICTIONS, TOP_K
from fcdb.analysis.predictions.tokens import RunTokens
from fcdb.ingest.costs import lens_bytes
from fcdb.model.device_lens import DeviceLens
from fcdb.model.hardware import start_download, upload
from fcdb.model.inputs import ModelInput, Read
from fcdb.model.precision import non_finite_state
from fcdb.model.runner import Runner
from fcdb.model.source import ModelSource
from fcdb.store.folder import ExperimentFolder
from fcdb.store.layout import VALUE_BYTES, Indices, Partition
from fcdb.store.lens import load_lens
from fcdb.store.materialize import finish_commit, move_saved_table


def unpredicted(folder: ExperimentFolder) -> list[Partition]:
    """Return the partitions that have been written, but lack predictions."""
    if not folder.exists():
        return []
    planned = folder.partitions()
    return [planned[number] for number in files.missing_partitions(folder, folder.written())]


def prediction_bytes(source: ModelSource, n_tokens: int) -> int:
    """Return the memory that predictions add to the pass over a partition of `n_tokens` tokens."""
    shape = source.expected_shape
    n_logits = min(tile_tokens(shape.n_vocab), n_tokens) * shape.n_vocab
    return lens_bytes(source) + VALUE_BYTES * (n_logits + n_tokens * shape.n_units)


class Request(NamedTuple):
    """What the predictions of one partition's `tokens` add to its forward pass."""

    tokens: RunTokens
    reads: list[Read]
    """The read of the last state before each token, or none if every run has only one token."""
    start: Callable[[list[Tensor]], Callable[[], None]]
    """Takes the values of `reads` and starts computing. It returns a function, which any thread may
    call, that waits for the predictions and stores them."""


class Predictor:
    """Computes and stores the predictions of the partitions that lack them.

    Create it while the experiment is locked. `lens` is the experiment's, if it is on the device.
    """

    def __init__(
        self, folder: ExperimentFolder, runner: Runner, lens: DeviceLens | None = None
    ) -> None:
        finish_commit(folder)
        move_saved_table(folder, PREDICTIONS.name)  # The writers' threads must not race to do it.
        planned = [partition.number for partition in folder.partitions()]
        self._missing = set(files.missing_partitions(folder, planned))
        self._folder, self._runner = folder, runner
        self._device_lens = lens or DeviceLens(load_lens(folder.lens_folder), runner.anatomy.device)
        self._top_k, self._lens = files.top_k_to_store(folder, TOP_K), self._device_lens.lens
        self._vocabulary = pa.array(self._lens.vocabulary, pa.string())

    def request(self, partition: Partition) -> Request | None:
        """Return what to add to a partition's pass, or None if its predictions are stored."""
        if partition.number not in self._missing:
            return None
        folder, tokens = self._folder, RunTokens.of(self._folder, partition.number)
        distinct, sources = tokens.distinct(tokens.rows)
        owners, layer = tokens.owners[distinct], folder.manifest.shape.n_layers

        def store(wait: Callable[[], Records]) -> None:
            records = wait()
            if len(faults := np.flatnonzero(~np.isfinite(records["entropy"]))):
                query_id = tokens.runs["query_id"][int(owners[faults[0]])].as_py()
                raise non_finite_state(layer, f" for query {query_id!r}")
            self.store(partition.number, tokens, records, sources)

        def start(values: list[Tensor]) -> Callable[[], None]:
            states = values[0][0] if values else torch.empty(0, len(self._lens.gain), device="cpu")
            return partial(store, self.summarise(states, tokens.token_ids[distinct]))

        read = Read("resid", [layer], owners, tokens.positions[distinct] - 1)
        return Request(tokens, [read] if len(distinct) else [], start)

    def store(self, partition: int, tokens: RunTokens, records: Records, sources: Indices) -> None:
        """Commit a partition's predictions. `sources` has each token's row in `records`, or -1."""
        rows = files.prediction_rows(tokens, tokens.rows, records, sources, self._vocabulary)
        files.store_partition(self._folder, partition, rows, self._top_k)

    def fill(self, partition: Partition) -> None:
        """Run the model on a stored partition only for its predictions, and store them."""
        if (request := self.request(partition)) is None:
            return
        tokens, reads = request.tokens, request.reads
        inputs = [
            ModelInput(ids) for ids in np.split(tokens.token_ids, np.cumsum(tokens.lengths)[:-1])
        ]

        def start() -> Callable[[], None]:
            return request.start(self._runner.run(inputs, reads) if reads else [])

        store = self._runner.budget.retrying(start)
        store()

    def summarise(self, states: Tensor, token_ids: Indices) -> Callable[[], Records]:
        """Start summarising the distributions, and return a function that waits for the records."""
        if self._device_lens.device.type == "cpu" or not len(states):
            on_host = states.cpu().numpy()
            is_finite = np.isfinite(on_host).all(1)
            on_host[~is_finite] = 1  # NumPy would warn before the error that names the query.
            records = predict(self._lens, on_host, token_ids, self._top_k)
            records["entropy"][~is_finite] = np.nan
            return lambda: records
        budget = self._runner.budget
        step = max(int(min(tile_tokens(len(self._lens.bias)) * budget.share, budget.n_tokens)), 1)
        targets = upload(token_ids, self._device_lens.device)
        tiles = [
            summarise(self._device_lens.logits(some_states), some_targets, self._top_k, torch)
            for some_states, some_targets in zip(
                states.split(step), targets.split(step), strict=True
            )
        ]
        wait = start_download([torch.cat(field) for field in zip(*tiles, strict=True)])
        return lambda: as_records(wait(), prediction_type(self._top_k))
