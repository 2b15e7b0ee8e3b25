"""What general analyses need to know about a built-in study's runs and columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class StudyHints:
    """The columns, runs and SQL that probes and comparisons use by default for one study."""

    text_columns: Sequence[str] = ("text", "messages", "response")
    """The columns of `queries` that hold what the model reads, if the study made them."""
    run_columns: Mapping[str, str] = field(default_factory=dict)
    """For a run's name, a further column of `queries` on which that run's text depends."""
    usual_runs: Sequence[str] = ("query",)
    """The run to probe for a column of queries, if there are several: the first that is stored."""
    compared_runs: Sequence[str] = ()
    """The runs that a probe of the column `run` tells apart. The default is all."""
    run_label: str | None = None
    """SQL for a run's class in a probe of `run`, if not its name. The run's alias is `base`."""
    run_condition: str = "true"
    """A SQL condition that selects the queries that a probe of the column `run` uses."""
    answer_columns: Sequence[str] = ()
    """The columns of `queries` with each answer's first token, so that folds can hold it out."""


# By kind of experiment. Defining a study adds its own.
HINTS: dict[str, StudyHints] = {}


def hints_for(kind: str) -> StudyHints:
    return HINTS.get(kind, StudyHints())
