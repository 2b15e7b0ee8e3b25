"""Reading stored activations as labelled arrays, or as batches for training."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from fcdb.errors import NotFoundError
from fcdb.operation import Doc, operation
from fcdb.parameters import (
    Layer,
    Over,
    Readout,
    Seed,
    Site,
    SiteName,
    SkipFirst,
    Where,
    WhereTokens,
)
from fcdb.validation import Between

if TYPE_CHECKING:
    import xarray as xr

    from fcdb.handles import ExperimentHandle
    from fcdb.store.batches import Batches

Runs = Annotated[
    str | Sequence[str] | None, Doc("The name of a run to read, or several. The default is all.")
]
Small = Annotated[int, Between(1, 10**6)]


@operation()
def states(
    exp: "ExperimentHandle",
    readout: Readout = None,
    where: Where = None,
    *,
    site: Site = None,
    run: Runs = None,
    over: Over = None,
) -> "xr.DataArray":
    """Return one state vector for each run and layer, as a lazy labelled array.

    Without `over`, `mean` and `max` leave out position 0 and a template's own tokens.

    Returns
    -------
    An array (query, run, layer, unit), with the columns of `queries` as coordinates. A run that a
    query lacks is NaN. So is one of which `over` selects no token, and the attribute
    `n_empty_runs` counts those.

    Examples
    --------
    >>> exp.states("mean", over="span = 'assistant_1'").sel(layer=6)  # doctest: +SKIP
    """
    return exp._view(site, where, run).readouts(readout, over, columns=None).states


@operation()
def token_states(
    exp: "ExperimentHandle",
    layer: Layer = None,
    *,
    site: Site = None,
    where: WhereTokens = None,
    run: Runs = None,
) -> "xr.DataArray":
    """Return one layer's state at every token, as a lazy labelled array with no padding.

    Returns
    -------
    An array (token, unit) of the runs end to end, in the order of the query set. Each token has
    the coordinates `query_id`, `run`, `position`, `token_id`, `text`, `segment` and `span`, and the
    columns of its query.
    """
    from fcdb.store import token_states

    return token_states.token_states(exp._view(site, where, run), layer)


@operation()
def dataset(
    exp: "ExperimentHandle", where: Where = None, *, site: SiteName | None = None, run: Runs = None
) -> "xr.Dataset":
    """Return every token of every run at every layer, as lazy arrays that are padded with NaN.

    Parameters
    ----------
    site
        The only site to return. The default is every stored site, and attention.

    Returns
    -------
    The variables that `run` returns, with the further dimensions `query` and `run`.
    """
    from fcdb.store.labelled import Labelled
    from fcdb.store.token_scan import token_capture

    view = exp._view(site, where, run)
    everything = Labelled(view.selection(), view.reserved).dataset()
    return everything if site is None else everything[[token_capture(exp.manifest, site).name]]


@operation()
def run(exp: "ExperimentHandle", query_id: str | int, run: str | None = None) -> "xr.Dataset":
    """Load everything that is stored for one run of one query.

    Parameters
    ----------
    query_id
        The query's id.
    run
        The run's name. It can be left out if the query has only one.

    Returns
    -------
    A Dataset in memory, with `hidden` (layer, token, unit), the other stored sites, and any
    `attention`.
    """
    from fcdb.store.labelled import Labelled

    selection = exp._query(query_id)
    present = selection.runs["run"].tolist()
    name = present[0] if run is None and len(present) == 1 else run
    if name not in present:
        raise NotFoundError(
            f"Query {query_id!r} has no run {run!r}. Choose from {', '.join(present)}."
        )
    labelled = Labelled(selection.with_runs(str(name)), exp.study.reserved_names)
    return labelled.dataset(in_memory=True).isel(query=0, run=0)


@operation()
def batches(
    exp: "ExperimentHandle",
    layer: Layer = None,
    size: Annotated[int, Between(1, 10**9)] = 4096,
    *,
    shuffle: bool = True,
    seed: Seed = 0,
    site: Site = None,
    where: WhereTokens = None,
    run: Runs = None,
    skip_first: SkipFirst = False,
    epochs: Small = 1,
    drop_last: bool = False,
    rank: Annotated[int, Between(0)] = 0,
    world_size: Small = 1,
    buffer_mb: Small = 400,
) -> "Batches":
    """Stream one layer's token states in batches, for training an SAE or a probe.

    Each stored token comes once in an epoch, so a prefix that runs share is not repeated. The
    workers of a PyTorch DataLoader split the batches among themselves.

    Parameters
    ----------
    size
        The number of tokens in a batch.
    shuffle
        Mix the tokens. Otherwise they come in the order in which they are stored.
    seed
        The seed of the shuffle.
    epochs
        The number of passes over the tokens.
    drop_last
        Leave out an epoch's last batch if it is shorter than `size`.
    rank
        This process's number, from 0, in distributed training.
    world_size
        The number of training processes. With the same `seed`, each gets its own tokens, in equally
        many batches.
    buffer_mb
        The memory in which tokens are mixed, in megabytes.

    Returns
    -------
    An iterable of float32 arrays (size, unit). Each loop over it starts again, in the same order.

    Examples
    --------
    >>> for batch in DataLoader(exp.batches(layer=6), batch_size=None):  # doctest: +SKIP
    ...     train_on(batch)
    """
    from fcdb.store.batches import Batches, BatchOptions

    options = BatchOptions(size, shuffle, seed, epochs, drop_last, rank, world_size, buffer_mb)
    scan = exp._view(site, where, run).scan(layer)
    return Batches(scan.without_first() if skip_first else scan, options, **exp._coverage())
