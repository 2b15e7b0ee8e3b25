"""Reading states as logits, with the plain logit lens or a fitted one."""

from typing import TYPE_CHECKING, Any

from fcdb.errors import UsageError
from fcdb.operation import operation
from fcdb.parameters import (
    Count,
    Name,
    OneRun,
    Replace,
    Save,
    Scheduler,
    Seed,
    SiteName,
    WhereTokens,
)
from fcdb.store.tables import Table
from fcdb.terminal import Reporter

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

    from fcdb.handles import ExperimentHandle
    from fcdb.store.lens import Lens

FITTED_LENSES = Table(
    "fitted_lenses",
    """layer:int kl_plain kl_fitted penalty n_fit:int n_test:int
    name:text condition:text readout:text run:text held_out seed:int""",
    "fcdb fit-lens",
)
LENS_MAPS = Table("lens_maps", "layer:int unit:int weights:vector bias name:text", "fcdb fit-lens")


@operation()
def load_lens(exp: "ExperimentHandle") -> "Lens":
    """Load the model's stored final norm and unembedding, for functions in `fcdb.analysis`."""
    from fcdb.store import lens

    return lens.load_lens(exp.folder.lens_folder)


@operation()
def lens(
    exp: "ExperimentHandle",
    states: "xr.DataArray",
    tokens: Any = None,
    *,
    fitted: bool | str = False,
) -> "xr.DataArray":
    """Apply the logit lens: pass states through the model's final norm and unembedding.

    Parameters
    ----------
    states
        Any array with the dimension `unit`, such as one from `states` or `token_states`.
    tokens
        The tokens whose logits are wanted, by id or by exact text, such as [" Paris", " London"].
        The default is the whole vocabulary.
    fitted
        First pass each state through the map that `fit_lens` stored for its layer. The states must
        be of `resid`, with their `layer` coordinate. For a lens that has a name, give that name. A
        stale lens is refused.

    Returns
    -------
    The array with `vocab` in place of `unit`. It is lazy if `states` is.
    """
    from fcdb.analysis.lens import apply_lens

    return apply_lens(_for_lens(exp, states, fitted), load_lens(exp), tokens=tokens)


@operation()
def lens_tokens(
    exp: "ExperimentHandle", states: "xr.DataArray", k: Count = 5, *, fitted: bool | str = False
) -> "pd.DataFrame":
    """List the tokens that the logit lens makes most likely, for each of some states.

    Parameters
    ----------
    states
        Any array with the dimension `unit`, such as one from `states` or `token_states`.
    k
        The number of tokens for each state.
    fitted
        Use a lens that `fit_lens` stored, as in `lens`.

    Returns
    -------
    A row for each state and `rank`, from 1. It has the states' other dimensions, and the token's
    `token_id`, `text` and `probability`. A state that is NaN has no rows.

    Examples
    --------
    >>> exp.lens_tokens(exp.states("last", where="query_id = 'q001'"), k=3)  # doctest: +SKIP
    """
    from fcdb.analysis.lens import likeliest_tokens
    from fcdb.frames import PrintableFrame

    return PrintableFrame.of(likeliest_tokens(_for_lens(exp, states, fitted), load_lens(exp), k))


def _for_lens(
    exp: "ExperimentHandle", states: "xr.DataArray", fitted: bool | str
) -> "xr.DataArray":
    """Return the states as the final norm is to read them, after any fitted map."""
    from fcdb.analysis.fitted_lens import to_last_layer
    from fcdb.analysis.lens import whole_states

    states = whole_states(states, load_lens(exp))
    if not fitted:
        return states
    return to_last_layer(states, exp.folder, fitted if isinstance(fitted, str) else None)


@operation(stores_results=True, command="fit-lens")
def fit_lens(
    exp: "ExperimentHandle",
    *,
    site: SiteName = "resid",
    where: WhereTokens = None,
    run: OneRun = None,
    readout: str | None = None,
    held_out: float = 0.2,
    seed: Seed = 0,
    name: Name = None,
    save: Save = True,
    replace: Replace = False,
    scheduler: Scheduler = None,
    quiet: bool = False,
) -> "pd.DataFrame":
    """Fit an affine map from each stored layer to the last, which makes early layers readable.

    The maps are ridge regressions. They are stored in `lens_maps`, for `lens(states, fitted=True)`.

    Parameters
    ----------
    site
        The site to read. Only resid can be read as logits.
    readout
        Use only this token of each run, such as last. The default is every token but the first.
    held_out
        The share of the queries on which the lens is tested.
    seed
        The seed for choosing the held-out queries.

    Returns
    -------
    The rows of `fitted_lenses`. For each layer, `kl_plain` and `kl_fitted` are the held-out KL
    divergences of the plain and the fitted lens from the model's own prediction, in nats.

    Notes
    -----
    The experiment must store the last layer and at least one other. The maps can be applied to
    states from any experiment of the same model, so one fit on a general corpus is enough.

    Each map predicts the change from a layer's state to the last layer's, so a strong penalty
    leaves the state as it is, plus the mean change. This is least squares, with one pass over the
    store for each layer. It is not the tuned lens, which minimises the KL divergence by gradient
    descent. Position 0 is left out, and the maps do not suit it. A shared prefix counts once.

    Of the queries that are not held out, a tenth choose each layer's penalty, by the squared error
    after the final norm, and the others fit the map. `where` restricts all three sets. The KL
    divergences are measured on up to 512 held-out tokens. A token is not used for testing if the
    text up to it also begins another query, as in a shared header or a duplicate.
    """
    from fcdb.analysis.fitted_lens import fit_layers, lens_key
    from fcdb.store.materialize import Output, Part, materialize

    exp.folder.require_causal_model()
    if site != "resid":
        raise UsageError(f"A lens reads resid, not {site}. Leave out `--site`.")
    if not 0 < held_out < 1:
        raise UsageError(
            f"`--held-out` is a share of the queries, between 0 and 1, not {held_out!r}."
        )
    exp._coverage()
    view = exp._view(site, where, run)
    options = {"readout": readout, "run": run, "held_out": held_out, "seed": seed}

    def compute(output: Output) -> None:
        for maps, scores in fit_layers(view, readout, held_out, seed, scheduler, Reporter(quiet)):
            output.append(LENS_MAPS, maps.assign(name=name))
            output.append(FITTED_LENSES, scores.assign(name=name, condition=where, **options))

    parameters = options | {"queries": view.fingerprint}
    parts = [Part(table, lens_key(name), parameters) for table in (FITTED_LENSES, LENS_MAPS)]
    result = materialize(view.folder, parts, compute, replace=replace, save=save)
    return result.read(FITTED_LENSES).to_pandas().loc[:, :"n_test"]
