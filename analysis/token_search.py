"""Scoring every stored token along a direction, to find the highest or to save them all."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from fcdb.analysis.features.directions import find_feature
from fcdb.analysis.jobs.scheduling import workers
from fcdb.errors import UsageError
from fcdb.keywords import require_count
from fcdb.store.catalog import refresh_catalog
from fcdb.store.folder import ExperimentFolder
from fcdb.store.layout import Floats, token_places
from fcdb.store.result_files import Provenance
from fcdb.store.result_parts import writing_part
from fcdb.store.tables import schema
from fcdb.store.token_scan import Piece, TokenScan, token_lists

# These enclose the scored token in its context. Texts almost never have them.
OPENING, CLOSING = "⟦", "⟧"
PROJECTIONS = schema(
    "projection:text site:text layer:int query_id:text run:text position:int score"
)
# A task holds only one chunk of states at a time, so it can be long.
TASK_VALUES = 2**24
_KEYS = ["query_id", "run"]
_NO_ROWS = schema("query_id:text run:text position:int score").empty_table()

# A vector to take the dot product with, or the number of one unit.
Axis = Floats | int


@dataclass(frozen=True)
class Ranking:
    """Which of the scored tokens to keep."""

    k: int
    lowest: bool
    one_per_query: bool

    def __post_init__(self) -> None:
        require_count("k", self.k)

    def best(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Return the best rows in order. Of equal ones, the earlier comes first."""
        rows = rows.sort_values("score", ascending=self.lowest, kind="stable")
        rows = rows.drop_duplicates("query_id") if self.one_per_query else rows
        return rows.head(self.k).reset_index(drop=True)


def unit_axis(scan: TokenScan, unit: int) -> int:
    require_count("unit", unit, least=0)
    if unit >= scan.width:
        raise UsageError(
            f"{scan.capture.site} has no unit {unit}. Choose from 0 to {scan.width - 1}."
        )
    return int(unit)


def top_tokens(
    scan: TokenScan, axis: Axis, ranking: Ranking, scheduler: str | None
) -> pd.DataFrame:
    """Return the `query_id`, `run`, `position` and `score` of the best tokens."""
    best: list[pd.DataFrame] = []
    pieces = scan.pieces(TASK_VALUES // scan.width)
    with workers(scheduler) as pool:
        for wave in pool.waves(partial(_best_of, piece, axis, ranking) for piece in pieces):
            best = [ranking.best(pd.concat([*best, *wave]))]
    return best[0] if best else _NO_ROWS.to_pandas()


def _scores(piece: Piece, axis: Axis) -> Floats:
    return piece.map(lambda values: values[:, axis] if isinstance(axis, int) else values @ axis)


def _best_of(piece: Piece, axis: Axis, ranking: Ranking) -> pd.DataFrame:
    scores, rows = _scores(piece, axis), np.arange(len(piece))
    if len(rows) > ranking.k and not ranking.one_per_query:
        ranks = scores if ranking.lowest else -scores
        rows = rows[ranks <= np.partition(ranks, ranking.k - 1)[ranking.k - 1]]
    return ranking.best(piece.labels_at(rows).assign(score=scores[rows].astype(float)))


def encoded_feature(
    folder: ExperimentFolder, spec: str, site: str | None, layer: int | None
) -> tuple[str, int]:
    """Return the SAE and the number in "feature:SAE:N". A given site or layer must be the SAE's."""
    row, number = find_feature(folder, spec)
    sae, n_layers = row["sae"], folder.manifest.shape.n_layers + (row["site"] == "resid")
    if site not in (None, row["site"]) or layer not in (
        None,
        row["layer"],
        row["layer"] - n_layers,
    ):
        raise UsageError(
            f"SAE {sae!r} read {row['site']} at layer {row['layer']}. Leave out the site and layer."
        )
    return sae, number


def top_of_feature(
    folder: ExperimentFolder,
    sql: Callable[[str, object], Any],
    feature: tuple[str, int],
    ranking: Ranking,
    *,
    ids: Collection[str] | None,
    run: str | None,
    skip_first: bool,
) -> pd.DataFrame:
    """Return what `top_tokens` does, from the values that `encode` stored."""
    order = f"value {'ASC' if ranking.lowest else 'DESC'}, query_id, run, position"
    first_of_query = f"QUALIFY row_number() OVER (PARTITION BY query_id ORDER BY {order}) = 1"
    statement = f"""
        SELECT query_id, run, position, value::DOUBLE AS score FROM features
        WHERE sae = $sae AND feature = $feature AND position >= $first
          AND run = coalesce($run, run)
          AND ($ids::TEXT[] IS NULL OR query_id IN (SELECT unnest($ids::TEXT[])))
        {first_of_query if ranking.one_per_query else ""}
        ORDER BY {order} LIMIT $limit"""
    given = dict(sae=feature[0], feature=feature[1], first=int(skip_first), run=run, ids=ids)
    limit = min(ranking.k, 2**40)
    while True:  # A shared token has a row for each of its runs, and must count once.
        rows: pd.DataFrame = sql(statement, given | {"limit": limit}).df()
        runs = _runs_of(folder, rows, ["path_starts", "path_lengths"])
        places = pd.Series([token_places(row)[row.position] for row in runs.itertuples()])
        distinct = rows[~places.duplicated().to_numpy()]
        if len(distinct) >= ranking.k or len(rows) < limit:
            return ranking.best(distinct)
        limit *= 16


def with_contexts(folder: ExperimentFolder, rows: pd.DataFrame, n_tokens: int) -> pd.DataFrame:
    """Add `context`: each token between two marks, with up to `n_tokens` on either side."""
    contexts = []
    if len(rows):
        runs = pa.Table.from_pandas(_runs_of(folder, rows, ["partition"]))
        lists = token_lists(folder, runs, ["text"])["text"]
        for tokens, at in zip(lists, rows["position"], strict=True):
            start = max(at - n_tokens, 0)
            texts = tokens.values[start : at + n_tokens + 1].to_pylist()
            texts[at - start] = OPENING + texts[at - start] + CLOSING
            contexts.append("".join(texts))
    return rows.assign(context=pd.Series(contexts, dtype=str))


def _runs_of(folder: ExperimentFolder, rows: pd.DataFrame, columns: list[str]) -> pd.DataFrame:
    """Return the rows with some columns of their runs."""
    runs = folder.runs(folder.committed(), [*_KEYS, *columns], rows["query_id"].unique().tolist())
    return rows.merge(runs.to_pandas(), on=_KEYS, how="left")


def save_projection(
    scan: TokenScan, axis: Axis, name: str, record: Provenance, scheduler: str | None
) -> None:
    """Store the score of every run's tokens in `projections`."""
    folder = scan.folder
    labels = {"projection": name, "site": scan.capture.site, "layer": scan.layer}
    with (
        folder.lock(),
        workers(scheduler) as pool,
        writing_part(folder, "projections", json.dumps(labels), PROJECTIONS, record) as append,
    ):
        waves = pool.waves(partial(_scores, piece, axis) for piece in scan.pieces())
        for piece, scores in zip(scan.pieces(), chain.from_iterable(waves), strict=True):
            for uses in piece.uses():
                append(uses.assign(score=scores[uses["row"]], **labels))
    refresh_catalog(folder.root)
