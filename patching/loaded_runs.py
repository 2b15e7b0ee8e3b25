"""A few queries' runs, with their unpatched states in memory together."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fcdb.analysis.lens import TOKEN_COLUMNS
from fcdb.errors import NonFiniteError, SettingsMismatchError
from fcdb.model.backend import Backend, GradientBackend
from fcdb.model.gradients import last_read, tokens_from
from fcdb.model.inputs import Callbacks, Edit, ModelInput, Read, SiteLayer, StoredStates
from fcdb.patching.metrics import Metric
from fcdb.patching.setup import read_lengths
from fcdb.patching.sweeps import MODEL_SITES, Cell, Task
from fcdb.store.layout import Indices, ranges, token_places
from fcdb.store.lens import Values, load_lens
from fcdb.store.same_model import REPRODUCTION_SLACK, TOLERANCES, state_errors
from fcdb.store.selection import Selection
from fcdb.terminal import Reporter

# A query's id, one of its runs, and the readout at which that ends.
End = tuple[str, str, str]


@dataclass(frozen=True, eq=False)
class Run:
    """A stored run as far as its read position."""

    token_ids: Indices
    places: Indices
    """Where its tokens are among the states that are loaded."""

    def __len__(self) -> int:
        return len(self.token_ids)

    def trial(self, edits: Iterable[Edit] = ()) -> ModelInput:
        return ModelInput(self.token_ids, tuple(edits), self.places)

    def first_difference(self, other: "Run") -> int:
        """Return where a run of the same length first differs, or else the last position."""
        differing = np.flatnonzero(self.token_ids != other.token_ids)
        return int(differing[0]) if len(differing) else len(self) - 1


@dataclass(frozen=True)
class Observed:
    """Some sites' values in one pass of a run."""

    first: int
    last_state: Tensor
    values: dict[SiteLayer, Tensor]
    """(token, unit), from `first` on."""

    def since(self, position: int, place: SiteLayer) -> Tensor:
        return self.values[place][position - self.first :]


class LoadedRuns:
    """Some runs of a few queries, with their unpatched states on the model's device."""

    def __init__(self, selection: Selection, ends: Iterable[End], backend: GradientBackend) -> None:
        ends = dict.fromkeys(ends)
        self.selection = selection.only({query_id for query_id, _, _ in ends})
        self.backend, self.model = backend, backend.describe()
        self._manifest = selection.folder.manifest
        stored = {(r.query_id, r.run): r for r in self.selection.tokens(["token_ids"]).itertuples()}
        runs, indices = self.selection.runs.set_index(["query_id", "run"]), {}
        lengths = {name: read_lengths(runs, name).to_dict() for name in {end[2] for end in ends}}
        for end in ends:
            indices[end] = token_places(stored[end[:2]])[: lengths[end[2]][end[:2]]]
        # Runs share their stems, so each token is loaded once.
        unique = np.unique(np.concatenate(list(indices.values())))
        positions, self._runs = np.empty(len(unique), np.int64), {}
        for end, of_run in indices.items():
            token_ids = stored[end[:2]].token_ids[: len(of_run)].astype(np.int64)
            self._runs[end] = Run(token_ids, np.searchsorted(unique, of_run))
            positions[self._runs[end].places] = np.arange(len(of_run))
        dtype = getattr(torch, self._manifest.settings.dtype)
        self.states = self._load_states(unique).to(self.model.device, dtype)
        self.stored = StoredStates(self.states, positions) if backend.starts_from_stored else None

    def __getitem__(self, end: End) -> Run:
        return self._runs[end]

    def n_computed(self, source: Run, target: Run) -> int:
        """Return how many tokens a pass computes, to cover all that two prompts differ in."""
        return len(target) - self.backend.skips_unchanged_tokens * target.first_difference(source)

    def places(self, sites: Iterable[str]) -> list[SiteLayer]:
        """Return these sites in every block that has them."""
        taps, blocks = self.model.widths, range(self.model.shape.n_layers)
        return [(site, block) for site in sorted(sites) for block in blocks if block in taps[site]]

    def _load_states(self, places: Indices) -> Tensor:
        """Return resid (layer, token, unit), computed anew if the store lacks any or rounds it."""
        manifest, runs = self._manifest, list(self._runs.values())
        capture = manifest.find("resid", "token")
        if capture and manifest.has_every_state and manifest.settings.store_dtype == "float32":
            return torch.from_numpy(self.selection.activations.take(capture, places))
        lengths = np.array([len(run) for run in runs])
        _, firsts = np.unique(np.concatenate([run.places for run in runs]), return_index=True)
        entries = np.repeat(np.arange(len(runs)), lengths), ranges(0 * lengths, lengths)
        read = Read("resid", range(manifest.shape.n_layers + 1), *(e[firsts] for e in entries))
        return self.backend.run([run.trial() for run in runs], [read])[0]

    def last_states(self, trials: Sequence[ModelInput], visits: Callbacks | None = None) -> Tensor:
        """Return each trial's last state, on the host."""
        last = last_read(trials, self.model.shape.n_layers)
        states = self.backend.run(trials, [last], self.stored, visits)[0][0].cpu()
        if not states.isfinite().all():
            raise NonFiniteError("A patched state is not finite. Ingest with `--dtype float32`.")
        return states

    def read(
        self, trials: Sequence[ModelInput], firsts: Sequence[int], places: Sequence[SiteLayer]
    ) -> list[dict[SiteLayer, Tensor]]:
        """Return each trial's values from its `firsts` on. The passes stop after these places."""
        return self._read(trials, firsts, places)[1]

    def _read(
        self,
        trials: Sequence[ModelInput],
        firsts: Sequence[int],
        places: Sequence[SiteLayer],
        *others: Read,
    ) -> tuple[list[Tensor], list[dict[SiteLayer, Tensor]]]:
        tokens = tokens_from(trials, firsts)
        reads = [Read(site, [layer], *tokens) for site, layer in places]
        results = self.backend.run(trials, [*reads, *others], self.stored)
        values = {place: result[0] for place, result in zip(places, results, strict=False)}
        return results[len(reads) :], by_trial(values, trials, firsts)

    def observe(
        self, firsts: Mapping[Run, int], places: Sequence[SiteLayer]
    ) -> dict[Run, Observed]:
        """Return the values of unpatched runs, each from its position in `firsts` on."""
        trials = [run.trial() for run in firsts]
        last = last_read(trials, self.model.shape.n_layers)
        [states], values = self._read(trials, [*firsts.values()], places, last)
        self.require_stored(last_states := states[0].cpu(), list(firsts))
        return {
            run: Observed(first, last_states[n], values[n])
            for n, (run, first) in enumerate(firsts.items())
        }

    def require_stored(self, last_states: Tensor, runs: Sequence[Run]) -> None:
        """Refuse unless the unpatched runs end in the states that the store has."""
        stored = self.states[-1][[int(run.places[-1]) for run in runs]].float().cpu()
        errors = state_errors(last_states.numpy(), stored.numpy())
        tolerance = REPRODUCTION_SLACK * TOLERANCES[self._manifest.settings.dtype]
        for run, error in zip(runs, errors, strict=True):
            if error <= tolerance or error <= self.backend.rounding_error(run.token_ids):
                continue
            raise SettingsMismatchError(
                f"An unpatched pass differs from the stored states by {error:.1%}, so this is not "
                f"the model that experiment {self.selection.folder.name!r} was captured from. "
                "Give that one with `--model`, or ingest this one under another `--name`."
            )

    def metric(self, name: str, query_ids: Sequence[str], reference: Values) -> Metric:
        queries = self.selection.queries
        rows = queries.index.get_indexer(query_ids)
        answers = [queries[column].to_numpy()[rows] for column in TOKEN_COLUMNS]
        lens = load_lens(self.selection.folder.lens_folder)
        return Metric(name, lens, np.stack(answers, 1), reference)


