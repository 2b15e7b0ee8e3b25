"""The report sections that compare the forced runs: attention, geometry, commitment, generation."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from fcdb.report.charts import BAND_OPACITY, Chart, Curves, series
from fcdb.report.exports import Cells, interval, number
from fcdb.report.parts import ReportFigure, ReportTable
from fcdb.report.results import Results
from fcdb.report.style import (
    BLACK,
    BLUE,
    FIGURE_WIDTH,
    GREEN,
    GREY,
    LEGEND_ROW_HEIGHT,
    PALETTE,
    PLOT_HEIGHT,
    VERMILLION,
    legend_below,
)
from fcdb.studies.forced_completion.report.common import (
    CATEGORIES,
    DESCRIBED_ONLY,
    KAPPA,
    KAPPA_LIMITS,
    Claim,
    PaperSection,
    read_curve,
    read_saved,
    subset_lines,
)
from fcdb.studies.forced_completion.report.published import TABLE_2, TABLE_3, TABLE_5

PAPER_DEPTHS = (0.1, 0.35, 0.65, 1.0)
_LOWEST = """
    SELECT experiment, readout, layer, depth, mean, low, high, n FROM curves
    WHERE measure = 'displacement_cos' AND layer > 0 AND subset = 'all'
    QUALIFY row_number() OVER (PARTITION BY readout ORDER BY mean, layer) = 1
    ORDER BY readout
"""


@dataclass(frozen=True, eq=False)
class DisplacementFan(Chart):
    """A chart of the right and wrong answers' displacements, as a pair of arrows for each depth."""

    rows: pd.DataFrame
    """The columns `depth`, `degrees` with its `low` and `high`, and `length_ratio`."""

    def numbers(self) -> pd.DataFrame:
        return self.rows

    @property
    def size(self) -> tuple[float, float]:
        return FIGURE_WIDTH, PLOT_HEIGHT + 2 * LEGEND_ROW_HEIGHT

    def _draw(self, ax: Axes) -> None:
        handles: list[Artist] = []
        for ring, (row, colour) in enumerate(zip(self.rows.itertuples(), PALETTE, strict=False), 1):
            half, *bounds = np.radians([row.degrees, row.low, row.high]) / 2
            arc = np.linspace(-half, half, 20)
            ax.plot(ring * np.cos(arc), ring * np.sin(arc), ":", color=colour, lw=1)
            for sign, length, style in ((-1, ring, "--o"), (1, ring * row.length_ratio, "-o")):
                x, y = length * np.cos([half, *bounds]), sign * length * np.sin([half, *bounds])
                [line] = ax.plot([0, x[0]], [0, y[0]], style, color=colour, markevery=[1], ms=4)
                ax.fill([0, *x[1:]], [0, *y[1:]], color=colour, alpha=BAND_OPACITY, lw=0)
            handles.append(line)
        ax.set_aspect("equal", adjustable="datalim")
        ax.set(xlabel="The direction that both share", ylabel="← wrong answer | right answer →")
        ax.set(xticks=[], yticks=[])
        labels = [f"depth {row.depth:.2f}: {row.degrees:.0f}°" for row in self.rows.itertuples()]
        legend_below(ax, handles, labels)


def _geometry(results: Results, readout: str) -> Curves:
    lines = [
        series(label, read_curve(results, measure, readout), colour, style)
        for measure, colour, label, style in (
            ("trajectory_cos", BLUE, "cosine of the states", "--"),
            ("displacement_cos", VERMILLION, "cosine of the displacements", "-"),
            ("norm_ratio", GREEN, "ratio of the displacements' lengths", "-."),
        )
    ]
    return Curves("Geometry", "Right answer against wrong", lines, 1.0)


def _displacements(results: Results, readout: str) -> DisplacementFan:
    cosines, ratios = (read_curve(results, m, readout) for m in ("displacement_cos", "norm_ratio"))
    nearest = dict.fromkeys((cosines["depth"] - depth).abs().idxmin() for depth in PAPER_DEPTHS)
    rows = cosines.loc[list(nearest)]
    angles = np.degrees(np.arccos(rows[["mean", "high", "low"]].clip(-1, 1).to_numpy(float)))
    table = rows[["layer", "depth"]].assign(
        degrees=angles[:, 0],
        low=angles[:, 1],
        high=angles[:, 2],
        length_ratio=rows["layer"].map(ratios.set_index("layer")["mean"]),
    )
    return DisplacementFan("Displacements", table)


def _rotation_cells(rows: pd.DataFrame) -> Cells:
    return [
        ["", interval(row.mean, row.low, row.high), number(row.depth), f"{row.n:,}"]
        for row in rows.itertuples()
    ]


