"""Declaring an operation: one function that becomes a method, a command and a reference entry.

The signature gives the arguments and their checks, and the numpydoc docstring their descriptions.
Every command imports this module and all of `fcdb.operations`, so they import no large library
until they are called.
"""

import inspect
import os
import re
import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, wraps
from textwrap import dedent, fill, indent
from typing import Any, TypeVar, cast

from fcdb.errors import in_shell
from fcdb.terminal import in_quiet_call
from fcdb.validation import argument_checker, metadata

Function = TypeVar("Function", bound=Callable[..., Any])
_SECTION = re.compile(r"^(\w[\w ]*)\n-{3,}\n", re.MULTILINE)
# These say how a call runs, and not what it computes.
_NOT_RECORDED = (
    *("quiet", "scheduler", "replace", "save"),
    *("model", "tokenizer", "device", "device_map", "trust_remote_code"),
)


@dataclass(frozen=True)
class Doc:
    """The help text of a parameter that several operations share, given in its `Annotated` type."""

    text: str


@dataclass(frozen=True)
class Flag:
    """Command-line settings for one parameter, given in its `Annotated` type.

    They override the option's spelling, type, placeholder or parsing, or hide the option.
    """

    spellings: str | None = None
    """Such as "--k -k", or "--skip-first/--keep-first"."""
    kind: Any = None
    """The type that the command line parses."""
    metavar: str | None = None
    parse: Callable[[Any], Any] | None = None
    """Turns what was parsed into the argument."""
    is_hidden: bool = False


PYTHON_ONLY = Flag(is_hidden=True)
_QUIET = inspect.Parameter("quiet", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=bool)


@dataclass(frozen=True, eq=False)
class Operation:
    """A function that is exposed as a method of `Experiment` or `Database`, with its settings.

    Its first parameter, `exp` or `db`, says which class. `is_presenter` marks a function that only
    implements a command, by calling an operation and printing the result.
    """

    function: Callable[..., Any]
    stores_results: bool = False
    options: type | None = None
    """A dataclass whose fields the function takes as `**options`."""
    is_presenter: bool = False
    method_name: str | None = None
    """The method's name, if it is not the function's."""

    @property
    def name(self) -> str:
        return self.method_name or self.function.__name__

    @property
    def owner(self) -> str:
        return next(iter(self.signature.parameters))

    @cached_property
    def signature(self) -> inspect.Signature:
        """The function's signature, with the fields of `options` in place of `**options`.

        `quiet` is added too, unless the function only presents a command's result.
        """
        own = inspect.signature(self.function)
        named = {n: p for n, p in own.parameters.items() if p.kind is not p.VAR_KEYWORD}
        fields = inspect.signature(self.options).parameters if self.options else {}
        added = (p.replace(kind=p.KEYWORD_ONLY) for n, p in fields.items() if n not in named)
        quiet = [] if "quiet" in named or self.is_presenter else [_QUIET]
        return own.replace(parameters=[*named.values(), *added, *quiet])

    @cached_property
    def check(self) -> Callable[..., dict[str, Any]]:
        """A function that checks a call's arguments, and returns them by name."""
        return argument_checker(self.signature)

    @cached_property
    def descriptions(self) -> dict[str, str]:
        """Each parameter's description: the function's own, or else a shared one."""
        found = {"quiet": "Print no plan, progress or notes. Warnings are still given."} | {
            name: note.text
            for name, parameter in self.signature.parameters.items()
            for note in metadata(parameter.annotation)
            if isinstance(note, Doc)
        }
        for documented in filter(None, (self.options, self.function)):
            found |= _parameters(_sections(documented).get("Parameters", ""))
        return {name: found[name] for name in self.signature.parameters if name in found}

    @property
    def docstring(self) -> str:
        """The function's docstring, with shared descriptions added to its Parameters section."""
        entries = (
            f"{n}\n{indent(fill(text, 92), '    ')}" for n, text in self.descriptions.items()
        )
        others = _sections(self.function)
        opening, _ = others.pop(""), others.pop("Parameters", None)
        sections = {"Parameters": "\n".join(entries)} | others
        titled = (f"{name}\n{'-' * len(name)}\n{text}" for name, text in sections.items() if text)
        return "\n\n".join([opening, *titled])

    def flag_of(self, name: str) -> Flag:
        notes = metadata(self.signature.parameters[name].annotation)
        return [Flag(), *(note for note in notes if isinstance(note, Flag))][-1]


