"""Generating responses in batches that fit in memory, with optional edits to the activations."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import groupby, islice
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from fcdb.model.anatomy import Anatomy
from fcdb.model.hardware import WEIGHT_SHARE, weight_budget
from fcdb.model.hooks import hooking_sites
from fcdb.model.input_edits import TokenRows, apply_edits
from fcdb.model.inputs import InputEdit
from fcdb.model.kernels import products_of_few_rows
from fcdb.model.modifications import find_hooks
from fcdb.model.options import Decoding
from fcdb.model.runner import Runner
from fcdb.model.sampling import (
    Request,
    Response,
    Sampler,
    Summariser,
    plain_prompter,
    stop_tokens,
)
from fcdb.model.tree_generation import Recording, SiteLayers, TreeBatch, lane_size
from fcdb.model.tree_runner import TreeRunner
from fcdb.model.weights import without_wrapper
from fcdb.store.layout import VALUE_BYTES

# The most responses and new tokens in a batch. Larger ones are no faster, and a kill loses more.
CPU_BATCH_RESPONSES, CPU_BATCH_TOKENS = 512, 2**14
GPU_BATCH_RESPONSES, GPU_BATCH_TOKENS = 2048, 2**18
# The tokens in a call of transformers' `generate`, prompts included.
LIBRARY_BATCH_TOKENS = 4096
# A batch's keys, values and recorded states may take this share of what the weights leave free.
MEMORY_SHARE = 0.3


class Batch(NamedTuple):
    """The responses to a slice of the requests."""

    requests: slice
    responses: list[Response]
    recording: Recording | None
    """The activations, or None if the model does not suit the tree runner."""


@dataclass(eq=False)
class Generator:
    """Generates responses on a checked runner's model.

    The checkpoint's generation settings are ignored, except for its stop tokens. A model that the
    tree runner cannot run goes through transformers' `generate`, with the same choice of tokens.
    """

    runner: Runner
    tokenizer: Any
    logits: Callable[[Tensor], Tensor]
    """The model's head, which takes the states (row, unit) that leave the last block."""
    decoding: Decoding
    kept: SiteLayers = field(default_factory=dict)
    """The activations to record."""
    summarise: Summariser | None = None
    max_batch_tokens: int | None = None

    def batches(self, requests: Sequence[Request]) -> Iterator[Batch]:
        """Generate the response to each request, and yield them in order, a batch at a time."""
        has_tree = isinstance(self.runner, TreeRunner)
        count = partial(self._tree_batch_size if has_tree else self._library_batch_size, requests)
        return self.runner.budget.in_slices(len(requests), count, partial(self._batch, requests))

    def responses(self, requests: Sequence[Request]) -> list[Response]:
        """Return the response to each request."""
        return [response for batch in self.batches(requests) for response in batch.responses]

    def _batch(self, requests: Sequence[Request], some: slice) -> Batch:
        anatomy, requests = self.runner.anatomy, requests[some]
        stop_ids = stop_tokens(anatomy.model.generation_config, self.tokenizer)
        prompter, length = plain_prompter(self.tokenizer), self.decoding.max_new_tokens
        sampler, recording = (
            Sampler(requests, self.decoding, prompter, stop_ids, self.summarise),
            None,
        )
        with torch.no_grad(), products_of_few_rows(anatomy.model):
            if isinstance(self.runner, TreeRunner):
                batch = TreeBatch(self.runner, requests, sampler, self.logits, length, self.kept)
                recording = batch.generate()
            else:
                _generate_with_library(anatomy, requests, sampler, length)
        return Batch(some, sampler.responses, recording)

    def _tree_batch_size(self, requests: Sequence[Request], start: int) -> int:
        """Return how many requests from `start` on fit in a batch, with whole prompts."""
        share, n_new = self.runner.budget.share, self.decoding.max_new_tokens
        on_cpu = self.runner.anatomy.device.type == "cpu"
        n_tokens = self.max_batch_tokens or (CPU_BATCH_TOKENS if on_cpu else GPU_BATCH_TOKENS)
        most = min(CPU_BATCH_RESPONSES if on_cpu else GPU_BATCH_RESPONSES, n_tokens // n_new)
        most, room = max(int(share * most), 1), share * self._room
        per_key, per_state = self._bytes_per_token
        n_taken = n_lanes = n_slots = width = n_states = 0
        for prompt, group in groupby(requests[start : start + most + 1], attrgetter("prompt")):
            count, length = len(list(group)), len(prompt.token_ids)
            n_slots, width = max(n_slots, lane_size(count)), max(width, length)
            n_lanes += math.ceil(count / n_slots)
            n_states += length + count * n_new
            n_bytes = n_lanes * (width + n_slots * n_new) * per_key + n_states * per_state
            if n_taken + count > most or n_bytes > room:
                # Only a prompt that does not fit alone is divided.
                return n_taken or min(most, int(count * room / n_bytes))
            n_taken += count
        return n_taken

    @cached_property
    def _bytes_per_token(self) -> tuple[int, int]:
        """The bytes of one token's keys and values, and of its recorded activations."""
        anatomy = self.runner.anatomy
        keys = [point.width for point in anatomy.sites["key"].values()]
        n_keys = sum(keys) or anatomy.shape.n_layers * anatomy.shape.n_units
        widths = (anatomy.sites[site][n].width for site, own in self.kept.items() for n in own)
        # The recorded values are copied once, in the order in which they are stored.
        n_states = anatomy.shape.n_units + 2 * sum(widths)
        return 2 * n_keys * anatomy.model.dtype.itemsize, n_states * VALUE_BYTES

    @cached_property
    def _room(self) -> float:
        """The bytes that a batch may take. Free memory is not used, so that batches repeat."""
        anatomy = self.runner.anatomy
        held = sum(w.nbytes for w in anatomy.model.parameters() if w.device == anatomy.device)
        return MEMORY_SHARE * (weight_budget(anatomy.device) / WEIGHT_SHARE - held)

    def _library_batch_size(self, requests: Sequence[Request], start: int) -> int:
        if find_hooks(self.runner.anatomy.model):  # A hook may count on one unpadded text.
            return 1
        limit = self.runner.budget.share * (self.max_batch_tokens or LIBRARY_BATCH_TOKENS)
        n_taken = width = 0
        for request in islice(requests, start, None):
            width = max(width, len(request.prompt.token_ids) + self.decoding.max_new_tokens)
            if (n_taken + 1) * width > limit:
                break
            n_taken += 1
        return n_taken


def _generate_with_library(
    anatomy: Anatomy, requests: Sequence[Request], sampler: Sampler, max_new_tokens: int
) -> None:
    """Complete the sampler's responses in one call of transformers' `generate`.

    That fills in missing settings from the model's `generation_config`, and many can only be turned
    off by omitting them. So that configuration is replaced during the call.
    """
    model, runs = without_wrapper(anatomy.model), [r.prompt.token_ids.tolist() for r in requests]
    width, is_complete = max(map(len, runs)), np.zeros(len(runs), bool)
    padded = [[0] * (width - len(run)) + run for run in runs]
    attended = [[0] * (width - len(run)) + [1] * len(run) for run in runs]
    # If the first layer is offloaded, `generate` expects its input on the CPU.
    device = "cpu" if model.device.type == "meta" else model.device
    ids, mask = (torch.tensor(rows, device=device) for rows in (padded, attended))

    def choose(_: Tensor, logits: Tensor) -> Tensor:
        live = np.flatnonzero(~is_complete)
        token_ids, is_complete[live] = sampler.extend(live, logits[live])
        scores = torch.zeros_like(logits)
        scores[live, token_ids] = 1
        return scores

    def has_ended(token_ids: Tensor, *_: Any, **__: Any) -> Tensor:
        return torch.tensor(is_complete, device=token_ids.device)

    settings = GenerationConfig(
        max_new_tokens=max_new_tokens,
        pad_token_id=0,
        use_cache=model.generation_config.use_cache,  # It does not change the tokens.
        disable_compile=True,
    )
    own, model.generation_config = model.generation_config, GenerationConfig()
    try:
        with _editing(anatomy, requests, width):
            steps = {"logits_processor": [choose], "stopping_criteria": [has_ended]}
            model.generate(ids, attention_mask=mask, generation_config=settings, **steps)
    finally:
        model.generation_config = own


def _editing(
    anatomy: Anatomy, requests: Sequence[Request], width: int
) -> AbstractContextManager[None]:
    editors = defaultdict[tuple[str, int], _Editor](partial(_Editor, len(requests), width))
    for row, (prompt, _) in enumerate(requests):
        for edit in prompt.edits:
            editors[edit.site, edit.layer].edits.append((row, width - len(prompt.token_ids), edit))
    return hooking_sites(anatomy, {place: [editor] for place, editor in editors.items()})


class _Editor:
    """A hook that edits one site and layer during generation, tracking the current position.

    `n_rows` is the batch size, and `width` the padded length of the prompts in tokens.
    """

    def __init__(self, n_rows: int, width: int) -> None:
        self._n_rows, self._width, self._n_passed = n_rows, width, 0
        self.edits: list[tuple[int, int, InputEdit]] = []
        """The edits, each after its batch row and the length of that row's padding on the left."""

    def __call__(self, values: Tensor) -> Tensor:
        n_columns = len(values) // self._n_rows
        # After the prompt, each step adds one position. Without a cache, it repeats the others.
        self._n_passed += n_columns if self._n_passed < self._width else 1
        first_column = self._n_passed - n_columns
        edits = (
            (edit, TokenRows(row * n_columns, first_column - n_padding, n_columns))
            for row, n_padding, edit in self.edits
        )
        return apply_edits(edits, values)
