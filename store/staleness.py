"""Telling whether stored results are current, and how to renew those that are not.

One rule decides what is stale. A call that stores a result records everything that it reads, with
its version, and the result is stale when any of those has changed or is stale itself.
"""

import warnings
from collections.abc import Collection, Iterator
from functools import cache
from typing import Any, Literal

import pyarrow as pa
import pyarrow.compute as pc

from fcdb.errors import FcdbError, NotFoundError, StaleError, in_shell, spelled
from fcdb.operation import OPERATIONS, describe_call
from fcdb.store.folder import ExperimentFolder
from fcdb.store.locations import Location
from fcdb.store.parquet import read_footer, read_table
from fcdb.store.plan import columns_of
from fcdb.store.results import (
    SAVED_AT,
    Provenance,
    files_of,
    input_version,
    is_saved,
    made_by,
    part_name,
    provenance_of,
    read_provenance,
    records_of,
    result_file,
    result_files,
    saved_metadata,
    stem_of,
)
from fcdb.store.tables import STUDY_TABLES, TABLES, QueryCoverage, Table
from fcdb.terminal import printable

State = Literal["current", "stale", "partial"]
# The parameter in which a table that grows records the manifest's `n_run_additions`.
RUN_ADDITIONS = "n_run_additions"


def _inputs_of(
    folder: ExperimentFolder, record: Provenance
) -> Iterator[tuple[ExperimentFolder, list[str], str]]:
    """Yield (experiment, path, version) for each input that a result's provenance records.

    The path is empty for an experiment's own data, and otherwise is [table] or [table, file stem].
    The version is the one that the input had when the result was computed.
    """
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
    """A cache of which result files are stale, so that an input shared by many is checked once.

    It does not notice later writes, so make a new one after the database changes.
    """

    def __init__(self) -> None:
        self.version = cache(input_version)
        self._files_of = cache(files_of)
        self._coverage, self._record = cache(_coverage_of), cache(provenance_of)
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
        """Return whether a result file's method, data or direct inputs have since changed.

        Unlike `is_stale_file`, this does not ask whether those inputs are stale themselves.
        """
        name = file.parent.name
        table = STUDY_TABLES.get((folder.manifest.settings.kind, name)) or TABLES.get(name)
        if (record := self._record(file)) is None:
            is_unkeyed = saved_metadata(file) is not None and not _has_query_ids(file)
            return is_unkeyed and _was_saved_earlier(folder, file)
        try:
            if table and table.is_outdated and table.is_outdated(folder, file):
                return True
            return not self.describes(folder, record, table)
        except FcdbError:  # What it was computed from has gone, or cannot be read.
            return True

    def describes(self, folder: ExperimentFolder, record: Provenance, table: Table | None) -> bool:
        """Return whether the method, data and inputs in `record` are all current.

        `record` is the provenance of a result in `folder`, and `table` is the declaration of its
        table, if it has one. For a table that grows by batches, only the inputs are compared.
        """
        if not (table and table.grows):
            version = table.version if table else Table.version
            if record.parameters.get("method_version") != version:
                return False
            if record.data_version not in ("", self.version(folder)):
                return False
            # Earlier releases recorded neither the call nor the columns that it read.
            if record.call is None and _has_changed_ingested_labels(folder):
                return False
        # Such a table is filled a query at a time, so it would not notice that one has more runs.
        elif record.data_version and (
            record.parameters.get(RUN_ADDITIONS, 0) != folder.manifest.n_run_additions
        ):
            return False
        inputs = _inputs_of(folder, record)
        return all(self.version(source, *within) == then for source, within, then in inputs)

    def _tables_read(
        self, folder: ExperimentFolder, file: Location
    ) -> list[tuple[ExperimentFolder, list[str]]]:
        record, table = self._record(file), TABLES.get(file.parent.name)
        # Such rows keep the values that they were made from, and so are right while those last.
        if record is None or (table and table.grows):
            return []
        return [(source, within) for source, within, _ in _inputs_of(folder, record) if within]

    def coverage(self, folder: ExperimentFolder, table: str) -> QueryCoverage | None:
        """Return how many queries a table covers, or None if that is not tracked for this table.

        For a result of an unfinished ingest, the numbers are those that were stored and planned.
        """
        files = self._files_of(folder, table, None)
        if not (records := [record for record in map(self._record, files) if record]):
            return _saved_coverage(folder, files[0]) if is_saved(folder, table) else None
        if counts := [r.parameters["coverage"] for r in records if "coverage" in r.parameters]:
            n_stored, n_planned, *_ = min(counts)
            return QueryCoverage(n_stored, n_planned, is_outgrown=False)
        return self._coverage(folder, _summarised(table, records[0]))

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


def _has_changed_ingested_labels(folder: ExperimentFolder) -> bool:
    changed = {column for each in folder.manifest.annotations for column in each.columns}
    files = [part / "queries.parquet" for part in folder.plan_parts()] if changed else []
    return any(name.lower() in changed for file in files for name in columns_of(file))


