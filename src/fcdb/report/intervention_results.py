"""The report's sections on results for which the model was run again, with changes."""

import numpy as np
import pandas as pd

from fcdb.patching.circuit_tables import INTEGRATED, RANDOM, Circuit
from fcdb.report.charts import Curves, HeatMap, Intervals, Series
from fcdb.report.circuit_charts import Faithfulness, Graph
from fcdb.report.exports import number
from fcdb.report.result_kinds import Charts, ResultKind, best, every_row, query, quoted
from fcdb.report.results import Results
from fcdb.report.style import BLUE, GREY, literal

N_STRONGEST = 3

# Steering

_STEERING = """
    SELECT coalesce(control_of, steer) AS result, scale,
           CASE WHEN control_of IS NULL THEN 'given' ELSE 'random' END AS direction,
           avg(logit_diff) AS logit_diff, avg(probe_score) AS probe_score, count(*) AS n,
           arg_min(response, query_id) AS response
    FROM steering JOIN (SELECT DISTINCT steer, control_of FROM steers) USING (steer)
    GROUP BY ALL ORDER BY result, direction, scale"""
_STEERED = {"logit_diff": "logit difference", "probe_score": "probe's score"}


def _measured(rows: pd.DataFrame) -> list[str]:
    return [column for column in _STEERED if rows[column].notna().any()]


def _steering_charts(_: Results, label: str, rows: pd.DataFrame) -> Charts:
    charts: Charts = {}
    for column in _measured(rows):
        values = rows.assign(value=rows[column])
        lines = [
            Series(f"{name} direction", own[["scale", "value", "n"]], colour, style)
            for name, colour, style in (("given", BLUE, "-o"), ("random", GREY, "--o"))
            if len(own := values[values["direction"] == name])
        ]
        title, ylabel = f"Steering with {literal(label)}", f"Mean {_STEERED[column]}"
        charts[column] = Curves(title, ylabel, lines, None, "scale", "Scale")
    return charts


def _steering_sentence(label: str, rows: pd.DataFrame) -> str:
    if not (measured := _measured(rows)):
        return f"Steering with {quoted(label)} has responses at {rows['scale'].nunique()} scales."

    def change(own: pd.DataFrame) -> str:
        ends = own.iloc[[0, -1]].drop_duplicates("scale")
        values = zip(ends[measured[0]], ends["scale"], strict=True)
        return " and ".join(f"{number(value, '+.2f')} at scale {at:g}" for value, at in values)

    given, *random = (change(own) for _, own in rows.groupby("direction"))
    control = f" With a random direction, it is {random[0]}." if random else ""
    return f"Steered with {quoted(label)}, the mean {_STEERED[measured[0]]} is {given}.{control}"


STEERING = ResultKind(
    name="steering",
    table_title="Steering",
    title="What does steering do?",
    text=(
        "*Steering* adds a direction to the states while the model runs, or removes it. The "
        "*scale* says how much. A random direction shows what any such edit would do."
    ),
    tables=("steering", "steers"),
    read=lambda results: results.sql(_STEERING, "steers"),
    charts=_steering_charts,
    caption="Each point is the mean over the steered queries.",
    sentence=_steering_sentence,
    listed=every_row,
    columns={
        "Direction": ("direction", ""),
        "Scale": ("scale", "g"),
        "Logit difference": ("logit_diff", "+.3f"),
        "Probe's score": ("probe_score", "+.3f"),
        "Queries": ("n", ",.0f"),
        "One response": ("response", ""),
    },
    note=(
        "The values are means over queries. The response is that of the query whose id sorts first."
    ),
)

# Interventions

_INTERVENTIONS = """
    SELECT intervention AS result, avg(kl) AS kl, avg(random_kl) AS random_kl, count(kl) AS n,
           avg(logprob - unedited_logprob) AS change,
           avg(random_logprob - unedited_logprob) AS random_change
    FROM interventions GROUP BY ALL"""


