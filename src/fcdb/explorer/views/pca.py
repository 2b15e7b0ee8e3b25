"""A map of the runs on their first two principal components, and one run's neighbours."""

import pandas as pd
from markupsafe import Markup

from fcdb.explorer.columns import colours_of, columns_of, grouping_column
from fcdb.explorer.page import Page
from fcdb.report.sections import state_captures
from fcdb.store.layout import LAST, MEAN
from fcdb.store.sql_views import sql_text

MAX_POINTS, N_NEIGHBOURS, MAX_CHARACTERS = 2000, 8, 300
EVERY_RUN = "(every run)"


def show(page: Page) -> None:
    exp, manifest = page.exp, page.exp.manifest
    captures = {each.site: each for each in state_captures(manifest)}
    site = page.choice("site", captures, next(iter(captures)))
    layers, has_tokens = captures[site].layers, captures[site].axis == "token"
    layer = page.choice("layer", layers, layers[len(layers) // 2])
    # A plain text's last token is often a full stop, so its mean says more.
    readouts = [*dict.fromkeys([*manifest.row_readouts, *([MEAN, LAST] if has_tokens else [])])]
    readout = page.choice("readout", readouts, readouts[0])
    names = [name for (name,) in exp.sql("SELECT DISTINCT run FROM runs ORDER BY run").fetchall()]
    runs = page.choice("runs", [EVERY_RUN, *names], EVERY_RUN)
    columns = columns_of(exp, of_tokens=False)
    by = grouping_column(page, columns)
    menus = {"site": (captures, site), "layer": (layers, layer), "readout": (readouts, readout)}
    with page.panel("form") as add:
        add(page.html.controls(menus | {"runs": ([EVERY_RUN, *names], runs)}, columns, by))
    options = {"layer": layer, "site": site, "readout": readout}
    options["run"] = None if runs == EVERY_RUN else runs
    with page.panel("map") as add:
        found = page.script.keep("points", page.calls.pca(**options, max_rows=MAX_POINTS))
        rows = page.script.keep("coloured", columns[by].joined_to(page, page.script["points"]))
        colours = colours_of(rows["value"])
        rows = rows.assign(x=_spread(rows["pc1"]), y=1 - _spread(rows["pc2"]), style=colours.styles)
        run = options["run"] or page.text("run")
        rows["is_chosen"] = (rows["query_id"] == page.text("query")) & (rows["run"] == run)
        rows = rows.astype({"value": object}).sort_values("x")  # The arrow keys go left to right.
        add(page.html.points(rows, found.attrs["explained"], colours, MAX_POINTS))
    with page.panel("neighbours", "A text and its neighbours") as add:
        add(_neighbours(page, options) if page.text("query") else page.html.no_choice())


def _spread(values: pd.Series) -> pd.Series:
    return (values - values.min()) / (values.max() - values.min() or 1)


def _neighbours(page: Page, options: dict[str, object]) -> Markup:
    query_id, run = page.text("query") or "", options["run"] or page.text("run")
    run = run or page.exp._query(query_id, columns=[]).runs["run"].iloc[0]
    found = page.calls.neighbours(query_id, k=N_NEIGHBOURS, **options | {"run": run}, centred=True)
    rows = page.script.keep("neighbours", found)
    ids = ", ".join(map(sql_text, [query_id, *rows["query_id"]]))
    texts = page.sql(
        "texts",
        "SELECT query_id, run, string_agg(text, '' ORDER BY position) AS text FROM tokens "
        f"WHERE query_id IN ({ids}) AND segment <> 'template' GROUP BY ALL",
    )
    by_run = {(row.query_id, row.run): _shortened(row.text) for row in texts.itertuples()}
    return Markup(page.html.neighbours(query_id, run, rows, by_run))


def _shortened(text: str) -> str:
    half = MAX_CHARACTERS // 2
    return text if len(text) <= MAX_CHARACTERS else f"{text[:half]} … {text[-half:]}"
