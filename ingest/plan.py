"""What an ingest would do, worked out without the model's weights."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import reduce

import torch

from fcdb.errors import ModelError, QuerySetError, StoreError
from fcdb.ingest.options import IngestOptions
from fcdb.ingest.plan_tables import stored_name
from fcdb.ingest.planning import (
    PlannedPartition,
    default_partition_tokens,
    plan_partitions,
    planned_bytes,
)
from fcdb.ingest.resuming import new_queries, require_same_settings, resumed_prompter
from fcdb.model.aliases import short_name
from fcdb.model.hardware import weight_budget
from fcdb.model.prompting import Prompter
from fcdb.model.source import ModelSource
from fcdb.queries import LabelledQuery, QuerySet
from fcdb.queries.schema import report_faults
from fcdb.store.files import free_bytes
from fcdb.store.folder import ExperimentFolder
from fcdb.store.layout import VALUE_BYTES, Extent, Partition, choose_tilings
from fcdb.store.manifest import Settings, Tiling
from fcdb.store.tables import OK
from fcdb.studies.forced_completion.encoding import EncodedQuery, encode_query
from fcdb.terminal import human_size

# Room for the tables, the results and the rounding up of chunks.
DISK_MARGIN = 1.05
MAX_RUN_TOKENS = 32_768


@dataclass(frozen=True)
class Plan:
    folder: ExperimentFolder
    source: ModelSource
    mapping: str
    options: IngestOptions
    prompter: Prompter
    tilings: dict[str, Tiling]
    queries: list[EncodedQuery]
    new_queries: list[EncodedQuery]
    """Those that the experiment has not planned before."""
    new_partitions: list[PlannedPartition]
    unfinished: list[Partition]
    """Planned by an earlier ingest, but not committed."""
    made_from: tuple[int, int]
    """How many plan parts and commits the experiment had."""

    @property
    def work(self) -> list[Partition]:
        return self.unfinished + [entry.partition for entry in self.new_partitions]

    @property
    def size(self) -> Extent:
        return reduce(Extent.plus, (partition.size for partition in self.work), Extent())

    @property
    def n_bytes(self) -> int:
        """About how much is still to be written."""
        shape = self.source.expected_shape
        lens = 0 if self.folder.exists() else shape.n_vocab * shape.n_units * VALUE_BYTES
        return lens + planned_bytes(shape, self.size, self.options.dtype)

    def require_current(self) -> None:
        if _progress(self.folder) != self.made_from:
            raise StoreError(
                f"Another process has just written to experiment {self.folder.name!r}. "
                "Run the command again."
            )

    def require_room(self) -> None:
        needed, free = self.n_bytes * DISK_MARGIN, free_bytes(self.folder.root)
        if needed > free:
            raise StoreError(
                f"This ingest needs {human_size(needed)}, but the disk that holds "
                f"{self.folder.root} has {human_size(free)} free. Free some space, put --db on "
                "another disk, take fewer queries with --limit, or keep less with --attention."
            )
        shape, room = self.source.expected_shape, weight_budget(torch.device("cpu"))
        largest = max((planned_bytes(shape, part.size, "float32") for part in self.work), default=0)
        if 2 * largest > room:
            raise StoreError(
                f"The longest query's activations take {human_size(largest)}, too much for this "
                "machine's memory. Use --attention readout or none, or shorten it."
            )

    def __str__(self) -> str:
        shape, dtype = self.source.expected_shape, self.options.dtype
        device, weights = self.source.placement(dtype, self.options.own_device)
        held = str(weights).removeprefix("torch.")
        precision = dtype if held == dtype else f"{dtype}, from weights held in {held}"
        precision += "" if dtype == "float32" else ", with attention in float32"
        where = self.options.scheduler or (self.options.device_map and "every GPU") or device
        lines = {
            "Experiment": f"{self.folder.name} in {self.folder.root}",
            "Model": f"{self.source.name}: {shape.n_layers} blocks, {shape.n_units} units, "
            f"{shape.n_heads} heads",
            "Precision": f"{precision}, on {where}",
            "Columns": self.mapping,
            "Queries": f"{len(self.queries):,}, of which {len(self.new_queries):,} are new",
            "To compute": f"{self.size.token:,} tokens, in {len(self.work):,} partition(s)",
            "Planned size": f"{human_size(self.n_bytes)} before compression, "
            f"with {human_size(free_bytes(self.folder.root))} free",
        }
        return "\n".join([*(f"{k:<13} {v}" for k, v in lines.items()), *self._notes()])

    def __repr__(self) -> str:
        return str(self)

    def _notes(self) -> list[str]:
        skipped = Counter(q.status for q in self.queries if q.status != OK)
        notes = [f"{'Skipped':<13} {count:,}: {status}" for status, count in skipped.items()]
        if unfound := [q for q in self.queries if q.missing_keywords]:
            notes.append(
                f"{'Keywords':<13} not found in {len(unfound):,} prompts, such as "
                f"{unfound[0].missing_keywords[0]!r} in {unfound[0].query.id}; "
                "see queries.missing_keywords"
            )
        columns = dict.fromkeys(name for q in self.new_queries for name in q.query.extras)
        if renamed := [f"{c} as {stored_name(c)}" for c in columns if stored_name(c) != c]:
            notes.append(f"{'Columns':<13} stored under other names: {', '.join(renamed)}")
        return notes


def default_name(model: str, stem: str | None) -> str:
    """The model's short name, followed by the query file's.

    >>> default_name("openai-community/gpt2", "My facts")
    'gpt2-my-facts'
    """
    name = short_name(model) + ("" if stem is None else f"-{stem.lower()}")
    return re.sub(r"[^a-z0-9_.+]+", "-", name).strip("-.+")[:100] or "experiment"


def settings_of(
    source: ModelSource, options: IngestOptions, prompter: Prompter, kind: str
) -> Settings:
    return Settings(
        revision=source.revision,
        tokenizer=source.tokenizer_digest,
        dtype=options.dtype,
        bos=prompter.bos_id is not None,
        template=options.template,
        join=options.join,
        control=options.control,
        seed=options.seed,
        kind=kind,
        attention=options.attention,
        tokenizer_rules=prompter.rules_digest,
        chat_template=prompter.chat_template_digest,
        special_tokens=options.special_tokens,
    )


def prompter_for(folder: ExperimentFolder, source: ModelSource, options: IngestOptions) -> Prompter:
    """A prompter for a new experiment, or one that is checked against the stored experiment."""
    if folder.exists():
        return resumed_prompter(folder, source, options)
    return Prompter.create(source.tokenizer, source.config, options)


def make_plan(
    folder: ExperimentFolder, source: ModelSource, query_set: QuerySet, options: IngestOptions
) -> Plan:
    """Tokenise the queries and fit them to what `folder` holds. Nothing is written."""
    queries, kind = query_set.queries[: options.limit], query_set.queries[0].kind
    options = replace(options, control=options.control and kind == "pairs")
    source.placement(options.dtype, options.own_device)
    made_from = _progress(folder)
    stored = folder.manifest if folder.exists() else None
    if stored is None and folder.path.exists():
        raise StoreError(f"{folder.path} exists, but is not an experiment. Choose another --name.")
    prompter = prompter_for(folder, source, options)
    if stored:
        require_same_settings(folder, source, settings_of(source, options, prompter, kind))
    encoded = [encode_query(query, prompter, control=options.control) for query in queries]
    require_usable(encoded, source)

    shape = source.expected_shape
    tokens = options.partition_tokens or default_partition_tokens(shape)
    tilings = stored.tilings if stored else choose_tilings(shape, tokens)
    earlier = folder.partitions() if stored else []
    new = new_queries(folder, encoded) if stored else encoded
    return Plan(
        folder=folder,
        source=source,
        mapping=query_set.mapping,
        options=options,
        prompter=prompter,
        tilings=tilings,
        queries=encoded,
        new_queries=new,
        new_partitions=plan_partitions(
            new, tilings, earlier[-1] if earlier else None, options.attention
        ),
        unfinished=_unfinished(folder, earlier, queries) if stored else [],
        made_from=made_from,
    )


def _unfinished(
    folder: ExperimentFolder, planned: list[Partition], queries: list[LabelledQuery]
) -> list[Partition]:
    """The uncommitted partitions that hold one of these queries."""
    stored = folder.queries(["query_id", "partition"])
    wanted = stored["partition"][stored["query_id"].isin([query.id for query in queries])]
    due = set(wanted) - set(folder.committed())
    return [partition for partition in planned if partition.number in due]


def _progress(folder: ExperimentFolder) -> tuple[int, int]:
    return len(folder.plan_parts()), len(folder.committed())


def require_usable(encoded: list[EncodedQuery], source: ModelSource) -> None:
    limit = min(source.context_length or MAX_RUN_TOKENS, MAX_RUN_TOKENS)
    if long := [q for q in encoded if q.longest_run > limit]:
        faults = [f"query {q.query.id!r} is too long: {q.longest_run:,} tokens" for q in long]
        remedy = (
            f"fcdb can give this model at most {limit:,} tokens. Shorten or remove these queries."
        )
        raise report_faults("The query set", faults, remedy)
    if not any(q.branchings for q in encoded):
        raise QuerySetError(
            f"No query can be run: in {encoded[0].query.id!r}, for one, {encoded[0].status}. "
            "Give answers that differ in a token; ending each with a full stop is often enough."
        )
    pieces = (part for q in encoded for b in q.branchings for part in (b.stem, *b.tails.values()))
    if max(part[:, 0].max(initial=0) for part in pieces) >= source.expected_shape.n_vocab:
        raise ModelError(
            f"The tokenizer gives tokens that {source.name} has no embedding for. "
            "Use the tokenizer that belongs to the model."
        )
