"""Decode token ids, and find each token's characters in the result."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fcdb.model.chat import n_shared

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
# If this many tokens in a row end inside a character, decoding them again each time is too slow.
_MAX_PENDING = 1024


class Decoded(NamedTuple):
    """A text, and where each of the tokens that spell it starts and ends, if that is known."""

    text: str
    starts: list[int | None]
    ends: list[int | None]


def decode_mid_sentence(tokenizer: Any, runs: Iterable[list[int]]) -> list[str]:
    """Decode each list of token ids, keeping the leading space that SentencePiece would drop.

    Each of `runs` is one list of token ids.
    """
    backend = tokenizer.backend_tokenizer
    anchor = backend.encode("a", add_special_tokens=False).ids
    prefix = backend.decode(anchor, skip_special_tokens=False)
    texts = backend.decode_batch([anchor + run for run in runs], skip_special_tokens=False)
    return [text.removeprefix(prefix) for text in texts]


@dataclass
class Decoder:
    """Decodes a tokenizer's ids, with their character offsets. Special tokens are spelled out."""

    tokenizer: Any
    _pieces: dict[int, str] = field(default_factory=dict, repr=False)

    def whole_text(self, ids: list[int]) -> Decoded:
        """Decode the tokens of a whole text, at whose start the tokenizer may drop a space."""
        text = self.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)
        decoded = self.continuation(ids)
        n_dropped = len(decoded.text) - len(text)
        if not n_dropped or not decoded.text.endswith(text):
            return decoded
        return Decoded(text, *(moved(offsets, -n_dropped) for offsets in decoded[1:]))

    def continuation(self, ids: list[int]) -> Decoded:
        """Decode tokens that follow others. All the tokens of a split character cover it."""
        new = list(set(ids).difference(self._pieces))
        text, *pieces = decode_mid_sentence(self.tokenizer, [ids, *([id] for id in new)])
        self._pieces.update(zip(new, pieces, strict=True))
        starts: list[int | None] = [None] * len(ids)
        ends = starts.copy()
        # The tokens from `first` on spell the text from `origin` on, and `done` characters are whole.
        first = origin = done = 0
        for position, id in enumerate(ids):
            piece = own = self._pieces[id]
            if first < position:
                [piece] = decode_mid_sentence(self.tokenizer, [ids[first : position + 1]])
            start = done
            if text.startswith(piece, origin) and not piece.endswith(_REPLACEMENT):
                first, origin = position + 1, origin + len(piece)
                done = end = origin
            elif position - first < _MAX_PENDING:
                spelled = text[origin : origin + len(piece)]
                done = max(done, origin + n_shared(piece.removesuffix(_REPLACEMENT), spelled))
                end = min(done + 1, len(text))
            else:
                break
            # Bytes that never became a character are not part of the token that follows them.
            starts[position], ends[position] = max(start, end - len(own)), end
        return Decoded(text, starts, ends)


def moved(offsets: Sequence[int | None], by: int) -> list[int | None]:
    """Return character offsets with a number added. None stays, and none falls below 0."""
    return [None if offset is None else max(offset + by, 0) for offset in offsets]
