"""The jobs that fit the study's probes. Each task reads one layer of every query."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import xarray as xr

from fcdb.analysis.jobs import Context, Frames
from fcdb.analysis.probes.cross_validation import NO_FOLD
from fcdb.analysis.statistics import Array
from fcdb.store.folder import ExperimentFolder
from fcdb.store.labelled import Labelled
from fcdb.store.selection import Selection
from fcdb.studies.forced_completion.measures.baselines import (
    bag_of_words,
    first_token,
    keyword_overlap,
    lead_over_baselines,
)
from fcdb.studies.forced_completion.measures.labels import PAIR, has_one_run, probed_runs
from fcdb.studies.forced_completion.measures.probes import (
    SCHEMES,
    headline_scheme,
    make_folds,
    null_band,
    probe_with_swaps,
    swapped_labels,
)
from fcdb.studies.forced_completion.measures.transfer import (
    transfer,
    transfer_domains,
    transfer_folds,
)
from fcdb.studies.forced_completion.selection import require_every_state
from fcdb.studies.forced_completion.tables import READOUTS, to_rows

Measure = Callable[[xr.DataArray], xr.Dataset]
# Fitting mostly holds the GIL. With fewer values than this, threads are still faster than starting
# processes.
VALUES_WORTH_PROCESSES = 2_000_000


def probes_job(context: Context, _: Sequence[str]) -> Iterator[Frames]:
    """Fit the truth probes at every layer, and yield rows for `probes` and its related tables.

    They are fitted once for each scheme of cross-validation folds that the queries allow.
    """
    schemes = {}
    for scheme in SCHEMES:
        with context.if_applicable("probes", f"The {scheme} probe"):
            schemes[scheme] = make_folds(context.labels, scheme=scheme)
    headline, reason = headline_scheme(context.labels)
    if headline == "by_query" and headline in schemes and not has_one_run(context.labels):
        context.note("probes", f"The headline probe is by_query, because {reason}.")
    if not schemes:
        return
    measures = {
        scheme: partial(probe_with_swaps, folds=folds, swapped=swapped_labels(folds, folds))
        for scheme, folds in schemes.items()
    }
    by_layer: dict[str, list[xr.Dataset]] = {scheme: [] for scheme in schemes}
    converged = []
    for results in _each_layer(context, "probes", measures):
        for scheme, result in results.items():
            # The sign of a score is all that the baselines are compared on.
            by_layer[scheme].append(result[["swaps"]].assign(says_correct=result["score"] > 0))
            converged.append(result["converged"].values)
            yield _with_scheme(_probe_frames(result, schemes[scheme]), scheme, headline)
    for scheme, folds in schemes.items():
        outcomes = xr.concat(by_layer[scheme], "layer")
        yield _with_scheme(_null_frames(context.folder, outcomes, folds), scheme, headline)
    _note_unconverged(context, "probes", converged)


def transfer_job(context: Context, _: Sequence[str]) -> Iterator[Frames]:
    """Test each domain's probe on every domain, and yield the result rows for each layer.

    The rows are for the tables `transfer` and `transfer_gap`.
    """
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


def probed_texts(folder: ExperimentFolder, labels: xr.DataArray) -> xr.DataArray:
    """Return the text of each answer, statement or response, as (query, run)."""
    columns = {"statements": ["statement"], "generated": ["response"]}
    texts = folder.queries(["query_id", *columns.get(folder.manifest.settings.kind, PAIR)])
    coords = {"query": labels["query"].values, "run": probed_runs(labels)}
    values = texts.set_index("query_id").loc[coords["query"]].to_numpy(object)
    return xr.DataArray(values, coords, ("query", "run"))


def _null_frames(folder: ExperimentFolder, outcomes: xr.Dataset, folds: xr.DataArray) -> Frames:
    """Return the rows of `probe_null` and `probe_baseline` for one fold scheme.

    `outcomes` has the probe's accuracies under label swaps, and its held-out predictions. Each
    readout is compared with the baselines that see the same tokens as it does.
    """
    texts = probed_texts(folder, folds)
    figures = words = bag_of_words(texts, folds=folds)
    positioned_words = bag_of_words(texts, folds=folds, by_position=True)
    baselines = {"answer": [words, positioned_words], "end": [words, positioned_words]}
    if not has_one_run(folds):
        lists = folder.queries(["query_id", "deep_keywords", "surface_keywords"])
        keywords = lists.set_index("query_id").loc[folds["query"].values].itertuples(index=False)
        token, overlap = first_token(folds=folds), keyword_overlap(texts, keywords, folds=folds)
        baselines = {"answer": [token], "end": [token, words, positioned_words, overlap]}
        figures = words.assign(
            token_accuracy=token["accuracy"], overlap_accuracy=overlap["accuracy"]
        )
    leads = [
        lead_over_baselines(
            outcomes["says_correct"].sel(readout=readout),
            [baseline["score"] for baseline in baselines[readout]],
            folds=folds,
        )
        for readout in outcomes["readout"].values
    ]
    null = null_band(outcomes["swaps"]).assign(xr.concat(leads, "readout", data_vars="all"))
    return {
        "probe_null": to_rows(null, ["readout", "layer"]),
        "probe_baseline": to_rows(figures.drop_dims(["query", "run"]), ["fold"]),
    }


def _each_layer(
    context: Context, label: str, measures: Mapping[str, Measure]
) -> Iterator[dict[str, xr.Dataset]]:
    """Apply `measures` to each layer's states in parallel, and yield each layer's results by name.

    `label` names the job in the progress display.
    """
    require_every_state(context.folder)
    forced = context.selection.with_runs(*probed_runs(context.labels))
    shape = forced.folder.manifest.shape
    tasks = [partial(_at_layer, forced, layer, measures) for layer in range(shape.n_layers + 1)]
    n_values = len(forced.runs) * shape.n_units * len(tasks)
    return context.run(label, tasks, in_processes=n_values >= VALUES_WORTH_PROCESSES)


def _at_layer(
    selection: Selection, layer: int, measures: Mapping[str, Measure]
) -> dict[str, xr.Dataset]:
    """Read one layer's states, and apply each of `measures` to them at both readouts."""
    states = Labelled(selection).load_states([layer])
    answer, end = (states.sel(readout=readout) for readout in READOUTS)
    # With one-token answers, the two readouts are the same states.
    is_same = np.array_equal(answer.values, end.values)
    results = {}
    for name, measure in measures.items():
        at_answer = measure(answer)
        results[name] = _by_readout(at_answer, at_answer if is_same else measure(end))
    return results


