"""Filling in a contrast's runs, readout and metric from what an experiment stores."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fcdb.analysis.lens import NAME_TOKENS, TOKEN_COLUMNS, named_tokens
from fcdb.errors import NotApplicableError, UsageError
from fcdb.patching.contrast import STEM, Contrast, PatchSetup
from fcdb.patching.options import ONE_WAY, ContrastOptions
from fcdb.store.layout import LAST
from fcdb.store.selection import Selection
from fcdb.store.token_scan import require_runs


def setup_for(
    selection: Selection, default: Contrast | None, options: ContrastOptions
) -> PatchSetup:
    """Return the setup for the runs that the options name, or else for the `default` contrast.

    It keeps only the queries that have both runs, and fills in the readout, the metric and the two
    tokens that are compared.
    """
    named = [name for name in (options.source, options.target) if name]
    if len(selection.run_names) == 1 < len(set(named) - {*selection.run_names}):
        selection = selection.as_runs_of_last(named)
    manifest, contrast = selection.folder.manifest, _asked_for(selection, default, options)
    require_runs(contrast.runs, selection.run_names)
    runs = selection.with_runs(*dict.fromkeys(contrast.runs)).tokens(["token_ids", "segments"])
    runs = runs[runs.groupby("query_id")["run"].transform("size") == len(set(contrast.runs))]
    if runs.empty:
        raise NotApplicableError(f"No stored query has both runs {' and '.join(contrast.runs)}.")
    is_answered = np.array(["answer" in segments for segments in runs["segments"]])
    stems = [ids[:n].tobytes() for ids, n in zip(runs["token_ids"], runs["n_stem"], strict=True)]
    stems_differ = pd.Series(stems).groupby(runs["query_id"].to_numpy()).nunique().max() > 1
    is_stem_read = is_answered.all() and (stems_differ or contrast.source == contrast.target)
    readout = contrast.readout or (STEM if is_stem_read else LAST)
    if readout not in (known := [LAST, STEM, *manifest.readouts]):
        raise UsageError(f"There is no readout {readout!r}. Choose from {', '.join(known)}.")
    is_read = (read_lengths(runs, readout) > 0) & (is_answered | (readout != STEM))
    if not is_read.all():
        query_id, run = runs.loc[~is_read, ["query_id", "run"]].iloc[0]
        raise UsageError(
            f"Run {run!r} of query {query_id!r} has no {readout}. Choose another `--readout`."
        )

    selection = selection.only(runs["query_id"])
    answers = selection.queries.reindex(columns=TOKEN_COLUMNS)
    if answers.isna().all(axis=None) and is_answered.all():
        firsts = [ids[n] for ids, n in zip(runs["token_ids"], runs["n_stem"], strict=True)]
        by_run = runs.assign(first=firsts).pivot(index="query_id", columns="run", values="first")
        answers = by_run.loc[answers.index, list(contrast.runs)].set_axis(TOKEN_COLUMNS, axis=1)
    answers = answers.fillna(-1).astype(int)
    selection = replace(selection, queries=selection.queries.assign(**answers))

    contrast = replace(contrast, readout=readout)
    setup = with_tokens(PatchSetup(selection, contrast, contrast), contrast.tokens)
    return setup.with_contrasts(metric=contrast.metric or default_metric(setup.selection))


def with_tokens(setup: PatchSetup, tokens: Any) -> PatchSetup:
    """Return a setup whose metrics compare these two tokens, or `setup` itself if they are None."""
    selection = setup.selection
    if (ids := named_tokens(selection.folder, tokens)) is None:
        return setup
    queries = selection.queries.assign(**dict(zip(TOKEN_COLUMNS, ids, strict=True)))
    setup = replace(setup, selection=replace(selection, queries=queries))
    return setup.with_contrasts(tokens=tuple(ids))


def _asked_for(
    selection: Selection, default: Contrast | None, options: ContrastOptions
) -> Contrast:
    """Return the `default` contrast with the changes that the options ask for.

    A sweep that changes only one run needs no target. Without one, its source is its target too.
    """
    names, is_of_one_run = selection.run_names, getattr(options, "sweep", None) in ONE_WAY
    if len(names) < 2 and not is_of_one_run:
        raise NotApplicableError(
            f"Patching needs two runs of each query, but {selection.folder.name!r} has "
            f"{len(names)}. Give two queries' ids as `--source` and `--target`, or ingest pairs or "
            "a study that has two runs. The sweeps zero, mean, resample and trace need only one."
        )
    default = default or Contrast(names[0] if len(names) == 1 else "", "")
    source = options.source or default.source
    target = options.target or default.target or (source if is_of_one_run else "")
    if not (source and target):
        missing = "run to change, with `--source`"
        if not is_of_one_run:
            missing = "runs to patch between, with `--source` and `--target`"
        raise UsageError(f"Say which {missing}. Choose from {', '.join(names)}.")
    if source == target and not is_of_one_run:
        raise UsageError("`--source` and `--target` must be different runs.")
    return Contrast(
        source,
        target,
        options.readout or default.readout,
        default.metric,
        tokens=default.tokens if options.tokens is None else options.tokens,
        label=(default.label or None) if (source, target) == default.runs else None,
    )


def default_metric(selection: Selection) -> Any:
    """Choose the metric from each query's two compared tokens, such as its answers' first tokens.

    It is kl if any query lacks them, logit_diff if they differ in every query, and otherwise logit.
    """
    first, second = selection.queries[TOKEN_COLUMNS].to_numpy().T
    if (first < 0).any():
        return "kl"
    return "logit_diff" if (first != second).all() else "logit"


def require_metric(selection: Selection, metric: str | None) -> None:
    """Refuse a metric that needs tokens which these queries do not have."""
    of_any = ["kl", "loss"]
    of_one_token = [*of_any, "logit", "logprob", "prob"]
    usable = {"kl": of_any, "logit": of_one_token}.get(default_metric(selection))
    if not metric or not usable or metric in usable:
        return
    if metric == "logit_diff" and (fault := shared_first_tokens(selection)):
        raise UsageError(f"{fault} Leave them out with `--where`, or use another `--metric`.")
    raise UsageError(
        f"These runs have no answers that give a {metric}. {NAME_TOKENS}, or use `--metric kl`."
    )


def shared_first_tokens(selection: Selection) -> str:
    """Describe the queries whose two compared tokens are equal, or return "" if none or all are."""
    first, second = selection.queries[TOKEN_COLUMNS].to_numpy().T
    ids = selection.queries.index[first == second]
    if (first < 0).any() or len(ids) in (0, len(first)):
        return ""
    return (
        f"In {len(ids):,} of {len(first):,} queries, such as {ids[0]!r}, both answers begin with "
        "the same token, so they give no logit_diff."
    )


def check_metrics(
    setup: PatchSetup, chosen: Selection, asked: str | None, say: Callable[[str], None]
) -> None:
    """Refuse a metric that the chosen queries cannot give, and say why logit_diff is not used."""
    contrast = setup.by_position
    for metric in (asked, contrast.metric if contrast.variant("") else None):
        require_metric(chosen, metric)
    if contrast.metric == "logit" and not asked and (fault := shared_first_tokens(setup.selection)):
        say(
            f"{fault} The metric is therefore logit. To measure the others by logit_diff, select "
            "them with `--where` and give `--metric logit_diff`."
        )


def read_lengths(runs: pd.DataFrame, readout: str) -> pd.Series:
    """Return each run's number of tokens up to and including a readout, or 0 if it lacks that."""
    if f"{readout}_position" in runs:
        return runs[f"{readout}_position"].fillna(-1).astype(int) + 1
    return runs["n_stem" if readout == STEM else "n_tokens"]


def lengths_by_run(runs: pd.DataFrame, readout: str) -> pd.DataFrame:
    """Return `read_lengths` with a row for each query and a column for each run."""
    lengths = runs[["query_id", "run"]].assign(length=read_lengths(runs, readout))
    return lengths.pivot(index="query_id", columns="run", values="length")
