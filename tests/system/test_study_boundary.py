"""Only the forced-completion study's package names the paper's runs, tables and saved SQL."""

import re
from pathlib import Path

import pytest

import fcdb
from fcdb.studies.forced_completion import tables

SOURCE = Path(fcdb.__file__).parent
STUDY = "studies/forced_completion"
NAMES = {
    *("correct", "incorrect", "control", "no answer", "unrelated word"),
    *("deep", "surface", "neutral", "kappa"),
    *tables.SCHEMAS,
    tables.CHOICE_ACCURACY.name,
    *(file.stem for file in tables.SQL_FOLDER.glob("*.sql")),
}
# General code has its own uses for these words, such as the site `attention`.
NAMES -= {"attention", "curves", "findings", "accuracy", "scale", "verdict", "probe_curves"}
_ANY = "|".join(sorted(NAMES))
# A name counts if it is quoted, or read in SQL. One with a digit or an underscore always counts.
MENTION = re.compile(
    rf"""forced_completion|κ|(?<=["'])(?:{_ANY})(?=["'])|(?:(?<=FROM )|(?<=JOIN ))(?:{_ANY})\b"""
    rf"|\b(?:{'|'.join(name for name in NAMES if re.search('[0-9_]', name))})\b"
)
PACKAGE, ANSWERS = {"forced_completion"}, {"correct", "incorrect"}
# A file or folder, and the names that it may use.
EXCEPTIONS = {
    # The registries of the built-in studies and of their operations.
    "studies/built_in.py": PACKAGE,
    "studies/__init__.py": PACKAGE,
    # The surprise study reuses the paper's control token and measures.
    "studies/surprise/": {*PACKAGE, "control", "unrelated word"},
    # The public names that the docs give: `exp.is_forced_completion`, `exp.plot.*`, `analysis.*`.
    "database.py": PACKAGE,
    "figures.py": PACKAGE,
    "analysis/__init__.py": {*PACKAGE, "commitment", "geometry", "knowledge", "transfer"},
    # Format 1 held only the paper's experiments.
    "store/format1.py": {*ANSWERS, "control"},
    # The roles and categories in query files, and the words for true and false labels.
    "queries/": {*ANSWERS, "deep", "control", "neutral"},
    "analysis/probes/targets.py": ANSWERS,
    "operations/probe.py": {"correct"},
    # An intervention's random control.
    "model/edit_hooks.py": {"control"},
    # The option `--no-control`.
    "operations/ingest.py": {"control"},
    "operations/generate.py": {"control", "responses"},
    "ingest/appending.py": {"control"},
    # The grades of generated responses.
    "generation.py": {*ANSWERS, "responses"},
    "report/prediction_results.py": {*ANSWERS, "responses"},
    "operations/load_probe.py": {"correct"},
    "store/sql_views.py": {"responses"},
    # The early-warning study reads the grades, and tests the paper's probe on them.
    "studies/early_warning/": {*PACKAGE, "correct", "wrong", "control", "transfer"},
    # How to write a Greek letter in LaTeX and CSV.
    "report/exports.py": {"κ"},
}


def mentions(text):
    return set(MENTION.findall(text))


def general_files():
    """Yield each source file outside the study's package, with its path within `fcdb`."""
    packages = [path for path in SOURCE.iterdir() if path.is_dir()]  # Some are links.
    for file in [*SOURCE.iterdir(), *(file for path in packages for file in path.rglob("*"))]:
        name = file.relative_to(SOURCE).as_posix()
        if file.suffix in (".py", ".sql", ".js", ".css", ".html") and not name.startswith(STUDY):
            yield name, file


def test_general_code_names_nothing_of_the_paper_but_the_listed_exceptions():
    found = {name: mentions(file.read_text(encoding="utf-8")) for name, file in general_files()}
    assert {"store/view.py", "report/templates/page.html"} <= found.keys()
    for path, allowed in EXCEPTIONS.items():
        found |= {name: names - allowed for name, names in found.items() if name.startswith(path)}
    assert {name: names for name, names in found.items() if names} == {}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("from fcdb.studies.forced_completion import tables", PACKAGE),
        ('states.sel(run="incorrect")', {"incorrect"}),
        ("SELECT * FROM commitment WHERE run = 'control'", {"commitment", "control"}),
        ("Run `fcdb sql --saved table6` on patch_curves.", {"table6", "patch_curves"}),
        ("# Correct the row if its geometry is incorrect.", set()),
    ],
)
def test_a_mention_is_told_from_ordinary_prose(line, expected):
    assert mentions(line) == expected
