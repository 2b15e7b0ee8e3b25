"""The report's sections on a model's predictions and responses, and on how layers differ."""

import numpy as np
import pandas as pd

from fcdb.report.charts import Curves, Series, series
from fcdb.report.exports import number
from fcdb.report.result_charts import comparison_chart
from fcdb.report.result_kinds import Charts, ResultKind, every_row, query
from fcdb.report.results import Results
from fcdb.report.style import BLUE, GREY, ORANGE, VERMILLION, literal
from fcdb.store.selection import has_responses

# Predictions and divergences, by position

# Positions fall into bins that double in width, so that a long text gives a few points.
_BY_POSITION = """
    SELECT {label} AS result, (2 ** floor(log2(position)))::BIGINT AS position,
           avg({value}) AS value, count(*) AS n
    FROM {table} WHERE position > 0 AND isfinite({value}) GROUP BY 1, 2 ORDER BY 1, 2"""
_BINS = "Each point is the mean from its position up to the next point's."


def _position_charts(title: str, quantity: str, rows: pd.DataFrame) -> Charts:
    lines = [Series("mean over tokens", rows[["position", "value", "n"]], BLUE, "-o")]
    return {"": Curves(title, f"{quantity}, in nats", lines, None, "position", "Position")}


def _overall(rows: pd.DataFrame) -> pd.DataFrame:
    mean = np.average(rows["value"], weights=rows["n"])
    return pd.DataFrame({"mean": [mean], "perplexity": [np.exp(mean)], "n": [rows["n"].sum()]})


PREDICTIONS = ResultKind(
    name="predictions",
    table_title="Predictions",
    title="How well does the model predict the texts?",
    text="A token's *surprisal* is minus its log-probability, given the tokens before it.",
    tables=("predictions",),
    read=lambda results: results.sql(
        _BY_POSITION.format(label="''", value="-logprob", table="predictions")
    ),
    charts=lambda _, __, rows: _position_charts("Surprisal by position", "Surprisal", rows),
    caption=_BINS,
    sentence=lambda _, rows: (
        f"The mean surprisal of a token is {_overall(rows)['mean'][0]:.2f} nats."
    ),
    listed=_overall,
    columns={
        "Surprisal": ("mean", ".3f"),
        "Perplexity": ("perplexity", ",.1f"),
        "Tokens": ("n", ",.0f"),
    },
    note="Every token after position 0 counts, those of any template too, and once for each run.",
)
DIVERGENCES = ResultKind(
    name="divergences",
    table_title="Divergences",
    title="Where do two models' predictions differ?",
    text="The *KL divergence* is 0 if two models give every next token the same probability.",
    tables=("divergences",),
    read=lambda results: results.sql(
        _BY_POSITION.format(label="other_experiment", value="kl", table="divergences")
    ),
    charts=lambda _, other, rows: _position_charts(
        f"Against {literal(other)}", "KL divergence", rows
    ),
    caption=_BINS,
    sentence=lambda other, rows: (
        f"Its predictions differ from those of {other} by {_overall(rows)['mean'][0]:.3g} nats a "
        "token."
    ),
    listed=_overall,
    columns={"KL divergence": ("mean", ".4f"), "Tokens": ("n", ",.0f")},
    note="The divergence is KL(this ‖ other), as a mean over every token after position 0.",
)


# Generated responses

# Lengths fall into at most 40 bins.
_RESPONSES = """
    WITH bins AS (SELECT max(n_generated) // 40 + 1 AS width FROM responses)
    SELECT CASE WHEN temperature IS NULL THEN 'greedy' ELSE 'sampled' END AS result,
           CASE WHEN correct THEN 'correct' WHEN is_refusal THEN 'refused'
                WHEN NOT correct THEN 'incorrect' ELSE 'ungraded' END AS grade,
           n_generated // width * width AS length, count(*) AS n,
           sum(n_generated) AS n_tokens, count(*) FILTER (finish_reason = 'length') AS n_cut,
           sum(sum_logprob) AS logprob
    FROM responses, bins WHERE finish_reason IS NOT NULL GROUP BY ALL ORDER BY ALL"""
_GRADE_MARKS = {
    "correct": (BLUE, "o"),
    "incorrect": (VERMILLION, "x"),
    "refused": (ORANGE, "v"),
    "ungraded": (GREY, "o"),
}


def _response_charts(_: Results, label: str, rows: pd.DataFrame) -> Charts:
    shares = rows.pivot(index="length", columns="grade", values="n").fillna(0) / rows["n"].sum()
    lines = [
        Series(grade, own.rename("value").reset_index(), *_GRADE_MARKS[grade])
        for grade, own in shares.items()
    ]
    title = f"{label.capitalize()} responses by length"
    return {"": Curves(title, "Share of responses", lines, 0, "length", "New tokens")}


