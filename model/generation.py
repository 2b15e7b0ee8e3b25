"""Letting the model answer for itself."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig

from fcdb.errors import NonFiniteError, SettingsMismatchError
from fcdb.ingest.kernels import MIN_ROWS, faster_linear, has_faster_linear
from fcdb.ingest.options import IngestOptions
from fcdb.ingest.plan import MAX_RUN_TOKENS, prompter_for
from fcdb.ingest.selfcheck import is_rounding
from fcdb.model.identity import (
    dissect_on_fixed_tokens,
    fixed_tokens,
    open_model,
    require_same_by_steps,
)
from fcdb.model.modifications import find_hooks
from fcdb.model.prompting import Prompter, decode_mid_sentence
from fcdb.model.rounding import plain_states, state_rounding
from fcdb.model.source import ModelSource
from fcdb.queries.schema import LabelledQuery, report_faults
from fcdb.store.folder import ExperimentFolder
from fcdb.store.same_model import state_errors
from fcdb.terminal import Reporter

BATCH_TOKENS = 4096


def responses(
    folder: ExperimentFolder,
    source: ModelSource,
    queries: Sequence[LabelledQuery],
    options: IngestOptions,
    max_new_tokens: int,
    reporter: Reporter,
) -> list[str]:
    """The model's response to each query. Those that the experiment holds are not made again.

    The caller ingests them, which refuses a model that is not the experiment's.
    """
    if source.hooks:
        with open_model(folder, source, options) as model:
            prompter = prompter_for(folder, source, replace(options, join=""))
            longest = max((query.prompt for query in queries), key=len)
            tokens = [token.id for token in prompter.tokens(longest, "")] + fixed_tokens(model)[:1]
            anatomy = dissect_on_fixed_tokens(model)
            require_same_by_steps(anatomy, tokens[: source.context_length], options.dtype)
    known: dict[str, str] = {}
    if folder.exists():
        known = (
            folder.queries(["query_id", "response"])
            .dropna()
            .set_index("query_id")["response"]
            .to_dict()
        )
        lengths = folder.queries().get("max_new_tokens", [max_new_tokens])
        if lengths[0] != max_new_tokens:
            raise SettingsMismatchError(
                f"Experiment {folder.name!r} was generated with --max-new-tokens {lengths[0]}. "
                "Use the same, or choose another --name."
            )
    new = [query for query in queries if query.id not in known]
    if new:
        prompter = prompter_for(folder, source, replace(options, join=""))
        limit = source.context_length or MAX_RUN_TOKENS
        if long := [q for q in new if len(prompter.tokens(q.prompt, "")) + max_new_tokens > limit]:
            faults = [f"query {query.id!r} is too long" for query in long]
            remedy = f"A prompt and its response must fit in {limit:,} tokens. Shorten them."
            raise report_faults("The query set", faults, remedy)
        with open_model(folder, source, options) as model:
            texts = greedy_responses(
                model, prompter, [q.prompt for q in new], max_new_tokens, reporter
            )
        known |= {query.id: text for query, text in zip(new, texts, strict=True)}
    return [known[query.id] for query in queries]


def greedy_responses(
    model: Any, prompter: Prompter, prompts: Sequence[str], max_new_tokens: int, reporter: Reporter
) -> list[str]:
    """The likeliest token at each step, whatever sampling or penalty the checkpoint suggests."""
    tokenizer = prompter.tokenizer
    runs = [[token.id for token in prompter.tokens(prompt, "")] for prompt in prompts]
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
    responses = [""] * len(runs)
    is_hooked = bool(find_hooks(model))
    kernel = faster_linear(model, not is_hooked and _faster_linear_agrees(model, runs[order[0]]))
    head = model.get_output_embeddings().register_forward_hook(_require_finite)
    with head, kernel, reporter.progress("Generating", len(runs)) as advance:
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
                kept = new[: next((n for n, token in enumerate(new) if token in stops), None)]
                ordinary = [token for token in kept if token not in prompter.special_ids]
                [responses[place]] = decode_mid_sentence(tokenizer, [ordinary])
            advance(len(batch))
    return responses


def _faster_linear_agrees(model: Any, token_ids: list[int]) -> bool:
    """Whether oneDNN's products give the states of a plain pass, to within rounding."""
    if not has_faster_linear(model):
        return False
    anatomy = dissect_on_fixed_tokens(model)
    tokens = np.resize(token_ids, max(len(token_ids), MIN_ROWS)).tolist()
    with faster_linear(model):
        fast = plain_states(anatomy, tokens)
    errors = state_errors(fast, plain_states(anatomy, tokens)).max(1)
    return is_rounding(errors, "float32", partial(state_rounding, anatomy, tokens))


def _require_finite(_: Any, __: Any, logits: torch.Tensor) -> None:
    if not logits.sum().isfinite() and not logits.isfinite().all():
        raise NonFiniteError("The model's logits are not finite. Use --dtype float32.")
