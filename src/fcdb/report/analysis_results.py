"""The report's sections on what the stored states hold: probes, features, heads and experts."""

from dataclasses import replace
from pathlib import PureWindowsPath

import numpy as np
import pandas as pd

from fcdb.report.charts import ColourScale, Curves, HeatMap, Series, series
from fcdb.report.exports import interval, number
from fcdb.report.result_charts import (
    BY_HEAD,
    BY_SUBLAYER,
    METRICS,
    attribution_chart,
    probe_chart,
    probe_labels,
    rows_of_probe,
)
from fcdb.report.result_kinds import Charts, ResultKind, best, every_row, query, quoted
from fcdb.report.results import Results
from fcdb.report.style import BLUE, literal
from fcdb.store.sql_views import sql_text

N_STRONGEST = 5
_BEHAVIOURS = ("induction", "previous_token", "duplicate_token", "sink")


# Probes


def _probes(results: Results) -> pd.DataFrame:
    rows = results.rows("column_probes").sort_values("layer", kind="stable")
    return rows.assign(result=probe_labels(rows))


def _probe_charts(results: Results, label: str, rows: pd.DataFrame) -> Charts:
    compared = None
    if results.has("probe_baselines"):
        compared = rows_of_probe(results.rows("probe_baselines"), rows.iloc[0])
    chart = probe_chart(rows, compared)
    # Several probes can have one column, so a probe that has a name of its own goes by that.
    is_named = label != rows["target"].iloc[0]
    return {"": replace(chart, title=f"Probe {literal(label, 40)}") if is_named else chart}


def _probe_sentence(label: str, rows: pd.DataFrame) -> str:
    peak = best(rows, rows["score"]).iloc[0]
    tested = "" if pd.isna(peak["test_experiment"]) else f" on {peak['test_experiment']}"
    metric = METRICS[peak["metric"]].replace("Balanced", "balanced")
    score = interval(peak["score"], peak["low"], peak["high"])
    p = "" if pd.isna(peak["p_baseline"]) else f" (p = {peak['p_baseline']:.2g} for a lead over it)"
    return (
        f"The probe {quoted(label)} does best at layer {peak['layer']}, where its {metric}{tested} "
        f"is {score}. The best baseline scores {number(peak['baseline'])}{p}."
    )


PROBES = ResultKind(
    name="column_probes",
    table_title="Probes",
    title="What can a probe read from the states?",
    text=(
        "A *probe* is a small model that predicts a label from the states of one layer. It is "
        "scored on rows that it was not trained on. A *baseline* predicts the same label without "
        "the states, such as from the words alone."
    ),
    tables=("column_probes", "directions", "probe_predictions", "probe_baselines"),
    read=_probes,
    charts=_probe_charts,
    caption=(
        "The band is a 95% interval, and the dotted line is chance. A dot marks a layer that beats "
        "shuffled labels."
    ),
    sentence=_probe_sentence,
    listed=lambda rows: best(rows, rows["score"]),
    columns={
        "Best layer": ("layer", ".0f"),
        "Metric": ("metric", ""),
        "Score": ("score", ".3f"),
        "From": ("low", ".3f"),
        "To": ("high", ".3f"),
        "Baseline": ("baseline", ".3f"),
        "p, shuffled labels": ("p", ".3f"),
        "p, baseline": ("p_baseline", ".3f"),
        "Rows": ("n", ",.0f"),
    },
    note="From and To bound a 95% interval. Both p-values are corrected for the choice of layer.",
)


# SAEs


def _sae_charts(results: Results, label: str, _: pd.DataFrame) -> Charts:
    rows = results.sql(f"""
        SELECT round(4 * log10(n_active / n_tokens)) / 4 AS log10_share, count(*) AS value
        FROM sae_features JOIN saes USING (sae) WHERE sae = {sql_text(label)} AND n_active > 0
        GROUP BY ALL ORDER BY ALL""")
    xlabel = "Share of tokens on which it is active (log 10)"
    lines = [Series("features that are ever active", rows, BLUE, "-o")]
    chart = Curves(f"Features of {literal(label)}", "Features", lines, None, "log10_share", xlabel)
    return {"": chart} if len(rows) else {}


def _sae_sentence(label: str, rows: pd.DataFrame) -> str:
    sae = rows.iloc[0]
    fit = (
        "" if pd.isna(sae["fvu"]) else f", and leaves {sae['fvu']:.0%} of the variance unexplained"
    )
    mismatch = (
        "" if pd.isna(sae["mismatch"]) else " The tokens differ from those it was trained on."
    )
    return (
        f"The SAE {quoted(label)} has {number(sae['l0'], '.1f')} of its {sae['n_features']:,} "
        f"features active on a typical token{fit}.{mismatch}"
    )


