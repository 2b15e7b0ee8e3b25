"""The report and SQL's warnings name commands that really bring a result up to date."""

import html
import re
import shlex
import shutil
import warnings

import numpy as np
import pandas as pd
import pytest
import saes
import scanned
import tiny
from reports import contrast_pairs, draw_without_saving, first_screen

import fcdb
from fcdb.report import section_views

LIGHT = {"attention": "none", "quiet": True}


@pytest.fixture(autouse=True)
def _quick_figures(monkeypatch):
    monkeypatch.setattr(section_views, "render", draw_without_saving)


def outdated(exp):
    return {table for table, state in exp.info()["results"].items() if state != "current"}


def advice_from(read, table):
    """The commands in the warning that reading a table gives."""
    with pytest.warns(match=f"(?i)table {table} ") as caught:
        read(f"from {table}")
    return re.findall(r"`([^`]+)`", " ".join(str(warning.message) for warning in caught))


def from_sql(exp, table):
    return advice_from(exp.sql, table)


@pytest.fixture
def from_shell(cli):
    return lambda exp, table: advice_from(
        lambda statement: cli("sql", f"{statement} limit 0", "--db", exp.path.parent), table
    )


def from_report(db, name):
    with warnings.catch_warnings(action="ignore"):
        page = db.report(name, quiet=True)
    [warning] = re.findall(r"Some results are out of date\..*?</p>", page.read_text())
    return [html.unescape(code) for code in re.findall(r"<code>(.*?)</code>", warning)]


@pytest.fixture
def follow(cli, monkeypatch, tmp_path):
    """Run commands as they are written, given a value for each word in capitals."""
    monkeypatch.chdir(tmp_path)

    def run(db, commands, **supplied):
        for command in commands:
            before = snapshot_of(db)
            with warnings.catch_warnings(action="ignore"):  # They name what is still to be run.
                if command.startswith("fcdb "):
                    words = [supplied.get(word, word) for word in shlex.split(command)[1:]]
                    code, _, error = cli(*words, "--db", db.path)
                    assert code == 0, (command, error)
                else:
                    eval(command, {"db": db} | supplied)
            # `transfer` and `patch` run the analyses of their own rows, so a last one can be idle.
            is_last_analysis = "analyze" in command and command in commands[1:][-1:]
            assert snapshot_of(db) != before or is_last_analysis, f"{command} did nothing"

    return run


def snapshot_of(db):
    return {file: file.stat().st_mtime_ns for file in db.path.glob("*/results/*/*.parquet")}


@pytest.mark.parametrize("methods", [("ridge", "mass_mean"), ("mass_mean", "ridge")])
def test_a_stale_probe_names_the_probe_and_not_analyze(db, follow, from_shell, methods):
    exp = scanned.ingest(db, "t", queries=scanned.rows()[:30], attention="none")
    options = dict(name="it's", where="size\n> 0.5", layers=[1, 2], permutations=9, quiet=True)
    for method in methods:
        exp.probe("topic", method=method, readout="mean", replace=True, **options)
    assert "out of date" not in first_screen(db.report(quiet=True))
    scanned.ingest(db, "t", attention="none")
    commands = from_report(db, "t")
    assert commands == from_shell(exp, "column_probes")
    assert commands[-1:] == from_shell(exp, "directions")
    assert [command.split()[1] for command in commands] == ["probe", "probe"]
    follow(db, commands)
    assert outdated(exp) == set()
    scores = exp.sql("select probe, method, layer, n from column_probes order by all").fetchall()
    assert scores == [("it's", m, layer, 38) for m in ("mass_mean", "ridge") for layer in (1, 2)]
    assert exp.sql("select distinct method from directions").fetchall() == [(methods[-1],)]


