"""The roles that a column can have in a query, and the user's `--map` of columns to roles."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from shlex import quote
from typing import Literal, Self, TypeAlias, cast

from fcdb.errors import UsageError
from fcdb.queries.cells import join_names, plain_name, split_names

ANSWER_ROLES = ("correct", "incorrect")
PAIR_ROLES = ("prompt", *ANSWER_ROLES)
SENTENCE_ROLES = ("correct_sentence", "incorrect_sentence")
STATEMENT_ROLES = ("statement", "label")
CHOICE_ROLES = ("prompt", "choices", "answer")
TEXT, MESSAGES, FILL, ANSWER = "text", "messages", "fill", "answer"
ANSWER_LIST_ROLES = ("true_answers", "false_answers")
SURPRISE_ROLES = ("prompt", *ANSWER_LIST_ROLES)
# The parts of a chat that have columns of their own.
SYSTEM, TOOLS = "system", "tools"
# The columns that describe a plain text's tokens.
INPUT_IDS, WORDS, TAGS, SPANS = TOKEN_ROLES = ("input_ids", "words", "tags", "spans")
# The cells that the model reads.
TEXT_ROLES = (*PAIR_ROLES, *SENTENCE_ROLES, "contrast_prompt", "statement", "choices", TEXT)
KEYWORD_ROLES = ("deep_keywords", "surface_keywords")
LABEL_ROLES = ("id", "domain", "category")
OPTIONAL_ROLES = (*LABEL_ROLES, "contrast_prompt", *KEYWORD_ROLES)
# These change the folds or the text, so they are never inferred from a column's name.
MAPPED_ONLY_ROLES = ("group", FILL)
ROLES = (
    *(*PAIR_ROLES, *SENTENCE_ROLES, *STATEMENT_ROLES, "choices", "answer", *ANSWER_LIST_ROLES),
    *(*OPTIONAL_ROLES, *MAPPED_ONLY_ROLES, TEXT, MESSAGES, SYSTEM, TOOLS, *TOKEN_ROLES),
    *("ignore", "rows", "verbatim", "decimal"),
)
LISTING_ROLES = ("choices", "ignore", "verbatim", FILL, TAGS, SPANS)
# Suffixes, as in `answer=label:index0`, that say how to read a column's cells.
AS_WRITTEN = "text"
ANSWER_READINGS = ("index0", "index1", "letter", AS_WRITTEN)
_SHAPES = (
    (*PAIR_ROLES, "contrast_prompt"),
    *(SENTENCE_ROLES, STATEMENT_ROLES, CHOICE_ROLES, SURPRISE_ROLES),
)

DecimalMark = Literal["point", "comma"]
Map: TypeAlias = Mapping[str, str | Sequence[str]]


def as_options(roles: Mapping[str, str]) -> str:
    """Return the `--map` flags that give each role its column, for use in a message."""
    flags = " ".join(f"--map {quote(f'{role}={name}')}" for role, name in roles.items())
    # A backtick or a newline in a column's name would end the marked option early.
    return flags if "`" in flags or "\n" in flags else f"`{flags}`"


@dataclass(frozen=True)
class UserMap:
    """The parsed `map` option: the user's column for each role, and how to read the file.

    `readings` has each role's suffix, such as "index0". `ignore` names the columns to leave out,
    and `decimal` is the decimal mark of a spreadsheet's numbers.
    """

    columns: dict[str, str] = field(default_factory=dict)
    """The column of each role. Several names are joined with commas."""
    readings: dict[str, str] = field(default_factory=dict)
    ignore: str | None = None
    rows: str | None = None
    """The path of the list that holds the rows, inside a JSON object."""
    chat_columns: dict[str, str] = field(default_factory=dict)
    """The columns of a chat's system prompt and tools, by role."""
    verbatim: frozenset[str] = frozenset()
    """The normalised names of spreadsheet columns to keep as text, even if they hold numbers."""
    decimal: DecimalMark | None = None
    token_columns: dict[str, str] = field(default_factory=dict)
    """The columns of token ids, words, tags and spans, by role."""

    @classmethod
    def of(cls, given: Map | None) -> Self:
        if not isinstance(given, Mapping | None):
            raise UsageError(f"map must be a dict, such as {{'text': 'body'}}, not {given!r:.80}.")
        columns, readings = {}, {}
        for role, names in (given or {}).items():
            if role not in ROLES:
                raise UsageError(f"`--map` has no role {role!r}. The roles are {', '.join(ROLES)}.")
            is_list = isinstance(names, list | tuple)
            columns[role] = join_names([*map(str, names)]) if is_list else str(names)
            name, colon, reading = columns[role].rpartition(":")
            if colon and reading in (ANSWER_READINGS if role == "answer" else [AS_WRITTEN]):
                columns[role], readings[role] = name, reading
        ignore, rows = columns.pop("ignore", None), columns.pop("rows", None)
        of_chats = {role: columns.pop(role) for role in (SYSTEM, TOOLS) if role in columns}
        names = columns.pop("verbatim", "")
        verbatim = frozenset(map(plain_name, [names, *split_names(names)] if names else []))
        if (decimal := columns.pop("decimal", None)) not in (None, "point", "comma"):
            raise UsageError(f"`--map` must set decimal to point or comma, not {decimal!r}.")
        if MESSAGES in columns and columns.keys() & {*ANSWER_ROLES, "choices", "answer"}:
            columns.setdefault("prompt", columns.pop(MESSAGES))
        of_tokens = {role: columns.pop(role) for role in TOKEN_ROLES if role in columns}
        if of_tokens and (others := [role for role in columns if role not in ("id", TEXT)]):
            raise UsageError(
                f"`--map` cannot have both {next(iter(of_tokens))} and {others[0]}, because only "
                "plain texts take token ids or labels. Label other queries with `annotate`."
            )
        _require_one_shape(columns)
        mark = cast(DecimalMark, decimal)
        return cls(columns, readings, ignore, rows, of_chats, verbatim, mark, of_tokens)


def _require_one_shape(columns: Mapping[str, str]) -> None:
    for content in columns.keys() & {TEXT, MESSAGES}:
        allowed = (content, "id", FILL) if content == TEXT else (content, "id")
        if others := [role for role in columns if role not in allowed]:
            raise UsageError(
                f"`--map` cannot have both {content} and {others[0]}, so remove one. The other "
                "columns of plain texts and chats are kept under their own names."
            )
    parts = columns.keys() & {role for shape in _SHAPES for role in shape}
    if not any(parts <= set(shape) for shape in _SHAPES):
        raise UsageError(
            "Map either prompt, correct and incorrect; or correct_sentence and "
            "incorrect_sentence; or statement and label; or prompt, choices and answer; or "
            "prompt, true_answers and false_answers."
        )
