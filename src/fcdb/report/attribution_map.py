"""The heat map of direct logit attribution."""

from fcdb.errors import NotFoundError
from fcdb.report.charts import HeatMap
from fcdb.sql import session
from fcdb.store.folder import ExperimentFolder
from fcdb.store.result_parts import parts_of

_BY_HEAD = """
    SELECT block, head, avg(logit_diff) AS logit_diff FROM attribution
    WHERE run = $run AND component = 'head' GROUP BY ALL"""
_BY_SUBLAYER = """
    SELECT block, CASE WHEN component = 'mlp' THEN 'MLP' ELSE 'attention' END AS sublayer,
           sum(logit_diff) / count(DISTINCT query_id) AS logit_diff
    FROM attribution WHERE run = $run AND block IS NOT NULL GROUP BY ALL"""


def attribution_map(folder: ExperimentFolder, run: str | None, heads: bool) -> HeatMap:
    """Return each head's mean attribution, or without heads each block's attention's and MLP's."""
    if not (runs := sorted(parts_of(folder, "attribution"))):
        raise NotFoundError(f"{folder.name!r} has no attribution. Run `fcdb attribute`.")
    run = run or ("query" if len(runs) > 1 else runs[0])
    if run not in runs:
        raise NotFoundError(f"The run {run!r} has no attribution. Choose from {', '.join(runs)}.")
    sql = session(folder.root, folder.name).sql
    if not heads or (rows := sql(_BY_HEAD, {"run": run}).df()).empty:
        rows = sql(_BY_SUBLAYER, {"run": run}).df()
    xlabel = "Head" if "head" in rows else ""
    return HeatMap("Direct logit attribution", "Mean logit difference", rows, xlabel, "Block")
