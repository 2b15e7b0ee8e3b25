"""Steering, against plain hooks and plain `generate`."""

import json
import shutil
from contextlib import ExitStack

import first_release
import numpy as np
import pandas as pd
import pytest
import saes
import tiny
import torch
from reference import expected_tokens

import fcdb
from fcdb.analysis import logit_diff
from fcdb.analysis.recovery import steering_effects
from fcdb.errors import (
    ModelError,
    NonFiniteError,
    NotApplicableError,
    SettingsMismatchError,
    UsageError,
)
from fcdb.patching import steering

QUERIES = tiny.RUNNABLE[:2]  # One is far longer than the other, and than any window.
LIGHT = dict(attention="none", layers=1, tokens="last", quiet=True)
VECTOR = np.random.default_rng(0).normal(size=32).astype(np.float32)
N_NEW = 4


def ingest(db, model, queries=QUERIES, **options):
    return db.ingest(model[0], queries, tokenizer=model[1], **LIGHT | options)


def steer(exp, model, /, direction=VECTOR, layer=1, scale=2, **options):
    given = dict(model=model[0], tokenizer=model[1], quiet=True)
    return exp.steer(direction, layer, scale, **given | options)


def rows_of(exp, name):
    rows = exp.sql("FROM steering WHERE steer = ?", [name]).df()
    assert not rows.duplicated(["query_id", "scale"]).any()
    return rows.set_index(["query_id", "scale"]).sort_index()


def stem_and_answers(tokenizer, query):
    runs = expected_tokens(tokenizer, query)
    return runs["query"], [runs[name][len(runs["query"])] for name in ("correct", "incorrect")]


def hook(module, change, is_input=False):
    if is_input:
        return module.register_forward_pre_hook(lambda _, args: (change(args[0]), *args[1:]))
    return module.register_forward_hook(lambda _, __, output: change(output))


@torch.no_grad()
def plain(model, tokenizer, ids, answers, **generation):
    """Return the logit difference and the response, under whatever hooks the model has."""
    inputs = torch.tensor([ids])
    logits = model(inputs).logits[0, -1]
    settings = dict(max_new_tokens=N_NEW, do_sample=False, pad_token_id=0) | generation
    written = model.generate(inputs, attention_mask=torch.ones_like(inputs), **settings)[0]
    prompt, whole = (tokenizer.decode(t, skip_special_tokens=True) for t in (ids, written))
    return float(logits[answers[0]] - logits[answers[1]]), whole.removeprefix(prompt)


def assert_row(row, expected):
    assert (row.logit_diff, row.response) == (pytest.approx(expected[0], abs=1e-3), expected[1])


def assert_matches_plain_hooks(exp, model, tokenizer, blocks, queries, layer, scales):
    for name, vector in exp.sql("SELECT steer, vector FROM steers").fetchall():
        rows = rows_of(exp, name)
        assert len(rows) == len(queries) * len(scales)
        for query in queries:
            for scale in scales:
                added = scale * torch.tensor(vector)
                with hook(blocks[layer - 1], added.add):
                    expected = plain(model, tokenizer, *stem_and_answers(tokenizer, query))
                assert_row(rows.loc[query["id"], scale], expected)
        assert rows.response.nunique() > len(queries)


def n_hooks(model):
    return sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules())


@pytest.fixture(scope="module")
def _pairs(tmp_path_factory, llama_folder):
    database = fcdb.open(tmp_path_factory.mktemp("steering"))
    return ingest(database, (llama_folder, None), name="pairs")


@pytest.fixture
def exp(_pairs, db):
    shutil.copytree(_pairs.path.parent, db.path)
    return db["pairs"]


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "lfm2"])
def test_adding_matches_a_plain_hook_in_scoring_and_in_generation(db, family):
    model, tokenizer = tiny.make_model(family)
    exp, before = ingest(db, (model, tokenizer)), n_hooks(model)
    steer(exp, (model, tokenizer), scale=-3, generate=N_NEW)
    assert n_hooks(model) == before
    own, random = exp.sql("SELECT vector FROM steers ORDER BY control_of NULLS FIRST").df().vector
    np.testing.assert_array_equal(own, VECTOR)
    assert np.linalg.norm(random) == pytest.approx(np.linalg.norm(own))
    assert abs(random @ own) < 0.6 * own @ own
    assert_matches_plain_hooks(exp, model, tokenizer, model.model.layers, QUERIES, 1, [-3, 0])


