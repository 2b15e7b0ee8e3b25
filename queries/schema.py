"""The data types of queries and records, and the validation of their cells."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Literal

from fcdb.errors import QuerySetError
from fcdb.queries.cells import JsonNumber, with_plain_spaces
from fcdb.queries.roles import ANSWER_ROLES, TEXT_ROLES
from fcdb.validation import validated

# The start and the stop of some characters, as in a slice.
Range = tuple[int, int]
# One turn of a chat: its `role`, its `content`, and whatever else the template may read.
Message = Mapping[str, Any]
# The JSON schema of a function that the model may call.
Tool = Mapping[str, Any]

LabelledKind = Literal["pairs", "choices", "statements", "generated", "surprise"]
PAPER_CATEGORIES = ("deep", "control", "neutral")
MAX_TEXT_CHARACTERS = 100_000
MAX_PLAIN_TEXT_CHARACTERS = 10_000_000
MAX_COLUMNS = 5_000
MAX_FAULTS_SHOWN = 10

_CURLY_APOSTROPHE = "\N{RIGHT SINGLE QUOTATION MARK}"


@dataclass(frozen=True, slots=True)
class Chat:
    """The messages (`turns`) and tool definitions that a chat template renders for one query."""

    turns: Sequence[Message]
    tools: Sequence[Tool] = ()
    replies: Mapping[str, Message] = field(default_factory=dict)
    """The forced answers that have reasoning or tool calls, as whole turns keyed by their text."""


@dataclass(frozen=True, slots=True)
class TokenLabels:
    """Labels of one text, with a value in each column for each of its words, spans or tokens."""

    kind: Literal["words", "spans", "tokens"]
    ranges: list[Range]
    """The characters of each word or span."""
    columns: dict[str, list[Any]]


@dataclass(frozen=True, slots=True)
class Record:
    """The id and the cells of one row of the user's data, before a study turns it into a query."""

    id: str
    columns: dict[str, Any]
    token_ids: list[int] | None = field(default=None, repr=False)
    """The tokens to run, if they were given in place of a text."""
    labels: list[TokenLabels] = field(default_factory=list, repr=False)


@validated
@dataclass(frozen=True, slots=True)
class Run:
    """One text for the model to read, with an optional forced answer.

    Parameters
    ----------
    text
        A string, or a list of chat messages. Each turn of a chat becomes a span.
    answer
        A text to force after `text`, joined as the template and `join` specify.
    spans
        Named parts of `text`, each given by its words or by ranges of characters. A token in two
        spans belongs to the first.
    tools
        The definitions of the functions that the model may call in a chat.

    Examples
    --------
    >>> Run("The Seine flows through", answer="Paris", spans={"subject": "Seine"}).answer
    'Paris'
    """

    text: str | Sequence[Message]
    answer: Any = None
    spans: Mapping[str, str | Sequence[Range]] = field(default_factory=dict)
    tools: Sequence[Tool] | None = None


@dataclass(frozen=True, slots=True)
class Query:
    """A query's id, its named runs and the user's columns."""

    id: str
    runs: Mapping[str, Run]
    columns: Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class LabelledQuery:
    """One query that has a truth value, with its texts, keywords and the user's other columns.

    It is a prompt with a correct and an incorrect answer, a multiple-choice question, a statement
    labelled true or false, a prompt with the model's own response, or a prompt with lists of true
    and false answers. `kind` says which.
    """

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
    chat: Chat | None = None
    """The chat whose last turn is the prompt, if there is one."""
    choices: tuple[str, ...] = ()
    right_choices: tuple[int, ...] = ()
    true_answers: tuple[str, ...] = ()
    false_answers: tuple[str, ...] = ()

    @property
    def kind(self) -> LabelledKind:
        if self.response is not None:
            return "generated"
        if self.choices:
            return "choices"
        if self.true_answers:
            return "surprise"
        return "statements" if self.correct is None else "pairs"

    @property
    def answers(self) -> tuple[str, str]:
        assert self.correct is not None and self.incorrect is not None
        return self.correct, self.incorrect


class RowError(ValueError):
    """An invalid row. The message is a clause that follows the row's location."""


class NotText(str):
    """A spreadsheet's date, error or formatted number, which may not be what the user typed."""


# A row's location, such as "line 7", and its cells or the error that prevented reading them.
Row = tuple[str, Mapping[Any, Any] | RowError]


def find_keyword(keyword: str, text: str) -> list[Range]:
    """Return the ranges at which `keyword` occurs in `text` as whole words, ignoring case.

    >>> find_keyword("car", "Car or cart? The car.")
    [(0, 3), (17, 20)]
    """
    keyword, text = (part.replace(_CURLY_APOSTROPHE, "'") for part in (keyword, text))
    words = r"\s+".join(map(re.escape, keyword.split()))
    return [match.span() for match in re.finditer(rf"(?<!\w){words}(?!\w)", text, re.IGNORECASE)]


