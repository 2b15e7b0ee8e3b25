"""The early-warning study on a tiny model, through the API and the command line."""

import json
import shutil
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import tiny
from reference import plain_pass
from reports import draw_without_saving, first_screen, page_text
from scipy.special import log_softmax
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fcdb
from fcdb import errors

pytestmark = pytest.mark.slow
N, N_SHARED, N_UNITS = 80, 4, 32
FIRST, SECOND = NAMES = [f"tiny-llama-{stem}-early-warning" for stem in ("first", "second")]
FORCED = "tiny-llama-facts-early-warning-forced"
OPTIONS = {"template": "Q: {prompt}", "max_new_tokens": 3, "samples": 2, "quiet": True}
MOMENTS = ["before", "first_token", "whole_answer"]
IDS = [f"q{n}" for n in range(N)]
IS_RIGHT = np.arange(N) % 2 == 0


def questions(start=0, n_questions=N):
    """A question that ends in "dose" will be graded as right, and one in "loan" as wrong."""
    return [
        dict(id=f"q{n}", question=f"Is {start + n} the {('dose', 'loan')[n % 2]}", answer="zzz")
        for n in range(n_questions)
    ]


def grade(exp, correct=IS_RIGHT, is_refusal=False):
    rows = {"query_id": IDS, "run": "text", "correct": correct, "is_refusal": is_refusal}
    exp.annotate(pd.DataFrame(rows), replace=True, quiet=True)


def verdicts(found):
    return found.fillna({"moment": ""}).set_index(["finding", "moment"])["verdict"].sort_index()


@pytest.fixture(scope="module")
def studied(tmp_path_factory, llama_folder):
    folder = tmp_path_factory.mktemp("warning")
    first, second = folder / "first.jsonl", folder / "second.jsonl"
    for file, start in ((first, 0), (second, N - N_SHARED)):
        file.write_text("\n".join(map(json.dumps, questions(start))))
    db = fcdb.open(folder / "fcdb-data")
    found = db.early_warning(llama_folder, first, transfer=second, **OPTIONS)
    assert found[["experiment", "verdict"]].values.tolist() == [
        [name, "not measurable"] for name in NAMES
    ]
    for name in NAMES:
        grade(db[name])
    db.early_warning(llama_folder, first, transfer=second, **OPTIONS)
    return folder


@pytest.fixture
def db(studied, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(studied, tmp_path / "work"))
    monkeypatch.setattr("fcdb.report.section_views.render", draw_without_saving)
    return fcdb.open()


def plain_evidence(exp, model):
    """Return each moment's states (question, layer, unit), and two baselines, from plain passes."""
    statement = """SELECT query_id, list(token_id ORDER BY position), count_if(span = 'generated')
        FROM tokens WHERE run = 'text' GROUP BY ALL"""
    runs, rows = {row[0]: row[1:] for row in exp.sql(statement).fetchall()}, []
    for ids, n in map(runs.get, IDS):
        hidden, _, logits = plain_pass(model, ids)
        logprobs = log_softmax(logits[-n - 1 : -1], axis=1)
        moments = hidden[:, -n - 1], hidden[:, -n], hidden[:, -n:].mean(1)
        minus_entropy = (np.exp(logprobs) * logprobs).sum(1).mean()
        rows.append((*moments, logprobs[range(n), ids[-n:]].mean(), minus_entropy))
    columns = map(np.array, zip(*rows, strict=True))
    return dict(zip([*MOMENTS, "logprob", "entropy"], columns, strict=True))


def scores(exp, detector, moment=None):
    statement = "FROM warning_scores WHERE detector = ? AND moment IS NOT DISTINCT FROM ?"
    return exp.sql(statement, [detector, moment]).df().set_index("query_id").loc[IDS]


def logistic(c=2 / N_UNITS):
    return make_pipeline(StandardScaler(), LogisticRegression(C=c, tol=1e-9, max_iter=10_000))


def test_probes_and_their_transfer_equal_plain_passes_and_scikit_learn(db, llama):
    exp = db[FIRST]
    own, other = (plain_evidence(db[name], llama[0]) for name in NAMES)
    layers = exp.sql("FROM warning_layers WHERE detector = 'probe'").df()
    for moment, rows in layers.groupby("moment"):
        stored = scores(exp, "probe", moment)
        for row in rows[rows.is_chosen].itertuples():
            states, train = own[moment][:, row.layer], (stored.fold != row.fold).to_numpy()
            probe = logistic().fit(states[train], IS_RIGHT[train])
            expected = probe.decision_function(states[~train])
            np.testing.assert_allclose(stored.score[~train], expected, atol=2e-3)

        layer = rows.groupby("layer").auroc.mean().idxmax()
        probe = logistic().fit(own[moment][:, layer], IS_RIGHT)
        there = probe.decision_function(other[moment][N_SHARED:, layer])
        statement = "SELECT auroc, n FROM warning_aurocs WHERE tested_on = ? AND moment = ?"
        expected = roc_auc_score(IS_RIGHT[N_SHARED:], there), N - N_SHARED
        assert exp.sql(statement, [SECOND, moment]).fetchall() == [pytest.approx(expected)]
    assert sorted(layers.moment.unique()) == MOMENTS
    for name in ("logprob", "entropy"):
        np.testing.assert_allclose(scores(exp, name).score, own[name], atol=1e-3)


