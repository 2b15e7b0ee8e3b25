"""The early-warning study's verdicts, and their wording."""

import textwrap
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import pandas as pd

from fcdb.analysis.statistics import ALPHA, Array
from fcdb.studies.early_warning.tables import (
    ALL_BASELINES,
    BASELINES,
    BEFORE,
    LOGPROB,
    MOMENTS,
    PROBE,
    QUESTION_WORDS,
    WITH_ALL,
    WITH_BEST,
)
from fcdb.studies.forced_completion.findings.finding import NOT_SEEN, SEEN, with_interval

MEASURABLE, NOT_MEASURABLE = "measurable", "not measurable"
BETTER, WORSE, UNCLEAR = "better", "worse", "no clear difference"
# The two families of tests against chance. Only an AUROC above 0.5 is claimed, so each family errs
# in 2.5% of runs. A transfer is corrected for all five, so that its verdict does not depend on
# which others were asked for.
N_MOMENTS, N_TRANSFERS = len(MOMENTS), 5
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
    """A verdict on one of `QUESTIONS` at one moment. Its `p` is corrected for its family."""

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


def not_measurable(name: str, shortfall: str) -> Finding:
    """Return the finding `name` for a set that has too few right or too few wrong answers."""
    return Finding(name, None, NOT_MEASURABLE, shortfall)


def _corrected(row: Any, n_tests: int = N_MOMENTS) -> float:
    """Return a row's p-value, with Bonferroni's correction."""
    return float(min(row["p"] * n_tests, 1))


def _is_above_chance(row: Any, n_tests: int = N_MOMENTS) -> bool:
    return bool(row["auroc"] > 0.5 and _corrected(row, n_tests) < ALPHA)


def _row(rows: pd.DataFrame, **equal_to: str) -> Any:
    return rows[(rows[[*equal_to]] == pd.Series(equal_to)).all(axis=1)].iloc[0]


def _finding(name: str, verdict: str, text: str, row: Any, n_tests: int = N_MOMENTS) -> Finding:
    estimate, p = row["auroc" if "auroc" in row else "difference"], _corrected(row, n_tests)
    return Finding(name, row["moment"], verdict, text, estimate, row["low"], row["high"], p)


def _gap(row: Any) -> str:
    return with_interval(row, "difference", "+.3f")


def _above_chance(name: str, row: Any, lead: Any, n_tests: int = N_MOMENTS) -> Finding:
    """Judge a row of `warning_aurocs`, and quote `lead`, its difference from one baseline."""
    verdict = SEEN if _is_above_chance(row, n_tests) else NOT_SEEN
    area, baseline = with_interval(row, "auroc", ".3f"), BASELINES[lead["baseline"]]
    return _finding(
        name, verdict, f"AUROC {area}, or {_gap(lead)} against {baseline}.", row, n_tests
    )


def of_own_answers(aurocs: pd.DataFrame, differences: pd.DataFrame, best: str) -> Iterator[Finding]:
    """Yield the findings on the cross-validated probes. `best` names the best baseline."""
    rival, everything = _row(aurocs, detector=best), _row(aurocs, detector=ALL_BASELINES)
    # Losing to the best of several baselines could be an effect of choosing it.
    n_losses = N_MOMENTS * int(aurocs["detector"].isin(BASELINES).sum())
    for _, probe in aurocs[aurocs["detector"] == PROBE].iterrows():
        at_moment = differences[differences["moment"] == probe["moment"]]
        # No other baseline is known before the answer.
        usual = QUESTION_WORDS if probe["moment"] == BEFORE else LOGPROB
        warning = _above_chance("warning", probe, _row(at_moment, detector=PROBE, baseline=usual))
        yield warning

        lead, verdict = _row(at_moment, detector=PROBE, baseline=best), UNCLEAR
        n_tests = N_MOMENTS if lead["difference"] > 0 else n_losses
        if _corrected(lead, n_tests) < ALPHA:
            if lead["difference"] > 0 and warning.verdict == SEEN:
                verdict = BETTER
            elif lead["difference"] < 0 and _is_above_chance(rival, n_losses):
                verdict = WORSE
        text = f"{_gap(lead)} against {BASELINES[best]}, at {rival['auroc']:.3f}."
        yield _finding("against_best", verdict, text, lead, n_tests)

        for name, detector, without in (
            ("adds_to_best", WITH_BEST, rival),
            ("adds_to_all", WITH_ALL, everything),
        ):
            gain = _row(at_moment, detector=detector)
            p = _corrected(gain)
            adds = warning.verdict == SEEN and gain["difference"] > 0 and p < ALPHA
            text = (
                f"Among answers with equal baseline scores, it predicts the grade with p "
                f"{'< 0.001' if p < 0.001 else f'= {p:.3f}'}. It changes the AUROC from "
                f"{without['auroc']:.3f} by {_gap(gain)}."
            )
            yield _finding(name, SEEN if adds else NOT_SEEN, text, gain)


def of_transfer(
    name: str, detector: str, aurocs: pd.DataFrame, differences: pd.DataFrame
) -> Iterator[Finding]:
    """Yield the finding `name` for each moment at which `detector` was tested on new answers."""
    for _, row in aurocs[aurocs["detector"] == detector].iterrows():
        lead = _row(differences, detector=detector, moment=row["moment"], baseline=LOGPROB)
        yield _above_chance(name, row, lead, N_TRANSFERS)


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
            lines += textwrap.wrap(
                sentence(row), 100, initial_indent=" " * 4, subsequent_indent=" " * 8
            )
    return "\n".join(lines)
