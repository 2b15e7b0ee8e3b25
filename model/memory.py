"""Recovering when a device runs out of memory, by giving it less work at a time."""

import gc
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
import torch

from fcdb.errors import ModelError
from fcdb.terminal import Reporter

Item = TypeVar("Item")
Result = TypeVar("Result")


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA has an exception type for it."""
    phrases = ("out of memory", "can't allocate memory")
    said = isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)
    return said or isinstance(error, torch.OutOfMemoryError)


@contextmanager
def explaining_out_of_memory() -> Iterator[None]:
    """Report a lack of memory that smaller batches could not cure."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise ModelError(
            "The device ran out of memory on a single query. Free some of its memory, or change "
            "--device, and run the same command to resume. Or ingest shorter texts under a new "
            "--name, with --max-tokens."
        ) from error


class TokenBudget:
    """How many tokens a device is given at a time. It halves whenever memory runs out.

    Work is often nested: a group of queries is loaded, and then goes through several passes. Only
    the outermost call retries, so that the group and its passes shrink together. Otherwise the
    passes would shrink to one token in the attempt to make room for a group that is too large.
    """

    def __init__(self, n_tokens: int, reporter: Reporter | None = None) -> None:
        self.n_tokens = self._n_initial = n_tokens
        self.reporter = reporter or Reporter(quiet=True)
        self._is_retrying = False

    @property
    def share(self) -> float:
        """The part of the initial budget that is left."""
        return self.n_tokens / self._n_initial

    def retrying(
        self, work: Callable[[], Result], make_room: Callable[[], bool] = lambda: False
    ) -> Result:
        """Call `work`, which takes its size from this budget, until it fits in memory.

        `make_room` is called after each failure. If it returns true, it has saved memory in
        another way, and the budget stays as it is.
        """
        if self._is_retrying:
            return work()
        while True:
            self._is_retrying = True
            try:
                return work()
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                if not make_room():
                    if self.n_tokens == 1:
                        raise
                    self.n_tokens //= 2
                    self.reporter.say(f"Out of memory: trying {self.n_tokens:,} tokens at a time.")
            finally:
                self._is_retrying = False
            gc.collect()  # Reference cycles can still hold the failed attempt's tensors.

    def in_groups(self, sizes: Sequence[int], work: Callable[[slice], Result]) -> Iterator[Result]:
        """Yield the work on each group of neighbouring items, whose sizes in tokens fill a pass."""
        ends = np.cumsum([0, *sizes])

        def count(start: int) -> int:
            return int(np.searchsorted(ends, ends[start] + self.n_tokens, "right")) - 1 - start

        return self.in_slices(len(sizes), count, work)

    def in_parts(
        self, items: Sequence[Item], work: Callable[[Sequence[Item]], Result]
    ) -> Iterator[Result]:
        """Yield the work on all the items, or on half as many for each time the budget halved."""

        def count(_: int) -> int:
            return math.ceil(len(items) * self.share)

        return self.in_slices(len(items), count, lambda some: work(items[some]))

    def in_slices(
        self, n_items: int, count: Callable[[int], int], work: Callable[[slice], Result]
    ) -> Iterator[Result]:
        """Yield the work on consecutive slices. `count(start)` says how many items now fit."""
        start = 0

        def next_slice() -> tuple[Result, int]:
            stop = start + max(count(start), 1)
            return work(slice(start, stop)), stop

        while start < n_items:
            result, start = self.retrying(next_slice)
            yield result
