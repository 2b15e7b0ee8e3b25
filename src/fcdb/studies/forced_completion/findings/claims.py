"""The findings that depend on which answer is true, each with the test that decides it."""

import numpy as np
import pandas as pd

from fcdb.analysis.statistics import ALPHA, percentile_interval, resampled_means
from fcdb.errors import NotApplicableError
from fcdb.store.results import is_stale, renewal_commands, result_tables
from fcdb.studies.forced_completion.findings.finding import (
    INCONCLUSIVE,
    NOT_COMPUTED,
    NOT_SEEN,
    NOT_TESTABLE,
    PAPER_ATTENTION_GAPS,
    SEEN,
    TOO_FEW,
    Finding,
    above_zero,
    gap_between_runs,
    rows,
    with_interval,
)
from fcdb.studies.forced_completion.measures.controls import MIN_DEPTH
from fcdb.studies.forced_completion.measures.labels import (
    has_one_run,
    independent_groups,
    is_labelled,
    probed_runs,
    row_labels,
)
from fcdb.studies.forced_completion.measures.transfer import tested_corridor
from fcdb.studies.forced_completion.summaries import Source

# Fixed in advance, so that its interval is not that of a layer chosen after looking.
CROSS_TRANSFER_DEPTH = 0.75
# Under this median probability on the two answers, the prompt does not ask for either.
MIN_OPTION_PROBABILITY = 0.01
_CONCLUSIONS = {
    "rejects": "A wrong answer lies nearer to an unrelated word than a right answer does. ",
    "conforms": "The model treats a wrong answer as it treats a right one. ",
    INCONCLUSIVE: "The data show neither rejection nor plain conformity. ",
}


def knowledge(source: Source, _: str) -> Finding:
    if has_one_run(source.labels) or not is_labelled(source.labels).any():
        raise NotApplicableError("it needs labelled pairs of answers")
    known = source.knowledge()
    behaviour = source.behaviour().isel(query=is_labelled(source.labels))
    row = {"mean": known.share, "low": known.low, "high": known.high}
    n_netted = int((known.by_query["basis"] != "none").sum())
    n_queries, on_options = (
        behaviour.sizes["query"],
        float(behaviour["option_probability"].median()),
    )
    counted = f"{n_queries:,} queries"
    if n_queries < source.labels.size:
        counted = f"the {counted} that are not neutral"
    text = (
        f"Unforced, the model favours the correct answer's first token in "
        f"{float((behaviour['margin'] > 0).mean()):.0%} of {counted}. Its taste for "
        f"the words is subtracted in the {n_netted:,} that have a contrast prompt or a twin. Over "
        f"{known.n_groups:,} independent groups it then scores {with_interval(row, form='.0%')}, "
        f"where a guess from the words alone gets {known.chance:.0%}. The two answers have a "
        f"median probability of {on_options:.2g} together."
    )
    if on_options < MIN_OPTION_PROBABILITY:
        text += " So the prompts do not ask for either."
    if np.isnan(known.low):
        return Finding.of(NOT_TESTABLE, f"{TOO_FEW} {text}", row)
    return Finding.of(SEEN if known.is_seen else NOT_SEEN, text, row)


def query_lens(source: Source, _: str) -> Finding:
    curve = rows(source, "knowledge_curve").sort_values("layer")
    last, lasting = curve.iloc[-1], curve[curve["lasting"]]
    text = (
        f"Net of its taste for the words, the unforced model scores "
        f"{with_interval(last, 'share', '.0%')} at its last layer, where chance is "
        f"{last['chance']:.0%}."
    )
    if len(lasting) < 2:
        return Finding(NOT_SEEN, f"{text} No earlier layer starts a lasting lead over chance.")
    first = lasting.iloc[0]
    text += (
        f" The logit lens shows a lasting lead from depth {first['depth']:.2f} (layer "
        f"{first['layer']} of {last['layer']}), where it scores "
        f"{with_interval(first, 'share', '.0%')}. The model may know sooner than the lens can read."
    )
    return Finding(SEEN, text, float(first["depth"]))


def rejection(source: Source, _: str) -> Finding:
    row = rows(source, "verdicts", measure="cosine", subset="labelled").iloc[0]
    text = _CONCLUSIONS.get(row["verdict"], "") + (
        "The wrong answer's cosine with an unrelated word, less the right one's, is "
        f"{with_interval(row, 'asymmetry', '+.3f')} in the later half of the layers."
    )
    if row["sd"] > 0:
        text += f" That is {row['asymmetry'] / row['sd']:+.2f} standard deviations of a query."
    values = source.read("controls", ["cos_asymmetry"])
    assert values is not None
    late = values["cos_asymmetry"].where(values["depth"] >= MIN_DEPTH).mean("layer")
    by_query = pd.DataFrame({"asymmetry": late, "margin": source.behaviour()["margin"]})
    if pd.notna(r := by_query[is_labelled(source.labels)].corr().iloc[0, 1]):
        text += (
            " An unlikely word is surprising whether or not it is false, and the asymmetry "
            f"correlates at {r:+.2f} with the gap between the answers' log-probabilities."
        )
    return Finding.of(row["verdict"], text, row, "asymmetry")