def _intervention_charts(_: Results, label: str, rows: pd.DataFrame) -> Charts:
    [row] = rows.to_dict("records")
    values = pd.DataFrame(
        {
            "label": ["KL divergence", "Log-probability lost"],
            "value": [row["kl"], -row["change"]],
            "reference": [row["random_kl"], -row["random_change"]],
        }
    ).assign(low=np.nan, high=np.nan)
    return {"": Intervals(literal(label, 40), "Nats for each token", values, "random control")}


def _intervention_sentence(label: str, rows: pd.DataFrame) -> str:
    [row] = rows.to_dict("records")
    control = "" if pd.isna(row["random_kl"]) else f", and a random one by {row['random_kl']:.3g}"
    return (
        f"Averaged over every token, the intervention {quoted(label)} moves the predictions by "
        f"{number(row['kl'], '.3g')} nats{control}."
    )


INTERVENTIONS = ResultKind(
    name="interventions",
    table_title="Interventions",
    title="What do the edits change?",
    text=(
        "An *intervention* edits some activations, for example by zeroing a few heads, and "
        "compares the predictions with the unedited ones. Its *random control* is a matched "
        "edit, drawn at random."
    ),
    tables=("interventions",),
    read=lambda results: results.sql(_INTERVENTIONS),
    charts=_intervention_charts,
    caption="Means over every token after position 0.",
    sentence=_intervention_sentence,
    listed=every_row,
    columns={
        "KL divergence": ("kl", ".4f"),
        "Its control's": ("random_kl", ".4f"),
        "Change in log-probability": ("change", "+.4f"),
        "Its control's change": ("random_change", "+.4f"),
        "Tokens": ("n", ",.0f"),
    },
    note=(
        "Means over every token after position 0, in nats. The divergence is KL(unedited ‖ edited)."
    ),
)

# Patching between any two runs, whose variants end in SOURCE>TARGET

# A sweep's position counts only if it has several for a query. It then holds different words in
# texts of different lengths, so the commonest length is shown.
_PATCHES = """
    WITH chosen AS (
        SELECT concat_ws(', ', sweep, variant, readout, metric,
                         CASE WHEN reverse THEN 'reversed' END) AS result, *
        FROM patching WHERE contains(variant, '>') AND NOT self_test
        QUALIFY metric = arg_min(metric, (metric <> 'logit_diff', metric))
                         OVER (PARTITION BY sweep, variant, readout)
    ), lengths AS (
        SELECT result, query_id,
               CASE WHEN count(DISTINCT position) > 1 THEN max(position) ELSE 0 END AS last
        FROM chosen GROUP BY result, query_id
    ), commonest AS (
        SELECT result, mode(last ORDER BY last DESC) AS last FROM lengths GROUP BY result
    )
    SELECT result, layer, head, CASE WHEN last > 0 THEN position END AS position,
           avg(patched - target) AS effect, count(*) AS n
    FROM chosen JOIN lengths USING (result, query_id) JOIN commonest USING (result, last)
    GROUP BY ALL ORDER BY ALL"""


def _patch_charts(_: Results, label: str, rows: pd.DataFrame) -> Charts:
    title, quantity = literal(label, 44), "Mean change in the metric"
    for down in ("head", "position"):
        if rows[down].notna().all() and not rows.duplicated([down, "layer"]).any():
            cells = rows[[down, "layer", "effect", "n"]]
            return {"": HeatMap.diverging(title, quantity, cells, "Block", down.capitalize())}
    style = "o" if rows["layer"].duplicated().any() else "-o"
    lines = [Series("patched minus target", rows.rename(columns={"effect": "value"}), BLUE, style)]
    return {"": Curves(title, quantity, lines, 0, "layer", "Block")}


def _strongest_patches(rows: pd.DataFrame) -> pd.DataFrame:
    return best(rows, rows["effect"].abs(), N_STRONGEST)


