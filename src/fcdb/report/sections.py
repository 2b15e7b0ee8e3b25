"""The report sections that any experiment can have: what is stored, and the user's own tables."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from fcdb.report.charts import Curves, series
from fcdb.report.exports import NO_VALUE, Cells
from fcdb.report.parts import Opening, ReportFigure, ReportTable, Section, SectionPart
from fcdb.report.results import Results
from fcdb.report.style import BLUE, ORANGE, PALETTE, literal
from fcdb.store.layout import Indices, token_places
from fcdb.store.manifest import Manifest, describe_layers
from fcdb.store.sites import ATTENTION, Capture
from fcdb.store.sql_views import sql_name
from fcdb.store.tables import TABLES

MAX_NORM_QUERIES = 40
MAX_NORM_VALUES = 2**22
MIN_LOG_RANGE = 100
# With more layers than this, a dot on each would hide the line.
MAX_DOTTED_LAYERS = 12
_SITE_PHRASES = {
    "resid": "the state between blocks",
    "attn_out": "attention's output",
    "mlp_out": "the MLP's output",
    "mlp_act": "the MLP's neurons",
    "head_out": "the heads' outputs",
    ATTENTION: "attention weights",
}
_LENGTHS = """
    SELECT experiment, run, count(*) AS n, sum(n_tokens)::BIGINT AS tokens,
           min(n_tokens) AS shortest, approx_quantile(n_tokens, 0.5) AS median,
           max(n_tokens) AS longest
    FROM runs GROUP BY ALL ORDER BY n DESC, run LIMIT 20
