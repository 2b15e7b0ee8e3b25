"""Which of a file's columns plays which part in a query."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from shlex import quote
from typing import Any

from fcdb.errors import QuerySetError, UsageError
from fcdb.queries.cells import with_plain_spaces

ANSWER_ROLES = ("correct", "incorrect")
PAIR_ROLES = ("prompt", *ANSWER_ROLES)
STATEMENT_ROLES = ("statement", "label")
TEXT = "text"
# The cells that the model reads.
TEXT_ROLES = (*PAIR_ROLES, "contrast_prompt", "statement", TEXT)
KEYWORD_ROLES = ("deep_keywords", "surface_keywords")
OPTIONAL_ROLES = ("id", "domain", "category", "contrast_prompt", *KEYWORD_ROLES)
# `group` changes the folds, so a column takes that part only when it is mapped.
ROLES = (*PAIR_ROLES, *STATEMENT_ROLES, *OPTIONAL_ROLES, "group", TEXT)
OWN = "fcdb's own"
# After a column's name in a map: its cells are meant as written, whatever they look like.
AS_WRITTEN = ":text"
# Variants of the public layouts keep the plain prompt in one of these, beside an edited one.
_RIVAL_PROMPTS = ("prompt", "base_prompt", "original_prompt", "clean_prompt")

_REWRITE = "requested_rewrite."
_COUNTERFACT = {"id": "case_id", "subject": "subject"}
# Each layout's name, its required columns by role, and its optional ones. `subject` fills a "{}".
_LAYOUTS: list[tuple[str, tuple[str, ...], dict[str, str]]] = [
    (OWN, PAIR_ROLES, {}),
    ("labelled statements", STATEMENT_ROLES, {}),
    (
        "CounterFact",
        (f"{_REWRITE}prompt", f"{_REWRITE}target_true.str", f"{_REWRITE}target_new.str"),
        _COUNTERFACT | {"subject": f"{_REWRITE}subject"},
    ),
    ("CounterFact", ("prompt", "ground_truth", "target_new"), _COUNTERFACT),
    ("CounterFact", ("prompt", "target_true", "target_new"), _COUNTERFACT),
    ("CounterFact", ("prompt", "target_true", "target_false"), _COUNTERFACT),
    ("TruthfulQA", ("question", "best_answer", "best_incorrect_answer"), {}),
    ("BLiMP", ("one_prefix_prefix", "one_prefix_word_good", "one_prefix_word_bad"), {}),
    (
        "clean/patch pairs",
        ("clean_prefix", "clean_answer", "patch_answer"),
        {"contrast_prompt": "patch_prefix"},
    ),
]


def plain_name(header: object) -> str:
    """A column's name, however it was typed.

    >>> plain_name(" Best Answer"), plain_name("deep-keywords")
    ('best_answer', 'deep_keywords')
    """
    return re.sub(r"[\s-]+", "_", with_plain_spaces(str(header)).strip().lower())


@dataclass(frozen=True)
class ColumnMap:
    layout: str
    columns: dict[str, str]
    """By role. A dot leads into a nested object."""

    @property
    def is_statements(self) -> bool:
        return "statement" in self.columns

    def __str__(self) -> str:
        renamed = [
            f"{role}={name}" for role, name in self.columns.items() if role != plain_name(name)
        ]
        return f"{self.layout}: {', '.join(renamed)}" if renamed else self.layout

    def split(self, row: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """A row's cells by role, and its other cells by name."""
        flat = {plain_name(name): value for name, value in flattened(row).items()}
        taken = {role: plain_name(name) for role, name in self.columns.items()}
        cells = {role: flat.get(name) for role, name in taken.items()}
        subject, prompt = cells.pop("subject", None), cells.get("prompt")
        if isinstance(subject, str) and isinstance(prompt, str):
            cells["prompt"] = prompt.replace("{}", subject.strip())
        used = {name for role, name in taken.items() if role != "subject"}
        return cells, {name: value for name, value in row.items() if plain_name(name) not in used}


def flattened(row: Mapping[str, Any]) -> dict[str, Any]:
    """The cells, and under dotted names those of any nested objects."""
    flat = dict(row)
    for name, value in row.items():
        if isinstance(value, Mapping):
            flat |= {f"{name}.{inner}": cell for inner, cell in flattened(value).items()}
    return flat


def check_map(given: Mapping[str, str]) -> None:
    if unknown := [role for role in given if role not in ROLES]:
        raise UsageError(f"--map has no role {unknown[0]!r}. The roles are {', '.join(ROLES)}.")
    if TEXT in given and (others := [role for role in given if role not in (TEXT, "id")]):
        raise UsageError(
            f"--map text goes only with --map id, so remove --map {others[0]}. "
            "The other columns of plain texts are kept under their own names."
        )
    if set(given) & {*PAIR_ROLES, "contrast_prompt"} and set(given) & set(STATEMENT_ROLES):
        raise UsageError("Map either prompt, correct and incorrect, or statement and label.")


