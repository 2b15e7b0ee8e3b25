"""Read the sentences of CoNLL and CoNLL-U files, as rows of words with lists of tags."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, groupby, islice
from typing import Any, NamedTuple

from fcdb.queries.roles import TEXT, WORDS
from fcdb.queries.schema import Range, Row, RowError

_N_FIELDS = 10
_WORD_ID = re.compile(r"(?P<first>[0-9]{1,9})(?:-(?P<last>[0-9]{1,9})|(?P<empty>\.[0-9]+))?")
_COMMENT = re.compile(r"#\s*(?P<key>[^=]*?)\s*(?:=\s*(?P<value>.*?))?\s*")
_SPACES = re.compile(r"\s*")
# Other white space, such as a no-break space, can be part of a word.
_SEPARATOR = re.compile(r"[ \t]+")
_NEW_DOCUMENT = "-DOCSTART-"
_N_OPENING_LINES = 200

# A line's location, and its text or the reason why it cannot be read.
Line = tuple[str, str | RowError]


class LocatedWords(list[str]):
    """Words whose characters in their text are known."""

    def __init__(self, words: Iterable[str], ranges: list[Range]) -> None:
        super().__init__(words)
        self.ranges = ranges


class _LineError(RowError):
    def __init__(self, place: str, fault: object) -> None:
        super().__init__(str(fault))
        self.place = place


class _Written(NamedTuple):
    """A stretch of a sentence as it is written, which stands for one word or for several."""

    form: str
    words: list[str]
    has_space_after: bool


def locate_words(words: Iterable[str], text: str) -> list[Range]:
    """Return where a text has each word, or raise RowError if it has anything else but spaces.

    >>> locate_words(["Go", "!"], " Go!")
    [(1, 3), (3, 4)]
    """
    ranges, end = [], 0
    for word in map(str.strip, words):
        gap = _SPACES.match(text, end)
        start = gap.end() if gap and word else end
        if not text.startswith(word, start):
            raise RowError(
                f"its text has {text[start : start + 30]!r} where its words have {word!r}"
            )
        end = start + len(word)
        ranges.append((start, end))
    if rest := text[end:].strip():
        raise RowError(f"its text goes on after its last word, with {rest[:30]!r}")
    return ranges


def conll_rows(lines: Iterator[Line], *, is_conllu: bool) -> Iterator[Row]:
    """Yield a row for each sentence. `lines` includes the blank ones, which end sentences.

    Unless `is_conllu`, the first lines decide between CoNLL-U's ten fields and plain columns.
    """
    opening = list(islice(lines, _N_OPENING_LINES))
    texts = (line.strip(" \t") for _, line in opening if isinstance(line, str) and line.strip())
    sample = next((line for line in texts if not line.startswith(("#", _NEW_DOCUMENT))), "")
    fields = sample.split("\t")
    is_conllu = is_conllu or (len(fields) == _N_FIELDS and bool(_WORD_ID.fullmatch(fields[0])))
    read = _UniversalDependencies() if is_conllu else _Columns(sample)
    for is_blank, group in groupby(chain(opening, lines), lambda line: not str(line[1]).strip()):
        if is_blank:
            continue
        sentence = list(group)
        try:
            if row := read([_readable(*line) for line in sentence]):
                yield sentence[0][0], row
        except _LineError as fault:
            yield fault.place, fault


def _readable(place: str, line: str | RowError) -> tuple[str, str]:
    if isinstance(line, RowError):
        raise _LineError(place, line)
    return place, line.strip(" \t")


class _Columns:
    """Reads lines that have a word and then its tags. `sample` is one such line."""

    def __init__(self, sample: str) -> None:
        self._has_tabs = "\t" in sample
        cells = self._split(sample)
        self._width = len(cells)
        self._is_numbered: bool | None = None
        self._document = 0

    def _split(self, line: str) -> list[str]:
        return [*map(str.strip, line.split("\t"))] if self._has_tabs else _SEPARATOR.split(line)

    def __call__(self, lines: Sequence[tuple[str, str]]) -> dict[str, Any] | None:
        rows: list[list[str]] = []
        for place, line in lines:
            cells = self._split(line)
            if line.startswith(_NEW_DOCUMENT):
                self._document += 1
            # A word can be # or a hashtag, and then it has as many cells as any other.
            elif line.startswith("#") and not rows and (len(cells) != self._width or " = " in line):
                continue
            elif len(cells) == self._width:
                rows.append(cells)
            else:
                fault = f"it has {len(cells)} columns, and the first word has {self._width}"
                raise _LineError(place, fault)
        if not rows:
            return None
        columns = [list(column) for column in zip(*rows, strict=True)]
        if self._is_numbered is None:
            numbers = ([str(n) for n in range(first, first + len(rows))] for first in (0, 1))
            self._is_numbered = self._width > 2 and columns[0] in numbers
        words, *tags = columns[self._is_numbered :]
        names = ["tag"] if len(tags) == 1 else [f"tag_{n}" for n in range(1, len(tags) + 1)]
        row = {WORDS: words} | {n: [*map(_value, of)] for n, of in zip(names, tags, strict=True)}
        return row | {"document": self._document} if self._document else row


class _UniversalDependencies:
    """Reads the sentences of a CoNLL-U file, in order."""

    def __init__(self) -> None:
        self._n_documents = 0
        self._document: str | None = None

    def __call__(self, lines: Sequence[tuple[str, str]]) -> dict[str, Any] | None:
        matches = (_COMMENT.fullmatch(line) for _, line in lines)
        comments = {match["key"]: match["value"] for match in matches if match}
        if "newdoc id" in comments or "newdoc" in comments:
            self._n_documents += 1
            self._document = comments.get("newdoc id") or str(self._n_documents)
        words, written = _words([line for line in lines if not line[1].startswith("#")])
        if not words:
            return None
        text, ranges = _sentence(written, comments.get(TEXT))
        _, forms, lemmas, upos, xpos, feats, heads, deprels, *_ = zip(*words, strict=True)
        tags = {"lemma": lemmas, "upos": upos, "xpos": xpos, "feats": feats, "deprel": deprels}
        return {
            "id": comments.get("sent_id"),
            TEXT: text,
            "document": self._document,
            WORDS: LocatedWords(forms, ranges),
            **{name: [*map(_value, cells)] for name, cells in tags.items()},
            "head_word": [None if head in ("0", "_") else int(head) - 1 for head in heads],
        }


def _value(cell: str) -> str | None:
    return None if cell in ("_", "") else cell


def _words(lines: Sequence[tuple[str, str]]) -> tuple[list[list[str]], list[_Written]]:
    """Return the fields of each word of a CoNLL-U sentence, and the words as they are written."""
    words: list[list[str]] = []
    written: list[_Written] = []
    last_in_range = 0
    for place, line in lines:
        fields = [field.strip(" ") for field in line.split("\t")]
        if len(fields) != _N_FIELDS:
            raise _LineError(place, f"it has {len(fields)} tab-separated fields, not {_N_FIELDS}")
        number, form, head, misc = fields[0], fields[1], fields[6], fields[9]
        id = _WORD_ID.fullmatch(number)
        if id and id["empty"]:  # An elided word, which the text does not have.
            continue
        if not id or int(id["first"]) != len(words) + 1:
            fault = f"its ID is {number[:20]!r}, not {len(words) + 1}; a blank line ends a sentence"
            raise _LineError(place, fault)
        if not re.fullmatch("_|[0-9]{1,9}", head):
            raise _LineError(place, f"its HEAD is {head[:20]!r}, not a word's number")
        if len(words) >= last_in_range:
            written.append(_Written(form, [], "SpaceAfter=No" not in misc.split("|")))
        if id["last"]:
            last_in_range = int(id["last"])
        else:
            words.append(fields)
            written[-1].words.append(form)
    return words, written


def _sentence(written: Sequence[_Written], text: str | None) -> tuple[str, list[Range]]:
    """Return a sentence's text and each word's characters. `text` is used if it has the words."""
    forms, stretches = [stretch.form for stretch in written], None
    with suppress(RowError):
        stretches = locate_words(forms, text or "")
    if text is None or stretches is None:
        text = "".join(form + " " if spaced else form for form, _, spaced in written).rstrip(" ")
        stretches = locate_words(forms, text)
    ranges: list[Range] = []
    for (form, words, _), (start, end) in zip(written, stretches, strict=True):
        try:
            ranges += [(start + first, start + last) for first, last in locate_words(words, form)]
        except RowError:  # The words are fused, as `de le` is in `du`.
            ranges += [(start, end)] * len(words)
    return text, ranges
