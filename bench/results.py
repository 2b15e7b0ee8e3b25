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
SURPRISE = {f"{model}-surprise": label for model, label in LABELS.items()}
GENERATED = f"{MIDDLE}-facts-generated"
# The experiments of the early-warning study, by the suffix of their names.
QUESTION_SETS = {"warning": "NQ", "warning-transfer": "CounterFact"}
WARNING = {
    f"{model}-{suffix}": f"{questions}, {LABELS[model]}"
    for suffix, questions in QUESTION_SETS.items()
    for model in (LARGE, MIDDLE)
}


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


def surprise(db, twin):
    for name in LABELS:
        model = twin if name == TWIN else name
        db.ingest(model, "builtin:surprise", name=f"{name}-surprise").analyze()


def early_warning(db, data):
    columns = {"prompt": "prompt", "answer": "ground_truth"}
    second = {"transfer": data / "counterfact_flat.json", "transfer_map": columns}
    questions = data / "nq_open_dev.jsonl"
    for model in (MIDDLE, LARGE):
        db.early_warning(model, questions, name=f"{model}-warning", limit=1000, **second)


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


def surprise_tables(db):
    def row(exp, measure, form, name):
        rows = exp.sql("FROM surprise_effects WHERE layer IS NULL AND measure = ?", [measure]).df()
        bounds = rows.set_index("contrast")[["mean", "low", "high"]]
        cells = [interval(*bounds.loc[contrast], form) for contrast in contrasts]
        [(verdict,)] = exp.sql("SELECT verdict FROM findings WHERE finding = ?", [name]).fetchall()
        return [*cells, verdict]

    def matching(exp):
        [(n_pairs, gap, size)] = exp.sql(
            "SELECT count(*), avg(logprob_gap), avg(abs(logprob_gap)) FROM surprise_pairs"
        ).fetchall()
        unadjusted = exp.sql("""
            SELECT mean, low, high FROM surprise_effects
            WHERE layer IS NULL AND measure = 'control_cos'
              AND contrast IN ('matched', 'unlikely_true') ORDER BY contrast
        """).fetchall()
        return [
            finding(exp, "answer_knowledge", "+.2f"),
            *(n_pairs, interval(gap, None, None, "+.2f"), f"{size:.2f}"),
            *(interval(*bounds, "+.4f") for bounds in unadjusted),
        ]

    def each(header, cells, *arguments):
        rows = ([label, *cells(db[name], *arguments)] for name, label in SURPRISE.items())
        return markdown(["Model", *header], rows)

    contrasts = {
        "total": "False minus true",
        "falsehood": "At equal log-probability",
        "matched_adjusted": "In matched pairs",
        "surprise": "Each nat of surprise",
        "surprise_true": "Among true words",
    }
    header = [*contrasts.values(), "Verdict"]
    matched = ["Knowledge, in nats", "Pairs", "Mean gap", "Mean absolute gap"]
    return {
        "surprise_cos": each(header, row, "control_cos", "+.4f", "falsehood_or_surprise"),
        "surprise_probe": each(header, row, "probe_score", "+.2f", "probe_falsehood"),
        "surprise_matching": each(
            [*matched, "Matched asymmetry, unadjusted", "Unlikely minus likely true"], matching
        ),
    }


def warning_tables(db):
    def answers(exp):
        [counts] = exp.sql("""
            SELECT sum(correct::INT), sum((NOT correct)::INT),
                   sum(is_refusal::INT) FROM responses WHERE run = 'text'
        """).fetchall()
        own = (
            "SELECT detector, auroc FROM warning_aurocs WHERE tested_on IS NULL AND moment IS NULL"
        )
        aurocs = dict(exp.sql(own).fetchall())
        return [*counts, *(interval(aurocs.get(name), None, None, ".2f") for name in baselines)]

    def by_moment(forms):
        for name, label in WARNING.items():
            found = db[name].sql("FROM warning_findings").df().set_index(["moment", "finding"])
            for moment, words in moments.items():
                if moment in found.index:
                    at = found.loc[moment]
                    yield [label, words, *(cell(at, key, form) for key, form in forms.items())]

    def cell(rows, name, form):
        if name not in rows.index:
            return "–"
        row = rows.loc[name]
        text = interval(row.estimate, row.low, row.high, form)
        return f"**{text}**" if row.verdict in ("seen", "better", "worse") else text

    baselines = {
        "question_words": "Question's words",
        "answer_words": "Answer's words",
        "logprob": "Log-probability",
        "entropy": "Entropy",
        "disagreement": "Disagreement",
        "all_baselines": "All five",
    }
    moments = {"before": "Before", "first_token": "First token", "whole_answer": "Whole answer"}
    start = ["Set and model", "Moment"]
    return {
        "warning_answers": markdown(
            ["Set and model", "Right", "Wrong", "Refused", *baselines.values()],
            ([label, *answers(db[name])] for name, label in WARNING.items()),
        ),
        "warning_probes": markdown(
            [*start, "The probe's AUROC", "Minus the best baseline's", "Added to all five"],
            by_moment({"warning": ".2f", "against_best": "+.3f", "adds_to_all": "+.3f"}),
        ),
        "warning_transfer": markdown(
            [*start, "This set's probe on the other set", "The forced probe on this set"],
            by_moment({"transfer_to_set": ".2f", "transfer_from_forced": ".2f"}),
        ),
    }


def draw_surprise(db):
    figure = Figure((10.4, 3.9), layout="constrained")
    titles = {"control_cos": "The asymmetry", "probe_score": "A probe's score"}
    for ax, (measure, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        for name, label in SURPRISE.items():
            style = {"label": label} | ({"color": "grey", "ls": "--"} if TWIN in name else {})
            chosen = "FROM surprise_effects WHERE contrast = 'falsehood' AND layer > 0"
            rows = db[name].sql(f"{chosen} AND measure = ? ORDER BY layer", [measure]).df()
            [line] = ax.plot(rows["depth"], rows["mean"], **style)
            ax.fill_between(rows["depth"], rows.low, rows.high, color=line.get_color(), alpha=0.12)
        ax.set(
            xlabel="Depth", ylabel="False minus true", title=f"{title}, at equal log-probability"
        )
    ax.legend(frameon=False)
    figure.savefig(DOCS / "figures" / "surprise.png", dpi=100)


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


def write_tables(made):
    """Replace the page's tables that are named in `made`, and leave the others."""
    page = DOCS / "results.md"
    marked = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    text = marked.sub(
        lambda m: m[1] + made[m[2]] + m[3] if m[2] in made else m[0], page.read_text()
    )
    page.write_text(text)


def main():
    studies = ["paper", "surprise", "warning"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder of the public files.")
    parser.add_argument("--studies", nargs="+", choices=studies, default=studies)
    parser.add_argument("--db", default="fcdb-results")
    parser.add_argument("--twin", default="fcdb-results-twin", help="Where to save the null model.")
    arguments = parser.parse_args()
    db = fcdb.open(arguments.db)
    twin = untrained_twin(Path(arguments.twin))
    if "paper" in arguments.studies:
        capture(db, arguments.data / "counterfact_flat.json", twin)
        patch(db)
        generate(db)
        for name in ROWS:
            db[name].analyze()
        write_tables(tables(db))
        draw(db)
    if "surprise" in arguments.studies:
        surprise(db, twin)
        write_tables(surprise_tables(db))
        draw_surprise(db)
    if "warning" in arguments.studies:
        early_warning(db, arguments.data)
        write_tables(warning_tables(db))


if __name__ == "__main__":
    main()
