"""Load query sets from files, Python objects or the built-in sets, and export pairs."""

import csv
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TextIO, TypeAlias

from fcdb.errors import QuerySetError, UsageError
from fcdb.queries.cells import flattened, plain_name
from fcdb.queries.files import file_format, find_files, is_conll
from fcdb.queries.formats import IsHeader, require_size
from fcdb.queries.labelled import parse_rows
from fcdb.queries.mapping import (
    CHOICE_BY_NUMBER,
    CHOICES_IN_ONE,
    OWN,
    ColumnMap,
    absent_columns,
    candidates,
    choose,
    fits_a_layout,
    is_texts_header,
    list_columns,
    question_roles,
    require_columns,
    unlabelled_roles,
)
from fcdb.queries.misreads import (
    require_lines_of_prose,
    require_meant_as_text,
    require_whole_prompts,
)
from fcdb.queries.records import RecordStream
from fcdb.queries.roles import (
    ANSWER,
    ANSWER_LIST_ROLES,
    INPUT_IDS,
    KEYWORD_ROLES,
    MESSAGES,
    OPTIONAL_ROLES,
    PAIR_ROLES,
    SENTENCE_ROLES,
    SPANS,
    SURPRISE_ROLES,
    TEXT,
    WORDS,
    Map,
    UserMap,
)
from fcdb.queries.schema import LabelledKind, LabelledQuery, Message, Record, Row
from fcdb.queries.streams import (
    RowStream,
    column_names,
    reshaped,
    stream_file,
    stream_object,
)
from fcdb.queries.token_columns import TokenColumns, found_roles, is_tokens_header, unused_hint

RecordKind = Literal["texts", "token_ids", "chats", "records"]

if TYPE_CHECKING:
    import pandas as pd

QuerySource: TypeAlias = """(
    str | os.PathLike[str] | pd.DataFrame | Iterable[Mapping[str, Any]] | Iterable[str | None]
    | Iterable[list[Message]]
)"""
BUILTIN = "builtin:"
_MODEL_WRITTEN = "which a language model wrote and no expert has checked"
# What a report says about the queries of each built-in set.
BUILTIN_ORIGINS = {
    "builtin:facts": f"They are fcdb's set of plain facts, {_MODEL_WRITTEN}.",
    "builtin:surprise": f"They are fcdb's set of categories and members, {_MODEL_WRITTEN}.",
    "builtin:constraints": "They are fcdb's set on finance, medicine and transport, "
    f"{_MODEL_WRITTEN}.",
}
DEFAULT_SET = "constraints"
_BUILTIN_FOLDER = Path(__file__).parent / "builtin"
_RECORD_ROLES = ("id", "ignore", "rows", "verbatim", "decimal")
_LAYOUT_NAMES = {
    "texts": "plain texts",
    "token_ids": "token ids",
    "chats": "chats",
    "records": "records",
}

_COLUMNS = ("id", "domain", "category", *PAIR_ROLES, "contrast_prompt", *KEYWORD_ROLES)


@dataclass(frozen=True)
class LabelledSet:
    """A validated, in-memory list of labelled queries: pairs, choices or statements."""

    queries: list[LabelledQuery]
    mapping: str = OWN
    """A description of how the columns were mapped to roles."""
    stem: str | None = None
    """The source file's name without its suffix, or the source folder's name."""
    template: str | None = None
    """The prompt template that the set needs or is meant for, if any."""
    builtin: str | None = None
    """The set's name, such as `builtin:facts`, if it ships with fcdb."""

    @property
    def kind(self) -> LabelledKind:
        return self.queries[0].kind


@dataclass(frozen=True)
class RecordSet:
    """A stream of plain texts, chats or general rows. It can be iterated only once."""

    queries: Iterable[Record]
    kind: RecordKind
    mapping: str
    """A description of how the columns were mapped to roles."""
    stem: str | None = None
    """The source file's name without its suffix, or the source folder's name."""
    template: str | None = None
    builtin: None = None
    answers: str | None = None
    """The column of accepted answers, if the texts or chats are open questions."""


