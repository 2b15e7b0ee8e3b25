"""Time fcdb on a GPU beside plain code, and check that both give the same values.

Nothing is downloaded: the weights are random, and the tokenizer is that of the tests. A wrong
value is an error. A missed target is only reported.
"""

import argparse
import gc
import runpy
import shutil
import tempfile
from contextlib import ExitStack, suppress
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import limits
import numpy as np
import torch
from circuits import indirect_objects, task_for_peer
from comparing import (
    array_bytes,
    emptied,
    largest_difference,
    preloaded,
    runs_of,
    time_ingest,
    unique_tokens,
)
from large import SHAPES, SIZES
from peer_capture import papers_loop
from peer_patching import logit_diffs, padded_left
from peers import timed
from prose import corpus, prose
from residual_sweep import patched_values, task_for_peers
from transformers import AutoConfig, AutoModelForCausalLM

import fcdb
from fcdb.model.hardware import GPU_PASS_TOKENS
from fcdb.queries import builtin_queries
from fcdb.store.same_model import TOLERANCES, state_errors


class Work(NamedTuple):
    """The size of each case."""

    one_layer_tokens: int
    every_layer_tokens: int
    streamed_tokens: int
    long_length: int
    n_long: int
    n_pairs: int
    n_residual: int
    n_path: int
    disk_bytes: int


# An A100 should compute about 20,000 tokens a second in all of Qwen3-4B in bfloat16, and 6,000 in
# Qwen2-1.5B in float32. Every layer of the first takes 380 kB a token before compression. So no
# timed call should take more than half a minute, even with a disk of 1 GB/s.
FULL = Work(1_000_000, 80_000, 65_000, 8192, 24, 300, 32, 4, 2**32)
TINY = Work(500, 500, 500, 200, 2, 4, 3, 2, limits.FILE_BYTES)
# The corpus repeats its lengths after this many texts.
N_FIRST = 9
N_CHECKED = 8
TARGET_TOKENS_PER_SECOND, TARGET_DISK_SHARE = 12_000, 0.8
# In half precision, both sides round.
HALF_TOLERANCE = 2 * TOLERANCES["bfloat16"]


class Setup(NamedTuple):
    """What every case is given. `source` is `model` with its weights already hashed."""

    model: torch.nn.Module
    source: object
    work: Work
    folder: Path
    disk_rate: float

    @property
    def middle(self):
        return self.model.config.num_hidden_layers // 2

    def ingest(self, queries, **options):
        dtype = str(self.model.dtype).removeprefix("torch.")
        return time_ingest(self.source, queries, self.folder, dtype=dtype, **options)


def random_model(shape, dtype, tokenizer, device):
    family, sizes = SHAPES[shape]
    settings = dict(zip(SIZES, sizes, strict=True)) | {"dtype": dtype}
    config = AutoConfig.for_model(family, max_position_embeddings=2**15, **settings)
    config.vocab_size = max(config.vocab_size, len(tokenizer))
    # At the usual scale, a deep random model is chaotic, and rounding alone parts two passes.
    config.initializer_range = 0.25 * config.hidden_size**-0.5
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, attn_implementation="sdpa").eval()


def report(name, value, target, form):
    verdict = "met" if value >= target else "MISSED"
    print(f"  {name:<34}{value:>9{form}}   target {target:>7{form}}   {verdict}", flush=True)


