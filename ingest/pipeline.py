"""Run an ingest from start to finish, and generate responses with an experiment's model."""

import uuid
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any

from fcdb.cluster import connect
from fcdb.errors import SettingsMismatchError, StoreError, UsageError
from fcdb.ingest.capturer import Capturer
from fcdb.ingest.encoded import QueryEncoder, Vocabulary
from fcdb.ingest.int8 import calibrate
from fcdb.ingest.options import IngestOptions
from fcdb.ingest.plan import Plan, experiment_name, make_plan, settings_of
from fcdb.ingest.predicting import Predictor
from fcdb.ingest.remote import capture_on_cluster
from fcdb.ingest.tokenising import token_limit
from fcdb.ingest.writer import background_writer
from fcdb.model.anatomy import Anatomy, fixed_tokens
from fcdb.model.fingerprint import require_same_by_steps
from fcdb.model.generation import greedy_tokens
from fcdb.model.hardware import takes_every_core
from fcdb.model.identity import open_model, require_same_source
from fcdb.model.linear_maps import read_embeddings, read_lens, store_projections
from fcdb.model.loaded_model import LoadedModel
from fcdb.model.modifications import active_adapters, describe_modifications
from fcdb.model.source import ModelSource, SavedModel
from fcdb.queries import QuerySet
from fcdb.queries.schema import report_faults
from fcdb.store.catalog_file import refresh_catalog
from fcdb.store.files import LENSES
from fcdb.store.folder import ExperimentFolder, require_outside_experiments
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


def execute(plan: Plan, reporter: Reporter) -> None:
    """Carry out a plan: load and check the model, then compute and commit its partitions."""
    reporter.say(str(plan))
    if reporter.quiet and plan.appended and plan.appended.is_repeat and not plan.unfinished:
        # Nothing shows that the earlier call was interrupted, so the user may have meant this one.
        warnings.warn(f"In {plan.folder.name!r}, {plan.appended.note}.", stacklevel=4)
    is_captured = not plan.work and not plan.part.n_queries and not plan.unpredicted
    if is_captured and plan.folder.lens_folder.exists() and not missing_projections(plan.folder):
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
            if plan.options.scheduler is None:
                _run_locally(plan, reporter)
            else:
                _run_on_cluster(plan, reporter)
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


def _run_locally(plan: Plan, reporter: Reporter) -> None:
    spare_bytes = plan.spare_bytes  # Measure this before the model is loaded.
    with (
        _open_capturer(plan, reporter) as capturer,
        reporter.progress("Capturing", plan.n_tokens) as advance,
        background_writer(
            plan.folder,
            plan.folder.manifest.captures,
            lambda partition, written: plan.folder.commit(partition, capturer.record | written),
            lambda: _prepare_storage(plan),
            wait_for_compression=takes_every_core(capturer.runner.anatomy.device),
            spare_bytes=spare_bytes,
        ) as submit,
    ):
        predictor = Predictor(plan.folder, capturer.runner) if plan.options.predictions else None
        for partition in plan.unpredicted:
            assert predictor is not None
            predictor.fill(partition)
            advance(partition.size.token)
        for partition in plan.work:
            submit(partition, capturer.compute(plan.folder, partition, predictor=predictor))
            advance(partition.size.token)


def _run_on_cluster(plan: Plan, reporter: Reporter) -> None:
    if not isinstance(plan.source, SavedModel):
        raise UsageError("Workers load the model themselves. Save it, and give its folder.")
    with connect(str(plan.options.scheduler)) as client:
        with _open_capturer(plan, reporter):
            _prepare_storage(plan)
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
def _open_capturer(plan: Plan, reporter: Reporter) -> Iterator[Capturer]:
    source, notes = plan.source, []
    if not plan.folder.exists():
        # Both read the weights, which look different while the model is open.
        _, notes = source.revision, source.describe_weights()
    with open_model(plan.folder, source, plan.options.dtype, plan.options.own_device) as anatomy:
        yield _set_up(plan, anatomy, notes, reporter)


