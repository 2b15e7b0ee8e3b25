"""Locating tokens in the user's own text, and giving them the labels of its characters.

A run's own text is its prompt followed by its answer, or a chat's transcript. It has no template.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fcdb.ingest.encoded import EncodedQuery, EncodedRun, query_digest
from fcdb.model.chat import Rendering
from fcdb.model.prompting import Token
from fcdb.queries.cells import comparable
from fcdb.queries.messages import transcript
from fcdb.queries.schema import Range, TokenLabels
from fcdb.queries.token_columns import ALL_SUFFIX, ENDS_WORD, WORD
from fcdb.store.parquet import CHARACTER_OFFSETS
from fcdb.store.spans import Characters, are_best, covered_tokens

CHAR_START, CHAR_END = CHARACTER_OFFSETS


class _Piece(NamedTuple):
    """A range of the rendered text, and where the own text has the same characters."""

    at: Range
    origin: int


def own_offsets(tokens: Sequence[Token], rendering: Rendering) -> dict[str, list[Any]]:
    """Return each token's `char_start` and `char_end`, which are None if it is not in the text."""
    starts: list[int | None] = [None] * len(tokens)
    ends = starts.copy()
    stops = [token.stop for token in tokens]
    # Some tokenizers leave a token's spaces out of its range.
    firsts = list(map(min, [token.start for token in tokens], [0, *stops]))
    for (start, stop), origin in _pieces(rendering):
        low, high, by = bisect_right(stops, start), bisect_left(firsts, stop), origin - start
        if start == stop or low >= high:
            continue
        earlier = starts[low]  # A token can have the end of a prompt and the start of its answer.
        starts[low:high] = [at + by if at > start else origin for at in firsts[low:high]]
        ends[low:high] = [at + by if at < stop else stop + by for at in stops[low:high]]
        if earlier is not None:
            starts[low] = earlier
    return {CHAR_START: starts, CHAR_END: ends}


def _pieces(rendering: Rendering) -> Iterator[_Piece]:
    """Yield the parts of the own text, in order. One that a template rewrote is left out."""
    text, given = rendering.text, rendering.given
    if isinstance(given, str):
        if (origin := given.find(text[slice(*rendering.prompt)])) >= 0:
            yield _Piece(rendering.prompt, origin)
        yield _Piece(rendering.answer, len(given))
        return
    contents = {p.name: p.at for p in rendering.parts if p.at and not (p.is_template or p.is_call)}
    end = -1
    for number, turn in enumerate(given):
        end += len(transcript([turn])) + 1
        content, at = turn.get("content"), contents.get(f"{turn['role']}_{number}")
        if at and isinstance(content, str) and (found := content.find(text[slice(*at)])) >= 0:
            yield _Piece(at, end - len(content) + found)


def add_token_labels(query: EncodedQuery, given: Sequence[TokenLabels]) -> EncodedQuery:
    """Give the tokens of a query's only run their labels, and add the labels to its digest."""
    if not given or not query.runs:
        return query
    [run], text = query.runs.values(), query.cells["text"]
    for labels in given:
        run.columns |= labels.columns if labels.kind == "tokens" else _by_token(run, text, labels)
    described = [
        (labels.ranges, {name: [*map(comparable, cells)] for name, cells in labels.columns.items()})
        for labels in given
    ]
    query.digest = query_digest([query.digest, described])
    return query


def _by_token(run: EncodedRun, text: str, labels: TokenLabels) -> dict[str, list[Any]]:
    """Return columns with a value for each token, from labels of words or of spans."""
    starts, ends = run.columns[CHAR_START], run.columns[CHAR_END]
    located = [position for position, start in enumerate(starts) if start is not None]
    tokens = Characters(*(np.array([at[n] for n in located], np.int64) for at in (starts, ends)))
    spans = Characters(*np.array(labels.ranges, np.int64).reshape(-1, 2).T)
    pieces = (text[starts[position] : ends[position]] for position in located)
    n_spaces = np.array([len(piece) - len(piece.lstrip() or piece) for piece in pieces], np.int64)
    token, span = covered_tokens(tokens, spans, n_spaces)
    positions, is_best = np.array(located, np.int64)[token], are_best(token)
    best = dict(zip(positions[is_best].tolist(), span[is_best].tolist(), strict=True))
    owners = [best.get(position) for position in range(len(starts))]
    columns: dict[str, list[Any]] = {
        name: [None if owner is None else cells[owner] for owner in owners]
        for name, cells in labels.columns.items()
    }
    if labels.kind == "words":
        last = {owner: position for position, owner in best.items()}
        is_last = [None if word is None else last[word] == n for n, word in enumerate(owners)]
        return {WORD: owners, ENDS_WORD: is_last} | columns
    for name, cells in labels.columns.items():
        every = columns[name + ALL_SUFFIX] = [[] for _ in owners]
        for position, owner in zip(positions.tolist(), span.tolist(), strict=True):
            if cells[owner] not in every[position]:
                every[position].append(cells[owner])
    return columns
