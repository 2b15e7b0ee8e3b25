"""One query: its runs' tokens in colour, the logit lens, and one head's attention."""

import base64
import io
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from markupsafe import Markup
from matplotlib.colors import to_rgba
from matplotlib.image import imsave

from fcdb.errors import NotApplicableError, NotFoundError
from fcdb.explorer.columns import KEYS, LabelColumn, colours_of, columns_of, scale_of
from fcdb.explorer.directions import Chosen, families_of
from fcdb.explorer.page import Page
from fcdb.report.query_cells import shown_columns
from fcdb.report.result_charts import is_scale
from fcdb.report.style import BLUE
from fcdb.store.layout import Floats
from fcdb.store.patterns import pattern_blocks
from fcdb.store.sql_views import sql_name, sql_text

SURPRISAL, SEGMENTS = "surprisal", "tokens.segment"
N_DEFAULT_RUNS, N_LENS_TOKENS = 4, 3
# Surprisal takes a product with the whole vocabulary, so a longer text has it only on request.
MAX_QUICK_TOKENS = 128
# A longer run is shown a part at a time.
WINDOW_TOKENS = 2000
MAX_ATTENTION_TOKENS, MATRIX_TOKENS = 4096, 32


class Shown(NamedTuple):
    """The query that the page shows, and the runs and the token that are chosen in it."""

    query_id: str
    where: str
    """The SQL condition that selects the query."""
    tokens: pd.DataFrame
    runs: list[str]
    position: int | None

    def position_in(self, run: str) -> int:
        """Return the chosen position, or a run's last if it is shorter or none is chosen."""
        last = int((self.tokens["run"] == run).sum()) - 1
        return last if self.position is None else min(self.position, last)

    def window(self, rows: pd.DataFrame, run: str) -> pd.DataFrame:
        """Return a run's `rows` in the part of it that has the chosen token."""
        part = self.position_in(run) // WINDOW_TOKENS
        return rows[(rows["run"] == run) & (rows["position"] // WINDOW_TOKENS == part)]


def show(page: Page) -> None:
    exp = page.exp
    if (query_id := page.text("query")) is None:
        raise NotFoundError("This address names no query. Choose one under Texts.")
    stored = exp._query(query_id, columns=[]).runs
    every_run = stored["run"].tolist()
    where = f"query_id = {sql_text(query_id)}"
    tokens = page.sql(
        "tokens", f"SELECT {', '.join(KEYS)}, text FROM tokens WHERE {where} ORDER BY ALL"
    )
    runs = [run for run in every_run if run in page.texts("run")] or _usual_runs(page, stored)
    own, position = tokens[tokens["run"].isin(runs)], page.number("position")
    if position is None and own["position"].max() >= WINDOW_TOKENS:
        position = WINDOW_TOKENS - 1
    shown = Shown(query_id, where, own, runs, position)
    families, columns = families_of(exp), columns_of(exp)
    colour = page.choice("colour", [SURPRISAL, *families, *columns], _default_colour(page, tokens))
    chosen = Chosen.of(page, families[colour]) if colour in families else None
    with page.panel("form") as add:
        labels = ", ".join(map(sql_name, shown_columns(exp.folder, exp.study.columns.names)))
        about = exp.sql(f"SELECT {labels or 'NULL'} FROM queries WHERE {where}").df().astype(object)
        add(
            page.html.controls(
                shown, about.iloc[0].dropna(), every_run, colour, chosen, families, columns
            )
        )
    with page.panel("tokens", "Tokens") as add:
        rows, title = shown.tokens.assign(value=None), ""
        try:
            rows, title = _values(page, shown, chosen, columns.get(colour))
        finally:  # The text is worth seeing even if its colours are not to be had.
            add(_tokens(page, shown, rows, title, is_label=colour in columns))
    with page.panel("lens", "Logit lens") as add:
        add(_lens(page, shown))
    with page.panel("attention", "Attention") as add:
        blocks, heads = pattern_blocks(exp.manifest, None), range(exp.manifest.shape.n_heads)
        block, head = page.choice("block", blocks, blocks[0]), page.choice("head", heads, 0)
        add(page.html.head_controls(blocks, block, heads, head))
        add(page.html.attention([_attention(page, shown, run, block, head) for run in runs]))


def _usual_runs(page: Page, stored: pd.DataFrame) -> list[str]:
    """Return the runs to show at first. A bare prompt is left out if others go on from it."""
    main = stored[~stored["run"].isin(page.exp.study.auxiliary_runs)]
    answered = main[main["n_stem"] < main["n_tokens"]]
    return list((answered if len(answered) else main)["run"][:N_DEFAULT_RUNS])


def _default_colour(page: Page, tokens: pd.DataFrame) -> str:
    """Return surprisal if it is stored or quick to compute, and otherwise the tokens' segments."""
    manifest = page.exp.manifest
    resid = manifest.find("resid", "token")
    has_last = bool(manifest.lens and resid and manifest.shape.n_layers in resid.layers)
    is_stored = (page.exp.folder.results_path / "predictions").exists()
    return SURPRISAL if is_stored or (has_last and len(tokens) <= MAX_QUICK_TOKENS) else SEGMENTS


def _values(
    page: Page, shown: Shown, chosen: Chosen | None, column: LabelColumn | None
) -> tuple[pd.DataFrame, str]:
    """Return the shown tokens with the `value` that colours them, and that value's name."""
    tokens, keys = page.script["tokens"], [*KEYS]
    if column:
        joined, title = (
            column.joined_to(page, tokens, shown.where),
            f"{column.name}, of {column.table}",
        )
    elif chosen:
        scores, phrase = chosen.scores(page, shown.where, skip_first=False)
        page.script.keep("scores", scores.rename(columns={"score": "value"}))
        joined = tokens.merge(page.script["scores"], how="left", on=keys)
        title = chosen.title if phrase == "tokens" else f"{chosen.title}, for the {phrase}"
    else:
        found = page.calls.predictions(where=shown.where, save=False, quiet=True)
        page.script.keep("scores", found.eval("value = -logprob")[[*keys, "value"]])
        joined = tokens.merge(page.script["scores"], how="left", on=keys)
        title = "Surprisal, in nats: minus the token's log-probability, given those before it"
    rows = page.script.keep("coloured", joined)
    return rows[rows["run"].isin(shown.runs)], title


def _tokens(page: Page, shown: Shown, rows: pd.DataFrame, title: str, *, is_label: bool) -> Markup:
    values = rows["value"]
    if is_label and not is_scale(values):
        colours = colours_of(values)
    else:  # Position 0 often has a far larger value than the others, which would hide them all.
        colours = scale_of(values, rows["position"] > 0)
    rows = rows.assign(
        style=colours.styles, value=values.astype(object).where(values.notna(), None)
    )
    runs = [(run, shown.window(rows, run), shown.position_in(run)) for run in shown.runs]
    return Markup(page.html.tokens(shown, runs, title, colours, WINDOW_TOKENS))


def _lens(page: Page, shown: Shown) -> Markup:
    manifest = page.exp.manifest
    page.exp.folder.require_causal_model()
    manifest.require_site("resid")
    has_tokens = manifest.find("resid", "token") is not None
    readout, over = "last" if has_tokens else manifest.row_readouts[0], None
    if has_tokens and shown.position is not None:
        over = f"{shown.where} AND tokens.position <= {shown.position}"
    states = page.calls.states(readout, shown.where, site="resid", run=shown.runs, over=over)
    rows = page.script.keep("lens", page.calls.lens_tokens(states, k=N_LENS_TOKENS))
    cells: dict[int, dict[str, list[Any]]] = {}
    for row in rows.itertuples():
        cells.setdefault(row.layer, {}).setdefault(row.run, []).append(row)
    places = {}
    for run in shown.runs:
        texts, at = shown.tokens["text"][shown.tokens["run"] == run], shown.position_in(run)
        places[run] = f"after “{texts.iloc[at]}”" if has_tokens else f"read at {readout}"
    return Markup(page.html.lens(places, sorted(cells.items(), reverse=True)))


def _attention(page: Page, shown: Shown, run: str, block: int, head: int) -> dict[str, Any]:
    """Return what the template needs of one run: the chosen token's weights, and those near it."""
    tokens, at = shown.tokens[shown.tokens["run"] == run], shown.position_in(run)
    if len(tokens) > MAX_ATTENTION_TOKENS:
        raise NotApplicableError(
            f"The run {run} has {len(tokens):,} tokens, and attention is shown for up to "
            f"{MAX_ATTENTION_TOKENS:,}. In Python, `exp.attention` returns its weights."
        )
    found = page.calls.attention(shown.query_id, run, layers=block, heads=head)
    weights = page.script.keep("attention", found.values[0][0])
    near = slice(start := max(min(at + 1, len(tokens)) - MATRIX_TOKENS, 0), start + MATRIX_TOKENS)
    sources = tokens.assign(value=weights[at])
    if not page.exp.manifest.is_encoder:
        sources = sources.iloc[: at + 1]
    return {
        "run": run,
        "position": at,
        "sources": sources,
        "start": start,
        "texts": tokens["text"].iloc[near].tolist(),
        "image": _image(weights[near, near]),
    }


def _image(weights: Floats) -> str:
    """Return a PNG in base 64 with a pixel for each weight. Opacity suits both themes."""
    pixels, file = np.tile(to_rgba(BLUE), (*weights.shape, 1)), io.BytesIO()
    pixels[..., 3] = np.sqrt(weights.clip(0, 1))
    imsave(file, pixels, format="png")
    return base64.b64encode(file.getvalue()).decode()