def _set_up(plan: Plan, anatomy: Anatomy, weight_notes: list[str], reporter: Reporter) -> Capturer:
    """Check the model, store the new queries and the lens, and return a capturer.

    A new experiment is created here. `weight_notes` describes changes to the model's weights, and
    is added to the model's name in its manifest.
    """
    folder, model, dtype = plan.folder, anatomy.model, plan.options.dtype
    captures = plan.captures if folder.exists() else plan.request.captures(anatomy)
    capturer = Capturer(
        anatomy, plan.longest_run, captures, dtype, reporter, every_block=plan.options.predictions
    )
    texts = plan.source.tokenizer_contents.texts(anatomy.shape.n_vocab)

    def write_part(part: Path, manifest: Manifest, lens: Lens | None = None) -> None:
        embeddings = partial(read_embeddings, anatomy, lens)
        vocabulary = Vocabulary(texts, plan.prompter.special_ids, embeddings)
        plan.part.write(part, manifest, texts, plan.encoder.completer(vocabulary, plan.options))

    if not folder.exists():
        calibration = None
        if plan.options.store_dtype == "int8":
            queries = (query for window, _ in plan.part.windows() for query in window)
            runs = (run for query in queries for run in query.runs.values())
            known = (run.token_ids for run in runs if not run.is_provisional)
            calibration = calibrate(capturer.runner, known, captures)
        lens = read_lens(anatomy, texts, TOLERANCES[dtype])
        with RequestPool(1) as pool:
            saving = pool.submit(lens.save, folder.root / LENSES / lens.fingerprint)
            record = _model_record(plan.source, anatomy)
            if notes := "; ".join(describe_modifications(model) + weight_notes):
                reporter.say(f"{'Modified':<13} {notes}")
            label = f"{record.name} ({notes})" if notes else record.name
            manifest = _manifest(plan, label, anatomy, captures, lens)
            if calibration:
                manifest = replace(manifest, calibration=calibration.digest)
            with folder.creating(manifest) as part:
                if calibration:
                    (part.parents[1] / manifest.calibration_file).write_bytes(calibration.contents)
                record.write(part.parents[1])
                write_part(part, manifest, lens)
                saving.result()  # No experiment appears without its lens.
    elif plan.part.n_queries:
        with folder.appending() as part:
            write_part(part, folder.manifest)
    if not folder.lens_folder.exists():  # It was damaged, or the experiment was copied in.
        read_lens(anatomy, texts, TOLERANCES[dtype]).save(folder.lens_folder)
    store_projections(folder, anatomy)
    return capturer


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
    )


def _manifest(
    plan: Plan, model: str, anatomy: Anatomy, captures: tuple[Capture, ...], lens: Lens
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
        lens=lens.fingerprint,
        created=datetime.now(UTC).isoformat(timespec="milliseconds"),
        versions={package: version(package) for package in ("fcdb", "torch", "transformers")},
        query_set=plan.builtin,
    )


def require_same_length(folder: ExperimentFolder, max_new_tokens: int) -> None:
    """Raise if the experiment was generated with a different `max_new_tokens`."""
    folder.require_model()
    if folder.exists() and "max_new_tokens" in folder.query_columns():
        stored = folder.queries(["max_new_tokens"])["max_new_tokens"][0]
        if stored != max_new_tokens:
            raise SettingsMismatchError(
                f"Experiment {folder.name!r} was generated with `--max-new-tokens {stored}`. "
                "Use the same, or choose another `--name`."
            )


def generate_tokens(
    folder: ExperimentFolder,
    source: ModelSource,
    prompts: Mapping[str, list[int]],
    options: IngestOptions,
    max_new_tokens: int,
    reporter: Reporter,
) -> dict[str, list[int]]:
    """Load the model, and return the tokens that it generates greedily after each prompt.

    Both `prompts` and the result hold token ids by query id. If the experiment in `folder` exists,
    the model must be its model.
    """
    if not prompts:
        return {}
    limit = token_limit(source)
    if long := [id for id, tokens in prompts.items() if len(tokens) + max_new_tokens > limit]:
        remedy = f"A prompt and its response must fit in {limit:,} tokens. Shorten them."
        raise report_faults("The query set", [f"query {id!r} is too long" for id in long], remedy)
    runs = list(prompts.values())
    source.has_few_passes = False  # An earlier plan may have set it, but each token is a pass.
    with open_model(folder, source, options.dtype, options.own_device) as anatomy:
        if source.hooks:
            tokens = max(runs, key=len) + fixed_tokens(anatomy.model)[:1]
            require_same_by_steps(anatomy, tokens, options.dtype)
        new = greedy_tokens(anatomy.model, source.tokenizer, runs, max_new_tokens, reporter)
    return dict(zip(prompts, new, strict=True))
