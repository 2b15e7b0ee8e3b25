"""Run an ingest from start to finish."""

import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any

from fcdb.analysis.experts import list_experts, unlisted_partitions
from fcdb.cluster import connect
from fcdb.errors import StoreError, UsageError
from fcdb.ingest.capturer import Capturer, PendingArrays
from fcdb.ingest.editing import edits_to_apply
from fcdb.ingest.encoded import QueryEncoder, Vocabulary
from fcdb.ingest.int8 import calibrate
from fcdb.ingest.options import IngestOptions
from fcdb.ingest.plan import Plan, experiment_name, make_plan, settings_of
from fcdb.ingest.predicting import Predictor
from fcdb.ingest.remote import capture_on_cluster
from fcdb.ingest.writer import background_writer
from fcdb.model.anatomy import Anatomy
from fcdb.model.edits import as_record
from fcdb.model.hardware import takes_every_core
from fcdb.model.identity import open_model, require_same_source
from fcdb.model.linear_maps import read_embeddings, read_lens, store_projections
from fcdb.model.loaded_model import LoadedModel
from fcdb.model.modifications import active_adapters, describe_modifications
from fcdb.model.pattern_rules import pattern_rules
from fcdb.model.source import ModelSource, SavedModel
from fcdb.queries import QuerySet
from fcdb.store.catalog_file import refresh_catalog
from fcdb.store.files import LENSES
from fcdb.store.folder import ExperimentFolder, require_outside_experiments
from fcdb.store.layout import Partition
from fcdb.store.lens import Lens
from fcdb.store.locations import Location
from fcdb.store.manifest import Manifest
from fcdb.store.model_record import ModelRecord, hide_path
from fcdb.store.projections import missing_projections
from fcdb.store.remote.outages import RequestPool
from fcdb.store.same_model import TOLERANCES
from fcdb.store.sites import Capture
from fcdb.store.storage import storage_at
from fcdb.terminal import Reporter


def find_model(model: Any, tokenizer: Any, options: IngestOptions) -> ModelSource:
    """Wrap a hub id, a model's folder or a loaded model in a `ModelSource`, without loading it.

    A `tokenizer` of None means the model's own. A `ModelSource` is returned unchanged.
    """
    if isinstance(model, str | PathLike):
        return SavedModel(str(model), options.revision, options.trust_remote_code, tokenizer)
    return model if isinstance(model, ModelSource) else LoadedModel(model, tokenizer)


def prepare(
    root: Location,
    source: ModelSource,
    encoder: QueryEncoder,
    query_set: QuerySet,
    options: IngestOptions,
    append: bool = False,
) -> Plan:
    """Choose the experiment's name and plan the ingest, without writing anything.

    `root` is the database's folder, and `encoder` turns each query into its runs.
    """
    name = experiment_name(root, source, query_set.stem) if options.name is None else options.name
    folder = ExperimentFolder(root, name)
    folder.require_model()
    if not folder.exists():
        require_outside_experiments(root)
    return make_plan(folder, source, encoder, query_set, options, append)


def execute(
    plan: Plan, reporter: Reporter, run: Callable[[Plan, Reporter], None] | None = None
) -> None:
    """Carry out a plan: load and check the model, then compute and commit its partitions.

    `run` does that work in place of an ordinary capture, while the experiment is locked.
    """
    reporter.say(str(plan))
    if reporter.quiet and plan.appended and plan.appended.is_repeat and not plan.unfinished:
        # Nothing shows that the earlier call was interrupted, so the user may have meant this one.
        warnings.warn(f"In {plan.folder.name!r}, {plan.appended.note}.", stacklevel=4)
    is_captured = not plan.work and not plan.part.n_queries and not plan.unpredicted
    lacks = (_lacks_lens, missing_projections, unlisted_partitions)
    if is_captured and not any(lacking(plan.folder) for lacking in lacks):
        require_same_source(plan.folder, plan.source, plan.options.own_device)
        reporter.say("Everything is stored already.")
        return
    plan.require_room()
    try:
        with plan.folder.lock():
            plan.require_current()
            storage_at(plan.folder.root).wait_until_unlocked(
                LENSES
            )  # `clean` may be removing lenses.
            usual = _run_locally if plan.options.scheduler is None else _run_on_cluster
            (run or usual)(plan, reporter)
            list_experts(plan.folder.sibling(plan.folder.name))
        refresh_catalog(plan.folder.root)
    except StoreError:  # Some are also OSErrors, but already name a remedy.
        raise
    except OSError as error:
        raise StoreError(
            f"Writing to {plan.folder.root} failed: {error.strerror or error}. What was committed "
            "is safe. Fix the cause, then run the same command to resume."
        ) from error
    except KeyboardInterrupt:
        reporter.say("Stopped. Run the same command to resume.")
        raise