def _patch_sentence(label: str, rows: pd.DataFrame) -> str:
    top = _strongest_patches(rows).iloc[0].dropna()
    place = "".join(f", {name} {top[name]:.0f}" for name in ("head", "position") if name in top)
    return (
        f"Of the patches {quoted(label)}, block {top['layer']}{place} changes the metric most, by "
        f"{number(top.get('effect'), '+.2f')}."
    )


PATCHES = ResultKind(
    name="patches",
    table_title="Patches",
    title="Which parts carry the difference between two runs?",
    text=(
        "*Patching* copies one part's output from a source run into a target run, or replaces "
        "it. Each result is named by its sweep, its SOURCE>TARGET, the token that is read and "
        "its metric."
    ),
    tables=("patching",),
    read=lambda results: results.sql(_PATCHES),
    charts=_patch_charts,
    caption=(
        "The metric in the patched run minus that in the target, as a mean over queries. A sweep "
        "by position covers the texts of the commonest length."
    ),
    sentence=_patch_sentence,
    listed=_strongest_patches,
    columns={
        "Block": ("layer", ".0f"),
        "Head": ("head", ".0f"),
        "Position": ("position", ".0f"),
        "Change": ("effect", "+.3f"),
        "Queries": ("n", ",.0f"),
    },
    note=(
        f"The {N_STRONGEST} patches whose mean is furthest from zero. Of a sweep's metrics, one is "
        "shown, which is the logit difference if it has that."
    ),
)

# Circuits

_CIRCUITS = f"""
    SELECT coalesce(name, '') AS result, * FROM faithfulness
    WHERE method IN ('{INTEGRATED}', '{RANDOM}') AND n_edges > 0 ORDER BY n_edges"""


def _circuit_charts(results: Results, label: str, _: pd.DataFrame) -> Charts:
    circuit = Circuit.read(results.folder, label or None)
    charts: Charts = {"": Graph.of(circuit), "faithfulness": Faithfulness.of(circuit)}
    if not label:
        return charts
    return {key: chart.at(f"\nCircuit {literal(label, 36)}") for key, chart in charts.items()}


def _by_size(rows: pd.DataFrame) -> pd.DataFrame:
    random = rows[rows["method"] == RANDOM].set_index("n_edges")["faithfulness"]
    own = rows[rows["method"] == INTEGRATED]
    return own.assign(random=own["n_edges"].map(random))


def _circuit_sentence(label: str, rows: pd.DataFrame) -> str:
    sizes, name = _by_size(rows), f"circuit {quoted(label)}" if label else "circuit"
    if (enough := sizes[sizes["faithfulness"] >= 0.8]).empty:
        return f"No size of the {name} that was tried keeps 80% of the model's behaviour."
    first = enough.iloc[0]
    return (
        f"With {first['n_edges']:,} edges, the {name} first keeps 80% or more of the model's "
        f"behaviour on held-out queries. Random edges keep {number(first['random'], '.0%')}."
    )


CIRCUITS = ResultKind(
    name="circuit",
    table_title="Circuits",
    title="Which connections suffice?",
    text=(
        "An *edge* carries one part's output up to a later part's input. In a *circuit*, only the "
        "top edges carry the prompt's values, and the rest carry a contrasting prompt's. At a "
        "*faithfulness* of 1, the circuit does as well as the whole model."
    ),
    tables=("faithfulness", "edges"),
    read=lambda results: query(results, _CIRCUITS, "faithfulness"),
    charts=_circuit_charts,
    caption=(
        "In the graph, a head is named by its block and its number, and wider edges are "
        "estimated to carry more. Bands are 95% intervals."
    ),
    sentence=_circuit_sentence,
    listed=_by_size,
    columns={
        "Edges": ("n_edges", ",.0f"),
        "Faithfulness": ("faithfulness", ".2f"),
        "From": ("low", ".2f"),
        "To": ("high", ".2f"),
        "Random edges": ("random", ".2f"),
    },
    note="The edges are ranked by integrated gradients. From and To bound a 95% interval.",
)
