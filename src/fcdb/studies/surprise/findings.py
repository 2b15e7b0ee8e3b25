"""The surprise study's verdicts in words, and its headline."""

import textwrap
from typing import Any

import pandas as pd

from fcdb.studies.forced_completion.findings.finding import (
    INCONCLUSIVE,
    NOT_SEEN,
    NOT_TESTABLE,
    SEEN,
    Finding,
    with_interval,
)
from fcdb.studies.marking import ANSWER
from fcdb.studies.surprise.effects import EVIDENCE, verdict
from fcdb.studies.surprise.tables import KNOWLEDGE_FINDING, VERDICT_FINDINGS

QUESTIONS = {
    KNOWLEDGE_FINDING: "Does the model know which answers are true?",
    VERDICT_FINDINGS["control_cos"]: "What moves a word towards an unrelated one?",
    VERDICT_FINDINGS["probe_score"]: "What does a probe of truth read?",
}
FORMS = {"control_cos": "+.4f", "probe_score": "+.2f"}
MATCHING = """
    SELECT count(*) AS n_pairs, count(DISTINCT query_id) AS n_prompts,
           avg(logprob_gap) AS gap, avg(abs(logprob_gap)) AS absolute_gap,
           (SELECT count(*) FROM surprise_words WHERE NOT is_true) AS n_false,
           (SELECT sum(len(split_answers))::INT FROM queries) AS n_split
    FROM surprise_pairs
"""
_MEANINGS = {
    "falsehood": "Falsehood has an effect at equal log-probability, and surprise is not shown to.",
    "surprise": "Surprise has an effect, and falsehood is not shown to at equal log-probability.",
    "both": "Falsehood has an effect at equal log-probability, and surprise has one of its own.",
    INCONCLUSIVE: "Neither effect is shown by both of its tests.",
    NOT_TESTABLE: "The model is not shown to know the answers, so nothing is claimed.",
}


def findings(effects: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of `findings`, given those of `surprise_effects`."""
    overall = effects[effects["layer"].isna()]
    found = {KNOWLEDGE_FINDING: _knowledge(overall[overall["measure"] == "logprob"])}
    knows = found[KNOWLEDGE_FINDING].verdict == SEEN
    for measure, name in VERDICT_FINDINGS.items():
        found[name] = _cause(overall[overall["measure"] == measure], FORMS[measure], knows=knows)
    rows = pd.DataFrame(found.values()).assign(finding=[*found], readout=ANSWER)
    return rows[["finding", "readout", "verdict", "estimate", "low", "high", "text"]]


def _knowledge(rows: pd.DataFrame) -> Finding:
    total = rows.set_index("contrast").loc["total"]
    lead = {"mean": -total["mean"], "low": -total["high"], "high": -total["low"]}
    if pd.isna(lead["low"]):
        text = "It needs five prompts, with words that are true for some and false for others."
        return Finding.of(NOT_TESTABLE, text, lead)
    text = (
        f"A word's log-probability is {with_interval(lead, form='+.2f')} higher where it is true "
        "than where it is false."
    )
    return Finding.of(SEEN if lead["low"] > 0 else NOT_SEEN, text, lead)


def _cause(rows: pd.DataFrame, form: str, *, knows: bool) -> Finding:
    by_contrast = rows.set_index("contrast")
    if by_contrast.loc[[*EVIDENCE], "low"].isna().all():
        return Finding(NOT_TESTABLE, "The set has too few independent prompts, words or families.")
    outcome = verdict(rows) if knows else NOT_TESTABLE

    def shown(contrast: str) -> str:
        row = by_contrast.loc[contrast]
        return "undefined" if pd.isna(row["mean"]) else with_interval(row, form=form)

    text = (
        f"{_MEANINGS[outcome]} False minus true is {shown('total')} in all, {shown('falsehood')} "
        f"in the joint fit, and {shown('matched_adjusted')} in matched pairs. Each nat of surprise "
        f"adds {shown('surprise')} in the joint fit, and {shown('surprise_true')} among true words."
    )
    return Finding.of(outcome, text, by_contrast.loc["falsehood"])


def describe_matching(row: Any) -> str:
    """Return sentences on the matched pairs and the words left out, from the row of `MATCHING`."""
    text = f"{row.n_pairs:,} of {row.n_false:,} false words match a true one in log-probability."
    if row.n_pairs:
        text += (
            f" The pairs come from {row.n_prompts:,} prompts, and differ by {row.gap:+.3f} on "
            f"average, or {row.absolute_gap:.3f} in absolute value."
        )
    if row.n_split:
        text += f" {row.n_split:,} answers are not one token, and are left out."
    return text


def headline(experiment: Any) -> str:
    """Return an experiment's verdicts and the quality of its matching, as text."""
    info = experiment.info()
    stored = f"{info['n_stored']:,} of {info['n_queries']:,} prompts"
    lines = [f"{experiment.name}: {info['model']}, {stored}", ""]
    if "findings" not in experiment.provenance():
        return "\n".join([*lines, "Run `fcdb analyze` for the findings."])
    for row in experiment.sql("FROM findings").df().itertuples():
        lines.append(f"{QUESTIONS[row.finding]} {row.verdict.capitalize()}.")
        lines.append(textwrap.indent(textwrap.fill(row.text, 96), "    "))
    [matching] = experiment.sql(MATCHING).df().itertuples()
    return "\n".join([*lines, "", textwrap.fill(describe_matching(matching), 100)])
