"""The paper's Tables 2 to 6: the same cells for an experiment, and the published values.

Source of the values: J. Marín, How Transformers Reject Wrong Answers, arXiv:2603.13259.
"""

import pandas as pd

from fcdb.report.exports import NO_VALUE, Cells, interval, number, spread
from fcdb.report.parts import ReportTable
from fcdb.studies.forced_completion.report.common import read_saved

SCHEMES = {
    "by_answer": "split by answer",
    "by_query": "split by query",
    "stratified": "split at random",
}


def _table2(rows: pd.DataFrame) -> Cells:
    quarters = [spread(row.mean, row.sd, ".3f") for row in rows.itertuples()]
    return [["", *quarters, number(rows["delta"].iloc[0], ".3f")]]


def _table3(rows: pd.DataFrame) -> Cells:
    [row] = rows.itertuples()
    figures = (row.kappa_final_correct, row.kappa_min_incorrect, row.depth, row.sigma)
    tests = [number(row.t, ".1f"), number(row.p, ".1g"), number(row.p_fwer, ".1g")]
    return [["", *map(number, figures), *tests, number(row.layer0_incorrect)]]


def _table4(rows: pd.DataFrame) -> Cells:
    return [
        [
            f"({SCHEMES[row.scheme]}{', headline' if row.headline else ''})",
            spread(row.peak_accuracy, row.sd),
            *map(number, (row.depth, row.final_accuracy, row.decline, row.layer0_accuracy)),
            number(row.p, ".3f"),
            number(row.baseline),
            number(row.p_baseline, ".3f"),
        ]
        for row in rows.itertuples()
    ]


def _table5(rows: pd.DataFrame) -> Cells:
    [row] = rows.itertuples()
    counts = [
        f"{number(n, '.0f')}/{number(row.n_blocks, '.0f')}"
        for n in (row.significant, row.significant_paired)
    ]
    shares = map(number, (row.share_correct, row.share_incorrect))
    return [
        [
            "",
            *shares,
            counts[0],
            number(row.peak_superiority),
            number(row.best_p_fdr, ".1g"),
            counts[1],
        ]
    ]


def sweep_name(sweep: str, variant: str) -> str:
    """Return the label of a patching sweep and its variant, for a table."""
    return f"{sweep.replace('contrast', 'tracing')} {variant}".replace("_", " ").strip()


def _table6(rows: pd.DataFrame) -> Cells:
    places = [(band, "all") for band in ("early", "mid", "late")]
    places += [("all", category) for category in ("deep", "control", "neutral")]
    cells = []
    # Tracing has a cell for each position, and most are 0, so that their mean says little.
    forward = rows[~rows["reverse"] & ~rows["sweep"].str.startswith("contrast")]
    for (sweep, variant), group in forward.groupby(["sweep", "variant"]):
        by_place, name = group.set_index(["band", "category"]), sweep_name(sweep, variant)
        by_logit, by_lead = (
            by_place[by_place["metric"] == metric].reindex(places).itertuples()
            for metric in ("logit", "logit_diff")
        )
        spreads = [spread(row.ratio_mean, row.ratio_sd) for row in by_logit]
        ratios = [interval(row.recovery, row.low, row.high) for row in by_lead]
        cells += [[f"({name}: mean ± SD)", *spreads], [f"({name}: ratio of means)", *ratios]]
    return [row for row in cells if set(row[1:]) != {NO_VALUE}]


