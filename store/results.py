"""Reading result tables, and telling whether they still describe the stored data.

A table is a folder of Parquet files under `results/`. Each file records how it was made, in a
`Provenance`. Sync clients and users leave copies beside the files, so one counts only under the
name that its record gives.

One rule decides what is stale. A call that stores a result notes everything that it reads, with
its version, and the result is stale when any of those has changed or is stale itself.
"""

import hashlib
import json
import re
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import chain, count
from typing import Any, Literal

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fcdb.errors import FcdbError, NotFoundError, StaleError, UnreadableError, in_shell
from fcdb.operation import OPERATIONS, describe_call
from fcdb.store.checked_json import digest
from fcdb.store.files import cached_by_file, names_in, reading, seconds_since_written
from fcdb.store.folder import ExperimentFolder, is_experiment
from fcdb.store.locations import Location, read_ahead
from fcdb.store.parquet import read_footer, read_table
from fcdb.store.tables import STUDY_TABLES, TABLES, QueryCoverage, Table
from fcdb.terminal import printable

State = Literal["current", "stale", "partial"]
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
        `@NAME/TABLE` and `@NAME/TABLE/FILE`.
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
    def other_experiment(self) -> tuple[str, str] | None:
        """The name and data version of an experiment that the rows compare this one with."""
        named = self.parameters.get("trained_on")
        return named and (named[0], named[1])


# Files


def part_name(key: str) -> str:
    """Return the name of a part's file. It is a digest, because a key can be any text."""
    return hashlib.sha256(key.encode()).hexdigest()[:16]


def final_file(folder: ExperimentFolder, table: str, stem: str = "all") -> Location:
    """Return the permanent path of one of a table's files, which may not exist."""
    return folder.path.joinpath("results", table, f"{stem}.parquet")


def result_file(folder: ExperimentFolder, table: str, stem: str = "all") -> Location:
    """Return the path to read a table's file from, which is its staged copy after a crash."""
    file = final_file(folder, table, stem)
    staged = file.with_name(file.name + STAGED)
    is_staged = f"{table}/{file.name}" in unfinished_commit(folder)["written"] and staged.exists()
    return staged if is_staged else file


def unfinished_commit(folder: ExperimentFolder) -> dict[str, list[str]]:
    """Return the files, as TABLE/NAME, that a commit has `written` and `deleted` but not moved."""
    journal = folder.path.joinpath("results", JOURNAL)
    with suppress(FileNotFoundError, NotADirectoryError):
        # A living writer moves the files within moments, and a reader must not open them meanwhile.
        while folder.name not in folder.log.locked and 0 <= seconds_since_written(journal) < 1:
            time.sleep(0.01)
        if journal.exists():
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
    directory, commit = folder.path.joinpath("results", table), unfinished_commit(folder)
    names = set(names_in(directory))
    files = []
    for name in sorted({name.removesuffix(STAGED) for name in names}):
        if f"{table}/{name}" in commit["written"] and name + STAGED in names:
            files.append(directory / (name + STAGED))
        elif name in names and name.endswith(".parquet"):
            files += [] if f"{table}/{name}" in commit["deleted"] else [directory / name]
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
    """Return the names of an experiment's stored result tables."""

    def is_stored(table: str) -> bool:
        try:
            return bool(result_files(folder, table))
        except UnreadableError:
            return True  # Reading it says what is wrong.

    names = filter(TABLE_NAME.fullmatch, names_in(folder.path / "results"))
    return list(filter(is_stored, names))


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
    """Return how each of a table's computed files was made."""
    return {file: r for file in result_files(folder, table) if (r := provenance_of(file))}


def parts_of(folder: ExperimentFolder, table: str) -> dict[str, Provenance]:
    """Return how each of a table's parts was made, by its key."""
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
    """Yield the names for a user's table that has the name of one of fcdb's."""
    return (USER_PREFIX + table + "_" * n for n in count())


# Reading, which notes what was read