def prepare_backend(
    backend: Backend, selection: Selection, longest: End, reporter: Reporter
) -> None:
    """Get a backend ready for edited runs of up to this length, and say if they will be slow."""
    run = selection.only([longest[0]]).with_runs(longest[1])
    token_ids = np.asarray(run.tokens(["token_ids"])["token_ids"].item(), np.int64)
    backend.prepare(token_ids, reporter, from_stored=True)
    if not backend.starts_from_stored:
        reporter.say(
            "This model's blocks read more than the residual stream, so a patch cannot start "
            "from stored states. Each needs a whole pass, which is slower."
        )
    elif not backend.skips_unchanged_tokens:
        reporter.say("Without the tree runner, each patch needs a whole pass, which is slower.")


def by_trial(
    values: Mapping[SiteLayer, Tensor], trials: Sequence[ModelInput], firsts: Sequence[int]
) -> list[dict[SiteLayer, Tensor]]:
    """Split values (token, unit) that go trial after trial."""
    counts = [len(trial.token_ids) - first for trial, first in zip(trials, firsts, strict=True)]
    parts = {place: of_place.split(counts) for place, of_place in values.items()}
    return [{place: part[n] for place, part in parts.items()} for n in range(len(trials))]


def grid_of(task: Task, loaded: LoadedRuns) -> list[Cell]:
    """Return a task's patches. Where heads share their keys and values, those have fewer."""
    model, site = loaded.model, MODEL_SITES[task.sweep.sites[0]]
    grid = task.cells(model.shape, len(loaded[task.ends[1]]))
    return [c for c in grid if c.head is None or c.head < model.n_heads_at(site, c.layer)]


def patch_rows(
    task: Task, grid: Sequence[Cell], measured: Mapping[str, Values], **others: object
) -> pd.DataFrame:
    """Return the rows. By metric, `measured` has the source's value, the target's and each cell's.

    `others` are further columns, each with one value or with one for each cell.
    """
    values = np.stack(list(measured.values()))
    source, target, patched = values[:, :1], values[:, 1:2], values[:, 2:]
    if not task.has_source:
        source = source * np.nan
    with np.errstate(divide="ignore", invalid="ignore"):
        recovery = np.where(source == target, np.nan, (patched - target) / (source - target))
    columns: dict[str, object] = dict(zip(Cell._fields, np.array(grid, float).T, strict=True))
    columns |= {
        "metric": np.array(list(measured))[:, None],
        "source": source,
        "target": target,
        "patched": patched,
        "recovery": recovery,
        "self_test": False,
        **others,
    }
    labels = dict(zip(("sweep", "variant", "readout", "reverse"), task.sweep.key, strict=True))
    labels |= dict(zip(("source_run", "target_run"), task.sweep.runs, strict=True))
    donor = task.donor if task.donor != task.query_id else None
    spread = {name: np.broadcast_to(v, patched.shape).ravel() for name, v in columns.items()}  # type: ignore[call-overload]
    return pd.DataFrame(spread | labels | {"query_id": task.query_id, "donor": donor})
