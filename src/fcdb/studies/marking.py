"""Tokenising a run, and marking each token with its segment and its span."""

from collections.abc import Mapping, Sequence

from fcdb.ingest.encoded import EncodedRun
from fcdb.model.chat import Rendering
from fcdb.model.prompting import Prompter, Token, overlaps
from fcdb.queries.query import Range, Run
from fcdb.queries.schema import find_keyword
from fcdb.store.layout import TEMPLATE

PROMPT, ANSWER = "prompt", "answer"
Spans = Mapping[str, Sequence[Range]]


def render(run: Run, prompter: Prompter) -> tuple[Rendering, Spans]:
    """Return a run's whole text, and where its spans lie in that."""
    is_forced = run.answer is not None
    rendering = (
        prompter.forced(run.text, run.answer or "") if is_forced else prompter.statement(run.text)
    )
    start, stop = rendering.prompt
    # A chat template may have trimmed the text.
    origin = start - max(run.text.find(rendering.text[start:stop]), 0)
    return rendering, {
        name: shifted(_found(at, run.text), origin) for name, at in run.spans.items()
    }


def _found(span: str | Sequence[Range], text: str) -> Sequence[Range]:
    if not isinstance(span, str):
        return span
    words = find_keyword(span, text) if span.strip() else []
    # "US" is not "us" where the text has both. Some scripts put no spaces between words.
    in_its_case = [at for at in words if text[slice(*at)] == span.strip()]
    return in_its_case or words or ([(at, at + len(span))] if (at := text.rfind(span)) >= 0 else [])


def shifted(ranges: Sequence[Range], by: int) -> list[Range]:
    return [(start + by, stop + by) for start, stop in ranges]


def marked(tokens: Sequence[Token], rendering: Rendering, spans: Spans) -> EncodedRun:
    """Return the tokens as a run that is all stem."""
    (start, stop), question_end = rendering.prompt, rendering.answer[0]
    segments, names = [], []
    for token in tokens:
        is_covering = token.start < stop and start < token.stop
        if token.stop > question_end:
            segments.append(ANSWER)
        else:  # A token of bare spaces may cover no character.
            is_inside = is_covering or start < token.start == token.stop <= stop
            segments.append(PROMPT if is_inside else TEMPLATE)
        can_be_named = spans and is_covering and segments[-1] == PROMPT
        found = (name for name, ranges in spans.items() if overlaps(token, ranges))
        names.append(next(found, None) if can_be_named else None)
    return EncodedRun([token.id for token in tokens], segments, names, len(tokens))
