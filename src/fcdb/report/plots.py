"""The report's figures as `exp.plot`. Each draws on the given axes, or on new ones."""

from collections.abc import Callable

from matplotlib.axes import Axes

from fcdb.errors import UsageError
from fcdb.patching.circuit_tables import INTEGRATED
from fcdb.patching.options import DRAWN_EDGES
from fcdb.report.charts import Chart
from fcdb.report.circuit_charts import Faithfulness, Graph
from fcdb.report.parts import PLACES, Figure
from fcdb.report.results import Results
from fcdb.report.sections import (
    attention,
    categories,
    commitment,
    geometry,
    knowledge,
    patching,
    probes,
    rejection,
    transfer,
)
from fcdb.studies.forced_completion.tables import READOUTS
from fcdb.validation import validated


def _checked(readout: str) -> str:
    if readout not in READOUTS:
        raise UsageError(f"There is no readout {readout!r}. Use 'answer' or 'end'.")
    return readout


def draw(chart: Chart, ax: Axes | None) -> Axes:
    """Draw a chart on these axes, or on new ones of its own size."""
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=chart.size, layout="constrained")[1]
    return chart.draw(ax)


@validated
class Plots:
    """The paper's figures. Bands are 95% intervals unless their label says otherwise."""

    def __init__(self, results: Callable[[], Results]) -> None:
        self._results = results

    def _plot(self, figure: Figure, ax: Axes | None, readout: str = "answer") -> Axes:
        chart = figure.chart(self._results(), _checked(readout))
        return draw(chart.at(PLACES[readout]) if len(figure.readouts) > 1 else chart, ax)

    def commitment(self, ax: Axes | None = None, *, readout: str = "answer") -> Axes:
        """Draw κ in the correct run by category, and in the other: the paper's Figures 2 and 4B."""
        return self._plot(commitment.COMMITMENT, ax, readout)

    def geometry(self, ax: Axes | None = None, *, readout: str = "answer") -> Axes:
        """Draw the two cosines and the norm ratio."""
        return self._plot(geometry.GEOMETRY, ax, readout)

    def displacements(self, ax: Axes | None = None, *, readout: str = "answer") -> Axes:
        """Draw the paper's Figure 4A from the measured angle and length ratio at four depths."""
        return self._plot(geometry.DISPLACEMENTS, ax, readout)

    def probes(self, ax: Axes | None = None, *, readout: str = "answer") -> Axes:
        """Draw the left of the paper's Figure 3, under each fold scheme, with the baselines."""
        return self._plot(probes.PROBES, ax, readout)

    def transfer(self, ax: Axes | None = None, *, readout: str = "answer") -> Axes:
        """Draw AUROC within and across domains: the right of the paper's Figure 3."""
        return self._plot(transfer.TRANSFER, ax, readout)

    def transfer_matrix(self, ax: Axes | None = None, *, readout: str = "answer") -> Axes:
        """Draw AUROC for each pair of domains, at the last layer."""
        return self._plot(transfer.MATRIX, ax, readout)

    def cross_transfer(self, ax: Axes | None = None, *, readout: str = "answer") -> Axes:
        """Draw other experiments' probes on this one, beside the log-probability baseline."""
        return self._plot(transfer.CROSS_TRANSFER, ax, readout)

    def attention(self, ax: Axes | None = None, *, readout: str = "answer") -> Axes:
        """Draw the deep keywords' share of the attention on keywords."""
        return self._plot(attention.ATTENTION, ax, readout)

    def deep_against_neutral(self, ax: Axes | None = None, *, readout: str = "answer") -> Axes:
        """Draw how far deep queries differ from neutral ones, in each measure."""
        return self._plot(categories.DEEP_AGAINST_NEUTRAL, ax, readout)

    def random_token(self, ax: Axes | None = None) -> Axes:
        """Draw how like an unrelated word each answer moves the state, and the difference."""
        return self._plot(rejection.RANDOM_TOKEN, ax)

    def surprise(self, ax: Axes | None = None) -> Axes:
        """Draw each query's asymmetry against how much likelier its correct answer is."""
        return self._plot(rejection.SURPRISE, ax)

    def circuit(
        self, ax: Axes | None = None, *, n_edges: int = DRAWN_EDGES, method: str = INTEGRATED
    ) -> Axes:
        """Draw the stored circuit's top edges as a graph."""
        return draw(Graph.of(patching.stored_circuit(self._results()), n_edges, method), ax)

    def faithfulness(self, ax: Axes | None = None) -> Axes:
        """Draw how much of the model's behaviour circuits of each size keep, beside random ones."""
        return draw(Faithfulness.of(patching.stored_circuit(self._results())), ax)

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
        patching.require_stored(results := self._results(), chosen)
        return draw(patching.heat_map(results, chosen), ax)