# A test of `kind`, or `isinstance`, tells a type checker which of the two it is.
QuerySet: TypeAlias = LabelledSet | RecordSet


def builtin_queries(name: str = DEFAULT_SET) -> list[LabelledQuery]:
    """Return a set of model-written queries that ships with fcdb.

    Parameters
    ----------
    name
        "constraints", "facts" or "surprise".

    Returns
    -------
    The queries, sorted by id.
    """
    return _builtin_set(name).queries


def _builtin_set(name: str) -> LabelledSet:
    names = sorted(path.name for path in _BUILTIN_FOLDER.iterdir() if path.is_dir())
    if name not in names:
        choices = " or ".join(BUILTIN + known for known in names)
        raise UsageError(f"There is no set {BUILTIN + name!r}. Choose {choices}.")
    source = _open(_BUILTIN_FOLDER / name, _header_tests({}), UserMap())
    queries = sorted(_labelled_set(source, UserMap()).queries, key=lambda query: query.id)
    frame = _BUILTIN_FOLDER / f"{name}.template"
    template = frame.read_text("utf-8").removesuffix("\n") if frame.exists() else "raw"
    stem = None if name == DEFAULT_SET else name
    return LabelledSet(queries, stem=stem, template=template, builtin=BUILTIN + name)


def load_queries(source: "QuerySource | QuerySet | None", map: Map | None = None) -> QuerySet:
    """Load labelled queries, texts, token ids or chats, detecting the layout from the first rows.

    Parameters
    ----------
    source
        A file, a folder, a glob, a DataFrame, a Hugging Face Dataset, or an iterable of dicts,
        strings or chats. It may also be "builtin:facts", "builtin:surprise", or None for
        "builtin:constraints".
    map
        The column for each role, where the columns' names do not say, as in {"prompt": "Question"}
        or {"text": "body"}. Add ":text" to a column's name to read it as text even if it looks like
        ids, indices or lists.

    Returns
    -------
    A LabelledSet, which is held in memory, or a RecordSet, which streams texts or chats.

    Examples
    --------
    >>> texts = load_queries(["The Seine flows through Paris."])
    >>> texts.kind, list(texts.queries)
    ('texts', [Record(id='q001', columns={'text': 'The Seine flows through Paris.'})])
    """
    user = UserMap.of(map)
    if isinstance(source, QuerySet):
        return source
    source = BUILTIN + DEFAULT_SET if source is None else source
    if isinstance(source, str | os.PathLike) and (name := os.fspath(source)).startswith(BUILTIN):
        if map:
            raise UsageError("`--map` describes a file of your own. Give that with `--queries`.")
        return _builtin_set(name.removeprefix(BUILTIN))
    return _query_set(_open(source, _header_tests(user.columns | user.token_columns), user), user)


def load_prompts(source: "QuerySource | QuerySet | None", map: Map | None = None) -> QuerySet:
    """Load what `load_queries` does, or else open questions with their accepted answers."""
    is_builtin = isinstance(source, str | os.PathLike) and os.fspath(source).startswith(BUILTIN)
    if source is None or is_builtin or isinstance(source, QuerySet):
        return load_queries(source, map)
    answer: dict[str, str] = {}
    if isinstance(map, Mapping) and ANSWER in map and map.keys() & {TEXT, MESSAGES}:
        answer = UserMap.of({ANSWER: map[ANSWER]}).columns
        map = {role: column for role, column in map.items() if role != ANSWER}
    user = UserMap.of(map)
    given = user.columns | answer

    def is_questions_header(names: list[str]) -> bool:
        return question_roles(names, given) is not None

    tests = [*_header_tests(user.columns | user.token_columns), is_questions_header]
    opened = _open(source, tests, user)
    if answer:
        require_columns(opened.name, opened.first.columns, given.values())
    if user.token_columns or not (roles := question_roles(opened.first.columns, given)):
        return _query_set(opened, user)
    answers = roles.pop(ANSWER)
    kind: RecordKind = "chats" if MESSAGES in roles else "texts"
    # An answer such as 1.50 or 007 is compared as it is written.
    user = replace(user, verbatim=user.verbatim | {plain_name(answers)})
    prompts = _record_set(opened, kind, roles, user)
    mapping = str(ColumnMap("open questions", roles | {ANSWER: answers}))
    template = "chat" if kind == "chats" else None
    return replace(prompts, mapping=mapping, template=template, answers=answers)


