"""Sampled responses, against plain transformers passes over the generated ids."""

import json
from collections import Counter
from contextlib import suppress

import numpy as np
import pandas as pd
import plain_tokens
import pytest
import tiny
import torch
from plain_predictions import assert_has_tokens, assert_predictions
from reference import assert_sites_match_plain_hooks, methods, plain_pass, relative_error
from remains import copies_before_changes
from scipy.stats import chisquare
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

import fcdb
from fcdb.errors import ModelError, SettingsMismatchError, UsageError
from fcdb.model.tree_runner import TreeRunner

PROMPTS = [
    f"{tiny.HEADER}Is the loan late?",
    "It",
    "",
    f"{tiny.HEADER}What is the dose of the drug?",
    "Name the dose of the drug, and the rate.",
    f"{tiny.HEADER}Is the loan late?",
]
OPTIONS = dict(template="raw", max_new_tokens=9, name="own", quiet=True)


def generate(db, loaded, prompts=PROMPTS, **options):
    return db.generate(loaded[0], prompts, tokenizer=loaded[1], **OPTIONS | options)


def token_ids(exp, condition="true"):
    statement = "SELECT query_id, run, list(token_id ORDER BY position) FROM tokens WHERE {}"
    rows = exp.sql(statement.format(condition) + " GROUP BY ALL").fetchall()
    return {(query_id, run): ids for query_id, run, ids in rows}


def assert_plain_states(exp, model):
    runs = token_ids(exp)
    assert runs
    states = exp.dataset()["hidden"].compute()
    for (query_id, run), ids in runs.items():
        stored = states.sel(query=query_id, run=run).transpose("layer", ...)[:, : len(ids)]
        assert relative_error(stored, plain_pass(model, ids)[0][states.layer]) < 1e-3


QUICK = ("llama", "gemma2", "gpt2", "lfm2")


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=() if name in QUICK else pytest.mark.exhaustive)
        for name in tiny.FAMILIES | tiny.OTHERS
    ],
)
def test_states_and_predictions_equal_plain_passes(db, family):
    model, _ = loaded = tiny.make_model(family)
    exp = generate(db, loaded, samples=3, with_greedy=True, stop=["e", "a"])
    responses = exp.sql("FROM responses").df()
    assert len(responses) == 20 and responses.n_generated.nunique() > 2
    assert_plain_states(exp, model)
    predictions = exp.sql("FROM predictions").df()
    assert_has_tokens(exp, predictions)
    assert_predictions(exp, predictions, model)
    totals = """
        SELECT sum(logprob) AS sum_logprob, avg(logprob) AS mean_logprob, query_id, run,
               sum(entropy) AS sum_entropy, avg(entropy) AS mean_entropy, count(*) AS n_generated
        FROM predictions JOIN tokens USING (query_id, run, position)
        WHERE span = 'generated' GROUP BY ALL"""
    expected = exp.sql(totals).df().set_index(["query_id", "run"]).sort_index()
    got = responses.set_index(["query_id", "run"]).sort_index()[expected.columns]
    np.testing.assert_allclose(got, expected, atol=1e-4)
    for (_, run), ids in token_ids(exp).items():
        if run == "text":
            assert ids[-1] == plain_pass(model, ids[:-1])[2][-1].argmax()


@pytest.mark.slow
def test_the_public_families_generate_the_states_of_plain_passes(db, public_data):
    tokenizer, n_checked = tiny.make_tokenizer(), 0
    for family, settings in json.loads(public_data("tiny_configs.json").read_text()).items():
        own = dict(vocab_size=len(tokenizer), bos_token_id=1, eos_token_id=2, pad_token_id=0)
        (settings.get("text_config") or settings).update(own)
        torch.manual_seed(0)
        with suppress(ModelError, ValueError, KeyError):  # An ingest refuses these too.
            config = AutoConfig.for_model(**settings)
            model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
            db.ingest(model, ["It is"], tokenizer=tokenizer, name=f"{family}-0", quiet=True)
        if f"{family}-0" in db.experiments:
            exp = generate(db, (model, tokenizer), PROMPTS[:2], samples=2, name=family)
            runs = [{"input_ids": ids} for ids in token_ids(exp).values()]
            whole = db.ingest(model, runs, tokenizer=tokenizer, name=f"{family}-1", quiet=True)
            got = [exp.states("last").sel(query=q, run=run) for q, run in token_ids(exp)]
            order = [runs.index({"input_ids": ids}) for ids in token_ids(exp).values()]
            assert relative_error(got, whole.states("last").values[order, 0]) < 1e-3, family
            n_checked += 1
    assert n_checked >= 20


