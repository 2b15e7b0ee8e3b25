"""`intervene` and `ingest(edits=...)`, against hand-written hooks on one text at a time."""

import json
import re
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
import tiny
import torch
from reference import methods, plain_pass, plain_sites, relative_error, spying_on_attention

import fcdb
from fcdb import Edit
from fcdb.errors import FcdbError, ModelError, SettingsMismatchError, UsageError

OWN = ["Is aspirin safe with warfarin?", "The loan is due.", "It is", "Say it: the the"]
TEXTS = [*OWN, *(tiny.HEADER + text for text in OWN[:2])]
V = torch.randn(32, generator=torch.Generator().manual_seed(1))
ALL = slice(None)


@pytest.fixture(scope="module")
def texts(tmp_path_factory, llama):
    database = fcdb.open(tmp_path_factory.mktemp("texts"))
    return ingest(database, llama, layers=[1, 3], partition_tokens=32)


def ingest(db, loaded, rows=TEXTS, **options):
    return db.ingest(loaded[0], rows, tokenizer=loaded[1], quiet=True, **{"name": "e"} | options)


def on_input(path, change):
    def hook(_, args):
        return (changed(args[0], change), *args[1:])

    return lambda model: model.model.get_submodule(path).register_forward_pre_hook(hook)


def on_output(path, change):
    def hook(_, __, output):
        is_tuple = isinstance(output, tuple)
        return (changed(output[0], change), *output[1:]) if is_tuple else changed(output, change)

    return lambda model: model.model.get_submodule(path).register_forward_hook(hook)


def changed(values, change):
    change((values := values.clone())[0])
    return values


def setting(tokens, units, value):
    return lambda x: x.__setitem__((tokens, units), value)


def on_attention(block, index, head):
    def change(module, *inputs):
        inputs = [tensor.clone() for tensor in inputs]
        if module.layer_idx == block:
            inputs[index][:, head, 1:] = V[:8]
        return inputs

    return lambda model: spying_on_attention(model, change)


@contextmanager
def replacing_midstream(model):
    """Rewrite Llama's block 1, with 2 in the first units of the stream after its attention."""
    block = model.model.layers[1]

    def forward(states, **kwargs):
        middle = states + block.self_attn(block.input_layernorm(states), **kwargs)[0]
        middle[..., :3] = 2
        return middle + block.mlp(block.post_attention_layernorm(middle))

    block.forward = forward
    yield
    del block.forward


def project_out(x):
    x -= 0.5 * torch.outer(x @ V, V) / V.square().sum()


CASES = {
    "zero heads": (
        [Edit("head_out", 1, "zero", heads=[0, 2]), Edit("head", -1, "zero", heads=3)],
        on_input("layers.1.self_attn.o_proj", setting(ALL, np.r_[0:8, 16:24], 0)),
        on_input("layers.2.self_attn.o_proj", setting(ALL, slice(24, 32), 0)),
    ),
    "zero neurons": (
        [Edit("mlp_act", "0:2", "zero", units=[5, 7], positions=[1, 2])],
        *(on_input(f"layers.{n}.mlp.down_proj", setting(slice(1, 3), [5, 7], 0)) for n in (0, 1)),
    ),
    "add": (
        [Edit("resid", 1, "add", V, scale=-2, positions="2:")],
        on_input("layers.1", lambda x: x[2:].sub_(2 * V)),
    ),
    "add last": ([Edit("resid", 3, "add", V.numpy())], on_output("layers.2", lambda x: x.add_(V))),
    "project out": (
        [Edit("attn_out", 2, "project_out", V, scale=0.5)],
        on_output("layers.2.self_attn", project_out),
    ),
    "replace, then add": (
        [Edit("mlp_in", 1, "replace", V), Edit("mlp_in", 1, "add", [1, 2], units=[0, 9])],
        on_input("layers.1.mlp", setting(ALL, ALL, V)),
        on_input(
            "layers.1.mlp",
            lambda x: x.index_add_(
                1, torch.tensor([0, 9]), torch.tensor([[1.0, 2.0]]).expand(len(x), 2)
            ),
        ),
    ),
    "half-way": (
        ["module:mlp.up_proj 2 zero scale=0.25"],
        on_output("layers.2.mlp.up_proj", lambda x: x.mul_(0.75)),
    ),
    "midstream": (["resid_mid 1 replace value=2 units=0,1,2"], replacing_midstream),
    **{
        site: ([Edit(site, 1, "replace", V[:8], heads=1, positions="1:")], on_attention(1, n, 1))
        for n, site in enumerate("qkv")
    },
}


