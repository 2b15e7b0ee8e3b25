"""Assembling the report's page, and saving its figures and tables beside it."""

from collections.abc import Sequence
from typing import NamedTuple

from markupsafe import Markup

from fcdb.report.contents import ExperimentReport, Summary
from fcdb.report.exports import NO_VALUE
from fcdb.report.markup import environment, render
from fcdb.report.parts import Findings, Opening
from fcdb.report.query_views import query_views
from fcdb.report.result_sections import RESULT_SECTIONS
from fcdb.report.section_views import PRINT_DPI, Files, SectionView, section_view
from fcdb.report.sections import CAPTURE_SECTION, OWN_TABLES_SECTION
from fcdb.store.locations import Location
from fcdb.store.report_files import PAGE, experiment_label, write_report_files
from fcdb.terminal import Reporter


class Lead(NamedTuple):
    """An experiment's main figure, with the name of the section in which it is explained."""

    title: str
    svg: Markup
    caption: str
    section: str


def write_report(
    reports: Sequence[ExperimentReport], out: Location, reporter: Reporter
) -> Location:
    """Write one page on several experiments into the folder `out`, and return the page's path."""
    study_sections = dict.fromkeys(s for report in reports for s in report.study_sections)
    outline = [*study_sections, *RESULT_SECTIONS, CAPTURE_SECTION, OWN_TABLES_SECTION]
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
    findings, summaries = _findings(reports), [report.summary() for report in reports]
    files.update(findings.files)
    context = {
        "opening": _opening(reports),
        "labels": [experiment_label(report.results.folder) for report in reports],
        "summaries": summaries,
        "leads": [_main_figure(*each, sections) for each in zip(reports, summaries, strict=True)],
        "findings": findings.views,
        "meanings": findings.meanings,
        "tones": findings.tones,
        "sections": sections,
        "switch": next((report.switch for report in reports if report.switch), None),
        "has_switch": any(view.depends_on_readout for view in sections),
        "queries": queries,
        "dpi": PRINT_DPI,
        "no_value": NO_VALUE,
        # The page embeds its tables' files too, so that it can be sent without its folder.
        "downloads": {
            name: text for name, text in files.items() if name.endswith((".csv", ".tex"))
        },
    }
    files[PAGE] = environment().get_template("page.html").render(context)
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


def _main_figure(
    report: ExperimentReport, summary: Summary, views: list[SectionView]
) -> Lead | None:
    """Return the figure that stands beside an experiment's summary, or None if it has no figure.

    It is the one that the study names, or else the first that bears on the summary's sentences.
    """
    cited, named = [sentence.section for sentence in summary.found], report.main_figure()
    drawn = [
        (view.section.name, declared, figure)
        for view in views
        for declared, figures in view.figures
        for figure in figures
        if figure.experiment == summary.name
    ]
    if not drawn:
        return None
    section, declared, figure = min(
        drawn, key=lambda each: (each[1].name != named, [*cited, each[0]].index(each[0]))
    )
    svg = render(figure.chart, f"main-{figure.stem}").inline
    return Lead(figure.chart.title, svg, declared.caption, section)
