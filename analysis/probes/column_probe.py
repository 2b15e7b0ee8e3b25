"""A probe on any column: from its options to the rows of its result tables."""

import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from fcdb.analysis.directions import directions_key
from fcdb.analysis.probe_options import ATTENTION, LINEAR_METHODS, MAX_ROWS, ProbeOptions, Task
from fcdb.analysis.probes.attention import RunTokens
from fcdb.analysis.probes.baseline_columns import with_baseline_columns
from fcdb.analysis.probes.baselines import BaselineComparison, all_baselines, best_baseline
from fcdb.analysis.probes.cross_validation import N_FOLDS
from fcdb.analysis.probes.design import Design
from fcdb.analysis.probes.evaluation import LayerResult, evaluate, summarise
from fcdb.analysis.probes.label_rows import (
    EVERY_TOKEN,
    LabelledRows,
    labelled_rows,
)
from fcdb.analysis.probes.result_rows import direction_rows, prediction_rows
from fcdb.analysis.probes.samples import Samples
from fcdb.analysis.probes.scikit import UserEstimator
from fcdb.analysis.probes.streaming import BLOCK_ROWS, evaluate_streamed
from fcdb.analysis.probes.targets import infer_task
from fcdb.analysis.probes.text_features import with_text_features
from fcdb.analysis.scheduling import workers
from fcdb.analysis.statistics import Array
from fcdb.errors import NotApplicableError, NotStoredError, SettingsMismatchError, UsageError
from fcdb.store.folder import ExperimentFolder
from fcdb.store.layer_choice import stored_layers
from fcdb.store.manifest import describe_layers
from fcdb.store.same_model import model_difference, require_same_model
from fcdb.store.sites import Layers
from fcdb.store.view import View
from fcdb.terminal import Reporter

_FIGURES = ["score", "low", "high", "baseline", "chance", "p", "p_baseline"]
_ROWS_AT_ONCE = 2**17
# The peak memory of fitting one layer, for each value of its states.
BYTES_PER_VALUE = 70
MAX_VALUES = 2**28
MAX_PERMUTED_LABELS = 10**8
# With no limit on the rows, the default number of permutations is the most of these that keeps the
# labels of all labelings within `USUAL_PERMUTED_LABELS`.
PERMUTATIONS = (199, 99, 39, 19)
USUAL_PERMUTED_LABELS = 2 * 10**7
# Fewer layers are fitted at once on this machine if they would take more than this.
MEMORY_BUDGET = 4 * 2**30


