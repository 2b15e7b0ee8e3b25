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
from fcdb.model.inputs import Callbacks, InputEdit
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
# If the queries' effects cancel out, the total effect is taken to be at least this share of the sum
# of their absolute values.
MIN_NET_EFFECT = 0.05


class PromptPairs:
    """A batch of prompts and their contrast prompts, on which edges are scored and cut.

    Creating it runs the model on both, and keeps the output of every sender (a component that
    writes to the residual stream). `model` and `contrast` hold each query's metric for its prompt
    and for its contrast prompt.
    """

    def __init__(
        self,
        selection: Selection,
        backend: GradientBackend,
        wiring: Wiring,
        query_ids: Sequence[str],
        contrast: Contrast,
    ) -> None:
        run_keys = [[(id, run, str(contrast.readout)) for id in query_ids] for run in contrast.runs]
        self._wiring, self._loaded = (
            wiring,
            LoadedRuns(selection, run_keys[0] + run_keys[1], backend),
        )
        self._prompts, self._contrasts = ([self._loaded[key] for key in some] for some in run_keys)
        pairs = zip(self._prompts, self._contrasts, strict=True)
        self._firsts = [source.first_difference(target) for source, target in pairs]
        self._inputs = [prompt.as_input() for prompt in self._prompts]
        self._tokens = tokens_from(self._inputs, self._firsts)
        observed = [
            self._loaded.observe(dict(zip(runs, self._firsts, strict=True)), wiring.sender_places)
            for runs in (self._prompts, self._contrasts)
        ]
        self._outputs, self._baseline = (self._sender_outputs(o.values()) for o in observed)
        self._last = np.array([[run.last_state.numpy() for run in o.values()] for o in observed])
        self._metric = self._loaded.metric(str(contrast.metric), query_ids, self._last[0])
        self.model, self.contrast = self._metric.values(self._last)

    def _sender_outputs(self, observed: Iterable[Observed]) -> Tensor:
        values, site_layers = [run.values for run in observed], self._wiring.sender_places
        return self._wiring.outputs({at: torch.cat([v[at] for v in values]) for at in site_layers})

    def scores(self, steps: int | None) -> tuple[Values, Values]:
        """Return the edge scores by plain attribution, and those by integrated gradients.

        Each array is (query, receiver, sender). With `steps` None, the integration steps are
        doubled until the embedding's edges sum to the whole effect, or more steps no longer help.
        """
        at, effects = (
            partial(self._scores_at, self._outputs - self._baseline),
            self.model - self.contrast,
        )
        # The trapezoid rule lets every point be reused when the steps are doubled.
        plain, n = at(0.0), steps or FIRST_STEPS
        total = (plain + at(1.0)) / 2 + sum(at(k / n) for k in range(1, n))
        allowed = COMPLETENESS * max(abs(effects.sum()), MIN_NET_EFFECT * np.abs(effects).sum())
        before = np.inf
        while not steps and n < MAX_STEPS:
            error = float(total[:, :, 0].sum()) / n - effects.sum()
            # An error that more steps hardly change comes from rounding, as in half precision.
            if abs(error) <= allowed or abs(error - before) <= abs(error) / 20:
                break
            total, n, before = total + sum(at((k + 0.5) / n) for k in range(n)), 2 * n, error
        return plain.cpu().numpy(), (total / n).cpu().numpy()

    def _scores_at(self, changes: Tensor, share: float) -> Tensor:
        """Return edge scores (query, receiver, sender) from one forward and backward pass.

        The embeddings are interpolated, from the contrast's at `share` 0 to the prompt's at 1.
        `changes` holds the senders' outputs for the prompts minus those for the contrast prompts.
        """
        loaded, wiring = self._loaded, self._wiring
        embeddings = self._baseline[:, 0].lerp(self._outputs[:, 0], share)  # The first sender's.
        by_input = embeddings.split(np.bincount(self._tokens[0]).tolist())
        inputs = [
            contrast.as_input([InputEdit("resid", 0, first, values)])
            for contrast, first, values in zip(self._contrasts, self._firsts, by_input, strict=True)
        ]
        site_layers, slope = wiring.receiver_places, self._metric.slope
        found = loaded.backend.differentiate(
            inputs, self._firsts, site_layers, slope, loaded.stored
        )
        scores = changes.new_zeros(len(inputs), len(wiring.receivers), len(wiring.senders))
        owners = upload(self._tokens[0], changes.device)
        for receivers, by_token in wiring.edge_scores(found.values, found.gradients, changes):
            scores[:, receivers, : by_token.shape[2]].index_add_(0, owners, by_token)
        return scores

    def circuit_values(self, is_kept: NDArray[np.bool_]) -> Values:
        """Return each prompt's metric when edges that are not kept carry the contrast's values.

        `is_kept` is a mask (receiver, sender). If it keeps all edges or none, raise ModelError
        unless the run reproduces the prompt's or the contrast prompt's last state.
        """
        is_edge, model = self._wiring.is_edge, self._loaded.model
        is_cut = is_edge & ~is_kept
        cuts = upload(is_cut.astype(np.float32), model.device)
        callbacks = Callbacks(*self._tokens, partial(self._wiring.cutting, cuts, self._baseline))
        states = self._loaded.last_states(self._inputs, callbacks).numpy()
        # The results with all edges and with none are known, so they check the graph.
        if not (is_cut.any() and is_kept.any()):
            error = state_errors(states, self._last[int(is_cut.any())]).max()
            if error > MAX_ERROR:
                kind = "no" if is_cut.any() else "all"
                raise self._wiring.refusal(
                    f"with {kind} edges its last state is off by {error:.0%}"
                )
        return self._metric.values(states)
