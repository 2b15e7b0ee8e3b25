"""The model's own answers beside the forced ones, against plain passes."""

from dataclasses import replace

import numpy as np
import pytest
from reference import plain_pass

import fcdb
from fcdb.queries import LabelledQuery, LabelledSet
from fcdb.queries.responses import with_response
from fcdb.store.folder import ExperimentFolder
from fcdb.studies.forced_completion.cross_experiment import generation_geometry

pytestmark = pytest.mark.slow

RESPONSES = [" the", " a", " so the", " it is a", " no"] * 3
QUERIES = [LabelledQuery(f"q{n}", f"Word {n} is", "the", "a") for n in range(len(RESPONSES))]
# Other ids, in another order, and without the first query.
FORCED = [replace(query, id=f"f{query.id}") for query in QUERIES[:0:-1]]


def cosine(first, second):
    return (
        (first * second).sum(-1) / np.linalg.norm(first, axis=-1) / np.linalg.norm(second, axis=-1)
    )


def compare(db, forced):
    return generation_geometry(*(ExperimentFolder(db.path, name) for name in (forced, "own")))


@pytest.fixture(scope="module")
def db(tmp_path_factory, llama_folder):
    db = fcdb.open(tmp_path_factory.mktemp("own"))
    light = {"attention": "none", "partition_tokens": 64, "quiet": True}
    answered = LabelledSet(list(map(with_response, QUERIES, RESPONSES)))
    db.ingest(llama_folder, answered, name="own", join="", **light)
    forced = LabelledSet(FORCED)
    db.ingest(llama_folder, forced, name="forced", **light)
    db.ingest(llama_folder, forced, name="framed", template="Q: {prompt}", **light)
    assert compare(db, "framed").empty and db["own"].info()["results"] == {}
    compare(db, "forced")
    return db


def test_each_answer_is_compared_with_the_forced_runs_on_its_stem(db, llama):
    model, tokenizer = llama
    table = db["own"].sql("from generation_geometry order by layer").df()
    assert set(table.query_id) == {f"q{n}" for n in range(1, 15) if RESPONSES[n] != " no"}
    for query_id, rows in table.groupby("query_id"):
        prompt, response = QUERIES[int(query_id[1:])].prompt, RESPONSES[int(query_id[1:])]
        stem, *ends = (
            plain_pass(model, tokenizer(prompt + text).input_ids)[0][:, -1]
            for text in ("", response, " the", " a")
        )
        own, right, wrong = (end - stem for end in ends)
        is_right = response.endswith("the")
        lengths = np.linalg.norm([own, right if is_right else wrong], axis=-1)
        np.testing.assert_allclose(
            rows[["cos_correct", "cos_incorrect", "forced_cos", "norm_ratio"]].T,
            [cosine(own, right), cosine(own, wrong), cosine(right, wrong), lengths[0] / lengths[1]],
            atol=1e-3,
        )
        assert {*zip(rows.is_right, rows.same_tokens, strict=True)} == {
            (is_right, response in (" the", " a"))
        }


def test_the_curves_and_the_finding_split_right_answers_from_wrong(db):
    exp = db["own"]
    wrong = exp.sql("from generation_geometry where not is_right").df()
    curves = exp.sql("from generation_curves where measure = 'cos_incorrect' order by layer").df()
    for subset, rows in (("wrong", wrong), ("wrong_reworded", wrong[~wrong.same_tokens])):
        means = rows.groupby("layer").cos_incorrect.mean()
        np.testing.assert_allclose(curves[curves.subset == subset]["mean"], means)
    exp.analyze("findings", quiet=True)
    [found] = exp.sql("from findings where finding = 'generation'").df().itertuples()
    widest = wrong[wrong.layer > 0].groupby("layer").forced_cos.mean().idxmin()
    assert found.estimate == pytest.approx(wrong[wrong.layer == widest].cos_incorrect.mean())
    assert found.verdict == "descriptive" and "own 5 right" in found.text
    assert "own 6 wrong" in found.text and " 5 of the responses repeat" in found.text


def test_the_tables_go_stale_with_the_forced_experiment(db, llama_folder):
    db.ingest(llama_folder, LabelledSet([*FORCED, QUERIES[0]]), name="forced", attention="none")
    assert db["own"].info()["results"]["generation_curves"] == "stale"
    db.remove("forced")
    assert not any(table.startswith("generation") for table in db["own"].info()["results"])
