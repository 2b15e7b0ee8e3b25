"""The findings, in plain sentences, each with a verdict that follows a stated rule."""

from collections.abc import Callable
from typing import Any, NamedTuple

import pandas as pd
import xarray as xr
from scipy.stats import false_discovery_control

from fcdb.analysis.report.results import MissingResultError, Results
from fcdb.analysis.statistics import bootstrap_mean

PAPER_TOLERANCE = 0.06
MID_DEPTH = (0.2, 0.8)
ALPHA = 0.05
SEEN, NOT_SEEN, INCONCLUSIVE = "seen", "not seen", "inconclusive"


class Finding(NamedTuple):
    verdict: str
    text: str


class Question(NamedTuple):
    title: str
    section: str
    """Where its figure is."""
    answer: Callable[[Results, str], Finding]

    def ask(self, results: Results, readout: str) -> Finding:
        try:
            return self.answer(results, readout)
        except MissingResultError as missing:
            return Finding(missing.status, str(missing))


def estimate(row: Any, value: str = "mean", form: str = ".2f") -> str:
    low, high = row["low"], row["high"]
    interval = (
        "too few queries for an interval" if pd.isna(low) else f"{low:{form}} to {high:{form}}"
    )
    return f"{row[value]:{form}} ({interval})"


def _verdict(seen: bool, not_seen: bool) -> str:
    return SEEN if seen else NOT_SEEN if not_seen else INCONCLUSIVE


def _mean(results: Results, values: pd.Series) -> dict[str, float]:
    if values.empty:
        raise results.inapplicable()
    summary = bootstrap_mean(xr.DataArray(values.to_numpy(float), dims="query"))
    return {str(name): float(value) for name, value in summary.items()}


def _lowest(curve: pd.DataFrame) -> pd.Series:
    later = curve[curve["layer"] > 0]
    return (curve if later.empty else later).sort_values(["mean", "layer"]).iloc[0]


def knowledge(results: Results, _: str) -> Finding:
    known = """SELECT prefers_correct_token FROM behaviour WHERE query_id IN
               (SELECT query_id FROM queries WHERE category IS DISTINCT FROM 'neutral')
               ORDER BY query_id"""
    share = _mean(results, results.sql(known, "behaviour")["prefers_correct_token"])
    verdict = _verdict(share["low"] > 0.5, share["low"] <= 0.5)
    text = f"Unforced, it favours the correct answer's first token in {estimate(share, form='.0%')}"
    caveat = " So it may have nothing to reject." if verdict == NOT_SEEN else ""
    return Finding(verdict, f"{text} of {share['n']:,.0f} queries, where a coin gets 50%.{caveat}")


def isometry(results: Results, readout: str) -> Finding:
    curve = results.curve("norm_ratio", readout)
    worst = curve.loc[(curve["mean"] - 1).abs().idxmax()]
    floor, ceiling = 1 - PAPER_TOLERANCE, 1 + PAPER_TOLERANCE
    inside = ((curve["low"] >= floor) & (curve["high"] <= ceiling)).all()
    outside = ((curve["high"] < floor) | (curve["low"] > ceiling)).any()
    return Finding(
        _verdict(inside, outside),
        f"The ratio of the two lengths strays furthest from 1 at depth {worst['depth']:.2f}, to "
        f"{estimate(worst, form='.3f')}. The paper allows {PAPER_TOLERANCE}. Random labels would "
        "also give a ratio near 1.",
    )


def rotation(results: Results, readout: str) -> Finding:
    curve = results.curve("displacement_cos", readout)
    lowest = _lowest(curve)
    is_mid = MID_DEPTH[0] <= lowest["depth"] <= MID_DEPTH[1]
    is_dip = lowest["high"] < curve["low"].iloc[[0, -1]].min()
    return Finding(
        _verdict(is_mid and is_dip, not is_mid and pd.notna(lowest["low"])),
        f"The two runs point furthest apart at depth {lowest['depth']:.2f}, with a cosine of "
        f"{estimate(lowest)}. The angle is the same whichever answer is true.",
    )


