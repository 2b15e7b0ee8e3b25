"""A circuit as it is stored: the tables `edges` and `faithfulness`."""

from dataclasses import dataclass
from typing import Self

import pandas as pd
import pyarrow as pa

from fcdb.analysis.statistics import MIN_QUERIES
from fcdb.errors import NotFoundError, UsageError
from fcdb.store.folder import ExperimentFolder
from fcdb.store.results import parts_of, read_part

ATTRIBUTION, INTEGRATED, RANDOM = "attribution", "integrated_gradients", "random"
MAX_SHORTFALL = 0.02
N_LISTED = 10


def circuit_key(name: str | None) -> str:
    """Return the key under which a circuit is stored in `edges` and `faithfulness`."""
    return "circuit" if name is None else f"circuit:{name}"


@dataclass(frozen=True, eq=False, repr=False)
class Circuit:
    """The result of `circuit`: the edges' scores, and the faithfulness of the top-ranked edges.

    `edges` has a row for each edge and scoring method. `faithfulness` has a row for each method and
    number of edges, with the share of the model's behaviour that those edges keep.
    """

    edges: pd.DataFrame
    faithfulness: pd.DataFrame
    scored: list[str]
    """The queries on which the edges were scored."""
    held_out: list[str]
    """The queries on which faithfulness was measured."""

    @classmethod
    def read(cls, folder: ExperimentFolder, name: str | None = None) -> Self:
        """Read the stored circuit with this name, or raise NotFoundError."""
        key = circuit_key(name)
        if not (record := parts_of(folder, "faithfulness").get(key)):
            called = "" if name is None else f" named {name!r}"
            raise NotFoundError(
                f"Experiment {folder.name!r} has no circuit{called}. Run `fcdb circuit`."
            )
        edges, curves = (read_part(folder, table, key) for table in ("edges", "faithfulness"))
        return cls.of(edges, curves, record.parameters["scored"], record.parameters["held_out"])

    @classmethod
    def of(
        cls, edges: pa.Table, faithfulness: pa.Table, scored: list[str], held_out: list[str]
    ) -> Self:
        """Build a circuit from its rows of `edges` and `faithfulness`.

        `scored` and `held_out` are the ids of the queries behind the first and the second table.
        """
        frames = (
            rows.to_pandas().drop(columns="name", errors="ignore") for rows in (edges, faithfulness)
        )
        return cls(next(frames), next(frames), scored, held_out)

    def top(self, n_edges: int = N_LISTED, method: str = INTEGRATED) -> pd.DataFrame:
        """Return the `n_edges` edges with the largest absolute scores by `method`, best first."""
        if method not in (INTEGRATED, ATTRIBUTION):
            raise UsageError(f"method must be {INTEGRATED} or {ATTRIBUTION}, not {method!r}.")
        edges = self.edges[(self.edges["method"] == method) & (self.edges["rank"] <= n_edges)]
        return edges.sort_values("rank", ignore_index=True)

    @property
    def completeness(self) -> float:
        """The sum of the integrated-gradient scores of the embedding's edges, ideally 1."""
        edges = self.edges[self.edges["method"] == INTEGRATED]
        return float(edges.loc[edges["sender"] == "embedding", "score"].sum(min_count=1))

    def __repr__(self) -> str:
        whole = self.faithfulness.iloc[-1]
        scoring = (
            f"{whole['n_edges']:,} edges were scored on {len(self.scored):,} queries. With "
            f"integrated gradients, the embedding's sum to {self.completeness:.1%} of the effect."
        )
        if abs(self.completeness - 1) > MAX_SHORTFALL:
            scoring += "\nThat is too far from 100%, so give more --steps.\n"
            scoring += "More steps will not fix the rounding of half precision, or a gap near zero."
        testing = (
            f"On {len(self.held_out):,} held-out queries, {whole['metric']} is "
            f"{whole['model']:.2f} for the prompts and {whole['contrast']:.2f} for the contrast "
            "prompts.\nFaithfulness is the share of that gap which a circuit keeps."
        )
        if whole["n"] < MIN_QUERIES:
            testing += f"\nIt has no interval, which needs {MIN_QUERIES} held-out queries."
        elif pd.isna(whole["low"]):
            testing += (
                "\nThe gap is not clearly different from zero, so these shares say nothing. Check "
                "that the model does the task."
            )
        top = self.top()[["sender", "receiver", "score"]]
        curves = self.faithfulness.pivot(index="n_edges", columns="method", values="faithfulness")
        tables = (
            t.to_string(index=False, float_format="{:z.3f}".format)
            for t in (top, curves.reset_index())
        )
        return "\n\n".join([scoring, next(tables), testing, next(tables)])
