"""Direct logit attribution, against the model's own modules."""

import json
import shutil

import numpy as np
import pytest
import tiny
import torch
from reference import decoder_of, expected_tokens, plain_pass, plain_sites

import fcdb
from fcdb.errors import ModelError, NotApplicableError, NotFoundError, NotStoredError, UsageError

QUERIES = tiny.RUNNABLE[:3]
LIGHT = dict(attention="none", control=False, tokens="last", quiet=True)
HEADS = "resid,head_out"


def ingest(db, model, sites=HEADS, queries=QUERIES, **options):
    model, tokenizer = model
    return db.ingest(model, queries, tokenizer=tokenizer, sites=sites, **LIGHT | options)


def parts_of(exp, query_id, run="query"):
    rows = exp.sql(
        "SELECT component, block, head, logit_diff FROM attribution WHERE query_id = ? AND run = ?",
        [query_id, run],
    ).fetchall()
    assert len({row[:3] for row in rows}) == len(rows)
    return {row[:3]: row[3] for row in rows}


def stem_and_answers(tokenizer, query):
    runs = expected_tokens(tokenizer, query)
    return runs["query"], [runs[name][len(runs["query"])] for name in ("correct", "incorrect")]


def model_logit_diff(model, token_ids, answers):
    logits = plain_pass(model, token_ids)[2][-1]
    return logits[answers[0]] - logits[answers[1]]


def child(module, *names):
    return next(getattr(module, name) for name in names if hasattr(module, name))


def held(norm, at):
    """Return a norm's linear part, with its divisor held at the value that it has for `at`."""
    is_centred = "RMS" not in type(norm).__name__
    centre = lambda v: v - v.mean() * is_centred  # noqa: E731
    gain = norm.weight + ("Gemma" in type(norm).__name__)
    epsilon = child(norm, "eps", "variance_epsilon")
    return lambda v: gain * centre(v) / (centre(at).square().mean() + epsilon).sqrt()


@torch.no_grad()
def plain_parts(model, token_ids, answers):
    """Send the embedding, each head and each MLP alone through the layers that follow it."""
    config, decoder, sites = model.config, decoder_of(model), plain_sites(model, token_ids)
    last = {(s, n): torch.tensor(v[-1]) for s in sites for n, v in sites[s].items()}
    final_norm = child(decoder, "norm", "ln_f", "final_layer_norm", "final_layernorm")
    final = held(final_norm, last["resid", config.num_hidden_layers])
    first, second = model.get_output_embeddings().weight[answers]
    scale = getattr(config, "logit_scale", 1) / getattr(config, "logits_scaling", 1)
    multiplier = getattr(config, "residual_multiplier", 1)
    added = {("embedding", None, None): last["resid", 0]}
    for n, block in enumerate(child(decoder, "layers", "h")):
        attention = child(block, "self_attn", "attn", "attention", "self_attention")
        project, heads = child(attention, "o_proj", "c_proj", "dense"), last["head_out", n]
        after = lambda v: v  # noqa: E731
        if hasattr(block, "post_feedforward_layernorm"):
            after = held(block.post_attention_layernorm, project(heads))
        for head, mask in enumerate(torch.eye(4).repeat_interleave(len(heads) // 4, 1)):
            added["head", n, head] = multiplier * after(project(heads * mask) - project(0 * heads))
        added["mlp", n, None] = multiplier * last["mlp_out", n]
    return {part: float(scale * final(v) @ (first - second)) for part, v in added.items()}


@pytest.fixture(scope="module")
def exp(tmp_path_factory, llama_folder):
    database = fcdb.open(tmp_path_factory.mktemp("attribution"))
    return ingest(
        database, (llama_folder, None), queries=tiny.QUERIES, name="heads", partition_tokens=32
    )


@pytest.fixture
def own_copy(exp, tmp_path):
    return fcdb.open(shutil.copytree(exp.path.parent, tmp_path / "db"))


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "gpt2", "gpt_neox", "granite"])
def test_each_part_is_the_modules_own_and_they_sum_to_the_logit_difference(db, family):
    model, tokenizer = tiny.make_model(family)
    exp = ingest(db, (model, tokenizer), queries=QUERIES[:2])
    exp.attribution(quiet=True)
    for query in QUERIES[:2]:
        parts, (stem, answers) = parts_of(exp, query["id"]), stem_and_answers(tokenizer, query)
        expected = plain_parts(model, stem, answers)
        assert {part: parts[part] for part in expected} == pytest.approx(expected, abs=2e-4)
        assert sum(parts.values()) == pytest.approx(
            model_logit_diff(model, stem, answers), abs=2e-4
        )
        others = {component for component, *_ in parts.keys() - expected.keys()}
        assert others == ({"bias", "softcap"} if family == "gemma2" else {"bias"})


