"""Comparing one experiment with another, for `Database.compare` and `exp.plot.cka`."""

from contextlib import nullcontext

import xarray as xr

from fcdb.analysis.comparisons import compare_layers, save_comparison
from fcdb.errors import SettingsMismatchError
from fcdb.experiment.core import Core
from fcdb.store.catalog import refresh_catalog
from fcdb.store.readouts import Readouts
from fcdb.store.result_parts import provenance_now
from fcdb.terminal import Reporter


def compare(
    first: Core,
    second: Core,
    *,
    readout: str | None = None,
    site: str | None = None,
    run: str | None = None,
    where: str | None = None,
    skip_first: bool = True,
    save: bool = True,
    quiet: bool = False,
) -> xr.DataArray:
    """Return CKA (layer, other_layer), and save it in the first experiment if asked."""
    kinds = first.manifest.settings.kind, second.manifest.settings.kind
    if kinds[0] != kinds[1]:
        raise SettingsMismatchError(
            f"{first.name!r} and {second.name!r} hold {' and '.join(kinds)}. "
            "Ingest the same queries in both."
        )
    folder, readout, site = first._folder, first._readout(readout), first._site(site)
    with folder.lock() if save else nullcontext():
        # Under this name, the rows go stale when the other experiment changes, and go with it.
        other = {"trained_on": [second.name, second._folder.data_version()]}
        record = provenance_now(folder, other | {"skip_first": skip_first})
        sides = [
            Readouts.of(e._folder, site, readout, e._query_ids(where)) for e in (first, second)
        ]
        # The runs of one query are not independent, which the unbiased estimator needs.
        run = run or sides[0].first_run
        one, two = (side.of_run(run) for side in sides)
        result = compare_layers(one, two, skip_first=skip_first, reporter=Reporter(quiet))
        result.attrs |= second._warn_if_unfinished() | first._warn_if_unfinished()
        if save:
            save_comparison(folder, result, where, record)
            refresh_catalog(folder.root)
    return result