SITE_MODULES = {
    "resid": lambda block: (block, True),
    "mlp_out": lambda block: (block.mlp, False),
    "head_out": lambda block: (block.self_attn.o_proj, True),
}


@pytest.mark.parametrize(
    ("site", "mode", "positions", "is_edited"),
    [
        ("resid", "project_out", "all", lambda at, n: at >= 0),
        ("mlp_out", "project_out", "last", lambda at, n: at >= n - 1),
        ("head_out", "add", [1, -1], lambda at, n: (at == 1) | (at == n - 1)),
        ("resid", "add", "generated,template", lambda at, n: (at == 0) | (at >= n)),
    ],
)
def test_modes_sites_and_positions_match_plain_hooks(exp, llama, site, mode, positions, is_edited):
    (model, tokenizer), unit = llama, torch.tensor(VECTOR / np.linalg.norm(VECTOR))
    options = dict(site=site, mode=mode, positions=positions, generate=N_NEW, name="edit")
    steer(exp, llama, layer="0,2", scale=1.5, length=9 if mode == "add" else None, **options)
    rows = rows_of(exp, "edit")
    for query in QUERIES:
        stem, answers = stem_and_answers(tokenizer, query)

        def change(h, n=len(stem)):  # noqa: B008
            step = 9 * unit if mode == "add" else -(h @ unit)[..., None] * unit
            return h + 1.5 * step * is_edited(torch.arange(h.shape[1]), n)[:, None]

        with ExitStack() as hooks:
            for module, is_input in (SITE_MODULES[site](model.model.layers[n]) for n in (0, 2)):
                hooks.enter_context(hook(module, change, is_input))
            expected = plain(model, tokenizer, stem, answers, use_cache=False)
        assert_row(rows.loc[query["id"], 1.5], expected)
        assert expected[0] != pytest.approx(rows.logit_diff[query["id"], 0], abs=1e-2)


def test_a_model_that_generates_without_a_cache_is_edited_alike(exp):
    model = tiny.make_model("llama")
    for use_cache in (True, False):
        model[0].generation_config.use_cache = use_cache
        steer(exp, model, scale=4, positions="2,generated", generate=N_NEW, name=str(use_cache))
    assert rows_of(exp, "True").response.equals(rows_of(exp, "False").response)


def test_texts_name_tokens_and_a_stored_response_is_written_afresh(db, llama):
    (model, tokenizer), text = llama, "The dose is"
    options = LIGHT | dict(tokenizer=tokenizer, template="raw", max_new_tokens=3)
    continued = db[db.generate(model, [text], **options).name]
    with hook(model.model.layers[-1], (2 * torch.tensor(VECTOR)).add):
        expected = plain(model, tokenizer, tokenizer(text).input_ids, [300, 310])
    for exp in (ingest(db, llama, [text], name="texts"), continued):
        with pytest.raises(NotApplicableError, match="nothing to measure"):
            steer(exp, llama)
        steer(exp, llama, layer=-1, tokens=[300, 310], generate=N_NEW, name="edit")
        assert_row(rows_of(exp, "edit").iloc[-1], expected)


def test_an_saes_feature_steers_the_reply_to_a_chat(db, llama, tmp_path):
    (model, tokenizer), asked = llama, [{"role": "user", "content": "Is it safe?"}]
    # The second chat's own reply is written afresh, and not continued past the end of its turn.
    chats = [asked, [*asked, {"role": "assistant", "content": "It is not."}]]
    exp = ingest(db, llama, [{"messages": chat} for chat in chats], layers="1,2", tokens="all")
    exp.encode(saes.saelens(tmp_path / "sae"), quiet=True)
    options = dict(layer=None, scale=9, tokens=[300, 310], generate=N_NEW, name="edit")
    steer(exp, llama, "feature:sae:3", **options)
    ids = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
    with hook(model.model.layers[0], (9 * torch.tensor(saes.weights()["W_dec"][3])).add):
        expected = plain(model, tokenizer, ids, [300, 310])
    rows = rows_of(exp, "edit")
    for query_id in ("q001", "q002"):
        assert_row(rows.loc[query_id, 9], expected)
        assert rows.response[query_id, 0] != expected[1]


