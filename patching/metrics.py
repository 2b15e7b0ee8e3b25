"""The metrics that measure a patch's effect, as functions of a run's last state."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import log_softmax

from fcdb.store.layout import Indices
from fcdb.store.lens import Lens, Values

# The whole vocabulary's logits are held for about this many states at once.
MAX_STATES = 128


@dataclass(frozen=True, eq=False)
class Metric:
    """A metric of last states, such as logit_diff, for some queries.

    States have the shape (..., query, unit), and values (..., query).
    """

    name: str
    lens: Lens
    answers: Indices
    """The ids (query, 2) of the two tokens whose logits are compared."""
    reference: Values
    """(query, unit): the states whose predictions `kl` measures the divergence from."""

    def values(self, states: Values) -> Values:
        if self.name in ("logit", "logit_diff"):
            logits = self.lens.logits_at(states[..., None, :], self.answers)
            return np.asarray(logits @ self._signs)
        stacked = states.reshape(-1, *self.reference.shape)
        step = max(MAX_STATES // len(self.answers), 1)
        parts = [self._of_vocabulary(stacked[n : n + step]) for n in range(0, len(stacked), step)]
        return np.concatenate(parts).reshape(states.shape[:-1])

    def slope(self, states: Values) -> Values:
        """Return the gradient (query, unit) of each query's metric with respect to its state."""
        lens = self.lens
        if self.name in ("logit", "logit_diff"):
            at_products = self._signs * self._gains(lens.logits_at(states[:, None], self.answers))
            at_norm = np.einsum("qt,qtu->qu", at_products, lens.unembedding[self.answers])
        else:
            logits = lens.logits(states)
            at_logits = np.exp(log_softmax(logits, -1))
            if self.name == "kl":
                at_logits -= np.exp(self._reference_logprobs)
            else:
                answers = np.arange(len(states)), self.answers[:, 0]
                factor = at_logits[answers][:, None] if self.name == "prob" else 1
                at_logits *= -1
                at_logits[answers] += 1
                at_logits *= factor
            at_norm = (at_logits * self._gains(logits)) @ lens.unembedding
        centred = states - lens.centred * states.mean(-1, keepdims=True, dtype=np.float64)
        variance = np.square(centred).mean(-1, keepdims=True) + lens.epsilon
        slope = at_norm * lens.gain
        slope = slope - centred * (slope * centred).mean(-1, keepdims=True) / variance
        slope -= lens.centred * slope.mean(-1, keepdims=True)
        return np.asarray(slope / np.sqrt(variance))

    @property
    def _signs(self) -> Values:
        return np.array([1.0, -1.0 if self.name == "logit_diff" else 0.0])

    def _gains(self, logits: Values) -> Values:
        """Return each logit's derivative with respect to its value before scaling and capping."""
        softcap = self.lens.softcap or np.inf
        return np.asarray(self.lens.scale * (1 - np.square(logits / softcap)))

    def _logprobs(self, states: Values) -> Values:
        return np.asarray(log_softmax(self.lens.logits(states).astype(np.float64), -1))

    @cached_property
    def _reference_logprobs(self) -> Values:
        return self._logprobs(self.reference)

    def _of_vocabulary(self, states: Values) -> Values:
        """Return logprob, prob or kl, the metrics that need the whole vocabulary's logits."""
        logprobs = self._logprobs(states)
        if self.name != "kl":
            own = logprobs[:, np.arange(len(self.answers)), self.answers[:, 0]]
            return np.asarray(np.exp(own) if self.name == "prob" else own)
        reference = self._reference_logprobs
        return np.asarray((np.exp(reference) * (reference - logprobs)).sum(-1))
