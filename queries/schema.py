"""What a query is, and the checks that turn rows into queries."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fcdb.errors import QuerySetError

REQUIRED = ("prompt", "correct", "incorrect")
KEYWORD_COLUMNS = ("deep_keywords", "surface_keywords")
COLUMNS = (*REQUIRED, "id", "domain", "category", "contrast_prompt", *KEYWORD_COLUMNS)
PAPER_CATEGORIES = ("deep", "control", "neutral")
MAX_TEXT_CHARACTERS = 100_000
MAX_FAULTS_SHOWN = 10

# A prompt's last newline changes how its answer is joined, so only spaces are trimmed.
_OUTER_SPACES = " \t\N{NO-BREAK SPACE}"
# A comma before a digit is part of a number, as in "$5,000".
_KEYWORD_SEPARATOR = re.compile(r"[;|\n]|,(?!\d)")


@dataclass(frozen=True, slots=True)
class Query:
    id: str
    prompt: str
    correct: str
    incorrect: str
    domain: str | None = None
    category: str | None = None
    contrast_prompt: str | None = None
    deep_keywords: tuple[str, ...] = ()
    surface_keywords: tuple[str, ...] = ()
    extras: dict[str, Any] = field(default_factory=dict)
    """The user's other columns."""


class RowError(ValueError):
    """What is wrong with one row."""


# Where a row came from, such as "line 7", and its cells or the reason why it has none.
Row = tuple[str, Mapping[Any, Any] | RowError]


def column_name(header: object) -> str:
    """fcdb's name for one of its own columns, however it was typed. Other names stay.

    >>> [column_name(name) for name in (" Prompt", "Deep Keywords", "query_id", "Year")]
    ['prompt', 'deep_keywords', 'id', 'Year']
    """
    name = str(header).strip()
    plain = re.sub(r"[\s-]+", "_", name.lower())
    return "id" if plain == "query_id" else plain if plain in COLUMNS else name


def missing_columns(source: str, found: Sequence[str]) -> QuerySetError:
    missing = ", ".join(name for name in REQUIRED if name not in found)
    listed = ", ".join(repr(name[:40]) for name in found[:30]) or "none"
    return QuerySetError(
        f"{source} lacks the columns {missing}. Its columns are: {listed}. "
        "Name the columns that hold the question and its answers prompt, correct and incorrect."
    )


def report_faults(source: str, faults: Sequence[str], remedy: str) -> QuerySetError:
    lines = [f"  {fault}" for fault in faults[:MAX_FAULTS_SHOWN]]
    if len(faults) > MAX_FAULTS_SHOWN:
        lines.append(f"  and {len(faults) - MAX_FAULTS_SHOWN:,} more")
    return QuerySetError("\n".join([f"{source} cannot be ingested:", *lines, remedy]))


def parse_rows(source: str, rows: Iterable[Row]) -> list[Query]:
    """Check every row, and report all the faults together."""
    queries: list[Query] = []
    faults: list[str] = []
    columns: dict[str, None] = {}
    first_use: dict[str, str] = {}
    for number, (place, row) in enumerate(rows, start=1):
        try:
            if isinstance(row, RowError):
                raise row
            cells = _named_cells(row)
            columns |= dict.fromkeys(cells)
            query = _parse_row(cells, default_id=f"q{number:03d}")
            if first_use.setdefault(query.id, place) != place:
                raise RowError(f"its id {query.id!r} is also the id of {first_use[query.id]}")
            queries.append(query)
        except RowError as fault:
            faults.append(f"{place}: {fault}")
    if columns and not columns.keys() >= set(REQUIRED):
        raise missing_columns(source, list(columns))
    if faults:
        raise report_faults(source, faults, "Correct or remove these rows.")
    if not queries:
        raise QuerySetError(f"{source} holds no queries. Add a row for each.")
    return queries


def _named_cells(row: Mapping[Any, Any]) -> dict[str, Any]:
    cells: dict[str, Any] = {}
    seen: set[str] = set()
    for header, value in row.items():
        name = column_name(header)
        if name.lower() in seen:  # SQL ignores letter case.
            raise RowError(f"it has two columns for {name!r}")
        seen.add(name.lower())
        value = value.tolist() if hasattr(value, "tolist") else value
        cells[name] = None if isinstance(value, float) and math.isnan(value) else value
    return cells


def _parse_row(cells: dict[str, Any], default_id: str) -> Query:
    texts = {name: _text(name, cells.get(name)) for name in COLUMNS if name not in KEYWORD_COLUMNS}
    if empty := [name for name in REQUIRED if not texts[name]]:
        raise RowError(f"{' and '.join(empty)} {'is' if len(empty) == 1 else 'are'} empty")
    if texts["correct"] == texts["incorrect"]:
        raise RowError(f"correct and incorrect are both {texts['correct'][:40]!r}")
    category = texts["category"]
    extras = {name: value for name, value in cells.items() if name not in COLUMNS}
    _check_unicode("one of its other columns", json.dumps(extras, ensure_ascii=False, default=str))
    return Query(
        id=texts["id"] or default_id,
        prompt=texts["prompt"],
        correct=texts["correct"],
        incorrect=texts["incorrect"],
        domain=texts["domain"] or None,
        category=category.lower() if category.lower() in PAPER_CATEGORIES else category or None,
        contrast_prompt=texts["contrast_prompt"] or None,
        deep_keywords=_keywords("deep_keywords", cells.get("deep_keywords")),
        surface_keywords=_keywords("surface_keywords", cells.get("surface_keywords")),
        extras=extras,
    )


def _text(column: str, value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise RowError(f"{column} is a {type(value).__name__}, not text; put it in quotes")
    text = str(value)
    if len(text) > MAX_TEXT_CHARACTERS:
        raise RowError(f"{column} is too long: the limit is {MAX_TEXT_CHARACTERS:,} characters")
    _check_unicode(column, text)
    keeps_newlines = column.endswith("prompt") and not text.isspace()
    return text.strip(_OUTER_SPACES) if keeps_newlines else text.strip()


def _check_unicode(column: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RowError(f"{column} holds half of a Unicode surrogate pair") from error


def _keywords(column: str, value: Any) -> tuple[str, ...]:
    if not isinstance(value, list | tuple):
        text = _text(column, value)
        # A list that pandas or DuckDB wrote into one cell.
        listed = text.startswith("[") and text.endswith("]")
        value = _KEYWORD_SEPARATOR.split(text[1:-1] if listed else text)
        value = [word.strip().strip("'\"") for word in value] if listed else value
    return tuple(word for entry in value if (word := _text(column, entry)))
