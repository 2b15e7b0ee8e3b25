"""The catalog under the oldest supported DuckDB, which is installed into a folder for the test."""

import os
import subprocess
import sys
from pathlib import Path

import duckdb
import pandas as pd
import pytest

pytestmark = [pytest.mark.hub, pytest.mark.slow]

OLDEST = Path(__file__).parents[2] / "constraints-oldest.txt"
READ_EVERY_VIEW = """
import sys, duckdb
catalog = duckdb.connect(sys.argv[1] + "/catalog.duckdb", read_only=True)
print(duckdb.__version__)
for (name,) in catalog.sql("show tables").fetchall():
    print(name, catalog.sql(f'from "{name}" order by all').fetchall())
"""


def test_the_oldest_duckdb_reads_every_view_as_this_one_does(copy, tmp_path, python):
    options = ["--quiet", "--no-compile", "--target", tmp_path / "old", "--constraint", OLDEST]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, "duckdb"], check=True)
    with_oldest = os.environ | {"PYTHONPATH": str(tmp_path / "old")}
    copy["tiny"].save("mine", pd.DataFrame({"note": [7]}))
    version, *views = python(READ_EVERY_VIEW, copy.path, env=with_oldest).splitlines()
    assert f"duckdb=={version}" in OLDEST.read_text("utf-8").split()
    assert "mine [('tiny', 7)]" in views
    assert [duckdb.__version__, *views] == python(READ_EVERY_VIEW, copy.path).splitlines()
