"""Reading stored activations as labelled arrays, or as batches for training."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Annotated, Any

from fcdb.errors import UsageError
from fcdb.operation import Doc, operation
from fcdb.parameters import (
    Layer,
    Over,
    Readout,
    Seed,
    SeveralLayers,
    Site,
    SiteName,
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

    Notes
    -----
    Only the layers that you select are read, but the columns of every selected query are held in
    memory. Queries come in the order of their set. Write `states["query"]` for their ids, because
    `states.query` is a method of xarray. Layers have the coordinate `depth`. Pairs also have
    `prompt`, `domain`, `category` and the three answers' token ids, and labelled statements and
    responses have a `label` of 1, 0 or NaN. `head_out`, `q`, `k` and `v` add the dimension `head`.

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

    Notes
    -----
    The experiment must store every token. A token that several runs share appears in each of them.
    The array is read a chunk at a time, so a reduction needs little memory. Above about two million
    tokens the coordinates are lazy too, so compute one before you group or select by it.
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
    The variables that `exp.run` returns, with the further dimensions `query` and `run`.

    Notes
    -----
    Shorter runs are padded on the right: values with NaN, `token_id` with -1 and texts with "".
    More than 50 million padded tokens are refused, so select queries with `where`, or use
    `token_states`.
    """
    from fcdb.store.labelled import Labelled
    from fcdb.store.token_scan import token_capture

    view = exp._view(site, where, run)
    everything = Labelled(view.selection(), view.reserved).dataset()
    return everything if site is None else everything[[token_capture(exp.manifest, site).variable]]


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

    Notes
    -----
    `attention` is (block, head, token, source), where `token` attends to `source`. If only the
    readouts' attention is stored, it is (block, readout, head, source). Tokens have the coordinates
    `token_id`, `text`, `segment` and `span`, and sources have `source_text` and `source_span`.
    `n_stem` is the number of tokens before the answer.

    A site that is not as wide as the residual stream has its own last dimension, such as `neuron`
    for `mlp_act`. Where several heads share each key, `k` and `v` have `key_head` in place of
    `head`. `layer` covers the layers of every site, and a site is NaN at a layer that it lacks. So
    select layers by number, with `.sel`. An encoder's `attention` is rebuilt from `q` and `k`.
    """
    from fcdb.store.labelled import Labelled

    labelled = Labelled(exp._one_run(query_id, run), exp.study.reserved_names)
    return labelled.dataset(in_memory=True).isel(query=0, run=0)


@operation()
def batches(
    exp: "ExperimentHandle",
    layer: Layer = None,
    size: Annotated[int, Between(1, 10**9)] = 4096,
    *,
    layers: SeveralLayers = None,
    sites: str | Sequence[str] | Mapping[str, Any] | None = None,
    labels: str | Sequence[str] | None = None,
    shuffle: bool = True,
    seed: Seed = 0,
    site: Site = None,
    where: WhereTokens = None,
    run: Runs = None,
    skip_first: Annotated[bool, Doc("Leave out position 0.")] = False,
    epochs: Small = 1,
    drop_last: bool = False,
    rank: Annotated[int, Between(0)] = 0,
    world_size: Small = 1,
    buffer_mb: Small = 400,
) -> "Batches":
    """Stream token states in batches, for training an SAE, a transcoder or a probe.

    Each stored token comes once in an epoch, so a prefix that runs share is not repeated. The
    workers of a PyTorch DataLoader split the batches among themselves.

    Parameters
    ----------
    size
        The number of tokens in a batch.
    sites
        Several sites, in place of `site`. Each is read at `layer` or `layers`. A dict gives each
        site its own layer or list of layers, as in {"resid": 6, "mlp_out": [6, 7]}.
    labels
        A column of `queries`, `runs`, `tokens` or another table, or a list of columns, to yield for
        each token. TABLE.COLUMN names the table too. A token that several runs share then comes
        once for each of them, with that run's labels.
    shuffle
        Shuffle the tokens. Otherwise they come in the order in which they are stored.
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
        The size of the buffer in which tokens are shuffled, in megabytes.

    Returns
    -------
    An iterable of float32 arrays (size, unit). Each loop over it starts again, in the same order.
    With `layers`, an array is (size, layer, unit), with the layers in the order given. With
    `sites`, a batch is a dict of such arrays by each site's full name. With `labels`, it is a pair
    of those states and an array of labels, or a dict of arrays for a list of columns. Row n is the
    same token in all of them.

    Notes
    -----
    Labels are read at the call. They are int64, bool or float64, or else Python strings, whose
    sorted values are in the iterable's `classes`. A missing one is None, or NaN, which makes its
    column float64. To leave those tokens out, pass a condition such as where="tag IS NOT NULL". A
    label of tokens takes up to 8 bytes of memory for each token, and any other as much for each
    run.

    The same store and options always give the same batches, and each epoch has its own order. The
    heads of `head_out` are concatenated.

    To shuffle, chunks of about half a megabyte are drawn at random from the whole store until the
    buffer is full. Each chunk's tokens are then spread over all of the buffer's batches. A larger
    buffer puts more texts in each batch, which matters most for a wide site such as `mlp_act`. The
    buffer is enlarged to four batches if it would hold fewer. Batches are read ahead in threads.

    For a DataLoader, import torch before this call and pass `batch_size=None`. Each worker has its
    own buffer, and the order depends on the number of workers. The workers also split the tokens
    inside an IterableDataset of your own, so do not split them again.

    In distributed training, let any ingest finish first, because each process selects the tokens
    that are stored when it makes this call.

    Examples
    --------
    >>> for batch in DataLoader(exp.batches(layer=6), batch_size=None):  # doctest: +SKIP
    ...     train_on(batch)
    """
    from fcdb.store.batch_labels import Label
    from fcdb.store.batches import BatchContents, Batches, BatchOptions
    from fcdb.store.parquet import TOKEN_LISTS

    options = BatchOptions(size, shuffle, seed, epochs, drop_last, rank, world_size, buffer_mb)
    by_site = _layers_by_site(exp, layer, layers, site, sites)
    first_site, first_layers = next(iter(by_site.items()))
    view = exp._view(first_site, where, run)
    scan = view.scan(first_layers if isinstance(first_layers, int) else first_layers[0])
    scan = scan.without_first() if skip_first else scan

    def read(column: str) -> Label:
        from fcdb.analysis.probes.label_rows import column_cells

        # As in `token_states`, `text` is the token's own, although `queries` can have one too.
        source = f"tokens.{column}" if column in TOKEN_LISTS.values() else column
        return Label.read(scan, column, column_cells(view, source))

    found: Label | dict[str, Label] | None = None
    if labels is not None:
        found = read(labels) if isinstance(labels, str) else {c: read(c) for c in _names(labels)}
    contents = BatchContents(by_site, sites is not None, found)
    return Batches(scan, contents, options, **exp._coverage())


def _names(labels: Any) -> list[str]:
    names = list(labels) if isinstance(labels, Iterable) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise UsageError(
            f"labels must be a column's name or a list of names, not {labels!r:.80}. To add values "
            "as a column, use `annotate`."
        )
    return names


def _layers_by_site(
    exp: "ExperimentHandle", layer: int | None, layers: Any, site: str | None, sites: Any
) -> dict[str, int | list[int]]:
    """Return the stored layer, or the list of them, that `batches` reads of each site."""
    from fcdb.store.layer_choice import stored_layers_in_order
    from fcdb.store.sites import site_name
    from fcdb.store.token_scan import stored_layer

    manifest, found = exp.manifest, dict[str, int | list[int]]()
    if site is not None and sites is not None:
        raise UsageError("Give either site or sites.")
    if (layer is not None) + (layers is not None) + isinstance(sites, Mapping) > 1:
        raise UsageError("Give the layers in one way: as layer, as layers, or in a dict of sites.")
    asked: list[tuple[Any, Any, Any]]
    if isinstance(sites, Mapping):
        asked = [
            (name, each, None) if isinstance(each, Integral | None) else (name, None, each)
            for name, each in sites.items()
        ]
    else:
        names = sites.replace(" ", "").split(",") if isinstance(sites, str) else sites
        names = names if isinstance(names, Iterable) else [names or exp._view(site).site]
        asked = [(name, layer, layers) for name in names]
    if not asked:
        raise UsageError(f"sites needs at least one name, not {sites!r}.")
    for name, one, several in asked:
        view = exp._view(site_name("sites", name))
        capture = view.every_token()
        if view.site in found:
            raise UsageError(f"sites names {view.site} twice. Give it once, with a list of layers.")
        found[view.site] = (
            stored_layer(manifest, capture, one)
            if several is None
            else stored_layers_in_order(manifest, several, view.site)
        )
    return found
