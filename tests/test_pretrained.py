"""Real weights, against plain passes and published figures."""

from dataclasses import asdict

import numpy as np
import pytest
import torch
from reference import assert_matches_plain_passes
from transformers import AutoModelForCausalLM, AutoTokenizer

from fcdb.ingest.aliases import ALIASES
from fcdb.queries import builtin_queries

pytestmark = pytest.mark.hub


@pytest.mark.parametrize("alias", ["smollm2-135m-instruct", "gpt2", "pythia-160m"])
def test_every_run_matches_plain_passes(db, alias):
    known = ALIASES[alias]
    exp = db.ingest(alias, limit=4, device="cpu")
    model = AutoModelForCausalLM.from_pretrained(
        known.hub_id, dtype=torch.float32, attn_implementation="eager"
    )
    queries = [asdict(query) for query in builtin_queries()[:4]]
    assert_matches_plain_passes(exp, model, AutoTokenizer.from_pretrained(known.hub_id), queries)
    info = exp.info()
    assert (exp.name, info["n_layers"], info["n_units"]) == (alias, known.layers, known.units)
    assert len(info["revision"]) == 40


def test_gpt2_gives_the_published_logit_differences(db, public_data):
    db.ingest("gpt2", public_data("ioi.jsonl"), bos="yes").analyze("commitment")
    rows = db.sql(
        """select logit_diff, published_logit_diff
           from commitment join queries using (experiment, query_id)
           where run = 'query' and readout = 'answer' and layer = 12"""
    ).df()
    assert len(rows) == 8
    np.testing.assert_allclose(rows.logit_diff, rows.published_logit_diff, atol=0.002, rtol=0)
