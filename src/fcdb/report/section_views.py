"""Rendering a section's figures and tables, for the page and as files."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pandas as pd
from markupsafe import Markup

from fcdb.report.charts import Chart
from fcdb.report.exports import to_csv, to_latex
from fcdb.report.markup import render
from fcdb.report.parts import ReportFigure, ReportTable, Section, SectionPart
from fcdb.report.results import MissingResultError, NotComputedError, Results
from fcdb.report.table_layout import Body, Panel, panels

PRINT_DPI = 300
FIGURE_DIGITS = 6
# A printed line has 510 points on A4, but a browser's font can be a third wider than LaTeX's.
PRINTED_LINE = 385
Files = dict[str, str | bytes]


class FigureView(NamedTuple):
    """One figure's inline SVG, chart, experiment and file path, for the page's template."""

    experiment: str
    readout: str | None
    """The readout under which the figure is shown, or None to show it under every readout."""
    stem: str
    """The path of the figure's files, without a suffix."""
    chart: Chart
    svg: Markup


class TableView(NamedTuple):
    """One table's formatted cells, title and readout, for the page's template.

    `whole` is the table as it is shown on screen. `readout` is None to show it under every readout.
    """

    table: ReportTable
    title: str
    readout: str | None
    whole: Panel
    printed: list[Panel]
    """The panels into which the table is split for printing."""
    latex: str
    """The path of the table's LaTeX file."""


@dataclass
class SectionView:
    """A section with its rendered figures and tables, as the page's template shows it."""

    section: Section
    figures: list[tuple[ReportFigure, list[FigureView]]] = field(default_factory=list)
    """Each figure's declaration, with its drawings for every experiment and readout."""
    tables: list[TableView] = field(default_factory=list)
    commands: dict[str, str] = field(default_factory=dict)
    """For each experiment that lacks a result, a message that says which command to run."""

    @property
    def is_shown(self) -> bool:
        return bool(self.figures or self.tables or self.commands)

    @property
    def depends_on_readout(self) -> bool:
        figures = (figure for _, drawn in self.figures for figure in drawn)
        return any(f.readout for f in figures) or any(table.readout for table in self.tables)

    def note(self, results: Results, missing: MissingResultError) -> None:
        """Store in `commands` the message of a `NotComputedError`, which says what to run.

        Only an experiment's first message is kept. Any other `MissingResultError` is ignored.
        """
        if isinstance(missing, NotComputedError):
            self.commands.setdefault(results.name, str(missing))


def section_view(section: Section, experiments: Sequence[Results], files: Files) -> SectionView:
    """Render a section's figures and tables from the results of several `experiments`.

    The files to save are added to `files`, which maps paths to contents.
    """
    view = SectionView(section)
    owners: dict[tuple[type, str], list[tuple[Results, SectionPart]]] = {}
    for results in experiments:
        try:
            parts = [*section.find_parts(results), *section.parts]
        except MissingResultError as missing:
            view.note(results, missing)
            continue
        for part in parts:
            owners.setdefault((type(part), part.name), []).append((results, part))
    for having in owners.values():
        first = having[0][1]
        if isinstance(first, ReportTable):
            view.tables += _tables(view, first, having, files)
            continue
        drawn = [
            figure
            for results, part in having[: 1 if first.is_joint else None]
            if isinstance(part, ReportFigure)
            for figure in _figures(view, part, results, files)
        ]
        if drawn:
            view.figures.append((first, drawn))
    return view


def _figures(
    view: SectionView, figure: ReportFigure, results: Results, files: Files
) -> list[FigureView]:
    """Render a figure for one experiment: once for each readout, or once if they are equal.

    Its SVG, PNG and CSV are added to `files`, and any missing result is noted in `view`.
    """
    charts, readouts = {}, view.section.readouts_of(figure)
    for readout in readouts:
        try:
            charts[readout] = figure.chart(results, readout)
        except MissingResultError as missing:
            view.note(results, missing)
    owner = "" if figure.is_joint else results.name
    stem = "figures/" + "-".join(filter(None, (owner, figure.name)))
    stems = {r: f"{stem}-{r}" if len(readouts) > 1 else stem for r in charts}
    numbers = {readout: to_csv(c.numbers(), FIGURE_DIGITS) for readout, c in charts.items()}
    # Answers of one token start and end at the same place, and so need one drawing.
    if len(charts) == len(readouts) and len(set(numbers.values())) == 1:
        first = readouts[0]
        svg = save_figure(charts[first], list(stems.values()), files)
        return [FigureView(owner, None, stems[first], charts[first], svg)]
    views = []
    for readout, chart in charts.items():
        placed = chart.at(view.section.readouts[readout])
        svg = save_figure(placed, [stems[readout]], files)
        views.append(FigureView(owner, readout, stems[readout], placed, svg))
    return views


