"""The data for the report's query browser: each query's columns, tokens, curves and attention."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fcdb.report.contents import ExperimentReport
from fcdb.report.query_cells import MAX_COLUMNS, cell_text, shown_columns
from fcdb.report.results import Results
from fcdb.store.layout import LAST, TEMPLATE, Indices, ranges
from fcdb.store.plan import attention_readouts
from fcdb.store.sites import ATTENTION

# Long texts and deep models get a smaller sample, so that the page stays a few megabytes.
MAX_READ_TOKENS = 400_000
MAX_MAP_CELLS = 2_000_000
MAX_VALUES_AT_ONCE = 2**21
MAX_RUNS = 6
# The middle of a longer run is collapsed, and so is a longer stretch of template tokens.
HEAD_TOKENS, TAIL_TOKENS, MAX_TEMPLATE_TOKENS = 60, 100, 6
# A weight's square root is written as one of these characters, which keeps small weights visible.
LEVELS = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ+-"


class _AttentionRow(NamedTuple):
    """Where one readout token's attention weights are stored, and where their encoded map goes."""

    maps: dict[str, str]
    """The dict that receives the encoded attention map, under the readout's name."""
    readout: str
    start: int
    """The offset of the weights in the attention array."""
    length: int
    columns: Indices
    """The position at which each column of the map begins."""


def query_views(report: ExperimentReport) -> dict[str, Any]:
    """Return a sample of an experiment's queries as JSON-ready data for the page's script."""
    results = report.results
    capture = results.folder.manifest.find(ATTENTION, "pair")
    blocks = capture.layers if capture else ()
    views, rows, n_cells = {}, [], 0
    for query_id, runs in _sampled_runs(results):
        if n_cells > MAX_MAP_CELLS:
            break
        views[query_id], own_rows = _run_views(report, runs, with_attention=bool(blocks))
        rows += own_rows
        n_cells += len(blocks) * sum(len(row.columns) for row in own_rows)
    _fill_maps(results, rows)
    cells, curves = _query_cells(report, list(views)), report.query_curves(list(views))
    return {
        "name": results.name,
        "total": int(results.facts["n_stored"]),
        "blocks": list(blocks),
        "levels": LEVELS,
        "columns": list(cells.columns),
        "readouts": report.readout_tokens,
        "marks": {name: mark._asdict() for name, mark in report.marks.items()},
        "curves": curves._asdict() if curves else None,
        "queries": [
            {"id": query_id, "cells": row, "runs": views[query_id]}
            for query_id, *row in cells.itertuples()
        ],
    }


