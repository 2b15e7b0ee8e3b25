"""Finding the chat in a labelled row, whose prompt and answers may be turns or whole chats."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fcdb.queries.cells import as_text
from fcdb.queries.messages import (
    ASSISTANT_ROLES,
    RESULT_ROLES,
    complete_chat,
    has_system_prompt,
    is_chat,
    is_turn,
    read_messages,
    reply_text,
    transcript,
)
from fcdb.queries.query import Chat, Message
from fcdb.queries.roles import ANSWER_ROLES, SENTENCE_ROLES, UserMap
from fcdb.queries.schema import RowError, cell_text

# A row's cells: by role, and then by column.
Cells = dict[str, dict[str, Any]]


def take_chat(
    cells: Cells, extras: dict[str, Any], user: UserMap, *, is_dialogue: bool
) -> Chat | None:
    """Return the chat that ends with the row's prompt, or None if the row holds only plain text.

    The prompt and the answers in `cells` are replaced by their texts. If `is_dialogue`, a plain
    prompt that has a system prompt beside it is a user's turn.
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
    """Return the turns of a role that has one column, if that holds a turn or a list of them."""
    cell = next(iter(cells.values())) if len(cells) == 1 else None
    return read_messages([cell] if is_turn(cell) else cell if is_chat(cell) else None)


def _before_the_replies(
    prompt: list[Message], text: str, answers: Sequence[list[Message]]
) -> list[Message]:
    """Return the turns that come before the last one of each answer, which is a whole chat."""
    opening = answers[0][:-1]
    if answers[-1][:-1] != opening:
        raise RowError("its two chats differ before their last turns, so they are not two replies")
    if prompt and opening[0]["role"] in ASSISTANT_ROLES:  # The answers continue the prompt.
        return prompt + opening
    is_repeated = prompt in answers or all(turn in opening for turn in prompt)
    if not is_repeated or text.strip() not in transcript(opening):
        raise RowError(
            "its prompt is not in the chats of its answers; if those are whole, leave its column "
            "out with --map ignore"
        )
    return opening
