"""Checking that an ingest continues an experiment: the same settings, queries and tokens."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from datetime import datetime, timedelta
from itertools import zip_longest
from shlex import quote
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fcdb.errors import QuerySetError, SettingsMismatchError
from fcdb.ingest.encoded import EncodedQuery, QueryEncoder, Remark
from fcdb.ingest.placement import MIN_SHARED_TOKENS, stored_prompt
from fcdb.ingest.plan_part import stored_list_name, stored_name
from fcdb.model.options import PromptOptions
from fcdb.model.prompting import Prompter
from fcdb.model.source import ModelSource
from fcdb.queries.cells import with_plain_spaces
from fcdb.queries.messages import ASSISTANT_ROLES
from fcdb.queries.numbers import is_same_cell
from fcdb.store.files import cached_by_file, reading
from fcdb.store.folder import ExperimentFolder
from fcdb.store.layer_choice import every_layer
from fcdb.store.layout import Partition
from fcdb.store.locations import Location
from fcdb.store.manifest import Manifest, Settings
from fcdb.store.model_record import model_location
from fcdb.store.parquet import (
    CHARACTER_OFFSETS,
    PATH_LISTS,
    QUERIES,
    read_batches,
    read_footer,
    read_matching,
    read_table,
)
from fcdb.store.plan import columns_of, rows_in

_PARTITIONS_AT_ONCE = 32
_LISTED = ["query_id", "query_hash", "partition", "ordinal"]
# Up to this many queries of a part are cached, and this many ids are looked up by row group.
_FEW_QUERIES = 1024
# An append looks for shared prefixes in this many partitions of each kind, and more if it is large.
_SEARCHED_PARTITIONS, _QUERIES_PER_SEARCHED_PARTITION = 8, 64
# From the UTC day on which an experiment was created to the local day on which it was planned.
_DAY_OFFSETS = (0, -1, 1, -2)
# Older experiments may not record these. Their stored tokens are compared instead.
_OPTIONAL_SETTINGS = ("tokenizer_rules", "chat_template", "special_tokens")
_UNMARKED_CALLS = Remark(
    "Stored calls",
    "",
    " stored chats have tool calls with no span, which `mean` leaves out. To mark those too, "
    "ingest under a new `--name`",
)


def prompter_for(folder: ExperimentFolder, source: ModelSource, options: PromptOptions) -> Prompter:
    """Return the prompter that turns queries into tokens under `options`.

    A chat template may print today's date. If the experiment exists with the same chat options, its
    original date is used, and `SettingsMismatchError` is raised if the template has changed.
    """
    stored = folder.manifest.settings if folder.exists() else None
    asked = (options.template, options.system, options.prefix, options.template_args or None)
    used = stored and (stored.template, stored.system, stored.prefix, stored.template_args)
    if options.template != "chat" or used != asked:
        return Prompter.create(source.tokenizer, source.config, options)
    manifest = folder.manifest
    created = datetime.fromisoformat(manifest.created).date()
    for offset in _DAY_OFFSETS:
        day = created + timedelta(days=offset)
        prompter = Prompter.create(source.tokenizer, source.config, options, day)
        has_same_source = manifest.settings.chat_template in (None, prompter.chat_template_digest)
        if has_same_source and prompter.frame == manifest.frame:
            return prompter
    raise SettingsMismatchError(
        f"Experiment {folder.name!r} was captured with another chat template than {source.name} "
        "has now. Use the same model and template, or choose another `--name`."
    )


def require_todays_default_set(folder: ExperimentFolder) -> None:
    """Raise `SettingsMismatchError` if the experiment exists and was made by fcdb 0.1.0.

    That version's built-in queries differ from the current ones.
    """
    if folder.exists() and folder.manifest.settings.tokenizer_rules is None:
        raise SettingsMismatchError(
            f"Experiment {folder.name!r} was made by fcdb 0.1.0, whose built-in queries were not "
            "today's. It can still be read, analysed and patched. For today's, choose another "
            f"`--name`, or first run `fcdb rm {folder.name}`."
        )


def require_same_settings(
    folder: ExperimentFolder, source: ModelSource, asked: Settings, readouts: list[str]
) -> None:
    """Raise SettingsMismatchError if `asked` or `readouts` differ from the experiment's own.

    `source` is the model of this ingest, and is used only to word the message.
    """
    stored = folder.manifest.settings
    if folder.manifest.n_extensions and not _lacking(folder.manifest, asked):
        # The options of the first ingest still describe a part of it, and all of it grows.
        asked = replace(asked, sites=stored.sites, layers=stored.layers)
        asked = replace(asked, attention=stored.attention) if asked.attention == "none" else asked
    differences = [
        "other tokenizer rules (its merges, normaliser or added tokens)"
        if name == "tokenizer_rules"
        else f"{name} {_brief(old)}, not {_brief(new)}"
        for name, old in asdict(stored).items()
        if old != (new := getattr(asked, name))
        and not (name in _OPTIONAL_SETTINGS and None in (old, new))
    ]
    if folder.manifest.readouts != readouts and stored.kind == asked.kind:
        differences.append(f"the readouts {folder.manifest.readouts}, not {readouts}")
    if not differences:
        return
    if folder.manifest.model != source.name and stored.revision != asked.revision:
        differences = [f"the model {folder.manifest.model}, not {source.name}"]
        if model_location(folder) == source.name:
            differences = [f"other weights or configuration than {source.name} has now"]
    on_hub = model_location(folder) == source.name and stored.hub_commit and asked.hub_commit
    pin = (
        f" (`--revision {quote(stored.revision)}`)"
        if on_hub and stored.revision != asked.revision
        else ""
    )
    extend = ""
    if _lacking(folder.manifest, asked) and stored.revision == asked.revision:
        extend = " To add layers or sites to it, run `extend`."
    raise SettingsMismatchError(
        f"Experiment {folder.name!r} was captured with {'; '.join(differences)}. "
        f"Use the same model and settings{pin}, or choose another `--name`.{extend}"
    )


def _lacking(manifest: Manifest, asked: Settings) -> bool:
    """Return whether an ingest asks for a layer of a site that the experiment does not store."""
    layers = asked.layers or {site: every_layer(site, manifest.shape) for site in asked.sites}
    return any({*layers[site]} - {*manifest.layers_by_site.get(site, ())} for site in asked.sites)


def _brief(setting: object) -> str:
    text = repr(setting)
    return text if len(text) <= 80 else f"{text[:50]} ... {text[-25:]}"


def listed_queries(part: Location) -> Iterable[pa.Table | pa.RecordBatch]:
    """Return the id, hash, partition and ordinal of the queries in a part of a plan, in batches."""
    few = _few_queries(file := part / "queries.parquet")
    return read_batches(file, _LISTED) if few is None else [few]


def find_queries(folder: ExperimentFolder, ids: Sequence[str]) -> pa.Table:
    """Return the rows of `listed_queries` that have one of these ids, in order."""
    wanted = pa.array(ids, pa.string())
    found = [QUERIES.empty_table().select(_LISTED)]
    for part in folder.plan_parts() if ids else ():
        if (rows := _few_queries(file := part / "queries.parquet")) is None:
            if len(ids) <= _FEW_QUERIES:
                rows = read_matching(file, _LISTED, {"query_id": wanted})
            else:
                rows = read_table(file, columns=_LISTED, filters=pc.field("query_id").isin(wanted))
        found.append(rows)
    rows = pa.concat_tables(found)
    return rows.filter(pc.is_in(rows["query_id"], wanted))


def _few_queries(file: Location) -> pa.Table | None:
    """Return the listed columns of a small file, or None for a large one.

    They are cached, since a loop of appends would otherwise open all its earlier parts each time.
    """
    with reading(file):
        return _cached_queries(file) if read_footer(file).n_rows <= _FEW_QUERIES else None


@cached_by_file(2**12)
def _cached_queries(file: Location) -> pa.Table:
    columns = QUERIES.empty_table().select(_LISTED).schema  # A part that adds runs has no rows.
    return pa.Table.from_batches(read_batches(file, _LISTED, _FEW_QUERIES), columns)


class StoredQueries:
    """An index of the queries that earlier ingests planned, against which a new one is checked.

    It holds a hash of each query's id and contents, its partition, and whether this ingest has
    given it again. It is empty for a new experiment. The query set of an ingest may equal the
    stored one, be a subset of it, or extend it. With `only`, it holds just the queries with those
    ids, which is all that an append needs.
    """

    def __init__(
        self, folder: ExperimentFolder, encoder: QueryEncoder, only: Sequence[str] | None = None
    ) -> None:
        self._folder, self._encoder = folder, encoder
        self.partitions = folder.partitions()
        found = [np.empty((4, 0), np.int64)]
        every = (rows for part in folder.plan_parts() for rows in listed_queries(part))
        for rows in every if only is None else [find_queries(folder, only)]:
            hashes = [list(map(hash, rows[name].to_pylist())) for name in _LISTED[:2]]
            numbers = [rows[name].fill_null(-1).to_numpy() for name in _LISTED[2:]]
            found.append(np.array([*hashes, *numbers], np.int64))
        self._ids, self._digests, self._partition_of, self._ordinals = np.concatenate(found, axis=1)
        self._order = np.argsort(self._ids)
        self._is_given = np.zeros(len(self._ids), bool)
        self.remarks: list[Remark] = []

    def __len__(self) -> int:
        return len(self._ids)

    def new_among(self, queries: list[EncodedQuery]) -> list[EncodedQuery]:
        """Return the queries that are not stored yet, and mark the others as given in this ingest.

        Raise if a stored query has changed, or if its id is given twice.
        """
        if not len(self):
            return queries
        ids = np.array([hash(query.id) for query in queries])
        nearest = np.searchsorted(self._ids, ids, sorter=self._order).clip(max=len(self) - 1)
        new, unproven = [], {}
        for query, id_hash, row in zip(queries, ids, self._order[nearest].tolist(), strict=True):
            if self._ids[row] != id_hash:
                new.append(query)
                continue
            if self._is_given[row]:
                raise QuerySetError(f"Several queries have the id {query.id!r}. Give each its own.")
            self._is_given[row] = True
            # Digests of the first release depend on the types of the columns.
            if self._digests[row] != hash(query.digest) or not query.has_whole_digest:
                unproven[int(self._ordinals[row])] = query
        if unproven:
            self._require_as_stored(unproven)
        return new

    def gaining_runs(self, queries: list[EncodedQuery]) -> list[EncodedQuery]:
        """Return those of the queries that are stored but lack runs, each with only those runs."""
        if not self._encoder.can_gain_runs or not len(self):
            return []
        numbers, ids = [p.number for p in self.partitions], [query.id for query in queries]
        stored = defaultdict[str, dict[str, Any]](dict)
        columns = ["query_id", "run", "partition", *PATH_LISTS]
        for run in self._folder.runs(numbers, columns, ids).to_pylist():
            stored[run["query_id"]][run["run"]] = run
        gaining = []
        for query in (query for query in queries if query.id in stored):
            own = stored[query.id]
            if lacking := {name: run for name, run in query.runs.items() if name not in own}:
                prompt = stored_prompt(next(iter(own.values())))
                gaining.append(replace(query, runs=lacking, stored=prompt))
        return gaining

    def require_all_given(self) -> None:
        """Raise unless every stored query has been passed to `new_among`."""
        if not self._is_given.all():
            ordinal = int(self._ordinals[np.argmin(self._is_given)])
            [absent] = self._folder.queries(["query_id"], pc.field("ordinal") == ordinal)[
                "query_id"
            ]
            raise SettingsMismatchError(
                f"Experiment {self._folder.name!r} holds another query set: this one lacks "
                f"{absent!r}. To add queries, give the stored ones too, or pass `--append`. "
                "Otherwise choose another `--name`."
            )

    def unfinished(self, *, of_all: bool = False) -> list[Partition]:
        """Return the unwritten partitions that the queries passed to `new_among` need.

        Those hold the queries themselves, or prefixes that the queries share. `of_all` returns
        every unwritten partition.
        """
        due = set(np.unique(self._partition_of[self._is_given]).tolist())
        if of_all:
            due = {partition.number for partition in self.partitions}
        for partition in reversed(self.partitions):
            if partition.number in due:
                due.update(partition.needs)
        due -= set(self._folder.written())
        return [partition for partition in self.partitions if partition.number in due]

    def runs_with_long_stems(self) -> Iterator[dict[str, Any]]:
        """Yield the rows of `runs` whose prefix is long enough for a new run to share.

        That is a stem of at least `MIN_SHARED_TOKENS` tokens.
        """
        for first in range(0, len(self.partitions), _PARTITIONS_AT_ONCE):
            numbers = range(first, first + _PARTITIONS_AT_ONCE)
            runs = self._folder.runs(numbers, ["n_stem", "token_ids", *PATH_LISTS])
            yield from runs.filter(pc.field("n_stem") >= MIN_SHARED_TOKENS).to_pylist()

    def runs_that_begin_like(self, queries: list[EncodedQuery]) -> list[dict[str, Any]]:
        """Return rows of `runs` that have the longest prefixes in common with these queries' runs.

        So that the cost does not grow with the experiment, the search covers only the first and the
        newest partitions, and those whose prefixes were most recently shared by another.
        """
        runs = (run for query in queries for run in query.runs.values())
        stems = {
            np.array(run.token_ids[: run.n_stem], np.int32).tobytes()
            for run in runs
            if run.n_stem >= MIN_SHARED_TOKENS
        }
        if not stems or not self.partitions:
            return []
        n_searched = _SEARCHED_PARTITIONS + len(queries) // _QUERIES_PER_SEARCHED_PARTITION
        shared = dict.fromkeys(n for partition in self.partitions[::-1] for n in partition.needs)
        numbers = {0, *[*shared][:n_searched], *(p.number for p in self.partitions[-n_searched:])}
        stored = self._folder.runs(sorted(numbers), ["n_stem", "token_ids", *PATH_LISTS])
        lengths = pc.list_value_length(stored["token_ids"]).to_numpy()
        tokens = np.asarray(pc.list_flatten(stored["token_ids"]), np.int32)
        places = zip(np.cumsum(lengths) - lengths, stored["n_stem"].to_numpy(), strict=True)
        known = sorted((tokens[at : at + n].tobytes(), row) for row, (at, n) in enumerate(places))
        # In sorted order, the stem that shares most with another is one of its two neighbours.
        afters = (bisect(known, (stem, 0)) for stem in stems)
        rows = {row for after in afters for _, row in known[max(after - 1, 0) : after + 1]}
        return list(stored.take(sorted(rows)).to_pylist())

    def _require_as_stored(self, by_ordinal: dict[int, EncodedQuery]) -> None:
        folder, ordinal = self._folder, pc.field("ordinal")
        wanted = (ordinal >= min(by_ordinal)) & (ordinal <= max(by_ordinal))
        ingested = [part / "queries.parquet" for part in folder.plan_parts()]
        # The user's file may or may not have the labels that have since been annotated.
        differing: dict[int, list[set[str]]] = defaultdict(list)
        for file in dict.fromkeys([*ingested, *folder.table_files("queries")]):
            for row in read_table(file, filters=wanted).to_pylist():
                if query := by_ordinal.get(row["ordinal"]):
                    differing[row["ordinal"]].append(_changed_cells(query, row, self._encoder))
        cells = ((by_ordinal[n].id, set.intersection(*sets)) for n, sets in differing.items())
        _refuse_changed_cells(folder, {query_id: min(names) for query_id, names in cells if names})

        readouts, queries = folder.manifest.readouts, list(by_ordinal.values())
        columns = ["token_ids", "spans", *(f"{name}_position" for name in readouts)]
        partitions = np.unique(
            self._partition_of[self._ordinals.searchsorted([*by_ordinal])]
        ).tolist()
        stored = defaultdict[str, dict[str, list[Any]]](dict)
        runs = folder.runs(partitions, ["query_id", "run", *columns], [q.id for q in queries])
        for run in runs.to_pylist():
            stored[run["query_id"]][run["run"]] = [run[column] for column in columns]
        if self._encoder.can_gain_runs:
            others = [q.id for q in queries if not _has_prompt(q, stored[q.id])]
            return _refuse_other_tokens(folder, others)
        changed = [query for query in queries if _differs(query, stored[query.id], readouts)]
        # fcdb 0.2.0 stored the same tokens for a tool call, but gave them no span.
        unmarked = [_without_new_call_spans(query, stored[query.id]) for query in changed]
        _refuse_other_tokens(
            folder, [q.id for q in unmarked if _differs(q, stored[q.id], readouts)]
        )
        self.remarks += [_UNMARKED_CALLS] * len(changed)
        _refuse_changed_cells(folder, _changed_labels(folder, partitions, queries, self._encoder))


def _changed_labels(
    folder: ExperimentFolder, partitions: list[int], queries: list[EncodedQuery], of: QueryEncoder
) -> dict[str, str]:
    """Return, by query id, a label of tokens that is neither as ingested nor as annotated."""
    given = {
        (query.id, label): cells
        for query in queries
        for run in query.runs.values()
        for label, cells in run.columns.items()
        if label not in CHARACTER_OFFSETS and not isinstance(cells[0], list)
    }
    names = {label: stored_list_name(label, of.columns) for _, label in given}
    ingested = [part / "runs.parquet" for part in folder.plan_parts()]
    among, unchanged = rows_in(partitions, [query.id for query in queries]), set()
    for file in dict.fromkeys([*ingested, *folder.table_files("runs")]) if given else ():
        present = [name for name in names.values() if name in columns_of(file)]
        for row in read_matching(file, ["query_id", *present], among).to_pylist():
            for label, name in names.items():
                key = row["query_id"], label
                pairs = zip_longest(given.get(key, ()), row.get(name, ()))
                if all(new == old or is_same_cell(new, old) for new, old in pairs):
                    unchanged.add(key)
    return dict(key for key in given if key not in unchanged)


def _has_prompt(query: EncodedQuery, stored: dict[str, list[Any]]) -> bool:
    """Return whether the stored runs all continue the query's prompt."""
    prompt = query.prompt
    # A response's tokens have one span, which no token of a prompt has.
    return bool(prompt) == bool(stored) and all(
        token_ids[: spans.index(spans[-1])] == prompt for token_ids, spans, *_ in stored.values()
    )


