"""Finding the sites that few calls need, each by trial passes when it is first asked for."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module

from fcdb.errors import ModelError
from fcdb.model.hook_points import (
    AttentionPoint,
    ChoicePoint,
    HookPoint,
    LogitsPoint,
    StreamPoint,
    eager_attention_of,
)
from fcdb.model.sites import ROUNDING, experts_of, linear_layers
from fcdb.store.sites import ATTENTION_INPUTS, EXPERT_WEIGHTS, MODULE, ROUTER

Points = dict[int, HookPoint]
Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")
# Two lengths tell the tokens' axis from another axis that happens to be as long.
_TRIAL_LENGTHS = (5, 7)
# The named sites that are found here. So is every site of the form module:PATH.
SEARCHED = ("resid_mid", *ATTENTION_INPUTS, ROUTER, EXPERT_WEIGHTS)


class BySite(dict[str, Value]):
    """A dict by site, which calls `find` for the entries of a site that it does not have yet."""

    def __init__(self, known: Mapping[str, Value], find: Callable[[str], Mapping[str, Value]]):
        super().__init__(known)
        self._find = find

    def __missing__(self, site: str) -> Value:
        self.update(self._find(site))
        return self[site]


def modules_at(blocks: Sequence[Module], site: str) -> dict[int, Module]:
    """Return the module that a site such as module:mlp.fc1 names, in each block that has it.

    Raise ModelError, with the nearest paths, if none has.
    """
    path, by_path = site.removeprefix(MODULE), [dict(block.named_modules()) for block in blocks]
    if found := {n: modules[path] for n, modules in enumerate(by_path) if path in modules}:
        return found
    paths = [name for name in dict.fromkeys(name for own in by_path for name in own) if name]
    near = [name for name in paths if path.endswith(f".{name}") or name.endswith(f".{path}")]
    near = list(dict.fromkeys([*near, *get_close_matches(path, paths, n=5)]))
    advice = f"Did you mean {' or '.join(MODULE + name for name in near[:5])}?"
    if not near:
        advice = f"The paths include {', '.join(sorted(paths, key=lambda p: p.count('.'))[:30])}."
    raise ModelError(f"No block of this model has a module {path}. {advice}")


@dataclass(frozen=True)
class SiteSearch:
    """Finds further sites in a model. `run` takes a number of tokens, and makes a trial pass."""

    blocks: Sequence[Module]
    attention: Mapping[int, Module]
    sites: Mapping[str, Points]
    """The sites that the first pass has shown."""
    midstream: Points
    """Where that pass has shown the residual stream after attention, yet to be tested."""
    run: Callable[[int], object]

    def find(self, site: str) -> dict[str, Points]:
        """Return the hook points by layer of `site`, and of any site that is found with it."""
        if site in ATTENTION_INPUTS:
            return self._attention_inputs()
        if site in (ROUTER, EXPERT_WEIGHTS):
            routers = self._routers()
            return {ROUTER: routers, EXPERT_WEIGHTS: self._expert_weights(routers)}
        return {site: self._midstream() if site == "resid_mid" else self._module_outputs(site)}

    def _observe(self, points: Mapping[Key, HookPoint], n_tokens: int) -> dict[Key, list[Any]]:
        """Return what each point is given in one pass, with an entry for each call."""
        seen = defaultdict[Key, list[Any]](list)

        def keep(key: Key, values: Any) -> Any:
            seen[key].append(values.clone() if isinstance(values, Tensor) else values)
            return values

        with ExitStack() as hooks:
            for key, point in points.items():
                hooks.enter_context(point.attach(partial(keep, key)))
            self.run(n_tokens)
        return seen

    def _measured(self, points: Mapping[Key, HookPoint]) -> tuple[dict[Key, HookPoint], list[str]]:
        """Return the points that have one vector for each token, and the others' faults."""
        found, faults = {}, []
        trials = [self._observe(points, n) for n in _TRIAL_LENGTHS] if points else []
        for key, point in points.items():
            shapes = [_token_shape(t[key], n) for t, n in zip(trials, _TRIAL_LENGTHS, strict=True)]
            if own_faults := [shape for shape in shapes if isinstance(shape, str)]:
                faults.append(own_faults[0])
            elif shapes[0] != shapes[1]:
                faults.append("gives each token more values in a longer text")
            elif isinstance(sizes := shapes[0], tuple):
                n_heads = sizes[0] if isinstance(point, AttentionPoint) else 0
                found[key] = replace(point, width=math.prod(sizes), n_heads=n_heads)
        return found, faults

    def _module_outputs(self, site: str) -> Points:
        modules = modules_at(self.blocks, site)
        found, faults = self._measured({n: HookPoint(m, False, 0) for n, m in modules.items()})
        if not found:
            raise ModelError(
                f"{site} does not have one vector for each token: the module {faults[0]}. Choose "
                "another module, or one of the named sites."
            )
        return found

    def _attention_inputs(self) -> dict[str, Points]:
        points = {
            (site, block): AttentionPoint(module, True, 0, argument=argument)
            for block, module in self.attention.items()
            if hasattr(module, "config") and eager_attention_of(module)
            for argument, site in enumerate(ATTENTION_INPUTS)
        }
        found = self._measured(points)[0].items()
        return {s: {n: p for (site, n), p in found if site == s} for s in ATTENTION_INPUTS}

    def _routers(self) -> Points:
        points: Points = {}
        for n, block in enumerate(self.blocks):
            if (router := _router_of(block)) is not None:
                layers = linear_layers(router)
                points[n] = (
                    HookPoint(layers[-1], False, 0) if layers else LogitsPoint(router, False, 0)
                )
        return self._measured(points)[0]

    def _expert_weights(self, routers: Points) -> Points:
        owners = {n: experts_of(self.blocks[n]) for n in routers}
        given = {n: ChoicePoint(owners[n].experts, True, routers[n].width) for n in routers}
        found = self._measured(given)[0]
        # In Llama 4 the router itself gives a weight for every expert, most of them zero.
        others = {
            n: HookPoint(router, False, routers[n].width)
            for n in routers.keys() - found.keys()
            if (router := _router_of(self.blocks[n])) is not None
        }
        for n, [weights, *_] in self._observe(others, _TRIAL_LENGTHS[0]).items() if others else ():
            if (
                weights.shape == (_TRIAL_LENGTHS[0], others[n].width)
                and (weights == 0).any(1).all()
            ):
                found[n] = others[n]
        return dict(sorted(found.items()))

    def _midstream(self) -> Points:
        """Return the points at which a change in place is carried on to the block's output."""
        tested = {n: p for n, p in self.midstream.items() if isinstance(p, StreamPoint)}
        if not tested:
            return self.midstream
        points: dict[tuple[str, int], HookPoint] = {("mid", n): p for n, p in tested.items()}
        points |= {("mlp", n): self.sites["mlp_out"][n] for n in tested}
        points |= {("after", n): HookPoint(self.blocks[n], False, 0) for n in tested}
        with ExitStack() as hooks:
            for point in tested.values():
                hooks.enter_context(point.attach(lambda values: values.roll(1, -1)))
            seen = self._observe(points, _TRIAL_LENGTHS[0])
        return {n: p for n, p in tested.items() if _is_sum(*(seen[k] for k in points if k[1] == n))}


