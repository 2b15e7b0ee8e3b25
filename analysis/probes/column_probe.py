"""A probe on any column: from its options to the rows of `column_probes` and `directions`."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from fcdb.analysis.jobs.scheduling import workers
from fcdb.analysis.probes.design import Design
from fcdb.analysis.probes.evaluation import LayerResult, best_baseline, evaluate, summarise
from fcdb.analysis.probes.label_rows import EVERY_TOKEN, labelled_rows
from fcdb.analysis.probes.named_directions import DIRECTIONS, directions_key
from fcdb.analysis.probes.samples import Samples, capture_for, described
from fcdb.analysis.probes.targets import infer_task
from fcdb.analysis.statistics import Array
from fcdb.errors import NotApplicableError, UsageError
from fcdb.probe_options import ProbeOptions
from fcdb.store.captures import Layers
from fcdb.store.catalog import refresh_catalog
from fcdb.store.folder import ExperimentFolder
from fcdb.store.layer_choice import stored_layers
from fcdb.store.manifest import describe_layers, not_stored
from fcdb.store.result_parts import has_part, provenance_now, read_part, writing_part
from fcdb.store.results import Provenance, table_version
from fcdb.store.same_model import require_same_model
from fcdb.store.tables import schema
from fcdb.terminal import Reporter

COLUMN_PROBES = schema("""
    probe:text target:text task:text method:text site:text readout:text test_experiment:text
    layer:int depth metric:text score low high chance baseline baseline_kind:text p p_baseline
    accuracy auroc train_score n:int n_groups:int converged:bool
""")
_FIGURES = ["score", "low", "high", "baseline", "chance", "p", "p_baseline"]
# One layer's rows are fitted in memory, which takes up to this much for each of their values.
BYTES_PER_VALUE = 70
MAX_VALUES = 2**28
MAX_PERMUTED_LABELS = 10**8
# Fewer layers are fitted at once on this machine if they would take more than this.
MEMORY_BUDGET = 4 * 2**30


def probe_column(
    folder: ExperimentFolder,
    column: str,
    test: ExperimentFolder | None,
    options: ProbeOptions,
    reporter: Reporter,
) -> xr.Dataset:
    """Return a probe's figures by layer. They are read from the store if they are current."""
    probe = ColumnProbe.of(folder, column, test, options)
    for line in (probe.description, *probe.notes):
        reporter.say(f"{folder.name}: {line}")
    if probe.is_stored():
        rows = read_part(folder, "column_probes", probe.keys["column_probes"]).to_pandas()
    elif options.save:
        with folder.lock():
            probe.write(frames := probe.fit(reporter))
            refresh_catalog(folder.root)
        rows = frames["column_probes"]
    else:
        rows = probe.fit(reporter)["column_probes"]
    if not rows["converged"].all():
        reporter.say(f"{folder.name}: Some fits did not converge. `converged` says where.")
    return probe.dataset(rows)