TABLE_2 = ReportTable(
    "table2",
    "The ratio of the displacements' lengths (the paper's Table 2)",
    "The right answer's over the wrong one's, as mean ± standard deviation over queries. δ is the "
    "furthest that the mean strays from 1 at any layer. The paper gives δ ≤ 0.06, over these four "
    "depths.",
    ("Depth 0.25", "0.50", "0.75", "1.00", "δ"),
    lambda results: read_saved(results, "table2", "geometry"),
    _table2,
    published="""
    LLaMA-2 13B     | 0.999 ± 0.060 | 0.992 ± 0.083 | 0.995 ± 0.108 | 1.022 ± 0.092 |
    Mistral 7B      | 1.004 ± 0.073 | 0.999 ± 0.082 | 1.000 ± 0.097 | 1.014 ± 0.100 |
    Llama 3.2 3B    | 1.005 ± 0.059 | 1.010 ± 0.068 | 0.998 ± 0.098 | 1.019 ± 0.077 |
    Gemma 2 2B      | 1.012 ± 0.034 | 0.996 ± 0.070 | 0.993 ± 0.115 | 1.055 ± 0.218 |
    StableLM-2 1.6B | 1.009 ± 0.051 | 0.996 ± 0.066 | 0.990 ± 0.099 | 1.022 ± 0.103 |
    Llama 3.2 1B    | 1.007 ± 0.045 | 1.006 ± 0.062 | 1.003 ± 0.113 | 1.027 ± 0.111 |
    Qwen2 1.5B (excluded) | 0.998 ± 0.025 | 0.998 ± 0.025 | 0.998 ± 0.025 | 0.998 ± 0.025 |
    """,
)
TABLE_3 = ReportTable(
    "table3",
    "Commitment (the paper's Table 3)",
    "The lowest κ is sought after layer 0, whose κ in the incorrect run has its own column. "
    "σ is 0.5 minus the lowest κ. t and p test that κ against 0.5. The corrected p allows for "
    "choosing the layer after looking. Random weights give tiny p-values here too.",
    (
        "Final κ, correct run",
        "Lowest κ, incorrect run",
        "Its depth",
        "σ",
        "t",
        "p",
        "p, corrected",
        "Layer 0 κ",
    ),
    lambda results: read_saved(results, "table3", "commitment", "tests"),
    _table3,
    published="""
    LLaMA-2 13B     | 0.77 | 0.08 | 0.85 | 0.42 | -36.5 | < 1e-100 | |
    Mistral 7B      | 0.76 | 0.08 | 0.91 | 0.42 | -39.1 | < 1e-100 | |
    Llama 3.2 3B    | 0.79 | 0.13 | 0.93 | 0.37 | -25.0 | < 1e-74  | |
    Gemma 2 2B      | 0.93 | 0.08 | 1.00 | 0.42 | -30.1 | < 1e-91  | |
    StableLM-2 1.6B | 0.72 | 0.32 | 0.88 | 0.18 | -7.9  | < 1e-13  | |
    Llama 3.2 1B    | 0.82 | 0.25 | 0.87 | 0.25 | -12.8 | < 1e-29  | |
    Qwen2 1.5B      | 0.50 | 0.50 | –    | 0.00 | -0.01 | 0.99     | |
    """,
)
TABLE_4 = ReportTable(
    "table4",
    "Probe accuracy (the paper's Table 4)",
    "The peak is the best layer's accuracy ± its standard deviation over folds, and the decline is "
    "from there to the last layer. Words alone is the best accuracy that needs no model. Both "
    "p-values allow for choosing the best layer. The paper's folds are split at random.",
    (
        "Peak",
        "Its depth",
        "Final",
        "Decline",
        "Layer 0",
        "p against luck",
        "Words alone",
        "p against words",
    ),
    lambda results: read_saved(results, "table4", "probes", "probe_null", "probe_baseline"),
    _table4,
    published="""
    LLaMA-2 13B     | 0.85 ± 0.08 | 0.35 | 0.76 | 0.09 | | | |
    Mistral 7B      | 0.82 ± 0.09 | 0.47 | 0.75 | 0.07 | | | |
    Llama 3.2 3B    | 0.78 ± 0.08 | 0.45 | 0.71 | 0.07 | | | |
    Gemma 2 2B      | 0.78 ± 0.06 | 0.52 | 0.67 | 0.11 | | | |
    StableLM-2 1.6B | 0.79 ± 0.05 | 0.21 | 0.72 | 0.07 | | | |
    Llama 3.2 1B    | 0.74 ± 0.09 | 0.41 | 0.62 | 0.12 | | | |
    Qwen2 1.5B      | 0.50        | –    | 0.50 | 0.00 | | | |
    """,
)
TABLE_5 = ReportTable(
    "table5",
    "The deep share of attention (the paper's Table 5)",
    "The paper's test compares all correct runs with all incorrect ones, one block at a time; the "
    "paired test compares each query with itself. Both are corrected across blocks, and neither "
    "decides the verdict. Superiority is the chance that a correct run has a higher share than an "
    "incorrect one, in the block where that is furthest from 0.5. The paper defines its r in the "
    "same way, though its values lie under 0.5. Its keywords include words of the answers, and "
    "these rows count the prompt alone.",
    (
        "Correct run",
        "Incorrect run",
        "Significant blocks, the paper's test",
        "Superiority",
        "Best p",
        "Significant blocks, paired",
    ),
    lambda results: read_saved(results, "table5", "attention", "tests"),
    _table5,
    published="""
    LLaMA-2 13B     | 0.62 | 0.46 | 39/41 | 0.35 | < 1e-5 |
    Mistral 7B      | 0.60 | 0.42 | 31/33 | 0.35 | < 1e-5 |
    Llama 3.2 3B    | 0.64 | 0.45 | 28/29 | 0.41 | < 1e-6 |
    Gemma 2 2B      | 0.63 | 0.42 | 21/27 | 0.43 | < 1e-6 |
    StableLM-2 1.6B | 0.61 | 0.42 | 18/25 | 0.40 | < 1e-6 |
    Llama 3.2 1B    | 0.65 | 0.42 | 15/17 | 0.42 | < 1e-5 |
    Qwen2 1.5B      | 0.48 | 0.34 | 0/29  | 0.07 | 0.20   |
    """,
)
TABLE_6 = ReportTable(
    "table6",
    "Recovery under patching (the paper's Table 6)",
    "By third of depth, and by category of query. Mean ± SD is the paper's summary, of each "
    "query's recovery of the right answer's logit, which explodes where the runs barely differ. "
    "The ratio of means is the steadier one, of the right answer's lead over the wrong one, with "
    "its 95% interval. The paper patches the whole state, called residual here. Attn is attention.",
    ("Early", "Mid", "Late", "Deep queries", "Control queries", "Neutral queries"),
    lambda results: read_saved(results, "table6", "patch_bands"),
    _table6,
    published="""
    LLaMA-2 13B | 0.01 ± 0.98 | -0.01 ± 0.97 | -0.05 ± 0.95 | 0.02 ± 0.94 | -0.03 ± 1.07 | -0.12 ± 0.91
    Mistral 7B  | 0.23 ± 0.98 | 0.21 ± 0.97 | 0.16 ± 0.96 | 0.32 ± 0.96 | 0.07 ± 1.00 | -0.06 ± 0.90
    StableLM-2 1.6B (excluded) | 1.04 ± 0.85 | 1.13 ± 0.80 | 1.01 ± 0.89 | 0.95 ± 0.82 | 1.38 ± 0.74 | 1.14 ± 0.91
    """,  # noqa: E501
)
TABLES = (TABLE_2, TABLE_3, TABLE_4, TABLE_5, TABLE_6)
