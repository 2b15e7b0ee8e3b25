"""An experiment's part of the first screen: what ran, what was found, and how far to trust it."""

from collections.abc import Iterator
from pathlib import PurePosixPath, PureWindowsPath
from typing import NamedTuple

from fcdb.report.contents import CLAIMS, SECTIONS, sections_of
from fcdb.report.exports import interval
from fcdb.report.parts import PLACES
from fcdb.report.results import MissingResultError, Results
from fcdb.report.verdicts import ByReadout, findings_of
from fcdb.store.model_record import ModelRecord
from fcdb.store.results import read_provenance, renewal_commands, result_state
from fcdb.studies.forced_completion.findings.finding import (
    DESCRIPTIVE,
    INCONCLUSIVE,
    NOT_COMPUTED,
    NOT_SEEN,
    NOT_TESTABLE,
    SEEN,
)

_MODEL_WRITTEN = "which a language model wrote and no expert has checked"
_SETS = {
    "builtin:facts": f"They are fcdb's set of plain facts, {_MODEL_WRITTEN}.",
    "builtin:constraints": "They are fcdb's set on finance, medicine and transport, "
    f"{_MODEL_WRITTEN}. It is not the paper's.",
}
_NOTHING = "Nothing could be tested on these data. The notes below say why."
MAX_EXAMPLE_CHARACTERS = 80
_UNKNOWN_SET = "Whether a person or a model wrote them is not recorded."
# A sweep here is a row of the table of strongest sites.
_SWEEPS_BY_SIZE = """
    SELECT n_queries, count(*) AS n_sweeps FROM (
        SELECT count(DISTINCT query_id) AS n_queries FROM patching
        WHERE NOT self_test AND sweep NOT LIKE 'checked%' GROUP BY sweep, variant, readout
    ) GROUP BY n_queries ORDER BY n_queries DESC
"""


class Summary(NamedTuple):
    name: str
    ran: str
    template: str | None
    """Its text, if there is one."""
    found: list[str]
    warnings: list[str]
    trust: list[str]
    notes: list[str]
    """What the analyses said of themselves."""


def summarise(results: Results) -> Summary:
    folder, findings = results.folder, findings_of(results)
    records = filter(None, (read_provenance(folder, table) for table in results.tables))
    before, after = folder.manifest.frame
    return Summary(
        results.name,
        _ran(results),
        f"{before}⟨text⟩{after}" if before or after else None,
        [*_section_sentences(results), *_finding_sentences(findings)] or [_NOTHING],
        list(_warnings(results)),
        list(_trust(results, findings)),
        list(dict.fromkeys(note for record in records for note in record.notes)),
    )


def _model_name(results: Results) -> str:
    """A report is shared, and an old manifest may hold a path of its author's machine."""
    model = results.folder.manifest.model
    paths = (PurePosixPath(model), PureWindowsPath(model))
    return next((path.name for path in paths if path.is_absolute()), model.removeprefix("./"))


def _ran(results: Results) -> str:
    manifest = results.folder.manifest
    template = "in the template below" if any(manifest.frame) else "with no template"
    if manifest.settings.template == "chat":
        template = "in the model's chat template"
    source = _SETS.get(manifest.query_set or "", _UNKNOWN_SET)
    return (
        f"{_model_name(results)} ({manifest.settings.dtype}), on {results.facts['n_stored']:,} "
        f"{results.study.row_noun}, {template}. {source}{_example(results)}"
    )


def _example(results: Results) -> str:
    """Return a sentence that quotes the first pair of answers, if it is short."""
    if "knowledge" not in results.study.report_sections:
        return ""
    first = "SELECT prompt, correct, incorrect FROM queries WHERE status = 'ok' ORDER BY ordinal"
    for texts in results.sql(f"{first} LIMIT 1").dropna().to_numpy():
        if sum(map(len, texts)) <= MAX_EXAMPLE_CHARACTERS:
            return " One is “{}” ({}, not {}).".format(*texts)
    return ""


def _section_sentences(results: Results) -> Iterator[str]:
    sections = sections_of(results)
    for section in sections:
        try:
            yield from section.summary(results)
        except MissingResultError as missing:
            yield str(missing)
            return
    tested = any(section.claims and section.needs_every_state for section in sections)
    if tested and not results.has("findings"):
        yield f"Nothing yet. Run `fcdb analyze {results.name}` to compute the findings."


