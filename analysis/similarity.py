"""Comparing the states of runs: nearest neighbours, principal components and CKA.

Linear centred kernel alignment (CKA) is from Kornblith et al. (2019). It is computed with the
unbiased estimator of HSIC from Song et al. (2012), because the usual, biased one is near 1 for
unrelated states whenever there are fewer rows than units.
"""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations_with_replacement, product
from math import isqrt
from typing import IO, Any

import numpy as np
import pandas as pd
import xarray as xr
from dask.system import CPU_COUNT
from numpy.typing import NDArray

from fcdb.analysis.hints import hints_for
from fcdb.errors import NotApplicableError, SettingsMismatchError
from fcdb.store.folder import ExperimentFolder
from fcdb.store.layout import VALUE_BYTES, Floats
from fcdb.store.parquet import QUERIES
from fcdb.store.plan import rows_in
from fcdb.store.shards import map_ahead
from fcdb.store.view import Readouts
from fcdb.terminal import Reporter

Doubles = NDArray[np.float64]
MIN_ROWS = 4
# The most values that one array of intermediate results holds.
MAX_VALUES = 2**24
# Rows that differ by less than this share of their length differ by rounding alone.
_ROUNDING = 1e-6


def nearest(
    readouts: Readouts, layer: int, vector: Floats, k: int, *, centred: bool, excluded: str | None
) -> pd.DataFrame:
    """Return the `query_id`, `run` and cosine `similarity` of the `k` runs nearest to `vector`.

    The runs of the query `excluded` are skipped. `centred` first subtracts the runs' mean state.
    A language model's position 0 is left out of that mean, which its large norm would dominate.
    """
    skip_first = readouts.selection.folder.manifest.skips_first()
    centre, is_later = np.zeros(len(vector)), readouts.positions >= skip_first

    def each_block(function: Callable[[slice], Doubles]) -> Iterator[Doubles]:
        return map_ahead(function, readouts.blocks, CPU_COUNT, CPU_COUNT)

    def total(queries: slice) -> Doubles:
        later = readouts.read(layer, queries)[is_later[queries].ravel()]
        return np.asarray(later.sum(0, dtype=np.float64))

    def cosines(queries: slice) -> Doubles:
        return _cosines(readouts.read(layer, queries), vector - centre, centre)

    if centred and is_later.any():
        centre += sum(each_block(total)) / is_later.sum()
    similarity = np.concatenate([np.empty(0), *each_block(cosines)])
    similarity[np.repeat(readouts.ids == excluded, is_later.shape[1])] = np.nan
    best = np.argsort(-similarity, kind="stable")[: min(k, np.isfinite(similarity).sum())]
    return readouts.labels(best).assign(similarity=similarity[best])


def _cosines(values: Floats, vector: NDArray[Any], centre: NDArray[Any]) -> NDArray[Any]:
    """Return the cosine of `vector` with each row of `values - centre`. Zero vectors give NaN."""
    shifted = values - centre
    lengths = np.sqrt(np.einsum("ru,ru->r", shifted, shifted) * (vector @ vector))
    return np.asarray((shifted @ vector / np.where(lengths > 0, lengths, np.nan)).clip(-1, 1))


def principal_components(
    readouts: Readouts, layer: int, n_components: int, *, max_rows: int, skip_first: bool
) -> tuple[pd.DataFrame, Floats, Floats]:
    """Return the runs' labels, coordinates (run, component) and explained variance ratios.

    With more than `max_rows` runs, a seeded sample of the queries is used. `skip_first` leaves out
    the runs whose state is read at position 0.
    """
    from sklearn.decomposition import PCA  # Slow to import, and needed only here.

    counts = (readouts.positions >= skip_first).sum(1)
    order = np.random.default_rng(0).permutation(len(counts))
    sample = np.sort(order[np.cumsum(counts[order]) <= max_rows])
    readouts = readouts.of_queries(readouts.ids[sample])
    cells = np.flatnonzero(readouts.positions >= skip_first)
    values = readouts.read(layer)[cells]
    if min(values.shape) <= n_components:
        raise NotApplicableError(
            f"Component {n_components} needs more runs and units than that, but there are "
            f"{len(values):,} runs with a state at {readouts.readout}"
            f"{_after_first(skip_first)}, and {values.shape[1]:,} units. Select more "
            "queries, or an earlier component."
        )
    if (values == values[0]).all():
        raise NotApplicableError(
            f"Every run has the same state at {readouts.readout} in layer {layer}, so there is "
            "nothing to draw. Choose a later layer, or another readout."
        )
    pca = PCA(n_components, svd_solver="arpack", random_state=0)
    return readouts.labels(cells), pca.fit_transform(values), pca.explained_variance_ratio_


def _after_first(skip_first: bool) -> str:
    """Return " after position 0" for use in a message if `skip_first` is set, and otherwise ""."""
    return " after position 0" if skip_first else ""


