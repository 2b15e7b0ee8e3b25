"""Read the columns that describe a text's tokens: their ids, words with tags, and spans."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from fcdb.errors import UsageError, spelled
from fcdb.queries.cells import by_plain_name, cell_at, plain_name, split_names, structured
from fcdb.queries.conll import LocatedWords, locate_words
from fcdb.queries.roles import INPUT_IDS, SPANS, TAGS, TEXT, WORDS, as_options
from fcdb.queries.schema import Range, Row, RowError, TokenLabels, cell_text, plain_value

# The columns of `tokens` that words add, and the suffix of the one that lists all of its spans.
WORD, ENDS_WORD, ALL_SUFFIX = "word", "ends_word", "_all"
_ID_COLUMNS, _WORD_COLUMNS = (INPUT_IDS, "token_ids"), ("tokens", WORDS)
_TAG_COLUMN = re.compile(r"(\w*_)?(tags?|labels)|[ux]?pos|ner")
_MASK = "attention_mask"
_LABEL_KEYS = ("label", "labels", "type", "tag", "entity_group", "entity")
# The name of each class of a column that holds the classes' numbers.
ClassNames = Mapping[str, Sequence[str]]


def is_tokens_header(names: Sequence[str]) -> bool:
    """Return whether the cells `names` look like a header of token ids, or of words and tags."""
    named = {*map(plain_name, names)}
    has_tags = any(map(_TAG_COLUMN.fullmatch, named))
    return not named.isdisjoint(_ID_COLUMNS) or (has_tags and not named.isdisjoint(_WORD_COLUMNS))


def class_names(schema: Any) -> ClassNames:
    """Return the names of each list of `ClassLabel`, from the Arrow schema of a dataset."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        inner = {n: f[0] if isinstance(f, list) else f.get("feature") for n, f in features.items()}
    except (AttributeError, KeyError, TypeError, ValueError):  # Another program wrote it.
        return {}
    return {
        plain_name(name): feature["names"]
        for name, feature in inner.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }


def found_roles(rows: Sequence[Row]) -> dict[str, str]:
    """Return the first column of token ids, words or spans in some rows, with its role."""
    cells = _lists_by_column(rows)
    for role, names, kind in (
        (INPUT_IDS, (*_ID_COLUMNS, "tokens"), int),
        (WORDS, _WORD_COLUMNS, str),
        (SPANS, (SPANS, "entities"), dict | list),
    ):
        for name in (name for name in cells if plain_name(name) in names):
            first = next((cell[0] for cell in cells[name] if cell), None)
            if plain_name(name) in _ID_COLUMNS or isinstance(first, kind):
                return {role: name}
    return {}


def _lists_by_column(rows: Sequence[Row]) -> dict[str, list[list[Any] | None]]:
    """Return the cells of each column that has a list, with None for any cell that is not one."""
    valid = [row for _, row in rows if not isinstance(row, RowError)]
    columns = {}
    for name in dict.fromkeys(name for row in valid for name in row):
        cells: list[list[Any] | None] = []
        for row in valid:
            try:
                cells.append(_as_list(str(name), row.get(name)))
            except (RowError, RecursionError):
                cells.append(None)
        if any(cell is not None for cell in cells) or plain_name(name) in _ID_COLUMNS:
            columns[str(name)] = cells
    return columns


class Tokens(NamedTuple):
    """A row without the columns that describe its tokens, and what those columns said."""

    row: dict[Any, Any]
    ids: list[int] | None
    labels: list[TokenLabels]


