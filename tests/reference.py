"""The independent answer: one plain transformers pass per run, sharing no code with fcdb."""

import json
import sys
from collections import defaultdict
from contextlib import contextmanager
from functools import partial
from os.path import commonprefix

import numpy as np
import pytest
import torch
import xarray as xr


def expected_tokens(tokenizer, query):
    """Token ids by run, without the control run's last token."""

    def both(prompt):
        join = "" if prompt.endswith("\n") else " "
        return [tokenizer(prompt + join + query[a]).input_ids for a in ("correct", "incorrect")]

    correct, incorrect = both(query["prompt"])
    stem = commonprefix([correct, incorrect])
    runs = {"query": stem, "correct": correct, "incorrect": incorrect, "control": stem}
    if query.get("contrast_prompt"):
        runs["contrast"] = commonprefix(both(query["contrast_prompt"]))
    return runs


def decoder_of(model):
    return getattr(model.get_decoder(), "model", model.get_decoder())  # Llama 4 gives itself.


def plain_pass(model, token_ids):
    """States (layer, token, unit), attention (block, head, token, source) and logits."""
    decoder = decoder_of(model)
    names = ("norm", "norm_f", "ln_f", "final_layer_norm", "final_layernorm", "embedding_norm")
    final_norm = next(getattr(decoder, name) for name in names if hasattr(decoder, name))
    before_norm = []
    hook = final_norm.register_forward_pre_hook(lambda _, args: before_norm.append(args[0]))
    with hook, torch.no_grad():
        ids = torch.tensor([list(token_ids)], device=model.device)
        output = model(ids, output_hidden_states=True, output_attentions=True)
    hidden = torch.cat([*output.hidden_states[:-1], *before_norm])
    parts = (hidden, torch.cat(output.attentions), output.logits[0])
    return tuple(part.float().cpu().numpy() for part in parts)


