"""The queries that the study's analyses work on."""

from fcdb.store.folder import ExperimentFolder
from fcdb.store.manifest import not_stored
from fcdb.store.selection import Selection, coordinate_columns
from fcdb.studies.forced_completion.study import ForcedCompletion


def study_selection(folder: ExperimentFolder) -> Selection:
    """Return every committed query, without the user's own columns."""
    own = ForcedCompletion.columns.names
    return Selection.of(folder, columns=[c for c in coordinate_columns(folder) if c in own])


def require_every_state(folder: ExperimentFolder) -> None:
    if not folder.manifest.has_every_state:
        raise not_stored(
            f"The paper's analyses need resid at every layer and token, but {folder.name!r} "
            "has less",
            "--sites resid --tokens all, and no --layers",
        )
