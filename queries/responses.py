"""Build prompts that ask a model to choose an answer, and label its responses."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, takewhile

from fcdb.queries.schema import LabelledQuery, Range, find_keyword

# Matches a one-word answer (not an initial or a title) followed by a sentence of reasons.
_WORD_AND_REASON = re.compile(
    r"(?!(?:\w|St|Mt|Dr|Mr|Mrs|Ms)\.)([^\s.]+)[.!]\s+\S+\s+\S.*[.!]", re.DOTALL
)
_ASKING = re.compile(r"(?:Fill in the blank: )?(.*?)(?: ___)?\nAnswer only .* or .*\.", re.DOTALL)
# Scripts that put no spaces between words.
UNSPACED = re.compile(r"[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]")


def answer_word(answer: str) -> str:
    """Return an answer without its trailing explanation or full stop.

    >>> [answer_word(text) for text in ("Walk. It is not far.", "J. R. R. Tolkien.", "1.50.")]
    ['Walk', 'J. R. R. Tolkien', '1.50']
    """
    match = _WORD_AND_REASON.fullmatch(answer.strip())
    return match[1] if match else answer.strip().rstrip(".") or answer


def asking_for_an_option(query: LabelledQuery) -> LabelledQuery:
    """Return the query with a prompt that names both answers and asks the model to pick one.

    A hash of the id sets the order of the answers. The contrast prompt is dropped.
    """
    options = sorted(answer_word(answer) for answer in query.answers)
    if hashlib.sha256(query.id.encode()).digest()[0] % 2:
        options.reverse()
    prompt = query.prompt.strip()
    question = prompt if prompt.endswith("?") else f"Fill in the blank: {prompt} ___"
    text = f"{question}\nAnswer only {options[0]} or {options[1]}."
    return replace(query, prompt=text, contrast_prompt=None)


def without_options(prompt: str) -> str:
    """Return the original prompt, undoing `asking_for_an_option`."""
    return match[1] if (match := _ASKING.fullmatch(prompt)) else prompt


def _occurrences(word: str, response: str) -> Iterator[Range]:
    if word.isspace():
        return
    if UNSPACED.search(word):
        yield from (match.span() for match in re.finditer(re.escape(word), response))
        return
    for start, stop in find_keyword(word, response):
        edges = (response[max(start - 2, 0) : start + 1], response[stop - 1 : stop + 2])
        in_a_number = any(re.fullmatch(r"\d[.,]\d", edge) for edge in edges)
        # "A" and "US" are not "a" and "us".
        is_other_word = word.isupper() and len(word) <= 3 and response[start:stop] != word
        if not in_a_number and not is_other_word:
            yield start, stop


def with_response(query: LabelledQuery, response: str) -> LabelledQuery:
    """Return the query with a response, labelled by whichever answer occurs first in it.

    `label` is True for the correct answer and False for the incorrect one, and `answer_span` is
    where it occurs. Neither is set if the response has neither answer, or if the two answers differ
    only in case. The contrast prompt is dropped.
    """
    words = [answer_word(answer) for answer in query.answers]
    matches = sorted(
        (start, -stop, is_correct)
        for word, is_correct in zip(words, (True, False), strict=True)
        for start, stop in islice(_occurrences(word, response), 1)
    )
    answered = replace(query, response=response, contrast_prompt=None)
    if not matches or words[0].lower() == words[1].lower():
        return answered
    start, minus_stop, label = matches[0]
    # As with forced answers, words with which both answers begin are not part of the span.
    pairs = zip(*(word.lower().split() for word in words), strict=False)
    n_shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    starts = [word.start() for word in re.finditer(r"\S+", response[start:-minus_stop])]
    offset = starts[min(n_shared, len(starts) - 1)]
    return replace(answered, label=label, answer_span=(start + offset, -minus_stop))
