"""How many of the stored queries the tables of patching and of steering cover."""

import re
from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

import pandas as pd

from fcdb.patching.contrast import UNLABELLED, Contrast, PatchSetup, is_labelled
from fcdb.patching.sweeps import BETWEEN_PROMPTS, aligned_ids, family_of, ids_beyond_readout
from fcdb.store.checked_json import digest
from fcdb.store.files import cached_by_file, reading
from fcdb.store.folder import ExperimentFolder
from fcdb.store.locations import Location
from fcdb.store.parquet import read_footer, read_table
from fcdb.store.results import records_of
from fcdb.store.selection import Selection
from fcdb.store.staleness import stored_query_ids
from fcdb.store.tables import QueryCoverage


class StoredSweep(NamedTuple):
    """The values that identify one sweep's rows in the table `patching`."""

    sweep: str
    variant: str
    readout: str
    reverse: bool
    runs: tuple[str, str] | None
    """Its source and target, unless they are those of the study's own contrasts."""


def patch_coverage(folder: ExperimentFolder) -> QueryCoverage | None:
    """Return how many queries the least complete sweep covers, or None if nothing is patched.

    Queries to which a sweep does not apply do not make it incomplete.
    """
    version, stored = folder.data_version(), set(stored_query_ids(folder).to_pylist())
    # Stored patches may record a digest of the partitions' numbers alone. That cannot tell two
    # experiments apart, but it does tell whether this one has grown.
    manifest = folder.manifest
    current = (version, digest([manifest.settings.revision, manifest.lens, folder.committed()]))
    patched, earlier = defaultdict[StoredSweep, set[str]](set), set[StoredSweep]()
    for file, record in records_of(folder, "patching").items():
        with reading(file):
            for sweep, ids in _ids_by_sweep(file).items():
                patched[sweep].update(stored.intersection(ids))
                earlier.update([] if record.data_version in current else [sweep])
    if not patched:
        return None
    unfinished = {
        sweep: len(ids)
        for sweep, ids in patched.items()
        if ids != stored
        and not ids >= _applicable(ExperimentFolder(folder.root, folder.name), version, sweep)
    }
    n_covered = min(unfinished.values(), default=max(map(len, patched.values())))
    return QueryCoverage(n_covered, len(stored), not earlier.isdisjoint(unfinished))


@lru_cache(maxsize=256)
def _applicable(folder: ExperimentFolder, version: str, sweep: StoredSweep) -> set[str]:
    """Return the ids of the queries that have the runs and positions that a sweep needs.

    `version` is the experiment's data version, and only keys the cache.
    """
    setup, runs = _setup_and_runs(folder, version)
    by_position = family_of(sweep.sweep) in BETWEEN_PROMPTS
    if sweep.runs is not None or setup is None:
        contrast = Contrast(*sweep.runs or ("", ""), sweep.readout)
    else:
        contrast = setup.by_position if by_position else setup.at_readout
    if setup and set(contrast.runs) == set(setup.at_readout.runs):
        is_late_residual = (sweep.sweep, sweep.readout) == ("residual", setup.residual_readout)
        if is_late_residual:
            return set(ids_beyond_readout(runs, setup.at_readout, sweep.readout))
    if by_position:
        return set(aligned_ids(runs, contrast, lambda _: None, None))
    return set.intersection(*(set(runs["query_id"][runs["run"] == run]) for run in contrast.runs))


@lru_cache(maxsize=16)
def _setup_and_runs(
    folder: ExperimentFolder, version: str
) -> tuple[PatchSetup | None, pd.DataFrame]:
    """Return an experiment's built-in setup, if any, and its runs. `version` keys the cache."""
    if make_setup := UNLABELLED.get(folder.manifest.settings.kind):
        setup = make_setup(folder)
        return setup, setup.selection.runs
    return None, Selection.of(folder, columns=[]).runs


@cached_by_file(2**16)
def _ids_by_sweep(file: Location) -> dict[StoredSweep, list[str]]:
    names = ["sweep", "variant", "readout", "reverse"]
    names += [name for name in ("source_run", "target_run") if name in read_footer(file).columns]
    rows = read_table(file, columns=[*names, "query_id"])
    groups = rows.group_by(names, use_threads=False).aggregate([("query_id", "distinct")])
    found = defaultdict[StoredSweep, list[str]](list)
    for row in groups.to_pylist():
        if family_of(row["sweep"]) == "checked":
            # Checks follow their estimates, and may cover fewer queries on purpose.
            continue
        # When an experiment grows, a mean over more queries takes over from the earlier one.
        variant = re.sub(r"^over_\d+", "", row["variant"])
        runs = (row["source_run"], row["target_run"]) if is_labelled(variant) else None
        sweep = StoredSweep(row["sweep"], variant, row["readout"], row["reverse"], runs)
        found[sweep] += row["query_id_distinct"]
    return dict(found)


def steer_coverage(folder: ExperimentFolder) -> QueryCoverage | None:
    """Return how many queries the least complete steering edit covers, or None without edits."""
    covered = defaultdict[str, set[str]](set)
    for file, record in records_of(folder, "steering").items():
        ids = read_table(file, columns=["query_id"])["query_id"].unique().to_pylist()
        covered[record.parameters["steer"]].update(ids)
    n_stored, counts, is_outgrown = len(stored_query_ids(folder)), [], False
    for record in records_of(folder, "steers").values():
        n_covered = len(covered[record.parameters["steer"]])
        counts.append(n_covered)
        # Version 0.2.0 did not record the data's version, so any growth may have come later.
        has_grown = record.data_version != folder.data_version()
        has_grown &= bool(record.data_version) or len(folder.plan_parts()) > 1
        is_unfinished = record.parameters.get("unfinished", False) or not n_covered
        is_outgrown |= is_unfinished or (has_grown and n_covered < n_stored)
    return QueryCoverage(min(counts), n_stored, is_outgrown) if counts else None