def _differs(query: EncodedQuery, stored: dict[str, list[Any]], readouts: list[str]) -> bool:
    return query.runs.keys() != stored.keys() or any(
        [run.token_ids, run.spans, *(run.readouts.get(r, -1) for r in readouts)] != stored[name]
        for name, run in query.runs.items()
        if not run.is_provisional
    )


def _without_new_call_spans(query: EncodedQuery, stored: dict[str, list[Any]]) -> EncodedQuery:
    """Return the query with the assistant's spans removed where the stored run has no span.

    fcdb 0.2.0 gave tool calls no span, so this lets its experiments be resumed. `stored` maps each
    run's name to its stored token ids, spans and readout positions.
    """
    runs = dict(query.runs)
    for name in runs.keys() & stored.keys():
        pairs = zip(runs[name].spans, stored[name][1], strict=False)
        spans = [
            old if not old and str(new).startswith(ASSISTANT_ROLES) else new for new, old in pairs
        ]
        runs[name] = replace(runs[name], spans=spans)
    return replace(query, runs=runs)


def _refuse_changed_cells(folder: ExperimentFolder, changed: dict[str, str]) -> None:
    if changed:
        query_id, column = next(iter(changed.items()))
        raise SettingsMismatchError(
            f"Experiment {folder.name!r} holds another query under the id {query_id!r}: it differs "
            f"in {column!r} ({len(changed):,} changed in all). To correct a label, run "
            "`annotate` first. Otherwise restore the queries, or choose another `--name`."
        )


