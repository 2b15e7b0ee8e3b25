"""Reading result tables, and recording what a call has read.

A table is a folder of Parquet files under `results/`. Each file records how it was made, in a
`Provenance`. Sync clients and users leave copies beside the files, so a file counts only under the
name that its record gives.
"""

import hashlib
import json
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, count
from typing import Any
from urllib.parse import unquote

import pandas as pd
import pyarrow as pa

from fcdb.errors import NotFoundError, UnreadableError
from fcdb.store.checked_json import digest
from fcdb.store.files import cached_by_file, is_listed, names_in, reading, seconds_since_written
from fcdb.store.folder import LABELS, ExperimentFolder, is_experiment
from fcdb.store.locations import Location, read_ahead
from fcdb.store.parquet import read_footer, read_table
from fcdb.store.tables import TABLES

TABLE_NAME = re.compile(r"[a-z][a-z0-9_]{0,62}")
# A file's name without its suffix: the digest of a part's key, or the number of a batch.
PART_NAME, BATCH_NAME = re.compile(r"[0-9a-f]{16}"), re.compile(r"[0-9]{19}(-[a-z]+)?")
# Parquet metadata keys: of a computed table's provenance, and of a saved table's data version.
PROVENANCE, SAVED_AT = b"fcdb", b"fcdb_saved_at"
# While several files are being replaced, this lists them, and their new versions have this suffix.
JOURNAL, STAGED = "commit.json", ".staged"
USER_PREFIX = "user_"


@dataclass(frozen=True)
class Provenance:
    """How one file of a result table was made.

    Attributes
    ----------
    data_version
        A digest of the experiment's queries and activations. It is empty if the table was made
        from other tables alone.
    parameters
        The settings, and digests of any arrays that were given.
    notes
        What did not apply, or went wrong.
    inputs
        The version of each other input: `TABLE`, `TABLE/FILE`, or for another experiment `@NAME`,
        `@NAME/TABLE` and `@NAME/TABLE/FILE`. A column of labels is `queries/COLUMN`.
    call
        The operation that made it, with its arguments.
    """

    data_version: str
    parameters: dict[str, Any]
    notes: list[str] = field(default_factory=list, compare=False)
    inputs: dict[str, str] = field(default_factory=dict)
    # Stored versions are digests of this class's repr, which must therefore stay as it is.
    call: dict[str, Any] | None = field(default=None, compare=False, repr=False)

    @property
    def stem(self) -> str | None:
        """The name of this record's file without the suffix, or None if that is not recorded."""
        if "part" in self.parameters:
            return part_name(self.parameters["part"])
        return self.parameters.get("batch")

    @property
    def results_read(self) -> list[str]:
        """The keys of `inputs`, without those of columns of labels."""
        return [key for key in self.inputs if not is_column_input(key)]

    @property
    def other_experiment(self) -> tuple[str, str] | None:
        """The name and data version of an experiment that the rows compare this one with."""
        named = self.parameters.get("trained_on")
        return named and (named[0], named[1])


def is_column_input(key: str) -> bool:
    """Return whether a key of `Provenance.inputs` names a column of labels."""
    return key.split("/")[-2:-1] == [LABELS]


# Files


def part_name(key: str) -> str:
    """Return the file name, without a suffix, of the result that a table stores under `key`.

    A table can hold several results, called parts, such as one for each probe. The name is a
    digest, because a key can be any text.
    """
    return hashlib.sha256(key.encode()).hexdigest()[:16]


def final_file(folder: ExperimentFolder, table: str, stem: str = "all") -> Location:
    """Return the permanent path of one of a table's files, which may not exist."""
    return folder.results_path / f"{table}/{stem}.parquet"


def result_file(folder: ExperimentFolder, table: str, stem: str = "all") -> Location:
    """Return the path to read a table's file from, which is its staged copy after a crash."""
    file = final_file(folder, table, stem)
    if f"{table}/{stem}.parquet" in unfinished_commit(folder)["written"]:
        staged = file.with_name(file.name + STAGED)
        return staged if staged.exists() else file
    return file


