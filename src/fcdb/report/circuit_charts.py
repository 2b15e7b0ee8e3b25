"""The figures of a circuit: its graph, and its faithfulness by size."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fcdb.errors import UsageError
from fcdb.patching.circuit_tables import ATTRIBUTION, INTEGRATED, RANDOM, Circuit
from fcdb.patching.options import DRAWN_EDGES
from fcdb.report.charts import Chart, Curves, Series
from fcdb.report.results import Results
from fcdb.report.style import (
    BLACK,
    BLUE,
    FIGURE_WIDTH,
    GREEN,
    GREY,
    ORANGE,
    VERMILLION,
    WHITE,
)
from fcdb.store.lens import Values

MAX_DRAWN_EDGES = 500
ROW_HEIGHT = 0.36
FORMATS = (".png", ".svg", ".pdf")
_INPUTS = {"q": ("query", ORANGE), "k": ("key", GREEN), "v": ("value", BLUE), "": ("other", GREY)}
# How far an edge may bulge, and a node's half width and height, in the graph's units.
_BENDS = np.array([0, *(sign * 0.035 * n for n in range(1, 8) for sign in (1, -1))])
_NODE_REACH = (0.06, 0.38)
_METHODS = {INTEGRATED: BLUE, ATTRIBUTION: VERMILLION, RANDOM: GREY}


@dataclass(frozen=True, eq=False)
class Graph(Chart):
    """A chart of a circuit's edges, from the embedding up. An edge's width shows its effect."""

    rows: pd.DataFrame
    """The rows of the table `edges` to draw."""

    @classmethod
    def of(cls, circuit: Circuit, n_edges: int = DRAWN_EDGES, method: str = INTEGRATED) -> Self:
        """Return the graph of a circuit's `n_edges` strongest edges, as `method` ranks them."""
        _require_legible(n_edges)
        rows = circuit.top(n_edges, method)
        return cls(f"The top {len(rows)} edges, by {method.replace('_', ' ')}", rows)

    def numbers(self) -> pd.DataFrame:
        return self.rows

    @property
    def size(self) -> tuple[float, float]:
        levels = self._levels()
        return max(FIGURE_WIDTH, 0.6 * max(map(len, levels))), 1.2 + ROW_HEIGHT * len(levels)

    def _levels(self) -> list[list[str]]:
        """Return the names of the nodes in each row of the drawing, from the bottom up."""
        nodes = pd.Series(sorted({*self.rows["sender"], *map(_node, self.rows["receiver"])}))
        return [list(level) for _, level in nodes.groupby(nodes.map(_depth))]

    def _places(self) -> dict[str, tuple[float, float]]:
        """Return each node's x and y coordinates."""
        places = {}
        for y, level in enumerate(levels := self._levels()):
            # Rows are staggered, so that a long edge seldom runs through other nodes.
            shift = 0.5 if y in (0, len(levels) - 1) else 0.1 + 0.8 * (y * 0.618 % 1)
            for n, node in enumerate(level):
                places[node] = ((n + shift) / len(level), float(y))
        return places

    def _draw(self, ax: Axes) -> None:
        places, style = self._places(), {"boxstyle": "round", "fc": WHITE, "ec": GREY}
        for node, (x, y) in places.items():
            ax.text(x, y, node, ha="center", va="center", size=8, color=BLACK, bbox=style)
        largest = self.rows["effect"].abs().max() or 1.0
        ends = zip(self.rows["sender"], map(_node, self.rows["receiver"]), strict=True)
        for edge, curve in zip(self.rows.itertuples(), _curves(places, ends), strict=True):
            ax.plot(
                *curve.T,
                "--" if edge.score < 0 else "-",
                color=_INPUTS[edge.receiver.partition(":")[2]][1],
                lw=0.4 + 4 * abs(edge.effect) / largest,
                alpha=0.8,
            )
        ax.set(xlim=(-0.06, 1.06), ylim=(-0.6, max(y for _, y in places.values()) + 0.6))
        ax.set_axis_off()
        keys = [Line2D([], [], color=colour, label=name) for name, colour in _INPUTS.values()]
        keys.append(Line2D([], [], color=GREY, ls="--", label="negative"))
        ax.legend(
            handles=keys,
            loc="upper center",
            bbox_to_anchor=(0.5, 0),
            ncols=len(keys),
            frameon=False,
            fontsize=8,
            columnspacing=1,
        )


