"""How the model's own answers move its state, beside the forced answers to the same stems."""

import pandas as pd
import xarray as xr

from fcdb.store.folder import ExperimentFolder
from fcdb.store.labelled import Labelled
from fcdb.store.materialize import Output, Part, materialize
from fcdb.store.selection import Selection
from fcdb.store.tables import TABLES
from fcdb.studies.forced_completion.measures.geometry import own_answer_geometry
from fcdb.studies.forced_completion.measures.labels import PAIR, has_one_run, is_labelled
from fcdb.studies.forced_completion.per_query import queries_per_task
from fcdb.studies.forced_completion.selection import require_every_state, study_selection
from fcdb.studies.forced_completion.summaries import curve_rows
from fcdb.studies.forced_completion.tables import SCHEMAS, to_rows
from fcdb.studies.marking import ANSWER

_TEXTS = ["prompt", *PAIR]
_MEASURES = ["cos_correct", "cos_incorrect", "forced_cos", "norm_ratio"]


def generation_geometry(forced: ExperimentFolder, generated: ExperimentFolder) -> pd.DataFrame:
    """Commit `generation_geometry` and `generation_curves` to `generated`, and return the latter.

    The two experiments must be of one model. A response counts if it gives one of the two answers,
    is not neutral, and follows the tokens of a stem in `forced`. If none does, nothing is written.
    """
    for folder in (forced, generated):
        require_every_state(folder)
    pairs, responses = study_selection(forced), study_selection(generated)
    matches = _on_the_same_stems(pairs, responses)
    if matches.empty:
        return SCHEMAS["generation_curves"].empty_table().to_pandas()
    pairs = pairs.with_runs("query", *PAIR)
    pieces = responses.only(matches.index).pieces(queries_per_task(pairs))
    values = xr.concat([_measure(pairs, piece(), matches) for piece in pieces], "query")
    is_right, is_reworded = values["is_right"].values, ~values["same_tokens"].values
    subsets = {"right": is_right, "wrong": ~is_right}
    subsets |= {f"{name}_reworded": mask & is_reworded for name, mask in subsets.items()}
    curves = curve_rows(values[_MEASURES], {k: mask for k, mask in subsets.items() if mask.any()})
    curves = curves.assign(forced_experiment=forced.name)[SCHEMAS["generation_curves"].names]
    by_query = to_rows(values, ["query", "layer"]).assign(forced_experiment=forced.name)
    frames = {"generation_geometry": by_query, "generation_curves": curves}

    def compute(output: Output) -> None:
        for table, rows in frames.items():
            output.append(table, rows)

    made_from = {"trained_on": [forced.name, forced.data_version()]}
    materialize(generated, [Part(TABLES[table], None, made_from, {}) for table in frames], compute)
    return curves


def _on_the_same_stems(pairs: Selection, responses: Selection) -> pd.DataFrame:
    """Return, by response, its `forced_id`, `is_right` and `same_tokens`."""
    if has_one_run(Labelled(pairs).labels()):
        return pd.DataFrame()
    labels = Labelled(responses).labels()
    labels = labels.isel(query=is_labelled(labels))
    is_right = pd.Series(labels["label"].values == 1, labels.values)
    own, known = (s.folder.queries(["query_id", *_TEXTS]) for s in (responses, pairs))
    known = known[known["query_id"].isin(pairs.queries.index)].drop_duplicates(_TEXTS)
    own = own[own["query_id"].isin(is_right.index)]
    alike = own.merge(known.rename(columns={"query_id": "forced_id"}), on=_TEXTS)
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


def _measure(pairs: Selection, responses: Selection, matches: pd.DataFrame) -> xr.Dataset:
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
