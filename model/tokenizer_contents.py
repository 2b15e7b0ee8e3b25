"""What fcdb derives from a whole tokenizer: the digests that it records, and each token's text."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from fcdb.memo import remembered

_FALLBACK_BYTE = re.compile("<0x[0-9A-F]{2}>")


class TokenizerContents:
    """A tokenizer as it is at first use. Make a new one for each call, since it can be changed."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    @cached_property
    def _key(self) -> bytes:
        """A digest of all that the tokenizer holds. It varies by version, so never store it."""
        return hashlib.sha256(self._tokenizer.backend_tokenizer.to_str().encode()).digest()

    @remembered(lambda self: self._key)
    def rules_digest(self) -> str:
        """Return a digest of how text is cut: the normaliser, splits, merges and scores."""
        # Without the settings that are off, so that a library may add one.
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


def decode_mid_sentence(tokenizer: Any, runs: Iterable[list[int]]) -> list[str]:
    """Return each run's text, with the leading space that SentencePiece would drop."""
    backend = tokenizer.backend_tokenizer
    anchor = backend.encode("a", add_special_tokens=False).ids
    prefix = backend.decode(anchor, skip_special_tokens=False)
    texts = backend.decode_batch([anchor + run for run in runs], skip_special_tokens=False)
    return [text.removeprefix(prefix) for text in texts]
