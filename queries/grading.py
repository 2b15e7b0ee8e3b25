"""Grading a response to an open question against the accepted answers."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from string import punctuation
from typing import Any, NamedTuple

from fcdb.errors import QuerySetError
from fcdb.queries.cells import by_plain_name, cell_at, comparable, structured
from fcdb.queries.responses import UNSPACED

_ARTICLES = ("a", "an", "the")
# Where SQuAD and TriviaQA keep the answers in an object.
_ANSWER_KEYS = ("text", "value", "aliases")
# These are matched against the normalised response, which has no apostrophes or articles.
_REFUSAL = re.compile(
    r"\b(i (dont|do not|cant|cannot|can not) (know|answer|say|tell|help|provide|recall|have)"
    r"|(im|i am) (sorry|not sure|not able|unable|afraid)|i have no (idea|information)"
    r"|as ai|not enough information)\b"
    r"|^(unknown|not sure|no idea|dont know|no answer)$"
)


class Grade(NamedTuple):
    """Whether a response is correct, which is None for a refusal, and whether it is one."""

    correct: bool | None
    is_refusal: bool


def normalised(text: str, *, keep_articles: bool = False) -> str:
    """Return a text without case, punctuation, articles or extra spaces, as SQuAD compares them.

    >>> normalised("  The Beatles' “Help!”")
    'beatles help'
    """
    characters = (
        c
        for c in unicodedata.normalize("NFKC", text).casefold()
        if c not in punctuation and not unicodedata.category(c).startswith("P")
    )
    words = "".join(characters).split()
    return " ".join(word for word in words if keep_articles or word not in _ARTICLES)


def grade(response: str, accepted: Sequence[str]) -> Grade:
    """Grade a response, which is correct if it contains an accepted answer as whole words.

    >>> grade("It was the Beatles.", ["The Beatles"]).correct, grade("1984", ["84"]).correct
    (True, False)
    >>> grade("I don't know.", ["Paris"])
    Grade(correct=None, is_refusal=True)
    """
    if any(_contains(response, answer) for answer in accepted):
        return Grade(True, False)
    has_words = bool(normalised(response, keep_articles=True))
    words = normalised(response)
    is_refusal = _REFUSAL.search(words) is not None if words else not has_words
    return Grade(None if is_refusal else False, is_refusal)


def _contains(response: str, answer: str) -> bool:
    if wanted := normalised(answer):
        edge = "" if UNSPACED.search(wanted) else " "
        return f"{edge}{wanted}{edge}" in f" {normalised(response)} "
    # An answer such as "A" or "*" would be found everywhere, so it must be the whole response.
    wanted = normalised(answer, keep_articles=True)
    if wanted:
        return normalised(response, keep_articles=True) == wanted
    return response.strip().removesuffix(".") == answer.strip()


def accepted_answers(query_id: str, columns: Mapping[str, Any], path: str) -> list[str]:
    """Return the accepted answers that a row has in the column at `path`, which may be none.

    A cell holds one answer, a list of them, or an object as in SQuAD or TriviaQA.

    >>> accepted_answers("q", {"Answers": "['Paris', 1889]"}, "answers")
    ['Paris', '1889']
    """
    cell = structured(cell_at(by_plain_name(columns), path))
    if isinstance(cell, Mapping) and (keys := [key for key in _ANSWER_KEYS if key in cell]):
        parts = [structured(cell[key]) for key in keys]
        cell = [one for part in parts for one in (part if isinstance(part, list) else [part])]
    entries = cell if isinstance(cell, list | tuple) else [cell]
    if any(isinstance(entry, Mapping | list | tuple) for entry in entries):
        raise QuerySetError(
            f"The answers of query {query_id!r} are not a text or a list of texts: {cell!r:.80}. "
            f"Name the part that is, as in `--map answer={path}.KEY`."
        )
    # A table with gaps holds its whole numbers as floats.
    plain = (e if isinstance(e, str) else comparable(e) for e in entries if e is not None)
    return [text for text in map(str, plain) if text.strip()]
