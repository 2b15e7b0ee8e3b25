"""Testing one experiment's probes on another experiment of the same model."""

from collections import defaultdict
from contextlib import suppress
from functools import partial

import numpy as np
import pandas as pd
import xarray as xr

from fcdb.analysis.probes.held_out import HeldOutProbes
from fcdb.analysis.scheduling import workers
from fcdb.analysis.statistics import MIN_QUERIES, Array, auroc_interval
from fcdb.errors import NotApplicableError
from fcdb.queries.responses import without_options
from fcdb.store.folder import ExperimentFolder
from fcdb.store.labelled import Labelled
from fcdb.store.materialize import Output, Part, materialize
from fcdb.store.results import read_result
from fcdb.store.selection import Selection
from fcdb.store.tables import TABLES
from fcdb.studies.forced_completion.measures.baselines import (
    Ranking,
    bag_of_words,
    ranking_lead_p,
    transferred_words,
)
from fcdb.studies.forced_completion.measures.labels import (
    independent_groups,
    is_labelled,
    probed_runs,
    row_labels,
)
from fcdb.studies.forced_completion.measures.probes import folds_of, make_folds
from fcdb.studies.forced_completion.per_layer import probed_texts
from fcdb.studies.forced_completion.selection import require_every_state, study_selection
from fcdb.studies.forced_completion.tables import READOUTS

# A model's own answers are often nearly all right, or all "other".
MIN_GENERATED_PER_CLASS = 20


def cross_transfer(trained: ExperimentFolder, tested: ExperimentFolder, save: bool) -> pd.DataFrame:
    """Score `tested` with the stored probes of `trained`, and commit `cross_transfer` rows."""
    probes = HeldOutProbes.read(trained)
    if probes is None:
        raise NotApplicableError(
            f"{trained.name!r} has too few queries to train a probe. Add some."
        )
    require_every_state(tested)
    everything = study_selection(tested)
    labels = Labelled(everything).labels()
    seen = _folds_seen(probes, trained, tested)[labels.values]
    # A query that the training set has in two folds has no probe that never saw it.
    labels = labels.isel(query=is_labelled(labels) & (seen.map(len) < 2).to_numpy())
    truth, is_generated = row_labels(labels), tested.manifest.settings.kind == "generated"
    needed = MIN_GENERATED_PER_CLASS if is_generated else MIN_QUERIES
    if min(counts := (int(truth.sum()), int((~truth).sum()))) < needed:
        raise NotApplicableError(
            f"Not measurable: {tested.name!r} has {counts[0]} correct and {counts[1]} incorrect "
            f"rows, and {needed} of each are needed. Use more queries."
        )
    folds = np.array([min(of_query, default=probes.NO_FOLD) for of_query in seen[labels.values]])
    groups = np.repeat(independent_groups(labels), len(probed_runs(labels)))
    selection = everything.only(labels.values).with_runs(*probed_runs(labels))
    words = _word_rankings(probes, trained, tested, labels, folds)
    tasks = (
        partial(_at_layer, selection, layer, probes.at_layer(layer), folds, labels, groups, words)
        for layer in range(tested.manifest.shape.n_layers + 1)
    )

    def compute(output: Output) -> None:
        with workers(None) as pool:
            rows = pd.DataFrame(row for wave in pool.waves(tasks) for part in wave for row in part)
        baseline = dict.fromkeys(("auroc", "low", "high"), np.nan)
        if is_generated:
            logprobs = read_result(tested, "responses").set_index("query_id")["logprob"]
            baseline = auroc_interval(logprobs[labels.values].to_numpy(), truth, groups)
        rows = rows.assign(
            train_experiment=trained.name,
            depth=rows["layer"] / tested.manifest.shape.n_layers,
            words_auroc=max(ranking.auroc_by_row(truth).mean() for ranking in words),
            n_correct=counts[0],
            n_incorrect=counts[1],
            n_shared=int((folds != HeldOutProbes.NO_FOLD).sum()),
            **{f"baseline_{name}": value for name, value in baseline.items()},
        )
        output.append(table, rows)

    table, made_from = (
        TABLES["cross_transfer"],
        {"trained_on": [trained.name, trained.data_version()]},
    )
    part = Part(table, None, made_from, stem=trained.name)
    return materialize(tested, [part], compute, replace=True, save=save).read(table).to_pandas()


def _word_rankings(
    probes: HeldOutProbes,
    trained: ExperimentFolder,
    tested: ExperimentFolder,
    labels: xr.DataArray,
    folds: Array,
) -> list[Ranking]:
    """The tested rows' scores by chance, and from their words as learned in either experiment."""
    known, truth = Labelled(study_selection(trained)).labels(), row_labels(labels)
    known = known.isel(query=np.isin(known.values, probes.folds.index))
    texts = probed_texts(tested, labels)
    known_folds = probes.folds[known.values].to_numpy().repeat(len(probed_runs(known)))
    training = (probed_texts(trained, known), row_labels(known), known_folds)
    row_folds = folds.repeat(texts.sizes["run"])
    rivals = [Ranking(np.zeros(len(truth)), np.zeros(len(truth)))]
    for by_position in (False, True):
        rivals.append(transferred_words(*training, texts, row_folds, by_position=by_position))
        with suppress(NotApplicableError):  # Its queries may not split into folds.
            own_folds = make_folds(labels)
            scores = bag_of_words(texts, folds=own_folds, by_position=by_position)["score"]
            rivals.append(Ranking(scores.values.ravel(), folds_of(own_folds, own_folds).ravel()))
    return rivals


def _texts(folder: ExperimentFolder) -> dict[str, set[str]]:
    """For each query, what would make another the same: its group, its prompt or a whole run."""
    rows = folder.queries(["query_id", "prompt", "correct", "incorrect", "query_group"])
    texts = {}
    for query_id, prompt, *answers, group in rows.fillna("").itertuples(index=False):
        question = without_options(prompt)
        forms = (question, group, *(f"{question} {answer}" for answer in answers))
        texts[query_id] = {" ".join(form.lower().split()).rstrip(".") for form in forms if form}
    return texts


def _folds_seen(
    probes: HeldOutProbes, trained: ExperimentFolder, tested: ExperimentFolder
) -> pd.Series:
    """For each tested query, the folds in which the training set has it."""
    by_text = defaultdict(set)
    for query_id, texts in _texts(trained).items():
        if (fold := probes.folds.get(query_id, probes.NO_FOLD)) != probes.NO_FOLD:
            for text in texts:
                by_text[text].add(fold)
    found = {q: set().union(*(by_text[t] for t in texts)) for q, texts in _texts(tested).items()}
    return pd.Series(found)


def _at_layer(
    selection: Selection,
    layer: int,
    probes: pd.DataFrame,
    folds: Array,
    labels: xr.DataArray,
    groups: Array,
    words: list[Ranking],
) -> list[dict[str, object]]:
    states = Labelled(selection).load_states([layer]).isel(layer=0)
    rows: list[dict[str, object]] = []
    for readout in READOUTS:
        chosen = probes.loc[readout].loc[folds]
        weights = np.stack(chosen["weights"].to_list()).astype(np.float64)
        scores = (states.sel(readout=readout).values * weights[:, None]).sum(-1)
        scores = (scores + chosen["intercept"].to_numpy()[:, None]).ravel()
        p = ranking_lead_p(Ranking(scores, folds.repeat(states.sizes["run"])), words, labels)
        place = {"readout": readout, "layer": layer, "p": p}
        rows.append(place | auroc_interval(scores, row_labels(labels), groups))
    return rows
