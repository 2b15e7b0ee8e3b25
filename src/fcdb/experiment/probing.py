"""Linear probes on any column."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Unpack

from fcdb.errors import UsageError
from fcdb.experiment.core import Core, experiment_in
from fcdb.keywords import checked_options, checks_keywords
from fcdb.probe_options import Method, ProbeKeywords, ProbeOptions
from fcdb.terminal import Reporter

if TYPE_CHECKING:
    import xarray as xr


@checks_keywords
class Probing(Core):
    def probe(
        self,
        column: str,
        *,
        method: Method | None = None,
        groups: str | Sequence[str] | None = None,
        test: Core | str | None = None,
        quiet: bool = False,
        **options: Unpack[ProbeKeywords],
    ) -> "xr.Dataset":
        """Fit a linear probe of a column at each layer, and return its held-out figures by layer.

        `score` is the balanced accuracy, or R² for a quantity, with an interval from `low` to
        `high`. `baseline` is the best score without the model, and `p` a permutation p-value that
        is corrected across layers. Rows with one value of a column in `groups` stay in one fold.
        `test` is another experiment of the same model, or its name, on which to score the probe.
        The options are those of `fcdb probe`.

        The figures are stored in `column_probes`, and "probe:COLUMN" then names the direction.
        """
        from fcdb.analysis.probes.column_probe import probe_column

        if not isinstance(column, str):
            raise UsageError("Give a column's name. To probe labels of your own, exp.save them.")
        checked = checked_options(ProbeOptions, {"method": method, "groups": groups, **options})
        tested = None if test is None else experiment_in(self._root, test)
        attrs = self._warn_if_unfinished()
        if tested is not None and (of_test := Core(tested)._warn_if_unfinished()):
            attrs["test_coverage"] = of_test["coverage"]
        result = probe_column(self._folder, column, tested, checked, Reporter(quiet))
        return result.assign_attrs(attrs)