@dataclass(frozen=True)
class Command:
    """A command's name, the operation that it calls, and how it takes arguments and prints.

    `without` names the operation's parameters that the command does not offer.
    """

    name: str
    operation: Operation | None
    arguments: Sequence[str]
    """The parameters that are given by position. `experiment` is optional unless it is listed."""
    present: Operation | None
    """The function that calls the operation and prints its result, or None for plain printing."""
    without: Collection[str] = ()


OPERATIONS: dict[str, Operation] = {}
METHODS: dict[str, dict[str, Callable[..., Any]]] = {"exp": {}, "db": {}}
COMMANDS: dict[str, Command] = {}


def operation(
    *,
    stores_results: bool = False,
    options: type | None = None,
    command: str | None = None,
    arguments: Sequence[str] = (),
    name: str | None = None,
) -> Callable[[Function], Function]:
    """Make a function a method of `Experiment` or `Database`, which checks its arguments.

    Parameters
    ----------
    stores_results
        Whether the function stores results. If so, all that a call reads is recorded as inputs.
    options
        A dataclass whose fields are further keywords, which the function takes as `**options`.
    command
        The name of a command that calls it and prints what it returns.
    arguments
        The parameters that the command takes by position.
    name
        The method's name, for a verb that both classes have. The default is the function's.
    """

    def declare(function: Function) -> Function:
        declared = Operation(function, stores_results, options, method_name=name)
        takes_quiet = "quiet" in inspect.signature(function).parameters

        @wraps(function)
        def method(*given: Any, **keywords: Any) -> Any:
            named = declared.check(*given, **keywords)
            owner = named.pop(declared.owner)
            is_quiet = named.get("quiet", False) or in_quiet_call.get()
            if not takes_quiet:
                named.pop("quiet", None)
            call = _recorded(declared, named) if stores_results else None
            token = in_quiet_call.set(is_quiet)
            try:
                return owner._returning(function(owner._for_call(call), **named))
            finally:
                in_quiet_call.reset(token)

        method.__signature__ = declared.signature  # type: ignore[attr-defined]
        method.__doc__, method.operation = declared.docstring, declared  # type: ignore[attr-defined]
        METHODS[declared.owner][declared.name] = method
        OPERATIONS[f"{declared.owner}.{declared.name}"] = declared
        if command:
            COMMANDS[command] = Command(command, declared, arguments, None)
        return cast(Function, method)

    return declare


def command(
    method: Any, name: str, arguments: Sequence[str] = (), *, without: Collection[str] = ()
) -> Callable[[Function], Function]:
    """Make a function the command for an operation, where that must do more than print.

    The function may take `exp`, `db` or the unopened database's `location`. It may also take
    `call`, which is the operation with the command's options already given, so that `call(exp)`
    runs it. Its other parameters are further arguments and options, which its docstring describes.
    The docstring may also give the command a summary of its own. `method` is the operation, or None
    for a command that has none. `arguments` names the parameters that are given by position, and
    `without` those of the operation to leave out.
    """

    def declare(present: Function) -> Function:
        presenter = Operation(present, is_presenter=True)
        COMMANDS[name] = Command(name, method and method.operation, arguments, presenter, without)
        return present

    return declare


def _sections(documented: Any) -> dict[str, str]:
    """Return a numpydoc docstring's sections by title. The opening has the title ""."""
    opening, *rest = _SECTION.split(inspect.getdoc(documented) or "")
    titled = zip(rest[::2], map(str.strip, rest[1::2]), strict=True)
    return {"": opening.strip(), **dict(titled)}


