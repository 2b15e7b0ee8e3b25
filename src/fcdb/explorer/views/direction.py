"""A probe, feature, neuron or other direction: where it is highest, and what it promotes."""

import numpy as np
import pandas as pd
from markupsafe import Markup

from fcdb.analysis.token_search import CLOSING, OPENING, with_contexts
from fcdb.errors import NotApplicableError
from fcdb.explorer.columns import LabelColumn, columns_of, grouping_column
from fcdb.explorer.directions import FEATURE, Chosen, families_of
from fcdb.explorer.page import Page
from fcdb.report.result_charts import is_scale

N_TOP, N_CONTEXT, N_PROMOTED, N_BINS, N_QUANTILES, MAX_GROUPS = 20, 12, 10, 40, 8, 30
# Only the top texts need every token. The other panels read whole queries up to about this many.
MAX_SAMPLED_TOKENS = 50_000
_SIZE = "SELECT count(DISTINCT query_id), coalesce(sum(n_tokens), 0) FROM runs"


def show(page: Page) -> None:
    exp = page.exp
    families = families_of(exp)
    key = page.choice("of", families, next(iter(families)))
    chosen = Chosen.of(page, families[key])
    columns = columns_of(exp, of_tokens=bool(exp.manifest.find(chosen.family.site, "token")))
    by = grouping_column(page, columns)
    is_lowest = page.choice("end", ["highest", "lowest"], "highest") == "lowest"
    with page.panel("form") as add:
        add(page.html.controls(key, chosen, families, is_lowest))
    options = chosen.options
    with page.panel("top", "Lowest texts" if is_lowest else "Top texts") as add:
        add(page.html.top(_top(page, chosen, is_lowest), key, chosen))
    with page.panel("promoted", "Tokens that it promotes") as add:
        promoted = page.calls.promoted_tokens
        raised = page.script.keep("promoted", promoted(**options, k=N_PROMOTED))
        lowered = page.script.keep("suppressed", promoted(**options, k=N_PROMOTED, lowest=True))
        add(page.html.promoted(raised, lowered))
    where, coverage = _sample(page)
    has_scores = False
    with page.panel("distribution", "Distribution") as add:
        found, phrase = chosen.scores(page, where, skip_first=exp.manifest.skips_first())
        scores = page.script.keep("scores", found.dropna(subset="score"))["score"]
        if scores.empty:
            raise NotApplicableError(f"There are no {phrase}{coverage}.")
        histogram = page.script.module(np, "np").histogram(page.script["scores"]["score"], N_BINS)
        counts, edges = page.script.keep("counts, edges", histogram)
        add(page.html.distribution(scores, counts, edges, phrase + coverage))
        has_scores = True
    if has_scores:
        with page.panel("means", "Mean by a column") as add:
            add(page.html.grouping(columns, by))
            add(_means(page, columns[by], where))


def _top(page: Page, chosen: Chosen, is_lowest: bool) -> pd.DataFrame:
    """Return each query's best token, or the best runs if only their readouts are stored."""
    if chosen.family.group == FEATURE or page.exp.manifest.find(chosen.family.site, "token"):
        ranking = {"k": N_TOP, "lowest": is_lowest or None, "one_per_query": True}
        return page.script.keep(
            "top", page.calls.top(**chosen.options, **ranking, context=N_CONTEXT)
        )
    scores, _ = chosen.scores(page, None, skip_first=False)
    ordered = scores.dropna(subset="score").sort_values("score", ascending=is_lowest)
    rows = page.script.keep("top", ordered.head(N_TOP))
    is_pooled = rows["position"].isna().any()
    rows = rows.assign(position=rows["position"].fillna(0).astype(int))
    rows = with_contexts(page.exp.folder, rows, 2 * N_CONTEXT)
    # A mean belongs to no one token, so the text's opening is shown with none marked.
    unmarked = rows["context"].str.replace(f"[{OPENING}{CLOSING}]", "", regex=True)
    return rows.assign(context=unmarked) if is_pooled else rows


def _sample(page: Page) -> tuple[str | None, str]:
    """Return a condition that samples the queries if there are many, and a phrase that says so."""
    [(n_queries, n_tokens)] = page.exp.sql(_SIZE).fetchall()
    n_sampled = max(n_queries * MAX_SAMPLED_TOKENS // max(n_tokens, 1), 1)
    if n_sampled >= n_queries:
        return None, ""
    sample = (
        f"SELECT query_id FROM queries WHERE status = 'ok' ORDER BY md5(query_id) LIMIT {n_sampled}"
    )
    return f"query_id IN ({sample})", f", in a random {n_sampled:,} of the {n_queries:,} queries"


def _means(page: Page, column: LabelColumn, where: str | None) -> Markup:
    script = page.script
    values = script.keep("labelled", column.joined_to(page, script["scores"], where))["value"]
    groups = script["labelled"]["value"]
    is_binned = is_scale(values) and values.nunique() > N_QUANTILES
    if is_binned:
        numbers = groups.astype("float64")
        finite = numbers.where(script.module(np, "np").isfinite(numbers))
        groups = script.module(pd, "pd").qcut(finite, N_QUANTILES, duplicates="drop")
    grouped = script["labelled"].groupby(groups, dropna=False, observed=True)["score"]
    means = script.keep("means", grouped.agg(["mean", "count"]))
    commonest = means.nlargest(MAX_GROUPS, "count").sort_values("mean", ascending=False)
    return Markup(page.html.means(column, means if is_binned else commonest, len(means)))
