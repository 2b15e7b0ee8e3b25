"""Real weights, against plain passes and published figures."""

import json
import os
from dataclasses import asdict

import numpy as np
import pytest
import torch
from reference import expected_tokens, plain_pass, relative_error
from transformers import AutoModelForCausalLM, AutoTokenizer

from fcdb.model import check
from fcdb.model.aliases import ALIASES
from fcdb.model.anatomy import Anatomy
from fcdb.model.attention import MaskRule
from fcdb.queries import builtin_queries

pytestmark = pytest.mark.hub


# How many times further from float64 than plain float32 passes a stored value may be.
ROUNDING_MARGIN = 5


def load(alias):
    return AutoModelForCausalLM.from_pretrained(
        ALIASES[alias].hub_id, dtype=torch.float32, attn_implementation="eager"
    )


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


def errors_and_limits(exp, alias, queries):
    """The stored runs' errors against float64, and what the model's own rounding allows."""
    tokenizer, stored, texts = AutoTokenizer.from_pretrained(ALIASES[alias].hub_id), [], []
    for query in queries:
        for name, expected_ids in expected_tokens(tokenizer, asdict(query)).items():
            run = exp.run(query.id, name)
            texts.append(ids := run.token_id.values.tolist())
            assert (ids[:-1] if name == "control" else ids) == expected_ids
            stored.append(
                (run.hidden.values, run.attention.values, exp.lens(run.hidden.isel(layer=-1)))
            )
    model = load(alias)
    plain = [plain_pass(model, ids) for ids in texts]
    exact = [plain_pass(model.double(), ids) for ids in texts]
    limits = (ROUNDING_MARGIN * errors_by_layer(plain, exact)).clip(1e-3)
    return errors_by_layer(stored, exact), limits


@pytest.mark.parametrize("alias", ["smollm2-135m-instruct", "gpt2", "pythia-160m"])
def test_every_run_is_as_close_to_float64_as_plain_passes_are(db, alias):
    known = ALIASES[alias]
    exp = db.ingest(alias, limit=2, device="cpu")
    np.testing.assert_array_less(*errors_and_limits(exp, alias, builtin_queries()[:2]))
    assert methods(exp) <= {"tree", "unfused tree"}
    info = exp.info()
    assert (exp.name, info["n_layers"], info["n_units"]) == (alias, known.layers, known.units)
    assert len(info["revision"]) == 40


def methods(exp):
    return {json.loads(file.read_text())["method"] for file in exp.path.glob("commits/*.json")}


def hide_one_key(monkeypatch):
    """In the tree runner, no later token sees the third."""
    mask = MaskRule.mask

    def wrong_mask(rule, positions, sources, sees):
        hidden = (positions[:, :, None] > 2) & (sources[:, None, :] == 2)
        return mask(rule, positions, sources, sees & ~hidden)

    monkeypatch.setattr(MaskRule, "mask", wrong_mask)


def shift_one_position(monkeypatch):
    """In the tree runner, the last token is one place too far on."""
    forward = Anatomy.forward

    def wrong_forward(self, **inputs):
        if "position_ids" in inputs and inputs["input_ids"].shape[1] == 1:
            inputs["position_ids"][-1] += 1
        return forward(self, **inputs)

    monkeypatch.setattr(Anatomy, "forward", wrong_forward)


@pytest.mark.parametrize("fault", [hide_one_key, shift_one_position])
def test_pythias_rounding_hides_no_wrong_mask_or_position(db, monkeypatch, fault):
    fault(monkeypatch)
    assert methods(db.ingest("pythia-160m", limit=1, device="cpu")) == {"batched"}

    monkeypatch.setattr(check, "is_rounding", lambda *_: True)
    unchecked = db.ingest("pythia-160m", limit=1, device="cpu", name="unchecked")
    errors, limits = errors_and_limits(unchecked, "pythia-160m", builtin_queries()[:1])
    assert (errors > limits).any()


def test_pythia_resumes_with_another_processors_kernels(db, python):
    exp = db.ingest("pythia-160m", limit=1, device="cpu")
    kernels = {
        "ATEN_CPU_CAPABILITY": "default",
        "MKL_CBWR": "COMPATIBLE",
        "ONEDNN_MAX_CPU_ISA": "SSE41",
    }
    code = "import sys, fcdb; fcdb.open(sys.argv[1]).ingest('pythia-160m', limit=2, device='cpu')"
    python(code, db.path, env=os.environ | kernels)
    assert db[exp.name].info()["n_stored"] == 2


def test_gpt2_gives_the_published_logit_differences(db, public_data):
    db.ingest("gpt2", public_data("ioi.jsonl"), bos="yes").analyze("commitment")
    rows = db.sql(
        """select logit_diff, published_logit_diff
           from commitment join queries using (experiment, query_id)
           where run = 'query' and readout = 'answer' and layer = 12"""
    ).df()
    assert len(rows) == 8
    np.testing.assert_allclose(rows.logit_diff, rows.published_logit_diff, atol=0.002, rtol=0)
