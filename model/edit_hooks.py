"""Turning users' edits into hooks: for one call, or while an experiment's model is open."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from fcdb.errors import ModelError, UsageError
from fcdb.model.anatomy import Anatomy
from fcdb.model.backend import ModelDescription
from fcdb.model.edits import Edit, causal_positions, layer_of, position_mask, seeded
from fcdb.model.gradients import tokens_from
from fcdb.model.hardware import upload
from fcdb.model.hook_points import decoder_input
from fcdb.model.hooks import hook_at
from fcdb.model.inputs import ModelInput, Read, SiteLayer
from fcdb.model.sites import why_absent
from fcdb.store.layout import Floats, Indices
from fcdb.store.manifest import describe_layers
from fcdb.store.sites import site_of

# Takes inputs and reads, and returns the reads' values.
RunInputs = Callable[[Sequence[ModelInput], Sequence[Read]], list[Tensor]]


def place_of(edit: Edit) -> SiteLayer:
    return edit.site, layer_of(edit)


@dataclass(frozen=True, eq=False)
class FittedEdit:
    """An edit of one layer that has been fitted to a model. Its action is not mean."""

    edit: Edit
    columns: Indices
    """The indices of the values that it changes, among the site's."""
    vector: Floats
    """Its value for each of `columns`. For project_out, it is scaled to a norm of 1."""
    stand_in: Floats | None = None
    """For a control: a unit vector, along which each token moves as far as the edit would."""
    _on_device: dict[torch.device, list[Tensor]] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, edit: Edit, model: ModelDescription) -> Self:
        """Fit an edit whose value is an array, or raise if the model lacks what it names."""
        grid, (heads, units) = _grid(edit, model), _chosen(edit, model)
        columns = grid[np.ix_(heads, units)]
        value = np.asarray(0 if edit.value is None else edit.value, np.float32).ravel()
        if len(value) == grid.size:
            vector = value[columns]
        elif len(value) in (1, len(units), columns.size):
            vector = np.resize(value, columns.shape)
        elif len(value) == grid.shape[1]:
            vector = np.resize(value[units], columns.shape)
        else:
            sizes = sorted({grid.size, grid.shape[1], columns.size, len(units)})
            raise UsageError(
                f"The edit {str(edit)!r} has {len(value):,} values, but needs "
                f"{' or '.join(map(str, sizes))}. Check its model, site and layer."
            )
        if edit.action == "project_out":
            if not vector.any():
                raise UsageError(f"The edit {str(edit)!r} has a direction of zero. Give another.")
            vector = vector / np.linalg.norm(vector.astype(np.float64))
        return cls(edit, columns.ravel(), vector.ravel().astype(np.float32))

    def noise(self, n_tokens: int, *key: str) -> Floats:
        """Return the standard normal draws (token, column) for the run that `key` names."""
        edit = self.edit
        rng = np.random.default_rng(
            seeded(edit.seed, *place_of(edit), edit.heads, edit.units, *key)
        )
        return rng.standard_normal((n_tokens, len(self.columns)), np.float32)

    def apply(self, values: Tensor, is_edited: Tensor | None, noise: Tensor | None) -> Tensor:
        """Return a site's `values` (row, unit), changed in the rows that `is_edited` marks."""
        if values.device not in self._on_device:
            arrays = (self.columns, self.vector, self.stand_in)
            self._on_device[values.device] = [
                upload(x, values.device) for x in arrays if x is not None
            ]
        columns, vector, *stand_in = self._on_device[values.device]
        is_whole, scale = len(columns) == values.shape[1], self.edit.scale
        own = (values if is_whole else values.index_select(1, columns)).float()
        if self.edit.action in ("zero", "replace"):
            new = torch.lerp(own, vector, scale)
        elif self.edit.action == "project_out":
            new = own - scale * (own @ vector)[:, None] * vector
        else:
            new = own + scale * (vector if noise is None else noise.to(own.device))
        if stand_in:
            new = own + (new - own).norm(dim=1, keepdim=True) * stand_in[0]
        if is_edited is not None:
            new = torch.where(is_edited.to(own.device)[:, None], new, own)
        return (
            new.to(values.dtype)
            if is_whole
            else values.index_copy(1, columns, new.to(values.dtype))
        )


