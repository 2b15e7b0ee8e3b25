"""Tokenising a labelled query into runs that share a stem (their common first tokens)."""

import re
from dataclasses import replace
from typing import Any

from fcdb.ingest.encoded import EncodedQuery, EncodedRun, Remark, query_digest
from fcdb.model.chat import Rendering, n_shared
from fcdb.model.prompting import Prompter, overlaps
from fcdb.queries import LabelledQuery
from fcdb.queries.cells import comparable
from fcdb.queries.roles import ANSWER_ROLES
from fcdb.queries.schema import find_keyword
from fcdb.store.parquet import OK
from fcdb.studies.marking import ANSWER, PROMPT, dropped_parts, errors_in_query, marked, shifted

PREFIX_STATUS = "one answer is a token prefix of the other"
NO_STEM_STATUS = "the two texts share no first token"
NO_RESPONSE_STATUS = "the model generated nothing"

# Stored digests depend on this list.
_HASHED_FIELDS = (
    *("id", "prompt", "correct", "incorrect", "domain", "category", "contrast_prompt"),
    *("deep_keywords", "surface_keywords", "group", "label", "response", "answer_span"),
)
_JOINING_SPACE = re.compile(r"^ (?=\S)")
# A status, the runs, and the whole texts that the digest covers.
_Encoding = tuple[str, dict[str, EncodedRun], list[EncodedRun]]


def encode_query(query: LabelledQuery, prompter: Prompter, *, control: bool) -> EncodedQuery:
    """Tokenise a labelled query into its runs.

    If `control` is true, a pair of answers also gets a `control` run, which ends in an unrelated
    token. That token is drawn later, so its id here is the placeholder 0.
    """
    is_pair = query.kind == "pairs"
    with errors_in_query(query.id):
        prompter = prompter.within(query.chat)
        encoding = _pair(query, prompter, control) if is_pair else _single(query, prompter)
    return encoded(query, prompter, *encoding)


def encoded(
    query: LabelledQuery,
    prompter: Prompter,
    status: str,
    runs: dict[str, EncodedRun],
    texts: list[EncodedRun],
) -> EncodedQuery:
    """Assemble an `EncodedQuery` from its runs, which are dropped unless `status` is `OK`.

    Any other `status` is the reason why the query cannot be run.

    `texts` are the query's complete tokenised texts. They are used only in the hash by which a
    resumed ingest detects that the query has changed.
    """
    keywords = (*query.deep_keywords, *query.surface_keywords)
    missing = [word for word in keywords if not find_keyword(word, query.prompt)]
    example = f" prompts, such as {missing[0]!r} in {query.id}" if missing else ""
    remark = Remark("Keywords", "not found in ", f"{example}; see queries.missing_keywords")
    dropped = dropped_parts(prompter.responded(query.prompt, "")) if query.chat else ()
    return EncodedQuery(
        id=query.id,
        runs=runs if status == OK else {},
        digest=_digest(query, texts),
        cells=_cells(query),
        columns=query.extras,
        status=status,
        derived={"missing_keywords": missing},
        remarks=(remark, *dropped) if missing else dropped,
        has_whole_digest=query.contrast_prompt is None,
    )


def _cells(query: LabelledQuery) -> dict[str, Any]:
    """Return a query's values for the study's columns of the `queries` table."""
    names = (name for name in _HASHED_FIELDS if name not in ("id", "group", "answer_span"))
    cells = {name: getattr(query, name) for name in names}
    # The space that joins an answer to its prompt shows in the tokens, and is no part of the word.
    cells |= {name: _JOINING_SPACE.sub("", cells[name]) for name in ANSWER_ROLES if cells[name]}
    statement = query.prompt if query.kind == "statements" else None
    return cells | {"query_group": query.group, "statement": statement}


def _digest(query: LabelledQuery, texts: list[EncodedRun]) -> str:
    """Return a hash of a query's fields and tokens, by which a resumed ingest detects changes."""
    given = {name: getattr(query, name) for name in _HASHED_FIELDS}
    # White space around a text matters only if it changes the tokens.
    given |= {name: given[name].strip() for name in ("correct", "incorrect") if given[name]}
    given |= {name: given[name].strip(" ") for name in ("prompt", "contrast_prompt") if given[name]}
    extras = {name: comparable(value) for name, value in query.extras.items()}
    # Without the empty cells, so that a new field or column leaves older digests as they were.
    cells = [{k: v for k, v in part.items() if v not in (None, ())} for part in (given, extras)]
    return query_digest([cells, [text.token_ids for text in texts]])