def token_ids(exp):
    lists = "select list(token_id order by position) from tokens group by query_id, run"
    return [ids for (ids,) in exp.sql(f"{lists} order by query_id, run").fetchall()]


@contextmanager
def hooked(model, hooks):
    with ExitStack() as stack:
        for hook in hooks:
            stack.enter_context(hook(model))
        yield


def stream(model, ids):
    """The residual stream as each block receives it, which `hidden_states` has before any hook."""
    blocks, seen = model.model.layers if hasattr(model, "model") else model.transformer.h, []
    with ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_pre_hook(lambda _, a: seen.append(a[0][0])))
        last = plain_pass(model, ids)[0][-1]
    return np.stack([*seen, last])


def plain_rows(model, runs, hooks):
    """(token, 3): the logprob, unedited logprob and KL of every token after a run's first."""
    rows = []
    for ids in runs:
        before = torch.tensor(plain_pass(model, ids)[2][:-1]).double().log_softmax(-1)
        with hooked(model, hooks):
            after = torch.tensor(plain_pass(model, ids)[2][:-1]).double().log_softmax(-1)
        own, kl = (range(len(ids) - 1), ids[1:]), (before.exp() * (before - after)).sum(1)
        rows.append(torch.stack([after[own], before[own], kl], 1))
    return torch.cat(rows).numpy()


def stored_rows(exp, name, columns="logprob, unedited_logprob, kl"):
    rows = f"select {columns} from interventions where intervention = $1 and position > 0"
    return exp.sql(f"{rows} order by query_id, run, position", [name]).df().to_numpy()


def test_each_action_matches_a_hook(texts, llama):
    model = llama[0]
    effects = texts.intervene({n: case[0] for n, case in CASES.items()}, model=model, quiet=True)
    for name, (_, *hooks) in CASES.items():
        expected = plain_rows(model, token_ids(texts), hooks)
        assert expected[:, 2].mean() > 1e-4, name
        np.testing.assert_allclose(stored_rows(texts, name), expected, atol=2e-4, err_msg=name)
        own = effects[effects.intervention == name].set_index("measure")
        means = [(expected[:, 0] - expected[:, 1]).mean(), expected[:, 2].mean()]
        np.testing.assert_allclose(own.effect[["logprob", "kl"]], means, atol=1e-4)
    assert ((effects.effect_low < effects.effect) & (effects.effect < effects.effect_high)).all()
    np.testing.assert_allclose(effects.difference, effects.effect - effects.random, atol=1e-6)
    firsts = "select count(*), count(logprob) from interventions where position = 0"
    assert texts.sql(f"{firsts} and intervention = 'add'").fetchall() == [(len(TEXTS), 0)]


