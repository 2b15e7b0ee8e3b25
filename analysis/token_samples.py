"""Choosing among the stored tokens: those at one readout, or a sample that fits in memory."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from fcdb.errors import UsageError
from fcdb.store.folder import ExperimentFolder
from fcdb.store.labelled import Labelled
from fcdb.store.layout import LAST, MEAN, Floats
from fcdb.store.manifest import not_stored
from fcdb.store.selection import Selection
from fcdb.store.token_scan import Segments, TokenScan, stored_layer


def scan_tokens(
    folder: ExperimentFolder,
    site: str,
    layer: int | None,
    ids: Collection[str] | None,
    readout: str | None,
) -> TokenScan:
    """Return a scan of every token, or of each run's token at a readout."""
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
    capture = Labelled(Selection.of(folder, [], [])).capture_for(readout, site)
    keys, position = ["query_id", "run", "partition"], f"{readout}_position"
    position = "n_tokens" if readout == LAST else position
    where = ["path_starts", "path_lengths"] if capture.axis == "token" else [f"{readout}_row"]
    runs = folder.runs(folder.committed(), [*keys, position, *where], ids)
    positions = np.asarray(runs[position].fill_null(-1), np.int64) - (readout == LAST)
    if capture.axis == "token":
        whole = Segments.of(runs, first_position=0)
        places = whole.starts - whole.positions + positions[whole.owners]
        segments = whole.cut(places, places + 1)
        segments = segments[np.argsort(segments.starts, kind="stable")]
    else:
        rows = np.asarray(runs[where[0]], np.int64)
        segments = Segments(rows, rows + 1, positions, np.arange(len(rows)))
        segments = segments[np.flatnonzero(rows >= 0)]
    layer = stored_layer(manifest, capture, layer)
    return TokenScan(folder, capture, layer, segments, runs.select(keys).combine_chunks())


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