def _query_set(opened: "_Source", user: UserMap) -> QuerySet:
    first = opened.first
    if of_tokens := _token_roles(opened, user):
        return _token_set(opened, of_tokens, user)
    # A spreadsheet in which no header was found has no rows.
    is_spreadsheet = first.opening.is_spreadsheet or not first.opening.rows
    roles = unlabelled_roles(
        opened.name, first.columns, user.columns, is_spreadsheet=is_spreadsheet
    )
    if roles is None:
        return _labelled_set(opened, user)
    if user.columns.keys().isdisjoint({TEXT, MESSAGES}):
        _require_certain_header(first)
    if MESSAGES in roles:
        return replace(_record_set(opened, "chats", roles, user), template="chat")
    if TEXT not in user.columns and file_format(Path(first.name)) == "text":
        require_lines_of_prose(first.name, first.opening.rows)
    texts = _record_set(opened, "texts", roles, user)
    return replace(texts, mapping=texts.mapping + unused_hint(first.opening.rows))


def load_records(source: "QuerySource | RecordSet", map: Map | None = None) -> RecordSet:
    """Load rows with any columns, without matching them to a query layout.

    Parameters
    ----------
    source
        A file, a folder, a glob, a DataFrame, a Hugging Face Dataset or an iterable of rows.
    map
        Settings for the roles `id`, `ignore`, `rows`, `verbatim` and `decimal`. Other columns keep
        their own names.

    Returns
    -------
    A stream of records, which can be iterated once.

    Examples
    --------
    >>> list(load_records([{"city": "Oslo", "rank": 1}]).queries)
    [Record(id='q001', columns={'city': 'Oslo', 'rank': 1})]
    """
    if others := [role for role in map or () if role not in _RECORD_ROLES]:
        raise UsageError(
            f"Records keep their columns' names, so only {', '.join(_RECORD_ROLES)} can be "
            f"mapped. Remove {others[0]!r}."
        )
    if isinstance(source, RecordSet):
        return source
    user = UserMap.of(map)
    if user.columns:
        header_tests = [_has_column(user.columns["id"])]
    else:
        of_layout, *of_rows = _header_tests({})
        of_rows += [_has_column("id"), _has_column("query_id")]
        # The first line to pass any of these is taken, since a row's `run` is often "text".
        header_tests = [of_layout, lambda names: any(test(names) for test in of_rows), _has_a_name]
    opened = _open(source, header_tests, user)
    if not user.columns:
        _require_certain_header(opened.first)
        _require_named_columns(opened.first)
    return _record_set(opened, "records", user.columns, user)


@dataclass(frozen=True)
class _Source:
    """An opened source of queries: its name, its files, and a stream of rows for each file.

    A Python object has one stream and no files.
    """

    name: str
    stem: str | None
    files: list[Path]
    first: RowStream
    """The stream of the first file that has rows, or of the last file if none has."""
    later: Iterator[RowStream]


