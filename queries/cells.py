"""The values in a file's cells, as numbers and as text."""

import json
import math
from contextlib import suppress
from typing import Any

# No-break, fixed-width and narrow spaces. The ideographic space is ordinary in its scripts.
_SPACES = (0xA0, *range(0x2000, 0x200B), 0x202F, 0x205F)
# NUL, the soft hyphen, zero-width space, word joiner and byte-order mark. The zero-width joiner
# and non-joiner stay, because Persian words and emoji are spelled with them.
_INVISIBLE = (0, 0xAD, 0x200B, 0x2060, 0xFEFF)
_PLAIN_SPACES = dict.fromkeys(_SPACES, " ") | dict.fromkeys(_INVISIBLE, "")


class JsonNumber(str):
    """A number as it was written, so that an answer such as 1.50 keeps its zero."""


def with_plain_spaces(text: str) -> str:
    """Replace the look-alikes of a space, and drop the characters that have no width."""
    return text.translate(_PLAIN_SPACES)


def _plain_number(text: str) -> int | float:
    """A number only if it would be written the same way again: not 007, 1.50 or 1,000."""
    number = int(text) if text.lstrip("-").isdigit() else float(text)
    if str(number) != text or (isinstance(number, float) and not math.isfinite(number)):
        raise ValueError(text)
    return number


def as_text(value: Any) -> str:
    """A cell as it is stored in a column of text."""
    if isinstance(value, dict | list | tuple | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def comparable(value: Any) -> Any:
    """One form for a number, whichever type the other rows gave its column.

    >>> [comparable(value) for value in (9, "9", 9.0, "09")]
    [9, 9, 9, '09']
    """
    if isinstance(value, str):
        with suppress(ValueError):
            value = _plain_number(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value
