"""The queries that the study's analyses work on."""

from dataclasses import replace

import pandas as pd

from fcdb.store.folder import ExperimentFolder
from fcdb.store.manifest import Manifest, not_stored
from fcdb.store.selection import Selection, coordinate_columns
from fcdb.studies.forced_completion.tables import QUERY_COLUMNS


def study_selection(folder: ExperimentFolder) -> Selection:
    """Return every committed query, without the user's own columns.

    Of multiple choice, it has the pair that each query was given, as `correct` and `incorrect`.
    """
    own = QUERY_COLUMNS.names
    selection = Selection.of(folder, columns=[c for c in coordinate_columns(folder) if c in own])
    if folder.manifest.settings.kind != "choices":
        return selection
    pairs = folder.queries(["query_id", "answer", "wrong_choice"]).set_index("query_id").dropna()
    stored = "choice_" + pairs.astype(int).astype(str)
    names = {"query": pd.Series("query", pairs.index)}
    names |= {"correct": stored["answer"], "incorrect": stored["wrong_choice"]}
    paired = selection.only(pairs.index).renamed(names)
    # The unpaired queries' NULLs had made floats of these.
    whole = dict.fromkeys(["correct_token_id", "incorrect_token_id"], int)
    return replace(paired, queries=paired.queries.astype(whole))


def has_pairs(manifest: Manifest) -> bool:
    """Return whether `study_selection` has a correct and an incorrect run for each query."""
    return manifest.settings.kind in ("pairs", "choices")


def require_every_state(folder: ExperimentFolder) -> None:
    if not folder.manifest.has_every_state:
        raise not_stored(
            f"The paper's analyses need resid at every layer and token, but {folder.name!r} "
            "has less",
            "--sites resid --tokens all, and no --layers",
        )
