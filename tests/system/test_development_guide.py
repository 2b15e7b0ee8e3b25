"""The development guide's examples, applied to a copy of the source, add a table and a site."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from pages import ROOT, blocks

pytestmark = pytest.mark.slow
TEXTS = ["Snow is cold.", "Fire is very hot."]
PROGRAM = """
import json, sys
import numpy as np
import fcdb
from fcdb.cli import build_app

model, *texts = sys.argv[1:]
db = fcdb.open("db")
options = dict(name="e", sites=["resid", "attn_in"])
exp = db.ingest(model, texts[:1], **options)
exp.norms()
states = [exp.info()["results"]["norms"]]
db.ingest(model, texts, **options)
states.append(exp.info()["results"]["norms"])
build_app()(["norms", "e", "--db", "db"], standalone_mode=False)
states.append(exp.info()["results"]["norms"])

np.save("site.npy", exp.token_states(1, site="attn_in", where="ordinal = 1"))
direction = np.arange(exp.manifest.shape.n_units)
effects = exp.steer(direction, 1, site="attn_in", tokens=[5, 6]).query("scale == 1")
ablated = exp.patch("zero", site="attn_in", tokens=[5, 6], where="ordinal = 1").rows
[ablated] = ablated.query("metric == 'logit' and layer == 1").patched
db.report()
print(json.dumps({"states": states, "effect": effects.effect.iloc[0], "ablated": ablated}))
"""


def patched(source, diff):
    """Apply a diff whose hunks only add lines after their context."""
    for hunk in diff.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        context = "".join(line[1:] for line in lines if line[0] == " ")
        assert source.count(context) == 1, context
        source = source.replace(context, "".join(line[1:] for line in lines))
    return source


@pytest.fixture(scope="module")
def extended(tmp_path_factory, llama_folder):
    """The folder in which PROGRAM ran on the extended source, and what it reported."""
    folder = tmp_path_factory.mktemp("extended")
    package = shutil.copytree(ROOT / "src" / "fcdb", folder / "fcdb")
    edits = {title: code for _, title, code in blocks("development", "py|diff")}
    assert list(edits) == ["src/fcdb/operations/norms.py", "store/sites.py", "model/sites.py"]
    for title, code in edits.items():
        file = package / title.removeprefix("src/fcdb/")
        file.write_text(patched(file.read_text(), code) if file.exists() else code)
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, llama_folder, *TEXTS],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(folder)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return folder, json.loads(done.stdout.splitlines()[-1])


def plain_pass(llama, text):
    """Return the input of block 1, and the output of its first norm."""
    model, tokenizer = llama
    seen = []
    hook = model.model.layers[1].input_layernorm.register_forward_hook(
        lambda _, inputs, output: seen.extend([inputs[0][0].numpy(), output[0].numpy()])
    )
    with torch.no_grad(), hook:
        model(**tokenizer(text, return_tensors="pt"))
    return seen


def test_a_new_table_needs_one_file(extended, llama):
    folder, reported = extended
    assert reported["states"] == ["current", "stale", "current"]
    rows = pd.read_parquet(folder / "db" / "e" / "results" / "norms").query("layer == 1")
    expected = [np.linalg.norm(plain_pass(llama, text)[0][-1]) for text in TEXTS]
    np.testing.assert_allclose(rows.sort_values("query_id").norm, expected, rtol=1e-4)


def test_a_new_site_needs_two_files(extended, llama):
    folder, reported = extended
    _, expected = plain_pass(llama, TEXTS[1])
    np.testing.assert_allclose(np.load(folder / "site.npy"), expected, atol=1e-4)
    assert abs(reported["effect"]) > 1e-3
    model, tokenizer = llama
    norm = model.model.layers[1].input_layernorm
    with torch.no_grad(), norm.register_forward_hook(lambda _, __, output: 0 * output):
        logits = model(**tokenizer(TEXTS[1], return_tensors="pt")).logits
    assert reported["ablated"] == pytest.approx(float(logits[0, -1, 5]), abs=1e-3)
    assert "the site attn_in" in (folder / "db" / "report" / "index.html").read_text()
