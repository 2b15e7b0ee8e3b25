"""The surprise study's section of the report."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import ClassVar

import pandas as pd

from fcdb.report.charts import Curves, series
from fcdb.report.contents import ExperimentReport
from fcdb.report.exports import Cells, interval
from fcdb.report.parts import Mark, Opening, ReportFigure, ReportTable, Section
from fcdb.report.results import Results
from fcdb.report.style import BLUE, GREY, VERMILLION
from fcdb.studies.forced_completion.measures.controls import MIN_DEPTH
from fcdb.studies.marking import ANSWER
from fcdb.studies.surprise.findings import FORMS, MATCHING, QUESTIONS, describe_matching
from fcdb.studies.surprise.study import CONTROL_RUNS
from fcdb.studies.surprise.tables import EFFECTS, PAIRS, WORDS

CONTRASTS = {
    "total": "False minus true, in all",
    "matched": "In matched pairs, unadjusted",
    "matched_adjusted": "In matched pairs",
    "falsehood": "In the joint fit",
    "unlikely_true": "Unlikely minus likely true words, unadjusted",
    "surprise_true": "Each nat of surprise, among true words",
    "surprise": "Each nat of surprise, in the joint fit",
}
_LINES = {"total": (GREY, "--"), "matched_adjusted": (VERMILLION, ":"), "falsehood": (BLUE, "-")}


def _by_depth(measure: str, title: str, results: Results, _: str) -> Curves:
    rows = results.rows(EFFECTS.name, measure=measure).dropna(subset=["layer", "mean"])
    lines = [
        series(CONTRASTS[name], results.matching(rows, contrast=name), *style)
        for name, style in _LINES.items()
        if name == "total" or name in rows["contrast"].values
    ]
    return Curves(title, "False minus true", lines, 0, shaded=(MIN_DEPTH, 1))


def _overall(results: Results) -> pd.DataFrame:
    rows = results.rows(EFFECTS.name)
    return rows[rows["layer"].isna() & rows["measure"].isin(FORMS)].drop(columns=["layer", "depth"])


def _cells(rows: pd.DataFrame) -> Cells:
    texts = {
        (row.contrast, row.measure): interval(row.mean, row.low, row.high, FORMS[row.measure])
        for row in rows.itertuples()
    }
    return [["", label, *(texts[name, m] for m in FORMS)] for name, label in CONTRASTS.items()]


def _summary(results: Results) -> Iterator[str]:
    for row in results.rows("findings").set_index("finding").loc[[*QUESTIONS]].itertuples():
        yield f"{QUESTIONS[row.Index]} {row.verdict.capitalize()}. {row.text}"
    yield from map(describe_matching, results.sql(MATCHING, PAIRS.name, WORDS.name).itertuples())


SECTION = Section(
    "surprise",
    "Falsehood or surprise?",
    "A false word is usually an unlikely one too. Each prompt has likely and unlikely words of "
    "both kinds, so the two can be told apart. The *asymmetry* is how much more a false word moves "
    "the state as an unrelated word does, as a difference of cosines. The *probe's score* is the "
    "log-odds that a word is false, from a probe that saw neither the word nor the prompt. "
    "*Matched pairs* are a true and a false word whose log-probabilities differ by at most 0.5. "
    "The *joint fit* has terms for falsehood, the log-probability, the prompt and the word.",
    [
        ReportFigure(
            "surprise_asymmetry",
            "The part of the asymmetry that remains at equal log-probability is not explained by "
            "surprise. The verdict averages the shaded layers. Bands are 95% intervals.",
            partial(_by_depth, "control_cos", "The asymmetry"),
        ),
        ReportFigure(
            "surprise_probe",
            "The same comparison for the score of a probe that was trained to find false words.",
            partial(_by_depth, "probe_score", "The probe's score"),
        ),
        ReportTable(
            "surprise_effects",
            "The effects of falsehood and of surprise",
            "Each measure is averaged over the later half of the layers. Unadjusted rows compare "
            "different words, so a word's frequency affects them, and no verdict uses them.",
            ["Comparison", "Asymmetry", "Probe's score"],
            _overall,
            _cells,
        ),
    ],
    summary=_summary,
    opening=Opening(
        "Does a language model respond to falsehood, or only to surprise?",
        "fcdb forced a model through true and false words of the same probability, and compared "
        "its internal states.",
    ),
    readouts={ANSWER: "at the answer"},
)


class SurpriseReport(ExperimentReport):
    """The section and the summary of the report on one experiment of the surprise study."""

    study_sections = (SECTION,)
    marks: ClassVar[Mapping[str, Mark]] = {
        **ExperimentReport.marks,
        "control": Mark(None, "answer"),
    }

    @property
    def _describes_capture(self) -> bool:
        return False

    def side_runs(self) -> Mapping[str, str | None]:
        return dict.fromkeys(["query", *CONTROL_RUNS])

    def _statistical_caveats(self) -> Iterator[str]:
        yield (
            "This is one model on one set. Ranges are 95% intervals over prompts. An effect of "
            "falsehood is one that the word and its log-probability do not explain. It could still "
            "reflect how closely the word is associated with the prompt."
        )
