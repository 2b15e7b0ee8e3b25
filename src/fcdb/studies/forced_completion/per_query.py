"""The result tables with rows for each query, computed a few partitions at a time."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial

import numpy as np
import pandas as pd
import xarray as xr

from fcdb.analysis.jobs import Context, Frames
from fcdb.store.labelled import Labelled
from fcdb.store.layout import VALUE_BYTES
from fcdb.store.lens import Lens, load_lens
from fcdb.store.plan import rows_in
from fcdb.store.selection import Selection
from fcdb.studies.forced_completion.measures.answers import (
    commitment,
    continuation_logprob,
    logit_diff,
    option_probability,
)
from fcdb.studies.forced_completion.measures.attention import (
    attention_allocation,
    paper_attention_allocation,
)
from fcdb.studies.forced_completion.measures.controls import random_token_control
from fcdb.studies.forced_completion.measures.geometry import geometry
from fcdb.studies.forced_completion.measures.labels import PAIR
from fcdb.studies.forced_completion.selection import has_pairs, require_every_state
from fcdb.studies.forced_completion.tables import READOUTS, to_rows

# The float32 states that one task holds. Its float64 working copies take a few times as much.
TASK_BYTES = 2**25
# With a tiny model, the rows of results outweigh the states.
TASK_QUERIES = 256
_KEYWORDS = ["deep_keywords", "surface_keywords"]


class TaskData:
    """The states and attention weights of a batch of queries, read once for several tables."""

    def __init__(self, selection: Selection) -> None:
        self.selection = selection

    @cached_property
    def states(self) -> xr.DataArray:
        return Labelled(self.selection).load_states()

    @cached_property
    def attention(self) -> xr.DataArray:
        return Labelled(self.selection).load_attention_rows()

    def last_layer(self, selection: Selection) -> xr.DataArray:
        layers = [selection.folder.manifest.shape.n_layers]
        return Labelled(selection).load_hidden(layers).isel(layer=0, drop=True)

    @property
    def lens(self) -> Lens:
        return load_lens(self.selection.folder.lens_folder)


def geometry_rows(data: TaskData) -> pd.DataFrame:
    return to_rows(geometry(data.states), ["query", "readout", "layer"])


def commitment_rows(data: TaskData) -> pd.DataFrame:
    rows = to_rows(commitment(data.states, data.lens), ["query", "run", "readout", "layer"])
    return _of_present_runs(rows, data)


def behaviour_rows(data: TaskData) -> pd.DataFrame:
    forced = data.selection.with_runs("correct", "incorrect")
    last_layer = data.last_layer(forced)
    logprob = continuation_logprob(last_layer, data.lens).reset_coords(drop=True)
    correct, incorrect = (logprob.sel(run=run, drop=True) for run in forced.run_names)
    last_states = data.states.sel(readout="answer").isel(layer=-1)
    margins = logit_diff(last_states, data.lens).reset_coords(drop=True)
    margin, contrast_margin = margins.reindex(run=["query", "contrast"]).transpose("run", "query")
    measures = {
        "logprob_correct": correct,
        "logprob_incorrect": incorrect,
        "prefers_correct": correct > incorrect,
        "prefers_correct_token": margin.variable > 0,
        "margin": margin.variable,
        "contrast_margin": contrast_margin.variable,
        "option_probability": option_probability(last_states.sel(run="query"), data.lens),
    }
    return to_rows(xr.Dataset(measures), ["query"])


def response_rows(data: TaskData) -> pd.DataFrame:
    last_layer = data.last_layer(data.selection).isel(run=0)
    logprob = continuation_logprob(last_layer, data.lens)
    return to_rows(
        xr.Dataset({"logprob": logprob.where(logprob["label"].notnull()).reset_coords(drop=True)}),
        ["query"],
    )


def attention_rows(data: TaskData) -> pd.DataFrame:
    measures = attention_allocation(data.attention)
    return _of_present_runs(to_rows(measures, ["query", "run", "readout", "block"]), data)


def paper_attention_rows(data: TaskData) -> pd.DataFrame:
    selection = data.selection
    partitions = rows_in(selection.queries["partition"].unique().tolist())
    lists = selection.folder.queries(["query_id", *_KEYWORDS], partitions).set_index("query_id")
    keywords = lists.loc[selection.queries.index].itertuples(index=False)
    measures = paper_attention_allocation(data.attention.sel(run=PAIR), keywords)
    return to_rows(measures, ["query", "run", "readout", "block"])


def control_rows(data: TaskData) -> pd.DataFrame:
    measures = random_token_control(data.states.sel(readout="answer"), data.lens)
    return to_rows(measures, ["query", "layer"])


def _of_present_runs(rows: pd.DataFrame, data: TaskData) -> pd.DataFrame:
    """Drop the rows of runs that a query lacks, such as an optional contrast run."""
    return rows.merge(data.selection.runs[["query_id", "run"]])


PER_QUERY_TABLES: dict[str, Callable[[TaskData], pd.DataFrame]] = {
    "behaviour": behaviour_rows,
    "geometry": geometry_rows,
    "commitment": commitment_rows,
    "attention": attention_rows,
    "paper_attention": paper_attention_rows,
    "controls": control_rows,
    "responses": response_rows,
}


def compute_rows(selection: Selection, tables: Sequence[str]) -> Frames:
    """Return the rows of each of the per-query `tables`, for the selected queries."""
    parts: dict[str, list[pd.DataFrame]] = {table: [] for table in tables}
    for alike in split_by_length(selection):
        data = TaskData(alike)
        for table in tables:
            parts[table].append(PER_QUERY_TABLES[table](data))
    return {table: pd.concat(frames) for table, frames in parts.items()}


def split_by_length(selection: Selection) -> Iterator[Selection]:
    """Split queries into groups of similar length, so that long ones do not pad the rest.

    The first group goes up to twice the median length, and each later one spans a doubling.
    """
    lengths = selection.runs.groupby("query_id")["n_tokens"].max()
    doublings = np.log2(lengths / lengths.median()).clip(lower=0).astype(int)
    for _, part in lengths.groupby(doublings):
        yield selection.only(part.index)


def queries_per_task(selection: Selection) -> int:
    """Return how many queries to process at once, so that their states fit in `TASK_BYTES`."""
    shape = selection.folder.manifest.shape
    n_states = len(READOUTS) * len(selection.run_names) * (shape.n_layers + 1)
    return min(TASK_BYTES // (n_states * shape.n_units * VALUE_BYTES), TASK_QUERIES)


def per_query_job(context: Context, tables: Sequence[str]) -> Iterator[Frames]:
    """Compute those of `tables` that apply to the experiment, and yield their rows in batches.

    `tables` are keys of `PER_QUERY_TABLES`. For most that do not apply, a note says why.
    """
    require_every_state(context.folder)
    selection, wanted = context.selection, list(tables)
    manifest = selection.folder.manifest
    kind = "pairs" if has_pairs(manifest) else manifest.settings.kind
    needs = {"responses": "generated"}
    if unfit := [table for table in wanted if needs.get(table, "pairs") != kind]:
        wanted = [table for table in wanted if table not in unfit]
        if of_pairs := [table for table in unfit if table not in needs]:
            line = (
                f"The pair measures ({', '.join(of_pairs)}) do not apply: each query has one run."
            )
            context.note(of_pairs[0], line)
    if "attention" in wanted and manifest.settings.attention == "none":
        context.note("attention", "Attention allocation does not apply: no attention was stored.")
        wanted.remove("attention")
    if "paper_attention" in wanted and (
        manifest.settings.attention == "none" or not _lists_keywords(context)
    ):
        wanted.remove("paper_attention")
    if "controls" in wanted and not manifest.settings.control:
        context.note(
            "controls", "The test of rejection does not apply: no run has an unrelated word."
        )
        wanted.remove("controls")
    if "attention" in wanted and not _has_keywords(context):
        context.note("attention", "Attention allocation does not apply: no prompt has a keyword.")
        wanted.remove("attention")
    if wanted:
        pieces = selection.pieces(queries_per_task(selection))
        tasks = (partial(compute_rows, piece(), wanted) for piece in pieces)
        yield from context.run(", ".join(wanted), tasks, n_tasks=len(pieces))


def _lists_keywords(context: Context) -> bool:
    return bool(context.folder.queries(_KEYWORDS).map(len).any(axis=None))


def _has_keywords(context: Context) -> bool:
    """Return whether any query's prompt contains one of that query's deep or surface keywords.

    Add notes for the user if keywords are missing, or if no prompt has both deep and surface ones.
    """
    columns = ["query_id", *_KEYWORDS, "missing_keywords"]
    lists = context.folder.queries(columns).set_index("query_id")
    lists = lists.loc[context.selection.queries.index]
    deep, surface, missing = (lists[column].map(len) for column in columns[1:])
    if missing.any():
        first = missing.index[missing > 0][0]
        context.note(
            "attention",
            f"{missing.sum():,} keyword(s) are not in their prompts, such as "
            f"{lists.at[first, 'missing_keywords'][0]!r} in {first}; see queries.missing_keywords.",
        )
    is_found = deep + surface > missing
    kinds_found = (
        lists.apply(lambda row, kind=kind: bool({*row[kind]} - {*row["missing_keywords"]}), axis=1)
        for kind in columns[1:3]
    )
    if is_found.any() and not np.logical_and(*kinds_found).any():
        context.note("attention", "deep_share does not apply: no prompt has both kinds of keyword.")
    return bool(is_found.any())