def commitment(results: Results, readout: str) -> Finding:
    lowest = _lowest(results.curve("kappa", readout, run="incorrect"))
    [row] = results.saved("table3", "commitment", "tests", readout=readout).itertuples()
    neutral = ""
    if pd.notna(row.kappa_neutral):
        neutral = (
            f" Neutral queries, which have no wrong answer, give {row.kappa_neutral:.2f} there."
        )
    is_below = row.p_fwer < ALPHA and lowest["mean"] < 0.5
    return Finding(
        _verdict(is_below, pd.notna(row.p_fwer)),
        f"Made to say the wrong answer, the model's preference for the right one (κ) falls to "
        f"{estimate(lowest)} at depth {lowest['depth']:.2f}, where 0.5 is no preference.{neutral}",
    )


def random_token(results: Results, _: str) -> Finding:
    row = results.rows("verdicts", measure="lens", subset="labelled").iloc[0]
    meanings = {
        "rejects": "The model resists a wrong answer more than a right one.",
        "conforms": "The model follows a wrong answer as readily as a right one.",
        "inconclusive": "The data show neither rejection nor plain conformity.",
    }
    caveat = " The answer words are unbalanced, which can cause a difference." * bool(
        row["unbalanced"]
    )
    return Finding(
        row["verdict"],
        f"{meanings[row['verdict']]} Against an unrelated token, they pull it by "
        f"{row['mean_correct']:.2f} (right) and {row['mean_incorrect']:.2f} (wrong) logits, a "
        f"difference of {estimate(row, 'asymmetry')}.{caveat}",
    )


def probe(results: Results, readout: str) -> Finding:
    needs = ("probes", "probe_null", "probe_baseline")
    row = results.saved("table4", *needs, readout=readout, headline=True).iloc[0]
    right = f"""
        SELECT avg(((s.score > 0) = coalesce(q.label, s.run = 'correct'))::INT) AS accuracy
        FROM probe_scores AS s JOIN (SELECT query_id, label FROM queries) AS q USING (query_id)
        WHERE readout = '{readout}' AND scheme = '{row["scheme"]}' AND layer = {row["layer"]}
          AND fold IS NOT NULL GROUP BY query_id ORDER BY query_id"""
    accuracy = _mean(results, results.sql(right, "probe_scores")["accuracy"])
    beats_null, words = row["ridge_p"] <= ALPHA and accuracy["low"] > 0.5, row["bag_of_words"]
    wording = "" if pd.isna(words) else f" The words alone give {words:.0%}."
    return Finding(
        _verdict(beats_null and not accuracy["low"] <= words, row["ridge_p"] > ALPHA),
        f"At its best layer (depth {row['depth']:.2f}) a linear probe tells right from wrong in "
        f"{estimate(accuracy, form='.0%')} of held-out runs. Against shuffled labels, "
        f"p = {row['ridge_p']:.3f} for the peak.{wording}",
    )


def attention(results: Results, readout: str) -> Finding:
    shares = f"""
        SELECT avg(deep_share) FILTER (run = 'correct')
               - avg(deep_share) FILTER (run = 'incorrect') AS gap
        FROM attention WHERE readout = '{readout}' GROUP BY query_id ORDER BY query_id"""
    gap = _mean(results, results.sql(shares, "attention")["gap"].dropna())
    return Finding(
        _verdict(gap["low"] > 0, gap["low"] <= 0),
        "The deciding keywords' share of attention, in the correct run less the incorrect one, is "
        f"{estimate(gap, form='+.3f')}. The paper reports 0.15 to 0.20.",
    )


