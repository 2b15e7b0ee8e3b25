"""Putting every state and attention weight on disk without fcdb.

The batched peers sort runs by length, pad on the right, which needs no mask, and skip the LM head
if they can. They write raw bytes, with no checksum or compression.
"""

import os
import sys
from functools import partial
from pathlib import Path

import torch
from peers import serve
from transformers import AutoModelForCausalLM

# On two cores, 512 to 2,048 are alike, and 256 and 4,096 are slower.
BATCH_TOKENS = 1024


def load(name):
    return AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager"
    )


def with_outputs(model, forward):
    def run(ids):
        # The last of `hidden_states` has been through the final norm.
        last = []
        with model.model.norm.register_forward_pre_hook(lambda _, args: last.append(args[0])):
            output = forward(
                ids.to(model.device),
                output_hidden_states=True,
                output_attentions=True,
                use_cache=False,
            )
        return [*output.hidden_states[:-1], *last], output.attentions

    return run


def transformer_lens(name):
    from transformer_lens import TransformerBridge

    model = TransformerBridge.boot_transformers(name, device="cpu", dtype=torch.float32)
    blocks = [f"blocks.{block}" for block in range(model.cfg.n_layers)]
    states = [*(f"{block}.hook_in" for block in blocks), f"{blocks[-1]}.hook_out"]
    patterns = [f"{block}.attn.hook_pattern" for block in blocks]

    def run(ids):
        _, cache = model.run_with_cache(
            ids, names_filter=states + patterns, logits_to_keep=1, use_cache=False
        )
        return [cache[hook] for hook in states], [cache[hook] for hook in patterns]

    return run


def nnsight(name):
    from nnsight import NNsight, save

    decoder = NNsight(load(name).model)

    def run(ids):
        with decoder.trace(ids, use_cache=False):
            states, patterns = save([]), save([])
            for block in decoder.layers:
                states.append(block.input)
                patterns.append(block.self_attn.output[1])
            states.append(decoder.layers[-1].output)
        return states, patterns

    return run


def interp_engine(name):
    from interp_engine import Address, capture, load_model

    options = {"backend": "eager", "device": "cpu", "dtype": "float32"}
    model = load_model(name, attn_implementation="eager", **options)
    blocks = range(model.n_layers)
    states = [*(Address("resid_pre", n) for n in blocks), Address("resid_post", blocks[-1])]
    patterns = [Address("attn_probs", n) for n in blocks]

    def run(ids):
        cache = capture(model, ids, states + patterns)
        return [cache[point] for point in states], [cache[point] for point in patterns]

    return run


def batches(runs, max_tokens):
    order = sorted(range(len(runs)), key=lambda place: -len(runs[place]))
    while order:
        size = max(max_tokens // len(runs[order[0]]), 1)
        yield order[:size]
        order = order[size:]


def store(run, max_tokens, runs, folder):
    """Returns, for each batch's file, the places of the runs in it."""
    layout = list(batches(runs, max_tokens))
    for number, places in enumerate(layout):
        width = len(runs[places[0]])
        ids = torch.tensor([runs[place] + [0] * (width - len(runs[place])) for place in places])
        states, patterns = run(ids)
        with Path(folder, str(number)).open("wb") as file:
            for tensor in (*states, *patterns):
                file.write(tensor.contiguous().view(torch.uint8).cpu().numpy())
    for path in Path(folder).iterdir():
        with path.open("rb") as file:
            os.fsync(file)
    return layout


def batched_transformers(model):
    return partial(store, with_outputs(model, model.model), BATCH_TOKENS)


def papers_loop(model):
    """One ordinary call of the model for each run."""
    return partial(store, with_outputs(model, model), 1)


PEERS = {
    "transformers": lambda name: batched_transformers(load(name)),
    "TransformerLens": lambda name: partial(store, transformer_lens(name), BATCH_TOKENS),
    "nnsight": lambda name: partial(store, nnsight(name), BATCH_TOKENS),
    "interp-engine": lambda name: partial(store, interp_engine(name), BATCH_TOKENS),
    "the paper's loop": lambda name: papers_loop(load(name)),
}

if __name__ == "__main__":
    serve(PEERS[sys.argv[1]](sys.argv[2]))
