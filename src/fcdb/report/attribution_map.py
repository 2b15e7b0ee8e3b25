"""The heat map of direct logit attribution."""

import duckdb

from fcdb.analysis.attribution import attribution_key
from fcdb.errors import NotFoundError
from fcdb.report.charts import HeatMap
from fcdb.store.catalog import session
from fcdb.store.folder import ExperimentFolder
from fcdb.store.results import parts_of, read_part

_BY_HEAD = """
    SELECT block, head, avg(logit_diff) AS logit_diff FROM attribution
    WHERE component = 'head' GROUP BY ALL"""
_BY_SUBLAYER = """
    SELECT block, CASE WHEN component = 'mlp' THEN 'MLP' ELSE 'attention' END AS sublayer,
           sum(logit_diff) / count(DISTINCT query_id) AS logit_diff
    FROM attribution WHERE block IS NOT NULL GROUP BY ALL"""


def attribution_map(
    folder: ExperimentFolder, run: str | None, name: str | None, heads: bool
) -> HeatMap:
    """Return each head's mean attribution, or without heads each block's attention's and MLP's."""
    stored, sql = parts_of(folder, "attribution"), session(folder.root, folder.name).sql
    every_run = (run for (run,) in sql("SELECT DISTINCT run FROM runs ORDER BY run").fetchall())
    if not (runs := [run for run in every_run if attribution_key(run, name) in stored]):
        called = "" if name is None else f" named {name!r}"
        raise NotFoundError(f"{folder.name!r} has no attribution{called}. Run `fcdb attribute`.")
    run = run or ("query" if len(runs) > 1 else runs[0])
    if run not in runs:
        raise NotFoundError(f"The run {run!r} has no attribution. Choose from {', '.join(runs)}.")
    sql("FROM attribution LIMIT 0")  # This warns if the table is stale.
    with duckdb.connect() as connection:
        connection.register(
            "attribution", read_part(folder, "attribution", attribution_key(run, name))
        )
        if not heads or (rows := connection.sql(_BY_HEAD).df()).empty:
            rows = connection.sql(_BY_SUBLAYER).df()
    xlabel = "Head" if "head" in rows else ""
    return HeatMap("Direct logit attribution", "Mean logit difference", rows, xlabel, "Block")
