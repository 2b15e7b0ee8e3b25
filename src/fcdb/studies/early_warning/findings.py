"""The early-warning study's verdicts, and their wording."""

import textwrap
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import pandas as pd

from fcdb.analysis.statistics import ALPHA, Array
from fcdb.studies.early_warning.tables import (
    ALL_BASELINES,
    BASELINES,
    LOGPROB,
    MOMENTS,
    PROBE,
    WITH_ALL,
    WITH_BEST,
)
from fcdb.studies.forced_completion.findings.finding import NOT_SEEN, SEEN, with_interval

MEASURABLE, NOT_MEASURABLE = "measurable", "not measurable"
BETTER, WORSE, UNCLEAR = "better", "worse", "no clear difference"
QUESTIONS = {
    "answers": "Are there enough right and wrong answers?",
    "warning": "Do the states show whether the answer is right?",
    "against_best": "How does the probe compare with the best baseline?",
    "adds_to_best": "Does the probe add to the best baseline?",
    "adds_to_all": "Does it add to all the baselines together?",
    "transfer_to_set": "Does the probe work on the other questions?",
    "transfer_from_forced": "Does the probe of forced answers work on the model's own?",
}


class Finding(NamedTuple):
    """A verdict on one of `QUESTIONS` at one moment. Its `p` is corrected across the moments."""

    finding: str
    moment: str | None
    verdict: str
    text: str
    estimate: float | None = None
    low: float | None = None
    high: float | None = None
    p: float | None = None


def as_rows(found: Iterable[Finding]) -> pd.DataFrame:
    """Return the rows of `warning_findings`, in the order of `QUESTIONS`."""
    ordered = sorted(found, key=lambda each: [*QUESTIONS].index(each.finding))
    return pd.DataFrame(ordered).rename_axis("ordinal").reset_index()


def counted(correct: Array, n_refused: int, n_ungraded: int, shortfall: str) -> Finding:
    """Return the finding that counts the answers. Its estimate is the graded ones' accuracy."""
    text = f"{correct.sum():,} are right, {(~correct).sum():,} wrong and {n_refused:,} refused."
    if n_ungraded:
        text += f" {n_ungraded:,} have no grade."
    verdict, accuracy = NOT_MEASURABLE if shortfall else MEASURABLE, pd.Series(correct).mean()
    return Finding("answers", None, verdict, f"{text} {shortfall}".strip(), accuracy)


def _corrected(row: Any, n_others: int = 1) -> float:
    """Return a row's p-value, with Bonferroni's correction for the moments and `n_others`."""
    return float(min(row["p"] * len(MOMENTS) * n_others, 1))


def _is_above_chance(row: Any, n_others: int = 1) -> bool:
    return bool(row["auroc"] > 0.5 and _corrected(row, n_others) < ALPHA)


def _row(rows: pd.DataFrame, **equal_to: str) -> Any:
    return rows[(rows[[*equal_to]] == pd.Series(equal_to)).all(axis=1)].iloc[0]


def _finding(name: str, verdict: str, text: str, row: Any, p: float | None = None) -> Finding:
    estimate = row["auroc" if "auroc" in row else "difference"]
    p = _corrected(row) if p is None else p
    return Finding(name, row["moment"], verdict, text, estimate, row["low"], row["high"], p)


def _gap(row: Any) -> str:
    return with_interval(row, "difference", "+.3f")


def _above_chance(name: str, row: Any, remark: str = "") -> Finding:
    verdict = SEEN if _is_above_chance(row) else NOT_SEEN
    return _finding(name, verdict, f"AUROC {with_interval(row, 'auroc', '.3f')}{remark}.", row)


def of_own_answers(aurocs: pd.DataFrame, differences: pd.DataFrame, best: str) -> Iterator[Finding]:
    """Yield the findings on the cross-validated probes. `best` names the best baseline."""
    rival, everything = _row(aurocs, detector=best), _row(aurocs, detector=ALL_BASELINES)
    n_baselines = int(aurocs["detector"].isin(BASELINES).sum())
    for _, probe in aurocs[aurocs["detector"] == PROBE].iterrows():
        warns, at_moment = _is_above_chance(probe), differences[differences["moment"] == probe["moment"]]
        yield _above_chance("warning", probe)

        lead = _row(at_moment, detector=PROBE, baseline=best)
        # Losing to the best of several baselines could be an effect of choosing it.
        p = _corrected(lead, n_baselines if lead["difference"] < 0 else 1)
        verdict = UNCLEAR
        if p < ALPHA and lead["difference"] > 0 and warns:
            verdict = BETTER
        elif p < ALPHA and lead["difference"] < 0 and _is_above_chance(rival, n_baselines):
            verdict = WORSE
        text = f"{_gap(lead)} against {BASELINES[best]}, at {rival['auroc']:.3f}."
        yield _finding("against_best", verdict, text, lead, p)

        for name, detector, without in (
            ("adds_to_best", WITH_BEST, rival),
            ("adds_to_all", WITH_ALL, everything),
        ):
            gain = _row(at_moment, detector=detector)
            adds = warns and gain["difference"] > 0 and _corrected(gain) < ALPHA
            text = f"It changes the AUROC from {without['auroc']:.3f} by {_gap(gain)}."
            yield _finding(name, SEEN if adds else NOT_SEEN, text, gain)


def of_transfer(
    name: str, detector: str, aurocs: pd.DataFrame, differences: pd.DataFrame
) -> Iterator[Finding]:
    """Yield the finding `name` for each moment at which `detector` was tested on new answers."""
    for _, row in aurocs[aurocs["detector"] == detector].iterrows():
        lead = _row(differences, detector=detector, moment=row["moment"], baseline=LOGPROB)
        yield _above_chance(name, row, f", or {_gap(lead)} against {BASELINES[LOGPROB]}")


def sentence(row: Any) -> str:
    """Return one row of `warning_findings` as text, without its question."""
    verdict = row.verdict if pd.isna(row.moment) else f"{MOMENTS[row.moment]}: {row.verdict}"
    return f"{verdict.capitalize()}. {row.text}"


def describe(experiment: str, rows: pd.DataFrame) -> str:
    """Return an experiment's rows of `warning_findings` as text."""
    lines = [experiment]
    for finding, of_question in rows.sort_values("ordinal").groupby("finding", sort=False):
        lines.append(f"  {QUESTIONS[str(finding)]}")
        for row in of_question.itertuples():
            lines += textwrap.wrap(sentence(row), 100, initial_indent=" " * 4, subsequent_indent=" " * 8)
    return "\n".join(lines)