def _grid(edit: Edit, model: ModelDescription) -> Indices:
    """Return the index (head, unit) of each value at an edit's site, which may be a single head."""
    site, layer = place_of(edit)
    if layer not in (widths := model.widths[site]):
        remedy = (
            f"Choose a layer among {describe_layers(list(widths))}"
            if widths
            else "Edit another site"
        )
        raise ModelError(
            f"{site} cannot be edited: block {layer} of this {model.model_type} model "
            f"{why_absent(site)}. {remedy}."
        )
    n_heads = model.n_heads_at(site, layer) if site_of(site).has_heads else 1
    return np.arange(widths[layer]).reshape(n_heads, -1)


def _chosen(edit: Edit, model: ModelDescription) -> list[Indices]:
    """Return the numbers of the heads that an edit changes, and of the units in each."""
    chosen = []
    for what, size in zip(("heads", "units"), _grid(edit, model).shape, strict=True):
        numbers = getattr(edit, what) or range(size)
        if numbers[-1] >= size:
            each = " in each head" if what == "units" and site_of(edit.site).has_heads else ""
            raise UsageError(
                f"The edit {str(edit)!r} is out of range: {edit.site} has the {what} 0 to "
                f"{size - 1}{each}."
            )
        chosen.append(np.array(numbers))
    return chosen


def mean_values(
    run: RunInputs, inputs: Sequence[ModelInput], places: Sequence[SiteLayer], first: int
) -> dict[SiteLayer, Tensor]:
    """Run the model, and return the mean (1, unit) at each place, from position `first` on.

    An input with no token there gives its last.
    """
    numbers, positions = tokens_from(inputs, [min(first, len(x.token_ids) - 1) for x in inputs])
    # Averaging each input first keeps float32's sums short.
    reads = [Read(site, [layer], numbers, positions, rows=numbers) for site, layer in places]
    by_input, shares = run(inputs, reads), np.bincount(numbers)[None] / len(numbers)
    weights = upload(shares.astype(np.float32), by_input[0].device)
    return {place: weights @ means[0] for place, means in zip(places, by_input, strict=True)}


def with_means(
    edits: Sequence[Edit],
    model: ModelDescription,
    run: RunInputs,
    texts: Callable[[], Sequence[Indices]],
    *,
    skip_first: bool,
) -> list[Edit]:
    """Return the edits, with each mean turned into a replacement by its value.

    This runs the model on the token ids that `texts` gives, if there is any such edit.
    """
    for edit in edits:
        _chosen(edit, model)
    if not (places := list({place_of(edit): 0 for edit in edits if edit.action == "mean"})):
        return list(edits)
    means = mean_values(run, [ModelInput(ids) for ids in texts()], places, int(skip_first))

    def as_replacement(edit: Edit) -> Edit:
        positions = causal_positions(edit) if skip_first else edit.positions
        value = means[place_of(edit)][0].cpu().numpy()
        return replace(edit, action="replace", value=value, positions=positions)

    return [as_replacement(edit) if edit.action == "mean" else edit for edit in edits]


def control_of(edits: Sequence[Edit], model: ModelDescription, seed: int) -> list[Edit | None]:
    """Return the matched random edit for each of `edits`, or None if that is a random direction.

    Noise is drawn again. An edit that treats all its heads or units alike is moved to as many
    others in the same layer, provided that enough are left which no edit names.
    """
    rng, controls = np.random.default_rng(seeded("control", seed)), list[Edit | None]()
    taken: dict[tuple[SiteLayer, str], set[int]] = {}
    for edit in edits:
        for what in ("heads", "units"):
            taken.setdefault((place_of(edit), what), set()).update(getattr(edit, what) or ())
    for edit in edits:
        what, control = "heads" if edit.heads else "units", None
        size = _grid(edit, model).shape[what == "units"]
        own, used = getattr(edit, what) or (), taken[place_of(edit), what]
        if edit.action == "noise":
            control = replace(edit, seed=seeded("control", seed, edit.seed) % 2**31)
        elif 0 < len(own) <= size - len(used) and (movable := _without_direction(edit, model)):
            drawn = rng.choice(sorted(set(range(size)) - used), len(own), replace=False).tolist()
            used.update(drawn)
            control = replace(movable, **{what: drawn})
        controls.append(control)
    return controls


