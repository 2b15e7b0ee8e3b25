"""Running an SAE over stored tokens, in memory that does not grow with their number."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, count
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from scipy import sparse

from fcdb.analysis.directions import output_site
from fcdb.analysis.features import fit
from fcdb.analysis.features.files import MEMORY, Origin, SaeSource, read_sae, require_same_as_module
from fcdb.analysis.features.formats import SavedSae, checked_positive
from fcdb.analysis.features.sae import Sae
from fcdb.analysis.scheduling import Workers, workers
from fcdb.errors import NotFoundError
from fcdb.store.layout import ranges
from fcdb.store.parquet import read_table
from fcdb.store.results import part_name, parts_of, result_file
from fcdb.store.sites import Capture
from fcdb.store.token_scan import Piece, TokenScan
from fcdb.store.view import View
from fcdb.terminal import Reporter

SAMPLE_TOKENS, SAMPLE_VALUES = 1024, 2**24
# A loaded SAE is compared with its own methods on at most this many tokens.
MAX_CHECKED_TOKENS = 256
# A task's result holds about this many features at most, even if every one is active.
TASK_VALUES = 2**21
ROWS_AT_ONCE = 2**19
Append = Callable[[pd.DataFrame], None]
Doubles = NDArray[np.float64]
# The array and the layer that an SAE's output is compared with.
_Target = tuple[Capture, int]


@dataclass(frozen=True, eq=False)
class Encoding:
    """An SAE, the stored tokens that it is to encode, and the settings to record with the result.

    Create one with `of`, which checks that the SAE suits the tokens.
    """

    sae: Sae
    origin: Origin
    scan: TokenScan
    parameters: dict[str, Any]
    """The parameters that determine the features."""
    row: dict[str, Any]
    """The SAE's row of `saes`, without its name and statistics."""

    @classmethod
    def of(
        cls,
        view_at: Callable[[str | None], View],
        source: SaeSource,
        site: str | None,
        layer: int | None,
        readout: str | None,
        centre: bool | None,
        input_scale: float | None,
        force: bool,
    ) -> Self:
        """Read the SAE in `source`, choose the tokens to encode, and check that the SAE suits them.

        `view_at` returns the user's selection at a given site. The other arguments are those of
        `Experiment.encode`.
        """
        saved, origin = read_sae(source)
        place = fit.choose_site_layer(
            view_at(site).folder.manifest, saved, site, layer, force=force
        )
        view = view_at(place.site)
        if not (scan := view.scan(place.layer, readout)).n_tokens:
            remedy = "Run its ingest again" if view.where is None else "Change the condition"
            raise NotFoundError(
                f"Experiment {view.folder.name!r} has no such tokens to encode. {remedy}."
            )
        sae, reason = _prepare_sae(saved, scan, centre, input_scale, force)
        if hasattr(source, "state_dict"):
            states = scan.read(scan.sample(min(MAX_CHECKED_TOKENS, sae.step)))
            require_same_as_module(
                source, saved, sae.as_trained(states) * np.float32(sae.input_scale)
            )
        output = fit.output_place(view.folder.manifest, saved, place)
        parameters = place._asdict() | {
            "digest": sae.digest(),
            "output_site": output.site if output and output.site != place.site else None,
            "output_layer": output.layer if output else None,
            "readout": readout,
            "run": view.runs and view.runs[0],
            "centred": sae.centred,
        }
        row = parameters | {
            "source": origin.label,
            "origin": origin.identity,
            "format": saved.format,
            "architecture": saved.architecture,
            "condition": view.where,
            "centred_because": reason,
            "input_scale": sae.input_scale,
            "n_features": sae.n_features,
            "n_queries": pc.count_distinct(scan.runs["query_id"]).as_py(),
            "mismatch": fit.training_mismatch(saved, scan),
        }
        return cls(sae, origin, scan, parameters | {"queries": view.fingerprint}, row)

    def default_name(self) -> str:
        """Return the name to store the SAE under: its source's name, with -2, -3, ... if needed.

        A name that is taken is reused only by the same SAE at the same site and layer.
        """
        folder, taken = self.scan.folder, parts_of(self.scan.folder, "saes")

        def is_own(name: str) -> bool:
            [row] = read_table(result_file(folder, "saes", part_name(name))).to_pylist()
            is_same_file = row["origin"] == self.origin.identity != MEMORY
            is_same = is_same_file or row["digest"] == self.row["digest"]
            return is_same and all(row[key] == self.row[key] for key in ("site", "layer"))

        names = chain([self.origin.name], (f"{self.origin.name}-{number}" for number in count(2)))
        return next(name for name in names if name not in taken or is_own(name))

    def run(
        self,
        name: str,
        append: Callable[[str, pd.DataFrame], None],
        scheduler: str | None,
        reporter: Reporter,
    ) -> None:
        """Encode the tokens, and produce the rows of `features`, `sae_features` and `saes`.

        `append` is called with a table's name and each batch of its rows. `name` labels the SAE.
        """
        sae, scan, layer = self.sae, self.scan, self.row["output_layer"]
        capture = scan.folder.manifest.find(output_site(self.row), scan.capture.axis)
        is_stored = capture is not None and layer in capture.layers and capture.width == sae.width
        target = (capture, layer) if capture and is_stored else None
        with workers(scheduler) as pool, reporter.progress("Encoding", scan.n_tokens) as advance:
            totals = write_features(
                sae, name, scan, target, pool, partial(append, "features"), advance
            )
        for rows in totals.by_feature(sae):
            append("sae_features", rows.assign(sae=name))
        append("saes", pd.DataFrame([self.row | {"sae": name} | totals.summary()]))


