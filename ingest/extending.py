"""Capture further layers or sites for the queries that an experiment has."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from fcdb.analysis.experts import list_experts
from fcdb.errors import StoreError
from fcdb.ingest import costs
from fcdb.ingest.capturer import Capturer
from fcdb.ingest.int8 import calibrate
from fcdb.ingest.plan import DISK_MARGIN, MAX_SHORT_INGEST_TOKENS, longest_stored_run
from fcdb.ingest.request import site_in_model
from fcdb.ingest.writer import background_writer
from fcdb.model.anatomy import Anatomy
from fcdb.model.check import can_skip_blocks
from fcdb.model.hardware import takes_every_core
from fcdb.model.identity import open_same_model
from fcdb.model.linear_maps import store_projections
from fcdb.model.pattern_rules import pattern_rules
from fcdb.model.source import ModelSource
from fcdb.store import extending
from fcdb.store.files import free_bytes
from fcdb.store.folder import ExperimentFolder
from fcdb.store.int8 import Calibration
from fcdb.store.layout import Extent, Indices
from fcdb.store.manifest import Manifest
from fcdb.store.sites import ATTENTION, Axis, Capture
from fcdb.store.subsets import BySite, describe_choice
from fcdb.store.token_scan import exact_layer_before
from fcdb.terminal import Reporter, human_size

# A partition's size was chosen for the layers of the first ingest. If the new layers of one would
# take more memory than this, they are added in several steps.
MAX_STEP_BYTES = 2**30


def extend(
    folder: ExperimentFolder,
    wanted: BySite,
    source: ModelSource,
    device: str | None,
    reporter: Reporter,
) -> None:
    """Load the experiment's model, and store the layers in `wanted`. The caller holds the lock."""
    partitions = folder.partitions()
    size = reduce(Extent.plus, (partition.size for partition in partitions), Extent())
    source.has_few_passes = size.token <= MAX_SHORT_INGEST_TOKENS
    reporter.say(f"{'Experiment':<13} {folder.name} in {folder.root}")
    if wanted:
        reporter.say(f"{'To add':<13} {describe_choice(wanted)}")
    with open_same_model(folder, source, device) as anatomy:
        captures = _captures(folder.manifest, wanted, anatomy)
        longest = longest_stored_run(folder, partitions)
        if pending := _resumable(folder.manifest, wanted):
            folder = _fill(folder, _capturer(folder, anatomy, longest, pending, reporter), reporter)
            captures = _without(captures, pending)
        _require_room(folder, captures, size)
        largest = Extent(*np.max([partition.size for partition in partitions], axis=0).tolist())
        for step in _steps(captures, largest):
            capturer = _capturer(folder, anatomy, longest, step, reporter)
            rules = folder.manifest.pattern_rules or pattern_rules(anatomy, (*step,))
            folder = extending.begin(folder, step, _calibration(folder, capturer, step), rules)
            folder = _fill(folder, capturer, reporter)
        store_projections(folder, anatomy)
    list_experts(folder)


def _captures(manifest: Manifest, wanted: BySite, anatomy: Anatomy) -> list[Capture]:
    """Return the arrays for the `wanted` layers, or raise if the model lacks one of them."""
    axes = list(dict.fromkeys(c.axis for c in manifest.stored if c.site != ATTENTION))
    captures = []
    for site, layers in wanted.items():
        # A site's old and new layers are read as one array, so they must be equally wide.
        every = sorted([*manifest.layers_by_site.get(site, ()), *layers])
        array = site_in_model(site, every, anatomy)._replace(layers=list(layers))
        of_site: list[Axis] = ["pair"] if site == ATTENTION else axes
        captures += [array.capture(site, axis) for axis in of_site]
    return captures


def _resumable(manifest: Manifest, wanted: BySite) -> tuple[Capture, ...]:
    """Return the arrays of an unfinished extension, if all of their layers are wanted."""
    is_wanted = all({*c.layers} <= {*wanted.get(c.site, ())} for c in manifest.extending)
    return manifest.extending if is_wanted else ()


def _without(captures: Sequence[Capture], done: Sequence[Capture]) -> list[Capture]:
    gone = {(capture.site, layer) for capture in done for layer in capture.layers}
    cut = (
        replace(c, layers=(*(n for n in c.layers if (c.site, n) not in gone),)) for c in captures
    )
    return [capture for capture in cut if capture.layers]


def _require_room(folder: ExperimentFolder, captures: Sequence[Capture], size: Extent) -> None:
    needed = DISK_MARGIN * costs.stored_bytes(captures, size, folder.manifest.settings)
    if needed > (free := free_bytes(folder.path)):
        raise StoreError(
            f"This needs {human_size(needed)}, but the disk that holds {folder.path} has "
            f"{human_size(free)} free. Free some space, or add fewer `--layers` or `--sites`."
        )


def _steps(captures: Sequence[Capture], largest: Extent) -> Iterator[list[Capture]]:
    """Split arrays by depth, so that the layers of a step fit in memory for any partition."""
    remaining = list(captures)
    while remaining:
        step: list[Capture] = []
        for depth in sorted({layer for capture in remaining for layer in capture.layers}):
            deeper = [replace(c, layers=(*(n for n in c.layers if n > depth),)) for c in remaining]
            longer = _without(remaining, deeper)
            if step and costs.held_bytes(longer, largest) > MAX_STEP_BYTES:
                break
            step = longer
        yield step
        remaining = _without(remaining, step)


def _capturer(
    folder: ExperimentFolder,
    anatomy: Anatomy,
    longest: Indices,
    captures: Sequence[Capture],
    reporter: Reporter,
) -> Capturer:
    """Return a capturer that starts from the deepest stored residual that will do, if any will."""
    manifest, dtype = folder.manifest, folder.manifest.settings.dtype
    capturer = Capturer(anatomy, longest, captures, dtype, reporter)
    n_blocks = costs.blocks_needed(captures)
    first = exact_layer_before(folder, min(min(capture.layers) for capture in captures))
    if first and can_skip_blocks(capturer.runner, longest, first, n_blocks, dtype):
        capturer.first_block = first
    origin = f"the stored layer {first}" if capturer.first_block else "the tokens"
    n_run = n_blocks - capturer.first_block
    reporter.say(f"{'To compute':<13} {n_run} of {manifest.shape.n_layers} blocks, from {origin}")
    return capturer


def _calibration(
    folder: ExperimentFolder, capturer: Capturer, captures: Sequence[Capture]
) -> Calibration | None:
    """Return an int8 experiment's calibration, with quantisers for any new layers."""
    if not folder.manifest.calibration:
        return None
    runs = (
        token_ids
        for partition in folder.partitions()
        for token_ids in folder.runs([partition.number], ["token_ids"])["token_ids"].to_pylist()
    )
    new = calibrate(capturer.runner, runs, captures).quantisers
    return Calibration({**new, **folder.calibration().quantisers})


def _fill(folder: ExperimentFolder, capturer: Capturer, reporter: Reporter) -> ExperimentFolder:
    """Compute what the announced arrays lack, and return the experiment with them readable."""
    captures, due = folder.manifest.extending, extending.unfinished_partitions(folder)
    with (
        reporter.progress("Capturing", sum(partition.size.token for partition in due)) as advance,
        background_writer(
            folder,
            captures,
            partial(extending.commit, folder),
            partial(extending.create_arrays, folder),
            wait_for_compression=takes_every_core(capturer.runner.anatomy.device),
            spare_bytes=0,
        ) as submit,
    ):
        for partition in due:
            submit(partition, capturer.compute(folder, partition, captures))
            advance(partition.size.token)
    return extending.finish(folder)