def _curves(
    places: dict[str, tuple[float, float]], ends: Iterable[tuple[str, str]]
) -> Iterator[Values]:
    """Yield the points of each edge, with the least bend that avoids the other nodes.

    `places` has each node's coordinates, and `ends` each edge's sender and receiver nodes.
    """
    shares, taken = np.linspace(0, 1, 60)[:, None], defaultdict[tuple[str, str], list[int]](list)
    bulges = _BENDS[:, None, None] * 4 * shares * (1 - shares) * [1, 0]
    for pair in ends:
        curves = (1 - shares) * places[pair[0]] + shares * places[pair[1]] + bulges
        others = np.array([at for node, at in places.items() if node not in pair]).reshape(-1, 2)
        is_behind = (np.abs(curves[:, :, None] - others) < _NODE_REACH).all(3).any(1)
        faults = is_behind.sum(1) + (np.abs(curves[:, :, 0] - 0.5) > 0.55).any(1) * len(places)
        faults[taken[pair]] += len(places)  # One sender can feed a query, a key and a value.
        taken[pair].append(best := int(faults.argmin()))
        yield curves[best]


def _node(receiver: str) -> str:
    """Return the node of a receiver such as "9.6:q", without the name of its input."""
    return receiver.partition(":")[0]


def _depth(node: str) -> float:
    """Return a key that sorts nodes from the embedding up to the logits.

    It is the block's number for a head, and half more for the block's MLP.
    """
    if node.startswith("mlp"):
        return int(node.removeprefix("mlp")) + 0.5
    return {"embedding": -1, "logits": np.inf}.get(node) or int(node.partition(".")[0])


@dataclass(frozen=True, eq=False)
class Faithfulness(Curves):
    """A chart of a circuit's faithfulness against its number of edges, for each method."""

    @classmethod
    def of(cls, circuit: Circuit) -> Self:
        rows = circuit.faithfulness.rename(columns={"value": "kept", "faithfulness": "value"})
        by_method = rows[rows["n_edges"] > 0].groupby("method")
        columns = ["n_edges", "value", "low", "high", "n"]
        lines = [
            Series(method.replace("_", " "), by_method.get_group(method)[columns], colour, ".-")
            for method, colour in _METHODS.items()
        ]
        title = f"Circuits on {len(circuit.held_out):,} held-out queries"
        return cls(title, "Faithfulness", lines, 1.0, "n_edges", "Edges in the circuit")

    def _draw(self, ax: Axes) -> None:
        super()._draw(ax)
        ax.set_xscale("log")
        ax.xaxis.set_major_formatter("{x:,.0f}")


def _require_legible(n_edges: int) -> None:
    if n_edges not in range(1, MAX_DRAWN_EDGES + 1):
        raise UsageError(f"A graph can show 1 to {MAX_DRAWN_EDGES} edges, not {n_edges!r}.")


def require_drawable(file: Path, n_edges: int) -> None:
    """Raise UsageError unless `save_figure` can draw `n_edges` edges and save them to `file`."""
    _require_legible(n_edges)
    if not file.parent.is_dir():
        raise UsageError(f"There is no folder {file.parent}. Create it, or change `--figure`.")
    if file.suffix.lower() not in FORMATS:
        raise UsageError(f"The figure {file.name} must end in {', '.join(FORMATS)}.")


def save_figure(circuit: Circuit, file: Path, n_edges: int = DRAWN_EDGES) -> None:
    """Save a figure with a circuit's graph on the left and its faithfulness on the right."""
    graph, curves = Graph.of(circuit, n_edges), Faithfulness.of(circuit)
    (width, height), (beside, _) = graph.size, curves.size
    figure = Figure((1.3 * width + beside, max(height, curves.size[1])), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[1.3 * width, beside])
    graph.draw(left)
    curves.draw(right).set_box_aspect(0.8)
    figure.savefig(file, dpi=150)


def stored_circuit(results: Results) -> Circuit:
    """Read an experiment's stored circuit, with a warning if it is stale."""
    circuit = Circuit.read(results.folder)
    results.sql("FROM faithfulness LIMIT 0")
    return circuit
