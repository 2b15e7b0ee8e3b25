"""Comparing two experiments of one model: probe transfer, and generated against forced answers."""

from collections import defaultdict
from contextlib import suppress
from functools import partial

import numpy as np
import pandas as pd
import xarray as xr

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
from fcdb.studies.forced_completion.held_out import HeldOutProbes
from fcdb.studies.forced_completion.measures.baselines import (
    Ranking,
    bag_of_words,
    ranking_lead_p,
    transferred_words,
)
from fcdb.studies.forced_completion.measures.geometry import own_answer_geometry
from fcdb.studies.forced_completion.measures.labels import (
    PAIR,
    has_one_run,
    independent_groups,
    is_labelled,
    probed_runs,
    row_labels,
)
from fcdb.studies.forced_completion.measures.probes import folds_of, make_folds
from fcdb.studies.forced_completion.per_layer import probed_texts
from fcdb.studies.forced_completion.per_query import queries_per_task
from fcdb.studies.forced_completion.selection import require_every_state, study_selection
from fcdb.studies.forced_completion.summaries import curve_rows
from fcdb.studies.forced_completion.tables import READOUTS, SCHEMAS, to_rows
from fcdb.studies.marking import ANSWER

# A model's own answers are often nearly all right, or all "other".
MIN_GENERATED_PER_CLASS = 20
_PAIR_TEXTS = ["prompt", *PAIR]
_GENERATION_MEASURES = ["cos_correct", "cos_incorrect", "forced_cos", "norm_ratio"]


def cross_transfer(trained: ExperimentFolder, tested: ExperimentFolder, save: bool) -> pd.DataFrame:
    """Score the experiment `tested` with the stored truth probes of `trained`.

    Return the rows of `cross_transfer`, one for each readout and layer, and store them in `tested`
    if `save` is true. Raise `NotApplicableError` if `trained` has no probes, or if `tested` has too
    few correct or incorrect runs.
    """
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
        partial(
            _score_layer, selection, layer, probes.at_layer(layer), folds, labels, groups, words
        )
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
    """Return baseline scores for the tested runs: a constant, and bag-of-words classifiers.

    Some classifiers are fitted to the texts of `trained`, and others are cross-validated within
    `tested`. For each query in `labels`, `folds` is the fold of `trained` to leave out of the fit.
    """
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


def _identifying_texts(folder: ExperimentFolder) -> dict[str, set[str]]:
    """Return each query's normalised group, prompt and full texts, for finding duplicates."""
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
    """Return, by query id of `tested`, the set of `trained`'s folds that hold a duplicate of it.

    Two queries are duplicates if they share one of their `_identifying_texts`.
    """
    by_text = defaultdict(set)
    for query_id, texts in _identifying_texts(trained).items():
        if (fold := probes.folds.get(query_id, probes.NO_FOLD)) != probes.NO_FOLD:
            for text in texts:
                by_text[text].add(fold)
    found = {
        q: set().union(*(by_text[t] for t in texts))
        for q, texts in _identifying_texts(tested).items()
    }
    return pd.Series(found)


def _score_layer(
    selection: Selection,
    layer: int,
    probes: pd.DataFrame,
    folds: Array,
    labels: xr.DataArray,
    groups: Array,
    words: list[Ranking],
) -> list[dict[str, object]]:
    """Return a row for each readout at one layer, with the probes' AUROC, its interval and `p`.

    `folds` says which fold's probe scores each query, and `groups` gives each run's independent
    group. `p` tests whether the probes beat all the baseline scores in `words`.
    """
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


