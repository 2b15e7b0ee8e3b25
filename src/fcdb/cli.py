"""The `fcdb` command, which is built from the operations' signatures and docstrings."""

import atexit
import gc
import inspect
import io
import os
import sys
import warnings
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

import typer

import fcdb
import fcdb.operations
from fcdb.errors import FcdbError, UsageError, in_shell, spelled
from fcdb.operation import COMMANDS, METHODS, Command, Flag, Operation, summary
from fcdb.parameters import RowFormat
from fcdb.printing import print_rows, print_text
from fcdb.terminal import Reporter
from fcdb.validation import members

REQUIRED = inspect.Parameter.empty
# What a command's function is given, and not the user.
_SUPPLIED = ("exp", "db", "location", "call")
_GROUPS = {"queries": "Check a query set, or export a built-in one."}
_EXPERIMENT = "The experiment's name."
_OPTIONAL_EXPERIMENT = "EXPERIMENT can be left out if the database has only one."
_DB = "The database's folder or URL. The default is $FCDB_DB, or else ./fcdb-data."


class Parameter(NamedTuple):
    """The name, type, default, help text and flag of one command-line argument or option."""

    name: str
    kind: Any
    default: Any
    help: str
    flag: Flag = Flag()


def _parameters_of(declared: Operation) -> Iterator[Parameter]:
    for name, parameter in declared.signature.parameters.items():
        if name in _SUPPLIED or (flag := declared.flag_of(name)).is_hidden:
            continue
        kinds = [kind for kind in members(parameter.annotation) if kind is not type(None)]
        is_plain = kinds[0] in (bool, int, float) or get_origin(kinds[0]) is Literal
        kind = flag.kind or (kinds[0] if is_plain and len(kinds) == 1 else str)
        yield Parameter(name, kind, parameter.default, declared.descriptions[name], flag)


def _for_typer(parameter: Parameter, *, is_argument: bool) -> inspect.Parameter:
    name, kind, default, text, flag = parameter
    text = text.replace("`", "") if "`--" not in text else text
    spellings = (flag.spellings or "").split()
    if kind is bool and default is False and not spellings:
        spellings = [f"--{name.replace('_', '-')}"]  # Typer would add a --no- form.
    info = (
        typer.Argument(help=text, metavar=flag.metavar)
        if is_argument
        else typer.Option(*spellings, help=text, metavar=flag.metavar)
    )
    annotation = Annotated[kind | None if default is None else kind, info]  # type: ignore[valid-type]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )


def _print_result(call: Callable[..., Any], owner: Any, output: RowFormat = "table") -> None:
    result = call(owner)
    if hasattr(result, "columns"):
        print_rows(result, output)
    elif result is not None:
        print_text(str(result))


def _help_of(command: Command) -> str:
    summaries = (summary(each) for each in (command.present, command.operation) if each)
    return next(filter(None, summaries)).replace("`", "")