def is_stale(folder: ExperimentFolder, table: str) -> bool:
    """Return whether any file of a table is stale.

    A file is stale if its method, the experiment's data or a result that it was computed from has
    changed, or if such a result is itself stale.
    """
    return Staleness().is_stale(folder, table)


def result_state(folder: ExperimentFolder, table: str, staleness: Staleness | None = None) -> State:
    """Return whether a table is "current", "stale", or "partial" because it lacks queries."""
    staleness = staleness or Staleness()
    try:
        if staleness.is_stale(folder, table):
            return "stale"
        coverage = staleness.coverage(folder, table)
        return "partial" if coverage and coverage.is_outgrown else "current"
    except FcdbError:  # It, or what it was computed from, cannot be read.
        return "stale"


def _coverage_of(folder: ExperimentFolder, table: str) -> QueryCoverage | None:
    declared = TABLES.get(table)
    return declared.coverage(folder) if declared and declared.coverage else None


def _summarised(table: str, record: Provenance | None) -> str:
    """Return the table that `table` summarises, if that is its only input, or else `table`.

    `record` is the provenance of `table`, which lists its inputs.
    """
    if record is None or record.stem or record.data_version or len(record.results_read) != 1:
        return table
    return record.results_read[0]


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


def require_current(folder: ExperimentFolder, table: str, key: str, what: str) -> None:
    """Raise StaleError if the result `key` in a table is stale, or NotFoundError if missing.

    `what` names the result in the message.
    """
    file = result_file(folder, table, part_name(key))
    if not file.exists():
        raise NotFoundError(
            f"{what} of experiment {folder.name!r} has lost its rows of {table}. Run the "
            f"`{made_by(table)}` that made it again."
        )
    if (staleness := Staleness()).is_stale_file(folder, file):
        raise StaleError(
            f"{what} of experiment {folder.name!r} is stale: the data or a result that it was "
            f"computed from has changed. {_advice(staleness.renewals(folder, file))}"
        )


def warn_unless_current(folder: ExperimentFolder, table: str, staleness: Staleness) -> None:
    """Warn if a result table is stale or lacks some queries, and say how to renew it."""
    state = result_state(folder, table, staleness)
    if state == "stale":
        fault = (
            "is stale: the data, another result or the method that it was computed from has changed"
        )
    elif state == "partial" and (counts := staleness.coverage(folder, table)):
        fault = (
            f"covers {counts[0]:,} of {counts[1]:,} queries: the experiment has grown since it was "
            "made, or the call that made it did not finish"
        )
    else:
        return
    advice = renewal_advice(folder, [table])
    message = f"Table {table} of experiment {folder.name!r} {fault}. {advice}"
    warnings.warn(spelled(message), stacklevel=6)


def renewal_commands(folder: ExperimentFolder, tables: Collection[str]) -> str:
    """Return `renewal_advice` in terms of shell commands, for text that is stored or shared."""
    token = in_shell.set(True)
    try:
        return renewal_advice(folder, tables)
    finally:
        in_shell.reset(token)


def renewal_advice(folder: ExperimentFolder, tables: Collection[str]) -> str:
    """Return a sentence that says how to recompute these tables and their stale inputs."""
    staleness, steps = Staleness(), list[str]()
    try:
        for table in tables:
            for file in _in_renewal_order(folder, table):
                steps += staleness.renewals(folder, file)
            if (coverage := staleness.coverage(folder, table)) and coverage.is_outgrown:
                files = result_files(folder, _summarised(table, read_provenance(folder, table)))
                steps += (_renewal(folder, file, of_every_query=True) for file in files)
    except FcdbError:
        return f"A file that it needs cannot be read. Run `fcdb verify {folder.name}`."
    return _advice(steps)


def _in_renewal_order(folder: ExperimentFolder, table: str) -> list[Location]:
    """List a table's files in the order in which to recompute them.

    Only the tables of probes are reordered: those whose directions are stored come last, so that
    recomputing other probes of the same name does not replace those directions.
    """
    files = result_files(folder, table)
    if table not in ("column_probes", "probe_predictions", "probe_baselines"):
        return files
    # Of the probes that share a name, the last to be fitted gives the stored direction.
    fitted_last = [record.call for record in records_of(folder, "directions").values()]
    records = records_of(folder, table)
    return sorted(files, key=lambda file: file in records and records[file].call in fitted_last)


def _advice(steps: Iterator[str] | list[str]) -> str:
    return printable(f"To renew it, {', then '.join(dict.fromkeys(steps))}.")


def _renewal(folder: ExperimentFolder, file: Location, *, of_every_query: bool = False) -> str:
    """Return an instruction for the user on how to recompute a result file.

    Words in capitals are placeholders. With `of_every_query`, the instruction omits the `where`
    condition of the call that made the file, so that it covers all queries.
    """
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