def test_at_scale_0_an_experiment_of_the_first_format_gives_its_stored_logits(tmp_path):
    exp = fcdb.open(first_release.unpack(tmp_path, only="interrupted") / "db")["interrupted"]
    direction = np.ones(exp.manifest.shape.n_units)
    with pytest.warns(UserWarning, match="is unfinished"):
        exp.steer(direction, 1, name="edit", model=tmp_path / "model", quiet=True)
        last_states = exp.states("answer").sel(run="query").isel(layer=-1)
    expected = logit_diff(last_states, exp.load_lens()).to_series()
    found = rows_of(exp, "edit").logit_diff.unstack()
    np.testing.assert_allclose(found[0], expected[found.index], atol=1e-4)


def test_a_probe_is_read_under_the_edit(db, llama):
    model, tokenizer = llama
    texts = [f"The dose is {n} {word}" for n in range(6) for word in ("no", "the")]
    rows = [dict(text=text, tag=text.endswith("no")) for text in texts]
    exp = ingest(db, llama, rows, layers="1,2", tokens="mean")
    exp.probe("tag", method="mass_mean", permutations=0, quiet=True)
    effects = steer(exp, llama, "probe:tag", scale=-3, probe="tag", name="edit")
    fitted = "SELECT weights, intercept FROM directions WHERE lower(class) = 'true' ORDER BY layer"
    (direction, _), (weights, intercept) = exp.sql(fitted).fetchall()
    with hook(model.model.layers[0], (-3 * torch.tensor(direction)).add), torch.no_grad():
        inputs = (torch.tensor([tokenizer(text).input_ids]) for text in texts)
        states = [model(ids, output_hidden_states=True).hidden_states[2][0, 1:] for ids in inputs]
    expected = np.array([state.mean(0).numpy() @ weights + intercept for state in states])
    scores = rows_of(exp, "edit").probe_score.unstack()[-3]
    np.testing.assert_allclose(scores, expected, rtol=1e-3, atol=1e-3)
    assert effects.measure.unique().tolist() == ["probe_score", "probe_score_above_0"]
    assert effects["mean"][2] == (expected > 0).mean() < effects["mean"][3]


def test_an_interrupted_steer_resumes_and_grows(
    db, llama, llama_folder, monkeypatch, cli, tmp_path
):
    exp = db.ingest(llama_folder, tiny.RUNNABLE[:3], name="pairs", **LIGHT)
    calls, steered_rows = [], steering.steered_rows

    def counted(tasks, *arguments):
        calls.append([(prompt.query_id, scales) for prompt, scales in tasks])
        if len(calls) == 2:
            raise KeyboardInterrupt
        return steered_rows(tasks, *arguments)

    monkeypatch.setattr(steering, "COMMIT_TOKENS", 1)
    monkeypatch.setattr(steering, "steered_rows", counted)
    with pytest.raises(KeyboardInterrupt):
        exp.steer(VECTOR, scale=2)
    with pytest.warns(UserWarning, match="covers 1 of 3 queries.*did not finish"):
        assert exp.sql("SELECT count(*) FROM steering").fetchall() == [(4,)]
    exp.steer(VECTOR, scale=2)
    assert len(calls) == 4 and calls[1] == calls[2]

    db.ingest(llama_folder, tiny.RUNNABLE, name="pairs", **LIGHT)
    effects = exp.steer(VECTOR, scale=[2, -1])
    assert sorted(len(scales) for [(_, scales)] in calls[4:]) == [1, 1, 1, 3, 3, 3]
    assert exp.steer(VECTOR, scale=[2, -1]).equals(effects) and len(calls) == 10
    rows = rows_of(exp, effects.steer[0]).logit_diff.unstack()
    assert rows.shape == (6, 3) and exp.info()["results"]["steering"] == "current"
    assert effects.effect[2] == pytest.approx((rows[2] - rows[0]).mean())

    np.save(file := tmp_path / "mine.npy", VECTOR)
    command = ["steer", "--db", db.path, "--direction", file, "--scale", "-1,2"]
    assert f"{effects.effect[2]:+.3f} ({effects.effect_low[2]:+.3f} to" in cli(*command)[1]
    assert json.loads(cli(*command, "--format", "json")[1])[0]["steer"].startswith("mine.npy-")


