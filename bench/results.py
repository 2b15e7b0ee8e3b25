"""Run the experiments of docs/study/results.md, and regenerate its tables and figure."""

import argparse
import re
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

import fcdb

DOCS = Path(__file__).parents[1] / "docs" / "study"
SMALL, MIDDLE, LARGE = (f"smollm2-{size}-instruct" for size in ("135m", "360m", "1.7b"))
TWIN = "untrained-135m"
LABELS = {
    LARGE: "1.7B",
    MIDDLE: "360M",
    SMALL: "135M",
    "pythia-160m": "Pythia",
    "gpt2": "GPT-2",
    TWIN: "Untrained",
}
FACTS = {f"{model}-facts": label for model, label in LABELS.items()}
COUNTERFACT = f"{LARGE}-counterfact"
ROWS = (
    {name: f"Facts, {label}" for name, label in FACTS.items()}
    | {COUNTERFACT: "CounterFact, 1.7B"}
    | {name: f"Constraints, {label}" for name, label in LABELS.items()}
)
# Each experiment's sweeps, and how many of its first queries they take.
PATCHES = {
    f"{SMALL}-facts": {"mlp": 300, "attn": 300, "span": 100, "direction": 100, "resample": 100},
    f"{TWIN}-facts": {"mlp": 100, "attn": 100},
    f"{LARGE}-facts": {"mlp": 60, "attn": 60},
}
N_TRACED = 24
GENERATED = f"{MIDDLE}-facts-generated"


def untrained_twin(folder):
    """Save the 135M's architecture and tokenizer with seeded random weights."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    if not folder.exists():
        source = "HuggingFaceTB/SmolLM2-135M-Instruct"
        torch.manual_seed(0)
        config = AutoConfig.from_pretrained(source)
        AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(folder)
        AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    return folder


def capture(db, counterfact, twin):
    for name in LABELS:
        model = twin if name == TWIN else name
        db.ingest(model, "builtin:facts", name=f"{name}-facts", attention="readout")
        db.ingest(model, name=name, attention="readout")
    db.ingest(LARGE, counterfact, name=COUNTERFACT, attention="readout", limit=300)


def patch(db):
    for name, sweeps in PATCHES.items():
        for sweep, n_queries in sweeps.items():
            db[name].patch(sweep, where=f"ordinal < {n_queries}")
    db[f"{SMALL}-facts"].patch("contrast", where=f"ordinal < {N_TRACED}")


def generate(db):
    options = {"ask_options": True, "max_new_tokens": 12, "attention": "none"}
    db.generate(MIDDLE, "builtin:facts", name=GENERATED, **options)


def markdown(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def interval(value, low, high, form):
    if pd.isna(value):
        return "–"
    form = form.replace(".", "z.")  # No sign of its own for what rounds to zero.
    text = f"{value:{form}}" + ("" if pd.isna(low) else f" ({low:{form}} to {high:{form}})")
    return text.replace("-", "−")


def finding(exp, name, form, readout="answer"):
    """Return a finding's estimate and interval, in bold if it is claimed."""
    rows = exp.sql("FROM findings WHERE finding = ? AND readout = ?", [name, readout]).df()
    if rows.empty:
        return "–"
    row = rows.iloc[0]
    text = interval(row.estimate, row.low, row.high, form)
    return f"**{text}**" if row.verdict in ("seen", "rejects") else text


def one(exp, statement, readout):
    return exp.saved(statement).df().query("readout == @readout").iloc[0]


def knowledge(exp):
    [(right, options)] = exp.sql("""
        SELECT avg(prefers_correct_token::INT), median(option_probability)
        FROM behaviour JOIN queries USING (query_id) WHERE category IS DISTINCT FROM 'neutral'
    """).fetchall()
    claims = finding(exp, "knowledge", ".0%"), finding(exp, "rejection", "+.3f")
    return [f"{options:.2f}", f"{right:.0%}", *claims]


def probes(exp, readout):
    table = exp.saved("table4").df().query("headline and readout == @readout").iloc[0]
    gaps = (finding(exp, name, "+.2f", readout) for name in ("transfer", "corridor"))
    return [
        finding(exp, "probe", ".0%", readout),
        f"{table.depth:.2f}",
        f"{table.final_accuracy:.0%}",
        *gaps,
    ]


def attention(exp):
    measures = (("attention", "answer"), ("attention", "end"), ("paper_attention", "end"))
    return [finding(exp, name, "+.3f", readout) for name, readout in measures]


def shapes(exp, readout):
    [(lowest, depth)] = exp.sql(
        """SELECT min(mean), arg_min(depth, mean) FROM curves
        WHERE measure = 'displacement_cos' AND subset = 'all' AND layer > 0 AND readout = ?""",
        [readout],
    ).fetchall()
    kappa = one(exp, "table3", readout)
    return [
        f"{one(exp, 'table2', readout).delta:.3f}",
        f"{lowest:.2f} at {depth:.2f}",
        f"{kappa.kappa_min_incorrect:.2f} at {kappa.depth:.2f}",
        f"{kappa.kappa_final_correct:.2f}",
    ]


