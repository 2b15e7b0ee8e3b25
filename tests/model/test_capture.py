"""Stored states, attention and lenses against plain transformers passes."""

import numpy as np
import pytest
import tiny
import torch
from reference import assert_matches_plain_passes, methods, plain_pass, read_runs, relative_error
from transformers import AutoModelForCausalLM, AutoTokenizer

from fcdb.errors import ModelError
from fcdb.ingest.capturer import Capturer
from fcdb.model import source
from fcdb.model.anatomy import Anatomy
from fcdb.model.attention import MaskRule
from fcdb.model.tree_runner import TreeRunner
from fcdb.queries import builtin_queries

needs_mps = pytest.mark.skipif(not torch.mps.is_available(), reason="no MPS device")
DEVICES = [pytest.param("cuda", marks=pytest.mark.cuda), pytest.param("mps", marks=needs_mps)]


@pytest.mark.slow
@pytest.mark.parametrize("family", tiny.FAMILIES | tiny.OTHERS)
def test_every_run_matches_plain_passes(db, tmp_path, family):
    model, tokenizer = tiny.make_model(family)
    folder = tiny.save(tmp_path / family, model, tokenizer)
    exp = db.ingest(folder, tiny.QUERIES, partition_tokens=128, device="cpu")
    assert methods(exp) == {"batched" if family in ("bloom", "lfm2") else "tree"}
    assert_matches_plain_passes(exp, model, AutoTokenizer.from_pretrained(folder), tiny.RUNNABLE)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_accelerators_match_plain_passes_on_the_cpu(db, tmp_path, family, device):
    model, tokenizer = tiny.make_model(family)
    folder = tiny.save(tmp_path / family, model, tokenizer)
    exp = db.ingest(folder, tiny.QUERIES, partition_tokens=128, device=device)
    assert methods(exp) == {"tree"}
    assert_matches_plain_passes(exp, model, AutoTokenizer.from_pretrained(folder), tiny.RUNNABLE)


@pytest.mark.parametrize(
    ("family", "without"),
    [
        ("mistral", {"sliding_window": None}),
        ("qwen2", {"use_sliding_window": False}),
        ("gemma2", {"sliding_window": 200}),
        ("gemma2", {"attn_logit_softcapping": None}),
        ("gemma2", {"final_logit_softcapping": None}),
    ],
)
def test_the_tiny_windows_and_softcaps_bite(family, without):
    ids = range(10, 30)
    with_it, without_it = (tiny.make_model(family, **changes)[0] for changes in ({}, without))
    assert relative_error(plain_pass(with_it, ids)[2], plain_pass(without_it, ids)[2]) > 0.1


def test_answers_that_split_are_read_at_their_first_token(stored):
    run = stored["tiny"].run("newline", "correct")
    assert int(run.n_tokens - run.n_stem) > 2
    assert "Zürich".startswith(run.text.values[int(run.n_stem)])


def test_a_hybrid_has_attention_only_where_the_model_does(db):
    model, tokenizer = tiny.make_model("lfm2")
    exp = db.ingest(model, tiny.QUERIES, tokenizer=tokenizer)
    assert exp.run("drug", "query").block.values.tolist() == [1]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma2", "gpt2"])
@pytest.mark.usefixtures("checked_anew")
def test_a_wrong_mask_is_caught_and_batches_take_over(db, monkeypatch, family):
    model, tokenizer = tiny.make_model(family)
    mask = MaskRule.mask  # Without `sees`, a token attends to its neighbours' texts too.
    monkeypatch.setattr(MaskRule, "mask", lambda rule, *places: mask(rule, *places[:2]))
    exp = db.ingest(model, tiny.QUERIES, tokenizer=tokenizer)
    assert methods(exp) == {"batched"}
    assert_matches_plain_passes(exp, model, tokenizer, tiny.RUNNABLE)


@pytest.mark.usefixtures("checked_anew")
def test_a_wrong_fused_kernel_is_caught_and_the_models_own_attention_takes_over(db, monkeypatch):
    model, tokenizer = tiny.make_model("gemma2")
    monkeypatch.setattr("fcdb.model.tree_attention.can_fuse", lambda _: True)  # It has a softcap.
    exp = db.ingest(model, tiny.QUERIES, tokenizer=tokenizer, attention="none")
    assert methods(exp) == {"unfused tree"}
    run = exp.run("capital", "correct")
    assert relative_error(run.hidden, plain_pass(model, run.token_id.values)[0]) < 1e-4


@pytest.mark.usefixtures("checked_anew")
def test_wrong_positions_and_batches_are_caught_and_plain_passes_take_over(db, monkeypatch):
    model, tokenizer = tiny.make_model("gpt2")
    forward = Anatomy.forward

    def wrong_in_any_batch(self, input_ids, position_ids=None, **inputs):
        return forward(self, input_ids=input_ids.flip(0), **inputs)

    monkeypatch.setattr(Anatomy, "forward", wrong_in_any_batch)
    exp = db.ingest(model, tiny.QUERIES, tokenizer=tokenizer)
    assert methods(exp) == {"plain"}
    assert_matches_plain_passes(exp, model, tokenizer, tiny.RUNNABLE)


