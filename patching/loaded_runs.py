"""A few queries' runs, with their unpatched states in memory together."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fcdb.errors import NonFiniteError, SettingsMismatchError
from fcdb.model.anatomy import Anatomy
from fcdb.model.check import start_runner, state_is_sufficient
from fcdb.model.gradients import last_read, tokens_from
from fcdb.model.inputs import Callbacks, Edit, ModelInput, Read, SiteLayer, StoredStates
from fcdb.model.precision import measure_rounding
from fcdb.model.runner import Runner, plain_states
from fcdb.model.tree_runner import TreeRunner
from fcdb.patching.metrics import Metric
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
    def __init__(
        self, selection: Selection, ends: Iterable[End], runner: Runner, *, from_stored: bool
    ) -> None:
        """With `from_stored`, a patched run starts at its first edit, from the unpatched states."""
        ends = dict.fromkeys(ends)
        self.selection = selection.only({query_id for query_id, _, _ in ends})
        self.runner, self.anatomy = runner, runner.anatomy
        self._manifest = selection.folder.manifest
        stored = {(r.query_id, r.run): r for r in self.selection.tokens(["token_ids"]).itertuples()}
        indices = {}
        for query_id, name, readout in ends:
            run = stored[query_id, name]
            length = run.answer_position + 1 if readout == "answer" else run.n_tokens
            indices[query_id, name, readout] = token_places(run)[:length]
        # Runs share their stems, so each token is loaded once.
        unique = np.unique(np.concatenate(list(indices.values())))
        positions, self._runs = np.empty(len(unique), np.int64), {}
        for end, of_run in indices.items():
            token_ids = stored[end[:2]].token_ids[: len(of_run)].astype(np.int64)
            self._runs[end] = Run(token_ids, np.searchsorted(unique, of_run))
            positions[self._runs[end].places] = np.arange(len(of_run))
        self.n_stem = {query_id: r.n_stem for (query_id, n), r in stored.items() if n == "query"}
        dtype = getattr(torch, self._manifest.settings.dtype)
        self.states = self._load_states(unique).to(self.anatomy.device, dtype)
        self.stored = StoredStates(self.states, positions) if from_stored else None

    def __getitem__(self, end: End) -> Run:
        return self._runs[end]

    @property
    def skips_unchanged_tokens(self) -> bool:
        """Whether a pass leaves out the tokens before an edit. Only attention mixes tokens then."""
        return self.stored is not None and isinstance(self.runner, TreeRunner)

    def n_computed(self, source: Run, target: Run) -> int:
        """Return how many tokens a pass computes, to cover all that two prompts differ in."""
        return len(target) - self.skips_unchanged_tokens * target.first_difference(source)

    def places(self, sites: Iterable[str]) -> list[SiteLayer]:
        """Return these sites in every block that has them."""
        taps, blocks = self.anatomy.sites, range(self.anatomy.shape.n_layers)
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
        return self.runner.run([run.trial() for run in runs], [read])[0]

    def last_states(self, trials: Sequence[ModelInput], visits: Callbacks | None = None) -> Tensor:
        """Return each trial's last state, on the host."""
        last = last_read(trials, self.anatomy.shape.n_layers)
        states = self.runner.run(trials, [last], self.stored, visits)[0][0].cpu()
        if not states.isfinite().all():
            raise NonFiniteError("A patched state is not finite. Ingest with --dtype float32.")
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
        results = self.runner.run(trials, [*reads, *others], self.stored)
        values = {place: result[0] for place, result in zip(places, results, strict=False)}
        return results[len(reads) :], by_trial(values, trials, firsts)

    def observe(
        self, firsts: Mapping[Run, int], places: Sequence[SiteLayer]
    ) -> dict[Run, Observed]:
        """Return the values of unpatched runs, each from its position in `firsts` on."""
        trials = [run.trial() for run in firsts]
        last = last_read(trials, self.anatomy.shape.n_layers)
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
            compute = partial(plain_states, self.anatomy, run.token_ids)
            if error <= tolerance or error <= measure_rounding(self.anatomy.model, compute)[-1]:
                continue
            raise SettingsMismatchError(
                f"An unpatched pass differs from the stored states by {error:.1%}, so this is not "
                f"the model that experiment {self.selection.folder.name!r} was captured from. "
                "Give that one with --model, or ingest this one under another --name."
            )

    def metric(self, name: str, query_ids: Sequence[str], reference: Values) -> Metric:
        queries = self.selection.queries
        rows = queries.index.get_indexer(query_ids)
        answers = [queries[f"{run}_token_id"].to_numpy()[rows] for run in ("correct", "incorrect")]
        lens = load_lens(self.selection.folder.lens_folder)
        return Metric(name, lens, np.stack(answers, 1), reference)


class RunLoader:
    """Holds the fastest runner that is right for edited runs of this model, and loads runs."""

    def __init__(
        self, everything: Selection, anatomy: Anatomy, longest: End, reporter: Reporter
    ) -> None:
        run = everything.only([longest[0]]).with_runs(longest[1])
        token_ids = np.asarray(run.tokens(["token_ids"])["token_ids"].item(), np.int64)
        self.everything, dtype = everything, everything.folder.manifest.settings.dtype
        self.state_is_sufficient = is_sufficient = state_is_sufficient(anatomy, dtype)
        self.runner = start_runner(anatomy, token_ids, dtype, reporter, from_stored=is_sufficient)
        if not is_sufficient:
            reporter.say(
                "This model's blocks read more than the residual stream, so a patch cannot start "
                "from stored states. Each needs a whole pass, which is slower."
            )
        elif not isinstance(self.runner, TreeRunner):
            reporter.say("Without the tree runner, each patch needs a whole pass, which is slower.")

    def load(self, ends: Iterable[End]) -> LoadedRuns:
        return LoadedRuns(self.everything, ends, self.runner, from_stored=self.state_is_sufficient)


def by_trial(
    values: Mapping[SiteLayer, Tensor], trials: Sequence[ModelInput], firsts: Sequence[int]
) -> list[dict[SiteLayer, Tensor]]:
    """Split values (token, unit) that go trial after trial."""
    counts = [len(trial.token_ids) - first for trial, first in zip(trials, firsts, strict=True)]
    parts = {place: of_place.split(counts) for place, of_place in values.items()}
    return [{place: part[n] for place, part in parts.items()} for n in range(len(trials))]
