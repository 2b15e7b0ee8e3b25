"""Turning a call's keywords into a dataclass of options."""

from collections.abc import Mapping
from dataclasses import fields
from difflib import get_close_matches
from typing import Any, TypeVar

from fcdb.errors import UsageError

Options = TypeVar("Options")


def checked_options(kind: type[Options], keywords: Mapping[str, Any]) -> Options:
    """Return `kind(**keywords)`. A mistyped keyword gets an error that suggests the right one."""
    known = [field.name for field in fields(kind)]  # type: ignore[arg-type]
    if unknown := sorted(keywords.keys() - known):
        choices = get_close_matches(unknown[0], known) or known
        raise UsageError(f"There is no option {unknown[0]!r}. Choose from {', '.join(choices)}.")
    return kind(**keywords)
