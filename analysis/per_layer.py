"""The jobs that fit probes. A task reads one layer of every query."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import xarray as xr

from fcdb.analysis.cross_domain import transfer, transfer_domains, transfer_folds
from fcdb.analysis.folds import (
    HELD_ASIDE,
    PAIR,
    SCHEMES,
    has_one_run,
    headline_scheme,
    make_folds,
    probed_runs,
)
from fcdb.analysis.job import Context, Frames
from fcdb.analysis.label_swaps import label_swap_accuracy, null_band
from fcdb.analysis.probes import bag_of_words, probe
from fcdb.analysis.statistics import Array
from fcdb.analysis.tables import to_rows
from fcdb.store.selection import Selection

Measure = Callable[[xr.DataArray], xr.Dataset]
# Fitting holds Python's lock for much of its time. On fewer states than this, threads still win.
VALUES_WORTH_PROCESSES = 2_000_000


def probes_job(context: Context, _: Sequence[str]) -> Iterator[Frames]:
    schemes = {}
    for scheme in SCHEMES:
        with context.if_applicable("probes", f"The {scheme} probe"):
            schemes[scheme] = make_folds(context.labels, scheme=scheme)
    headline, reason = headline_scheme(context.labels)
    if headline == "by_query" and headline in schemes and not has_one_run(context.labels):
        context.note("probes", f"The headline probe is by_query, because {reason}.")
    if not schemes:
        return
    measures = {scheme: partial(_probe_and_swaps, folds=folds) for scheme, folds in schemes.items()}
    swaps: dict[str, list[xr.DataArray]] = {scheme: [] for scheme in schemes}
    converged = []
    for results in _each_layer(context, "probes", measures):
        for scheme, result in results.items():
            swaps[scheme].append(result["swaps"])
            converged.append(result["converged"].values)
            yield _named(_probe_frames(result, schemes[scheme]), scheme, headline)
    texts = _probed_texts(context)
    for scheme, folds in schemes.items():
        band = null_band(xr.concat(swaps[scheme], "layer"))
        frames = {
            "probe_null": to_rows(band, ["readout", "layer"]),
            "probe_baseline": to_rows(bag_of_words(texts, folds=folds), ["fold"]),
        }
        yield _named(frames, scheme, headline)
    _note_unconverged(context, "probes", converged)


def transfer_job(context: Context, _: Sequence[str]) -> Iterator[Frames]:
    with context.if_applicable("transfer", "Transfer"):
        folds = transfer_folds(context.labels)
        _, left_out = transfer_domains(context.labels, folds)
        if folds["scheme"] != headline_scheme(context.labels).scheme:
            context.note(
                "transfer",
                "Transfer uses by_query folds, because answer tokens link all of some domain's "
                "queries. Within a domain, a probe can therefore learn the words.",
            )
        if left_out:
            listed = ", ".join(left_out)
            context.note("transfer", f"Transfer leaves out domains too small to split: {listed}.")
        converged = []
        for results in _each_layer(context, "transfer", {"": partial(transfer, folds=folds)}):
            result, paired = results[""], ["auroc", "pooled_auroc", "n_test", "converged"]
            converged.append(result["converged"].values)
            dims = ["readout", "layer", "train_domain", "test_domain", "fold"]
            yield {
                # A domain need not have a query in every fold.
                "transfer": to_rows(result[paired], dims).dropna(subset="auroc"),
                "transfer_gap": to_rows(result.drop_dims(dims[2:]), dims[:2]),
            }
        _note_unconverged(context, "transfer", converged)


def _probed_texts(context: Context) -> xr.DataArray:
    folder = context.selection.folder
    columns = {"pairs": PAIR, "statements": ["statement"], "generated": ["response"]}
    texts = folder.queries(["query_id", *columns[folder.manifest.settings.kind]]).set_index(
        "query_id"
    )
    coords = {"query": texts.index.to_numpy(object), "run": probed_runs(context.labels)}
    return xr.DataArray(texts.to_numpy(object), coords, ("query", "run"))


def _each_layer(
    context: Context, label: str, measures: Mapping[str, Measure]
) -> Iterator[dict[str, xr.Dataset]]:
    forced = context.selection.with_runs(*probed_runs(context.labels))
    shape = forced.folder.manifest.shape
    tasks = [partial(_at_layer, forced, layer, measures) for layer in range(shape.n_layers + 1)]
    n_values = len(forced.runs) * shape.n_units * len(tasks)
    return context.run(label, tasks, in_processes=n_values >= VALUES_WORTH_PROCESSES)


def _at_layer(
    selection: Selection, layer: int, measures: Mapping[str, Measure]
) -> dict[str, xr.Dataset]:
    states = selection.load_states(layers=slice(layer, layer + 1))
    # With one-token answers, the two readouts are the same states.
    is_same = np.array_equal(*states.values)
    results = {}
    for name, measure in measures.items():
        at_answer = measure(states.sel(readout="answer"))
        at_end = at_answer if is_same else measure(states.sel(readout="end"))
        both = xr.concat([at_answer, at_end], "readout", data_vars="all")
        results[name] = both.assign_coords(readout=states["readout"].values)
    return results


def _probe_and_swaps(states: xr.DataArray, folds: xr.DataArray) -> xr.Dataset:
    return probe(states, folds=folds).assign(swaps=label_swap_accuracy(states, folds=folds))


def _probe_frames(result: xr.Dataset, folds: xr.DataArray) -> Frames:
    by_fold = ["readout", "layer", "fold"]
    figures = to_rows(result.drop_dims(["query", "run", "unit", "labeling"]), by_fold)
    directions = figures.copy()
    for name in ("weights", "mean_difference"):
        vectors = result[name].transpose(*by_fold, "unit").values.astype(np.float32)
        directions[name] = list(vectors.reshape(len(figures), -1))
    scored = result[["score"]].assign(fold=folds.reset_coords(drop=True))
    scores = to_rows(scored, ["query", "run", "readout", "layer"])
    for frame in (directions, scores):
        frame["fold"] = frame["fold"].where(frame["fold"] != HELD_ASIDE)
    held_out = figures[figures["fold"] != HELD_ASIDE]
    return {"probes": held_out, "probe_scores": scores, "probe_directions": directions}


def _named(frames: Frames, scheme: str, headline: str) -> Frames:
    return {
        name: f.assign(scheme=scheme, headline=scheme == headline) for name, f in frames.items()
    }


def _note_unconverged(context: Context, table: str, converged: list[Array]) -> None:
    if n_failed := sum(np.count_nonzero(~flags) for flags in converged):
        context.note(table, f"{n_failed:,} fits did not converge; see {table}.converged.")