def compare_layers(
    first: Readouts, second: Readouts, *, skip_first: bool, reporter: Reporter
) -> xr.DataArray:
    """Return the CKA (layer, other_layer) of two experiments, over the queries that both have.

    `first` and `second` each select one run. `skip_first` leaves out states at position 0.
    """
    folders = [side.selection.folder for side in (first, second)]
    names = f"{folders[0].name!r} and {folders[1].name!r}"
    ids, others = (side.ids[side.positions[:, 0] >= skip_first] for side in (first, second))
    ids = ids[ids.isin(others)]
    [run], is_same_experiment = first.selection.run_names, folders[0] == folders[1]
    if len(ids) < MIN_ROWS:
        raise NotApplicableError(
            f"CKA needs {MIN_ROWS} queries or more, but {names} have {len(ids)} with the same id "
            f"and a state at {first.readout}{_after_first(skip_first)}. Ingest the same "
            "queries in both."
        )
    if not is_same_experiment:
        _require_same_texts(folders[0], folders[1], ids, run)
    if n_left_out := len(first.ids.union(second.ids)) - len(ids):
        reporter.say(
            f"{n_left_out:,} queries are left out: only one experiment has them, or they have no "
            f"state at {first.readout}{_after_first(skip_first)}."
        )
    sides = [side.of_queries(ids) for side in ([first] if is_same_experiment else [first, second])]
    layers = [
        map(partial(side.read, layer), side.blocks) for side in sides for layer in side.layers
    ]
    numbers = range(len(layers))
    values = linear_cka(
        layers,
        numbers[: len(first.layers)],
        numbers[-len(second.layers) :],
        reporter,
    )
    about = dict(experiment=folders[0].name, other_experiment=folders[1].name, n_queries=len(ids))
    about |= dict(site=first.site, readout=first.readout, run=run)
    coords = {"layer": first.layers, "other_layer": second.layers}
    return xr.DataArray(values, coords, name="cka", attrs=about)


def _require_same_texts(
    first: ExperimentFolder, second: ExperimentFolder, ids: "pd.Index[str]", run: str
) -> None:
    """Raise `SettingsMismatchError` unless the queries in `ids` have the same texts in both.

    Ids are often just row numbers, so equal ids do not show that two queries are the same.

    The texts of `run` are compared, and so are the places at which `max_tokens` cut them.
    """
    names = f"{first.name!r} and {second.name!r}"
    one, other = first.manifest.settings, second.manifest.settings
    common = [name for name in first.query_columns() if name in second.query_columns()]
    own = {*first.manifest.coordinates, *first.manifest.sql_only}
    # A user's study makes its texts from any of the user's columns.
    hints = hints_for(first.manifest.settings.kind)
    columns = [name for name in common if name in own and name in hints.text_columns]
    columns = columns or [name for name in common if name not in QUERIES.names]
    columns += [name for name in common if name == hints.run_columns.get(run)]
    rows, other_rows = (_rows(folder, ids, [*columns, "n_truncated"]) for folder in (first, second))
    if rows.equals(other_rows) and one.tokenizer == other.tokenizer:
        return
    rows, other_rows = (each.astype(object).map(_comparable) for each in (rows, other_rows))
    differs = (rows[columns] != other_rows[columns]).to_numpy()
    if differs.any():
        row, column = np.argwhere(differs)[0]
        raise SettingsMismatchError(
            f"{names} have different texts under {differs.any(1).sum():,} of their ids, such as "
            f"the {columns[column]} of {ids[row]!r}. Ingest the same queries in both, or choose "
            "those that agree with `--where`."
        )
    # Format 1 has no such column, because it never cut a text.
    n_cut, other_n_cut = (c["n_truncated"].map(lambda n: n or 0) for c in (rows, other_rows))
    is_cut_apart = (
        n_cut != other_n_cut if one.tokenizer == other.tokenizer else n_cut + other_n_cut > 0
    )
    if is_cut_apart.any():
        raise SettingsMismatchError(
            f"`--max-tokens` cut {is_cut_apart.sum():,} texts at different places in {names}. "
            "Shorten the texts before the ingest, or leave those out with "
            '`--where "n_truncated = 0"`.'
        )


def _rows(folder: ExperimentFolder, ids: "pd.Index[str]", columns: list[str]) -> pd.DataFrame:
    """Return some columns of the queries in `ids`, in that order."""
    wanted = rows_in(folder.committed(), ids)
    return folder.queries(["query_id", *columns], wanted).set_index("query_id").loc[ids]


def _comparable(cell: Any) -> Any:
    """Return a list as text, a missing value as "", and any other cell as it is."""
    return repr(cell.tolist()) if isinstance(cell, np.ndarray) else "" if pd.isna(cell) else cell


