"""Plan an ingest without loading the model's weights."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import reduce
from heapq import nlargest
from itertools import islice
from typing import Any

import numpy as np
import torch

from fcdb.errors import StoreError, spelled
from fcdb.ingest import costs
from fcdb.ingest.appending import AppendedRows, number_rows, with_stored_layers
from fcdb.ingest.editing import checked_edits
from fcdb.ingest.encoded import QueryEncoder
from fcdb.ingest.options import IngestOptions
from fcdb.ingest.placement import Placer
from fcdb.ingest.plan_part import PlanPart
from fcdb.ingest.predicting import prediction_bytes, unpredicted
from fcdb.ingest.remote import workers_use_cpu
from fcdb.ingest.request import CaptureRequest
from fcdb.ingest.resuming import (
    StoredQueries,
    prompter_for,
    require_same_settings,
    require_todays_default_set,
)
from fcdb.ingest.tokenising import Tally, windows
from fcdb.ingest.writer import MAX_PENDING
from fcdb.model.hardware import WEIGHT_SHARE, pass_tokens, takes_every_core, weight_budget
from fcdb.model.options import short_name
from fcdb.model.prompting import Prompter
from fcdb.model.source import ModelSource, SavedModel
from fcdb.queries import QuerySet
from fcdb.queries.schema import repeated_ids
from fcdb.store.files import free_bytes
from fcdb.store.folder import ExperimentFolder
from fcdb.store.layout import Extent, Indices, Partition, choose_tilings
from fcdb.store.locations import Location
from fcdb.store.manifest import Settings, Tiling, needs_causal_model
from fcdb.store.parquet import TOKEN_PREFIX
from fcdb.store.sites import ATTENTION, Capture
from fcdb.store.subsets import describe_choice
from fcdb.terminal import human_size

# Room for the tables, the results and the rounding up of chunks.
DISK_MARGIN = 1.05
# Beyond this many tokens, a float32 copy of half-precision weights repays the time that it takes.
MAX_SHORT_INGEST_TOKENS = 2**14


@dataclass(frozen=True)
class Plan:
    """The work that an ingest would do. Print it to see what would be computed and stored.

    It holds the ingest's settings, the newly tokenised queries and the partitions to compute.
    """

    folder: ExperimentFolder
    source: ModelSource
    encoder: QueryEncoder
    mapping: str
    builtin: str | None
    """The query set's name, if it ships with fcdb."""
    options: IngestOptions
    request: CaptureRequest
    prompter: Prompter
    captures: tuple[Capture, ...]
    """The arrays to store. For a new experiment, their sizes come from the model's config."""
    tilings: dict[str, Tiling]
    tally: Tally
    part: PlanPart
    """The queries that the experiment has not planned before."""
    unfinished: list[Partition]
    """The partitions that an earlier ingest planned but did not commit."""
    unpredicted: list[Partition]
    """The stored partitions that must run again, for the predictions that they lack."""
    made_from: object
    """The experiment's state when the plan was made, to detect another process's writes."""
    appended: AppendedRows | None = None
    """How the rows got their ids, if they are appended to an experiment that exists."""

    @property
    def work(self) -> list[Partition]:
        """The partitions to compute: those that an earlier ingest left unfinished, then the new."""
        return self.unfinished + self.part.partitions

    @property
    def size(self) -> Extent:
        """The total numbers of tokens, attention pairs and readout rows in `work`."""
        return reduce(Extent.plus, (partition.size for partition in self.work), Extent())

    @property
    def n_tokens(self) -> int:
        """The number of tokens to compute, for their activations or only for their predictions."""
        return self.size.token + sum(partition.size.token for partition in self.unpredicted)

    @property
    def n_bytes(self) -> int:
        """An estimate of the bytes still to be written."""
        weights = costs.lens_bytes(self.source) + costs.projection_bytes(self.source, self.captures)
        weights = 0 if self.folder.exists() else weights
        return weights + costs.stored_bytes(self.captures, self.size, self.options)

    @property
    def longest_run(self) -> Indices:
        """The token ids of the longest run that may be computed."""
        longest = np.array(self.tally.longest_run, np.int64)
        # These can hold queries that were not given this time.
        if earlier := self.unfinished + self.unpredicted:
            return max(longest, longest_stored_run(self.folder, earlier), key=len)
        return longest

    def require_current(self) -> None:
        """Raise if another process has written to the experiment since the plan was made."""
        if _progress(self.folder) != self.made_from:
            raise StoreError(
                f"Another process has just written to experiment {self.folder.name!r}. "
                "Run the command again."
            )

    def require_room(self) -> None:
        """Raise if the ingest does not fit in this machine's memory or on its disk."""
        self.source.require_room(self.options.dtype, self.options.own_device)
        needed, free = self.n_bytes * DISK_MARGIN, free_bytes(self.folder.root)
        if needed > free:
            raise StoreError(
                f"This ingest needs {human_size(needed)}, but the disk that holds "
                f"{self.folder.root} has {human_size(free)} free. Free some space, put `--db` on "
                "another disk, take fewer queries with `--limit`, or keep less with `--layers`, "
                "`--tokens` or `--attention`."
            )
        if (spare := self.spare_bytes) < 0:
            memory = self.memory
            raise StoreError(
                f"This ingest takes {memory}. That is too much for this machine's memory of "
                f"{human_size(memory.on_host + spare)}. Use `--attention readout`, "
                "`--attention none`, fewer `--layers`, or `--max-tokens`."
            )

    @property
    def spare_bytes(self) -> float:
        """The bytes of host memory left at the ingest's estimated peak, negative if it is short."""
        return weight_budget(torch.device("cpu")) / WEIGHT_SHARE - self.memory.on_host

    @property
    def memory(self) -> costs.Memory:
        """An estimate of the ingest's peak memory."""
        held = self.source.placement(self.options.dtype, self.options.own_device)
        is_on_cpu = held.device.type == "cpu"
        # One is computed while others are written, unless the passes leave no core for that.
        n_held = 1 if takes_every_core(held.device) else MAX_PENDING + 1
        sizes = nlargest(n_held, (costs.held_bytes(self.captures, p.size) for p in self.work))
        n_tokens = max(
            (partition.size.token for partition in self.work + self.unpredicted), default=0
        )
        budget = pass_tokens(held.device, self.source.expected_shape.n_units, held.is_streamed)
        longest = len(self.tally.longest_run)
        of_pass = costs.pass_bytes(self.source, self.captures, longest, min(n_tokens, budget))
        if self.options.predictions:
            of_pass += prediction_bytes(self.source, n_tokens)
        # The lens is a view of float32 weights on a CPU, and otherwise a copy.
        is_lens_copied = not (self.folder.exists() or (is_on_cpu and held.dtype == torch.float32))
        return costs.Memory(
            weights=held.n_bytes,
            of_pass=of_pass + held.n_transient_bytes if self.n_tokens else 0,
            results=costs.result_bytes(sizes, self.options.store_dtype, on_cpu=is_on_cpu),
            is_on_cpu=is_on_cpu,
            at_start=max(costs.lens_bytes(self.source) * is_lens_copied, held.n_mapped_bytes),
        )

    def __str__(self) -> str:
        shape, dtype = self.source.expected_shape, self.options.dtype
        placement = self.source.placement(dtype, self.options.own_device)
        held = str(placement.dtype).removeprefix("torch.")
        precision = dtype if held == dtype else f"{dtype}, from weights held in {held}"
        precision += "" if dtype == "float32" else ", with attention scores in float32"
        is_spread = self.options.device_map == "auto" and not placement.is_streamed
        where = self.options.scheduler or ("every GPU" if is_spread else placement.device)
        free = free_bytes(self.folder.root)
        room = "" if free == math.inf else f", with {human_size(free)} free"
        n_blocks = (
            shape.n_layers if self.options.predictions else costs.blocks_needed(self.captures)
        )
        n_partitions = len(self.work) + len(self.unpredicted)
        lines = {
            "Experiment": f"{self.folder.name} in {self.folder.root}",
            "Model": f"{self.source.name}: {shape.n_layers} blocks, {shape.n_units} units, "
            f"{shape.n_heads} heads",
            "Precision": f"{precision}, on {where}",
            "Columns": self.mapping,
            "Queries": f"{self.tally.n_queries:,}, of which {self.part.n_queries:,} are new",
            "To store": self._describe_captures(),
            "To compute": f"{self.n_tokens:,} tokens, in {n_partitions:,} partition(s), "
            f"through {n_blocks} of {shape.n_layers} blocks",
            "Memory": str(self.memory),
            "Planned size": f"{human_size(self.n_bytes)} before compression{room}",
        }
        notes = self.tally.notes()
        if self.options.edits:
            notes.insert(0, ("Edits", "; ".join(map(str, self.options.edits))))
        if self.appended and self.appended.note:
            notes.insert(0, ("Appended", self.appended.note))
        if self.encoder.can_gain_runs:
            longest = "The sizes above are for responses of the greatest length"
            notes.insert(0, ("To generate", f"{self.part.n_runs:,} responses. {longest}"))
        if placement.is_streamed:
            how = "the blocks are streamed from the checkpoint, which is read again in every pass"
            notes.insert(0, ("Weights", how))
        labels = {n: f.name.removeprefix(TOKEN_PREFIX) for n, f in self.part.token_labels().items()}
        if labels:
            notes.append(("Token labels", ", ".join(labels.values())))
        columns = {name: field.name for name, field in self.part.user_columns().items()} | labels
        if renamed := [f"{name} as {stored}" for name, stored in columns.items() if stored != name]:
            notes.append(("Renamed", f"columns are stored under other names: {', '.join(renamed)}"))
        if as_text := self.part.numbers_kept_as_text():
            remedy = "To store numbers, ingest under a new `--name`"
            notes.append(("Kept as text", f"{', '.join(as_text)}, as stored already. {remedy}"))
        report = "\n".join(f"{label:<13} {text}" for label, text in (*lines.items(), *notes))
        return spelled(report)

    def __repr__(self) -> str:
        return str(self)

    def _describe_captures(self) -> str:
        captures = self.folder.manifest.stored if self.folder.exists() else self.captures
        sites = describe_choice({c.site: c.layers for c in captures if c.site != ATTENTION})
        kept = f"tokens: {', '.join(self.request.tokens)}; attention: {self.request.attention}"
        dtype: str = self.options.store_dtype
        if dtype == "int8" and self.request.attention != "none":
            dtype += ", but attention weights in float16"
        also = "; and predictions" if self.options.predictions else ""
        return f"{sites}; {kept}; in {dtype}{also}"


