"""Finding the files of a corpus, given one file, a folder or a glob."""

import glob
import os
import re
from itertools import takewhile
from pathlib import Path
from shlex import quote

from fcdb.errors import QuerySetError
from fcdb.queries.files import COMPRESSIONS, FORMATS, file_format, without_compression

# Files that describe a corpus, and are not part of it.
_SIDECAR = re.compile(
    r"(readme|licen[cs]e|notice|citation|changelog|requirements|(md5|sha\d+|check)sums)\.txt"
    r"|(dataset_(infos?|dict)|state|meta(data)?|manifest|config|croissant|stats)\.json",
    re.IGNORECASE,
)
_WILDCARD = re.compile(r"[*?\[]")


def find_files(path: Path) -> tuple[list[Path], str]:
    """Return the files that a path names, in sorted order, and a short name for them all."""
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
    return list(files.values())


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