def time_growth(setup, queries, **options):
    """Ingest the first few queries, and time adding the others.

    The first call writes the lens and checks the model. A real corpus would hide that cost, but it
    would be much of these short runs. Returns the seconds, the tokens and the bytes that the second
    call added, and the experiment.
    """
    rows = [{"id": str(n), **query} for n, query in enumerate(queries)]
    start_up, exp = setup.ingest(rows[: min(N_FIRST, len(rows) // 2)], **options)
    tokens_before, bytes_before = unique_tokens(exp), array_bytes(exp)
    options |= {"name": exp.name, "dtype": "bfloat16", "quiet": True}
    took, exp = timed(partial(fcdb.open(setup.folder).ingest, setup.source, rows, **options))
    n_tokens, n_bytes = unique_tokens(exp) - tokens_before, array_bytes(exp) - bytes_before
    print(
        f"  {start_up:.1f} s to start the experiment, then {took:.1f} s to add {n_tokens:,} tokens "
        f"in {n_bytes / 1e9:.1f} GB"
    )
    return took, n_tokens, n_bytes, exp


def as_rows(texts):
    return [{"text": text} for text in texts]


def sample(items):
    return items[:: max(len(items) // N_CHECKED, 1)]


def hook(model, runs, layer):
    """Return each run's states at a layer, on the host: fused attention, and stopping early."""
    states = []

    def keep(_, args):
        states.append(args[0][0].cpu())
        raise StopIteration

    with torch.no_grad(), model.model.layers[layer].register_forward_pre_hook(keep):
        for ids in runs:
            with suppress(StopIteration):
                model.model(torch.tensor([ids], device=model.device), use_cache=False)
    return states


def require_plain_states(exp, model, layers):
    for query_id, name, ids in sample(runs_of(exp)):
        stored = exp.run(query_id, name).hidden
        for layer in layers:
            expected = hook(model, [ids], layer)[0].float().numpy()
            assert state_errors(stored.sel(layer=layer).values, expected).max() < HALF_TOLERANCE


def one_layer(setup):
    """One layer of a corpus"""
    texts = corpus(setup.source.tokenizer, setup.work.one_layer_tokens)
    took, n_tokens, _, exp = time_growth(setup, as_rows(texts), layers=setup.middle)
    require_plain_states(exp, setup.model, [setup.middle])
    n_all = unique_tokens(exp)
    bare = limits.bare_forward(setup.model, n_all, len(texts), GPU_PASS_TOKENS, setup.middle)
    report("share of the bare pass's speed", bare * n_tokens / n_all / took, 0.9, ".0%")


def long_texts(setup):
    """One layer of long texts, with the start-up check"""
    length, tokenizer = setup.work.long_length, setup.source.tokenizer
    texts = [f"{n}. {prose(length // 10, n)}" for n in range(setup.work.n_long)]
    took, exp = setup.ingest(texts, layers=setup.middle, max_tokens=length)
    require_plain_states(exp, setup.model, [setup.middle])
    assert {len(ids) for *_, ids in runs_of(exp)} == {length}

    def plain():
        return hook(setup.model, [ids[:length] for ids in tokenizer(texts).input_ids], setup.middle)

    theirs, _ = timed(plain)
    print(f"  {len(texts)} texts of {length:,} tokens: fcdb {took:.1f} s, the hook {theirs:.1f} s")
    report("speed against a hook with SDPA", theirs / took, 1, ".2f")


def every_layer(setup, store_dtype="float32"):
    """Every layer of a corpus"""
    texts = corpus(setup.source.tokenizer, setup.work.every_layer_tokens)
    took, n_tokens, n_bytes, exp = time_growth(setup, as_rows(texts), store_dtype=store_dtype)
    require_plain_states(exp, setup.model, [0, setup.middle, len(setup.model.model.layers) - 1])
    n_all = unique_tokens(exp)
    bare_rate = n_all / limits.bare_forward(setup.model, n_all, len(texts), GPU_PASS_TOKENS)
    disk_seconds = n_bytes / setup.disk_rate
    print(
        f"  That is {disk_seconds / took:.0%} of the disk's rate. "
        f"The bare pass does {bare_rate:,.0f} tokens a second."
    )
    target = min(TARGET_TOKENS_PER_SECOND, TARGET_DISK_SHARE * n_tokens / disk_seconds)
    report("tokens a second", n_tokens / took, target, ",.0f")


def every_layer_in_int8(setup):
    """Every layer of a corpus, stored as int8"""
    every_layer(setup, "int8")


def pair_queries(n_pairs):
    return [
        {"prompt": f"Case {n}. {q.prompt}", "correct": q.correct, "incorrect": q.incorrect}
        for n, q in enumerate(islice(cycle(builtin_queries()), n_pairs))
    ]


def pairs(setup):
    """Every layer and attention weight of pairs"""
    model, n_pairs = setup.model, setup.work.n_pairs
    took, n_tokens, n_bytes, exp = time_growth(setup, pair_queries(n_pairs), control=False)
    runs, out = sample(runs_of(exp)), emptied(setup.folder.with_name("loop"))
    model.set_attn_implementation("eager")  # A fused kernel returns no weights.
    _, layout = timed(papers_loop(model), [ids for *_, ids in runs], out)
    model.set_attn_implementation("sdpa")
    assert largest_difference(exp, runs, layout, out, model.dtype) < HALF_TOLERANCE
    n_all = unique_tokens(exp)
    bare = limits.bare_forward(model, n_all, n_pairs, GPU_PASS_TOKENS) * n_tokens / n_all
    disk_seconds = n_bytes / setup.disk_rate
    print(f"  That is {disk_seconds / took:.0%} of the disk's rate.")
    target = min(0.85, TARGET_DISK_SHARE * bare / disk_seconds)
    report("share of the bare pass's speed", bare / took, target, ".0%")


def run_padded(model, runs, **options):
    ids, mask = (part.to(model.device) for part in padded_left(runs))
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    return model(ids, mask, positions, use_cache=False, logits_to_keep=1, **options)


def pass_for_each_layer(model, sources, targets, answers):
    """Return (query, layer): the logit difference with the source's last state at that layer."""

    def replace(state, _, args):
        args[0][:, -1] = state[:, -1]

    states = run_padded(model, sources, output_hidden_states=True).hidden_states
    answers, results = torch.tensor(answers, device=model.device), []
    for block, state in zip(model.model.layers, states, strict=False):
        with block.register_forward_pre_hook(partial(replace, state)):
            results.append(logit_diffs(run_padded(model, targets).logits, answers))
    return torch.stack(results, 1).cpu().numpy()


def pass_for_each_block(model, sources, targets, answers):
    """Return (query, block and head): the logit difference with that head's output from the source.

    All other heads are held at the target's values. A pass has a copy of the targets for each head.
    """
    projections = [block.self_attn.o_proj for block in model.model.layers]
    n_heads = model.config.num_attention_heads

    def run(runs, visit):
        with ExitStack() as hooks:
            for projection in projections:
                hooks.enter_context(projection.register_forward_pre_hook(visit))
            return run_padded(model, runs).logits

    def head_outputs(runs):
        outputs = {}
        run(runs, lambda module, args: outputs.update({module: args[0]}))
        return {module: z.unflatten(-1, (n_heads, -1)) for module, z in outputs.items()}

    def replace(sender, module, _):
        copies = own[module].repeat(n_heads, 1, 1, 1, 1)
        for head in range(n_heads) if module is sender else ():
            copies[head, :, :, head] = given[module][:, :, head]
        return copies.flatten(0, 1).flatten(-2)

    given, own = head_outputs(sources), head_outputs(targets)
    answers, results = torch.tensor(answers * n_heads, device=model.device), []
    for sender in projections:
        logits = run(targets * n_heads, partial(replace, sender))
        results.append(logit_diffs(logits, answers).view(n_heads, -1))
    return torch.cat(results).T.cpu().numpy()


def time_sweep(setup, exp, sweep, **options):
    options |= {"model": setup.model, "tokenizer": setup.source.tokenizer, "quiet": True}
    patch = partial(exp.patch, sweep, **options)
    patch()  # The first call checks the model.
    shutil.rmtree(exp.path / "results")
    return timed(patch)[0]


def report_sweep(took, values, theirs, expected):
    # One patch may move the logits little, so the error is held to what the patches change.
    assert np.abs(values - expected).max() < 0.02 * np.ptp(expected, axis=1).max()
    print(f"  {expected.size:,} patches: fcdb {took:.1f} s, plain hooks {theirs:.1f} s")
    report("speed against batched hooks", theirs / took, 1, ".2f")


def residual_sweep(setup):
    """A residual sweep"""
    _, exp = setup.ingest(pair_queries(setup.work.n_residual), attention="none")
    took = time_sweep(setup, exp, "residual", readout="end", reverse=False)
    peer = timed(pass_for_each_layer, setup.model, *task_for_peers(exp, "end"))
    report_sweep(took, patched_values(exp, setup.work.n_residual), *peer)


def path_sweep(setup):
    """A path sweep of every head"""
    tokenizer = setup.source.tokenizer

    def is_aligned(query):
        ids = tokenizer([query["prompt"], query["contrast_prompt"]]).input_ids
        return len(ids[0]) == len(ids[1])

    queries = list(filter(is_aligned, indirect_objects(200)))[: setup.work.n_path]
    _, exp = setup.ingest(queries, attention="none")
    took = time_sweep(setup, exp, "path", site="head")
    peer = timed(pass_for_each_block, setup.model, *task_for_peer(exp))
    listed = """SELECT patched FROM patching WHERE metric = 'logit_diff'
                ORDER BY query_id, layer, head"""
    values = exp.sql(listed).df()["patched"].to_numpy()
    report_sweep(took, values.reshape(len(queries), -1), *peer)


def streaming(setup):
    """The last layer of a corpus from a checkpoint, with its loading"""
    checkpoint, tokenizer = setup.folder.with_name("checkpoint"), setup.source.tokenizer
    setup.model.save_pretrained(checkpoint)
    tokenizer.save_pretrained(checkpoint)
    texts, device = corpus(tokenizer, setup.work.streamed_tokens), setup.model.device.type
    ingest = partial(time_ingest, checkpoint, folder=setup.folder, layers=-1, device=device)
    ingest(texts[:1])  # Both timed calls then find the checkpoint hashed, and in the file cache.
    resident, exp = ingest(texts)
    expected = exp.token_states().values
    streamed, exp = ingest(texts, device_map="disk")
    assert state_errors(exp.token_states().values, expected).max() < TOLERANCES["float32"]
    shutil.rmtree(checkpoint)
    print(f"  {len(expected):,} tokens: streamed {streamed:.1f} s, resident {resident:.1f} s")
    report("share of the resident model's speed", resident / streamed, 0.7, ".0%")


# In bfloat16, rounding would hide one head's effect. A smaller model fits 24 GB in float32.
CASES = {
    ("qwen3-4b", "bfloat16"): {
        "layer": one_layer,
        "long": long_texts,
        "layers": every_layer,
        "int8": every_layer_in_int8,
        "pairs": pairs,
    },
    ("qwen2-1.5b", "float32"): {
        "residual": residual_sweep,
        "path": path_sweep,
        "streaming": streaming,
    },
}


def measure(shape, dtype, cases, folder, disk_rate, arguments):
    make_tokenizer = runpy.run_path(Path(__file__).parents[1] / "tests/tiny.py")["make_tokenizer"]
    tokenizer = make_tokenizer(sentencepiece=False)
    model = random_model(shape, dtype, tokenizer, arguments.device)
    work = TINY if arguments.tiny else FULL
    setup = Setup(model, preloaded(model, tokenizer), work, folder / "db", disk_rate)
    setup.ingest(["Warm up."])
    for case in cases:
        print(f"{case.__doc__} ({shape}, {dtype})", flush=True)
        case(setup)


def main(argv=None):
    names = [name for cases in CASES.values() for name in cases]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=names, default=names)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tiny", action="store_true", help="Only show that the benchmark runs.")
    parser.add_argument("--folder", default=".", help="A folder on the disk to measure.")
    arguments = parser.parse_args(argv)
    if arguments.device == "cuda":
        if not torch.cuda.is_available():
            raise SystemExit("torch finds no CUDA device, so nothing was measured.")
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory(prefix="fcdb-bench-", dir=arguments.folder) as name:
        folder = Path(name).resolve()
        disk_rate = limits.disk_rate(folder, (TINY if arguments.tiny else FULL).disk_bytes)
        print(f"The disk writes {disk_rate / 1e9:.2f} GB/s.")
        for (shape, dtype), cases in CASES.items():
            if chosen := [case for name, case in cases.items() if name in arguments.cases]:
                shape_used = "tiny" if arguments.tiny else shape
                measure(shape_used, dtype, chosen, folder, disk_rate, arguments)
                gc.collect()  # So that the next model has the GPU to itself.
                torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
