"""Finer patches, estimates, paths and edges, against plain hooks and published figures."""

import json
import re
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from matplotlib.figure import Figure
from naive_circuits import Hooked, metric
from transformers import AutoModelForCausalLM

import fcdb
from fcdb import errors
from fcdb.model.tree_runner import TreeRunner
from fcdb.patching import circuits, pipeline
from fcdb.patching.options import PatchOptions
from fcdb.patching.sweeps import choose_sweeps
from fcdb.studies.forced_completion.selection import own_setup

SITES = ["residual", "attn", "mlp", "head", "q", "k", "v", "pattern"]
TO = "1.1:k,2.0:v,2.3:q"
LONG = ("It is the one in the bank and it is", "It is the one in a bank or it is")
QUERIES = [
    dict(id=name, prompt=prompt, contrast_prompt=contrast, correct=correct, incorrect=incorrect)
    for name, prompt, contrast, correct, incorrect in [
        ("long", *LONG, "his", "not"),
        ("alike", *LONG, "a", "the"),  # The same tokens, which must not share their gradients.
        ("short", "It is in the", "It is in a", "bank", "one"),
        ("early", "It is the one and it", "It or the one and it", "is", "in"),
    ]
]
DESIGNS = {
    **{family: (family, {}) for family in (*tiny.FAMILIES, "gpt2", "gpt_neox")},
    "parallel stablelm": ("stablelm", dict(use_parallel_residual=True, qk_layernorm=True)),
    "olmo2": ("olmo2", {}),
    "bloom": ("bloom", {}),
    "phi3": ("phi3", {}),
}


@pytest.fixture
def no_summaries(monkeypatch):
    monkeypatch.setattr(fcdb.Experiment, "analyze", lambda *_, **__: [])


def prompts_of(exp):
    """By query: the prompt's tokens, the contrast prompt's, and the two answers'."""
    listed = "select query_id, run, list(token_id order by position) from tokens group by all"
    ids = {(query_id, run): tokens for query_id, run, tokens in exp.sql(listed).fetchall()}
    answers = exp.sql("select query_id, correct_token_id, incorrect_token_id from queries")
    return {q: (ids[q, "query"], ids[q, "contrast"], pair) for q, *pair in answers.fetchall()}


def patch_together(exp, model, asked, **options):
    """Run several sweeps in one call, so that the model is opened and checked once."""

    def choose_all(setup, runs, _, *others):
        chosen = (choose_sweeps(setup, runs, PatchOptions(**each), *others) for each in asked)
        return {sweep: ids for some in chosen for sweep, ids in some.items()}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "choose_sweeps", choose_all)
        exp.patch(asked[0]["sweep"], model=model, quiet=True, **options)


def naive_values(hooked, prompts, row):
    """The metric in the source, in the target and under the patch."""
    source, target, answers = prompts[row.query_id]
    family, site = row.sweep.split("_")
    head = None if pd.isna(row.head) else int(row.head)
    positions = slice(None) if pd.isna(row.position) else int(row.position)
    measure = partial(metric, row.metric, answers=answers, reference=hooked.logits(source).detach())
    if family in ("zero", "mean"):
        given = torch.zeros(())
        if family == "mean":
            values = [hooked.read(ids, [site])[site, row.layer][1:] for ids, *_ in prompts.values()]
            given, positions = torch.cat(values).mean(0), slice(1, None)
        ablated = hooked.logits(source, [hooked.moving(site, row.layer, head, given, positions)])
        return np.nan, measure(hooked.logits(source)).item(), measure(ablated).item()
    ends = [measure(hooked.logits(ids)).item() for ids in (source, target)]
    if family == "path":
        to = [(int(n), int(h), s) for n, h, s in re.findall(r"(\d+)\.(\d+):(.)", row.variant)]
        return *ends, measure(hooked.path(source, target, row.layer, head, to)).item()
    share = torch.tensor(float(family != "attribution"), requires_grad=True)
    value = measure(hooked.patch(source, target, site, row.layer, head, positions, share))
    if family == "attribution":
        value = value + torch.autograd.grad(value, share)[0]
    return *ends, value.item()


