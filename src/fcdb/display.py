"""Showing tokens to the user, for `fcdb top`, `fcdb show` and `fcdb queries check`."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import pandas as pd

from fcdb.analysis.token_search import CLOSING, OPENING
from fcdb.frames import PrintableFrame
from fcdb.ingest.encoded import EncodedQuery
from fcdb.ingest.options import IngestOptions
from fcdb.model.prompting import Prompter
from fcdb.queries import QuerySet
from fcdb.queries.responses import answer_word
from fcdb.store.lens import Lens
from fcdb.store.selection import Selection
from fcdb.studies.built_in import BUILT_IN
from fcdb.studies.study import Study
from fcdb.terminal import printable, printable_lines

N_TOP_TOKENS = 3
MAX_TOKENS_SHOWN = 200
N_SAMPLES = 3
N_SPLITS_SHOWN = 12
# A match stays within one line, and so within one cell of the HTML that pandas writes.
_MARKED = re.compile(f"{OPENING}([^{OPENING}{CLOSING}\n]*){CLOSING}")
_HIGHLIGHT = r'<mark style="white-space: pre">\1</mark>'
# With MathJax on, a notebook would read the text between two dollar signs as a formula.
_DISPLAY = (
    *("display.max_colwidth", None, "display.html.use_mathjax", False),
    *("display.expand_frame_repr", False),
)


class TopTokens(PrintableFrame):
    """A DataFrame of top tokens that prints contexts in full, highlighted in a notebook."""

    def __repr__(self) -> str:
        with pd.option_context(*_DISPLAY):
            return super().__repr__()

    def _repr_html_(self) -> str | None:
        with pd.option_context(*_DISPLAY):
            page = super()._repr_html_()  # pandas has escaped every cell.
        return page and highlighted(printable_lines(page))


def highlighted(html: str) -> str:
    """Return HTML in which each token between ⟦ and ⟧ is highlighted."""
    return _MARKED.sub(_HIGHLIGHT, html)


def in_reverse_video(line: str) -> str:
    """Return a line of output with its marked token highlighted by terminal escape codes."""
    return _MARKED.sub("\x1b[7m\\1\x1b[0m", line)


def show_query(
    selection: Selection, lens: Lens | None, readout: str, study: Study
) -> Iterator[str]:
    """Yield the lines of `fcdb show`: one query's tokens, then its logit lens at each layer.

    `selection` holds the query, and the lens is applied to its stored states at `readout`. An
    encoder has no lens, so only its tokens are shown.
    """
    # These import xarray, which `fcdb top` does without.
    from fcdb.analysis.lens import likeliest_tokens
    from fcdb.store.labelled import Labelled

    for run in selection.tokens().itertuples():
        skipped = run.n_stem if run.n_stem < run.n_tokens else 0
        pieces = zip(run.texts[skipped:], run.spans[skipped:], strict=True)
        tokens = [study.span_marks.get(span, "{}").format(printable(text)) for text, span in pieces]
        yield f"{run.run:<10} " + "|".join(["...", *tokens] if skipped else tokens)
    if study.span_legend:
        yield study.span_legend
    if lens is None:
        return
    states = Labelled(selection, study.reserved_names).states(readout).isel(query=0).compute()
    runs = [run for run in selection.runs["run"] if run not in study.auxiliary_runs]
    top = likeliest_tokens(states.sel(run=runs), lens, N_TOP_TOKENS).groupby(["run", "layer"])
    tokens_at = top["text"].agg(list)
    measure = study.lens_measure(states, lens)
    shown = "the top tokens" if measure is None else f"{measure.name}, then the top tokens"
    yield f"\nThe lens at {readout}: {shown}"
    yield "layer  " + "".join(f"{run:<44}" for run in runs).rstrip()
    for layer in states["layer"].values:
        cells = []
        for run in runs:
            value = "" if measure is None else f"{float(measure.sel(run=run, layer=layer)):.3f} "
            texts = tokens_at.get((run, layer), [])
            cells.append(value + " ".join(repr(text[:12]) for text in texts))
        yield f"{layer:>5}  " + "".join(f"{cell:<43} " for cell in cells).rstrip()


def describe_tokens(
    model: str, query_set: QuerySet, options: IngestOptions
) -> Iterator[tuple[str, str]]:
    """Yield (label, text) lines that show how a model tokenises a query set.

    `model` is a hub id or a folder. No weights are loaded.
    """
    # These import torch, which the other functions here do not need.
    from fcdb.ingest.tokenising import Tally, windows
    from fcdb.model.source import SavedModel

    source = SavedModel(model, options.revision, options.trust_remote_code)
    prompter = Prompter.create(source.tokenizer, source.config, options)
    study, tally, samples = BUILT_IN[query_set.kind](), Tally(), list[EncodedQuery]()
    without_control = replace(options, control=False)
    for window in windows(query_set.queries, study, prompter, source, without_control, tally):
        samples = [*samples, *(query for query in window if query.runs)][:N_SAMPLES]
    vocabulary = source.tokenizer_contents.texts(len(source.tokenizer))

    def joined(ids: Sequence[int]) -> str:
        return "|".join(vocabulary[token] for token in ids).replace("\n", "\\n")

    for sample in samples:
        first = next(iter(sample.runs.values()))
        stem = first.token_ids[: first.n_stem]
        omitted = "...|" if len(stem) > MAX_TOKENS_SHOWN else ""
        yield sample.id, omitted + joined(stem[-MAX_TOKENS_SHOWN:])
        for name, run in sample.runs.items():
            if tail := run.token_ids[run.n_stem :]:
                yield f"  {name}", joined(tail)
    yield "Longest run", f"{len(tally.longest_run):,} tokens"
    yield from tally.notes()
    if query_set.kind != "pairs":
        return
    prompts = {_spaced_word(answer): q for q in query_set.queries for answer in q.answers}
    splits = []
    for word, query in prompts.items():
        rendering = prompter.within(query.chat).forced(query.prompt, word)
        ids = [token.id for token in prompter.encode(rendering) if token.stop > rendering.answer[0]]
        if len(ids) > 1:
            splits.append(joined(ids).strip())
    examples = f", such as {', '.join(split[:40] for split in splits[:N_SPLITS_SHOWN])}"
    yield "Split answers", f"{len(splits):,} of {len(prompts):,}{examples if splits else ''}"


def _spaced_word(answer: str) -> str:
    """Return an answer without its explanation or full stop, keeping any leading white space."""
    return answer.removesuffix(answer.lstrip()) + answer_word(answer).lstrip()