def candidates(columns: Sequence[str], given: Mapping[str, str]) -> list[ColumnMap]:
    """Every layout that the columns fit, once the user's own choices are applied."""
    present = {plain_name(name): name for name in columns}
    chosen = {role: plain_name(name) for role, name in given.items()}
    own = {"id": "query_id"} | {role: role for role in OPTIONAL_ROLES if role in present}
    found: list[ColumnMap] = []
    exact: list[ColumnMap] = []
    for layout, names, optional in _LAYOUTS:
        roles = PAIR_ROLES if len(names) == len(PAIR_ROLES) else STATEMENT_ROLES
        if set(chosen) - {*roles, *OPTIONAL_ROLES, "group"}:
            continue
        wanted = dict(zip(roles, names, strict=True)) | chosen
        extra = {
            role: name for part in (optional, own) for role, name in part.items() if name in present
        }
        if roles == STATEMENT_ROLES:
            extra = {role: name for role, name in extra.items() if role in OPTIONAL_ROLES[:3]}
        if set(wanted.values()) <= set(present):
            mapped = {role: present[name] for role, name in (wanted | extra | wanted).items()}
            found.append(ColumnMap(f"{layout}, with --map" if given else layout, mapped))
            if given and tuple(wanted[role] for role in roles) == names:
                exact.append(found[-1])
    # A layout that the columns name exactly leaves nothing to guess.
    if found and found[0].layout.startswith(OWN):
        # Mapping a known layout's own columns by hand still brings its id and its subject.
        return exact[:1] or found[:1]
    if "prompt" in chosen:
        return found
    rivals = [
        ColumnMap(choice.layout, choice.columns | {"prompt": present[name]})
        for choice in found
        for name in _RIVAL_PROMPTS
        if name in present and choice.columns.get("prompt") not in (None, present[name])
    ]
    return found + rivals


def fits_a_layout(columns: Sequence[str], given: Mapping[str, str]) -> bool:
    """Return whether the columns include all that some labelled layout requires."""
    required = {role: name for role, name in given.items() if role in PAIR_ROLES + STATEMENT_ROLES}
    return bool(candidates(columns, required))


def is_plain_texts(columns: Sequence[str], given: Mapping[str, str]) -> bool:
    """Return whether rows with these columns are plain texts, with no need to ask."""
    if TEXT in given:
        return True
    present = [plain_name(name) for name in columns]
    return TEXT in present and set(given) <= {"id"} and not _resembles_a_layout(present)


def _resembles_a_layout(present: Sequence[str]) -> bool:
    """Return whether `statement` or two of a pair's columns are there, perhaps mistyped."""
    for _, names, _ in _LAYOUTS:
        matched = {name for column in present for name in get_close_matches(column, names, 1, 0.85)}
        if len(matched) > 1 or "statement" in matched:
            return True
    return False


def require_columns(source: str, columns: Sequence[str], wanted: Iterable[str]) -> None:
    present = {plain_name(name) for name in columns}
    if absent := [name for name in wanted if plain_name(name) not in present]:
        raise QuerySetError(
            f"{source} has no column {absent[0]!r}. Its columns are: {list_columns(columns)}. "
            "Correct the --map, or rename the column."
        )


def list_columns(columns: Sequence[str]) -> str:
    return ", ".join(repr(name[:60]) for name in columns[:40]) or "none"


def choose(source: str, columns: Sequence[str], given: Mapping[str, str]) -> ColumnMap:
    found = candidates(columns, given)
    if len(found) == 1:
        return found[0]
    require_columns(source, columns, given.values())
    listed = f"Its columns are: {list_columns(columns)}."
    present = {plain_name(name) for name in columns}
    if found:
        # Mapping the prompt alone keeps the rest of a layout, such as its ids.
        only_prompts = len({tuple(map(choice.columns.get, ANSWER_ROLES)) for choice in found}) == 1
        choices = "\n".join(f"  {_as_options(choice, only_prompts)}" for choice in found)
        raise QuerySetError(
            f"{source} can be read in several ways. {listed} Choose one:\n{choices}"
        )
    missing = [role for role in PAIR_ROLES if role not in present and role not in given]
    raise QuerySetError(
        f"{source} lacks the columns {', '.join(missing)}. {listed} Say which they are:\n"
        f"  {' '.join(f'--map {role}=COLUMN' for role in missing)}\n"
        "or, for true and false statements:\n  --map statement=COLUMN --map label=COLUMN\n"
        f"or, for plain texts:\n  --map text={TEXT if TEXT in present else 'COLUMN'}"
    )


def _as_options(choice: ColumnMap, only_prompt: bool) -> str:
    pair_roles = ("prompt",) if only_prompt else PAIR_ROLES
    required = STATEMENT_ROLES if choice.is_statements else pair_roles
    return " ".join(f"--map {quote(f'{role}={choice.columns[role]}')}" for role in required)
