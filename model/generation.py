"""Greedy text generation, with optional edits to the activations."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from fcdb.errors import NonFiniteError
from fcdb.model.anatomy import Anatomy
from fcdb.model.edits import TokenRows, apply_edits
from fcdb.model.hardware import TokenBudget
from fcdb.model.hooks import hooking_sites
from fcdb.model.inputs import Edit, ModelInput
from fcdb.model.modifications import find_hooks
from fcdb.model.options import PromptOptions
from fcdb.model.prompting import Prompter, response_text
from fcdb.model.runner import Runner
from fcdb.model.weights import without_wrapper
from fcdb.terminal import Reporter

BATCH_TOKENS = 4096

# Given the indices of a batch's runs, returns a context that hooks the model for that batch.
Hooking = Callable[[list[int]], AbstractContextManager[None]]


def stop_tokens(generation_config: Any, tokenizer: Any) -> list[int]:
    """Return the ids of the tokens that end a response: the model's and the tokenizer's."""
    configured = generation_config.eos_token_id
    stops = {
        tokenizer.eos_token_id,
        *(configured if isinstance(configured, list) else [configured]),
    }
    return sorted(stop for stop in stops if stop is not None)


def greedy_tokens(
    model: Any,
    tokenizer: Any,
    runs: Sequence[list[int]],
    max_new_tokens: int,
    reporter: Reporter,
    hooking: Hooking | None = None,
    budget: TokenBudget | None = None,
) -> list[list[int]]:
    """Return the greedy continuation of each run, including its stop token if it reached one.

    The checkpoint's generation settings are ignored, except for its stop tokens.

    Each of `runs` is a prompt's token ids. `hooking` takes the indices of a batch's runs, and
    returns a context that hooks the model while that batch is generated.
    """
    stop_ids = stop_tokens(model.generation_config, tokenizer)
    settings = GenerationConfig(
        max_new_tokens=max_new_tokens,
        eos_token_id=stop_ids or None,
        pad_token_id=stop_ids[0] if stop_ids else 0,
        use_cache=model.generation_config.use_cache,  # It does not change the tokens.
        disable_compile=hooking is not None,
    )
    order = sorted(range(len(runs)), key=lambda place: -len(runs[place]))
    budget, is_hooked = budget or TokenBudget(BATCH_TOKENS, reporter), bool(find_hooks(model))

    def batch_size(start: int) -> int:
        if is_hooked:  # A hook may count on one unpadded text.
            return 1
        return int(budget.share * BATCH_TOKENS) // (len(runs[order[start]]) + max_new_tokens)

    def continue_batch(some: slice) -> dict[int, list[int]]:
        with hooking(order[some]) if hooking else nullcontext():
            new = _generate(model, [runs[place] for place in order[some]], settings)
        return dict(zip(order[some], new, strict=True))

    responses: list[list[int]] = [[] for _ in runs]
    head = model.get_output_embeddings().register_forward_hook(_require_finite)
    with head, reporter.progress("Generating", len(runs)) as advance:
        for batch in budget.in_slices(len(runs), batch_size, continue_batch):
            for place, new in batch.items():
                end = next((n + 1 for n, token in enumerate(new) if token in stop_ids), None)
                responses[place] = new[:end]
            advance(len(batch))
    return responses


def _generate(model: Any, runs: list[list[int]], settings: GenerationConfig) -> list[list[int]]:
    """Return the new tokens from one call of `generate`, ignoring the model's own settings.

    transformers fills in missing settings from the model's `generation_config`, and many can only
    be turned off by omitting them. So that configuration is replaced during the call.
    """
    model, width = without_wrapper(model), max(map(len, runs))
    padded = [[0] * (width - len(run)) + run for run in runs]
    attended = [[0] * (width - len(run)) + [1] * len(run) for run in runs]
    # If the first layer is offloaded, `generate` expects its input on the CPU.
    device = "cpu" if model.device.type == "meta" else model.device
    ids, mask = (torch.tensor(rows, device=device) for rows in (padded, attended))
    own, model.generation_config = model.generation_config, GenerationConfig()
    try:
        output = model.generate(ids, attention_mask=mask, generation_config=settings)
    finally:
        model.generation_config = own
    return list(output[:, width:].tolist())


def edited_responses(
    runner: Runner, tokenizer: Any, inputs: Sequence[ModelInput], max_new_tokens: int
) -> list[tuple[list[int], str]]:
    """Return the token ids and the text that are generated greedily after each input.

    An input's edits also apply to generated tokens, if they cover those positions.
    """
    anatomy, quiet = runner.anatomy, Reporter(quiet=True)
    runs, hooking = [t.token_ids.tolist() for t in inputs], partial(_editing, anatomy, inputs)
    new = greedy_tokens(
        anatomy.model, tokenizer, runs, max_new_tokens, quiet, hooking, runner.budget
    )
    prompter = Prompter(tokenizer, PromptOptions(), None, None)
    return [(token_ids, response_text(prompter, token_ids)) for token_ids in new]


def _editing(
    anatomy: Anatomy, inputs: Sequence[ModelInput], batch: list[int]
) -> AbstractContextManager[None]:
    width = max(len(inputs[number].token_ids) for number in batch)
    editors = defaultdict[tuple[str, int], _Editor](partial(_Editor, len(batch), width))
    for row, model_input in enumerate(inputs[number] for number in batch):
        for edit in model_input.edits:
            n_padding = width - len(model_input.token_ids)
            editors[edit.site, edit.layer].edits.append((row, n_padding, edit))
    return hooking_sites(anatomy, {place: [editor] for place, editor in editors.items()})


class _Editor:
    """A hook that edits one site and layer during generation, tracking the current position.

    `n_rows` is the batch size, and `width` the padded length of the prompts in tokens.
    """

    def __init__(self, n_rows: int, width: int) -> None:
        self._n_rows, self._width, self._n_passed = n_rows, width, 0
        self.edits: list[tuple[int, int, Edit]] = []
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


def _require_finite(_: Any, __: Any, logits: Tensor) -> None:
    if not logits.sum().isfinite() and not logits.isfinite().all():
        raise NonFiniteError("The model's logits are not finite. Use `--dtype float32`.")
