"""The options `site`, `tokens`, `name` and `save` of `patch`."""

import pickle

import naive_patching as naive
import numpy as np
import pandas as pd
import pytest
import tiny
import torch

import fcdb
from fcdb import errors

PAIRS = [
    dict(id="a", prompt="The car is in", correct="the road", incorrect="a loan"),
    dict(id="b", prompt="The drug is in", correct="water", incorrect="the river"),
]
CONTRASTED = [pair | dict(contrast_prompt="The bank is in") for pair in PAIRS]
ORDER = ["sweep", "variant", "reverse", "query_id", "metric", "layer", "head", "position"]


class Twins(fcdb.Study):
    name = "labelled_twins"
    contrast = fcdb.Contrast("clean", "corrupt", tokens=[5, 9], label="subject")

    def runs(self, row):
        return {"clean": fcdb.Run(row["prompt"]), "corrupt": fcdb.Run(row["contrast_prompt"])}


@pytest.fixture
def ingest(db, llama_folder):
    return lambda rows, **options: db.ingest(llama_folder, rows, name="e", quiet=True, **options)


def token_ids(exp):
    listed = "SELECT query_id, run, list(token_id ORDER BY position) FROM tokens GROUP BY ALL"
    return {(query_id, run): ids for query_id, run, ids in exp.sql(listed).fetchall()}


def logit_diffs(patches):
    rows = patches.rows.query("metric == 'logit_diff'")
    assert len(rows) and (rows.patched != rows.target).any()
    return rows.itertuples()


def zero(values):
    values.zero_()


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_mlp_act_is_patched_as_a_plain_hook_does(db, family):
    model, tokenizer = tiny.make_model(family)
    exp = db.ingest(model, CONTRASTED, tokenizer=tokenizer, study=Twins, quiet=True)
    ids, options = token_ids(exp), dict(model=model, tokenizer=tokenizer, quiet=True)
    between = [exp.patch(s, site="mlp_act", **options) for s in ("contrast", "resample")]
    for patches in (*between, exp.patch("mlp_act", **options)):
        for row in logit_diffs(patches):
            source = ids[row.query_id if pd.isna(row.donor) else row.donor, row.source_run]
            target = ids[row.query_id, row.target_run]
            position = int(row.position) - len(target)
            logits, _ = naive.patch(model, source, target, [("mlp_act", row.layer)], position)
            assert row.patched == pytest.approx(float(logits[5] - logits[9]), abs=1e-3)
    for row in logit_diffs(exp.patch("zero", site="mlp_act", **options)):
        logits, _ = naive.run(model, ids[row.query_id, "clean"], [("mlp_act", row.layer, zero)])
        assert row.patched == pytest.approx(float(logits[5] - logits[9]), abs=1e-3)
    # The last projection is linear, so its input and its output give the same estimates and means.
    for sweep in ("attribution", "mean"):
        neurons, output = (exp.patch(sweep, site=s, **options).rows for s in ("mlp_act", "mlp_out"))
        assert set(neurons.sweep) - {"checked_mlp_act"} == {f"{sweep}_mlp_act"}
        np.testing.assert_allclose(neurons.patched, output.patched, atol=1e-3)


def test_the_summaries_and_the_report_of_pairs_take_any_site(ingest, db, cli):
    exp = ingest(CONTRASTED)
    exp.patch("mlp_act", quiet=True)
    exp.patch("contrast", site="mlp_act", quiet=True)
    assert set(exp.patch("mlp_out", quiet=True).rows.sweep) == {"mlp"}
    assert set(exp.sql("FROM patch_bands").df().sweep) == {"mlp", "mlp_act"}
    _, out, _ = cli("patch", "--sweep", "contrast", "--site", "mlp", "--db", db.path)
    assert "in contrast_mlp:" in out and "mlp_act" not in out
    db.report(quiet=True)
    assert "patching_contrast_mlp_act" in (db.path / "report" / "index.html").read_text()


