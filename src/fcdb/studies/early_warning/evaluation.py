"""The early-warning analysis, from arrays to the rows of its tables."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fcdb.analysis.probes.cross_validation import grouped_folds
from fcdb.analysis.statistics import Array, auroc
from fcdb.store.tables import Table
from fcdb.studies.early_warning import findings
from fcdb.studies.early_warning.comparisons import Comparison, Key, abstention
from fcdb.studies.early_warning.detectors import NestedFolds, States, final_probe, forced_probe
from fcdb.studies.early_warning.tables import (
    ABSTENTION,
    ALL_BASELINES,
    AUROCS,
    BEFORE,
    DIFFERENCES,
    FINDINGS,
    FIRST,
    FORCED_PROBE,
    LAYERS,
    PROBE,
    SCORES,
    WITH_ALL,
    WITH_BEST,
)

MIN_PER_CLASS = 30


@dataclass(frozen=True)
class Answers:
    """One experiment's graded greedy answers, with the evidence that detectors use."""

    name: str
    ids: Array
    correct: Array
    groups: Array
    """The number of each answer's question, from 0. Duplicate questions share one."""
    states: Mapping[str, States]
    """The states at each moment."""
    signals: Mapping[str, Array]
    """The scores of the baselines that need no fitting, by name."""
    counts: Mapping[str, Any] = field(default_factory=dict)
    """The sparse features of the baselines that read words, by name."""
    n_refused: int = 0
    n_ungraded: int = 0

    @property
    def shortfall(self) -> str:
        """A sentence on why there are too few answers to measure anything, or else ""."""
        n_right, n_wrong = (len(np.unique(self.groups[self.correct == c])) for c in (True, False))
        if min(n_right, n_wrong) >= MIN_PER_CLASS:
            return ""
        return (
            f"{n_right:,} distinct questions of {self.name} are answered correctly and {n_wrong:,} "
            f"wrongly, but {MIN_PER_CLASS} of each are needed. Use more questions."
        )


class ForcedAnswers(NamedTuple):
    """The states at the first tokens of forced answers, whether each is correct, and its fold."""

    states: States
    correct: Array
    folds: Array


class Evaluation(NamedTuple):
    """The rows of each table that has any, and whether every fit converged."""

    rows: dict[Table, pd.DataFrame]
    converged: bool = True


def evaluate(
    answers: Answers, other: Answers | None = None, forced: ForcedAnswers | None = None
) -> Evaluation:
    """Score `answers` with probes and baselines, compare them, and state the findings.

    The probes are also tested on `other`, which must share no question with `answers`. A probe that
    is fitted to `forced` is tested on `answers`.
    """
    labels = answers.correct
    found = [findings.counted(labels, answers.n_refused, answers.n_ungraded, answers.shortfall)]
    if answers.shortfall:
        return Evaluation({FINDINGS: findings.as_rows(found)})

    nested = NestedFolds(labels, grouped_folds(answers.groups, labels.astype(int)))
    scores, by_fold, best = _cross_validated(answers, nested)
    fitted = {name for name, _ in scores} - answers.signals.keys()
    layers = [rows.assign(detector=PROBE, moment=moment) for moment, rows in by_fold.items()]
    if forced:
        layer, probe, rows = forced_probe(*forced)
        nested.convergence.append(probe.converged)
        layers.append(rows.assign(detector=FORCED_PROBE, moment=FIRST))
        for moment, states in answers.states.items():
            if moment != BEFORE:  # That probe reads an answer, and there is none yet.
                scores[FORCED_PROBE, moment] = probe.scores(states.read(layer))
    aurocs, differences = _compared(Comparison(scores, labels, answers.groups, fitted), best)
    found += findings.of_own_answers(aurocs, differences, best)
    found += findings.of_transfer("transfer_from_forced", FORCED_PROBE, aurocs, differences)

    if other and other.shortfall:
        found.append(findings.not_measurable("transfer_to_set", other.shortfall))
    elif other:
        there: dict[Key, Array] = {(name, None): values for name, values in other.signals.items()}
        for moment, states in answers.states.items():
            layer, probe = final_probe(states, labels, by_fold[moment])
            nested.convergence.append(probe.converged)
            there[PROBE, moment] = probe.scores(other.states[moment].read(layer))
        transferred = _compared(Comparison(there, other.correct, other.groups))
        found += findings.of_transfer("transfer_to_set", PROBE, *transferred)
        aurocs, differences = (
            pd.concat([own, new.assign(tested_on=other.name)])
            for own, new in zip((aurocs, differences), transferred, strict=True)
        )

    each_answer = pd.DataFrame({"query_id": answers.ids, "fold": nested.folds, "correct": labels})
    tables = {
        SCORES: _stacked({key: each_answer.assign(score=s) for key, s in scores.items()}),
        ABSTENTION: _stacked(
            {k: abstention(s, labels, answers.n_refused) for k, s in scores.items()}
        ),
        LAYERS: pd.concat(layers),
        AUROCS: aurocs,
        DIFFERENCES: differences,
        FINDINGS: findings.as_rows(found),
    }
    return Evaluation(tables, all(nested.convergence))


def _cross_validated(
    answers: Answers, nested: NestedFolds
) -> tuple[dict[Key, Array], dict[str, pd.DataFrame], str]:
    """Return every detector's held-out scores, each moment's layers, and the best baseline."""
    baselines = {name: nested.words(counts) for name, counts in answers.counts.items()}
    baselines |= {name: nested.fixed(values) for name, values in answers.signals.items()}
    scores: dict[Key, Array] = {(n, None): nested.held_out(s) for n, s in baselines.items()}
    # Choosing it on the held-out scores can only favour the baseline.
    best = max(baselines, key=lambda name: auroc(scores[name, None], answers.correct))
    scores[ALL_BASELINES, None] = nested.combined(*baselines.values())
    by_fold = {}
    for moment, states in answers.states.items():
        probe, by_fold[moment] = nested.probe(states)
        scores[PROBE, moment] = nested.held_out(probe)
        scores[WITH_BEST, moment] = nested.combined(probe, baselines[best])
        scores[WITH_ALL, moment] = nested.combined(probe, *baselines.values())
    return scores, by_fold, best


def _compared(comparison: Comparison, best: str = "") -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the rows of `warning_aurocs` and `warning_differences` for one set of answers."""
    baselines = [name for name, moment in comparison.scores if moment is None]
    given = {WITH_BEST: (best, [best]), WITH_ALL: (ALL_BASELINES, baselines)}
    rows = []
    for key in comparison.scores:
        name, moment = key
        if name in given:
            baseline, conditions = given[name]
            p = comparison.added_p((PROBE, moment), conditions)
            rows.append(comparison.difference(key, baseline) | {"p": p})
        elif moment is not None:
            rows += (comparison.difference(key, baseline) for baseline in baselines)
    return comparison.auroc_rows(), pd.DataFrame(rows)


def _stacked(frames: Mapping[Key, pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(rows.assign(detector=key[0], moment=key[1]) for key, rows in frames.items())
