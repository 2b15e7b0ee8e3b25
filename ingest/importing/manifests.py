"""The manifest of an imported experiment, from the options or from an export's own record."""

import os
import uuid
from dataclasses import dataclass, fields, replace
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import PureWindowsPath
from typing import Any

from fcdb.errors import UsageError
from fcdb.ingest.importing.packing import Packer, precision_of
from fcdb.ingest.importing.source import Example, Source
from fcdb.ingest.placement import MAX_PARTITION_RUNS
from fcdb.store.layout import VALUE_BYTES, choose_tilings
from fcdb.store.manifest import Manifest, Settings, Shape
from fcdb.store.origin import IMPORTED, UNKNOWN_MODEL, Origin
from fcdb.store.sites import Capture, blocks_needed, site_name, site_of

PARTITION_BYTES, MAX_PARTITION_TOKENS = 2**25, 2**15
# What is kept of an export's record, besides its model and settings.
_OF_EXPORT = ("experiment", "readout", "created", "captured_with", "fcdb_version")
# The built-in study's columns by which a probe keeps related queries in one fold.
_LINKS = ("prompt", "query_group")


@dataclass(frozen=True)
class Declared:
    """What the user says of the activations. None leaves a choice to the source or a default."""

    model: str | None
    site: str | None
    n_blocks: int | None
    skip_first: bool | None
    store_dtype: str | None


def first_manifest(source: Source, first: Example, declared: Declared) -> Manifest:
    """Return a manifest that has all that is known once the first example has been read."""
    try:
        return _manifest(source, first, declared, source.exported or {})
    except (LookupError, TypeError, AttributeError) as error:
        raise UsageError(
            f"The export's record of its origin cannot be read ({error!r:.80}). Export it again."
        ) from error


def _manifest(
    source: Source, first: Example, declared: Declared, exported: dict[str, Any]
) -> Manifest:
    site = site_name("site", exported.get("site") or declared.site or "resid")
    if declared.site not in (None, site):
        raise UsageError(f"The export holds {site}, and not {declared.site}. Leave out `--site`.")
    layers, width = sorted(source.layers), first.values.shape[2]
    earlier = exported.get("origin") or {}  # An export of activations that were imported.
    n_blocks = declared.n_blocks or earlier.get("n_blocks")
    if exported and not earlier:
        n_blocks = exported["shape"]["n_layers"]
    if n_blocks is not None and n_blocks < blocks_needed(site, layers):
        raise UsageError(
            f"A model of {n_blocks} blocks has no layer {layers[-1]} of {site}. Correct "
            "`--n-blocks` or `--layers`."
        )
    shape = Shape(0, width, int(site_of(site).has_heads), 0, ())
    if exported:
        shape = Shape(**exported["shape"])
    n_layers = n_blocks or blocks_needed(site, layers)
    shape = replace(shape, n_layers=n_layers, attention_blocks=tuple(range(n_layers)))

    n_tokens = min(
        max(PARTITION_BYTES // (len(layers) * width * VALUE_BYTES), 1), MAX_PARTITION_TOKENS
    )
    n_tokens = n_tokens if source.has_token_axis else min(n_tokens, MAX_PARTITION_RUNS)
    return Manifest(
        id=uuid.uuid4().hex,
        model=_model_name(declared.model)
        if declared.model
        else exported.get("model", UNKNOWN_MODEL),
        settings=_settings(exported, site, layers, precision_of(first.values), declared),
        shape=shape,
        captures=(Capture(site, "token", tuple(layers), width),),
        readouts=[],
        row_readouts=[],
        coordinates=[],
        sql_only=[],
        tilings=choose_tilings(width, 1, 1 << (n_tokens.bit_length() - 1)),
        frame=("", ""),
        lens=None,
        created=datetime.now(UTC).isoformat(timespec="milliseconds"),
        versions={"fcdb": version("fcdb")},
        origin=Origin(
            source=source.kind,
            n_blocks=n_blocks,
            export={key: exported.get(key) for key in _OF_EXPORT} if exported else None,
        ),
    )


def _settings(
    exported: dict[str, Any], site: str, layers: list[int], precision: str, declared: Declared
) -> Settings:
    settings = Settings("", "", precision, False, "raw", None, False, 0, IMPORTED, "none")
    if exported:
        known = {field.name for field in fields(Settings)}
        settings = Settings(**{n: value for n, value in exported["settings"].items() if n in known})
    return replace(
        settings,
        kind=IMPORTED,
        attention="none",
        sites=[site],
        layers={site: layers},
        tokens=["all"],
        store_dtype=declared.store_dtype or ("float16" if precision == "float16" else "float32"),
    )


def _model_name(model: str) -> str:
    """Return a model's name, or `./` and the last part if it is a path, which may be private."""
    path = PureWindowsPath(model)  # It takes either separator.
    is_path = len(path.parts) > 2 or path.anchor or model.startswith(("~", ".")) or "\\" in model
    return f"./{path.name}" if is_path or ("/" in model and os.path.lexists(model)) else model


def final_manifest(
    manifest: Manifest, source: Source, packer: Packer, columns: list[str], declared: Declared
) -> Manifest:
    """Return the manifest with what is known only once `packer` has seen every example.

    `columns` are the user's columns of `queries`.
    """
    assert manifest.origin is not None
    is_whole = source.has_token_axis and not packer.has_gaps
    has_tokens = is_whole and packer.has_tokens
    earlier = (source.exported or {}).get("origin") or {}
    skip_first = is_whole and earlier.get("skip_first", has_tokens)
    if declared.skip_first is not None:
        skip_first = declared.skip_first
    origin = replace(
        manifest.origin, digest=packer.digest, has_tokens=has_tokens, skip_first=skip_first
    )
    return replace(
        manifest,
        origin=origin,
        coordinates=[name for name in _LINKS if name in columns and source.exported],
        sql_only=[name for name in ("text", "messages") if name in columns],
    )