def longest_stored_run(folder: ExperimentFolder, partitions: list[Partition]) -> Indices:
    """Return the token ids of the longest run in some planned partitions."""
    lengths = folder.runs([p.number for p in partitions], ["n_tokens", "partition"])
    partition = lengths["partition"][int(np.argmax(lengths["n_tokens"]))].as_py()
    runs = folder.runs([partition], ["token_ids"])["token_ids"].to_pylist()
    return np.array(max(runs, key=len), np.int64)


def experiment_name(root: Location, source: ModelSource, stem: str | None) -> str:
    """Return the default name: the model's short name, any revision, and the query file's `stem`.

    A branch or tag other than main is included, unless the experiment named without it already has
    these weights. A commit hash is included only if other weights have taken that shorter name. An
    existing experiment with the revision in its name is always preferred.
    """
    model, asked = source.name, source.asked_revision
    plain = ExperimentFolder(root, default_name(model, stem))
    if asked is None or asked == "main":
        return plain.name
    is_commit = asked == source.revision
    label = "+".join(part[:8] for part in asked.split("+")) if is_commit else asked
    own = ExperimentFolder(root, default_name(model, label, stem))
    is_plain = plain.manifest.settings.revision == source.revision if plain.exists() else is_commit
    return plain.name if is_plain and not own.exists() else own.name


