"""Reading a choice of layers, such as "6,9", "8:16" or -1."""

import re
from numbers import Integral
from typing import Any

from fcdb.errors import UsageError

_RANGE = re.compile(r"(-?\d+)?:(-?\d+)?(?::([1-9]\d*))?", re.ASCII)


def layer_parts(asked: Any) -> list[int | slice]:
    """Return the numbers and ranges in a choice of layers.

    >>> layer_parts("-1,2:4")
    [-1, slice(2, 4, None)]
    """
    entries = asked.split(",") if isinstance(asked, str) else asked
    entries = entries if hasattr(entries, "__iter__") else [entries]
    parts: list[int | slice] = []
    for entry in entries:
        text = str(entry).strip()
        if isinstance(entry, slice):
            text = ":".join("" if n is None else str(n) for n in (entry.start, entry.stop))
            text += f":{entry.step}" if entry.step else ""
        if match := _RANGE.fullmatch(text):
            parts.append(slice(*(number and int(number) for number in match.groups())))
        elif isinstance(entry, str | Integral) and re.fullmatch(r"-?\d+", text, re.ASCII):
            parts.append(int(text))
        else:
            raise UsageError(
                f"layers cannot be {asked!r}. Give numbers as in 6,9, a range as in 8:16, which "
                "stops before 16, or -1 for the last."
            )
    return parts
