"""Read multiple-choice rows: their choices, and which choice each answer refers to."""

import re
from collections.abc import Callable, Mapping, Sequence
from string import ascii_uppercase
from typing import Any, NamedTuple

from fcdb.errors import QuerySetError
from fcdb.queries.cells import structured
from fcdb.queries.roles import AS_WRITTEN, as_options
from fcdb.queries.schema import RowError, cell_text

MAX_CHOICES = 1000
_MARKS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
_INDEX = re.compile(r"(\d{1,9})(\.0*)?", re.ASCII)
_LETTER = re.compile(r"\(?(\w+)[.)]?")


class Choices(NamedTuple):
    """The choices of one multiple-choice question."""

    texts: tuple[str, ...]
    labels: tuple[str, ...] = ()
    """The letters or numbers with which the row labels its choices, if it does."""
    marked: tuple[int, ...] | None = None
    """The indices of the correct choices, if the row marks each choice with 1 or 0."""


def read_choices(cells: Mapping[str, Any], *, has_answer: bool) -> Choices:
    """Read a row's choices from one column or several. Trailing blank columns are ignored.

    `cells` holds only the choice columns. `has_answer` says that the row has a separate answer, so
    that an object's one-character keys are labels, and not choices marked with 1 or 0.
    """
    if len(cells) == 1:
        choices = _in_one_cell(structured(*cells.values()), has_answer)
    else:
        texts = [text for name, cell in cells.items() for text in _texts(_listed(name, cell))]
        while texts and not texts[-1]:
            texts.pop()
        choices = Choices(tuple(texts))
    if not 2 <= len(choices.texts) <= MAX_CHOICES:
        raise RowError(f"it has {len(choices.texts):,} choice(s), but needs 2 to {MAX_CHOICES:,}")
    return choices


def _listed(column: str, cell: Any) -> Sequence[Any]:
    """Return the choices in `cell`, when a row's choices are spread over several columns.

    A string is parsed as a list only if the column's name ends in "s".
    """
    if column.lower().endswith("s"):
        cell = structured(cell)
        if isinstance(cell, str) and ";" in cell:
            raise RowError(f'{column} seems to list several choices; write them as ["red", "blue"]')
    return cell if isinstance(cell, list | tuple) else [cell]


def _in_one_cell(cell: Any, has_answer: bool) -> Choices:
    if isinstance(cell, RowError):
        raise RowError("two of its choices are the same key of one object")
    if isinstance(cell, list | tuple) and cell and all(isinstance(c, Mapping) for c in cell):
        cell = {key: [choice.get(key) for choice in cell] for key in cell[0]}
    if isinstance(cell, list | tuple):
        return Choices(_texts(cell))
    if not isinstance(cell, Mapping):
        raise RowError(
            'its choices are not a list such as ["red", "blue"]; write one, or name several '
            "columns with `--map choices=A,B`"
        )
    cell = {key: structured(v) if hasattr(v, "tolist") else v for key, v in cell.items()}
    texts = cell.get("text", cell.get("choices"))
    if isinstance(texts, list | tuple):
        labels = tuple(cell_text("label", label) for label in cell.get("label") or ())
        marks = cell.get("labels")
        if any(len(beside) != len(texts) for beside in (labels, marks) if beside):
            raise RowError("its choices and their labels differ in number")
        return Choices(_texts(texts), labels, _marked(marks) if marks else None)
    # Parquet gives each row every key that any has.
    cell = {str(key): value for key, value in cell.items() if value is not None}
    are_letters = has_answer and all(len(key) == 1 for key in cell)
    if not are_letters and (marked := _marked(list(cell.values()))) is not None:
        return Choices(_texts(list(cell)), marked=marked)
    return Choices(_texts(list(cell.values())), labels=tuple(cell))


def _texts(cells: Sequence[Any]) -> tuple[str, ...]:
    return tuple(cell_text("choices", str(c) if isinstance(c, bool) else c) for c in cells)


def _marked(marks: Sequence[Any]) -> tuple[int, ...] | None:
    truths = [_MARKS.get(str(mark).lower()) for mark in marks]
    return None if None in truths else tuple(n for n, truth in enumerate(truths) if truth)


def _by_index(first: int) -> Callable[[Choices, str], int | None]:
    def find(choices: Choices, answer: str) -> int | None:
        index = int(match[1]) - first if (match := _INDEX.fullmatch(answer)) else -1
        return index if 0 <= index < len(choices.texts) else None

    return find


def _by_letter(choices: Choices, answer: str) -> int | None:
    letters = [label.upper() for label in choices.labels or ascii_uppercase[: len(choices.texts)]]
    letter = match[1].upper() if (match := _LETTER.fullmatch(answer)) else None
    return letters.index(letter) if letter in letters else None


def _by_text(choices: Choices, answer: str) -> int | None:
    texts = [text.strip() for text in choices.texts]
    if answer in texts:
        return texts.index(answer)
    alike = [n for n, text in enumerate(texts) if text.casefold() == answer.casefold()]
    return alike[0] if len(alike) == 1 else None


_READINGS = {
    "index0": ("an index from 0", _by_index(0)),
    "index1": ("an index from 1", _by_index(1)),
    "letter": ("a choice's letter", _by_letter),
    AS_WRITTEN: ("a choice's text", _by_text),
}


def choose_reading(source: str, column: str, rows: Sequence[tuple[Choices, str]]) -> str:
    """Return how to read an answer column: as "index0", "index1", "letter" or "text".

    `rows` has each row's choices and answer. `source` and `column` name the file and the column in
    errors. The reading that fits the most rows is returned. Raises QuerySetError if several fit
    every row but select different choices, unless "letter" fits and every row labels its choices.
    """
    found = {name: [find(*row) for row in rows] for name, (_, find) in _READINGS.items()}
    fitting = [name for name, indices in found.items() if None not in indices]
    if "letter" in fitting and all(choices.labels for choices, _ in rows):
        return "letter"
    if len({tuple(found[name]) for name in fitting}) > 1:
        ways = (f"  {as_options({'answer': f'{column}:{n}'})}  {_READINGS[n][0]}" for n in fitting)
        raise QuerySetError(
            f"In {source}, {column!r} can be read in several ways, which give different right "
            "answers. Choose one:\n" + "\n".join(ways)
        )
    return min(found, key=lambda name: found[name].count(None))


def right_choices(choices: Choices, answer: str, reading: str) -> tuple[int, ...]:
    """Return the indices of a row's correct choices, reading `answer` as `reading` says.

    If `answer` is empty, they are the choices that the row marks as correct. Raises RowError if the
    answer matches no choice, or if there is neither an answer nor usable marks.
    """
    meaning, find = _READINGS[reading]
    if answer:
        if (index := find(choices, answer)) is None:
            raise RowError(
                f"its answer {answer[:40]!r}, read as {meaning} like the rest of the column, is "
                f"none of its {len(choices.texts)} choices"
            )
        # A duplicate of the correct choice is also correct, or it could win the tie.
        return tuple(n for n, text in enumerate(choices.texts) if text == choices.texts[index])
    if choices.marked is None:
        raise RowError("it has no answer; give one, or name its column with `--map answer=COLUMN`")
    if not 0 < len(choices.marked) < len(choices.texts):
        raise RowError("it needs a choice marked 1 and a choice marked 0")
    return choices.marked