def _open(source: QuerySource, header_tests: Sequence[IsHeader], user: UserMap) -> _Source:
    def is_a_row(names: list[str]) -> bool:
        return any(test(names) for test in header_tests if test is not _has_a_name)

    if not isinstance(source, str | os.PathLike):
        stream = reshaped(stream_object(source), user, is_a_row)
        return _Source(stream.name, None, [], stream, iter(()))
    path = Path(source).expanduser()
    files, stem = find_files(path)
    streams = (reshaped(stream_file(file, header_tests), user, is_a_row) for file in files)
    for first in streams:
        if first.opening.rows or (first.columns and not first.opening.is_spreadsheet):
            break
    return _Source(str(path), stem, files, first, streams)


def _header_tests(given: Mapping[str, str]) -> list[IsHeader]:
    for role in (TEXT, MESSAGES, INPUT_IDS, WORDS):
        if role in given:
            return [_has_column(given[role])]
    return [lambda names: bool(candidates(names, given)), is_texts_header, is_tokens_header]


def _token_roles(source: _Source, user: UserMap) -> dict[str, str]:
    """Return the columns of token ids, words, tags and spans, with any text, or nothing.

    Rows that have a text, a chat or a labelled layout are read as that, unless the user maps more.
    """
    first, given = source.first, user.columns | user.token_columns
    has_text = TEXT in map(plain_name, first.columns)
    if is_conll(Path(first.name)) and user.columns.keys() <= {"id"}:
        return ({TEXT: TEXT} if has_text else {}) | {WORDS: WORDS} | given
    if given.keys() & {INPUT_IDS, WORDS}:
        return given
    if SPANS in given and (has_text or TEXT in given):
        return {TEXT: TEXT} | given
    is_other = is_texts_header(first.columns) or fits_a_layout(first.columns, {})
    if is_other or user.columns.keys() - {"id"}:
        return given if user.token_columns else {}
    found = found_roles(first.opening.rows)
    found.pop(SPANS, None)
    if not first.opening.rows and is_tokens_header(first.columns):
        raise QuerySetError(f"{source.name} holds no queries. Add a row for each.")
    return found | given if found or user.token_columns else {}


def _token_set(source: _Source, roles: dict[str, str], user: UserMap) -> RecordSet:
    first = source.first
    if first.columns:
        require_columns(source.name, first.columns, roles.values())
    columns = TokenColumns.of(roles, first.opening.rows)
    own = {role: roles[role] for role in roles.keys() & {"id"}}
    kind: RecordKind = "token_ids" if columns.ids else "texts"
    records = _record_set(source, kind, own | {TEXT: columns.text_column}, user, columns)
    layout = "words with tags" if columns.words else _LAYOUT_NAMES[kind]
    return replace(records, mapping=str(ColumnMap(layout, own | columns.roles)))


def _has_column(column: str) -> IsHeader:
    return lambda names: not absent_columns({plain_name(n): n for n in names}, [column])


def _has_a_name(names: list[str]) -> bool:
    return any(name.strip(" ,;\t|") for name in names)


def _require_certain_header(stream: RowStream) -> None:
    """Raise if the header could be a row of data that happens to hold a word such as `text`.

    That is so if the line above it has at least as many cells, and two or more, unless the header
    fits a layout of labelled queries.
    """
    above, header = stream.opening.above_header, stream.opening.header
    if len(above) >= max(len(header), 2) and not fits_a_layout(header, {}):
        raise QuerySetError(
            f"{stream.name} has two lines that could be its header: {list_columns(above)}, and "
            f"{list_columns(header)}. Remove the lines above the header, or name one of its "
            "columns with `--map`."
        )


def _require_named_columns(stream: RowStream) -> None:
    """Raise if the header has gaps, as a line of group titles above the real header has."""
    header = stream.opening.header
    # pandas writes its index as a first column with no name.
    unnamed = [name for name in stream.columns if name not in (*header, "column1")]
    if stream.opening.is_spreadsheet and unnamed:
        raise QuerySetError(
            f"{stream.name} has no name for {unnamed[0]} in its header, {list_columns(header)}. "
            "Name every column, and remove any lines above the header."
        )


