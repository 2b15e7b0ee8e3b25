"""The DataFrame subclass that the API returns, which is safe to print whatever text it holds."""

from collections.abc import Mapping
from typing import Any, Self

import pandas as pd

from fcdb.terminal import printable_lines


class PrintableFrame(pd.DataFrame):  # type: ignore[misc]
    """A DataFrame that prints control characters as escapes, where pandas passes them through."""

    @classmethod
    def of(cls, frame: pd.DataFrame, attrs: Mapping[str, Any] | None = None) -> Self:
        """Wrap a DataFrame, and add `attrs` to its own attributes."""
        result = cls(frame)
        result.attrs = {**frame.attrs, **(attrs or {})}
        return result

    @property
    def _constructor(self) -> type[Self]:
        return type(self)

    def __repr__(self) -> str:
        coverage = f"\n[from {self.attrs['coverage']}]" if "coverage" in self.attrs else ""
        return printable_lines(super().__repr__()) + coverage