SAES = ResultKind(
    name="saes",
    table_title="SAEs",
    title="Which features does an SAE find?",
    text=(
        "A *sparse autoencoder* (SAE) rewrites each state as a sum of a few *features*, out of "
        "many."
    ),
    tables=("saes", "sae_features", "features"),
    read=lambda results: results.rows("saes").assign(result=lambda rows: rows["sae"]),
    charts=_sae_charts,
    caption="Each point counts the features that are about equally common.",
    sentence=_sae_sentence,
    listed=every_row,
    columns={
        "Site": ("site", ""),
        "Layer": ("layer", ".0f"),
        "Features": ("n_features", ",.0f"),
        "Never active": ("n_dead", ",.0f"),
        "Active on a token": ("l0", ".1f"),
        "Variance unexplained": ("fvu", ".3f"),
        "Tokens": ("n_tokens", ",.0f"),
    },
    note="The mean number of active features and the unexplained variance leave out position 0.",
)


# Attribution


def _attributions(results: Results) -> pd.DataFrame:
    """Return each result's mean attribution to heads, and to sublayers where `head` is missing."""
    rows = pd.concat(
        [query(results, statement, "attribution") for statement in (BY_SUBLAYER, BY_HEAD)],
        ignore_index=True,
    )
    is_head = rows["head"].notna()
    heads = "head " + rows["head"].fillna(0).astype(int).astype(str)
    return rows.assign(
        result=(rows["name"].fillna("") + ", " + rows["run"]).str.removeprefix(", "),
        part=heads.where(is_head, rows["sublayer"]),
    ).sort_values(["block", "part"])


def _attribution_charts(_: Results, label: str, rows: pd.DataFrame) -> Charts:
    title, heads = f"Direct logit attribution, {literal(label)}", rows[rows["head"].notna()]
    of_heads: Charts = {"heads": attribution_chart(title, heads)} if len(heads) else {}
    return of_heads | {"": attribution_chart(title, rows[rows["head"].isna()].drop(columns="head"))}


