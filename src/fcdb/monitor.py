"""A fitted probe outside its database: scoring states, saving it, and watching a running model."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from fcdb.errors import NotApplicableError, UsageError
from fcdb.parameters import FilePath
from fcdb.store.layout import Floats
from fcdb.store.locations import local_path
from fcdb.store.probe_file import ProbeRecord, read_probe, write_probe
from fcdb.store.sites import site_of
from fcdb.validation import validated


class Probe(ProbeRecord):
    """One layer of a fitted probe, which needs no database.

    `exp.load_probe` and `fcdb.load_probe` return one. `top`, `project` and `steer` take it, or its
    file, as a direction, at its own site and layer.

    Attributes
    ----------
    name, site, layer, readout, over
        The probe's name, and the states on which it was fitted.
    classes
        The names of the classes, as texts. A quantity has none.
    scored_class
        The class that a high score stands for. It is None for a quantity, and if each of more than
        two classes has a score.
    model
        The `name`, `revision`, `dtype` and `fingerprint` of the model.
    arrays
        The NumPy arrays that its file holds, by name.
    """

    def __repr__(self) -> str:
        scored = self.name if self.scored_class is None else f"{self.name}={self.scored_class}"
        place = f"{self.site} at layer {self.layer}"
        return f"<Probe {scored!r} of {self.model.name!r}: {place}, readout {self.readout!r}>"

    def score(self, states: Any) -> Any:
        """Score states as `states @ weights + intercept`, as `top` and `project` do.

        Parameters
        ----------
        states
            A NumPy, xarray or torch array (..., unit), from the probe's site and layer. The heads
            of `head_out` are side by side, or in an xarray dimension `head`.

        Returns
        -------
        The same kind of array, without the units, and with a last dimension `class` if each of more
        than two classes has a score. A lazy array stays lazy, and a tensor keeps its device and its
        gradient. Half precision is widened to float32.

        Notes
        -----
        Of two classes, a score above 0 favours `scored_class`, as if both were equally common. For
        a quantity, the score is the estimate.
        """
        # If the caller has not imported these, `states` cannot be one of their arrays.
        torch, xr = sys.modules.get("torch"), sys.modules.get("xarray")
        if xr and isinstance(states, xr.DataArray):
            return self._score_labelled(xr, states)
        if torch and isinstance(states, torch.Tensor):
            self._require_width(states.shape)
            values = states.to(torch.promote_types(states.dtype, torch.float32))
            with torch.autocast(values.device.type, enabled=False):
                return values @ values.new_tensor(self.weights) + values.new_tensor(self.intercept)
        values = _real_numbers(states, "states")
        self._require_width(values.shape)
        return values @ self.weights + np.asarray(self.intercept, values.dtype)

    def pool(self, states: Any, mask: Any) -> Floats:
        """Pool tokens' states as the probe's were: by their mean, their maximum or attention.

        Parameters
        ----------
        states
            An array (..., token, unit).
        mask
            (..., token), true for the tokens to pool. Choose them as `over` did, and leave out
            padding. Without `over`, a probe pools every token but a text's first.

        Returns
        -------
        A NumPy array (..., unit) for `score`. It is NaN where the mask has no token.
        """
        values = _real_numbers(states, "states")
        self._require_width(values.shape)
        query = self.attention_query
        return _pooled(self, values, None if query is None else values @ query, mask)

    def calibrate(self, scores: Any) -> Any:
        """Turn scores into the probability of `scored_class`, or else of each class.

        Parameters
        ----------
        scores
            Scores from `score` or `watch`.

        Returns
        -------
        A NumPy array of the same shape, or an xarray one if that was given.

        Notes
        -----
        The calibration was fitted to held-out scores, and reflects how common each class was in
        training. It holds only for states that are read and pooled as the probe's were.
        """
        from scipy import special

        if "calibration_scale" not in self.arrays:
            if not self.classes:
                fault = "estimates a quantity, so its scores are the estimates"
            elif self.scored_class is not None and len(self.classes) > 2:
                fault = f"was loaded for one of {len(self.classes)} classes. Leave out =CLASS"
            else:
                fault = "is from an earlier release. Fit it again with `--replace`"
            raise NotApplicableError(f"There are no probabilities: probe {self.name!r} {fault}.")
        if (xr := sys.modules.get("xarray")) and isinstance(scores, xr.DataArray):
            scores = scores.transpose(..., "class", missing_dims="ignore")
            return scores.copy(data=self.calibrate(scores.values))
        values = _real_numbers(scores, "scores")
        offset = self.arrays["calibration_offset"]
        if offset.ndim and values.shape[-1:] != offset.shape:
            raise UsageError(
                f"Probe {self.name!r} has {len(offset)} classes, but these scores have the shape "
                f"{values.shape}. Give what `score` returns, with the classes last."
            )
        logits = self.arrays["calibration_scale"] * values + offset
        return special.softmax(logits, -1) if offset.ndim else special.expit(logits)

    @validated
    def save(self, path: FilePath, *, overwrite: bool = False) -> Path:
        """Write the probe to one safetensors file, which `fcdb.load_probe` reads.

        Parameters
        ----------
        path
            The file, on a local disk. Its name should end in .safetensors.
        overwrite
            Replace a different probe at that path. Any other file is never replaced.

        Returns
        -------
        The file's absolute path.
        """
        target = _file(path).resolve()
        write_probe(self, target, overwrite=overwrite)
        return target

    @contextmanager
    @validated
    def watch(self, model: Any, *, allow_other_model: bool = False) -> Iterator[list[Floats]]:
        """Score every token that a model reads, during your own passes or `model.generate`.

        Parameters
        ----------
        model
            A transformers model, or a PEFT wrapper of one, on any device and in any precision.
        allow_other_model
            Accept a model that is not the probe's, such as a fine-tune or a steered model. It must
            have the probe's site, layer and width.

        Returns
        -------
        A context whose value is a list. At the end of each pass, it gains a NumPy array of scores
        (batch, token), or (batch, token, class) as in `score`.

        Notes
        -----
        With a cache, `generate` reads the whole prompt in its first pass, and then one token in
        each. So `np.concatenate(scores, 1)` lines up with its output, except for the last token,
        which no pass reads. Without a cache, each pass reads every token again. Padding and the
        tokens after a row has ended are scored too, so mask those. In beam search, the rows are the
        beams of that step.

        Each token is scored on its own. For a probe with the readout `last`, that is the score if
        the text ended there. For a mean or an attention probe, `scores.pooled(mask)` gives each
        row's score over the tokens so far, with a mask as for `pool`. That needs a cache, and a
        context with one call of the model or of `generate`.

        The first entry runs the model on twelve tokens to compare it with the probe's fingerprint.
        Later entries do so only if its weights, adapters or settings have changed. An edit through
        `.data` that touches no matrix's first row or column is not noticed. The same checkpoint in
        another precision is accepted, and so may be a fine-tune that differs by less than half
        precision's rounding. Your own hooks do not see the check, but one that edits a later pass
        raises an error. Any thread may run the model, but only one at a time.

        The model's outputs and settings are unchanged, and every hook is removed on leaving.

        Examples
        --------
        >>> with probe.watch(model) as scores:  # doctest: +SKIP
        ...     output = model.generate(**inputs)
        """
        from fcdb.model.watching import watching

        scores = _Scores(self)
        with watching(self, model, scores.add, allow_other_model=allow_other_model):
            yield scores

    def _score_labelled(self, xr: Any, states: Any) -> Any:
        names = ("head", "key_head", *dict.fromkeys(["unit", site_of(self.site).unit_dim]))
        unit_dims = [dim for dim in names if dim in states.dims] or list(states.dims[-1:])
        states = states.transpose(..., *unit_dims)
        n_leading = states.ndim - len(unit_dims)
        width = prod(states.shape[n_leading:])
        self._require_width((*states.shape[:n_leading], width))
        classes = {"class": self.classes} if self.weights.ndim > 1 else {}
        scores = xr.apply_ufunc(
            lambda values: self.score(values.reshape(*values.shape[:n_leading], width)),
            states.chunk(dict.fromkeys(unit_dims, -1)) if states.chunks else states,
            input_core_dims=[unit_dims],
            output_core_dims=[list(classes)],
            dask="parallelized",
            output_dtypes=[np.result_type(states.dtype, np.float32)],
            dask_gufunc_kwargs={"output_sizes": dict.fromkeys(classes, len(self.classes))},
        )
        return scores.assign_coords(classes).rename(self.name)

    def _require_width(self, shape: tuple[int, ...]) -> None:
        if tuple(shape[-1:]) != self.weights.shape[:1]:
            raise UsageError(
                f"Probe {self.name!r} reads states of {len(self.weights):,} units, but these have "
                f"the shape {tuple(shape)}. Give {self.site} of {self.model.name}, with the units "
                "last."
            )


class _Scores(list[Floats]):
    """The scores (batch, token) of each pass that a probe has watched."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._logits: list[Floats] = []

    def add(self, scores: Floats, *logits: Floats) -> None:
        self.append(scores)
        self._logits += logits

    def clear(self) -> None:
        super().clear()
        self._logits.clear()

    def pooled(self, mask: Any) -> Floats:
        """Return each row's score over the tokens in `mask` (batch, token)."""
        if self._probe.readout == "max":
            raise NotApplicableError(
                f"Probe {self._probe.name!r} scores each unit's maximum, which the tokens' scores "
                "do not give. Use `probe.score(probe.pool(states, mask))`."
            )
        if len({len(scores) for scores in self}) != 1:
            raise UsageError("These are not the scores of one batch. Watch one call at a time.")
        scores = np.concatenate(self, 1)
        logits = np.concatenate(self._logits, 1) if self._logits else None
        pooled = _pooled(self._probe, np.atleast_3d(scores), logits, mask)
        return pooled if scores.ndim == 3 else pooled[:, 0]


