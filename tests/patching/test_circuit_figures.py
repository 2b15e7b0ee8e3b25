"""The guide to circuits, and what the report and the figures make of its results."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import tiny
from matplotlib import pyplot
from matplotlib.figure import Figure

from fcdb import errors
from fcdb.report.intervention_results import CIRCUITS
from fcdb.report.results import Results
from fcdb.store.labelled import Labelled
from fcdb.studies.forced_completion.findings import patches
from fcdb.studies.forced_completion.report.patching import ESTIMATES, PATCHING_SECTION
from fcdb.studies.forced_completion.selection import study_selection
from fcdb.studies.forced_completion.summaries import ResultReader

GUIDE = Path(__file__).parents[2] / "docs" / "guides" / "circuits.md"


@pytest.mark.slow
def test_the_guide(tmp_path, monkeypatch, cli):
    writing, drawing = re.findall(r"^```python\n(.*?)^```", GUIDE.read_text(), re.M | re.S)
    monkeypatch.chdir(tmp_path)
    exec(writing, {})
    # The model has just the heads that the guide names. As in GPT-2, each word is one token.
    sizes = dict(num_hidden_layers=11, num_attention_heads=10, hidden_size=20, vocab_size=1024)
    model, tokenizer = tiny.make_model("gpt2", initializer_range=0.1, **sizes)
    queries = Path("ioi.jsonl").read_text()
    tokenizer.add_tokens(sorted({*re.findall(r" \w+|After", queries)}))
    tiny.save(tmp_path / "gpt2", model, tokenizer)
    Path("ioi.jsonl").write_text("".join(queries.splitlines(True)[:4]))
    monkeypatch.setattr("fcdb.patching.circuits.N_RANDOM", 1)
    commands = re.findall(r"^fcdb (.*ioi.*)", GUIDE.read_text(), re.M)
    outputs = [cli(*shlex.split(command)) for command in commands]
    assert [code for code, *_ in outputs] == [0] * 5, outputs
    assert "estimates" in outputs[2][1] and "exact_effect" in outputs[2][1]
    assert "path_head 9.6:q,9.9:q,10.0:q" in outputs[3][1]
    assert Path("ioi-circuit.png").stat().st_size
    for options, message in [
        (["--sizes", "ten"], "--sizes takes numbers"),
        (["--figure", "graph.txt"], "must end in .png"),
        (["--figure", "absent/graph.png"], "no folder absent"),
        (["--edges", "0"], "can show 1 to 500 edges"),
    ]:
        code, _, error = cli("circuit", *options)
        assert code == 1 and message in error

    exec(drawing, names := {})
    pyplot.close("all")
    exp, top = names["exp"], names["circuit"].top(7)
    assert set(names["into_logits"].receiver) == {"logits"}
    ax = exp.plot.patching(Figure().subplots(), sweep="attribution_residual")
    labels = [label.get_text() for label in ax.get_yticklabels()]
    assert labels[1:3] == ["After 1", "Anna 2"] and labels[10] == "Anna/David 10"
    means = """select avg(patched - target) from patching where sweep = 'attribution_residual'
               group by position, layer order by position, layer"""
    drawn = ax.images[0].get_array().ravel()
    np.testing.assert_allclose(drawn, np.ravel(exp.sql(means).fetchall()), atol=1e-9)
    ax = exp.plot.circuit(Figure().subplots(), n_edges=7)
    nodes = {*top.sender, *top.receiver.str.split(":").str[0]}
    assert {text.get_text() for text in ax.texts} == nodes and len(ax.lines) == 7


@pytest.mark.slow
def test_the_report_shows_the_new_sweeps_and_the_studys_findings_stay(db, llama):
    model, tokenizer = llama
    words = iter(sorted(t[1:] for t in tokenizer.get_vocab() if re.fullmatch("▁[a-z]{3,}", t)))
    queries = [
        dict(
            prompt=f"{stem} the", contrast_prompt=f"{stem} a", correct=right, incorrect=next(words)
        )
        for stem, right in zip(["It" + " is" * n for n in range(6)], words, strict=False)
    ]
    exp = db.ingest(model, queries, tokenizer=tokenizer)
    source = ResultReader(exp.folder, Labelled(study_selection(exp.folder)).labels())

    def of_the_study():
        return patches.patching(source, "answer").text, exp.saved("table6").df().to_csv()

    exp.patch("mlp", where="ordinal < 5", model=model)
    before = of_the_study()
    for sweep, options in [
        ("path", {}),
        ("path", dict(to="2.1:v")),
        ("mean", dict(site="mlp")),
        ("attribution", dict(site="k")),
    ]:
        exp.patch(sweep, model=model, **options)
    exp.circuit(steps=1, sizes=[20], model=model)
    assert of_the_study() == before and "5 of the 6 queries" in before[0]

    results = Results(exp.folder)
    *figures, _ = [*PATCHING_SECTION.find_parts(results), *CIRCUITS.section.find_parts(results)]
    charts = {part.name: part.chart(results, "answer") for part in figures}
    assert [chart.title.partition(",")[0] for chart in charts.values()] == [
        *("Patching the MLP", "Estimates for keys", "Paths to 2.1:v", "Paths to logits"),
        *("Averaging the MLP", "The top 40 edges", "Circuits on 3 held-out queries"),
    ]
    assert all(re.fullmatch(r"\w+", name) for name in charts)
    assert len(ESTIMATES.cells(ESTIMATES.read(results))) == 5
    with pytest.raises(errors.UsageError, match=r"Give variant='2\.1:v' or 'logits'"):
        exp.plot.patching(sweep="path_head")
    with pytest.raises(errors.NotFoundError, match="Give 'attribution_k' or"):
        exp.plot.patching(sweep="attribution")
    with pytest.raises(errors.NotFoundError, match="Give 'logit' or 'logit_diff'"):
        exp.plot.patching(metric="kl")


def test_a_map_by_token_does_not_mix_prompts_of_different_lengths(db, llama):
    stems = ["It is in", "It is not in", "It or in"]
    queries = [
        dict(prompt=f"{stem} the", contrast_prompt=f"{stem} a", correct="bank", incorrect="one")
        for stem in stems
    ]
    exp = db.ingest(llama[0], queries, tokenizer=llama[1], attention="none", quiet=True)
    exp.patch("attribution", site="mlp", check=0, model=llama[0], quiet=True)
    ax = exp.plot.patching(Figure().subplots(), sweep="attribution_mlp")
    means = """select avg(patched - target) from patching where query_id != 'q002'
               group by position, layer order by position, layer"""
    np.testing.assert_allclose(
        ax.images[0].get_array().ravel(), np.ravel(exp.sql(means).fetchall())
    )
    labels = [label.get_text() for label in ax.get_yticklabels()]
    assert labels[-1] == f"the/a {len(labels) - 1}"
