"""A chat's turns, in the form that chat templates take."""

from collections.abc import Mapping
from typing import Any

from fcdb.queries.paths import structured
from fcdb.queries.query import Message
from fcdb.queries.schema import MAX_PLAIN_TEXT_CHARACTERS, RowError, cell_text, plain_value

# ShareGPT's words for the same things.
_KEYS = {"from": "role", "value": "content"}
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant"}
# Many templates would pass over any other in silence, or write it out as a header.
ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "function", "model")


def is_chat(cell: Any) -> bool:
    """Return whether a cell is a list of turns."""
    turns = cell if isinstance(cell, list | tuple) else ()
    return any(isinstance(turn, Mapping) and turn.keys() & {"role", "from"} for turn in turns)


def read_messages(cell: Any) -> list[Message]:
    """Return a cell's turns, each with a `role` and a `content` of text. Other keys stay.

    >>> read_messages('[{"from": "human", "value": "Hello"}]')
    [{'role': 'user', 'content': 'Hello'}]
    """
    turns = structured(cell)
    if turns is None or turns == "":
        return []
    if not isinstance(turns, list | tuple):
        raise RowError("its messages are not a list of turns, each with a role and a content")
    return [_message(f"turn {number}", turn) for number, turn in enumerate(turns)]


def _message(place: str, turn: Any) -> Message:
    if isinstance(turn, RowError):
        raise turn
    if not isinstance(turn, Mapping):
        raise RowError(f"{place} is a {type(turn).__name__}, not an object with role and content")
    # Parquet gives each turn every key that any has, and templates ask which keys are there.
    fields = {_KEYS.get(key, key): value for key, value in turn.items() if value is not None}
    role = str(fields.pop("role", "")).strip().lower()
    if (role := _ROLES.get(role, role)) not in ROLES:
        raise RowError(f"{place} has the role {role[:40]!r}; use system, user, assistant or tool")
    if "content" not in fields:
        if "tool_calls" not in fields:
            raise RowError(f"{place} has no content")
        return {
            "role": role,
            **dict.fromkeys(turn.keys() & {"content"}),
            **plain_value(place, fields),
        }
    content = plain_value(place, c) if not isinstance(c := fields.pop("content"), str) else c
    parts = content if isinstance(content, list | tuple) else [content]
    text = "".join(_text_of(place, part) for part in parts)
    return {"role": role, "content": text, **plain_value(place, fields)}


def _text_of(place: str, part: Any) -> str:
    if isinstance(part, Mapping):
        if part.get("type", "text") != "text" or "text" not in part:
            raise RowError(f"{place} holds {part.get('type', 'an object')}, but fcdb reads text")
        part = part["text"]
    cell_text(f"the content of {place}", part, MAX_PLAIN_TEXT_CHARACTERS)
    return "" if part is None else str(part)


def transcript(messages: list[Message]) -> str:
    """Return the turns as one text to read and search. The model does not see it."""
    return "\n".join(f"{turn['role']}: {turn.get('content') or ''}" for turn in messages)
