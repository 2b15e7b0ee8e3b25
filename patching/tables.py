"""The tables that patching, circuits, steering and interventions fill."""

from functools import partial
from typing import Any

from fcdb.store.tables import QueryCoverage, Table

# How the name of a file in `patching` ends if its rows depend on the study's stored probes.
USES_PROBES = "-direction"


def _patch_coverage(folder: Any) -> QueryCoverage | None:
    from fcdb.patching.coverage import patch_coverage

    return patch_coverage(folder)


def _steer_coverage(folder: Any) -> QueryCoverage | None:
    from fcdb.patching.coverage import steer_coverage

    return steer_coverage(folder)


def _used_earlier_probes(folder: Any, file: Any) -> bool:
    """Return whether patches used probes that have been fitted again since, or are due to be.

    `file` is a file of the table `patching` in the `ExperimentFolder` `folder`.
    """
    from fcdb.store.results import provenance_of, stem_of

    if not stem_of(file).endswith(USES_PROBES) or (record := provenance_of(file)) is None:
        return False
    is_same_method = record.parameters.get("method_version") == PATCHING.version
    return not (is_same_method and record.data_version == folder.data_version())


def _are_different_edits(one: dict[str, Any], other: dict[str, Any]) -> bool:
    return bool(one["steer"] == other["steer"] and one["edit"] != other["edit"])


PATCHING = Table(
    "patching",
    """query_id:text sweep:text variant:text reverse:bool readout:text metric:text layer:int
    head:int position:int source target patched recovery probe_change donor:text self_test:bool
    source_run:text target_run:text""",
    "fcdb patch",
    grows=True,
    key=("sweep", "variant", "readout", "reverse", "query_id"),
    coverage=_patch_coverage,
    is_outdated=_used_earlier_probes,
    is_reserved=True,
)
EDGES = Table(
    "edges",
    """method:text sender:text receiver:text score rank:int effect effect_low effect_high n:int
    name:text""",
    "fcdb circuit",
    is_costly=True,
)
FAITHFULNESS = Table(
    "faithfulness",
    """method:text n_edges:int faithfulness low high metric:text value model contrast n:int
    name:text""",
    "fcdb circuit",
)
_of_steering = partial(
    Table, made_by="fcdb steer", is_costly=True, grows=True, coverage=_steer_coverage
)
STEERING = _of_steering(
    "steering",
    "query_id:text steer:text scale logit_diff response:text probe_score",
    key=("steer", "query_id", "scale"),
    conflicts=_are_different_edits,
)
STEERS = _of_steering(
    "steers",
    """steer:text control_of:text direction:text site:text layer:int mode:text formula:text
    positions:texts vector:vector length seed:int run:text token_ids:ints generate:int
    probe:text probe_layer:int digest:text""",
)
INTERVENTIONS = Table(
    "interventions",
    """intervention:text query_id:text run:text position:int logprob:float32
    unedited_logprob:float32 kl:float32 random_logprob:float32 random_kl:float32""",
    "fcdb intervene",
    is_costly=True,
    must_be_named=True,
)