@pytest.mark.parametrize("name", ["zero heads", "zero neurons", "add", "midstream", "k"])
def test_an_ingest_under_edits_matches_a_hook_and_keeps_the_tree(db, llama, name):
    model, (edits, *hooks) = llama[0], CASES[name]
    exp = ingest(db, llama, TEXTS[:5], edits=edits, layers=1, partition_tokens=32)
    ingest(db, llama, TEXTS[5:], append=True)
    exp.extend(layers=":", model=model, quiet=True)
    assert methods(exp) == {"tree"}
    for number, ids in enumerate(token_ids(exp), 1):
        with hooked(model, hooks):
            expected = stream(model, ids)
        assert relative_error(exp.run(f"q00{number}").hidden, expected) < 1e-4
        assert relative_error(plain_pass(model, ids)[0], expected) > 1e-2  # No hook has stayed.

    # Later calls run under the edits too.
    exp.intervene("mlp_out 2 zero", name="more", model=model, quiet=True)
    with hooked(model, hooks):
        more = [on_output("layers.2.mlp", setting(ALL, ALL, 0))]
        expected = plain_rows(model, token_ids(exp), more)
    np.testing.assert_allclose(stored_rows(exp, "more"), expected, atol=2e-4)
    patched = exp.patch("zero", site="mlp", model=model, quiet=True).rows
    with hooked(model, hooks):
        ids = [*token_ids(exp)[0], 5]
        last = plain_rows(model, [ids], [on_output("layers.1.mlp", setting(ALL, ALL, 0))])[-1]
    assert patched.query("query_id == 'q001' and layer == 1").patched.item() == pytest.approx(
        last[2], abs=2e-4
    )


def test_a_mean_is_that_of_the_unedited_tokens_after_the_first(db, texts, llama):
    model, runs, edit = llama[0], token_ids(texts), Edit("mlp_out", 1, "mean")
    mean = np.concatenate([plain_sites(model, ids)["mlp_out"][1][1:] for ids in runs]).mean(0)
    hooks = [on_output("layers.1.mlp", setting(slice(1, None), ALL, torch.tensor(mean)))]
    texts.intervene(edit, name="mean", where="ordinal < 2", model=model, quiet=True)
    np.testing.assert_allclose(
        stored_rows(texts, "mean"), plain_rows(model, runs[:2], hooks), atol=2e-4
    )

    # Rows that come later do not change the mean, which is part of the model.
    exp = ingest(db, llama, edits=edit)
    ingest(db, llama, [*TEXTS, "Snow is cold."], edits=edit)
    with hooked(model, hooks):
        assert (
            relative_error(exp.run("q007").hidden, plain_pass(model, token_ids(exp)[-1])[0]) < 1e-4
        )


def test_noise_has_its_scale_and_depends_only_on_its_seed(db, texts, llama):
    model, edit = llama[0], Edit("resid", 1, "noise", scale=0.5, units=range(16))
    clean, noised = (
        ingest(db, llama, name=n, edits=e).run("q005").hidden for n, e in (("a", None), ("b", edit))
    )
    noise = (noised - clean)[1].values
    assert noise[:, :16].std() == pytest.approx(0.5, rel=0.1) and not noise[:, 16:].round(4).any()
    with hooked(model, [on_input("layers.1", lambda x: x.add_(torch.tensor(noise)))]):
        assert relative_error(noised, stream(model, token_ids(db["b"])[4])) < 1e-4

    options = dict(model=model, quiet=True)
    texts.intervene({"noise": edit, "other": "resid 1 noise scale=0.5 seed=1"}, **options)
    texts.intervene(edit, name="some", where="ordinal >= 4", **options)
    whole, some = stored_rows(texts, "noise"), stored_rows(texts, "some")
    np.testing.assert_allclose(whole[-len(some) :], some, atol=1e-4)
    assert np.abs(whole - stored_rows(texts, "other")).max() > 0.1
    # A hook with its own noise of that size does about as much.
    torch.manual_seed(0)
    hook = on_input("layers.1", lambda x: x[:, :16].add_(0.5 * torch.randn(len(x), 16)))
    assert whole[:, 2].mean() == pytest.approx(
        plain_rows(model, token_ids(texts), [hook])[:, 2].mean(), rel=0.3
    )


