"""Appending rows: which experiment they go to, under which options, and with which ids."""

import pickle
import re
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, NamedTuple

from fcdb.errors import FcdbError, QuerySetError, UsageError
from fcdb.ingest.options import IngestOptions
from fcdb.ingest.plan_part import MAX_BYTES_IN_MEMORY
from fcdb.ingest.request import CaptureRequest
from fcdb.ingest.resuming import find_queries, listed_queries
from fcdb.model.options import AUTO_TEMPLATE, hub_id, short_name
from fcdb.model.source import ModelSource
from fcdb.queries.schema import DefaultId, default_id
from fcdb.store.folder import ExperimentFolder, experiment_names
from fcdb.store.layer_choice import every_layer
from fcdb.store.locations import Location
from fcdb.store.manifest import Manifest
from fcdb.store.parquet import read_footer

# The settings that are recorded just as the options of the same names give them.
_PLAIN_SETTINGS = (
    *("dtype", "template", "join", "control", "seed", "attention", "special_tokens", "sites"),
    *("tokens", "store_dtype", "max_tokens", "system", "prefix", "template_args"),
)
_CHAT_SETTINGS = ("system", "template_args")
_NUMBERED = re.compile(r"q[0-9]{3,100}")


def only_experiment_of(root: Location, source: ModelSource) -> str | None:
    """Return the name of the database's experiment of this model, or None if it has none.

    Raise UsageError if it has several.
    """
    names = []
    for name in experiment_names(root):
        with suppress(FcdbError):  # A damaged experiment cannot be appended to.
            manifest = ExperimentFolder(root, name).manifest
            is_alike = short_name(manifest.model.partition(" (")[0]) == short_name(source.name)
            is_alike |= manifest.settings.revision == source.revision
            if is_alike and manifest.origin is None:  # An import cannot grow.
                names.append(name)
    if len(names) > 1:
        raise UsageError(
            f"{root} has several experiments of this model: {', '.join(names)}. Say with `--name` "
            "which one to append to."
        )
    return names[0] if names else None


def stored_commit(manifest: Manifest, model: Any) -> str | None:
    """Return the hub commit of an experiment's model if `model` is its hub id, and else None."""
    is_same = isinstance(model, str) and hub_id(model) == manifest.model
    return manifest.settings.hub_commit if is_same else None


def with_stored_options(
    options: IngestOptions, keywords: Mapping[str, Any], manifest: Manifest
) -> IngestOptions:
    """Return `options`, with the experiment's settings for those that `keywords` do not give.

    The layers can differ by site, which no option expresses, so `with_stored_layers` adds them.
    """
    settings = manifest.settings
    stored = {name: getattr(settings, name) for name in _PLAIN_SETTINGS}
    stored["bos"] = "yes" if settings.bos else "no"
    given = {name for name, value in keywords.items() if value is not None}
    if keywords.get("template") == AUTO_TEMPLATE:
        given.remove("template")
    # These go together, so a wrong one must be refused as a mismatch and not as a contradiction.
    if "template" in given and options.template != "chat":
        given.update(_CHAT_SETTINGS)
    elif options.system is not None or options.template_args:
        given.add("template")
    if "layers" in given:  # The first ingest's layers do not describe the sites added since.
        first_sites = {capture.site for capture in manifest.captures if not capture.extension}
        stored["sites"] = [site for site in settings.sites if site in first_sites] or settings.sites
    return replace(options, **{name: stored[name] for name in stored.keys() - given})


def with_stored_layers(request: CaptureRequest, manifest: Manifest) -> CaptureRequest:
    """Return `request` with the layers that the experiment stores of each site."""
    if (stored := manifest.settings.layers) is None:
        return request
    others = {site: every_layer(site, manifest.shape) for site in request.sites}
    return replace(request, layers=others | stored)


@dataclass(frozen=True)
class AppendedRows:
    """The rows of an append, each with its final id, and what to tell the user about those ids."""

    rows: Iterator[Any]
    stored_ids: list[str]
    """The ids among them that the experiment has already."""
    note: str | None
    is_repeat: bool
    """Whether the rows without ids were taken for those of an earlier call."""


class _Spool:
    """Rows in a temporary file, so that a stream of any length can be read several times."""

    def __init__(self, rows: Iterable[Any]) -> None:
        self._file = tempfile.SpooledTemporaryFile(MAX_BYTES_IN_MEMORY)  # noqa: SIM115
        self.ids: list[str | None] = []
        """Each row's own id, or None if it has none."""
        try:
            for row in rows:
                pickle.dump(row, self._file)
                self.ids.append(None if isinstance(row.id, DefaultId) else row.id)
        except BaseException:
            self.close()
            raise

    def __iter__(self) -> Iterator[Any]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in self.ids)  # Safe: no one else can write this file.

    def without_ids(self) -> Iterator[Any]:
        return (row for row, own in zip(self, self.ids, strict=True) if own is None)

    def numbered(self, ids: Iterable[str]) -> Iterator[Any]:
        """Yield the rows for the last time, giving `ids` in turn to those that have none."""
        numbers = iter(ids)
        with self._file:
            for row, own in zip(self, self.ids, strict=True):
                yield replace(row, id=str(next(numbers))) if own is None else row

    def close(self) -> None:
        self._file.close()


