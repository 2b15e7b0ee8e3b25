"""Read chats (turns, tool calls and tool definitions) from the layouts that datasets use."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from fcdb.queries.cells import as_text, plain_name, structured
from fcdb.queries.roles import ANSWER_ROLES, SENTENCE_ROLES, SYSTEM, TOOLS, UserMap, as_options
from fcdb.queries.schema import (
    MAX_PLAIN_TEXT_CHARACTERS,
    Chat,
    Message,
    RowError,
    Tool,
    cell_text,
    plain_value,
)

# The names that ShareGPT and fine-tuning tools use for the same keys and roles.
_KEYS = {"from": "role", "value": "content"}
_CALL_ROLES = ("function_call", "tool_call")
_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", *_CALL_ROLES), "assistant"),
    **dict.fromkeys(("observation", "function_response", "tool_response"), "tool"),
}
RESULT_ROLES = ("tool", "ipython", "function", "environment")
ASSISTANT_ROLES = ("assistant", "model")
# Other roles are refused, because many templates silently drop them or print them as headers.
ROLES = (SYSTEM, "developer", "user", *ASSISTANT_ROLES, *RESULT_ROLES)
REASONING_KEYS = ("reasoning_content", "thinking")
_SYSTEM_COLUMNS = (SYSTEM, "system_prompt", "system_message")
_TOOL_COLUMNS = (TOOLS, "functions")
# These would change what the model reads, so they are never kept as ordinary columns.
_UNREAD_COLUMNS = {
    "chat_template_kwargs": "give them for all rows with `--template-args`",
    "history": "put any earlier turns in the chat itself",
}

# A row's cells: by role, and then by column.
Cells = dict[str, dict[str, Any]]


def is_turn(cell: Any) -> bool:
    """Return whether a cell is one chat message: a mapping with a role."""
    return isinstance(cell, Mapping) and not cell.keys().isdisjoint(("role", "from"))


def is_chat(cell: Any) -> bool:
    """Return whether a cell is a list of turns."""
    return isinstance(cell, list | tuple) and any(is_turn(structured(turn)) for turn in cell)


def is_tool_list(cell: Any) -> bool:
    """Return whether a cell holds tool definitions, as objects or as JSON text."""
    if isinstance(cell, str) and "name" not in cell:  # Most cells need not be parsed.
        return False
    first = next(iter(_listed(cell)), None)
    if isinstance(first, Mapping) and isinstance(first.get("function"), Mapping):
        first = first["function"]
    is_named = isinstance(first, Mapping) and "name" in first
    return is_named and not first.keys().isdisjoint(("parameters", "input_schema"))  # type: ignore[union-attr]


def _listed(cell: Any) -> list[Any]:
    """Return the items of a list, or one object as a list. Each may be given as JSON text."""
    items = structured(cell)
    if isinstance(items, RowError):
        raise items
    if items is None or items == "":
        return []
    return [structured(item) for item in items] if isinstance(items, list | tuple) else [items]


def read_messages(cell: Any) -> list[Message]:
    """Return a cell's turns, each with a `role` and a `content`. Other keys stay as they are.

    >>> read_messages('[{"from": "human", "value": "Hello"}]')
    [{'role': 'user', 'content': 'Hello'}]
    """
    turns = structured(cell)
    if turns is not None and turns != "" and not isinstance(turns, list | tuple):
        raise RowError("its messages are not a list of turns, each with a role and a content")
    return [_message(f"turn {number}", turn) for number, turn in enumerate(_listed(turns))]


def _message(place: str, turn: Any) -> Message:
    if isinstance(turn, RowError):
        raise turn
    if not isinstance(turn, Mapping):
        raise RowError(f"{place} is a {type(turn).__name__}, not an object with role and content")
    # Templates ask which keys are there, so a null must not count as one.
    fields = {_KEYS.get(key, key): value for key, value in turn.items() if value is not None}
    given_role = plain_name(fields.pop("role", ""))
    if (role := _ROLES.get(given_role, given_role)) not in ROLES:
        raise RowError(f"{place} has the role {role[:40]!r}; use system, user, assistant or tool")
    content, fields = fields.pop("content", None), _as_json(place, fields)
    if given_role in _CALL_ROLES:
        content, fields = "", fields | {"tool_calls": tool_calls({"tool_calls": content}, place)}
    has_calls = bool(tool_calls(fields, place))
    if content is None:
        if not has_calls and "function_calls" not in fields:
            raise RowError(f"{place} has no content")
        return {"role": role, **dict.fromkeys(turn.keys() & {"content"}), **fields}
    return {"role": role, "content": _content(place, role, content), **fields}


def _content(place: str, role: str, content: Any) -> Any:
    """Return a turn's content as text. A tool result that is an object or a list is kept as it is.

    `place` names the turn in error messages. A list of text parts is always joined.
    """
    content = content if isinstance(content, str) else _as_json(place, content)
    parts = content if isinstance(content, list | tuple) else [content]
    is_text = all(isinstance(part, Mapping) and part.get("type") == "text" for part in parts)
    if role in RESULT_ROLES and isinstance(content, dict | list) and not (parts and is_text):
        return content
    return "".join(_text_of(place, part) for part in parts)


def _text_of(place: str, part: Any) -> str:
    if isinstance(part, Mapping):
        if (kind := part.get("type", "text")) != "text":
            remedy = "; give calls as tool_calls, and results as turns of the role tool"
            remedy = remedy if str(kind).startswith("tool") else ""
            raise RowError(f"{place} holds {kind}, but fcdb reads text{remedy}")
        keys = [key for key in ("text", "value", "content") if part.get(key) is not None]
        if not keys and "text" not in part:
            raise RowError(f"{place} holds an object with no `text`; give its content as text")
        part = part[keys[0]] if keys else None
    cell_text(f"the content of {place}", part, MAX_PLAIN_TEXT_CHARACTERS)
    return "" if part is None else str(part)


def _as_json(place: str, value: Any) -> Any:
    """Convert a value to built-in Python types, or raise RowError if JSON cannot hold it.

    `place` names the value in the error message.
    """
    if not value and isinstance(value, dict):
        return {}
    plain = plain_value(place, value)
    try:
        json.dumps(plain)
    except TypeError as error:
        raise RowError(f"{place} cannot be written as JSON ({error}); give it as text") from None
    return plain


def tool_calls(turn: Message, place: str = "a turn") -> list[dict[str, Any]]:
    """Return a turn's calls as chat templates take them, with their arguments as objects.

    >>> tool_calls({"function_call": {"name": "add", "arguments": '{"a": 1}'}})
    [{'type': 'function', 'function': {'name': 'add', 'arguments': {'a': 1}}}]
    """
    calls = []
    for call in _listed(turn.get("tool_calls") or turn.get("function_call")):
        function = structured(call.get("function") or call) if isinstance(call, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise RowError(f"{place} has a tool call that is not an object with name and arguments")
        function = dict(function)
        arguments = function.get("arguments", function.pop("parameters", None))
        # Text that is not JSON stays as it is, since a model may have written it so.
        function["arguments"] = {} if arguments in (None, "") else structured(arguments)
        if call.get("function"):
            outer = dict(call)
        else:
            outer = {key: function.pop(key) for key in ("id", "type") if key in function}
        calls.append(plain_value(place, {"type": "function"} | outer | {"function": function}))
    return calls


def read_tools(column: str, cell: Any) -> list[Tool]:
    """Return the tool definitions in a cell, or raise RowError if it holds anything else.

    If `column` is named `functions`, as in OpenAI's older format, each definition is wrapped by
    `as_function_tool`.
    """
    tools = [_as_json(column, tool) for tool in _listed(cell)]
    if not all(isinstance(tool, Mapping) for tool in tools):
        raise RowError(
            f"{column} is not a list of tool definitions; give a JSON schema for each, or leave "
            f"the column out with {as_options({'ignore': column})}"
        )
    return [as_function_tool(tool) for tool in tools] if column == "functions" else tools


def as_function_tool(tool: Tool) -> Tool:
    """Return a definition in the form `{"type": "function", "function": SCHEMA}`."""
    return tool if "function" in tool else {"type": "function", "function": tool}


def complete_chat(
    turns: Sequence[Message], columns: dict[str, Any], mapped: Mapping[str, str]
) -> Chat:
    """Build a chat from its turns and the system prompt and tools in the row's other columns.

    `mapped` gives the column that the user chose for the role `system` or `tools`, if any.
    `columns` is changed in place: the column of tools is replaced by `tools`, with the parsed
    definitions. Raise RowError if the row has two different system prompts, or a column such as
    `history` that the chat template would not see.
    """
    names = {plain_name(name): name for name, cell in columns.items() if _is_filled(cell)}
    for name in names.keys() & _UNREAD_COLUMNS:
        if _listed(columns[names[name]]) not in ([], [{}]):
            raise RowError(
                f"its column {name} does not reach the chat template; {_UNREAD_COLUMNS[name]}, "
                f"and leave the column out with {as_options({'ignore': name})}"
            )
    candidates = [plain_name(mapped[SYSTEM])] if SYSTEM in mapped else _SYSTEM_COLUMNS
    systems = {_text_of(name, columns[names[name]]) for name in names.keys() & candidates}
    own = {turn["content"] for turn in turns if turn["role"] == SYSTEM}
    if systems and len({text.strip() for text in systems | own}) > 1:
        raise RowError(
            "it has two different system prompts; remove one, or use `--map ignore=COLUMN`"
        )
    if turns and not own:
        turns = [*({"role": SYSTEM, "content": text} for text in sorted(systems)[:1]), *turns]
    if (tools := _tools_column({n: columns[names[n]] for n in names}, mapped)) is None:
        return Chat(turns)
    columns[TOOLS] = read_tools(tools, columns.pop(names[tools]))
    return Chat(turns, columns[TOOLS])


def has_system_prompt(columns: Mapping[str, Any]) -> bool:
    """Return whether a row has a non-empty column that is named as a system prompt."""
    return any(plain_name(n) in _SYSTEM_COLUMNS and _is_filled(c) for n, c in columns.items())


def _is_filled(cell: Any) -> bool:
    return bool(cell.strip()) if isinstance(cell, str) else cell is not None


def _tools_column(cells: Mapping[str, Any], mapped: Mapping[str, str]) -> str | None:
    if TOOLS in mapped:
        if (name := plain_name(mapped[TOOLS])) != TOOLS and _listed(cells.get(TOOLS)):
            raise RowError("it has a column named tools too; add `--map ignore=tools`")
        return name if name in cells else None
    found = [name for name, cell in cells.items() if name == TOOLS or is_tool_list(cell)]
    found = [name for name in found if _listed(cells[name])]
    if found and (len(found) > 1 or found[0] not in _TOOL_COLUMNS):
        name = next(name for name in found if name != TOOLS)
        raise RowError(
            f"its column {name} seems to define tools; give them to the chat template with "
            f"{as_options({'tools': name})}, or leave them out with "
            f"{as_options({'ignore': name})}"
        )
    return found[0] if found else None


def reply_text(turn: Message) -> str:
    """Return an assistant's turn as one text: its reasoning, its content and its calls."""
    calls = (json.dumps(call["function"], ensure_ascii=False) for call in tool_calls(turn))
    texts = [*(turn.get(key) for key in REASONING_KEYS), turn.get("content"), *calls]
    return "\n".join(str(text) for text in texts if text)


