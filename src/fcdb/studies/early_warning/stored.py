"""Reading an experiment's graded answers and their states, and storing the analysis of them."""

from collections.abc import Collection

import pandas as pd

from fcdb.analysis import statistics
from fcdb.analysis.probes.cross_validation import N_FOLDS, VARIANCE_INFLATION
from fcdb.analysis.probes.estimators import word_counts
from fcdb.errors import NotApplicableError, NotStoredError
from fcdb.queries.grading import normalised
from fcdb.store.folder import ExperimentFolder
from fcdb.store.labelled import Labelled
from fcdb.store.materialize import Output, Part, materialize
from fcdb.store.parquet import GRADES, RESPONSE_PREFIX
from fcdb.store.plan import common_types
from fcdb.store.same_model import require_same_model
from fcdb.store.view import Readouts, View
from fcdb.studies.continuations import GREEDY_RUN, RESPONSE
from fcdb.studies.early_warning import tables
from fcdb.studies.early_warning.detectors import PRIOR_VARIANCE, States, agreement, answer_features
from fcdb.studies.early_warning.evaluation import Answers, ForcedAnswers, evaluate
from fcdb.studies.forced_completion.measures.labels import is_labelled, probed_runs, row_labels
from fcdb.studies.forced_completion.measures.probes import folds_of, make_folds
from fcdb.studies.forced_completion.selection import study_selection
from fcdb.studies.marking import ANSWER
from fcdb.terminal import Reporter

_GENERATED = f"run = '{GREEDY_RUN}' AND segment = '{RESPONSE}'"
# Each moment's readout, and the tokens that it is taken over.
_READOUTS = {
    tables.BEFORE: ("last", f"run = '{GREEDY_RUN}' AND segment IS DISTINCT FROM '{RESPONSE}'"),
    tables.FIRST: ("first", _GENERATED),
    tables.WHOLE: ("mean", _GENERATED),
}
_STATISTICS = [
    RESPONSE_PREFIX + name for name in (RESPONSE, "n_generated", "mean_logprob", "mean_entropy")
]
_METHOD = {
    "seed": statistics.SEED,
    "resamples": statistics.N_RESAMPLES,
    "folds": N_FOLDS,
    "prior_variance": PRIOR_VARIANCE,
    "variance_inflation": VARIANCE_INFLATION,
}


def analyze(
    view: View,
    other: ExperimentFolder | None,
    forced: ExperimentFolder | None,
    reporter: Reporter,
    *,
    replace: bool,
) -> pd.DataFrame:
    """Fill the study's tables unless they are current, and return the rows of `warning_findings`.

    `other` has the graded answers on which the probes are also tested, and `forced` the forced
    answers whose probe is tested on those of `view`.
    """
    folder = view.folder
    responses = _responses(folder)
    other_responses = _responses(other) if other else None
    layers = view.every_token().layers
    for source in filter(None, (other, forced)):
        require_same_model(folder, source)
        source.manifest.require_site(view.site)
        stored = {n for c in source.manifest.stored if c.site == view.site for n in c.layers}
        if lacking := sorted({*layers} - stored):
            raise NotStoredError(
                f"{source.name!r} lacks the layers {', '.join(map(str, lacking))}, which "
                f"{folder.name!r} has. Add them with `fcdb extend`."
            )

    def compute(output: Output) -> None:
        answers, elsewhere, notes = _answers(view, responses), None, []
        if not answers.shortfall:
            reporter.say(f"{folder.name}: fitting probes at {len(layers)} layers and three moments")
        if other and other_responses is not None:
            is_new = ~other_responses["question"].isin(responses["question"])
            elsewhere = _answers(View.of(other, view.site), other_responses[is_new])
            if n_shared := int((~is_new).sum()):
                notes.append(f"The transfer leaves out {n_shared:,} questions that both sets have.")
        if tables.DISAGREEMENT not in answers.signals:
            notes.append("Not every question has a sample, so disagreement is not a baseline.")
        rows, converged = evaluate(
            answers, elsewhere, _forced(forced, view.site, layers) if forced else None
        )
        if not converged:
            notes.append("Some probes did not converge.")
        rows[tables.FINDINGS].loc[0, "text"] += "".join(f" {note}" for note in notes)
        for table, frame in rows.items():
            if "layer" in frame:
                frame["depth"] = frame["layer"] / max(folder.manifest.shape.n_layers, 1)
            output.append(table, frame)

    named = {"transfer": other and other.name, "forced": forced and forced.name}
    parameters = _METHOD | named | {"site": view.site, "layers": list(layers)}
    parts = [Part(table, "", parameters) for table in tables.TABLES]
    return materialize(folder, parts, compute, replace=replace).read(tables.FINDINGS).to_pandas()


