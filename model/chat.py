"""Rendering a prompt and an answer with the model's own chat template."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

from fcdb.errors import UsageError
from fcdb.model.options import PLACEHOLDER
from fcdb.queries.query import Range

# Digits, because a template may change the letter case of a message or escape it.
_PROMPT_MARK, _ANSWER_MARK = "7301985526410", "7301985526411"
_ASKS_THE_TIME = re.compile(r"""strftime_now\(\s*(?P<quoted_format>"[^"]*"|'[^']*')\s*\)""")
_REMEDY = f"Use --template raw, or a text of your own such as 'Q: {PLACEHOLDER} A:'."


class Rendering(NamedTuple):
    """The text of a run, and where the user's parts lie in it."""

    text: str
    prompt: Range
    answer: Range
    """It includes whatever joins it to the text before. The run stops where it does."""


@dataclass(frozen=True)
class ChatTemplate:
    tokenizer: Any
    day: date
    """What a template that prints today's date is told."""

    def __post_init__(self) -> None:
        if not self.tokenizer.chat_template:
            raise UsageError(f"This model has no chat template. {_REMEDY}")

    @cached_property
    def frame(self) -> tuple[str, str]:
        """The text before and after a prompt that has no answer yet."""
        return _split(self._render(_PROMPT_MARK), _PROMPT_MARK, "prompt")

    def unanswered(self, prompt: str) -> Rendering:
        """The user's turn, and the template's generation prompt."""
        text = self._render(prompt)
        return Rendering(text, _locate(prompt, text, *self.frame), (len(text), len(text)))

    def answered(self, prompt: str, answer: str) -> Rendering:
        """Both turns. With an empty answer, the text stops where the template would put one.

        This is not the generation prompt plus the answer. Templates close a reasoning block, name
        a channel, or trim the messages.
        """
        before, between, closing = self._answered_frame
        opening = self._render(prompt, _ANSWER_MARK).rpartition(_ANSWER_MARK)[0]
        place = _locate(prompt, opening, before, between)
        # A space belongs to the token that follows it.
        header = opening.rstrip(" ")
        if not answer:
            return Rendering(header, place, (len(header), len(header)))
        text = self._render(prompt, answer)
        stop = len(text) - n_shared(text[::-1], closing[::-1])
        return Rendering(text, place, (min(n_shared(text, header), stop), stop))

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

    def _render(self, prompt: str, answer: str | None = None) -> str:
        messages = [{"role": "user", "content": prompt}]
        if answer is not None:
            messages.append({"role": "assistant", "content": answer})
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages,
                chat_template=self._dated_source,
                tokenize=False,
                add_generation_prompt=answer is None,
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise UsageError(
                f"This model's chat template fails on a text message ({error}). {_REMEDY}"
            ) from error
        return text


def n_shared(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of the common prefix."""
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
