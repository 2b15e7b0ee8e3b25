"""Causal tracing (Meng et al., 2022): noise some tokens' embeddings, and restore one state."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fcdb.errors import UsageError
from fcdb.model.backend import Backend
from fcdb.model.edits import position_mask, require_position_names, seeded
from fcdb.model.gradients import last_read, tokens_from
from fcdb.model.hardware import upload
from fcdb.model.inputs import InputEdit, ModelInput, Read, StoredStates
from fcdb.patching.loaded_runs import Columns, LoadedRuns, as_frame, grid_of, patch_rows
from fcdb.patching.setup import read_lengths
from fcdb.patching.sweeps import MODEL_SITES, Sweep, Task
from fcdb.store.layout import Indices
from fcdb.store.selection import Selection

# The embeddings' spread is measured on at most this many tokens, evenly spaced in the vocabulary.
N_MEASURED_TOKENS = 4096


def noised_positions(selection: Selection, sweep: Sweep) -> dict[str, Indices]:
    """Return the positions whose embeddings a trace noises, by query. Raise if one has none."""
    assert sweep.noising is not None
    words, found = sweep.noising.positions, {}
    runs = selection.with_runs(sweep.runs[0]).tokens(["spans", "segments"])
    for run, length in zip(runs.itertuples(), read_lengths(runs, sweep.readout), strict=True):
        labels = run.spans[:length], run.segments[:length]
        found[run.query_id] = np.flatnonzero(position_mask(words, length, *labels))
        if not len(found[run.query_id]):
            names = sorted({name for own in labels for name in own if isinstance(name, str)})
            raise UsageError(
                f"Query {run.query_id!r} has no token at {','.join(words)} to add noise to. Give "
                f"`--positions` a range such as 0:3 or one of {', '.join(names)}, or leave the "
                "query out with `--where`."
            )
    return found


def require_positions(selection: Selection, sweep: Sweep) -> None:
    """Raise unless every query has a token to noise, and each named span is in some query.

    `selection` must hold all of a call's queries, because one batch may lack a span.
    """
    assert sweep.noising is not None
    noised_positions(selection, sweep)
    runs = selection.with_runs(sweep.runs[0]).tokens(["spans", "segments"])
    labels = np.concatenate([*runs["spans"], *runs["segments"]])
    require_position_names(sweep.noising.positions, labels)


def embedding_spread(backend: Backend) -> float:
    """Return the standard deviation of the state that enters the first block, across tokens."""
    n_vocab = backend.describe().shape.n_vocab
    token_ids = np.unique(np.linspace(0, n_vocab - 1, N_MEASURED_TOKENS).astype(np.int64))
    inputs = [ModelInput(token_id[None]) for token_id in token_ids]
    [[states]] = backend.run(inputs, [last_read(inputs, 0)])
    # Centring each unit removes the position's embedding.
    return float(states.var(0, correction=0).mean().sqrt())


def traced_rows(loaded: LoadedRuns, tasks: Sequence[Task], spread: float) -> pd.DataFrame:
    """Run the tasks of a trace, and return their rows for the table `patching`.

    `spread` is the result of `embedding_spread`.
    """
    positions = noised_positions(loaded.selection, tasks[0].sweep)
    return as_frame([_trace(loaded, task, positions[task.query_id], spread) for task in tasks])


def _noise(loaded: LoadedRuns, task: Task, positions: Indices, spread: float) -> Tensor:
    """Return the noise (sample, token, unit) for the tokens from the first noised one on."""
    noising, n_units = task.sweep.noising, loaded.model.shape.n_units
    assert noising is not None
    rng = np.random.default_rng(seeded("trace", noising.seed, task.query_id))
    noise = np.zeros((noising.n_samples, positions[-1] + 1 - positions[0], n_units), np.float32)
    drawn = rng.standard_normal((noising.n_samples, len(positions), n_units), np.float32)
    noise[:, positions - positions[0]] = noising.size * spread * drawn
    return upload(noise, loaded.model.device)


def _trace(loaded: LoadedRuns, task: Task, positions: Indices, spread: float) -> Columns:
    run, backend, n_layers = loaded[task.run_keys[0]], loaded.backend, loaded.model.shape.n_layers
    site, first = MODEL_SITES[task.sweep.sites[0]], int(positions[0])
    clean = loaded.observe({run: first}, loaded.site_layers([site]))[run]
    grid = grid_of(task, loaded)
    # A token before the first noised one has its clean values already.
    restored = {
        n: [
            InputEdit(site, block, position, clean.since(position, (site, block))[:1])
            for block in range(layer, layer + task.sweep.width)
        ]
        for n, (layer, _, position) in enumerate(grid)
        if position is not None and position >= first
    }
    reference, rows = clean.last_state[None].numpy(), np.arange(len(run))
    metrics = [loaded.metric(name, [task.query_id], reference) for name in task.metrics]
    by_sample = []
    for noise in _noise(loaded, task, positions, spread):
        noising = [InputEdit("resid", 0, first, noise, kind="add")]
        noised = ModelInput(run.token_ids, tuple(noising))
        [states] = backend.run(
            [noised], [Read("resid", range(n_layers + 1), *tokens_from([noised], [0]))]
        )
        stored = None
        if backend.skips_unchanged_tokens:  # Then the noise is in the states that it starts from.
            stored, noising = StoredStates(states.to(loaded.states.dtype), rows), []
        inputs = [ModelInput(run.token_ids, (*noising, *own), rows) for own in restored.values()]
        finals = states[-1, -1].cpu().repeat(len(grid) + 2, 1)
        finals[0] = clean.last_state
        [[patched]] = backend.run(inputs, [last_read(inputs, n_layers)], stored)
        finals[2 + torch.tensor(list(restored), device="cpu")] = patched.cpu()
        by_sample.append([metric.values(finals.numpy()[:, None])[:, 0] for metric in metrics])
    return patch_rows(task, grid, dict(zip(task.metrics, np.mean(by_sample, 0), strict=True)))
