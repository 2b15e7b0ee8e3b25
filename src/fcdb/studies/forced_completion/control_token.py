"""Drawing the control run's token: like the answers in form and frequency, but unrelated."""

import hashlib
from collections.abc import Collection, Iterator
from functools import cached_property

import numpy as np

from fcdb.ingest.encoded import EncodedQuery
from fcdb.store.layout import Floats, Indices

NEIGHBOURS = 24
MIN_LETTERS = 4

Form = tuple[bool, str]


def _form(text: str) -> Form:
    """Whether a token starts with a space, and its letter case."""
    word = text.strip()
    shouted = word.isupper() and len(word) > 1
    return text.startswith(" "), "upper" if shouted else "title" if word[:1].isupper() else "lower"


class ControlSampler:
    def __init__(
        self, vocabulary: list[str], embeddings: Floats, special_ids: Collection[int], seed: int
    ) -> None:
        self._vocabulary, self._embeddings, self._seed = vocabulary, embeddings, seed
        # Half precision can overflow a row. Only a query that has that token need fail.
        is_finite = np.isfinite(embeddings.max(1)) & np.isfinite(embeddings.min(1))
        self._centre = (embeddings if is_finite.all() else embeddings[is_finite]).mean(0)
        ordinary = (i for i, text in enumerate(vocabulary) if text and i not in special_ids)
        self._usable = [i for i in ordinary if is_finite[i]]
        self._pools: dict[Form, list[Indices]] = {}

    def draw(self, query: EncodedQuery) -> int:
        """The same token whichever answer is labelled correct, and whatever else is in the set."""
        runs = (query.runs["correct"], query.runs["incorrect"])
        answers = sorted(run.token_ids[run.n_stem] for run in runs)
        names = ("prompt", "correct", "incorrect", "contrast_prompt")
        text = "\n".join(query.cells[name] or "" for name in names).lower()
        near = {token for answer in answers for token in self._neighbours(answer, answers, text)}
        candidates = np.array(sorted(near))
        similarity = (self._directions(candidates) @ self._directions(np.array(answers)).T).max(1)
        unrelated = candidates[similarity <= np.median(similarity)]
        # A hash, because NumPy does not promise the same stream in every version.
        draw = int.from_bytes(hashlib.sha256(f"{self._seed}:{query.id}".encode()).digest())
        return int(unrelated[draw % len(unrelated)])

    def _neighbours(self, answer: int, answers: list[int], text: str) -> list[int]:
        """The tokens nearest in id that have the answer's form and are absent from `text`."""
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
        return absent or [token for token in self._usable if token not in answers]

    def _pools_for(self, form: Form) -> list[Indices]:
        """Best first. A small or non-Latin vocabulary may have too few whole words."""
        if form not in self._pools:
            texts = self._vocabulary
            alike = [
                i for i in self._usable if _form(texts[i]) == form and texts[i].strip().isalpha()
            ]
            whole = [i for i in alike if texts[i].strip().lower() in self._whole_words]
            self._pools[form] = [np.array(pool, int) for pool in (whole, alike, self._usable)]
        return self._pools[form]

    @cached_property
    def _whole_words(self) -> set[str]:
        """A fragment such as " appro" starts words too, but only a word has a plural or adverb."""
        starts = {text[1:] for text in self._vocabulary if text.startswith(" ")}
        return {
            word
            for word in starts
            if len(word) >= MIN_LETTERS and not starts.isdisjoint(_inflections(word))
        }

    def _directions(self, token_ids: Indices) -> Floats:
        centred: Floats = self._embeddings[token_ids] - self._centre
        centred[~np.isfinite(centred)] = 0
        centred /= np.linalg.norm(centred, axis=1, keepdims=True).clip(1e-12)
        return centred


def _inflections(word: str) -> Iterator[str]:
    yield word + "ly"
    if not word.endswith(("s", "i", "u")):
        yield word + "s"
