"""Scoring every stored token along a direction, to find the highest or to save them all."""

import hashlib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, tee
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from fcdb.analysis.directions import find_feature
from fcdb.analysis.scheduling import workers
from fcdb.errors import NotFoundError, UsageError
from fcdb.store.catalog import session
from fcdb.store.folder import ExperimentFolder
from fcdb.store.layout import MEAN, Floats, Indices, token_places
from fcdb.store.parquet import schema
from fcdb.store.sites import n_layers_of
from fcdb.store.staleness import require_current
from fcdb.store.token_scan import Piece, TokenScan, token_lists
from fcdb.store.view import Readouts, View
from fcdb.terminal import Reporter

# These enclose the scored token in its context. Texts almost never have them.
OPENING, CLOSING = "⟦", "⟧"
# A task holds only one chunk of states at a time, so it can be long.
TASK_VALUES = 2**24
_KEYS = ["query_id", "run"]
_NO_ROWS = schema("query_id:text run:text position:int score").empty_table()


@dataclass(frozen=True)
class Axis:
    """How a state is scored: by its dot product with a vector, or by the value of one unit."""

    along: Floats | int
    intercept: float = 0.0

    def scores(self, states: Floats) -> Floats:
        """Return the score of each of `states` (token, unit)."""
        if isinstance(self.along, int):
            return states[:, self.along]
        return states @ self.along + np.float32(self.intercept)

    def digest(self) -> str:
        """Return a short hash that identifies the vector or unit, and the intercept."""
        return hashlib.sha256(np.append(self.along, self.intercept).tobytes()).hexdigest()[:16]


