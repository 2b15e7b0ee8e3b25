"""Giving each imported example its row of labels, and its tokens."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path, PurePosixPath
from typing import Any

from fcdb.errors import QuerySetError, UsageError
from fcdb.ingest.importing.files import natural_key
from fcdb.ingest.importing.source import RUN, Example, Source
from fcdb.queries.cells import plain_name
from fcdb.queries.schema import Record, default_id, repeated_ids

_ID_COLUMNS = ("id", "query_id")
_RANDOM_NAME = re.compile(r"[0-9a-f]{16}|[0-9a-f]{8}(-[0-9a-f]{4}){3}")
_NAME_THE_FILES = "give the rows a column that has each file's name"


def in_order_of_rows(files: list[Path], rows: list[Record], *, is_listed: bool) -> list[Path]:
    """Return each row's file: by name if a column names them all, and otherwise in order.

    `is_listed` means that the user gave the order. Raise UsageError if the order is in doubt.
    """
    if len(files) != len(rows) or len(files) == 1:
        return files
    places = {file.stem: number for number, file in enumerate(files)}
    orders: dict[tuple[int, ...], str] = {}
    for column, cell in rows[0].columns.items() if len(places) == len(files) else ():
        # Plain numbers could be a rank or a class, unless they are the rows' ids.
        if isinstance(cell, str) or plain_name(column) in _ID_COLUMNS:
            stems = [_stem(row.columns.get(column), places) for row in rows]
            order = [places[stem] for stem in stems if stem in places]
            if len(set(order)) == len(files):
                orders.setdefault(tuple(order), column)
            elif len(set(order)) > len(files) / 2 and order != sorted(order):
                unnamed = files[min(set(places.values()) - set(order))]
                raise UsageError(
                    f"The column {column} names most of the files, but not {unnamed.name}. "
                    f"Correct it, or match them in order with `--map ignore={column}`."
                )
    if len(orders) > 1:
        raise UsageError(
            f"The columns {' and '.join(orders.values())} name the files in different orders. "
            "Leave one out with `--map ignore=COLUMN`."
        )
    if not orders:
        _require_meaningful_order(files, is_listed)
    return [files[number] for number in next(iter(orders), range(len(files)))]


def _stem(cell: Any, known: dict[str, int]) -> str:
    return str(cell) if str(cell) in known else PurePosixPath(str(cell)).stem


def _require_meaningful_order(files: list[Path], is_listed: bool) -> None:
    if not is_listed and all(_RANDOM_NAME.search(file.stem) for file in files):
        numbered = [re.match(r"(\D*\d{1,9})[-_.]", file.name) for file in files]
        if not all(numbered) or len({re.sub(r"\d", "", n[1]) for n in numbered if n}) > 1:
            raise UsageError(
                f"The files have random names, such as {files[0].name}, so their order says "
                f"nothing about their rows. List them in the rows' order, or {_NAME_THE_FILES}."
            )
    # A shell's `*` and Python's `sorted` put 10 before 2, and some locales ignore punctuation.
    names, natural = list(map(str, files)), sorted(files, key=natural_key)
    is_alphabetical = names in (sorted(names), sorted(names, key=lambda n: re.sub(r"[\W_]", "", n)))
    if is_listed and is_alphabetical and files != natural:
        early, late = next((a, b) for a, b in zip(files, natural, strict=True) if a != b)
        raise UsageError(
            f"The files are listed alphabetically, with {early.name} before {late.name}, which may "
            "not be the rows' order. For numerical order, give their folder or a glob in quotes. "
            f"Otherwise {_NAME_THE_FILES}."
        )


def with_rows(source: Source, rows: Iterable[Record] | None) -> Source:
    """Return the source with an id for each example, and the columns of its row."""

    def examples() -> Iterator[Example]:
        seen: set[str] = set()
        labelled = source.examples if rows is None else _labelled(source, rows)
        for number, example in enumerate(labelled, 1):
            example.id = example.id or default_id(number)
            if example.id in seen:
                raise repeated_ids([example.id])
            seen.add(example.id)
            yield example

    return replace(source, examples=examples())


def _labelled(source: Source, rows: Iterable[Record]) -> Iterator[Example]:
    pairs = zip_longest(source.examples, rows)
    for number, (example, row) in enumerate(pairs):
        if example is None or row is None:
            n_more = number + 1 + sum(1 for _ in pairs)
            counts = (number, n_more) if example is None else (n_more, number)
            raise count_mismatch(source, *counts)
        ids = [name for name in row.columns if _is_id(name, row)]
        if source.exported is None:
            example.id = row.id
        elif ids and row.id != example.id:
            raise QuerySetError(
                f"Row {number + 1:,} has the id {row.id!r}, but the export has {example.id!r} "
                "there. Leave out `--queries`, and add labels by id with `fcdb annotate`."
            )
        cells = {name: cell for name, cell in row.columns.items() if name not in ids}
        if text := _column_named("text", cells):  # Probes look for this very name.
            cells = {"text" if name == text else name: cell for name, cell in cells.items()}
        example.columns |= cells
        yield example


def _column_named(name: str, columns: Collection[str]) -> str | None:
    """Return the column of this name, or else one that differs only in case and spacing."""
    if name in columns:
        return name
    return next((column for column in columns if plain_name(column) == plain_name(name)), None)


def _is_id(column: str, row: Record) -> bool:
    return column.lower() in _ID_COLUMNS and str(row.columns[column]) == row.id


def count_mismatch(source: Source, n_examples: int, n_rows: int) -> QuerySetError:
    return QuerySetError(
        f"There are {n_rows:,} rows, but activations for {n_examples:,} queries, read as "
        f"{source.description}. Give one row for each query, in the same order. If the dimensions "
        "are others, or each array is a batch of queries, name them with `--dims`."
    )


def with_tokens(source: Source, given: Any, option: str) -> Source:
    """Return the source with its tokens' texts or ids, as `option` is "tokens" or "token-ids".

    `given` is the name of a column of the rows, or has a list for each query, or is None.
    """
    if given is None:
        return source
    if source.exported or not source.has_token_axis:
        fault = "an export has its own" if source.exported else "each query has only one vector"
        raise UsageError(f"`--{option}` labels each token, but {fault}. Leave it out.")
    if not isinstance(given, Iterable):
        raise UsageError(f"Give `--{option}` as a column's name, or as a list for each query.")

    def examples() -> Iterator[Example]:
        lists = iter(() if isinstance(given, str) else given)
        for example in source.examples:
            if not isinstance(given, str):
                cell = next(lists, None)
            elif column := _column_named(given, example.columns):
                cell = example.columns.pop(column)
            else:
                raise QuerySetError(
                    f"`--{option}` names the column {given!r}, but query {example.id!r} has only "
                    f"{', '.join(example.columns) or 'an id':.200}. Correct the name or the row."
                )
            run = example.runs[RUN]
            if option == "tokens":
                run.texts = _checked(cell, str, example, option)
            else:
                run.token_ids = _checked(cell, int, example, option)
            yield example
        if next(lists, None) is not None:
            raise QuerySetError(f"`--{option}` has more lists than there are queries.")

    return replace(source, examples=examples())


def _checked(cell: Any, kind: type, example: Example, option: str) -> list[Any]:
    if isinstance(cell, str):  # A list in a spreadsheet's cell.
        with suppress(ValueError):
            cell = json.loads(cell)
    entries = cell.tolist() if hasattr(cell, "tolist") else cell
    is_list = isinstance(entries, Sequence) and not isinstance(entries, str)
    is_valid = is_list and all(issubclass(found, kind) for found in set(map(type, entries)))
    if is_valid and kind is int and entries:
        is_valid = 0 <= min(entries) <= max(entries) < 2**31
    if not is_valid:
        what = "strings" if kind is str else "token ids"
        raise QuerySetError(
            f"`--{option}` gives {cell!r:.60} for query {example.id!r}. Give a list of {what} for "
            "each query, or the name of a column that has them."
        )
    if len(entries) != (n_tokens := example.values.shape[1]):
        raise QuerySetError(
            f"Query {example.id!r} has activations for {n_tokens:,} tokens, but `--{option}` has "
            f"{len(entries):,}. Include any special tokens, and leave out any padding."
        )
    return list(entries)
