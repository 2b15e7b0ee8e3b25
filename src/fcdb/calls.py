"""Numbering the user's calls, so that each sees a remote database afresh and lists it only once."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_is_inside = ContextVar("is_inside_call", default=False)
_n_calls = 0


@contextmanager
def api_call() -> Iterator[None]:
    """Begin a call of the API, unless this is a part of one."""
    global _n_calls
    if not _is_inside.get():
        _n_calls += 1
    token = _is_inside.set(True)
    try:
        yield
    finally:
        _is_inside.reset(token)


def latest_call() -> int:
    return _n_calls
