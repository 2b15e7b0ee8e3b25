"""Comparing two experiments' layers."""

import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fcdb.errors import SettingsMismatchError
from fcdb.operation import command, operation
from fcdb.parameters import Name, Over, Readout, Replace, RowFormat, Save, Site, SkipFirst, Where
from fcdb.printing import print_records, print_rows, print_text
from fcdb.store.tables import Table
from fcdb.terminal import Reporter

if TYPE_CHECKING:
    import xarray as xr

    from fcdb.handles import DatabaseHandle

COMPARISONS = Table(
    "comparisons",
    """other_experiment:text site:text readout:text run:text condition:text
    layer:int other_layer:int cka n_queries:int pooled_over:text name:text""",
    "fcdb compare",
)


@operation(stores_results=True)
def compare(
    db: "DatabaseHandle",
    first: Any,
    second: Any = None,
    *,
    readout: Readout = None,
    site: Site = None,
    run: str | None = None,
    where: Where = None,
    over: Over = None,
    skip_first: SkipFirst = None,
    name: Name = None,
    save: Save = True,
    replace: Replace = False,
    quiet: bool = False,
) -> "xr.DataArray":
    """Compare two experiments' layers on the same texts, by unbiased linear CKA.

    Queries are matched by id, and must have the same texts. The values are stored in the first
    experiment's table `comparisons`.

    Parameters
    ----------
    first
        An experiment, or its name.
    second
        The experiment to compare it with. The default is the first itself.
    run
        The name of the run to compare in each query. The default is the first run.

    Returns
    -------
    An array (layer, other_layer). Its attributes say what was compared.

    Notes
    -----
    Linear centred kernel alignment (Kornblith et al., 2019) is 1 if one layer's vectors are a
    rotation, rescaling and shift of the other's, and about 0 if they are unrelated. The usual
    estimator is high even for noise when there are fewer texts than units, so the unbiased one is
    used, which can fall a little below 0. A layer whose vectors are all equal gives NaN.

    The two models may differ in width and tokenizer. Templates, prefixes and system prompts may
    differ too, so their effect can be measured. The call is refused if an id has different texts in
    the two experiments, or if `max_tokens` cut a text at different places. `site` and `readout`
    default to the first experiment's, and `where` applies to both. Only one run of each query is
    used, because a query's runs are not independent.

    Every matched query is used. The vectors are read once into a temporary file, which takes 4
    bytes for each query, layer and unit. A read-only database needs `save=False`.
    """
    from fcdb.analysis.similarity import compare_layers
    from fcdb.store.materialize import Part, materialize

    one, other = db[first], db[second or first]
    kinds = one.manifest.settings.kind, other.manifest.settings.kind
    skip_first = all(side.manifest.skips_first(skip_first) for side in (one, other))
    if kinds[0] != kinds[1] and not (one.manifest.origin or other.manifest.origin):
        raise SettingsMismatchError(
            f"{one.name!r} and {other.name!r} hold {' and '.join(kinds)}. "
            "Ingest the same queries in both."
        )
    own = one._view(site, where).readouts(readout, over)
    others = other._view(own.site, where).readouts(own.readout, over)
    # The runs of one query are not independent, which the unbiased estimator needs.
    run = run or own.first_run
    result = compare_layers(
        own.of_run(run), others.of_run(run), skip_first=skip_first, reporter=Reporter(quiet)
    )
    result.attrs |= other._coverage() | one._coverage()
    if save:
        about = result.attrs | {"condition": where, "pooled_over": over, "name": name}
        rows = result.to_dataframe().reset_index().assign(**about)
        key = [
            other.name,
            own.site,
            own.readout,
            run,
            where,
            *([over, name] if over or name else []),
        ]
        versions = {"trained_on": [other.name, other.folder.data_version()]}
        part = Part(COMPARISONS, json.dumps(key), versions | {"skip_first": skip_first})
        materialize(one.folder, [part], lambda out: out.append(COMPARISONS, rows), replace=replace)
    return result


@command(compare, "compare", ["first", "second"])
def _compare(db: "DatabaseHandle", call: Callable[..., Any], output: RowFormat = "table") -> None:
    result = call(db)
    if output != "table":
        return print_rows(result.to_dataframe().reset_index().assign(**result.attrs), output)
    heading = (
        "CKA over {n_queries:,} queries, of {site} at {readout}. Rows are layers of {experiment}, "
        "and columns of {other_experiment}."
    )
    print_text(heading.format(**result.attrs))
    cells = result.to_pandas().map(lambda value: f"{value:5.2f}".replace("nan", "  -"))
    print_records(cells.rename(columns="{:5}".format).reset_index().to_dict("records"))