def note_input(folder: ExperimentFolder, *within: str, version: str | None = None) -> None:
    """Record that this call reads an experiment, or the table or file that `within` names."""
    key, log = (folder.name, *within), folder.log
    if log.call is not None and key not in log.versions:
        log.versions[key] = version or _version(folder, *within)


def inputs_read(folder: ExperimentFolder) -> dict[str, str]:
    """Return what this call has read so far, as the `inputs` of a result in `folder`."""
    return {
        "/".join(within if name == folder.name else [f"@{name}", *within]): version
        for (name, *within), version in folder.log.versions.items()
        if within or name != folder.name
    }


def read_result(
    folder: ExperimentFolder, table: str, columns: list[str] | None = None, **equal_to: Any
) -> pd.DataFrame:
    """Return a table's rows, or those whose columns have the given values."""
    filters = [(column, "=", value) for column, value in equal_to.items()] or None
    if not (files := result_files(folder, table)):
        raise NotFoundError(f"Experiment {folder.name!r} has no {table}. Run `{made_by(table)}`.")
    note_input(folder, table)
    parts = (read_table(file, columns=columns, filters=filters) for file in files)
    return pa.concat_tables(parts, promote_options="default").to_pandas()


def read_part(folder: ExperimentFolder, table: str, key: str, **selection: Any) -> pa.Table:
    """Return one part's rows. `selection` is Arrow's `columns` and `filters`."""
    note_input(folder, table, part_name(key))
    return read_table(result_file(folder, table, part_name(key)), **selection)


def require_current(folder: ExperimentFolder, table: str, key: str, what: str) -> None:
    """Raise if the part `key` of a table is stale or missing. `what` names it in the message."""
    file = result_file(folder, table, part_name(key))
    if not file.exists():
        raise NotFoundError(
            f"{what} of experiment {folder.name!r} has lost its rows of {table}. Run the "
            f"`{made_by(table)}` that made it again."
        )
    if (judge := Staleness()).is_stale_file(folder, file):
        raise StaleError(
            f"{what} of experiment {folder.name!r} is stale: the data or a result that it was "
            f"computed from has changed. {_advice(judge.renewals(folder, file))}"
        )


def made_by(table: str) -> str:
    """Return the command or method that fills a table."""
    return TABLES[table].made_by if table in TABLES else "fcdb analyze"


# Versions and states


def _version(folder: ExperimentFolder, table: str | None = None, stem: str | None = None) -> str:
    """Return the current version of an experiment's data, of a table, or of one of its files."""
    if table is None:
        return folder.data_version()
    described = []
    for file in _files_of(folder, table, stem):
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


def _files_of(folder: ExperimentFolder, table: str, stem: str | None = None) -> list[Location]:
    return [file for file in result_files(folder, table) if stem in (None, stem_of(file))]


def _inputs_of(
    folder: ExperimentFolder, record: Provenance
) -> Iterator[tuple[ExperimentFolder, list[str], str]]:
    """Yield each input's experiment, its table and file if it has them, and its version."""
    inputs = dict(record.inputs)
    if other := record.other_experiment:
        inputs[f"@{other[0]}"] = other[1]
    for key, version in inputs.items():
        first, *within = key.split("/")
        if first.startswith("@"):
            yield ExperimentFolder(folder.root, first[1:]), within, version
        else:
            yield folder, [first, *within], version


