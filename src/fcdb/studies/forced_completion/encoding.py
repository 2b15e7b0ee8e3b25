"""A query as token runs that share a stem."""

import hashlib
import json
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fcdb.model.chat import Rendering, n_shared
from fcdb.model.prompting import Prompter, overlaps
from fcdb.queries import LabelledQuery
from fcdb.queries.cells import comparable
from fcdb.queries.schema import Range, find_keyword
from fcdb.store.tables import OK

SEGMENTS = ("template", "prompt", "answer", "control", "response")
SPANS = (None, "deep", "surface")
PREFIX_STATUS = "one answer is a token prefix of the other"
NO_STEM_STATUS = "the two texts share no first token"
NO_RESPONSE_STATUS = "the model generated nothing"

# One row per token: its id, its place in SEGMENTS and its place in SPANS.
Marked = NDArray[np.int32]
# Stored digests depend on this list.
_HASHED_FIELDS = (
    *("id", "prompt", "correct", "incorrect", "domain", "category", "contrast_prompt"),
    *("deep_keywords", "surface_keywords", "group", "label", "response", "answer_span"),
)
_NONE = np.empty((0, 3), np.int32)


@dataclass(frozen=True, slots=True)
class Branching:
    """A stem, and the runs that continue it. A run may add nothing."""

    stem: Marked
    tails: dict[str, Marked]
    read_at: int | None = None
    """The `answer` readout's position, where that is not the first after the stem."""


@dataclass(frozen=True, slots=True)
class EncodedQuery:
    query: LabelledQuery
    status: str
    branchings: tuple[Branching, ...]
    missing_keywords: tuple[str, ...]
    digest: str
    """Changes if the query or its tokens do."""

    @property
    def longest_run(self) -> int:
        lengths = (len(b.stem) + len(tail) for b in self.branchings for tail in b.tails.values())
        return max(lengths, default=0)

    def first_token(self, run: str) -> int | None:
        """The token by which `run` leaves the stem."""
        tail = self.branchings[0].tails.get(run) if self.branchings else None
        return None if tail is None else int(tail[0, 0])


def encode_query(query: LabelledQuery, prompter: Prompter, *, control: bool) -> EncodedQuery:
    """The query's runs. The control token is left as 0, to be drawn once the model is loaded."""
    if query.kind == "pairs":
        status, branchings, texts = _pair(query, prompter, control)
    else:
        status, branchings, texts = _single(query, prompter)
    keywords = (*query.deep_keywords, *query.surface_keywords)
    missing = tuple(word for word in keywords if not find_keyword(word, query.prompt))
    kept = tuple(branchings) if status == OK else ()
    return EncodedQuery(query, status, kept, missing, _digest(query, texts))


def _digest(query: LabelledQuery, texts: list[Marked]) -> str:
    given = {name: getattr(query, name) for name in _HASHED_FIELDS}
    # White space around a text matters only if it changes the tokens.
    given |= {name: given[name].strip() for name in ("correct", "incorrect") if given[name]}
    given |= {name: given[name].strip(" ") for name in ("prompt", "contrast_prompt") if given[name]}
    extras = {name: comparable(value) for name, value in query.extras.items()}
    # Without the empty cells, so that a new field or column leaves older digests as they were.
    cells = [{k: v for k, v in part.items() if v not in (None, ())} for part in (given, extras)]
    described = [cells, [text[:, 0].tolist() for text in texts]]
    digest = hashlib.sha256(json.dumps(described, sort_keys=True, default=str).encode())
    return digest.hexdigest()[:16]


_Encoding = tuple[str, list[Branching], list[Marked]]


def _pair(query: LabelledQuery, prompter: Prompter, control: bool) -> _Encoding:
    correct, incorrect, n_stem = _both_texts(query, query.prompt, prompter)
    status = PREFIX_STATUS if n_stem == min(len(correct), len(incorrect)) else OK
    tails = {"query": _NONE, "correct": correct[n_stem:], "incorrect": incorrect[n_stem:]}
    if control:
        tails["control"] = np.array([[0, SEGMENTS.index("control"), 0]], np.int32)
    branchings = [Branching(correct[:n_stem], tails)]
    if query.contrast_prompt is not None:
        contrast, _, n_common = _both_texts(query, query.contrast_prompt, prompter)
        branchings.append(Branching(contrast[:n_common], {"contrast": _NONE}))
    has_stems = all(len(branching.stem) for branching in branchings)
    return status if has_stems else NO_STEM_STATUS, branchings, [correct, incorrect]


def _single(query: LabelledQuery, prompter: Prompter) -> _Encoding:
    """A statement is read at its own last token, and a response at its answer's first."""
    if query.response is None:
        text = _marked(query, prompter.statement(query.prompt), prompter)
    else:
        text = _marked(query, prompter.responded(query.prompt, query.response), prompter)
    if query.response is not None and not query.response.strip():
        return NO_RESPONSE_STATUS, [], [text]
    segments = np.array(SEGMENTS)[text[:, 1]]
    wanted = np.flatnonzero(segments == ("prompt" if query.response is None else "answer"))
    read_at = wanted[-1 if query.response is None else 0] if len(wanted) else len(text) - 1
    return OK, [Branching(text, {"statement": _NONE}, int(read_at))], [text]


def _both_texts(
    query: LabelledQuery, prompt: str, prompter: Prompter
) -> tuple[Marked, Marked, int]:
    """The prompt with each answer, and how many tokens the two share."""
    renderings = (prompter.forced(prompt, answer) for answer in query.answers)
    correct, incorrect = (_marked(query, rendering, prompter) for rendering in renderings)
    return correct, incorrect, n_shared(correct[:, 0].tolist(), incorrect[:, 0].tolist())


def _marked(query: LabelledQuery, rendering: Rendering, prompter: Prompter) -> Marked:
    """Each token's id, segment and span. Of a response, only `answer_span` is the answer."""
    (start, stop), question_end = rendering.prompt, rendering.answer[0]
    deep, surface = (
        _shifted(
            [at for word in words for at in find_keyword(word, rendering.text[start:stop])], start
        )
        for words in (query.deep_keywords, query.surface_keywords)
    )
    is_response = query.response is not None
    answer = _shifted([query.answer_span] if query.answer_span else [], question_end)
    marks = []
    for token in prompter.encode(rendering, is_response=is_response):
        segment, span = "prompt", None
        if token.stop > question_end:
            segment = "response" if is_response and not overlaps(token, answer) else "answer"
        elif overlaps(token, [rendering.prompt]):
            span = (
                "deep" if overlaps(token, deep) else "surface" if overlaps(token, surface) else None
            )
        elif not start < token.start == token.stop <= stop:  # Bare spaces may cover nothing.
            segment = "template"
        marks.append((token.id, SEGMENTS.index(segment), SPANS.index(span)))
    return np.array(marks, np.int32).reshape(-1, 3)


def _shifted(ranges: list[Range], by: int) -> list[Range]:
    return [(start + by, stop + by) for start, stop in ranges]