def test_tokens_are_chosen_by_position_span_or_condition(db, llama):
    model = llama[0]
    exp = ingest(db, llama, tiny.RUNNABLE[:3], attention="none", tokens="answer")
    edits = {
        "back": Edit("resid", 1, "zero", positions=-2),
        "segment": Edit("resid", 1, "zero", positions="answer"),
        "sql": Edit("resid", 1, "zero", where="segment = 'answer'"),
    }
    effects = exp.intervene(
        edits, run="correct", over="segment = 'answer'", model=model, quiet=True
    )
    lists = (
        "select list(token_id order by position), count(*) filter (segment <> 'answer') from tokens"
    )
    runs = exp.sql(f"{lists} where run = 'correct' group by query_id order by query_id").fetchall()
    for name in edits:
        parts = [
            plain_rows(
                model,
                [ids],
                [on_input("layers.1", setting(-2 if name == "back" else slice(n, None), ALL, 0))],
            )
            for ids, n in runs
        ]
        np.testing.assert_allclose(stored_rows(exp, name), np.concatenate(parts), atol=2e-4)
        answers = np.concatenate([part[n - 1 :] for part, (_, n) in zip(parts, runs, strict=True)])
        [row] = effects.query("intervention == @name and measure == 'kl'").itertuples()
        assert (row.effect, row.n_tokens) == (
            pytest.approx(answers[:, 2].mean(), abs=1e-4),
            len(answers),
        )


def test_the_control_is_matched(texts, llama, capsys):
    model, runs, columns = llama[0], token_ids(texts), "random_logprob, unedited_logprob, random_kl"
    texts.intervene(Edit("head_out", 1, "zero", heads=[0, 2]), name="heads", model=model)
    assert "The control is head_out 1 zero heads=1,3" in capsys.readouterr().err
    others = on_input("layers.1.self_attn.o_proj", setting(ALL, np.r_[8:16, 24:32], 0))
    np.testing.assert_allclose(
        stored_rows(texts, "heads", columns), plain_rows(model, runs, [others]), atol=2e-4
    )

    # In one unit, a random direction would be the edit's own or its opposite.
    for value in (3.0, np.eye(32)[7] * 3):
        texts.intervene(
            Edit("resid", 2, "add", value, units=7), name="unit", model=model, replace=True
        )
        unit = int(
            re.search(r"The control is resid 2 add \S+ units=(\d+)", capsys.readouterr().err)[1]
        )
        moved = on_input("layers.2", lambda x, unit=unit: x[:, unit].add_(3))
        assert unit != 7
        np.testing.assert_allclose(
            stored_rows(texts, "unit", columns), plain_rows(model, runs, [moved]), atol=2e-4
        )
    alone = texts.intervene("resid 2 zero", control=False, save=False, model=model, quiet=True)
    assert alone.filter(regex="random|difference").isna().all(axis=None)


@pytest.mark.parametrize("family", ["gemma2", "olmo2", "lfm2", "bloom", "gpt2"])
def test_other_designs_agree_with_an_ingest_under_the_same_edits(db, family):
    loaded = model, _ = tiny.make_model(family)
    edits = ["mlp_in 1 zero units=1,2,3", "resid_mid 1 add value=1 units=4 positions=1:"]
    exp = ingest(db, loaded, TEXTS[3:], layers=1)
    exp.intervene(edits, name="i", model=model, quiet=True)
    edited = ingest(db, loaded, TEXTS[3:], name="edited", edits=edits, sites=["resid", "resid_mid"])
    expected = db.divergence(exp.extend(layers=3, model=model, quiet=True), edited).dropna()
    rows = stored_rows(exp, "i")
    np.testing.assert_allclose(rows[:, 2], expected.kl, atol=2e-4)
    np.testing.assert_allclose(rows[:, 0] - rows[:, 1], expected.logprob_change, atol=2e-4)
    run = edited.run("q001")
    middle = plain_sites(model, run.token_id.values.tolist())["resid_mid"][1]
    middle[1:, 4] += 1
    assert relative_error(run.resid_mid.sel(layer=1), middle) < 1e-4


def test_separate_edits_draw_separate_noise(db, llama):
    edits = [Edit("head_out", 0, "noise", heads=head) for head in (0, 1)]
    noised, plain = (
        ingest(db, llama, name=name, sites="head_out", edits=own).run("q004").head_out.values[0]
        for name, own in (("noised", edits), ("plain", None))
    )
    first, second = (noised - plain).reshape(len(plain), 4, -1).swapaxes(0, 1)[:2]
    assert first.std() > 0.8 and abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.3


