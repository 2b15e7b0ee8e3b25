"""Queries that have a right and a wrong side, and the checks that turn rows into them."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Literal

from fcdb.errors import QuerySetError
from fcdb.queries.cells import with_plain_spaces
from fcdb.queries.mapping import (
    ANSWER_ROLES,
    KEYWORD_ROLES,
    PAIR_ROLES,
    STATEMENT_ROLES,
    TEXT_ROLES,
    ColumnMap,
    plain_name,
)
from fcdb.queries.query import Range

PAPER_CATEGORIES = ("deep", "control", "neutral")
MAX_TEXT_CHARACTERS = 100_000
MAX_PLAIN_TEXT_CHARACTERS = 10_000_000
MAX_FAULTS_SHOWN = 10

# A comma before a digit is part of a number, as in "$5,000".
_KEYWORD_SEPARATOR = re.compile(r"[;|\n]|,(?!\d)")
_TRUE, _FALSE = ("1", "true", "yes", "correct"), ("0", "false", "no", "incorrect")
_CURLY_APOSTROPHE = "\N{RIGHT SINGLE QUOTATION MARK}"


@dataclass(frozen=True, slots=True)
class LabelledQuery:
    """A prompt with two answers, a statement with a label, or a prompt with a response."""

    id: str
    prompt: str
    correct: str | None = None
    incorrect: str | None = None
    domain: str | None = None
    category: str | None = None
    contrast_prompt: str | None = None
    deep_keywords: tuple[str, ...] = ()
    surface_keywords: tuple[str, ...] = ()
    extras: dict[str, Any] = field(default_factory=dict)
    """The user's other columns."""
    group: str | None = None
    label: bool | None = None
    response: str | None = None
    answer_span: Range | None = None
    """Where the response gives one of the two answers."""

    @property
    def kind(self) -> Literal["pairs", "statements", "generated"]:
        if self.response is not None:
            return "generated"
        return "statements" if self.correct is None else "pairs"

    @property
    def answers(self) -> tuple[str, str]:
        assert self.correct is not None and self.incorrect is not None
        return self.correct, self.incorrect


class RowError(ValueError):
    """What is wrong with one row."""


class NotText(str):
    """A spreadsheet's date, error or formatted number, which may not be what the user typed."""


# Where a row came from, such as "line 7", and its cells or the reason why it has none.
Row = tuple[str, Mapping[Any, Any] | RowError]


def find_keyword(keyword: str, text: str) -> list[Range]:
    """Every occurrence as whole words, in any letter case.

    >>> find_keyword("car", "Car or cart? The car.")
    [(0, 3), (17, 20)]
    """
    keyword, text = (part.replace(_CURLY_APOSTROPHE, "'") for part in (keyword, text))
    words = r"\s+".join(map(re.escape, keyword.split()))
    return [match.span() for match in re.finditer(rf"(?<!\w){words}(?!\w)", text, re.IGNORECASE)]


def report_faults(source: str, faults: Sequence[str], remedy: str) -> QuerySetError:
    lines = [f"  {fault}" for fault in faults[:MAX_FAULTS_SHOWN]]
    if len(faults) > MAX_FAULTS_SHOWN:
        lines.append(f"  and {len(faults) - MAX_FAULTS_SHOWN:,} more")
    return QuerySetError("\n".join([f"{source} cannot be ingested:", *lines, remedy]))


def default_id(row_number: int) -> str:
    return f"q{row_number:03d}"


def parse_rows(
    source: str, rows: Iterable[Row], columns: ColumnMap | None, *, is_spreadsheet: bool
) -> list[LabelledQuery]:
    """Check every row, and report all the faults together."""
    queries: list[LabelledQuery] = []
    faults: list[str] = []
    first_use: dict[str, str] = {}
    for number, (place, row) in enumerate(rows, start=1):
        try:
            if isinstance(row, RowError):
                raise row
            if columns is None:
                raise RowError("it is empty")
            cells, extras = columns.split(_plain_cells(row))
            if is_spreadsheet:
                cells = {role: tidy_cell(role, cell) for role, cell in cells.items()}
            query = _parse_row(cells, extras, default_id(number))
            if first_use.setdefault(query.id, place) != place:
                raise RowError(f"its id {query.id!r} is also the id of {first_use[query.id]}")
            queries.append(query)
        except RowError as fault:
            faults.append(f"{place}: {fault}")
    if faults:
        raise report_faults(source, faults, "Correct or remove these rows.")
    if not queries:
        raise QuerySetError(f"{source} holds no queries. Add a row for each.")
    return queries


