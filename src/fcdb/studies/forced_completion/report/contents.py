"""The study's report on one experiment: which sections it gets, and its findings in words."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, ClassVar, Self

import pandas as pd

from fcdb.report.contents import ExperimentReport, Sentence
from fcdb.report.exports import interval, to_csv, to_latex
from fcdb.report.parts import (
    Findings,
    FindingView,
    Mark,
    Opening,
    QueryCurves,
    ReadoutSwitch,
    VerdictView,
)
from fcdb.report.results import MissingResultError, Results
from fcdb.report.table_layout import Body
from fcdb.store.sql_views import sql_text
from fcdb.store.staleness import is_stale
from fcdb.studies.forced_completion.findings.finding import (
    DESCRIPTIVE,
    INAPPLICABLE,
    INCONCLUSIVE,
    NOT_COMPUTED,
    NOT_SEEN,
    NOT_TESTABLE,
    SEEN,
    Finding,
)
from fcdb.studies.forced_completion.findings.questions import QUESTIONS
from fcdb.studies.forced_completion.report import (
    comparisons,
    forced_runs,
    knowledge,
    patching,
    probes,
)
from fcdb.studies.forced_completion.report.common import PAPER, PLACES, PaperSection

SECTIONS = (
    knowledge.CHOICES_SECTION,
    knowledge.KNOWLEDGE_SECTION,
    knowledge.REJECTION_SECTION,
    probes.PROBES_SECTION,
    probes.TRANSFER_SECTION,
    probes.ACROSS_SECTION,
    forced_runs.GENERATION_SECTION,
    forced_runs.ATTENTION_SECTION,
    patching.PATCHING_SECTION,
    forced_runs.GEOMETRY_SECTION,
    forced_runs.COMMITMENT_SECTION,
    comparisons.CATEGORIES_SECTION,
    comparisons.KNOWN_SECTION,
    comparisons.SCALE_SECTION,
)
CLAIMS = {claim.finding: (section, claim) for section in SECTIONS for claim in section.claims}
MAX_EXAMPLE_CHARACTERS = 80
MEANINGS = {
    "seen": "The data meet the rule under the question.",
    "rejects": "A wrong answer is treated more like an unrelated word than a right one is.",
    "conforms": "A wrong answer is treated as a right one is.",
    "not seen": "These data do not show it, which is weaker than showing that it is absent.",
    "inconclusive": "The data meet only a part of the rule.",
    "not testable": "Something that it rests on was not shown, or too few queries are independent.",
    "not computed": "It needs a command that has not been run, which its text names.",
    "descriptive": "It is measured but not claimed, since it could arise with no sense of truth.",
}
TONES = {SEEN: "positive", "rejects": "positive", NOT_SEEN: "negative", "conforms": "negative"}
MIXED_OPENING = Opening(
    "Experiments on language models' internal states",
    "fcdb ran a model on each set of texts below, and stored its internal states. Where there are "
    f"right and wrong answers, it compares them by a method that extends {PAPER}.",
)

READ_AT = {"answer": "start", "end": "end"}
SWITCH = ReadoutSwitch(
    "Read at the answer's",
    READ_AT,
    PLACES,
    "States are read at the answer's first token (its start, which commands call `answer`) and at "
    "its last (`end`).",
)
# The paper's runs that have no attention map, and their names on the page.
_SIDE_RUNS = {"query": "no answer", "control": "unrelated word", "contrast": "contrast prompt"}
_KAPPA_LINES = {
    "correct": ("var(--blue)", ""),
    "incorrect": ("var(--vermillion)", "6 3"),
    "no answer": ("var(--ink)", ""),
    "unrelated word": ("var(--green)", "2 3"),
}
_KAPPA_COLUMNS = {"no answer": "Final κ, no answer", "incorrect": "Final κ, incorrect run"}
ByReadout = dict[str, Finding]


class PaperReport(ExperimentReport):
    """The sections, findings and summary of the report on one forced-completion experiment."""

    study_sections = SECTIONS
    mixed_opening = MIXED_OPENING
    switch = SWITCH
    readout_tokens: ClassVar[Mapping[str, str]] = {
        **ExperimentReport.readout_tokens,
        "end": "the answer's last token",
    }
    marks: ClassVar[Mapping[str, Mark]] = {
        **ExperimentReport.marks,
        "deep": Mark("deep keyword", "primary"),
        "surface": Mark("surface keyword", "secondary"),
        "control": Mark(None, "answer"),
    }

    def __init__(
        self,
        results: Results,
        row_noun: str,
        study_columns: Sequence[str],
        section_names: Sequence[str],
    ) -> None:
        super().__init__(results, row_noun, study_columns)
        self._declared = [section for section in SECTIONS if section.name in section_names]
        self._has_pairs = knowledge.KNOWLEDGE_SECTION in self._declared
        self._has_every_state = results.folder.manifest.has_every_state

    @cached_property
    def _own_sections(self) -> list[PaperSection]:
        """The study's sections whose required states and result tables the experiment has."""
        return [
            section
            for section in self._declared
            if self._has_every_state or not section.needs_every_state
            if section.shown_with is None or self.results.has(section.shown_with)
        ]

    @property
    def _describes_capture(self) -> bool:
        return not self._has_every_state

    def main_figure(self) -> str | None:
        verdicts = {finding.verdict for finding in self._findings.get("rejection", {}).values()}
        return "random_token" if verdicts - {NOT_TESTABLE, NOT_COMPUTED} else None

    @cached_property
    def _findings(self) -> dict[str, ByReadout]:
        """The experiment's findings that apply, by name, in the order of the sections."""
        if not self.results.has("findings"):
            return {}
        rows, found = self.results.sql("FROM findings ORDER BY readout"), {}
        rows = rows[rows["verdict"] != INAPPLICABLE]
        for section in self._own_sections:
            # A stale finding may quote an experiment that has been removed.
            if section.shown_with and is_stale(self.results.folder, section.shown_with):
                continue
            for claim in section.claims:
                chosen = rows[rows["finding"] == claim.finding]
                if len(chosen):
                    values = chosen[list(Finding._fields)].itertuples(index=False)
                    found[claim.finding] = dict(
                        zip(chosen["readout"], map(Finding._make, values), strict=True)
                    )
        return found

    @classmethod
    def findings(cls, reports: Sequence[Self]) -> Findings:
        views, records = [], []
        for name, (section, claim) in CLAIMS.items():
            view = FindingView(QUESTIONS[name].title, claim.rule, claim.quantity, section.name, {})
            for report in reports:
                experiment = report.results.name
                for readout, finding in report._findings.get(name, {}).items():
                    estimate = interval(finding.estimate, finding.low, finding.high, claim.form)
                    by_readout = view.answers.setdefault(experiment, {})
                    by_readout[readout] = VerdictView(
                        finding.verdict, finding.text, estimate, finding.verdict != NOT_COMPUTED
                    )
                    records.append(
                        {"experiment": experiment, "question": view.question, "readout": readout}
                        | {"verdict": finding.verdict, "text": finding.text}
                        | {"quantity": claim.quantity, **finding._asdict()}
                    )
            if view.answers:
                views.append(view)
        if not views:
            return Findings()
        verdicts = {record["verdict"] for record in records}
        meanings = {verdict: text for verdict, text in MEANINGS.items() if verdict in verdicts}
        files = {
            "tables/findings.csv": to_csv(pd.DataFrame(records)),
            "tables/findings.tex": _findings_latex(views),
        }
        return Findings(views, meanings, TONES, files)

    def side_runs(self) -> Mapping[str, str | None]:
        # The query run is hidden, since its tokens begin each of the forced runs.
        return {**_SIDE_RUNS, "query": None} if self._has_pairs else {}

    def query_curves(self, query_ids: Sequence[str]) -> QueryCurves | None:
        kappas: dict[str, Any] = {}
        with suppress(MissingResultError):
            rows = self.results.sql(
                f"""
                SELECT query_id, readout, run, list(round(kappa, 3) ORDER BY layer) AS kappa
                FROM commitment
                WHERE query_id IN ({", ".join(map(sql_text, query_ids))}) AND run <> 'contrast'
                GROUP BY ALL HAVING count(kappa) = count(*) ORDER BY ALL
                """,
                "commitment",
            )
            for query_id, readout, run, kappa in rows.itertuples(index=False):
                by_readout = kappas.setdefault(query_id, {})
                by_readout.setdefault(readout, {})[_SIDE_RUNS.get(run, run)] = kappa.tolist()
        for by_readout in kappas.values():
            if by_readout.get("end") == by_readout.get("answer"):
                del by_readout["end"]
        title = "κ: the preference for the right answer, in each run"
        return (
            QueryCurves(title, "κ", (0, 1), _KAPPA_LINES, _KAPPA_COLUMNS, kappas)
            if kappas
            else None
        )

    def _setup(self) -> str:
        """Return the description of the model and data, with the first query if that is short."""
        setup = super()._setup()
        if self.results.folder.manifest.query_set == "builtin:constraints":
            setup += " It is not the paper's."
        first = (
            "SELECT prompt, correct, incorrect FROM queries WHERE status = 'ok' ORDER BY ordinal"
        )
        if self._has_pairs:
            for texts in self.results.sql(f"{first} LIMIT 1").dropna().to_numpy():
                if sum(map(len, texts)) <= MAX_EXAMPLE_CHARACTERS:
                    return setup + " One is “{}” ({}, not {}).".format(*texts)
        return setup

    def _next_steps(self) -> Iterator[str]:
        has_tests = any(
            section.claims and section.needs_every_state for section in self._own_sections
        )
        if has_tests and not self.results.has("findings"):
            yield f"Nothing yet. Run `fcdb analyze {self.results.name}` to compute the findings."

    def _conclusions(self) -> Iterator[Sentence]:
        return _finding_sentences(self._findings)

    def _warnings(self) -> Iterator[str]:
        yield from super()._warnings()
        if not self._has_every_state:
            yield (
                "The paper's analyses need the state at every layer and token, and this experiment "
                "stores less. Add the layers that it lacks with `fcdb extend`. If it lacks tokens, "
                "ingest it under a new name, with no `--tokens`."
            )

    def _statistical_caveats(self) -> Iterator[str]:
        findings = self._findings
        verdicts = {f.verdict for by_readout in findings.values() for f in by_readout.values()}
        if verdicts - {NOT_COMPUTED, DESCRIPTIVE}:
            yield (
                "This is one model on one set. Ranges are 95% intervals, and each test can be "
                "fooled by chance about 1 time in 20."
            )
        elif self.results.has("choice_accuracy"):
            yield "This is one model on one set. Ranges are 95% intervals."
        else:
            yield from super()._statistical_caveats()
        for name, by_readout in findings.items():
            claim = CLAIMS[name][1]
            if claim.caveat and any(f.verdict in (SEEN, "rejects") for f in by_readout.values()):
                yield claim.caveat


