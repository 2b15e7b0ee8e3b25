"""Detect columns that parse as text but probably hold ids, indices, lists or templates."""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from fcdb.errors import QuerySetError
from fcdb.queries.cells import as_text, join_names, plain_name
from fcdb.queries.mapping import ColumnMap
from fcdb.queries.roles import (
    ANSWER_ROLES,
    AS_WRITTEN,
    FILL,
    PAIR_ROLES,
    SENTENCE_ROLES,
    STATEMENT_ROLES,
    TEXT,
    as_options,
)
from fcdb.queries.schema import LabelledQuery, Row, RowError

_ID_WORDS = {"id", "ids", "idx", "idxs", "index", "indices", "tok", "toks", "token", "tokens"}
_LIST_WORDS = {"answers", "aliases", "choices", "distractors", "list", "options", "targets"}
_NUMBERS = re.compile(r"(tensor)?[\s(\[]*\d[\d\s,.)\]]*")
_CHOICES = re.compile(r"choices|options|endings|candidates|answers")
_ONE_CHOICE = re.compile(r"(choice|option|opt?|ending|answer|ans|sol|candidate)_?(\d|[a-h])|[a-h]")
_INDEX = re.compile(r"\d(\.0)?|\(?[A-Ha-h]\)?")
_QUOTED_LIST = re.compile(r"""\[\s*['"].*['"]\s*\]""", re.DOTALL)
_SHORT_ITEM = r"[\w'-]+(?: [\w'.-]+){0,2}"
_SHORT_ITEMS = re.compile(rf"{_SHORT_ITEM}(?: ?[;|] ?{_SHORT_ITEM})+")
_ID_LIST = re.compile(r"(tensor\()?\[\d{3,}(, ?\d+)+\]\)?")
# The slots of cloze templates and of str.format.
_SLOT = re.compile(r"(?<![\w\])])(\[(X|Y|MASK)\]|<mask>|\{0\})")
_BLANK = re.compile(r"(?<!\S)_+\W* +\w")
_TAG = re.compile(r"O|[BIESLU]([-_]\S+)?|-?[A-Z][A-Z$]+-?")
_PASSAGES = ("context", "passage", "article", "story", "paragraph", "premise")
_CODE = re.compile(r"[=;`\\\[]|\w\(|\breturn\b|\"\s*:")


class Column(NamedTuple):
    """One column of a query set: its name, the role it is mapped to, and its non-empty texts."""

    role: str
    name: str
    cells: list[tuple[LabelledQuery, str]]
    """Each query that has a text in this column, with that text."""

    def is_named(self, words: Collection[str]) -> bool:
        found = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", self.name)
        return any(word.lower() in words for word in found)


class SuspectCell(NamedTuple):
    """A cell that suggests its column is misread, with the likely cause and a remedy."""

    query: LabelledQuery
    text: str
    cause: str
    remedy: str


def require_meant_as_text(
    source: str, queries: Sequence[LabelledQuery], mapping: ColumnMap, as_written: Collection[str]
) -> None:
    """Raise QuerySetError if a mapped column seems to hold something other than literal text.

    That means token ids, indices of choices, lists of answers, or unfilled placeholders or blanks.
    Roles in `as_written` are not checked.
    """
    columns = [
        Column(role, name, [(q, text) for q in queries if (text := _cell(q, role))])
        for role, name in mapping.columns.items()
        if role in (*PAIR_ROLES, *STATEMENT_ROLES, "contrast_prompt") and role not in as_written
    ]
    suspects = [
        (column, suspect) for column in columns if (suspect := _suspect_cell(column, mapping))
    ]
    if not suspects:
        return
    lines = [
        f"  {column.name!r} {suspect.cause}, such as {suspect.text[:60]!r} "
        f"in {suspect.query.id}. {suspect.remedy}"
        for column, suspect in suspects
    ]
    options = as_options({c.role: f"{c.name}:{AS_WRITTEN}" for c, _ in suspects})
    last = f"If the cells are meant as they are written, map them like this instead:\n  {options}"
    raise QuerySetError("\n".join([f"{source} may be misread:", *lines, last]))