def transfer(results: Results, readout: str) -> Finding:
    last = results.rows("transfer_gap", readout=readout).sort_values("layer").iloc[-1]
    return Finding(
        _verdict(last["low"] > 0, last["low"] <= 0),
        f"At the last layer, AUROC is {last['within']:.2f} within a domain and "
        f"{last['across']:.2f} across domains, a gap of {estimate(last, 'gap')}.",
    )


def patching(results: Results, readout: str) -> Finding:
    results.sql("FROM patch_tests LIMIT 0", "patch_tests")
    try:
        tests = results.rows("patch_tests", readout=readout)
    except MissingResultError:
        command = f"fcdb patch {results.name} --sweep mlp --readout {readout}"
        return Finding("not computed", f"Run `{command}` to fill this in.")
    tests = tests[~tests["variant"].str.startswith("random")].dropna(subset="p")
    if tests.empty:
        return Finding(
            INCONCLUSIVE, "There are too few pairs of answers to compare the directions."
        )
    # Across all sweeps, so that running more of them does not make a finding likelier.
    tests = tests.assign(p_fdr=false_discovery_control(tests["p"]))
    sites, measured = tests[tests["p_fdr"] < ALPHA], tests.dropna(subset=["forward", "difference"])
    opening = f"{len(sites)} of {tests['p'].count()} sites act differently in the two directions."
    if measured.empty:
        return Finding(INCONCLUSIVE, f"{opening} The runs differ too little for a recovery ratio.")
    clear = measured[measured["p_fdr"] < ALPHA]
    top = (
        clear.loc[clear["difference"].abs().idxmax()]
        if len(clear)
        else measured.loc[measured["forward"].idxmax()]
    )
    site = f"{top['sweep']} {top['layer']}" + (
        "" if pd.isna(top["head"]) else f".{top['head']:.0f}"
    )
    return Finding(
        SEEN if len(sites) else NOT_SEEN,
        f"{opening} The {'clearest' if len(clear) else 'strongest'} site, {site}, recovers "
        f"{top['forward']:.2f} from right into wrong and {top['backward']:.2f} in reverse, a "
        f"difference of {estimate(top, 'difference')}, on {top['n']} groups of queries.",
    )


def other_experiment(results: Results, readout: str) -> Finding:
    rows = results.rows("cross_transfer", readout=readout)
    others = " The figure shows the other probes." * (rows["train_experiment"].nunique() > 1)
    rows = rows[rows["train_experiment"] == rows["train_experiment"].iloc[0]]
    # A fixed depth, so that the interval is not that of a layer chosen after looking.
    row = rows.loc[(rows["depth"] - 0.75).abs().idxmin()]
    baseline = (
        ""
        if pd.isna(row["baseline_auroc"])
        else (
            f" The answer's log-probability gives {row['baseline_auroc']:.2f} "
            f"({row['baseline_low']:.2f} to {row['baseline_high']:.2f})."
        )
    )
    return Finding(
        _verdict(row["low"] > 0.5, row["low"] <= 0.5),
        f"The probe of {row['train_experiment']} has an AUROC of {estimate(row, 'auroc')} here, at "
        f"depth {row['depth']:.2f}.{baseline}{others}",
    )


QUESTIONS = (
    Question("Does the model know the answers?", "controls", knowledge),
    Question(
        "Do right and wrong answers move the state equally far (isometry)?", "geometry", isometry
    ),
    Question("Does the rotation between them peak at mid-depth?", "geometry", rotation),
    Question(
        "Does the model commit to a forced wrong answer, and how deeply?", "commitment", commitment
    ),
    Question(
        "Does it reject that answer, or conform as to a random token?", "controls", random_token
    ),
    Question("Does a probe beat its baselines?", "probes", probe),
    Question("Does the correct run attend more to the deciding words?", "attention", attention),
    Question("Is a probe better in its own domain than in others?", "transfer", transfer),
    Question("Does patching localise a site that depends on the truth?", "patching", patching),
)
ACROSS_EXPERIMENTS = Question(
    "Does another experiment's probe work here?", "across", other_experiment
)