@pytest.mark.parametrize("family", tiny.MIXTURES)
def test_an_expert_that_is_given_weight_is_run(db, family):
    loaded = model, _ = tiny.make_model(family)
    edit = Edit("expert_weights", 1, "replace", 0.5, units=3)
    edited = ingest(db, loaded, name="edited", edits=edit, sites="router")
    assert (edited.token_states(1, site="expert_weights")[:, 3] == 0.5).all()

    def forced(experts, args, output):
        states, chosen, weights = args
        lacking = 0.5 - (weights * (chosen == 3)).sum(1, keepdim=True)
        return output + experts.forward(states, torch.full_like(chosen[:, :1], 3), lacking)

    def hook(model):
        return model.model.layers[1].mlp.experts.register_forward_hook(forced)

    exp = ingest(db, loaded)
    exp.intervene(edit, name="forced", model=model, quiet=True)
    expected = plain_rows(model, token_ids(exp), [hook])
    np.testing.assert_allclose(stored_rows(exp, "forced"), expected, atol=2e-4)


def test_a_router_chooses_from_its_edited_logits(db):
    loaded = model, _ = tiny.make_model("mixtral")
    edit = Edit("router", ":", "add", -1e4, units=[0, 1])
    edited = ingest(db, loaded, name="edited", edits=edit, sites=["resid", "router"])
    assert edited.sql("select min(expert) from experts").fetchall() == [(2,)]
    assert edited.run("q001").router[:3, :, :2].max() < -9000

    exp = ingest(db, loaded)
    exp.intervene(
        {"router": edit, "expert": "expert_weights 1 zero units=3"}, model=model, quiet=True
    )
    expected = db.divergence("e", "edited").dropna().kl
    np.testing.assert_allclose(stored_rows(exp, "router")[:, 2], expected, atol=2e-4)

    def silence(_, args):
        return args[0], args[1], args[2] * (args[1] != 3)

    def hook(model):
        return model.model.layers[1].mlp.experts.register_forward_pre_hook(silence)

    np.testing.assert_allclose(
        stored_rows(exp, "expert"), plain_rows(model, token_ids(exp), [hook]), atol=2e-4
    )


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_generation_runs_under_the_edits(db, family):
    model, tokenizer = tiny.make_model(family)
    edit = Edit("resid", 1, "add", V, scale=3, positions="9:")
    exp = db.generate(
        model,
        OWN[:2],
        tokenizer=tokenizer,
        edits=edit,
        max_new_tokens=8,
        template="raw",
        quiet=True,
    )
    block = (model.model.layers if family == "llama" else model.transformer.h)[1]
    for query_id in ("q001", "q002"):
        run = exp.run(query_id)
        ids, n = (
            run.token_id.values.tolist(),
            int((run.segment == "prompt").sum() + (run.segment == "template").sum()),
        )
        with block.register_forward_pre_hook(
            lambda _, a: (changed(a[0], lambda x: x[9:].add_(3 * V)), *a[1:])
        ):
            hidden, logits = stream(model, ids), plain_pass(model, ids)[2]
        assert logits[n - 1 : -1].argmax(1).tolist() == ids[n:]
        assert relative_error(run.hidden, hidden) < 1e-4