def require_whole_prompts(
    source: str, queries: Sequence[LabelledQuery], mapping: ColumnMap
) -> None:
    """Raise if an unmapped column may hold a passage that belongs in the prompts.

    Only multiple-choice and preference sets are checked. A column is suspect if it has a name such
    as `context`, or more words in total than the prompts. Length is ignored in a preference set
    that has a prompt column.
    """
    prompt = mapping.columns.get("prompt")
    if not (queries[0].choices or mapping.is_preference):
        return
    n_words = Counter[str]()
    for query in queries:
        n_words.update({n: len(c.split()) for n, c in query.extras.items() if isinstance(c, str)})
    in_prompts = sum(len(query.prompt.split()) for query in queries)
    # Preference sets often keep a judge's long comments beside a prompt that is whole.
    longest = math.inf if mapping.is_preference and prompt else in_prompts
    passages = [n for n in n_words if n_words[n] > (0 if plain_name(n) in _PASSAGES else longest)]
    if not passages:
        return
    if prompt:
        ways = [{"prompt": prompt}, *({"prompt": join_names([n, prompt])} for n in passages)]
    else:
        ways = [*({"prompt": n} for n in passages), {r: mapping.columns[r] for r in SENTENCE_ROLES}]
    raise QuerySetError(
        f"{source} can be read in several ways: {passages[0]!r} may belong before each "
        "question. Choose one:\n" + "\n".join(f"  {as_options(way)}" for way in ways)
    )


def require_lines_of_prose(source: str, rows: Sequence[Row]) -> None:
    """Raise QuerySetError if the rows of a text file seem to be columns and not prose.

    They do if every line contains a tab, or if all have equally many words and one column after the
    first holds tags such as B-PER, as in CoNLL. Comment lines are ignored, and a single line always
    passes.
    """
    lines = [row[TEXT].strip() for _, row in rows if not isinstance(row, RowError)]
    lines = [line for line in lines if not line.startswith(("#", "-DOCSTART-"))]
    words = [line.split() for line in lines]
    has_tabs = all("\t" in line for line in lines)
    has_tags = len({*map(len, words)}) == 1 and any(map(_are_tags, [*zip(*words, strict=True)][1:]))
    if len(lines) > 1 and (has_tabs or has_tags):
        raise QuerySetError(
            f"{source} may be misread: its lines look like columns, such as {lines[0][:60]!r}. "
            "If they are a table, save it as .tsv with a header. If they are words with tags, as "
            "in CoNLL, rename the file to end in .conll. If each line is a text as it is "
            "written, give `--map text=text`."
        )


def _are_tags(cells: Sequence[str]) -> bool:
    """Return whether most cells are tags such as B-PER, O or NOUN, and the rest punctuation."""
    tags = [cell for cell in cells if any(map(str.isalnum, cell))]
    return 2 * len(tags) > len(cells) and all(map(_TAG.fullmatch, tags))


def _cell(query: LabelledQuery, role: str) -> str:
    if role == "label":
        return str(int(bool(query.label)))
    return (getattr(query, "prompt" if role == "statement" else role) or "").strip()


def _suspect_cell(column: Column, mapping: ColumnMap) -> SuspectCell | None:
    if not column.cells:
        return None
    if column.role == "label":
        has_own_name = plain_name(mapping.columns["statement"]) == "statement"
        return None if has_own_name else _choice_indices(column)
    if column.role in ANSWER_ROLES:
        return _choice_indices(column) or _token_ids(column) or _several_answers(column)
    if "choices" in mapping.columns and (suspect := _blanks(column)):
        return suspect
    return _token_ids(column) or _placeholders(column, has_subject=FILL in mapping.columns)


def _blanks(column: Column) -> SuspectCell | None:
    blanked = [(query, text) for query, text in column.cells if _BLANK.search(text)]
    if 2 * len(blanked) <= len(column.cells):
        return None
    remedy = "Choices follow the prompt, so end it at the blank, and add the rest to each choice."
    return SuspectCell(*blanked[0], "seems to have a blank for the choice", remedy)


def _token_ids(column: Column) -> SuspectCell | None:
    is_named = column.is_named(_ID_WORDS)
    if all(
        _NUMBERS.fullmatch(text) if is_named else _ID_LIST.fullmatch(text) and "[" not in q.prompt
        for q, text in column.cells
    ):
        remedy = "Give the text that they stand for, as tokenizer.decode returns it."
        return SuspectCell(*column.cells[0], "seems to hold token ids or indices", remedy)
    return None


