"""Run the experiments of docs/results.md, and regenerate its figures and tables."""

import argparse
import re
from pathlib import Path

from experiments import COUNTERFACT, GENERATED, MODELS, steps
from matplotlib.figure import Figure

import fcdb
from fcdb.analysis.report import findings
from fcdb.analysis.report.paper_tables import TABLES
from fcdb.analysis.report.results import Results
from fcdb.store.folder import ExperimentFolder

DOCS = Path(__file__).parents[1] / "docs"
FORCED = (*MODELS, COUNTERFACT)
READOUTS = ("answer", "end")
SHORT = dict(
    zip(FORCED, ("1.7B", "360M", "135M", "Pythia", "GPT-2", "1.7B, CounterFact"), strict=True)
)
# The findings' rules, by the name of their table in the page.
RULES = ("knowledge", "isometry", "rotation", "commitment", "random_token", "probe", "attention")
RULES += ("transfer", "patching")


def markdown(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def verdicts(everything):
    rows = []
    for rule, question in zip(RULES, findings.QUESTIONS, strict=True):
        pairs = ([question.ask(results, r).verdict for r in READOUTS] for results in everything)
        cells = (
            " / ".join(dict.fromkeys(pair)).replace("not computed", "not run") for pair in pairs
        )
        rows.append([rule.replace("_", " ").capitalize(), *cells])
    return markdown(["", *SHORT.values()], rows)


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
                if "by_query)" not in label and "mean ± SD" not in label:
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


def controls(everything):
    rows = []
    for results in everything:
        known = re.search(r"\d+% \(.*?\)", findings.knowledge(results, "answer").text)[0]
        lens = results.rows("verdicts", measure="lens", subset="labelled").iloc[0]
        cosine = results.rows("verdicts", measure="cosine", subset="labelled").iloc[0]
        pulls = f"{lens['mean_correct']:.1f}, {lens['mean_incorrect']:.1f}"
        verdict = lens["verdict"] + " (unbalanced words)" * bool(lens["unbalanced"])
        asymmetry = findings.estimate(lens, "asymmetry")
        rows.append([SHORT[results.name], known, pulls, asymmetry, verdict, cosine["verdict"]])
    header = ["Prefers the right token", "Pulls: right, wrong", "Asymmetry", "Verdict", "By cosine"]
    return markdown(["Model", *header], rows)


def transfer(everything):
    rows = []
    for results in everything[: len(MODELS)]:
        matrix = results.saved("transfer_matrix", readout="end")
        within = matrix["train_domain"] == matrix["test_domain"]
        transport = (matrix[["train_domain", "test_domain"]] == "transport").any(axis=1)
        parts = (within, ~within & ~transport, ~within & transport)
        rows.append(
            [SHORT[results.name], *(f"{matrix['final_auroc'][p].mean():.2f}" for p in parts)]
        )
    return markdown(["Model", "Within a domain", "Financial and medical", "With transport"], rows)


def patching(everything):
    rows = []
    for results in everything:
        tests, cells = results.rows("patch_tests"), []
        for sweep in ("residual", "attn", "mlp"):
            of_sweep = tests[tests["sweep"] == sweep]
            layers = ", ".join(map(str, of_sweep["layer"][of_sweep["p_fdr"] < 0.05])) or "none"
            cells.append(f"{layers} ({of_sweep['n'].max()} groups)" if len(of_sweep) else "not run")
        rows.append([SHORT[results.name], *cells])
    return markdown(
        ["Model", "`residual` at `end`", "`attn` at `answer`", "`mlp` at `answer`"], rows
    )


def generation(db):
    counts = dict(db[GENERATED].sql("SELECT label, count(*) FROM queries GROUP BY 1").fetchall())
    curve = db[GENERATED].sql("FROM cross_transfer WHERE readout = 'answer'").df()
    fixed, best = (
        curve.loc[(curve["depth"] - 0.75).abs().idxmin()],
        curve.loc[curve["auroc"].idxmax()],
    )
    baseline = {name: best[f"baseline_{name}"] for name in ("auroc", "low", "high")}
    rows = [
        [
            "Correct, incorrect, other",
            ", ".join(str(counts.get(k, 0)) for k in (True, False, None)),
        ],
        ["Probe AUROC at depth 0.75", findings.estimate(fixed, "auroc")],
        [f"Probe AUROC at its best depth, {best['depth']:.2f}", findings.estimate(best, "auroc")],
        ["Log-probability AUROC", findings.estimate(baseline, "auroc")],
    ]
    return markdown(["", "360M, CounterFact"], rows)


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
    for step in steps(db, arguments.counterfact).values():
        step()

    everything = [Results(ExperimentFolder(db.path, name)) for name in FORCED]
    papers = {table.name: table for table in TABLES}
    tables = {
        make.__name__: make(everything)
        for make in (verdicts, rotation, controls, transfer, patching)
    }
    tables |= {
        "commitment": paper_table(papers["table3"], everything, slice(3)),
        "probes": paper_table(papers["table4"], everything, slice(None)),
        "attention": paper_table(papers["table5"], everything[: len(MODELS)], slice(None)),
        "generation": generation(db),
    }
    page = DOCS / "results.md"
    marked = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    page.write_text(marked.sub(lambda m: m[1] + tables[m[2]] + m[3], page.read_text()))

    built_in, facts = db[MODELS[0]].plot, db[COUNTERFACT].plot
    first, second = "1.7B, built-in set", SHORT[COUNTERFACT]
    save_figure(
        "commitment",
        [(first, built_in.commitment), (first, lambda ax: built_in.commitment(ax, readout="end"))],
    )
    save_figure(
        "probes", [(first, lambda ax: built_in.probes(ax, readout="end")), (second, facts.probes)]
    )
    save_figure("controls", [(first, built_in.random_token), (second, facts.random_token)])
    save_figure("generation", [("360M", db[GENERATED].plot.cross_transfer)])


if __name__ == "__main__":
    main()