def unfinished_commit(folder: ExperimentFolder) -> dict[str, list[str]]:
    """Return the `written` and `deleted` files, as TABLE/NAME, of an unfinished results commit.

    Both lists are empty if there is none. A commit that is under way is given a second to finish.
    """
    if is_listed(folder.results_path, JOURNAL):
        journal = folder.results_path / JOURNAL
        with suppress(FileNotFoundError):
            # A living writer moves the files within moments, and they must not be opened meanwhile.
            while folder.name not in folder.log.locked and 0 <= seconds_since_written(journal) < 1:
                time.sleep(0.01)
            return _read_journal(journal)
    return {"written": [], "deleted": []}


@cached_by_file(16)
def _read_journal(journal: Location) -> dict[str, list[str]]:
    content = journal.read_bytes()
    with reading(journal, "Delete it, and compute the results again."):
        listed = {name: list(json.loads(content)[name]) for name in ("written", "deleted")}
        if not all(re.fullmatch(r"\w+/[\w.+-]+\.parquet", key) for key in chain(*listed.values())):
            raise ValueError("it names a file that is not a result")
    return listed


def stem_of(file: Location) -> str:
    """Return a result file's name without its .parquet and .staged suffixes."""
    return file.name.removesuffix(STAGED).removesuffix(".parquet")


def result_files(folder: ExperimentFolder, table: str) -> list[Location]:
    """List the files that fcdb committed to a table, whether or not they can be read."""
    directory, commit = folder.results_path / table, unfinished_commit(folder)
    names = set(names_in(directory))
    files = []
    for name in sorted({name.removesuffix(STAGED) for name in names}):
        if f"{table}/{name}" in commit["written"] and name + STAGED in names:
            files.append(directory / (name + STAGED))
        elif name in names and name.endswith(".parquet"):
            files += [] if f"{table}/{name}" in commit["deleted"] else [directory / name]
    if len(files) == 1 and files[0].name == "all.parquet":
        return files
    if len(files) > 1:
        read_ahead(read_footer, files)
    return [file for file in files if _is_committed(folder, file)]


def _is_committed(folder: ExperimentFolder, file: Location) -> bool:
    stem = stem_of(file)
    record = provenance_of(file)
    is_numbered = bool(PART_NAME.fullmatch(stem) or BATCH_NAME.fullmatch(stem))
    if record is None:  # It is the user's own, or damaged.
        return stem == "all" or is_numbered or is_experiment(folder.root / stem)
    if record.stem is not None:
        return stem == record.stem
    # The first release's batches do not record their names. A transfer is named after its source.
    return stem == "all" or is_numbered or stem == (record.other_experiment or [None])[0]


def result_tables(folder: ExperimentFolder) -> list[str]:
    """List the names of an experiment's result tables, including those that cannot be read."""
    return list(files_by_table(folder))


def files_by_table(folder: ExperimentFolder) -> dict[str, list[Location] | None]:
    """Return each non-empty result table's files by its name, or None for an unreadable table."""
    found: dict[str, list[Location] | None] = {}
    for table in filter(TABLE_NAME.fullmatch, names_in(folder.results_path)):
        try:
            found[table] = result_files(folder, table)
        except UnreadableError:
            found[table] = None
    return {table: files for table, files in found.items() if files != []}


def provenance_of(file: Location) -> Provenance | None:
    """Return a result file's provenance, or None if it is a user's table or is unreadable."""
    try:
        return Provenance(**json.loads(read_footer(file).metadata[PROVENANCE]))
    except (OSError, ValueError, KeyError, TypeError):
        return None


def read_provenance(folder: ExperimentFolder, table: str) -> Provenance | None:
    """Return how a table of one file was made, or None if there is no readable record of that."""
    return provenance_of(result_file(folder, table))


def records_of(folder: ExperimentFolder, table: str) -> dict[Location, Provenance]:
    """Return the provenance of each of a table's files by its path, omitting those with none."""
    return {file: r for file in result_files(folder, table) if (r := provenance_of(file))}