def number_rows(
    folder: ExperimentFolder, rows: Iterable[Any], digest_of: Callable[[Any], str]
) -> AppendedRows:
    """Give each row that has no id the one that it would get after the experiment's queries.

    If those rows are exactly the ones that an earlier call added, they get that call's ids, so that
    repeating a call adds nothing. `digest_of` tokenises a row, and returns its `query_hash`.
    """
    spool = _Spool(rows)
    try:
        own = [query_id for query_id in spool.ids if query_id is not None]
        stored = find_queries(folder, own)["query_id"].to_pylist()
        if len(own) == len(spool.ids):
            return AppendedRows(spool.numbered([]), stored, None, is_repeat=False)
        if earlier := _earlier_ids(folder, spool, set(own), digest_of):
            note = (
                f"the rows without ids equal those that an earlier call stored as "
                f"{_describe(earlier)}, so they are not added again. To add them twice, give them "
                "ids"
            )
            return AppendedRows(spool.numbered(earlier), stored + earlier, note, is_repeat=True)
        new = _next_ids(folder, spool.ids, set(stored))
    except BaseException:
        spool.close()
        raise
    note = f"the rows without ids become {_describe(new)}"
    return AppendedRows(spool.numbered(new), stored, note, is_repeat=False)


def _next_ids(
    folder: ExperimentFolder, own_ids: list[str | None], stored: Collection[str]
) -> list[str]:
    """Return an unused id for each None in `own_ids`.

    It comes from the place that its row will have. If any such id is taken, they all continue from
    the highest number in use.
    """
    added = (query_id for query_id in own_ids if query_id not in stored)
    first = folder.n_queries() + 1
    new: list[str] = [default_id(n) for n, own in enumerate(added, first) if own is None]
    if set(new).isdisjoint(own_ids) and not len(find_queries(folder, new)):
        return new
    taken = chain(filter(None, own_ids), folder.queries(["query_id"])["query_id"])
    first = max(int(query_id[1:]) for query_id in taken if _NUMBERED.fullmatch(query_id)) + 1
    return [default_id(n) for n in range(first, first + len(new))]


class _Stored(NamedTuple):
    id: str
    digest: str


def _earlier_ids(
    folder: ExperimentFolder,
    spool: _Spool,
    own_ids: Collection[str],
    digest_of: Callable[[Any], str],
) -> list[str]:
    """Return the ids under which one earlier call added the spool's rows without ids, if any did.

    Each call added one part of the plan. Raise if the rows only begin with an earlier call's.
    """
    n_rows, first = spool.ids.count(None), next(spool.without_ids())

    def is_same(row: Any, query: _Stored) -> bool:
        # A digest can depend on the id, so the row is tokenised under the stored one.
        was_numbered = _NUMBERED.fullmatch(query.id) is not None
        return was_numbered and digest_of(replace(row, id=query.id)) == query.digest

    at_start: list[str] = []
    for part in reversed(folder.plan_parts()):
        if read_footer(part / "queries.parquet").n_rows > len(spool.ids):
            continue
        queries = (query for query in _queries_in(part) if query.id not in own_ids)
        if not ((opening := next(queries, None)) and is_same(first, opening)):
            continue
        others = list(queries)
        rest = zip(islice(spool.without_ids(), 1, None), others, strict=False)
        if len(others) < n_rows and all(is_same(row, query) for row, query in rest):
            ids = [query.id for query in (opening, *others)]
            if len(ids) == n_rows:
                return ids
            if others:  # One equal row at the start can well be chance.
                at_start = ids
    if at_start:
        raise QuerySetError(
            f"These rows begin with all those that experiment {folder.name!r} has as "
            f"{_describe(at_start)}. Give only the new rows, or give all the rows without "
            "`--append`. To store the same rows twice, give them ids."
        )
    return []


def _queries_in(part: Location) -> Iterator[_Stored]:
    for rows in listed_queries(part):
        columns = (rows[name].to_pylist() for name in ("query_id", "query_hash"))
        yield from map(_Stored, *columns)


def _describe(ids: list[str]) -> str:
    return ids[0] if len(ids) == 1 else f"{ids[0]} to {ids[-1]}"