@dataclass(frozen=True)
class TokenColumns:
    """The columns of a query set that hold its text, token ids, words, tags and spans."""

    text: str | None = None
    ids: str | None = None
    words: str | None = None
    tags: list[str] = field(default_factory=list)
    spans: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, roles: Mapping[str, str], rows: Sequence[Row]) -> Self:
        """Take the columns of `roles`. The default tags are the lists that fit the first `rows`."""
        ids, words = roles.get(INPUT_IDS), roles.get(WORDS)
        tags, spans = (split_names(roles[role]) if role in roles else [] for role in (TAGS, SPANS))
        if ids and (words or spans or TEXT in roles):
            raise UsageError(
                "Token ids are stored as they are, so they cannot go with text, words or spans in "
                "`--map`. Label them with `--map tags=COLUMN`, a list with a value for each id."
            )
        if tags and not (ids or words):
            raise UsageError("Tags need the words that they describe. Give `--map words=COLUMN`.")
        if spans and not (words or TEXT in roles):
            raise UsageError("Spans need the text that they are in. Give `--map text=COLUMN`.")
        if TAGS not in roles and (column := ids or words):
            others = {*map(plain_name, [column, *spans, _MASK])}
            tags = [name for name in _parallel_to(column, rows) if plain_name(name) not in others]
        return cls(roles.get(TEXT), ids, words, tags, spans)

    @property
    def roles(self) -> dict[str, str]:
        found = {TEXT: self.text, INPUT_IDS: self.ids, WORDS: self.words}
        found |= {TAGS: ",".join(self.tags), SPANS: ",".join(self.spans)}
        return {role: name for role, name in found.items() if name}

    @property
    def text_column(self) -> str:
        """The column in which `read` leaves the text. That of token ids is not known yet."""
        return self.text or self.words or self.ids or TEXT

    def read(self, row: Mapping[Any, Any], classes: ClassNames) -> Tokens:
        """Take a row's token ids and labels out of it, or raise RowError."""
        cells, ids, labels = by_plain_name(row), None, []
        given = cell_at(cells, self.text) if self.text else None
        text = given if isinstance(given, str) else cell_text(TEXT, plain_value(TEXT, given))
        if self.ids:
            ids = _token_ids(self.ids, cells)
            tags = self._tags(cells, len(ids), "token ids", classes)
            labels += [TokenLabels("tokens", [], tags)] if tags else []
        if self.words:
            text, ranges = _words(self.words, cell_at(cells, self.words), self.text and text)
            tags = self._tags(cells, len(ranges), "words", classes)
            labels.append(TokenLabels("words", ranges, tags))
        labels += [_spans(name, cell_at(cells, name), text) for name in self.spans]
        used = [self.text_column, self.words or "", *self.tags, *self.spans]
        taken = {*map(plain_name, [*used, _MASK] if self.ids else used)} - {""}
        # SQL needs the columns of queries and of tokens to have different names.
        added = {plain_name(name + ALL_SUFFIX) for name in self.spans}
        added |= {WORD, ENDS_WORD} if self.words else set()
        rest = {
            f"user_{name}" if plain_name(name) in added else name: cell
            for name, cell in row.items()
            if plain_name(name) not in taken
        }
        return Tokens(rest | {self.text_column: text}, ids, labels)

    def _tags(
        self, cells: Mapping[str, Any], length: int, what: str, classes: ClassNames
    ) -> dict[str, list[Any]]:
        columns = {}
        for name in self.tags:
            if (tags := _as_list(name, cell_at(cells, name))) is None:
                continue
            if len(tags) != length:
                raise RowError(f"it has {length:,} {what}, but {len(tags):,} values in {name}")
            names = classes.get(plain_name(name))
            is_taken = what == "words" and plain_name(name) in (WORD, ENDS_WORD)
            stored = f"user_{name}" if is_taken else name.strip()
            columns[stored] = [_label(name, _class_name(name, tag, names)) for tag in tags]
        return columns


def unused_hint(rows: Sequence[Row]) -> str:
    """Return a sentence for the plan, if rows of plain texts have a column about their tokens."""
    uses = {INPUT_IDS: "run the stored ids", WORDS: "label the tokens", SPANS: "label the tokens"}
    for role, name in found_roles(rows).items():
        return spelled(f". To {uses[role]}, give {as_options({role: name})}")
    return ""


def _parallel_to(column: str, rows: Sequence[Row]) -> list[str]:
    """Return the columns of tags: lists that are named so, or mostly as long as `column`'s."""
    lists = _lists_by_column(rows)
    own = next(
        (cells for name, cells in lists.items() if plain_name(name) == plain_name(column)), []
    )
    names = []
    for name, cells in lists.items():
        fits = [len(a) == len(b) for a, b in zip(own, cells, strict=False) if a and b is not None]
        is_flat = not any(isinstance(tag, list | dict) for cell in cells for tag in cell or ())
        if is_flat and (2 * sum(fits) > len(fits) or plain_name(name).endswith(TAGS)):
            names.append(name)
    return names


