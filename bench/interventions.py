"""Time 20 late-layer ablations beside nnsight and TransformerLens, and an encoder beside a hook."""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path

import limits
import numpy as np
import torch
from comparing import preloaded, print_times, runs_of, time_ingest
from peer_capture import BATCH_TOKENS, batches
from peers import DEFAULT_PYTHON, start_peer, timed
from prose import corpus, prose
from texts import require_equal, unchecked
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import fcdb

N_ABLATIONS = 20
DECODERS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]
ENCODERS = ["sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-uncased"]


def late_heads(config):
    """Return the block and head of each ablation, from the last block backwards."""
    n_heads, last = config.num_attention_heads, config.num_hidden_layers - 1
    return [(last - n // n_heads, n % n_heads) for n in range(N_ABLATIONS)]


def ablations(name, folder, arguments):
    """Both sides give each token's log-probability and KL. Only fcdb also stores them."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer, heads = AutoTokenizer.from_pretrained(name), late_heads(model.config)
    texts, seconds = corpus(tokenizer, arguments.tokens), defaultdict(list)
    edits = {
        f"{n:02d}": fcdb.Edit("head_out", b, "zero", heads=h) for n, (b, h) in enumerate(heads)
    }
    peers = {
        p: start_peer(arguments.python, "peer_ablation.py", p, name) for p in arguments.against
    }
    for ask in peers.values():  # So that none is still loading while another is timed.
        ask([[1, 2, 3]], heads[:1])
    for _ in range(arguments.repeats):
        captured, exp = time_ingest(preloaded(model, tokenizer), texts, folder, layers=heads[-1][0])
        with unchecked():
            took, _ = timed(
                lambda e=exp: e.intervene(edits, model=model, control=False, quiet=True)
            )
        seconds["fcdb"].append(took)
        seconds["fcdb, with its ingest"].append(took + captured)
        ours = exp.sql("""SELECT logprob, kl FROM interventions WHERE position > 0
                          ORDER BY intervention, query_id, position""").df()
        runs = [ids for *_, ids in runs_of(exp)]
        for peer, ask in peers.items():
            took, theirs = ask(runs, heads)
            seconds[peer].append(took)
            np.testing.assert_allclose(ours, theirs, atol=1e-3)
    print_times(f"{N_ABLATIONS} ablations in {name}, on {sum(map(len, runs)):,} tokens", seconds)


def hook(model, tokenizer, texts):
    """Return the last block's output at every token: sorted, batched, masked and fused."""
    runs, states = tokenizer(texts).input_ids, {}

    def keep(_, __, output):
        states.update({n: row[: len(runs[n])] for n, row in zip(batch, output, strict=True)})

    with model.encoder.layer[-1].register_forward_hook(keep):
        for batch in batches(runs, BATCH_TOKENS):
            model(**tokenizer.pad({"input_ids": [runs[n] for n in batch]}, return_tensors="pt"))
    return torch.cat([states[n] for n in range(len(runs))]).numpy()


def encoder(name, folder, arguments):
    model, tokenizer = AutoModel.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    source, seconds = preloaded(model, tokenizer), defaultdict(list)
    time_ingest(source, ["Warm up."], folder)
    n_texts = arguments.texts * 384**2 // model.config.hidden_size**2
    texts = [f"{n}. {prose(1 + n % 3, n)}" for n in range(n_texts)]
    for _ in range(arguments.repeats):
        with unchecked():
            took, exp = time_ingest(source, texts, folder, layers=-1)
        seconds["fcdb"].append(took)
        took, expected = timed(hook, model, tokenizer, texts)
        seconds["the hook"].append(took)
    require_equal(exp.token_states().values, expected)
    print_times(
        f"The last layer of {name}: {len(texts):,} texts, {len(expected):,} tokens", seconds
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--decoders", nargs="*", default=DECODERS)
    parser.add_argument("--encoders", nargs="*", default=ENCODERS)
    parser.add_argument("--against", nargs="*", default=["nnsight", "TransformerLens"])
    parser.add_argument("--tokens", type=int, default=2000, help="The size of the ablated corpus.")
    parser.add_argument("--texts", type=int, default=1000, help="The number of texts for MiniLM.")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--python", default=DEFAULT_PYTHON, help="The peers' interpreter.")
    parser.add_argument("--same-kernels", action="store_true", help="As on Intel: no oneDNN.")
    arguments = parser.parse_args()
    if arguments.same_kernels:
        limits.use_torchs_kernels()
    with tempfile.TemporaryDirectory(prefix="fcdb-bench-", dir=".") as name:
        for case, models in ((encoder, arguments.encoders), (ablations, arguments.decoders)):
            for model in models:
                case(model, Path(name).resolve() / "db", arguments)


if __name__ == "__main__":
    main()
