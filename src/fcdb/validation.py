"""Checking a call's arguments against the annotations of its function.

An annotation can carry checks of its own, as `Annotated[int, Between(1, 10)]` does. A check is
called with the option's name and its value, and returns the value to use.
"""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache, wraps
from itertools import islice
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, cast, get_args, get_origin

from fcdb.errors import UsageError, flag

# The largest number that a table's column holds.
MAX_COUNT = 2**63 - 1
Validated = TypeVar("Validated", bound=Callable[..., Any])
_KINDS = {bool: "True or False", int: "a whole number", float: "a number", str: "a text"}


class KeywordError(UsageError, TypeError):
    """A keyword that a function does not take. It is a TypeError too, as Python's own is."""


@dataclass(frozen=True)
class Between:
    """An `Annotated` check that an option is a whole number from `least` to `most`, inclusive."""

    least: int = 1
    most: int = MAX_COUNT

    def __call__(self, option: str, value: Any) -> int:
        if not _is_instance(value, int) or value < self.least:
            raise UsageError(
                f"{flag(option)} must be a whole number, {self.least} or more, not {value!r:.80}."
            )
        if value > self.most:
            raise UsageError(f"{flag(option)} must be at most {self.most:,}.")
        return int(value)


def printable_name(option: str, name: Any) -> str:
    """Return `name`, or raise `UsageError` unless it is 1 to 200 printable characters."""
    if not (isinstance(name, str) and 0 < len(name) <= 200 and name.isprintable()):
        raise UsageError(
            f"{flag(option)} must be a printable text of 1 to 200 characters, not {name!r:.80}."
        )
    return name


def short_list(option: str, values: Iterable[Any], most: int) -> list[Any]:
    """Return the values as a list, or raise `UsageError` if there are more than `most`.

    At most `most + 1` values are consumed. `option` names the argument in the message.
    """
    if len(entries := list(islice(values, most + 1))) > most:
        raise UsageError(f"{flag(option)} takes at most {most:,} values.")
    return entries


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return a question that offers the known names which `name` may be a slip for, or "".

    >>> suggestion("layer", ["layers", "limit"]), suggestion("temperature", ["template"])
    ('Did you mean layers?', '')
    """
    close = get_close_matches(name, list(known), cutoff=0.75)
    return f"Did you mean {' or '.join(close)}?" if close else ""


def validated(target: Validated) -> Validated:
    """Decorate a function so that each call's arguments are checked against its annotations.

    On a class, this decorates the constructor and the public methods.
    """
    if isinstance(target, type):
        for name, member in list(vars(target).items()):
            if inspect.isfunction(member) and (name == "__init__" or not name.startswith("_")):
                setattr(target, name, validated(member))
        return cast(Validated, target)
    check = argument_checker(inspect.signature(target))

    @wraps(target)
    def checked(*arguments: Any, **keywords: Any) -> Any:
        return target(**check(*arguments, **keywords))

    return cast(Validated, checked)


def argument_checker(signature: inspect.Signature) -> Callable[..., dict[str, Any]]:
    """Return a function that checks a call's arguments against the annotations in `signature`.

    The function returns the arguments by name. Their values may be converted, and defaults are not
    added. It raises `KeywordError` for an unknown keyword, and `UsageError` for an invalid value.
    """
    parameters = signature.parameters
    checker_of = cache(lambda name: _value_checker(name, parameters[name].annotation))

    def check(*arguments: Any, **keywords: Any) -> dict[str, Any]:
        for name in (name for name in keywords if name not in parameters):
            known = [name for name in parameters if name not in ("self", "exp", "db")]
            listing = f"Choose from {', '.join(known)}." if known else "This takes none."
            raise KeywordError(f"There is no option {name!r}. {suggestion(name, known) or listing}")
        given = signature.bind(*arguments, **keywords).arguments
        return {name: checker_of(name)(value) for name, value in given.items()}

    return check


def members(annotation: Any) -> Iterator[Any]:
    """Yield each type that an annotation allows, without what `Annotated` adds."""
    if get_origin(annotation) is Annotated:
        yield from members(get_args(annotation)[0])
    elif get_origin(annotation) in (Union, UnionType):
        for member in get_args(annotation):
            yield from members(member)
    else:
        yield annotation


def metadata(annotation: Any) -> Iterator[Any]:
    """Yield what `Annotated` adds to an annotation, or to any member of a union."""
    if get_origin(annotation) is Annotated:
        yield from metadata(get_args(annotation)[0])
        yield from get_args(annotation)[1:]
    elif get_origin(annotation) in (Union, UnionType):
        for member in get_args(annotation):
            yield from metadata(member)


def _value_checker(option: str, annotation: Any) -> Callable[[Any], Any]:
    """Return a function that checks a value of `option`, and returns the value to use."""
    allows_none = NoneType in members(annotation)
    kinds = [kind for kind in members(annotation) if kind is not NoneType]
    is_plain = all(kind in _KINDS or get_origin(kind) is Literal for kind in kinds)
    own_checks = list(filter(callable, metadata(annotation)))
    choices = [c for kind in kinds if get_origin(kind) is Literal for c in get_args(kind)]

    def checked(value: Any) -> Any:
        if value is None and allows_none:
            return None
        if is_plain and getattr(value, "ndim", None) == 0:  # Such as one label of an array.
            value = value.item()
        for check in own_checks:
            value = check(option, value)
        if not is_plain:
            return value  # The function itself knows what it can read.
        if isinstance(value, str) and value in choices:
            return value
        for kind in (kind for kind in kinds if kind in _KINDS and _is_instance(value, kind)):
            is_huge = type(value) is int and abs(value) > sys.float_info.max
            return value if is_huge else kind(value)
        wanted = [f"one of {', '.join(choices)}"] if choices else []
        wanted += [_KINDS[kind] for kind in kinds if kind in _KINDS]
        raise UsageError(f"{flag(option)} must be {' or '.join(wanted)}, not {value!r:.80}.")

    return checked


def _is_instance(value: Any, kind: type) -> bool:
    """Like `isinstance`, but NumPy's scalars count as bool, int or float, and an int as a float.

    The Python integers 0 and 1 also count as bool, but True and False never count as numbers.
    """
    is_truth = isinstance(value, bool) or getattr(value, "dtype", None) == "bool"
    if kind is bool:
        return (is_truth and not getattr(value, "ndim", 0)) or (
            type(value) is int and value in (0, 1)
        )
    numbers: dict[type, type] = {int: Integral, float: Real}
    return not is_truth and isinstance(value, numbers.get(kind, kind))
