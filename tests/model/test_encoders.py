"""Text encoders, against plain passes of one text at a time."""

from collections import defaultdict
from functools import partial

import numpy as np
import pytest
import tiny
import torch
from reference import methods, relative_error, spying_on_attention
from transformers import (
    AutoModel,
    AutoTokenizer,
    EsmTokenizer,
    T5EncoderModel,
)
from variants import with_exhaustive

import fcdb
from fcdb.errors import NotApplicableError, QuerySetError

OWN = ["Is aspirin safe with warfarin?", "The loan is due.", "It is"]
TEXTS = [*OWN, *(tiny.HEADER + text for text in OWN)]
_BERT = dict(
    head_out=("attention.output.dense", True),
    attn_out=("attention.output.dense", False),
    resid_mid=("attention", False),
    mlp_in=("intermediate", True),
    mlp_act=("output.dense", True),
    mlp_out=("output.dense", False),
)
# For each family, each site's module, with whether it is that module's input.
FAMILIES = {
    "bert": _BERT,
    "roberta": _BERT,
    "esm": _BERT | dict(resid_mid=("LayerNorm", True)),
    "distilbert": dict(
        head_out=("attention.out_lin", True),
        attn_out=("attention", False),
        resid_mid=("sa_layer_norm", False),
        mlp_in=("ffn", True),
        mlp_act=("ffn.lin2", True),
        mlp_out=("ffn", False),
    ),
    "t5": dict(
        head_out=("layer.0.SelfAttention.o", True),
        attn_out=("layer.0.SelfAttention", False),
        resid_mid=("layer.0", False),
        mlp_in=("layer.1.DenseReluDense", True),
        mlp_act=("layer.1.DenseReluDense.wo", True),
        mlp_out=("layer.1.DenseReluDense", False),
    ),
}
ESM = "facebook/esm2_t6_8M_UR50D"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def body_of(model):
    return model.encoder if model.config.model_type == "t5" else model.base_model


def blocks_of(model):
    return next(m for m in body_of(model).modules() if isinstance(m, torch.nn.ModuleList))


def plain_values(model, ids, modules):
    """Each site's values (layer, token, unit), and the attention weights."""
    found, hooks, blocks = defaultdict(list), [], blocks_of(model)

    def keep(site, is_input, _, args, output):
        values = args[0] if is_input else output[0] if isinstance(output, tuple) else output
        found[site].append(values[0])

    for block in blocks:
        for site, (path, is_input) in (modules | {"resid": ("", True)}).items():
            hooks.append(
                block.get_submodule(path).register_forward_hook(partial(keep, site, is_input))
            )
    hooks.append(blocks[-1].register_forward_hook(partial(keep, "resid", False)))
    with torch.no_grad(), spying_on_attention(model) as inputs:
        output = body_of(model)(input_ids=torch.tensor([ids]), output_attentions=True)
    for hook in hooks:
        hook.remove()
    for site, by_block in zip("qkv", zip(*inputs.values(), strict=True), strict=True):
        found[site] = [values[0].transpose(0, 1).flatten(1) for values in by_block]
    values = {site: torch.stack(by_layer).numpy() for site, by_layer in found.items()}
    return values, torch.cat(output.attentions).numpy()


