"""Running the model over a partition, by one of three methods."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fcdb.ingest.kernels import faster_linear
from fcdb.ingest.packed_pass import run_packed
from fcdb.ingest.padded_passes import run_plain, run_shared_stem
from fcdb.ingest.recorder import Arriving, Recorder
from fcdb.ingest.stretches import Batching, stems_of
from fcdb.model.anatomy import Anatomy
from fcdb.store.layout import Extent

_PASSES = {"packed": run_packed, "shared-stem": run_shared_stem, "plain": run_plain}


@dataclass(frozen=True)
class Method:
    name: str
    faster_linear: bool = False


def capture(
    anatomy: Anatomy,
    runs: Sequence[dict[str, Any]],
    start: Extent,
    size: Extent,
    method: Method,
    batching: Batching,
) -> Arriving:
    """Compute rows of the `runs` table, which fill `size` from `start`. It waits for no GPU."""
    recorder = Recorder(anatomy, runs, start, size)
    with faster_linear(anatomy.model, method.faster_linear):
        _PASSES[method.name](recorder, stems_of(runs, start), batching)
    return recorder.finish()