def assert_patches_match(exp, model, sample):
    hooked, prompts = Hooked(model), prompts_of(exp)
    rows = exp.sql("from patching order by all").df()
    for (sweep, _), group in rows.groupby(["sweep", "variant"]):
        site = sweep.split("_")[1]
        if site not in SITES[:3] and not sweep.startswith("checked"):
            assert set(group["head"]) == set(hooked.heads(site)), sweep
        # One is any row. The others have large effects, since an effect of zero is easily matched.
        group = group.sample(frac=1, random_state=0)
        effects = (group.patched - group.target).abs()
        for row in pd.concat(
            [group[:1], group[effects >= effects.quantile(0.7)][-sample:]]
        ).itertuples():
            expected = naive_values(hooked, prompts, row)
            got = row.source, row.target, row.patched
            np.testing.assert_allclose(got, expected, atol=1e-3, rtol=1e-3, err_msg=str(row))
    return set(rows.sweep)


def assert_circuit_matches(exp, model, circuit, sizes):
    """The circuit must have been integrated in one step, which is the mean of the two ends."""
    hooked, prompts = Hooked(model), prompts_of(exp)
    name, effects, gaps = circuit.faithfulness.metric[0], [], []
    for prompt, contrast, answers in map(prompts.get, circuit.scored):
        measure = partial(metric, name, answers=answers, reference=hooked.logits(prompt).detach())
        ends = [pd.Series(hooked.edge_scores(prompt, contrast, measure, at)) for at in (0.0, 1.0)]
        effects.append(pd.concat({"attribution": ends[0], "integrated_gradients": sum(ends) / 2}))
        gaps.append((measure(hooked.logits(prompt)) - measure(hooked.logits(contrast))).item())
    expected = (sum(effects) / len(effects)).sort_index()
    edges = circuit.edges.set_index(["method", "sender", "receiver"]).sort_index()
    assert list(edges.index) == list(expected.index)
    np.testing.assert_allclose(edges.effect, expected, atol=1e-3 * expected.abs().max())
    np.testing.assert_allclose(edges.score * np.mean(gaps), edges.effect, rtol=1e-2, atol=1e-6)

    def held_out_mean(logits_of):
        return np.mean([
            metric(name, logits_of(prompt, contrast), answers, hooked.logits(prompt)).item()
            for prompt, contrast, answers in map(prompts.get, circuit.held_out)
        ])  # fmt: skip

    values = circuit.faithfulness.set_index(["n_edges", "method"]).value.sort_index()
    with torch.no_grad():
        whole, none = (held_out_mean(lambda *ids, n=n: hooked.logits(ids[n])) for n in (0, 1))
        np.testing.assert_allclose(values[len(edges) // 2], whole, atol=1e-3)
        np.testing.assert_allclose(values[0], none, atol=1e-3)
        for size, method in sizes:
            top = edges.loc[method].effect.abs().nlargest(size)
            value = held_out_mean(partial(hooked.circuit_logits, kept=set(top.index)))
            assert values[size, method] == pytest.approx(value, abs=1e-3)
            assert min(abs(value - whole), abs(value - none)) > 1e-3


@pytest.mark.slow
@pytest.mark.usefixtures("no_summaries")
@pytest.mark.parametrize("design", DESIGNS)
def test_everything_matches_plain_hooks(db, design, monkeypatch):
    family, changes = DESIGNS[design]
    monkeypatch.setitem(tiny.OTHERS, "phi3", tiny.GROUPED)
    model, tokenizer = tiny.make_model(family, **changes)
    exp = db.ingest(model, QUERIES, tokenizer=tokenizer, partition_tokens=32, quiet=True)
    extra = "logprob" if family in ("mistral", "gpt2") else "kl"
    if design in ("llama", "bloom"):  # A pass then ends in the middle of a prompt.
        monkeypatch.setattr(
            "fcdb.model.runner.pass_tokens", lambda *_: 64 if design == "llama" else 9
        )
    exact = [dict(sweep="contrast", site=site) for site in SITES[4:]]
    exact += [dict(sweep="path"), dict(sweep="path", to=TO)]
    if is_main := design in tiny.FAMILIES or design == "gpt2":
        exact += [dict(sweep="zero"), dict(sweep="mean")]
    patch_together(exp, model, exact, metric=extra, where="query_id in ('long', 'early')")
    estimated = [dict(sweep="attribution", site=site) for site in SITES]
    if is_main or design == "bloom":
        patch_together(exp, model, estimated, metric=extra, check=int(design == "llama"))
    n_sweeps = {"llama": 27, "bloom": 13}.get(design, 19 if is_main else 5)
    assert len(assert_patches_match(exp, model, sample=1)) == n_sweeps
    if design not in ("bloom", "phi3"):
        options = dict(
            steps=1, sizes=[40], metric=extra if family in ("gemma2", "gpt2") else "logit_diff"
        )
        circuit = exp.circuit(model=model, test="query_id in ('short', 'early')", **options)
        assert_circuit_matches(exp, model, circuit, [(40, "integrated_gradients")])


@pytest.mark.hub
@pytest.mark.slow
def test_gpt2_gives_the_published_maps_and_the_known_heads(db, public_data):
    published = json.loads(public_data("ioi_published.json").read_text())
    model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    exp = db.ingest("gpt2", public_data("ioi.jsonl"), bos="yes")
    exp.patch("attribution", site="head", model=model)
    exp.patch("path", model=model)
    curves = exp.sql("from patch_curves where metric = 'logit_diff' and subset = 'all'").df()
    found = curves.set_index(["sweep", "layer", "head"]).recovery.sort_index()
    estimates = np.ravel(published["head_attribution_patching"])
    np.testing.assert_allclose(found["attribution_head"], estimates, atol=0.002)
    exact = [published["head_patching"][n][head] for n, head in found["checked_head"].index]
    np.testing.assert_allclose(found["checked_head"], exact, atol=0.002)
    assert list(found["path_head"].nlargest(3).index) == [(9, 9), (9, 6), (10, 0)]
    assert list(found["path_head"].nsmallest(2).index) == [(10, 7), (11, 10)]


@pytest.fixture(scope="module")
def ingested(tmp_path_factory, llama_folder):
    database = fcdb.open(tmp_path_factory.mktemp("ingested") / "db")
    database.ingest(llama_folder, QUERIES, name="tiny", quiet=True)
    return database


@pytest.fixture
def exp(ingested, tmp_path):
    return fcdb.open(shutil.copytree(ingested.path, tmp_path / "db"))["tiny"]


def counts(exp):
    """By sweep and metric, the number of rows. No patch may have two."""
    assert not exp.sql(
        """select 1 from patching group by query_id, sweep, variant, reverse, metric, layer, head,
           position having count(*) > 1"""
    ).fetchall()
    counted = exp.sql("select sweep, metric, count(*) from patching group by all").fetchall()
    return {(sweep, name): n for sweep, name, n in counted}


@pytest.mark.usefixtures("no_summaries")
def test_a_metric_and_further_checks_are_added_to_what_is_stored(exp):
    n_rows = exp.patch("mlp", reverse=False) // 2
    assert exp.patch("mlp", reverse=False, metric="kl") == n_rows
    assert (
        exp.patch("mlp", reverse=False, metric="kl")
        == exp.patch("mlp", metric="logit", reverse=False)
        == 0
    )
    assert exp.patch("attribution", site="head", check=0) == 4 * 12
    assert exp.patch("attribution", site="head", check=3) == 4 * 3
    assert exp.patch("attribution", site="head") == 4 * 2
    assert exp.patch("attribution", site="head") == 0
    assert counts(exp)["checked_head", "logit_diff"] == 4 * 5
    rows = (
        exp.sql("from patching where head is not null").df().set_index(["sweep", "layer", "head"])
    )
    effects = (rows.patched - rows.target).groupby(level=[0, 1, 2]).mean().abs()
    assert {*effects["attribution_head"].nlargest(5).index} == {*effects["checked_head"].index}
    exp.patch("attribution", site="k", metric="kl", check=1)
    assert counts(exp)["checked_k", "logit_diff"] == counts(exp)["checked_k", "kl"] == 4


def test_means_by_position_over_unequal_prompts_are_pointed_out(ingested):
    setup = own_setup(ingested["tiny"].folder)
    runs = setup.selection.runs
    alike = runs[runs.query_id.isin(["long", "alike"])]
    for some, site, is_mixed in [(runs, "mlp", True), (runs, "head", False), (alike, "mlp", False)]:
        said = []
        choose_sweeps(setup, some, PatchOptions(sweep="attribution", site=site), "", said.append)
        assert any("mixes different words" in line for line in said) == is_mixed


@pytest.mark.usefixtures("no_summaries")
def test_a_users_model_is_left_as_it_was(db):
    model, tokenizer = tiny.make_model("qwen2")
    exp = db.ingest(
        model, QUERIES, tokenizer=tokenizer, layers=1, tokens="last", store_dtype="float16"
    )
    model.train().model.layers[0].requires_grad_(False)
    model.model.embed_tokens.requires_grad_(False)
    flags = [weight.requires_grad for weight in model.parameters()]
    with torch.inference_mode():
        exp.patch("attribution", site="residual", model=model, check=1)
        circuit = exp.circuit(model=model, steps=1, sizes=[30])
    assert [weight.requires_grad for weight in model.parameters()] == flags and model.training
    assert all(weight.grad is None for weight in model.parameters())
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    assert_patches_match(exp, model.eval(), sample=3)
    assert_circuit_matches(exp, model, circuit, [(30, "attribution")])
    with torch.inference_mode():
        frozen = tiny.make_model("qwen2")[0]
    with pytest.raises(errors.ModelError, match=r"loaded under torch\.inference_mode"):
        exp.patch("attribution", model=frozen)


@pytest.mark.usefixtures("no_summaries")
def test_running_out_of_memory_shrinks_the_group(exp, llama, monkeypatch):
    forward = TreeRunner._forward

    def small_device(self, collector, nodes, *others):
        if collector.callbacks and len(nodes) > 3:
            raise torch.OutOfMemoryError
        return forward(self, collector, nodes, *others)

    monkeypatch.setattr(TreeRunner, "_forward", small_device)
    exp.patch("attribution", site="k", check=0)
    assert_patches_match(exp, llama[0], sample=6)
    assert_circuit_matches(exp, llama[0], exp.circuit(steps=1, sizes=[30]), [(30, "attribution")])


def test_integrated_scores_sum_to_the_effect_and_one_step_is_said_not_to(exp):
    assert "more --steps" in str(coarse := exp.circuit(steps=1, sizes=[]))
    assert abs(coarse.completeness - 1) > 0.02
    assert "more --steps" not in str(circuit := exp.circuit(sizes=[], replace=True))
    summed = "select sum(score) from edges where sender = 'embedding' and method like 'int%'"
    assert exp.sql(summed).fetchall()[0][0] == pytest.approx(1, abs=0.02)
    # These two have one prompt, so neither can vouch for the other.
    assert {"long", "alike"} <= {*circuit.scored} or {"long", "alike"} <= {*circuit.held_out}
    assert sorted(circuit.scored + circuit.held_out) == sorted(query["id"] for query in QUERIES)


def test_a_held_out_prompt_is_never_scored_and_an_outgrown_circuit_says_so(db, llama):
    def query(id, word, other):
        prompts = dict(prompt=f"It is {word}", contrast_prompt=f"It is {other}")
        return dict(id=id, **prompts, correct="bank", incorrect="one")

    queries = [query("held", "the", "a"), query("mirror", "a", "the"), query("own", "in", "a")]
    options = dict(tokenizer=llama[1], name="pairs", attention="none", quiet=True)
    exp = db.ingest(llama[0], queries, **options)
    circuit = exp.circuit(test="query_id = 'held'", steps=1, sizes=np.array([5]), model=llama[0])
    assert (circuit.scored, circuit.held_out) == (["own"], ["held"])
    assert "needs 5 held-out queries" in str(circuit)
    unclear = replace(circuit, faithfulness=circuit.faithfulness.assign(n=50))
    assert "not clearly different from zero" in str(unclear)
    with pytest.raises(errors.UsageError, match="method must be"):
        circuit.top(3, "integrated")
    exp.plot.faithfulness(Figure().subplots())
    db.ingest(llama[0], [*queries, query("later", "not", "a")], **options)
    with pytest.warns(UserWarning, match=r"stale.*circuit\(test=.*steps=1, sizes=\[5\]"):
        exp.plot.faithfulness(Figure().subplots())


def test_a_circuit_resumes_and_never_mixes_two_searches(exp, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    exp.circuit(steps=2, sizes=[])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(circuits._Search, "faithfulness", interrupt)
        exp.circuit(steps=1, sizes=[20], replace=True)
    assert exp.info()["results"] == {"edges": "current"}
    monkeypatch.setattr(circuits._Search, "edges", interrupt)
    assert exp.circuit(steps=1, sizes=[20]).faithfulness.n_edges.nunique() == 3
    monkeypatch.setattr(circuits, "reopened", interrupt)
    assert len(exp.circuit(steps=1, sizes=[20]).edges) == exp.sql("from edges").shape[0]


@pytest.mark.parametrize(
    ("family", "cause"),
    [
        ("granite", "does not simply add"),
        ("lfm2", "block 0 has no attention"),
        ("llama", "hook on"),
    ],
)
def test_a_model_without_such_edges_is_refused_with_the_cause(db, family, cause):
    model, tokenizer = tiny.make_model(family)
    if family == "llama":
        model.model.layers[1].register_forward_hook(lambda _, __, output: output * 1.1)
    exp = db.ingest(model, QUERIES, tokenizer=tokenizer, quiet=True)
    with pytest.raises(errors.ModelError, match=f"cannot be split into edges: .*{cause}"):
        exp.circuit(model=model)
    assert not exp.info()["results"]


def test_a_wrong_graph_is_caught(exp, monkeypatch):
    monkeypatch.setattr(
        "fcdb.model.wiring.BlockWiring.stream_read", lambda _, __, resid, ___: resid[:, None]
    )
    with pytest.raises(errors.ModelError, match="edges its last state is off"):
        exp.circuit(steps=1, sizes=[])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(sweep="path", to="2.1"), "to takes logits alone"),
        (dict(sweep="path", to=["logits", "2.1:q"]), "to takes logits alone"),
        (dict(sweep="path", to="3.0:q"), "There is no head 3.0:q"),
        (dict(sweep="path", to="0.1:q"), "No head comes before"),
        (dict(sweep="path", to="2.3:k"), "share 2 keys and values. Head 3 reads 2.1:k"),
        (dict(sweep="path", site="mlp"), "Use the site head"),
        (dict(sweep="zero", site="q"), "attn or mlp or mlp_act or head"),
        (dict(sweep="contrast", to="logits"), "to goes with the sweep path"),
        (dict(sweep="attribution", check=-1), "check must be a whole number"),
        (dict(sweep="attribution", reverse=True), "has no reverse"),
        (dict(metric="rank"), "metric must be one of"),
        (dict(metric="loss"), "measured at one token"),
        (dict(steps=0), "steps must be a whole number, 1 or more"),
        (dict(steps=10**9), "steps must be at most 4,096"),
        (dict(seed=None), "seed must be a whole number"),
        (dict(sweep="span", width="2"), "width must be a whole number"),
        (dict(sizes="10,20"), "sizes must be a list"),
        (dict(sizes=range(10**30)), "up to 1,000 numbers"),
        (dict(sizes=[None]), "sizes must be a whole number"),
        (dict(test="true"), "test must select some"),
        (dict(test="query_id != 'alike'"), "none can be scored"),
        (dict(where="query_id in ('long', 'alike')"), "No query can be held out"),
        (dict(where="false"), "Check `where`"),
    ],
    ids=str,
)
def test_unusable_options(ingested, options, message):
    exp = ingested["tiny"]
    with pytest.raises(errors.UsageError, match=message):
        (exp.patch if "sweep" in options else exp.circuit)(**options)
    assert not exp.info()["results"]
