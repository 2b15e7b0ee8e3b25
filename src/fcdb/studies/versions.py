"""Hashing a user's function, so that its table goes stale when it or a helper is edited."""

import ast
import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from textwrap import dedent
from types import CodeType, FunctionType, ModuleType
from typing import Any

from fcdb.store.checked_json import digest

_PLAIN = (bool, int, float, str, tuple, type(None))


def source_version(function: FunctionType, owner: type) -> str:
    """Return a digest of a method's source, with the user's functions and constants that it names.

    `owner` is the method's class, in which names are looked up too. Comments, layout and the
    version of Python do not change the digest, and nor does the code of fcdb or of a library.
    """
    found, waiting = dict[Any, str](), [function]
    for current in waiting:
        if current not in found:
            found[current] = _source(current)
            for name, value in _referenced_values(current, owner):
                if callable(value):
                    value = inspect.unwrap(value)
                if isinstance(value, FunctionType):
                    waiting += [value] if _is_user_code(value) else []
                elif _is_plain(value):
                    found[current, name] = f"{name} = {value!r}"
    return digest(list(found.values()))


def _referenced_values(function: FunctionType, owner: type) -> Iterator[tuple[str, Any]]:
    """Yield each name that a function uses, with its value in the closure, module or class."""
    names = sorted({name for code in _code_objects(function.__code__) for name in code.co_names})
    spaces = [function.__globals__, *map(vars, owner.__mro__[:-1])]
    with suppress(ValueError):  # A variable of the closure has no value yet.
        yield from inspect.getclosurevars(function).nonlocals.items()
    for space in spaces:
        for name in (name for name in names if name in space):
            value = getattr(space[name], "__func__", getattr(space[name], "fget", space[name]))
            is_namespace = isinstance(value, ModuleType | type) and _is_user_code(value)
            if is_namespace and not any(vars(value) == seen for seen in spaces):
                spaces.append(vars(value))
            yield name, value


def _is_user_code(value: Any) -> bool:
    """Return whether a module, class or function is outside fcdb and the installed libraries."""
    module = value.__name__ if isinstance(value, ModuleType) else str(value.__module__)
    package, file = module.partition(".")[0], getattr(sys.modules.get(module), "__file__", "") or ""
    is_installed = "site-packages" in file or "dist-packages" in file
    return not (package == "fcdb" or package in sys.stdlib_module_names or is_installed)


def _is_plain(value: Any) -> bool:
    """Return whether a value is a number, a string, None, or a tuple of such values."""
    return type(value) in _PLAIN and (not isinstance(value, tuple) or all(map(_is_plain, value)))


def _source(function: FunctionType) -> str:
    """Return a function's normalised source, or its bytecode if the source is unavailable."""
    with suppress(OSError, SyntaxError):
        # The file may have been edited since the function was loaded.
        whole = compile("".join(inspect.findsource(function)[0]), "", "exec", dont_inherit=True)
        if function.__code__ in _code_objects(whole):
            return ast.unparse(ast.parse(dedent(inspect.getsource(function))))
    codes = _code_objects(function.__code__)
    return repr([(c.co_code.hex(), c.co_names, [*map(_constant_text, c.co_consts)]) for c in codes])


def _code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_objects(constant)


def _constant_text(constant: object) -> str:
    if isinstance(constant, CodeType):
        return ""
    # A set's order changes from one process to the next.
    return repr(sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant)
