"""A few queries' runs, with their unpatched states in memory together."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fcdb.analysis.lens import TOKEN_COLUMNS
from fcdb.analysis.predictions.distributions import predict
from fcdb.errors import NonFiniteError, SettingsMismatchError
from fcdb.model.backend import Backend, GradientBackend
from fcdb.model.gradients import last_read, tokens_from
from fcdb.model.hardware import upload
from fcdb.model.inputs import Callbacks, InputEdit, ModelInput, Read, SiteLayer, StoredStates
from fcdb.patching.metrics import Metric
from fcdb.patching.setup import read_lengths
from fcdb.patching.sweeps import MODEL_SITES, Cell, Task
from fcdb.store.layout import Indices, ranges, token_places
from fcdb.store.lens import Values, load_lens
from fcdb.store.same_model import REPRODUCTION_SLACK, TOLERANCES, state_errors
from fcdb.store.selection import Selection
from fcdb.terminal import Reporter

# For a loss, the final states of about this many tokens are held at once.
MAX_LOSS_TOKENS = 2**14
# A query's id, one of its runs, and the readout at which that ends.
RunKey = tuple[str, str, str]
# Some rows of a table, as arrays by column name.
Columns = dict[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class LoadedRun:
    """The tokens of a stored run, up to and including the one at which the logits are read."""

    token_ids: Indices
    stored_rows: Indices
    """The index of each token in `LoadedRuns.states`."""

    def __len__(self) -> int:
        return len(self.token_ids)

    def as_input(self, edits: Iterable[InputEdit] = ()) -> ModelInput:
        """Return this run as an input to the model, with `edits` applied."""
        return ModelInput(self.token_ids, tuple(edits), self.stored_rows)

    def first_difference(self, other: "LoadedRun") -> int:
        """Return the first position at which the two runs' tokens differ, or the last if none does.

        The runs must have the same length.
        """
        differing = np.flatnonzero(self.token_ids != other.token_ids)
        return int(differing[0]) if len(differing) else len(self) - 1


@dataclass(frozen=True)
class Observed:
    """The activations from an unedited forward pass of a run, and its last token's final state."""

    first: int
    last_state: Tensor
    values: dict[SiteLayer, Tensor]
    """The values (token, unit) of each site and layer, from position `first` on."""

    def since(self, position: int, site_layer: SiteLayer) -> Tensor:
        """Return the values (token, unit) of one site and layer, from `position` on."""
        return self.values[site_layer][position - self.first :]