def relative_error(got, expected):
    """The worst vector's error, relative to its length."""
    got, expected = np.asarray(got), np.asarray(expected)
    assert got.shape == expected.shape
    return (np.linalg.norm(got - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()


def read_runs(exp):
    """Return a stand-in for `exp.run` that reads the store once, and is checked against it once."""
    padded, is_checked = exp.dataset().compute(), False

    def run(query_id, name):
        nonlocal is_checked
        one = padded.sel(query=query_id, run=name)
        own = dict.fromkeys(("token", "source"), slice(int(one.n_tokens)))
        one = one.isel(own, missing_dims="ignore")
        if not is_checked and one.n_tokens > one.n_stem:
            is_checked = True
            xr.testing.assert_equal(one, exp.run(query_id, name))
        return one

    return run


def assert_matches_plain_passes(exp, model, tokenizer, queries, tolerance=1e-3):
    stored_run = read_runs(exp) if len(queries) > 1 else exp.run
    readouts = {readout: exp.states(readout).compute() for readout in ("answer", "end")}
    for query in queries:
        runs = expected_tokens(tokenizer, query)
        for name, expected_ids in runs.items():
            run = stored_run(query["id"], name)
            ids = run.token_id.values.tolist()
            assert (ids[:-1] if name == "control" else ids) == expected_ids
            hidden, attention, logits = plain_pass(model, ids)
            assert relative_error(run.hidden, hidden) < tolerance
            assert relative_error(run.attention, attention) < tolerance
            assert relative_error(exp.lens(run.hidden.isel(layer=-1)), logits) < tolerance
            answer = -1 if name in ("query", "contrast") else len(runs["query"])
            for readout, position in (("answer", answer), ("end", -1)):
                stored = readouts[readout].sel(query=query["id"], run=name)
                np.testing.assert_array_equal(stored, run.hidden.isel(token=position))


def _first_of(module, *names):
    return next((getattr(module, name) for name in names if hasattr(module, name)), None)


def plain_sites(model, token_ids, paths=()):
    """By site and layer, the values (token, unit) that hooks on the usual modules see."""
    decoder, found, hooks = decoder_of(model), defaultdict(dict), []

    def keep(site, layer, is_input, _, args, output):
        if is_input and not args:  # A mixer that is not an MLP is called by keyword.
            return
        values = args[0] if is_input else output[0] if isinstance(output, tuple) else output
        found[site][layer] = values.reshape(len(token_ids), -1).float().numpy().copy()

    def keep_routing(layer, router, _, output):
        if len(output) == 2:  # Llama 4
            weights, logits = output
        else:
            logits, scores, chosen = output
            weights = torch.zeros_like(logits).scatter(1, chosen, scores)
        found["expert_weights"][layer] = weights.numpy()
        if not hasattr(router, "proj"):  # Gemma 4's router returns probabilities.
            found["router"][layer] = logits.numpy()

    for layer, block in enumerate(blocks := _first_of(decoder, "layers", "h")):
        mixer = _first_of(block, "self_attn", "attn", "attention", "linear_attn", "conv", "mixer")
        mlp = _first_of(block, "mlp", "feed_forward", "mixer")
        added = (mixer, mlp)
        if hasattr(block, "post_feedforward_layernorm"):  # Each is normed before it is added.
            added = (block.post_attention_layernorm, block.post_feedforward_layernorm)
        modules = {
            "attn_out": added[0],
            "mlp_out": added[1],
            "mlp_act": _first_of(mlp, "down_proj", "c_proj", "dense_4h_to_h", "fc2", "w2"),
            "head_out": _first_of(mixer, "o_proj", "c_proj", "dense", "out_proj"),
            "mlp_in": mlp,
            "resid_mid": _first_of(block, "pre_feedforward_layernorm", "ln_2", "ffn_norm"),
            "router": _first_of(_first_of(block, "router"), "proj"),
        }
        if modules["resid_mid"] is None:  # OLMo 2 has no norm before its MLP.
            has_norm = not hasattr(block, "post_feedforward_layernorm")
            modules["resid_mid"] = _first_of(block, "post_attention_layernorm") if has_norm else mlp
        inner = dict(block.named_modules())
        modules |= {site: inner.get(site.removeprefix("module:")) for site in paths}
        if hasattr(block, "self_attention"):  # BLOOM's sublayers add the residual themselves.
            projection = block.self_attention.dense
            modules |= {"attn_out": projection, "head_out": projection}
            modules["mlp_out"] = mlp.dense_4h_to_h
        for site, module in modules.items():
            if module is not None:
                is_input = site in ("mlp_act", "head_out", "mlp_in", "resid_mid")
                hooks.append(module.register_forward_hook(partial(keep, site, layer, is_input)))
        if (router := _first_of(mlp, "router", "gate") or _first_of(block, "router")) is not None:
            hooks.append(router.register_forward_hook(partial(keep_routing, layer)))
    with spying_on_attention(model) as inputs:
        found["resid"] = dict(enumerate(plain_pass(model, token_ids)[0]))
    blocks = [n for n, block in enumerate(blocks) if any(m in inputs for m in block.modules())]
    for layer, tensors in zip(blocks, inputs.values(), strict=True):
        for site, values in zip("qkv", tensors, strict=True):
            found[site][layer] = values[0].transpose(0, 1).flatten(1).float().numpy()
    for hook in hooks:
        hook.remove()
    return found


@contextmanager
def spying_on_attention(model, change=lambda module, *inputs: inputs):
    """Yield a dict that gains each attention module's queries, keys and values, after `change`."""
    sources = {sys.modules[type(module).__module__] for module in model.modules()}
    seen = {}

    def spy(eager, module, query, key, value, *args, **kwargs):
        seen[module] = change(module, query, key, value)
        return eager(module, *seen[module], *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        for source in sources:
            if eager := getattr(source, "eager_attention_forward", None):
                patch.setattr(source, "eager_attention_forward", partial(spy, eager))
        yield seen


def assert_sites_match_plain_hooks(exp, model, tolerance=1e-3):
    """Every stored site of every run, against hooks on that run alone."""
    for query_id, name in exp.sql("select query_id, run from runs").fetchall():
        run = exp.run(query_id, name)
        paths = [site for site in exp.manifest.settings.sites if site.startswith("module:")]
        expected = plain_sites(model, run.token_id.values.tolist(), paths)
        for capture in (c for c in exp.manifest.stored if c.axis == "token"):
            got = run[capture.variable].sel(layer=list(capture.layers)).values
            wanted = np.stack([expected[capture.site][layer] for layer in capture.layers])
            assert relative_error(got.reshape(wanted.shape), wanted) < tolerance, capture.site


def methods(exp):
    """Return the names of the runners that computed an experiment."""
    return {json.loads(file.read_text())["method"] for file in exp.path.glob("commits/*.json")}