def _prepare_sae(
    saved: SavedSae, scan: TokenScan, centre: bool | None, input_scale: float | None, force: bool
) -> tuple[Sae, str]:
    """Return the SAE with its centring and input scale set, and the reason for the centring.

    Unless `force` is true, raise `UsageError` if a sample of the scan shows that the SAE lacks its
    input scale or belongs to another model.

    `centre` and `input_scale` are the user's settings, or None where the user gave none.
    """
    saved = replace(saved, sae=replace(saved.sae, input_norm=fit.input_norm(saved, scan)))
    if input_scale is not None:
        checked_positive(input_scale, "`--input-scale`")
        saved = replace(saved, sae=replace(saved.sae, input_scale=float(input_scale)))
    later = scan.without_first() if scan.folder.manifest.skips_first() else scan
    most_active = saved.sae.k or saved.sae.n_features
    size = min(SAMPLE_TOKENS, max(SAMPLE_VALUES // most_active, saved.sae.step))
    sample = later.read(later.sample(size))
    centred, reason = fit.choose_centring(saved, scan, sample, centre)
    sae = replace(saved.sae, centred=centred)
    if not force:
        if saved.may_need_scale and input_scale is None:
            fit.require_known_scale(saved, sae, sample)
        fit.require_same_model(scan.folder.manifest, saved, sae, sample)
    return sae, reason


def describe(row: dict[str, Any], *, is_new: bool) -> str:
    """Return a summary of a row of `saes` for the user, with warnings if the SAE fits badly.

    `is_new` says whether the tokens were encoded just now, as opposed to being stored already.
    """
    figures = [f"{n.upper()} {row[n]:.3g}" for n in ("fvu", "l0") if row[n] is not None]
    lines = [
        f"{row['sae']}: {'encoded' if is_new else 'already has'} {row['n_tokens']:,} tokens of "
        f"{row['site']} at layer {row['layer']}{', centred' if row['centred'] else ''}. "
        + ", ".join([*figures, f"{row['n_dead']:,} of {row['n_features']:,} features dead."])
    ]
    if row["mismatch"]:
        lines.append(row["mismatch"])
    if (row["fvu"] or 0) > 1:
        lines.append(
            "An FVU above 1 is worse than always giving the mean state. The SAE is untrained, or "
            "it is for another model, site or layer."
        )
    return "\n".join(lines)


@dataclass(frozen=True)
class _EncodedPiece:
    """The SAE's feature values (token, feature) for one `Piece`, with sums for its statistics."""

    piece: Piece
    features: sparse.csr_array
    n_uses: NDArray[np.int64]
    """How many runs have each token."""
    n_later_uses: NDArray[np.int64]
    """How many runs have each token at a position after 0."""
    sums: Doubles | None
    """(3, unit): sums of the targets, their squares and the squared errors, after position 0."""


class FeatureTotals:
    """Running sums over all encoded tokens, from which an SAE's statistics are computed."""

    def __init__(self, sae: Sae) -> None:
        self.n_tokens = self._n_later = self._n_active_later = 0
        self._sums = np.zeros((3, sae.width))
        self._n_active, self._sum, self._max = np.zeros((3, sae.n_features))
        self._max -= np.inf

    def add(self, encoded: _EncodedPiece) -> None:
        features, counts = encoded.features, np.diff(encoded.features.indptr)
        self.n_tokens += int(encoded.n_uses.sum())
        self._n_later += int(encoded.n_later_uses.sum())
        self._n_active_later += int(counts @ encoded.n_later_uses)
        if encoded.sums is not None:
            self._sums += encoded.sums
        uses, values = np.repeat(encoded.n_uses, counts), features.data.astype(np.float64)
        self._n_active += np.bincount(features.indices, uses, len(self._n_active))
        self._sum += np.bincount(features.indices, uses * values, len(self._sum))
        np.maximum.at(self._max, features.indices, values)

    def summary(self) -> dict[str, Any]:
        """Return the statistics for the table `saes`. The FVU and L0 leave out position 0."""
        total, squares, errors = self._sums
        variance = (squares - total**2 / max(self._n_later, 1)).sum()
        varies = variance > 1e-12 * squares.sum()
        return {
            "n_tokens": self.n_tokens,
            "fvu": errors.sum() / variance if varies else None,
            "l0": self._n_active_later / self._n_later if self._n_later else None,
            "n_dead": int((self._n_active == 0).sum()),
        }

    def by_feature(self, sae: Sae) -> Iterator[pd.DataFrame]:
        """Yield the rows of `sae_features`, a few at a time."""
        step = max(ROWS_AT_ONCE // sae.width, 1)
        for start in range(0, sae.n_features, step):
            some = slice(start, start + step)
            n_active, decoder = self._n_active[some], sae.decoder[some] / sae.input_scale
            if_alive = np.where(n_active > 0, 1, np.nan)
            yield pd.DataFrame(
                {
                    "feature": start + np.arange(len(decoder)),
                    "n_active": n_active.astype(np.int64),
                    "mean_value": self._sum[some] / (n_active * if_alive),
                    "max_value": self._max[some] * if_alive,
                    "direction": list(decoder),
                }
            )


def write_features(
    sae: Sae,
    name: str,
    scan: TokenScan,
    target: _Target | None,
    pool: Workers,
    append: Append,
    advance: Callable[[int], None],
) -> FeatureTotals:
    """Encode the scan's tokens, and `append` a row for each active feature of each run's tokens.

    A token that several runs share is encoded once. The SAE's output is compared with the states at
    `target`, unless that is None. `advance` is told the number of tokens done.

    `name` is the value of the rows' `sae` column. Return the sums for the SAE's statistics.
    """
    totals, waiting = FeatureTotals(sae), list[pa.Table]()

    def flush() -> None:
        if waiting:
            append(pa.concat_tables(waiting).to_pandas(types_mapper=pd.ArrowDtype))
            waiting.clear()

    max_tokens = max(TASK_VALUES // max(sae.k or sae.n_features, sae.width), sae.step)
    tasks = (partial(_encode, piece, target) for piece in _pieces(scan, max_tokens))
    for wave in pool.waves_sharing(sae, tasks):
        for encoded in wave:
            totals.add(encoded)
            for rows in _rows(encoded, name):
                waiting.append(rows)
                if sum(map(len, waiting)) >= ROWS_AT_ONCE:
                    flush()
            advance(len(encoded.piece))
        del wave, encoded  # They would stay in memory beside the next wave.
    flush()
    return totals


def _pieces(scan: TokenScan, max_tokens: int) -> Iterator[Piece]:
    """Yield the scan's pieces, cut to at most `max_tokens` even if that splits a stored chunk."""
    for piece in scan.pieces(max_tokens):
        places = piece.places
        for start in range(0, len(places), max_tokens):
            some = places[start : start + max_tokens]
            yield replace(piece, segments=piece.segments.cut(some[0], some[-1] + 1))


def _encode(piece: Piece, target: _Target | None, sae: Sae) -> _EncodedPiece:
    """Read and encode one piece, and sum its reconstruction errors against `target`."""
    states = piece.read()
    features, output = sae.run(states)
    n_uses, n_later = np.zeros((2, len(states)), np.int64)
    for uses in piece.uses():
        n_uses += np.bincount(uses["row"], minlength=len(states))
        n_later += np.bincount(uses["row"][uses["position"] > 0], minlength=len(states))
    if target is None:
        return _EncodedPiece(piece, features, n_uses, n_later, None)
    if target != (piece.capture, piece.layer):
        states = replace(piece, capture=target[0], layer=target[1]).read()
    wanted = sae.as_trained(states).astype(np.float64)
    sums = np.stack([n_later @ wanted, n_later @ wanted**2, n_later @ (output - wanted) ** 2])
    return _EncodedPiece(piece, features, n_uses, n_later, sums)


def _rows(encoded: _EncodedPiece, name: str) -> Iterator[pa.Table]:
    """Yield the rows of `features` in bounded batches, however many runs share a token."""
    features = encoded.features
    for uses in encoded.piece.uses():
        rows = uses.pop("row").to_numpy()
        labels = pa.Table.from_pandas(uses, preserve_index=False, nthreads=1)
        starts, counts = features.indptr[rows], np.diff(features.indptr)[rows]
        ends = np.flatnonzero(np.diff(np.cumsum(counts) // ROWS_AT_ONCE)) + 1
        for batch in np.split(np.arange(len(rows)), ends):
            entries = ranges(starts[batch], counts[batch])
            yield (
                labels.take(np.repeat(batch, counts[batch]))
                .append_column("sae", pa.repeat(name, len(entries)))
                .append_column("feature", pa.array(features.indices[entries], pa.int64()))
                .append_column("value", pa.array(features.data[entries]))
            )