def test_a_name_keeps_its_edit_until_that_is_replaced(exp, llama):
    name = "../it's mine"
    steer(exp, llama, name=name)
    before = rows_of(exp, name), rows_of(exp, f"{name}-random")
    with pytest.raises(SettingsMismatchError, match="replace=True"):
        steer(exp, llama, name=name, seed=1)
    n_before = n_hooks(llama[0])
    for options in (dict(), dict(positions="generated", generate=2)):
        with pytest.raises(NonFiniteError, match="smaller scales"):
            steer(exp, llama, scale=1e39, name=name, seed=1, replace=True, **options)
    assert n_hooks(llama[0]) == n_before and rows_of(exp, name).equals(before[0])
    steer(exp, llama, name=name, seed=1, replace=True)
    assert np.allclose(rows_of(exp, name).logit_diff, before[0].logit_diff, atol=1e-4)
    assert not np.allclose(rows_of(exp, f"{name}-random").logit_diff, before[1].logit_diff)
    assert exp.sql("SELECT seed FROM steers").fetchall() == [(1,), (1,)]


def test_what_cannot_be_steered_is_refused_and_writes_nothing(db, exp, llama, snapshot):
    before = snapshot(exp.path)
    for error, message, options in [
        (SettingsMismatchError, "not the model", dict(model=tiny.make_model(seed=1)[0])),
        (
            SettingsMismatchError,
            "tokenizer",
            dict(generate=1, tokenizer=tiny.make_tokenizer(False)),
        ),
        (UsageError, "tokenizer=", dict(generate=1, tokenizer=None)),
        (UsageError, "generate must be at most", dict(generate=10**12)),
        (UsageError, "seed must be at most", dict(seed=2**70)),
        (UsageError, "finite numbers", dict(scale=10**400)),
        (UsageError, "probe_layer must be a whole number", dict(probe="tag", probe_layer="last")),
        (UsageError, "printable", dict(name="\ud800")),
        (UsageError, "this model takes 512", dict(generate=510)),
        (UsageError, "out of range", dict(layer=4)),
        (UsageError, "32 numbers", dict(direction=VECTOR[:5])),
        (UsageError, "mlp_act has 48", dict(site="mlp_act")),
        (UsageError, "finite numbers", dict(scale=[1, np.nan])),
        (UsageError, "finite numbers", dict(scale="big")),
        (UsageError, "share to remove", dict(scale=-1, mode="project_out")),
        (UsageError, "'short' has no position '9'", dict(positions=9)),
        (UsageError, "no position 'deep'", dict(positions="deep")),
        (UsageError, "edits nothing", dict(positions="generated")),
        (UsageError, "does not end in -random", dict(name="a-random")),
        (UsageError, "no option 'sead'", dict(sead=1)),
    ]:
        with pytest.raises(error, match=message):
            steer(exp, llama, **options)
    assert snapshot(exp.path) == before
    granite = tiny.make_model("granite")
    with pytest.raises(ModelError, match="Use `site='resid'`"):
        steer(ingest(db, granite), granite, site="mlp_out")


def test_an_effect_counts_only_beyond_the_random_directions():
    rng = np.random.default_rng(0)
    unedited = 5 * rng.normal(size=200)

    def rows(shift):
        edited = unedited + shift + rng.normal(size=200)
        keys = dict(query_id=np.tile(range(200), 2), scale=np.repeat([0.0, 1.0], 200))
        return pd.DataFrame(
            keys | dict(logit_diff=[*unedited, *edited], probe_score=None, response=None)
        )

    specific, generic = (steering_effects(rows(1), rows(shift)).iloc[1] for shift in (0, 1))
    assert 0.5 < specific.difference_low < 1 < specific.difference_high
    assert generic.effect_low > 0.5 and generic.difference_low < 0 < generic.difference_high


@pytest.mark.hub
@pytest.mark.slow
def test_gpt2_matches_a_plain_hook(db, public_data):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    query = json.loads(public_data("ioi.jsonl").read_text().splitlines()[0])
    model, tokenizer = (c.from_pretrained("gpt2") for c in (AutoModelForCausalLM, AutoTokenizer))
    exp = db.ingest("gpt2", [query], **LIGHT)
    wrong = model.lm_head.weight[stem_and_answers(tokenizer, query)[1][1]]
    effects = exp.steer(wrong, layer=8, scale=30, generate=N_NEW, quiet=True)
    assert effects.difference[1] < -1
    assert_matches_plain_hooks(exp, model, tokenizer, model.transformer.h, [query], 8, [0, 30])
