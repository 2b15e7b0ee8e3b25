"""Turn prompts and answers into tokens, and derive a tokenizer's digests and token texts."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property
from typing import Any, NamedTuple, Self

from fcdb.errors import QuerySetError, UsageError
from fcdb.memo import remembered
from fcdb.model.chat import PREFIX, ChatTemplate, Rendering, TextPart
from fcdb.model.decoding import Decoded, Decoder, decode_mid_sentence
from fcdb.model.options import PLACEHOLDER, PromptOptions
from fcdb.queries.schema import Chat, Range

_BRACKETED = re.compile(r"<.+>|\[.+\]")

_FALLBACK_BYTE = re.compile("<0x[0-9A-F]{2}>")


class Token(NamedTuple):
    """A token's id, and the range of characters that it covers in the rendered text."""

    id: int
    start: int
    stop: int


@dataclass
class Prompter:
    """Applies an experiment's template to prompts and answers, and tokenises the result."""

    tokenizer: Any
    options: PromptOptions
    chat: ChatTemplate | None
    bos_id: int | None
    """The BOS token to prepend if the text does not start with it, or None to add none."""
    enclosing: tuple[list[int], list[int]] | None = None
    """For an encoder, the ids that go before and after each whole run, such as [CLS] and [SEP]."""
    _prepared: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def create(
        cls, tokenizer: Any, config: Any, options: PromptOptions, day: date | None = None
    ) -> Self:
        """Make a prompter for a model's tokenizer and transformers `config`.

        `day` is the date that a chat template prints, by default today.
        """
        from fcdb.model.encoders import enclosing_tokens, is_encoder  # It imports torch.

        chat = None
        if options.template == "chat":
            texts, arguments = (options.system, options.prefix), options.template_args or {}
            chat = ChatTemplate(tokenizer, day or date.today(), *texts, arguments)
            chat.require_usable()
        if is_encoder(config):
            enclosing = ([], []) if options.bos == "no" else enclosing_tokens(tokenizer)
            return cls(tokenizer, options, chat, None, enclosing)
        bos_id = tokenizer.bos_token_id
        if options.bos == "yes":
            bos_id = getattr(config, "bos_token_id", None) if bos_id is None else bos_id
            if bos_id is None:
                raise UsageError("This model has no BOS token. Use `--bos auto`.")
        # A chat template writes its own BOS where the model expects one.
        elif options.bos == "no" or chat or tokenizer("a").input_ids[0] != bos_id:
            bos_id = None
        return cls(tokenizer, options, chat, bos_id)

    def within(self, chat: Chat | None) -> Self:
        """Return a prompter that renders each prompt as the last turn of `chat`, if given."""
        if chat is None:
            return self
        _ = self._special_pattern, self._markers  # Fill the caches, so that copies share them.
        later = copy(self)
        later.chat = replace(self._required_chat(), chat=chat)
        return later

    def _required_chat(self) -> ChatTemplate:
        if self.chat is None:
            raise UsageError("These queries are chats, so they need `--template chat`.")
        return self.chat

    @property
    def frame(self) -> tuple[str, str]:
        """The text before and after a prompt that has no answer."""
        if self.chat:
            return self.chat.frame
        template = PLACEHOLDER if self.options.template == "raw" else self.options.template
        before, after = template.split(PLACEHOLDER)
        return (self.options.prefix or "") + before, after

    @cached_property
    def special_ids(self) -> frozenset[int]:
        return frozenset(self._special_texts)

    @cached_property
    def decoder(self) -> Decoder:
        return Decoder(self.tokenizer)

    @cached_property
    def chat_template_digest(self) -> str | None:
        return text_digest(self.tokenizer.get_chat_template()) if self.chat else None

    def statement(self, text: str | Chat) -> Rendering:
        """Render a text or a chat that has no answer."""
        if not isinstance(text, str):
            return replace(self._required_chat(), chat=text).conversation()
        if self.chat:
            return self.chat.unanswered(text)
        (before, after), prefix = self.frame, self.options.prefix
        framed, prompt = before + text + after, (len(before), len(before) + len(text))
        parts = (TextPart(PREFIX, (0, len(prefix)), is_template=True),) if prefix else ()
        return Rendering(framed, text, prompt, (len(framed), len(framed)), parts)

    def forced(self, prompt: str, answer: str) -> Rendering:
        """Render a prompt followed by a given answer, as for teacher forcing.

        The option `join` separates them. Without it, the chat template does, or a space if needed.
        """
        join = self.options.join
        if self.chat and not join:
            return self.chat.answered(prompt, answer)
        if self.chat and answer in self.chat.chat.replies:
            raise UsageError("An answer has reasoning or tool calls, so leave out `--join`.")
        question = self.chat.answered(prompt, "") if self.chat else self.statement(prompt)
        if join is not None:
            return _extended(question, join + answer)
        if _ends_in_one_space(question.text) and re.match(r" \S", answer):
            return _extended(question, answer[1:])
        is_spaced = not question.text[-1:].strip() or answer[0].isspace()
        needs_no_space = is_spaced or self._ends_in_a_marker(question.text)
        return _extended(question, answer if needs_no_space else f" {answer}")

    def responded(self, prompt: str, response: str) -> Rendering:
        """Render a prompt followed by the model's generated response, with no separator."""
        if self.chat:
            return _extended(self.chat.answered(prompt, ""), response)
        # The model writes a last space as part of its first token.
        opening = prompt[:-1] if not self.frame[1] and _ends_in_one_space(prompt) else prompt
        return _extended(self.statement(opening), response)._replace(given=prompt)

    def opening(self, prompt: str | Chat) -> Rendering:
        """Render the text to generate from. A chat template may leave room for reasoning."""
        return (
            self.statement(prompt)
            if self.chat or not isinstance(prompt, str)
            else self.responded(prompt, "")
        )

    def tokens(self, prompt: str, response: str) -> list[Token]:
        """Tokenise a prompt and a generated response. An empty response gives the prompt alone."""
        return self.encode(self.responded(prompt, response), is_response=True)

    def prepare(self, texts: list[str]) -> None:
        """Tokenise in one parallel batch the texts that will next be passed to `encode`."""
        self._prepared = dict(zip(texts, self._tokenise(texts) if texts else [], strict=True))

    def encode(self, rendering: Rendering, *, is_response: bool = False) -> list[Token]:
        """Tokenise a rendering as one string, because an answer on its own splits differently.

        Tokens after the end of the answer are dropped, and BOS is prepended if it is needed.
        `is_response` says that the model generated the answer, so that a special token's name in it
        is plain text. Such a name elsewhere raises QuerySetError unless `special_tokens` is set.
        """
        text, end = rendering.text, rendering.answer[1]
        tokens = _tokens(self._prepared.get(text) or self._tokenise([text])[0])
        if as_text := self._spelled_out(rendering, is_response):
            tokens = self._encode_literally(text, tokens, as_text)
        if end < len(text):
            tokens = [token for token in tokens if token.start < end or token.stop <= end]
        if self.bos_id is not None and not (tokens and tokens[0].id == self.bos_id):
            tokens.insert(0, Token(self.bos_id, 0, 0))
        return tokens

    @cached_property
    def _special_texts(self) -> dict[int, str]:
        added = self.tokenizer.added_tokens_decoder.items()
        return {id: token.content for id, token in added if token.special}

    @cached_property
    def _special_pattern(self) -> re.Pattern[str]:
        texts = (text for text in self._special_texts.values() if text.strip())
        return re.compile("|".join(map(re.escape, texts)) or "(?!)")

    @cached_property
    def _markers(self) -> tuple[str, ...]:
        """The texts of marker tokens such as <|assistant|>, even if not flagged as special."""
        added = self.tokenizer.added_tokens_decoder.values()
        return tuple(t.content for t in added if t.special or _BRACKETED.fullmatch(t.content))

    def _ends_in_a_marker(self, question: str) -> bool:
        header = question if self.options.special_tokens == "tokens" else self.frame[1]
        return header.endswith(self._markers)

    def _spelled_out(self, rendering: Rendering, is_response: bool) -> list[Range]:
        """Return the ranges in which a special token's name must be tokenised as plain text."""

        def names(at: Range, given: str | None = None) -> list[Range]:
            matches = self._special_pattern.finditer(rendering.text, *at)
            return [match.span() for match in matches if given is None or match[0] in given]

        parts = [p for p in rendering.parts if p.given is not None or not p.is_template]
        in_prompt = [name for part in parts if part.at for name in names(part.at, part.given)]
        in_prompt += names(rendering.prompt)
        in_answer = names(rendering.answer, rendering.given_answer)
        # Special tokens were removed from a response, so any such name in it is plain text.
        generated, written = (in_answer, in_prompt) if is_response else ([], in_prompt + in_answer)
        if written and self.options.special_tokens is None:
            start, stop = written[0]
            raise QuerySetError(
                f"The text {rendering.text[max(start - 30, 0) : stop + 30]!r} spells "
                f"{rendering.text[start:stop]}, which is one of this model's special tokens. "
                "Say which you mean:\n"
                "  `--special-tokens tokens`  the token itself, as in an already rendered chat\n"
                "  `--special-tokens text`    ordinary characters"
            )
        return generated + written if self.options.special_tokens == "text" else generated

    def _tokenise(self, texts: list[str], *, literal: bool = False) -> Any:
        """Return the tokenizer's native encoding of each text, with no special tokens added.

        With `literal`, a special token's name is tokenised as plain text. Native encodings are used
        because they add no garbage-collection cost.
        """
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return self.tokenizer(texts, split_special_tokens=literal, **options).encodings

    def _as_characters(self, text: str, start: int, stop: int) -> list[Token]:
        return _tokens(self._tokenise([text[start:stop]], literal=True)[0], start)

    def _encode_literally(self, text: str, tokens: list[Token], names: list[Range]) -> list[Token]:
        """Tokenise `text` again, treating the special tokens' names at `names` as plain text."""
        literal, done = [], 0
        for token in tokens:
            if token.id in self.special_ids and not overlaps(token, names):
                literal += [*self._as_characters(text, done, token.start), token]
                done = token.stop
        return literal + self._as_characters(text, done, len(text))


