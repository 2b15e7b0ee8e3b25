"""A query as token runs that share a stem."""

import hashlib
import json
from dataclasses import dataclass
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray

from fcdb.ingest.prompting import Prompter, Token, find_keyword, overlaps
from fcdb.queries import Query
from fcdb.store.tables import OK

SEGMENTS = ("template", "prompt", "answer", "control")
SPANS = (None, "deep", "surface")
PREFIX_STATUS = "one answer is a token prefix of the other"
NO_STEM_STATUS = "the two texts share no first token"

# One row per token: its id, its place in SEGMENTS and its place in SPANS.
Marked = NDArray[np.int32]
_NONE = np.empty((0, 3), np.int32)


@dataclass(frozen=True, slots=True)
class Branching:
    """A stem, and the runs that continue it. A run may add nothing."""

    stem: Marked
    tails: dict[str, Marked]


@dataclass(frozen=True, slots=True)
class EncodedQuery:
    query: Query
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


def encode_query(query: Query, prompter: Prompter, *, control: bool) -> EncodedQuery:
    """The query's runs. The control token is left as 0, to be drawn once the model is loaded."""
    correct, incorrect, n_stem = _both_texts(query, query.prompt, prompter)
    branchings = []
    if n_stem == min(len(correct), len(incorrect)):
        status = PREFIX_STATUS
    else:
        status = OK if n_stem else NO_STEM_STATUS
        tails = {"query": _NONE, "correct": correct[n_stem:], "incorrect": incorrect[n_stem:]}
        if control:
            tails["control"] = np.array([[0, SEGMENTS.index("control"), 0]], np.int32)
        branchings.append(Branching(correct[:n_stem], tails))
    if query.contrast_prompt is not None:
        contrast, _, n_shared = _both_texts(query, query.contrast_prompt, prompter)
        branchings.append(Branching(contrast[:n_shared], {"contrast": _NONE}))
        status = NO_STEM_STATUS if status == OK and not n_shared else status

    keywords = (*query.deep_keywords, *query.surface_keywords)
    missing = tuple(word for word in keywords if not find_keyword(word, query.prompt))
    extras = {name: value for name, value in query.extras.items() if value is not None}
    described = [getattr(query, name) for name in query.__slots__ if name != "extras"]
    digest = hashlib.sha256(json.dumps([described, extras], sort_keys=True, default=str).encode())
    digest.update(json.dumps([correct[:, 0].tolist(), incorrect[:, 0].tolist()]).encode())
    kept = tuple(branchings) if status == OK else ()
    return EncodedQuery(query, status, kept, missing, digest.hexdigest()[:16])


def _both_texts(query: Query, prompt: str, prompter: Prompter) -> tuple[Marked, Marked, int]:
    """The prompt with each answer, and how many tokens the two share."""
    deep = [place for word in query.deep_keywords for place in find_keyword(word, prompt)]
    surface = [place for word in query.surface_keywords for place in find_keyword(word, prompt)]
    question_end = len(prompt) + len(prompter.frame[1])

    def mark(token: Token) -> tuple[int, int, int]:
        if token.stop > question_end:
            return token.id, SEGMENTS.index("answer"), 0
        if not overlaps(token, [(0, len(prompt))]):
            # Some tokenizers give a token of bare spaces no characters.
            inside = token.start == token.stop and 0 < token.start <= len(prompt)
            return token.id, SEGMENTS.index("prompt" if inside else "template"), 0
        span = "deep" if overlaps(token, deep) else "surface" if overlaps(token, surface) else None
        return token.id, SEGMENTS.index("prompt"), SPANS.index(span)

    correct, incorrect = (
        np.array([mark(token) for token in prompter.tokens(prompt, answer)], np.int32)
        for answer in (query.correct, query.incorrect)
    )
    shared = takewhile(
        lambda ids: ids[0] == ids[1], zip(correct[:, 0], incorrect[:, 0], strict=False)
    )
    return correct, incorrect, sum(1 for _ in shared)
