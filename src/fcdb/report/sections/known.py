"""Do the results differ between the facts that the model knows and those that it does not?"""

import pandas as pd

from fcdb.queries.saved import saved_statement
from fcdb.report.charts import Curves, series
from fcdb.report.exports import NO_VALUE, Cells, interval, number
from fcdb.report.parts import ONE_READOUT, Figure, Section, Table
from fcdb.report.results import Results
from fcdb.report.sections.patching_tables import site_label, sweep_label
from fcdb.report.sections.subsets import SUBSET_COLOURS

_AS_DRAWN = "if(own.recovery IS NULL, split.effect, split.recovery)"
_PATCHES = f"""
    SELECT experiment, sweep, variant, readout, layer, own.head, own.position,
           if(own.recovery IS NULL, 'effect', 'recovery') AS measure,
           any_value({_AS_DRAWN}) FILTER (known) AS known,
           any_value(split.n) FILTER (known) AS n_known,
           any_value({_AS_DRAWN}) FILTER (NOT known) AS unknown,
           any_value(split.n) FILTER (NOT known) AS n_unknown
    FROM ({saved_statement("patch_sweeps").sql}) AS own
    JOIN ({saved_statement("patch_by_knowledge").sql}) AS split
    USING (experiment, sweep, variant, readout, layer)
    WHERE NOT reverse AND own.head IS NOT DISTINCT FROM split.head
      AND own.position IS NOT DISTINCT FROM split.position
    GROUP BY ALL ORDER BY ALL
"""


def _probes(results: Results, readout: str) -> Curves:
    lines = [
        series(
            f"{subset} queries",
            results.rows("probe_curves", readout=readout, subset=subset).sort_values("layer"),
            SUBSET_COLOURS[subset],
            style,
            value="accuracy",
        )
        for subset, style in (("known", "-"), ("unknown", "--"))
    ]
    return Curves("Headline probe", "Accuracy", lines, 0.5)


def _counts(n_known: float, n_unknown: float) -> str:
    if pd.isna(n_known) and pd.isna(n_unknown):
        return NO_VALUE
    return " and ".join("0" if pd.isna(n) else f"{n:,.0f}" for n in (n_known, n_unknown))


def _cells(rows: pd.DataFrame) -> Cells:
    return [
        [
            "",
            row.result.replace("kappa", "κ"),
            interval(row.known, row.known_low, row.known_high, ".3f"),
            interval(row.unknown, row.unknown_low, row.unknown_high, ".3f"),
            _counts(row.n_known, row.n_unknown),
        ]
        for row in rows.itertuples()
    ]


def _patches(results: Results) -> pd.DataFrame:
    if not results.has("patch_curves"):  # The section on patching names the command.
        raise results.inapplicable()
    rows = results.sql(_PATCHES, "patching", "patch_curves", "knowledge")
    return results.matching(rows.dropna(subset=["known", "unknown"]))


def _patch_cells(rows: pd.DataFrame) -> Cells:
    return [
        [
            sweep_label(row.sweep, row.variant, row.readout),
            site_label(row),
            row.measure,
            *map(number, (row.known, row.unknown)),
            _counts(row.n_known, row.n_unknown),
        ]
        for row in rows.itertuples()
    ]


SECTION = Section(
    "known",
    "Do known and unknown facts differ?",
    "A query is *known* if the model prefers its right answer, net of its taste for the words. A "
    "result that depends on the truth should be weaker, or reversed, on the *unknown* ones. The "
    "model's own preference makes this split, so it describes and does not test.",
    [
        Figure("probes_by_knowledge", "Bands are 95% intervals.", _probes),
        Table(
            "by_knowledge",
            "The results above, split by knowledge",
            "A peak or a lowest value is at the layer where the known and unknown queries together "
            "have theirs. Neutral queries are neither, so that can be another layer than in the "
            "sections above. The counts are of the known and the unknown queries. Ranges are "
            "95% intervals.",
            ("Result", "Known", "Unknown", "Queries"),
            lambda results: results.saved(
                "by_knowledge", "probe_curves", "curves", "verdicts", "corridors"
            ),
            _cells,
        ),
        Table(
            "patch_by_knowledge",
            "Each sweep's strongest site, split by knowledge",
            "Recovery is 1 if a patch turns one run's preference into the other's. A sweep that "
            "has no recovery over all its queries shows its effect instead, in logits. The counts "
            "are of the known and the unknown queries, and a sweep that lacks either is left out.",
            ("Site", "Measure", "Known", "Unknown", "Queries"),
            _patches,
            _patch_cells,
            ONE_READOUT,
        ),
    ],
)