def _by_grade(rows: pd.DataFrame) -> pd.DataFrame:
    sums = rows.groupby("grade", as_index=False)[["n", "n_tokens", "n_cut", "logprob"]].sum()
    return sums.assign(
        mean_length=sums["n_tokens"] / sums["n"],
        share_cut=sums["n_cut"] / sums["n"],
        mean_logprob=sums["logprob"] / sums["n_tokens"],
    )


def _response_sentence(label: str, rows: pd.DataFrame) -> str:
    n_by_grade, n = rows.groupby("grade")["n"].sum(), rows["n"].sum()
    graded = ""
    if (n_by_grade.index != "ungraded").any():
        graded = f"{n_by_grade.get('correct', 0):,} are graded correct, and "
    return f"Of {n:,} {label} responses, {graded}{rows['n_cut'].sum():,} reach the length limit."


GENERATED = ResultKind(
    name="responses",
    table_title="Responses",
    title="What did the model write?",
    text=(
        "A *greedy* response takes the likeliest token at each step, and a *sampled* one draws it "
        "at random. Answers to open questions have a *grade*."
    ),
    tables=(),
    is_stored=lambda results: has_responses(results.folder),
    read=lambda results: results.sql(_RESPONSES),
    charts=_response_charts,
    caption="If a response has 40 tokens or more, lengths are rounded down into equal bins.",
    sentence=_response_sentence,
    listed=_by_grade,
    columns={
        "Grade": ("grade", ""),
        "Responses": ("n", ",.0f"),
        "Mean length": ("mean_length", ".1f"),
        "At the limit": ("share_cut", ".0%"),
        "Log-probability": ("mean_logprob", ".3f"),
    },
    note="Lengths are in tokens. The log-probability is a mean over the new tokens, in nats.",
)


# Layers

_COMPARISONS = """
    SELECT concat_ws(', ', other_experiment, name, site, readout, run, pooled_over) AS result, *
    FROM comparisons ORDER BY layer, other_layer"""


def _comparison_charts(results: Results, label: str, rows: pd.DataFrame) -> Charts:
    cka = rows.pivot(index="layer", columns="other_layer", values="cka")
    title, other = f"Against {literal(label, 40)}", rows["other_experiment"].iloc[0]
    return {"": comparison_chart(title, cka, results.name, other)}


def _deepest_pair(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.tail(1)


COMPARISONS = ResultKind(
    name="comparisons",
    table_title="Comparisons",
    title="How alike are two sets of layers?",
    text=(
        "*CKA* is 1 if two layers arrange the same texts alike, and near 0 if they are unrelated."
    ),
    tables=("comparisons",),
    read=lambda results: query(results, _COMPARISONS, "comparisons"),
    charts=_comparison_charts,
    caption="Each cell compares one layer with another.",
    sentence=lambda _, rows: (
        f"Its deepest stored layer and that of {rows['other_experiment'].iloc[0]} have a CKA of "
        f"{number(rows['cka'].iloc[-1])}."
    ),
    listed=_deepest_pair,
    columns={
        "Layer": ("layer", ".0f"),
        "Other layer": ("other_layer", ".0f"),
        "CKA": ("cka", ".3f"),
        "Queries": ("n_queries", ",.0f"),
    },
    note="The deepest layer of each. The figure's CSV has every pair.",
)


def _lens_charts(_: Results, label: str, rows: pd.DataFrame) -> Charts:
    lines = [
        series("plain lens", rows, VERMILLION, "--o", value="kl_plain"),
        series("fitted lens", rows, BLUE, "-o", value="kl_fitted"),
    ]
    title = f"Lens {literal(label)}" if label else "The plain and the fitted lens"
    return {"": Curves(title, "KL divergence, in nats", lines, None, "layer", "Layer")}


FITTED_LENSES = ResultKind(
    name="fitted_lenses",
    table_title="Fitted lenses",
    title="How well can early layers be read as predictions?",
    text=(
        "The *logit lens* reads a layer as if it were the last. A *fitted lens* first maps it to "
        "the last layer, by linear regression."
    ),
    tables=("fitted_lenses", "lens_maps"),
    read=lambda results: query(
        results,
        "SELECT coalesce(name, '') AS result, * FROM fitted_lenses ORDER BY layer",
        "fitted_lenses",
    ),
    charts=_lens_charts,
    caption="The distance from the model's own prediction, on held-out tokens. Lower is better.",
    sentence=lambda _, rows: (
        f"Averaged over layers, a fitted lens is {rows['kl_fitted'].mean():.2f} nats from the "
        f"model's prediction, and the plain lens {rows['kl_plain'].mean():.2f}."
    ),
    listed=every_row,
    columns={
        "Layer": ("layer", ".0f"),
        "Plain": ("kl_plain", ".3f"),
        "Fitted": ("kl_fitted", ".3f"),
    },
    note="KL divergences from the model's own prediction, in nats.",
)
