"""Routers with their table of experts, modules' outputs, and transcoders of the new sites."""

import json

import numpy as np
import pytest
import tiny
import torch
import xarray as xr
from reference import assert_sites_match_plain_hooks, plain_sites
from safetensors.numpy import save_file

import fcdb
from fcdb.errors import ModelError, UsageError

TEXTS = ["Is aspirin safe with warfarin?", "The loan is due.", tiny.HEADER + "It is", tiny.HEADER]
GATE = "module:mlp.gate_proj"


def ingest(db, loaded, texts=TEXTS, **options):
    model, tokenizer = loaded
    return db.ingest(model, texts, tokenizer=tokenizer, quiet=True, **{"name": "e"} | options)


def assert_experts_are_the_models(exp, model):
    expected = {}
    for query_id, name in exp.sql("select query_id, run from runs").fetchall():
        ids = exp.run(query_id, name).token_id.values.tolist()
        for layer, weights in plain_sites(model, ids)["expert_weights"].items():
            for position, expert in np.argwhere(weights).tolist():
                expected[query_id, name, position, layer, expert] = weights[position, expert]
    rows = exp.sql("select query_id, run, position, layer, expert, weight from experts").fetchall()
    assert len(rows) == len(expected) > 0
    assert {row[:-1]: row[-1] for row in rows} == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("family", tiny.MIXTURES)
def test_the_table_has_the_experts_that_the_model_chose(db, family):
    loaded = tiny.make_model(family)
    exp = ingest(db, loaded, sites="router", partition_tokens=32)
    n_dense = tiny.MIXTURES[family].get("first_k_dense_replace", 0)
    assert exp.manifest.layers_by_site["router"] == [0, 1, 2][n_dense:]
    assert_sites_match_plain_hooks(exp, loaded[0])
    assert_experts_are_the_models(exp, loaded[0])
    if family == "deepseek_v3":  # The largest logits would not have told.
        run = exp.run("q001").sel(layer=1)
        largest = run.router.values.argsort()[:, -3:]
        assert (np.take_along_axis(run.expert_weights.values, largest, 1) == 0).any()

    chosen = exp.token_states(2, site="router", where="layer = 2 AND expert = 3")
    [(n_tokens,)] = exp.sql(
        "select count(*) from experts where layer = 2 and expert = 3"
    ).fetchall()
    assert chosen.sizes["token"] == n_tokens > 0


def test_the_table_follows_every_way_of_adding_to_an_experiment(db):
    loaded = model, tokenizer = tiny.make_model("mixtral")
    exp = ingest(db, loaded, TEXTS[:2], store_dtype="int8")
    exp.extend(sites="router", layers=0, model=model, quiet=True)
    exp.extend(sites="router", model=model, quiet=True)
    ingest(db, loaded, TEXTS[2:], append=True)
    assert_experts_are_the_models(exp, model)

    # As after a kill between the last commit and the table's file.
    max(exp.path.glob("results/experts/*")).unlink()
    ingest(db, loaded, store_dtype="int8")
    assert_experts_are_the_models(exp, model)

    options = dict(tokenizer=tokenizer, sites=["router", "k"], max_new_tokens=4, quiet=True)
    generated = db.generate(model, TEXTS[:2], **options)
    assert_sites_match_plain_hooks(generated, model)
    assert_experts_are_the_models(generated, model)


def test_a_model_without_experts_has_no_router(db, llama):
    with pytest.raises(ModelError, match=r"router cannot be stored.*no mixture of experts"):
        ingest(db, llama, sites="router")