def _lacks_lens(folder: ExperimentFolder) -> bool:
    """Return whether an experiment's lens was damaged, or was not copied in with it."""
    return not folder.manifest.is_encoder and not folder.lens_folder.exists()


def _run_locally(plan: Plan, reporter: Reporter) -> None:
    spare_bytes = plan.spare_bytes  # Measure this before the model is loaded.
    with open_for(plan, reporter) as model:
        model.store_queries(plan)
        with reporter.progress("Capturing", plan.n_tokens) as advance:
            capture(plan, model.capturer, spare_bytes, advance)


def capture(
    plan: Plan,
    capturer: Capturer,
    spare_bytes: float,
    advance: Callable[[int], None] = lambda _: None,
    compute: Callable[[Partition], PendingArrays] | None = None,
) -> None:
    """Compute and commit a plan's partitions, whose queries must be stored already.

    `spare_bytes` is as for `background_writer`, and `advance` is told of each partition's tokens.
    `compute` gives a partition's arrays, in place of the capturer.
    """
    folder, predictor = plan.folder, None
    with background_writer(
        folder,
        folder.manifest.captures,
        lambda partition, written: folder.commit(partition, capturer.record | written),
        lambda: _prepare_storage(plan),
        wait_for_compression=takes_every_core(capturer.runner.anatomy.device),
        spare_bytes=spare_bytes,
    ) as submit:
        if plan.options.predictions and not compute:
            predictor = Predictor(folder, capturer.runner)
            for partition in plan.unpredicted:
                predictor.fill(partition)
                advance(partition.size.token)
        compute = compute or partial(capturer.compute, folder, predictor=predictor)
        for partition in plan.work:
            submit(partition, compute(partition))
            advance(partition.size.token)


def _run_on_cluster(plan: Plan, reporter: Reporter) -> None:
    if not isinstance(plan.source, SavedModel):
        raise UsageError("Workers load the model themselves. Save it, and give its folder.")
    with connect(str(plan.options.scheduler)) as client:
        with open_for(plan, reporter) as opened:
            opened.store_queries(plan)
            _prepare_storage(plan)
        del opened  # Otherwise the model would stay in memory.
        model, longest_run = plan.source.name, plan.longest_run
        capture_on_cluster(
            plan.folder, plan.work, model, plan.options, longest_run, client, reporter
        )


def _prepare_storage(plan: Plan) -> None:
    """Add the experiment to the catalog and grow its arrays. This can overlap the first pass."""
    refresh_catalog(plan.folder.root)
    if plan.work:
        plan.folder.activations().grow(plan.work[-1].stop)


@contextmanager
def open_for(plan: Plan, reporter: Reporter) -> Iterator["OpenModel"]:
    """Load and check a plan's model, and yield it."""
    source, notes = plan.source, []
    if not plan.folder.exists():
        # Both read the weights, which look different while the model is open.
        _, notes = source.revision, source.describe_weights()
        notes = [*notes, "edited"] if plan.options.edits else notes
    queries = (query for window, _ in plan.part.windows() for query in window)
    known = ([run.known_ids for run in query.runs.values()] for query in queries if query.runs)
    options, edits = plan.options, edits_to_apply(plan.options, known, len(plan.tally.longest_run))
    with open_model(plan.folder, source, options.dtype, options.own_device, edits) as anatomy:
        yield OpenModel(plan, anatomy, notes, reporter)