def _without_direction(edit: Edit, model: ModelDescription) -> Edit | None:
    """Return the edit with at most one number as its value, or None if it needs several."""
    if edit.value is None or np.size(edit.value) == 1:
        return edit
    vector = FittedEdit.of(edit, model).vector
    return replace(edit, value=vector) if len(vector) == 1 else None


def along_random_direction(change: FittedEdit, seed: int) -> FittedEdit:
    """Return a control that moves each token as far as `change` does, in one random direction."""
    rng = np.random.default_rng(seeded("direction", seed, str(change.edit)))
    direction = rng.normal(size=len(change.columns))
    return replace(change, stand_in=(direction / np.linalg.norm(direction)).astype(np.float32))


@contextmanager
def under_edits(anatomy: Anatomy, edits: Sequence[Edit]) -> Iterator[Anatomy]:
    """Within the context, every pass of the model is edited, whichever runner makes it.

    The edits may depend on a token's position alone. Their hooks come before any that are attached
    later, which so read the edited values.
    """
    if not edits:
        yield anatomy
        return
    changes = [FittedEdit.of(edit, anatomy.description) for edit in edits]
    _ = anatomy.sites["resid_mid"]  # Its trial pass needs the unedited model.
    tracker = _Positions()
    with ExitStack() as hooks:
        decoder = anatomy.model.get_decoder()
        hooks.enter_context(decoder.register_forward_pre_hook(tracker.note, with_kwargs=True))
        for change in changes:
            site, layer = place_of(change.edit)
            hook = partial(_ByPosition(change).apply, tracker)
            hooks.enter_context(hook_at(anatomy.sites[site][layer], [hook]))
        yield replace(anatomy, edits=tuple(edits))


class _Positions:
    """A hook on a decoder that keeps the position of each token of the current pass."""

    of_rows: Tensor

    def note(self, _: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs = decoder_input(args, kwargs)
        n_texts, n_tokens = inputs.shape[:2]
        positions, mask = kwargs.get("position_ids"), kwargs.get("attention_mask")
        if positions is None and isinstance(mask, Tensor) and mask.ndim == 2:
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -n_tokens:]
        elif positions is None:
            cache = kwargs.get("cache") or kwargs.get("past_key_values")
            n_earlier = cache.get_seq_length() if cache else 0
            positions = n_earlier + torch.arange(n_tokens, device=inputs.device)
        # A model that also reads images has several kinds of position, the first being the text's.
        positions = positions[0] if positions.ndim == 3 else positions
        self.of_rows = positions.expand(n_texts, n_tokens).flatten()


class _ByPosition:
    """The hook of a change whose mask and noise are looked up by each token's position."""

    def __init__(self, change: FittedEdit) -> None:
        self._change, self._n_positions = change, 0
        self._mask: Tensor | None = None
        self._noise: Tensor | None = None

    def apply(self, tracker: _Positions, values: Tensor) -> Tensor:
        change, edit = self._change, self._change.edit
        if edit.positions is None and edit.action != "noise":
            return change.apply(values, None, None)
        # A pass that starts from stored states has only its first rows in the early blocks.
        positions = tracker.of_rows[: len(values)].to(values.device)
        if (last := int(positions.max())) >= self._n_positions:
            self._n_positions = n = 2 * last + 1
            self._mask = upload(position_mask(edit.positions, n), values.device)
            self._noise = upload(change.noise(n), values.device) if edit.action == "noise" else None
        mask, noise = (None if x is None else x[positions] for x in (self._mask, self._noise))
        return change.apply(values, mask, noise)
