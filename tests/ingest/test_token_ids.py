"""Token ids as input, against plain passes over the same ids."""

import json

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from reference import plain_pass, relative_error

from fcdb import errors

IDS = [[40, 41, 40, 2, 300], [77], [5, 6, 7, 8, 9, 10, 11]]
ROWS = [{"input_ids": ids, "year": 1900 + n} for n, ids in enumerate(IDS)]


@pytest.fixture
def ingest(db, llama):
    def run(rows=ROWS, **options):
        return db.ingest(
            llama[0], rows, tokenizer=llama[1], **{"name": "e", "quiet": True} | options
        )

    return run


def stored_ids(exp):
    rows = exp.sql(
        "SELECT list(token_id ORDER BY position) FROM tokens GROUP BY query_id ORDER BY query_id"
    )
    return [ids for (ids,) in rows.fetchall()]


def test_ids_are_run_exactly_as_given(ingest, llama):
    model, tokenizer = llama
    assert tokenizer("a").input_ids[0] == tokenizer.bos_token_id
    exp = ingest()
    assert stored_ids(exp) == IDS and exp.manifest.settings.bos is False
    for n, ids in enumerate(IDS, start=1):
        assert relative_error(exp.run(f"q{n:03d}").hidden, plain_pass(model, ids)[0]) < 1e-4
    queries = exp.sql("SELECT * FROM queries").df()
    assert queries.text.tolist() == [tokenizer.decode(ids) for ids in IDS]
    assert queries.year.tolist() == [1900, 1901, 1902] and "input_ids" not in queries


@pytest.mark.parametrize("form", ["jsonl", "parquet", "csv", "frame", "dataset", "torch", "mapped"])
def test_every_source_gives_the_same_ids(ingest, tmp_path, form):
    frame, file, options = pd.DataFrame(ROWS), tmp_path / f"ids.{form}", {}
    if form == "jsonl":
        file.write_text("\n".join(map(json.dumps, ROWS)))
    elif form in ("parquet", "csv"):
        getattr(frame, f"to_{form}")(file, index=False)
    elif form == "mapped":
        options = {"map": {"input_ids": "sample"}}
    sources = {
        "frame": frame.assign(input_ids=frame.input_ids.map(np.array)),
        "dataset": datasets.Dataset.from_list(ROWS),
        "torch": [
            {"input_ids": torch.tensor(ids), "attention_mask": [1] * len(ids)} for ids in IDS
        ],
        "mapped": [{"sample": ids, "text": "another text"} for ids in IDS],
    }
    assert stored_ids(ingest(sources.get(form, file), **options)) == IDS


def test_a_file_of_one_row_is_not_taken_for_a_list_of_rows(ingest, tmp_path):
    (tmp_path / "one.json").write_text('{"input_ids": [5, 6]}')
    assert stored_ids(ingest(tmp_path / "one.json")) == [[5, 6]]


def test_rows_with_a_text_are_still_texts_and_the_plan_offers_their_ids(db, llama):
    plan = db.plan(llama[0], [{"text": "It is", "input_ids": [5, 6]}], tokenizer=llama[1])
    assert plan.tally.longest_run == llama[1]("It is").input_ids
    assert "input_ids" in plan.mapping


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": []}, "row 2: input_ids is empty"),
        ({"input_ids": None}, "row 2: input_ids is empty"),
        ({"input_ids": [5, 1.5]}, "has 1.5, which is not a token id"),
        ({"input_ids": [5, -100]}, "has -100, which"),
        ({"input_ids": [True]}, "has True, which"),
        ({"input_ids": ["5"]}, "has '5', which"),
        ({"input_ids": [2**70]}, "not a token id"),
        ({"input_ids": [[5, 6]]}, "one list of whole numbers"),
        ({"input_ids": 5}, "is 5, not a list"),
        ({"input_ids": [5, 10**6]}, "'q002' has the token id 1000000"),
        ({"input_ids": [5, 0], "attention_mask": [1, 0]}, "marks padding"),
    ],
)
def test_anything_but_a_list_of_the_models_ids_is_refused(ingest, db, row, message):
    with pytest.raises(errors.FcdbError, match=message):
        ingest([ROWS[0], row])
    assert not (db.path / "e").exists()


