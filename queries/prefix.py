"""Reading the header that `--prefix` puts before every query."""

import os
import re
from pathlib import Path

from fcdb.errors import UsageError
from fcdb.queries.files import open_text, translate_read_errors
from fcdb.queries.schema import MAX_PLAIN_TEXT_CHARACTERS

_FILE_NAME = re.compile(r"\S+|.*\.(txt|md)")


def read_prefix(prefix: str | os.PathLike[str]) -> str:
    """Return a file's text, ending in white space. A string of several words may be the text.

    >>> read_prefix("Q: Is ice cold? A: Yes. ")
    'Q: Is ice cold? A: Yes. '
    """
    if not isinstance(prefix, str | os.PathLike):
        raise UsageError(f"prefix must be a file or a text, not a {type(prefix).__name__}.")
    # A mistyped file's name must not be run as the header.
    if isinstance(prefix, str) and not (os.path.isfile(prefix) or _FILE_NAME.fullmatch(prefix)):  # noqa: PTH113 (Path.is_file raises if a name is too long.)
        return prefix
    path = Path(prefix).expanduser()
    with translate_read_errors(path), open_text(path) as file:
        text = file.read(MAX_PLAIN_TEXT_CHARACTERS + 1)
    if not text.strip() or len(text) > MAX_PLAIN_TEXT_CHARACTERS:
        raise UsageError(
            f"{path} must hold a header of 1 to {MAX_PLAIN_TEXT_CHARACTERS:,} characters."
        )
    # Some editors end a file with a newline, and some do not.
    return text if text[-1].isspace() else text + "\n"