def _pair(query: LabelledQuery, prompter: Prompter, control: bool) -> _Encoding:
    """Tokenise a prompt and its two answers into the runs `query`, `correct` and `incorrect`.

    A `control` run is added if `control` is true, and a `contrast` run if the query has a contrast
    prompt. Return the query's status, its runs by name, and the two complete tokenised texts.
    """
    correct, incorrect, n_stem = _both_texts(query, query.prompt, prompter)
    is_prefix = n_stem == min(len(correct.token_ids), len(incorrect.token_ids))
    stem = correct.cut(n_stem)

    def continued(text: EncodedRun, first: int) -> EncodedRun:
        return _read_at(stem.followed_by(text, first), n_stem)

    runs = {"query": _read_at(stem, n_stem - 1)}
    runs |= {"correct": continued(correct, n_stem), "incorrect": continued(incorrect, n_stem)}
    if control:
        unrelated = EncodedRun([0], ["control"], [None], 0)
        runs["control"] = replace(continued(unrelated, 0), is_provisional=True)
    if query.contrast_prompt is not None:
        contrast, _, n_common = _both_texts(query, query.contrast_prompt, prompter)
        runs["contrast"] = _read_at(contrast.cut(n_common), n_common - 1)
    status = PREFIX_STATUS if is_prefix else OK
    has_stems = all(run.n_stem for run in runs.values())
    return status if has_stems else NO_STEM_STATUS, runs, [correct, incorrect]


def _single(query: LabelledQuery, prompter: Prompter) -> _Encoding:
    """Tokenise a statement or a generated response as one run.

    The `answer` readout is a statement's last token, or the first token of a response's answer.
    """
    if query.response is None:
        text = marked_text(query, prompter.statement(query.prompt), prompter)
    else:
        text = marked_text(query, prompter.responded(query.prompt, query.response), prompter)
        if not query.response.strip():
            return NO_RESPONSE_STATUS, {}, [text]
    segment, which = (PROMPT, -1) if query.response is None else (ANSWER, 0)
    wanted = [position for position, name in enumerate(text.segments) if name == segment]
    position = wanted[which] if wanted else len(text.token_ids) - 1
    return OK, {"statement": _read_at(text, position)}, [text]


def _read_at(run: EncodedRun, position: int) -> EncodedRun:
    """Return the run with its `answer` readout at `position`, and `end` at its last token."""
    return replace(run, readouts={"answer": position, "end": len(run.token_ids) - 1})


def _both_texts(
    query: LabelledQuery, prompt: str, prompter: Prompter
) -> tuple[EncodedRun, EncodedRun, int]:
    """Tokenise a prompt with each of the two answers, and count the leading tokens they share."""
    renderings = (prompter.forced(prompt, answer) for answer in query.answers)
    correct, incorrect = (marked_text(query, rendering, prompter) for rendering in renderings)
    return correct, incorrect, n_shared(correct.token_ids, incorrect.token_ids)


def marked_text(query: LabelledQuery, rendering: Rendering, prompter: Prompter) -> EncodedRun:
    """Tokenise a rendered text, and mark its deep and surface keywords as spans.

    In a generated response, only the tokens of `answer_span` get the segment `answer`.
    """
    start, stop = rendering.prompt
    spans = {
        name: shifted(
            [at for w in words for at in find_keyword(w, rendering.text[start:stop])], start
        )
        for name, words in (("deep", query.deep_keywords), ("surface", query.surface_keywords))
    }
    tokens = prompter.encode(rendering, is_response=query.response is not None)
    run = marked(tokens, rendering, spans)
    answer = shifted([query.answer_span] if query.answer_span else [], rendering.answer[0])
    for position, token in enumerate(tokens if query.response is not None else ()):
        if run.segments[position] == ANSWER and not overlaps(token, answer):
            run.segments[position] = "response"
    return run