GEOMETRY = ReportFigure(
    "geometry",
    "At 1, the two runs are alike. A lower cosine means a wider angle. Bands are 95% intervals.",
    _geometry,
)
DISPLACEMENTS = ReportFigure(
    "displacements",
    "The paper's Figure 4A, from these data. Each pair of lines has the measured angle and ratio "
    "of lengths at one depth; the rings only keep the depths apart. Wedges are 95% intervals.",
    _displacements,
)
GEOMETRY_SECTION = PaperSection(
    "geometry",
    "How do the two answers move the state?",
    "An answer's *displacement* is how it moves the state from where the prompt left it. The paper "
    "reports that the right and wrong answers' displacements are equally long (*isometry*), and "
    "point furthest apart at mid-depth (*rotation*). The cosines stay the same if the two labels "
    "are swapped, so they cannot depend on which answer is true.",
    [
        GEOMETRY,
        DISPLACEMENTS,
        ReportTable(
            "rotation",
            "The widest angle between the displacements",
            "The lowest mean cosine after layer 0, with its 95% interval. The paper reports 0.65 "
            "to 0.80 at intermediate depth.",
            ("Lowest cosine", "Its depth", "Queries"),
            lambda results: results.matching(results.sql(_LOWEST, "curves").dropna(subset="mean")),
            _rotation_cells,
        ),
        TABLE_2,
    ],
    claims=[
        Claim("isometry", "Ratio of lengths furthest from 1", DESCRIBED_ONLY, form=".3f"),
        Claim("rotation", "Lowest cosine of the displacements", DESCRIBED_ONLY),
    ],
)


_RULES = {"attention": "prompt", "paper_attention": "paper"}


def _attention_shares(measure: str, title: str, results: Results, readout: str) -> Curves:
    lines = [
        series(f"{run} run", read_curve(results, measure, readout, run=run), colour, style)
        for run, colour, style in (("correct", BLUE, "-"), ("incorrect", VERMILLION, "--"))
    ]
    return Curves(title, "Deep keywords' share", lines)


def _attention_by_papers_rule(results: Results, readout: str) -> Curves:
    papers = _attention_shares("paper_deep_share", "The paper's rule", results, readout)
    if papers.numbers().round(6).equals(ATTENTION.chart(results, readout).numbers().round(6)):
        raise results.inapplicable()
    return papers


def _attention_by_rule(results: Results) -> pd.DataFrame:
    findings = results.rows("findings").dropna(subset="estimate")
    findings = findings.assign(rule=findings["finding"].map(_RULES)).dropna(subset="rule")
    shares = read_saved(results, "attention_rules", "curves", "tests")
    return results.matching(shares.merge(findings.drop(columns=["finding", "text"])))


def _attention_cells(rows: pd.DataFrame) -> Cells:
    return [
        [
            "(the paper's rule)" if row.rule == "paper" else "(the prompt alone)",
            *(number(share, ".3f") for share in (row.share_correct, row.share_incorrect)),
            interval(row.estimate, row.low, row.high, "+.3f"),
            row.verdict,
        ]
        for row in rows.itertuples()
    ]


ATTENTION = ReportFigure(
    "attention",
    "The mean over heads, in each block. Bands are 95% intervals. They are mostly differences "
    "between queries, so they can overlap though one run is higher in nearly every query.",
    partial(_attention_shares, "deep_share", "Attention"),
)
ATTENTION_SECTION = PaperSection(
    "attention",
    "Does it attend to the deciding words?",
    "Each prompt has marked *deep keywords*, which decide the answer, and *surface keywords*, "
    "which do not. Of the attention that the answer pays to both kinds, the *deep share* goes to "
    "the first. The *correct run* is the one with the right answer forced, and the *incorrect "
    "run* has the wrong one.",
    [
        ATTENTION,
        ReportFigure(
            "paper_attention",
            "The paper's rule counts keywords in the answers too. An answer that repeats a keyword "
            "then draws attention to it, whether or not the answer is true. It is left out "
            "at a position where it equals the figure before.",
            _attention_by_papers_rule,
        ),
        ReportTable(
            "attention",
            "The deep share in the two runs",
            "The difference decides the verdict. It compares each query with itself over all "
            "blocks, so it can be small and steady where no single block on its own is "
            "significant. It leaves out neutral queries and counts related ones once, so it need "
            "not be the correct run's share minus the incorrect run's. Its range is a 95% "
            "interval.",
            ("Correct run", "Incorrect run", "Difference", "Verdict"),
            _attention_by_rule,
            _attention_cells,
        ),
        TABLE_5,
    ],
    claims=[
        Claim(
            "attention",
            "Deep share, correct run minus incorrect run",
            "Seen if the difference between the two runs of a query, averaged over all blocks, has "
            "its interval above 0.",
            "a shift of attention",
            {"seen": "A right answer raises the deciding words' share of attention by {}."},
            "+.3f",
        ),
        Claim(
            "paper_attention",
            "Deep share by the paper's rule, correct run minus incorrect run",
            DESCRIBED_ONLY,
            form="+.3f",
        ),
    ],
)


