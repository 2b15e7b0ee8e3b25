"""The whole of `analyze` on a store: its tables, its saved SQL, and sets that it partly fits."""

import json
from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest
import tiny
from scipy import stats
from sklearn.metrics import roc_auc_score

import fcdb
from fcdb import analysis
from fcdb.analysis import pipeline
from fcdb.analysis.tables import SCHEMAS
from fcdb.queries import builtin_queries
from fcdb.queries.saved import saved_statements

KEYS = """query_id run readout scheme measure comparison test subset train_domain test_domain
    layer block fold""".split()  # noqa: SIM905
    assert ("unbalanced" in exp.headline()) >= (name == "yes-no")


def test_without_a_control_run(db, llama_folder, capsys):
    exp = db.ingest(llama_folder, ROWS[:6], control=False)
    exp.analyze()
    assert "there is no control run" in capsys.readouterr().err
    assert table(exp, "verdicts").empty and "Random-token" not in exp.headline()
