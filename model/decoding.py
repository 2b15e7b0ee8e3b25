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
        reached, are_whole = self._ends(ids, text)
        # The first bytes of a character can decode to more characters than all of them do.
        for position in range(len(reached) - 1, 0, -1) if not all(are_whole) else ():
            reached[position - 1] = min(reached[position - 1 : position + 1])
        done = 0
        for position, (end, is_whole) in enumerate(zip(reached, are_whole, strict=True)):
            # Bytes that never became a character are not part of the token that follows them.
            starts[position] = max(done, end - len(self._pieces[ids[position]]), 0)
            ends[position], done = end, end if is_whole else end - 1
        return Decoded(text, starts, ends)

    def _ends(self, ids: list[int], text: str) -> tuple[list[int], list[bool]]:
        """Return how far in `text` each token reaches, and whether its last character is whole."""
        ends, are_whole = [], []
        first = origin = 0  # The tokens from `first` on spell the text from `origin` on.
        for position, id in enumerate(ids):
            if position - first > _MAX_PENDING:
                break
            piece = self._pieces[id]
            if first < position:
                [piece] = decode_mid_sentence(self.tokenizer, [ids[first : position + 1]])
            are_whole.append(text.startswith(piece, origin) and not piece.endswith(_REPLACEMENT))
            if are_whole[-1]:
                first, origin = position + 1, origin + len(piece)
                ends.append(origin)
            else:
                n_whole = n_shared(piece[:-1], text[origin : origin + len(piece)])
                ends.append(min(origin + n_whole + 1, len(text)))
        return ends, are_whole


def moved(offsets: Sequence[int | None], by: int) -> list[int | None]:
    """Return character offsets with a number added. None stays, and none falls below 0."""
    return [None if offset is None else max(offset + by, 0) for offset in offsets]