@pytest.mark.parametrize(
    ("sites", "options", "components"),
    [
        ("resid,mlp_out", {}, {"embedding", "attention", "mlp"}),
        ("resid,attn_out", dict(tokens="all"), {"embedding", "attention", "mlp"}),
        (
            HEADS + ",mlp_out",
            dict(store_dtype="float16", tokens="answer"),
            {"embedding", "head", "mlp"},
        ),
        (HEADS, dict(layers="1:"), {"head", "mlp", "other"}),
    ],
)
def test_whatever_is_stored_gives_the_same_parts(db, llama, sites, options, components):
    exp = ingest(db, llama, sites, QUERIES[:1], **options)
    exp.attribution(quiet=True)
    parts, (stem, answers) = parts_of(exp, "capital"), stem_and_answers(llama[1], QUERIES[0])
    expected = plain_parts(llama[0], stem, answers)
    for block in range(3):
        expected["attention", block, None] = sum(expected["head", block, h] for h in range(4))
    first_block = [("embedding", None, None), ("attention", 0, None), ("mlp", 0, None)]
    expected |= {
        ("bias", None, None): 0,
        ("other", None, None): sum(map(expected.get, first_block)),
    }
    assert {component for component, *_ in parts} == components | {"bias"}
    assert parts == pytest.approx({part: expected[part] for part in parts}, abs=5e-3)


def test_a_block_without_attention_goes_to_other(db):
    model, tokenizer = tiny.make_model("lfm2")
    exp = ingest(db, (model, tokenizer), queries=QUERIES[:1])
    parts = exp.attribution(quiet=True).set_index("component")
    assert set(parts.block.dropna()) == {1} and abs(parts.logit_diff["other"]) > 0.01
    expected = model_logit_diff(model, *stem_and_answers(tokenizer, QUERIES[0]))
    assert parts.logit_diff.sum() == pytest.approx(expected, abs=2e-4)


def test_what_a_hook_adds_is_never_given_to_a_head_or_an_mlp(db):
    model, tokenizer = tiny.make_model("llama")
    blocks, pushed = model.model.layers, torch.linspace(-3, 3, 32)
    with blocks[1].register_forward_hook(lambda _, __, output: output + pushed):
        parts = ingest(db, (model, tokenizer), name="always").attribution(quiet=True)
    assert set(parts.block.dropna()) == {0, 2}
    assert set(parts.component) == {"embedding", "head", "other", "bias"}

    def on_long_texts(_, __, output):  # The ingest's own short passes do not show this one.
        return output + pushed * (torch.arange(output.shape[1]) > 12)[:, None]

    with blocks[1].register_forward_hook(on_long_texts):
        exp = ingest(db, (model, tokenizer), HEADS + ",mlp_out", name="sometimes")
    with pytest.raises(ModelError, match="parts miss the model's logit difference"):
        exp.attribution(quiet=True)
    assert "attribution" not in exp.info()["results"]


def test_the_summary_and_the_map_are_of_the_stored_rows(own_copy, llama, monkeypatch):
    monkeypatch.setattr("fcdb.analysis.attribution.PIECE_QUERIES", 2)
    exp = own_copy["heads"]
    summary = exp.attribution(quiet=True)
    plain = [plain_parts(llama[0], *stem_and_answers(llama[1], q)) for q in tiny.RUNNABLE]
    means = np.array(
        [[np.mean([p["head", b, h] for p in plain]) for h in range(4)] for b in range(3)]
    )
    heads = summary[summary.component == "head"]
    np.testing.assert_allclose(heads.logit_diff, means.ravel(), atol=2e-4)
    assert (heads.n == 6).all() and heads.logit_diff.between(heads.low, heads.high).all()
    np.testing.assert_allclose(exp.plot.attribution().images[0].get_array(), means, atol=2e-4)
    by_sublayer = exp.plot.attribution(heads=False).images[0].get_array()
    np.testing.assert_allclose(by_sublayer[:, 1], means.sum(1), atol=2e-4)

    exp.attribution(run="contrast", quiet=True)
    contrast = expected_tokens(llama[1], QUERIES[2])["contrast"]
    expected = model_logit_diff(llama[0], contrast, stem_and_answers(llama[1], QUERIES[2])[1])
    assert sum(parts_of(exp, "alike", "contrast").values()) == pytest.approx(expected, abs=2e-4)
    assert parts_of(exp, "alike")