def test_every_token_is_computed_once_and_finished_responses_leave(db, llama, monkeypatch):
    _, tokenizer = llama
    generate(db, llama, name="checked")  # The model's check is not repeated.
    call_model, n_rows = TreeRunner.call_model, []

    def counted(runner, token_ids, positions):
        n_rows.append(len(token_ids))
        call_model(runner, token_ids, positions)

    monkeypatch.setattr(TreeRunner, "call_model", counted)
    exp = generate(db, llama, PROMPTS[:1], samples=20, stop=["e", "a"])
    n_prompt = len(tokenizer(PROMPTS[0]).input_ids)
    lengths = exp.sql("SELECT n_generated FROM responses").df().n_generated
    steps = [int((lengths > step).sum()) for step in range(lengths.max())]
    assert len(set(steps)) > 2 and n_rows == [n_prompt, *steps]
    assert sum(p.size.token for p in exp.folder.partitions()) == n_prompt + lengths.sum()


@pytest.mark.parametrize(
    ("options", "warpers"),
    [
        ({}, []),
        (
            dict(temperature=0.7, top_k=40, top_p=0.8),
            [TemperatureLogitsWarper(0.7), TopKLogitsWarper(40), TopPLogitsWarper(0.8)],
        ),
        # This nucleus is larger than the first search for it.
        (dict(temperature=3, top_p=0.7), [TemperatureLogitsWarper(3.0), TopPLogitsWarper(0.7)]),
    ],
)
def test_frequencies_match_the_models_distribution(db, llama, options, warpers):
    model, tokenizer = llama
    exp = generate(db, llama, ["It is"], samples=3000, max_new_tokens=1, layers=0, **options)
    logits = torch.from_numpy(plain_pass(model, tokenizer("It is").input_ids)[2][-1:])
    for warper in warpers:
        logits = warper(None, logits)
    expected = 3000 * logits[0].double().softmax(0).numpy()
    drawn = [token_id for [token_id] in token_ids(exp, "span = 'generated'").values()]
    counts, order = np.bincount(drawn, minlength=len(expected)), np.argsort(-expected)
    assert counts.sum() == 3000 and not counts[expected == 0].any()
    bins = np.unique((np.cumsum(expected[order]) - expected[order]) // 100, return_inverse=True)[1]
    binned = (np.bincount(bins, values[order]) for values in (counts, expected))
    observed, wanted = np.array([pair for pair in zip(*binned, strict=True) if pair[1]]).T
    assert chisquare(observed, wanted).pvalue > 0.001


def test_later_tokens_follow_their_own_distributions(db, llama):
    """A random number that served two steps, or two samples, would tie their ranks together."""
    exp = generate(db, llama, ["It is"], samples=600, max_new_tokens=2, top_k=2, layers=0)
    rows = exp.sql("FROM predictions WHERE position > 2 ORDER BY run, position").df()
    assert len(rows) == 1200
    chances = 1 / (1 + np.exp(np.diff(np.stack(rows.top_logprobs)[:, :2])[:, 0]))
    surprises = ((rows["rank"] == 1) - chances) / np.sqrt(chances * (1 - chances))
    first, second = surprises.to_numpy(float).reshape(-1, 2).T
    assert max(abs(first.mean()), abs(second.mean()), abs((first * second).mean())) < 3.5 / 600**0.5


def test_a_sample_depends_only_on_the_seed_its_query_and_its_number(db, llama):
    rows = [{"id": f"p{n}", "text": text} for n, text in enumerate(PROMPTS)]
    whole = token_ids(generate(db, llama, rows, samples=10, top_p=0.9))
    assert len({tuple(ids) for ids in whole.values()}) > 45  # Equal prompts differ too.
    options = dict(top_p=0.9, name="pieces", partition_tokens=36)
    generate(db, llama, rows[::-1], samples=1, limit=2, **options)
    generate(db, llama, rows[::-1], samples=3, **options)
    pieces = generate(db, llama, rows[::-1], samples=10, **options)
    assert token_ids(pieces) == whole
    assert_plain_states(pieces, llama[0])
    other = token_ids(generate(db, llama, rows, samples=10, top_p=0.9, name="other", seed=1))
    assert sum(other[key] == ids for key, ids in whole.items()) < 5


def test_the_library_and_the_tree_draw_the_same_samples(db, llama):
    model, _ = llama
    tree = generate(db, llama, samples=2, stop="e")
    with model.model.layers[0].register_forward_hook(lambda *_: None):
        hooked = generate(db, llama, samples=2, stop="e", name="hooked")
    assert (methods(tree), methods(hooked)) == ({"tree"}, {"plain"})
    assert token_ids(hooked) == token_ids(tree)


def test_added_samples_work_like_the_first(db, llama, tmp_path):
    rows = [{"text": text, "rank": n} for n, text in enumerate(PROMPTS)]
    options = dict(layers=[1, 3], partition_tokens=64)
    whole = generate(db, llama, rows, samples=2, with_greedy=True, name="whole", **options)
    exp = generate(db, llama, rows, **options)
    encoding = dict(name="s", site="resid", layer=1, centre=False, quiet=True)
    exp.encode(plain_tokens.sae(0), **encoding)
    exp.project(unit=0, layer=1)
    n_before = sum(partition.size.token for partition in exp.folder.partitions())
    for n in (1, 2):
        generate(db, llama, rows, samples=n, **options)

    n_added = exp.sql("SELECT sum(n_generated) FROM responses WHERE run <> 'text'").fetchall()[0][0]
    assert sum(partition.size.token for partition in exp.folder.partitions()) == n_before + n_added
    states = exp.info()["results"]
    assert states.pop("predictions") == "current" and set(states.values()) == {"stale"}
    copy = exp.copy_to(tmp_path / "copy", quiet=True)
    for each in (whole, exp):
        each.encode(plain_tokens.sae(0), **encoding)
        each.extend(layers=2, model=llama[0], tokenizer=llama[1], quiet=True)
        each.export(tmp_path / f"{each.name}.parquet", layers=2, readout="last", quiet=True)
    assert exp.info()["results"]["features"] == "current"
    assert len(exp.sql("FROM features").df()) == len(whole.sql("FROM features").df())
    exported = (pd.read_parquet(tmp_path / f"{name}.parquet") for name in ("own", "whole"))
    assert len({frozenset(zip(rows.query_id, rows.run, strict=True)) for rows in exported}) == 1
    for where in (None, "rank = 3"):
        got, expected = (each.states("mean", where=where) for each in (exp, whole))
        assert got["rank"].dtype == np.int64
        np.testing.assert_allclose(got, expected, atol=1e-4)
    assert_plain_states(copy, llama[0])
    assert (
        exp.run("q004", "sample_1")["token_id"].values.tolist()
        == token_ids(whole)["q004", "sample_1"]
    )
    assert db.verify(quiet=True) == []


@pytest.mark.parametrize(
    "options",
    [
        dict(sites="resid,attn_out,mlp_out,mlp_act,head_out", attention="all"),
        dict(tokens="last,mean", attention="readout"),
        dict(store_dtype="int8"),
    ],
)
def test_the_options_of_an_ingest_store_what_they_would_there(db, llama, options):
    model, _ = llama
    exp = generate(db, llama, samples=2, stop="e", **options)
    tolerance = 0.05 if "store_dtype" in options else 1e-3
    for (query_id, run), ids in token_ids(exp).items():
        states, weights, _ = plain_pass(model, ids)
        last, mean = (exp.states(r).sel(query=query_id, run=run) for r in ("last", "mean"))
        assert relative_error(last, states[:, -1]) < tolerance
        assert relative_error(mean, states[:, 1:].mean(1)) < tolerance
        if "sites" in options and run == "sample_1":
            np.testing.assert_allclose(exp.run(query_id, run)["attention"], weights, atol=1e-4)
    if "sites" in options:
        assert_sites_match_plain_hooks(exp, model)


def test_a_stop_string_ends_the_text_even_across_tokens(db, llama):
    free = generate(db, llama, PROMPTS[:1], samples=4, name="free")
    texts = dict(free.sql("SELECT run, response FROM responses").fetchall())
    pieces = free.sql("SELECT text FROM tokens WHERE span = 'generated' AND run = 'sample_0'")
    pieces = [piece for (piece,) in pieces.fetchall()]
    stop = pieces[3][-1] + pieces[4] + pieces[5][0]
    exp = generate(db, llama, PROMPTS[:1], samples=4, stop=["no such text", stop])
    rows = exp.sql("SELECT run, response, finish_reason, n_generated FROM responses").fetchall()
    assert ("sample_0", texts["sample_0"].partition(stop)[0], "stop_string", 6) in rows
    assert {run: text for run, text, *_ in rows} == {r: t.split(stop)[0] for r, t in texts.items()}
    assert exp.counts == Counter(
        "at the length limit" if reason == "length" else "complete" for _, _, reason, _ in rows
    )


@pytest.mark.slow
def test_the_same_call_finishes_a_generation_killed_before_any_rename(db, tmp_path, llama):
    options, n_kept = dict(samples=3, layers=1, partition_tokens=54), []
    expected = token_ids(generate(fcdb.open(tmp_path / "whole"), llama, **options))
    with copies_before_changes(db.path, is_watched=lambda path: "/.draft" not in path) as remains:
        generate(db, llama, **options | {"samples": 1})
        generate(db, llama, **options)
    for left in map(fcdb.open, remains):
        kept = token_ids(left["own"]) if left.experiments else {}
        assert kept.items() <= expected.items()
        exp = generate(left, llama, **options)
        assert token_ids(exp) == expected and left.verify(quiet=True) == []
        assert_has_tokens(exp, exp.sql("FROM predictions").df())
        assert_plain_states(exp, llama[0])
        n_kept.append(len(kept))
    assert n_kept == sorted(n_kept) and len(set(n_kept)) > 2


def test_other_settings_and_bad_ones_are_refused(db, llama):
    generate(db, llama, samples=1, temperature=0.5, stop="e")
    same = dict(samples=2, temperature=0.5, stop="e")
    changes = dict(temperature=0.6, top_p=0.5, top_k=3, stop=None, seed=1, max_new_tokens=3)
    for name, value in changes.items():
        with pytest.raises(SettingsMismatchError, match=name):
            generate(db, llama, **same | {name: value})
    with pytest.raises(SettingsMismatchError, match="stop"):
        generate(db, llama)
    bad = [("temperature", -1), ("temperature", np.nan), ("top_p", 0), ("top_p", 1.5)]
    for name, value in [*bad, ("top_k", 0), ("samples", 0), ("stop", ""), ("stop", [3])]:
        with pytest.raises(UsageError, match=name):
            generate(db, llama, name="bad", **{name: value})
    assert len(token_ids(db["own"])) == 5 and db.experiments == ["own"]


def test_the_command_samples_as_the_method_does(cli, db, llama, llama_folder, tmp_path):
    (file := tmp_path / "prompts.txt").write_text("It is late\nThe dose is\n")
    options = ("--samples", 2, "--top-k", 30, "--seed", 3, "--stop", r"\n", "--stop", "e")
    given = ("--model", llama_folder, "--queries", file, "--db", db.path, "--template", "raw")
    code, out, err = cli("generate", *given, *options, "--name", "shell", "--max-new-tokens", 9)
    assert code == 0 and "complete" in out, err
    exp = generate(db, llama, file, samples=2, top_k=30, seed=3, stop=["e", "\n"])
    assert token_ids(db["shell"]) == token_ids(exp)
    assert db.sql("SELECT DISTINCT stop FROM responses").fetchall() == [('["\\n", "e"]',)]
