"""Find and open input files: single files, folders, globs and the prompt prefix."""

import glob
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from shlex import quote
from typing import TextIO
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

from fcdb.errors import QuerySetError, UsageError
from fcdb.queries.schema import MAX_PLAIN_TEXT_CHARACTERS

FORMATS = {
    ".csv": "CSV",
    ".tsv": "TSV",
    ".json": "JSON",
    ".jsonl": "JSONL",
    ".ndjson": "JSONL",
    ".parquet": "Parquet",
    ".xlsx": "Excel",
    ".txt": "text",
    ".conll": "CoNLL",
    ".conllu": "CoNLL-U",
}
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd"}
# Public corpora name their compressed JSONL shards .json.gz.
_COMPRESSED_FORMATS = {".json": "JSONL"} | {
    suffix: FORMATS[suffix] for suffix in (".jsonl", ".ndjson", ".txt", ".conll", ".conllu")
}

# Files that describe a corpus, and are not part of it.
_SIDECAR = re.compile(
    r"(readme|licen[cs]e|notice|citation|changelog|requirements|(md5|sha\d+|check)sums)\.txt"
    r"|(dataset_(infos?|dict)|state|meta(data)?|manifest|config|croissant|stats)\.json",
    re.IGNORECASE,
)
_WILDCARD = re.compile(r"[*?\[]")

_FILE_NAME = re.compile(r"\S+|.*\.(txt|md)")


def without_compression(path: Path) -> Path:
    """Return a path without its .gz or .zst suffix."""
    return path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path


def file_format(path: Path) -> str | None:
    """Return the format that the suffix names, or None if fcdb does not read it.

    >>> [file_format(Path(name)) for name in ("a.CSV", "a.ndjson.gz", "a.md")]
    ['CSV', 'JSONL', None]
    """
    formats = _COMPRESSED_FORMATS if path.suffix.lower() in COMPRESSIONS else FORMATS
    return formats.get(without_compression(path).suffix.lower())


def is_conll(path: Path) -> bool:
    return file_format(path) in ("CoNLL", "CoNLL-U")


def open_text(path: Path, errors: str = "strict") -> TextIO:
    """Open a UTF-8 text file, decompressing it if it ends in .gz or .zst."""
    if compression := COMPRESSIONS.get(path.suffix.lower()):
        import pyarrow as pa

        unpacked = pa.input_stream(path, compression=compression)
        return io.TextIOWrapper(unpacked, encoding="utf-8-sig", errors=errors)
    return path.open(encoding="utf-8-sig", errors=errors)


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Turn system and parser errors into a QuerySetError that names the file."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise QuerySetError(
            f"{path} is not UTF-8 text. Save it as UTF-8 (in Excel, 'CSV UTF-8')."
        ) from error
    except (ParseError, BadZipFile) as error:
        raise QuerySetError(f"{path} is a damaged workbook. Save it again.") from error
    except OSError as error:
        # Arrow reports damaged data as an OSError that has no number.
        remedy = "Check the path." if error.errno else "It may be damaged: copy or export it again."
        reason = str(error.strerror or error).strip().rstrip(".")
        raise QuerySetError(f"{path} cannot be read: {reason}. {remedy}") from error


def find_files(path: Path) -> tuple[list[Path], str]:
    """Return the sorted files that a file, folder or glob names, and a short name for the set."""
    if os.path.lexists(path) or not _WILDCARD.search(str(path)):
        if not os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises if a name is too long.)
            return [path], without_compression(path).stem
        folder, files = path, _data_files(path, "**/*")
        _require_corpus_folder(folder, files)
    else:
        parts = list(takewhile(lambda part: not _WILDCARD.search(part), path.parts))
        folder = Path(*parts)
        files = _data_files(folder, str(path.relative_to(folder)))
        if not files:
            raise QuerySetError(
                f"{path} matches no {', '.join(FORMATS)} file. Check the path. To read a text "
                "itself, put it in a list."
            )
        _require_one_format(path, folder, files)
    return files, folder.resolve().name


def _data_files(folder: Path, pattern: str) -> list[Path]:
    # Unlike Path.glob, this leaves out hidden files and follows links to folders.
    names = glob.glob(pattern, root_dir=folder, recursive=True)  # noqa: PTH207
    files: dict[Path, Path] = {}
    for path in sorted(folder / name for name in names):
        if file_format(path) and not _SIDECAR.fullmatch(path.name) and not path.is_dir():
            # Two links may lead to one folder.
            files.setdefault(path.parent.resolve() / path.name, path)
    # A tagged corpus often keeps the CoNLL files from which its tables were made.
    return [path for path in files.values() if not is_conll(path)] or list(files.values())


def _require_corpus_folder(folder: Path, files: list[Path]) -> None:
    if not files:
        raise QuerySetError(
            f"{folder} holds no JSONL or Parquet file. Check the path. If Hugging Face's "
            "save_to_disk wrote it, pass datasets.load_from_disk(FOLDER) in Python."
        )
    _require_one_format(folder, folder, files)
    if file_format(files[0]) == "text":
        raise QuerySetError(
            f"{folder} holds only .txt files, and a text could be a line or a whole file. For one "
            f"text a line, give {_glob_for(folder, files[0])}. For one text a file, save them as "
            "JSONL with a `text` column, or pass (file.read_text() for file in files) in Python."
        )
    if file_format(files[0]) not in ("JSONL", "Parquet"):
        raise QuerySetError(
            f"{folder} holds no JSONL or Parquet file. To read its {file_format(files[0])} files "
            f"as one set, give {_glob_for(folder, files[0])}."
        )


def _require_one_format(source: Path, folder: Path, files: list[Path]) -> None:
    examples = {file_format(file): file for file in reversed(files)}
    if len(examples) > 1:
        choices = [f"  {_glob_for(folder, file)}, as in {file}" for file in examples.values()]
        raise QuerySetError(
            f"{source} mixes formats, which may be copies of the same rows. Choose one with a "
            "glob:\n" + "\n".join(sorted(choices))
        )


def _glob_for(folder: Path, example: Path) -> str:
    suffixes = example.suffixes[-2:] if example.suffix.lower() in COMPRESSIONS else [example.suffix]
    return quote(str(folder / "**" / f"*{''.join(suffixes)}"))


def read_prefix(prefix: str | os.PathLike[str]) -> str:
    """Return the text to put before every prompt, given a file or a text of several words.

    A string with no whitespace, or one that ends in .txt or .md, is always taken for a file's name.
    A newline is appended to a file's text unless that ends in whitespace.

    >>> read_prefix("Q: Is ice cold? A: Yes. ")
    'Q: Is ice cold? A: Yes. '
    """
    if not isinstance(prefix, str | os.PathLike):
        raise UsageError(f"`--prefix` must be a file or a text, not a {type(prefix).__name__}.")
    # A mistyped file name must not be used as the prefix itself.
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
