"""A probe of a column: its curve against its baselines, and its worst held-out mistakes."""

import pandas as pd
from markupsafe import Markup

from fcdb.analysis.token_search import with_contexts
from fcdb.errors import NotFoundError
from fcdb.explorer.directions import PROBE, families_of
from fcdb.explorer.page import Page
from fcdb.report.markup import render
from fcdb.report.result_charts import PROBE_KEYS, probe_chart, probe_labels, rows_of_probe
from fcdb.report.result_kinds import best
from fcdb.report.results import Results
from fcdb.store.sql_views import sql_text

N_MISTAKES, N_CONTEXT = 20, 24
# How confidently wrong a prediction is, by the probe's task.
_ERRORS = {
    "binary": "abs(score)",
    "multiclass": "(probability, score)",
    "regression": "abs(score - label)",
}
_NO_PREDICTIONS = (
    "An earlier release stored this probe without its predictions. Run its `fcdb probe` again with "
    "`--replace`."
)


def show(page: Page) -> None:
    exp = page.exp
    results = Results(exp.folder)
    if not results.has("column_probes"):
        with page.panel("form") as add:
            add(page.html.controls([], None, [], None))
            raise NotFoundError(
                f"No probe of a column is stored. `fcdb probe {exp.name} COLUMN` fits one."
            )
        return
    stored = page.sql("stored", "FROM column_probes ORDER BY probe, layer")
    labels = probe_labels(stored)
    label = page.choice("probe", labels.unique(), labels.iloc[0])
    rows = stored[labels == label]
    layers = rows["layer"].tolist()
    layer = page.choice("layer", layers, int(best(rows, rows["score"])["layer"].iloc[0]))
    row = rows[rows["layer"] == layer].iloc[0]
    with page.panel("form") as add:
        add(page.html.controls(labels.unique().tolist(), label, layers, layer))
    with page.panel("curve", "Score by layer") as add:
        compared = None
        if results.has("probe_baselines"):
            compared = rows_of_probe(
                page.sql("baselines", "FROM probe_baselines ORDER BY layer"), row
            )
        chart, direction = probe_chart(rows, compared), _direction(page, row)
        add(page.html.curve(chart, render(chart, "probe").inline, rows, row, direction))
    with page.panel("mistakes", f"Worst held-out mistakes, at layer {layer}") as add:
        if not results.has("probe_predictions"):
            raise NotFoundError(_NO_PREDICTIONS)
        add(_mistakes(page, row))


def _direction(page: Page, probe: pd.Series) -> str | None:
    """Return how an address names a probe's direction, or its first class's, if it has any."""
    for key, family in families_of(page.exp).items():
        is_named = probe["probe"] in (family.name, family.name.rpartition("=")[0])
        if family.group == PROBE and family.site == probe["site"] and is_named:
            return key
    return None


def _mistakes(page: Page, probe: pd.Series) -> Markup:
    conditions = [
        f"{key} IS NULL" if pd.isna(probe.get(key)) else f"{key} = {sql_text(probe[key])}"
        for key in PROBE_KEYS
    ]
    source = f"FROM probe_predictions WHERE {' AND '.join(conditions)} AND layer = {probe['layer']}"
    counts = page.sql(
        "counts", f"SELECT count(*) AS n, count_if(predicted <> label) AS wrong {source}"
    )
    if not counts["n"][0]:
        raise NotFoundError(_NO_PREDICTIONS)
    order = f"{_ERRORS[probe['task']]} DESC, query_id, run, position"
    rows = page.sql(
        "mistakes", f"{source} AND predicted <> label ORDER BY {order} LIMIT {N_MISTAKES}"
    )
    tested = page.exp if pd.isna(probe["test_experiment"]) else page.db[probe["test_experiment"]]
    rows = with_contexts(tested.folder, rows, N_CONTEXT)
    return Markup(page.html.mistakes(rows, counts.iloc[0], tested.name, probe["task"]))
