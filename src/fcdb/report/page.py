"""Assembling the report's page, and saving its figures and tables beside it."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape

from fcdb.report.contents import SECTIONS, sections_of
from fcdb.report.exports import NO_VALUE, to_csv, to_latex
from fcdb.report.parts import PAPER, PLACES, Opening, Section
from fcdb.report.query_views import query_views
from fcdb.report.rendering import PRINT_DPI, dark_rules
from fcdb.report.results import Results
from fcdb.report.section_views import Files, section_view
from fcdb.report.summary import summarise
from fcdb.report.table_layout import Body, pieces
from fcdb.report.verdicts import MEANINGS, FindingView, finding_views, findings_frame
from fcdb.store.folder import ExperimentFolder
from fcdb.store.locations import Location
from fcdb.store.report_files import PAGE, experiment_label, write_report_files
from fcdb.terminal import Reporter

READ_AT = {"answer": "start", "end": "end"}
MIXED_OPENING = Opening(
    "Experiments on language models' internal states",
    "fcdb ran a model on each set of texts below, and stored its internal states. Where there are "
    f"right and wrong answers, it compares them by a method that extends {PAPER}.",
)


def write_report(
    folders: Sequence[ExperimentFolder], out: Location, reporter: Reporter
) -> Location:
    """Write one page on these experiments into the folder `out`, and return its path."""
    of_each = [Results(folder, folders) for folder in folders]
    everything = {results: sections_of(results) for results in of_each}
    files: Files = {}
    views, queries = [], []
    with reporter.progress("Report", len(SECTIONS) + len(everything)) as advance:
        for section in SECTIONS:
            having = [results for results, own in everything.items() if section in own]
            views.append(section_view(section, having, files))
            advance(1)
        for results in everything:
            queries.append(query_views(results))
            advance(1)
    sections = [view for view in views if view.is_shown]
    findings = finding_views(of_each)
    files |= _findings_files(findings)
    verdicts = set(findings_frame(findings).get("verdict", ()))
    context = {
        "opening": _opening(list(everything.values())),
        "labels": [experiment_label(folder) for folder in folders],
        "summaries": [summarise(results) for results in everything],
        "findings": findings,
        "meanings": {verdict: text for verdict, text in MEANINGS.items() if verdict in verdicts},
        "sections": sections,
        "has_switch": any(view.depends_on_readout for view in sections),
        "queries": queries,
        # The page holds its tables' files too, so that it can be sent alone.
        "downloads": {
            name: text for name, text in files.items() if name.endswith((".csv", ".tex"))
        },
    }
    files[PAGE] = _render_page(context)
    write_report_files(out, {n: f.encode() if isinstance(f, str) else f for n, f in files.items()})
    return out / PAGE


def _opening(sections: list[list[Section]]) -> Opening:
    """Return the opening of the experiments' first section, if they have the same one."""
    openings = {next(section.opening for section in own if section.opening) for own in sections}
    return openings.pop() if len(openings) == 1 else MIXED_OPENING


def _findings_files(findings: list[FindingView]) -> Files:
    if not findings:
        return {}
    bodies = [
        Body(
            f"{view.question} Estimate: {view.claim.quantity}.",
            [
                [name, READ_AT[readout], finding.verdict, view.estimate(finding)]
                for name, by_readout in view.answers.items()
                for readout, finding in by_readout.items()
            ],
        )
        for view in findings
    ]
    header = ("Experiment", "Read at", "Verdict", "Estimate")
    note = "States are read at the answer's start or at its end. Ranges are 95% intervals."
    return {
        "tables/findings.csv": to_csv(findings_frame(findings)),
        "tables/findings.tex": to_latex("Findings", note, header, *bodies),
    }


def _with_code(text: str) -> Markup:
    """Return any text as HTML, in which `this` is code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def _prose(text: str) -> Markup:
    """Return fcdb's own text as HTML, with its *terms* and [links](https://...)."""
    with_terms = re.sub(r"\*([^*]+)\*", r"<dfn>\1</dfn>", str(_with_code(text)))
    return Markup(re.sub(r"\[([^]]+)]\((https://[^)]+)\)", r'<a href="\2">\1</a>', with_terms))


def _wrappable(cell: str) -> Markup:
    """Return a table's cell as HTML that, where it must wrap, breaks no number or interval."""
    parts = []
    for piece in pieces(cell):
        word = piece.rstrip(" ")
        kept = Markup("<span>{}</span>").format(word) if re.search("[- ]", word) else word
        parts += [kept, " " if word != piece else Markup("<wbr>")]
    return Markup().join(parts[:-1])


def _render_page(context: dict[str, Any]) -> str:
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"coded": _with_code, "prose": _prose, "wrappable": _wrappable}
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    constants = {
        "places": PLACES,
        "dark_rules": dark_rules(),
        "dpi": PRINT_DPI,
        "no_value": NO_VALUE,
    }
    return templates.get_template("page.html").render(context | constants)
