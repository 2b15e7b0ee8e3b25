"""What fcdb runs: a query is some named runs of text, with the user's columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fcdb.validation import validated

# The start and the stop of some characters, as in a slice.
Range = tuple[int, int]
# One turn of a chat: its `role`, its `content`, and whatever else the template may read.
Message = Mapping[str, Any]
# The JSON schema of a function that the model may call.
Tool = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Chat:
    """All that a chat template is given for one query."""

    turns: Sequence[Message]
    tools: Sequence[Tool] = ()
    replies: Mapping[str, Message] = field(default_factory=dict)
    """Each forced answer that has reasoning or tool calls, as a whole turn, by its text."""


@dataclass(frozen=True, slots=True)
class Record:
    """One row of the user's data, before a study has made a query of it."""

    id: str
    columns: dict[str, Any]


@validated
@dataclass(frozen=True, slots=True)
class Run:
    """One text that the model reads.

    `answer` is forced after `text`, as the template and `join` say. `spans` names parts of `text`,
    each by its words or by ranges of characters. Where two spans overlap, the first names a token.
    `text` may be a list of chat messages, whose turns are then the spans. `tools` are the
    definitions of the functions that the model may call in that chat.

    >>> Run("The Seine flows through", answer="Paris", spans={"subject": "Seine"}).answer
    'Paris'
    """

    text: str | Sequence[Message]
    answer: Any = None
    spans: Mapping[str, str | Sequence[Range]] = field(default_factory=dict)
    tools: Sequence[Tool] | None = None


@dataclass(frozen=True, slots=True)
class Query:
    id: str
    runs: Mapping[str, Run]
    columns: Mapping[str, Any]
