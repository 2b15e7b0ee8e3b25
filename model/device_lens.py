"""A lens in torch, which computes logits beside the model."""

import torch
from torch import Tensor
from torch.nn import functional

from fcdb.model.hardware import is_out_of_memory
from fcdb.model.kernels import linear_of_few_rows
from fcdb.store.lens import Lens


class DeviceLens:
    """A lens whose float32 weights are on `device`, or on the host if that has no room for them."""

    def __init__(self, lens: Lens, device: torch.device) -> None:
        arrays = (lens.gain, lens.shift, lens.unembedding, lens.bias)
        self.lens, self._weights = lens, [torch.from_numpy(values) for values in arrays]
        try:
            self._weights = [weight.to(device) for weight in self._weights]
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        self.device = self._weights[0].device

    def logits(self, states: Tensor) -> Tensor:
        """Return what `Lens.logits` does, for states (token, unit) on any device."""
        lens, (gain, shift, unembedding, bias) = self.lens, self._weights
        norm = functional.layer_norm if lens.centred else functional.rms_norm
        normed = norm(states.to(gain), gain.shape, gain, eps=lens.epsilon) + shift
        logits: Tensor = lens.finish(linear_of_few_rows(normed, unembedding), bias, torch)
        return logits

    def logprobs(self, states: Tensor) -> Tensor:
        """Return the log-probabilities (token, vocabulary) that these states predict."""
        logits = self.logits(states)
        return torch.log_softmax(logits, -1, out=logits)
