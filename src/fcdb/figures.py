"""`exp.plot`: the figures for any experiment, together with those of the paper's study."""

from collections.abc import Sized
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes

from fcdb.analysis.probes.label_rows import require_one_meaning, run_values
from fcdb.errors import NotFoundError, UsageError
from fcdb.handles import DatabaseHandle, ExperimentHandle
from fcdb.operations.attention import attention
from fcdb.operations.compare import compare
from fcdb.parameters import Count, SiteName
from fcdb.patching.circuit_tables import INTEGRATED
from fcdb.patching.options import DRAWN_EDGES
from fcdb.report.charts import ColourScale, HeatMap
from fcdb.report.circuit_charts import Faithfulness, Graph, stored_circuit
from fcdb.report.result_charts import Scatter, attribution_map, comparison_chart, probe_curves
from fcdb.report.results import Results
from fcdb.report.style import literal
from fcdb.store.folder import ExperimentFolder
from fcdb.store.labelled import Labelled
from fcdb.store.manifest import describe_layers, not_stored
from fcdb.store.patterns import rebuildable_blocks
from fcdb.store.sites import ATTENTION
from fcdb.store.token_scan import require_runs
from fcdb.studies.forced_completion.report.figures import PaperFigures
from fcdb.validation import Between, validated


@validated
class Figures(PaperFigures):
    """An experiment's figures, available as `exp.plot`.

    Each method draws on the matplotlib axes `ax`, or on a new figure, and returns the axes.
    """

    def __init__(self, experiment: ExperimentHandle) -> None:
        self._experiment = experiment

    def pca(
        self,
        by: str | None = None,
        layer: int | None = None,
        *,
        readout: str | None = None,
        site: SiteName | None = None,
        where: str | None = None,
        run: str | None = None,
        over: str | None = None,
        components: tuple[int, int] = (1, 2),
        skip_first: bool | None = None,
        max_points: Count = 5000,
        ax: Axes | None = None,
    ) -> Axes:
        """Draw a scatter plot of the runs' vectors on two principal components.

        Parameters
        ----------
        by
            The column that colours the points: "run", one of `queries`, or one of a saved table.
            Write TABLE.COLUMN if several tables have it. The default is one colour.
        layer
            The layer to read. It can be left out if only one is stored.
        readout
            Which token's vector stands for a run, such as "last", or how to pool, such as "mean".
        site
            The site to read. The default is the first that is stored.
        where
            A SQL condition that selects queries.
        run
            The name of the only run to draw. The default is every run.
        over
            A SQL condition that selects the tokens to pool.
        components
            The components on the x and y axes, counted from 1.
        skip_first
            Leave out runs that are read at position 0, whose states are usually outliers. The
            default is to do so, unless the activations were imported to keep them.
        max_points
            The most runs to draw. With more, a seeded sample of the queries is used.
        ax
            The axes to draw on. The default is a new figure.

        Returns
        -------
        The matplotlib axes.
        """
        exp, folder = self._experiment, self._experiment.folder
        if not isinstance(components, Sized) or len(components) != 2:
            raise UsageError("Give two components, counted from 1, as in components=(1, 2).")
        for number in components:
            Between(1)("components", number)
        selection: dict[str, Any] = {"site": site, "where": where, "run": run, "over": over}
        found = exp.pca(
            layer,
            max(components),
            readout=readout,
            skip_first=skip_first,
            max_rows=max_points,
            **selection,
        )
        about, rows = found.attrs, found[["query_id", "run"]]
        x, y = (found[f"pc{n}"] for n in components)
        shares = about["explained"]
        xlabel, ylabel = (f"PC {n} ({shares[n - 1]:.0%} of the variance)" for n in components)
        title = "{site} at layer {layer}, {readout}".format_map(about)
        title += f", by {literal(by)}" if by else ""
        if n_empty := about.get("n_empty_runs"):
            title += f"\n{n_empty:,} runs with no token to pool are left out"
        rows = rows.assign(x=x, y=y, value=_values_of(folder, rows, by))
        return Scatter(title, xlabel, ylabel, rows, by).draw(ax)

    def attribution(
        self,
        run: str | None = None,
        *,
        heads: bool = True,
        name: str | None = None,
        ax: Axes | None = None,
    ) -> Axes:
        """Draw a heat map of mean direct logit attribution, by block and head.

        Run `exp.attribution` first.

        Parameters
        ----------
        run
            The run whose attribution is drawn. The default is `query`, or else the only one stored.
        heads
            Show each head. If False, or if none is stored, show each block's attention and MLP.
        name
            The name under which the attribution was stored, if it was given one.
        ax
            The axes to draw on. The default is a new figure.

        Returns
        -------
        The matplotlib axes.
        """
        return attribution_map(self._experiment.folder, run, name, heads).draw(ax)

    def attention_map(
        self,
        query_id: str | int,
        run: str | None = None,
        *,
        block: int,
        head: int | None = None,
        positions: slice | None = None,
        ax: Axes | None = None,
    ) -> Axes:
        """Draw a heat map of the attention weights of one run, in one block.

        If only the readouts' attention is stored, the map has a row for each readout. The colour
        scale ignores position 0, on which most heads put much of their weight.

        Parameters
        ----------
        query_id
            The query's id.
        run
            The run's name. The default is the query's first run.
        block
            The block, counted from 0. A negative number counts back from the end.
        head
            The head, counted from 0. The default is the mean over heads.
        positions
            The token positions to show, as in `slice(0, 9)`. The default is all.
        ax
            The axes to draw on. The default is a new figure.

        Returns
        -------
        The matplotlib axes.
        """
        weights = self._attention(query_id, run, block, head)
        texts = pd.Index(weights["source_text"].values, name="Attends to")
        shown = slice(None) if positions is None else positions
        if not isinstance(shown, slice) or texts[shown].empty:
            raise UsageError(f"positions must be a slice of 0 to {len(texts)}, as in slice(0, 9).")
        if "token" in weights.dims:
            is_visible = np.tri(len(texts), dtype=bool) | self._experiment.manifest.is_encoder
            values = np.where(is_visible, weights, np.nan)
            cells = pd.DataFrame(values, texts.rename("Token"), texts).iloc[shown, shown]
        else:
            readouts = pd.Index(weights["readout"].values, name="Readout")
            cells = pd.DataFrame(weights.values, readouts, texts).iloc[:, shown]
        later = cells.to_numpy()[:, np.arange(len(texts))[shown] > 0]
        highest = float(np.nanmax(later, initial=0)) or 1
        heads = "mean of heads" if head is None else f"head {head}"
        title = f"{literal(str(query_id))}: block {int(weights['block'])}, {heads}"
        return HeatMap(title, "Attention weight", cells, ColourScale("Blues", 0, highest)).draw(ax)

    def _attention(
        self, query_id: str | int, run: str | None, block: int, head: int | None
    ) -> xr.DataArray:
        """Read one block's attention weights, with dimensions (token or readout, source)."""
        exp = self._experiment
        capture, rebuilt = exp.manifest.find(ATTENTION, "pair"), rebuildable_blocks(exp.manifest)
        if capture is None and not rebuilt:
            raise not_stored("Attention is not stored", "`--attention all`")
        n_blocks, n_heads = exp.manifest.shape.n_layers, exp.manifest.shape.n_heads
        Between(-n_blocks)("block", block)
        if block < 0:
            block += n_blocks
        if block not in (blocks := sorted({*rebuilt, *(capture.layers if capture else ())})):
            stored = describe_layers(blocks)
            raise NotFoundError(f"No attention is stored for block {block}. Choose from {stored}.")
        if head not in (None, *range(n_heads)):
            raise NotFoundError(f"There is no head {head!r}. Choose from 0 to {n_heads - 1}.")
        selection = exp._query(query_id)
        present = selection.runs["run"].tolist()
        run = run or present[0]
        require_runs([run], present)
        if block in rebuilt:
            weights = attention(exp, query_id, run, layers=block, heads=head).sel(block=block)
        else:
            labelled = Labelled(selection.with_runs(run), exp.study.reserved_names)
            weights = labelled.dataset()[ATTENTION].isel(query=0, run=0).sel(block=block).compute()
        return weights.mean("head") if head is None else weights.sel(head=head)

    def cka(
        self, other: xr.DataArray | ExperimentHandle | str | None = None, ax: Axes | None = None
    ) -> Axes:
        """Draw a heat map of the CKA similarity between each pair of layers.

        Parameters
        ----------
        other
            The array that `db.compare` returned, or an experiment or its name to compare with. The
            default is to compare this experiment's layers with each other.
        ax
            The axes to draw on. The default is a new figure.

        Returns
        -------
        The matplotlib axes.
        """
        exp, result = self._experiment, other
        if isinstance(result, ExperimentHandle | str | None):
            result = compare(DatabaseHandle(exp.path.parent), exp, result, save=False)
        if getattr(result, "dims", ()) != ("layer", "other_layer") or not result.attrs:
            raise UsageError("Give an experiment's name, or the whole array from db.compare.")
        about = result.attrs
        title = f"{about['site']}, {about['readout']}, over {about['n_queries']:,} queries"
        names = about["experiment"], about["other_experiment"]
        return comparison_chart(title, result.to_pandas(), *names).draw(ax)

    def probe(self, result: xr.Dataset, ax: Axes | None = None) -> Axes:
        """Plot a probe's score by layer, with its 95% interval, its baseline and chance.

        A dot marks each layer whose corrected p-value is 0.05 or less.

        Parameters
        ----------
        result
            The Dataset that `exp.probe` returned.
        ax
            The axes to draw on. The default is a new figure.

        Returns
        -------
        The matplotlib axes.
        """
        return probe_curves(result, ax)

    def circuit(
        self, ax: Axes | None = None, *, n_edges: int = DRAWN_EDGES, method: str = INTEGRATED
    ) -> Axes:
        """Draw the top edges of the circuit that `exp.circuit` stored, as a graph.

        Parameters
        ----------
        ax
            The axes to draw on. The default is a new figure.
        n_edges
            The number of edges to draw, from 1 to 500.
        method
            The scores that rank the edges: "integrated_gradients" or "attribution".

        Returns
        -------
        The matplotlib axes.
        """
        return Graph.of(stored_circuit(Results(self._experiment.folder)), n_edges, method).draw(ax)

    def faithfulness(self, ax: Axes | None = None) -> Axes:
        """Plot the stored circuit's faithfulness against its size, beside random circuits.

        At a faithfulness of 1, the circuit does as well as the whole model.

        Parameters
        ----------
        ax
            The axes to draw on. The default is a new figure.

        Returns
        -------
        The matplotlib axes.
        """
        return Faithfulness.of(stored_circuit(Results(self._experiment.folder))).draw(ax)


def _values_of(folder: ExperimentFolder, rows: pd.DataFrame, column: str | None) -> pd.Series:
    """Return the value of a column for each of `rows`, matched by `query_id` and `run`.

    If `rows` has that column already, its own values are returned. Return None if `column` is None.
    """
    if column is None or column in rows:
        return rows.get(column)
    if column not in folder.query_columns():
        return rows.merge(run_values(folder, column), "left", ["query_id", "run"])["value"]
    require_one_meaning(folder, column)
    cells = folder.queries(["query_id", column]).set_index("query_id")[column]
    cells = cells.map(lambda cell: str(cell.tolist()) if isinstance(cell, np.ndarray) else cell)
    return rows["query_id"].map(cells)
