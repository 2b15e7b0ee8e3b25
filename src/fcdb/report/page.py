"""Assembling the report's page, and saving its figures and tables beside it."""

import csv
import io
import warnings
from base64 import b64encode
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import matplotlib
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fcdb.report.paper_tables import TABLES, PaperTable
from fcdb.report.plots import Plots
from fcdb.report.query_views import query_views
from fcdb.report.results import MissingResultError, Results
from fcdb.report.style import FIGURE_SIZE
from fcdb.result_states import stated_coverage
from fcdb.store.folder import ExperimentFolder
from fcdb.store.report_files import PAGE, write_report_files
from fcdb.store.results import is_stale, read_provenance, result_tables
from fcdb.studies.forced_completion.findings.finding import NOT_COMPUTED, Finding
from fcdb.studies.forced_completion.findings.questions import QUESTIONS, readout_of
from fcdb.studies.forced_completion.tables import READOUTS
from fcdb.terminal import Reporter, spreadsheet_safe

# The figures of each section. `controls` is read at `answer` alone.
SECTIONS = {
    "commitment": ("commitment",),
    "geometry": ("geometry", "displacements"),
    "controls": ("random_token", "surprise", "query_lens"),
    "probes": ("probes",),
    "transfer": ("transfer", "transfer_matrix"),
    "attention": ("attention",),
    "patching": (),
    "across": ("cross_transfer",),
}
Draw = Callable[[Axes], Axes]


def write_report(folders: Sequence[ExperimentFolder], out: Path, reporter: Reporter) -> Path:
    everything = [Results(folder) for folder in folders]
    has_across = any(results.has("cross_transfer") for results in everything)
    sections = [name for name in SECTIONS if name != "across" or has_across]
    files: dict[str, bytes] = {}
    figures: dict[str, Any] = {section: [] for section in sections}
    with reporter.progress("Report", len(everything) * len(sections)) as advance:
        for results in everything:
            for section in sections:
                figures[section].append(list(_figures(results, section, files)))
                advance(1)
    context = {
        "experiments": [_describe(results) for results in everything],
        "readouts": READOUTS,
        "findings": [
            (
                question,
                [{r: _finding(results, name, r) for r in READOUTS} for results in everything],
            )
            for name, question in QUESTIONS.items()
            if question.section in sections
        ],
        "figures": figures,
        "tables": {table.section: _table(table, everything, files) for table in TABLES},
        "queries": [query_views(folder) for folder in folders],
    }
    loader = FileSystemLoader(Path(__file__).parent / "templates")
    templates = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    files[PAGE] = templates.get_template("page.html").render(context).encode()
    write_report_files(out, files)
    return out / PAGE


def _finding(results: Results, name: str, readout: str) -> Finding:
    try:
        if name == "cross_transfer" and not results.has(name):
            return Finding(
                NOT_COMPUTED, f"Run `fcdb transfer OTHER {results.name}` to fill this in."
            )
        row = results.rows("findings", finding=name, readout=readout_of(name, readout)).iloc[0]
    except MissingResultError as missing:
        return Finding(missing.status, str(missing))
    return Finding(row["verdict"], row["text"])


def _describe(results: Results) -> dict[str, Any]:
    folder = results.folder
    tables = result_tables(folder)
    records = filter(None, (read_provenance(folder, table) for table in tables))
    notes = [note for record in records for note in record.notes]
    stale = any(is_stale(folder, table) for table in tables)
    facts: dict[str, Any] = results.sql("FROM experiments").to_dict("records")[0]
    patched = stated_coverage(folder, "patching") if "patching" in tables else None
    # A report is shared, and a stored manifest may hold a path of its author's machine.
    model = Path(facts["model"]).name if Path(facts["model"]).is_absolute() else facts["model"]
    return facts | {"model": model, "notes": notes, "stale": stale, "patched": patched}


def _drawings(results: Results, section: str) -> Iterator[tuple[str, str | None, Draw]]:
    """Each figure's name, its readout if it has one, and how to draw it."""
    plots = Plots(results)
    for name in SECTIONS[section]:
        if section == "controls":
            yield name, None, getattr(plots, name)
        else:
            yield from ((name, r, partial(getattr(plots, name), readout=r)) for r in READOUTS)
    if section == "patching":
        rows = results.rows("patch_curves")
        rows = rows.assign(
            heads=rows["head"].notna(), reverse=rows["reverse"] & rows["head"].notna()
        )
        maps = rows[["sweep", "readout", "reverse", "heads"]].drop_duplicates()
        for choice in maps.to_dict("records"):
            kind = (
                "_heads" * (choice["heads"] and choice["sweep"] == "resample")
                + "_reversed" * choice["reverse"]
            )
            yield (
                f"patching_{choice['sweep']}{kind}_{choice['readout']}",
                None,
                partial(plots.patching, **choice),
            )


def _figures(results: Results, section: str, files: dict[str, bytes]) -> Iterator[dict[str, Any]]:
    """Figures, or in their place what to do about their absence."""
    try:
        drawings = list(_drawings(results, section))
    except MissingResultError as missing:
        yield {"readout": None, "missing": str(missing)}
        return
    said = set()
    for name, readout, draw in drawings:
        stem = "figures/" + "-".join(filter(None, (results.name, name, readout)))
        try:
            files[f"{stem}.svg"], files[f"{stem}.png"], title = render(draw)
        except MissingResultError as missing:
            if readout not in said:
                said.add(readout)
                yield {"readout": readout, "missing": str(missing)}
        else:
            svg = b64encode(files[f"{stem}.svg"]).decode()
            yield {"readout": readout, "missing": None, "stem": stem, "title": title, "svg": svg}


def render(draw: Draw) -> tuple[bytes, bytes, str]:
    """A figure as SVG and as PNG, and its title."""
    svg, png = io.BytesIO(), io.BytesIO()
    with (
        matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fcdb"}),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing")  # A browser has more fonts.
        figure = Figure(FIGURE_SIZE, layout="constrained")
        title = draw(figure.subplots()).get_title()
        figure.savefig(png, format="png", dpi=150)
        figure.set_layout_engine(None)
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return svg.getvalue(), png.getvalue(), title


def _table(table: PaperTable, everything: list[Results], files: dict[str, bytes]) -> dict[str, Any]:
    ours: dict[str, list[Any]] = {readout: [] for readout in READOUTS}
    frames = []
    for results in everything:
        for readout in READOUTS:
            try:
                ours[readout] += table.rows(results, readout)
            except MissingResultError as missing:
                ours[readout].append(
                    [
                        results.name,
                        str(missing)
                        if not results.has(table.needs[0])
                        else f"There are no rows at {readout}.",
                    ]
                )
        with suppress(MissingResultError):
            frames.append(results.saved(table.name, *table.needs))
    if frames:
        rows = [
            row for f in frames for row in f.astype(object).where(f.notna(), None).values.tolist()
        ]
        files[f"tables/{table.name}.csv"] = _csv([list(frames[0].columns), *rows])
    published_rows = table.published_rows()
    files[f"tables/{table.name}-paper.csv"] = _csv([["Model", *table.columns], *published_rows])
    return {"table": table, "ours": ours, "published": published_rows, "has_csv": bool(frames)}


def _csv(rows: list[list[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(map(spreadsheet_safe, row) for row in rows)
    return text.getvalue().encode("utf-8-sig")  # Without the mark, Excel garbles κ and ±.