def test_edits_are_part_of_the_models_identity(db, llama_folder, tmp_path, cli):
    np.save(file := tmp_path / "my vector.npy", V.numpy())
    (tmp_path / "texts.txt").write_text("\n".join(OWN))
    command = [
        "ingest",
        "--model",
        llama_folder,
        "--queries",
        tmp_path / "texts.txt",
        "--db",
        db.path,
        "--name",
    ]
    assert cli(*command, "added", "--edit", f"resid 1 add value='{file}'")[0] == 0
    assert cli(*command, "plain")[0] == 0
    file.unlink()
    assert str(tmp_path) not in (db["added"].path / "manifest.json").read_text()
    assert json.loads((db["added"].path / "manifest.json").read_text())["format_version"] == 3
    db.ingest(llama_folder, OWN, name="added", edits=Edit("resid", -3, "add", V), quiet=True)
    for edits in (None, Edit("resid", 1, "add", 2 * V)):
        with pytest.raises(SettingsMismatchError, match=r"captured with edits \['resid 1 add"):
            db.ingest(llama_folder, OWN, name="added", edits=edits)
    with pytest.raises(SettingsMismatchError, match="different edits"):
        db["added"].project("mean_difference:ordinal@plain", layer=1)

    code, out, _ = cli(
        "intervene",
        "added",
        "--db",
        db.path,
        "--edit",
        "mlp 1 zero",
        "--edit",
        "head 2 mean heads=1",
    )
    assert code == 0 and "zero-mlp_out-" in out and "without intervals" in out
    (db["added"].path / "model.json").unlink()
    with pytest.raises(FcdbError, match=r"model\.json is missing"):
        db["added"].extend(sites="mlp_out", model=llama_folder)


def test_stored_interventions_are_reused_kept_and_renewed(db, llama, monkeypatch):
    exp, options = ingest(db, llama, TEXTS[:5]), dict(model=llama[0], name="x", quiet=True)
    first = exp.intervene("mlp_out 1 zero", **options)
    with monkeypatch.context() as patch:
        patch.setattr("fcdb.patching.intervention_runs.run_interventions", None)
        assert exp.intervene("mlp_out 1 zero", **options).equals(first)
        assert (
            exp.intervene("mlp 1 zero", over="position > 2", **options).n_tokens[0]
            < first.n_tokens[0]
        )
        with pytest.raises(SettingsMismatchError, match="already holds a different result"):
            exp.intervene("mlp_out 2 zero", **options)
    ingest(db, llama)
    assert exp.intervene("mlp_out 1 zero", **options).n[0] == len(TEXTS)
    assert not exp.intervene("mlp_out 2 zero", replace=True, **options).equals(first)
    # Its columns do not get in the way of those of `predictions`.
    exp.predictions(quiet=True)
    assert exp.token_states(1, where="logprob < 0").size


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ("resid 1", "is not an edit"),
        ("resid 1 erase", "must be one of zero"),
        ("resid 9 zero", "out of range"),
        ("resid 1 add", "needs a value"),
        ("resid 1 zero value=1", "takes no value"),
        ("resid 1 zero heads=1", "resid has no heads"),
        ("resid 1 zero unit=1", "Did you mean units"),
        ("resid 1 zero units=-1", "numbers from 0 on"),
        ("resid 1 zero units=4:4", "ranges such as 0:8"),
        ("resid 1 zero units=0:999999999", "at most 1,048,576"),
        ("head 1 zero heads=1 heads=2", "repeats an option"),
        ("resid 1 zero positions=500", "selects no token"),
        ("resid 1 zero positions=5:2", "selects no token"),
        ("resid 1 zero positions=2,promt", "Did you mean prompt|by their text"),
        ("resid 1 mean where=position=0", "selects no token|by their text"),
        ("resid 1 zero scale=nan", "finite"),
        ("resid 1 project_out value=0", "direction of zero"),
        ("k 1 zero heads=2", "k has the heads 0 to 1"),
        ("head 1 zero units=8", "units 0 to 7 in each head"),
        ("router 1 zero", "no mixture of experts"),
        ("module:mlp.up 1 zero", "Did you mean module:mlp.up_proj"),
        ("resid 1 zero positions=subject", "selects no token|by their text"),
        ("resid 1 zero positions=last", "only each run's last token|by their text"),
        (Edit("resid", 1, "add", np.ones(5)), "has 5 values, but needs 32"),
        (Edit("resid", 1, "add", [np.nan]), "NaN"),
        ([], "one or more"),
    ],
)
def test_faulty_edits_are_refused(db, texts, llama, edit, message):
    with pytest.raises((UsageError, ModelError), match=message):
        texts.intervene(edit, name="faulty", model=llama[0], quiet=True)
    with pytest.raises((UsageError, ModelError), match=message):
        ingest(db, llama, edits=edit)
    assert db.experiments == []
