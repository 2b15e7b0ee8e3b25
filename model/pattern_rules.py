"""Measuring how each block turns queries and keys into weights, and testing that on a pass."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from fcdb.model.anatomy import N_FIXED_TOKENS, Anatomy, fixed_tokens
from fcdb.model.attention import MaskRule, attention_by, attention_scale
from fcdb.model.precision import float32_attention
from fcdb.model.runner import DESIGN_FAULTS, describe_fault
from fcdb.store.pattern_rule import PatternRule
from fcdb.store.sites import Capture

# Masks are compared up to this position, which no run goes beyond.
MAX_POSITIONS = 2**15
# T5's bias is the same at all distances beyond its `relative_attention_max_distance`.
_BIAS_REACH = "relative_attention_max_distance"
# The largest difference in a weight. Rounding gives 1e-2 in a model with huge scores, as Pythia.
MAX_ERROR = 2e-2


def pattern_rules(anatomy: Anatomy, captures: tuple[Capture, ...]) -> tuple[PatternRule, ...]:
    """Return the rule of each block whose weights it reproduces, if `captures` have q or k."""
    if not any(capture.site in ("q", "k") for capture in captures):
        return ()
    block_of, rules = {module: n for n, module in anatomy.attention.items()}, []

    def attend(
        module: Module, query: Tensor, key: Tensor, value: Tensor, masking: Any, options: Any
    ) -> Any:
        positions = torch.arange(query.shape[2], device=query.device)[None]
        mask = masking.mask(positions, positions)
        output, weights = float32_attention(module, query, key, value, mask, **options)
        rule = _rule(block_of[module], not anatomy.is_encoder, query, options)
        if rule_with_mask := _with_mask(rule, masking, query.device):
            queries, keys = (_numpy(part[0].transpose(0, 1)) for part in (query, key))
            rebuilt = rule_with_mask.weights(queries, keys, np.arange(query.shape[1]))
            if np.abs(rebuilt - _numpy(weights[0])).max() <= MAX_ERROR:
                rules.append(rule_with_mask)
        return output, weights

    n_tokens = N_FIXED_TOKENS + getattr(anatomy.model.config, _BIAS_REACH, 0)
    token_ids = np.resize(fixed_tokens(anatomy.model), (1, n_tokens))
    try:
        with attention_by(anatomy, attend):
            anatomy.forward(input_ids=torch.tensor(token_ids, device=anatomy.device))
    except DESIGN_FAULTS as fault:  # Such a model builds its mask in a way of its own.
        describe_fault(fault, "rebuilt attention")
        return ()
    return tuple(rules)


def _numpy(tensor: Tensor) -> Any:
    return tensor.detach().float().cpu().numpy()


def _rule(block: int, is_causal: bool, query: Tensor, options: dict[str, Any]) -> PatternRule:
    """Return the rule that the options of a call of the attention function give, with no window."""
    sinks, bias = options.get("s_aux"), options.get("position_bias")
    rule = PatternRule(
        block,
        attention_scale(query, options),
        is_causal,
        softcap=options.get("softcap"),
        sinks=None if sinks is None else _numpy(sinks).tolist(),
    )
    if bias is None:
        return rule
    # From the last token's view of the first, to the first token's view of the last.
    by_offset = _numpy(torch.cat([bias[0, :, -1, :-1], bias[0, :, 0]], 1).T)
    starts = np.flatnonzero((by_offset[1:] != by_offset[:-1]).any(1)) + 1
    steps = (starts - (query.shape[2] - 1)).tolist()
    return replace(rule, bias_steps=steps, biases=by_offset[[0, *starts]].tolist())


def _with_mask(rule: PatternRule, masking: MaskRule, device: torch.device) -> PatternRule | None:
    """Return `rule` with the window or chunk that gives the model's mask, or None if none does."""
    everywhere = np.arange(MAX_POSITIONS)

    def sees(tokens: Any, sources: Any) -> Any:
        at, of = (torch.tensor(positions, device=device)[None] for positions in (tokens, sources))
        allowed = _numpy(masking.mask(at, of)[0, 0]) == 0
        return np.broadcast_to(allowed, (len(tokens), len(sources)))

    reach = int(np.argmin(sees(everywhere, [0])))  # The first token that cannot see position 0.
    tried = np.array([0, 1, reach - 1, reach, reach + 1, 2 * reach + 1, -1]) % MAX_POSITIONS
    candidates = (rule, replace(rule, window=reach), replace(rule, chunk=reach))
    expected = sees(tried, everywhere)
    return next((c for c in candidates if (c.sees(tried, everywhere) == expected).all()), None)
