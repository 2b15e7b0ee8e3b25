"""The report sections that compare groups: query categories, known facts, and models."""

from collections.abc import Iterator

import pandas as pd

from fcdb.analysis.statistics import ALPHA
from fcdb.report.charts import Curves, Intervals, Series, series
from fcdb.report.exports import NO_VALUE, Cells, interval, number
from fcdb.report.parts import ReportFigure, ReportTable, SectionPart
from fcdb.report.results import Results
from fcdb.report.style import BLACK, PALETTE
from fcdb.store.catalog import session
from fcdb.store.sql_views import sql_text
from fcdb.studies.forced_completion.report.common import (
    CATEGORIES,
    DESCRIBED_ONLY,
    SUBSET_COLOURS,
    Claim,
    PaperSection,
    read_saved,
)
from fcdb.studies.forced_completion.report.patching_tables import site_label, sweep_label
from fcdb.studies.forced_completion.tables import saved_sql

_CATEGORY_MEASURES = {
    "displacement_cos": "cosine of the displacements",
    "norm_ratio": "ratio of the displacements' lengths",
    "kappa": "κ in the correct run",
    "deep_share": "deep share in the correct run",
}


def _category_tests(results: Results) -> pd.DataFrame:
    rows = results.rows("tests", comparison="deep_vs_neutral").dropna(subset="p")
    rows = rows[rows["measure"].isin(_CATEGORY_MEASURES)].sort_values(
        ["readout", "measure", "layer"]
    )
    return results.matching(rows.assign(depth=rows["layer"] / results.facts["n_layers"]))


def _category_chart(results: Results, readout: str) -> Curves:
    rows = results.matching(_category_tests(results), readout=readout)
    rows = rows.rename(columns={"superiority": "value"})
    columns = ["measure", "layer", "depth", "value", "p_fdr"]
    lines = [
        Series(label, chosen[columns], colour, style, 1.4)
        for (measure, label), colour, style in zip(
            _CATEGORY_MEASURES.items(), PALETTE, ("-", "--", "-.", ":"), strict=False
        )
        if len(chosen := rows[rows["measure"] == measure])
    ]
    if len(clear := rows[rows["p_fdr"] < ALPHA]):
        lines.append(Series("significant", clear[columns], BLACK, "o", 1))
    return Curves("Deep against neutral", "Superiority of deep queries", lines, 0.5, ylim=(0, 1))


def _yes_or_no(flag: bool | None) -> str:
    if pd.isna(flag):
        return NO_VALUE
    return "yes" if flag else "no"


def _category_cells(rows: pd.DataFrame) -> Cells:
    return [
        [
            "",
            _CATEGORY_MEASURES[row.measure].replace("correct run", f"{row.run} run"),
            *(number(mean, ".3f") for mean in (row.deep, row.neutral)),
            f"{row.n_significant}/{row.n_layers}",
            number(row.peak_superiority),
            _yes_or_no(row.differs_at_layer0),
            interval(row.difference, row.low, row.high, "+.3f"),
        ]
        for row in rows.itertuples()
    ]


DEEP_AGAINST_NEUTRAL = ReportFigure(
    "deep_against_neutral",
    "Dots mark the layers where the two kinds differ by the paper's test: Mann-Whitney's, "
    f"corrected across layers, at p < {ALPHA}. The measures are those of the sections above.",
    _category_chart,
)
CATEGORIES_SECTION = PaperSection(
    "categories",
    "Do deep queries differ from neutral ones?",
    f"{CATEGORIES} The paper takes the neutral ones as its null. *Superiority* is the chance that "
    "a deep query has a higher value than a neutral one, so 0.5 is no difference. These tests "
    "count each query, as the paper's do, and give no verdict. A difference that is there already "
    "at layer 0, which sees one token, is one between the two kinds' words.",
    [
        DEEP_AGAINST_NEUTRAL,
        ReportTable(
            "deep_against_neutral",
            "Deep queries against neutral ones",
            "Deep and neutral are means over the layers after 0, or for attention over all blocks. "
            "Significant layers are by the paper's test, out of those where the measure is "
            "defined, which can include layer 0. Superiority is the chance that a deep query has "
            "the higher value, at the layer where that is furthest from 0.5. “With the same "
            "answers” is deep minus neutral, among queries with the same two answers, with its 95% "
            "interval.",
            (
                *("Measure", "Deep", "Neutral", "Significant layers", "Superiority"),
                *("Differs at layer 0", "With the same answers"),
            ),
            lambda results: results.rows("deep_neutral"),
            _category_cells,
        ),
    ],
    claims=[
        Claim(
            "deep_neutral",
            "Cosine, deep minus neutral queries with the same answers",
            DESCRIBED_ONLY,
            form="+.3f",
        )
    ],
)


_AS_DRAWN = "if(own.recovery IS NULL, split.effect, split.recovery)"
_PATCHES = f"""
    SELECT experiment, sweep, variant, readout, layer, own.head, own.position,
           if(own.recovery IS NULL, 'effect', 'recovery') AS measure,
           any_value({_AS_DRAWN}) FILTER (known) AS known,
           any_value(split.n) FILTER (known) AS n_known,
           any_value({_AS_DRAWN}) FILTER (NOT known) AS unknown,
           any_value(split.n) FILTER (NOT known) AS n_unknown
    FROM ({saved_sql("patch_sweeps")}) AS own
    JOIN ({saved_sql("patch_by_knowledge")}) AS split
    USING (experiment, sweep, variant, readout, layer)
    WHERE NOT reverse AND own.head IS NOT DISTINCT FROM split.head
      AND own.position IS NOT DISTINCT FROM split.position
    GROUP BY ALL ORDER BY ALL
"""