class Staleness:
    """Memoised staleness checks. Many results share their inputs, so each is judged once."""

    def __init__(self) -> None:
        self.version = cache(_version)
        self._files_of = cache(_files_of)
        self._verdicts: dict[Location, bool] = {}

    def is_stale(self, folder: ExperimentFolder, table: str, stem: str | None = None) -> bool:
        return any(self.is_stale_file(folder, f) for f in self._files_of(folder, table, stem))

    def is_stale_file(self, folder: ExperimentFolder, file: Location) -> bool:
        if file not in self._verdicts:
            self._verdicts[file] = False  # Two results can each have read the other.
            self._verdicts[file] = self.has_changed(folder, file) or any(
                self.is_stale(source, *within) for source, within in self._tables_read(folder, file)
            )
        return self._verdicts[file]

    def has_changed(self, folder: ExperimentFolder, file: Location) -> bool:
        """Return whether a file's method or a direct input has changed since it was made."""
        name = file.parent.name
        table = STUDY_TABLES.get((folder.manifest.settings.kind, name)) or TABLES.get(name)
        if (record := provenance_of(file)) is None:
            is_unkeyed = saved_metadata(file) is not None and not _has_query_ids(file)
            return is_unkeyed and _was_saved_earlier(folder, file)
        try:
            if table and table.is_outdated and table.is_outdated(folder, file):
                return True
            return not self.describes(folder, record, table)
        except FcdbError:  # What it was computed from has gone, or cannot be read.
            return True

    def describes(self, folder: ExperimentFolder, record: Provenance, table: Table | None) -> bool:
        """Return whether the method, data and inputs in `record` are all current."""
        if not (table and table.grows):
            version = table.version if table else Table.version
            if record.parameters.get("method_version") != version:
                return False
            if record.data_version not in ("", self.version(folder)):
                return False
        inputs = _inputs_of(folder, record)
        return all(self.version(source, *within) == then for source, within, then in inputs)

    def _tables_read(
        self, folder: ExperimentFolder, file: Location
    ) -> list[tuple[ExperimentFolder, list[str]]]:
        record, table = provenance_of(file), TABLES.get(file.parent.name)
        # Such rows keep the values that they were made from, and so are right while those last.
        if record is None or (table and table.grows):
            return []
        return [(source, within) for source, within, _ in _inputs_of(folder, record) if within]

    def renewals(self, folder: ExperimentFolder, file: Location) -> Iterator[str]:
        """Yield the instructions for recomputing a stale file, starting with its stale inputs."""
        seen: set[Location] = set()

        def steps(folder: ExperimentFolder, file: Location) -> Iterator[str]:
            if file not in seen and self.is_stale_file(folder, file):
                seen.add(file)
                for source, within in self._tables_read(folder, file):
                    for earlier in self._files_of(source, *within):
                        yield from steps(source, earlier)
                yield _renewal(folder, file)

        return steps(folder, file)


def is_stale(folder: ExperimentFolder, table: str) -> bool:
    """Return whether any of a table was computed from other data than is stored now."""
    return Staleness().is_stale(folder, table)


def result_state(folder: ExperimentFolder, table: str, judge: Staleness | None = None) -> State:
    """Return whether a table is "current", "stale", or "partial" because it lacks queries."""
    try:
        if (judge or Staleness()).is_stale(folder, table):
            return "stale"
        coverage = query_coverage(folder, table)
        return "partial" if coverage and coverage.is_outgrown else "current"
    except FcdbError:  # It, or what it was computed from, cannot be read.
        return "stale"


def query_coverage(folder: ExperimentFolder, table: str) -> QueryCoverage | None:
    """Return the queries that a table covers, if it is of a kind that can cover only some.

    For a result of an unfinished ingest, the numbers are those that were stored and planned.
    """
    records = records_of(folder, table).values()
    if counts := [r.parameters["coverage"] for r in records if "coverage" in r.parameters]:
        n_stored, n_planned, *_ = min(counts)
        return QueryCoverage(n_stored, n_planned, is_outgrown=False)
    if not records:
        file = result_file(folder, table)
        return _saved_coverage(folder, file) if is_saved(folder, table) else None
    source = TABLES.get(_summarised(folder, table))
    return source.coverage(folder) if source and source.coverage else None


def _summarised(folder: ExperimentFolder, table: str) -> str:
    """Return the table that `table` summarises, if that is its only input, or else `table`."""
    record = read_provenance(folder, table)
    is_summary = record is not None and not record.data_version and len(record.inputs) == 1
    return next(iter(record.inputs)) if record and is_summary else table


def stored_query_ids(folder: ExperimentFolder) -> pa.Array:
    return pc.unique(folder.runs(folder.committed(), ["query_id"])["query_id"])


