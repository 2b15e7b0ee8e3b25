"""Turning rows into labelled queries: pairs of answers, multiple choice and statements."""

import json
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from os.path import commonprefix
from typing import Any, NamedTuple

from fcdb.errors import QuerySetError
from fcdb.queries.cells import JsonNumber, as_text, plain_name, structured
from fcdb.queries.choices import MAX_CHOICES, Choices, choose_reading, read_choices, right_choices
from fcdb.queries.formats import ParsedRows
from fcdb.queries.mapping import ColumnMap
from fcdb.queries.messages import is_chat, is_turn, take_chat
from fcdb.queries.numbers import is_missing, read_number_columns
from fcdb.queries.roles import (
    ANSWER_LIST_ROLES,
    ANSWER_ROLES,
    FILL,
    KEYWORD_ROLES,
    MESSAGES,
    PAIR_ROLES,
    SENTENCE_ROLES,
    TOOLS,
    UserMap,
    as_options,
)
from fcdb.queries.schema import (
    PAPER_CATEGORIES,
    LabelledQuery,
    RowError,
    cell_text,
    check_unicode,
    default_id,
    filled,
    report_faults,
    tidy_cell,
)

# A comma before a digit is part of a number, as in "$5,000".
_KEYWORD_SEPARATOR = re.compile(r"[;|\n]|,(?!\d)")
_TRUE, _FALSE = ("1", "true", "yes", "correct"), ("0", "false", "no", "incorrect")
_WHOLE_WORDS = re.compile(r".*\S(?=\s)", re.DOTALL)
_PROMPT_ROLES = ("prompt", "contrast_prompt", "statement")


class _Parsed(NamedTuple):
    """A parsed row. Its multiple-choice answer is resolved once the whole column is read."""

    query: LabelledQuery
    choices: Choices | None
    answer: str


def parse_rows(
    source: str, table: ParsedRows, columns: ColumnMap | None, user: UserMap
) -> list[LabelledQuery]:
    """Convert rows to labelled queries, and report all the invalid rows in one error.

    `source` names the input in messages. `columns` says which columns supply each role, such as the
    prompt, and is None if the rows are empty. `user` holds the user's `--map` options.
    """
    parsed: list[tuple[str, _Parsed]] = []
    faults: list[str] = []
    first_use: dict[str, str] = {}
    remedy = "Correct or remove these rows."
    for number, (place, row) in enumerate(table.rows, start=1):
        try:
            if isinstance(row, RowError):
                raise row
            if columns is None:
                raise RowError("it is empty")
            cells, extras = columns.split(_plain_cells(row))
            if table.is_spreadsheet:
                cells = {role: _parse_spreadsheet_cells(role, cells[role], user) for role in cells}
            entry = _parse_row(cells, extras, columns, user, default_id(number))
            if (first := first_use.setdefault(entry.query.id, place)) != place:
                option = as_options({"ignore": columns.columns["id"]})
                remedy = f"Correct or remove these rows. To have them numbered, use {option}."
                raise RowError(f"its id {entry.query.id!r} is also the id of {first}")
            parsed.append((place, entry))
        except RowError as fault:
            faults.append(f"{place}: {fault}")
    queries = [entry.query for _, entry in parsed]
    if columns and "choices" in columns.columns and not faults:
        answered = [(e.choices, e.answer) for _, e in parsed if e.choices and e.answer]
        column = columns.columns.get("answer", "answer")
        reading = user.readings.get("answer") or choose_reading(source, column, answered)
        for number, (place, (query, choices, answer)) in enumerate(parsed):
            try:
                assert choices is not None
                right = right_choices(choices, answer, reading)
                queries[number] = replace(query, right_choices=right)
            except RowError as fault:
                faults.append(f"{place}: {fault}")
    if faults:
        raise report_faults(source, faults, remedy)
    if not queries:
        raise QuerySetError(f"{source} holds no queries. Add a row for each.")
    if table.is_spreadsheet:
        rows = [(place, entry.query.extras) for place, entry in parsed]
        read_number_columns(source, rows, table.separator, user)
    else:
        _restore_json([query.extras for query in queries])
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


def _parse_spreadsheet_cells(role: str, cells: Mapping[str, Any], user: UserMap) -> dict[str, Any]:
    """Trim a role's spreadsheet cells, and parse any that hold a chat into turns.

    `role` is what the cells supply, such as "prompt", and `cells` is keyed by column. Nothing is
    parsed if `user`, the user's column mapping, says how to read that role.
    """
    tidied = {name: tidy_cell(role, cell) for name, cell in cells.items()}
    if role not in (*PAIR_ROLES, *SENTENCE_ROLES) or role in user.readings:
        return tidied
    parsed = {name: structured(cell) for name, cell in tidied.items()}
    return tidied | {name: cell for name, cell in parsed.items() if is_chat(cell) or is_turn(cell)}


def _parse_row(
    cells: dict[str, dict[str, Any]],
    extras: dict[str, Any],
    columns: ColumnMap,
    user: UserMap,
    row_id: str,
) -> _Parsed:
    answer = _text("answer", cells.pop("answer", {}))
    choices = None
    if "choices" in cells:
        choices = read_choices(cells.pop("choices"), has_answer=bool(answer))
    fields: dict[str, Any] = {"id": row_id, "choices": choices.texts if choices else ()}
    for role in cells.keys() & KEYWORD_ROLES:
        fields[role] = _keywords(role, *cells.pop(role).values())
    if cells.keys() >= {*ANSWER_LIST_ROLES}:
        fields |= _answer_lists({role: cells.pop(role) for role in ANSWER_LIST_ROLES})
    if chat := take_chat(cells, extras, user, is_dialogue=columns.is_preference):
        fields["chat"], extras[MESSAGES] = chat, as_text(chat.turns)
        extras |= {TOOLS: as_text(chat.tools)} if chat.tools else {}
    fields |= _text_fields(cells, [*columns.required, *PAIR_ROLES] if chat else columns.required)
    check_unicode("one of its other columns", json.dumps(extras, ensure_ascii=False, default=str))
    return _Parsed(LabelledQuery(**fields, extras=extras), choices, answer)


