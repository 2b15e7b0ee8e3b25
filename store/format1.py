"""Reading format 1 as a special case of today's: three captures, and two segments in every run.

Nothing is rewritten. A plan part is converted as it is read, so one experiment can have both kinds.
"""

import hashlib
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_READOUTS = ["answer", "end"]
_TEXT_COORDINATES = ["prompt", "domain", "category"]
_TOKEN_COORDINATES = ["correct_token_id", "incorrect_token_id", "control_token_id"]
_OTHER_COLUMNS = [
    *("correct", "incorrect", "deep_keywords", "surface_keywords", "missing_keywords"),
    *("correct_token", "incorrect_token", "control_token", "statement", "response"),
]
# The columns from which `upgrade_runs` works out the new ones.
RUN_OFFSETS = [
    *("n_tokens", "n_stem", "stem_start", "tail_start", "stem_pair_start", "tail_pair_start"),
]


def upgrade_manifest(fields: dict[str, Any]) -> dict[str, Any]:
    """Return a format 1 manifest's fields, with the fields of the current format filled in."""
    settings, shape = fields["settings"], fields["shape"]
    resid = {"site": "resid", "layers": range(shape["n_layers"] + 1), "width": shape["n_units"]}
    attention = {"layers": shape["attention_blocks"], "width": shape["n_heads"]}
    captures = [resid | {"axis": "token"}, resid | {"axis": "row"}]
    captures.append(attention | {"site": "attention", "axis": "pair"})
    if settings.get("kind", "pairs") == "pairs":
        labels = _TOKEN_COORDINATES[: 3 if settings["control"] else 2]
    else:
        labels = ["label"]
    unused = [name for name in (*_TOKEN_COORDINATES, "label") if name not in labels]
    identity = repr([fields["created"], settings["revision"], fields["lens"]])
    return fields | {
        "id": hashlib.sha256(identity.encode()).hexdigest()[:32],
        "settings": {"kind": "pairs", "attention": "all"} | settings,
        "captures": captures,
        "readouts": _READOUTS,
        "row_readouts": _READOUTS,
        "coordinates": _TEXT_COORDINATES + labels,
        "sql_only": _OTHER_COLUMNS + unused,
    }


def upgrade_runs(runs: pa.Table) -> pa.Table:
    """Add the current format's `path_*` columns and `end_position` to a format 1 `runs` table."""

    def path(of_stem: Any, of_tail: Any) -> pa.Array:
        values = np.column_stack([of_stem, of_tail]).astype(np.int64).ravel()
        return pa.ListArray.from_arrays(np.arange(0, len(values) + 1, 2, dtype=np.int32), values)

    added = {
        "path_starts": path(runs["stem_start"], runs["tail_start"]),
        "path_lengths": path(runs["n_stem"], pc.subtract(runs["n_tokens"], runs["n_stem"])),
        "path_pair_starts": path(runs["stem_pair_start"], runs["tail_pair_start"]),
        "end_position": pc.subtract(runs["n_tokens"], 1),
    }
    for name, column in added.items():
        runs = runs.append_column(name, column)
    return runs
