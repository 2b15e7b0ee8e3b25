"""Rendering a chat, or a prompt and an answer, with the model's own chat template."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

from fcdb.errors import UsageError
from fcdb.model.options import PLACEHOLDER
from fcdb.queries.cells import as_text
from fcdb.queries.messages import ASSISTANT_ROLES, REASONING_KEYS, as_function_tool, tool_calls
from fcdb.queries.roles import SYSTEM, TOOLS
from fcdb.queries.schema import Chat, Message, Range, Tool
from fcdb.validation import suggestion

# Marks are placeholders for locating text in a rendered chat. They are digits, because a template
# may escape a message or change its letter case.
_PROMPT_MARK, _ANSWER_MARK, _MARK = "7301985526410", "7301985526411", "7301985526412"
_USER = {"role": "user", "content": "Hello"}
_PARAMETERS = {"type": "object", "properties": {}, "required": []}
_MARKED_TOOL = {"name": _MARK, "description": _MARK, "parameters": _PARAMETERS}
PREFIX = "prefix"
_ASKS_THE_TIME = re.compile(r"""strftime_now\(\s*(?P<quoted_format>"[^"]*"|'[^']*')\s*\)""")
_REMEDY = f"Use `--template raw`, or a template of your own such as 'Q: {PLACEHOLDER} A:'."


class TextPart(NamedTuple):
    """The name and character range of a turn, tool call or other section of a rendered chat.

    The prompt and the answer have their own fields in `Rendering`.
    """

    name: str
    at: Range | None
    """Its range of characters, or None if the template omitted it."""
    is_template: bool = False
    """Whether it belongs to the template, as a header does, and not to the query's text."""
    is_call: bool = False
    given: str | None = None
    """The user's original data, if the template mixes its own syntax into this part."""


class Rendering(NamedTuple):
    """The text of a run after templating, with the character ranges of its parts."""

    text: str
    given: str | Sequence[Message]
    """The prompt or the whole chat, before the template."""
    prompt: Range
    answer: Range
    """The answer's range, including the separator before it. The run ends where it ends."""
    parts: tuple[TextPart, ...] = ()
    given_answer: str | None = None
    """The user's original answer, if the template mixes its own syntax into the answer."""


