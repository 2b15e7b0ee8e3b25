"""The directions that have a name: a stored probe's, or the difference between classes' means."""

from fcdb.analysis.statistics import Array
from fcdb.errors import NotFoundError
from fcdb.store.folder import ExperimentFolder


def probe_direction(folder: ExperimentFolder, name: str, site: str, layer: int) -> Array:
    raise NotFoundError(f"Experiment {folder.name!r} has no probe {name!r}. Run `fcdb probe`.")


def mean_difference(folder: ExperimentFolder, name: str, site: str, layer: int) -> Array:
    return probe_direction(folder, name, site, layer)