def _require_chat_columns(source: _Source, user: UserMap, *, are_chats: bool) -> None:
    if user.chat_columns and not are_chats:
        raise UsageError(
            "The roles system and tools in `--map` need chats. Give `--map messages=COLUMN` too."
        )
    require_columns(source.name, source.first.columns, user.chat_columns.values())


def _record_set(
    source: _Source,
    kind: RecordKind,
    roles: dict[str, str],
    user: UserMap,
    of_tokens: TokenColumns | None = None,
) -> RecordSet:
    _require_chat_columns(source, user, are_chats=kind == "chats")
    records = RecordStream(chain([source.first], source.later), roles, user, of_tokens)
    if not source.first.opening.rows:
        raise QuerySetError(f"{source.name} holds no queries. Add a row for each.")
    mapping = ColumnMap(_LAYOUT_NAMES[kind], roles | user.chat_columns)
    return RecordSet(records, kind, str(mapping), source.stem)


def _labelled_set(source: _Source, user: UserMap) -> LabelledSet:
    given = user.columns
    rows: list[Row] = []
    header: list[str] = []
    for stream in chain([source.first], source.later):
        if stream.columns and not fits_a_layout(stream.columns, given):
            choose(stream.name, stream.columns, given)  # Raise before reading a whole corpus.
        if not rows and len(source.files) > 1:
            require_size(source.name, sum(f.stat().st_size for f in source.files if f.exists()))
        table = stream.read_whole()
        prefix = f"{stream.name}, " if source.files and stream.name != source.name else ""
        rows += [(prefix + place, row) for place, row in table.rows]
        header += table.header
    table = replace(source.first.opening, rows=rows, header=header)
    columns = column_names(source.name, table)
    # Merged datasets have empty columns, which must not take a role from a filled one.
    filled = _without_empty(columns, rows)
    if candidates(filled, given):
        columns = filled
    # If no row could be read, report the rows' errors instead of the lack of columns.
    column_map = choose(source.name, columns, given) if columns else None
    queries = parse_rows(source.name, table, column_map, user)
    assert column_map is not None
    require_meant_as_text(source.name, queries, column_map, user.readings)
    are_chats = any(query.chat for query in queries)
    _require_chat_columns(source, user, are_chats=are_chats)
    if not are_chats and given.keys().isdisjoint({"prompt", *SENTENCE_ROLES}):
        require_whole_prompts(source.name, queries, column_map)
    return LabelledSet(queries, str(column_map), source.stem, "chat" if are_chats else None)


def _without_empty(columns: Sequence[str], rows: Sequence[Row]) -> list[str]:
    """Drop the columns that are empty in every row, except optional roles and single choices.

    A single choice is a column that holds one option of a multiple-choice question.
    """
    cells = (cell for _, row in rows if isinstance(row, Mapping) for cell in flattened(row).items())
    filled = {str(n) for n, cell in cells if (cell if isinstance(cell, str) else cell is not None)}

    def may_be_empty(name: str) -> bool:
        is_one_choice = CHOICE_BY_NUMBER.fullmatch(name) and not CHOICES_IN_ONE.fullmatch(name)
        return name in OPTIONAL_ROLES or bool(is_one_choice)

    return [name for name in columns if name in filled or may_be_empty(plain_name(name))]


def export_pairs(queries: list[LabelledQuery], file: TextIO, *, as_jsonl: bool) -> None:
    """Write built-in queries to `file` as CSV or JSONL, in a layout that `load_queries` reads."""
    columns: Sequence[str] = _COLUMNS
    lists = KEYWORD_ROLES
    if queries[0].kind == "surprise":
        columns, lists = ("id", "domain", *SURPRISE_ROLES), ANSWER_LIST_ROLES
    rows = [{name: getattr(query, name) for name in columns} | query.extras for query in queries]
    if as_jsonl:
        file.writelines(json.dumps(row) + "\n" for row in rows)
        return
    writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(row | {name: "; ".join(row[name]) for name in lists} for row in rows)