class OpenModel:
    """An ingest's model, once it is loaded and has passed its checks.

    `weight_notes` describes changes to its weights, and is added to its name in a new manifest.
    """

    def __init__(
        self, plan: Plan, anatomy: Anatomy, weight_notes: list[str], reporter: Reporter
    ) -> None:
        self.anatomy, self._weight_notes, self._reporter = anatomy, weight_notes, reporter
        self.captures = plan.captures if plan.folder.exists() else plan.request.captures(anatomy)
        self._dtype, longest, every_block = (
            plan.options.dtype,
            plan.longest_run,
            plan.options.predictions,
        )
        self.capturer = Capturer(
            anatomy, longest, self.captures, self._dtype, reporter, every_block=every_block
        )
        self._texts = plan.source.tokenizer_contents.texts(anatomy.shape.n_vocab)

    def read_lens(self) -> Lens:
        return read_lens(self.anatomy, self._texts, TOLERANCES[self._dtype])

    def store_queries(self, plan: Plan, lens: Lens | None = None) -> None:
        """Store a plan's new queries and runs, and the model's `lens` and projections if missing.

        A new experiment is created here. The lens is read from the model, unless it is given.
        """
        folder = plan.folder
        if not folder.exists():
            self._create(plan, None if self.anatomy.is_encoder else lens or self.read_lens())
        elif plan.part.n_queries or plan.part.n_runs:
            with folder.appending(adds_runs=plan.part.adds_runs) as part:
                self._write_part(plan, part, folder.manifest, lens)
        if _lacks_lens(folder):
            (lens or self.read_lens()).save(folder.lens_folder)
        store_projections(folder, self.anatomy)

    def _write_part(self, plan: Plan, part: Path, manifest: Manifest, lens: Lens | None) -> None:
        embeddings = partial(read_embeddings, self.anatomy, lens)
        vocabulary = Vocabulary(self._texts, plan.prompter.special_ids, embeddings)
        complete = plan.encoder.completer(vocabulary, plan.options)
        plan.part.write(part, manifest, self._texts, complete, plan.encoder.run_columns)

    def _create(self, plan: Plan, lens: Lens | None) -> None:
        folder, anatomy, calibration = plan.folder, self.anatomy, None
        if plan.options.store_dtype == "int8":
            queries = (query for window, _ in plan.part.windows() for query in window)
            runs = (run for query in queries for run in query.runs.values())
            known = (run.token_ids for run in runs if not run.is_provisional)
            calibration = calibrate(self.capturer.runner, known, self.captures)
        with RequestPool(1) as pool:
            saving = (
                pool.submit(lens.save, folder.root / LENSES / lens.fingerprint) if lens else None
            )
            record = _model_record(plan.source, anatomy)
            if notes := "; ".join(describe_modifications(anatomy.model) + self._weight_notes):
                self._reporter.say(f"{'Modified':<13} {notes}")
            label = f"{record.name} ({notes})" if notes else record.name
            manifest = _manifest(plan, label, anatomy, self.captures, lens)
            if calibration:
                manifest = replace(manifest, calibration=calibration.digest)
            with folder.creating(manifest) as part:
                if calibration:
                    (part.parents[1] / manifest.calibration_file).write_bytes(calibration.contents)
                record.write(part.parents[1])
                self._write_part(plan, part, manifest, lens)
                if saving:
                    saving.result()  # No experiment appears without its lens.


def _model_record(source: ModelSource, anatomy: Anatomy) -> ModelRecord:
    assert anatomy.fingerprint is not None
    path = Path(source.name)
    is_local = path.is_absolute()
    return ModelRecord(
        name=f"./{path.name}" if is_local else source.name,
        path_digests=hide_path(path) if is_local else [],
        hooks=source.hooks,
        adapters=active_adapters(anatomy.model),
        fingerprint=anatomy.fingerprint,
        edits=[as_record(edit) for edit in anatomy.edits],
    )


def _manifest(
    plan: Plan, model: str, anatomy: Anatomy, captures: tuple[Capture, ...], lens: Lens | None
) -> Manifest:
    coordinates, sql_only = plan.encoder.coordinates(plan.options)
    return Manifest(
        id=uuid.uuid4().hex,
        model=model,
        settings=settings_of(
            plan.source, plan.options, plan.request, plan.prompter, plan.encoder.name
        ),
        shape=anatomy.shape,
        captures=captures,
        readouts=plan.request.readouts,
        row_readouts=plan.request.row_readouts,
        coordinates=coordinates,
        sql_only=sql_only,
        tilings=plan.tilings,
        frame=plan.prompter.frame,
        lens=lens.fingerprint if lens else None,
        created=datetime.now(UTC).isoformat(timespec="milliseconds"),
        versions={package: version(package) for package in ("fcdb", "torch", "transformers")},
        query_set=plan.builtin,
        pattern_rules=pattern_rules(anatomy, captures),
        is_encoder=anatomy.is_encoder,
    )
