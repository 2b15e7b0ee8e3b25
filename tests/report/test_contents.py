"""Each kind of experiment gets the sections that fit it."""

import io
import shutil
import tarfile
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny
from reports import draw_without_saving, embedded, first_screen, page_text, section_names

import fcdb
from fcdb.queries import LabelledQuery, LabelledSet
from fcdb.queries.responses import with_response
from fcdb.report import section_views
from fcdb.report.query_views import query_views
from fcdb.report.results import Results
from fcdb.store.folder import ExperimentFolder
from fcdb.store.manifest import Manifest
from fcdb.studies.built_in import BUILT_IN
from fcdb.studies.forced_completion.cross_experiment import generation_geometry
from fcdb.studies.forced_completion.report.comparisons import SCALE_SECTION
from fcdb.studies.forced_completion.report.contents import SECTIONS
from fcdb.studies.forced_completion.study import Pairs

TEXTS = ["The loan is due.", "Take the car to the bank.", "No dose is safe"]


@pytest.fixture(autouse=True)
def _quick_figures(monkeypatch):
    monkeypatch.setattr(section_views, "render", draw_without_saving)


def test_studies_name_sections_that_exist():
    declared = {
        name for study in BUILT_IN.values() for name in getattr(study, "report_sections", ())
    }
    assert declared == {section.name for section in SECTIONS}


def test_plain_texts_get_what_was_stored_and_its_norms(cli, db, llama_folder, tmp_path):
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    options = ["--queries", tmp_path / "texts.txt", "--layers", "1,2", "--sites", "resid,mlp_act"]
    code, out, _ = cli("run", "--model", llama_folder, *options, "--name", "t", "--db", db.path)
    page = db.path / "report/index.html"
    assert code == 0 and out.split()[-1] == str(page)
    assert section_names(page) == ["contents", "capture", "queries"]
    assert "on 3 texts" in first_screen(page) and "the paper" not in page_text(page)
    assert "the MLP's neurons, at every token, in layers 1, 2" in first_screen(page)
    assert [query["cells"] for query in embedded(page, "data")[0]["queries"]] == [
        [t] for t in TEXTS
    ]
    drawn = pd.read_csv(page.parent / "figures/t-norms_mlp_act.csv").set_index(["series", "layer"])
    states = db["t"].token_states(2, site="mlp_act")
    norms = np.linalg.norm(states.values[states["position"].values > 0], axis=-1)
    assert drawn.value["tokens after the first", 2] == pytest.approx(np.median(norms), rel=1e-5)


def test_a_users_study_gets_its_own_tables(db, llama_folder):
    class Doubled(fcdb.Study):
        name = "doubled"

        def runs(self, row):
            return {"once": fcdb.Run(row["line"]), "control": fcdb.Run(row["line"] * 2)}

        @fcdb.table()
        def lengths(self, exp):
            return (exp.states("last") ** 2).sum("unit").rename('"=x')

    rows = [{"line": text} for text in TEXTS]
    exp = db.ingest(llama_folder, rows, study=Doubled, name="own", tokens="last", quiet=True)
    exp.analyze(quiet=True)
    page = db.report(quiet=True)
    assert section_names(page) == ["contents", "capture", "own_tables", "queries"]
    assert "It has 24 rows. These are the first 20" in page_text(page)
    assert len(pd.read_csv(page.parent / "tables/own-lengths.csv")) == 24
    drawn = pd.read_csv(page.parent / "figures/own-table_lengths.csv")
    means = (exp.states("last") ** 2).sum("unit").mean(["query", "run"])
    np.testing.assert_allclose(drawn.value, means, rtol=1e-4)
    assert list(embedded(page, "data")[0]["queries"][0]["runs"]) == ["once", "control"]
    first_id = embedded(page, "data")[0]["queries"][0]["id"]
    # Only the paper's study leaves a run of this name out of the lens.
    assert "layer once control" in " ".join(exp.show(first_id).split())


def test_pairs_with_some_layers_say_what_the_paper_needs(cli, db, llama_folder):
    options = ["--queries", "builtin:facts", "--limit", 2, "--layers", 1]
    code, out, _ = cli("run", "--model", llama_folder, *options, "--db", db.path)
    page = db.path / "report/index.html"
    assert code == 0 and "--layers 0,2,3" in out
    assert section_names(page) == ["contents", "patching", "capture", "queries"]
    assert "need the state at every layer" in first_screen(page)
    assert "fcdb analyze" not in page_text(page)


def test_choices_lead_with_accuracy_against_chance(db, llama_folder):
    rows = [dict(prompt=text, choices=["a", "the", "no", "yes"], answer="the") for text in TEXTS]
    exp = db.ingest(llama_folder, rows, name="quiz", quiet=True)
    exp.analyze("choice_accuracy,commitment", quiet=True)
    page = db.report(quiet=True)
    [(share,)] = exp.sql("SELECT avg(is_answer::INT) FROM choices WHERE is_chosen").fetchall()
    found = page_text(page, '<ul class="found">', "</header>")
    assert found.startswith(f"The model picks the right choice in {share:.0%} (")
    assert "guessing gets 25%" in found and section_names(page)[1] == "choices"
    query = embedded(page, "data")[0]["queries"][0]
    assert "a | the | no | yes" in query["cells"] and len(query["runs"]) == 4