def _is_sum(first: list[Tensor], second: list[Tensor], total: list[Tensor]) -> bool:
    """Return whether each list has one tensor, and the first two add up to the third."""
    if {len(first), len(second), len(total)} != {1}:
        return False
    one, other, expected = (calls[0].flatten().float().cpu() for calls in (first, second, total))
    return bool((one + other - expected).norm() <= ROUNDING[total[0].dtype] * expected.norm())


def _router_of(block: Module) -> Module | None:
    owner = experts_of(block)
    found = (getattr(owner, name, None) for name in ("router", "gate"))
    return next((module for module in found if isinstance(module, Module)), None)


def _token_shape(calls: Collection[Any], n_tokens: int) -> tuple[int, ...] | str:
    """Return the shape of one token's values in a pass's `calls`, or why there is none."""
    if len(calls) != 1:
        return f"is called {len(calls)} times in a pass" if calls else "is not called in a pass"
    [values] = calls
    if not isinstance(values, Tensor) or not torch.is_floating_point(values):
        return f"gives {getattr(values, 'dtype', type(values).__name__)}, and not real numbers"
    shape = tuple(values.shape[1:] if values.shape[:1] == (1,) else values.shape)
    if shape[:1] != (n_tokens,):
        return f"gives the shape {tuple(values.shape)} for a text of {n_tokens} tokens"
    return shape[1:]
