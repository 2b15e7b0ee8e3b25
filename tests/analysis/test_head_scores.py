"""Attention that is rebuilt from queries and keys, and the heads' scores."""

import numpy as np
import pytest
import tiny
from reference import plain_pass

from fcdb.errors import NotStoredError, UsageError

GPT2 = "openai-community/gpt2"


def repeated_tokens(n_texts, length, n_vocab):
    rng = np.random.default_rng(0)
    halves = (rng.integers(10, n_vocab, length).tolist() for _ in range(n_texts))
    return [{"input_ids": [1, *half, *half]} for half in halves]


def plain_scores(model, rows):
    """(behaviour, block, head), by a loop over the tokens."""
    found = [[], [], [], []]
    for ids in (row["input_ids"] for row in rows):
        weights = plain_pass(model, ids)[1]
        for i in range(1, len(ids)):
            copies = [j for j in range(i) if ids[j] == ids[i]]
            sources = [[i - 1], [j + 1 for j in copies], copies]
            for own, some in zip(found, sources, strict=False):
                if later := [j for j in some if j > 0]:
                    own.append(weights[:, :, i, later].sum(-1))
            found[3].append(weights[:, :, i, 0])
    return np.array([np.mean(own, 0) for own in found])


@pytest.mark.parametrize("stored", [dict(sites=["q", "k"]), dict(attention="all")])
def test_the_scores_are_means_of_the_models_own_weights(db, cli, stored):
    model, tokenizer = tiny.make_model("gemma2", sliding_window=50)
    rows = repeated_tokens(3, 40, 60) + repeated_tokens(2, 5, 300) + [{"input_ids": [7]}]
    exp = db.ingest(model, rows, tokenizer=tokenizer, partition_tokens=128, quiet=True, **stored)
    scores = exp.head_scores(quiet=True)
    names = ["previous_token", "induction", "duplicate_token", "sink"]
    np.testing.assert_allclose(scores[names].T, plain_scores(model, rows).reshape(4, -1), atol=1e-5)
    assert exp.sql("select count(*) from head_scores").fetchall() == [(12,)]

    some = exp.head_scores(layers=-1, where="query_id = 'q004'", name="one", quiet=True)
    np.testing.assert_allclose(some[names].T, plain_scores(model, rows[3:4])[:, -1], atol=1e-5)
    alone = exp.head_scores(where="query_id = 'q006'", save=False, quiet=True)
    assert alone[names].isna().all(axis=None)

    expected = plain_pass(model, rows[0]["input_ids"])[1]
    got = exp.attention("q001", layers="1:", heads=[3, 0])
    np.testing.assert_allclose(got, expected[1:, [3, 0]], atol=1e-5)
    [image] = exp.plot.attention_map("q001", block=1, head=3).images
    np.testing.assert_allclose(image.get_array().filled(0), expected[1, 3], atol=1e-5)
    best = scores.nlargest(1, "induction").iloc[0]
    assert f"{best.layer:.0f}.{best['head']:.0f} (" in cli("head-scores", "--db", db.path)[1]


def test_missing_inputs_are_named_and_can_be_added(db, llama):
    model, tokenizer = llama
    exp = db.ingest(model, ["One text, one text."], tokenizer=tokenizer, sites="q", layers=1)
    with pytest.raises(NotStoredError, match=r"run `extend` with .*q,k.*1"):
        exp.attention("q001", layers=1)
    exp.extend(sites="k", model=model)
    expected = plain_pass(model, exp.run("q001").token_id.values.tolist())[1]
    np.testing.assert_allclose(exp.attention("q001"), expected[1:2], atol=1e-5)
    with pytest.raises(UsageError, match="heads must be numbers from 0 to 3"):
        exp.attention("q001", heads=4)


@pytest.mark.hub
def test_gpt2_has_its_known_heads(db):
    rows = repeated_tokens(4, 40, 50_000)
    rows = [{"input_ids": [50256, *row["input_ids"][1:]]} for row in rows]
    scores = db.ingest(GPT2, rows, sites=["q", "k"], quiet=True).head_scores(quiet=True)
    by_head = scores.set_index(["layer", "head"])
    assert set(by_head.induction.nlargest(5).index) == {(5, 5), (6, 9), (5, 1), (7, 10), (7, 2)}
    assert by_head.previous_token.idxmax() == (4, 11)
    assert {(3, 0), (0, 5)} <= set(by_head.duplicate_token.nlargest(3).index)