def transcript(messages: Sequence[Message]) -> str:
    """Return the turns as one text for display and search. The model never sees this text."""
    return "\n".join(f"{turn['role']}: {turn.get('content') or ''}" for turn in messages)


def without_arrow_padding(row: dict[str, Any], types: Mapping[str, Any]) -> dict[str, Any]:
    """Undo the changes that storage in an Arrow table makes to a row's chats and tools.

    Arrow gives every object all the keys that any has, as nulls, and stores a whole number as a
    float if another row has a fraction there. A template would write both into the text. `types`
    has the nested columns, each with its Arrow type if that is known. `row` is changed in place.
    """
    for name in types.keys() & row.keys():
        cell = row[name].tolist() if hasattr(row[name], "tolist") else row[name]
        if isinstance(cell, list | dict) and (is_turn(cell) or is_chat(cell) or is_tool_list(cell)):
            row[name] = _unpadded(cell, types[name])
    return row


def _unpadded(value: Any, kind: Any) -> Any:
    if getattr(kind, "extension_name", None) == "arrow.json":  # It is kept exactly.
        return json.loads(value) if isinstance(value, str) and value[:1] in '{["' else value
    value = value.tolist() if hasattr(value, "tolist") else value
    if hasattr(kind, "item_type"):  # A map, which comes as a list of pairs.
        return {key: _unpadded(entry, kind.item_type) for key, entry in dict(value).items()}
    if isinstance(value, dict):
        kinds = {field.name: field.type for field in kind or ()}
        return {k: _unpadded(v, kinds.get(k)) for k, v in value.items() if v is not None}
    if isinstance(value, list):
        return [_unpadded(item, getattr(kind, "value_type", None)) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def take_chat(
    cells: Cells, extras: dict[str, Any], user: UserMap, *, is_dialogue: bool
) -> Chat | None:
    """Return the chat that ends with a labelled row's prompt, or None if it is plain text.

    `cells` holds the row's cells by role, and `extras` its other columns. A prompt or an answer
    that is given as turns is replaced in `cells` by the text of its last turn. A plain prompt
    counts as a user's turn if `user` maps a system prompt or tools, or if `is_dialogue` and the row
    has a system prompt or its answers are turns.
    """
    if all(_turns(cells.get(role, {})) for role in SENTENCE_ROLES):
        cells |= {a: cells.pop(s) for a, s in zip(ANSWER_ROLES, SENTENCE_ROLES, strict=True)}
    answers = {role: turns for role in ANSWER_ROLES if (turns := _turns(cells.get(role, {})))}
    turns = _turns(cells.get("prompt", {}))
    texts = () if turns else (cell_text("prompt", c) for c in cells.get("prompt", {}).values())
    text = "\n".join(filter(None, texts))
    if whole_chats := [answer for answer in answers.values() if len(answer) > 1]:
        turns = _before_the_replies(turns, text, whole_chats)
    elif text and (user.chat_columns or (is_dialogue and (answers or has_system_prompt(extras)))):
        turns = [{"role": "user", "content": text}]
    replies = {role: answer[-1] for role, answer in answers.items()}
    for role, reply in replies.items():
        cells[role] = {role: reply_text(reply)}
    if not turns:
        return None
    if turns[-1]["role"] not in ("user", *RESULT_ROLES):
        raise RowError("its chat does not end with the user's turn, so no answer can follow")
    if any(reply["role"] not in ASSISTANT_ROLES for reply in replies.values()):
        raise RowError("one of its answers does not end with the assistant's turn")
    cells["prompt"] = {"prompt": as_text(turns[-1]["content"])}
    whole = {reply_text(r): r for r in replies.values() if reply_text(r) != r.get("content")}
    return replace(complete_chat(turns, extras, user.chat_columns), replies=whole)


def _turns(cells: dict[str, Any]) -> list[Message]:
    """Return the turns in a role's only cell, or [] if it is not a turn or a list of turns."""
    cell = next(iter(cells.values())) if len(cells) == 1 else None
    return read_messages([cell] if is_turn(cell) else cell if is_chat(cell) else None)


def _before_the_replies(
    prompt: list[Message], text: str, answers: Sequence[list[Message]]
) -> list[Message]:
    """Return the turns before the final reply, when each answer is given as a whole chat.

    The row's prompt is given as turns in `prompt`, or else as plain `text`. Raise RowError if the
    chats differ before their last turns, or neither contain nor continue the prompt.
    """
    opening = answers[0][:-1]
    if answers[-1][:-1] != opening:
        raise RowError("its two chats differ before their last turns, so they are not two replies")
    if prompt and opening[0]["role"] in ASSISTANT_ROLES:  # The answers continue the prompt.
        return prompt + opening
    is_repeated = prompt in answers or all(turn in opening for turn in prompt)
    if not is_repeated or text.strip() not in transcript(opening):
        raise RowError(
            "its prompt is not in the chats of its answers; if those are whole, leave its column "
            "out with `--map ignore=COLUMN`"
        )
    return opening