def _sampled_runs(results: Results) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield the id of each sampled query, and its runs with their tokens."""
    lengths = results.sample.runs.groupby("query_id")["n_tokens"].sum()
    lengths = lengths.reindex(results.sampled_ids).dropna()
    ids = lengths.index[lengths.cumsum() - lengths < MAX_READ_TOKENS]
    if len(ids):
        runs = results.sample.only(ids).tokens(["texts", "segments", "spans"])
        order = {name: place for place, name in enumerate(results.sample.run_names)}
        by_query = runs.sort_values("run", key=lambda names: names.map(order)).groupby("query_id")
        yield from ((query_id, by_query.get_group(query_id)) for query_id in ids)


def _run_views(
    report: ExperimentReport, runs: pd.DataFrame, *, with_attention: bool
) -> tuple[dict[str, Any], list[_AttentionRow]]:
    """Return the page's data for one query's `runs`, and the attention weights still to read.

    The data is a dict by run label. Its attention maps are empty until `_fill_maps` fills them.
    """
    results, side_runs = report.results, report.side_runs()
    views: dict[str, Any] = {}
    rows = []
    for run in runs.itertuples():
        label = side_runs.get(run.run, run.run)
        if len(views) == MAX_RUNS or label is None:
            continue
        starts = _token_starts(run.segments)
        view = views[label] = _tokens(run, starts)
        if not with_attention or run.run in side_runs:
            continue
        view["attention"], positions = {}, set()
        for readout in attention_readouts(results.folder.manifest.readouts):
            position = run.n_tokens - 1 if readout == LAST else getattr(run, f"{readout}_position")
            if position >= 0 and position not in positions:
                positions.add(position)
                start, columns = getattr(run, f"{readout}_pair_start"), starts[starts <= position]
                rows.append(_AttentionRow(view["attention"], readout, start, position + 1, columns))
    return views, rows


def _token_starts(segments: Any) -> Indices:
    """Return the position at which each displayed item of a run begins, given tokens' segments.

    An item is one token, or a collapsed stretch: a long series of template tokens, or the middle of
    a long run.
    """
    is_template = np.asarray(segments) == TEMPLATE
    is_shown = np.full(len(is_template), True)
    edges = np.flatnonzero(np.diff(is_template, prepend=False, append=False))
    for start, stop in edges.reshape(-1, 2):
        if stop - start > MAX_TEMPLATE_TOKENS:
            is_shown[start + 1 : stop - 1] = False  # The last one may be a readout.
    starts = np.flatnonzero(is_shown)
    return np.delete(starts, np.s_[HEAD_TOKENS + 1 : -TAIL_TOKENS])


def _tokens(run: Any, starts: Indices) -> dict[str, Any]:
    """Return the text of each displayed item of a run, and its span or segment unless "prompt".

    `starts` has the position at which each item begins. An item of several tokens shows only their
    count.
    """
    texts, marks = [], {}
    for place, (start, length) in enumerate(
        zip(starts, np.diff(starts, append=run.n_tokens), strict=True)
    ):
        span, segment = run.spans[start], run.segments[start]
        if length > 1:
            texts.append(f"⟨{length:,} tokens⟩")
            marks[place] = TEMPLATE
            continue
        texts.append(run.texts[start])
        if (mark := span if isinstance(span, str) else segment) != "prompt":
            marks[place] = mark
    return {"tokens": texts, "marks": marks}


def _fill_maps(results: Results, rows: list[_AttentionRow]) -> None:
    """Read the attention weights of `rows` in batches, and store each row's encoded map.

    A batch is concatenated and not padded, so that one long text does not inflate the memory used.
    """
    if not rows or not (capture := results.folder.manifest.find(ATTENTION, "pair")):
        return
    rows = sorted(rows, key=lambda row: row.start)
    limit = max(MAX_VALUES_AT_ONCE // capture.n_values(1), 1)
    batches = pd.Series(np.cumsum([row.length for row in rows]) // limit)
    characters = np.frombuffer(LEVELS.encode(), np.uint8)
    for numbers in batches.groupby(batches).indices.values():
        batch = [rows[number] for number in numbers]
        lengths = [row.length for row in batch]
        places = ranges([row.start for row in batch], lengths)
        weights = results.sample.activations.take(capture, places).mean(axis=1)
        for row, own in zip(batch, np.split(weights, np.cumsum(lengths), axis=1), strict=False):
            merged = np.add.reduceat(own, row.columns, axis=1).clip(0, 1)
            levels = (np.sqrt(merged) * (len(LEVELS) - 1)).round().astype(int)
            row.maps[row.readout] = characters[levels].tobytes().decode()


def _query_cells(report: ExperimentReport, ids: list[str]) -> pd.DataFrame:
    """Return the displayed columns of these queries as text."""
    results = report.results
    wanted = shown_columns(results.folder, report.study_columns)[: 2 * MAX_COLUMNS]
    chosen = pc.field("query_id").isin(pa.array(ids, pa.string()))
    rows = results.folder.queries(["query_id", *wanted], chosen)
    rows = rows.set_index("query_id").dropna(axis="columns", how="all").iloc[:, :MAX_COLUMNS]
    return rows.astype(object).map(cell_text)
