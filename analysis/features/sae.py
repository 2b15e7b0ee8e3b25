"""One form of sparse autoencoder, to which every architecture and file format is reduced."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from scipy import sparse

from fcdb.store.layout import Floats, Indices

Normalization = Literal["none", "constant_norm_rescale", "layer_norm"]
# A step holds this many pre-activations, or enough tokens to keep a matrix product efficient.
STEP_VALUES, MIN_STEP_TOKENS = 2**21, 32
# With fewer active features than this share, a sparse product decodes faster than a dense one.
SPARSE_SHARE = 0.05
LAYER_NORM_EPSILON = 1e-5


@dataclass(frozen=True, eq=False)
class Sae:
    """A sparse autoencoder: `features = activation(input @ encoder + encoder_bias)`.

    The output is `features @ decoder + decoder_bias`. Depending on the other fields, the input is
    the state after centring, scaling, normalising and subtracting `decoder_bias`, in that order.
    """

    encoder: Floats
    """(unit, feature)"""
    encoder_bias: Floats
    decoder: Floats
    """(feature, unit)"""
    decoder_bias: Floats
    subtracts_bias: bool = False
    threshold: Floats | None = None
    """(feature,): a feature is zero unless its pre-activation is above both this and zero."""
    k: int | None = None
    """How many features a token keeps."""
    keeps: Literal["largest", "largest_magnitude", "largest_of_group"] = "largest"
    normalization: Normalization = "none"
    skip: Floats | None = None
    """(unit, unit): a linear map from the input, which is added to the output."""
    is_transcoder: bool = False
    centred: bool = False
    input_scale: float = 1.0
    input_norm: tuple[bool, float] | None = None
    """If the input first goes through the model's norm, less its gain: `centred` and `epsilon`."""

    @property
    def width(self) -> int:
        return len(self.encoder)

    @property
    def n_features(self) -> int:
        return len(self.decoder)

    @property
    def step(self) -> int:
        """How many tokens are encoded at once."""
        return max(STEP_VALUES // self.n_features, MIN_STEP_TOKENS)

    def digest(self) -> str:
        """Return a hash of the weights and options that determine the features and the output."""
        digest = hashlib.sha256()
        for name, value in vars(self).items():
            if name == "input_norm" and value is None:  # Stored digests do not cover it.
                continue
            if isinstance(value, np.ndarray):
                digest.update(repr((value.shape, value.strides)).encode())
                digest.update(value.ravel("K").data)
            else:
                digest.update(repr(value).encode())
        return digest.hexdigest()[:16]

    def as_trained(self, states: Floats) -> Floats:
        """Subtract each state's mean over units if `centred` is set, or else return `states` as is.

        The result is also what the SAE's output is compared with. `input_scale` is not applied.
        """
        return states - states.mean(-1, keepdims=True) if self.centred else states

    def run(self, states: Floats) -> tuple[sparse.csr_array, Floats]:
        """Encode `states` (token, unit), and return the features and the decoder's output.

        The features are a sparse array (token, feature), and the output is dense (token, unit).
        """
        features, outputs = zip(*self._steps(self.as_trained(states)), strict=True)
        return sparse.vstack(features, format="csr"), np.concatenate(outputs)

    def _steps(self, states: Floats) -> Iterator[tuple[sparse.csr_array, Floats]]:
        """Yield the features and the output for `step` tokens at a time."""
        for start in range(0, len(states), self.step):
            scaled = self._through_norm(states[start : start + self.step]) * np.float32(
                self.input_scale
            )
            inputs, spread, mean = self._normalized(scaled)
            if self.subtracts_bias:
                inputs = inputs - self.decoder_bias
            values = inputs @ self.encoder
            values += self.encoder_bias
            features = self._activate(values)
            is_sparse = features.nnz < SPARSE_SHARE * values.size
            output: Any = (features if is_sparse else features.toarray()) @ self.decoder
            output += self.decoder_bias
            if self.skip is not None:
                output += scaled @ self.skip
            output *= spread
            output += mean
            output /= self.input_scale
            yield features, output

    def _through_norm(self, states: Floats) -> Floats:
        if self.input_norm is None:
            return states
        is_centred, epsilon = self.input_norm
        states = states - states.mean(-1, keepdims=True) if is_centred else states
        return np.asarray(states / np.sqrt(np.square(states).mean(-1, keepdims=True) + epsilon))

    def _normalized(self, states: Floats) -> tuple[Floats, Floats | int, Floats | int]:
        """Return the normalised states, and the scale and offset that undo the normalisation."""
        if self.normalization == "constant_norm_rescale":
            spread = np.sqrt(np.square(states).mean(-1, keepdims=True))
            spread[spread == 0] = 1
            return states / spread, spread, 0
        if self.normalization == "layer_norm":
            mean, spread = states.mean(-1, keepdims=True), states.std(-1, ddof=1, keepdims=True)
            return (states - mean) / (spread + LAYER_NORM_EPSILON), spread, mean
        return states, 1, 0

    def _activate(self, values: Floats) -> sparse.csr_array:
        """Apply the threshold, the top-k selection and the ReLU, where this SAE has them."""
        if self.threshold is not None:
            values *= values > self.threshold
        if self.k is None:
            return _to_csr(self._rectified(values))
        columns = np.sort(self._top_k(values, self.k)).astype(np.int32)
        kept = self._rectified(np.take_along_axis(values, columns, -1))
        starts = np.arange(len(values) + 1, dtype=np.int32) * columns.shape[1]
        features = sparse.csr_array((kept.ravel(), columns.ravel(), starts), values.shape)
        features.eliminate_zeros()
        return features

    def _rectified(self, values: Floats) -> Floats:
        return values if self.keeps == "largest_magnitude" else np.maximum(values, 0, out=values)

    def _top_k(self, values: Floats, k: int) -> Indices:
        """Return the features (token, k) that each token keeps, choosing them as `keeps` says.

        It keeps the `k` largest values, the `k` largest in magnitude, or the largest in each of `k`
        equal groups of features.
        """
        if self.keeps == "largest_of_group":
            groups = values.reshape(len(values), k, -1)
            return np.asarray(groups.argmax(-1) + np.arange(k) * groups.shape[-1])
        sizes = np.abs(values) if self.keeps == "largest_magnitude" else values
        return np.argpartition(sizes, -k, axis=-1)[:, -k:]


def _to_csr(dense: Floats) -> sparse.csr_array:
    """Convert a dense matrix to CSR form."""
    # SciPy's own conversion goes through coordinates, and takes several times as long.
    places = np.flatnonzero(dense != 0)
    starts = np.searchsorted(places, np.arange(len(dense) + 1) * dense.shape[1]).astype(np.int32)
    columns = (places % dense.shape[1]).astype(np.int32)
    return sparse.csr_array((dense.ravel()[places], columns, starts), dense.shape)
