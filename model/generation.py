"""Letting the model answer for itself."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import GenerationConfig

from fcdb.errors import NonFiniteError
from fcdb.model.modifications import find_hooks
from fcdb.terminal import Reporter

BATCH_TOKENS = 4096


def greedy_tokens(
    model: Any, tokenizer: Any, runs: Sequence[list[int]], max_new_tokens: int, reporter: Reporter
) -> list[list[int]]:
    """Return the tokens that follow each run, with the one that ended them, if one did.

    Each is the likeliest, whatever sampling or penalty the checkpoint suggests.
    """
    configured = model.generation_config.eos_token_id
    stops = {
        tokenizer.eos_token_id,
        *(configured if isinstance(configured, list) else [configured]),
    }
    stop_ids = sorted(stop for stop in stops if stop is not None)
    settings = GenerationConfig(
        max_new_tokens=max_new_tokens,
        do_sample=False,
        num_beams=1,
        repetition_penalty=1.0,
        no_repeat_ngram_size=0,
        eos_token_id=stop_ids or None,
        pad_token_id=stop_ids[0] if stop_ids else 0,
    )
    order = sorted(range(len(runs)), key=lambda place: -len(runs[place]))
    responses: list[list[int]] = [[] for _ in runs]
    is_hooked = bool(find_hooks(model))
    head = model.get_output_embeddings().register_forward_hook(_require_finite)
    with head, reporter.progress("Generating", len(runs)) as advance:
        while order:
            width = len(runs[order[0]])
            # A hook may count on one unpadded text.
            size = 1 if is_hooked else max(BATCH_TOKENS // (width + max_new_tokens), 1)
            batch, order = order[:size], order[size:]
            ids = [[0] * (width - len(runs[place])) + runs[place] for place in batch]
            mask = [[0] * (width - len(runs[place])) + [1] * len(runs[place]) for place in batch]
            inputs, attended = (torch.tensor(rows, device=model.device) for rows in (ids, mask))
            output = model.generate(inputs, attention_mask=attended, generation_config=settings)
            for place, new in zip(batch, output[:, width:].tolist(), strict=True):
                responses[place] = new[
                    : next((n + 1 for n, t in enumerate(new) if t in stops), None)
                ]
            advance(len(batch))
    return responses


def _require_finite(_: Any, __: Any, logits: torch.Tensor) -> None:
    if not logits.sum().isfinite() and not logits.isfinite().all():
        raise NonFiniteError("The model's logits are not finite. Use --dtype float32.")
