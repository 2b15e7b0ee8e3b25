"""The int8 format: its calibration, its decoding, and the errors that commits record.

A stored row is one code for each unit, followed by three more int8 values: a mantissa, an exponent
and a group. It stands for ``centre[group] + spread[group] * code * mantissa * 2**exponent``.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from fcdb.store.files import cached_by_file
from fcdb.store.layout import Floats
from fcdb.store.locations import Location
from fcdb.store.parquet import schema

N_EXTRA_COLUMNS = 3
_SCHEMA = schema("site:text layer:int group:int centre:vector spread:vector")

Codes = NDArray[np.int8]
# A commit's `errors`: by site, the three lists `layers`, `median` and `largest`.
RecordedErrors = Mapping[str, Mapping[str, Sequence[float]]]


@dataclass(frozen=True, eq=False)
class Quantiser:
    """The `centre` and `spread` (group, unit) from which one layer's int8 codes are measured."""

    centre: Floats
    spread: Floats

    def decode(self, rows: Codes) -> Floats:
        """Return the values (row, unit) that stored rows stand for. An unwritten row gives NaN."""
        values = rows[:, :-N_EXTRA_COLUMNS].astype(np.float32)
        values *= self.steps(rows)
        values += self.centre.take(rows[:, -1], axis=0, mode="clip")
        return values

    def steps(self, rows: Codes) -> Floats:
        """Return the distance (row, unit) between the values of two consecutive codes."""
        mantissas, exponents, groups = rows[:, -N_EXTRA_COLUMNS:].T
        scales = np.ldexp(mantissas.astype(np.float32), exponents)
        scales[mantissas == 0] = np.nan
        steps: Floats = self.spread.take(groups, axis=0, mode="clip")
        steps *= scales[:, None]
        return steps


@dataclass(frozen=True, eq=False)
class Calibration:
    """An int8 experiment's quantisers, by site and layer. Once fitted, one never changes."""

    quantisers: Mapping[tuple[str, int], Quantiser]

    @cached_property
    def contents(self) -> bytes:
        """The bytes of `calibration.parquet`."""
        rows = [
            (site, layer, group, quantiser.centre[group], quantiser.spread[group])
            for (site, layer), quantiser in self.quantisers.items()
            for group in range(len(quantiser.centre))
        ]
        table = pa.table([list(column) for column in zip(*rows, strict=True)], schema=_SCHEMA)
        file = pa.BufferOutputStream()
        pq.write_table(table, file, compression="zstd", use_dictionary=False)
        return bytes(file.getvalue())

    @property
    def digest(self) -> str:
        """The digest of `contents`, which the manifest records."""
        return _digest(self.contents)

    @classmethod
    def parse(cls, contents: bytes) -> Self:
        table = pq.ParquetFile(pa.BufferReader(contents)).read(use_threads=False)
        centres, spreads = (table[name].to_numpy() for name in ("centre", "spread"))
        quantisers, firsts = {}, np.flatnonzero(table["group"].to_numpy() == 0).tolist()
        for first, stop in pairwise([*firsts, len(table)]):
            key, groups = (
                (table["site"][first].as_py(), table["layer"][first].as_py()),
                slice(first, stop),
            )
            quantisers[key] = Quantiser(np.stack(centres[groups]), np.stack(spreads[groups]))
        return cls(quantisers)


def read_calibration(file: Location, digest: str | None) -> Calibration:
    """Read a calibration. Raise ValueError unless it has the `digest` that its manifest records."""
    found, calibration = _read_with_digest(file)
    if found != digest:
        raise ValueError("its checksum is not the one in the manifest")
    return calibration


@cached_by_file(2**4)
def _read_with_digest(file: Location) -> tuple[str, Calibration]:
    contents = file.read_bytes()
    return _digest(contents), Calibration.parse(contents)


def _digest(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()[:16]


def summarise_errors(
    commits: Iterable[RecordedErrors], layers_by_site: Mapping[str, Sequence[int]]
) -> dict[str, dict[int, dict[str, float]]]:
    """Combine partitions' recorded errors into a `median` and a `largest`, by site and layer.

    The median is that of the partitions' medians. Only the layers in `layers_by_site` are kept.
    """
    found: dict[str, dict[int, list[tuple[float, float]]]] = {}
    for site, errors in (entry for commit in commits for entry in commit.items()):
        columns = errors["layers"], errors["median"], errors["largest"]
        for layer, median, largest in zip(*columns, strict=True):
            if layer in layers_by_site.get(site, ()):
                found.setdefault(site, {}).setdefault(int(layer), []).append((median, largest))
    return {
        site: {
            layer: {
                "median": float(np.median([median for median, _ in pairs])),
                "largest": max(largest for _, largest in pairs),
            }
            for layer, pairs in layers.items()
        }
        for site, layers in found.items()
    }
