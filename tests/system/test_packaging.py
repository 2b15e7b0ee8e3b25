"""A wheel holds the stage folders and their data, and runs away from the checkout."""

import os
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def test_a_wheel_runs_outside_the_checkout(tmp_path, llama_folder, python):
    [wheel] = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    code = """
import sys, fcdb.cli
fcdb.cli.app(["run", "--model", sys.argv[1], "--limit", "30"], standalone_mode=False)
files = [module.__file__ for name, module in sys.modules.items() if name.split(".")[0] == "fcdb"]
assert all(file.startswith(sys.argv[2]) for file in files), files
"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    printed = python(code, llama_folder, tmp_path / "site", cwd=tmp_path, env=environment)
    assert "30 of 30 queries" in printed