def _pooled(probe: Probe, values: Floats, logits: Floats | None, mask: Any) -> Floats:
    """Pool `values` (..., token, any) within `mask`, by attention if there are `logits`."""
    from scipy.special import softmax

    if logits is None and probe.readout not in ("mean", "max"):
        raise NotApplicableError(
            f"Probe {probe.name!r} reads single tokens, so there is nothing to pool. Use the "
            "tokens' own scores."
        )
    is_kept, shape = _real_numbers(mask, "mask") != 0, values.shape[:-1]
    if not shape or is_kept.shape not in (shape, shape[-1:]):
        raise UsageError(
            f"The mask has the shape {is_kept.shape}, but the tokens have {shape}. Give one value "
            "for each token. No pass reads the last token that `generate` returns."
        )
    is_kept = np.broadcast_to(is_kept, shape)[..., None]
    with np.errstate(invalid="ignore"):  # A row may have no token.
        if probe.readout == "max":
            return np.asarray(np.fmax.reduce(np.where(is_kept, values, np.nan), -2))
        shares = softmax(np.where(is_kept, 0 if logits is None else logits[..., None], -np.inf), -2)
    return np.asarray((shares * np.where(is_kept, values, 0)).sum(-2), values.dtype)


def load_probe(path: FilePath) -> Probe:
    """Load a probe that `probe.save` wrote. It needs no database, torch or transformers.

    Parameters
    ----------
    path
        The safetensors file. One that is damaged, or that holds anything else, is refused.
    """
    return read_probe(_file(path), Probe)


def _real_numbers(given: Any, what: str) -> Floats:
    """Return `given` as a NumPy array of at least single precision."""
    if hasattr(given, "detach"):  # A torch tensor, on any device and in any precision.
        given = given.detach().cpu().float()
    try:
        values = np.asarray(given)
        values = values.astype(np.result_type(values.dtype, np.float32), copy=False)
        if values.dtype.kind != "f":
            raise TypeError(values.dtype)
    except (ValueError, TypeError) as error:
        raise UsageError(f"The {what} must be one array of real numbers.") from error
    return values


def _file(path: Any) -> Path:
    try:
        return local_path(path, "a probe's place")
    except TypeError as error:
        raise UsageError(f"Give the path of a probe's file, not {path!r:.80}.") from error