@dataclass(frozen=True, eq=False)
class _SpooledLayer:
    """One layer's states (row, unit) in a temporary file, to be reread for each pair of layers."""

    file: IO[bytes]
    offset: int
    n_rows: int
    mean: Doubles

    @classmethod
    def write(cls, file: IO[bytes], blocks: Iterable[Floats]) -> "_SpooledLayer":
        """Append blocks of rows to `file`, and return the layer that they form."""
        offset, n_rows, total = file.seek(0, 2), 0, np.zeros(1)
        for block in blocks:
            file.write(np.ascontiguousarray(block, np.float32).data)
            n_rows, total = n_rows + len(block), total + block.sum(0, dtype=np.float64)
        return cls(file, offset, n_rows, total / n_rows)

    @property
    def width(self) -> int:
        return len(self.mean)

    def centred(self, start: int, n_rows: int) -> Doubles:
        """Read up to `n_rows` rows from row `start`, and subtract the mean of all rows."""
        self.file.seek(self.offset + start * self.width * VALUE_BYTES)
        data = self.file.read(min(n_rows, self.n_rows - start) * self.width * VALUE_BYTES)
        return np.frombuffer(data, np.float32).reshape(-1, self.width) - self.mean

    def blocks(self, n_rows: int) -> Iterator[Doubles]:
        """Yield all the centred rows, `n_rows` at a time."""
        return (self.centred(start, n_rows) for start in range(0, self.n_rows, n_rows))


def linear_cka(
    layers: Iterable[Iterable[Floats]],
    first: Sequence[int],
    second: Sequence[int],
    reporter: Reporter,
) -> Doubles:
    """Return the linear CKA of each layer indexed by `first` with each layer indexed by `second`.

    Each of `layers` is given as blocks of (row, unit), and all have the same rows. The result is
    NaN for a layer whose rows are all equal.
    """
    with tempfile.TemporaryFile() as file:
        spooled = [_SpooledLayer.write(file, blocks) for blocks in layers]
        n, step = spooled[0].n_rows, max(MAX_VALUES // 4 // max(x.width for x in spooled), 1)
        squares = np.array(
            [np.concatenate([(b * b).sum(1) for b in x.blocks(step)]) for x in spooled]
        )
        pairs = {(min(pair), max(pair)) for pair in product(first, second)}
        pairs |= {(i, i) for i in (*first, *second)}
        widths = [spooled[i].width * spooled[j].width for i, j in pairs]
        cost_by_rows = n * (sum(x.width for x in spooled) + len(spooled) ** 2) / 2
        if sum(widths) < cost_by_rows and max(widths) <= MAX_VALUES:
            products = _products_by_units(spooled, pairs, step, reporter)
        else:
            products = _products_by_rows(spooled, step, reporter)
    totals = squares.sum(1)
    hsic = (
        products - squares @ squares.T * n / (n - 2) + np.outer(totals, totals) / (n - 1) / (n - 2)
    )
    varies = totals > n * _ROUNDING**2 * np.array([x.mean @ x.mean for x in spooled])
    varies &= hsic.diagonal() > 1e-9 * products.diagonal()  # Or else one row alone differs.
    lengths = np.sqrt(np.where(varies, hsic.diagonal(), np.nan))
    return np.asarray((hsic / np.outer(lengths, lengths))[np.ix_(first, second)])


def _products_by_rows(layers: list[_SpooledLayer], step: int, reporter: Reporter) -> Doubles:
    """Return |XᵀY|² for all pairs of layers, from their Gram matrices. This suits few rows.

    X and Y are two layers' centred states, the norm is Frobenius's, and `step` is the largest
    number of rows to read at once.
    """
    step = min(step, isqrt(MAX_VALUES // len(layers)))
    tiles = list(combinations_with_replacement(range(0, layers[0].n_rows, step), 2))
    products = np.zeros((len(layers), len(layers)))
    with reporter.progress("Comparing", len(tiles)) as advance:
        for i, j in tiles:
            grams = np.array([(x.centred(i, step) @ x.centred(j, step).T).ravel() for x in layers])
            products += grams @ grams.T * (1 if i == j else 2)
            advance(1)
    return products


def _products_by_units(
    layers: list[_SpooledLayer], pairs: set[tuple[int, int]], step: int, reporter: Reporter
) -> Doubles:
    """Return |XᵀY|² for `pairs` of layers, from their cross-covariances. This suits many rows.

    X and Y are two layers' centred states, the norm is Frobenius's, and `step` is the number of
    rows to read at once.
    """
    products = np.zeros((len(layers), len(layers)))
    with reporter.progress("Comparing", len(pairs)) as advance:
        for i, j in pairs:
            blocks = zip(layers[i].blocks(step), layers[j].blocks(step), strict=True)
            cross = sum(x.T @ y for x, y in blocks)
            products[i, j] = products[j, i] = np.vdot(cross, cross)
            advance(1)
    return products
