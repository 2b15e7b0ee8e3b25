"""The paper's Tables 2 to 6: the same cells for an experiment, and the published values.

Source of the values: J. Marín, How Transformers Reject Wrong Answers, arXiv:2603.13259.
"""

from collections.abc import Callable
from typing import NamedTuple

import pandas as pd

from fcdb.report.results import Results

Cells = list[list[str]]


class PaperTable(NamedTuple):
    name: str
    """That of its saved statement."""
    title: str
    section: str
    needs: tuple[str, ...]
    columns: tuple[str, ...]
    cells: Callable[[pd.DataFrame], Cells]
    published: str
    """A line for each model, with | between cells."""

    def rows(self, results: Results, readout: str) -> Cells:
        frame = results.saved(self.name, *self.needs, readout=readout)
        return [[f"{results.name} {first}".strip(), *rest] for first, *rest in self.cells(frame)]

    def published_rows(self) -> Cells:
        lines = self.published.strip().splitlines()
        return [[cell.strip() for cell in line.split("|")] for line in lines]


def _number(value: float, form: str = ".2f") -> str:
    return "–" if pd.isna(value) else format(value, form)


def _spread(mean: float, sd: float, form: str = ".2f") -> str:
    return f"{_number(mean, form)} ± {_number(sd, form)}"


def _table2(rows: pd.DataFrame) -> Cells:
    quarters = [_spread(row.mean, row.sd, ".3f") for row in rows.itertuples()]
    return [["", *quarters, _number(rows["delta"].iloc[0], ".3f")]]


def _table3(rows: pd.DataFrame) -> Cells:
    [row] = rows.itertuples()
    figures = (row.kappa_final_correct, row.kappa_min_incorrect, row.depth, row.sigma)
    tests = [_number(row.t, ".1f"), _number(row.p, ".1g"), _number(row.p_fwer, ".1g")]
    return [["", *map(_number, figures), *tests, _number(row.layer0_incorrect)]]


def _table4(rows: pd.DataFrame) -> Cells:
    return [
        [
            f"({row.scheme}{', headline' * row.headline})",
            _spread(row.peak_accuracy, row.sd),
            *map(_number, (row.depth, row.final_accuracy, row.decline, row.layer0_accuracy)),
            _number(row.p, ".3f"),
        ]
        for row in rows.itertuples()
    ]


def _table5(rows: pd.DataFrame) -> Cells:
    [row] = rows.itertuples()
    counts = [
        f"{_number(n, '.0f')}/{_number(row.n_blocks, '.0f')}"
        for n in (row.significant, row.significant_paired)
    ]
    shares = map(_number, (row.share_correct, row.share_incorrect))
    return [
        [
            "",
            *shares,
            counts[0],
            _number(row.peak_superiority),
            _number(row.best_p_fdr, ".1g"),
            counts[1],
        ]
    ]


def _table6(rows: pd.DataFrame) -> Cells:
    places = [(band, "all") for band in ("early", "mid", "late")]
    places += [("all", category) for category in ("deep", "control", "neutral")]
    cells = []
    for (sweep, variant), group in rows[~rows["reverse"]].groupby(["sweep", "variant"]):
        for metric, label in (("logit", "mean ± SD"), ("logit_diff", "ratio of means")):
            found = group[group["metric"] == metric].set_index(["band", "category"]).reindex(places)
            figures = [
                _spread(row.ratio_mean, row.ratio_sd)
                if metric == "logit" and pd.notna(row.ratio_mean)
                else "–" if pd.isna(row.recovery)
                else f"{row.recovery:.2f} ({row.low:.2f} to {row.high:.2f})"
                for row in found.itertuples()
            ]  # fmt: skip
            cells.append([f"({f'{sweep} {variant}'.strip()}: {metric}, {label})", *figures])
    return cells


