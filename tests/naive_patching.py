"""The independent answer for patching: one whole pass per patch, with sites named by hand."""

import torch

# For each family: the blocks, and within one the attention's contribution, the MLP's and the heads.
LLAMA_LIKE = ("model.layers", "self_attn", "mlp", "self_attn.o_proj")
NAMES = {
    "gemma2": (
        "model.layers",
        "post_attention_layernorm",
        "post_feedforward_layernorm",
        "self_attn.o_proj",
    ),
    "olmo2": (
        "model.layers",
        "post_attention_layernorm",
        "post_feedforward_layernorm",
        "self_attn.o_proj",
    ),
    "gpt2": ("transformer.h", "attn", "mlp", "attn.c_proj"),
    "gpt_neox": ("gpt_neox.layers", "attention", "mlp", "attention.dense"),
    "bloom": ("transformer.h", "self_attention.dense", "mlp.dense_4h_to_h", "self_attention.dense"),
}
LAST_PROJECTIONS = {"gpt2": "c_proj", "gpt_neox": "dense_4h_to_h", "bloom": "dense_4h_to_h"}


def hook(model, site, block, visit):
    """Call `visit` on the site's activations (position, unit), which it may change in place."""
    blocks, *inner = NAMES.get(model.config.model_type, LLAMA_LIKE)
    module = model.get_submodule(blocks)[block]
    if site == "mlp_act":
        module = module.mlp.get_submodule(
            LAST_PROJECTIONS.get(model.config.model_type, "down_proj")
        )
    elif site != "residual":
        module = module.get_submodule(dict(zip(("attn", "mlp", "head"), inner, strict=True))[site])
    if site in ("residual", "head", "mlp_act"):
        return module.register_forward_pre_hook(lambda _, args: visit(args[0][0]))
    return module.register_forward_hook(
        lambda _, __, out: visit((out[0] if isinstance(out, tuple) else out)[0])
    )


def run(model, ids, hooks=()):
    """The logits and the last state, at the last token."""
    blocks = model.get_submodule(NAMES.get(model.config.model_type, LLAMA_LIKE)[0])
    last = []
    handles = [hook(model, *arguments) for arguments in hooks]
    handles.append(blocks[-1].register_forward_hook(lambda _, __, out: last.append(out[0])))
    with torch.no_grad():
        logits = model(torch.tensor([ids])).logits[0, -1]
    for handle in handles:
        handle.remove()
    return logits, last[0].reshape(len(ids), -1)[-1]


def read(model, ids, site, block):
    seen = []
    run(model, ids, [(site, block, lambda values: seen.append(values.clone()))])
    return seen[0]


def patch(model, source, target, places, positions, head=None, combine=lambda own, given: given):
    """Run `target` with `source`'s activations at each (site, block)."""
    units = slice(None)

    def replacing(given):
        if head is not None:
            nonlocal units
            size = given.shape[1] // model.config.num_attention_heads
            units = slice(head * size, (head + 1) * size)

        def visit(values):
            values[positions, units] = combine(values[positions, units], given[positions, units])

        return visit

    return run(
        model, target, [(*place, replacing(read(model, source, *place))) for place in places]
    )