@dataclass(frozen=True)
class ChatTemplate:
    """A tokenizer's chat template, with the settings and the chat that it is applied to."""

    tokenizer: Any
    day: date
    """The date to use if the template prints today's date."""
    system: str | None = None
    prefix: str | None = None
    """Text to put at the start of the user's first turn."""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """The template's own variables, such as `enable_thinking`."""
    chat: Chat = Chat([_USER])  # noqa: RUF009 (It is frozen.)
    """The query's turns and tools. A prompt takes the place of the last turn's content."""
    _known: dict[str, Any] = field(default_factory=dict, repr=False)
    """A cache of facts about the template, shared with the copies made for other chats."""

    def require_usable(self) -> None:
        """Raise `UsageError` if there is no chat template, or if it ignores one of `arguments`."""
        if not (sources := self.tokenizer.chat_template):
            raise UsageError(
                "This model has no chat template, which messages, `--system`, `--template-args` "
                f"and `--template chat` need. Use a chat model, or for plain prompts: {_REMEDY}"
            )
        if not self.arguments:
            return
        parameters = inspect.signature(self.tokenizer.apply_chat_template).parameters
        reserved = {*parameters, "messages"} - {TOOLS, "documents"}
        words = set(re.findall(r"[A-Za-z_]\w*", as_text(sources))) - reserved
        for name in sorted(self.arguments.keys() - words):
            raise UsageError(
                f"`--template-args` cannot set {name!r} in this model's chat template. "
                f"{suggestion(name, words) or 'Leave it out.'}"
            )

    @cached_property
    def frame(self) -> tuple[str, str]:
        """The text before and after a prompt that has no answer yet."""
        return _split(self._render(_PROMPT_MARK), _PROMPT_MARK, "prompt")

    def unanswered(self, prompt: str) -> Rendering:
        """Render a prompt as the user's turn, followed by the template's generation prompt."""
        text = self._render(prompt)
        parts = self._parts(self._turns(prompt), len(self.chat.turns) - 1, text)
        place = _locate(prompt, text, *self.frame)
        return Rendering(text, prompt, place, (len(text), len(text)), parts)

    def conversation(self) -> Rendering:
        """Render the whole chat, with a generation prompt unless the assistant spoke last."""
        turns = self.chat.turns
        text = self._apply(turns)
        parts = self._parts(turns, len(turns), text)
        return Rendering(text, turns, (0, 0), (len(text), len(text)), parts)

    def answered(self, prompt: str, answer: str) -> Rendering:
        """Render a prompt and its answer. With an empty answer, stop where one would begin.

        The result can differ from the generation prompt plus the answer, because a template may
        close a reasoning block, name a channel or trim the messages.
        """
        before, between, closing = self._answered_frame
        marked = self._render(prompt, _ANSWER_MARK)
        opening = marked.rpartition(_ANSWER_MARK)[0]
        place = _locate(prompt, opening, before, between)
        parts = self._parts(self._turns(prompt, _ANSWER_MARK), len(self.chat.turns) - 1, marked)
        # A space belongs to the token that follows it.
        header = opening.rstrip(" ")
        if not answer:
            return Rendering(header, prompt, place, (len(header), len(header)), parts)
        text = self._render(prompt, answer)
        stop = len(text) - n_shared(text[::-1], closing[::-1])
        at = (min(n_shared(text, header), stop), stop)
        if answer not in self.chat.replies:
            return Rendering(text, prompt, place, at, parts)
        turns = self._turns(prompt, answer)
        if any(part.at is None for part in self._calls(turns, len(turns) - 1, text)):
            raise UsageError(
                "This model's chat template drops the tool call in an answer. Use a model that "
                "can call tools, or give the call as the reply's text."
            )
        return Rendering(text, prompt, place, at, parts, answer)

    @cached_property
    def _answered_frame(self) -> tuple[str, str, str]:
        opening, closing = _split(self._render(_PROMPT_MARK, _ANSWER_MARK), _ANSWER_MARK, "answer")
        return *_split(opening, _PROMPT_MARK, "prompt"), closing

    def _parts(self, turns: Sequence[Message], n_named: int, text: str) -> tuple[TextPart, ...]:
        """Find the system text, the prefix, the tools and the first `n_named` turns in `text`.

        Each is located by rendering the chat again with a placeholder instead of it, because a
        template may trim, rewrite or drop a message.
        """
        parts = []
        for name, content in ((SYSTEM, self.system), (PREFIX, self.prefix)):
            if content is not None:
                swapped: dict[str, Any] = {name: _MARK}
                if (at := _find(content, text, replace(self, **swapped)._apply(turns))) is None:
                    raise UsageError(
                        f"This model's chat template leaves `--{name}` out of these chats. Put "
                        "its text in the prompts."
                    )
                parts.append(TextPart(name, at, is_template=True))
        if self._tools:
            marked = self._apply(turns, [as_function_tool(_MARKED_TOOL)])
            at = _difference(text, marked) if _MARK in marked else None
            parts.append(TextPart(TOOLS, at, is_template=True, given=as_text(self._tools)))
        for number, turn in enumerate(turns[:n_named]):
            for key in (*REASONING_KEYS, "content", "function_calls"):
                if turn.get(key) and (given := as_text(turn[key])).strip():
                    at = _find(given, text, self._apply(_changed(turns, number, key, _MARK)))
                    if key not in REASONING_KEYS:
                        name = f"{turn['role']}_{number}"
                        parts.append(TextPart(name, at, is_call=key == "function_calls"))
                    elif at:  # Many templates drop reasoning on purpose.
                        parts.append(TextPart(f"reasoning_{number}", at))
            parts += self._calls(turns, number, text)
        return tuple(parts)

    def _calls(self, turns: Sequence[Message], number: int, text: str) -> Iterator[TextPart]:
        """Yield a `TextPart` for each tool call in `turns[number]`, given the rendered `text`."""
        calls, name = tool_calls(turns[number]), f"{turns[number]['role']}_{number}"

        def render(index: int, key: str, value: Any) -> str:
            function = calls[index]["function"] | {key: value}
            changed = _changed(calls, index, "function", function)
            return self._apply(_changed(turns, number, "tool_calls", changed))

        for index, call in enumerate(calls):
            at = None
            # Only the first mark counts, because a template may repeat the name beside the result.
            if (start := render(index, "name", _MARK).find(_MARK)) >= 0:
                at = (start, start + len(call["function"]["name"]))
                if (bare := render(index, "arguments", {})) != text:
                    first, last = _difference(text, bare)
                    at = (min(at[0], first), max(at[1], last))
            yield TextPart(name, at, is_call=True, given=as_text(call))

    @property
    def _tools(self) -> Sequence[Tool]:
        if self.chat.tools and TOOLS in self.arguments:
            raise UsageError(
                "A chat has its own tools. Remove those, or the tools in `--template-args`."
            )
        return self.chat.tools or self.arguments.get(TOOLS) or ()

    def _turns(self, prompt: str, answer: str | None = None) -> list[Message]:
        turns = _changed(self.chat.turns, len(self.chat.turns) - 1, "content", prompt)
        if answer is None:
            return turns
        return [*turns, self.chat.replies.get(answer, {"role": "assistant", "content": answer})]

    def _render(self, prompt: str, answer: str | None = None) -> str:
        return self._apply(self._turns(prompt, answer))

    def _apply(self, turns: Sequence[Message], tools: Sequence[Tool] = ()) -> str:
        messages, tools = [self._adapted(turn) for turn in turns], tools or self._tools
        users = (message for message in messages if message["role"] == "user")
        if self.prefix is not None and (first := next(users, None)):
            first["content"] = self.prefix + first["content"]
        if self.system is not None:
            if any(message["role"] == SYSTEM for message in messages):
                raise UsageError("A chat has its own system turn. Remove that, or `--system`.")
            messages.insert(0, {"role": SYSTEM, "content": self.system})
        if tools and not self._renders_mark("bare tools", [_USER], [_MARKED_TOOL]):
            tools = [as_function_tool(tool) for tool in tools]
        try:
            return self._run(messages, tools)
        except Exception as error:  # A template is a program, and can fail in any way.
            roles = ", ".join(message["role"] for message in messages[:12])
            is_one_exchange = roles in ("user", "user, assistant") and not tools
            remedy = _REMEDY if is_one_exchange else "Use only the turns that it supports."
            raise UsageError(
                f"This model's chat template fails on the turns {roles} ({error}). {remedy}"
            ) from error

    def _adapted(self, turn: Message) -> dict[str, Any]:
        """Return a turn with its tool calls and results in the form that the template takes.

        Some templates take objects and others JSON text. Given the wrong form, a template drops the
        value or escapes it twice.
        """
        message = {key: turn[key] for key in turn if key not in ("tool_calls", "function_call")}
        if calls := tool_calls(turn):
            message["tool_calls"] = calls if self._takes_objects else [*map(_with_json_text, calls)]
        if isinstance(message.get("content"), dict | list):
            call = self._adapted(
                {"role": "assistant", "content": "", "tool_calls": _calls_with({})}
            )
            result = {"role": "tool", "content": {"key": _MARK}, "tool_call_id": _MARK[1:10]}
            if not self._renders_mark("object results", [_USER, call, result]):
                message["content"] = as_text(message["content"])
        return message

    @property
    def _takes_objects(self) -> bool:
        turn = {"role": "assistant", "content": "", "tool_calls": _calls_with({"key": _MARK})}
        return self._renders_mark("object arguments", [_USER, turn])

    def _renders_mark(self, form: str, turns: list[Any], tools: Sequence[Tool] = ()) -> bool:
        """Return whether the placeholder `_MARK` in a sample chat survives the template.

        A template that raises an error gives False. The answer is cached under the name `form`.
        """

        def check() -> bool:
            try:
                return _MARK in self._run(turns, tools)
            except Exception:
                return False

        return bool(self._once(form, check))

    def _run(self, messages: list[dict[str, Any]], tools: Sequence[Tool]) -> str:
        def dated_source() -> str:
            # Some models have a second template, for chats with tools.
            source = self.tokenizer.get_chat_template(tools=tools or None)
            return _ASKS_THE_TIME.sub(lambda call: self.day.strftime(call["quoted_format"]), source)

        text: str = self.tokenizer.apply_chat_template(
            messages,
            chat_template=self._once("source with tools" if tools else "source", dated_source),
            tokenize=False,
            add_generation_prompt=messages[-1]["role"] not in ASSISTANT_ROLES,
            **{**self.arguments, TOOLS: list(tools) or None},
        )
        return text

    def _once(self, name: str, compute: Callable[[], Any]) -> Any:
        if name not in self._known:
            self._known[name] = compute()
        return self._known[name]


