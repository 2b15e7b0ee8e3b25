"""A trial is a run with some of its activations replaced. Hooks make the replacements."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from fcdb.model.anatomy import first_output
from fcdb.model.sites import Sites, Tap
from fcdb.store.layout import Indices


@dataclass(frozen=True, eq=False)
class Run:
    """A stored run as far as its read position."""

    token_ids: tuple[int, ...]
    places: Indices
    """Where its tokens are among the states that a batch has loaded."""

    def __len__(self) -> int:
        return len(self.token_ids)


@dataclass(frozen=True)
class Edit:
    site: str
    block: int
    position: int
    values: Tensor
    """(token, unit), from `position` on."""
    first_unit: int = 0


@dataclass(frozen=True)
class Trial:
    """Only positions from `first` on, in blocks from `start` on, can differ from the store."""

    run: Run
    first: int
    start: int = 0
    edits: tuple[Edit, ...] = ()

    @property
    def n_tokens(self) -> int:
        return len(self.run) - self.first


# Takes activations as (token, unit), and may return others in their place.
Visitor = Callable[[Tensor], Tensor | None]


@contextmanager
def visiting(sites: Sites, visitors: dict[tuple[str, int], Visitor]) -> Iterator[None]:
    """Hook each (site, block). The hooks are removed however the pass ends."""
    with ExitStack() as hooks:
        for (site, block), visitor in visitors.items():
            hooks.enter_context(_hook(sites[site][block], visitor))
        yield


def _hook(tap: Tap, visitor: Visitor) -> Any:
    def visited(tensor: Tensor) -> Tensor:
        result = visitor(tensor.reshape(-1, tensor.shape[-1]))
        return tensor if result is None else result.reshape(tensor.shape)

    def on_input(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args:
            return (visited(args[0]), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": visited(kwargs["hidden_states"])}

    def on_output(_: Any, __: Any, output: Any) -> Any:
        replaced = visited(first_output(output))
        return replaced if isinstance(output, Tensor) else (replaced, *output[1:])

    if tap.is_input:
        return tap.module.register_forward_pre_hook(on_input, with_kwargs=True)
    return tap.module.register_forward_hook(on_output)


def editors(trials: Iterable[Trial], origins: Iterable[int]) -> dict[tuple[str, int], Visitor]:
    """Visitors that make the trials' edits. A trial's position p is in row origin + p."""
    grouped = defaultdict(list)
    for trial, origin in zip(trials, origins, strict=True):
        for edit in trial.edits:
            grouped[edit.site, edit.block].append((origin + edit.position, edit))
    return {place: partial(_apply, edits) for place, edits in grouped.items()}


def _apply(edits: list[tuple[int, Edit]], activations: Tensor) -> Tensor:
    edited = activations.clone()
    for row, edit in edits:
        n_tokens, n_units = edit.values.shape
        edited[row : row + n_tokens, edit.first_unit : edit.first_unit + n_units] = edit.values
    return edited
