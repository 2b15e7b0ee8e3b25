"""A job that fills one table with whatever a function returns."""

from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any

from fcdb.analysis.jobs.job import Context, Frames, Job
from fcdb.store.checked_json import digest
from fcdb.store.user_tables import table_rows


def function_job(
    name: str, function: Callable[[Any], Any], argument: Any, needs: tuple[str, ...]
) -> Job:
    def run(context: Context, _: Sequence[str]) -> Iterator[Frames]:
        yield {name: table_rows(context.folder, function(argument))}

    return Job(run, {name: None}, {"code": digest(_described(function.__code__))}, needs)


def _described(code: CodeType) -> list[Any]:
    """Return what a function does, without where it stands in its file."""
    constants = [_described(c) if isinstance(c, CodeType) else _text(c) for c in code.co_consts]
    return [code.co_code.hex(), code.co_names, constants]


def _text(constant: object) -> str:
    # A set's order changes from one process to the next.
    return repr(sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant)
