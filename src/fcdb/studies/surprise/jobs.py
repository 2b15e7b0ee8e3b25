"""The jobs that fill the surprise study's tables."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pandas as pd
import xarray as xr

from fcdb.analysis.jobs import Context, Frames, Job
from fcdb.analysis.lens import token_logprobs
from fcdb.analysis.probes import cross_validation, logistic
from fcdb.analysis.probes.cross_validation import VARIANCE_INFLATION
from fcdb.analysis.statistics import CONFIDENCE, MIN_GROUPS, connected_groups
from fcdb.analysis.vectors import cosine
from fcdb.errors import NotApplicableError
from fcdb.store.labelled import Labelled
from fcdb.store.lens import load_lens
from fcdb.store.manifest import not_extended
from fcdb.store.results import read_result
from fcdb.store.tables import TABLES
from fcdb.studies.forced_completion.measures.controls import MIN_DEPTH
from fcdb.studies.forced_completion.measures.geometry import of_run
from fcdb.studies.marking import ANSWER
from fcdb.studies.surprise import effects
from fcdb.studies.surprise.findings import findings
from fcdb.studies.surprise.study import CONTROL_RUNS
from fcdb.studies.surprise.tables import EFFECTS, PAIRS, SCORES, WORDS

KEYS = ["query_id", "run"]
MEASURES = ["control_cos", "probe_score"]


def _words_job(context: Context, _: Sequence[str]) -> Iterator[Frames]:
    folder, selection = context.folder, context.selection
    states, last = Labelled(selection).states(ANSWER), folder.manifest.shape.n_layers
    if last not in states["layer"]:
        raise not_extended("Log-probabilities need resid at the last layer", "resid", [last])
    runs = selection.tokens(["token_ids"])
    runs = runs[runs["run"].str.startswith(("true_", "false_"))]
    given = ["query_id", "ordinal", "prompt", "query_group", "true_answers", "false_answers"]
    words = runs[[*KEYS, "token_ids"]].merge(folder.queries(given))
    words[["label", "number"]] = words["run"].str.split("_", expand=True).astype({1: int})
    words = words.sort_values(["ordinal", "label", "number"], ignore_index=True)
    words["word"] = [row[f"{row['label']}_answers"][row["number"]] for _, row in words.iterrows()]
    words["token_id"] = [token_ids[-1] for token_ids in words["token_ids"]]
    words["is_true"] = words["label"] == "true"

    prompts, places = pd.factorize(words["query_id"]), words.groupby("query_id").cumcount()
    token_ids = np.zeros((len(prompts[1]), places.max() + 1), int)
    token_ids[prompts[0], places] = words["token_id"]
    before = states.sel(run="query", layer=last).compute().sel(query=[*prompts[1]]).values
    logprobs = token_logprobs(before, token_ids, load_lens(folder.lens_folder))
    words["logprob"] = logprobs[prompts[0], places]

    links = [words[name].to_numpy(object) for name in ("prompt", "query_group", "token_id")]
    words["prompt_group"], words["family"] = connected_groups(*links[:2]), connected_groups(*links)
    yield {WORDS.name: words[WORDS.schema.names]}


def _layer_scores(
    words: pd.DataFrame, states: xr.DataArray, with_probe: bool
) -> tuple[pd.DataFrame, bool]:
    """Return one layer's rows of `surprise_scores`, and whether its probes converged."""
    states = states.compute().astype(np.float64)
    steps = states - of_run(states, "query")
    cosines = [cosine(steps, of_run(steps, run)) for run in CONTROL_RUNS]
    rows = {
        dim: xr.DataArray(words[column].to_numpy(object), dims="row")
        for dim, column in zip(("query", "run"), KEYS, strict=True)
    }
    scores, converged = np.full(len(words), np.nan), True
    if with_probe:
        scores, converged = effects.held_out_scores(words, states.sel(rows).values)
    return words[KEYS].assign(
        layer=int(states["layer"]),
        depth=float(states["depth"]),
        control_cos=np.mean([each.sel(rows).values for each in cosines], axis=0),
        probe_score=scores,
    ), converged


def _scores_job(context: Context, _: Sequence[str]) -> Iterator[Frames]:
    words, with_probe = read_result(context.folder, WORDS.name), False
    with context.if_applicable(SCORES.name, "The probe"):
        if words["family"].nunique() < MIN_GROUPS:
            raise NotApplicableError(
                f"it needs {MIN_GROUPS} families of prompts that have no word in common"
            )
        with_probe = True
    states = Labelled(context.selection).states(ANSWER)
    layers = states["layer"].values
    tasks = [partial(_layer_scores, words, states.sel(layer=n), with_probe) for n in layers]
    for layer, (rows, converged) in zip(layers, context.run("scores", tasks), strict=True):
        if not converged:
            context.note(SCORES.name, f"A probe did not converge at layer {layer}.")
        yield {SCORES.name: rows}


def _effects_job(context: Context, _: Sequence[str]) -> Iterator[Frames]:
    words, scores = (read_result(context.folder, table.name) for table in (WORDS, SCORES))
    order = pd.MultiIndex.from_frame(words[KEYS])
    by_layer = scores.pivot(index=KEYS, columns="layer", values=MEASURES).reindex(order)
    late = scores[scores["depth"] >= MIN_DEPTH].groupby(KEYS)[MEASURES].mean().reindex(order)
    # A column for each measure's mean over the later layers, and then one for each layer.
    values = np.column_stack([late, by_layer])
    columns = pd.DataFrame(
        [*((measure, None) for measure in MEASURES), *by_layer.columns],
        columns=["measure", "layer"],
    )
    inflation = np.where(columns["measure"] == "probe_score", VARIANCE_INFLATION, 1)
    rows = effects.summary(effects.effects(words, values), inflation).join(columns, on="column")
    of_logprob = effects.summary(effects.logprob_effects(words)).assign(measure="logprob")
    rows = pd.concat([of_logprob, rows], ignore_index=True)
    rows["depth"] = rows["layer"] / context.folder.manifest.shape.n_layers

    true, false = effects.match(words)
    both = np.column_stack([words["logprob"], late])
    pairs = pd.DataFrame(both[false] - both[true], columns=PAIRS.schema.names[3:])
    query_ids, runs = (words[key].to_numpy() for key in KEYS)
    pairs = pairs.assign(query_id=query_ids[true], true_run=runs[true], false_run=runs[false])
    yield {
        PAIRS.name: pairs[PAIRS.schema.names],
        EFFECTS.name: rows.astype({"layer": "Int64"})[EFFECTS.schema.names],
    }


def _findings_job(context: Context, _: Sequence[str]) -> Iterator[Frames]:
    yield {"findings": findings(read_result(context.folder, EFFECTS.name))}


JOBS = (
    Job(_words_job, [WORDS]),
    Job(
        _scores_job,
        [SCORES],
        {"folds": cross_validation.N_FOLDS, "C": logistic.C},
        needs=(WORDS.name,),
    ),
    Job(
        _effects_job,
        [PAIRS, EFFECTS],
        {
            "caliper": effects.CALIPER,
            "segments": effects.N_SEGMENTS,
            "min_depth": MIN_DEPTH,
            "confidence": CONFIDENCE,
            "variance_inflation": VARIANCE_INFLATION,
        },
        needs=(WORDS.name, SCORES.name),
    ),
    Job(_findings_job, [TABLES["findings"]], needs=(EFFECTS.name,)),
)