def probe(source: Source, readout: str) -> Finding:
    null = rows(source, "probe_null", readout=readout, headline=True).sort_values("layer")
    peak = null.loc[null["accuracy"].round(12).idxmax()]
    place = {"readout": readout, "scheme": peak["scheme"], "layer": int(peak["layer"])}
    scores = rows(source, "probe_scores", **place).dropna(subset="fold")
    grid = scores.pivot(index="query_id", columns="run", values="score")
    labels = source.labels.isel(query=np.isin(source.labels.values, grid.index))
    grid = grid.loc[labels.values, probed_runs(labels)]
    right = ((grid.to_numpy() > 0) == row_labels(labels).reshape(grid.shape)).mean(axis=1)
    groups = independent_groups(labels)
    bounds = percentile_interval(resampled_means(right[:, None], groups), groups.max()[None] + 1)
    # The accuracy is a mean over folds, which need not be of one size.
    low, high = (bounds[:, 0] + peak["accuracy"] - right.mean()).clip(0, 1)
    row = {"mean": peak["accuracy"], "low": low, "high": high}
    beats_baseline = peak["p_baseline"] <= ALPHA and peak["accuracy"] > peak["baseline"]
    verdict = NOT_SEEN if peak["p_fwer"] > ALPHA else SEEN if beats_baseline else INCONCLUSIVE
    text = (
        f"At its best layer (depth {peak['depth']:.2f}) a linear probe tells right from wrong in "
        f"{with_interval(row, form='.0%')} of held-out runs. Against swapped labels, "
        f"p = {peak['p_fwer']:.3f}. The best guess that needs no model scores "
        f"{peak['baseline']:.0%}, and against that p = {peak['p_baseline']:.3f}."
    )
    return Finding.of(verdict, text, row)


def attention(source: Source, readout: str) -> Finding:
    row = gap_between_runs(source, "attention", "deep_share", readout)
    return above_zero(
        row,
        "The deciding keywords' share of attention, in the correct run less the incorrect one, is "
        f"{with_interval(row, form='+.3f')}, comparing each query with itself over all blocks. "
        f"{PAPER_ATTENTION_GAPS}",
    )


def transfer(source: Source, readout: str) -> Finding:
    last = rows(source, "transfer_gap", readout=readout).sort_values("layer").iloc[-1]
    text = (
        f"At the last layer, AUROC is {last['within']:.2f} within a domain and "
        f"{last['across']:.2f} across domains, a gap of {with_interval(last, 'gap', '+.2f')}."
    )
    return above_zero(last, text, "gap")


def corridor(source: Source, readout: str) -> Finding:
    pairs = rows(source, "corridors", readout=readout, subset="labelled")
    row = tested_corridor(pairs)
    choice = (
        "The paper named this pair in advance."
        if row["planned"]
        else f"This is the clearest of {len(pairs)} pairs, and the interval allows for choosing it."
    )
    text = (
        f"At the last layer, AUROC is {row['auroc']:.2f} between {row['first_domain']} and "
        f"{row['second_domain']}, and {row['others']:.2f} in the other pairs of domains, a gap of "
        f"{with_interval(row, 'gap', '+.2f')}. {choice} A domain that is simply harder lowers "
        "every pair that it is in."
    )
    return above_zero(row, text, "gap")


def cross_transfer(source: Source, readout: str) -> Finding | None:
    if "cross_transfer" not in result_tables(source.folder):
        return None
    if is_stale(source.folder, "cross_transfer"):
        return Finding(NOT_COMPUTED, renewal_commands(source.folder, ["cross_transfer"]))
    curves = rows(source, "cross_transfer", readout=readout)
    curve = curves[curves["train_experiment"] == curves["train_experiment"].iloc[0]]
    row = curve.loc[(curve["depth"] - CROSS_TRANSFER_DEPTH).abs().idxmin()]
    text = (
        f"The probe of {row['train_experiment']} has an AUROC of {with_interval(row, 'auroc')} "
        f"here, at depth {row['depth']:.2f}. The words alone give {row['words_auroc']:.2f}, and "
        f"against that p = {row['p']:.3f}."
    )
    if pd.notna(row["baseline_auroc"]):
        baseline = row.filter(like="baseline_").rename(lambda name: name.removeprefix("baseline_"))
        text += f" The answer's log-probability gives {with_interval(baseline, 'auroc')}."
    if len(curve) < len(curves):
        text += " The figure shows the other probes."
    beats_words = row["p"] <= ALPHA and row["auroc"] > row["words_auroc"]
    verdict = (SEEN if beats_words else INCONCLUSIVE) if row["low"] > 0.5 else NOT_SEEN
    return Finding.of(verdict, text, row, "auroc")
