"""Ablating one head at a time in nnsight and TransformerLens, for the peers' environment."""

import sys

import torch
from peer_capture import BATCH_TOKENS, batches
from peers import serve
from transformers import AutoModelForCausalLM


def nnsight(name):
    from nnsight import NNsight, save

    model = NNsight(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32))
    size = model.config.hidden_size // model.config.num_attention_heads

    def projection(block):
        if model.config.model_type == "gpt2":
            return model.transformer.h[block].attn.c_proj
        return model.model.layers[block].self_attn.o_proj

    def logits(ids, block=None, head=None):
        with model.trace(ids, use_cache=False):
            if block is not None:
                projection(block).input[..., head * size : (head + 1) * size] = 0
            result = save(model.lm_head.output)
        return result

    return logits


def transformer_lens(name):
    from transformer_lens import TransformerBridge

    model = TransformerBridge.boot_transformers(name, device="cpu", dtype=torch.float32)

    def logits(ids, block=None, head=None):
        def ablate(values, hook):
            values[:, :, head] = 0
            return values

        hooks = [] if block is None else [(f"blocks.{block}.attn.hook_z", ablate)]
        return model.run_with_hooks(ids, fwd_hooks=hooks)

    return logits


def measure(logits, runs, heads):
    """Return each token's log-probability and KL under each ablation, in sorted, padded batches."""
    found = {}
    for batch in batches(runs, BATCH_TOKENS):
        ids = torch.tensor([runs[n] + [0] * (len(runs[batch[0]]) - len(runs[n])) for n in batch])
        before = logits(ids)[:, :-1].log_softmax(-1)
        probabilities = before.exp()
        for number, place in enumerate(heads):
            after = logits(ids, *place)[:, :-1].log_softmax(-1)
            own = after.gather(2, ids[:, 1:, None])[..., 0]
            kl = -after.sub_(before).mul_(probabilities).sum(-1)
            for n, rows in zip(batch, torch.stack([own, kl], -1), strict=True):
                found[number, n] = rows[: len(runs[n]) - 1]
    return torch.cat([found[key] for key in sorted(found)]).tolist()


if __name__ == "__main__":
    peer, name = sys.argv[1:]
    forward = {"nnsight": nnsight, "TransformerLens": transformer_lens}[peer](name)
    serve(lambda runs, heads: measure(forward, runs, heads))
