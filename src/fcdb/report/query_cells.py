"""Which columns a list of queries shows, and how, in the report and the explorer."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from fcdb.queries.roles import ANSWER_ROLES
from fcdb.store.folder import ExperimentFolder
from fcdb.store.parquet import QUERIES
from fcdb.store.selection import empty_columns

MAX_COLUMNS, MAX_CELL_CHARACTERS = 9, 300
_SHOWN_COLUMNS = (
    *("domain", "category", "prompt", "text", *ANSWER_ROLES, "choices"),
    *("response", "label"),
)


def shown_columns(folder: ExperimentFolder, study_columns: Sequence[str]) -> list[str]:
    """Return the columns that a list of queries shows: the standard ones, then the user's."""
    present = folder.query_columns()
    empty = empty_columns(folder)
    own = [name for name in present if name not in (*QUERIES.names, *study_columns)]
    return [n for n in dict.fromkeys([*_SHOWN_COLUMNS, *own]) if n in present and n not in empty]


def cell_text(value: Any) -> str:
    """Return a user's value as the text of a table's cell, shortened if it is long."""
    if isinstance(value, np.ndarray):
        text = " | ".join(map(str, value))
    else:
        text = "" if pd.isna(value) else str(value)
    return text if len(text) <= MAX_CELL_CHARACTERS else text[:MAX_CELL_CHARACTERS] + "…"
