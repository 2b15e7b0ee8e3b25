"""That a sweep's kernels and waits grow with its passes, and not with the cells that it patches."""

import re

import numpy as np
import pytest
import tiny
import torch
from kernel_counts import counting
from pretend_gpu import PretendGpus

import fcdb
from fcdb.model import hardware
from fcdb.model.torch_backend import TorchBackend

QUERIES = [
    {
        "id": word,
        "prompt": f"It is {word} in the bank and it is",
        "contrast_prompt": f"It is {word} in a bank or it is",
        "correct": "his",
        "incorrect": "not",
    }
    for word in ["one", "the", "a", "it", "is", "not", "in", "or"]
]
N_BLOCKS = 6
VECTOR = np.random.default_rng(0).normal(size=tiny.SIZES["hidden_size"])


def patch(sweep, **options):
    return lambda exp, **given: exp.patch(sweep, **options, **given).rows


def steer(**options):
    return lambda exp, **given: exp.steer(VECTOR, range(N_BLOCKS), [0.5, 1], **options, **given)


def circuit(exp, **given):
    return exp.circuit(steps=1, sizes=[], **given)


CALLS = {
    **{name: patch(name) for name in ["residual", "head", "span", "resample"]},
    **{name: patch(name) for name in ["contrast", "zero", "mean", "attribution", "path"]},
    "pattern": patch("contrast", site="pattern"),
    "path to heads": patch("path", to="2.1:q,1.0:v"),
    "direction": patch("direction", direction=VECTOR, source="query", target="contrast"),
    "steer": steer(),
    "generate": steer(mode="project_out", generate=2),
    "circuit": circuit,
}


class Counted:
    """An experiment whose model is in bfloat16 on a pretend GPU."""

    def __init__(self, folder, **sizes):
        self._gpus = PretendGpus()
        model, tokenizer = tiny.make_model(initializer_range=0.05, **sizes)
        self._options = {"tokenizer": tokenizer, "quiet": True}
        with self._gpus:
            self._model = model.to("cuda", torch.bfloat16)
            db = fcdb.open(folder / "db")
            self._exp = db.ingest(model, QUERIES, name="e", dtype="bfloat16", **self._options)

    def count(self, call, n_queries):
        """Count a call's work on its first queries, once the model is loaded and checked."""
        prepare = TorchBackend.prepare

        def prepare_uncounted(*arguments, **options):
            prepare(*arguments, **options)
            for counter in vars(counts).values():
                counter.clear()

        where = f"ordinal < {n_queries}"
        with pytest.MonkeyPatch.context() as patched, self._gpus, counting("cuda") as counts:
            patched.setattr(TorchBackend, "prepare", prepare_uncounted)
            result = call(self._exp, where=where, save=False, model=self._model, **self._options)
        return counts, result


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return Counted(tmp_path_factory.mktemp("small"), num_hidden_layers=N_BLOCKS)


def test_a_path_sweep_of_llama_3_8bs_heads_takes_under_5000_kernels(tmp_path):
    sizes = {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
    counts, rows = Counted(tmp_path, head_dim=2, **sizes).count(CALLS["path"], n_queries=1)
    assert len(rows[["layer", "head"]].drop_duplicates()) == 32 * 32
    assert counts.n_kernels < 5000, counts.report()
    # The stored states are uploaded, and the unpatched and the patched pass are each downloaded.
    assert counts.n_waits == 3, counts.report()


@pytest.mark.parametrize("name", CALLS)
def test_more_queries_in_the_same_passes_add_no_waits_and_few_kernels(small, monkeypatch, name):
    monkeypatch.setattr("fcdb.patching.pipeline.COMMIT_TOKENS", hardware.GPU_PASS_TOKENS)
    few, many = (small.count(CALLS[name], n_queries)[0] for n_queries in (2, 6))
    assert many.n_waits == few.n_waits > 0, many.report()
    # Each query has at least twelve edits. Attention's own kernels depend on the texts' lengths.
    # They include the backward pass of its gathering, which is a `new_zeros` and an `index_add`.
    of_attention = re.compile(r"attention|gradients.py:\d+ (new_zeros|index_add)$")
    added = {at: n for at, n in (many.kernels - few.kernels).items() if not of_attention.search(at)}
    assert sum(added.values()) < 4 * 6, added