def test_an_ablation_of_pairs_needs_no_contrast_prompt(ingest, llama):
    exp = ingest(PAIRS)
    for row in logit_diffs(exp.patch("zero", site="mlp", tokens=[5, 9], quiet=True)):
        ids = token_ids(exp)[row.query_id, "query"]
        logits, _ = naive.run(llama[0], ids, [("mlp", row.layer, zero)])
        assert row.patched == pytest.approx(float(logits[5] - logits[9]), abs=1e-3)
    forced = exp.patch("zero", site="mlp", source="correct", quiet=True)
    assert set(forced.rows.variant) == {"correct>correct"}
    for options in ({}, dict(tokens=[5, 9]), dict(source="contrast", target="query")):
        with pytest.raises(errors.UsageError, match="no contrast_prompt"):
            exp.patch("contrast", **options)
    with pytest.raises(errors.UsageError, match="no contrast_prompt"):
        exp.circuit()


def test_plain_texts_can_be_ablated(ingest, llama):
    exp = ingest([dict(id="a", text="The car is in")])
    plain, _ = naive.run(llama[0], ids := token_ids(exp)["a", "text"])
    for row in exp.patch("zero", site="attn", quiet=True).rows.itertuples():
        logits, _ = naive.run(llama[0], ids, [("attn", row.layer, zero)])
        kl = (plain.softmax(0) * (torch.log_softmax(plain, 0) - logits.log_softmax(0))).sum()
        assert row.patched == pytest.approx(float(kl), abs=1e-3)
    with pytest.raises(errors.NotApplicableError, match="two runs"):
        exp.patch("mlp")


def test_named_tokens_do_not_change_the_default_sweeps(ingest):
    exp = ingest([*CONTRASTED, PAIRS[0] | dict(id="c", correct="the", incorrect="a")])
    usual, named = (exp.patch(tokens=tokens, quiet=True).rows for tokens in (None, [5, 9]))
    assert {"residual", "attn", "mlp", "contrast_head"} <= set(named.sweep)
    cells = [column for column in (*ORDER, "readout") if column != "variant"]
    pd.testing.assert_frame_equal(named[cells], usual[cells])
    assert set(named.variant) == {"correct>incorrect 5:9", "query>contrast 5:9"}
    assert exp.info()["results"]["patching"] == "current"


def test_a_label_or_a_name_marks_the_patches(ingest):
    exp = ingest(CONTRASTED, study=Twins)
    for options, variant in [
        ({}, "subject clean>corrupt 5:9"),
        (dict(name="mine"), "mine clean>corrupt 5:9"),
        (dict(name="mine", tokens=[6, 9]), "mine clean>corrupt 6:9"),
        (dict(source="corrupt", target="clean"), "corrupt>clean 5:9"),
    ]:
        first, again = (exp.patch("mlp", quiet=True, **options) for _ in range(2))
        assert (first, again) == (len(again.rows), 0) and set(again.rows.variant) == {variant}
    assert len(exp.patch("mlp", where="query_id = 'a'", quiet=True).rows) == first // 2
    assert pickle.loads(pickle.dumps(first)) == first


def test_unsaved_patches_equal_saved_ones_and_write_nothing(ingest, cli):
    exp = ingest(CONTRASTED)
    options = dict(site="head", check=2, quiet=True)
    unsaved = exp.patch("attribution", save=False, **options)
    status, out, _ = cli("patch", "--sweep", "mlp", "--no-save", "--db", exp.path.parent)
    assert status == 0 and "largest mean effects" in out and "not stored" in out
    with pytest.raises(errors.UsageError, match="stores nothing"):
        exp.patch("direction", save=False)
    assert not (exp.path / "results").exists()

    saved = exp.patch("attribution", **options)
    assert unsaved == saved == len(exp.sql("FROM patching").df())
    assert set(unsaved.rows.sweep) == {"attribution_head", "checked_head"}
    pd.testing.assert_frame_equal(unsaved.rows, saved.rows)
    curves = exp.sql("FROM patch_curves ORDER BY ALL").df()
    assert exp.patch("attribution", name="again", **options) == saved
    pd.testing.assert_frame_equal(exp.sql("FROM patch_curves ORDER BY ALL").df(), curves)