"""


def site_phrase(site: str) -> str:
    return _SITE_PHRASES.get(site, f"the site {site}")


def stored_captures(manifest: Manifest) -> list[Capture]:
    """Return one capture for each stored site, preferring the one that has every token."""
    found = (
        manifest.find(site, "token") or manifest.find(site, "row") or manifest.find(site, "pair")
        for site in manifest.layers_by_site
    )
    return [capture for capture in found if capture]


def state_captures(manifest: Manifest) -> list[Capture]:
    """Return `stored_captures` without the attention weights."""
    return [capture for capture in stored_captures(manifest) if capture.site != ATTENTION]


def stored_tokens(manifest: Manifest, capture: Capture) -> str:
    """Describe which tokens a capture stores: "every token", or the names of its readouts."""
    is_every = capture.axis == "token" or (
        capture.axis == "pair" and manifest.settings.attention == "all"
    )
    return "every token" if is_every else ", ".join(manifest.row_readouts or ["last"])


def _sampled_offsets(results: Results, capture: Capture) -> dict[str, Indices]:
    """Return the storage offsets of a sample of vectors, by the label of a line in the norm chart.

    There is a line for runs' first tokens and one for later tokens, or, if the capture holds only
    readouts, one for each of the first two readouts.
    """
    runs = results.sample.only(results.sampled_ids[:MAX_NORM_QUERIES]).runs
    if runs.empty:
        return {}
    if capture.axis == "row":
        readouts = results.folder.manifest.row_readouts[:2]
        places = {f"read at {name}": runs[f"{name}_row"].to_numpy() for name in readouts}
    else:
        # The first token's state is often tens of times as long as the others.
        of_runs = [token_places(run) for run in runs.itertuples()]
        places = {
            "tokens after the first": np.concatenate([of_run[1:] for of_run in of_runs]),
            "a text's first token": np.array([of_run[0] for of_run in of_runs]),
        }
    limit = max(MAX_NORM_VALUES // capture.width, 1)
    unique = {label: np.unique(found[found >= 0]) for label, found in places.items()}
    return {
        label: found[:: -(-len(found) // limit)] for label, found in unique.items() if len(found)
    }


def _norms(capture: Capture, results: Results, _: str) -> Curves:
    activations, lines = results.sample.activations, []
    style = "-o" if len(capture.layers) <= MAX_DOTTED_LAYERS else "-"
    for (label, places), colour in zip(
        _sampled_offsets(results, capture).items(), (BLUE, ORANGE), strict=False
    ):
        lengths = (
            np.linalg.norm(activations.take(capture, places, [layer])[0], axis=-1)
            for layer in capture.layers
        )
        rows = pd.DataFrame(
            [np.percentile(found, (50, 5, 95)) for found in lengths],
            columns=["mean", "low", "high"],
        )
        lines.append(series(label, rows.assign(layer=capture.layers, n=len(places)), colour, style))
    if not lines:
        raise results.inapplicable()
    title = f"Length of {site_phrase(capture.site)}"
    bounds = pd.concat(line.rows[["low", "high"]] for line in lines)
    is_wide = 0 < MIN_LOG_RANGE * bounds["low"].min() < bounds["high"].max()
    return Curves(title, "Euclidean norm", lines, None, "layer", "Layer", log_scale=is_wide)


def _norm_figures(results: Results) -> Iterator[ReportFigure]:
    caption = (
        f"The median over the stored vectors of up to {MAX_NORM_QUERIES} rows, chosen at random. "
        "The band holds the middle 90% of those vectors."
    )
    for capture in state_captures(results.folder.manifest):
        yield ReportFigure(f"norms_{capture.site}", caption, partial(_norms, capture))


def _captures(results: Results) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "experiment": results.name,
            "site": capture.site,
            "layers": describe_layers(capture.layers),
            "tokens": stored_tokens(results.folder.manifest, capture),
            "width": capture.width,
            "store_dtype": results.folder.manifest.dtype_of(capture),
        }
        for capture in stored_captures(results.folder.manifest)
    )


def _capture_cells(rows: pd.DataFrame) -> Cells:
    return [
        [
            "",
            f"{site_phrase(r.site)} ({r.site})",
            r.layers,
            r.tokens,
            f"{r.width:,}",
            r.store_dtype,
        ]
        for r in rows.itertuples()
    ]


def _length_cells(rows: pd.DataFrame) -> Cells:
    counts = rows[["n", "tokens", "shortest", "median", "longest"]].map("{:,}".format)
    return [["", run, *cells] for run, cells in zip(rows["run"], counts.to_numpy(), strict=True)]


def _capture_summary(results: Results) -> Iterator[str]:
    for capture in stored_captures(results.folder.manifest):
        tokens = stored_tokens(results.folder.manifest, capture)
        where = tokens if tokens == "every token" else f"chosen positions ({tokens})"
        noun = "layers" if len(capture.layers) > 1 else "layer"
        layers = f"{noun} {describe_layers(capture.layers)}"
        yield f"It stores {site_phrase(capture.site)}, at {where}, in {layers}."


CAPTURE_SECTION = Section(
    "capture",
    "What was captured?",
    "The model read each text, and the vectors that it computed were stored. Layer 0 of the *state "
    "between blocks* (the residual stream) is the token's embedding. Each block then adds the "
    "output of its attention and of its *MLP*, which is its feed-forward part.",
    [
        ReportTable(
            "captures",
            "What is stored",
            "Width is the number of values for each token, or for attention the number of heads. "
            "Last is a text's last token, and mean is the mean over its tokens.",
            ("What", "Layers", "Tokens", "Width", "Precision"),
            _captures,
            _capture_cells,
        ),
        ReportTable(
            "lengths",
            "Lengths in tokens",
            "A run is one text that the model read, with its template. The median is approximate. "
            "At most the 20 commonest kinds of run are shown.",
            ("Run", "Count", "Tokens", "Shortest", "Median", "Longest"),
            lambda results: results.matching(results.sql(_LENGTHS)),
            _length_cells,
        ),
    ],
    _norm_figures,
    summary=_capture_summary,
    opening=Opening(
        "What a language model computed on these texts",
        "fcdb ran the model on each text and stored its internal states, so that they can be "
        "studied without it. This page shows what is stored, and what was computed from it.",
    ),
)


MAX_SHOWN_ROWS, MAX_EXPORTED_ROWS = 20, 1000
MAX_COLUMNS, MAX_CELL_CHARACTERS = 20, 200
MAX_LAYERS = 500
_INDEX_COLUMNS = (
    "layer",
    "depth",
    "position",
    "head",
    "block",
    "fold",
    "unit",
    "token",
    "token_id",
)


def _own_tables(results: Results) -> list[str]:
    """Return the names of the tables that the user saved or that the user's study computed."""
    return [table for table in results.tables if table not in TABLES or not results.has(table)]


