"""Running sweeps on a few queries whose stored states are in memory together."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fcdb.errors import NonFiniteError, SettingsMismatchError
from fcdb.model.rounding import measure_rounding
from fcdb.model.runner import Runner, plain_states
from fcdb.model.trials import Edit, Read, StoredStates, Trial
from fcdb.patching.directions import Directions
from fcdb.patching.sweeps import MODEL_SITES, Cell, Sweep, cells
from fcdb.store.layout import Indices, ranges, token_places
from fcdb.store.lens import Values, load_lens
from fcdb.store.same_model import REPRODUCTION_SLACK, TOLERANCES, state_errors
from fcdb.store.selection import Selection


class Task(NamedTuple):
    """One sweep on one query. The source is a run of `donor`: another query only in a resample."""

    sweep: Sweep
    query_id: str
    donor: str

    @property
    def ends(self) -> tuple[tuple[str, str, str], ...]:
        """The query, run and readout of the source and of the target."""
        owners = zip((self.donor, self.query_id), self.sweep.runs, strict=True)
        return tuple((query_id, run, self.sweep.readout) for query_id, run in owners)


@dataclass(frozen=True, eq=False)
class Run:
    """A stored run as far as its read position."""

    token_ids: Indices
    places: Indices
    """Where its tokens are among the states that a batch has loaded."""

    def __len__(self) -> int:
        return len(self.token_ids)

    def trial(self, edits: Iterable[Edit] = ()) -> Trial:
        return Trial(self.token_ids, tuple(edits), self.places)


@dataclass(frozen=True)
class _Unpatched:
    first: int
    last_state: Tensor
    observed: dict[tuple[str, int], Tensor]
    """By site and block, its values (token, unit) from `first` on."""


class Batch:
    def __init__(
        self, selection: Selection, tasks: Sequence[Task], runner: Runner, *, from_stored: bool
    ) -> None:
        """With `from_stored`, a patched run starts at its first edit, from the unpatched states."""
        ends = dict.fromkeys(end for task in tasks for end in task.ends)
        self._selection = selection.only({query_id for query_id, _, _ in ends})
        self._manifest = selection.folder.manifest
        stored = {(r.query_id, r.run): r for r in self._selection.tokens().itertuples()}
        indices = {}
        for query_id, name, readout in ends:
            run = stored[query_id, name]
            length = run.answer_position + 1 if readout == "answer" else run.n_tokens
            indices[query_id, name, readout] = token_places(run)[:length]
        # Runs share their stems, so each token is loaded once.
        unique = np.unique(np.concatenate(list(indices.values())))
        positions, self.runs = np.empty(len(unique), np.int64), {}
        for end, of_run in indices.items():
            token_ids = stored[end[:2]].token_ids[: len(of_run)].astype(np.int64)
            self.runs[end] = Run(token_ids, np.searchsorted(unique, of_run))
            positions[self.runs[end].places] = np.arange(len(of_run))
        self._n_stem = {
            query_id: run.n_stem for (query_id, name), run in stored.items() if name == "query"
        }
        self._runner, dtype = runner, getattr(torch, self._manifest.settings.dtype)
        self._states = self._load_states(unique).to(runner.anatomy.device, dtype)
        self._stored = StoredStates(self._states, positions) if from_stored else None

    def _load_states(self, places: Indices) -> Tensor:
        """Return resid (layer, token, unit), computed anew if the store lacks any or rounds it."""
        manifest, runs = self._manifest, list(self.runs.values())
        capture = manifest.find("resid", "token")
        if capture and manifest.has_every_state and manifest.settings.store_dtype == "float32":
            return torch.from_numpy(self._selection.activations.take(capture, places))
        lengths = np.array([len(run) for run in runs])
        _, firsts = np.unique(np.concatenate([run.places for run in runs]), return_index=True)
        entries = np.repeat(np.arange(len(runs)), lengths), ranges(0 * lengths, lengths)
        read = Read("resid", range(manifest.shape.n_layers + 1), *(e[firsts] for e in entries))
        return self._runner.run([run.trial() for run in runs], [read])[0]

    def _run(self, trials: Sequence[Trial], others: Sequence[Read] = ()) -> list[Tensor]:
        """Return each trial's last state, on the host, and then the other reads' results."""
        ends = np.array([len(trial.token_ids) - 1 for trial in trials], np.int64)
        last = Read("resid", [self._manifest.shape.n_layers], np.arange(len(trials)), ends)
        [states], *results = self._runner.run(trials, [last, *others], self._stored)
        return [states.cpu(), *results]

    def _require_stored(self, last_states: Tensor, runs: Sequence[Run]) -> None:
        """Refuse unless the unpatched runs end in the states that the store has."""
        stored = self._states[-1][[int(run.places[-1]) for run in runs]].float().cpu()
        anatomy, errors = self._runner.anatomy, state_errors(last_states.numpy(), stored.numpy())
        tolerance = REPRODUCTION_SLACK * TOLERANCES[self._manifest.settings.dtype]
        for run, error in zip(runs, errors, strict=True):
            compute = partial(plain_states, anatomy, run.token_ids)
            if error <= tolerance or error <= measure_rounding(anatomy.model, compute)[-1]:
                continue
            raise SettingsMismatchError(
                f"An unpatched pass differs from the stored states by {error:.1%}, so this is not "
                f"the model that experiment {self._selection.folder.name!r} was captured from. "
                "Give that one with --model, or ingest this one under another --name."
            )

    def rows(self, tasks: Sequence[Task], directions: Directions) -> pd.DataFrame:
        """Rows of `patching` for these tasks."""
        unpatched = self._unpatched(tasks)
        plans = []
        for task in tasks:
            giving, taking = (self.runs[end] for end in task.ends)
            grid = cells(task.sweep, self._manifest.shape, len(taking))
            plans.append((grid, self._trials(task, grid, unpatched[giving], directions)))
        trials = [trial for _, of_task in plans for trial in of_task if isinstance(trial, Trial)]
        computed = self._run(trials)[0]
        if not computed.isfinite().all():
            raise NonFiniteError("A patched state is not finite. Ingest with --dtype float32.")
        results, frames = iter(computed), []
        for task, (grid, of_task) in zip(tasks, plans, strict=True):
            source, target = (unpatched[self.runs[end]].last_state for end in task.ends)
            patched = [next(results) if isinstance(t, Trial) else target * t for t in of_task]
            states = torch.stack([source, target, *patched]).numpy()
            frames.append(self._measure(task, grid, states, directions))
        return pd.concat(frames, ignore_index=True)

    def _first_change(self, task: Task) -> int:
        """The first position of the target that the sweep can alter."""
        source, target = (self.runs[end].token_ids for end in task.ends)
        pairs = enumerate(zip(source, target, strict=True)) if task.sweep.is_contrast else ()
        return next((position for position, (a, b) in pairs if a != b), len(target) - 1)

    def _unpatched(self, tasks: Sequence[Task]) -> dict[Run, _Unpatched]:
        firsts: dict[Run, int] = {}
        for task in tasks:
            for run in (self.runs[end] for end in task.ends):
                first = self._first_change(task) if task.sweep.is_contrast else len(run) - 1
                firsts[run] = min(first, firsts.get(run, first))
        sites = {site for task in tasks for site in task.sweep.sites} - {"residual"}
        starts = np.array(list(firsts.values()))
        counts = np.array([len(run) for run in firsts]) - starts
        entries = np.repeat(np.arange(len(firsts)), counts), ranges(starts, counts)
        taps = self._runner.anatomy.sites
        places = [(site, block) for site in sorted(sites) for block in taps[MODEL_SITES[site]]]
        reads = [Read(MODEL_SITES[site], [block], *entries) for site, block in places]
        last, *results = self._run([run.trial() for run in firsts], reads)
        self._require_stored(last, list(firsts))
        by_run = {at: r[0].split(counts.tolist()) for at, r in zip(places, results, strict=True)}
        return {
            run: _Unpatched(first, last[n], {at: parts[n] for at, parts in by_run.items()})
            for n, (run, first) in enumerate(firsts.items())
        }

    def _trials(
        self, task: Task, grid: Iterable[Cell], donor: _Unpatched, directions: Directions
    ) -> list[Trial | float]:
        """A trial for each cell, or else 1 if it changes nothing and NaN if it is undefined."""
        sweep, states, first_change = task.sweep, self._states, self._first_change(task)
        source, target = (self.runs[end] for end in task.ends)
        if sweep.direction:
            units = directions.unit_vectors(sweep.direction, task.query_id, sweep.readout)
        trials: list[Trial | float] = []
        for layer, head, position in grid:
            first = first_change if position is None else position
            if first < first_change or (sweep.direction and np.isnan(units[layer]).any()):
                trials.append(1.0 if first < first_change else np.nan)
                continue
            # Runs are lined up at their read positions, which are their last.
            start = first + len(source) - len(target)
            stop = len(source) if position is None else start + 1
            edits = []
            for site, block in ((s, layer + n) for s in sweep.sites for n in range(sweep.width)):
                if site == "residual":
                    values = states[block, source.places[start:stop]]
                else:
                    values = donor.observed[site, block][start - donor.first : stop - donor.first]
                if sweep.direction:
                    own = states[block, target.places[first]]
                    values = _along(units[layer], own, values if sweep.mode == "swap" else None)
                size = values.shape[1] // (1 if head is None else self._manifest.shape.n_heads)
                offset = (head or 0) * size
                values = values[:, offset : offset + size]
                edits.append(Edit(MODEL_SITES[site], block, first, values, offset))
            trials.append(target.trial(edits))
        return trials

    def _measure(
        self, task: Task, grid: list[Cell], states: Values, directions: Directions
    ) -> pd.DataFrame:
        """`states` are the last ones of the source, of the target, and of each patch."""
        sweep, query = task.sweep, self._selection.queries.loc[task.query_id]
        answers = np.array([query["correct_token_id"], query["incorrect_token_id"]])
        logits = load_lens(self._selection.folder.lens_folder).logits_at(states[:, None], answers)
        metrics = np.stack([logits[:, 0], logits[:, 0] - logits[:, 1]])
        source, target, patched = metrics[:, :1], metrics[:, 1:2], metrics[:, 2:]
        if task.donor != task.query_id:
            source = source * np.nan
        with np.errstate(divide="ignore", invalid="ignore"):
            recovery = np.where(source == target, np.nan, (patched - target) / (source - target))
        probe = directions.last_probe(task.query_id, sweep.readout) if sweep.direction else None
        columns = dict(zip(Cell._fields, np.array(grid, float).T, strict=True)) | {
            "metric": np.array([["logit"], ["logit_diff"]]),
            "source": source,
            "target": target,
            "patched": patched,
            "recovery": recovery,
            "probe_change": np.nan if probe is None else (states[2:] - states[1]) @ probe,
        }
        at_first_token = {len(self.runs[end]) for end in task.ends} == {
            self._n_stem[task.query_id] + 1
        }
        labels = dict(zip(("sweep", "variant", "readout", "reverse"), sweep.key, strict=True)) | {
            "query_id": task.query_id,
            "donor": task.donor if task.donor != task.query_id else None,
            "self_test": sweep.sweep == "residual" and at_first_token,
        }
        spread = {name: np.broadcast_to(v, patched.shape).ravel() for name, v in columns.items()}
        return pd.DataFrame(spread | labels)


def _along(direction: Values, own: Tensor, source: Tensor | None) -> Tensor:
    """`own` with its component along `direction` taken from `source`, or else removed."""
    unit = torch.as_tensor(direction, dtype=torch.float32, device=own.device)
    change = -own.float() if source is None else source[0].float() - own.float()
    return (own.float() + (change @ unit) * unit)[None].to(own.dtype)
