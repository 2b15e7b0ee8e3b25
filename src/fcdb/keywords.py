"""Checking a call's keywords, so that a mistyped one gets an error that suggests the right one."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from difflib import get_close_matches
from functools import wraps
from itertools import islice
from numbers import Integral
from typing import Any, TypeVar, cast, get_args

from fcdb.calls import api_call
from fcdb.errors import UsageError

# The largest number that a table's column holds.
MAX_COUNT = 2**63 - 1
Options = TypeVar("Options")
Checked = TypeVar("Checked", bound=Callable[..., Any])


class KeywordError(UsageError, TypeError):
    """A keyword that a function does not take. It is a TypeError too, as Python's own is."""


def checked_options(kind: type[Options], keywords: Mapping[str, Any]) -> Options:
    """Return `kind(**keywords)`, where `kind` is a dataclass."""
    _require_known(keywords, [field.name for field in fields(kind)])  # type: ignore[arg-type]
    return kind(**keywords)


def checks_keywords(target: Checked) -> Checked:
    """Make a function, or a class's constructor and public methods, check their keywords."""
    if isinstance(target, type):
        for name, member in list(vars(target).items()):
            if inspect.isfunction(member) and (name == "__init__" or not name.startswith("_")):
                setattr(target, name, checks_keywords(member))
        return cast(Checked, target)
    known = _keywords_of(target)

    @wraps(target)
    def checked(*arguments: Any, **keywords: Any) -> Any:
        _require_known(keywords, known)
        with api_call():
            return target(*arguments, **keywords)

    return cast(Checked, checked)


def _keywords_of(function: Callable[..., Any]) -> list[str]:
    names: list[str] = []
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            [declared] = get_args(parameter.annotation)  # It must be Unpack[a TypedDict].
            names += declared.__annotations__
        elif name != "self" and parameter.kind is not parameter.VAR_POSITIONAL:
            names.append(name)
    return names


def _require_known(keywords: Iterable[str], known: Sequence[str]) -> None:
    if unknown := [name for name in keywords if name not in known]:
        remedy = f"Choose from {', '.join(known)}." if known else "This takes none."
        hint = suggestion(unknown[0], known)
        raise KeywordError(f"There is no option {unknown[0]!r}. {hint or remedy}")


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return a question that offers the known names which `name` may be a slip for, or "".

    >>> suggestion("layer", ["layers", "limit"]), suggestion("temperature", ["template"])
    ('Did you mean layers?', '')
    """
    close = get_close_matches(name, list(known), cutoff=0.75)
    return f"Did you mean {' or '.join(close)}?" if close else ""


def require_name(name: object, longest: int = 200) -> None:
    """Refuse a `name` for a probe, a projection or an SAE that a table could not show."""
    if not (isinstance(name, str) and 0 < len(name) <= longest and name.isprintable()):
        raise UsageError(
            f"A name is a printable text of 1 to {longest} characters, not {name!r:.80}."
        )


def require_count(option: str, value: object, *, least: int = 1, most: int = MAX_COUNT) -> None:
    """Refuse an option that is not a whole number within these bounds."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise UsageError(f"{option} must be a whole number, {least} or more, not {value!r:.80}.")
    if int(value) > most:
        raise UsageError(f"{option} must be at most {most:,}.")


def short_list(option: str, values: Iterable[Any], most: int) -> list[Any]:
    """Return the values as a list, or refuse them without reading on if there are too many."""
    if len(entries := list(islice(values, most + 1))) > most:
        raise UsageError(f"{option} takes at most {most:,} values.")
    return entries
