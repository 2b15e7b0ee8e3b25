"""The report section on patching: which parts of the model carry the difference between runs."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import cycle
from typing import NamedTuple

import numpy as np
import pandas as pd

from fcdb.errors import NotFoundError, UsageError
from fcdb.patching.sweeps import ABLATIONS, BETWEEN_PROMPTS, family_of, site_of
from fcdb.report.charts import Chart, Curves, HeatMap, series
from fcdb.report.parts import ReportFigure
from fcdb.report.results import Results
from fcdb.report.style import PALETTE, literal
from fcdb.store.results import part_name
from fcdb.store.sql_views import sql_text
from fcdb.studies.forced_completion.report.common import (
    PLACES,
    Claim,
    PaperSection,
)
from fcdb.studies.forced_completion.report.patching_tables import (
    DIRECTIONS,
    ESTIMATES,
    STRONGEST_SITES,
)
from fcdb.studies.forced_completion.report.published import TABLE_6

_SITE_DESCRIPTIONS = {
    "residual": "The whole state entering one block",
    "attn": "What one block's attention adds",
    "mlp": "What one block's MLP (its feed-forward part) adds",
    "head": "One attention head's output",
    "q": "One attention head's query",
    "k": "One attention head's key, which several heads may share,",
    "v": "One attention head's value, which several heads may share,",
    "pattern": "One attention head's weights on earlier tokens",
    "span": "What several blocks in a row add",
    "direction": "The state's component along one direction that the legend names",
    "resample": "What one part adds in the correct run",
}
_UNDEFINED = "Any cell in a grey that is not on the scale has no value."
_SITES = {"residual": "the state", "attn": "attention", "mlp": "the MLP", "head": "heads"}
_SITES |= {"q": "queries", "k": "keys", "v": "values", "pattern": "patterns"}
_TITLES = {
    "contrast": "Tracing {site}",
    "attribution": "Estimates for {site}",
    "path": "Paths to {variant}",
    "zero": "Zeroing {site}",
    "mean": "Averaging {site}",
    "resample": "Resampling",
}
_METRICS = {
    "logit_diff": "logit difference",
    "logit": "logit",
    "logprob": "log-probability",
    "kl": "KL divergence",
}
_DIFFERENCE = "Recovery from right into wrong minus the reverse"
# In these sweeps, each variant is a figure of its own.
_BY_VARIANT = ("path", "mean")


class SweepChoice(NamedTuple):
    """A filter for the rows of the table `patch_curves` that one figure shows.

    `name` is the sweep's name. `reverse` chooses the direction of patching for a map of heads, and
    `heads` chooses between the heads and the whole blocks of the resample sweep.
    """

    name: str
    readout: str
    reverse: bool = False
    heads: bool = False
    variant: str | None = None
    metric: str = "logit_diff"

    @property
    def family(self) -> str:
        return family_of(self.name)

    @property
    def is_contrast(self) -> bool:
        return self.family in BETWEEN_PROMPTS

    @property
    def site(self) -> str:
        return site_of(self.name) or self.name


def _sweep_rows(results: Results, sweep: SweepChoice) -> pd.DataFrame:
    """Return the rows of `patch_curves` that `sweep` selects, with the column `value` to plot.

    `value` is the recovery, or the raw effect if no row has a recovery. Raise an error if the
    chosen variant is not stored, or if the sweep needs a variant to be chosen and none is.
    """
    chosen = {"sweep": sweep.name, "readout": sweep.readout, "metric": sweep.metric}
    rows = results.rows("patch_curves", **chosen, subset="all")
    variants = " or ".join(map(repr, rows["variant"].unique()))
    if sweep.variant is not None:
        rows = rows[rows["variant"] == sweep.variant]
    if rows.empty:
        raise NotFoundError(f"{sweep.name} has no variant {sweep.variant!r}. Give {variants}.")
    if sweep.family in _BY_VARIANT and rows["variant"].nunique() > 1:
        raise UsageError(f"{sweep.name} has several variants. Give variant={variants}.")
    if sweep.name == "resample" and rows["head"].notna().nunique() == 2:
        rows = rows[rows["head"].notna() == sweep.heads]
    if rows["head"].notna().any() and rows["reverse"].nunique() == 2:
        rows = rows[rows["reverse"] == sweep.reverse]
    return _with_value(rows, sweep)


def _with_value(rows: pd.DataFrame, sweep: SweepChoice) -> pd.DataFrame:
    if rows["recovery"].notna().any():
        value, quantity = "recovery", "recovery"
        if sweep.metric != "logit_diff":
            quantity += f" of {_METRICS[sweep.metric]}"
    else:
        rows = rows.assign(low=rows["effect_low"], high=rows["effect_high"])
        value, quantity = "effect", f"change in {_METRICS[sweep.metric]}"
    if sweep.family == "attribution":
        quantity = f"estimated {quantity}"
    return rows.assign(value=rows[value], quantity=quantity[0].upper() + quantity[1:])


def _title(sweep: SweepChoice, rows: pd.DataFrame) -> str:
    site, variant = _SITES.get(sweep.site, sweep.site), literal(rows["variant"].iloc[0])
    what = _TITLES.get(sweep.family, "Patching {site}").format(site=site, variant=variant)
    if rows["reverse"].all():
        what += ", reversed"
    return f"{what}, {rows['n'].max():,} queries"


def _patch_labels(rows: pd.DataFrame) -> pd.Series:
    directions = np.where(rows["reverse"], "wrong into right", "right into wrong")
    variants = rows["variant"].str.replace("_", " ")
    if (rows["sweep"] == "resample").all():
        return variants
    if family_of(rows["sweep"].iloc[0]) in ABLATIONS:
        return rows["sweep"].str.replace("_", " ablation of ")
    return (variants + ": " + directions).str.removeprefix(": ")


def _token_map(results: Results, sweep: SweepChoice, rows: pd.DataFrame) -> HeatMap:
    """Return a heat map of a sweep's `rows` of `patch_curves`, by token position and block.

    The positions are labelled with the tokens of one patched prompt of that length.
    """
    n_tokens = int(rows["position"].max()) + 1
    [example] = results.sql(f"""
        SELECT min(query_id) AS id FROM patching JOIN runs USING (query_id)
        WHERE sweep = {sql_text(sweep.name)} AND metric = {sql_text(sweep.metric)}
          AND run = 'query' AND n_tokens = {n_tokens}""")["id"]
    cells = rows[["position", "layer", "value", "low", "high", "n"]]
    cells = cells.assign(token=rows["position"].map(_tokens(results, example)))
    title = f"{_title(sweep, rows)} of {n_tokens} tokens"
    tokens = cells.groupby("position")["token"].first().tolist()
    return HeatMap.diverging(title, rows["quantity"].iloc[0], cells, "Block", "", tokens=tokens)


def _tokens(results: Results, query_id: str) -> pd.Series:
    """Return a prompt's tokens by position, as "own/other" where its contrast prompt differs."""
    tokens = results.sql(f"""
        SELECT position, run, text FROM tokens
        WHERE run IN ('query', 'contrast') AND query_id = {sql_text(query_id)}""")
    texts = tokens.pivot(index="position", columns="run", values="text").map(_stripped)
    own, other = texts["query"], texts["contrast"]
    return own.where(own == other, own + "/" + other)