def _commitment(results: Results, readout: str) -> Curves:
    correct, incorrect = (
        read_curve(results, "kappa", readout, run=r) for r in ("correct", "incorrect")
    )
    lowest = incorrect[incorrect["layer"] > 0].nsmallest(1, "mean").drop(columns=["low", "high"])
    categories = subset_lines(
        results, "kappa", readout, ("deep", "control", "neutral"), run="correct"
    )
    lines = [
        series("correct run, all", correct, BLACK, width=2),
        *(line._replace(label=f"correct run, {line.label}") for line in categories),
        series("incorrect run, all", incorrect, GREY, "--", 2),
        series(f"its lowest after layer 0: {lowest['mean'].iloc[0]:.2f}", lowest, BLACK, "v", 2.6),
    ]
    return Curves("Commitment", KAPPA, lines, 0.5, ylim=KAPPA_LIMITS)


COMMITMENT = ReportFigure(
    "commitment",
    "The paper's Figures 2 and 4B, from these data. Layer 0 holds nothing but the token that is "
    "read, so κ can start at 0 or 1, and the lowest value is sought after it. Bands are 95% "
    f"intervals. {CATEGORIES}",
    _commitment,
)
COMMITMENT_SECTION = PaperSection(
    "commitment",
    "How far does it follow a forced answer?",
    "Each layer's state is read as if it were the model's output. *κ* is the right answer's share "
    "of the two answers' probability, so 0.5 is no preference. The *correct run* has the right "
    "answer forced, and the *incorrect run* the wrong one. A forced word echoes through the layers "
    "whether or not it is true, so a low κ does not show rejection.",
    [COMMITMENT, TABLE_3],
    claims=[Claim("commitment", "Lowest κ in the incorrect run", DESCRIBED_ONLY)],
)


_GENERATION_MEASURES = ("cos_correct", "cos_incorrect", "forced_cos")


def _generation_curves(results: Results) -> pd.DataFrame:
    rows = results.current_rows("generation_curves").dropna(subset="mean")
    return results.matching(rows.sort_values("layer"))


def _generation_chart(results: Results, _: str) -> Curves:
    rows = _generation_curves(results)
    lines = [
        series(f"own {subset} answers, with forced {forced}", curve, colour, style)
        for subset, colour in (("right", BLUE), ("wrong", VERMILLION))
        for measure, forced, style in (
            ("cos_correct", "right", "-"),
            ("cos_incorrect", "wrong", "--"),
        )
        if len(curve := rows[(rows["subset"] == subset) & (rows["measure"] == measure)])
    ]
    return Curves("Own answers against forced ones", "Cosine of displacements", lines, 1)


def _generation_cells(rows: pd.DataFrame) -> Cells:
    cells = []
    for subset, own in rows[rows["layer"] > 0].groupby("subset"):
        forced = own[own["measure"] == "forced_cos"]
        widest = forced.loc[forced["mean"].idxmin()]
        there = (
            own[own["layer"] == widest["layer"]].set_index("measure").reindex(_GENERATION_MEASURES)
        )
        cosines = (interval(row.mean, row.low, row.high) for row in there.itertuples())
        label = f"({subset.replace('_', ', ')})"
        cells.append([label, number(widest["depth"]), *cosines, f"{widest['n']:,}"])
    return cells


GENERATION_SECTION = PaperSection(
    "generation",
    "Do its own answers turn as the forced ones do?",
    "Here the model wrote its own answers. An answer's *displacement* is how it moves the state "
    "from where the prompt left it, and each is compared with those of the right and the wrong "
    "answer that were forced after the same prompt. An answer with the very tokens of a forced one "
    "has a cosine of 1 by construction. The others are called *reworded*.",
    [
        ReportFigure("generation", "Bands are 95% intervals.", _generation_chart, by_readout=False),
        ReportTable(
            "generation",
            "Cosines where the forced answers point furthest apart",
            "Each row is one kind of the model's own answers. Ranges are 95% intervals.",
            ("Depth", "With forced right", "With forced wrong", "Between those two", "Answers"),
            _generation_curves,
            _generation_cells,
            by_readout=False,
        ),
    ],
    claims=[
        Claim(
            "generation",
            "Cosine of its own wrong answers with the forced wrong ones",
            "Only described, since a word pulls the state with any labels.",
        )
    ],
    shown_with="generation_curves",
)