def parts_of(folder: ExperimentFolder, table: str) -> dict[str, Provenance]:
    """Return the provenance of each result that a table stores under a key, by that key."""
    records = records_of(folder, table).values()
    return {record.parameters["part"]: record for record in records if "part" in record.parameters}


def saved_metadata(file: Location) -> dict[bytes, bytes] | None:
    """Return the metadata of a table that the user saved, or None for any other file."""
    try:
        metadata = read_footer(file).metadata
    except (OSError, ValueError):
        return None
    return None if PROVENANCE in metadata else metadata


def is_saved(folder: ExperimentFolder, table: str) -> bool:
    """Return whether the user saved this table."""
    return saved_metadata(result_file(folder, table)) is not None


def user_names(table: str) -> Iterator[str]:
    """Yield endless alternative names for a user's table: `user_TABLE`, `user_TABLE_`, ..."""
    return (USER_PREFIX + table + "_" * n for n in count())


# Reading, which notes what was read


def note_input(folder: ExperimentFolder, *within: str, version: str | None = None) -> None:
    """Record an input's version in `folder.log`, for the provenance of this call's results.

    The input is the experiment's data, or the table or (table, file stem) that `within` names.
    `version` defaults to the current one. Only an input's first read is recorded, and only in a
    call that stores results.
    """
    folder.log.note((folder.name, *within), lambda: version or input_version(folder, *within))


def inputs_read(folder: ExperimentFolder) -> dict[str, str]:
    """Return the version of each input that the current call has read, keyed by its name.

    The result suits `Provenance.inputs` for a result that is stored in `folder`. It omits that
    experiment's own data, whose version is recorded separately.
    """
    return {
        "/".join(within if name == folder.name else [f"@{name}", *within]): version
        for (name, *within), version in folder.log.versions.items()
        if within or name != folder.name
    }


def read_result(
    folder: ExperimentFolder, table: str, columns: list[str] | None = None, **equal_to: Any
) -> pd.DataFrame:
    """Return a result table's rows, or only those whose columns have the values `equal_to`.

    Raise NotFoundError if the table does not exist. It is recorded as an input of this call.
    """
    filters = [(column, "=", value) for column, value in equal_to.items()] or None
    if not (files := result_files(folder, table)):
        raise NotFoundError(f"Experiment {folder.name!r} has no {table}. Run `{made_by(table)}`.")
    note_input(folder, table)
    parts = (read_table(file, columns=columns, filters=filters) for file in files)
    return pa.concat_tables(parts, promote_options="default").to_pandas()


def read_part(folder: ExperimentFolder, table: str, key: str, **selection: Any) -> pa.Table:
    """Return the rows of the result named `key` in a table, and record it as an input.

    `selection` is Arrow's `columns` and `filters`.
    """
    note_input(folder, table, part_name(key))
    return read_table(result_file(folder, table, part_name(key)), **selection)


def made_by(table: str) -> str:
    """Return the name of the command or method that fills a table, for use in messages."""
    return TABLES[table].made_by if table in TABLES else "fcdb analyze"


# Versions


def input_version(
    folder: ExperimentFolder, table: str | None = None, stem: str | None = None
) -> str:
    """Return the current version of an experiment's data, a table, a file or a column of labels."""
    if table is None:
        return folder.data_version()
    if table == LABELS:
        return folder.manifest.label_version(unquote(stem or ""))
    described = []
    for file in files_of(folder, table, stem):
        with reading(file):
            record = provenance_of(file)
            # A saved table has no record, and a batch of patches can lose rows.
            contents = file.stat().st_size if record else _contents_digest(file)
            described.append(repr((f"{stem_of(file)}.parquet", contents, record)))
    return digest(described)


@cached_by_file(2**10)
def _contents_digest(file: Location) -> bytes:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").digest()


def files_of(folder: ExperimentFolder, table: str, stem: str | None = None) -> list[Location]:
    return [file for file in result_files(folder, table) if stem in (None, stem_of(file))]