def report_faults(source: str, faults: Sequence[str], remedy: str) -> QuerySetError:
    """Return one error that lists the first few invalid rows of a source, and a remedy.

    `source` names the input, each of `faults` describes one row, and `remedy` is the last line.
    """
    lines = [f"  {fault}" for fault in faults[:MAX_FAULTS_SHOWN]]
    if len(faults) > MAX_FAULTS_SHOWN:
        lines.append(f"  and {len(faults) - MAX_FAULTS_SHOWN:,} more")
    return QuerySetError("\n".join([f"{source} cannot be ingested:", *lines, remedy]))


def require_few_columns(source: str, n_columns: int) -> None:
    """Raise if a source has more than `MAX_COLUMNS` columns."""
    if n_columns > MAX_COLUMNS:
        raise QuerySetError(
            f"{source} has more than {MAX_COLUMNS:,} columns, which is the limit. Drop those that "
            "you do not need, or put them together in one column that holds a list or an object."
        )


def repeated_ids(ids: Sequence[str]) -> QuerySetError:
    """Return the error for query ids that occur more than once."""
    return QuerySetError(
        f"Several queries have the id {ids[0]!r} ({len(ids):,} ids are repeated). Give each its "
        "own, or have fcdb number them with `--map ignore=id`."
    )


class DefaultId(str):
    """An id that comes from a row's number, because the row has none of its own."""


def default_id(row_number: int) -> DefaultId:
    """Return the id of a row that has none, such as "q007"."""
    return DefaultId(f"q{row_number:03d}")


def tidy_cell(role: str, cell: Any) -> Any:
    """Strip a spreadsheet cell's surrounding white space and invisible characters.

    An id is left unchanged, and a prompt keeps any newlines at its ends.
    """
    if not isinstance(cell, str) or isinstance(cell, NotText) or role == "id":
        return cell
    text = with_plain_spaces(cell)
    # A prompt's last newline changes how its answer is joined.
    return text.strip(" \t") if role.endswith("prompt") else text.strip()


def filled(text: str, values: Mapping[str, Any]) -> str:
    """Return a text with `{}` replaced by the first value, and `{column}` by that column's.

    >>> filled("{} is in {country}", {"city": "Oslo", "country": "Norway"})
    'Oslo is in Norway'
    """
    slots = {f"{{{name}}}": name for name in values} | {"{}": next(iter(values), "")}

    def value(slot: re.Match[str]) -> str:
        name = slots[slot[0]]
        if not (found := cell_text(name, values[name])):
            raise RowError(f"{name} is empty, so the placeholder {slot[0]} cannot be filled in")
        return found

    return re.sub("|".join(map(re.escape, slots)), value, text) if values else text


def cell_text(column: str, value: Any, limit: int = MAX_TEXT_CHARACTERS) -> str:
    """Return a string or a number as text, or "" if the cell is blank.

    Surrounding white space is stripped unless `column` is a role that the model reads, such as
    `prompt`. Raise RowError for any other type, including a boolean or a spreadsheet's date, or for
    more than `limit` characters.
    """
    if value is None:
        return ""
    if isinstance(value, NotText):
        raise RowError(
            f"{column} is the date, error or formatted number {value}; make the cell Text"
        )
    if isinstance(value, list | tuple | dict) and column in TEXT_ROLES:
        raise RowError(
            f"{column} is a {type(value).__name__}, not text; give each row one text, select one "
            f"as in `--map {column}=COLUMN.0`, or for a chat use `--map messages=COLUMN`"
        )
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
    """Raise RowError if a text cannot be encoded as UTF-8."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RowError(f"{column} holds half of a Unicode surrogate pair") from error


def plain_value(column: str, value: Any) -> Any:
    """Return a cell as built-in Python values, with None for NaN."""
    if isinstance(value, JsonNumber):
        try:
            return int(value) if value.lstrip("-").isdigit() else float(value)
        except ValueError:
            raise RowError(f"{column} has too many digits; put it in quotes") from None
    if isinstance(value, str):
        check_unicode(column, value)
        return str(value)
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, float):
        return None if math.isnan(value) else value
    if isinstance(value, list | tuple):
        return [plain_value(column, entry) for entry in value]
    if isinstance(value, dict):
        return {name: plain_value(column, entry) for name, entry in value.items()}
    if isinstance(value, RowError):  # A nested object that repeats a name.
        raise value
    return value
