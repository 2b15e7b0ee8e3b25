"""Predictions from the stored last layer and the stored lens."""

from collections.abc import Iterator, Sequence
from functools import partial

import pyarrow as pa

from fcdb.analysis.predictions import files
from fcdb.analysis.predictions.distributions import Records, predict, prediction_type
from fcdb.analysis.predictions.tables import PREDICTIONS, TOP_K
from fcdb.analysis.predictions.tokens import (
    LastLayer,
    RunTokens,
    SharedPrefixes,
    selected_partitions,
)
from fcdb.errors import NotStoredError
from fcdb.store.layout import Indices
from fcdb.store.lens import load_lens
from fcdb.store.materialize import writing
from fcdb.store.partition_tables import read_partition
from fcdb.store.view import View
from fcdb.terminal import Reporter


def predictions_of(view: View, top_k: int, save: bool, reporter: Reporter) -> pa.Table:
    """Return the rows of `predictions` for a view's tokens, computing those that are not stored.

    With `save`, new rows are stored, but only if the view selects everything.
    """
    folder, partitions = view.folder, selected_partitions(view)
    top_k = min(top_k, folder.manifest.shape.n_vocab)
    is_whole = view.where is None and view.runs is None
    find_missing = partial(files.missing_partitions, folder, partitions, top_k)
    found: dict[int, pa.Table] = {}
    if (missing := find_missing()) and save and is_whole:
        with writing(folder, find_missing) as missing:
            stored_top_k = files.top_k_to_store(folder, top_k)
            for number, rows in _computed(view, missing, stored_top_k, reporter):
                files.store_partition(folder, number, rows, stored_top_k)
                found[number] = rows
    elif missing:
        found = dict(_computed(view, missing, top_k, reporter))
        if save:
            reporter.say(f"{folder.name}: The predictions of a selection are not stored.")
    tables = [PREDICTIONS.schema.empty_table()]
    for number in partitions:
        if number in found:
            tables.append(found[number])
        elif is_whole:
            tables.append(read_partition(folder, PREDICTIONS, number))
        else:
            selected = RunTokens.of(folder, number).selected(view)
            tables.append(read_partition(folder, PREDICTIONS, number).take(selected))
    return files.with_top_k(pa.concat_tables(tables), top_k)


def _computed(
    view: View, partitions: Sequence[int], top_k: int, reporter: Reporter
) -> Iterator[tuple[int, pa.Table]]:
    """Yield each partition's number, and the rows of its tokens that the view selects."""
    if not partitions:  # Another process has just stored them.
        return
    folder = view.folder
    try:
        last_layer = LastLayer(folder)
    except NotStoredError as lack:
        raise NotStoredError(
            f"{lack} Or run the ingest again with `--predictions`, which stores no more layers, "
            f"and keeps {TOP_K} top tokens."
        ) from None
    lens = load_lens(folder.lens_folder)
    vocabulary = pa.array(lens.vocabulary, pa.string())
    prefixes = SharedPrefixes(folder, partitions, prediction_type(top_k))

    def compute(tokens: RunTokens, rows: Indices) -> Records:
        return predict(lens, last_layer.before(tokens, rows), tokens.token_ids[rows], top_k)

    with reporter.progress(f"{folder.name}: predictions", len(partitions)) as advance:
        for number in partitions:
            tokens = RunTokens.of(folder, number)
            rows = tokens.selected(view)
            distinct, sources = tokens.distinct(rows)
            records = prefixes.records(tokens, distinct, partial(compute, tokens))
            yield number, files.prediction_rows(tokens, rows, records, sources, vocabulary)
            advance(1)
