"""The report sections on truth probes, and on their transfer across domains and experiments."""

from contextlib import suppress
from itertools import cycle

import numpy as np
import pandas as pd

from fcdb.report.charts import Curves, HeatMap, Series, series
from fcdb.report.exports import Cells, interval, number
from fcdb.report.parts import Opening, ReportFigure, ReportTable
from fcdb.report.results import MissingResultError, Results
from fcdb.report.style import BLUE, GREEN, GREY, ORANGE, PALETTE, PURPLE, VERMILLION
from fcdb.studies.forced_completion.findings.rules import CROSS_TRANSFER_DEPTH
from fcdb.studies.forced_completion.report.common import (
    PAPER,
    Claim,
    PaperSection,
    read_saved,
)
from fcdb.studies.forced_completion.report.published import SCHEMES, TABLE_4


def _probes(results: Results, readout: str) -> Curves:
    rows, lines = results.rows("probes", readout=readout), []
    for scheme, colour in zip(SCHEMES, (BLUE, GREEN, ORANGE), strict=True):
        if len(folds := rows[rows["scheme"] == scheme]):
            curve = folds.groupby(["layer", "depth"], as_index=False)["accuracy"].agg(
                ["mean", "std"]
            )
            curve["low"], curve["high"] = curve["mean"] - curve["std"], curve["mean"] + curve["std"]
            if folds["headline"].any():
                lines.append(series(f"{SCHEMES[scheme]} (headline)", curve, colour, width=2.2))
            else:
                lines.append(series(SCHEMES[scheme], curve, colour, width=1))
    with suppress(MissingResultError):
        null = results.rows("probe_null", readout=readout, headline=True).sort_values("layer")
        band = null.rename(columns={"null_low": "low", "null_high": "high"})
        lines.append(series("luck: the labels swapped at random", band, GREY))
        if null["baseline"].notna().any():
            level = pd.DataFrame({"depth": [0.0, 1.0], "value": null["baseline"].iloc[0]})
            lines.append(Series("best guess from the words alone", level, PURPLE, "-.", 1.2))
    return Curves("Probes", "Accuracy (± SD over folds)", lines, 0.5)


PROBES = ReportFigure(
    "probes",
    "Coloured bands are ± 1 standard deviation over the five folds, as in the paper's Figure 3, "
    "and are not 95% intervals. The grey band holds 95% of the headline probe's scores when the "
    "labels are swapped at random.",
    _probes,
)
PROBES_SECTION = PaperSection(
    "probes",
    "Can right be read from wrong in its states?",
    "A *probe* is a linear classifier of one layer's states. The data are cut into five *folds*, "
    "and each is scored by a probe that was trained on the others. How they are cut matters. "
    "*Split at random* is the paper's way, and lets a query's right and wrong run fall on "
    "different sides. *Split by query* keeps them together. *Split by answer* also keeps together "
    "the queries that share an answer word, so that no word can be memorised. The strictest split "
    "that the data allow is the *headline*, and decides the verdict. The others can fall below "
    "0.5, and a rise from there is no gain.",
    [PROBES, TABLE_4],
    claims=[
        Claim(
            "probe",
            "Accuracy at the best layer",
            "Seen if the best layer beats both swapped labels and the best guess from the words "
            "alone, with p ≤ 0.05. Inconclusive if it beats only the first.",
            "states that tell right from wrong",
            {"seen": "A linear classifier reads right from wrong in its states, and scores {}."},
            ".0%",
        )
    ],
    opening=Opening(
        "Do a language model's states tell true from false?",
        "Each text is labelled right or wrong, and a classifier tries to read that label from the "
        f"model's internal states. The method extends {PAPER}.",
    ),
)


MAX_SHOWN_PAIRS = 6
AUROC = (
    "*AUROC* is the chance that a probe scores a right answer above a wrong one: 0.5 for a coin, "
    "and 1 for a perfect probe."
)


def _transfer(results: Results, readout: str) -> Curves:
    gaps = results.rows("transfer_gap", readout=readout).sort_values("layer")
    lead = gaps.assign(low=gaps["across"] + gaps["low"], high=gaps["across"] + gaps["high"])
    across = gaps.drop(columns=["low", "high"])
    lines = [
        series("in its own domain", lead, BLUE, width=2, value="within"),
        series("in the others", across, VERMILLION, "--", 2, value="across"),
    ]
    return Curves("Transfer", "AUROC", lines, 0.5)


def _matrix(results: Results, readout: str) -> HeatMap:
    rows = read_saved(results, "transfer_matrix", "transfer", readout=readout)
    cells = rows[["train_domain", "test_domain", "final_auroc"]]
    return HeatMap.diverging("Each domain", "AUROC", cells, "Tested on", "Trained on", centre=0.5)


def _last_layer(results: Results) -> pd.DataFrame:
    return results.rows("transfer_gap", depth=1)


def _gap_cells(rows: pd.DataFrame) -> Cells:
    [row] = rows.itertuples()
    gap = interval(row.gap, row.low, row.high, "+.2f")
    return [["", number(row.within), number(row.across), gap, number(row.p, ".1g")]]