class CommandFunction:
    """A callable for Typer, which runs one command's operation and prints its result.

    Its signature and help text are built from those of the operation.
    """

    def __init__(self, command: Command) -> None:
        self.command, operation, present = command, command.operation, command.present
        self.passed = {p.name: p for p in _parameters_of(operation)} if operation else {}
        self.own = {p.name: p for p in _parameters_of(present)} if present else {}
        self.passed = {
            n: p for n, p in self.passed.items() if n not in (*command.without, *self.own)
        }
        described = present or operation
        assert described is not None
        self.takes = described.signature.parameters
        if present is None and any(
            name in str(described.signature.return_annotation) for name in ("DataFrame", "Relation")
        ):
            self.own["output"] = Parameter(
                "output", get_args(RowFormat)[0], "table", "The output format.", Flag("--format")
            )
        self.__doc__, self.__name__ = _help_of(command), command.name
        declared = list(self._declared())
        self.__signature__ = inspect.Signature(declared)
        self.__annotations__ = {parameter.name: parameter.annotation for parameter in declared}

    @property
    def _may_omit_experiment(self) -> bool:
        return "exp" in self.takes and "experiment" not in self.command.arguments

    def _declared(self) -> Iterator[inspect.Parameter]:
        parameters, arguments = self.passed | self.own, self.command.arguments
        yield inspect.Parameter(
            "invocation", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context
        )
        if self._may_omit_experiment:
            # An optional argument comes before required ones, so they are parsed as one list.
            texts = [f"{name.upper()}: {parameters[name].help}" for name in arguments]
            flag = Flag(metavar=" ".join(["[EXPERIMENT]", *map(str.upper, arguments)]))
            words = Parameter(
                "words", list[str], None, " ".join([_OPTIONAL_EXPERIMENT, *texts]), flag
            )
            yield _for_typer(words, is_argument=True)
            for name in arguments:
                if (parameter := parameters.pop(name)).flag.spellings:
                    also = parameter._replace(
                        default=None, help=f"Another way to give {name.upper()}."
                    )
                    yield _for_typer(also, is_argument=False)
        else:
            parameters.setdefault("experiment", Parameter("experiment", str, REQUIRED, _EXPERIMENT))
            yield from (_for_typer(parameters.pop(name), is_argument=True) for name in arguments)
            parameters.pop("experiment", None)
        parameters["db"] = Parameter("db", str, None, _DB, Flag(metavar="PATH"))
        yield from (_for_typer(each, is_argument=False) for each in parameters.values())

    def __call__(self, invocation: typer.Context, **values: Any) -> None:
        # Only what the user gave is passed on, so that Python's defaults are the only ones.
        sources = {name: invocation.get_parameter_source(name) for name in values}
        given = {n: v for n, v in values.items() if getattr(sources[n], "name", "") != "DEFAULT"}
        if self._may_omit_experiment:
            given |= self._named(given.pop("words", []), given)
        for name, parameter in (self.passed | self.own).items():
            if name in given and parameter.flag.parse:
                given[name] = parameter.flag.parse(given[name])
        supplied: dict[str, Any] = {}
        if operation := self.command.operation:
            passed = {name: given[name] for name in self.passed if name in given}
            supplied["call"] = partial(METHODS[operation.owner][operation.name], **passed)
        if "location" in self.takes:
            from fcdb.handles import chosen_database

            supplied["location"] = chosen_database(given.get("db"))
        if "db" in self.takes or "exp" in self.takes:
            supplied["db"] = fcdb.open(given.get("db"))
        if "exp" in self.takes:
            supplied["exp"] = supplied["db"].one(given.get("experiment"))
        own = {name: given[name] for name in self.own if name in given}
        if present := self.command.present:
            present.function(**{n: v for n, v in supplied.items() if n in self.takes}, **own)
        else:
            _print_result(supplied["call"], supplied.get("exp") or supplied["db"], **own)

    def _named(self, words: list[str], given: dict[str, Any]) -> dict[str, str]:
        """Match a command's positional `words` to the names of the arguments not already `given`.

        One extra word, at the start, is the experiment. Any other count raises UsageError.
        """
        names = [name for name in self.command.arguments if name not in given]
        if len(words) not in (len(names), len(names) + 1):
            usage = " ".join(["fcdb", self.command.name, "[EXPERIMENT]", *map(str.upper, names)])
            raise UsageError(f"That is too few or too many arguments. Write it as `{usage}`.")
        return dict(zip(["experiment", *names][::-1], words[::-1], strict=False))


def _print_version(asked: bool) -> None:
    if asked:
        print(fcdb.__version__)
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Capture a language model's activations once, then query them without the model."""


def build_app(words: Collection[str] | None = None) -> typer.Typer:
    """Return a command line with every command that has been declared.

    `words` are the command line's arguments. If they are given, only the commands that they name
    can be run, and the others just appear in the help. That shortens the start-up time.
    """
    root = typer.Typer(
        callback=_root,
        no_args_is_help=True,
        add_completion=False,
        # Rich would double the start-up time, and read brackets in users' text as markup.
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    groups = {"": root}
    for name, text in _GROUPS.items():
        groups[name] = typer.Typer(help=text, no_args_is_help=True)
        root.add_typer(groups[name], name=name)
    for full_name, command in sorted(COMMANDS.items()):
        group, _, name = full_name.rpartition(" ")
        if words is None or name in words:
            groups[group].command(name)(CommandFunction(command))
        else:
            groups[group].command(name, help=_help_of(command))(lambda: None)
    return root


def main() -> None:
    # Otherwise the collector goes through all that the imports make, many times and again at exit.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    warnings.formatwarning = lambda message, *_: f"Warning: {spelled(str(message))}\n"
    token = in_shell.set(True)
    try:
        build_app(sys.argv[1:])(prog_name="fcdb")
    except (FcdbError, OSError) as error:
        Reporter().say(f"Error: {error}")
        sys.exit(1)
    finally:
        in_shell.reset(token)
