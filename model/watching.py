"""Scoring tokens with a probe during the user's own passes, after checking the model."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from fcdb.errors import ModelError, SettingsMismatchError, UsageError
from fcdb.model.anatomy import Anatomy, dissect, find_blocks, residual_stream
from fcdb.model.encoders import part_to_run, text_config
from fcdb.model.fingerprint import fingerprinted, kind_and_settings
from fcdb.model.hardware import start_download, upload
from fcdb.model.hook_points import HookPoint, decoder_input
from fcdb.model.hooks import hook_at
from fcdb.model.loaded_model import LoadedModel
from fcdb.model.modifications import (
    active_adapters,
    find_hooks,
    is_adapted,
    watching_edits,
    without_user_hooks,
)
from fcdb.model.precision import HALVES, computing_in
from fcdb.model.weights import exact_constants
from fcdb.store.layout import Floats
from fcdb.store.probe_file import ProbedModel, ProbeRecord


@dataclass
class _Checked:
    """What the passes of earlier checks showed of a model, while its `_state` was `state`."""

    state: object
    sites: dict[str, dict[int, HookPoint]]
    accepted_as: list[ProbedModel] = field(default_factory=list)


_checked = WeakKeyDictionary[Module, _Checked]()
# So that a monitor does not score the passes in which another one checks the model.
_is_checking = ContextVar("is_checking", default=False)


@contextmanager
def watching(
    probe: ProbeRecord, model: Any, keep: Callable[..., None], *, allow_other_model: bool
) -> Iterator[None]:
    """Call `keep` with the scores (batch, token) of each pass, and any attention logits."""
    if not hasattr(model, "get_decoder"):
        raise UsageError(
            "Give `watch` the model that you loaded with transformers, and not its name or a "
            "pipeline."
        )

    model = part_to_run(model)

    def on_edit(hook: str) -> None:
        if hook not in probe.model.hooks and not _is_checking.get():
            raise _another_model(probe, f"only this one is changed by a {hook}")

    if probe.model.fingerprint is None and not allow_other_model:
        raise SettingsMismatchError(
            f"The model cannot be checked: probe {probe.name!r} comes from imported activations or "
            "from fcdb 0.1.0, so it has no fingerprint. If this is the model that computed them, "
            f"{probe.model.name}, use `--allow-other-model`."
        )
    point = _hook_point(probe, model, allow_other_model=allow_other_model)
    scorer, decoder = _Scorer(probe, keep), model.get_decoder()
    with ExitStack() as hooks:
        if not allow_other_model:
            hooks.enter_context(watching_edits(model, on_edit))
        hooks.enter_context(decoder.register_forward_pre_hook(scorer.begin, with_kwargs=True))
        hooks.enter_context(hook_at(point, [scorer.read]))
        hooks.enter_context(decoder.register_forward_hook(scorer.end))
        yield


class _Scorer:
    """The three hooks that score one pass of a decoder.

    A GPU computes the scores and copies them out while the host queues the later blocks. The host
    waits for that copy alone, at the end of the pass.
    """

    def __init__(self, probe: ProbeRecord, keep: Callable[..., None]) -> None:
        arrays = (probe.weights, probe.attention_query)
        self._vectors = [torch.tensor(each, device="cpu") for each in arrays if each is not None]
        self._intercept, self._keep = np.float32(probe.intercept), keep
        self._is_rotated = probe.site in ("q", "k")
        self._n_texts: int | None = None
        self._wait: Callable[[], list[Floats]] | None = None

    def begin(self, _: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs = decoder_input(args, kwargs)
        self._n_texts = None if inputs is None or _is_checking.get() else len(inputs)
        self._wait = None
        if self._is_rotated and kwargs.get("position_ids") is None:
            mask = kwargs.get("attention_mask")
            if isinstance(mask, Tensor) and mask.ndim == 2 and not mask[:, 0].all():
                raise UsageError(
                    "Left padding shifts the positions by which q and k are rotated, so their "
                    "scores would be wrong. Pad on the right, or give the model position_ids."
                )

    def read(self, states: Tensor) -> None:
        if self._n_texts is None:  # Gradient checkpointing also repeats blocks outside any pass.
            return
        if self._vectors[0].device != states.device:
            self._vectors = [upload(each.cpu(), states.device) for each in self._vectors]
        by_text = states.detach().float().unflatten(0, (self._n_texts, -1))
        with torch.autocast(states.device.type, enabled=False):
            self._wait = start_download([by_text @ each for each in self._vectors])

    def end(self, *_: Any) -> None:
        if self._wait:
            products, *logits = self._wait()
            self._keep(products + self._intercept, *logits)
        self._n_texts = self._wait = None


def _hook_point(probe: ProbeRecord, model: Any, *, allow_other_model: bool) -> HookPoint:
    """Return where the probe reads `model`, or raise if it must not or cannot."""
    if allow_other_model and probe.site == "resid":  # This needs no pass.
        n_units = text_config(model.config).hidden_size
        points = residual_stream(find_blocks(model), n_units)
    else:
        points = _examined(probe, model, is_compared=not allow_other_model).sites[probe.site]
    if (point := points.get(probe.layer)) is None or point.width != len(probe.weights):
        has = f"{point.width:,}" if point else "no such site or layer"
        raise ModelError(
            f"Probe {probe.name!r} reads {len(probe.weights):,} units of {probe.site} at layer "
            f"{probe.layer}, but this model has {has}. Fit a probe on this model."
        )
    return point


def _examined(probe: ProbeRecord, model: Any, *, is_compared: bool) -> _Checked:
    """Find a model's sites and compare it with the probe's, unless that was done as it is now."""
    expected = probe.model
    with ExitStack() as undo:
        # A user's hooks may record or count what they see, so they are kept out of these passes,
        # unless the fingerprint depends on them.
        if not (is_compared and expected.fingerprint and expected.fingerprint.edits):
            undo.enter_context(without_user_hooks(model))
        is_repeatable = not find_hooks(model)
        known = _checked.get(model) if is_repeatable else None
        known = known if known and known.state == _state(model) else None
        if (
            known
            and probe.site in known.sites
            and (not is_compared or expected in known.accepted_as)
        ):
            return known
        undo.callback(_is_checking.reset, _is_checking.set(True))
        source = LoadedModel(model) if is_compared else None
        dtype = expected.dtype if model.dtype == getattr(torch, expected.dtype, 0) else "float32"
        with exact_constants(model, dtype), computing_in(model, dtype):
            anatomy = dissect(model)
            # A plain dict, because the search for further sites would keep the model alive.
            sites = {probe.site: anatomy.sites[probe.site], **anatomy.sites}
            if source and (difference := _difference(expected, source, anatomy)):
                raise _another_model(probe, difference)
        # Widening the weights has changed their versions.
        known = _Checked(_state(model), sites, known.accepted_as if known else [])
        if source:
            known.accepted_as.append(expected)
        if is_repeatable:
            _checked[model] = known
        return known


def _difference(expected: ProbedModel, source: LoadedModel, anatomy: Anatomy) -> str | None:
    """Describe how an opened model differs from the probe's by more than its precision explains."""
    fingerprint = expected.fingerprint
    assert fingerprint is not None

    def compared(rounded_to: torch.dtype | None = None) -> str | None:
        own = fingerprinted(anatomy, rounded_to).fingerprint
        assert own is not None
        return fingerprint.difference(own)

    difference, is_exact = compared(), expected.dtype == "float32"
    weights = anatomy.model.parameters()
    halves = {getattr(torch, expected.dtype), *(w.dtype for w in weights)} & {*HALVES}
    if is_exact and not (difference and halves):
        return difference
    # Half precision's rounding could hide a light fine-tune, so the weights are examined too.
    notes = source.describe_weights()
    if "changed weights" in notes and "changed weights" not in expected.name:
        return "its weights have been changed since it was loaded"
    if (adapters := active_adapters(anatomy.model)) and not expected.adapters:
        return f"only this one has the adapter {adapters[0]!r}"
    is_rounded = not is_exact or any(note.startswith("weights rounded") for note in notes)
    if difference and is_rounded:
        return compared(torch.bfloat16 if torch.bfloat16 in halves else torch.float16)
    return difference


