"""Scoring every edge by attribution, and running the model with only some of them.

Edge attribution patching is that of Syed et al. (2023). With integrated gradients (Hanna et al.,
2024), the gradient is averaged along the line from the contrast prompt's embedding to the prompt's.
"""

from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fcdb.model.backend import GradientBackend
from fcdb.model.gradients import tokens_from
from fcdb.model.hardware import upload
from fcdb.model.inputs import Callbacks, Edit
from fcdb.model.precision import MAX_ERROR
from fcdb.model.wiring import Wiring
from fcdb.patching.contrast import Contrast
from fcdb.patching.loaded_runs import LoadedRuns, Observed
from fcdb.store.lens import Values
from fcdb.store.same_model import state_errors
from fcdb.store.selection import Selection

FIRST_STEPS, MAX_STEPS = 8, 512
# The steps are doubled until the embedding's edges sum to the whole effect within this share.
COMPLETENESS = 0.01
# Where the queries' effects cancel, the whole counts as this share of their sizes.
MIN_NET_EFFECT = 0.05


class PromptPairs:
    """Some queries' prompts and contrast prompts, with every sender's output in both."""

    def __init__(
        self,
        selection: Selection,
        backend: GradientBackend,
        wiring: Wiring,
        query_ids: Sequence[str],
        contrast: Contrast,
    ) -> None:
        ends = [[(id, run, str(contrast.readout)) for id in query_ids] for run in contrast.runs]
        self._wiring, self._loaded = wiring, LoadedRuns(selection, ends[0] + ends[1], backend)
        self._prompts, self._contrasts = ([self._loaded[end] for end in some] for some in ends)
        pairs = zip(self._prompts, self._contrasts, strict=True)
        self._firsts = [source.first_difference(target) for source, target in pairs]
        self._trials = [prompt.trial() for prompt in self._prompts]
        self._tokens = tokens_from(self._trials, self._firsts)
        observed = [
            self._loaded.observe(dict(zip(runs, self._firsts, strict=True)), wiring.sender_places)
            for runs in (self._prompts, self._contrasts)
        ]
        self._outputs, self._baseline = (self._sender_outputs(o.values()) for o in observed)
        self._last = np.array([[run.last_state.numpy() for run in o.values()] for o in observed])
        self._metric = self._loaded.metric(str(contrast.metric), query_ids, self._last[0])
        self.model, self.contrast = self._metric.values(self._last)

    def _sender_outputs(self, observed: Iterable[Observed]) -> Tensor:
        values, places = [run.values for run in observed], self._wiring.sender_places
        return self._wiring.outputs({at: torch.cat([v[at] for v in values]) for at in places})

    def scores(self, steps: int | None) -> tuple[Values, Values]:
        """Return (query, receiver, sender), by plain attribution and with integrated gradients."""
        at, effects = (
            partial(self._scores_at, self._outputs - self._baseline),
            self.model - self.contrast,
        )
        # By the trapezoid rule, whose points all serve again when the steps are doubled.
        plain, n = at(0.0), steps or FIRST_STEPS
        total = (plain + at(1.0)) / 2 + sum(at(k / n) for k in range(1, n))
        allowed = COMPLETENESS * max(abs(effects.sum()), MIN_NET_EFFECT * np.abs(effects).sum())
        before = np.inf
        while not steps and n < MAX_STEPS:
            error = float(total[:, :, 0].sum()) / n - effects.sum()
            # An error that more steps hardly move is rounding's, as in half precision.
            if abs(error) <= allowed or abs(error - before) <= abs(error) / 20:
                break
            total, n, before = total + sum(at((k + 0.5) / n) for k in range(n)), 2 * n, error
        return plain.cpu().numpy(), (total / n).cpu().numpy()

    def _scores_at(self, changes: Tensor, share: float) -> Tensor:
        """Return the scores with the gradient taken this far from the contrast to the prompt."""
        loaded, wiring, trials = self._loaded, self._wiring, []
        for prompt, contrast, first in zip(
            self._prompts, self._contrasts, self._firsts, strict=True
        ):
            start, end = (loaded.states[0, run.places[first:]] for run in (contrast, prompt))
            trials.append(contrast.trial([Edit("resid", 0, first, start.lerp(end, share))]))
        places, slope = wiring.receiver_places, self._metric.slope
        found = loaded.backend.differentiate(trials, self._firsts, places, slope, loaded.stored)
        scores = changes.new_zeros(len(trials), len(wiring.receivers), len(wiring.senders))
        owners = upload(self._tokens[0], changes.device)
        for receivers, by_token in wiring.edge_scores(found.values, found.gradients, changes):
            scores[:, receivers, : by_token.shape[2]].index_add_(0, owners, by_token)
        return scores

    def circuit_values(self, is_kept: NDArray[np.bool_]) -> Values:
        """Return each prompt's metric, when the other edges carry the contrast prompt's values."""
        is_edge, model = self._wiring.is_edge, self._loaded.model
        is_cut = is_edge & ~is_kept
        cuts = upload(is_cut.astype(np.float32), model.device)
        visits = Callbacks(*self._tokens, partial(self._wiring.cutting, cuts, self._baseline))
        states = self._loaded.last_states(self._trials, visits).numpy()
        if not (is_cut.any() and is_kept.any()):  # These two are known, and so test the graph.
            error = state_errors(states, self._last[int(is_cut.any())]).max()
            if error > MAX_ERROR:
                kind = "no" if is_cut.any() else "all"
                raise self._wiring.refusal(
                    f"with {kind} edges its last state is off by {error:.0%}"
                )
        return self._metric.values(states)
