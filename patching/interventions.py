"""Running `intervene`: which interventions are due, their table, and their mean effects."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from fcdb.analysis.directions import find_direction, given_array, is_named_direction
from fcdb.analysis.statistics import percentile_interval, resampled_means
from fcdb.errors import NotFoundError, UsageError
from fcdb.model.edits import Edit, layer_of, single_layer_edits
from fcdb.patching.options import InterveneOptions
from fcdb.patching.tables import INTERVENTIONS
from fcdb.store.checked_json import digest
from fcdb.store.folder import ExperimentFolder
from fcdb.store.layout import ranges
from fcdb.store.materialize import Output, Part, check_replacement, due_parts, materialize, writing
from fcdb.store.results import inputs_read
from fcdb.store.selection import TokenRanges
from fcdb.store.view import View
from fcdb.terminal import Reporter


def intervene(
    view: View,
    named: Mapping[str | None, Sequence[Edit]],
    options: InterveneOptions,
    reporter: Reporter,
) -> pd.DataFrame:
    """Run the interventions that are not stored, and return the mean effects of all of them.

    `named` has each one's edits by its name, or by None for a name that is made from them.
    """
    folder = view.folder
    view.require_runs()
    if view.query_ids == [] or not folder.committed():
        raise NotFoundError("No stored query is selected. Check `--where`, or finish the ingest.")
    # The stored rows do not depend on which of them are averaged.
    counted = replace(view, folder=folder.with_new_log()).over(options.over)
    edits_of, parts = dict[str, list[Edit]](), dict[str, Part]()
    for given_name, given in named.items():
        edits = [_with_vector(folder, e) for e in single_layer_edits(given, folder.manifest.shape)]
        parameters = {
            "edits": list(map(str, edits)),
            "control_seed": options.seed if options.control else None,
            "queries": view.fingerprint,
            "runs": view.runs,
        }
        name = given_name or f"{edits[0].action}-{edits[0].site}-{digest(parameters)[:8]}"
        edits_of[name] = edits
        parts[name] = Part(INTERVENTIONS, name, parameters, given=["edits"])
    tokens_of = {
        e.where: view.over(e.where) for edits in edits_of.values() for e in edits if e.where
    }
    parts = {name: replace(part, inputs=inputs_read(folder)) for name, part in parts.items()}

    def find_due() -> list[str]:
        return [name for name, part in parts.items() if due_parts(folder, [part])]

    def compute(names: Sequence[str]) -> dict[str, tuple[pd.DataFrame, list[str]]]:
        from fcdb.patching.intervention_runs import run_interventions

        due = {name: edits_of[name] for name in names}
        return run_interventions(view, due, tokens_of, options, reporter)

    def write(name: str, output: Output) -> None:
        rows, notes = computed.pop(name) if name in computed else compute([name])[name]
        output.append(INTERVENTIONS, rows)
        output.notes[INTERVENTIONS.name] = notes

    effects = []
    with writing(folder, find_due) if options.save else nullcontext(find_due()) as due:
        if options.save and not options.replace:  # Before any of them has been computed.
            check_replacement(folder, [parts[name] for name in due])
        computed = compute(due) if due else _nothing_to_compute(folder, options, reporter)
        for name, part in parts.items():
            result = materialize(
                folder, [part], partial(write, name), replace=True, save=options.save
            )
            rows = result.read(INTERVENTIONS).to_pandas()
            effects.append(mean_effects(rows, counted).assign(intervention=name))
    summary = pd.concat(effects, ignore_index=True)
    return summary[["intervention", *summary.columns[:-1]]]


def _nothing_to_compute(
    folder: ExperimentFolder, options: InterveneOptions, reporter: Reporter
) -> dict[str, tuple[pd.DataFrame, list[str]]]:
    if options.model is not None:
        from fcdb.patching.session import require_same_model

        require_same_model(folder, options)
    reporter.say("These interventions are stored already.")
    return {}


def _with_vector(folder: ExperimentFolder, edit: Edit) -> Edit:
    if is_named_direction(edit.value):
        return replace(edit, value=find_direction(folder, edit.value, edit.site, layer_of(edit)))
    return edit if edit.value is None else replace(edit, value=given_array(edit.value))


def mean_effects(rows: pd.DataFrame, counted: TokenRanges | None) -> pd.DataFrame:
    """Summarise one intervention's rows, over all tokens or over those that are `counted`.

    The means are over tokens, and their intervals come from resampling whole queries.
    """
    if counted is not None:
        firsts = np.flatnonzero(rows["position"] == 0)
        runs, starts, stops = counted.of_runs(rows.iloc[firsts])
        rows = rows.iloc[ranges(firsts[runs] + starts, stops - starts)]
    if (rows := rows[rows["position"] > 0]).empty:
        raise UsageError(
            "No predicted token is left to average. Check `--over`. Position 0 is never predicted."
        )
    groups, ids = pd.factorize(rows["query_id"])
    summaries = []
    for measure, unedited in (("logprob", rows["unedited_logprob"]), ("kl", 0)):
        effect, random = (rows[column] - unedited for column in (measure, f"random_{measure}"))
        changes = {"effect": effect, "random": random, "difference": effect - random}
        values = np.stack(list(changes.values()), 1).astype(np.float64)
        n_queries = np.where(np.isnan(values[0]), 0, len(ids))
        bounds = percentile_interval(resampled_means(values, groups), n_queries)
        figures = {"measure": measure, "mean": rows[measure].astype(np.float64).mean()}
        for name, mean, (low, high) in zip(changes, values.mean(0), bounds.T, strict=True):
            figures |= {name: mean, f"{name}_low": low, f"{name}_high": high}
        summaries.append(figures | {"n": len(ids), "n_tokens": len(rows)})
    return pd.DataFrame(summaries)
