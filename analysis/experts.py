"""The table `experts`, which lists the experts that each token was given to.

It is a copy in SQL of the stored site `expert_weights`. Every command imports this module for the
table's declaration, so it imports large libraries only inside its functions.
"""

from typing import TYPE_CHECKING, Any

from fcdb.store.sites import EXPERT_WEIGHTS
from fcdb.store.tables import QueryCoverage, Table

if TYPE_CHECKING:
    from fcdb.store.folder import ExperimentFolder


def _coverage(folder: "ExperimentFolder") -> QueryCoverage | None:
    from fcdb.store.partition_tables import coverage_without

    return coverage_without(folder, unlisted_partitions(folder))


def _is_outdated(folder: "ExperimentFolder", file: Any) -> bool:
    from fcdb.store.partition_tables import is_outdated

    return is_outdated(folder, file)


EXPERTS = Table(
    "experts",
    "query_id:text run:text position:int layer:int expert:int weight:float32",
    "fcdb ingest",
    grows=True,
    coverage=_coverage,
    is_outdated=_is_outdated,
)


def unlisted_partitions(folder: "ExperimentFolder") -> list[int]:
    """Return the committed partitions that have experts' weights which the table lacks."""
    from fcdb.store.partition_tables import stored_parameter

    if (capture := folder.manifest.find(EXPERT_WEIGHTS, "token")) is None:
        return []
    listed = stored_parameter(folder, EXPERTS, "layers")
    return [n for n in folder.committed() if not {*capture.layers} <= {*listed.get(n, ())}]


def list_experts(folder: "ExperimentFolder") -> None:
    """Add the rows that the table lacks, from the stored weights. The caller must hold the lock."""
    import numpy as np

    from fcdb.analysis.predictions.tokens import RunTokens
    from fcdb.store.materialize import finish_commit
    from fcdb.store.partition_tables import write_partition

    if (capture := folder.manifest.find(EXPERT_WEIGHTS, "token")) is None:
        return
    finish_commit(folder)
    for number in unlisted_partitions(folder):
        tokens = RunTokens.of(folder, number)
        weights = folder.activations().take(capture, tokens.places).swapaxes(0, 1)
        rows, layers, experts = chosen = np.nonzero(weights)
        cells = {"layer": np.array(capture.layers)[layers], "expert": experts}
        listed = tokens.table(rows, {}, rows).to_pandas().assign(**cells, weight=weights[chosen])
        write_partition(folder, EXPERTS, number, listed, {"layers": capture.layers})