def _as_list(column: str, cell: Any) -> list[Any] | None:
    """Return a cell that holds a list, even as text, or None if it is empty."""
    value = plain_value(column, structured(cell))
    if value is None or value == "":
        return None
    if not isinstance(value, list):
        raise RowError(f"{column} is {value!r:.40}, not a list")
    return value


def _token_ids(column: str, cells: Mapping[str, Any]) -> list[int]:
    if not (ids := _as_list(column, cell_at(cells, column))):
        raise RowError(f"{column} is empty")
    for id in (id for id in ids if type(id) is not int or not 0 <= id < 2**31):
        raise RowError(
            f"{column} has {id!r:.40}, which is not a token id; give one list of whole "
            "numbers from 0"
        )
    if not all(_as_list(_MASK, cells.get(_MASK)) or ()):
        raise RowError(
            f"its {_MASK} marks padding, which the model would read; tokenise without padding, or "
            f"to run every id, give `--map ignore={_MASK}`"
        )
    return ids


def _words(column: str, cell: Any, text: str | None) -> tuple[str, list[Range]]:
    """Return the text, which by default is the words joined by spaces, and each word's range."""
    if isinstance(cell, LocatedWords) and text:
        return text, cell.ranges
    words = _as_list(column, cell) or []
    for word in (word for word in words if not isinstance(word, str)):
        raise RowError(
            f"{column} has {word!r:.40}, not a word; for ids, give `--map {INPUT_IDS}=COLUMN`"
        )
    text = " ".join(words) if text is None else text
    return text, locate_words(words, text)


def _class_name(column: str, tag: Any, names: Sequence[str] | None) -> Any:
    if names is None or type(tag) is not int:
        return tag
    if tag >= len(names):
        raise RowError(f"{column} has the class {tag}, but names only {len(names)}")
    return names[tag] if tag >= 0 else None  # Datasets mark an unknown label with -1 or -100.


def _label(column: str, value: Any) -> Any:
    if isinstance(value, list | dict):
        raise RowError(f"{column} has the label {value!r:.40}, not a single value")
    return None if value == "" else value


def _spans(column: str, cell: Any, text: str) -> TokenLabels:
    spans = plain_value(column, structured(cell))
    if isinstance(spans, dict) and isinstance(spans.get("start"), list):  # As datasets stores them.
        if any(not isinstance(of, list) or len(of) != len(spans["start"]) for of in spans.values()):
            raise RowError(f"the lists in {column} have different lengths")
        spans = [dict(zip(spans, one, strict=True)) for one in zip(*spans.values(), strict=True)]
    ranges, labels = [], []
    for span in [spans] if isinstance(spans, dict) else _as_list(column, spans) or ():
        start, end, label = _span(column, span, text)
        for one in label if isinstance(label, list) else [label]:
            if _label(column, one) is not None:
                ranges.append((start, end))
                labels.append(one)
    return TokenLabels("spans", ranges, {column.strip(): labels})


def _span(column: str, span: Any, text: str) -> tuple[int, int, Any]:
    """Return a span's start, end and label, which is True if it has none."""
    if isinstance(span, list) and len(span) in (2, 3):
        span = dict(zip(("start", "end", "label"), span, strict=False))
    if not isinstance(span, dict) or {type(span.get("start")), type(span.get("end"))} != {int}:
        raise RowError(
            f"{column} has {span!r:.60}; a span is [start, end, label], or an object with those "
            "keys, and its start and end are whole numbers"
        )
    start, end, advice = span["start"], span["end"], "count characters as in text[start:end]"
    if not 0 <= start < end <= len(text):
        raise RowError(
            f"its text has {len(text):,} characters, so no span from {start:,} to {end:,}; {advice}"
        )
    if isinstance(quoted := span.get(TEXT), str) and quoted.strip() != text[start:end].strip():
        raise RowError(
            f"its text has {text[start:end]!r:.40} from {start:,} to {end:,}, not {quoted!r:.40}; "
            f"{advice}"
        )
    others = [key for key in span if key not in ("start", "end", TEXT)]
    keys = [key for key in _LABEL_KEYS if key in span] or others
    if len(others) > 1 and keys is others:
        raise RowError(f"a span in {column} has {', '.join(map(str, others))}; name one `label`")
    return start, end, span[keys[0]] if keys else True