@pytest.mark.parametrize("language", ["shell", "python"])
def test_every_result_on_texts_is_renewed_by_the_advice(db, follow, from_shell, tmp_path, language):
    exp = scanned.ingest(db, "t", queries=scanned.rows()[:30], attention="none")
    ids = [row["id"] for row in scanned.rows()]
    labels = pd.DataFrame({"query_id": ids, "is_odd": np.arange(40) % 2 == 1})
    exp.save("labels", labels[:30])
    exp.probe("topic", method="mass_mean", layers=2, permutations=0, quiet=True)
    sae = saes.saelens(tmp_path / "sae")
    exp.encode(sae, name="mine", centre=False, quiet=True)
    np.save(file := tmp_path / "direction.npy", vector := np.ones(32))
    exp.project("probe:topic=a", 2, where="size > 1")
    exp.project(layer=1, unit=3)
    exp.project(vector, 1, name="ones")
    exp.project(file, 1)
    exp.fit_lens(quiet=True)
    db.compare("t", readout="mean", where="size > 1", skip_first=False, quiet=True)
    scanned.ingest(db, "t", attention="none")
    assert outdated(exp) == set(exp.info()["results"]) and len(outdated(exp)) == 11

    if language == "shell":
        commands = from_report(db, "t")
        assert {*commands} == {c for table in outdated(exp) for c in from_shell(exp, table)}
    else:
        commands = [*dict.fromkeys(c for t in sorted(outdated(exp)) for c in from_sql(exp, t))]
    assert str(tmp_path) not in "".join(commands)
    follow(db, commands, SAE=sae, NEW_ROWS=labels, DIRECTION=file)
    assert outdated(exp) == set()
    assert exp.sql("select count(distinct projection) from projections").fetchall() == [(4,)]


@pytest.mark.slow
def test_every_result_on_pairs_is_renewed_by_what_the_report_says(
    db, llama_folder, follow, from_shell
):
    queries = contrast_pairs([1] * 3)
    options = LIGHT | {"name": "p", "sites": ["resid", "attn_out", "mlp_out"]}
    exp = db.ingest(llama_folder, queries[:2], **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fcdb.Experiment, "analyze", lambda *_, **__: [])
        for sweep, given in [
            ("span", dict(width=2, reverse=False, readout="end")),
            ("resample", dict(site="attn")),
            ("attribution", dict(site="mlp")),
            ("path", dict(to="2.1:v")),
            ("mean", dict(site="mlp")),
        ]:
            exp.patch(sweep, quiet=True, **given)
    exp.analyze("patch_curves", quiet=True)
    exp.circuit(steps=1, sizes=[20], quiet=True)
    exp.attribution(quiet=True)
    db.ingest(llama_folder, queries, **options)
    assert outdated(exp) == set(exp.info()["results"])
    commands = from_report(db, "p")
    assert set(from_shell(exp, "patch_curves")) == {c for c in commands if "fcdb patch" in c}
    follow(db, commands)
    assert outdated(exp) == set()
    stored = "select distinct sweep, readout, reverse from patching"
    assert len(exp.sql(stored).fetchall()) == 6  # The checks of the estimates, and no new sweep.


@pytest.mark.slow
def test_findings_that_quote_a_stale_probe_name_what_renews_that(transferred, llama_folder, follow):
    db, teacher, pupil = transferred, transferred["teacher"], transferred["pupil"]
    pupil.analyze("findings", quiet=True)
    teacher.patch("direction", mode="swap", reverse=False, where="ordinal = 0", quiet=True)
    db.ingest(llama_folder, name="teacher", limit=16, template="raw", **LIGHT)
    commands = ["fcdb analyze teacher", "fcdb transfer teacher pupil", "fcdb analyze pupil"]
    assert from_report(db, "pupil") == commands
    follow(db, from_sql(pupil, "findings"))
    assert outdated(pupil) == set()
    assert teacher.info()["results"]["patching"] == "stale"
    follow(db, from_sql(teacher, "patching"))
    assert outdated(teacher) == set()

    shutil.rmtree(teacher.path)
    file, *commands = from_sql(pupil, "findings")
    (db.path / file.replace("ITS_NAME", "teacher")).unlink()
    follow(db, commands)
    assert outdated(pupil) == set()


def test_a_users_study_is_renewed_in_python(db, llama_folder, follow):
    class Lines(fcdb.Study):
        name = "lines"

        def runs(self, row):
            return {"text": fcdb.Run(row["line"])}

        @fcdb.table()
        def sizes(self, exp):
            return abs(exp.states("last")).sum("unit").rename("size")

    rows = [{"line": query["prompt"]} for query in tiny.QUERIES]
    db.ingest(llama_folder, rows[:2], study=Lines, name="own", **LIGHT).analyze(quiet=True)
    exp = db.ingest(llama_folder, rows[:3], study=Lines, name="own", **LIGHT)
    assert from_sql(exp, "sizes") == from_report(db, "own") == ["db['own'].analyze()"]
    follow(db, from_sql(exp, "sizes"))
    assert outdated(exp) == set()