def _columns(results: Results, table: str) -> dict[str, bool]:
    """Map the names of a table's first `MAX_COLUMNS` columns to whether each is numeric."""
    empty = results.sql(f"FROM {sql_name(table)} LIMIT 0").drop(columns="experiment")
    return {name: kind.kind in "iuf" for name, kind in empty.dtypes.head(MAX_COLUMNS).items()}


def _first_rows(table: str, results: Results) -> pd.DataFrame:
    cells = (
        sql_name(name)
        if is_number
        else f"left({sql_name(name)}::VARCHAR, {MAX_CELL_CHARACTERS}) AS {sql_name(name)}"
        for name, is_number in _columns(results, table).items()
    )
    return results.sql(
        f"SELECT {', '.join(cells)} FROM {sql_name(table)} LIMIT {MAX_EXPORTED_ROWS}"
    )


def _cell(value: Any) -> str:
    if pd.isna(value):
        return NO_VALUE
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _own_table_cells(rows: pd.DataFrame) -> Cells:
    shown = rows.head(MAX_SHOWN_ROWS).astype(object)
    return [["", *map(_cell, row)] for row in shown.to_numpy()]


def _mean_by_layer(table: str, column: str, results: Results, _: str) -> Curves:
    rows = results.sql(
        f"SELECT layer, avg({sql_name(column)}) AS mean, count(*) AS n FROM {sql_name(table)} "
        f"WHERE isfinite({sql_name(column)}) GROUP BY ALL ORDER BY ALL LIMIT {MAX_LAYERS}"
    )
    lines = [series(f"mean of {column}", results.matching(rows), PALETTE[0], "-o")]
    return Curves(f"{literal(table, 30)} by layer", literal(column), lines, None, "layer", "Layer")


def _own_table_parts(results: Results) -> Iterator[SectionPart]:
    for table in _own_tables(results):
        columns = _columns(results, table)
        values = [
            name for name, is_number in columns.items() if is_number and name not in _INDEX_COLUMNS
        ]
        if columns.get("layer") and values:
            caption = (
                "The mean of the table's first column of values, over all its rows at a layer."
            )
            yield ReportFigure(f"table_{table}", caption, partial(_mean_by_layer, table, values[0]))
        n_rows = results.sql(f"SELECT count(*) AS n FROM {sql_name(table)}")["n"].iloc[0]
        note = "It has 1 row." if n_rows == 1 else f"It has {n_rows:,} rows."
        if n_rows > MAX_SHOWN_ROWS:
            note += (
                f" These are the first {MAX_SHOWN_ROWS}, and the CSV has up to "
                f"{MAX_EXPORTED_ROWS:,}."
            )
        if len(columns) == MAX_COLUMNS:
            note += f" At most {MAX_COLUMNS} columns are shown."
        read = partial(_first_rows, table)
        yield ReportTable(
            f"{results.name}-{table}", table, note, [*columns], read, _own_table_cells
        )


def _own_tables_summary(results: Results) -> Iterator[str]:
    if tables := _own_tables(results):
        yield f"Its author's own tables are below: {', '.join(tables)}."


OWN_TABLES_SECTION = Section(
    "own_tables",
    "The author's own tables",
    "These were computed by the author's own code. fcdb has not checked them.",
    find_parts=_own_table_parts,
    summary=_own_tables_summary,
)
