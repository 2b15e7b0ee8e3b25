"""Two ways to run trials: whole passes, or only the tokens and blocks that can change."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from fcdb.ingest.kernels import faster_linear
from fcdb.ingest.packed import BlockCalls, Lane, PackedAttention, keys_and_values
from fcdb.model.anatomy import Anatomy
from fcdb.model.hardware import is_out_of_memory
from fcdb.model.sites import Sites
from fcdb.patching.trials import Trial, Visitor, editors, visiting
from fcdb.store.layout import Indices

MAX_TOKENS = 4096
# Every token in a lane is scored against all the others, so a long lane wastes work.
MAX_LANE_TOKENS = 192

# By site and block, a trial's activations (token, unit) from its first position on.
Observed = dict[tuple[str, int], Tensor]


@dataclass
class Engine(ABC):
    anatomy: Anatomy
    sites: Sites
    states: Tensor
    """Stored states (layer, token, unit), which the runs point into."""
    positions: Indices
    """Each of those tokens' position in its run."""
    max_tokens: int = MAX_TOKENS

    def run(
        self, trials: Sequence[Trial], observe: Sequence[str] = ()
    ) -> tuple[Tensor, list[Observed]]:
        """Each trial's last state, and what it had at the sites to `observe`, in all blocks."""
        while True:
            try:
                return self._run_in_groups(trials, observe)
            except RuntimeError as error:
                if not is_out_of_memory(error) or self.max_tokens == 1:
                    raise
            self.max_tokens //= 2

    def _run_in_groups(
        self, trials: Sequence[Trial], observe: Sequence[str]
    ) -> tuple[Tensor, list[Observed]]:
        last = torch.empty(len(trials), self.anatomy.shape.n_units)
        observed: list[Observed] = [{} for _ in trials]
        for places in self._groups(trials):
            group = [trials[place] for place in places]
            origins = self._origins(group)
            seen: dict[tuple[str, int], Tensor] = {}
            watchers: dict[tuple[str, int], Visitor] = {
                (site, block): partial(_keep, seen, (site, block))
                for site in observe
                for block in self.sites[site]
            }
            with visiting(self.sites, editors(group, origins)), visiting(self.sites, watchers):
                final = self._forward(group)
            ends = [origin + len(trial.run) for trial, origin in zip(group, origins, strict=True)]
            last[places] = final[[end - 1 for end in ends]].float().cpu()
            for place, trial, end in zip(places, group, ends, strict=True):
                observed[place] = {
                    at: rows[end - trial.n_tokens : end] for at, rows in seen.items()
                }
        return last, observed

    @abstractmethod
    def _groups(self, trials: Sequence[Trial]) -> Iterator[list[int]]:
        """The places of trials that share a pass."""

    @abstractmethod
    def _origins(self, group: Sequence[Trial]) -> list[int]:
        """For each trial, the row of the pass that its position 0 has, or would have."""

    @abstractmethod
    def _forward(self, group: Sequence[Trial]) -> Tensor:
        """The last layer's states (row, unit)."""


def _keep(seen: Observed, place: tuple[str, int], activations: Tensor) -> None:
    seen[place] = activations.clone()


def _fill(places: Sequence[int], sizes: Sequence[int], limit: int) -> Iterator[list[int]]:
    """Consecutive places whose sizes add up to at most `limit`, or a single one."""
    group: list[int] = []
    total = 0
    for place in places:
        if group and total + sizes[place] > limit:
            yield group
            group, total = [], 0
        group.append(place)
        total += sizes[place]
    if group:
        yield group


class PlainEngine(Engine):
    """Whole, unpadded passes, which are right for any model."""

    def _groups(self, trials: Sequence[Trial]) -> Iterator[list[int]]:
        lengths = [len(trial.run) for trial in trials]
        order = sorted(range(len(trials)), key=lengths.__getitem__)
        for _, alike in groupby(order, lengths.__getitem__):
            yield from _fill(list(alike), lengths, self.max_tokens)

    def _origins(self, group: Sequence[Trial]) -> list[int]:
        return [row * len(trial.run) for row, trial in enumerate(group)]

    def _forward(self, group: Sequence[Trial]) -> Tensor:
        latest: dict[str, Tensor] = {}
        token_ids = torch.tensor(
            [trial.run.token_ids for trial in group], device=self.anatomy.device
        )
        with self.anatomy.watching(lambda _, states: latest.update(states=states), lambda *_: None):
            self.anatomy.forward(input_ids=token_ids)
        return latest["states"].flatten(0, 1)


class PackedEngine(Engine):
    """A trial joins the pass at its first edit, with its stored states, and only from its first
    edited position on. Earlier positions' keys and values come from the stored states, once.
    """

    @cached_property
    def _context(self) -> list[tuple[Tensor, Tensor]]:
        with faster_linear(self.anatomy.model):
            return keys_and_values(self.anatomy, self.states, self.positions)

    def _run_in_groups(
        self, trials: Sequence[Trial], observe: Sequence[str]
    ) -> tuple[Tensor, list[Observed]]:
        _ = self._context  # Before any edit is hooked in.
        return super()._run_in_groups(trials, observe)

    def _groups(self, trials: Sequence[Trial]) -> Iterator[list[int]]:
        for places in _fill(range(len(trials)), [t.n_tokens for t in trials], self.max_tokens):
            yield sorted(places, key=lambda place: trials[place].start)

    def _origins(self, group: Sequence[Trial]) -> list[int]:
        ends = np.cumsum([trial.n_tokens for trial in group])
        return [int(end) - len(trial.run) for end, trial in zip(ends, group, strict=True)]

    def _forward(self, group: Sequence[Trial]) -> Tensor:
        places = np.concatenate([trial.run.places[trial.first :] for trial in group])
        starts = np.repeat([trial.start for trial in group], [trial.n_tokens for trial in group])
        calls = BlockCalls(self.anatomy, self.positions[places])
        attention = PackedAttention(self.anatomy, self._lanes(group), self._context)
        indices, rows = torch.as_tensor(places, device=self.states.device), self.states[0, :0]
        with attention.installed(), faster_linear(self.anatomy.model):
            for block in range(int(starts[0]), len(self.anatomy.blocks)):
                joining = indices[len(rows) : np.searchsorted(starts, block, "right")]
                rows = calls.run(
                    block, torch.cat([rows, self.states[block, joining].to(rows.device)])
                )
        return rows

    def _lanes(self, group: Sequence[Trial]) -> list[Lane]:
        """The trials of one run share its stored keys and values."""
        origins, sizes = self._origins(group), [trial.n_tokens for trial in group]
        by_run: dict[object, list[int]] = {}
        for place, trial in enumerate(group):
            by_run.setdefault(trial.run, []).append(place)
        lanes = []
        for members in (m for ms in by_run.values() for m in _fill(ms, sizes, MAX_LANE_TOKENS)):
            run, counts = group[members[0]].run, [sizes[member] for member in members]
            positions = np.concatenate([np.arange(group[m].first, len(run)) for m in members])
            owners = np.repeat(members, counts)
            firsts = np.repeat([group[member].first for member in members], counts)
            n_stored = int(firsts.max())
            sees = np.hstack([np.arange(n_stored) < firsts[:, None], owners == owners[:, None]])
            rows = positions + np.repeat([origins[member] for member in members], counts)
            lanes.append(Lane(rows, positions, sees, stored=run.places[:n_stored]))
        return lanes