def default_name(model: str, *parts: str | None) -> str:
    """Return the model's short name, followed by the parts that are given.

    >>> default_name("openai-community/gpt2", "refs/pr/7", None, "My facts")
    'gpt2-refs-pr-7-my-facts'
    """
    name = "-".join(part.lower() for part in (short_name(model), *parts) if part is not None)
    return re.sub(r"[^a-z0-9_.+]+", "-", name).strip("-.+")[:100] or "experiment"


def settings_of(
    source: ModelSource,
    options: IngestOptions,
    request: CaptureRequest,
    prompter: Prompter,
    kind: str,
) -> Settings:
    """Return the settings that the manifest records, and that a resumed ingest must match.

    `kind` is the name of the study.
    """
    return Settings(
        revision=source.revision,
        tokenizer=source.tokenizer_contents.vocabulary_digest(),
        dtype=options.dtype,
        bos=prompter.bos_id is not None or any(prompter.enclosing or ()),
        template=options.template,
        join=options.join,
        control=options.control,
        seed=options.seed,
        kind=kind,
        attention=request.attention,
        tokenizer_rules=source.tokenizer_contents.rules_digest(),
        chat_template=prompter.chat_template_digest,
        special_tokens=options.special_tokens,
        sites=request.sites,
        layers=request.layers,
        tokens=request.tokens,
        store_dtype=options.store_dtype,
        max_tokens=options.max_tokens,
        system=options.system,
        prefix=options.prefix,
        template_args=options.template_args or None,
        edits=[str(edit) for edit in checked_edits(options, source.expected_shape)] or None,
    )


