"""What `patch` returns, and the overview of it that the command prints."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import pandas as pd

from fcdb.patching.sweeps import Cell, Sweep

N_SHOWN = 10


class Patches(int):
    """The number of rows that a call of `patch` computed. Its `rows` are the results themselves."""

    sweeps: Sequence[Sweep]
    """The sweeps that the call asked for."""
    is_stored: bool
    _read: Callable[[], pd.DataFrame]

    @classmethod
    def of(
        cls, n_rows: int, sweeps: Sequence[Sweep], read: Callable[[], pd.DataFrame], is_stored: bool
    ) -> Self:
        """Return the count `n_rows`, whose `rows` come from `read` when they are first used."""
        patches = cls(n_rows)
        patches.sweeps, patches._read, patches.is_stored = sweeps, read, is_stored
        return patches

    @cached_property
    def rows(self) -> pd.DataFrame:
        """The rows of `patching` for the call's sweeps and queries, whenever they were computed."""
        return self._read()

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)  # The reader of the rows cannot be pickled.


class PatchOverview(NamedTuple):
    """What `fcdb patch` prints: some tables by title, and a sentence on where to find more."""

    tables: Mapping[str, pd.DataFrame]
    advice: str = ""


def largest_effects(patches: Patches) -> PatchOverview:
    """Return an overview of the cells whose mean effect over the queries is furthest from zero."""
    rows = patches.rows[~patches.rows["self_test"]]
    cells = ["sweep", "variant", "readout", "reverse", "metric", *Cell._fields]
    effects = rows.assign(effect=rows["patched"] - rows["target"]).groupby(cells, dropna=False)
    means = effects["effect"].agg(effect="mean", n="size").reset_index()
    largest = means.sort_values("effect", key=abs, ascending=False).head(N_SHOWN)
    return PatchOverview({"The largest mean effects": largest.convert_dtypes()})
