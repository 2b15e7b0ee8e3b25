"""A model that has passed the start-up check, and computes partitions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fcdb.ingest.capture import capture
from fcdb.ingest.options import IngestOptions
from fcdb.ingest.recorder import Arriving
from fcdb.ingest.selfcheck import choose_method, extremes
from fcdb.ingest.stretches import Batching
from fcdb.model.anatomy import dissect
from fcdb.model.hardware import is_out_of_memory, pass_cost, pass_tokens
from fcdb.model.identity import require_storable
from fcdb.store.folder import ExperimentFolder
from fcdb.store.layout import Partition
from fcdb.store.tables import RUN_SCALARS
from fcdb.studies.forced_completion.encoding import EncodedQuery
from fcdb.terminal import Reporter


class Capturer:
    def __init__(
        self,
        model: Any,
        queries: Sequence[EncodedQuery],
        options: IngestOptions,
        partition_tokens: int,
        context_length: int | None,
        reporter: Reporter,
    ) -> None:
        samples, self._reporter = extremes(queries), reporter
        self.anatomy = dissect(model, np.resize(samples[0].branchings[0].stem[:, 0], 5).tolist())
        longest = samples[0].branchings[0]
        tokens = np.concatenate([longest.stem, max(longest.tails.values(), key=len)])[:, 0]
        require_storable(self.anatomy, tokens.tolist(), options.dtype)
        device, n_units = self.anatomy.device, self.anatomy.shape.n_units
        max_tokens = pass_tokens(device, n_units, partition_tokens)
        batching = Batching(max_tokens, pass_cost(device), context_length)
        self.verdict = choose_method(self.anatomy, samples, batching, options)
        self._batching = self.verdict.batching
        reporter.say(f"{'Method':<13} {self.verdict.method.name}: {self.verdict.explanation}")

    @property
    def record(self) -> dict[str, Any]:
        """What a commit says of how it was computed."""
        return {"method": self.verdict.method.name, "device": self.anatomy.device.type}

    def compute(self, folder: ExperimentFolder, partition: Partition) -> Arriving:
        runs = folder.runs([partition.number], [*RUN_SCALARS, "token_ids"]).to_pylist()
        where = (partition.start, partition.size)
        while True:
            try:
                return capture(self.anatomy, runs, *where, self.verdict.method, self._batching)
            except RuntimeError as error:
                if not is_out_of_memory(error) or self._batching.max_tokens == 1:
                    raise
            halved = self._batching.max_tokens // 2
            self._batching = replace(self._batching, max_tokens=halved)
            self._reporter.say(f"Out of memory: trying batches of {halved:,} tokens.")