def assert_matches_plain_passes(exp, model, tokenizer, texts):
    modules = FAMILIES[model.config.model_type]
    for number, text in enumerate(texts, 1):
        run, ids = exp.run(f"q{number:03d}"), tokenizer(text).input_ids
        assert run.token_id.values.tolist() == ids
        expected, attention = plain_values(model, ids, modules)
        for capture in (capture for capture in exp.manifest.stored if capture.axis == "token"):
            wanted = expected[capture.site][list(capture.layers)]
            got = run[capture.variable].sel(layer=list(capture.layers)).values
            assert relative_error(got.reshape(wanted.shape), wanted) < 1e-3, capture.site
        if "q" in run:
            np.testing.assert_allclose(run.attention, attention, atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_site_matches_plain_hooks(db, tmp_path, family):
    model, tokenizer = tiny.make_encoder(family)
    folder = tiny.save(tmp_path / family, model, tokenizer)
    sites = ["resid", "v", *FAMILIES[family]]
    exp = db.ingest(folder, TEXTS[:4], sites=sites, attention="all", name="e", quiet=True)
    db.ingest(model, TEXTS, tokenizer=tokenizer, layers=1, name="loaded", quiet=True)
    db.ingest(folder, TEXTS[4:], name="e", append=True, quiet=True)
    db["loaded"].extend(layers=3, model=model, quiet=True)
    assert methods(exp) == {"batched"}
    for name in db:
        assert_matches_plain_passes(db[name], model, tokenizer, TEXTS)
    assert not (db.path / "lenses").exists()


def test_readouts_cover_the_special_tokens(db):
    model, tokenizer = tiny.make_encoder("bert")
    options = dict(tokenizer=tokenizer, max_tokens=12, quiet=True)
    whole = db.ingest(model, TEXTS, name="whole", **options)
    rows = db.ingest(model, TEXTS, name="rows", tokens=["first", "mean", "last"], **options)
    for number, text in enumerate(TEXTS):
        ids = tokenizer(text, truncation=True, max_length=12).input_ids
        hidden = plain_values(model, ids, {})[0]["resid"]
        expected = dict(first=hidden[:, 0], mean=hidden.mean(1), last=hidden[:, -1])
        for exp in (whole, rows):
            for readout, wanted in expected.items():
                assert relative_error(exp.states(readout)[number, 0], wanted) < 1e-4
    assert whole.states().readout == "mean"
    assert whole.run("q003").segment.values.tolist() == ["special", "prompt", "prompt", "special"]
    assert len(
        rows.project(np.ones(32), layer=1, readout="first", name="p", quiet=True).df()
    ) == len(TEXTS)
    assert "whole" in db.report(quiet=True).read_text()


def test_statements_can_be_probed_and_edits_apply(db):
    model, tokenizer = tiny.make_encoder("bert")
    rows = [{"statement": f"{OWN[n % 2]} {n}", "label": n % 2} for n in range(24)]
    edit = fcdb.Edit("resid_mid", 1, "zero", units=[3, 4], positions="2:")
    exp = db.ingest(model, rows, tokenizer=tokenizer, edits=edit, quiet=True)
    assert exp.probe("label", layers=3, permutations=0, quiet=True).accuracy > 0.9

    def zero(_, __, output):
        output[0][:, 2:, 3:5] = 0

    with blocks_of(model)[1].attention.register_forward_hook(zero):
        expected = plain_values(model, tokenizer(rows[0]["statement"]).input_ids, {})[0]["resid"]
    assert relative_error(exp.run("q001").hidden, expected) < 1e-4
    assert relative_error(exp.states("end")[0, 0], expected[:, -2]) < 1e-4


def test_calls_that_need_a_causal_model_say_so(db):
    model, tokenizer = tiny.make_encoder("roberta")
    given = dict(tokenizer=tokenizer, quiet=True)
    exp = db.ingest(model, TEXTS, name="e", **given)
    calls = [
        exp.predictions,
        exp.load_lens,
        exp.fit_lens,
        exp.circuit,
        partial(exp.lens, exp.states()),
        partial(exp.attribution, tokens=[5, 6]),
        partial(exp.patch, "zero"),
        partial(exp.steer, np.ones(32), 1),
        partial(exp.intervene, "resid 1 zero"),
        partial(db.divergence, "e", "e"),
        partial(db.generate, model, TEXTS, **given),
        partial(db.ingest, model, tiny.QUERIES, **given),
        partial(db.ingest, model, TEXTS, predictions=True, **given),
    ]
    for call in calls:
        with pytest.raises(
            NotApplicableError, match=r"needs a causal language model.*text encoder"
        ):
            call()
    assert "It" in str(exp.show("q003"))
    # RoBERTa's positions begin after its padding token, so it has four fewer than its table.
    db.ingest(model, [{"input_ids": [9] * 64}], name="longest", **given)
    with pytest.raises(QuerySetError, match="at most 64 tokens"):
        db.ingest(model, [{"input_ids": [9] * 65}], **given)


def test_esm_gets_its_own_tokens(db, tmp_path):
    words = ["<cls>", "<pad>", "<eos>", "<unk>", "<mask>", *"LAGVSERTIDPKQNFYMHWC.-", "<null_1>"]
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    model, tokenizer = tiny.make_encoder("esm")[0], EsmTokenizer(str(tmp_path / "vocab.txt"))
    proteins = ["MKTAYIAKQR", "MK TA-Y.I", "MK<mask>AYIAK", "MKjjAY?", "MKTAYIAKQ"]
    folder = tiny.save(tmp_path / "esm", model, tokenizer)
    exp = db.ingest(folder, proteins, special_tokens="tokens", quiet=True)
    for number, protein in enumerate(proteins, 1):
        ids, run = tokenizer(protein).input_ids, exp.run(f"q00{number}")
        assert run.token_id.values.tolist() == ids
        np.testing.assert_allclose(run.hidden, plain_values(model, ids, {})[0]["resid"], atol=1e-3)
    assert exp.run("q001").text.values.tolist()[1:-1] == list(proteins[0])


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    with_exhaustive(
        [
            MINILM,
            "google-t5/t5-small",
            "google-bert/bert-base-uncased",
            "FacebookAI/roberta-base",
            "distilbert/distilbert-base-uncased",
            ESM,
        ],
        "google-bert/bert-base-uncased",
        ESM,
        "FacebookAI/roberta-base",
        "distilbert/distilbert-base-uncased",
    ),
)
def test_real_encoders(db, name):
    kind = T5EncoderModel if "t5" in name else AutoModel
    model, tokenizer = (
        kind.from_pretrained(name, attn_implementation="eager"),
        AutoTokenizer.from_pretrained(name),
    )
    sites = ["resid", *"qkv", *FAMILIES[model.config.model_type]]
    texts = ["MKTAYIAKQRQISFVKSHFSRQ", "MKV", "GSHMLEDPV"] if name == ESM else TEXTS
    exp = db.ingest(name, texts, sites=sites, quiet=True)
    assert methods(exp) == {"batched"}
    assert_matches_plain_passes(exp, model, tokenizer, texts)
    if name == MINILM:  # As the model's card pools it.
        batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
        with torch.no_grad():
            states, mask = model(**batch).last_hidden_state, batch.attention_mask[..., None]
        pooled = (states * mask).sum(1) / mask.sum(1)
        assert relative_error(exp.states("mean").sel(layer=6, run="text"), pooled) < 1e-4
