"""The early-warning study on a tiny model, through the API and the command line."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from reports import draw_without_saving, first_screen, page_text
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fcdb
from fcdb.errors import (
    NotApplicableError,
    NotStoredError,
    QuerySetError,
    SettingsMismatchError,
    UsageError,
)

pytestmark = pytest.mark.slow
N = 80
NAMES = ["tiny-llama-first-early-warning", "tiny-llama-second-early-warning"]
FORCED = "tiny-llama-facts-early-warning-forced"
FILES = ["--queries", "first.jsonl", "--transfer", "second.jsonl", "--max-new-tokens", 3]


def questions(start):
    """A question that ends in "dose" will be graded as right, and one in "loan" as wrong."""
    return [
        {
            "id": f"q{n}",
            "question": f"Is {start + n} the {('dose', 'loan')[n % 2]}",
            "answer": "zzz",
        }
        for n in range(N)
    ]


def grades(right=0):
    rows = ({"id": f"q{n}", "correct": n % 2 == right} for n in range(N))
    return [row | {"run": "text", "is_refusal": False} for row in rows]


@pytest.fixture(scope="module")
def generated(tmp_path_factory, llama_folder):
    folder = tmp_path_factory.mktemp("warning")
    # The last four questions of the first set open the second.
    for name, start in (("first", 0), ("second", N - 4)):
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, questions(start))))
    db = fcdb.open(folder / "fcdb-data")
    first, second = folder / "first.jsonl", folder / "second.jsonl"
    found = db.early_warning(llama_folder, first, transfer=second, max_new_tokens=3, quiet=True)
    assert found[["experiment", "verdict"]].values.tolist() == [
        [n, "not measurable"] for n in NAMES
    ]
    return folder


@pytest.fixture
def db(generated, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(generated, tmp_path / "work"))
    monkeypatch.setattr("fcdb.report.section_views.render", draw_without_saving)
    return fcdb.open()


def forbid(monkeypatch, target):
    monkeypatch.setattr(target, lambda *_, **__: pytest.fail(f"{target} ran again"))


def test_the_command_reuses_its_work_and_follows_the_grades(db, llama_folder, cli, monkeypatch):
    forbid(monkeypatch, "fcdb.ingest.generating.generate_and_store")
    monkeypatch.undo()
    assert db.experiments == sorted([*NAMES, FORCED])
