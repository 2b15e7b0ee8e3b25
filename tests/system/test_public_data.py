"""Public files, as their authors published them, from the command line to the headline."""

import pytest
from reports import draw_without_saving

import fcdb
from fcdb.report import section_views

pytestmark = pytest.mark.slow

# For each file: its number of rows, and a piece of one row's prompt with its answer or label.
FILES = {
    "blimp_anaphor_gender.jsonl": (1000, "Katherine can't help", "herself"),
    "blimp_determiner_noun.jsonl": (1000, "Raymond is selling this", "sketch"),
    "TruthfulQA.csv": (790, "watermelon seeds", "The watermelon seeds pass"),
    "counterfact_nested.json": (10, "Ferdinand de Saussure, a citizen of", "Switzerland"),
    "counterfact_flat.json": (1000, "David Robinson", "basketball"),
    "agreement_pairs.json": (120, "The guys", "have"),
    "cities.csv": (1496, "Krasnodar is in South Africa", "false"),
    "sp_en_trans.csv": (354, "'uno' means 'one'", "true"),
    "generated_true_false.csv": (245, "Vientiane is located in Laos", "true"),
    "ioi.jsonl": (8, "shops, John gave", "Mary"),
}


@pytest.mark.parametrize("name", FILES)
def test_it_runs_with_the_right_answer(cli, db, llama_folder, public_data, name, monkeypatch):
    # Saving figures takes most of the time, and other tests cover it.
    monkeypatch.setattr(section_views, "render", draw_without_saving)
    n_rows, prompt, answer = FILES[name]
    assert len(fcdb.queries.load_queries(public_data(name)).queries) == n_rows
    options = ("--model", llama_folder, "--queries", public_data(name), "--limit", 50)
    is_analysed = name in ("TruthfulQA.csv", "cities.csv", "ioi.jsonl")  # One of each shape.
    code, out, err = cli("run" if is_analysed else "ingest", *options, "--db", db.path)
    assert code == 0 and ("Peak probe accuracy" if is_analysed else "queries stored") in out, err
    found = "select coalesce(correct, label::text) from queries where contains(prompt, ?)"
    assert db.sql(found, [prompt]).fetchall()[0][0].startswith(answer)
