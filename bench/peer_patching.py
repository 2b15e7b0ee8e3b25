"""The residual sweep in TransformerLens and plain transformers, for the peers' environment."""

import sys

import numpy as np
import torch
from peers import serve


def padded_left(runs):
    width = max(map(len, runs))
    ids = torch.tensor([[0] * (width - len(run)) + run for run in runs])
    mask = torch.tensor([[0] * (width - len(run)) + [1] * len(run) for run in runs])
    return ids, mask


def logit_diffs(logits, answers):
    plus, minus = logits[:, -1].gather(1, answers).T
    return plus - minus


def transformer_lens(name):
    """One batched pass for each layer."""
    from transformer_lens import TransformerBridge

    model = TransformerBridge.boot_transformers(name, device="cpu", dtype=torch.float32)

    def sweep(sources, targets, answers):
        hooks = [f"blocks.{layer}.hook_in" for layer in range(model.cfg.n_layers)]
        ids, mask = padded_left(sources)
        _, cache = model.run_with_cache(
            ids, attention_mask=mask, names_filter=hooks, logits_to_keep=1
        )
        ids, mask = padded_left(targets)

        def replace(states, hook):
            states[:, -1] = cache[hook.name][:, -1]
            return states

        options = {"attention_mask": mask, "logits_to_keep": 1}
        passes = (model.run_with_hooks(ids, fwd_hooks=[(h, replace)], **options) for h in hooks)
        return [logit_diffs(logits, answers) for logits in passes]

    return sweep


def cached_loop(name):
    """Each run's prefix once, then only its last token for each layer."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    blocks = model.get_decoder().layers

    def prefix(runs, stem):
        """Continue from the stems' cache, where both runs share everything but their last token."""
        ids, mask = padded_left(runs)
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        if stem is None:
            inputs = {"attention_mask": mask[:, :-1], "position_ids": positions[:, :-1]}
            stem = model.get_decoder()(ids[:, :-1], use_cache=True, **inputs).past_key_values
        return stem, {
            "input_ids": ids[:, -1:],
            "attention_mask": mask,
            "position_ids": positions[:, -1:],
        }

    def last_token(cache, inputs, **options):
        output = model(**inputs, past_key_values=cache, **options)
        cache.crop(-1)
        return output

    def sweep(sources, targets, answers):
        cache, inputs = prefix(sources, None)
        states = last_token(cache, inputs, output_hidden_states=True).hidden_states
        is_shared = all(a[:-1] == b[:-1] for a, b in zip(sources, targets, strict=True))
        cache, inputs = prefix(targets, cache if is_shared else None)
        results = []
        for block, state in zip(blocks, states, strict=False):
            with block.register_forward_pre_hook(lambda _, args, state=state: (state, *args[1:])):
                results.append(logit_diffs(last_token(cache, inputs).logits, answers))
        return results

    return sweep


if __name__ == "__main__":
    peer, name = sys.argv[1:]
    sweep = {"TransformerLens": transformer_lens, "cached loop": cached_loop}[peer](name)
    serve(lambda *task: np.array(sweep(*task[:2], torch.tensor(task[2]))).T.tolist())
