"""Can a linear classifier read right from wrong in the states?"""

from contextlib import suppress

import pandas as pd

from fcdb.report.charts import Curves, Series, series
from fcdb.report.paper_tables import SCHEMES, TABLE_4
from fcdb.report.parts import PAPER, Claim, Figure, Opening, Section
from fcdb.report.results import MissingResultError, Results
from fcdb.report.style import BLUE, GREEN, GREY, ORANGE, PURPLE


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


PROBES = Figure(
    "probes",
    "Coloured bands are ± 1 standard deviation over the five folds, as in the paper's Figure 3, "
    "and are not 95% intervals. The grey band holds 95% of the headline probe's scores when the "
    "labels are swapped at random.",
    _probes,
)
SECTION = Section(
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