def make_plan(
    folder: ExperimentFolder,
    source: ModelSource,
    encoder: QueryEncoder,
    query_set: QuerySet,
    options: IngestOptions,
    append: bool = False,
) -> Plan:
    """Tokenise the queries, and plan those that `folder` lacks. Nothing is written.

    With `append`, the queries follow the stored ones, and need not include them.
    """
    options, shape = encoder.with_defaults(options), source.expected_shape
    if source.is_encoder and (encoder.needs_causal_model or options.predictions):
        what = "`--predictions`" if options.predictions else f"The study {encoder.name!r}"
        raise needs_causal_model(source.name, what)
    request = CaptureRequest.of(options, encoder, source)
    # A wrong device or edit fails before tokenising.
    checked_edits(options, shape)
    held = source.placement(options.dtype, options.own_device)
    on_cpu = held.device.type == "cpu"
    made_from = _progress(folder)
    append = append and folder.exists()
    if append and options.layers is None:
        request = with_stored_layers(request, folder.manifest)
    if not folder.exists() and folder.path.exists():
        raise StoreError(
            f"{folder.path} exists, but is not an experiment. Choose another `--name`."
        )
    if query_set.builtin == "builtin:constraints":
        require_todays_default_set(folder)
    prompter = prompter_for(folder, source, options)
    if folder.exists():
        source.recognise(folder.manifest.settings.revision)
        asked = settings_of(source, options, request, prompter, encoder.name)
        if append and options.edits is None:
            asked = replace(asked, edits=folder.manifest.settings.edits)
        require_same_settings(folder, source, asked, request.readouts)
        captures, tilings = folder.manifest.captures, folder.manifest.tilings
    else:
        captures = request.expected_captures(source)
        if options.scheduler and not options.partition_tokens and isinstance(source, SavedModel):
            on_cpu = workers_use_cpu(options)
        tokens = options.partition_tokens or costs.default_partition_tokens(
            captures, on_cpu=on_cpu, is_streamed=held.is_streamed
        )
        widest = max(capture.width for capture in captures if capture.axis != "pair")
        tilings = choose_tilings(widest, shape.n_heads, tokens)

    def digest_of(row: Any) -> str:
        return encoder.encode(row, prompter, options).digest

    rows: Iterable[Any] = query_set.queries
    appended = number_rows(folder, islice(rows, options.limit), digest_of) if append else None
    rows = appended.rows if appended else rows
    stored = StoredQueries(folder, encoder, appended.stored_ids if appended else None)
    tally = Tally()
    layout = (request.readouts, request.row_readouts, request.attention)
    placer = Placer(tilings, *layout, stored.partitions, skip_first=not source.is_encoder)
    part = PlanPart(encoder.columns, folder.n_queries(), folder.query_columns())
    for window in windows(rows, encoder, prompter, source, options, tally):
        if new := stored.gaining_runs(window) + stored.new_among(window):
            if append:
                for run in stored.runs_that_begin_like(new):
                    placer.remember(run)
            elif not part.n_runs:  # Only an ingest that adds queries needs the stored prefixes.
                for run in stored.runs_with_long_stems():
                    placer.remember(run)
            part.add(new, list(placer.place(new)))
    if part.n_queries and not append:
        stored.require_all_given()
    _require_distinct_ids(tally, part)
    tally.add_remarks(stored.remarks)
    plan = Plan(
        folder=folder,
        source=source,
        encoder=encoder,
        mapping=query_set.mapping,
        builtin=query_set.builtin,
        options=options,
        request=request,
        prompter=prompter,
        captures=captures,
        tilings=tilings,
        tally=tally,
        part=part,
        unfinished=stored.unfinished(of_all=append or encoder.can_gain_runs),
        unpredicted=unpredicted(folder) if options.predictions else [],
        made_from=made_from,
        appended=appended,
    )
    source.has_few_passes = plan.n_tokens <= MAX_SHORT_INGEST_TOKENS
    memory = plan.memory
    source.reserved_bytes = memory.on_host - (memory.weights if memory.is_on_cpu else 0)
    return plan


def _require_distinct_ids(tally: Tally, part: PlanPart) -> None:
    if suspects := tally.repeated_hashes():
        ids = (query.id for queries, _ in part.windows() for query in queries)
        counts = Counter(query_id for query_id in ids if hash(query_id) in suspects)
        if repeated := [query_id for query_id, count in counts.items() if count > 1]:
            raise repeated_ids(repeated)


def _progress(folder: ExperimentFolder) -> object:
    now = ExperimentFolder(folder.root, folder.name)  # Several calls replace the manifest.
    return len(now.plan_parts()), len(now.written()), now.exists() and now.manifest
