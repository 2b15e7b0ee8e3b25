"""What an edit changed, what a random direction changed, and the difference between the two."""

from collections.abc import Callable

import pandas as pd

from fcdb.analysis.statistics import mean_summary

# By name: the column of `steering` that a measure needs, and its values (query, scale) from that.
MEASURES: dict[str, tuple[str, Callable[[pd.DataFrame], pd.DataFrame]]] = {
    "logit_diff": ("logit_diff", lambda values: values),
    "logit_diff_above_0": ("logit_diff", lambda values: values > 0),
    "probe_score": ("probe_score", lambda values: values),
    "probe_score_above_0": ("probe_score", lambda values: values > 0),
    "response_changed": ("response", lambda texts: texts.ne(texts[0.0], axis="index")),
}


def steering_effects(steered: pd.DataFrame, random: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each measure and scale, from an edit's rows and from its control's.

    `mean` is the measure under the edit, and `effect` its change from scale 0. `random` is the
    control's effect, and `difference` is the first less the second. Each is paired by query, and
    has a 95% bootstrap interval over queries.
    """
    summaries = []
    for measure, (column, of) in MEASURES.items():
        if steered[column].isna().all():
            continue
        values, control = (
            of(rows.pivot(index="query_id", columns="scale", values=column).dropna()).astype(float)
            for rows in (steered, random)
        )
        effect, of_random = (v.sub(v[0.0], axis="index") for v in (values, control))
        figures = {"measure": measure, "scale": values.columns, "mean": values.mean().to_numpy()}
        changes = {"effect": effect, "random": of_random, "difference": effect - of_random}
        for name, change in changes.items():
            found = mean_summary(change.to_numpy())
            figures |= {name: found["mean"]} | {f"{name}_{e}": found[e] for e in ("low", "high")}
        summaries.append(pd.DataFrame(figures | {"n": len(values)}))
    return pd.concat(summaries, ignore_index=True)