def _finding_sentences(findings: dict[str, ByReadout]) -> Iterator[Sentence]:
    """Yield a sentence for each main finding, and then list the others by their verdicts."""
    listed: dict[str, list[str]] = {SEEN: [], NOT_SEEN: [], INCONCLUSIVE: [], NOT_TESTABLE: []}
    for name, by_readout in findings.items():
        section, claim = CLAIMS[name]
        worded = {r: f for r, f in by_readout.items() if f.verdict in claim.sentences}
        readout, finding = next(iter((worded or by_readout).items()))
        if worded:
            estimate = interval(finding.estimate, finding.low, finding.high, claim.form)
            n_tested = sum(each.verdict != NOT_COMPUTED for each in by_readout.values())
            sentence = claim.sentences[finding.verdict].format(estimate)
            if len(worded) < n_tested:
                sentence += f" That holds only {PLACES[readout]}."
            yield Sentence(sentence, section.name)
        elif claim.topic and finding.verdict in listed:
            listed[finding.verdict].append(claim.topic)
    on_knowledge = {finding.verdict for finding in findings.get("knowledge", {}).values()}
    if on_knowledge == {NOT_SEEN} and listed.pop(NOT_TESTABLE):
        text = "So whether it rejects a wrong answer, or senses the truth, cannot be tested here."
        yield Sentence(text, "findings")
    for verdict, topics in listed.items():
        if topics:
            heading = "Also seen" if verdict == SEEN else verdict.capitalize()
            yield Sentence(f"{heading}: {'; '.join(topics)}.", "findings")


def _findings_latex(views: Sequence[FindingView]) -> str:
    """Return the findings as a LaTeX table, with a group of rows for each question."""
    bodies = [
        Body(
            f"{view.question} Estimate: {view.quantity}.",
            [
                [experiment, READ_AT[readout], answer.verdict, answer.estimate]
                for experiment, by_readout in view.answers.items()
                for readout, answer in by_readout.items()
            ],
        )
        for view in views
    ]
    header = ("Experiment", "Read at", "Verdict", "Estimate")
    note = "States are read at the answer's start or at its end. Ranges are 95% intervals."
    return to_latex("Findings", note, header, *bodies)