def _responses(folder: ExperimentFolder) -> pd.DataFrame:
    """Return each greedy response with its grade, `text`, `question`, and `all_responses`."""
    present, rows = common_types(folder.table_files("runs")), pd.DataFrame({"run": []})
    if present.keys() >= {*_STATISTICS}:
        columns = ["query_id", "run", *_STATISTICS, *(n for n in GRADES.names if n in present)]
        rows = folder.runs(folder.committed(), columns).to_pandas()
        rows = rows.dropna(subset=_STATISTICS).rename(
            columns=lambda n: n.removeprefix(RESPONSE_PREFIX)
        )
    if not (is_greedy := rows["run"] == GREEDY_RUN).any():
        raise NotApplicableError(
            f"{folder.name!r} has no greedy responses to open questions. Generate them with "
            "`fcdb early-warning`, or with `fcdb generate` and `--with-greedy`."
        )
    # An absent label is an input too, since adding it changes the result.
    folder.note_labels(GRADES.names)
    rows = rows.assign(**dict.fromkeys(name for name in GRADES.names if name not in rows))
    greedy = rows[is_greedy].set_index("query_id")
    if greedy[GRADES.names].isna().all(axis=None):
        raise NotApplicableError(
            f"The greedy responses of {folder.name!r} have no grades. Add them with "
            "`fcdb annotate`, from a file with the columns query_id, correct and run, which is "
            f"{GREEDY_RUN}."
        )
    for name in GRADES.names:
        if others := set(greedy[name].dropna()) - {True, False}:
            raise NotApplicableError(
                f"The label {name} of {folder.name!r} must be true or false, or 1 or 0, but it "
                f"holds {min(map(repr, others)):.40}. Correct it with `fcdb annotate --replace`."
            )
        greedy[name] = greedy[name].map({True: 1.0, False: 0.0}.get).astype(float)
    # The order of the queries decides the folds, and unlike that of storage it is reproducible.
    queries = folder.queries(["query_id", "text", "messages"]).set_index("query_id")
    texts = queries["text"].astype(object).fillna(queries["messages"]).rename("text")
    greedy = texts.to_frame().join(greedy, how="inner")
    return greedy.assign(
        question=[normalised(text) or text for text in greedy["text"]],
        all_responses=rows.groupby("query_id")[RESPONSE].agg(list),
    )


def _answers(view: View, responses: pd.DataFrame) -> Answers:
    # A grade cannot be set back to NULL, so the label `is_refusal` overrides "wrong".
    is_refused = (responses["is_refusal"] == 1) & (responses["correct"] != 1)
    rows = responses[responses["correct"].notna() & ~is_refused]
    signals = {
        tables.LOGPROB: rows["mean_logprob"].to_numpy(float),
        tables.ENTROPY: -rows["mean_entropy"].to_numpy(float),
    }
    if (rows["all_responses"].map(len) > 1).all():
        signals[tables.DISAGREEMENT] = rows["all_responses"].map(agreement).to_numpy(float)
    counts, states = {}, {}
    if len(rows):
        counts[tables.QUESTION_WORDS] = word_counts(rows["text"], False)
        counts[tables.ANSWER_WORDS] = answer_features(
            list(rows[RESPONSE]), rows["n_generated"].to_numpy(int)
        )
        for moment, (readout, over) in _READOUTS.items():
            readouts = view.readouts(readout, over).of_run(GREEDY_RUN).of_queries(rows.index)
            states[moment] = States(readouts.layers, readouts.read)
    return Answers(
        view.folder.name,
        rows.index.to_numpy(),
        rows["correct"].to_numpy() == 1,
        pd.factorize(rows["question"])[0],
        states,
        signals,
        counts,
        n_refused=int(is_refused.sum()),
        n_ungraded=len(responses) - len(rows) - int(is_refused.sum()),
    )


def _forced(folder: ExperimentFolder, site: str, layers: Collection[int]) -> ForcedAnswers:
    selection = study_selection(folder)
    labels = Labelled(selection).labels()
    labels = labels.isel(query=is_labelled(labels))
    try:
        folds = folds_of(labels, make_folds(labels)).ravel()
    except NotApplicableError as obstacle:
        raise NotApplicableError(
            f"No probe can be fitted to {folder.name!r}: {obstacle}."
        ) from None
    capture = View.of(folder, site).readouts(ANSWER).capture
    readouts = Readouts(selection.with_runs(*probed_runs(labels)), capture, ANSWER)
    states = States(list(layers), readouts.of_queries(pd.Index(labels.values)).read)
    return ForcedAnswers(states, row_labels(labels), folds)
