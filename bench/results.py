"""Run the experiments of docs/study/results.md, and regenerate its tables and figure."""

import argparse
import re
from pathlib import Path

from matplotlib.figure import Figure

import fcdb
from fcdb.report.paper_tables import TABLES
from fcdb.report.results import Results
from fcdb.store.folder import ExperimentFolder

DOCS = Path(__file__).parents[1] / "docs" / "study"
MODELS = (
    "smollm2-1.7b-instruct",
    "smollm2-360m-instruct",
    "smollm2-135m-instruct",
    "pythia-160m",
    "gpt2",
)
COUNTERFACT = f"{MODELS[0]}-counterfact"
FORCED = (*MODELS, COUNTERFACT)
READOUTS = ("answer", "end")
SHORT = dict(
    zip(FORCED, ("1.7B", "360M", "135M", "Pythia", "GPT-2", "1.7B, CounterFact"), strict=True)
)


def markdown(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def paper_table(table, everything, columns):
    rows = []
    for results in everything:
        for readout in READOUTS:
            try:
                found = table.rows(results, readout)
            except fcdb.FcdbError:
                continue
            for name, *cells in found:
                label = SHORT[results.name] + name.removeprefix(results.name)
                rows.append([label, readout, *cells[columns]])
    return markdown(["Model", "Readout", *table.columns[columns]], rows)


def rotation(everything):
    rows = []
    for results in everything:
        cells = []
        for readout in READOUTS:
            curve = results.curve("displacement_cos", readout)
            lowest = curve[curve["layer"] > 0].nsmallest(1, "mean").iloc[0]
            delta = results.saved("table2", readout=readout)["delta"].iloc[0]
            cells += [f"{lowest['mean']:.2f} at {lowest['depth']:.2f}", f"{delta:.3f}"]
        rows.append([SHORT[results.name], *cells])
    header = [f"{what}, `{r}`" for r in READOUTS for what in ("Lowest cosine, at depth", "δ")]
    return markdown(["Model", *header], rows)


def save_figure(name, panels):
    figure = Figure((5.2 * len(panels), 3.9), layout="constrained")
    for ax, (caption, draw) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True
    ):
        ax.set_title(f"{caption}: {draw(ax).get_title()}", fontsize=10)
    (DOCS / "figures").mkdir(exist_ok=True)
    figure.savefig(DOCS / "figures" / f"{name}.png", dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "counterfact", help="CounterFact as flat JSON; its first 300 rows are used."
    )
    parser.add_argument("--db", default="fcdb-results")
    arguments = parser.parse_args()
    db = fcdb.open(arguments.db)
    for model in MODELS:
        db.ingest(model, name=model, attention="readout").analyze("curves,tests")
    facts = db.ingest(
        MODELS[0], arguments.counterfact, name=COUNTERFACT, attention="readout", limit=300
    )
    facts.analyze("curves,tests")

    everything = [Results(ExperimentFolder(db.path, name)) for name in FORCED]
    papers = {table.name: table for table in TABLES}
    tables = {
        "rotation": rotation(everything),
        "commitment": paper_table(papers["table3"], everything, slice(3)),
    }
    page = DOCS / "results.md"
    marked = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    page.write_text(marked.sub(lambda m: m[1] + tables[m[2]] + m[3], page.read_text()))

    built_in, first = db[MODELS[0]].plot, "1.7B, built-in set"
    save_figure(
        "commitment",
        [(first, built_in.commitment), (first, lambda ax: built_in.commitment(ax, readout="end"))],
    )


if __name__ == "__main__":
    main()