def by_knowledge(exp):
    rows = exp.saved("by_knowledge").df().query("readout == 'answer'").set_index("result")
    [counts] = exp.sql("SELECT sum(known::INT), sum((NOT known)::INT) FROM knowledge").fetchall()
    return [" / ".join(map(str, counts))] + [
        interval(*(rows.loc[result, f"{side}{end}"] for end in ("", "_low", "_high")), form)
        for result, form in (("rejection asymmetry", "+.3f"), ("peak probe accuracy", ".0%"))
        for side in ("known", "unknown")
    ]


def patches(db):
    """For each sweep that runs both ways, where the two directions differ most."""
    for name in PATCHES:
        tests = db[name].sql("FROM patch_tests WHERE variant NOT LIKE '%remove' ORDER BY ALL").df()
        for (sweep, variant), rows in tests.groupby(["sweep", "variant"]):
            top = rows.loc[rows["p"].idxmin()]
            difference = interval(top.difference, top.low, top.high, "+.2f")
            n_sites = f"{(rows.p_fwer < 0.05).sum()} of {len(rows)}"
            yield [ROWS[name], f"{sweep} {variant}".strip(), top.n, n_sites, top.layer, difference]


def tables(db):
    def each(names, header, cells):
        return markdown(["Set and model", *header], ([ROWS[n], *cells(db[n])] for n in names))

    shape = ["δ", "Lowest cosine, at depth", "Lowest κ, wrong run, at depth", "Final κ, right run"]
    split = ["Known / unknown", "Asymmetry, known", "Unknown", "Probe, known", "Unknown"]
    probed = ["Peak accuracy", "Its depth", "Last layer", "Within less across domains", "Corridor"]
    return {
        "knowledge": each(
            ROWS, ["Both options", "Right word", "Bias-corrected", "Asymmetry"], knowledge
        ),
        "probes": each([*FACTS, COUNTERFACT], probed, lambda exp: probes(exp, "answer")),
        "probes_end": each(LABELS, probed, lambda exp: probes(exp, "end")),
        "attention": each(
            [*FACTS, *LABELS], ["`answer`", "`end`", "`end`, the paper's rule"], attention
        ),
        "shapes_answer": each([*FACTS, COUNTERFACT], shape, lambda exp: shapes(exp, "answer")),
        "shapes_end": each(LABELS, shape, lambda exp: shapes(exp, "end")),
        "known": each([COUNTERFACT, "gpt2-facts", "pythia-160m-facts", LARGE], split, by_knowledge),
        "patches": markdown(
            ["Set and model", "Sweep", "n", "Blocks that differ", "Block", "Difference"],
            patches(db),
        ),
    }


def draw(db):
    figure = Figure((10.4, 3.9), layout="constrained")
    left, right = figure.subplots(1, 2)
    for name, label in FACTS.items():
        style = {"label": label} | ({"color": "grey", "ls": "--"} if TWIN in name else {})
        curves = "FROM curves WHERE measure = 'cos_asymmetry' AND subset = 'all' AND layer > 0"
        probed = "FROM probe_curves WHERE readout = 'answer' AND subset = 'labelled'"
        for ax, statement, column in ((left, curves, "mean"), (right, probed, "accuracy")):
            rows = db[name].sql(f"{statement} ORDER BY layer").df()
            [line] = ax.plot(rows["depth"], rows[column], **style)
            ax.fill_between(rows["depth"], rows.low, rows.high, color=line.get_color(), alpha=0.12)
    left.set(xlabel="Depth", ylabel="Asymmetry", title="Is a wrong answer nearer a random word?")
    right.set(
        xlabel="Depth", ylabel="Held-out accuracy", title="Can a probe tell right from wrong?"
    )
    left.legend(frameon=False)
    figure.savefig(DOCS / "figures" / "facts.png", dpi=100)


def write_page(db):
    page, made = DOCS / "results.md", tables(db)
    marked = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    page.write_text(marked.sub(lambda m: m[1] + made[m[2]] + m[3], page.read_text()))
    draw(db)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "counterfact", help="CounterFact as flat JSON. Its first 300 rows are used."
    )
    parser.add_argument("--db", default="fcdb-results")
    parser.add_argument("--twin", default="fcdb-results-twin", help="Where to save the null model.")
    arguments = parser.parse_args()
    db = fcdb.open(arguments.db)
    capture(db, arguments.counterfact, untrained_twin(Path(arguments.twin)))
    patch(db)
    generate(db)
    for name in ROWS:
        db[name].analyze()
    write_page(db)


if __name__ == "__main__":
    main()