def test_texts_name_tokens_and_choices_use_their_pair(db, llama, cli):
    model, tokenizer = llama
    texts = ingest(db, llama, queries=["Snow is cold"], name="texts")
    with pytest.raises(NotApplicableError, match="tokens="):
        texts.attribution()
    words = [texts.load_lens().vocabulary[token] for token in (300, 310)]
    status, out, _ = cli("attribute", "texts", "--db", db.path, *(f"--token={w}" for w in words))
    expected = model_logit_diff(model, tokenizer("Snow is cold").input_ids, [300, 310])
    assert status == 0 and f"mean logit difference, {expected:.3f}" in out
    compared = "SELECT DISTINCT token_id, other_token_id FROM attribution"
    assert texts.sql(compared).fetchall() == [(300, 310)]

    question = dict(prompt="It is", choices=["a", "the"], answer="the")
    total = ingest(db, llama, queries=[question], name="quiz").attribution().logit_diff.sum()
    expected = model_logit_diff(model, *stem_and_answers(tokenizer, QUERIES[1]))
    assert total == pytest.approx(expected, abs=2e-4)


def test_what_cannot_be_attributed_is_refused(exp, stored):
    with pytest.raises(NotStoredError, match="sites='head_out', layers='0:3'"):
        stored["tiny"].attribution()
    for error, message, options in [
        (UsageError, "two different tokens", dict(tokens=[5])),
        (NotFoundError, "not one token", dict(tokens=["no such token", 5])),
        (NotFoundError, "no run 'text'", dict(run="text")),
        (UsageError, "no logits for a mean", dict(readout="mean")),
        (NotStoredError, "tokens='answer'", dict(readout="answer")),
        (UsageError, "No stored query", dict(where="false")),
    ]:
        with pytest.raises(error, match=message):
            exp.attribution(**options)


def test_projections_are_shared_checked_and_restored(own_copy, llama_folder):
    llama = llama_folder, None

    def files():
        return sorted(own_copy.path.glob("lenses/*/heads-*.parquet"))

    ingest(own_copy, llama, name="again", layers="1:")
    assert len(files()) == 3
    before = own_copy["again"].attribution(quiet=True)
    contents = bytearray(files()[1].read_bytes())
    contents[200] ^= 1
    files()[1].write_bytes(contents)
    assert [damage.repaired for damage in own_copy.verify(["again"], repair=True)] == [True]
    with pytest.raises(NotStoredError, match="Run its ingest again"):
        own_copy["again"].attribution(name="anew")
    after = ingest(own_copy, llama, name="again", layers="1:").attribution(name="anew", quiet=True)
    assert after.equals(before)


def test_an_adapter_has_projections_of_its_own(db):
    peft = pytest.importorskip("peft")
    model, tokenizer = tiny.make_model("llama")
    ingest(db, (model, tokenizer), name="base", queries=QUERIES[:1])
    model.add_adapter(peft.LoraConfig(target_modules=["o_proj"], init_lora_weights=False))
    exp = ingest(db, (model, tokenizer), name="tuned", queries=QUERIES[:1])
    exp.attribution(quiet=True)
    parts = parts_of(exp, "capital")
    expected = plain_parts(model.eval(), *stem_and_answers(tokenizer, QUERIES[0]))
    assert {part: parts[part] for part in expected} == pytest.approx(expected, abs=2e-4)


@pytest.mark.hub
@pytest.mark.slow
def test_gpt2_has_the_published_name_movers(db, public_data):
    published = json.loads(public_data("ioi_published.json").read_text())
    exp = db.ingest("gpt2", public_data("ioi.jsonl"), sites=HEADS, bos="yes", **LIGHT)
    parts = exp.attribution(quiet=True)
    heads = parts[parts.component == "head"].logit_diff.to_numpy().reshape(12, 12)
    np.testing.assert_allclose(heads, published["direct_logit_attribution"], atol=0.005)
    assert parts.logit_diff.sum() == pytest.approx(3.552, abs=0.001)


def test_a_site_selects_the_parts_that_it_adds(db):
    model = tiny.make_model("gpt2")
    exp, whole = ingest(db, model, name="heads"), ingest(db, model, "resid,attn_out", name="whole")
    every = exp.attribution(site="resid")
    for site, component in {"head": "head", "mlp_out": "mlp"}.items():
        expected = every[every.component == component]
        np.testing.assert_allclose(exp.attribution(site=site).logit_diff, expected.logit_diff)
    assert len(exp.sql("FROM attribution").df()) == len(every) * len(QUERIES)
    summed, measured = (e.attribution(site="attn_out") for e in (exp, whole))
    assert summed.block.tolist() == list(range(exp.manifest.shape.n_layers))
    columns = ["logit_diff", "low", "high"]
    np.testing.assert_allclose(summed[columns], measured[columns], atol=1e-3)
    with pytest.raises(NotStoredError, match="head_out"):
        whole.attribution(site="head")
    with pytest.raises(UsageError, match="not added to the residual stream"):
        exp.attribution(site="mlp_act")