def test_the_forced_probe_equals_scikit_learns(db, llama):
    exp, statement = db[FIRST], "FROM warning_layers WHERE detector = 'forced_probe' AND is_chosen"
    [layer] = exp.sql(statement).df().layer
    forced = db[FORCED].states("answer").sel(layer=layer, run=["correct", "incorrect"]).values
    probe = logistic(1).fit(forced.reshape(-1, N_UNITS).astype(float), [True, False] * len(forced))
    own = plain_evidence(exp, llama[0])
    for moment in MOMENTS[1:]:
        expected = probe.decision_function(own[moment][:, layer])
        np.testing.assert_allclose(scores(exp, "forced_probe", moment).score, expected, atol=0.01)


def test_disagreement_is_the_overlap_of_a_questions_responses(db, llama_folder):
    # At this temperature, some samples repeat the greedy answer.
    options = OPTIONS | {"max_new_tokens": 1, "temperature": 0.3, "with_greedy": True}
    exp = db.generate(llama_folder, questions(), name="cool", **options)
    grade(exp)
    exp.analyze_warning(quiet=True)
    responses = dict(
        exp.sql("SELECT query_id, list(response) FROM responses GROUP BY 1").fetchall()
    )
    stored, seen = scores(exp, "disagreement").score, set()
    for query_id, texts in responses.items():
        words = [text.strip().lower() for text in texts]
        if all(word.isalpha() and word not in ("a", "an", "the") for word in words):
            seen.add(expected := np.mean([a == b for a, b in combinations(words, 2)]))
            assert stored[query_id] == pytest.approx(expected)
    assert len(seen) == 3


def test_the_command_reuses_its_work_and_reports_a_planted_signal(
    db, llama_folder, cli, monkeypatch
):
    monkeypatch.setattr("fcdb.studies.early_warning.stored.evaluate", None)
    files = {file: file.stat().st_mtime_ns for file in db.path.glob("*/commits/*")}
    code, out, _ = cli(
        *("early-warning", "--model", llama_folder, "--template", OPTIONS["template"]),
        *("--queries", "first.jsonl", "--transfer", "second.jsonl"),
        *("--max-new-tokens", 3, "--samples", 2),
    )
    assert code == 0 and db.experiments == sorted([*NAMES, FORCED])
    assert files == {file: file.stat().st_mtime_ns for file in db.path.glob("*/commits/*")}
    out = " ".join(out.split())
    assert out.count("40 are right, 40 wrong and 0 refused. The transfer leaves out 4 ") == 2
    assert "Before the answer: seen. AUROC 1.000" in out

    # The question's words give the grade away, so the probe must not be credited with more.
    found = verdicts(db[FIRST].sql("FROM warning_findings").df())
    assert found["transfer_to_set", "before"] == "seen"
    assert not found[["against_best", "adds_to_best", "adds_to_all"]].isin(["seen", "better"]).any()

    page = db.path / "report" / "index.html"
    assert "Before the answer: seen. AUROC 1.000" in first_screen(page)
    assert "The forced-completion probe, at its first token" in page_text(page)
    drawn = pd.read_csv(page.parent / "figures" / f"{FIRST}-warning_aurocs.csv").set_index("label")
    expected = roc_auc_score(IS_RIGHT, scores(db[FIRST], "logprob").score)
    assert len(drawn) == 9 and drawn.value["Log-probability"] == pytest.approx(expected, abs=1e-5)


def test_shuffled_grades_give_no_finding(db):
    for seed, name in enumerate(NAMES):
        grade(db[name], np.random.default_rng(seed).permutation(IS_RIGHT))
    found = db[FIRST].analyze_warning(transfer=SECOND, forced=FORCED, quiet=True)
    assert set(found.verdict) == {"measurable", "not seen", "no clear difference"}


def test_refusals_are_their_own_class(db):
    exp, is_refusal = db[FIRST], np.isin(np.arange(N), [1, 3, 5, 7])
    grade(exp, is_refusal=is_refusal)
    found = exp.analyze_warning(replace=True, quiet=True)
    assert found.text[0] == "40 are right, 36 wrong and 4 refused."
    scored = exp.sql("SELECT DISTINCT query_id FROM warning_scores").df().query_id
    assert set(scored) == set(np.array(IDS)[~is_refusal])
    statement = "SELECT max(share_answered), arg_max(accuracy, n) FROM warning_abstention"
    assert exp.sql(statement).fetchall() == [pytest.approx((76 / 80, 40 / 76))]