@dataclass(frozen=True, eq=False)
class ColumnProbe:
    folder: ExperimentFolder
    column: str
    test: ExperimentFolder | None
    options: ProbeOptions
    method: str
    layers: list[int]
    design: Design
    sides: list[Samples]
    """The training rows, and then any test rows."""
    notes: list[str]
    provenance: Provenance

    @classmethod
    def of(
        cls,
        folder: ExperimentFolder,
        column: str,
        test: ExperimentFolder | None,
        options: ProbeOptions,
    ) -> Self:
        """Choose and check the rows and layers. No state is read."""
        record, site = provenance_now(folder, {}), options.site or folder.manifest.settings.sites[0]
        read = partial(
            labelled_rows,
            groups=options.names("groups"),
            max_rows=options.max_rows,
            seed=options.seed,
        )
        runs = options.names("run")
        train = read(folder, column, readout=options.readout, runs=runs, where=options.where)
        readout, notes, found = train.readout, train.notes, [(folder, train.frame)]
        record = replace(record, inputs={t: table_version(folder, t) for t in train.tables})
        if test is not None:
            require_same_model(folder, test)
            # The key by which any result goes stale with another experiment.
            record.parameters["trained_on"] = [test.name, test.data_version()]
            tested = read(
                test,
                options.test_column or column,
                readout=readout,
                runs=runs,
                where=options.test_where,
                is_test=True,
            )
            found.append((test, tested.frame))
            notes += [f"In {test.name}: {note}" for note in tested.notes]
        elif options.test_column or options.test_where:
            raise UsageError("test_column and test_where need `test`, the experiment to test on.")
        captures = [capture_for(side, site, readout) for side, _ in found]
        layers = _chosen_layers([side for side, _ in found], site, options.layers)
        _require_room(sum(len(rows) for _, rows in found), captures[0].width, options)

        task = options.task or infer_task(train.frame["label"])
        method = options.method or ("ridge" if task == "regression" else "logistic")
        if task == "regression" and method != "ridge":
            raise UsageError(
                f"The {method} probe needs classes, but {column!r} is taken for a quantity. Use "
                "the method ridge, or set the task to classification."
            )
        frames = [described(side, rows, readout) for side, rows in found]
        design = Design.of(
            frames[0],
            None if test is None else frames[1],
            task,
            of_tokens=readout == EVERY_TOKEN,
            seed=options.seed,
        )
        sides = [
            Samples.of(side, rows, site, readout)
            for (side, _), (_, rows) in zip(found, design.rows.groupby("is_test"), strict=True)
        ]
        notes += design.notes
        return cls(folder, column, test, options, method, layers, design, sides, notes, record)

    @cached_property
    def identity(self) -> dict[str, Any]:
        """The columns that say which probe a row belongs to."""
        return {
            "probe": self.options.name or self.column,
            "target": self.column,
            "task": self.design.target.task,
            "method": self.method,
            "site": self.sides[0].capture.site,
            "readout": self.sides[0].readout,
        }

    @property
    def description(self) -> str:
        design = self.design
        trained, classes = design.labels[~design.is_test], design.target.classes
        what = "a quantity"
        if classes:
            counts = np.bincount(trained)
            what = f"{len(classes)} classes of {counts.min():,} to {counts.max():,} rows"
        return (
            f"{self.method} probe of {self.column!r} ({what}), on {len(trained):,} rows in "
            f"{design.groups[~design.is_test].max() + 1:,} groups."
        )

    @cached_property
    def keys(self) -> dict[str, str]:
        """The probe's part of each table."""
        name, site = self.identity["probe"], self.identity["site"]
        variant = [name, site, self.method, self.identity["readout"], self.test and self.test.name]
        return {"column_probes": json.dumps(variant), "directions": directions_key(name, site)}

    @cached_property
    def _records(self) -> dict[str, Provenance]:
        design, options, made = self.design, self.options, self.provenance
        rows = design.rows[["query_id", "run", "position", "label"]].assign(fold=design.folds)
        shared = self.identity | {"layers": self.layers, "classes": list(design.target.classes)}
        of_fit = {"rows": _digest(rows[~design.is_test])}
        of_fit["method_version"] = made.parameters["method_version"]
        of_scores = {"rows": _digest(rows.assign(group=design.groups)), "seed": options.seed}
        of_scores |= {"permutations": options.permutations, "where": options.where}
        of_scores |= {"groups": options.names("groups")} | made.parameters
        return {
            "column_probes": replace(made, parameters=shared | of_scores, notes=self.notes),
            "directions": replace(made, parameters=shared | of_fit),
        }

    def is_stored(self) -> bool:
        return all(has_part(self.folder, t, key, self._records[t]) for t, key in self.keys.items())

    def fit(self, reporter: Reporter) -> dict[str, pd.DataFrame]:
        """Return the rows of both tables."""
        design, scored = self.design, self.design.scored
        results = list(self._each_layer(reporter))
        baseline = best_baseline(design)
        figures = summarise(results, baseline, design).assign(
            **self.identity,
            test_experiment=self.test and self.test.name,
            layer=self.layers,
            depth=np.array(self.layers) / self.folder.manifest.shape.n_layers,
            metric=design.target.metric,
            baseline_kind=baseline.name,
            n=np.count_nonzero(scored),
            n_groups=len(np.unique(design.groups[scored])),
        )
        directions = []
        for layer, result in zip(self.layers, results, strict=True):
            [weights], [intercepts], _ = result.probe
            if len(weights) == 2:
                weights, intercepts = weights - weights[::-1], intercepts - intercepts[::-1]
            cells = {"weights": list(weights.astype(np.float32)), "intercept": intercepts}
            cells["class"] = design.target.classes or None
            directions.append(pd.DataFrame(cells).assign(**self.identity, layer=layer))
        return {"column_probes": figures, "directions": pd.concat(directions)}

    def _each_layer(self, reporter: Reporter) -> Iterator[LayerResult]:
        labelings = self.design.labelings(self.options.permutations, self.options.seed)
        light = replace(self.design, rows=self.design.rows[[]])  # A task needs no texts.
        tasks = [
            partial(_at_layer, self.sides, layer, light, labelings, self.method)
            for layer in self.layers
        ]
        task_bytes = BYTES_PER_VALUE * labelings.shape[1] * self.sides[0].capture.width
        at_once = len(tasks) if self.options.scheduler else max(MEMORY_BUDGET // task_bytes, 1)
        with (
            workers(self.options.scheduler) as pool,
            reporter.progress(f"{self.folder.name}: probe", len(tasks)) as advance,
        ):
            for start in range(0, len(tasks), at_once):
                for results in pool.waves(tasks[start : start + at_once]):
                    yield from results
                    advance(len(results))

    def write(self, frames: dict[str, pd.DataFrame]) -> None:
        for table, columns in (("directions", DIRECTIONS), ("column_probes", COLUMN_PROBES)):
            key, record = self.keys[table], self._records[table]
            with writing_part(self.folder, table, key, columns, record) as append:
                append(frames[table])

    def dataset(self, rows: pd.DataFrame) -> xr.Dataset:
        """Return the rows of `column_probes` as a Dataset by layer."""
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
        coords = {"layer": self.layers, "depth": ("layer", rows["depth"].to_numpy())}
        return xr.Dataset(variables, coords, attrs)


def _at_layer(
    sides: list[Samples], layer: int, design: Design, labelings: Array, method: str
) -> LayerResult:
    features = np.concatenate([samples.states(layer) for samples in sides])
    return evaluate(features, design, labelings, method)


def _chosen_layers(folders: list[ExperimentFolder], site: str, asked: Layers | None) -> list[int]:
    """Return those of the layers that were asked for which every experiment has."""
    each = [stored_layers(folder.manifest, asked, [site])[site] for folder in folders]
    if not (shared := sorted(set(each[0]).intersection(*each))):
        have = " and ".join(map(describe_layers, each))
        raise not_stored(f"The two experiments share no layer: they have {have}", "--layers")
    return shared


def _require_room(n_rows: int, width: int, options: ProbeOptions) -> None:
    most = min(MAX_VALUES // width, MAX_PERMUTED_LABELS // (1 + options.permutations))
    if n_rows > most:
        raise NotApplicableError(
            f"A probe of {width:,} units with {options.permutations:,} permutations can hold "
            f"{most:,} rows in memory, not {n_rows:,}. Lower max_rows."
        )


def _digest(rows: pd.DataFrame) -> str:
    return hashlib.sha256(rows.to_csv(index=False).encode()).hexdigest()[:16]
