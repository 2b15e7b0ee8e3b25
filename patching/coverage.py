"""How many of the stored queries the patches cover."""

from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

from fcdb.patching.sweeps import BETWEEN_PROMPTS, family_of
from fcdb.store.checked_json import digest
from fcdb.store.files import cached_by_file, reading
from fcdb.store.folder import ExperimentFolder
from fcdb.store.locations import Location
from fcdb.store.parquet import read_table
from fcdb.store.results import provenance_of, result_files
from fcdb.store.tables import QueryCoverage

_SWEEP = ["sweep", "variant", "readout", "reverse"]
Sweep = tuple[str, str, str, bool]


class _Stored(NamedTuple):
    ids: frozenset[str]
    aligned: frozenset[str]
    """Those whose contrast prompt is as long as their prompt."""
    long: frozenset[str]
    """Those with an answer of several tokens."""

    def open_to(self, sweep: Sweep) -> frozenset[str]:
        """Return the queries that a sweep takes when no option says otherwise."""
        name, _, readout, _ = sweep
        if family_of(name) in BETWEEN_PROMPTS:
            return self.aligned
        return self.long if (name, readout) == ("residual", "end") else self.ids


def patch_coverage(folder: ExperimentFolder) -> QueryCoverage | None:
    """Return the queries of the sweep that covers fewest, of those that could cover more."""
    if not (sweeps := _patched(folder).values()):
        return None
    unfinished = [len(ids) for ids, can_grow in sweeps if can_grow]
    covered = min(unfinished, default=max(len(ids) for ids, _ in sweeps))
    n_stored = len(_stored(folder, folder.data_version()).ids)
    return QueryCoverage(covered, n_stored, bool(_outgrown_sweeps(folder)))


def _outgrown_sweeps(folder: ExperimentFolder) -> set[Sweep]:
    """Return the sweeps that ran before the experiment grew, and could now cover more queries."""
    # Stored patches may record a digest of the partitions' numbers alone. That cannot tell two
    # experiments apart, but it does tell whether this one has grown.
    manifest = folder.manifest
    of_numbers = digest([manifest.settings.revision, manifest.lens, folder.committed()])
    current = (folder.data_version(), of_numbers)
    records = {file: provenance_of(file) for file in result_files(folder, "patching")}
    earlier = [file for file, r in records.items() if r and r.data_version not in current]
    sweeps = _patched(folder) if earlier else {}
    return {sweep for file in earlier for sweep in _ids_by_sweep(file) if sweeps[sweep][1]}


def _patched(folder: ExperimentFolder) -> dict[Sweep, tuple[set[str], bool]]:
    """Return each sweep's stored queries, and whether it applies to any other."""
    stored = _stored(folder, folder.data_version())
    patched = defaultdict[Sweep, set[str]](set)
    for file in result_files(folder, "patching"):
        with reading(file):
            for sweep, ids in _ids_by_sweep(file).items():
                patched[sweep].update(stored.ids.intersection(ids))
    return {sweep: (ids, not ids >= stored.open_to(sweep)) for sweep, ids in patched.items()}


@lru_cache(maxsize=16)
def _stored(folder: ExperimentFolder, _version: str) -> _Stored:
    runs = folder.runs(folder.committed(), ["query_id", "run", "n_tokens"]).to_pandas()
    lengths = runs.pivot(index="query_id", columns="run", values="n_tokens")
    lengths = lengths.reindex(columns=["query", "correct", "incorrect", "contrast"])
    is_aligned = lengths["contrast"] == lengths["query"]
    is_long = lengths[["correct", "incorrect"]].max(axis=1) > lengths["query"] + 1
    ids = lengths.index
    return _Stored(frozenset(ids), frozenset(ids[is_aligned]), frozenset(ids[is_long]))


@cached_by_file(2**16)
def _ids_by_sweep(file: Location) -> dict[Sweep, list[str]]:
    rows = read_table(file, columns=[*_SWEEP, "query_id"])
    groups = rows.group_by(_SWEEP, use_threads=False).aggregate([("query_id", "distinct")])
    found = defaultdict[Sweep, list[str]](list)
    for row in groups.to_pylist():
        if family_of(row["sweep"]) == "checked":
            continue  # These follow their estimates, and may be meant to cover fewer queries.
        # When an experiment grows, a mean over more queries takes over from the earlier one.
        variant = "" if family_of(row["sweep"]) == "mean" else row["variant"]
        found[row["sweep"], variant, row["readout"], row["reverse"]] += row["query_id_distinct"]
    return dict(found)