def generation_geometry(forced: ExperimentFolder, generated: ExperimentFolder) -> pd.DataFrame:
    """Compare generated answers' displacements with those of the forced answers to each prompt.

    Store the tables `generation_geometry` and `generation_curves` in `generated`, and return the
    latter. Both experiments must be of one model. A response is used if it gives one of the two
    answers, is not neutral, and has the same prompt tokens as a query in `forced`. If there is no
    such response, nothing is stored.
    """
    for folder in (forced, generated):
        require_every_state(folder)
    pairs, responses = study_selection(forced), study_selection(generated)
    matches = _match_responses(pairs, responses)
    if matches.empty:
        return SCHEMAS["generation_curves"].empty_table().to_pandas()
    pairs = pairs.with_runs("query", *PAIR)
    pieces = responses.only(matches.index).pieces(queries_per_task(pairs))
    values = xr.concat([_generation_measures(pairs, piece(), matches) for piece in pieces], "query")
    is_right, is_reworded = values["is_right"].values, ~values["same_tokens"].values
    subsets = {"right": is_right, "wrong": ~is_right}
    subsets |= {f"{name}_reworded": mask & is_reworded for name, mask in subsets.items()}
    curves = curve_rows(
        values[_GENERATION_MEASURES], {k: mask for k, mask in subsets.items() if mask.any()}
    )
    curves = curves.assign(forced_experiment=forced.name)[SCHEMAS["generation_curves"].names]
    by_query = to_rows(values, ["query", "layer"]).assign(forced_experiment=forced.name)
    frames = {"generation_geometry": by_query, "generation_curves": curves}

    def compute(output: Output) -> None:
        for table, rows in frames.items():
            output.append(table, rows)

    made_from = {"trained_on": [forced.name, forced.data_version()]}
    materialize(generated, [Part(TABLES[table], None, made_from, {}) for table in frames], compute)
    return curves


def _match_responses(pairs: Selection, responses: Selection) -> pd.DataFrame:
    """Match each response to the forced query with the same prompt tokens and the same two answers.

    The result is indexed by the response's query id. It has the forced query's `forced_id`, whether
    the response `is_right`, and whether it has the `same_tokens` as the forced run, up to the
    answer's first token. Neutral, unlabelled and unmatched responses are left out.
    """
    if has_one_run(Labelled(pairs).labels()):
        return pd.DataFrame()
    labels = Labelled(responses).labels()
    labels = labels.isel(query=is_labelled(labels))
    is_right = pd.Series(labels["label"].values == 1, labels.values)
    own, known = (s.folder.queries(["query_id", *_PAIR_TEXTS]) for s in (responses, pairs))
    known = known[known["query_id"].isin(pairs.queries.index)].drop_duplicates(_PAIR_TEXTS)
    own = own[own["query_id"].isin(is_right.index)]
    alike = own.merge(known.rename(columns={"query_id": "forced_id"}), on=_PAIR_TEXTS)
    if alike.empty:
        return alike
    said = responses.tokens(["token_ids"]).set_index("query_id")
    runs = pairs.only(alike["forced_id"]).tokens(["token_ids", "segments"])
    forced = {(run.query_id, run.run): run for run in runs.itertuples()}
    rows = []
    for query_id, forced_id in zip(alike["query_id"], alike["forced_id"], strict=True):
        tokens = said.at[query_id, "token_ids"][: said.at[query_id, "answer_position"] + 1].tolist()
        stem = forced[forced_id, "query"]
        same_answer = forced[forced_id, "correct" if is_right[query_id] else "incorrect"]
        asked = stem.token_ids[stem.segments != ANSWER].tolist()
        if tokens[: len(asked)] == asked:
            same_tokens = tokens == same_answer.token_ids[: stem.n_tokens + 1].tolist()
            rows.append((query_id, forced_id, is_right[query_id], same_tokens))
    columns = ["query", "forced_id", "is_right", "same_tokens"]
    return pd.DataFrame(rows, columns=columns).set_index("query")


def _generation_measures(
    pairs: Selection, responses: Selection, matches: pd.DataFrame
) -> xr.Dataset:
    matches = matches.loc[responses.queries.index]
    ids = matches["forced_id"].to_list()
    own, forced = (
        Labelled(selection).load_states().sel(readout="answer", drop=True)
        for selection in (responses, pairs.only(ids))
    )
    own = own.isel(run=0, drop=True)
    forced = forced.sel(query=ids).reset_coords(drop=True).assign_coords(query=own["query"].values)
    flags = {
        k: xr.DataArray(matches[k].to_numpy(), dims="query") for k in ("is_right", "same_tokens")
    }
    measures = own_answer_geometry(own.reset_coords(drop=True), forced, flags["is_right"])
    return measures.assign(flags).assign_coords(depth=own["depth"].variable)