def _choice_indices(column: Column) -> SuspectCell | None:
    """Detect answers that are digits or letters referring to choices in other columns."""
    if not all(_INDEX.fullmatch(text) for _, text in column.cells):
        return None
    for query, text in column.cells:
        choices = _choices(query, column.role)
        is_shown = all(choice in query.prompt for choice in choices)
        if not is_shown and text not in choices:
            roles = {"prompt": "COLUMN", "choices": "COLUMN,COLUMN,...", "answer": column.name}
            remedy = f"Read the rows as multiple choice, with {as_options(roles)}."
            return SuspectCell(query, text, "seems to hold the indices of choices", remedy)
    return None


def _choices(query: LabelledQuery, role: str) -> list[str]:
    """Return the texts of the multiple-choice options that a query's unmapped columns list.

    They come from columns with names such as `choices` or `option_a`. `role` is the role of the
    column being checked. If any options are found, the query's answers in other roles are added,
    unless they look like indices. Return [] if there are fewer than two in all.
    """
    found: list[str] = []
    for name, cell in query.extras.items():
        if _CHOICES.fullmatch(plain_name(name)) and cell is not None:
            listed = cell.get("text", list(cell.values())) if isinstance(cell, dict) else cell
            if not isinstance(listed, list | tuple):
                listed = re.split(r"""['"]\s+['"]|[;|,\n]""", as_text(listed))
            found += [as_text(choice).strip("[]'\" ") for choice in listed]
        elif _ONE_CHOICE.fullmatch(plain_name(name)) and cell is not None:
            found.append(as_text(cell).strip())
    # One of the choices may have been mapped as the other answer.
    others = (_cell(query, other) for other in ANSWER_ROLES if other != role)
    found += [other for other in others if found and other and not _INDEX.fullmatch(other)]
    return found if len(found) > 1 else []


def _several_answers(column: Column) -> SuspectCell | None:
    is_plural = column.is_named(_LIST_WORDS)
    for query, text in column.cells:
        if is_plural:
            is_list = bool(re.search(r"[;|\n]|^\[.*\]$|^[^ ,]+, ?[^\d,]+$", text))
        else:
            is_list = bool(_QUOTED_LIST.fullmatch(text) or _SHORT_ITEMS.fullmatch(text))
            is_list = is_list and not _CODE.search(query.prompt)
        if is_list:
            remedy = "Keep one answer in each cell, and give the others rows of their own."
            if text.startswith("["):
                remedy = f"Take the first with {as_options({column.role: f'{column.name}.0'})}."
            return SuspectCell(query, text, "seems to list several answers", remedy)
    return None


def _placeholders(column: Column, *, has_subject: bool) -> SuspectCell | None:
    """Detect unfilled placeholders such as {subject}, {} or [MASK] in texts that are not code."""
    prose = [
        (query, text) for query, text in column.cells if "{" in text and not _CODE.search(text)
    ]
    named = [(q, text) for q, text in prose if any(f"{{{name}}}" in text for name in q.extras)]
    empty = [(query, text) for query, text in prose if "{}" in text]
    if empty and not has_subject:
        query, text = empty[0]
        is_template = column.is_named({"template"}) or "subject" in map(plain_name, query.extras)
        is_habit = len(empty) > 1 or is_template or text.startswith("{}")
        if not is_habit or 2 * len(empty) < len(column.cells):
            empty = []
    slotted = [(query, text) for query, text in column.cells if _has_a_slot(text)]
    if unfilled := named or empty or (slotted if 2 * len(slotted) > len(column.cells) else []):
        query, text = unfilled[0]
        fills = [name for name in query.extras if f"{{{name}}}" in text]
        fills = fills or [name for name in query.extras if plain_name(name) == "subject"]
        remedy = "Write each text out in full, or map a column that does."
        if named or empty:
            remedy = (
                f"Fill it from a column, with {as_options({FILL: ','.join(fills) or 'COLUMN'})}."
            )
        return SuspectCell(query, text, "seems to have a placeholder that is not filled in", remedy)
    return None


def _has_a_slot(text: str) -> bool:
    return bool(_SLOT.search(text)) and not _CODE.search(_SLOT.sub("", text))