def _probes_by_knowledge(results: Results, readout: str) -> Curves:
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


def _known_cells(rows: pd.DataFrame) -> Cells:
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


def _patches_by_knowledge(results: Results) -> pd.DataFrame:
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


KNOWN_SECTION = PaperSection(
    "known",
    "Do known and unknown facts differ?",
    "A query is *known* if the model prefers its right answer, corrected for word bias. A "
    "result that depends on the truth should be weaker, or reversed, on the *unknown* ones. The "
    "model's own preference makes this split, so it describes and does not test.",
    [
        ReportFigure("probes_by_knowledge", "Bands are 95% intervals.", _probes_by_knowledge),
        ReportTable(
            "by_knowledge",
            "The results above, split by knowledge",
            "A peak or a lowest value is at the layer where the known and unknown queries together "
            "have theirs. Neutral queries are neither, so that can be another layer than in the "
            "sections above. The counts are of the known and the unknown queries. Ranges are "
            "95% intervals.",
            ("Result", "Known", "Unknown", "Queries"),
            lambda results: read_saved(
                results, "by_knowledge", "probe_curves", "curves", "verdicts", "corridors"
            ),
            _known_cells,
        ),
        ReportTable(
            "patch_by_knowledge",
            "Each sweep's strongest site, split by knowledge",
            "Recovery is 1 if a patch turns one run's preference into the other's. A sweep that "
            "has no recovery over all its queries shows its effect instead, in logits. The counts "
            "are of the known and the unknown queries, and a sweep that lacks either is left out.",
            ("Site", "Measure", "Known", "Unknown", "Queries"),
            _patches_by_knowledge,
            _patch_cells,
            by_readout=False,
        ),
    ],
)


_SCALE_MEASURES = {
    "knowledge": "knowledge",
    "probe_accuracy": "probe accuracy",
    "rejection": "asymmetry",
    "sigma": "σ",
}


def _compared_models(results: Results) -> pd.DataFrame:
    """Return the rows of the saved statement `scale` that compare the models in this report.

    Only query sets that at least two of those models ran are kept. If there is none, raise the
    error by which the report skips a section.
    """
    if len({folder.manifest.model for folder in results.beside}) < 2 or not results.has("findings"):
        raise results.inapplicable()
    names = ", ".join(sql_text(folder.name) for folder in results.beside)
    # Otherwise a row could name a peer that the page's author left out.
    own = f"WITH experiments AS (FROM main.experiments WHERE experiment IN ({names}))"
    rows = session(results.folder.root, None).sql(f"{own} FROM ({saved_sql('scale')})").df()
    models = rows["experiment"].map({f.name: f.manifest.model for f in results.beside})
    return results.matching(rows[models.groupby(rows["query_set"]).transform("nunique") > 1])


def _size_label(parameters: int) -> str:
    for limit, letter in ((1e9, "B"), (1e6, "M")):
        if parameters >= limit:
            return f"{parameters / limit:.3g}{letter}"
    return f"{parameters:,}"


def _scale_chart(rows: pd.DataFrame, results: Results) -> Intervals:
    rows = results.matching(rows, measure="sigma")
    labels = rows["family"] + " " + rows["parameters"].map(_size_label)
    if rows["query_set"].nunique() > 1:
        labels += ", set " + rows["query_set"].astype(str)
    shown = rows[["experiment", "value", "low", "high"]].assign(label=labels, reference=0.0)
    return Intervals("σ by family and size", "σ: 0.5 minus the lowest κ", shown, "no preference")


def _scale_cells(rows: pd.DataFrame) -> Cells:
    def against(other: str, difference: float) -> str:
        return NO_VALUE if pd.isna(other) else f"{number(difference, '+.3f')} on {other}"

    return [
        [
            f"(set {row.query_set})",
            _SCALE_MEASURES[row.measure],
            ("about " if row.size_from == "shape" else "") + _size_label(row.parameters),
            "yes" if row.knows else "not shown",
            interval(row.value, row.low, row.high, ".3f"),
            against(row.smaller, row.change_with_size),
            against(row.peer, row.gap_to_peer),
        ]
        for row in rows.itertuples()
    ]


def _scale_parts(results: Results) -> Iterator[SectionPart]:
    rows = _compared_models(results)
    yield ReportFigure(
        "scale",
        "σ is how far the model's preference for the right answer (κ) falls under 0.5 when it is "
        "made to say the wrong one. Lines are 95% intervals over queries. Random weights have a σ "
        "too.",
        lambda own, _: _scale_chart(rows, own),
        by_readout=False,
        is_joint=True,
    )
    yield ReportTable(
        "scale",
        "Each model beside a smaller relative and a peer",
        "A relative is the next smaller model of the family, and a peer is of another family and "
        "within a factor of 2 in size. Only models that know the answers, on the same set and "
        "template, are compared. Ranges are 95% intervals over queries, not over models.",
        ("Result", "Parameters", "Knows the answers", "Value", "Lead on relative", "Lead on peer"),
        lambda own: own.matching(rows, experiment=own.name),
        _scale_cells,
        by_readout=False,
    )


SCALE_SECTION = PaperSection(
    "scale",
    "Does size or architecture matter more?",
    "The paper suggests that architecture, and not size alone, sets how far a model follows a "
    "forced answer. A few models allow comparisons but no test, and two families differ in their "
    "training as well as their design. Families and sizes are read from the models' names.",
    find_parts=_scale_parts,
)