def _saved_coverage(folder: ExperimentFolder, file: Location) -> QueryCoverage | None:
    if not _has_query_ids(file):
        return None
    stored = stored_query_ids(folder)
    covered = read_table(file, columns=["query_id"])["query_id"].cast(pa.string())
    n_covered = pc.sum(pc.is_in(stored, covered), min_count=0).as_py()
    lacks_some = n_covered < len(stored)
    return QueryCoverage(n_covered, len(stored), lacks_some and _was_saved_earlier(folder, file))


def _has_query_ids(file: Location) -> bool:
    return "query_id" in read_footer(file).columns


def _was_saved_earlier(folder: ExperimentFolder, file: Location) -> bool:
    """Return whether the experiment has changed since the user saved this table."""
    if version := (saved_metadata(file) or {}).get(SAVED_AT):
        return version.decode() != folder.data_version()
    return len(folder.plan_parts()) > 1  # With no record, any growth may have come after it.


# Advice


def renewal_commands(folder: ExperimentFolder, tables: Collection[str]) -> str:
    """Return `renewal_advice` in terms of shell commands, for text that is stored or shared."""
    token = in_shell.set(True)
    try:
        return renewal_advice(folder, tables)
    finally:
        in_shell.reset(token)


def renewal_advice(folder: ExperimentFolder, tables: Collection[str]) -> str:
    """Return a sentence that says how to recompute these tables and their stale inputs."""
    judge, steps = Staleness(), list[str]()
    try:
        for table in tables:
            for file in _in_renewal_order(folder, table):
                steps += judge.renewals(folder, file)
            if (coverage := query_coverage(folder, table)) and coverage.is_outgrown:
                files = result_files(folder, _summarised(folder, table))
                steps += (_renewal(folder, file, of_every_query=True) for file in files)
    except FcdbError:
        return f"A file that it needs cannot be read. Run `fcdb verify {folder.name}`."
    return _advice(steps)


def _in_renewal_order(folder: ExperimentFolder, table: str) -> list[Location]:
    """List a table's files so that renewing them leaves each probe's name with the same method."""
    files = result_files(folder, table)
    if table != "column_probes":
        return files
    # Of the probes that share a name, the last to be fitted gives the stored direction.
    fitted_last = [record.call for record in records_of(folder, "directions").values()]
    records = records_of(folder, table)
    return sorted(files, key=lambda file: file in records and records[file].call in fitted_last)


def _advice(steps: Iterator[str] | list[str]) -> str:
    return printable(f"To renew it, {', then '.join(dict.fromkeys(steps))}.")


def _renewal(folder: ExperimentFolder, file: Location, *, of_every_query: bool = False) -> str:
    """Return the step that makes one file again. A word in capitals is the user's to fill in."""
    table, record = file.parent.name, provenance_of(file)
    if record is None:
        return f"run `db[{folder.name!r}].save({table!r}, NEW_ROWS, replace=True)`"
    if any(not source.exists() for source, _, _ in _inputs_of(folder, record)):
        # The report is shared, so it must not name an experiment that was deleted.
        name = file.name if record.stem or stem_of(file) == "all" else "ITS_NAME.parquet"
        return (
            f"copy back the experiment that {table} used, or delete "
            f"`{folder.name}/results/{table}/{name}`"
        )
    is_analysis = stem_of(file) == "all" and not record.other_experiment
    if is_analysis and table not in TABLES:  # A command cannot find the class of a user's study.
        return f"run `db[{folder.name!r}].analyze()`"
    call: dict[str, Any] | None
    call = {"operation": "exp.analyze", "arguments": {}} if is_analysis else record.call
    if call is None or call["operation"] not in OPERATIONS:
        return f"run the `{made_by(table)}` that made {table} again"
    arguments: dict[str, Any] = dict(call["arguments"])
    if of_every_query:
        arguments.pop("where", None)
    elif table in TABLES and TABLES[table].grows and TABLES[table].is_costly:
        arguments["replace"] = True
    return f"run `{describe_call(call | {'arguments': arguments}, folder.name)}`"