@dataclass(frozen=True, eq=False)
class ColumnProbe:
    """A probe that predicts `column` from an experiment's states, ready to be fitted.

    It holds the options, the layers, and the labelled rows with their folds (`design`), but no
    states or weights. `test` is a second experiment to score the probe on, or None.
    """

    folder: ExperimentFolder
    column: str
    test: ExperimentFolder | None
    options: ProbeOptions
    method: str | UserEstimator
    layers: list[int]
    design: Design
    samples_by_experiment: list[Samples]
    """The training rows, and then any test rows."""
    notes: list[str]
    test_model: str | None
    """The model of the `test` experiment, if it is not that of the training experiment."""
    permutations: int
    is_streamed: bool
    """Whether the states are read in blocks, and not held in memory."""

    @staticmethod
    def training_rows(folder: ExperimentFolder, column: str, options: ProbeOptions) -> LabelledRows:
        """Select the labelled runs or tokens that the probe is trained on."""
        readout = options.readout
        if options.method == ATTENTION:
            if readout is not None:
                raise UsageError(
                    "The attention probe pools each run's tokens itself, so leave out `--readout`. "
                    "Choose the tokens with `--over`."
                )
            readout = "max"  # That needs every token to be stored, and reads the same ones.
        return _rows(View.of(folder, options.site, options.where), column, readout, options)

    @classmethod
    def of(
        cls,
        folder: ExperimentFolder,
        column: str,
        train: LabelledRows,
        test: ExperimentFolder | None,
        options: ProbeOptions,
    ) -> Self:
        """Check the options, and choose the rows, folds and layers. No states are read.

        `train` is the result of `training_rows` for `folder`. `test` is a second experiment to
        score the probe on, or None.
        """
        if column in (baselines := options.names("baseline")):
            raise UsageError(f"{column!r} cannot be its own baseline. Choose another `--baseline`.")
        train = with_baseline_columns(train, baselines)
        site, readout, notes, found = train.view.site, train.readout, train.notes, [train]
        test_model = None
        if test is not None:
            if not options.allow_other_model:
                remedy = (
                    "To test on a related model, such as a fine-tune, use `--allow-other-model`."
                )
                require_same_model(folder, test, remedy)
            elif difference := model_difference(folder, test):
                test_model = test.manifest.model
                notes.append(f"The probe is tested on another model, {test_model}: {difference}.")
            view = View.of(test, site, options.test_where)
            tested = _rows(view, options.test_column or column, readout, options, is_test=True)
            found.append(with_baseline_columns(tested, baselines))
            notes += [f"In {test.name}: {note}" for note in found[-1].notes]
        elif options.test_column or options.test_where or options.allow_other_model:
            raise UsageError(
                "`--test-column`, `--test-where` and `--allow-other-model` need `--test`, the "
                "experiment to test on."
            )
        captures = [rows.capture for rows in found]
        if captures[0].width != captures[-1].width:
            raise SettingsMismatchError(
                f"The two experiments have {captures[0].width:,} and {captures[-1].width:,} units "
                f"at {site}, so a probe of one cannot read the other. Fit a probe on each, or "
                "compare their layers with `fcdb compare`."
            )
        layers = _chosen_layers([rows.view.folder for rows in found], site, options.layers)
        sizes, width = [len(rows.frame) for rows in found], captures[0].width
        permutations = _n_permutations(sum(sizes), options, notes)
        # Streaming holds matrices of units by units, which save nothing unless rows outnumber them.
        is_streamed = options.method in (None, *LINEAR_METHODS) and max(sizes) > MAX_ROWS
        is_streamed &= sum(sizes) > min(2 * width, MAX_VALUES // width)
        if not is_streamed:
            _require_fits_in_memory(sum(sizes), width, "rows")

        task, method = _task_and_method(column, train.frame["label"], options)
        by_text = len({rows.view.folder.manifest.settings.tokenizer for rows in found}) > 1
        frames = [with_text_features(r.view.folder, r.frame, readout, by_text) for r in found]
        design = Design.of(
            frames[0],
            None if test is None else frames[1],
            task,
            of_tokens=readout == EVERY_TOKEN,
            seed=options.seed,
        )
        samples_by_experiment = [
            Samples.of(side, rows)
            for side, (_, rows) in zip(found, design.rows.groupby("is_test"), strict=True)
        ]
        if method == ATTENTION:
            n_tokens = sum(len(at) for s in samples_by_experiment for at in s.pooled_positions)
            _require_fits_in_memory(n_tokens, width, "tokens")
        notes += design.notes
        if not isinstance(method, str) and permutations:
            n_fits = N_FOLDS * (1 + permutations * len(design.permutation_kinds)) + 1
            notes.append(
                f"It is fitted {n_fits:,} times at each layer. Fewer permutations are quicker."
            )
        return cls(
            folder,
            column,
            test,
            options,
            method,
            layers,
            design,
            samples_by_experiment,
            notes,
            test_model,
            permutations,
            is_streamed,
        )

    @property
    def estimator(self) -> UserEstimator | None:
        """The user's own estimator, if the method is one."""
        return None if isinstance(self.method, str) else self.method

    @cached_property
    def identity(self) -> dict[str, Any]:
        """The values of the columns that identify this probe in its result tables."""
        first = self.samples_by_experiment[0]
        return {
            "probe": self.options.name or self.column,
            "target": self.column,
            "task": self.design.target.task,
            "method": self.estimator.name if self.estimator else self.method,
            "site": first.capture.site,
            "readout": ATTENTION if self.method == ATTENTION else first.readout,
        }

    @property
    def description(self) -> str:
        """A sentence for the user that gives the probe's method, target and size."""
        design = self.design
        trained, classes = design.labels[~design.is_test], design.target.classes
        what = "a quantity"
        if classes:
            counts = np.bincount(trained)
            what = f"{len(classes)} classes of {counts.min():,} to {counts.max():,} rows"
        return (
            f"{self.identity['method']} probe of {self.column!r} ({what}), on {len(trained):,} "
            f"rows in {design.groups[~design.is_test].max() + 1:,} groups."
        )

    @property
    def direction_key(self) -> str:
        """The key under which this probe's weights are stored in the table `directions`."""
        return directions_key(self.identity["probe"], self.identity["site"])

    @property
    def score_key(self) -> str:
        """The key of this probe's rows in the tables `column_probes` and `probe_predictions`.

        Saving replaces only the rows with this key, so other variants of the probe are kept.
        """
        variant = [self.identity[name] for name in ("probe", "site", "method", "readout")]
        over = [self.options.over] if self.options.over else []
        return json.dumps([*variant, self.test and self.test.name, *over])

    @property
    def _labelled(self) -> pd.DataFrame:
        return self.design.rows[["query_id", "run", "position", "label"]].assign(
            fold=self.design.folds
        )

    @cached_property
    def fit_parameters(self) -> dict[str, Any]:
        """The parameters that determine the probe's weights."""
        design = self.design
        shape: dict[str, Any] = {"layers": self.layers, "classes": list(design.target.classes)}
        rows = {"rows": _digest(self._labelled[~design.is_test]), "over": self.options.over}
        if user := self.estimator:
            shape |= {"estimator": user.parameters, "estimator_code": user.code}
        return self.identity | shape | rows

    @property
    def score_parameters(self) -> dict[str, Any]:
        """The parameters that determine the probe's scores and p-values."""
        options, test = self.options, self.test
        return self.fit_parameters | {
            "rows": _digest(self._labelled.assign(group=self.design.groups)),
            "seed": options.seed,
            "permutations": self.permutations,
            "baseline": options.names("baseline") or None,
            "where": options.where,
            "groups": options.names("groups"),
            "trained_on": test and [test.name, test.data_version()],
        }

    def fit(self, reporter: Reporter, append: Callable[[str, pd.DataFrame], None]) -> None:
        """Fit every layer, and call `append` with the name of each result table and its rows."""
        design, scored = self.design, self.design.scored
        variant = {
            "test_experiment": self.test and self.test.name,
            "pooled_over": self.options.over,
        }
        results, directions, baselines = [], [], all_baselines(design)
        comparison = (
            BaselineComparison(baselines, design) if self.options.names("baseline") else None
        )
        for layer, result in zip(self.layers, self._each_layer(reporter), strict=True):
            keys = self.identity | {"layer": layer}
            rows = prediction_rows(result, design)
            for start in range(0, len(rows), _ROWS_AT_ONCE):
                some = rows[start : start + _ROWS_AT_ONCE]
                append("probe_predictions", some.assign(**keys, **variant))
            directions.append(direction_rows(result, design.target.classes).assign(**keys))
            if comparison:
                differences = comparison.rows(result.predicted, result.scores)
                append("probe_baselines", differences.assign(**keys, **variant))
            results.append(result._replace(scores=np.empty(0)))  # They can be large.
        baseline = best_baseline(baselines)
        figures = summarise(results, baseline, design).assign(
            **self.identity,
            test_experiment=self.test and self.test.name,
            test_model=self.test_model,
            layer=self.layers,
            depth=self.folder.manifest.depths(self.layers),
            metric=design.target.metric,
            baseline_kind=baseline.name,
            n=np.count_nonzero(scored),
            n_groups=len(np.unique(design.groups[scored])),
        )
        append("column_probes", self._with_options(figures))
        append("directions", self._with_options(pd.concat(directions)))

    def _with_options(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Add columns that record the probe's options."""
        options = self.options
        return rows.assign(
            estimator=self.estimator and self.estimator.parameters,
            condition=options.where,
            pooled_over=options.over,
            groups=[options.names("groups")] * len(rows),
            max_rows=options.max_rows,
            seed=options.seed,
            permutations=self.permutations,
        )

    def _each_layer(self, reporter: Reporter) -> Iterator[LayerResult]:
        """Yield each layer's result, in order.

        Without a cluster, only as many layers are fitted at once as the fixed `MEMORY_BUDGET`
        allows.
        """
        labelings = self.design.labelings(self.permutations, self.options.seed)
        samples, without_texts = (
            self.samples_by_experiment,
            replace(self.design, rows=pd.DataFrame()),
        )
        at_layer = _streamed_at_layer if self.is_streamed else _at_layer
        tasks = [
            partial(at_layer, samples, layer, without_texts, labelings, self.method)
            for layer in self.layers
        ]
        n_rows, width = labelings.shape[1], samples[0].capture.width
        task_bytes = BYTES_PER_VALUE * n_rows * width
        if self.method == ATTENTION:  # It holds four copies in float32.
            task_bytes = 16 * width * sum(len(at) for s in samples for at in s.pooled_positions)
        elif self.is_streamed:
            task_bytes = BYTES_PER_VALUE * (
                width**2 + n_rows * max(len(self.design.target.classes), 1)
            )
            task_bytes += labelings.nbytes
        at_once = len(tasks) if self.options.scheduler else max(MEMORY_BUDGET // task_bytes, 1)
        with (
            workers(self.options.scheduler) as pool,
            reporter.progress(f"{self.folder.name}: probe", len(tasks)) as advance,
        ):
            for start in range(0, len(tasks), at_once):
                for results in pool.waves(tasks[start : start + at_once]):
                    yield from results
                    advance(len(results))

    def dataset(self, rows: pd.DataFrame, differences: pd.DataFrame | None) -> xr.Dataset:
        """Return the rows of `column_probes`, and any of `probe_baselines`, as a Dataset."""
        target, first = self.design.target, rows.iloc[0]
        names = [*_FIGURES]
        if target.classes:
            names += ["accuracy", "auroc"] if target.task == "binary" else ["accuracy"]
        if self.test:
            names.append("train_score")
        variables = {
            name: ("layer", rows[name].to_numpy(copy=True)) for name in (*names, "converged")
        }
        attrs = self.identity | {name: first[name] for name in ("metric", "baseline_kind")}
        attrs |= {name: int(first[name]) for name in ("n", "n_groups")}
        attrs |= {"classes": list(target.classes), "notes": self.notes}
        if self.test:
            attrs["test_experiment"] = self.test.name
        if self.test_model:
            attrs["test_model"] = self.test_model
        coords = {"layer": self.layers, "depth": ("layer", rows["depth"].to_numpy())}
        result = xr.Dataset(variables, coords, attrs)
        if differences is None:
            return result
        result = result.assign_coords(against=differences["against"].unique().tolist())
        for name in differences.filter(regex="^baseline_|difference"):
            if target.task == "binary" or "auroc" not in name:
                values = differences[name].to_numpy(copy=True).reshape(len(self.layers), -1)
                is_own = name.startswith("baseline_")
                result[name] = ("against", values[0]) if is_own else (("layer", "against"), values)
        return result


def _rows(
    view: View, column: str, readout: str | None, options: ProbeOptions, *, is_test: bool = False
) -> LabelledRows:
    return labelled_rows(
        view,
        column,
        readout=readout,
        over=options.over,
        runs=options.names("run"),
        groups=options.names("groups"),
        is_test=is_test,
        max_rows=options.max_rows,
        seed=options.seed,
    )


def _task_and_method(
    column: str, labels: pd.Series, options: ProbeOptions
) -> tuple[Task, str | UserEstimator]:
    """Choose the task and the method, or raise `UsageError` if they do not go together."""
    method = options.method
    if method is not None and not isinstance(method, str):
        user = UserEstimator.of(method, options.seed)
        is_text = not pd.api.types.is_numeric_dtype(labels)
        task = options.task or (None if is_text else user.task) or infer_task(labels)
        if user.task not in (None, task):
            raise UsageError(
                f"{user.name} is for {user.task}, but {column!r} is taken for {task}. Choose "
                "another estimator or `--task`."
            )
        return task, user
    task = options.task or infer_task(labels)
    if task == "regression" and method in ("logistic", "mass_mean"):
        raise UsageError(
            f"The {method} probe needs classes, but {column!r} is taken for a quantity. Use "
            "`--method ridge`, or `--task classification`."
        )
    return task, method or ("ridge" if task == "regression" else "logistic")


def _at_layer(
    samples_by_experiment: list[Samples],
    layer: int,
    design: Design,
    labelings: Array,
    method: str | UserEstimator,
) -> LayerResult:
    """Read one layer's states for the training and test rows, and cross-validate the probe.

    `labelings` (labeling, row) holds the true labels and then their permutations. `method` names
    the estimator, such as "logistic".
    """
    features: Any
    if method == ATTENTION:
        lengths = [len(at) for samples in samples_by_experiment for at in samples.pooled_positions]
        states = np.concatenate([samples.tokens(layer) for samples in samples_by_experiment])
        features = RunTokens(states, np.array(lengths))
    else:
        features = np.concatenate([samples.states(layer) for samples in samples_by_experiment])
    return evaluate(features, design, labelings, method)


def _streamed_at_layer(
    samples_by_experiment: list[Samples], layer: int, design: Design, labelings: Array, method: Any
) -> LayerResult:
    """Do as `_at_layer` does for a linear method, but hold only a block of states at a time."""

    def blocks() -> Iterator[tuple[Array, Array]]:
        n_before = 0
        for samples in samples_by_experiment:
            for rows, states in samples.blocks(layer, BLOCK_ROWS):
                yield n_before + rows, states
            n_before += len(samples)

    return evaluate_streamed(blocks, design, labelings, method)


def _chosen_layers(folders: list[ExperimentFolder], site: str, asked: Layers | None) -> list[int]:
    """Return the layers in `asked` (all, if None) that every experiment stores at `site`."""
    each = [stored_layers(folder.manifest, asked, [site])[site] for folder in folders]
    if not (shared := sorted(set(each[0]).intersection(*each))):
        have = " and ".join(map(describe_layers, each))
        raise NotStoredError(
            f"The two experiments share no layer: they have {have}. Add one with `extend`."
        )
    return shared


def _n_permutations(n_rows: int, options: ProbeOptions, notes: list[str]) -> int:
    """Return the number of permutations, or raise if their labels would take too much memory."""
    count = options.permutations
    if count is None and options.max_rows is None:
        count = PERMUTATIONS[-1] if (1 + PERMUTATIONS[-1]) * n_rows <= MAX_PERMUTED_LABELS else 0
        count = next((n for n in PERMUTATIONS if (1 + n) * n_rows <= USUAL_PERMUTED_LABELS), count)
        if count < PERMUTATIONS[0]:
            notes.append(f"With so many rows, the default number of permutations is {count}.")
    count = PERMUTATIONS[0] if count is None else count
    if count and (1 + count) * n_rows > MAX_PERMUTED_LABELS:
        raise NotApplicableError(
            f"A probe with {count:,} permutations can hold {MAX_PERMUTED_LABELS // (1 + count):,} "
            f"rows in memory, not {n_rows:,}. Lower `--permutations` or `--max-rows`."
        )
    return count


def _require_fits_in_memory(count: int, width: int, noun: str) -> None:
    """Raise `NotApplicableError` if `count` states exceed a fixed cap, whatever the machine has."""
    if count > (most := MAX_VALUES // width):
        raise NotApplicableError(
            f"This probe of {width:,} units can hold {most:,} {noun} in memory, not {count:,}. "
            f"Lower `--max-rows`. The methods {', '.join(LINEAR_METHODS)} can read more than "
            f"{MAX_ROWS:,} rows in blocks."
        )


def _digest(rows: pd.DataFrame) -> str:
    hashed = hashlib.sha256()
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        some = rows[start : start + _ROWS_AT_ONCE]
        hashed.update(some.to_csv(index=False, header=not start).encode())
    return hashed.hexdigest()[:16]
