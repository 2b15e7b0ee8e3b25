"""Rendering a chat, or a prompt and an answer, with the model's own chat template."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

from fcdb.errors import UsageError
from fcdb.model.options import PLACEHOLDER
from fcdb.queries.query import Message, Range

# Digits, because a template may change the letter case of a message or escape it.
_PROMPT_MARK, _ANSWER_MARK, _TURN_MARK = "7301985526410", "7301985526411", "7301985526412"
_REASONING_KEYS = (("reasoning_content", "reasoning"), ("thinking", "reasoning"))
SYSTEM, PREFIX = "system", "prefix"
_ASKS_THE_TIME = re.compile(r"""strftime_now\(\s*(?P<quoted_format>"[^"]*"|'[^']*')\s*\)""")
_REMEDY = f"Use --template raw, or a text of your own such as 'Q: {PLACEHOLDER} A:'."


class Part(NamedTuple):
    """A named stretch of a run besides its prompt and its answer, such as a turn."""

    name: str
    at: Range | None
    """None if the template left it out."""
    is_template: bool = False
    """Whether every query has it, so that it is no part of a query's own text."""


class Rendering(NamedTuple):
    """The text of a run, and where the user's parts lie in it."""

    text: str
    prompt: Range
    answer: Range
    """It includes whatever joins it to the text before. The run stops where it does."""
    parts: tuple[Part, ...] = ()


@dataclass(frozen=True)
class ChatTemplate:
    tokenizer: Any
    day: date
    """What a template that prints today's date is told."""
    system: str | None = None
    prefix: str | None = None
    """It opens the user's first turn."""
    history: Sequence[Message] = ()
    """The turns before the prompt."""

    def __post_init__(self) -> None:
        if not self.tokenizer.chat_template:
            raise UsageError(
                "This model has no chat template, which messages, --system and --template chat "
                f"need. Use a chat model, or for plain prompts: {_REMEDY}"
            )

    @cached_property
    def frame(self) -> tuple[str, str]:
        """The text before and after a prompt that has no answer yet."""
        return _split(self._render(_PROMPT_MARK), _PROMPT_MARK, "prompt")

    def unanswered(self, prompt: str) -> Rendering:
        """The user's turn, and the template's generation prompt."""
        text = self._render(prompt)
        parts = self._parts(self._turns(prompt), len(self.history), text)
        return Rendering(text, _locate(prompt, text, *self.frame), (len(text), len(text)), parts)

    def conversation(self, messages: Sequence[Message]) -> Rendering:
        """Every turn as a part. The generation prompt follows, unless the assistant spoke last."""
        text = self._apply(messages)
        parts = self._parts(messages, len(messages), text)
        return Rendering(text, (0, 0), (len(text), len(text)), parts)

    def answered(self, prompt: str, answer: str) -> Rendering:
        """Both turns. With an empty answer, the text stops where the template would put one.

        This is not the generation prompt plus the answer. Templates close a reasoning block, name
        a channel, or trim the messages.
        """
        before, between, closing = self._answered_frame
        marked = self._render(prompt, _ANSWER_MARK)
        opening = marked.rpartition(_ANSWER_MARK)[0]
        place = _locate(prompt, opening, before, between)
        parts = self._parts(self._turns(prompt, _ANSWER_MARK), len(self.history), marked)
        # A space belongs to the token that follows it.
        header = opening.rstrip(" ")
        if not answer:
            return Rendering(header, place, (len(header), len(header)), parts)
        text = self._render(prompt, answer)
        stop = len(text) - n_shared(text[::-1], closing[::-1])
        return Rendering(text, place, (min(n_shared(text, header), stop), stop), parts)

    @cached_property
    def _answered_frame(self) -> tuple[str, str, str]:
        opening, closing = _split(self._render(_PROMPT_MARK, _ANSWER_MARK), _ANSWER_MARK, "answer")
        return *_split(opening, _PROMPT_MARK, "prompt"), closing

    @cached_property
    def _dated_source(self) -> str:
        """The template, with `day` written in wherever it asks for the time."""
        return _ASKS_THE_TIME.sub(
            lambda call: self.day.strftime(call["quoted_format"]),
            self.tokenizer.get_chat_template(),
        )

    def _parts(self, turns: Sequence[Message], n_named: int, text: str) -> tuple[Part, ...]:
        """Find the system text, the prefix and the first `n_named` turns in their rendering.

        Each is swapped for a mark in turn, since a template may trim, rewrite or drop a message.
        """

        def find(content: str, marked: str) -> Range | None:
            before, mark, after = marked.partition(_TURN_MARK)
            return _locate(content, text, before, after) if mark else None

        parts = []
        for name, content in ((SYSTEM, self.system), (PREFIX, self.prefix)):
            if content is not None:
                swapped: dict[str, Any] = {name: _TURN_MARK}
                if (at := find(content, replace(self, **swapped)._apply(turns))) is None:
                    raise UsageError(
                        f"This model's chat template leaves --{name} out of these chats. Put its "
                        "text in the prompts."
                    )
                parts.append(Part(name, at, is_template=True))
        for number, turn in enumerate(turns[:n_named]):
            for key, name in (*_REASONING_KEYS, ("content", turn["role"])):
                if isinstance(content := turn.get(key), str) and content.strip():
                    others = [*turns[:number], {**turn, key: _TURN_MARK}, *turns[number + 1 :]]
                    at = find(content, self._apply(others))
                    if at or key == "content":  # Many templates drop reasoning on purpose.
                        parts.append(Part(f"{name}_{number}", at))
        return tuple(parts)

    def _turns(self, prompt: str, answer: str | None = None) -> list[Message]:
        reply = [] if answer is None else [{"role": "assistant", "content": answer}]
        return [*self.history, {"role": "user", "content": prompt}, *reply]

    def _render(self, prompt: str, answer: str | None = None) -> str:
        return self._apply(self._turns(prompt, answer))

    def _apply(self, turns: Sequence[Message]) -> str:
        messages = [dict(turn) for turn in turns]
        users = (message for message in messages if message["role"] == "user")
        if self.prefix is not None and (first := next(users, None)):
            first["content"] = self.prefix + first["content"]
        if self.system is not None:
            if any(message["role"] == SYSTEM for message in messages):
                raise UsageError("A chat has a system turn of its own. Remove that, or --system.")
            messages.insert(0, {"role": SYSTEM, "content": self.system})
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages,
                chat_template=self._dated_source,
                tokenize=False,
                add_generation_prompt=messages[-1]["role"] not in ("assistant", "model"),
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            roles = ", ".join(message["role"] for message in messages[:12])
            is_one_exchange = roles in ("user", "user, assistant")
            remedy = _REMEDY if is_one_exchange else "Give it only the turns that it takes."
            raise UsageError(
                f"This model's chat template fails on the turns {roles} ({error}). {remedy}"
            ) from error
        return text


def n_shared(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of the common prefix."""
    if first[: len(second)] == second:
        return len(second)
    pairs = zip(first, second, strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _split(text: str, mark: str, what: str) -> tuple[str, str]:
    if text.count(mark) != 1:
        raise UsageError(f"This model's chat template drops or repeats the {what}. {_REMEDY}")
    before, after = text.split(mark)
    return before, after


def _locate(prompt: str, text: str, before: str, after: str) -> Range:
    """Find the prompt in `text`, though the template may have changed it or the frame around it."""
    start, stop = n_shared(text, before), len(text) - n_shared(text[::-1], after[::-1])
    found = text.rfind(prompt, start, stop)
    return (start, max(start, stop)) if found < 0 else (found, found + len(prompt))
