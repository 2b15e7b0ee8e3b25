"""Assembling the report's page, and saving its figures and tables beside it."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape

from fcdb.report.contents import ExperimentReport
from fcdb.report.exports import NO_VALUE
from fcdb.report.parts import Findings, Opening
from fcdb.report.query_views import query_views
from fcdb.report.section_views import PRINT_DPI, Files, dark_rules, section_view
from fcdb.report.sections import CAPTURE_SECTION, OWN_TABLES_SECTION
from fcdb.report.table_layout import pieces
from fcdb.store.locations import Location
from fcdb.store.report_files import PAGE, experiment_label, write_report_files
from fcdb.terminal import Reporter


def write_report(
    reports: Sequence[ExperimentReport], out: Location, reporter: Reporter
) -> Location:
    """Write one page on several experiments into the folder `out`, and return the page's path."""
    study_sections = dict.fromkeys(s for report in reports for s in report.study_sections)
    outline = [*study_sections, CAPTURE_SECTION, OWN_TABLES_SECTION]
    files: Files = {}
    views, queries = [], []
    with reporter.progress("Report", len(outline) + len(reports)) as advance:
        for section in outline:
            having = [report.results for report in reports if section in report.sections]
            views.append(section_view(section, having, files))
            advance(1)
        for report in reports:
            queries.append(query_views(report))
            advance(1)
    sections = [view for view in views if view.is_shown]
    findings = _findings(reports)
    files.update(findings.files)
    context = {
        "opening": _opening(reports),
        "labels": [experiment_label(report.results.folder) for report in reports],
        "summaries": [report.summary() for report in reports],
        "findings": findings.views,
        "meanings": findings.meanings,
        "tones": findings.tones,
        "sections": sections,
        "switch": next((report.switch for report in reports if report.switch), None),
        "has_switch": any(view.depends_on_readout for view in sections),
        "queries": queries,
        # The page embeds its tables' files too, so that it can be sent without its folder.
        "downloads": {
            name: text for name, text in files.items() if name.endswith((".csv", ".tex"))
        },
    }
    files[PAGE] = _render_page(context)
    write_report_files(out, {n: f.encode() if isinstance(f, str) else f for n, f in files.items()})
    return out / PAGE


def _opening(reports: Sequence[ExperimentReport]) -> Opening:
    """Return the page's title and first paragraph, from each report's first section that has them.

    If the reports differ, use the first `mixed_opening` among them, or else the first report's.
    """
    first, *others = (next(s.opening for s in report.sections if s.opening) for report in reports)
    if all(opening == first for opening in others):
        return first
    return next((report.mixed_opening for report in reports if report.mixed_opening), first)


def _findings(reports: Sequence[ExperimentReport]) -> Findings:
    """Return the findings of all the studies on the page."""
    kinds = dict.fromkeys(type(report) for report in reports)
    by_study = [kind.findings([r for r in reports if type(r) is kind]) for kind in kinds]
    return Findings(
        [view for findings in by_study for view in findings.views],
        {verdict: text for findings in by_study for verdict, text in findings.meanings.items()},
        {verdict: tone for findings in by_study for verdict, tone in findings.tones.items()},
        {path: text for findings in by_study for path, text in findings.files.items()},
    )


def _with_code(text: str) -> Markup:
    """Escape text for HTML, and mark the parts between backticks as code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def _prose(text: str) -> Markup:
    """Convert fcdb's own text to HTML, with `code`, *defined terms* and [links](https://...)."""
    with_terms = re.sub(r"\*([^*]+)\*", r"<dfn>\1</dfn>", str(_with_code(text)))
    return Markup(re.sub(r"\[([^]]+)]\((https://[^)]+)\)", r'<a href="\2">\1</a>', with_terms))


def _wrappable(cell: str) -> Markup:
    """Convert a table cell to HTML that can wrap, but never inside a number or an interval."""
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
        "dark_rules": dark_rules(),
        "dpi": PRINT_DPI,
        "no_value": NO_VALUE,
    }
    return templates.get_template("page.html").render(context | constants)
