"""Choosing the run whose next token is looked at, and the two tokens whose logits are compared."""

from collections.abc import Collection
from dataclasses import replace

from fcdb.analysis.lens import Tokens, token_ids_of
from fcdb.errors import NotFoundError, UsageError
from fcdb.store.folder import ExperimentFolder
from fcdb.store.lens import load_lens
from fcdb.store.selection import Selection

TOKEN_COLUMNS = ["correct_token_id", "incorrect_token_id"]
NAME_TOKENS = "Name two tokens, as in tokens=[' Yes', ' No'] or --token ' Yes' --token ' No'"


def has_answers(folder: ExperimentFolder) -> bool:
    """Return whether the queries have a right and a wrong answer of their own."""
    return set(TOKEN_COLUMNS) <= set(folder.manifest.coordinates)


def named_tokens(folder: ExperimentFolder, tokens: Tokens | None) -> list[int] | None:
    """Return the ids of the two tokens that the user named, if any."""
    if tokens is None:
        return None
    ids: list[int] = token_ids_of(tokens, load_lens(folder.lens_folder)).tolist()
    if len(ids) != 2 or ids[0] == ids[1]:
        raise UsageError(f"A logit difference needs two different tokens. {NAME_TOKENS}.")
    return ids


def select_run(
    folder: ExperimentFolder, ids: Collection[str] | None, run: str | None, tokens: list[int] | None
) -> Selection:
    """Return one run of each query that has it: by default `query`, or else the only one.

    Its `TOKEN_COLUMNS` hold the named `tokens`, or else the first tokens in which the query's
    answers differ, or else NaN.
    """
    selection = Selection.of(folder, ids, TOKEN_COLUMNS if has_answers(folder) else [])
    names = selection.run_names
    if run is None and len(names) > 1 and "query" not in names:
        raise UsageError(f"The queries have several runs. Give --run one of {', '.join(names)}.")
    if run is not None and run not in names:
        raise NotFoundError(f"There is no run {run!r}. Choose from {', '.join(names)}.")
    selection = selection.with_runs(*[run] if run else ["query"] if len(names) > 1 else names)
    selection = selection.only(selection.runs["query_id"])
    if selection.queries.empty:
        raise UsageError("No stored query is selected. Check --where and --run.")
    queries = selection.queries.reindex(columns=["partition", *TOKEN_COLUMNS])
    if tokens:
        queries[TOKEN_COLUMNS] = tokens
    return replace(selection, queries=queries)
