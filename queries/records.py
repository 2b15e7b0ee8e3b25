"""Convert streamed rows into records, with ids, texts and plain Python values."""

from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

from fcdb.errors import UsageError
from fcdb.queries.cells import by_plain_name, cell_at, plain_name, split_names
from fcdb.queries.formats import ParsedRows
from fcdb.queries.mapping import list_columns, require_columns
from fcdb.queries.messages import complete_chat, read_messages, transcript
from fcdb.queries.numbers import read_number_columns
from fcdb.queries.roles import FILL, MESSAGES, TEXT, TOOLS, UserMap
from fcdb.queries.schema import (
    MAX_PLAIN_TEXT_CHARACTERS,
    Record,
    Row,
    RowError,
    TokenLabels,
    cell_text,
    check_unicode,
    default_id,
    filled,
    plain_value,
    report_faults,
    require_few_columns,
    tidy_cell,
)
from fcdb.queries.streams import RowStream
from fcdb.queries.token_columns import ClassNames, TokenColumns

_REMEDY = "Correct or remove these rows."


class RecordStream:
    """An iterable, for one use, that converts the rows of several `RowStream`s to `Record`s.

    `roles` maps `text` or `messages`, and optionally `id`, to the column that holds it. `user` has
    the user's other column options. The first stream's opening rows are checked at once, and the
    others as they are reached. `of_tokens` reads any columns of token ids or token labels.
    """

    def __init__(
        self,
        streams: Iterator[RowStream],
        roles: Mapping[str, str],
        user: UserMap,
        of_tokens: TokenColumns | None = None,
    ) -> None:
        self._roles, self._user, self._of_tokens = roles, user, of_tokens
        self._class_names: ClassNames = {}
        self._columns: set[Any] = set()
        self._content = next((role for role in (TEXT, MESSAGES) if role in roles), None)
        self._n_rows = 0
        first = next(streams)
        self._records: Iterator[Record] | None = chain(
            self._open(first), chain.from_iterable(map(self._open, streams))
        )

    def __iter__(self) -> Iterator[Record]:
        records, self._records = self._records, None
        if records is None:
            raise UsageError("These rows are a stream, which was read already. Load them again.")
        return records

    def _open(self, stream: RowStream) -> Iterator[Record]:
        if stream.columns:
            require_columns(stream.name, stream.columns, self._roles.values())
        records, faults, self._class_names = [], [], stream.class_names
        for place, row in stream.opening.rows:
            try:
                records.append(self._record(row, stream.opening.is_spreadsheet))
            except RowError as fault:
                faults.append(f"{place}: {fault}")
        if faults:
            raise report_faults(stream.name, faults, _remedy(stream.opening))
        if stream.opening.is_spreadsheet:
            own = {None: (), TEXT: (TEXT,), MESSAGES: (TEXT, MESSAGES, TOOLS)}[self._content]
            places = (place for place, _ in stream.opening.rows)
            rows = [(place, record.columns) for place, record in zip(places, records, strict=True)]
            read_number_columns(stream.name, rows, stream.opening.separator, self._user, own)
        return chain(records, self._remaining_records(stream.name, stream.rest))

    def _remaining_records(self, name: str, rows: Iterable[Row]) -> Iterator[Record]:
        for place, row in rows:
            try:
                record = self._record(row, is_spreadsheet=False)
            except RowError as fault:
                raise report_faults(name, [f"{place}: {fault}"], _REMEDY) from None
            self._columns.update(record.columns)
            require_few_columns(name, len(self._columns))
            yield record

    def _record(self, row: Mapping[Any, Any] | RowError, is_spreadsheet: bool) -> Record:
        self._n_rows += 1
        if isinstance(row, RowError):
            raise row
        ids, labels = None, list[TokenLabels]()
        if self._of_tokens:
            try:
                row, ids, labels = self._of_tokens.read(row, self._class_names)
            except RecursionError:
                raise RowError("it is nested too deeply") from None
            is_spreadsheet = False  # Tidying the text would move its spans.
        keys = _find_keys(tuple(row), self._roles.get(self._content or ""), self._roles.get("id"))
        columns: dict[str, Any] = {}
        try:
            if self._content == MESSAGES:
                columns = dict.fromkeys((TEXT, MESSAGES))
            elif self._content == TEXT:
                columns[TEXT] = self._text(row, keys.text, is_spreadsheet)
            for name, key in keys.others.items():
                columns[f"user_{name}" if name in columns else name] = plain_value(name, row[key])
            if self._content == MESSAGES:
                turns = read_messages(_role_cell(row, keys.text, self._roles[MESSAGES]))
                chat = complete_chat(turns, columns, self._user.chat_columns)
                columns |= {TEXT: transcript(chat.turns), MESSAGES: chat.turns}
        except RecursionError:
            raise RowError("it is nested too deeply") from None
        given_id = cell_text("id", _role_cell(row, keys.id, self._roles.get("id", "")))
        return Record(given_id or default_id(self._n_rows), columns, ids, labels)

    def _text(self, row: Mapping[Any, Any], key: Any, is_spreadsheet: bool) -> str:
        def text_of(cell: Any) -> str:
            cell = tidy_cell(TEXT, cell) if is_spreadsheet else cell
            return cell_text(TEXT, cell, MAX_PLAIN_TEXT_CHARACTERS)

        paths = [self._roles[TEXT]] if key is not None else split_names(self._roles[TEXT])
        text = "\n".join(filter(None, (text_of(_role_cell(row, key, path)) for path in paths)))
        if FILL not in self._roles:
            return text
        cells = by_plain_name(row)
        return filled(text, {n: cell_at(cells, n) for n in split_names(self._roles[FILL], cells)})


def _remedy(table: ParsedRows) -> str:
    if not table.is_spreadsheet:
        return _REMEDY
    return (
        f"{_REMEDY} The header was read as {list_columns(table.header)}. If that is a title, "
        "remove the lines above the header."
    )


class _Keys(NamedTuple):
    """The keys under which an input row holds its text, its id and its other columns.

    `others` maps each other column's name in the `Record` to its key in the row.
    """

    text: Any
    id: Any
    others: dict[str, Any]


# Most rows of a corpus have the same keys.
@lru_cache(maxsize=256)
def _find_keys(row_keys: tuple[Any, ...], text_column: str | None, id_column: str | None) -> _Keys:
    keys: dict[str, Any] = {}
    for key in row_keys:
        check_unicode("a column's name", str(key))
        if (name := plain_name(key)) in keys:
            raise RowError(f"it has two columns for {name!r}")
        keys[name] = key
    id_key = keys.get(plain_name(id_column)) if id_column else keys.get("id", keys.get("query_id"))
    if text_column is None:
        return _Keys(None, id_key, {str(key).strip(): key for key in row_keys})
    text_key = keys.get(plain_name(text_column))
    spare_name = f"user_{TEXT}"
    while spare_name in keys:
        spare_name = f"user_{spare_name}"
    others = {
        spare_name if name == TEXT else str(key).strip(): key
        for name, key in keys.items()
        if key not in (text_key, id_key)
    }
    return _Keys(text_key, id_key, others)


def _role_cell(row: Mapping[Any, Any], key: Any, column: str) -> Any:
    """Return `row[key]`, or if `key` is None, the nested cell at the dotted path `column`."""
    if not column and key is None:
        return None
    cell = cell_at(by_plain_name(row), column) if key is None else row[key]
    # A number in a JSON file stays as it was written.
    return cell if isinstance(cell, str) else plain_value(column, cell)
