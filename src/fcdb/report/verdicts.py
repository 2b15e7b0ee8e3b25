"""The `findings` table as the page shows it."""

from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from fcdb.report.contents import CLAIMS, sections_of
from fcdb.report.exports import interval
from fcdb.report.parts import Claim
from fcdb.report.results import Results
from fcdb.store.results import is_stale
from fcdb.studies.forced_completion.findings.finding import INAPPLICABLE, Finding
from fcdb.studies.forced_completion.findings.questions import QUESTIONS

MEANINGS = {
    "seen": "The data meet the rule under the question.",
    "rejects": "A wrong answer is treated more like an unrelated word than a right one is.",
    "conforms": "A wrong answer is treated as a right one is.",
    "not seen": "These data do not show it, which is weaker than showing that it is absent.",
    "inconclusive": "The data meet only a part of the rule.",
    "not testable": "Something that it rests on was not shown, or too few queries are independent.",
    "not computed": "It needs a command that has not been run, which its text names.",
    "descriptive": "It is measured but not claimed, since it could arise with no sense of truth.",
}
ByReadout = dict[str, Finding]


class FindingView(NamedTuple):
    question: str
    claim: Claim
    section: str
    answers: dict[str, ByReadout]
    """By experiment."""

    def estimate(self, finding: Finding) -> str:
        """Return a finding's estimate and interval, in the form that its sentences use."""
        return interval(finding.estimate, finding.low, finding.high, self.claim.form)


def findings_of(results: Results) -> dict[str, ByReadout]:
    """Return an experiment's findings that apply to it, in the order of its sections."""
    if not results.has("findings"):
        return {}
    rows, found = results.sql("FROM findings ORDER BY readout"), {}
    for section in sections_of(results):
        # Such a finding may quote an experiment that has gone.
        if section.shown_with and is_stale(results.folder, section.shown_with):
            continue
        for claim in section.claims:
            chosen = rows[(rows["finding"] == claim.finding) & (rows["verdict"] != INAPPLICABLE)]
            if len(chosen):
                values = chosen[list(Finding._fields)].itertuples(index=False)
                found[claim.finding] = dict(
                    zip(chosen["readout"], map(Finding._make, values), strict=True)
                )
    return found


def finding_views(everything: Sequence[Results]) -> list[FindingView]:
    found = {results.name: findings_of(results) for results in everything}
    views = (
        FindingView(
            QUESTIONS[name].title,
            claim,
            section.name,
            {experiment: own[name] for experiment, own in found.items() if name in own},
        )
        for name, (section, claim) in CLAIMS.items()
    )
    return [view for view in views if view.answers]


def findings_frame(views: Sequence[FindingView]) -> pd.DataFrame:
    """Return one row for each finding, experiment and readout."""
    return pd.DataFrame(
        {"experiment": experiment, "question": view.question, "readout": readout}
        | {"verdict": finding.verdict, "text": finding.text, "quantity": view.claim.quantity}
        | finding._asdict()
        for view in views
        for experiment, by_readout in view.answers.items()
        for readout, finding in by_readout.items()
    )
