"""Storing the features that a sparse autoencoder finds."""

from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from fcdb.operation import Flag, command, operation
from fcdb.parameters import (
    Name,
    OneRun,
    ReplaceCostly,
    Save,
    Scheduler,
    SiteName,
    TextFormat,
    WhereTokens,
)
from fcdb.printing import print_json, print_records
from fcdb.store.tables import QueryCoverage, Table
from fcdb.terminal import Reporter

if TYPE_CHECKING:
    from fcdb.handles import ExperimentHandle
    from fcdb.store.folder import ExperimentFolder

_SHOWN = ("sae", "site", "layer", "centred", "n_tokens", "n_features", "fvu", "l0", "n_dead")


def _coverage(folder: "ExperimentFolder") -> QueryCoverage | None:
    """Return how many queries the least complete SAE covers, or None if every SAE covers all.

    An SAE whose rows of `features` are missing covers none, which marks the tables as partial.
    """
    from fcdb.store.results import parts_of, read_part
    from fcdb.store.staleness import stored_query_ids

    n_stored, encoded = len(stored_query_ids(folder)), parts_of(folder, "features")
    counts = [
        read_part(folder, "saes", name).to_pylist()[0].get("n_queries") if name in encoded else 0
        for name in parts_of(folder, "saes")
    ]
    fewest = min((count for count in counts if count is not None), default=n_stored)
    return QueryCoverage(fewest, n_stored, fewest == 0) if fewest < n_stored else None


_table = partial(Table, made_by="fcdb encode", is_costly=True, coverage=_coverage)
FEATURES = _table(
    "features", "query_id:text run:text position:int sae:text feature:int value:float32"
)
SAE_FEATURES = _table(
    "sae_features", "sae:text feature:int n_active:int mean_value max_value direction:vector"
)
SAES = _table(
    "saes",
    """sae:text source:text origin:text digest:text format:text architecture:text
    site:text layer:int output_layer:int
    readout:text condition:text centred:bool centred_because:text input_scale
    n_features:int n_tokens:int fvu l0 n_dead:int mismatch:text run:text n_queries:int
    output_site:text""",
)


@operation(stores_results=True)
def encode(
    exp: "ExperimentHandle",
    sae: Annotated[Any, Flag("--sae")],
    *,
    name: Name = None,
    site: SiteName | None = None,
    layer: int | None = None,
    where: WhereTokens = None,
    run: OneRun = None,
    readout: str | None = None,
    centre: bool | None = None,
    input_scale: float | None = None,
    force: bool = False,
    save: Save = True,
    replace: ReplaceCostly = False,
    scheduler: Scheduler = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Store the features that a sparse autoencoder (SAE) or a transcoder finds in each token.

    The active features go to the table `features`, each feature's decoder direction and statistics
    to `sae_features`, and a description of the SAE to `saes`.

    Parameters
    ----------
    sae
        A folder or file of SAELens, sparsify, Gemma Scope or Llama Scope, or OWNER/REPO/FOLDER on
        the Hugging Face hub. In Python, also a dict of arrays, or an SAE that SAELens, sparsify or
        dictionary_learning has loaded, which is checked against its own `encode`.
    name
        The SAE's name in the tables. The default is the name of its folder or file.
    site
        The site that the SAE reads. It is needed only if the SAE's config does not say.
    layer
        The layer that the SAE reads. It is needed only if the SAE's config does not say.
    readout
        Encode only this token of each run, such as last. The default is every token.
    centre
        Subtract each state's mean over units before encoding. The default follows the SAE's
        training.
    input_scale
        A factor by which the states are multiplied before the SAE encodes them.
    force
        Encode even if the SAE's config has unknown options, or names another site or model.

    Returns
    -------
    The SAE's row of `saes`. `fvu` is the fraction of variance that it leaves unexplained, and
    `mismatch` says how the tokens differ from those that it was trained on, if they do.

    Notes
    -----
    `fvu` is the squared reconstruction error divided by the states' variance: 0 is perfect, and 1
    is no better than the mean state. `l0` is the mean number of active features on a token, and
    `n_dead` counts the features that are active on none. `fvu` and `l0` leave out position 0, whose
    state is often tens of times as long as the others. The features of position 0 are still stored,
    so add `position > 0` to SQL that ranks by value.

    An SAE that is given from memory is named `sae`. A different SAE from another place with the
    same name gets a number, as in `layers.5-2`. Repeating a call does nothing while its features
    are current. They become stale when the experiment grows, until you encode again. A call that
    would put different features under an existing name needs `replace=True`.

    Because the decoder is stored, the direction `feature:NAME:N` works even after the SAE's files
    have moved. The SAE's weights are held in memory and the tokens are streamed, without torch.
    `features` gets about `l0` rows for each token, so a dense or untrained SAE makes a large table.

    The manual's page "SAE formats" lists the supported files, and how the site, centring and scale
    are decided.
    """
    from fcdb.analysis.features.encoding import Encoding, describe
    from fcdb.store.materialize import Output, Part, due_parts, materialize

    folder, reporter = exp.folder, Reporter(quiet)
    encoding = Encoding.of(
        partial(exp._view, where=where, run=run),
        sae,
        site,
        layer,
        readout,
        centre,
        input_scale,
        force,
    )
    name = name or encoding.default_name()
    described = Part(SAES, name, encoding.parameters | {"mismatch": encoding.row["mismatch"]})
    features = [
        Part(table, name, encoding.parameters, given=["digest"])
        for table in (SAE_FEATURES, FEATURES)
        if save
    ]
    replace = replace or not due_parts(folder, features)  # Only the description would change.

    def compute(output: Output) -> None:
        encoding.run(name, output.append, scheduler, reporter)

    result = materialize(folder, [described, *features], compute, replace=replace, save=save)
    # An earlier version stored fewer columns.
    row: dict[str, Any] = dict.fromkeys(SAES.schema.names) | result.read(SAES).to_pylist()[0]
    reporter.say(describe(row, is_new=result.is_new))
    return row


@command(encode, "encode", ["sae"])
def _encode(exp: "ExperimentHandle", call: "partial[Any]", output: TextFormat = "table") -> None:
    row = call(exp)
    if output == "json":
        return print_json(row)
    print_records([row], _SHOWN)
    if call.keywords.get("quiet") and row["mismatch"]:  # Otherwise `encode` has already said it.
        print(row["mismatch"])
