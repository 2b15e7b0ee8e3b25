"""Showing tokens in a terminal or a notebook, for `fcdb top` and `fcdb show`."""

import re
from collections.abc import Iterator

import pandas as pd

from fcdb.analysis.lens import apply_lens
from fcdb.analysis.token_search import CLOSING, OPENING
from fcdb.frames import PrintableFrame
from fcdb.store.labelled import Labelled
from fcdb.store.lens import Lens
from fcdb.store.selection import Selection
from fcdb.studies import Study
from fcdb.terminal import printable, printable_lines

N_TOP_TOKENS = 3
# pandas writes each cell of a page on a line of its own.
_MARKED = re.compile(f"{OPENING}([^{OPENING}{CLOSING}\n]*){CLOSING}")
_HIGHLIGHT = r'<mark style="white-space: pre">\1</mark>'
# Without the second, a notebook would read the text between two dollar signs as a formula.
_DISPLAY = (
    *("display.max_colwidth", None, "display.html.use_mathjax", False),
    *("display.expand_frame_repr", False),
)


class TopTokens(PrintableFrame):
    """A DataFrame that shows each context whole, and in a notebook highlights its token."""

    def __repr__(self) -> str:
        with pd.option_context(*_DISPLAY):
            return super().__repr__()

    def _repr_html_(self) -> str | None:
        with pd.option_context(*_DISPLAY):
            page = super()._repr_html_()  # pandas has escaped every cell.
        return page and _MARKED.sub(_HIGHLIGHT, printable_lines(page))


def in_reverse_video(line: str) -> str:
    """Return a line for a terminal, with its marked token highlighted."""
    return _MARKED.sub("\x1b[7m\\1\x1b[0m", line)


def show_query(selection: Selection, lens: Lens, readout: str, study: Study) -> Iterator[str]:
    """Yield the lines of `fcdb show`: one query's tokens, then its logit lens at each layer."""
    for run in selection.tokens().itertuples():
        skipped = run.n_stem if run.n_stem < run.n_tokens else 0
        pieces = zip(run.texts[skipped:], run.spans[skipped:], strict=True)
        tokens = [study.span_marks.get(span, "{}").format(printable(text)) for text, span in pieces]
        yield f"{run.run:<10} " + "|".join(["...", *tokens] if skipped else tokens)
    if study.span_legend:
        yield study.span_legend
    states = Labelled(selection, study.reserved_names).states(readout).isel(query=0).compute()
    runs = [run for run in selection.runs["run"] if run not in study.auxiliary_runs]
    logits = apply_lens(states.sel(run=runs), lens)
    top = logits["vocab_text"].values[logits.values.argsort(-1)[..., : -N_TOP_TOKENS - 1 : -1]]
    measure = study.lens_measure(states, lens)
    shown = "the top tokens" if measure is None else f"{measure.name}, then the top tokens"
    yield f"\nThe lens at {readout}: {shown}"
    yield "layer  " + "".join(f"{run:<44}" for run in runs).rstrip()
    for row, layer in enumerate(states["layer"].values):
        cells = []
        for column, run in enumerate(runs):
            value = "" if measure is None else f"{float(measure.sel(run=run, layer=layer)):.3f} "
            cells.append(value + " ".join(repr(text[:12]) for text in top[column, row]))
        yield f"{layer:>5}  " + "".join(f"{cell:<43} " for cell in cells).rstrip()