def _stripped(token: str) -> str:
    return token.strip(" ") or token


def require_stored(results: Results, sweep: SweepChoice) -> None:
    """Raise an error that lists the alternatives if the chosen sweep has not been stored."""
    rows = results.rows("patch_curves", subset="all")
    chosen = {"sweep": sweep.name, "readout": sweep.readout, "metric": sweep.metric}
    for column, asked in chosen.items():
        stored = rows[column].unique().tolist()
        if asked not in stored:
            raise NotFoundError(
                f"No patches are stored with {column}={asked!r}. Give "
                f"{' or '.join(map(repr, stored))}, or run `fcdb patch` for others."
            )
        rows = rows[rows[column] == asked]


def heat_map(results: Results, sweep: SweepChoice) -> HeatMap:
    """Return a sweep's heat map by block, with a row for each head, position or kind of patch."""
    rows = _sweep_rows(results, sweep)
    if rows["head"].notna().any():
        down, ylabel = "head", "Head"
    elif rows["position"].notna().any():
        return _token_map(results, sweep, rows)
    else:
        rows, down, ylabel = rows.assign(patch=_patch_labels(rows)), "patch", ""
    cells = rows[[down, "layer", "value", "low", "high", "n"]]
    return HeatMap.diverging(_title(sweep, rows), rows["quantity"].iloc[0], cells, "Block", ylabel)


def _chart(sweep: SweepChoice, results: Results, _: str) -> Chart:
    rows = _sweep_rows(results, sweep)
    if rows[["head", "position"]].notna().any(axis=None):
        return heat_map(results, sweep)
    rows = rows.assign(label=_patch_labels(rows)).sort_values(["variant", "reverse", "layer"])
    coloured = "variant" if rows["variant"].nunique() > 1 else "label"
    colours, lines = dict(zip(rows[coloured].unique(), cycle(PALETTE))), []
    for label, curve in rows.groupby("label", sort=False):
        colour, style = colours[curve[coloured].iloc[0]], "--" if curve["reverse"].all() else "-"
        lines.append(series(label, curve, colour, style, value="value"))
    return Curves(_title(sweep, rows), rows["quantity"].iloc[0], lines, 0, "layer", "Block")


