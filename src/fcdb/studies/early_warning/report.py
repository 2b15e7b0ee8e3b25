"""The early-warning study's section of the report."""

from collections.abc import Iterator

import pandas as pd

from fcdb.report.charts import Curves, Intervals, Series, series
from fcdb.report.contents import ExperimentReport
from fcdb.report.exports import Cells, interval
from fcdb.report.parts import Opening, ReportFigure, ReportTable, Section
from fcdb.report.results import Results
from fcdb.report.style import BLUE, GREEN, GREY, SKY, VERMILLION
from fcdb.studies.early_warning import tables
from fcdb.studies.early_warning.findings import QUESTIONS, sentence
from fcdb.studies.early_warning.tables import BASELINES, DETECTORS, MOMENTS, PROBE

_COLOURS = dict(zip(MOMENTS, (SKY, GREEN, BLUE), strict=True))
_SHORT_NAMES = {
    tables.QUESTION_WORDS: "Question's words",
    tables.ANSWER_WORDS: "Answer's words",
    tables.LOGPROB: "Log-probability",
    tables.ENTROPY: "Entropy",
    tables.DISAGREEMENT: "Disagreement",
    tables.ALL_BASELINES: "All baselines",
    tables.BEFORE: "Probe, before",
    tables.FIRST: "Probe, first token",
    tables.WHOLE: "Probe, whole answer",
}


def _aurocs(results: Results) -> pd.DataFrame:
    """Return the rows of `warning_aurocs`, with the experiment's own answers first."""
    rows = results.current_rows(tables.AUROCS.name)
    order = {name: number for number, name in enumerate([*DETECTORS, *MOMENTS])}
    keys = rows[["detector", "moment"]].map(order.get).assign(away=rows["tested_on"].notna())
    return rows.loc[keys.sort_values(["away", "detector", "moment"]).index]


def _own_aurocs(results: Results) -> pd.DataFrame:
    rows = _aurocs(results)
    return rows[rows["tested_on"].isna()]


def _detectors(results: Results, _: str) -> Intervals:
    rows = _own_aurocs(results)
    names = rows["detector"].mask(rows["detector"] == PROBE, rows["moment"])
    rows = rows.assign(label=names.map(_SHORT_NAMES), value=rows["auroc"], reference=0.5)
    rows = rows.dropna(subset="label")[["label", "value", "low", "high", "reference"]]
    return Intervals("Telling right from wrong", "Held-out AUROC", rows, "chance")


def _abstention(results: Results, _: str) -> Curves:
    rows = results.current_rows(tables.ABSTENTION.name).rename(columns={"accuracy": "value"})
    own = _own_aurocs(results).set_index("detector")
    best = str(own.loc[own.index.isin(BASELINES), "auroc"].idxmax())

    def line(label: str, colour: str, style: str, **equal_to: str) -> Series:
        points = results.matching(rows, **equal_to).sort_values("n")
        return Series(_SHORT_NAMES[label], points[["share_answered", "value", "n"]], colour, style)

    lines = [line(m, colour, "-", detector=PROBE, moment=m) for m, colour in _COLOURS.items()]
    lines.append(line(best, VERMILLION, "--", detector=best))
    lines.append(line(tables.ALL_BASELINES, GREY, "--", detector=tables.ALL_BASELINES))
    overall, axis = lines[0].rows["value"].iloc[-1], "Share of the questions that are answered"
    return Curves(
        "Abstaining on the lowest scores", "Accuracy", lines, overall, "share_answered", axis
    )


def _layers(results: Results, _: str) -> Curves:
    rows = results.matching(results.current_rows(tables.LAYERS.name), detector=PROBE)
    means = rows.groupby(["moment", "layer", "depth"], as_index=False)[["auroc"]].mean()
    lines = [
        series(_SHORT_NAMES[moment], means[means["moment"] == moment], colour, "-o", value="auroc")
        for moment, colour in _COLOURS.items()
    ]
    return Curves("The probe at each layer", "AUROC in the training folds", lines, 0.5)


def _table(results: Results) -> pd.DataFrame:
    keys, differences = (
        ["tested_on", "detector", "moment"],
        results.current_rows(tables.DIFFERENCES.name),
    )
    leads = differences[differences["baseline"] == tables.LOGPROB][
        [*keys, "difference", "low", "high"]
    ]
    return _aurocs(results).merge(leads, "left", keys, suffixes=("", "_difference"))


def _cells(rows: pd.DataFrame) -> Cells:
    return [
        [
            "",
            DETECTORS[row.detector].capitalize()
            + (f", {MOMENTS[row.moment]}" if pd.notna(row.moment) else ""),
            "these" if pd.isna(row.tested_on) else row.tested_on,
            interval(row.auroc, row.low, row.high, ".3f"),
            interval(row.difference, row.low_difference, row.high_difference, "+.3f"),
        ]
        for row in rows.itertuples()
    ]


def _summary(results: Results) -> Iterator[str]:
    rows = results.current_rows(tables.FINDINGS.name).sort_values("ordinal")
    for finding, of_question in rows.groupby("finding", sort=False):
        yield " ".join([QUESTIONS[str(finding)], *map(sentence, of_question.itertuples())])


SECTION = Section(
    "early-warning",
    "Do the states warn of a wrong answer?",
    "A *probe* is a linear classifier of the model's states. It is trained to tell right greedy "
    "answers from wrong ones at three moments: at the prompt's last token, at the answer's first "
    "token, and from the mean over the answer. The *baselines* need no states. The *AUROC* is the "
    "probability that a right answer outscores a wrong one, on questions that the detector was not "
    "trained on. Refusals are left out.",
    [
        ReportFigure(
            "warning_aurocs",
            "Every detector scores the same answers. Bars are 95% intervals over questions.",
            _detectors,
        ),
        ReportFigure(
            "warning_abstention",
            "The accuracy of the answers that are kept, if the model abstains on the lowest "
            "scores. The dotted line is the accuracy without abstaining.",
            _abstention,
        ),
        ReportFigure(
            "warning_layers",
            "Each fold's layer is chosen from its training questions alone. These are the scores "
            "that it is chosen by, averaged over the folds.",
            _layers,
        ),
        ReportTable(
            "warning_aurocs",
            "Every detector",
            "On another set's questions, the probe is the one that was fitted to all of these.",
            ["Detector", "Questions", "AUROC", "Minus log-probability's"],
            _table,
            _cells,
        ),
    ],
    summary=_summary,
    opening=Opening(
        "Can a language model's states warn of its wrong answers?",
        "fcdb let a model answer open questions, and compared probes of its internal states with "
        "detectors that need no states.",
    ),
)


class EarlyWarningReport(ExperimentReport):
    """The sections and the summary of the report on answers that the study has analysed."""

    study_sections = (SECTION,)

    def _statistical_caveats(self) -> Iterator[str]:
        yield (
            "This is one model on one set. Ranges are 95% intervals over questions. The verdicts "
            "are stricter, since they allow for the three moments and for cross-validation. Grades "
            "by matching words miss right answers that are worded differently."
        )