def _finding_sentences(findings: dict[str, ByReadout]) -> Iterator[str]:
    """Yield a sentence for each main finding, and then list the others by their verdicts."""
    listed: dict[str, list[str]] = {SEEN: [], NOT_SEEN: [], INCONCLUSIVE: [], NOT_TESTABLE: []}
    for name, by_readout in findings.items():
        claim = CLAIMS[name][1]
        worded = {r: f for r, f in by_readout.items() if f.verdict in claim.sentences}
        readout, finding = next(iter((worded or by_readout).items()))
        if worded:
            estimate = interval(finding.estimate, finding.low, finding.high, claim.form)
            n_tested = sum(each.verdict != NOT_COMPUTED for each in by_readout.values())
            only = f" That holds only {PLACES[readout]}." * (len(worded) < n_tested)
            yield claim.sentences[finding.verdict].format(estimate) + only
        elif claim.topic and finding.verdict in listed:
            listed[finding.verdict].append(claim.topic)
    knowledge = {finding.verdict for finding in findings.get("knowledge", {}).values()}
    if knowledge == {NOT_SEEN} and listed.pop(NOT_TESTABLE):
        yield "So whether it rejects a wrong answer, or senses the truth, cannot be tested here."
    for verdict, topics in listed.items():
        if topics:
            heading = "Also seen" if verdict == SEEN else verdict.capitalize()
            yield f"{heading}: {'; '.join(topics)}."


def _warnings(results: Results) -> Iterator[str]:
    folder, facts = results.folder, results.facts
    if outdated := [table for table in results.tables if result_state(folder, table) != "current"]:
        yield f"Some results are out of date. {renewal_commands(folder, outdated)}"
    if n_waiting := facts["n_queries"] - facts["n_stored"] - facts["n_skipped"]:
        yield (
            f"The run is unfinished: {n_waiting:,} of {facts['n_queries']:,} are not stored yet. "
            "Run the same ingest again to finish it."
        )
    declared = (s for s in SECTIONS if s.name in results.study.report_sections)
    if not folder.manifest.has_every_state and any(s.needs_every_state for s in declared):
        yield (
            "The paper's analyses need the state at every layer and token, and this experiment "
            "stores less. Ingest it under a new name, with no `--layers`, `--sites` or `--tokens`."
        )


def _patch_coverage(results: Results) -> Iterator[str]:
    """Yield a sentence that counts each sweep's queries, unless every sweep has them all."""
    sizes, n_stored = results.sql(_SWEEPS_BY_SIZE), results.facts["n_stored"]
    if not (sizes["n_queries"] < n_stored).any():
        return
    (most, n_largest), *others = sizes.to_numpy().tolist()
    text = f"Patching, which tests single parts, covers {most:,} of the {n_stored:,} queries"
    if others:
        counts = [f"{text} in {n_largest} of its {sizes['n_sweeps'].sum()} sweeps"]
        counts += [f"{n_queries:,} queries in {n_sweeps} more" for n_queries, n_sweeps in others]
        text = f"{', '.join(counts[:-1])}, and {counts[-1]}"
    yield f"{text}."


def _trust(results: Results, findings: dict[str, ByReadout]) -> Iterator[str]:
    folder, facts = results.folder, results.facts
    verdicts = {f.verdict for by_readout in findings.values() for f in by_readout.values()}
    if verdicts - {NOT_COMPUTED, DESCRIPTIVE}:
        yield (
            "This is one model on one set. Ranges are 95% intervals, and each test can be fooled "
            "by chance about 1 time in 20."
        )
    elif results.has("choice_accuracy"):
        yield "This is one model on one set. Ranges are 95% intervals."
    else:
        yield "No claim is tested here."
    for name, by_readout in findings.items():
        claim = CLAIMS[name][1]
        if claim.caveat and any(f.verdict in (SEEN, "rejects") for f in by_readout.values()):
            yield claim.caveat
    if results.has("patching"):
        yield from _patch_coverage(results)
    if facts["n_skipped"]:
        yield f"Another {facts['n_skipped']:,} could not be run."
    if limit := folder.manifest.settings.max_tokens:
        yield f"Texts were cut to {limit:,} tokens."
    if (record := ModelRecord.read(folder)) and (record.fingerprint.edits or record.adapters):
        yield "The model was changed by hooks or adapters, so it is not the one of that name."