def test_each_token_is_computed_once_and_the_head_is_skipped(db, llama, monkeypatch):
    model, tokenizer = llama
    seen, compute = [], Capturer.compute

    def counting(*arguments, **options):
        blocks = model.model.layers[0].mlp.register_forward_pre_hook(
            lambda _, args: seen.append(args[0].shape[0] * args[0].shape[1])
        )
        with blocks, model.lm_head.register_forward_hook(lambda *_: pytest.fail("the head ran")):
            return compute(*arguments, **options)

    monkeypatch.setattr(Capturer, "compute", counting)
    rows = [
        dict(prompt=q.prompt, correct=q.correct, incorrect=q.incorrect) for q in builtin_queries()
    ]
    exp = db.ingest(model, rows[:40], tokenizer=tokenizer)
    [(unique,)] = exp.sql(
        "select sum(if(run = 'query', n_tokens, n_tokens - n_stem)) from runs"
    ).fetchall()
    assert 0.9 * unique < sum(seen) <= unique  # Neighbours share their first tokens too.


@pytest.mark.usefixtures("checked_anew")
def test_padding_never_passes_the_last_position_of_the_model(db, monkeypatch):
    monkeypatch.setattr("fcdb.model.check.tree_obstacle", lambda _: "it is turned off")
    queries = [
        dict(id="stem", prompt="the " * 28 + "the", correct="a", incorrect="the"),
        dict(id="tail", prompt="the " * 12 + "the", correct="a " * 16 + "a", incorrect="the"),
    ]
    model, tokenizer = tiny.make_model("gpt2", max_position_embeddings=32)
    exp = db.ingest(model, queries, tokenizer=tokenizer)
    assert_matches_plain_passes(exp, model, tokenizer, queries)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("error", "room"),
    [(torch.OutOfMemoryError(), 30), (RuntimeError("MPS backend out of memory"), 5)],
)
def test_running_out_of_memory_shrinks_the_batch(db, llama, monkeypatch, error, room):
    forward, failures = TreeRunner._forward, []

    def small_device(runner, collector, nodes, *others):
        if len(nodes) > room:
            failures.append(len(nodes))
            raise error
        forward(runner, collector, nodes, *others)

    monkeypatch.setattr(TreeRunner, "_forward", small_device)
    exp = db.ingest(llama[0], tiny.QUERIES, tokenizer=llama[1])
    assert failures and methods(exp) == {"tree"}
    assert_matches_plain_passes(exp, *llama, tiny.RUNNABLE)


def test_a_lens_that_does_not_give_the_models_logits_is_refused(db):
    model, tokenizer = tiny.make_model("llama")
    model.lm_head.register_forward_pre_hook(lambda _, args: torch.relu(args[0]))
    with pytest.raises(ModelError, match="logits are not a norm and a linear map"):
        db.ingest(model, tiny.QUERIES, tokenizer=tokenizer)
    assert db.experiments == []


@pytest.mark.parametrize("epsilon", [1e-12, 1e-6, 1e-3])
def test_the_lens_has_the_models_epsilon(db, epsilon):
    model, tokenizer = tiny.make_model("stablelm", layer_norm_eps=epsilon)
    lens = db.ingest(model, tiny.QUERIES, tokenizer=tokenizer).load_lens()
    states = np.random.default_rng(0).normal(size=(5, 32)).astype(np.float32) * 1e-3
    with torch.no_grad():
        expected = model.lm_head(model.model.norm(torch.from_numpy(states)))
    assert relative_error(lens.logits(states), expected) < 1e-4


