"""The formats that a file's name stands for, and opening it with clear errors."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

from fcdb.errors import QuerySetError

FORMATS = {
    ".csv": "CSV",
    ".tsv": "TSV",
    ".json": "JSON",
    ".jsonl": "JSONL",
    ".ndjson": "JSONL",
    ".parquet": "Parquet",
    ".xlsx": "Excel",
    ".txt": "text",
}
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd"}
# Public corpora name their compressed JSONL shards .json.gz.
_COMPRESSED_FORMATS = {".json": "JSONL", ".jsonl": "JSONL", ".ndjson": "JSONL", ".txt": "text"}


def without_compression(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path


def file_format(path: Path) -> str | None:
    """Return the format that the suffix names, or None if fcdb does not read it.

    >>> [file_format(Path(name)) for name in ("a.CSV", "a.ndjson.gz", "a.md")]
    ['CSV', 'JSONL', None]
    """
    formats = _COMPRESSED_FORMATS if path.suffix.lower() in COMPRESSIONS else FORMATS
    return formats.get(without_compression(path).suffix.lower())


def open_text(path: Path, errors: str = "strict") -> TextIO:
    """Open a UTF-8 file, and unpack it on the way if its suffix says so."""
    if compression := COMPRESSIONS.get(path.suffix.lower()):
        import pyarrow as pa

        unpacked = pa.input_stream(path, compression=compression)
        return io.TextIOWrapper(unpacked, encoding="utf-8-sig", errors=errors)
    return path.open(encoding="utf-8-sig", errors=errors)


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Turn what the system and the parsers raise into a QuerySetError that names the file."""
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