def _state(model: Any) -> object:
    """Return a key that changes when a model is moved, trained, edited or given other settings.

    Reading every weight would take as long as a pass. Each tensor's version counts its changes,
    except those made through `.data`, for which its first row and column are read.
    """
    modules = list(model.modules())
    held = (t for m in modules for t in (*m._parameters.values(), *m._buffers.values()))
    tensors = [tensor for tensor in held if tensor is not None and not tensor.is_meta]
    edges: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for values in (tensor.detach() for tensor in tensors if tensor.numel()):
        parts = (values.select(-1, 0), values.select(-2, 0)) if values.ndim > 1 else (values,)
        edges.setdefault((values.device, values.dtype), []).extend(p.flatten() for p in parts)
    sampled = hashlib.sha256()
    for alike in edges.values():
        sampled.update(torch.cat(alike).cpu().view(torch.uint8).numpy().data)
    return (
        sampled.digest(),
        [(t.data_ptr(), 0 if t.is_inference() else t._version) for t in tensors],
        [(id(module), *kind_and_settings(module)) for module in modules],
        [repr((m.active_adapters, getattr(m, "scaling", None))) for m in modules if is_adapted(m)],
        repr(model.config.to_dict()),
    )


def _another_model(probe: ProbeRecord, difference: str) -> SettingsMismatchError:
    return SettingsMismatchError(
        f"Probe {probe.name!r} was fitted on {probe.model.name}, and this seems to be another "
        f"model: {difference}. Its scores might mean nothing here. Load that model, or use "
        "`--allow-other-model`."
    )