class TestPrecision:
    def test_a_half_precision_checkpoint_runs_in_float32_by_default(self, db, tmp_path):
        model, tokenizer = tiny.make_model("llama")
        folder = tiny.save(tmp_path / "half", model.to(torch.float16), tokenizer)
        exp = db.ingest(folder, tiny.QUERIES)
        assert exp.info()["dtype"] == "float32"
        exact = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager"
        )
        assert_matches_plain_passes(exp, exact, tokenizer, tiny.RUNNABLE)

    @pytest.mark.parametrize("family", tiny.FAMILIES)
    def test_weights_that_fit_only_in_half_precision_give_float32_results(
        self, db, tmp_path, monkeypatch, family
    ):
        model, tokenizer = tiny.make_model(family)
        folder = tiny.save(tmp_path / "half", model.to(torch.bfloat16), tokenizer)
        monkeypatch.setattr(source, "weight_budget", lambda _: 3 * model.num_parameters())
        assert "float32, from weights held in bfloat16" in str(db.plan(folder, tiny.QUERIES))
        exp = db.ingest(folder, tiny.QUERIES, device="cpu")
        exact = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager"
        )
        tokenizer = AutoTokenizer.from_pretrained(folder)
        assert_matches_plain_passes(exp, exact, tokenizer, tiny.RUNNABLE[:2], tolerance=5e-5)

    def test_weights_that_do_not_fit_are_refused(self, db, llama_folder, monkeypatch):
        monkeypatch.setattr(source, "weight_budget", lambda _: 50_000)
        with pytest.raises(ModelError, match=r"has room for 50\.0 kB.*dtype='bfloat16'"):
            db.ingest(llama_folder, tiny.QUERIES)

    @pytest.mark.parametrize("family", tiny.FAMILIES)
    def test_half_precision_is_close_and_stored_without_loss(self, db, tmp_path, family):
        model, tokenizer = tiny.make_model(family)
        folder = tiny.save(tmp_path / family, model, tokenizer)
        exp = db.ingest(folder, tiny.QUERIES, dtype="float16")
        assert methods(exp) == {"tree"}
        run = exp.run("capital", "correct")
        hidden, attention, _ = plain_pass(model, run.token_id.values)
        assert 1e-5 < relative_error(run.hidden, hidden) < 0.05
        assert np.abs(run.attention - attention).max() < 0.05
        np.testing.assert_array_equal(run.hidden, run.hidden.astype(np.float16))

    def test_scores_that_overflow_float16_are_computed_in_float32(self, db):
        model, tokenizer = tiny.make_model("qwen2")
        with torch.no_grad():
            model.model.layers[0].self_attn.q_proj.bias += 400
            model.model.layers[0].self_attn.k_proj.bias += 400
        model.to(torch.float16)
        assert np.isnan(plain_pass(model, range(10, 20))[0]).any()
        exp = db.ingest(model, tiny.QUERIES, tokenizer=tokenizer, dtype="float16")
        attention = exp.run("capital", "correct").attention
        np.testing.assert_allclose(attention.sum("source", skipna=False), 1, atol=1e-5)

    def test_a_callers_autocast_and_matmul_settings_do_not_apply(self, db, llama):
        torch.set_float32_matmul_precision("medium")
        try:
            with torch.autocast("cpu"):
                exp = db.ingest(llama[0], tiny.QUERIES, tokenizer=llama[1])
            assert torch.backends.cuda.matmul.fp32_precision == "tf32"
        finally:
            torch.set_float32_matmul_precision("highest")
        assert_matches_plain_passes(exp, *llama, tiny.RUNNABLE[:1], tolerance=5e-5)

    def test_a_loaded_model_is_handed_back_as_it_was(self, db):
        model, tokenizer = tiny.make_model("gpt2")
        model.to(torch.bfloat16).train().set_attn_implementation("sdpa")
        before = {name: weight.clone() for name, weight in model.state_dict().items()}
        exp = db.ingest(model, tiny.QUERIES, tokenizer=tokenizer)
        assert model.training
        assert model.config._attn_implementation == "sdpa"
        assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
        assert list(model.state_dict()) == list(before)
        torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
        model.float().eval().set_attn_implementation("eager")
        assert_matches_plain_passes(exp, model, tokenizer, tiny.RUNNABLE[:2])


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mistral", "gpt2"])
def test_less_attention_keeps_the_same_rows_and_measures(db, family, capsys):
    model, tokenizer = tiny.make_model(family)
    full, rows, none = (
        db.ingest(
            model, tiny.QUERIES, tokenizer=tokenizer, name=kept, attention=kept, partition_tokens=64
        )
        for kept in ("all", "readout", "none")
    )
    dataset, full_run = rows.dataset().compute(), read_runs(full)
    for query_id, run, read in full.sql(
        "select query_id, run, answer_position from runs"
    ).fetchall():
        expected = full_run(query_id, run).attention
        for readout, position in (("answer", read), ("end", expected.sizes["token"] - 1)):
            got = dataset.attention.sel(query=query_id, run=run, readout=readout)
            seen = {"source": slice(position + 1)}
            np.testing.assert_allclose(
                got.isel(seen), expected.isel(seen | {"token": position}), atol=1e-5
            )
    assert "attention" not in none.run("drug", "query")
    np.testing.assert_allclose(none.states(), full.states(), atol=1e-4)
    shares = []
    for exp in (full, rows, none):
        exp.analyze("attention")
        shares.append(
            exp.sql("select deep_mass from attention order by query_id, run, readout, block").df()
        )
    np.testing.assert_allclose(shares[0], shares[1], atol=1e-5)
    assert shares[2].empty and "no attention was stored" in capsys.readouterr().err


def test_device_map_auto_matches_plain_passes(db, llama, llama_folder):
    exp = db.ingest(llama_folder, tiny.QUERIES, device_map="auto")
    assert_matches_plain_passes(exp, *llama, tiny.RUNNABLE[:2])