def _refuse_other_tokens(folder: ExperimentFolder, retokenised: list[str]) -> None:
    if retokenised:
        causes = (
            "Its white space, `--special-tokens`, the study or the tokenizer has changed. Or else "
            "it has tools or tool calls, which fcdb 0.2.0 gave to the template differently."
        )
        if folder.manifest.settings.tokenizer_rules is None:
            causes = (
                "An earlier fcdb made it, which trimmed white space, kept no-break spaces, put an "
                "answer straight after a chat template's generation prompt, and read special "
                "tokens as `--special-tokens text` does. Or else the tokenizer or its chat "
                "template has changed."
            )
        raise SettingsMismatchError(
            f"Experiment {folder.name!r} holds other tokens for {retokenised[0]!r} than that query "
            f"gives now ({len(retokenised):,} in all). {causes} It can still be read. To capture "
            "today's tokens, choose another `--name`."
        )


def _changed_cells(query: EncodedQuery, row: dict[str, Any], encoder: QueryEncoder) -> set[str]:
    """Return the names of the columns in which `query` differs from its stored `row`.

    The study's columns are compared without surrounding white space, and the user's columns without
    regard to number types.
    """
    changed = {name for name, cell in query.cells.items() if _trimmed(cell) != _trimmed(row[name])}
    extras = ((stored_name(name, encoder.columns), cell) for name, cell in query.columns.items())
    own = {*QUERIES.names, *encoder.columns.names}
    stored = ((name, cell) for name, cell in row.items() if name not in own)
    # A stored name gains underscores where it would equal another but for letter case.
    given, kept = (
        {name.rstrip("_"): cell for name, cell in cells if cell is not None}
        for cells in (extras, stored)
    )
    return changed | {n for n in given | kept if not is_same_cell(given.get(n), kept.get(n))}


def _trimmed(cell: Any) -> Any:
    if isinstance(cell, list | tuple):
        return [_trimmed(word) for word in cell]
    return with_plain_spaces(cell).strip() if isinstance(cell, str) else cell