def test_a_modules_output_is_a_site_like_any_other(db, llama, tmp_path):
    rows = [{"text": f"{text} {n}", "expert": n % 2} for n in range(6) for text in TEXTS]
    exp = ingest(db, llama, rows, sites=[GATE, "module:input_layernorm", "k"], layers=[0, 2])
    exp.extend(layers=1, sites=GATE, model=llama[0], quiet=True)
    assert_sites_match_plain_hooks(exp, llama[0])
    states = exp.token_states(1, site=GATE)
    assert states.sizes["unit"] == tiny.SIZES["intermediate_size"]
    best = exp.top(np.eye(48)[7], layer=1, site=GATE, k=1)
    assert best.score[0] == pytest.approx(float(states[states.position > 0, 7].max()), rel=1e-5)
    for site in (GATE, "k"):
        exp.probe("expert", site=site, layers=2, name=site, permutations=0, quiet=True)
        probe = exp.load_probe(site)
        ids = torch.tensor([exp.run("q001").token_id.values.tolist()])
        with probe.watch(llama[0]) as scores:
            llama[0](ids, use_cache=False)
        expected = probe.score(exp.token_states(2, site=site, where="query_id = 'q001'"))
        np.testing.assert_allclose(scores[0][0], expected, atol=1e-3)
    steered = exp.steer(
        f"probe:{GATE}", 2, site=GATE, tokens=[300, 301], model=llama[0], quiet=True
    )
    assert steered.effect.abs().max() > 0

    # A column keeps its name, although it is that of another site's dimension.
    assert exp.run("q005").expert == 1
    assert exp.run("q002").k.dims == ("layer", "token", "key_head", "k_unit")
    assert dict(exp.states(site="k").sizes) | {"head": 2, "unit": 8} == exp.states(site="k").sizes
    with xr.open_zarr(exp.path / "activations.zarr", consolidated=False) as plain:
        assert "module-mlp.gate_proj-output" in plain
    assert GATE in db.report(quiet=True).read_text()
    exp.copy_to(tmp_path / "copy", sites=GATE, quiet=True)
    xr.testing.assert_equal(fcdb.open(tmp_path / "copy")["e"].token_states(1), states)
    assert json.loads((exp.path / "manifest.json").read_text())["format_version"] == 3


@pytest.mark.parametrize(
    ("family", "site", "message"),
    [
        (
            "llama",
            "module:mlp.gate_prj",
            "no.* module mlp.gate_prj. Did you mean module:mlp.gate_proj",
        ),
        ("llama", "module:model.layers.0.mlp", "Did you mean module:mlp"),
        ("llama", "module:down_proj", "Did you mean module:mlp.down_proj"),
        ("llama", "module:zzz", "The paths include self_attn, mlp"),
        ("gpt2", "module:attn.attn_dropout", "not have one vector for each token.*is not called"),
        ("bloom", "module:self_attention.attention_dropout", r"gives the shape \(1, 4, 5, 5\)"),
        ("llama", "module:../x", "There is no site"),
    ],
)
def test_other_modules_are_refused_with_the_cause(db, family, site, message):
    with pytest.raises((ModelError, UsageError), match=f"(?i){message}"):
        ingest(db, tiny.make_model(family), sites=site)
    assert db.experiments == []


def random_transcoder():
    rng = np.random.default_rng(0)
    shapes = dict(W_enc=(32, 40), b_enc=(40,), W_dec=(40, 32), b_dec=(32,))
    return {name: 0.2 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


@pytest.mark.parametrize(
    ("family", "hook"),
    [("llama", "mlp.hook_in"), ("llama", "ln2.hook_normalized"), ("gpt2", "ln2.hook_normalized")],
)
def test_a_transcoder_reads_an_mlps_input_and_predicts_its_output(db, tmp_path, family, hook):
    loaded, weights = tiny.make_model(family), random_transcoder()
    exp = ingest(db, loaded, TEXTS[:2], sites=["mlp_in", "resid_mid", "mlp_out"])
    save_file(weights, tmp_path / "sae_weights.safetensors")
    hooks = dict(hook_name=f"blocks.1.{hook}", hook_name_out="blocks.1.hook_mlp_out")
    config = dict(architecture="transcoder", d_in=32, d_sae=40, d_out=32, metadata=hooks)
    (tmp_path / "cfg.json").write_text(json.dumps(config))
    row = exp.encode(tmp_path, name="t", quiet=True)

    inputs, outputs = (exp.token_states(1, site=site) for site in ("mlp_in", "mlp_out"))
    x = inputs.values
    if hook != "mlp.hook_in":  # That hook comes before the norm's gain and bias.
        block = loaded[0].model.layers[1] if family == "llama" else loaded[0].transformer.h[1]
        norm = block.post_attention_layernorm if family == "llama" else block.ln_2
        x = (
            x - getattr(norm, "bias", torch.zeros(32)).detach().numpy()
        ) / norm.weight.detach().numpy()
    features = np.maximum(x @ weights["W_enc"] + weights["b_enc"], 0)
    stored = exp.sql("select value from features order by query_id, position, feature").df()
    np.testing.assert_allclose(stored.value, features[features > 0], atol=1e-4)
    later = inputs.position.values > 0
    wanted, got = outputs.values[later], features[later] @ weights["W_dec"] + weights["b_dec"]
    fvu = np.square(got - wanted).sum() / np.square(wanted - wanted.mean(0)).sum()
    assert row["fvu"] == pytest.approx(fvu, rel=1e-3)
    assert (row["output_site"], row["output_layer"]) == ("mlp_out", 1)
    along = exp.project("feature:t:3", quiet=True).order("query_id, position").df()
    np.testing.assert_allclose(along.score, wanted @ weights["W_dec"][3], atol=1e-4)
