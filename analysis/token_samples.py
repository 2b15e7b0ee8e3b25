"""Choosing among the stored tokens: those at one readout, or a sample that fits in memory."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from fcdb.errors import UsageError
from fcdb.store.folder import ExperimentFolder
from fcdb.store.layout import LAST, MEAN, Floats
from fcdb.store.manifest import not_stored
from fcdb.store.token_scan import Segments, TokenScan, stored_layer


def scan_tokens(
    folder: ExperimentFolder,
    site: str,
    layer: int | None,
    ids: Collection[str] | None,
    readout: str | None,
) -> TokenScan:
    """Return a scan of every token, or of each run's token at a readout that is stored."""
    manifest = folder.manifest
    manifest.require_site(site)
    stored = [name for name in manifest.row_readouts if name != MEAN]
    if readout is None:
        if stored and manifest.find(site, "token") is None:
            choices = " or ".join(stored)
            raise not_stored(
                f"Not every token is stored, so set readout to {choices}", "--tokens all"
            )
        return TokenScan.of(folder, site, layer, ids)
    if readout == MEAN:
        raise UsageError("A mean is not a token's state. Choose another readout, or leave it out.")
    if readout not in stored or (capture := manifest.find(site, "row")) is None:
        raise not_stored(f"The readout {readout!r} is not stored on its own", f"--tokens {readout}")
    keys, position = ["query_id", "run", "partition"], f"{readout}_position"
    columns = [f"{readout}_row", "n_tokens" if readout == LAST else position]
    runs = folder.runs(folder.committed(), [*keys, *columns], ids)
    rows, positions = (np.asarray(runs[column], np.int64) for column in columns)
    segments = Segments(rows, rows + 1, positions - (readout == LAST), np.arange(len(rows)))
    present = segments[np.flatnonzero(rows >= 0)]
    layer = stored_layer(manifest, capture, layer)
    return TokenScan(folder, capture, layer, present, runs.select(keys).combine_chunks())


def without_first(scan: TokenScan) -> TokenScan:
    """Leave out position 0, whose state is often tens of times as long as the others."""
    segments = scan.segments
    return replace(
        scan, segments=segments.cut(segments.starts + (segments.positions == 0), segments.stops)
    )


def sample_of(scan: TokenScan, max_tokens: int) -> Segments:
    """Return a seeded sample of the tokens, as segments of one token each, in storage order."""
    stored, n_tokens = scan.distinct, scan.n_tokens
    chosen = np.sort(np.random.default_rng(0).choice(n_tokens, min(max_tokens, n_tokens), False))
    ends = np.cumsum(stored.lengths)
    numbers = np.searchsorted(ends, chosen, "right")
    places = stored.stops[numbers] - (ends[numbers] - chosen)
    return stored[numbers].cut(places, places + 1)


def read_sample(scan: TokenScan, sample: Segments) -> Floats:
    """Return (token, unit) at the scan's layer."""
    states: Floats = scan.folder.activations().take(scan.capture, sample.starts, [scan.layer])[0]
    return states