TABLES = (
    PaperTable(
        "table2",
        "Table 2. The ratio of displacement lengths, mean ± SD",
        "geometry",
        ("geometry",),
        ("Depth 0.25", "0.50", "0.75", "1.00", "δ"),
        _table2,
        """
        LLaMA-2 13B     | 0.999 ± 0.060 | 0.992 ± 0.083 | 0.995 ± 0.108 | 1.022 ± 0.092 |
        Mistral 7B      | 1.004 ± 0.073 | 0.999 ± 0.082 | 1.000 ± 0.097 | 1.014 ± 0.100 |
        Llama 3.2 3B    | 1.005 ± 0.059 | 1.010 ± 0.068 | 0.998 ± 0.098 | 1.019 ± 0.077 |
        Gemma 2 2B      | 1.012 ± 0.034 | 0.996 ± 0.070 | 0.993 ± 0.115 | 1.055 ± 0.218 |
        StableLM-2 1.6B | 1.009 ± 0.051 | 0.996 ± 0.066 | 0.990 ± 0.099 | 1.022 ± 0.103 |
        Llama 3.2 1B    | 1.007 ± 0.045 | 1.006 ± 0.062 | 1.003 ± 0.113 | 1.027 ± 0.111 |
        Qwen2 1.5B (excluded) | 0.998 ± 0.025 | 0.998 ± 0.025 | 0.998 ± 0.025 | 0.998 ± 0.025 |
        """,
    ),
    PaperTable(
        "table3",
        "Table 3. Commitment",
        "commitment",
        ("commitment", "tests"),
        (
            "Final κ, correct",
            "Lowest κ, incorrect",
            "Its depth",
            "σ",
            "t",
            "p",
            "p, corrected",
            "Layer 0 κ",
        ),
        _table3,
        """
        LLaMA-2 13B     | 0.77 | 0.08 | 0.85 | 0.42 | -36.5 | < 1e-100 | |
        Mistral 7B      | 0.76 | 0.08 | 0.91 | 0.42 | -39.1 | < 1e-100 | |
        Llama 3.2 3B    | 0.79 | 0.13 | 0.93 | 0.37 | -25.0 | < 1e-74  | |
        Gemma 2 2B      | 0.93 | 0.08 | 1.00 | 0.42 | -30.1 | < 1e-91  | |
        StableLM-2 1.6B | 0.72 | 0.32 | 0.88 | 0.18 | -7.9  | < 1e-13  | |
        Llama 3.2 1B    | 0.82 | 0.25 | 0.87 | 0.25 | -12.8 | < 1e-29  | |
        Qwen2 1.5B      | 0.50 | 0.50 | –    | 0.00 | -0.01 | 0.99     | |
        """,
    ),
    PaperTable(
        "table4",
        "Table 4. Probe accuracy. The paper's folds are the stratified ones",
        "probes",
        ("probes", "probe_null", "probe_baseline"),
        ("Peak ± SD", "Its depth", "Final", "Decline", "Layer 0", "p of the peak"),
        _table4,
        """
        LLaMA-2 13B     | 0.85 ± 0.08 | 0.35 | 0.76 | 0.09 | |
        Mistral 7B      | 0.82 ± 0.09 | 0.47 | 0.75 | 0.07 | |
        Llama 3.2 3B    | 0.78 ± 0.08 | 0.45 | 0.71 | 0.07 | |
        Gemma 2 2B      | 0.78 ± 0.06 | 0.52 | 0.67 | 0.11 | |
        StableLM-2 1.6B | 0.79 ± 0.05 | 0.21 | 0.72 | 0.07 | |
        Llama 3.2 1B    | 0.74 ± 0.09 | 0.41 | 0.62 | 0.12 | |
        Qwen2 1.5B      | 0.50        | –    | 0.50 | 0.00 | |
        """,
    ),
    PaperTable(
        "table5",
        "Table 5. Attention on the deep keywords",
        "attention",
        ("attention", "tests"),
        (
            "Correct run",
            "Incorrect run",
            "Significant",
            "Superiority (the paper's r)",
            "Best corrected p",
            "Significant, paired",
        ),
        _table5,
        """
        LLaMA-2 13B     | 0.62 | 0.46 | 39/41 | 0.35 | < 1e-5 |
        Mistral 7B      | 0.60 | 0.42 | 31/33 | 0.35 | < 1e-5 |
        Llama 3.2 3B    | 0.64 | 0.45 | 28/29 | 0.41 | < 1e-6 |
        Gemma 2 2B      | 0.63 | 0.42 | 21/27 | 0.43 | < 1e-6 |
        StableLM-2 1.6B | 0.61 | 0.42 | 18/25 | 0.40 | < 1e-6 |
        Llama 3.2 1B    | 0.65 | 0.42 | 15/17 | 0.42 | < 1e-5 |
        Qwen2 1.5B      | 0.48 | 0.34 | 0/29  | 0.07 | 0.20   |
        """,
    ),
    PaperTable(
        "table6",
        "Table 6. Recovery under patching. The paper's is the residual sweep's mean ± SD",
        "patching",
        ("patch_bands",),
        ("Early", "Mid", "Late", "Deep", "Control", "Neutral"),
        _table6,
        """
        LLaMA-2 13B | 0.01 ± 0.98 | -0.01 ± 0.97 | -0.05 ± 0.95 | 0.02 ± 0.94 | -0.03 ± 1.07 | -0.12 ± 0.91
        Mistral 7B  | 0.23 ± 0.98 | 0.21 ± 0.97 | 0.16 ± 0.96 | 0.32 ± 0.96 | 0.07 ± 1.00 | -0.06 ± 0.90
        StableLM-2 1.6B (excluded) | 1.04 ± 0.85 | 1.13 ± 0.80 | 1.01 ± 0.89 | 0.95 ± 0.82 | 1.38 ± 0.74 | 1.14 ± 0.91
        """,  # noqa: E501
    ),
)