def _by_readout(at_answer: xr.Dataset, at_end: xr.Dataset) -> xr.Dataset:
    """Stack two Datasets along `readout`. Unlike `xr.concat`, this skips aligning their labels."""
    variables = {
        name: (("readout", *first.dims), np.stack([first.values, at_end.variables[name].values]))
        for name, first in at_answer.data_vars.variables.items()
    }
    return xr.Dataset(variables, {**at_answer.coords.variables, "readout": list(READOUTS)})


def _probe_frames(result: xr.Dataset, folds: xr.DataArray) -> Frames:
    """Convert one layer's result to rows of `probes`, `probe_scores` and `probe_directions`."""
    by_fold = ["readout", "layer", "fold"]
    figures = to_rows(result.drop_dims(["query", "run", "unit", "labeling"]), by_fold)
    directions = figures.copy()
    for name in ("weights", "mean_difference"):
        vectors = result[name].transpose(*by_fold, "unit").values.astype(np.float32)
        directions[name] = list(vectors.reshape(len(figures), -1))
    scored = result[["score"]].assign(fold=folds.reset_coords(drop=True))
    scores = to_rows(scored, ["query", "run", "readout", "layer"])
    for frame in (directions, scores):
        frame["fold"] = frame["fold"].where(frame["fold"] != NO_FOLD)
    held_out = figures[figures["fold"] != NO_FOLD]
    return {"probes": held_out, "probe_scores": scores, "probe_directions": directions}


def _with_scheme(frames: Frames, scheme: str, headline: str) -> Frames:
    """Add the columns `scheme` and `headline` to each table's rows in `frames`.

    `scheme` names the fold scheme of these rows. The column `headline` says whether it equals the
    argument `headline`, which is the scheme of the study's main result.
    """
    return {
        name: f.assign(scheme=scheme, headline=scheme == headline) for name, f in frames.items()
    }


def _note_unconverged(context: Context, table: str, converged: list[Array]) -> None:
    """If any flag in `converged` is false, tell the user how many fits for `table` failed."""
    if n_failed := sum(np.count_nonzero(~flags) for flags in converged):
        context.note(table, f"{n_failed:,} fits did not converge; see {table}.converged.")
