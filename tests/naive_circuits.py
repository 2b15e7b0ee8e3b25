"""The independent answer for circuits: whole passes with plain hooks, on modules named by hand."""

from contextlib import ExitStack
from functools import partial

import torch
from naive_patching import LLAMA_LIKE, NAMES

# The norms before the attention and before the MLP.
NORMS = {
    "gpt2": ("ln_1", "ln_2"),
    "gemma2": ("input_layernorm", "pre_feedforward_layernorm"),
    "olmo2": (None, None),
}
FUSED = {
    "gpt2": "attn.c_attn",
    "phi3": "self_attn.qkv_proj",
    "gpt_neox": "attention.query_key_value",
    "bloom": "self_attention.query_key_value",
}


def metric(name, logits, answers, reference):
    """`reference` is the logits that `kl` is measured from."""
    plus, minus = answers
    logprobs, wanted = logits.log_softmax(-1), reference.log_softmax(-1)
    return {
        "logit": logits[plus],
        "logit_diff": logits[plus] - logits[minus],
        "logprob": logprobs[plus],
        "kl": (wanted.exp() * (wanted - logprobs)).sum(),
    }[name]


class Hooked:
    def __init__(self, model):
        config = model.config
        self.model, self.family, self.n_heads = model, config.model_type, config.num_attention_heads
        blocks, *inner = NAMES.get(self.family, LLAMA_LIKE)
        self.blocks = model.get_submodule(blocks)
        self.names = dict(zip(("attn", "mlp", "head"), inner, strict=True))
        self.n_shared = getattr(config, "num_key_value_heads", self.n_heads)
        self.size = getattr(config, "head_dim", None) or config.hidden_size // self.n_heads
        self.is_parallel = getattr(config, "use_parallel_residual", False)

    def module(self, site, block):
        if site in ("q", "k", "v"):
            name = FUSED.get(self.family, f"self_attn.{site}_proj")
        else:
            name = (self.names | {"residual": "", "last": "", "mlp_in": "mlp"})[site]
        return self.blocks[block].get_submodule(name)

    def heads(self, site):
        return range(self.n_shared if site in ("k", "v") else self.n_heads)

    def units(self, site, head):
        """Where a head is in its module's values, or all of them."""
        if head is None:
            return slice(None)
        start = head
        if site in ("q", "k", "v") and self.family in ("gpt_neox", "bloom"):
            start = 3 * head + "qkv".index(site)
        elif site in ("k", "v") and self.family in FUSED:
            start = self.n_heads + (site == "v") * self.n_shared + head
        return slice(start * self.size, (start + 1) * self.size)

    def logits(self, ids, changes=()):
        """Each change is (site, block, function), which maps values (token, unit) to others."""

        def on_input(change, _, args):
            return change(args[0][0])[None], *args[1:]

        def on_output(change, _, __, out):
            is_bare = isinstance(out, torch.Tensor)
            return change(out[0])[None] if is_bare else (change(out[0][0])[None], *out[1:])

        with ExitStack() as hooks:
            for site, block, change in changes:
                module = self.module(site, block)
                if site in ("residual", "head", "mlp_in"):
                    hooks.enter_context(module.register_forward_pre_hook(partial(on_input, change)))
                else:
                    hooks.enter_context(module.register_forward_hook(partial(on_output, change)))
            return self.model(torch.tensor([ids]), use_cache=False).logits[0, -1]

    def read(self, ids, sites, changes=()):
        seen = {}
        places = [(site, block) for site in sites for block in range(len(self.blocks))]
        self.logits(ids, [*changes, *((*at, partial(seen.setdefault, at)) for at in places)])
        return {place: values.detach() for place, values in seen.items()}

    def moving(self, site, block, head, given, positions=slice(None), share=1.0):
        """Return the change that moves one part's values by a share of the way to `given`."""

        def change(own):
            is_moved = torch.zeros_like(own)
            is_moved[positions, self.units(site, head)] = 1
            return own + share * is_moved * (given - own)

        return site, block, change

    def patch(self, source, target, site, block, head, positions=slice(None), share=1.0):
        if site == "pattern":
            outputs = self.model(torch.tensor([source]), output_attentions=True)
            shared = head * self.n_shared // self.n_heads
            values = self.read(target, ["v"])["v", block][:, self.units("v", shared)]
            site, given = "head", (outputs.attentions[block][0, head] @ values).tile(self.n_heads)
        else:
            given = self.read(source, [site])[site, block]
        return self.logits(target, [self.moving(site, block, head, given, positions, share)])

    def path(self, source, target, block, head, receivers):
        """Wang et al.'s passes. A receiver is (block, head, site), and none means the logits."""
        frozen = [self.moving(*at, None, own) for at, own in self.read(target, ["head"]).items()]
        sent = self.moving("head", block, head, self.read(source, ["head"])["head", block])
        if not receivers:
            return self.logits(target, [*frozen, sent])
        got = self.read(target, "qkv", [*frozen, sent])
        return self.logits(target, [self.moving(s, n, h, got[s, n]) for n, h, s in receivers])

    def graph_pass(self, ids, stream_of, embedding=None):
        """Return the logits and each sender's output, when each receiver has its own stream.

        `stream_of(receiver, outputs)` takes the outputs of the senders that reach the receiver.
        """
        outputs, seen = {}, {}

        def embed(own):
            outputs["embedding"] = own if embedding is None else embedding
            return outputs["embedding"]

        def normed(n, which, stream):
            name = NORMS.get(self.family, ("input_layernorm", "post_attention_layernorm"))[which]
            if name and getattr(self.blocks[n], name) is None:  # One norm serves both.
                name = "input_layernorm"
            return self.blocks[n].get_submodule(name)(stream) if name else stream

        def project(site, n, own):
            own = own.clone()
            for head in self.heads(site):
                stream, units = stream_of(f"{n}.{head}:{site}", outputs), self.units(site, head)
                own[:, units] = self.module(site, n).forward(normed(n, 0, stream))[:, units]
            return own

        def send_heads(n, own):
            linear, heads = self.module("head", n).forward, seen[n]
            bias, total = linear(0 * heads), linear(heads)
            for head in range(self.n_heads):
                alone = torch.zeros_like(heads)
                alone[:, self.units("head", head)] = heads[:, self.units("head", head)]
                part = linear(alone) - bias + bias / self.n_heads
                if self.family in ("gemma2", "olmo2"):
                    gain = self.module("attn", n).weight + (self.family == "gemma2")
                    variance = total.square().mean(-1, keepdim=True)
                    part = part * gain / (variance + self.model.config.rms_norm_eps).sqrt()
                outputs[f"{n}.{head}"] = part
            return own

        def feed_mlp(n, _):
            hidden = [f"{n}.{head}" for head in range(self.n_heads) if self.is_parallel]
            reaching = {name: values for name, values in outputs.items() if name not in hidden}
            return normed(n, 1, stream_of(f"mlp{n}", reaching))

        changes = [("residual", 0, embed), ("last", -1, lambda _: stream_of("logits", outputs))]
        for n in range(len(self.blocks)):
            changes += [(site, n, partial(project, site, n)) for site in "qkv"]
            changes += [("head", n, partial(seen.setdefault, n))]
            changes += [("attn", n, partial(send_heads, n)), ("mlp_in", n, partial(feed_mlp, n))]
            changes += [("mlp", n, partial(outputs.setdefault, f"mlp{n}"))]
        return self.logits(ids, changes), outputs

    def sender_outputs(self, ids):
        with torch.no_grad():
            return self.graph_pass(ids, lambda _, outputs: sum(outputs.values()))[1]

    def circuit_logits(self, prompt, contrast, kept):
        """`kept` holds pairs of a sender and a receiver."""
        baseline = self.sender_outputs(contrast)

        def stream_of(receiver, outputs):
            return sum((outputs if (s, receiver) in kept else baseline)[s] for s in outputs)

        return self.graph_pass(prompt, stream_of)[0]

    def edge_scores(self, prompt, contrast, measure, share):
        """Return the score by sender and receiver, this far from the contrast's embedding."""
        (given, own), streams = map(self.sender_outputs, (prompt, contrast)), {}

        def stream_of(receiver, outputs):
            streams[receiver] = sum(outputs.values()).clone().requires_grad_(), list(outputs)
            return streams[receiver][0]

        embedding = own["embedding"].lerp(given["embedding"], share)
        value = measure(self.graph_pass(contrast, stream_of, embedding)[0])
        gradients = torch.autograd.grad(value, [stream for stream, _ in streams.values()])
        return {
            (sender, receiver): float(((given[sender] - own[sender]) * gradient).sum())
            for (receiver, (_, senders)), gradient in zip(streams.items(), gradients, strict=True)
            for sender in senders
        }
