"""Head, attribution and path patching in TransformerLens, for the peers' environment."""

import sys

import torch
from peer_patching import logit_diffs
from peers import serve
from transformer_lens import TransformerBridge

# Several heads' patches share a pass, up to this many tokens. Larger passes are no faster.
PASS_TOKENS = 1500

model = TransformerBridge.boot_transformers(sys.argv[1], device="cpu", dtype=torch.float32)
model.requires_grad_(False)
N_HEADS = model.cfg.n_heads
HEADS = [f"blocks.{block}.attn.hook_z" for block in range(model.cfg.n_layers)]


def run(ids, answers, hooks):
    logits = model.run_with_hooks(ids, fwd_hooks=hooks, logits_to_keep=1)
    return logit_diffs(logits, answers)


def head_outputs(ids):
    outputs = {}
    hooks = [(name, lambda z, hook: outputs.update({hook.name: z})) for name in HEADS]
    model.run_with_hooks(ids, fwd_hooks=hooks, logits_to_keep=1)
    return outputs


def each_head(sources, targets, answers, frozen):
    """Return (query, block, head). `frozen` holds the outputs at which later heads are held."""
    given, results = head_outputs(sources), []
    for block, name in enumerate(HEADS):
        for heads in torch.arange(N_HEADS).split(max(PASS_TOKENS // targets.numel(), 1)):

            def replace(z, hook, heads=heads):
                for copy, head in zip(z.split(len(targets)), heads, strict=True):
                    copy[:, :, head] = given[hook.name][:, :, head]
                return z

            def freeze(z, hook, heads=heads):
                return frozen[hook.name].repeat(len(heads), 1, 1, 1)

            hooks = [(name, replace), *((later, freeze) for later in HEADS[block + 1 :] if frozen)]
            values = run(targets.repeat(len(heads), 1), answers.repeat(len(heads), 1), hooks)
            results.append(values.view(len(heads), -1))
    return torch.cat(results).T


def exact(sources, targets, answers):
    return each_head(sources, targets, answers, None)


def path(sources, targets, answers):
    return each_head(sources, targets, answers, head_outputs(targets))


def attribution(sources, targets, answers):
    """One pass of the sources, and one of the targets there and back, with no weight gradients."""
    given, own = head_outputs(sources), {}

    def keep(z, hook):
        own[hook.name] = z.requires_grad_()
        return z

    with torch.enable_grad():
        values = run(targets, answers, [(name, keep) for name in HEADS])
        gradients = torch.autograd.grad(values.sum(), list(own.values()))
    effects = [((given[n] - own[n]) * g).sum((1, 3)) for n, g in zip(own, gradients, strict=True)]
    return values[:, None] + torch.cat(effects, 1)


SWEEPS = {"contrast": exact, "attribution": attribution, "path": path}
serve(lambda sweep, *task: SWEEPS[sweep](*map(torch.tensor, task)).tolist())
