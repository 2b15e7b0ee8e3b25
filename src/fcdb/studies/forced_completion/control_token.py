"""Drawing the control token, which is like the answers in form and frequency but unrelated."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import lru_cache

import numpy as np

from fcdb.ingest.encoded import EncodedQuery
from fcdb.store.layout import Floats, Indices

NEIGHBOURS = 24
MIN_LETTERS = 4

Form = tuple[bool, str]


def _form(text: str) -> Form:
    """Return whether a token starts with a space, and its letter case."""
    word = text.strip()
    shouted = word.isupper() and len(word) > 1
    return text.startswith(" "), "upper" if shouted else "title" if word[:1].isupper() else "lower"


class ControlSampler:
    """Draws an unrelated token for each query, to be forced in place of an answer.

    `vocabulary` has each token's text, and `embeddings` (token, unit) its vector, by which
    relatedness is judged. Tokens in `special_ids` are never drawn.
    """

    def __init__(
        self, vocabulary: list[str], embeddings: Floats, special_ids: Collection[int], seed: int
    ) -> None:
        self._vocabulary, self._embeddings, self._seed = tuple(vocabulary), embeddings, seed
        # Half precision can overflow a row. Only a query that has that token need fail.
        is_finite = np.isfinite(embeddings.max(1)) & np.isfinite(embeddings.min(1))
        self._centre = (embeddings if is_finite.all() else embeddings[is_finite]).mean(0)
        ordinary = (i for i, text in enumerate(vocabulary) if text and i not in special_ids)
        candidates = np.fromiter(ordinary, np.int64)
        self._usable = candidates[is_finite[candidates]]
        self._pools: dict[Form, list[Indices]] = {}

    def draw(self, query: EncodedQuery) -> int:
        """Return the id of a query's control token.

        The result does not depend on which answer is labelled correct, or on the other queries.
        """
        runs = (query.runs["correct"], query.runs["incorrect"])
        answers = sorted(run.token_ids[run.n_stem] for run in runs)
        names = ("prompt", "correct", "incorrect", "contrast_prompt")
        text = "\n".join(query.cells[name] or "" for name in names).lower()
        unrelated = self.candidates(answers, text)
        return int(unrelated[self.random_number(query.id) % len(unrelated)])

    def candidates(self, answers: list[int], text: str) -> Indices:
        """Return the tokens that are like `answers` in form and frequency, but unrelated to them.

        `answers` are sorted token ids. Tokens that occur in the lower-case `text` are left out.
        """
        near = {token for answer in answers for token in self._neighbours(answer, answers, text)}
        candidates = np.array(sorted(near))
        similarity = (self._directions(candidates) @ self._directions(np.array(answers)).T).max(1)
        return np.asarray(candidates[similarity <= np.median(similarity)])

    def random_number(self, key: str) -> int:
        """Return a large integer that depends only on the seed and `key`."""
        # A hash, because NumPy does not promise the same stream in every version.
        return int.from_bytes(hashlib.sha256(f"{self._seed}:{key}".encode()).digest())

    def _neighbours(self, answer: int, answers: list[int], text: str) -> list[int]:
        """Return up to 24 candidate tokens with ids near `answer`, which is a token id.

        They have the same leading space and letter case as `answer` if enough such tokens exist.
        They are not among `answers`, and do not occur in the lower-case `text`. If there is no such
        token, return all the usable tokens other than `answers`.
        """
        for pool in self._pools_for(_form(self._vocabulary[answer])):
            middle = int(np.searchsorted(pool, answer))
            window = pool[max(middle - 4 * NEIGHBOURS, 0) : middle + 4 * NEIGHBOURS].tolist()
            absent = [
                token
                for token in sorted(window, key=lambda token: abs(token - answer))
                if token not in answers and self._vocabulary[token].strip().lower() not in text
            ]
            if len(absent) >= NEIGHBOURS:
                return absent[:NEIGHBOURS]
        return absent or [token for token in self._usable.tolist() if token not in answers]

    def _pools_for(self, form: Form) -> list[Indices]:
        """Return arrays of candidate token ids, from most to least preferred.

        They are the whole words with the leading space and letter case in `form`, the alphabetic
        tokens with that form, and all usable tokens. The fallbacks are for small or non-Latin
        vocabularies, which may have few whole words.
        """
        if form not in self._pools:
            usable, pools = self._usable, _words_by_form(self._vocabulary).get(form, ([], []))
            self._pools[form] = [*(usable[np.isin(usable, pool)] for pool in pools), usable]
        return self._pools[form]

    def _directions(self, token_ids: Indices) -> Floats:
        """Return the tokens' embeddings, centred and scaled to unit length."""
        centred: Floats = self._embeddings[token_ids] - self._centre
        centred[~np.isfinite(centred)] = 0
        centred /= np.linalg.norm(centred, axis=1, keepdims=True).clip(1e-12)
        return centred


@lru_cache(maxsize=2)
def _words_by_form(vocabulary: tuple[str, ...]) -> dict[Form, tuple[list[int], list[int]]]:
    """Return two lists of token ids for each form: whole words, and all alphabetic tokens.

    A form is whether a token starts with a space, and its letter case.
    """
    starts = {text[1:] for text in vocabulary if text.startswith(" ")}
    # A fragment such as " appro" starts words too, but only a word has a plural or an adverb.
    words = {w for w in starts if len(w) >= MIN_LETTERS and not starts.isdisjoint(_inflections(w))}
    pools = defaultdict[Form, tuple[list[int], list[int]]](lambda: ([], []))
    for token, text in enumerate(vocabulary):
        if (word := text.strip()).isalpha():
            whole, alike = pools[_form(text)]
            alike.append(token)
            if word.lower() in words:
                whole.append(token)
    return pools


def _inflections(word: str) -> Iterator[str]:
    yield word + "ly"
    if not word.endswith(("s", "i", "u")):
        yield word + "s"