def _calls_with(arguments: Mapping[str, str]) -> list[dict[str, Any]]:
    # Mistral's templates insist on an id of nine characters.
    function = {"name": "sample", "arguments": arguments}
    return [{"type": "function", "id": _MARK[1:10], "function": function}]


def _with_json_text(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    return call | {"function": function | {"arguments": as_text(function["arguments"])}}


def _changed(items: Sequence[Message], index: int, key: str, value: Any) -> list[Message]:
    return [*items[:index], {**items[index], key: value}, *items[index + 1 :]]


def n_shared(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Return the length of the common prefix of two sequences."""
    if first[: len(second)] == second:
        return len(second)
    pairs = zip(first, second, strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _split(text: str, mark: str, what: str) -> tuple[str, str]:
    if text.count(mark) != 1:
        raise UsageError(f"This model's chat template drops or repeats the {what}. {_REMEDY}")
    before, after = text.split(mark)
    return before, after


def _difference(text: str, other: str) -> Range:
    """Return the range of `text` left after removing the prefix and suffix shared with `other`."""
    start = n_shared(text, other)
    return start, len(text) - n_shared(text[start:][::-1], other[start:][::-1])


def _find(content: str, text: str, marked: str) -> Range | None:
    """Return the range of `content` in `text`, or None if the template dropped it.

    `marked` is the same chat rendered with the placeholder `_MARK` instead of `content`.
    """
    before, mark, after = marked.partition(_MARK)
    return _locate(content, text, before, after) if mark else None


def _locate(prompt: str, text: str, before: str, after: str) -> Range:
    """Return the range of `prompt` in `text`, where it lies between `before` and `after`.

    If the template has altered the prompt, the whole range between the two is returned.
    """
    start, stop = n_shared(text, before), len(text) - n_shared(text[::-1], after[::-1])
    found = text.rfind(prompt, start, stop)
    return (start, max(start, stop)) if found < 0 else (found, found + len(prompt))
