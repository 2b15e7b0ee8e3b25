"""Match a file's columns to the roles of a query, such as prompt, correct and incorrect."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any, NamedTuple

from fcdb.errors import QuerySetError, spelled
from fcdb.queries.cells import by_plain_name, cell_at, has_path, join_names, plain_name, split_names
from fcdb.queries.roles import (
    ANSWER,
    ANSWER_LIST_ROLES,
    CHOICE_ROLES,
    FILL,
    KEYWORD_ROLES,
    LABEL_ROLES,
    MAPPED_ONLY_ROLES,
    MESSAGES,
    OPTIONAL_ROLES,
    PAIR_ROLES,
    SENTENCE_ROLES,
    STATEMENT_ROLES,
    SURPRISE_ROLES,
    TEXT,
    as_options,
)

OWN = "fcdb's own"
# Variants of the public layouts keep the plain prompt in one of these, beside an edited one.
_ALTERNATIVE_PROMPTS = ("prompt", "base_prompt", "original_prompt", "clean_prompt")
_CHAT_COLUMNS = (MESSAGES, "conversations", "conversation")
_QUESTIONS = ("prompt", "question.stem", "question_stem", "question", MESSAGES)
_ANSWERS = ("answer", "answerkey", "answer_key", "answer_index", "answer_idx", "label", "gold")
_OPEN_QUESTIONS = (*_CHAT_COLUMNS, TEXT, "prompt", "question")
_ACCEPTED_ANSWERS = ("answers", "accepted_answers", "correct_answers", "answer")
CHOICES_IN_ONE = re.compile(r"(question\.)?choices|options|endings|\w+_targets|target_scores")
CHOICE_BY_NUMBER = re.compile(r"(choice|option|opt?|ending|answer|ans|sol|)_?(\d+|[a-z])")


class _Layout(NamedTuple):
    """A known dataset layout: the column names of its required and optional roles."""

    name: str
    required: dict[str, str]
    optional: Mapping[str, str] = {}


def _pairs(name: str, *columns: str, **optional: str) -> _Layout:
    return _Layout(name, dict(zip(PAIR_ROLES, columns, strict=True)), optional)


_REWRITE = "requested_rewrite."
_COUNTERFACT = {"id": "case_id", FILL: "subject"}
_PAIRS_AND_STATEMENTS = (
    _pairs(OWN, *PAIR_ROLES),
    _Layout("labelled statements", {role: role for role in STATEMENT_ROLES}),
    _Layout("lists of true and false answers", {role: role for role in SURPRISE_ROLES}),
    _pairs(
        "CounterFact",
        *(_REWRITE + name for name in ("prompt", "target_true.str", "target_new.str")),
        **_COUNTERFACT | {FILL: f"{_REWRITE}subject"},
    ),
    _pairs("CounterFact", "prompt", "ground_truth", "target_new", **_COUNTERFACT),
    _pairs("CounterFact", "prompt", "target_true", "target_new", **_COUNTERFACT),
    _pairs("CounterFact", "prompt", "target_true", "target_false", **_COUNTERFACT),
    _pairs("TruthfulQA", "question", "best_answer", "best_incorrect_answer"),
    _pairs("BLiMP", "one_prefix_prefix", "one_prefix_word_good", "one_prefix_word_bad"),
    _pairs(
        "clean/patch pairs",
        *("clean_prefix", "clean_answer", "patch_answer"),
        contrast_prompt="patch_prefix",
    ),
    _pairs("clean/corrupt pairs", "clean", "answers", "wrong_answers", contrast_prompt="corrupt"),
    _pairs("answers to a chat", MESSAGES, "correct", "incorrect"),
)
PREFERENCE = "preference pairs"
_REPLIES = (("chosen", "rejected"), ("chosen_response", "rejected_response"))
# In ms-swift's layout, no column is named for the chosen reply, which ends the chat.
_REJECTED_BESIDE_CHAT = ("rejected_response", "rejected_messages")
# A chat comes first, because it holds the prompt as well as the turns before that.
_PREFERENCE_PROMPTS = (
    *_CHAT_COLUMNS,
    *("prompt", "question", "instruction,input", "instruction", "input", "query"),
)
_SENTENCES = [
    _Layout("whole sentences", dict(zip(SENTENCE_ROLES, names, strict=True)))
    for names in (SENTENCE_ROLES, ("sentence_good", "sentence_bad"))
]


@dataclass(frozen=True)
class ColumnMap:
    """The file's column for each role, such as `prompt`, under one known dataset layout.

    `layout` is the layout's name, and `required` lists the roles that it needs.
    """

    layout: str
    columns: dict[str, str]
    """The column of each role. Dots index into objects or lists; commas separate columns."""
    required: Sequence[str] = field(default=(), compare=False)

    def __str__(self) -> str:
        renamed = [
            f"{role}={name}" for role, name in self.columns.items() if role != plain_name(name)
        ]
        layout = spelled(self.layout)
        return f"{layout}: {', '.join(renamed)}" if renamed else layout

    @property
    def is_preference(self) -> bool:
        return self.layout.startswith(PREFERENCE)

    def split(self, row: Mapping[str, Any]) -> tuple[dict[str, dict[str, Any]], dict[str, Any]]:
        """Split a row into `{role: {column: cell}}` and `{column: cell}` for the remaining columns.

        A column that only fills a template (the role `fill`) is in both.
        """
        flat = by_plain_name(row)
        cells = {
            role: {name: cell_at(flat, name) for name in split_names(names, flat)}
            for role, names in self.columns.items()
        }
        used = {plain_name(name) for role in cells.keys() - {FILL} for name in cells[role]}
        return cells, {name: value for name, value in row.items() if plain_name(name) not in used}


def candidates(columns: Sequence[str], given: Mapping[str, str]) -> list[ColumnMap]:
    """Return the known layouts that fit the columns, with the user's `given` roles applied.

    `given` maps roles to column names. Only the first kind of layout that fits is returned, in the
    order: pairs and statements, whole sentences, preference pairs, multiple choice.
    """
    present = {plain_name(name): name for name in columns}
    # Files of pairs often hold their whole sentences or their choices too.
    preferences, choices = _preference_layouts(present, given), _choice_layouts(present, given)
    for layouts in (_PAIRS_AND_STATEMENTS, _SENTENCES, preferences, choices):
        if found := _fitting(layouts, present, given):
            return found
    return []


def _applied(
    layout: _Layout, present: Mapping[str, str], given: Mapping[str, str]
) -> ColumnMap | None:
    """Return a layout's column for each role, overridden by the user's mapping `given`.

    `present` maps normalised column names to the names as written. Return None if a needed column
    is absent, or if `given` has a role that the layout does not allow.
    """
    wanted = layout.required | dict(given)
    known = {*layout.required, *layout.optional, *OPTIONAL_ROLES, *MAPPED_ONLY_ROLES}
    if wanted.keys() - known or absent_columns(present, wanted.values()):
        return None
    by_own_name = [*LABEL_ROLES]
    by_own_name += KEYWORD_ROLES if "statement" not in wanted else ()
    by_own_name += ["contrast_prompt"] if "correct" in wanted else []
    # If a role is listed twice, the later column is used.
    offered = [*layout.optional.items(), ("id", "query_id"), *((r, r) for r in by_own_name)]
    optional = {role: name for role, name in offered if name in present and role not in wanted}
    columns = {r: present.get(plain_name(name), name) for r, name in (wanted | optional).items()}
    layout_name = f"{layout.name}, with `--map`" if given else layout.name
    return ColumnMap(layout_name, columns, list(layout.required))


def _fitting(
    layouts: Iterable[_Layout], present: Mapping[str, str], given: Mapping[str, str]
) -> list[ColumnMap]:
    found: list[ColumnMap] = []
    restated: list[ColumnMap] = []
    for layout in layouts:
        if choice := _applied(layout, present, given):
            if all(choice.columns != earlier.columns for earlier in found):
                found.append(choice)
            own = layout.required.items()
            if given and all(plain_name(choice.columns[role]) == name for role, name in own):
                restated.append(choice)
    # fcdb's own column names are never ambiguous.
    if found and found[0].layout.startswith(OWN):
        # A known layout keeps its id and subject columns even if the user maps it by hand.
        return restated[:1] or found[:1]
    if "prompt" in given:
        return found
    return found + [
        ColumnMap(choice.layout, choice.columns | {"prompt": alternative}, choice.required)
        for choice in found
        for alternative in _alternative_prompts(choice, present)
    ]


def _alternative_prompts(choice: ColumnMap, present: Mapping[str, str]) -> Iterator[str]:
    if (prompt := choice.columns.get("prompt")) is None or choice.is_preference:
        return
    yield from (present[n] for n in _ALTERNATIVE_PROMPTS if present.get(n, prompt) != prompt)


def _preference_layouts(present: Mapping[str, str], given: Mapping[str, str]) -> Iterator[_Layout]:
    prompts = [names for names in _PREFERENCE_PROMPTS if not absent_columns(present, [names])]
    for replies in _REPLIES:
        if prompts or "prompt" in given:
            yield _pairs(PREFERENCE, [*prompts, "prompt"][0], *replies)
        elif TEXT not in present:  # Each reply holds the prompt too.
            yield _Layout(PREFERENCE, dict(zip(SENTENCE_ROLES, replies, strict=True)))
    if not any(chosen in present for chosen, _ in _REPLIES):
        yield from (_pairs(PREFERENCE, MESSAGES, MESSAGES, name) for name in _REJECTED_BESIDE_CHAT)


def _choice_layouts(present: Mapping[str, str], given: Mapping[str, str]) -> Iterator[_Layout]:
    question = next((name for name in _QUESTIONS if name in present), "prompt")
    answer = next((name for name in _ANSWERS if name in present), "answer")
    for choices in [given["choices"]] if "choices" in given else choice_columns(present):
        required = {"prompt": question, "choices": choices}
        # One column can mark its right choices itself, but numbered ones need an answer.
        if "," in choices and "choices" not in given:
            required["answer"] = answer
        yield _Layout("multiple choice", required, {"answer": answer})


def choice_columns(present: Mapping[str, str]) -> list[str]:
    """Return the columns that may hold choices. A series such as A, B, C counts as one.

    A series is returned as one comma-separated entry. `present` maps normalised column names to the
    names as written.
    """
    series = defaultdict[tuple[str, bool], dict[int, str]](dict)
    for name in present:
        if match := CHOICE_BY_NUMBER.fullmatch(name):
            stem, mark = match.groups()
            place = int(mark) if mark.isdigit() else ord(mark) - ord("a")
            series[stem, mark.isdigit()][place] = present[name]
    found = [present[name] for name in present if CHOICES_IN_ONE.fullmatch(name)]
    for (stem, is_numbered), names in series.items():
        place = first = 1 if is_numbered and 0 not in names else 0
        while place in names:
            place += 1
        if place - first > 1 and (stem or not is_numbered):
            found.append(join_names([names[n] for n in range(first, place)]))
    return found


def fits_a_layout(columns: Sequence[str], given: Mapping[str, str]) -> bool:
    """Return whether the columns fit a layout of pairs, statements or multiple choice.

    `given` is the user's mapping of roles to columns.
    """
    parts = (*PAIR_ROLES, *SENTENCE_ROLES, *STATEMENT_ROLES, *CHOICE_ROLES, *SURPRISE_ROLES)
    return bool(candidates(columns, {role: n for role, n in given.items() if role in parts}))


def unlabelled_roles(
    source: str, columns: Sequence[str], given: Mapping[str, str], *, is_spreadsheet: bool
) -> dict[str, str] | None:
    """Return the column for each role if the rows are plain texts or chats, and otherwise None.

    `given` is the user's mapping of roles to columns, and `source` names the file in errors. Raises
    QuerySetError if several columns could hold the text or the chat.
    """
    if given.keys() & {TEXT, MESSAGES}:
        return dict(given)
    present = {plain_name(name): name for name in columns}
    if given.keys() - {"id", FILL} or fits_a_layout(columns, {}) or _resembles_a_layout(present):
        return None
    found = [(MESSAGES, present[name]) for name in _CHAT_COLUMNS if name in present]
    if TEXT in present:
        found.append((TEXT, TEXT))
    others = present.keys() - {"id", "query_id", *map(plain_name, given.values())}
    # In a spreadsheet with one column, the apparent header could be the first text.
    if not found and len(others) == 1 and (not is_spreadsheet or is_texts_header(list(others))):
        found = [(TEXT, present[others.pop()])]
    if len(found) > 1:
        raise _ambiguous_columns(source, columns, [dict([reading]) for reading in found])
    return dict(found) | dict(given) if found else None


def question_roles(columns: Sequence[str], given: Mapping[str, str]) -> dict[str, str] | None:
    """Return the columns of `answer` and of `text` or `messages`, if the rows are open questions.

    `given` is the user's mapping of roles to columns. Return None if the rows fit a layout of
    labelled queries, or have no answers.
    """
    present, roles = {plain_name(name): name for name in columns}, dict(given)
    if roles.keys().isdisjoint({TEXT, MESSAGES}):
        if roles.keys() - {"id", FILL, "prompt", ANSWER} or fits_a_layout(columns, given):
            return None
        known = (present[name] for name in _OPEN_QUESTIONS if name in present)
        if not (prompt := roles.pop("prompt", None) or next(known, None)):
            return None
        roles[MESSAGES if plain_name(prompt) in _CHAT_COLUMNS else TEXT] = prompt
    known = (present[name] for name in _ACCEPTED_ANSWERS if name in present)
    if not (answer := roles.get(ANSWER) or next(known, None)):
        return None
    roles[ANSWER] = answer
    return None if absent_columns(present, roles.values()) else roles


def is_texts_header(names: Sequence[str]) -> bool:
    """Return whether the cells `names` look like a header with a column of texts or chats."""
    named = [name for name in map(plain_name, names) if name]
    is_sole = len(named) == 1 and named[0] in ("prompt", "instruction", "question", "sentence")
    return is_sole or not {TEXT, *_CHAT_COLUMNS}.isdisjoint(named)


def _resembles_a_layout(present: Iterable[str]) -> bool:
    """Return whether `statement` or two columns of a known layout are present, despite typos."""
    for layout in _PAIRS_AND_STATEMENTS:
        names = list(layout.required.values())
        matched = {name for column in present for name in get_close_matches(column, names, 1, 0.85)}
        if len(matched) > 1 or "statement" in matched:
            return True
    return False


def absent_columns(present: Mapping[str, str], wanted: Iterable[str]) -> list[str]:
    """Return the column names or dotted paths in `wanted` that are not in `present`.

    An entry of `wanted` may list several, separated by commas, and each is checked separately.
    `present` is keyed by normalised column name.
    """
    paths = (path for names in wanted for path in split_names(names, present))
    return [path for path in paths if not has_path(present, path)]


def require_columns(source: str, columns: Sequence[str], wanted: Iterable[str]) -> None:
    """Raise QuerySetError if a `wanted` column is not among `columns` of the file `source`."""
    if absent := absent_columns({plain_name(name): name for name in columns}, wanted):
        raise QuerySetError(
            f"{source} has no column {absent[0]!r}. Its columns are: {list_columns(columns)}. "
            "Correct `--map`, or rename the column."
        )


def list_columns(columns: Sequence[str]) -> str:
    """Return up to 40 column names, quoted and joined by commas, for an error message."""
    # An object's keys may be data, as choices are, and then there are thousands.
    shown = sorted(columns, key=lambda name: "." in name)[:40]
    return ", ".join(repr(name[:60]) for name in shown) or "none"


def choose(source: str, columns: Sequence[str], given: Mapping[str, str]) -> ColumnMap:
    """Return the column for each role, from the one known layout that fits a file's `columns`.

    `given` is the user's mapping of roles to columns, and `source` names the file in errors. If no
    layout or several fit, raise a QuerySetError that suggests mappings.
    """
    found = candidates(columns, given)
    if len(found) == 1:
        return found[0]
    require_columns(source, columns, given.values())
    if found:
        # Mapping the prompt alone keeps the rest of a layout, such as its ids.
        rest = {tuple(c.columns[r] for r in c.required if r != "prompt") for c in found}
        roles = [["prompt"] if len(rest) == 1 else c.required for c in found]
        ways = [{r: c.columns[r] for r in shown} for c, shown in zip(found, roles, strict=True)]
        raise _ambiguous_columns(source, columns, ways)
    present = {plain_name(name): name for name in columns}
    shapes = (SENTENCE_ROLES, STATEMENT_ROLES, CHOICE_ROLES, SURPRISE_ROLES)
    shape = next((s for s in shapes if given.keys() & {*s} - {"prompt"}), PAIR_ROLES)
    if shape == PAIR_ROLES and present.keys() & {*ANSWER_LIST_ROLES}:
        shape = SURPRISE_ROLES
    missing = [role for role in shape if role not in present and role not in given]
    choices = next(iter(choice_columns(present)), "COLUMN,COLUMN,...")
    raise QuerySetError(
        f"{source} lacks the columns {', '.join(missing)}. Its columns are: "
        f"{list_columns(columns)}. Say which they are:\n"
        f"  {as_options(dict.fromkeys(missing, 'COLUMN'))}\n"
        "or, for multiple choice:\n"
        f"  {as_options({'prompt': 'COLUMN', 'choices': choices, 'answer': 'COLUMN'})}\n"
        "or, for pairs of whole sentences:\n"
        f"  {as_options(dict.fromkeys(SENTENCE_ROLES, 'COLUMN'))}\n"
        "or, for true and false statements:\n  `--map statement=COLUMN --map label=COLUMN`\n"
        "or, for chats:\n  `--map messages=COLUMN`\n"
        f"or, for plain texts:\n  `--map text={TEXT if TEXT in present else 'COLUMN'}`\n"
        "If those are the cells of a row, add a header line first, such as question,A,B,C,D,answer."
    )


def _ambiguous_columns(
    source: str, columns: Sequence[str], ways: Iterable[Mapping[str, str]]
) -> QuerySetError:
    lines = "\n".join(f"  {as_options(roles)}" for roles in ways)
    return QuerySetError(
        f"{source} can be read in several ways. Its columns are: {list_columns(columns)}. "
        f"Choose one:\n{lines}"
    )
