"""Scoring multiple choice: each choice's log-probability, and the accuracy."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from fcdb.analysis.jobs import Context, Frames, Job
from fcdb.analysis.lens import token_logprobs
from fcdb.analysis.statistics import CONFIDENCE
from fcdb.store.layout import token_places
from fcdb.store.lens import load_lens
from fcdb.store.results import read_result
from fcdb.store.selection import Selection
from fcdb.studies.forced_completion.tables import CHOICE_ACCURACY, CHOICES
from fcdb.studies.marking import ANSWER

TASK_QUERIES = 256
RULES = {
    "logprob": "the likeliest choice",
    "per_token": "the likeliest for each token",
    "per_character": "the likeliest for each character",
}


def score_choices(selection: Selection) -> pd.DataFrame:
    """Return each choice's log-probability and token count, from the stored last layer.

    There is one row for each choice of each query. `logprob` is summed over the choice's tokens.
    """
    folder = selection.folder
    runs = selection.tokens(["token_ids", "segments"]).query("run != 'query'")
    places, targets = [], []
    for run in runs.itertuples():
        first = max(min(run.n_stem, [*run.segments, ANSWER].index(ANSWER)), 1)
        places.append(token_places(run)[first - 1 : -1])
        targets.append(run.token_ids[first:])
    capture = folder.manifest.find("resid", "token")
    assert capture is not None
    states = selection.activations.take(capture, np.concatenate(places), capture.layers[-1:])[0]
    logprobs = token_logprobs(
        states, np.concatenate(targets)[:, None], load_lens(folder.lens_folder)
    )
    lengths = [len(tokens) for tokens in targets]
    return pd.DataFrame(
        {
            "query_id": runs["query_id"].to_numpy(),
            "choice": runs["run"].str.removeprefix("choice_").astype(int).to_numpy(),
            "logprob": np.bincount(np.repeat(range(len(runs)), lengths), logprobs[:, 0], len(runs)),
            "n_tokens": lengths,
        }
    ).sort_values("choice", kind="stable")


def _choices_job(context: Context, _: Sequence[str]) -> Iterator[Frames]:
    manifest = context.folder.manifest
    needed_for = "Scoring choices needs the last layer of resid at every token"
    manifest.require_states([manifest.shape.n_layers], needed_for)
    given = context.folder.queries(["query_id", "ordinal", "choices", "right_choices"])
    pieces = context.selection.pieces(TASK_QUERIES)
    tasks = (partial(score_choices, piece()) for piece in pieces)
    for scored in context.run("choices", tasks, n_tasks=len(pieces)):
        rows = scored.merge(given).sort_values(["ordinal", "choice"], ignore_index=True)
        rows["text"] = [row.choices[row.choice] for row in rows.itertuples()]
        rows["is_answer"] = [row.choice in row.right_choices for row in rows.itertuples()]
        rows["is_chosen"] = rows.index.isin(rows.groupby("query_id")["logprob"].idxmax())
        yield {"choices": rows[CHOICES.schema.names]}


def accuracy(choices: pd.DataFrame) -> pd.DataFrame:
    """Return the accuracy under each scoring rule, with its Wilson interval and chance level.

    `choices` has the rows of the table `choices`. The three rules pick the choice with the highest
    log-probability in total, per token and per character.
    """
    lengths = (1, choices["n_tokens"], choices["text"].str.strip().str.len().clip(lower=1))
    chance, rows = choices.groupby("query_id")["is_answer"].mean().mean(), []
    for rule, length in zip(RULES, lengths, strict=True):
        best = (choices["logprob"] / length).groupby(choices["query_id"]).idxmax()
        test = stats.binomtest(int(choices.loc[best, "is_answer"].sum()), len(best))
        low, high = test.proportion_ci(CONFIDENCE, method="wilson")
        rows.append((rule, test.n, test.statistic, low, high, chance))
    return pd.DataFrame(rows, columns=CHOICE_ACCURACY.schema.names)


def _accuracy_job(context: Context, _: Sequence[str]) -> Iterator[Frames]:
    rows = accuracy(read_result(context.folder, "choices"))
    context.note("choice_accuracy", _sentence(rows.iloc[0]))
    yield {"choice_accuracy": rows}


def _sentence(row: pd.Series) -> str:
    return (
        f"Accuracy is {row.accuracy:.1%} ({row.low:.1%} to {row.high:.1%}) by {RULES[row.rule]}, "
        f"on {row.n:,} questions where chance gives {row.chance:.1%}."
    )


def describe_accuracy(experiment: Any) -> str:
    """Return a line on the stored accuracy under each scoring rule, for the headline.

    `experiment` is an `Experiment`. If it has no accuracy yet, the text says how to compute it.
    """
    if "choice_accuracy" not in experiment.provenance():
        return "Run `fcdb analyze` for the accuracy."
    return "\n".join(
        _sentence(r) for _, r in experiment.sql("FROM choice_accuracy").df().iterrows()
    )


JOBS = (
    Job(_choices_job, [CHOICES]),
    Job(
        _accuracy_job,
        [CHOICE_ACCURACY],
        {"confidence": CONFIDENCE},
        needs=("choices",),
    ),
)
