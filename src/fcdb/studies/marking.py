"""Tokenising a run, and marking each token with its segment and its span."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from fcdb.errors import UsageError
from fcdb.ingest.encoded import EncodedRun, Remark
from fcdb.model.chat import Rendering, TextPart
from fcdb.model.prompting import Prompter, Token, overlaps
from fcdb.queries.roles import TOOLS
from fcdb.queries.schema import Chat, Range, Run, find_keyword
from fcdb.store.layout import TEMPLATE
from fcdb.studies.offsets import own_offsets

PROMPT, ANSWER = "prompt", "answer"
Spans = Mapping[str, Sequence[Range]]


@contextmanager
def errors_in_query(query_id: str) -> Iterator[None]:
    """Add a query's id to any `UsageError` raised inside, such as a chat template's refusal."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"In query {query_id!r}: {error}") from error


def render(run: Run, prompter: Prompter) -> tuple[Rendering, Spans]:
    """Apply the template to a run, and return the full text with each span's character ranges."""
    if not isinstance(text := run.text, str):
        chat = Chat(text, run.tools or ())
        if run.answer is None:
            return prompter.statement(chat), {}
        prompter, text = prompter.within(chat), text[-1]["content"]
    rendering = (
        prompter.statement(text) if run.answer is None else prompter.forced(text, run.answer)
    )
    start, stop = rendering.prompt
    # A chat template may have trimmed the text.
    origin = start - max(text.find(rendering.text[start:stop]), 0)
    return rendering, {name: shifted(_found(at, text), origin) for name, at in run.spans.items()}


def _found(span: str | Sequence[Range], text: str) -> Sequence[Range]:
    """Return the character ranges of a span, which is given as ranges or as words to find.

    Whole-word matches in the same letter case are preferred, and then those in any case. Failing
    both, use the last occurrence as a substring, or return no ranges.
    """
    if not isinstance(span, str):
        return span
    words = find_keyword(span, text) if span.strip() else []
    # "US" is not "us" where the text has both. Some scripts put no spaces between words.
    in_its_case = [at for at in words if text[slice(*at)] == span.strip()]
    return in_its_case or words or ([(at, at + len(span))] if (at := text.rfind(span)) >= 0 else [])


def shifted(ranges: Sequence[Range], by: int) -> list[Range]:
    """Return character ranges moved by an offset."""
    return [(start + by, stop + by) for start, stop in ranges]


def marked(tokens: Sequence[Token], rendering: Rendering, spans: Spans) -> EncodedRun:
    """Return tokens as an `EncodedRun`, with each token's segment, span and character offsets.

    The segment is prompt, answer or template. `spans` gives each span's character ranges in the
    rendered text. `n_stem`, the number of tokens shared with other runs, is set to the full length.
    """
    (start, stop), question_end = rendering.prompt, rendering.answer[0]
    # A token of bare spaces may cover no character.
    segments = [
        PROMPT if (first < stop and start < last) or start < first == last <= stop else TEMPLATE
        for _, first, last in tokens
    ]
    for position, token in enumerate(tokens if question_end < len(rendering.text) else ()):
        if token.stop > question_end:
            segments[position] = ANSWER
    names: list[str | None] = [None] * len(tokens)
    for position, token in enumerate(tokens if spans else ()):
        if segments[position] == PROMPT and overlaps(token, [rendering.prompt]):
            names[position] = next((n for n, at in spans.items() if overlaps(token, at)), None)
    run = EncodedRun([token.id for token in tokens], segments, names, len(tokens))
    _mark_parts(run, tokens, rendering.parts)
    run.columns = own_offsets(tokens, rendering)
    return run


def _mark_parts(run: EncodedRun, tokens: Sequence[Token], parts: Sequence[TextPart]) -> None:
    """Label the tokens of each chat turn or tool call in `parts`, changing `run` in place.

    Only tokens whose segment is still `template` change. Their span becomes the part's name, and
    their segment becomes `prompt` unless the part is itself template text.
    """
    stops = [token.stop for token in tokens] if parts else []
    for name, at, is_template, *_ in parts:
        if at is None or at[0] == at[1]:
            continue
        position = bisect_right(stops, at[0])
        while position < len(tokens) and tokens[position].start < at[1]:
            if run.segments[position] == TEMPLATE:
                run.segments[position] = TEMPLATE if is_template else PROMPT
                run.spans[position] = name
            position += 1


def dropped_parts(rendering: Rendering) -> tuple[Remark, ...]:
    """Return remarks for the ingest plan on turns, tools and calls that the template omitted."""
    dropped = [part for part in rendering.parts if part.at is None]
    calls = [part.name for part in dropped if part.is_call]
    turns = [part.name for part in dropped if not part.is_call and part.name != TOOLS]
    drops, in_use = "the chat template drops ", "as it would in use"
    remarks = [Remark("Tool calls", drops, f" tool calls, such as in {n}, {in_use}") for n in calls]
    if turns:
        after = f" queries, such as {turns[0]}, {in_use}"
        remarks.append(Remark("Left out", f"{drops}a turn of ", after))
    if any(part.name == TOOLS for part in dropped):
        remarks.append(Remark("Tools", f"{drops}the tool definitions of ", f" queries, {in_use}"))
    return tuple(remarks)
