"""Exporting: choosing the rows, checking the destination, and writing it atomically."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from fcdb.errors import NotFoundError, StoreError, UsageError
from fcdb.store.exports import formats
from fcdb.store.exports.formats import is_as_sealed, seal
from fcdb.store.exports.rows import Batch, Rows
from fcdb.store.files import atomic_write, free_bytes, remove_abandoned_drafts
from fcdb.store.folder import CATALOG, ExperimentFolder, experiment_names, is_experiment
from fcdb.store.labelled import readout_capture
from fcdb.store.layer_choice import stored_layers
from fcdb.store.sites import Layers
from fcdb.store.token_scan import token_capture
from fcdb.store.view import View
from fcdb.terminal import Reporter, human_size

_WRITERS: dict[str, Callable[[Rows, Iterable[Batch], Path], None]] = {
    "parquet": formats.write_parquet,
    "safetensors": formats.write_safetensors,
    "hf": formats.write_dataset,
    "zarr": formats.write_zarr,
}


def rows_to_export(
    view: View, layers: Layers | None, readout: str | None, over: str | None
) -> Rows:
    """Return the rows to export: one for each run at `readout`, or else one for each token.

    `over` is a SQL condition that selects the tokens to pool in each run. If it is given, or only
    readouts are stored, then `readout=None` means the default readout and not every token.
    """
    manifest, site = view.folder.manifest, view.site
    manifest.require_site(site)
    if readout is None and (over is not None or manifest.find(site, "token") is None):
        readout = view.default_readout(over)
    if readout is None:
        capture = token_capture(manifest, site)
    else:
        capture = readout_capture(manifest, readout, site, is_pooled=over is not None)
    view.require_runs()
    chosen = stored_layers(manifest, layers, [site])[site]
    ids, tokens = (view.query_ids, view.over(over)) if readout else (view.ids, view.tokens)
    return Rows(view.folder, capture, chosen, readout, ids, view.runs, tokens, view.reserved)


def export(
    rows: Rows, path: Path, format: str | None, *, overwrite: bool, reporter: Reporter
) -> Path:
    """Write the rows to a file or a folder atomically, and return its absolute path.

    If `format` is None, the suffix of `path` decides it. Even with `overwrite`, UsageError is
    raised for an edited export, or for a non-empty folder that is not an export.
    """
    write = _WRITERS[_format_of(path, format)]
    target = path.resolve()
    _require_outside_databases(target, rows.folder)
    _require_free(target, overwrite)
    if not rows.n_rows:
        raise NotFoundError(
            f"No stored query of {rows.folder.name!r} is selected, so there is nothing to export. "
            "Check `--where`, or finish the ingest."
        )
    if rows.n_empty_runs:
        reporter.say(
            f"{rows.n_empty_runs:,} runs have no token that `--over` selects, and are NaN."
        )
    n_bytes = rows.n_rows * len(rows.layers) * rows.capture.width * rows.dtype.itemsize
    if n_bytes > (free := free_bytes(target)):
        raise StoreError(
            f"The export needs about {human_size(n_bytes)}, but {human_size(free)} is free at "
            f"{target.parent}. Choose fewer `--layers`, a `--readout` or another disk."
        )

    def batches(advance: Callable[[int], None]) -> Iterator[Batch]:
        for batch in rows.batches():
            yield batch
            advance(len(batch.labels))

    try:
        remove_abandoned_drafts(target.parent)
        with (
            atomic_write(target, top=target.parent, replaces_folder=True) as draft,
            reporter.progress(f"Exporting {human_size(n_bytes)}", rows.n_rows) as advance,
        ):
            write(rows, batches(advance), draft)
            seal(draft)
            _require_free(target, overwrite)  # Something may have taken the name meanwhile.
    except OSError as error:
        raise StoreError(
            f"Writing to {target} failed: {error.strerror or error}. Put that right, or choose "
            "another path."
        ) from error
    return target


def _format_of(path: Path, format: str | None) -> str:
    by_suffix = suffix if (suffix := path.suffix.lower()[1:]) in _WRITERS else None
    choices = ", ".join(_WRITERS)
    if format is None and by_suffix is None:
        raise UsageError(
            f"The suffix of {path} names no format. Give `--format`, one of {choices}."
        )
    if format is not None and format not in _WRITERS:
        raise UsageError(f"There is no format {format!r}. Choose from {choices}.")
    if format and by_suffix not in (None, format):
        raise UsageError(
            f"{path} would hold {format}, not {by_suffix}. Change the one or the other."
        )
    return str(format or by_suffix)


def _require_outside_databases(target: Path, source: ExperimentFolder) -> None:
    for folder in (target, *target.parents):
        is_database = os.path.lexists(folder / CATALOG) and experiment_names(folder)
        if folder == source.root or is_database or is_experiment(folder):
            raise UsageError(
                f"{target} is in the database {folder}, where fcdb keeps only its own files. "
                "Export to a path outside it."
            )


def _require_free(target: Path, overwrite: bool) -> None:
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return
    if not overwrite:
        raise UsageError(f"{target} exists. Choose another path, or replace it with `--overwrite`.")
    is_other_file = target.is_file() and not formats.has_exported_layers(target)
    if not (is_other_file or is_as_sealed(target)):
        raise UsageError(
            f"{target} exists, and is not an export as this fcdb wrote it, so it may hold work of "
            "your own. Choose another path, or delete it yourself."
        )