class LoadedRuns:
    """Some runs of a few queries, with their unpatched states on the model's device."""

    def __init__(
        self, selection: Selection, run_keys: Iterable[RunKey], backend: GradientBackend
    ) -> None:
        run_keys = dict.fromkeys(run_keys)
        self.selection = selection.only({query_id for query_id, _, _ in run_keys})
        self.backend, self.model = backend, backend.describe()
        self._manifest = selection.folder.manifest
        self._lens = load_lens(selection.folder.lens_folder)
        queries = self.selection.queries
        self._answers = dict(zip(queries.index, queries[TOKEN_COLUMNS].to_numpy(), strict=True))
        stored = {(r.query_id, r.run): r for r in self.selection.tokens(["token_ids"]).itertuples()}
        runs, indices = self.selection.runs.set_index(["query_id", "run"]), {}
        lengths = {
            name: read_lengths(runs, name).to_dict() for name in {key[2] for key in run_keys}
        }
        for key in run_keys:
            indices[key] = token_places(stored[key[:2]])[: lengths[key[2]][key[:2]]]
        # Runs share their stems, so each token is loaded once.
        unique = np.unique(np.concatenate(list(indices.values())))
        positions, self._runs = np.empty(len(unique), np.int64), {}
        for key, of_run in indices.items():
            token_ids = stored[key[:2]].token_ids[: len(of_run)].astype(np.int64)
            self._runs[key] = LoadedRun(token_ids, np.searchsorted(unique, of_run))
            positions[self._runs[key].stored_rows] = np.arange(len(of_run))
        dtype = getattr(torch, self._manifest.settings.dtype)
        states = self._load_states(unique)
        ends = np.array([run.stored_rows[-1] for run in self._runs.values()])
        last_states = states[-1, upload(ends, states.device)].cpu().numpy()
        self._stored_last_states = dict(zip(self._runs.values(), last_states, strict=True))
        self.states = states.to(self.model.device, dtype)
        self.stored = StoredStates(self.states, positions) if backend.starts_from_stored else None

    def __getitem__(self, key: RunKey) -> LoadedRun:
        return self._runs[key]

    def n_computed(self, source: LoadedRun, target: LoadedRun) -> int:
        """Return how many tokens must be computed when patching `source` into `target`."""
        return len(target) - self.backend.skips_unchanged_tokens * target.first_difference(source)

    def site_layers(self, sites: Iterable[str]) -> list[SiteLayer]:
        """Return a (site, block) pair for each of these sites in every block that has it."""
        widths, blocks = self.model.widths, range(self.model.shape.n_layers)
        return [
            (site, block) for site in sorted(sites) for block in blocks if block in widths[site]
        ]

    def _load_states(self, token_indices: Indices) -> Tensor:
        """Return the residual stream (layer, token, unit), recomputed unless stored in full."""
        manifest, runs = self._manifest, list(self._runs.values())
        capture = manifest.find("resid", "token")
        if capture and manifest.has_every_state and manifest.settings.store_dtype == "float32":
            return torch.from_numpy(self.selection.activations.take(capture, token_indices))
        lengths = np.array([len(run) for run in runs])
        _, firsts = np.unique(np.concatenate([run.stored_rows for run in runs]), return_index=True)
        entries = np.repeat(np.arange(len(runs)), lengths), ranges(0 * lengths, lengths)
        read = Read("resid", range(manifest.shape.n_layers + 1), *(e[firsts] for e in entries))
        return self.backend.run([run.as_input() for run in runs], [read])[0]

    def last_states(
        self, inputs: Sequence[ModelInput], callbacks: Callbacks | None = None
    ) -> Tensor:
        """Run the inputs, and return the final state of each one's last token, on the CPU."""
        last = last_read(inputs, self.model.shape.n_layers)
        states = self.backend.run(inputs, [last], self.stored, callbacks)[0][0].cpu()
        if not states.isfinite().all():
            raise NonFiniteError("A patched state is not finite. Ingest with `--dtype float32`.")
        return states

    def read(
        self, inputs: Sequence[ModelInput], firsts: Sequence[int], site_layers: Sequence[SiteLayer]
    ) -> list[dict[SiteLayer, Tensor]]:
        """Run the model, and return each input's activations (token, unit) by site and layer.

        `firsts` has the first token position to return for each input.
        """
        return self._read(inputs, firsts, site_layers)[1]

    def _read(
        self,
        inputs: Sequence[ModelInput],
        firsts: Sequence[int],
        site_layers: Sequence[SiteLayer],
        *others: Read,
    ) -> tuple[list[Tensor], list[dict[SiteLayer, Tensor]]]:
        tokens = tokens_from(inputs, firsts)
        # One read can cover the layers at which a site has the same width.
        alike = defaultdict[tuple[str, int], list[int]](list)
        for site, layer in site_layers:
            alike[site, self.model.widths[site][layer]].append(layer)
        reads = [Read(site, layers, *tokens) for (site, _), layers in alike.items()]
        results = self.backend.run(inputs, [*reads, *others], self.stored)
        values = {
            (read.site, layer): of_layer
            for read, result in zip(reads, results, strict=False)
            for layer, of_layer in zip(read.layers, result, strict=True)
        }
        return results[len(reads) :], _split_by_input(values, inputs, firsts)

    def observe(
        self, firsts: Mapping[LoadedRun, int], site_layers: Sequence[SiteLayer]
    ) -> dict[LoadedRun, Observed]:
        """Run the model on unedited runs, and return each one's activations at `site_layers`.

        `firsts` maps each run to the first token position to return. Raise SettingsMismatchError if
        the final states differ from the stored ones.
        """
        inputs = [run.as_input() for run in firsts]
        last = last_read(inputs, self.model.shape.n_layers)
        [states], values = self._read(inputs, [*firsts.values()], site_layers, last)
        last_states = states[0].cpu()
        self.require_stored(last_states, list(firsts))
        return {
            run: Observed(first, last_states[n], values[n])
            for n, (run, first) in enumerate(firsts.items())
        }

    def require_stored(self, last_states: Tensor, runs: Sequence[LoadedRun]) -> None:
        """Raise SettingsMismatchError unless the model reproduces the runs' stored final states.

        `last_states` (run, unit) are the newly computed states of each run's last token.
        """
        stored = np.stack([self._stored_last_states[run] for run in runs])
        errors = state_errors(last_states.numpy(), stored)
        tolerance = REPRODUCTION_SLACK * TOLERANCES[self._manifest.settings.dtype]
        for run, error in zip(runs, errors, strict=True):
            if error <= tolerance or error <= self.backend.rounding_error(run.token_ids):
                continue
            raise SettingsMismatchError(
                f"An unpatched pass differs from the stored states by {error:.1%}, so this is not "
                f"the model that experiment {self.selection.folder.name!r} was captured from. "
                "Give that one with `--model`, or ingest this one under another `--name`."
            )

    def token_losses(
        self, inputs: Sequence[ModelInput], firsts: Sequence[int], labels: Indices
    ) -> Iterator[Values]:
        """Run inputs as long as `labels`, and yield each one's loss on each of those tokens.

        An input's losses are those of the predictions from its position in `firsts` on.
        """
        last, step = ("resid", self.model.shape.n_layers), max(MAX_LOSS_TOKENS // len(labels), 1)
        for some in (slice(start, start + step) for start in range(0, len(inputs), step)):
            states = [own[last][:-1] for own in self.read(inputs[some], firsts[some], [last])]
            targets = np.concatenate([labels[first + 1 :] for first in firsts[some]])
            logprobs = predict(self._lens, torch.cat(states).cpu().numpy(), targets, 1)["logprob"]
            yield from np.split(-logprobs, np.cumsum([len(own) for own in states])[:-1])

    def metric(self, name: str, query_ids: Sequence[str], reference: Values) -> Metric:
        """Return the metric `name`, such as logit_diff, for these queries.

        `reference` (query, unit) holds the last states whose predictions the metric kl measures the
        divergence from.
        """
        answers = np.stack([self._answers[query_id] for query_id in query_ids])
        return Metric(name, self._lens, answers, reference)


def prepare_backend(
    backend: Backend, selection: Selection, longest: RunKey, reporter: Reporter
) -> None:
    """Prepare a backend for patching, and report if each patch will need a whole forward pass.

    `longest` is the (query id, run, readout) of the longest run that will be patched. The backend
    runs the model on its tokens to choose a runner.
    """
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


def _split_by_input(
    values: Mapping[SiteLayer, Tensor], inputs: Sequence[ModelInput], firsts: Sequence[int]
) -> list[dict[SiteLayer, Tensor]]:
    """Split values (token, unit) that are concatenated over inputs into one dict for each input.

    Input `i` has one row for each of its tokens from position `firsts[i]` on.
    """
    counts = [
        len(model_input.token_ids) - first
        for model_input, first in zip(inputs, firsts, strict=True)
    ]
    parts = {site_layer: of_site.split(counts) for site_layer, of_site in values.items()}
    return [{site_layer: part[n] for site_layer, part in parts.items()} for n in range(len(inputs))]


def grid_of(task: Task, loaded: LoadedRuns) -> list[Cell]:
    """Return the (layer, head, position) cells that `task`, one sweep of one query, patches.

    Key or value heads that the model lacks are left out.
    """
    model, site = loaded.model, MODEL_SITES[task.sweep.sites[0]]
    grid = task.cells(model.shape, len(loaded[task.run_keys[1]]))
    return [c for c in grid if c.head is None or c.head < model.n_heads_at(site, c.layer)]


def patch_rows(
    task: Task, grid: Sequence[Cell], measured: Mapping[str, Values], **others: object
) -> Columns:
    """Return the rows of the table `patching` for `task`, which is one sweep of one query.

    `grid` lists the patched (layer, head, position) cells. For each metric, `measured` has its
    value in the source run, in the unpatched target run, and then with each cell patched. `others`
    are further columns, each with one value or with one for each cell.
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
    columns |= zip(("sweep", "variant", "readout", "reverse"), task.sweep.key, strict=True)
    columns |= zip(("source_run", "target_run"), task.sweep.runs, strict=True)
    columns["query_id"] = np.array(task.query_id, object)
    columns["donor"] = np.array(task.donor if task.donor != task.query_id else None, object)
    return {name: np.broadcast_to(v, patched.shape).ravel() for name, v in columns.items()}  # type: ignore[call-overload]


def as_frame(parts: Sequence[Columns]) -> pd.DataFrame:
    """Join several results of `patch_rows`. This is much faster than a DataFrame for each."""
    return pd.DataFrame({name: np.concatenate([part[name] for part in parts]) for name in parts[0]})
