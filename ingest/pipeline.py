"""An ingest from start to finish: plan, check, write, commit."""

from dataclasses import replace
from datetime import UTC, datetime
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from fcdb.errors import ModelError, StoreError
from fcdb.ingest.anatomy import Anatomy, dissect
from fcdb.ingest.capture import Batching, Captured, Method, capture, default_batching
from fcdb.ingest.control import ControlSampler
from fcdb.ingest.hardware import is_out_of_memory
from fcdb.ingest.lens_reader import read_lens
from fcdb.ingest.options import IngestOptions
from fcdb.ingest.plan import Plan, default_name, make_plan, settings_of
from fcdb.ingest.plan_tables import write_plan_part
from fcdb.ingest.prompting import vocabulary_texts
from fcdb.ingest.selfcheck import TOLERANCES, check_shared_stem
from fcdb.ingest.source import LoadedModel, ModelSource, SavedModel
from fcdb.ingest.writer import background_writer
from fcdb.queries import QuerySet
from fcdb.store.catalog import refresh_catalog
from fcdb.store.folder import LENSES, ExperimentFolder
from fcdb.store.layout import Partition
from fcdb.store.lens import Lens
from fcdb.store.manifest import Manifest
from fcdb.store.tables import RUN_SCALARS
from fcdb.terminal import Reporter


def find_model(model: Any, tokenizer: Any, options: IngestOptions) -> ModelSource:
    if isinstance(model, str | PathLike):
        return SavedModel(str(model), options.revision, options.trust_remote_code, tokenizer)
    return model if isinstance(model, ModelSource) else LoadedModel(model, tokenizer)


def prepare(root: Path, source: ModelSource, query_set: QuerySet, options: IngestOptions) -> Plan:
    name = default_name(source.name, query_set.stem) if options.name is None else options.name
    return make_plan(ExperimentFolder(root, name), source, query_set, options)


def execute(plan: Plan, reporter: Reporter) -> None:
    reporter.say(str(plan))
    if not plan.work and not plan.new_queries and plan.folder.lens_folder.exists():
        reporter.say("Everything is stored already.")
        return
    plan.require_room()
    try:
        with plan.folder.lock():
            plan.require_current()
            with plan.source.opened(plan.options.dtype, plan.options.device) as model:
                _run(plan, model, reporter)
    except OSError as error:
        raise StoreError(
            f"Writing to {plan.folder.root} failed: {error.strerror or error}. What was committed "
            "is safe. Put that right, then run the same command to resume."
        ) from error
    except KeyboardInterrupt:
        reporter.say("Stopped. Run the same command to resume.")
        raise
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise ModelError(
            "The device ran out of memory on a single query. Free some or change --device, then "
            "run the same command to resume; or use a new --name with fewer --partition-tokens."
        ) from error


def _run(plan: Plan, model: Any, reporter: Reporter) -> None:
    folder, source, dtype = plan.folder, plan.source, plan.options.dtype
    usable = [encoded for encoded in plan.queries if encoded.branchings]
    anatomy = dissect(model, np.resize(usable[0].branchings[0].stem[:, 0], 5).tolist())
    vocabulary = vocabulary_texts(source.tokenizer, anatomy.shape.n_vocab)
    if plan.options.control:
        _draw_controls(plan, model, vocabulary)
    batching = default_batching(anatomy, plan.tilings["token"].shard, source.context_length)
    verdict = check_shared_stem(anatomy, usable, batching, plan.options)
    reporter.say(f"{'Method':<13} {verdict.method}: {verdict.explanation}")

    if not folder.exists():
        lens = read_lens(anatomy, vocabulary, verdict.last_states, TOLERANCES[dtype])
        lens.save(folder.root / LENSES / lens.fingerprint)
        with folder.creating(_manifest(plan, anatomy, lens)) as part:
            write_plan_part(part, plan.new_queries, plan.new_partitions, vocabulary, 0)
        del lens
    elif plan.new_queries:
        with folder.appending() as part:
            n_planned = len(plan.queries) - len(plan.new_queries)
            write_plan_part(part, plan.new_queries, plan.new_partitions, vocabulary, n_planned)
    if not folder.lens_folder.exists():  # The experiment was copied from another database.
        lens = read_lens(anatomy, vocabulary, verdict.last_states, TOLERANCES[dtype])
        lens.save(folder.lens_folder)
        del lens
    refresh_catalog(folder.root)
    if plan.work:
        folder.activations().grow(plan.work[-1].stop)
        _capture_all(plan, anatomy, verdict.method, verdict.batching, reporter)


def _draw_controls(plan: Plan, model: Any, vocabulary: list[str]) -> None:
    embeddings = model.get_input_embeddings().weight.detach().cpu().float().numpy()
    sampler = ControlSampler(vocabulary, embeddings, plan.prompter.special_ids, plan.options.seed)
    for encoded in plan.new_queries:
        if encoded.branchings:
            encoded.branchings[0].tails["control"][0, 0] = sampler.draw(encoded)


def _manifest(plan: Plan, anatomy: Anatomy, lens: Lens) -> Manifest:
    return Manifest(
        model=plan.source.name,
        settings=settings_of(plan.source, plan.options, plan.prompter, plan.queries[0].query.kind),
        shape=anatomy.shape,
        tilings=plan.tilings,
        frame=plan.prompter.frame,
        lens=lens.fingerprint,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        versions={package: version(package) for package in ("fcdb", "torch", "transformers")},
    )


def _capture_all(
    plan: Plan, anatomy: Anatomy, method: Method, batching: Batching, reporter: Reporter
) -> None:
    def compute(partition: Partition) -> Captured:
        nonlocal batching
        runs = plan.folder.runs([partition.number], [*RUN_SCALARS, "token_ids"]).to_pylist()
        while True:
            try:
                return capture(anatomy, runs, partition.start, partition.size, method, batching)
            except RuntimeError as error:
                if not is_out_of_memory(error) or batching.max_tokens == 1:
                    raise
            batching = replace(batching, max_tokens=batching.max_tokens // 2)
            reporter.say(f"Out of memory: trying batches of {batching.max_tokens:,} tokens.")

    record = {"method": method, "device": anatomy.device.type}
    with (
        reporter.progress("Capturing", plan.size.token) as advance,
        background_writer(plan.folder, record) as submit,
    ):
        for partition in plan.work:
            submit(partition, compute(partition))
            advance(partition.size.token)