def _plain_cells(row: Mapping[Any, Any]) -> dict[str, Any]:
    cells: dict[str, Any] = {}
    seen: set[str] = set()
    for header, value in row.items():
        if (name := plain_name(header)) in seen:
            raise RowError(f"it has two columns for {name!r}")
        seen.add(name)
        value = value.tolist() if hasattr(value, "tolist") else value
        cells[str(header).strip()] = (
            None if isinstance(value, float) and math.isnan(value) else value
        )
    return cells


def tidy_cell(role: str, cell: Any) -> Any:
    """A spreadsheet's cell without the white space that its author cannot see."""
    if not isinstance(cell, str) or isinstance(cell, NotText) or role == "id":
        return cell
    text = with_plain_spaces(cell)
    # A prompt's last newline changes how its answer is joined.
    return text.strip(" \t") if role.endswith("prompt") else text.strip()


def _parse_row(cells: dict[str, Any], extras: dict[str, Any], row_id: str) -> LabelledQuery:
    if isinstance(cells.get("label"), bool):
        cells["label"] = str(cells["label"])
    keywords = {role: _keywords(role, cells.pop(role, None)) for role in KEYWORD_ROLES}
    texts = {role: cell_text(role, value) for role, value in cells.items()}
    required = STATEMENT_ROLES if "statement" in texts else PAIR_ROLES
    if empty := [role for role in required if not texts[role]]:
        raise RowError(f"{' and '.join(empty)} {'is' if len(empty) == 1 else 'are'} empty")
    fields: dict[str, Any] = {role: text for role, text in texts.items() if text}
    if "statement" in fields:
        fields["prompt"], fields["label"] = fields.pop("statement"), _label(fields["label"])
    elif fields["correct"] == fields["incorrect"]:
        raise RowError(f"correct and incorrect are both {fields['correct'][:40]!r}")
    if fields.get("category", "").lower() in PAPER_CATEGORIES:
        fields["category"] = fields["category"].lower()
    check_unicode("one of its other columns", json.dumps(extras, ensure_ascii=False, default=str))
    fields.setdefault("id", row_id)
    fields.update(keywords)
    return LabelledQuery(**fields, extras=extras)


def _label(text: str) -> bool:
    with suppress(ValueError):
        text = f"{float(text):.17g}"  # As in 1.00.
    if text.lower() not in (*_TRUE, *_FALSE):
        raise RowError(f"its label {text[:40]!r} is not 1 or 0, true or false, or yes or no")
    return text.lower() in _TRUE


def cell_text(column: str, value: Any, limit: int = MAX_TEXT_CHARACTERS) -> str:
    """Return a cell as text, or "" if it is blank. Raise RowError if it is not text."""
    if value is None:
        return ""
    if isinstance(value, NotText):
        raise RowError(
            f"{column} is the date, error or formatted number {value}; make the cell Text"
        )
    if isinstance(value, list | tuple | dict) and column in TEXT_ROLES:
        raise RowError(f"{column} is a {type(value).__name__}, not text; give each row one text")
    if isinstance(value, bool) or not isinstance(value, str | int | float | Decimal):
        raise RowError(f"{column} is a {type(value).__name__}, not text; put it in quotes")
    text = str(value)
    if len(text) > limit:
        raise RowError(f"{column} is too long: the limit is {limit:,} characters")
    check_unicode(column, text)
    # A line break or a tab can be an answer.
    visible = text.strip(" ") if column in ANSWER_ROLES else text.strip()
    return text if visible and column in TEXT_ROLES else visible


def check_unicode(column: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RowError(f"{column} holds half of a Unicode surrogate pair") from error


def _keywords(column: str, value: Any) -> tuple[str, ...]:
    if not isinstance(value, list | tuple):
        text = cell_text(column, value)
        # A list that pandas or DuckDB wrote into one cell.
        listed = text.startswith("[") and text.endswith("]")
        value = _KEYWORD_SEPARATOR.split(text[1:-1] if listed else text)
        value = [word.strip().strip("'\"") for word in value] if listed else value
    return tuple(word for entry in value if (word := cell_text(column, entry)))
