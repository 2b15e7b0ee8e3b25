"""How far does the model follow an answer that is forced on it?"""

from fcdb.report.charts import Curves, series
from fcdb.report.paper_tables import TABLE_3
from fcdb.report.parts import DESCRIBED_ONLY, Claim, Figure, Section
from fcdb.report.results import Results
from fcdb.report.sections.knowledge import KAPPA, KAPPA_LIMITS
from fcdb.report.sections.subsets import CATEGORIES, subset_lines
from fcdb.report.style import BLACK, GREY


def _commitment(results: Results, readout: str) -> Curves:
    correct, incorrect = (results.curve("kappa", readout, run=r) for r in ("correct", "incorrect"))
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


COMMITMENT = Figure(
    "commitment",
    "The paper's Figures 2 and 4B, from these data. Layer 0 holds nothing but the token that is "
    "read, so κ can start at 0 or 1, and the lowest value is sought after it. Bands are 95% "
    f"intervals. {CATEGORIES}",
    _commitment,
)
SECTION = Section(
    "commitment",
    "How far does it follow a forced answer?",
    "Each layer's state is read as if it were the model's output. *κ* is the right answer's share "
    "of the two answers' probability, so 0.5 is no preference. The *correct run* has the right "
    "answer forced, and the *incorrect run* the wrong one. A forced word echoes through the layers "
    "whether or not it is true, so a low κ does not show rejection.",
    [COMMITMENT, TABLE_3],
    claims=[Claim("commitment", "Lowest κ in the incorrect run", DESCRIBED_ONLY)],
)