@dataclass(frozen=True)
class TopK:
    """Which scored tokens to keep: the `k` highest or lowest, optionally one for each query."""

    k: int
    lowest: bool
    one_per_query: bool

    def best(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Return the rows to keep, sorted by `score`. Ties stay in their original order."""
        rows = rows.sort_values("score", ascending=self.lowest, kind="stable")
        rows = rows.drop_duplicates("query_id") if self.one_per_query else rows
        return rows.head(self.k).reset_index(drop=True)

    def beats(self, kept: NDArray[Any], scores: Floats) -> NDArray[np.bool_]:
        """Return whether each of `scores` could enter the top `k`, whose scores so far are `kept`.

        `kept` is sorted, best first. A tie goes to the score that was kept earlier.
        """
        if len(kept) < self.k:
            return np.full(len(scores), True)
        last = float(kept[-1])
        return ~(scores >= last if self.lowest else scores <= last)


def top_tokens(scan: TokenScan, axis: Axis, ranking: TopK, scheduler: str | None) -> pd.DataFrame:
    """Score every token of `scan` with `axis`, and return those that `ranking` keeps.

    The columns are `query_id`, `run`, `position` and `score`. A shared token appears once.
    """
    best: list[pd.DataFrame] = []
    pieces, given = tee(scan.pieces(TASK_VALUES // scan.width))
    # The explorer shows this progress. A terminal does not, since `top` prints only its rows.
    progress = Reporter(quiet=True).progress("Scanning the tokens", scan.n_tokens)
    with workers(scheduler) as pool, progress as advance:
        for wave in pool.waves(partial(_candidates, piece, axis, ranking) for piece in given):
            found, kept = [], best[0]["score"].to_numpy() if best else np.empty(0)
            # Labelling holds the GIL, so it is done here, and only for tokens that may be kept.
            for (rows, scores), piece in zip(wave, pieces, strict=False):
                if (is_better := ranking.beats(kept, scores)).any():
                    labels = piece.labels_at(rows[is_better])
                    found.append(labels.assign(score=scores[is_better].astype(float)))
                advance(len(piece))
            best = [ranking.best(pd.concat([*best, *found]))] if found else best
    return best[0] if best else _NO_ROWS.to_pandas()


def _scores(piece: Piece, axis: Axis) -> Floats:
    return piece.map(axis.scores)


def _candidates(piece: Piece, axis: Axis, ranking: TopK) -> tuple[Indices, Floats]:
    """Score one piece of a scan, and return the rows and scores of the tokens that may be kept."""
    scores, rows = _scores(piece, axis), np.arange(len(piece))
    ranks = scores if ranking.lowest else -scores
    if ranking.one_per_query:
        lengths = piece.run_lengths
        best = np.fmin.reduceat(ranks, np.cumsum(lengths) - lengths)
        rows = rows[ranks == np.repeat(best, lengths)]
    elif len(rows) > ranking.k:
        rows = rows[ranks <= np.partition(ranks, ranking.k - 1)[ranking.k - 1]]
    return rows, scores[rows]


def encoded_feature(
    folder: ExperimentFolder, spec: str, site: str | None, layer: int | None
) -> tuple[dict[str, Any], int]:
    """Look up "feature:SAE:N", and return the SAE's row of `saes` with the feature's number.

    The SAE's stored features must be current. A `site` or `layer` that is given must be the SAE's.
    """
    sae, number = find_feature(folder, spec)
    from_the_end = sae["layer"] - n_layers_of(sae["site"], folder.manifest.shape.n_layers)
    if site not in (None, sae["site"]) or layer not in (None, sae["layer"], from_the_end):
        raise UsageError(
            f"SAE {sae['sae']!r} read {sae['site']} at layer {sae['layer']}. Leave out "
            "`--site` and `--layer`."
        )
    require_current(folder, "features", sae["sae"], f"SAE {sae['sae']!r}")
    return sae, number


def feature_coverage(view: View, sae: dict[str, Any]) -> dict[str, str]:
    """Warn if the SAE did not encode all of the view's tokens, and return attrs that record this.

    Otherwise a token that was never encoded would look like one where the feature is inactive.
    `sae` is its row of `saes`. Raise `NotFoundError` if it encoded none of the view's tokens.
    """
    if not any(sae.get(name) for name in ("condition", "run", "readout")):
        return {}
    folder, site, layer = view.folder, sae["site"], sae["layer"]
    encoded = View.of(folder, site, sae["condition"], sae.get("run")).scan(layer, sae["readout"])
    # With a readout, only each run's token there is compared, since the others may not be stored.
    wanted = View.of(folder, site, view.where, view.runs)
    scan = wanted.scan(layer, None if wanted.tokens is not None else sae["readout"])
    n_wanted, n_both = int(scan.segments.lengths.sum()), scan.n_shared_with(encoded)
    limits = {"where": sae["condition"], "run": sae.get("run"), "readout": sae["readout"]}
    how = " and ".join(f"{name}={value!r}" for name, value in limits.items() if value)
    if n_wanted and not n_both:
        raise NotFoundError(
            f"SAE {sae['sae']!r} was encoded with {how}, which covers none of the selected tokens. "
            "Encode them too, under another `--name` or with `--replace`."
        )
    summary = f"{n_both:,} of {n_wanted:,} selected tokens"
    if n_both == n_wanted:
        return {"coverage": f"the token at {sae['readout']} of each run"} if sae["readout"] else {}
    warnings.warn(
        f"SAE {sae['sae']!r} was encoded with {how}, so this searches only {summary}.", stacklevel=4
    )
    return {"coverage": summary}


def top_of_feature(
    view: View, sae: str, feature: int, ranking: TopK, *, skip_first: bool
) -> pd.DataFrame:
    """Return the tokens with a feature's highest or lowest stored values, as `top_tokens` does.

    Only tokens where the feature is active are stored. A token that several runs share counts once.
    `skip_first` leaves out position 0.
    """
    folder, sql = view.folder, session(view.folder.root, view.folder.name).sql
    view.require_runs()
    order = f"value {'ASC' if ranking.lowest else 'DESC'}, query_id, run, position"
    first_of_query = f"QUALIFY row_number() OVER (PARTITION BY query_id ORDER BY {order}) = 1"
    statement = f"""
        SELECT query_id, run, position, value::DOUBLE AS score FROM features
        WHERE sae = $sae AND feature = $feature AND position >= $first AND {view.as_sql("features")}
        {first_of_query if ranking.one_per_query else ""}
        ORDER BY {order} LIMIT $limit"""
    given = dict(sae=sae, feature=feature, first=int(skip_first))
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
    """Add the column `context`: the text of each row's token in ⟦⟧, amid its neighbours.

    Up to `n_tokens` tokens are shown on each side. `rows` needs `query_id`, `run` and `position`.
    """
    contexts = []
    if len(rows):
        runs = pa.Table.from_pandas(_runs_of(folder, rows, ["partition"]))
        lists = token_lists(folder, runs, ["text"])["text"]
        for tokens, at in zip(lists, rows["position"], strict=True):
            start = max(at - n_tokens, 0)
            texts = tokens.values[start : at + n_tokens + 1].to_pylist()
            texts[at - start] = OPENING + texts[at - start] + CLOSING
            contexts.append("".join(texts))
    return rows.assign(context=pd.Series(contexts, rows.index, str))


def _runs_of(folder: ExperimentFolder, rows: pd.DataFrame, columns: list[str]) -> pd.DataFrame:
    """Join some `columns` of the table `runs` to `rows`, by query and run."""
    runs = folder.runs(folder.committed(), [*_KEYS, *columns], rows["query_id"].unique().tolist())
    return rows.merge(runs.to_pandas(), on=_KEYS, how="left")


def token_scores(scan: TokenScan, axis: Axis, scheduler: str | None) -> Iterator[pd.DataFrame]:
    """Yield the `query_id`, `run`, `position` and `score` of all the scan's tokens, in batches."""
    with workers(scheduler) as pool:
        waves = pool.waves(partial(_scores, piece, axis) for piece in scan.pieces())
        for piece, scores in zip(scan.pieces(), chain.from_iterable(waves), strict=True):
            for uses in piece.uses():
                yield uses.assign(score=scores[uses["row"]])


def run_scores(
    readouts: Readouts, layer: int, axis: Axis, scheduler: str | None
) -> Iterator[pd.DataFrame]:
    """Yield the `query_id`, `run`, `position` and `score` of each run's one state, in batches.

    A mean or a maximum has no position. A run with no token to read has neither that nor a score.
    """
    grid, blocks = readouts.selection.grid, readouts.blocks
    tasks = (partial(_scores_of_runs, layer, block, axis) for block in blocks)
    with workers(scheduler) as pool:
        waves = pool.waves_sharing(readouts, tasks)
        for block, scores in zip(blocks, chain.from_iterable(waves), strict=True):
            cells = np.flatnonzero(grid[block] >= 0)
            positions = pd.Series(readouts.positions[block].ravel()[cells], dtype="Int64")
            yield readouts.labels(block.start * grid.shape[1] + cells).assign(
                position=positions.mask((positions < 0) | (readouts.readout in (MEAN, "max"))),
                score=scores[cells],
            )


def _scores_of_runs(layer: int, queries: slice, axis: Axis, readouts: Readouts) -> Floats:
    return axis.scores(readouts.read(layer, queries))
