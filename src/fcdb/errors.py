"""The errors that fcdb raises on purpose. Each message names the cause and the remedy.

A message writes an option as a flag between backticks, such as `--max-tokens` or `--template raw`.
A shell shows it so, and Python shows the keyword: `max_tokens` or `template='raw'`.
"""

import re
import shlex
from contextvars import ContextVar

in_shell = ContextVar("in_shell", default=False)
_FLAGS = re.compile(r"`(--[a-z][^`\n]*)`")
# Where a flag is not its keyword with hyphens.
_KEYWORDS = {"token": "tokens", "keep_first": "no_skip_first", "db": "path"}
# The flags that take no value.
_SWITCHES = (
    *("replace", "force", "overwrite", "repair", "ask_options", "trust_remote_code"),
    *("predictions", "allow_other_model"),
)


def flag(keyword: str) -> str:
    """Return a keyword as a flag between backticks, such as `--max-tokens` for max_tokens."""
    return f"`--{keyword.replace('_', '-')}`"


def spelled(message: str) -> str:
    """Return a message with its options as flags on the command line, or else as Python keywords.

    >>> print(spelled("Use `--max-tokens`, `--template raw --no-control` or `--map text=body`."))
    Use `max_tokens`, `template='raw', control=False` or `map={'text': 'body'}`.
    """

    def spell(found: re.Match[str]) -> str:
        if in_shell.get():
            return found[1]
        if found.start() == 0 and " " not in found[1]:  # It is the subject of the sentence.
            return _as_keywords(found[1]).strip("`").removesuffix("=True")
        return _as_keywords(found[1])

    return _FLAGS.sub(spell, message)


def _as_keywords(flags: str) -> str:
    try:
        words = shlex.split(flags)
    except ValueError:  # It is a user's text, and none of fcdb's options.
        return f"`{flags}`"
    values: dict[str, list[str]] = {}
    for word in words:
        if re.fullmatch(r"--[a-z-]+", word):
            name = word[2:].replace("-", "_")
            given = values.setdefault(_KEYWORDS.get(name, name), [])
        else:
            given.append(word)
    return f"`{', '.join(_as_keyword(*option) for option in values.items())}`"


def _as_keyword(name: str, values: list[str]) -> str:
    if name == "map" and values and all("=" in value for value in values):
        return f"map={dict(value.split('=', 1) for value in values)}"
    if not values:
        plain = f"{name}=True" if name in _SWITCHES else name
        return f"{name[3:]}=False" if name.startswith("no_") else plain
    literals = [value if re.fullmatch(r"-?[\d.]+", value) else repr(value) for value in values]
    return f"{name}={literals[0] if len(values) == 1 else '[' + ', '.join(literals) + ']'}"


class FcdbError(Exception):
    """Base class of every expected failure."""

    def __str__(self) -> str:
        return spelled(super().__str__())


class UsageError(FcdbError, ValueError):
    """An argument that cannot be used."""


class NotApplicableError(UsageError):
    """An analysis that this data cannot support."""


class NotFoundError(FcdbError, LookupError):
    """A database, experiment, query or run that does not exist."""


class NotStoredError(NotApplicableError, NotFoundError):
    """A site, layer or readout that the ingest was not asked to store."""


class StaleError(UsageError):
    """A stored result that cannot be built on, because its inputs have changed."""


class QuerySetError(FcdbError):
    """A query set that cannot be read, or that holds faulty rows."""


class ModelError(FcdbError):
    """A model that cannot be loaded, or whose states cannot be captured faithfully."""


class NonFiniteError(ModelError):
    """A model produced NaN or infinity."""


class SettingsMismatchError(FcdbError):
    """New data would not be comparable with what an experiment already holds."""


class StoreError(FcdbError):
    """A database that cannot be read or written."""


class DamagedError(StoreError):
    """A committed file is missing or has changed."""


class UnreadableError(StoreError):
    """A file that cannot be read because of its permissions or its disk. It may be undamaged."""


class ReadOnlyError(StoreError):
    """A database that this user can read but not change."""


class ClusterError(FcdbError):
    """A dask cluster that failed during the work."""


class SqlError(FcdbError):
    """A statement that DuckDB rejects."""
