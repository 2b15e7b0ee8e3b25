"""`lens_tokens`, `promoted_tokens` and `pca`, against the model's own weights and plain NumPy."""

import numpy as np
import pytest
import tiny
import torch

import fcdb

TEXTS = ["The loan is due.", "Take the car to the bank.", "No dose is safe", "It is", "A law"]


def ingested(db, family, **options):
    model, tokenizer = tiny.make_model(family)
    return model, tokenizer, db.ingest(model, TEXTS, tokenizer=tokenizer, quiet=True, **options)


def test_the_last_layers_likeliest_tokens_are_the_models(db):
    model, tokenizer, exp = ingested(db, "gemma2")
    rows = exp.lens_tokens(exp.states("last").sel(layer=[1, 3]), k=4)
    assert list(rows) == ["query", "run", "layer", "rank", "token_id", "text", "probability"]
    for text, (_, own) in zip(TEXTS, rows.query("layer == 3").groupby("query"), strict=True):
        with torch.no_grad():
            top = model(**tokenizer(text, return_tensors="pt")).logits[0, -1].softmax(-1).topk(4)
        assert list(own.token_id) == top.indices.tolist() and list(own["rank"]) == [1, 2, 3, 4]
        np.testing.assert_allclose(own.probability, top.values, rtol=1e-4)
    one = exp.states("last")[0, 0, -1]
    assert list(exp.lens_tokens(one, 4).token_id) == list(rows.token_id[4:8])
    assert exp.lens_tokens(one * np.nan).empty


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2"])
def test_a_neuron_promotes_what_its_output_weights_say(db, family, monkeypatch):
    monkeypatch.setattr("fcdb.model.linear_maps.BASIS_ROWS", 4)
    model, _, exp = ingested(db, family, sites="resid,mlp_act,q", layers=2)
    weights = {name: values.detach().numpy() for name, values in model.named_parameters()}
    if family == "gpt2":
        written = weights["transformer.h.2.mlp.c_proj.weight"][5]
        normed = (written - written.mean()) * weights["transformer.ln_f.weight"]
    else:
        written = weights["model.layers.2.mlp.down_proj.weight"][:, 5]
        if family == "gemma2":
            written = written * (1 + weights["model.layers.2.post_feedforward_layernorm.weight"])
        normed = written * (weights["model.norm.weight"] + (family == "gemma2"))
    logits = model.get_output_embeddings().weight.detach().numpy() @ normed
    logits -= logits.mean()
    for lowest, order in ((False, np.argsort(-logits)), (True, np.argsort(logits))):
        for rows in (
            exp.promoted_tokens(unit=5, site="mlp_act", lowest=lowest),
            exp.promoted_tokens(written, lowest=lowest),
        ):
            assert list(rows.token_id) == list(order[:10])
            np.testing.assert_allclose(rows.logit, logits[order[:10]], rtol=1e-3)
    with pytest.raises(fcdb.FcdbError, match="q does not reach the residual stream"):
        exp.promoted_tokens(unit=0, site="q")


def test_neurons_weights_are_copied_and_restored_and_come_only_with_every_token(db, tmp_path):
    model, tokenizer, exp = ingested(db, "llama", sites="mlp_act", layers=1, name="all")
    expected = exp.promoted_tokens(unit=3)
    exp.copy_to(tmp_path / "copy")
    assert fcdb.open(tmp_path / "copy")["all"].promoted_tokens(unit=3).equals(expected)
    [file] = db.path.glob("lenses/*/neurons-*.parquet")
    file.unlink()  # As in a database of an earlier release.
    with pytest.raises(fcdb.FcdbError, match="Run its ingest again"):
        exp.promoted_tokens(unit=3)
    options = {"tokenizer": tokenizer, "sites": "mlp_act", "quiet": True}
    db.ingest(model, TEXTS, name="all", layers=1, **options)
    assert exp.promoted_tokens(unit=3).equals(expected)
    with pytest.raises(fcdb.FcdbError, match="tokens='all'"):
        db.ingest(model, TEXTS, name="last", tokens="last", **options).promoted_tokens(
            None, 2, unit=3
        )
    assert list(db.path.glob("lenses/*/neurons-*")) == [file]


def test_pca_is_the_svd_of_the_centred_states(db):
    *_, exp = ingested(db, "llama", layers=2)
    rows, states = exp.pca(readout="mean"), exp.states("mean").squeeze().values
    left, lengths, _ = np.linalg.svd(states - states.mean(0), full_matrices=False)
    np.testing.assert_allclose(abs(rows[["pc1", "pc2"]]), abs(left * lengths)[:, :2], atol=1e-3)
    np.testing.assert_allclose(rows.attrs["explained"], (lengths**2 / sum(lengths**2))[:2], 1e-4)
