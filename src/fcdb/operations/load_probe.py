"""Taking a fitted probe out of the database."""

from typing import TYPE_CHECKING, Annotated

from fcdb.operation import Doc, operation
from fcdb.parameters import Layer, SiteName

if TYPE_CHECKING:
    from fcdb.handles import ExperimentHandle
    from fcdb.monitor import Probe


@operation()
def load_probe(
    exp: "ExperimentHandle",
    name: str,
    layer: Layer = None,
    *,
    site: Annotated[
        SiteName | None, Doc("The site, if the probe was fitted at several. The default is resid.")
    ] = None,
) -> "Probe":
    """Return one layer of a fitted probe, to score new states, save it or watch a model.

    Parameters
    ----------
    name
        The probe's name, which is by default its column. NAME=CLASS scores that class. The default
        is the second of two classes, and each of more than two.

    Returns
    -------
    A `fcdb.Probe`. It is a copy, which later changes to the experiment do not affect.

    Notes
    -----
    A stale probe is refused, and so is one whose estimator is not linear.

    Examples
    --------
    >>> exp.load_probe("correct", layer=12).save("correct.safetensors")  # doctest: +SKIP
    """
    from fcdb.analysis.directions import detached_probe
    from fcdb.monitor import Probe

    return detached_probe(exp.folder, name.removeprefix("probe:"), layer, site, Probe)
