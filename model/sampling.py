"""Choosing each response's next token from the logits, and deciding when the response ends."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from fcdb.errors import NonFiniteError
from fcdb.model.decoding import decode_mid_sentence
from fcdb.model.hardware import upload
from fcdb.model.inputs import ModelInput
from fcdb.model.options import Decoding, PromptOptions
from fcdb.model.prompting import Prompter, response_text
from fcdb.store.layout import Indices

FinishReason = Literal["stop_token", "stop_string", "length"]
# Takes logits (row, vocab), which it may overwrite, and the tokens that were chosen from them.
# Returns a record for each row.
Summariser = Callable[[Tensor, Tensor], NDArray[Any]]

# A CPU works on this many logits at a time, which stay in its cache.
CPU_STRIP_LOGITS = 2**20
# The nucleus is sought among this many tokens first, and then among this many times as many.
FIRST_CANDIDATES, CANDIDATE_GROWTH = 256, 16


class Request(NamedTuple):
    """A prompt to continue. Neighbouring requests with the same `prompt` object share its pass."""

    prompt: ModelInput
    seed: Sequence[int] | None = None
    """The seed of the response's own random numbers, or None to take the likeliest tokens."""


@dataclass
class Response:
    """What was generated for one request."""

    token_ids: list[int] = field(default_factory=list)
    """The new tokens, including a stop token, or the token that completed a stop string."""
    text: str = ""
    """Their text, without special tokens, and cut before any stop string."""
    finish_reason: FinishReason = "length"
    summaries: list[Any] = field(default_factory=list)
    """The `Summariser`'s record for each token, if there is one."""


def stop_tokens(generation_config: Any, tokenizer: Any) -> list[int]:
    """Return the ids of the tokens that end a response: the model's and the tokenizer's."""
    configured = generation_config.eos_token_id
    stops = {
        tokenizer.eos_token_id,
        *(configured if isinstance(configured, list) else [configured]),
    }
    return sorted(stop for stop in stops if stop is not None)


