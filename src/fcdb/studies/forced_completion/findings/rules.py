"""The rule for each finding that needs no patching. A rule turns result tables into a verdict."""

from contextlib import suppress

import numpy as np
import pandas as pd

from fcdb.analysis.statistics import ALPHA, percentile_interval, resampled_means
from fcdb.errors import NotApplicableError
from fcdb.store.results import result_tables
from fcdb.store.staleness import is_stale, renewal_commands
from fcdb.studies.forced_completion.findings.finding import (
    DESCRIPTIVE,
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
    required_rows,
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
from fcdb.studies.forced_completion.summaries import ResultReader

# Fixed in advance, so that its interval is not that of a layer chosen after looking.
CROSS_TRANSFER_DEPTH = 0.75
# Under this median probability on the two answers, the prompt does not ask for either.
MIN_OPTION_PROBABILITY = 0.01
PAPER_TOLERANCE = 0.06
MID_DEPTH = (0.2, 0.8)
_CONCLUSIONS = {
    "rejects": "A wrong answer lies nearer to an unrelated word than a right answer does. ",
    "conforms": "The model treats a wrong answer as it treats a right one. ",
    INCONCLUSIVE: "The data show neither rejection nor plain conformity. ",
}


def knowledge(reader: ResultReader, _: str) -> Finding:
    """Test whether the model prefers the right answers, after correcting for word bias."""
    if has_one_run(reader.labels) or not is_labelled(reader.labels).any():
        raise NotApplicableError("it needs labelled pairs of answers")
    known = reader.knowledge()
    behaviour = reader.behaviour().isel(query=is_labelled(reader.labels))
    row = {"mean": known.share, "low": known.low, "high": known.high}
    n_netted = int((known.by_query["basis"] != "none").sum())
    n_queries, on_options = (
        behaviour.sizes["query"],
        float(behaviour["option_probability"].median()),
    )
    counted = f"{n_queries:,} queries"
    if n_queries < reader.labels.size:
        counted = f"the {counted} that are not neutral"
    text = (
        f"Unforced, the model favours the correct answer's first token in "
        f"{float((behaviour['margin'] > 0).mean()):.0%} of {counted}. The score is "
        f"corrected for word bias in the {n_netted:,} that have a contrast prompt or a twin. Over "
        f"{known.n_groups:,} independent groups it then scores {with_interval(row, form='.0%')}, "
        f"where a guess from the words alone gets {known.chance:.0%}. The two answers have a "
        f"median probability of {on_options:.2g} together."
    )
    if on_options < MIN_OPTION_PROBABILITY:
        text += " So the prompts do not ask for either."
    if np.isnan(known.low):
        return Finding.of(NOT_TESTABLE, f"{TOO_FEW} {text}", row)
    return Finding.of(SEEN if known.is_seen else NOT_SEEN, text, row)


def query_lens(reader: ResultReader, _: str) -> Finding:
    """Find the depth from which the logit lens prefers the right answers above chance.

    The states are those before any answer is forced, and the preference must hold at every later
    layer. The verdict is "seen" only if it begins before the last layer.
    """
    curve = required_rows(reader, "knowledge_curve").sort_values("layer")
    last, lasting = curve.iloc[-1], curve[curve["lasting"]]
    text = (
        f"Corrected for word bias, the unforced model scores "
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


def rejection(reader: ResultReader, _: str) -> Finding:
    """Report whether a wrong answer moves the state more like an unrelated token than a right one.

    The verdict is the one that `control_verdict` gave, as stored in the table `verdicts`.
    """
    row = required_rows(reader, "verdicts", measure="cosine", subset="labelled").iloc[0]
    text = _CONCLUSIONS.get(row["verdict"], "") + (
        "The wrong answer's cosine with an unrelated word, minus the right one's, is "
        f"{with_interval(row, 'asymmetry', '+.3f')} in the later half of the layers."
    )
    if row["sd"] > 0:
        text += f" That is {row['asymmetry'] / row['sd']:+.2f} standard deviations of a query."
    values = reader.read("controls", ["cos_asymmetry"])
    assert values is not None
    late = values["cos_asymmetry"].where(values["depth"] >= MIN_DEPTH).mean("layer")
    by_query = pd.DataFrame({"asymmetry": late, "margin": reader.behaviour()["margin"]})
    if pd.notna(r := by_query[is_labelled(reader.labels)].corr().iloc[0, 1]):
        text += (
            " An unlikely word is surprising whether or not it is false, and the asymmetry "
            f"correlates at {r:+.2f} with the gap between the answers' log-probabilities."
        )
    return Finding.of(row["verdict"], text, row, "asymmetry")


def probe(reader: ResultReader, readout: str) -> Finding:
    """Test whether the best layer's truth probe beats both label swaps and the word baselines."""
    null = required_rows(reader, "probe_null", readout=readout, headline=True).sort_values("layer")
    peak = null.loc[null["accuracy"].round(12).idxmax()]
    place = {"readout": readout, "scheme": peak["scheme"], "layer": int(peak["layer"])}
    scores = required_rows(reader, "probe_scores", **place).dropna(subset="fold")
    grid = scores.pivot(index="query_id", columns="run", values="score")
    labels = reader.labels.isel(query=np.isin(reader.labels.values, grid.index))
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


def attention(reader: ResultReader, readout: str) -> Finding:
    """Test whether the keywords that decide the answer get more attention in the correct run.

    The measure is `deep_share`, their share of the attention on all keywords, and it is compared
    with that in the incorrect run.
    """
    row = gap_between_runs(reader, "attention", "deep_share", readout)
    return above_zero(
        row,
        "The deciding keywords' share of attention, in the correct run minus the incorrect one, is "
        f"{with_interval(row, form='+.3f')}, comparing each query with itself over all blocks. "
        f"{PAPER_ATTENTION_GAPS}",
    )


def transfer(reader: ResultReader, readout: str) -> Finding:
    """Test whether the last layer's probe does better in its own domain than in others."""
    last = required_rows(reader, "transfer_gap", readout=readout).sort_values("layer").iloc[-1]
    text = (
        f"At the last layer, AUROC is {last['within']:.2f} within a domain and "
        f"{last['across']:.2f} across domains, a gap of {with_interval(last, 'gap', '+.2f')}."
    )
    return above_zero(last, text, "gap")


def corridor(reader: ResultReader, readout: str) -> Finding:
    """Test whether a probe transfers better between one pair of domains than between the others."""
    pairs = required_rows(reader, "corridors", readout=readout, subset="labelled")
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


def cross_transfer(reader: ResultReader, readout: str) -> Finding | None:
    """Test whether another experiment's probe works here. Return None if none has been tried."""
    if "cross_transfer" not in result_tables(reader.folder):
        return None
    if is_stale(reader.folder, "cross_transfer"):
        return Finding(NOT_COMPUTED, renewal_commands(reader.folder, ["cross_transfer"]))
    curves = required_rows(reader, "cross_transfer", readout=readout)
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


# Random weights show the following patterns too, so these findings are only descriptive.


def isometry(reader: ResultReader, readout: str) -> Finding:
    """Describe how far the ratio of the correct and incorrect displacements' norms is from 1.

    A displacement is the change in state that forcing an answer causes.
    """
    curve = _curve(reader, "norm_ratio", readout)
    worst = curve.loc[(curve["mean"] - 1).abs().idxmax()]
    is_near_1 = abs(worst["mean"] - 1) <= PAPER_TOLERANCE
    text = (
        f"The ratio of the two lengths strays furthest from 1 at depth {worst['depth']:.2f}, to "
        f"{with_interval(worst, form='.3f')}. "
        f"{_agreement_with_paper(is_near_1)}, a ratio within {PAPER_TOLERANCE} "
        "of 1. Any labels, and random weights, give a ratio near 1."
    )
    return Finding.of(DESCRIPTIVE, text, worst)


def rotation(reader: ResultReader, readout: str) -> Finding:
    """Describe the depth at which the cosine of the two answers' displacements is lowest."""
    lowest = _lowest(_curve(reader, "displacement_cos", readout))
    is_mid_depth = MID_DEPTH[0] <= lowest["depth"] <= MID_DEPTH[1]
    text = (
        f"The two runs point furthest apart at depth {lowest['depth']:.2f}, with a cosine of "
        f"{with_interval(lowest)}. {_agreement_with_paper(is_mid_depth)}, a "
        "dip at mid-depth. The angle is the same with any labels."
    )
    return Finding.of(DESCRIPTIVE, text, lowest)


def commitment(reader: ResultReader, readout: str) -> Finding:
    """Describe how κ, the preference for the right answer, falls in the incorrect run."""
    curve = _curve(reader, "kappa", readout, run="incorrect")
    lowest, (first, last) = _lowest(curve), curve["mean"].iloc[[0, -1]]
    is_late_and_low = lowest["mean"] < 0.5 and lowest["depth"] >= MID_DEPTH[1]
    text = (
        "Made to say the wrong answer, the model's preference for the right one (κ) starts at "
        f"{first:.2f} and ends at {last:.2f}, where 0.5 is no preference. After layer 0 it is "
        f"lowest at depth {lowest['depth']:.2f}, at {with_interval(lowest)}. "
        f"{_agreement_with_paper(is_late_and_low)}, a late minimum under "
        "0.5. A forced word echoes through the layers with any labels, and with random weights."
    )
    with suppress(NotApplicableError):
        neutral = _curve(reader, "kappa", readout, "neutral", run="incorrect")
        there = neutral.set_index("layer")["mean"][lowest["layer"]]
        text += f" Neutral queries, which have no wrong answer, give {there:.2f} there."
    return Finding.of(DESCRIPTIVE, text, lowest)


def paper_attention(reader: ResultReader, readout: str) -> Finding:
    row = gap_between_runs(reader, "paper_attention", "paper_deep_share", readout)
    text = (
        "By the paper's rule, which counts keywords in the answers too, the deciding keywords' "
        "share of attention in the correct run minus the incorrect one is "
        f"{with_interval(row, form='+.3f')}. {PAPER_ATTENTION_GAPS} An answer that "
        "repeats a keyword draws attention to it with any labels, and with random weights."
    )
    return Finding.of(DESCRIPTIVE, text, row)


def deep_neutral(reader: ResultReader, readout: str) -> Finding:
    row = required_rows(reader, "deep_neutral", readout=readout, measure="displacement_cos").iloc[0]
    text = (
        f"The two runs' mean cosine is {row['deep']:.2f} in deep queries and {row['neutral']:.2f} "
        f"in neutral ones. The paper's test tells them apart at {row['n_significant']} of "
        f"{row['n_layers']} layers"
    )
    text += ", including layer 0, which sees only the words." if row["differs_at_layer0"] else "."
    if pd.isna(row["low"]):
        text += " Too few have the same two answers to rule out that the words differ."
    else:
        text += (
            " Between queries with the same two answers, the difference is "
            f"{with_interval(row, 'difference', '+.3f')}."
        )
    text += " The prompts differ in more than their facts, so random weights can show a gap too."
    return Finding.of(DESCRIPTIVE, text, row, "difference")


def generation(reader: ResultReader, _: str) -> Finding | None:
    if "generation_curves" not in result_tables(reader.folder):
        return None
    if is_stale(reader.folder, "generation_curves"):
        return Finding(NOT_COMPUTED, renewal_commands(reader.folder, ["generation_curves"]))
    curves = required_rows(reader, "generation_curves").dropna(subset="mean")
    forced = curves[(curves["measure"] == "forced_cos") & curves["subset"].isin(["right", "wrong"])]
    widest = _lowest(forced[forced["n"] == forced["n"].max()])
    there = curves[curves["layer"] == widest["layer"]].set_index(["subset", "measure"])
    sizes = there["n"].groupby("subset").max()
    text = f"The forced runs point furthest apart at depth {widest['depth']:.2f}."
    for subset in sizes.index.intersection(["right", "wrong"]):
        cosines = there.loc[subset, "mean"]
        text += (
            f" There, the model's own {sizes[subset]:,} {subset} answer(s) have a cosine of "
            f"{cosines['cos_correct']:.2f} with the forced right answer and "
            f"{cosines['cos_incorrect']:.2f} with the forced wrong one, and those two have "
            f"{with_interval(there.loc[subset, 'forced_cos'])} with each other."
        )
    n_reworded = sizes.filter(like="reworded").sum()
    text += (
        f" {sizes.sum() - 2 * n_reworded:,} of the responses repeat a forced run's tokens, and so "
        "have its state by construction. A word pulls the state its way with any labels."
    )
    if "wrong" not in sizes:
        return Finding(DESCRIPTIVE, text)
    return Finding.of(DESCRIPTIVE, text, there.loc["wrong", "cos_incorrect"])


def _agreement_with_paper(agrees: bool) -> str:
    return "That is the paper's shape" if agrees else "That is not the paper's shape"


def _curve(
    reader: ResultReader, measure: str, readout: str, subset: str = "all", **run: str
) -> pd.DataFrame:
    """Return one measure's rows of the `curves` table, at the layers where it is defined.

    `subset` names the set of queries that was averaged. Pass `run=NAME` for a measure of one run.
    """
    curve = required_rows(reader, "curves", measure=measure, readout=readout, subset=subset, **run)
    if curve["mean"].isna().all():
        raise NotApplicableError(f"{measure} is nowhere defined")
    return curve.dropna(subset="mean").sort_values("layer")


def _lowest(curve: pd.DataFrame) -> pd.Series:
    """Return the row with the lowest mean, ignoring layer 0 (the embedding) if there are others."""
    later = curve[curve["layer"] > 0]
    return (curve if later.empty else later).sort_values(["mean", "layer"]).iloc[0]
