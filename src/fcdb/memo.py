"""Caching slow results about a model or a tokenizer.

Users can modify those objects at any time, so a cache key is computed from the contents on each
call, and never from the object's identity.
"""

from collections.abc import Callable, Hashable
from functools import wraps
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
# Enough for a user who alternates between a few models.
N_KEPT = 4


def remembered(
    key: Callable[Arguments, Hashable],
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Return a decorator that keeps a function's latest results, by `key` of its arguments.

    The last `N_KEPT` results that were computed are kept. Nothing is kept under a key of None.

    >>> first_with_length = remembered(len)(lambda text: text)
    >>> [first_with_length(text) for text in ("one", "two", "three")]
    ['one', 'one', 'three']
    """

    def decorate(compute: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        kept: dict[Hashable, Result] = {}

        @wraps(compute)
        def recall(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
            nonlocal kept
            known, name = kept, key(*arguments, **options)
            if name in known:
                return known[name]
            result = compute(*arguments, **options)
            if name is not None:
                # A new dict, because another thread may be reading the old one.
                kept = dict([*kept.items(), (name, result)][-N_KEPT:])
            return result

        return recall

    return decorate