@pytest.mark.parametrize("option", [{"bos": "yes"}, {"template": "Q: {prompt}"}, {"prefix": "a b"}])
def test_options_that_would_add_tokens_are_refused(ingest, option):
    with pytest.raises(errors.UsageError, match="exactly as given"):
        ingest(**option)


def test_resuming_growing_and_extending_use_the_stored_ids(ingest, llama):
    ingest(ROWS[:2], layers=1)
    with pytest.raises(errors.SettingsMismatchError, match="q002"):
        ingest([ROWS[0], ROWS[1] | {"input_ids": [78]}], layers=1)
    exp = ingest(layers=1)
    exp.extend(layers=2, model=llama[0], tokenizer=llama[1], quiet=True)
    assert stored_ids(exp) == IDS
    expected = np.stack([plain_pass(llama[0], ids)[0][2, -1] for ids in IDS])
    assert relative_error(exp.states("last").sel(run="text", layer=2).values, expected) < 1e-4


def test_appended_ids_get_no_bos_token_and_keep_their_labels(ingest):
    ingest(ROWS[:2])
    exp = ingest([{"input_ids": IDS[2], "rank": list(range(7))}], append=True)
    assert stored_ids(exp) == IDS
    assert exp.sql("SELECT count(rank), bool_and(rank = position) FROM tokens").fetchall() == [
        (7, True)
    ]


def test_steering_and_patching_run_the_stored_ids(ingest, llama):
    model, tokenizer = llama
    exp, pair = ingest(), [50, 60]
    direction = np.ones(model.config.hidden_size, np.float32)
    exp.steer(direction, layer=1, scale=0, tokens=pair, model=model, tokenizer=tokenizer)
    got = exp.sql("SELECT any_value(logit_diff) FROM steering GROUP BY query_id ORDER BY query_id")
    with torch.no_grad():
        logits = np.stack([model(torch.tensor([ids])).logits[0, -1, pair] for ids in IDS])
    np.testing.assert_allclose(got.df().values[:, 0], logits[:, 0] - logits[:, 1], atol=1e-3)
    exp.patch("zero", site="mlp", target="text", tokens=pair, model=model, tokenizer=tokenizer)
    got = exp.sql("""SELECT any_value(target) FROM patching WHERE metric = 'logit_diff'
                     GROUP BY query_id ORDER BY query_id""")
    np.testing.assert_allclose(got.df().values[:, 0], logits[:, 0] - logits[:, 1], atol=1e-3)


def test_lists_as_long_as_the_ids_label_the_tokens(ingest):
    rows = [{"input_ids": ids, "is_odd": [id % 2 == 1 for id in ids]} for ids in IDS]
    tokens = ingest(rows, max_tokens=4).sql("SELECT token_id, is_odd FROM tokens").df()
    assert len(tokens) == 9 and (tokens.is_odd == (tokens.token_id % 2 == 1)).all()


@pytest.mark.hub
def test_gpt2s_published_induction_scores(db, public_data):
    published = json.loads(public_data("ioi_published.json").read_text())["induction_score"]
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(100, 20000, (2, 100), generator=generator).repeat(1, 2)
    exp = db.ingest("gpt2", [{"input_ids": row} for row in ids], attention="all", quiet=True)
    weights = [
        exp.run(query).attention.transpose("block", "head", ...) for query in ("q001", "q002")
    ]
    scores = np.diagonal(np.stack(weights), -99, -2, -1).mean((0, -1))
    np.testing.assert_allclose(scores, published, atol=1e-4)
