"""How a block turns its queries and keys into attention weights, so that they need no model."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class PatternRule:
    """All that one block's attention weights depend on, besides its queries and keys.

    A score is softcap(scale * q @ k) plus a bias for the distance. The weights are the softmax of
    the scores of the visible tokens, together with any learned sink.
    """

    block: int
    scale: float
    is_causal: bool = True
    window: int | None = None
    """A token sees only those that are fewer than this many positions away."""
    chunk: int | None = None
    """A token sees only those in the same stretch of this many positions."""
    softcap: float | None = None
    sinks: list[float] | None = None
    """For each head, a further score that takes a share of the weight but belongs to no token."""
    bias_steps: list[int] | None = None
    """The offsets, source minus token, from which each row of `biases` after the first applies."""
    biases: list[list[float]] | None = None
    """What is added to the scores (step, head), as in T5."""

    def sees(self, tokens: NDArray[Any], sources: NDArray[Any]) -> NDArray[np.bool_]:
        """Return a mask (token, source) of the pairs of positions that can get a weight."""
        offsets = sources - tokens[:, None]
        allowed = offsets <= 0 if self.is_causal else np.ones(offsets.shape, bool)
        if self.window:
            allowed &= np.abs(offsets) < self.window
        if self.chunk:
            allowed &= sources // self.chunk == tokens[:, None] // self.chunk
        return allowed

    def weights(
        self, queries: NDArray[Any], keys: NDArray[Any], heads: NDArray[Any], first: int = 0
    ) -> NDArray[np.float32]:
        """Return some heads' weights (head, token, source), for the tokens from `first` on.

        `queries` (token, head, unit) are those tokens', and `keys` (source, head, unit) begin at
        position 0. Both have all the block's heads, of which several may share each key.
        """
        tokens, sources = first + np.arange(len(queries)), np.arange(len(keys))
        group_size = queries.shape[1] // keys.shape[1]
        scores = np.empty((len(heads), len(tokens), len(sources)), np.float32)
        for head, of_head in zip(heads, scores, strict=True):
            scaled = queries[:, head] * np.float32(self.scale)
            np.matmul(scaled, keys[:, head // group_size].T, out=of_head)
        if self.softcap:
            scores = np.tanh(scores / self.softcap) * self.softcap
        if self.biases is not None:
            steps = np.searchsorted(self.bias_steps or [], sources - tokens[:, None], "right")
            scores += np.array(self.biases, np.float32).T[heads][:, steps]
        scores += np.where(self.sees(tokens, sources), np.float32(0), np.float32(-np.inf))
        sinks = np.array(self.sinks, np.float32)[heads, None, None] if self.sinks else -np.inf
        largest = np.maximum(scores.max(-1, keepdims=True), sinks)
        scores -= largest
        np.exp(scores, out=scores)
        scores /= scores.sum(-1, keepdims=True) + np.exp(sinks - largest)
        return scores