def _caption(sweep: SweepChoice) -> str:
    part = _SITE_DESCRIPTIONS.get(sweep.site, f"One block's {sweep.site}")
    place = PLACES[sweep.readout]
    if sweep.is_contrast:
        remarks = {
            "attribution": " These are estimates from gradients, and not real patches.",
            "path": " The other heads are frozen, so it acts only directly and through MLPs.",
        }
        lining_up = (
            " Positions line up only in prompts of one length, so this covers those of the "
            "commonest length. The tokens are those of one of them."
        )
        return (
            f"{part} is copied from the prompt into its contrast prompt, which has the other "
            f"answer.{remarks.get(sweep.family, '')}{'' if sweep.heads else lining_up} {_UNDEFINED}"
        )
    marks = _UNDEFINED if sweep.heads else "Bands are 95% intervals."
    if sweep.family in ABLATIONS:
        value = "zero" if sweep.family == "zero" else "its mean over many prompts' tokens"
        return f"{part} is replaced by {value}, throughout the prompt. {marks}"
    if sweep.name == "resample":
        return (
            f"{part} is replaced by another query's, {place}. The logit difference is the right "
            f"answer's lead over the wrong one. {marks}"
        )
    if sweep.name == "direction":
        return f"{part} is swapped between the forced runs, or removed, {place}. {marks}"
    return f"{part} is copied between the forced runs, {place}. {marks}"


def _sweep_figures(results: Results) -> Iterator[ReportFigure]:
    rows = results.rows("patch_curves", metric="logit_diff")
    heads, families = rows["head"].notna(), rows["sweep"].map(family_of)
    sweeps = rows[["sweep", "readout"]].assign(
        reverse=rows["reverse"] & heads,
        heads=heads,
        variant=rows["variant"].where(families.isin(_BY_VARIANT), ""),
    )
    stored = sweeps[families != "checked"].drop_duplicates().to_numpy().tolist()
    found = (
        SweepChoice._make([*others, variant or None, "logit_diff"]) for *others, variant in stored
    )

    def order(sweep: SweepChoice) -> tuple[int, int]:
        later = (*BETWEEN_PROMPTS, *ABLATIONS)
        by_family = later.index(sweep.family) if sweep.family in later else -1
        return by_family, [*_SITE_DESCRIPTIONS, sweep.site].index(sweep.site)

    for sweep in sorted(found, key=order):
        kind = "_heads" if sweep.heads and sweep.name == "resample" else ""
        if sweep.reverse:
            kind += "_reversed"
        if variant := sweep.variant:  # A list of receivers does not suit a file's name.
            kind = f"_{variant if re.fullmatch(r'[a-z_0-9]+', variant) else part_name(variant)}"
        name = f"patching_{sweep.name}{kind}_{sweep.readout}"
        yield ReportFigure(name, _caption(sweep), partial(_chart, sweep), by_readout=False)


PATCHING_SECTION = PaperSection(
    "patching",
    "Does one place in the model carry the truth?",
    "*Patching* copies one part's output from one run into another. *Recovery* is 1 if that turns "
    "the second run's preference between the answers into the first's, and 0 if it changes "
    "nothing. A part that recovers as much from wrong into right as from right into wrong carries "
    "the forced word, and not its truth. *Tracing* copies between two prompts instead, and shows "
    "where the fact is looked up. A *block* is one of the model's layers, counted from 0.",
    [STRONGEST_SITES, ESTIMATES, DIRECTIONS, TABLE_6],
    _sweep_figures,
    claims=[
        Claim(
            "patching",
            _DIFFERENCE,
            "Seen if some site recovers differently in the two directions, with p < 0.05 after "
            "correcting for all the sites tried.",
            "single parts that depend on the truth",
            {"seen": "Some single parts of the model act differently on right and wrong answers."},
            "+.2f",
        ),
        Claim(
            "span_patching",
            _DIFFERENCE,
            "The same rule, for several blocks in a row.",
            "a span of layers that carries the truth",
            form="+.2f",
        ),
        Claim(
            "direction_patching",
            _DIFFERENCE,
            "The same rule, for one direction in the state. Inconclusive if a random direction "
            "does as much.",
            "a direction that carries the truth",
            form="+.2f",
        ),
        Claim(
            "resample_patching",
            "Largest change in the right answer's lead, in logits",
            "Only described, since the forced word matters with any labels.",
            form="+.2f",
        ),
    ],
    needs_every_state=False,
)