def _text_fields(cells: dict[str, dict[str, Any]], required: Sequence[str]) -> dict[str, Any]:
    """Return the LabelledQuery fields for `cells`, which are keyed by role and then by column.

    Raises RowError if a role in `required` has an empty text, or the two answers are the same.
    """
    texts = {role: _text(role, cells[role]) for role in cells if role != FILL}
    texts |= {
        role: filled(texts[role], cells.get(FILL, {})) for role in texts.keys() & _PROMPT_ROLES
    }
    if empty := [role for role in dict.fromkeys(required) if texts.get(role) == ""]:
        raise RowError(f"{' and '.join(empty)} {'is' if len(empty) == 1 else 'are'} empty")
    fields: dict[str, Any] = {role: text for role, text in texts.items() if text}
    for right, wrong in (ANSWER_ROLES, SENTENCE_ROLES):
        if right in fields and fields[right] == fields[wrong]:
            raise RowError(f"{right} and {wrong} are both {fields[right][:40]!r}")
    if "correct_sentence" in fields:
        fields |= split_sentences(*map(fields.pop, SENTENCE_ROLES))
    if "statement" in fields:
        fields["prompt"], fields["label"] = fields.pop("statement"), _label(fields["label"])
    if fields.get("category", "").lower() in PAPER_CATEGORIES:
        fields["category"] = fields["category"].lower()
    return fields


def _text(role: str, cells: Mapping[str, Any]) -> str:
    """Join the cells that supply one `role`, such as "prompt", into a text with a line for each.

    `cells` is keyed by column. Raise RowError if one cannot be read as a single text.
    """
    lines = []
    for column, cell in cells.items():
        if isinstance(cell, list | tuple) and role in (*ANSWER_ROLES, "answer"):
            if len(cell) > 1:
                raise RowError(
                    f"{column} is a list of {len(cell)} answers; keep one text, or take the "
                    f"first with {as_options({role: f'{column}.0'})}"
                )
            cell = next(iter(cell), None)
        is_truth = isinstance(cell, bool) and role in ("label", "answer")
        lines.append(cell_text(role, str(cell) if is_truth else cell))
    return "\n".join(filter(None, lines))


def split_sentences(correct: str, incorrect: str) -> dict[str, str]:
    """Split two sentences into a prompt (their common first words) and two answers.

    >>> split_sentences("The keys are here.", "The key are here.")
    {'prompt': 'The', 'correct': ' keys are here.', 'incorrect': ' key are here.'}
    """
    shared = commonprefix([correct.rstrip(), incorrect.rstrip()])  # noqa: RUF071
    opening = match[0] if (match := _WHOLE_WORDS.match(shared)) else ""
    rests = (sentence.removeprefix(opening) for sentence in (correct, incorrect))
    return {"prompt": opening, **dict(zip(ANSWER_ROLES, rests, strict=True))}


def _label(text: str) -> bool:
    with suppress(ValueError):
        text = f"{float(text):.17g}"  # As in 1.00.
    if text.lower() not in (*_TRUE, *_FALSE):
        raise RowError(f"its label {text[:40]!r} is not 1 or 0, true or false, or yes or no")
    return text.lower() in _TRUE


def _keywords(role: str, *cells: Any) -> tuple[str, ...]:
    entries: list[Any] = []
    for cell in cells:
        if isinstance(cell, list | tuple):
            entries += cell
        elif (text := cell_text(role, cell)).startswith("[") and text.endswith("]"):
            # A list that pandas or DuckDB wrote into one cell.
            entries += (word.strip().strip("'\"") for word in _KEYWORD_SEPARATOR.split(text[1:-1]))
        else:
            entries += _KEYWORD_SEPARATOR.split(text)
    return tuple(word for entry in entries if (word := cell_text(role, entry)))


def _answer_lists(cells: Mapping[str, Mapping[str, Any]]) -> dict[str, tuple[str, ...]]:
    """Read the lists of true and false answers, which are written as lists of keywords are."""
    lists = {role: _keywords(role, *cells[role].values()) for role in cells}
    if empty := [role for role, words in lists.items() if not words]:
        raise RowError(f"{empty[0]} is empty")
    [(word, count)] = Counter(word for words in lists.values() for word in words).most_common(1)
    if count > 1:
        raise RowError(f"{word[:40]!r} is listed {count} times among its answers")
    if sum(map(len, lists.values())) > MAX_CHOICES:
        raise RowError(f"it has more than {MAX_CHOICES:,} answers")
    return lists


def _restore_json(rows: list[dict[str, Any]]) -> None:
    for row in rows:
        row.update(_json_value(row))
    # A column with any text is text in every row, also in those that a later ingest adds.
    cells = (cell for row in rows for cell in row.items())
    texts = {name for name, cell in cells if isinstance(cell, str) and not is_missing(cell)}
    for row in rows:
        for name in texts & row.keys():
            if type(row[name]) in (int, float):
                row[name] = str(row[name])


def _json_value(cell: Any) -> Any:
    if isinstance(cell, dict):
        return {name: _json_value(value) for name, value in cell.items()}
    if isinstance(cell, list):
        return [_json_value(value) for value in cell]
    return json.loads(cell) if isinstance(cell, JsonNumber) else cell