def _tokens(encoding: Any, origin: int = 0) -> list[Token]:
    pairs = zip(encoding.ids, encoding.offsets, strict=True)
    make = tuple.__new__  # This is twice as fast as calling Token().
    return [make(Token, (id, origin + start, origin + stop)) for id, (start, stop) in pairs]


def _extended(question: Rendering, ending: str) -> Rendering:
    text = question.text + ending
    return question._replace(text=text, answer=(len(question.text), len(text)))


def _ends_in_one_space(text: str) -> bool:
    return text.endswith(" ") and bool(text[-2:].strip())


def overlaps(token: Token, ranges: Sequence[Range]) -> bool:
    """Return whether a token's characters overlap any of the ranges."""
    return any(token.start < stop and start < token.stop for start, stop in ranges)


def decode_response(prompter: Prompter, token_ids: Sequence[int]) -> Decoded:
    """Decode generated tokens, leaving out special tokens, which so have no offsets."""
    special = prompter.special_ids
    text, *offsets = prompter.decoder.continuation([id for id in token_ids if id not in special])
    starts, ends = (
        [None if id in special else next(ordinary) for id in token_ids]
        for ordinary in map(iter, offsets)
    )
    return Decoded(text, starts, ends)


def response_text(prompter: Prompter, token_ids: Sequence[int]) -> str:
    return decode_response(prompter, token_ids).text