def _corridor_cells(rows: pd.DataFrame) -> Cells:
    # The paper's pair is shown however it ranks.
    shown = rows[(np.arange(len(rows)) < MAX_SHOWN_PAIRS) | rows["planned"]]
    return [
        [
            "",
            f"{row.first_domain} and {row.second_domain}"
            + (" (the paper's pair)" if row.planned else ""),
            *map(number, (row.auroc, row.others)),
            interval(row.gap, row.low, row.high, "+.2f"),
            number(row.within),
        ]
        for row in shown.itertuples()
    ]


def _cross_transfer(results: Results, readout: str) -> Curves:
    rows = results.matching(results.current_rows("cross_transfer"), readout=readout).sort_values(
        "layer"
    )
    lines = []
    for (name, curve), colour in zip(rows.groupby("train_experiment"), cycle(PALETTE)):
        lines.append(series(f"probe of {name}", curve, colour, value="auroc"))
    if curve["baseline_auroc"].notna().any():
        baseline = curve.assign(low=curve["baseline_low"], high=curve["baseline_high"])
        label = "the answer's log-probability"
        lines.append(series(label, baseline, GREY, "--", value="baseline_auroc"))
    return Curves("Others' probes", "AUROC", lines, 0.5)


def _at_fixed_depth(results: Results) -> pd.DataFrame:
    rows = results.current_rows("cross_transfer")
    distances = (rows["depth"] - CROSS_TRANSFER_DEPTH).abs()
    return rows.loc[distances.groupby([rows["train_experiment"], rows["readout"]]).idxmin()]


def _cross_cells(rows: pd.DataFrame) -> Cells:
    return [
        [
            "",
            row.train_experiment,
            interval(row.auroc, row.low, row.high),
            number(row.words_auroc),
            number(row.p, ".3f"),
            interval(row.baseline_auroc, row.baseline_low, row.baseline_high),
            f"{row.n_correct:,} and {row.n_incorrect:,}",
        ]
        for row in rows.itertuples()
    ]


TRANSFER = ReportFigure(
    "transfer",
    "The band is the 95% interval of the lead that a probe has in its own domain, laid over the "
    "dashed line. Where it clears that line, the lead is more than noise. This is the right half "
    "of the paper's Figure 3.",
    _transfer,
)
MATRIX = ReportFigure(
    "transfer_matrix",
    "Each pair of domains at the last layer. The diagonal is scored on queries that the probe did "
    "not see.",
    _matrix,
)
CROSS_TRANSFER = ReportFigure("cross_transfer", "Bands are 95% intervals.", _cross_transfer)

TRANSFER_SECTION = PaperSection(
    "transfer",
    "Does a probe work outside its own domain?",
    f"A probe is trained on the queries of one subject, or *domain*, and tested on each. {AUROC}",
    [
        TRANSFER,
        MATRIX,
        ReportTable(
            "transfer",
            "The last layer's AUROC",
            "The gap is the AUROC in its own domain minus that in the others, before rounding, "
            "with its 95% interval. p tests it against 0.",
            ("In its own domain", "In the others", "Gap", "p"),
            _last_layer,
            _gap_cells,
        ),
        ReportTable(
            "corridor",
            "Pairs of domains",
            "The paper reports a corridor: an AUROC of 0.80 to 0.96 between its financial and "
            "medical domains, against 0.52 to 0.74 in the pairs with transport. These are the best "
            f"{MAX_SHOWN_PAIRS} pairs at most, and the paper's pair if the set has it. Each is the "
            "mean of both directions at the last layer. "
            "The gap's 95% interval is widened for choosing a pair, unless it is the paper's.",
            ("Domains", "Between them", "Other pairs", "Gap", "Within them"),
            lambda results: read_saved(results, "corridor", "corridors"),
            _corridor_cells,
        ),
    ],
    claims=[
        Claim(
            "transfer",
            "AUROC in its own domain minus that in the others",
            "Seen if the probe is, and the last layer's gap has its interval above 0.",
            "a classifier tied to its own subject",
            {"seen": "At the last layer, such a classifier does worse on a new subject."},
            "+.2f",
        ),
        Claim(
            "corridor",
            "AUROC of one pair of domains minus that of the others",
            "Seen if the probe is, and one pair's lead over the others has its interval above 0.",
            "two subjects that share a classifier unusually well",
            form="+.2f",
        ),
    ],
)
ACROSS_SECTION = PaperSection(
    "across",
    "Does another experiment's probe work here?",
    "A probe that was trained in another experiment scores this one's texts, which may be the "
    f"model's own answers. {AUROC}",
    [
        CROSS_TRANSFER,
        ReportTable(
            "cross_transfer",
            f"Other experiments' probes at depth {CROSS_TRANSFER_DEPTH}",
            "The depth was fixed in advance, and ranges are 95% intervals. Words alone is the best "
            "AUROC that needs no model, and p tests the probe against it. Log-probability is the "
            "AUROC of the model's own confidence in its answer.",
            ("Trained on", "AUROC", "Words alone", "p", "Log-probability", "Right and wrong"),
            _at_fixed_depth,
            _cross_cells,
        ),
    ],
    claims=[
        Claim(
            "cross_transfer",
            f"AUROC at depth {CROSS_TRANSFER_DEPTH}",
            f"Seen if, at depth {CROSS_TRANSFER_DEPTH}, the AUROC's interval is above 0.5 and the "
            "probe beats the words alone with p ≤ 0.05.",
            "a classifier from another experiment that works here",
            {"seen": "A classifier from another experiment tells right from wrong here too."},
        )
    ],
    shown_with="cross_transfer",
)