def save_figure(chart: Chart, stems: Sequence[str], files: Files) -> Markup:
    """Add a chart's SVG, PNG and CSV to `files` under each stem, and return its inline SVG.

    A stem is a path without its suffix. `files` maps paths to contents, and nothing is written to
    disk here.
    """
    drawing, numbers = render(chart, stems[0], PRINT_DPI), to_csv(chart.numbers(), FIGURE_DIGITS)
    for stem in stems:
        files |= {f"{stem}.svg": drawing.svg, f"{stem}.png": drawing.png, f"{stem}.csv": numbers}
    return drawing.inline


def _tables(
    view: SectionView, table: ReportTable, having: list[tuple[Results, Any]], files: Files
) -> list[TableView]:
    """Format a table for several experiments: once for each readout, or once if they are equal.

    `having` has the results of each experiment that has the table, with its own declaration of it.
    The CSV and LaTeX are added to `files`, and any missing result is noted in `view`.
    """
    readouts = view.section.readouts_of(table)
    frames, rows = [], {readout: list[Body]() for readout in readouts}
    for results, own in having:
        try:
            frames.append(own.read(results))
        except MissingResultError as missing:
            view.note(results, missing)
            continue
        for readout in readouts:
            numbers = frames[-1]
            if len(readouts) > 1:
                numbers = numbers[(numbers["readout"] == readout).fillna(False)]
                if numbers.empty:
                    continue
            if cells := table.cells(numbers):
                rows[readout].append(Body(results.name, cells))
    if not any(rows.values()):
        return []
    files[f"tables/{table.name}.csv"] = to_csv(pd.concat(frames))
    header, published = ["Experiment", *table.columns], table.published_rows()
    if published:
        papers = pd.DataFrame(published, columns=["Model", *table.columns])
        files[f"tables/{table.name}-paper.csv"] = to_csv(papers)
    papers_bodies = [Body(view.section.published_heading, published)] if published else []
    is_same = all(cells == rows[readouts[0]] for cells in rows.values())
    views = []
    for readout, bodies in list(rows.items())[: 1 if is_same else None]:
        if bodies:
            latex = f"tables/{table.name}{'' if is_same else f'-{readout}'}.tex"
            title = table.title if is_same else f"{table.title}, {view.section.readouts[readout]}"
            files[latex] = _latex(title, table, bodies, papers_bodies)
            # If it has rows at one readout only, it shows under both, with its title saying which.
            shown_at = readout if all(rows.values()) and not is_same else None
            shown = [_named_rows(bodies), *papers_bodies]
            printed = panels(header, shown, PRINTED_LINE)
            views.append(
                TableView(table, title, shown_at, Panel(header, shown, []), printed, latex)
            )
    return views


def _named_rows(bodies: list[Body]) -> Body:
    """Join the experiments' rows into one group, with the experiment's name in each first cell.

    Each of `bodies` is one experiment's name and table rows.
    """
    rows = [[f"{name} {first}".strip(), *rest] for name, own in bodies for first, *rest in own]
    return Body("", rows)


def _latex(title: str, table: ReportTable, bodies: list[Body], published: list[Body]) -> str:
    """Return a table as LaTeX. An experiment with several rows gets its name as a heading.

    `bodies` has each experiment's rows, and `published` has any rows quoted from a paper.
    """
    header = ["Experiment", *table.columns]
    if all(len(body.rows) == 1 for body in bodies):
        return to_latex(title, table.note, header, _named_rows(bodies), *published)
    start = 0 if published or any(row[0] for body in bodies for row in body.rows) else 1
    bodies = [
        Body(name, [[first[1:-1], *rest][start:] for first, *rest in rows]) for name, rows in bodies
    ]
    return to_latex(title, table.note, ["", *table.columns][start:], *bodies, *published)