class TokenizerContents:
    """Cached digests and token texts of a tokenizer.

    Make a new instance for each operation, because the user can change a tokenizer in between.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    @cached_property
    def _key(self) -> bytes:
        """A digest of the whole tokenizer. It varies between versions, so never store it."""
        return hashlib.sha256(self._tokenizer.backend_tokenizer.to_str().encode()).digest()

    @remembered(lambda self: self._key)
    def rules_digest(self) -> str:
        """Return a digest of the tokenisation rules: the normaliser, splits, merges and scores."""
        # Drop disabled settings, so that a new library version can add one.
        described = json.loads(
            self._tokenizer.backend_tokenizer.to_str(),
            object_hook=lambda fields: {name: value for name, value in fields.items() if value},
        )
        parts = ("added_tokens", "normalizer", "pre_tokenizer", "model")
        return text_digest(json.dumps([described.get(part) for part in parts], sort_keys=True))

    @remembered(lambda self: self._key)
    def vocabulary_digest(self) -> str:
        """Return a digest of the tokens and their ids."""
        return text_digest(json.dumps(self._tokenizer.get_vocab(), sort_keys=True))

    @remembered(lambda self, n_vocab: (self._key, n_vocab))
    def texts(self, n_vocab: int) -> list[str]:
        """Return each token's text. Callers share the list, and must not change it."""
        texts = decode_mid_sentence(self._tokenizer, ([i] for i in range(n_vocab)))
        counts = Counter(texts)
        # A fallback byte such as <0x2E> must not pass for the real token with the same text.
        pieces = (self._tokenizer.backend_tokenizer.id_to_token(i) or "" for i in range(n_vocab))
        return [
            piece if counts[text] > 1 and _FALLBACK_BYTE.fullmatch(piece) else text
            for text, piece in zip(texts, pieces, strict=True)
        ]


def text_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
