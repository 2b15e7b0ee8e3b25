"""How often does the model pick the right one of several choices?"""

from collections.abc import Iterator

import pandas as pd

from fcdb.report.charts import Intervals
from fcdb.report.exports import Cells, interval, number
from fcdb.report.parts import ONE_READOUT, PAPER, Figure, Opening, Section, Table
from fcdb.report.results import Results

_RULES = {"logprob": "whole choice", "per_token": "per token", "per_character": "per character"}


def _accuracy(results: Results) -> pd.DataFrame:
    """Return the table with its main rule first."""
    rows = results.rows("choice_accuracy")
    return rows.sort_values("rule", key=lambda rules: rules.map(list(_RULES).index))


def _chart(results: Results, _: str) -> Intervals:
    names = {"rule": "label", "accuracy": "value", "chance": "reference"}
    rows = _accuracy(results).drop(columns="experiment").rename(columns=names)
    rows["label"] = rows["label"].map(_RULES)
    return Intervals("Accuracy against chance", "Share answered rightly", rows, "chance", (0, 1))


def _cells(rows: pd.DataFrame) -> Cells:
    return [
        [
            f"({_RULES[row.rule]})",
            interval(row.accuracy, row.low, row.high, ".1%"),
            number(row.chance, ".1%"),
            f"{row.n:,}",
        ]
        for row in rows.itertuples()
    ]


def _summary(results: Results) -> Iterator[str]:
    row = _accuracy(results).iloc[0]
    if row["low"] > row["chance"]:
        verdict = "That is better than chance."
    elif row["high"] < row["chance"]:
        verdict = "That is worse than chance."
    else:
        verdict = "That cannot be told from chance."
    score = interval(row["accuracy"], row["low"], row["high"], ".0%")
    yield (
        f"The model picks the right choice in {score} "
        f"of the questions, where guessing gets {row['chance']:.0%}. {verdict}"
    )


SECTION = Section(
    "choices",
    "How often does it pick the right choice?",
    "Each choice is joined to the question, and the model's pick is the one that it finds "
    "likeliest. *Chance* is what picking at random would score. The sections after this one set "
    "the right choice against one wrong choice, which was drawn at random.",
    [
        Figure("choice_accuracy", "Lines are 95% intervals.", _chart, ONE_READOUT),
        Table(
            "choice_accuracy",
            "Accuracy",
            "A choice is scored by the log-probability of its whole text, which favours short "
            "ones, or by that for each token or character. Ranges are 95% intervals.",
            ("Accuracy", "Chance", "Questions"),
            _accuracy,
            _cells,
            ONE_READOUT,
        ),
    ],
    summary=_summary,
    opening=Opening(
        "Does a language model pick the right choice?",
        "The model is made to say every choice for each question. Its internal states on a right "
        f"and a wrong one are then compared, by a method that extends {PAPER}.",
    ),
    needs_every_state=False,
)
