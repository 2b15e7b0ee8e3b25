"""How databases, experiments and queries look in a terminal or a notebook."""

from collections.abc import Iterator, Sequence
from html import escape
from typing import TYPE_CHECKING, Any

from fcdb.store.manifest import describe_layers
from fcdb.studies.forced_completion.tables import ARRAY_NAMES
from fcdb.terminal import printable

if TYPE_CHECKING:
    from fcdb.store.lens import Lens
    from fcdb.store.selection import Selection

N_TOP_TOKENS = 3
_MARKS = {"deep": "[{}]", "surface": "({})"}


def html_table(caption: str, header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    def line(cells: Sequence[Any], tag: str) -> str:
        opening = f'<{tag} style="text-align: left">'
        return "<tr>" + "".join(f"{opening}{escape(str(c))}</{tag}>" for c in cells) + "</tr>"

    body = line(header, "th") * bool(header) + "".join(line(row, "td") for row in rows)
    return f"<table><caption>{escape(caption)}</caption>{body}</table>"


def overview(experiment: Any) -> list[tuple[str, str]]:
    [(n_stored, n_queries)] = experiment.sql(
        "SELECT n_stored, n_queries FROM experiments"
    ).fetchall()
    manifest, tables = experiment.manifest, experiment.sql("SHOW TABLES").fetchall()
    shape, settings = manifest.shape, manifest.settings
    stored = [c for c in manifest.captures if manifest.find(c.site, c.axis)]
    plot = ", .plot.commitment()" if experiment.is_forced_completion else ""
    return [
        ("model", f"{manifest.model}, in {settings.dtype}"),
        ("shape", f"layers 0 to {shape.n_layers}, {shape.n_units} units, {shape.n_heads} heads"),
        ("queries", f"{n_stored:,} of {n_queries:,} stored ({settings.kind})"),
        ("stored", "; ".join(f"{c.name} at {describe_layers(c.layers)}" for c in stored)),
        ("tables", ", ".join(name for (name,) in tables)),
        ("try", f".states(), .token_states(layer), .run(query_id, run), .sql(...){plot}"),
    ]


def show_query(selection: "Selection", lens: "Lens", readout: str) -> Iterator[str]:
    """The lines of `fcdb show`."""
    from fcdb.analysis.lens import apply_lens
    from fcdb.store.labelled import Labelled
    from fcdb.studies.forced_completion.measures.answers import commitment

    for run in selection.tokens().itertuples():
        skipped = run.n_stem if run.n_stem < run.n_tokens else 0
        pieces = zip(run.texts[skipped:], run.spans[skipped:], strict=True)
        tokens = (_MARKS.get(span, "{}").format(printable(text)) for text, span in pieces)
        yield f"{run.run:<10} {'...|' * bool(skipped)}{'|'.join(tokens)}"
    if (kind := selection.folder.manifest.settings.kind) in ("pairs", "statements", "generated"):
        yield "[deep keyword], (surface keyword)"
    states = Labelled(selection, ARRAY_NAMES).states(readout).isel(query=0).compute()
    runs = [run for run in selection.runs["run"] if run not in ("control", "contrast")]
    logits = apply_lens(states.sel(run=runs), lens)
    top = logits["vocab_text"].values[logits.values.argsort(-1)[..., : -N_TOP_TOKENS - 1 : -1]]
    has_pair = kind == "pairs"
    kappa = commitment(states, lens)["kappa"] if has_pair else None
    yield f"\nThe lens at {readout}: {'kappa, then ' * has_pair}the top tokens"
    yield "layer  " + "".join(f"{run:<44}" for run in runs).rstrip()
    for row, layer in enumerate(states["layer"].values):
        cells = []
        for place, run in enumerate(runs):
            share = "" if kappa is None else f"{float(kappa.sel(run=run, layer=layer)):.3f} "
            cells.append(share + " ".join(repr(text[:12]) for text in top[place, row]))
        yield f"{layer:>5}  " + "".join(f"{cell:<43} " for cell in cells).rstrip()