class Sampler:
    """Extends the responses to a batch of requests, one token at a time."""

    def __init__(
        self,
        requests: Sequence[Request],
        decoding: Decoding,
        prompter: Prompter,
        stop_ids: Sequence[int],
        summarise: Summariser | None = None,
    ) -> None:
        self.responses = [Response() for _ in requests]
        self._decoding, self._prompter, self._summarise = decoding, prompter, summarise
        self._stop_ids = frozenset(stop_ids)
        self._random = {
            number: np.random.default_rng(request.seed)
            for number, request in enumerate(requests)
            if request.seed is not None and decoding.temperature
        }

    def extend(self, numbers: Indices, logits: Tensor) -> tuple[Indices, NDArray[np.bool_]]:
        """Add a token to each of the responses `numbers`, from `logits`, which are overwritten.

        Return the new tokens, and a mask of the responses that they complete.
        """
        if not logits.sum().isfinite() and not logits.isfinite().all():
            raise NonFiniteError("The model's logits are not finite. Use `--dtype float32`.")
        step = max(CPU_STRIP_LOGITS // logits.shape[1], 1) if logits.is_cpu else len(logits)
        chosen: list[int] = []
        for start in range(0, len(numbers), step):
            some, strip = numbers[start : start + step].tolist(), logits[start : start + step]
            token_ids = self._choose(some, strip)
            chosen += token_ids.tolist()
            if self._summarise:
                for number, record in zip(some, self._summarise(strip, token_ids), strict=True):
                    self.responses[number].summaries.append(record)
        responses = [self.responses[number] for number in numbers.tolist()]
        for response, token_id in zip(responses, chosen, strict=True):
            response.token_ids.append(token_id)
        return np.array(chosen), np.array(self._finish(responses))

    def _choose(self, numbers: list[int], logits: Tensor) -> Tensor:
        drawn = [row for row, number in enumerate(numbers) if number in self._random]
        generators = [self._random[numbers[row]] for row in drawn]
        if len(drawn) == len(numbers):
            return _draw(_weights(logits, self._decoding), generators)
        # torch's argmax is several times slower than NumPy's on a CPU.
        chosen = torch.from_numpy(logits.numpy().argmax(1)) if logits.is_cpu else logits.argmax(1)
        if drawn:
            rows = upload(drawn, logits.device)
            chosen[rows] = _draw(_weights(logits[rows], self._decoding), generators)
        return chosen

    def _finish(self, responses: list[Response]) -> list[bool]:
        """Return whether each response is complete, and fill in the text of those that are."""
        stops, are_complete = self._decoding.stop, []
        for response, ending in zip(responses, self._endings(responses), strict=True):
            if response.token_ids[-1] in self._stop_ids:
                response.finish_reason = "stop_token"
            elif any(stop in ending for stop in stops):
                response.finish_reason = "stop_string"
            is_full = len(response.token_ids) == self._decoding.max_new_tokens
            are_complete.append(is_full or response.finish_reason != "length")
            if are_complete[-1]:
                text = response_text(self._prompter, response.token_ids)
                ends = (text.find(stop) for stop in stops if stop in text)
                response.text = text[: min(ends, default=None)]
        return are_complete

    def _endings(self, responses: list[Response]) -> list[str]:
        """Return the text of enough of each response's last tokens to hold any stop string."""
        if not self._decoding.stop:
            return [""] * len(responses)
        # A token has at least one byte. Three more keep the first character whole.
        n_tokens = max(len(stop.encode()) for stop in self._decoding.stop) + 3
        lasts = (response.token_ids[-n_tokens:] for response in responses)
        return decode_mid_sentence(self._prompter.tokenizer, lasts)


def plain_prompter(tokenizer: Any) -> Prompter:
    """Return a prompter with no template, which is all that decoding a response needs."""
    return Prompter(tokenizer, PromptOptions(), None, None)


def _weights(logits: Tensor, decoding: Decoding) -> Tensor:
    """Return values (row, vocab) that are proportional to the tokens' chances of being drawn."""
    weights = (logits - logits.amax(1, keepdim=True)).div_(decoding.temperature).exp_()
    if decoding.top_k and decoding.top_k < logits.shape[1]:
        weights *= logits >= logits.topk(decoding.top_k).values[:, -1:]
    if decoding.top_p < 1:
        weights *= weights >= _nucleus_floor(weights, decoding.top_p)
    return weights


def _nucleus_floor(weights: Tensor, top_p: float) -> Tensor:
    """Return the least of the fewest weights that make up `top_p` of each row, as (row, 1).

    Sorting a whole vocabulary can take longer than the model's pass, and is seldom needed.
    """
    needed = top_p * weights.sum(1, keepdim=True)
    floor, rows = torch.empty_like(needed), torch.arange(len(weights), device=weights.device)
    n_candidates, n_vocab = FIRST_CANDIDATES, weights.shape[1]
    while len(rows):
        largest = weights[rows].topk(min(n_candidates, n_vocab)).values
        n_short = (largest.cumsum(1) < needed[rows]).sum(1, keepdim=True)
        floor[rows] = largest.gather(1, n_short.clamp(max=largest.shape[1] - 1))
        rows = rows[(n_short[:, 0] == n_candidates) & (n_candidates < n_vocab)]
        n_candidates *= CANDIDATE_GROWTH
    return floor


def _draw(weights: Tensor, generators: Sequence[np.random.Generator]) -> Tensor:
    """Draw a column of each row, with a chance that is proportional to its weight.

    The column with the largest ratio of weight to exponential noise has exactly that chance. Unlike
    a search of the cumulative sum, it hardly ever changes with the rounding of the logits, and so
    with the batch. Drawing a group of columns, and then a column in it, takes far less noise.
    """
    n_rows, n_columns = weights.shape
    size = math.isqrt(n_columns - 1) + 1
    groups = pad(weights, (0, size * size - n_columns)).view(n_rows, size, size)
    noise = np.stack([generator.standard_exponential((2, size)) for generator in generators])
    of_groups, of_columns = upload(noise.astype(np.float32), weights.device).unbind(1)
    group = (groups.sum(2) / of_groups).argmax(1)
    members = groups[torch.arange(n_rows, device=weights.device), group]
    return group * size + (members / of_columns).argmax(1)
