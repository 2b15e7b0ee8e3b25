"""Turning a prompt and an answer into the tokens that the model sees."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from fcdb.errors import UsageError
from fcdb.ingest.options import PLACEHOLDER, IngestOptions
from fcdb.queries.schema import Range

_FALLBACK_BYTE = re.compile("<0x[0-9A-F]{2}>")


class Token(NamedTuple):
    """A token, and the characters that it covers, counted from the start of the user's prompt."""

    id: int
    start: int
    stop: int


def template_frame(tokenizer: Any, template: str) -> tuple[str, str]:
    """The text that a template puts before and after the prompt."""
    if template == "raw":
        return "", ""
    if template == "chat":
        if not tokenizer.chat_template:
            raise UsageError(
                "This model has no chat template. Use --template raw, or a text of your own "
                f"such as 'Q: {PLACEHOLDER} A:'."
            )
        message = {"role": "user", "content": PLACEHOLDER}
        template = tokenizer.apply_chat_template(
            [message], tokenize=False, add_generation_prompt=True
        )
        if template.count(PLACEHOLDER) != 1:
            raise UsageError(
                "This model's chat template rewrites the prompt. Give --template a text instead."
            )
    before, after = template.split(PLACEHOLDER)
    return before, after


@dataclass(frozen=True)
class Prompter:
    tokenizer: Any
    frame: tuple[str, str]
    bos_id: int | None
    """The token to put first, unless the template already does."""
    join: str | None
    special_ids: frozenset[int]

    @classmethod
    def create(
        cls, tokenizer: Any, config: Any, options: IngestOptions, frame: tuple[str, str]
    ) -> Self:
        bos_id = tokenizer.bos_token_id
        if options.bos == "yes":
            bos_id = getattr(config, "bos_token_id", None) if bos_id is None else bos_id
            if bos_id is None:
                raise UsageError("This model has no BOS token. Use --bos auto.")
        else:
            # A chat template writes its own BOS where the model expects one.
            follows_tokenizer = options.bos == "auto" and options.template != "chat"
            if not follows_tokenizer or tokenizer("a").input_ids[0] != bos_id:
                bos_id = None
        marked = {i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        return cls(tokenizer, frame, bos_id, options.join, frozenset(marked))

    def joint(self, prompt: str) -> str:
        """What goes before the answer."""
        default = "" if (prompt + self.frame[1])[-1].isspace() else " "
        return default if self.join is None else self.join

    def tokens(self, prompt: str, answer: str) -> list[Token]:
        """Tokenise the whole string, since an answer alone splits differently."""
        before, after = self.frame
        question = before + prompt + after
        text = question + self.joint(prompt) + answer if answer else question
        users = [(len(before), len(before) + len(prompt)), (len(text) - len(answer), len(text))]
        tokens = self._encode(text, 0, len(text), literal=False)
        if any(token.id in self.special_ids and overlaps(token, users) for token in tokens):
            tokens = self._encode_literally(text, tokens, users)
        if self.bos_id is not None and not (before and tokens[0].id == self.bos_id):
            tokens.insert(0, Token(self.bos_id, 0, 0))
        return [Token(id, start - len(before), stop - len(before)) for id, start, stop in tokens]

    def _encode(self, text: str, start: int, stop: int, *, literal: bool) -> list[Token]:
        encoded = self.tokenizer(
            text[start:stop],
            add_special_tokens=False,
            split_special_tokens=literal,
            return_offsets_mapping=True,
            verbose=False,
        )
        pairs = zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
        return [Token(id, start + first, start + last) for id, (first, last) in pairs]

    def _encode_literally(self, text: str, tokens: list[Token], users: list[Range]) -> list[Token]:
        """Keep the template's special tokens, and read everything between them as plain text."""
        literal, done = [], 0
        for token in tokens:
            if token.id in self.special_ids and not overlaps(token, users):
                literal += [*self._encode(text, done, token.start, literal=True), token]
                done = token.stop
        return literal + self._encode(text, done, len(text), literal=True)


def overlaps(token: Token, ranges: list[Range]) -> bool:
    return any(token.start < stop and start < token.stop for start, stop in ranges)


def decode_mid_sentence(tokenizer: Any, runs: Iterable[list[int]]) -> list[str]:
    """At the start of a text, SentencePiece would drop a leading space."""
    backend = tokenizer.backend_tokenizer
    anchor = backend.encode("a", add_special_tokens=False).ids
    prefix = backend.decode(anchor, skip_special_tokens=False)
    texts = backend.decode_batch([anchor + run for run in runs], skip_special_tokens=False)
    return [text.removeprefix(prefix) for text in texts]


def vocabulary_texts(tokenizer: Any, n_vocab: int) -> list[str]:
    texts = decode_mid_sentence(tokenizer, ([i] for i in range(n_vocab)))
    counts = Counter(texts)
    # A fallback byte such as <0x2E> must not pass for the real token with the same text.
    pieces = (tokenizer.backend_tokenizer.id_to_token(i) or "" for i in range(n_vocab))
    return [
        piece if counts[text] > 1 and _FALLBACK_BYTE.fullmatch(piece) else text
        for text, piece in zip(texts, pieces, strict=True)
    ]
