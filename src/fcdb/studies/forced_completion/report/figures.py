"""The paper's figures, as methods of `exp.plot`."""

from collections.abc import Callable

from matplotlib.axes import Axes

from fcdb.errors import UsageError
from fcdb.report.parts import PLACES, Figure
from fcdb.report.results import Results
from fcdb.studies.forced_completion.report import (
    comparisons,
    forced_runs,
    knowledge,
    patching,
    probes,
)
from fcdb.studies.forced_completion.selection import has_pairs
from fcdb.studies.forced_completion.tables import READOUTS
from fcdb.validation import validated


def _checked(readout: str) -> str:
    if readout not in READOUTS:
        raise UsageError(f"There is no readout {readout!r}. Use 'answer' or 'end'.")
    return readout


@validated
class PaperFigures:
    """The paper's figures. Bands are 95% intervals unless their label says otherwise."""

    def __init__(self, results: Callable[[], Results]) -> None:
        self._results = results

    def _plot(self, figure: Figure, ax: Axes | None, readout: str = "answer") -> Axes:
        chart = figure.chart(self._results(), _checked(readout))
        if len(figure.readouts) > 1:
            chart = chart.at(PLACES[readout])
        return chart.draw(ax)

    def commitment(self, ax: Axes | None = None, *, readout: str = "answer") -> Axes:
        """Draw κ in the correct run by category, and in the other: the paper's Figures 2 and 4B."""
        return self._plot(forced_runs.COMMITMENT, ax, readout)

    def geometry(self, ax: Axes | None = None, *, readout: str = "answer") -> Axes:
        """Draw the two cosines and the norm ratio."""
        return self._plot(forced_runs.GEOMETRY, ax, readout)

    def displacements(self, ax: Axes | None = None, *, readout: str = "answer") -> Axes:
        """Draw the paper's Figure 4A from the measured angle and length ratio at four depths."""
        return self._plot(forced_runs.DISPLACEMENTS, ax, readout)

    def probes(self, ax: Axes | None = None, *, readout: str = "answer") -> Axes:
        """Draw the left of the paper's Figure 3, under each fold scheme, with the baselines."""
        return self._plot(probes.PROBES, ax, readout)

    def transfer(self, ax: Axes | None = None, *, readout: str = "answer") -> Axes:
        """Draw AUROC within and across domains: the right of the paper's Figure 3."""
        return self._plot(probes.TRANSFER, ax, readout)

    def transfer_matrix(self, ax: Axes | None = None, *, readout: str = "answer") -> Axes:
        """Draw AUROC for each pair of domains, at the last layer."""
        return self._plot(probes.MATRIX, ax, readout)

    def cross_transfer(self, ax: Axes | None = None, *, readout: str = "answer") -> Axes:
        """Draw other experiments' probes on this one, beside the log-probability baseline."""
        return self._plot(probes.CROSS_TRANSFER, ax, readout)

    def attention(self, ax: Axes | None = None, *, readout: str = "answer") -> Axes:
        """Draw the deep keywords' share of the attention on keywords."""
        return self._plot(forced_runs.ATTENTION, ax, readout)

    def deep_against_neutral(self, ax: Axes | None = None, *, readout: str = "answer") -> Axes:
        """Draw how far deep queries differ from neutral ones, in each measure."""
        return self._plot(comparisons.DEEP_AGAINST_NEUTRAL, ax, readout)

    def random_token(self, ax: Axes | None = None) -> Axes:
        """Draw how like an unrelated word each answer moves the state, and the difference."""
        return self._plot(knowledge.RANDOM_TOKEN, ax)

    def surprise(self, ax: Axes | None = None) -> Axes:
        """Draw each query's asymmetry against how much likelier its correct answer is."""
        return self._plot(knowledge.SURPRISE, ax)

    def query_lens(self, ax: Axes | None = None) -> Axes:
        """Draw κ before any answer is forced."""
        return self._plot(knowledge.QUERY_LENS, ax)

    def patching(
        self,
        ax: Axes | None = None,
        *,
        sweep: str = "mlp",
        readout: str = "answer",
        reverse: bool = False,
        heads: bool = False,
        variant: str | None = None,
        metric: str = "logit_diff",
    ) -> Axes:
        """Draw a heat map of one sweep's recovery of a metric, or else of its effect on that.

        `reverse` matters for heads alone, since other maps have a row for each direction.
        `heads` picks the resample of heads, where other sites were resampled too. `variant` picks
        a path's receivers, where there are several paths.
        """
        chosen = patching.Sweep(sweep, _checked(readout), reverse, heads, variant, metric)
        results = self._results()
        if not has_pairs(results.folder.manifest):
            raise results.inapplicable()
        patching.require_stored(results, chosen)
        return patching.heat_map(results, chosen).draw(ax)
