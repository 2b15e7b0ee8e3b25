"""The jobs that summarise the per-query tables: knowledge, curves and verdicts."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from fcdb.analysis.jobs import Context, Frames
from fcdb.analysis.statistics import Array, mean_summary
from fcdb.store.folder import ExperimentFolder
from fcdb.store.results import read_result
from fcdb.studies.forced_completion.measures import controls
from fcdb.studies.forced_completion.measures.answers import Knowledge, knowledge
from fcdb.studies.forced_completion.measures.labels import PAIR, has_one_run, is_labelled
from fcdb.studies.forced_completion.tables import READOUTS, SCHEMAS, to_rows

CATEGORIES = ("deep", "control", "neutral")
CURVE_TABLES = ("geometry", "commitment", "attention", "paper_attention", "controls")


class ResultReader(NamedTuple):
    """A reader of an experiment's per-query result tables, aligned with the queries' labels."""

    folder: ExperimentFolder
    labels: xr.DataArray

    def read(self, table: str, measures: Sequence[str], **equal_to: str) -> xr.Dataset | None:
        """Read columns of a table as (query, layer) arrays, or return None if no row matches.

        If the table has a `block` column, that becomes the `layer` dimension.
        """
        level = "block" if "block" in SCHEMAS[table].names else "layer"
        rows = read_result(self.folder, table, ["query_id", level, *measures], **equal_to)
        if rows.empty:
            return None
        queries = self.labels.to_index().get_indexer(rows["query_id"])
        layers, places = np.unique(rows[level], return_inverse=True)
        # The extra row takes the queries that are not among the labels.
        grid = np.full((len(measures), self.labels.size + 1, len(layers)), np.nan)
        grid[:, queries, places] = [rows[name].to_numpy(float) for name in measures]
        values = {name: (("query", "layer"), grid[n, :-1]) for n, name in enumerate(measures)}
        depths = ("layer", layers / self.folder.manifest.shape.n_layers)
        coords = {**self.labels.coords.variables, "layer": layers, "depth": depths}
        return xr.Dataset(values, coords)

    def subsets(self) -> dict[str, Array]:
        """Return masks of the queries, by the name of each subset that is not empty.

        The subsets are `all`, `labelled` (with a label, and not neutral), and the categories
        `deep`, `control` and `neutral`.
        """
        masks = {"all": np.full(self.labels.size, True), "labelled": is_labelled(self.labels)}
        masks |= {name: self.labels["category"].values == name for name in CATEGORIES}
        return {name: mask for name, mask in masks.items() if mask.any()}

    def behaviour(self) -> xr.Dataset:
        """Return the table `behaviour` as arrays over queries."""
        rows = read_result(self.folder, "behaviour").set_index("query_id")
        columns = rows.reindex(self.labels.values).items()
        return xr.Dataset({k: ("query", v.to_numpy()) for k, v in columns}, self.labels.coords)

    def knowledge(self) -> Knowledge:
        """Return which answers the model knows, after correcting for word bias."""
        behaviour = self.behaviour()
        return knowledge(behaviour["margin"], behaviour["contrast_margin"])

    def by_knowledge(self) -> dict[str, Array]:
        """Return masks of the `known` and `unknown` queries, leaving out an empty subset."""
        known = read_result(self.folder, "knowledge").set_index("query_id")["known"]
        flags = known.reindex(self.labels.values)
        masks = {"known": flags.eq(True).to_numpy(), "unknown": flags.eq(False).to_numpy()}
        return {name: mask for name, mask in masks.items() if mask.any()}


def knowledge_job(context: Context, _: Sequence[str]) -> Iterator[Frames]:
    if not has_one_run(context.labels):
        by_query = ResultReader(context.folder, context.labels).knowledge().by_query
        yield {"knowledge": to_rows(by_query, ["query"])}


def curves_job(context: Context, _: Sequence[str]) -> Iterator[Frames]:
    """Fill the table `curves` with each measure's mean and interval, by layer and subset."""
    reader, tasks = ResultReader(context.folder, context.labels), []
    subsets = reader.subsets() | reader.by_knowledge()
    for table in CURVE_TABLES:
        columns = SCHEMAS[table].names
        readouts = [{"readout": name} for name in READOUTS] if "readout" in columns else [{}]
        runs = [{"run": name} for name in context.selection.run_names] if "run" in columns else [{}]
        tasks += [partial(_curves, reader, subsets, table, a | b) for a in readouts for b in runs]
    yield from context.run("curves", tasks)


def _curves(
    reader: ResultReader, subsets: dict[str, Array], table: str, where: dict[str, str]
) -> Frames:
    measures = [c.name for c in SCHEMAS[table] if c.type == "double" and c.name != "depth"]
    if (values := reader.read(table, measures, **where)) is None:
        return {}
    return {"curves": curve_rows(values, subsets).assign(**{"readout": "answer"} | where)}


def curve_rows(values: xr.Dataset, subsets: dict[str, Array]) -> pd.DataFrame:
    """Return each variable's mean and interval at each layer, for each subset of queries."""
    columns = np.hstack([v.variable.transpose("query", "layer").values for v in values.values()])
    summaries = [mean_summary(columns[mask]) for mask in subsets.values()]
    figures = {name: np.concatenate([s[name] for s in summaries]) for name in summaries[0]}
    n_curves = len(subsets) * len(values)
    places = {
        "subset": np.repeat(list(subsets), columns.shape[1]),
        "measure": np.tile(np.repeat(list(map(str, values)), values.sizes["layer"]), len(subsets)),
        **{name: np.tile(values[name].values, n_curves) for name in ("layer", "depth")},
    }
    return pd.DataFrame(places | figures)


def verdicts_job(context: Context, _: Sequence[str]) -> Iterator[Frames]:
    """Fill the table `verdicts` with the random-token test's outcome on each subset of queries.

    The test asks whether a wrong answer moves the state more like an unrelated token than the right
    answer does.
    """
    reader = ResultReader(context.folder, context.labels)
    columns = [name for names in controls.MEASURES.values() for name in names]
    if (values := reader.read("controls", columns)) is None:
        return
    behaviour, subsets = reader.behaviour(), reader.subsets()
    margins = behaviour[["margin", "contrast_margin"]].broadcast_like(values["layer"])
    values = values.assign(margins.reset_coords(drop=True))
    for subset, mask in (subsets | reader.by_knowledge()).items():
        if subset not in ("labelled", "neutral", "known", "unknown"):
            continue
        with context.if_applicable("verdicts", f"The verdict on {subset} queries"):
            is_split = subset in ("known", "unknown")
            chosen = values.isel(query=mask) if is_split else values
            rows = pd.DataFrame(
                asdict(controls.control_verdict(chosen, measure=name, neutral=subset == "neutral"))
                for name in controls.MEASURES
            ).assign(measure=list(controls.MEASURES))
            if is_split:  # Choosing queries by the model's preference biases any test on them.
                rows["verdict"] = "descriptive"
            tokens = (reader.labels[f"{run}_token_id"][mask] for run in PAIR)
            imbalance = controls.answer_imbalance(*tokens)
            unbalanced = imbalance > controls.MAX_IMBALANCE
            yield {
                "verdicts": rows.assign(subset=subset, imbalance=imbalance, unbalanced=unbalanced)
            }
