"""Running the model under interventions, and comparing its predictions with the unedited ones.

All of a call's interventions share one unedited pass and its logits. Each starts from that pass's
residual stream, at the first block that it changes.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from torch import Tensor

from fcdb.analysis.predictions.tokens import RUN_COLUMNS, RUN_KEYS, RunTokens, selected_partitions
from fcdb.errors import NonFiniteError, UsageError
from fcdb.model.backend import Backend
from fcdb.model.device_lens import DeviceLens
from fcdb.model.edit_hooks import (
    FittedEdit,
    along_random_direction,
    control_of,
    place_of,
    with_means,
)
from fcdb.model.edits import (
    MAX_AVERAGED,
    Edit,
    causal_positions,
    layer_of,
    position_mask,
    position_names,
    require_position_names,
)
from fcdb.model.hardware import as_index, take_rows, upload
from fcdb.model.inputs import Callbacks, ModelInput, Read, SiteHook, SiteLayer, StartingStates
from fcdb.patching.options import InterveneOptions
from fcdb.patching.session import reopened
from fcdb.store.folder import ExperimentFolder
from fcdb.store.layout import Floats, Indices, ranges
from fcdb.store.lens import load_lens
from fcdb.store.selection import Selection, TokenRanges
from fcdb.store.token_scan import exact_layer_before, token_capture
from fcdb.store.view import View
from fcdb.terminal import Reporter

Mask = NDArray[np.bool_]
# A batch has about this many tokens, or fewer if all the final states would take more bytes.
BATCH_TOKENS, MAX_BATCH_BYTES = 4096, 2**29
# The logits of this many tokens are held at once. For a vocabulary of 50,000, they then fit in a
# block of memory that glibc reuses.
TILE_TOKENS = 144


@dataclass(frozen=True, eq=False)
class _Variant:
    """An intervention or its control, with the block from which it must be computed."""

    name: str
    is_control: bool
    changes: list[FittedEdit]
    first_block: int


@dataclass(frozen=True, eq=False)
class _EditableRuns(RunTokens):
    """Some runs with their spans and segments, and the tokens that the edits' conditions select."""

    tokens_of: Mapping[str, TokenRanges | None]

    def part(self, some: Sequence[int]) -> Self:
        return type(self)(self.runs.take(list(some)), self.tokens_of)

    @property
    def firsts(self) -> Indices:
        return np.cumsum(self.lengths) - self.lengths

    def split(self, by_token: NDArray[np.generic]) -> list[NDArray[np.generic]]:
        return np.split(by_token, self.firsts[1:])

    def edited(self, edit: Edit) -> Mask:
        """Return a mask of the tokens that an edit changes."""
        columns = ("spans", "segments") if position_names(edit.positions) else ()
        labels = (self.split(np.asarray(pc.list_flatten(self.runs[name]))) for name in columns)
        of_runs = zip(self.lengths.tolist(), *labels, strict=True)
        mask = np.concatenate(
            [position_mask(causal_positions(edit), *of_run) for of_run in of_runs]
        )
        if selected := edit.where and self.tokens_of[edit.where]:
            owners, starts, stops = selected.of_runs(self.runs.select(RUN_KEYS).to_pandas())
            mask &= np.isin(self.rows, ranges(self.firsts[owners] + starts, stops - starts))
        return mask

    def noise(self, change: FittedEdit) -> Floats:
        runs = self.runs.select([*RUN_KEYS, "n_tokens"]).to_pylist()
        return np.concatenate([change.noise(r["n_tokens"], r["query_id"], r["run"]) for r in runs])

    @property
    def predicts(self) -> Mask:
        """A mask of the tokens that another follows, whose final states so give a prediction."""
        return np.asarray(self.positions < self.lengths[self.owners] - 1)


