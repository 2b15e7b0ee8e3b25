"""fcdb as it is installed: its wheel, its requirements, and what it leaves alone in a process."""

import json
import os
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
REQUIRED = {each.name: each.specifier for each in map(Requirement, PROJECT["dependencies"])}


def pins(file):
    lines = (ROOT / file).read_text("utf-8").splitlines()
    pairs = (line.split("==") for line in lines if not line.startswith("#"))
    return {canonicalize_name(name): Version(version) for name, version in pairs}


def test_the_oldest_versions_that_are_tested_are_the_lower_bounds():
    oldest = pins("constraints-oldest.txt")
    bounds = {
        name: Version(bound.version)
        for name, specifier in REQUIRED.items()
        for bound in specifier
        if bound.operator == ">="
    }
    assert oldest.keys() == REQUIRED.keys()
    assert {name: oldest[name] for name in bounds} == bounds


@pytest.fixture(scope="module")
def wheel_run(tmp_path_factory, llama_folder):
    """What `global_state.py` prints and finds, on a wheel's files and away from the checkout."""
    folder = tmp_path_factory.mktemp("wheel")
    [wheel] = WheelBuilder(str(ROOT)).build(directory=str(folder), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    # This process has used fcdb already, so its environment would hide a change.
    kept = {name: os.environ[name] for name in {"HOME", "PATH", "LD_LIBRARY_PATH"} & {*os.environ}}
    done = subprocess.run(
        [sys.executable, ROOT / "tests/global_state.py", llama_folder],
        cwd=folder,
        # Threads that spin while they wait would take a core from the other tests.
        env=kept | {"PYTHONPATH": str(folder / "site"), "OMP_WAIT_POLICY": "PASSIVE"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1]) | {"site": folder / "site", "done": done}


@pytest.mark.slow
def test_a_wheel_runs_outside_the_checkout(wheel_run):
    for printed in ("30 of 30 queries", "<title>fcdb explorer", "Snow is hot"):
        assert printed in wheel_run["done"].stdout
    assert str(wheel_run["site"] / "fcdb/store/catalog.py") in wheel_run["files"]
    assert all(Path(file).is_relative_to(wheel_run["site"]) for file in wheel_run["files"])


@pytest.mark.slow
def test_importing_and_using_fcdb_changes_no_global_setting(wheel_run):
    assert wheel_run["changed by importing"] == {}
    assert wheel_run["changed by use"] == {}
