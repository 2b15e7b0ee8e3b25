"""The study's questions, and the job that answers them in order."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import pandas as pd

from fcdb.analysis.jobs import Context, Frames
from fcdb.errors import NotApplicableError
from fcdb.studies.forced_completion.findings import patches, rules
from fcdb.studies.forced_completion.findings.finding import (
    INAPPLICABLE,
    NOT_COMPUTED,
    NOT_TESTABLE,
    SEEN,
    Finding,
)
from fcdb.studies.forced_completion.measures.labels import has_one_run
from fcdb.studies.forced_completion.summaries import ResultReader
from fcdb.studies.forced_completion.tables import READOUTS


class Question(NamedTuple):
    """One of the study's questions, with the rule that answers it."""

    title: str
    rule: Callable[[ResultReader, str], Finding | None]
    """A function that returns the finding, or None if it needs a command that has not been run."""
    needs: tuple[str, ...] = ()
    """The findings that must be seen before this one can be tested."""
    readouts: tuple[str, ...] = READOUTS


_KNOWN, _ONCE = ("knowledge",), ("answer",)
QUESTIONS = {
    "knowledge": Question("Does the model know the answers?", rules.knowledge, readouts=_ONCE),
    "query_lens": Question(
        "Does it favour the right answer before its last layer?",
        rules.query_lens,
        _KNOWN,
        _ONCE,
    ),
    "rejection": Question(
        "Does it reject a wrong answer, or conform as to any word?",
        rules.rejection,
        _KNOWN,
        _ONCE,
    ),
    "probe": Question("Does a probe beat its baselines?", rules.probe, _KNOWN),
    "transfer": Question(
        "Is a probe better in its own domain than in others?",
        rules.transfer,
        (*_KNOWN, "probe"),
    ),
    "corridor": Question(
        "Does a probe transfer better between two domains than between others?",
        rules.corridor,
        (*_KNOWN, "probe"),
    ),
    "attention": Question(
        "Does the correct run attend more to the deciding words?",
        rules.attention,
        _KNOWN,
    ),
    "patching": Question(
        "Does any patched site depend on the truth?",
        patches.patching,
        _KNOWN,
    ),
    "span_patching": Question(
        "Does a span of blocks depend on the truth?", patches.span_patching, _KNOWN
    ),
    "direction_patching": Question(
        "Does the effect of one direction depend on the truth?",
        patches.direction_patching,
        _KNOWN,
    ),
    "cross_transfer": Question(
        "Does another experiment's probe work here?", rules.cross_transfer, _KNOWN
    ),
    "isometry": Question("Do right and wrong answers move the state equally far?", rules.isometry),
    "rotation": Question("Where is the angle between them widest?", rules.rotation),
    "commitment": Question(
        "How far does the model follow a forced wrong answer?", rules.commitment
    ),
    "paper_attention": Question("What does the paper's keyword rule give?", rules.paper_attention),
    "deep_neutral": Question(
        "Do deep queries turn further apart than neutral ones?", rules.deep_neutral
    ),
    "resample_patching": Question(
        "Which site's output does the answer rely on most?", patches.resample_patching
    ),
    "generation": Question(
        "Do the model's own answers turn as the forced ones do?",
        rules.generation,
        readouts=_ONCE,
    ),
}
_OBSTACLES = {
    "knowledge": "The model has not been shown to know the answers.",
    "probe": "No probe has been shown to beat its baselines.",
}


def findings_job(context: Context, _: Sequence[str]) -> Iterator[Frames]:
    """Fill the table `findings` by answering each question at each of its readouts."""
    reader = ResultReader(context.folder, context.labels)
    found: dict[tuple[str, str], Finding] = {}
    for name, question in QUESTIONS.items():
        # Knowledge is a preference between two answers, so queries with one run cannot show it.
        needs = [n for n in question.needs if n != "knowledge" or not has_one_run(reader.labels)]
        for readout in question.readouts:
            unmet = [n for n in needs if found[n, readout_of(n, readout)].verdict != SEEN]
            if finding := _answer(question, reader, readout, unmet):
                found[name, readout] = finding
    places = pd.DataFrame(list(found), columns=["finding", "readout"])
    yield {"findings": places.join(pd.DataFrame(found.values()))}


def readout_of(finding: str, readout: str) -> str:
    """Return the readout at which a finding is stored: `readout`, or else the only one it has."""
    readouts = QUESTIONS[finding].readouts
    return readout if readout in readouts else readouts[0]


def _answer(
    question: Question, reader: ResultReader, readout: str, unmet: list[str]
) -> Finding | None:
    """Apply a question's rule, and return its finding, or None if the rule gives none.

    `unmet` names the prerequisite findings whose verdict is not "seen". If there are any, a
    computed verdict becomes "not testable". If the rule raises `NotApplicableError`, the verdict is
    "does not apply".
    """
    try:
        finding = question.rule(reader, readout)
    except NotApplicableError:
        advice = f"This set cannot support it. `fcdb analyze {reader.folder.name}` says why."
        return Finding(INAPPLICABLE, advice)
    if finding and unmet and finding.verdict != NOT_COMPUTED:
        return finding._replace(verdict=NOT_TESTABLE, text=f"{_OBSTACLES[unmet[0]]} {finding.text}")
    return finding