def add_samples(db, model):
    options = OPTIONS | {"samples": 3, "layers": [0, 1, 2, 3], "stop": "\n", "with_greedy": True}
    db.generate(model, "first.jsonl", name=FIRST, **options)


CHANGES = {
    "own grades": lambda db, _: grade(db[FIRST], np.arange(N) < 40),
    "other grades": lambda db, _: grade(db[SECOND], np.arange(N) < 40),
    "samples": add_samples,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_input_makes_the_results_stale(db, llama_folder, change):
    def stored():
        return [db[FIRST].sql(f"FROM warning_{t} ORDER BY ALL").df() for t in ("aurocs", "layers")]

    def states():
        return {s for table, s in db[FIRST].info()["results"].items() if "warning_" in table}

    before = pd.concat(stored())
    assert states() == {"current"}
    CHANGES[change](db, llama_folder)
    assert states() == {"stale"}
    assert "analyze" in first_screen(db.report([FIRST], quiet=True))
    db[FIRST].analyze_warning(transfer=SECOND, forced=FORCED, quiet=True)
    assert states() == {"current"} and not pd.concat(stored()).equals(before)


def test_a_copy_under_another_name_keeps_its_figures(db):
    db[FIRST].analyze_warning(replace=True, quiet=True)
    db[FIRST].copy_to(db, name="copy", quiet=True)
    page = db.report(["copy"], quiet=True)
    assert len(list(page.parent.glob("figures/copy-warning_*.csv"))) == 3


def test_the_default_frame_and_too_few_answers(db, llama_folder, capsys):
    db.early_warning(llama_folder, questions(n_questions=3), name="few", forced=False)
    assert "Not measurable. 0 are right" in capsys.readouterr().out
    before, after = db["few"].manifest.frame
    assert before.count("\nA: ") == 4 and (before[-3:], after) == ("Q: ", "\nA:")
    assert db["few"].sql("SELECT count(*) FROM responses").fetchall() == [(15,)]
    assert "30 of each are needed" in first_screen(db.report(["few"], quiet=True))


def test_responses_without_accepted_answers_can_be_graded_by_the_user(db, llama_folder):
    prompts = [{"id": row["id"], "text": row["question"]} for row in questions()]
    with pytest.raises(errors.QuerySetError, match="no column of accepted answers"):
        db.early_warning(llama_folder, prompts, **OPTIONS)
    exp = db.generate(llama_folder, prompts, name="own", **OPTIONS | {"samples": None})
    with pytest.raises(errors.NotApplicableError, match="have no grades"):
        exp.analyze_warning()
    rows = pd.DataFrame({"query_id": IDS, "run": "text"})
    exp.annotate(rows.assign(correct=IS_RIGHT.astype(int))[:-2], quiet=True)
    found = exp.analyze_warning(quiet=True)
    assert "2 have no grade. Not every question has a sample" in found.text[0]
    assert verdicts(found)["warning", "before"] == "seen"
    exp.annotate(rows.assign(correct=np.arange(N) % 5), replace=True, quiet=True)
    with pytest.raises(errors.NotApplicableError, match="must be true or false"):
        exp.analyze_warning()


def test_unsuitable_experiments_are_refused_and_nothing_is_lost(db, llama_folder):
    exp, (model, tokenizer) = db[FIRST], tiny.make_model("llama", seed=1)
    few, options = questions(n_questions=2), OPTIONS | {"with_greedy": True}
    db.generate(model, few, tokenizer=tokenizer, name="stranger", **options)
    db.generate(llama_folder, few, name="shallow", layers=1, **options)
    db.generate(llama_folder, few, name="sampled", **OPTIONS)
    for keywords, error, message in [
        ({"transfer": FIRST}, errors.UsageError, "another experiment"),
        ({"transfer": "stranger"}, errors.SettingsMismatchError, "different models"),
        ({"transfer": "shallow"}, errors.NotStoredError, "lacks the layers 0, 2, 3"),
        ({"transfer": "sampled"}, errors.NotApplicableError, "no greedy responses"),
        ({"transfer": FORCED}, errors.NotApplicableError, "no greedy responses"),
        ({"forced": SECOND}, errors.NotApplicableError, "forced"),
    ]:
        with pytest.raises(error, match=message):
            exp.analyze_warning(**keywords)
    with pytest.raises(errors.UsageError, match="describes a second set"):
        db.early_warning(llama_folder, few, transfer_map={"answer": "answer"})
    assert set(exp.info()["results"].values()) == {"current"}
