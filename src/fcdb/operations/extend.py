"""Adding layers and sites to an experiment."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fcdb.analysis.experts import unlisted_partitions
from fcdb.operation import command, operation
from fcdb.parameters import (
    Device,
    DeviceMap,
    Layers,
    SameModel,
    SiteNames,
    Tokenizer,
    TrustRemoteCode,
)
from fcdb.printing import print_text
from fcdb.terminal import Reporter

if TYPE_CHECKING:
    from fcdb.handles import ExperimentHandle


@operation()
def extend(
    exp: "ExperimentHandle",
    *,
    layers: Layers = None,
    sites: SiteNames = None,
    model: SameModel = None,
    tokenizer: Tokenizer = None,
    device: Device = None,
    device_map: DeviceMap = None,
    trust_remote_code: TrustRemoteCode = False,
    quiet: bool = False,
) -> Any:
    """Capture further layers or sites for the stored queries. This loads the model.

    Stored activations are not rewritten, and stored results stay current. The same call again
    finishes an interrupted one.

    Parameters
    ----------
    layers
        The layers to add, as in 6,9 or 8:16. The default is the layers that are stored.
    sites
        The sites to add, where attention counts as one. The default is the sites that are stored.

    Returns
    -------
    The experiment.

    Notes
    -----
    With both options, only those layers of those sites are added. They are stored for the same
    tokens and in the same precision as the others. Attention can get more blocks only if some is
    stored already.

    The model starts from the deepest stored layer of `resid` below the new ones, so adding layer 9
    to layer 6 runs three blocks. It starts from the tokens instead if the stored states are rounded
    to int8 or float16, if only readouts are stored, if the model has hooks, or if a trial shows
    that its later blocks need more than the residual stream.

    A later ingest that adds queries stores the new layers too, even with its original options.

    Examples
    --------
    >>> exp.extend(layers=9)  # doctest: +SKIP
    >>> exp.extend(layers=9, sites="mlp_act")  # doctest: +SKIP
    """
    from fcdb.model.options import device_for
    from fcdb.store.extending import layers_to_add
    from fcdb.store.materialize import writing
    from fcdb.store.projections import missing_projections

    exp.folder.require_model()
    place, reporter = device_for(device, device_map), Reporter(quiet)

    def is_due() -> bool:
        folder = exp.folder
        lacking = missing_projections(folder) or unlisted_partitions(folder)
        return bool(layers_to_add(folder.manifest, layers, sites) or lacking)

    with writing(exp.folder, is_due) as has_work:
        if has_work:
            from fcdb.ingest import extending
            from fcdb.model.identity import recorded_source

            folder = exp.folder
            folder.manifest.require_no_drop()
            source = recorded_source(folder, model, tokenizer, trust_remote_code)
            wanted = layers_to_add(folder.manifest, layers, sites)
            extending.extend(folder, wanted, source, place, reporter)
        else:
            reporter.say("Everything is stored already.")
    return exp


@command(extend, "extend", ["experiment"])
def _extend(exp: "ExperimentHandle", call: Callable[..., Any]) -> None:
    from fcdb.store.subsets import describe_choice

    print_text(f"{exp.name} now holds {describe_choice(call(exp).manifest.layers_by_site)}.")