def _strongest_parts(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of the strongest parts. A block's attention gives way to its heads."""
    split = rows.loc[rows["head"].notna(), "block"]
    parts = rows[~(rows["block"].isin(split) & (rows["part"] == "attention"))]
    return best(parts, parts["logit_diff"].abs(), N_STRONGEST)


def _attribution_sentence(label: str, rows: pd.DataFrame) -> str:
    top = _strongest_parts(rows).iloc[0]
    place = f"the run {quoted(label)}" if pd.isna(top["name"]) else quoted(label)
    return (
        f"In {place}, the largest direct effect on the logit difference is "
        f"{number(top['logit_diff'], '+.2f')}, from block {top['block']}'s {top['part']}."
    )


ATTRIBUTION = ResultKind(
    name="attribution",
    table_title="Attribution",
    title="Which parts write the answer?",
    text=(
        "*Direct logit attribution* splits the difference between two tokens' logits into what "
        "each head and MLP adds to it. It leaves out what a part does through later blocks."
    ),
    tables=("attribution",),
    read=_attributions,
    charts=_attribution_charts,
    caption="The mean over queries. Blue favours the first token, and red the second.",
    sentence=_attribution_sentence,
    listed=_strongest_parts,
    columns={
        "Block": ("block", ".0f"),
        "Part": ("part", ""),
        "Logit difference": ("logit_diff", "+.3f"),
    },
    note=f"The {N_STRONGEST} parts whose mean is furthest from zero.",
)


# Heads


def _head_charts(_: Results, label: str, rows: pd.DataFrame) -> Charts:
    charts: Charts = {}
    for behaviour in (name for name in _BEHAVIOURS if rows[name].notna().any()):
        cells = rows.pivot(index="layer", columns="head", values=behaviour)
        title = f"{behaviour.replace('_', ' ').capitalize()}, {literal(label)}"
        charts[behaviour] = _shares(title, "Share of attention", cells, "Block", "Head")
    return charts


def _shares(title: str, quantity: str, cells: pd.DataFrame, down: str, across: str) -> HeatMap:
    scale = ColourScale("Blues", 0, float(np.nanmax(cells.to_numpy(float))) or 1)
    rows = cells.stack().rename("value").reset_index()
    return HeatMap(title, quantity, cells.rename_axis(index=down, columns=across), scale, rows)


def _best_heads(rows: pd.DataFrame) -> pd.DataFrame:
    scores = rows.melt(["layer", "head"], _BEHAVIOURS, "pattern", "score").dropna(subset="score")
    return pd.concat(best(own, own["score"], 3) for _, own in scores.groupby("pattern", sort=False))


def _head_sentence(_: str, rows: pd.DataFrame) -> str:
    top = _best_heads(rows).iloc[0]
    return (
        f"Head {top['head']} of block {top['layer']} has the highest "
        f"{top['pattern'].replace('_', '-')} score, {top['score']:.2f}."
    )


HEAD_SCORES = ResultKind(
    name="head_scores",
    table_title="Head scores",
    title="What does each head attend to?",
    text=(
        "Each score is a mean share of a token's attention. It falls on the *previous token*, on "
        "earlier copies of the token (*duplicate token*), on what followed those copies "
        "(*induction*), or on position 0 (the *sink*)."
    ),
    tables=("head_scores",),
    read=lambda results: results.rows("head_scores").assign(result=lambda rows: rows["name"]),
    charts=_head_charts,
    caption="Each cell is one head.",
    sentence=_head_sentence,
    listed=_best_heads,
    columns={
        "Behaviour": ("pattern", ""),
        "Block": ("layer", ".0f"),
        "Head": ("head", ".0f"),
        "Score": ("score", ".3f"),
    },
    note="The three best heads for each behaviour.",
)


# Experts

_EXPERT_SHARES = """
    SELECT '' AS result, layer, expert, count(*) / sum(count(*)) OVER (PARTITION BY layer) AS share
    FROM experts GROUP BY layer, expert ORDER BY layer, expert"""


def _expert_charts(_: Results, __: str, rows: pd.DataFrame) -> Charts:
    cells = rows.pivot(index="layer", columns="expert", values="share")
    cells = cells.reindex(columns=pd.RangeIndex(rows["expert"].max() + 1, name="expert")).fillna(0)
    return {"": _shares("The load on each expert", "Share of choices", cells, "Block", "Expert")}


def _expert_sentence(_: str, rows: pd.DataFrame) -> str:
    top = best(rows, rows["share"]).iloc[0]
    return (
        f"The busiest expert is number {top['expert']} of block {top['layer']}, with "
        f"{top['share']:.0%} of that block's choices."
    )


EXPERTS = ResultKind(
    name="experts",
    table_title="Experts",
    title="Which experts are chosen?",
    text="In a *mixture of experts*, each block sends every token to a few of its many MLPs.",
    tables=("experts",),
    read=lambda results: results.sql(_EXPERT_SHARES),
    charts=_expert_charts,
    caption="Each block's row sums to 1.",
    sentence=_expert_sentence,
    listed=lambda rows: (
        best(rows, rows["share"], len(rows))
        .assign(n_used=lambda own: own.groupby("layer")["expert"].transform("size"))
        .drop_duplicates("layer")
        .sort_values("layer")
    ),
    columns={
        "Block": ("layer", ".0f"),
        "Experts used": ("n_used", ".0f"),
        "Busiest": ("expert", ".0f"),
        "Its share": ("share", ".1%"),
    },
    note="A token that several runs share counts in each.",
)


# Projections

_PROJECTIONS = """
    SELECT projection, site, layer, count(score) AS n, avg(score) AS mean,
           approx_quantile(score, 0.05) AS low, approx_quantile(score, 0.95) AS high
    FROM projections GROUP BY ALL ORDER BY ALL"""


def _projections(results: Results) -> pd.DataFrame:
    rows = results.sql(_PROJECTIONS, "projections")
    # A direction's file names its projection by default, and the page must hold no local path.
    names = [
        PureWindowsPath(name).name if name.endswith((".npy", ".safetensors")) else name
        for name in rows["projection"]
    ]
    return rows.assign(result=pd.Series(names, rows.index, str) + " in " + rows["site"])


def _projection_charts(_: Results, label: str, rows: pd.DataFrame) -> Charts:
    lines = [series("mean score", rows, BLUE, "-o")]
    chart = Curves(literal(label, 40), "Score", lines, None, "layer", "Layer")
    return {"": chart} if len(rows) > 1 else {}


PROJECTIONS = ResultKind(
    name="projections",
    table_title="Projections",
    title="How far do the states lie along a direction?",
    text="A *projection* scores each token or run by its dot product with one direction.",
    tables=("projections",),
    read=_projections,
    charts=_projection_charts,
    caption="The band holds about the middle 90% of the scores.",
    sentence=lambda label, rows: (
        f"At layer {rows['layer'].iloc[-1]}, the projection {quoted(label)} has a mean score of "
        f"{number(rows['mean'].iloc[-1], '.3g')}."
    ),
    listed=every_row,
    columns={
        "Layer": ("layer", ".0f"),
        "Mean": ("mean", ".3g"),
        "5th percentile": ("low", ".3g"),
        "95th percentile": ("high", ".3g"),
        "Scores": ("n", ",.0f"),
    },
    note="The percentiles are approximate.",
)