def results_with(folder, **findings):
    """An experiment's results, with these verdicts and estimates in place of its own."""
    results, rows = Results(folder), []
    for name, verdicts in findings.items():
        for readout, verdict in zip(("answer", "end"), verdicts, strict=False):
            rows.append((name, readout, verdict, "", 0.9, 0.8, 0.95))
    columns = ["finding", "readout", "verdict", "text", "estimate", "low", "high"]
    results._frames["FROM findings ORDER BY readout"] = pd.DataFrame(rows, columns=columns)
    return Pairs().report_contents(results)


def test_the_summary_claims_what_was_seen_and_lists_the_rest(stored):
    summary = (
        results_with(
            ExperimentFolder(stored.path, "tiny"),
            knowledge=["seen"],
            query_lens=["seen"],
            rejection=["rejects"],
            probe=["not seen", "seen"],
            attention=["not seen", "not seen"],
            patching=["inconclusive", "not computed"],
            isometry=["descriptive", "descriptive"],
        )
    ).summary()
    (knows, rejects, probe, *lists), cited = zip(*summary.found, strict=True)
    assert cited[:4] == ("knowledge", "rejection", "probes", "findings")
    assert knows.startswith("The model knows") and "90% (80% to 95%)" in knows
    assert "unrelated word" in rejects and "may only be surprised" in " ".join(summary.trust)
    assert probe.endswith("That holds only at the answer's end.")
    assert lists == [
        "Also seen: knowledge before the last layer.",
        "Not seen: a shift of attention.",
        "Inconclusive: single parts that depend on the truth.",
    ]


def test_removal_deletes_a_report_that_shows_the_experiment_under_an_earlier_name(db, llama_folder):
    for name in ("kept", "formerly", "unshown"):
        db.ingest(llama_folder, tiny.QUERIES[:1], name=name, attention="none", quiet=True)
    page = db.report(["kept", "formerly"], quiet=True)
    db.remove("unshown")
    assert page.exists()
    shutil.move(db.path / "formerly", db.path / "renamed")
    db.remove("renamed")
    assert not page.exists()


def test_one_long_query_pads_no_other(db):
    model, tokenizer = tiny.make_model(max_position_embeddings=4096)
    rows = [dict(prompt=f"Word {n} is", correct="the", incorrect="a") for n in range(64)]
    long = dict(prompt="the " * 2000 + "is", correct="the", incorrect="a")
    peaks = []
    for name, queries in (("short", rows), ("long", [*rows, long])):
        db.ingest(model, queries, tokenizer=tokenizer, name=name, attention="readout", quiet=True)
        report = Pairs().report_contents(Results(ExperimentFolder(db.path, name)))
        query_views(report)  # So that imports and caches are not counted.
        tracemalloc.start()
        view = query_views(report)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert len(view["queries"]) == 65 and peaks[1] < 2 * peaks[0]
    assert len(view["queries"][-1]["runs"]["correct"]["tokens"]) == 161


def test_models_are_compared_with_those_on_the_page_alone(copy):
    for name, model in (("small", "org/one-1m"), ("large", "org/one-2b"), ("hidden", "two-1m")):
        file = shutil.copytree(copy.path / "tiny", copy.path / name) / "manifest.json"
        file.write_bytes(replace(Manifest.read(file), model=model).to_json())
    folders, files = [ExperimentFolder(copy.path, name) for name in ("small", "large")], {}
    section_views.section_view(SCALE_SECTION, [Results(f, folders) for f in folders], files)
    drawn = pd.read_csv(io.StringIO(files["figures/scale.csv"]))
    assert drawn.label.tolist() == ["one 1M", "one 2B"]
    sigma = copy["tiny"].saved("table3").df().set_index("readout").sigma["answer"]
    np.testing.assert_allclose(drawn.value, sigma, atol=1e-5)
    assert "hidden" not in str(files) and "set 1 & $\\sigma$ & 2B" in files["tables/scale.tex"]


def test_own_answers_are_drawn_against_the_forced_ones(db, llama_folder):
    pairs = [LabelledQuery(f"q{n}", f"Word {n} is", "the", "a") for n in range(4)]
    answered = list(map(with_response, pairs, [" the", " a", " so the", " it is a"]))
    light = {"attention": "none", "quiet": True}
    db.ingest(llama_folder, LabelledSet(answered), name="own", join="", **light)
    db.ingest(llama_folder, LabelledSet(pairs), name="forced", **light)
    generation_geometry(*(ExperimentFolder(db.path, name) for name in ("forced", "own")))
    page = db.report("own", quiet=True)
    drawn = pd.read_csv(page.parent / "figures/own-generation.csv").set_index("series")
    means = "SELECT avg(cos_correct) FROM generation_geometry WHERE NOT is_right GROUP BY layer"
    expected = np.ravel(db["own"].sql(f"{means} ORDER BY layer").fetchall())
    np.testing.assert_allclose(drawn.value["own wrong answers, with forced right"], expected, 1e-4)
    assert "own (wrong, reworded)" in page_text(page)


def test_an_ingest_that_stored_nothing_says_so(db, llama_folder):
    exp = db.ingest(llama_folder, TEXTS, name="t", quiet=True)
    (exp.path / "commits/000000.json").unlink()
    assert "unfinished: 3 of 3 are not stored" in first_screen(db.report(quiet=True))


@pytest.mark.slow
def test_results_of_the_first_release_are_shown_as_out_of_date(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "formats/format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    with pytest.warns(UserWarning, match="stale"):
        page = fcdb.open(next(tmp_path.rglob("lenses")).parent).report("pairs", quiet=True)
    assert "out of date. To renew it, run fcdb analyze pairs" in first_screen(page)
    assert {"rejection.csv", "table3.csv"} <= {file.name for file in page.parent.glob("tables/*")}