def _parameters(section: str) -> dict[str, str]:
    entries = re.findall(r"^(\w[\w, ]*)\n((?: +.*\n?)+)", section, re.MULTILINE)
    return {n: " ".join(dedent(text).split()) for names, text in entries for n in names.split(", ")}


def summary(declared: Operation) -> str:
    """Return the first paragraph of an operation's docstring, as one line."""
    return " ".join(_sections(declared.function)[""].partition("\n\n")[0].split())


def _recorded(declared: Operation, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return a call's operation name and non-default arguments, as JSON values.

    A stale result uses them to say how to compute it again. Arguments that only say how the call
    runs, such as `quiet` and `device`, are left out.
    """
    defaults = {name: p.default for name, p in declared.signature.parameters.items()}
    plain = {n: _plain(n, value) for n, value in arguments.items() if n not in _NOT_RECORDED}
    changed = {name: value for name, value in plain.items() if value != defaults[name]}
    return {"operation": f"{declared.owner}.{declared.name}", "arguments": changed}


def _plain(name: str, value: Any) -> Any:
    """Return an argument as a JSON value, or as `{"placeholder": NAME}` if it cannot be recorded.

    An experiment becomes its name. Other objects, lists of over 100 items, and a `direction` or
    `sae` that is a vector or a path, which may be private, become placeholders.
    """
    value = getattr(value, "name", value) if hasattr(value, "manifest") else value  # An experiment.
    if hasattr(value, "tolist") and getattr(value, "size", None) in range(101):  # From NumPy.
        value = value.tolist()
    if isinstance(value, slice):
        parts = (value.start, value.stop, value.step)
        value = ":".join("" if part is None else str(part) for part in parts).removesuffix(":")
    if isinstance(value, list | tuple | range) and not value[100:]:
        entries = [_plain(name, entry) for entry in value]
        if name not in ("direction", "sae") and not any(isinstance(e, dict) for e in entries):
            return entries
    elif isinstance(value, str):
        if name not in ("direction", "sae") or not (os.sep in value or os.path.lexists(value)):
            return value
    elif value is None or type(value) in (bool, int, float):
        return value
    return {"placeholder": name.upper()}


def describe_call(call: Mapping[str, Any], experiment: str) -> str:
    """Return the text that repeats a recorded call on `experiment`.

    It is a command line if fcdb is running as a command and the operation has one, and otherwise a
    Python expression.
    """
    declared, given = OPERATIONS[call["operation"]], call["arguments"]
    commands = [c for c in COMMANDS.values() if c.operation is declared and " " not in c.name]
    if not (commands and in_shell.get()):
        owner = f"db[{experiment!r}]" if declared.owner == "exp" else "db"
        keywords = (
            f"{n}={v['placeholder'] if isinstance(v, dict) else repr(v)}" for n, v in given.items()
        )
        return f"{owner}.{declared.name}({', '.join(keywords)})"
    texts: dict[str, Any] = {
        n: v["placeholder"] if isinstance(v, dict) else v for n, v in given.items()
    }
    words = ["fcdb", commands[0].name, *([experiment] if declared.owner == "exp" else [])]
    words += [str(texts.pop(name)) for name in commands[0].arguments if name in texts]
    for name, value in texts.items():
        words += _as_option(declared.flag_of(name), name, value)
    return shlex.join(words)


def _as_option(flag: Flag, name: str, value: Any) -> list[str]:
    spelling = (flag.spellings or f"--{name.replace('_', '-')}").split()[0]
    on, _, off = spelling.partition("/")
    if isinstance(value, str):
        value = value.replace("\n", " ")  # Only a condition can hold one.
    if isinstance(value, bool):
        return [on if value else off or f"--no-{on[2:]}"]
    values = value if isinstance(value, list) else [value]
    if flag.kind == list[str]:
        return [word for entry in values for word in (on, str(entry))]
    return [on, ",".join(map(str, values))]