def run_interventions(
    view: View,
    edits_of: Mapping[str, list[Edit]],
    tokens_of: Mapping[str, TokenRanges | None],
    options: InterveneOptions,
    reporter: Reporter,
) -> dict[str, tuple[pd.DataFrame, list[str]]]:
    """Load the model, and return each intervention's rows, with lines that describe its control.

    `tokens_of` has the tokens that each edit's condition selects.
    """
    folder, runs = view.folder, _EditableRuns(_selected_runs(view), tokens_of)
    _require_effects(runs, edits_of)
    with reopened(folder, options) as backend:
        longest = runs.split(runs.token_ids)[runs.lengths.argmax()].astype(np.int64)
        backend.prepare(longest, reporter)
        variants, notes = _variants(folder, backend, edits_of, longest, options)
        for name, lines in notes.items():
            reporter.say(f"{name}: {'; '.join(map(str, edits_of[name]))}. {' '.join(lines)}")
        stored = exact_layer_before(folder, min(variant.first_block for variant in variants))
        stored = stored if backend.can_start_at(stored, longest) else 0
        reporter.say(
            f"The passes start from {f'the stored layer {stored}' if stored else 'the tokens'}."
        )
        lens = DeviceLens(load_lens(folder.lens_folder), backend.describe().device)

        def measure(some: Sequence[int]) -> Floats:
            return _measure(runs.part(some), variants, backend, lens, folder, stored)

        measured, n_bytes = list[Floats](), 4 * (len(variants) + 1) * folder.manifest.shape.n_units
        with reporter.progress("Intervening", len(runs.rows)) as advance:
            for batch in _batches(runs.lengths, min(BATCH_TOKENS, MAX_BATCH_BYTES // n_bytes)):
                measured += backend.budget.in_parts(batch, measure)
                advance(int(runs.lengths[batch].sum()))
    values, keys = np.concatenate(measured, -1), runs.table(runs.rows, {}, runs.rows).to_pandas()
    columns = {name: {"unedited_logprob": values[0, 0]} for name in edits_of}
    for variant, (logprob, kl) in zip(variants, values[1:], strict=True):
        prefix = "random_" if variant.is_control else ""
        columns[variant.name] |= {f"{prefix}logprob": logprob, f"{prefix}kl": kl}
    return {n: (keys.assign(intervention=n, **own), notes[n]) for n, own in columns.items()}


def _selected_runs(view: View) -> pa.Table:
    columns = [*RUN_COLUMNS, "spans", "segments"]
    runs = view.folder.runs(selected_partitions(view), columns, view.ids)
    keys = RunTokens(runs)
    return runs.take(np.unique(keys.owners[keys.selected(view)])).combine_chunks()


def _require_effects(runs: _EditableRuns, edits_of: Mapping[str, list[Edit]]) -> None:
    """Raise UsageError for an edit that cannot change the prediction of any token."""
    edits = (edit for edits in edits_of.values() for edit in edits)
    labels = (pc.unique(pc.list_flatten(runs.runs[name])) for name in ("spans", "segments"))
    names = [name for some in labels for name in some.to_pylist()]
    for edit in {(causal_positions(edit), edit.where): edit for edit in edits}.values():
        require_position_names(edit.positions, names)
        if not (is_edited := runs.edited(edit)).any():
            raise UsageError(
                f"The edit {str(edit)!r} selects no token. Check its where, and give positions "
                f"below {runs.lengths.max()}. Without positions, mean leaves position 0 alone."
            )
        if not (is_edited & runs.predicts).any():
            raise UsageError(
                f"The edit {str(edit)!r} changes only each run's last token, which predicts no "
                "stored token. Edit an earlier one, such as -2, or use `steer` or `patch`, which "
                "measure the logits after the last."
            )


def _variants(
    folder: ExperimentFolder,
    backend: Backend,
    edits_of: Mapping[str, list[Edit]],
    longest: Indices,
    options: InterveneOptions,
) -> tuple[list[_Variant], dict[str, list[str]]]:
    """Fit the interventions and their controls to the model, and describe each control."""
    model = backend.describe()
    controls = {
        name: control_of(edits, model, options.seed) if options.control else []
        for name, edits in edits_of.items()
    }
    every = [edit for name, own in edits_of.items() for edit in (*own, *controls[name]) if edit]
    filled = with_means(every, model, backend.run, partial(_first_texts, folder), skip_first=True)
    change_of = {
        edit: FittedEdit.of(final, model) for edit, final in zip(every, filled, strict=True)
    }
    variants, notes = [], {}
    for name, edits in edits_of.items():
        first = min(model.shape.n_layers - 1, *map(layer_of, edits))
        first = first if backend.can_start_at(first, longest) else 0
        variants.append(_Variant(name, False, [change_of[edit] for edit in edits], first))
        pairs = list(zip(edits, controls[name], strict=False))
        changes = [
            change_of[control] if control else along_random_direction(change_of[edit], options.seed)
            for edit, control in pairs
        ]
        variants += [_Variant(name, True, changes, first)] if changes else []
        described = (c or f"a random direction in {e.site} {e.layer}" for e, c in pairs)
        notes[name] = [f"The control is {'; '.join(map(str, described))}."] if pairs else []
    return variants, notes


def _first_texts(folder: ExperimentFolder) -> list[Indices]:
    """Return the token ids of the runs over which a mean is taken, whatever is selected."""
    everything = Selection.of(folder, columns=[])
    runs = everything.only(everything.queries.index[:MAX_AVERAGED]).tokens(["token_ids"])
    return [np.asarray(ids, np.int64) for ids in runs["token_ids"]]


def _batches(lengths: Indices, n_tokens: int) -> Iterator[list[int]]:
    """Yield the numbers of consecutive runs that have about `n_tokens` tokens together."""
    numbers = (np.cumsum(lengths) - lengths) // max(n_tokens, 1)
    for batch in np.split(np.arange(len(lengths)), np.flatnonzero(np.diff(numbers)) + 1):
        yield batch.tolist()


def _measure(
    runs: _EditableRuns,
    variants: Sequence[_Variant],
    backend: Backend,
    lens: DeviceLens,
    folder: ExperimentFolder,
    stored: int,
) -> Floats:
    """Return each token's log-probability and KL (1 + variant, 2, token), the unedited first.

    `stored` is the layer of the stored residual stream to start from, or 0 for the tokens.
    """
    model, rows = backend.describe(), runs.split(runs.rows)
    inputs = [ModelInput(ids) for ids in runs.split(runs.token_ids)]  # type: ignore[arg-type]

    def run(
        layers: list[int], block: int, states: Tensor | None, hooks: Callbacks | None
    ) -> Tensor:
        start = StartingStates(block, states, rows) if block and states is not None else None  # type: ignore[arg-type]
        read = Read("resid", layers, runs.owners, runs.positions)
        return backend.run(inputs, [read], callbacks=hooks, start=start)[0]

    entering, last = None, model.shape.n_layers
    if stored:
        capture = token_capture(folder.manifest, "resid")
        entering = upload(
            folder.activations().take(capture, runs.places, [stored])[0], model.device
        )
    layers = sorted({last, *(variant.first_block for variant in variants)})
    unedited = dict(zip(layers, run(layers, stored, entering, None), strict=True))
    finals, affected = [], []
    for variant in variants:
        masks = [runs.edited(change.edit) for change in variant.changes]
        hooks = Callbacks(runs.owners, runs.positions, _hooks(runs, variant, masks, model.device))
        finals.append(run([last], variant.first_block, unedited[variant.first_block], hooks)[0])
        # The tokens before a run's first edit are predicted exactly as without it.
        n_edited = np.cumsum(np.any(masks, axis=0))
        affected.append(n_edited > np.append(0, n_edited)[runs.firsts][runs.owners])
    measured = _compare(lens, runs, unedited[last], finals, affected)
    if not np.isfinite(measured[..., runs.positions > 0]).all():
        raise NonFiniteError(
            "An edited run has a state that is not finite. Use a smaller scale, or an experiment "
            "that was ingested with `--dtype float32`."
        )
    return measured


def _hooks(
    runs: _EditableRuns, variant: _Variant, masks: Sequence[Mask], device: torch.device
) -> Callable[[Tensor, Tensor], dict[SiteLayer, SiteHook]]:
    """Return the function that gives a pass's hooks, as `Callbacks` needs it."""
    steps = defaultdict[SiteLayer, list[tuple[FittedEdit, Tensor, Tensor | None]]](list)
    for change, mask in zip(variant.changes, masks, strict=True):
        noise = upload(runs.noise(change), device) if change.edit.action == "noise" else None
        steps[place_of(change.edit)].append((change, upload(mask, device), noise))

    def edit(place: SiteLayer, rows: Tensor, entries: Tensor, values: Tensor) -> Tensor:
        own = values.index_select(0, rows := rows.to(values.device))
        for change, mask, noise in steps[place]:
            own = change.apply(own, mask[entries], None if noise is None else noise[entries])
        return values.index_copy(0, rows, own)

    def site_hooks(rows: Tensor, entries: Tensor) -> dict[SiteLayer, SiteHook]:
        return {place: partial(edit, place, rows, entries) for place in steps}

    return site_hooks


def _compare(
    lens: DeviceLens,
    runs: _EditableRuns,
    unedited: Tensor,
    finals: Sequence[Tensor],
    affected: Sequence[Mask],
) -> Floats:
    """Return what `_measure` does, from the final states (token, unit) of each variant.

    Only the states that `affected` marks can differ from the `unedited` ones.
    """
    results = torch.zeros(
        1 + len(finals), 2, len(runs.rows), dtype=torch.float32, device=lens.device
    )
    sources = np.flatnonzero(runs.predicts)
    for start in range(0, len(sources), TILE_TOKENS):
        tile = sources[start : start + TILE_TOKENS]
        rows, targets = upload(np.stack([tile, runs.token_ids[tile + 1]]), lens.device)
        own = lens.logprobs(unedited.index_select(0, rows.to(unedited.device)))
        results[:, 0, rows + 1] = own.gather(1, targets[:, None])[:, 0]
        probabilities = own.exp()
        for result, states, is_affected in zip(results[1:], finals, affected, strict=True):
            if not is_affected[tile].any():
                continue
            some = as_index(np.flatnonzero(is_affected[tile]), lens.device)
            edited = lens.logprobs(states.index_select(0, rows[some].to(states.device)))
            result[0, rows[some] + 1] = edited.gather(1, targets[some, None])[:, 0]
            edited.sub_(take_rows(own, some)).mul_(take_rows(probabilities, some))
            result[1, rows[some] + 1] = edited.sum(1).neg_().clamp_(min=0)
    measured: Floats = results.cpu().numpy()
    measured[..., runs.positions == 0] = np.nan
    return measured
