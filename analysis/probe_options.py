"""The options of a probe on any column."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from fcdb.errors import UsageError, flag
from fcdb.operation import Flag
from fcdb.parameters import (
    Condition,
    Layers,
    Name,
    Over,
    Replace,
    Save,
    Scheduler,
    Site,
    WhereTokens,
)
from fcdb.store.sites import MAX_LAYERS
from fcdb.validation import Between, short_list

Task = Literal["classification", "regression"]
ATTENTION = "attention"
LINEAR_METHODS = ("logistic", "ridge", "mass_mean")
METHOD_NAMES = (*LINEAR_METHODS, ATTENTION)
MAX_ROWS = 10_000
MAX_PERMUTATIONS = 9999


def _method(option: str, method: Any) -> Any:
    """Return the name of a method, or an estimator as it is."""
    if isinstance(method, str) and method.replace("-", "_") in METHOD_NAMES:
        return method.replace("-", "_")
    if isinstance(method, type) and hasattr(method, "fit"):
        raise UsageError(f"{flag(option)} takes an instance, as in {method.__name__}().")
    if not all(hasattr(method, name) for name in ("fit", "predict", "get_params")):
        raise UsageError(
            f"{flag(option)} must be one of {', '.join(METHOD_NAMES)}, or a scikit-learn "
            f"estimator that can predict, not {method!r:.80}."
        )
    return method


def _count_or_all(text: Any) -> Any:
    """Parse `--max-rows`. What is neither a number nor "all" is left for its check to refuse."""
    return None if text == "all" else int(text) if str(text).isdecimal() else text


@dataclass(frozen=True)
class ProbeOptions:
    """The options of `probe`.

    Parameters
    ----------
    method
        logistic, ridge, mass_mean, or attention, which learns how to pool a run's tokens. The
        default is logistic for classes, and ridge for a quantity. In Python, it can also be a
        scikit-learn estimator or pipeline, which is given the raw states.
    baseline
        Numeric columns to compare the probe with, such as responses.mean_logprob. Each predicts
        the label on the same folds, alone and with the others. In a shell, repeat the option.
    task
        Whether the column holds classes or a quantity. The default is judged from its values.
    groups
        Columns that mark related rows. Rows that share a value stay in one cross-validation fold.
        In a shell, repeat the option for several.
    readout
        Which state stands for a run: last, first, mean, max or one of the study's. With all, each
        token is a row. Without `over`, all is the default for a column of tokens, or if `where`
        selects tokens.
    run
        The runs to read. For a column of queries, the default is the run of the query's own text.
        For a column of runs or tokens it is every run, except that the column `run` compares
        correct with incorrect where both exist. In a shell, repeat the option.
    test_column
        The probed column's name in the `test` experiment, if it differs.
    test_where
        A SQL condition that selects the rows of the `test` experiment.
    allow_other_model
        Accept a `test` experiment of another model of the same width, such as a fine-tune. The
        probe's weights are applied to the same units of the layer with the same number.
    name
        The probe's name. The default is the column's.
    permutations
        The number of label permutations from which the p-value is computed. The default is 199.
        If `max_rows` is lifted, it is fewer beyond 100,000 rows, and a note says how many.
    max_rows
        The most runs or tokens to use from each experiment. Beyond it, a seeded sample is drawn.
        None, or all in a shell, takes every row. A linear method then reads the states in blocks.
    seed
        The seed of the sample, the folds, the permutations and any estimator that has none.
    """

    method: Annotated[Any | None, _method, Flag(kind=str)] = None
    baseline: Annotated[str | Sequence[str] | None, Flag(kind=list[str], metavar="COLUMN")] = None
    task: Task | None = None
    groups: Annotated[str | Sequence[str] | None, Flag(kind=list[str], metavar="COLUMN")] = None
    site: Site = None
    readout: str | None = None
    run: Annotated[str | Sequence[str] | None, Flag(kind=list[str])] = None
    layers: Layers = None
    where: WhereTokens = None
    over: Over = None
    test_column: Annotated[str | None, Flag(metavar="COLUMN")] = None
    test_where: Condition = None
    allow_other_model: bool = False
    name: Name = None
    permutations: Annotated[int | None, Between(0, MAX_PERMUTATIONS)] = None
    max_rows: Annotated[
        int | None, Between(10, 10**7), Flag(kind=str, metavar="N", parse=_count_or_all)
    ] = MAX_ROWS
    seed: Annotated[int, Between(0, 2**32)] = 0
    save: Save = True
    replace: Replace = False
    scheduler: Scheduler = None

    def __post_init__(self) -> None:
        if isinstance(self.layers, Iterator):  # It is read once for each experiment.
            object.__setattr__(self, "layers", short_list("layers", self.layers, MAX_LAYERS))

    def names(self, option: Literal["baseline", "groups", "run"]) -> list[str]:
        """Return an option that takes one name or several, as a list."""
        value = getattr(self, option)
        names = [] if value is None else value if isinstance(value, list | tuple) else [value]
        if not all(isinstance(name, str) for name in names):
            raise UsageError(
                f"{flag(option)} takes a name or a list of names. To use values of your own, add "
                "them with exp.annotate."
            )
        return list(names)
