"""Real weights, against plain passes and published figures."""

import os
from dataclasses import asdict
from functools import cache, lru_cache

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from reference import expected_tokens, methods, plain_pass, relative_error
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer
from variants import with_exhaustive

import fcdb
from fcdb.model import tree_attention
from fcdb.model.anatomy import Anatomy, dissect
from fcdb.model.attention import MaskRule
from fcdb.model.check import choose_runner
from fcdb.model.inputs import ModelInput, Read
from fcdb.model.options import ALIASES
from fcdb.model.precision import computing_in
from fcdb.model.tree_runner import TreeRunner
from fcdb.queries import builtin_queries

pytestmark = pytest.mark.hub

# Pythia magnifies rounding, so it may be this many times further from float64 than plain float32
# passes are. The others must be within the tolerance.
ROUNDING_MARGIN, TOLERANCE = 5, 1e-3
PYTHIA = "pythia-160m"


def load(alias, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(
        ALIASES[alias].hub_id, dtype=dtype, attn_implementation="eager"
    )


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """One database, so that each model's lens is stored once."""
    return fcdb.open(tmp_path_factory.mktemp("pretrained") / "db")


@pytest.fixture(scope="module")
def ingested(shared):
    return cache(lambda alias: shared.ingest(alias, limit=1, template="raw", device="cpu"))


@pytest.fixture(scope="module")
def pythia():
    return load(PYTHIA)


@pytest.fixture(scope="module")
def exact_pass():
    """A pass of a model, by its alias. Only Pythia's float32 rounding comes near the tolerance."""
    held = lru_cache(1)(lambda name: load(name, torch.float64 if name == PYTHIA else torch.float32))
    return cache(lambda alias, token_ids: plain_pass(held(alias), token_ids))


def errors_by_layer(got, exact):
    """The worst error in each layer's states, in each block's attention, and in the logits."""
    return np.max(
        [
            [
                relative_error(*pair)
                for pair in zip([*a[0], *a[1], a[2]], [*b[0], *b[1], b[2]], strict=True)
            ]
            for a, b in zip(got, exact, strict=True)
        ],
        axis=0,
    )


# test_sites.py holds GPT-2 to plain passes too.
@pytest.mark.parametrize(
    "alias", with_exhaustive(["smollm2-135m-instruct", "gpt2", PYTHIA], "gpt2")
)
def test_every_run_matches_plain_passes_up_to_rounding(ingested, exact_pass, request, alias):
    known, exp = ALIASES[alias], ingested(alias)
    query, tokenizer = builtin_queries()[0], AutoTokenizer.from_pretrained(known.hub_id)
    runs = {}
    for name, expected_ids in expected_tokens(tokenizer, asdict(query)).items():
        runs[name] = exp.run(query.id, name).compute()
        ids = runs[name].token_id.values.tolist()
        assert (ids[:-1] if name == "control" else ids) == expected_ids
    # The query's own run is the others' stem, so their passes vouch for it.
    stem = runs.pop("query")
    opening = runs["control"].isel(dict.fromkeys(("token", "source"), slice(stem.sizes["token"])))
    for values in ("hidden", "attention"):
        np.testing.assert_array_equal(stem[values], opening[values])
    texts = [tuple(run.token_id.values.tolist()) for run in runs.values()]
    stored = [(run.hidden, run.attention, exp.lens(run.hidden[-1])) for run in runs.values()]
    exact, limits = [exact_pass(alias, ids) for ids in texts], TOLERANCE
    if alias == PYTHIA:
        plain = [plain_pass(request.getfixturevalue("pythia"), ids) for ids in texts]
        limits = (ROUNDING_MARGIN * errors_by_layer(plain, exact)).clip(TOLERANCE)
    np.testing.assert_array_less(errors_by_layer(stored, exact), limits)
    assert methods(exp) <= {"tree", "unfused tree"}
    info = exp.info()
    assert (exp.name, info["n_layers"], info["n_units"]) == (alias, known.layers, known.units)
    assert len(info["revision"]) == 40


def hide_one_key(monkeypatch):
    """In the tree runner, no later token sees the third."""
    mask = MaskRule.mask

    def wrong_mask(rule, positions, sources, sees):
        hidden = (positions[:, :, None] > 2) & (sources[:, None, :] == 2)
        return mask(rule, positions, sources, sees & ~hidden)

    monkeypatch.setattr(MaskRule, "mask", wrong_mask)
    monkeypatch.setattr(tree_attention, "whole_texts", lambda _, nodes, *__: ([], nodes))


def shift_one_position(monkeypatch):
    """In the tree runner, the last token is one place too far on."""
    forward = Anatomy.forward

    def wrong_forward(self, **inputs):
        if "position_ids" in inputs and inputs["input_ids"].shape[1] == 1:
            inputs["position_ids"][-1] += 1
        return forward(self, **inputs)

    monkeypatch.setattr(Anatomy, "forward", wrong_forward)


@pytest.mark.parametrize("fault", [hide_one_key, shift_one_position])
def test_pythias_rounding_hides_no_wrong_mask_or_position(
    ingested, pythia, exact_pass, monkeypatch, fault
):
    ids = ingested(PYTHIA).run(builtin_queries()[0].id, "correct").token_id.values.astype(np.int64)
    fault(monkeypatch)
    with computing_in(pythia, "float32"):
        anatomy = dissect(pythia)
        assert choose_runner(anatomy, ids, "float32").runner.name == "batched"
        read = Read.of_one("resid", [anatomy.shape.n_layers], np.arange(len(ids)))
        [faulty] = TreeRunner(anatomy, fused=True).read_one(ModelInput(ids), read)
    exact, plain = exact_pass(PYTHIA, tuple(ids.tolist()))[0][-1], plain_pass(pythia, ids)[0][-1]
    limit = max(ROUNDING_MARGIN * relative_error(plain, exact), TOLERANCE)
    assert relative_error(faulty, exact) > limit


def test_pythia_resumes_with_another_processors_kernels(shared, ingested, python):
    ingested(PYTHIA)
    kernels = {
        "ATEN_CPU_CAPABILITY": "default",
        "MKL_CBWR": "COMPATIBLE",
        "ONEDNN_MAX_CPU_ISA": "SSE41",
    }
    code = "import sys, fcdb; db = fcdb.open(sys.argv[1]); "
    code += "db.ingest('pythia-160m', limit=2, template='raw', device='cpu')"
    python(code, shared.path, env=os.environ | kernels)
    assert shared[PYTHIA].info()["n_stored"] == 2


def test_gpt2_gives_the_published_logit_differences(shared, public_data):
    exp = shared.ingest(
        "gpt2", public_data("ioi.jsonl"), bos="yes", attention="none", control=False
    )
    exp.analyze("commitment")
    rows = exp.sql(
        """select logit_diff, published_logit_diff
           from commitment join queries using (experiment, query_id)
           where run = 'query' and readout = 'answer' and layer = 12"""
    ).df()
    assert len(rows) == 8
    np.testing.assert_allclose(rows.logit_diff, rows.published_logit_diff, atol=0.002, rtol=0)


def test_smollm2_cuts_digits_as_its_tokenizer_json_does(db):
    """It is a Llama that declares GPT2Tokenizer, which has no rule for digits."""
    name, text = ALIASES["smollm2-135m-instruct"].hub_id, "Items:\n\n1 and  2"
    expected = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json")).encode(text).ids
    assert db.plan(name, [text]).longest_run.tolist() == expected
