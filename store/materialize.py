"""The one way to store a result: with its parameters and inputs, and all its files at once."""

import json
import time
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import pandas as pd
import pyarrow as pa

from fcdb.errors import ReadOnlyError, SettingsMismatchError, UsageError, spelled
from fcdb.store.catalog_file import refresh_catalog
from fcdb.store.files import (
    atomic_write,
    lexists,
    move,
    names_in,
    replace_file,
    require_inside,
)
from fcdb.store.folder import ExperimentFolder
from fcdb.store.locations import Location
from fcdb.store.parquet import read_table, table_writer
from fcdb.store.results import (
    BATCH_NAME,
    JOURNAL,
    PROVENANCE,
    STAGED,
    TABLE_NAME,
    Provenance,
    final_file,
    inputs_read,
    is_column_input,
    part_name,
    provenance_of,
    result_file,
    saved_metadata,
    unfinished_commit,
    user_names,
)
from fcdb.store.staleness import RUN_ADDITIONS, Staleness
from fcdb.store.tables import Table

Work = TypeVar("Work")


@dataclass(frozen=True, eq=False)
class Part:
    """A description of one Parquet file of a result table, which does not hold its rows.

    It has the table, the result's key, and the parameters and inputs that determine the rows. These
    are compared with the stored file's provenance to decide whether to compute it again.
    """

    table: Table
    key: str | None = None
    """What distinguishes this result from others in the table, such as its name, or None."""
    parameters: Mapping[str, Any] = field(default_factory=dict)
    """All else that decides the rows, such as a seed or a digest of a direction. An option that is
    not set is None, which a stored result that does not know the option also matches."""
    inputs: Mapping[str, str] | None = None
    """The versions of the part's inputs. The default is everything that the call has read."""
    stem: str | None = None
    """The file's name without the suffix, if the key does not decide it."""
    uses_activations: bool = True
    given: Collection[str] = ()
    """The names of the parameters that identify an array or a file that the caller supplied.

    If a stale stored result differs in one of them, it counts as a different result, which this
    part would replace and not merely refresh.
    """
    additions: Collection[str] = ()
    """The names of the parameters that only mark columns which earlier releases did not fill.

    A stored result that lacks one is computed again, but does not count as a different result.
    """

    @property
    def file_stem(self) -> str:
        return self.stem or ("all" if self.key is None else part_name(self.key))

    @cached_property
    def recorded(self) -> dict[str, Any]:
        """The part's parameters, in the form in which a file's provenance stores them."""
        own = {"method_version": self.table.version, **self.parameters}
        own |= {} if self.key is None else {"part": self.key}
        return dict(json.loads(json.dumps(own)))

    def differences(self, record: Provenance) -> list[str]:
        """Return the names of this part's parameters that have another value in `record`."""
        return [
            name for name, value in self.recorded.items() if record.parameters.get(name) != value
        ]


class Output:
    """The object to which the `compute` function of `materialize` appends its tables' rows."""

    def __init__(self, due: Collection[str], write: Callable[[str, pd.DataFrame], None]) -> None:
        self.due = due
        """The tables that are missing or out of date. Rows for any other are dropped."""
        self.notes: dict[str, list[str]] = {table: [] for table in due}
        """Lines to record with each of those tables."""
        self._write = write

    def append(self, table: Table | str, rows: pd.DataFrame) -> None:
        """Add rows to a table, unless it is not in `due`. NaN and absent columns become NULL."""
        if (name := table if isinstance(table, str) else table.name) in self.due:
            self._write(name, rows)


@dataclass(frozen=True)
class Result:
    """The return value of `materialize`: whether it computed anything, and a reader of its rows.

    `read` takes one of the result's tables, and returns the rows of that table's part.
    """

    is_new: bool
    """Whether any of it was computed by this call."""
    read: Callable[[Table], pa.Table]


def materialize(
    folder: ExperimentFolder,
    parts: Sequence[Part],
    compute: Callable[[Output], None],
    *,
    replace: bool = False,
    save: bool = True,
    deleting: Collection[Location] = (),
) -> Result:
    """Compute and store those parts of a result that are not stored and current.

    Parameters
    ----------
    parts
        The result's files, one for each of its tables.
    compute
        Appends the rows to the `Output` that it is given. `Result.read` calls it again if another
        writer has replaced the result meanwhile.
    replace
        Whether to replace a different result of the same name. Otherwise that raises
        SettingsMismatchError if the table `is_costly`, and is done with a warning if it is not.
    save
        If false, new rows are only held in memory.
    deleting
        Files to delete in the same commit, if any part is written.
    """
    by_name = {part.table.name: part for part in parts}

    def read_stored(table: Table) -> pa.Table:
        part = by_name[table.name]
        file = result_file(folder, table.name, part.file_stem)
        rows, record = read_table(file), provenance_of(file)
        if record is not None and not part.differences(record):
            return rows
        # No lock is held here, and another call has since stored its own result under this name.
        return _in_memory({table.name: part}, compute).read(table)

    if not save:
        return (
            _in_memory(by_name, compute) if due_parts(folder, parts) else Result(False, read_stored)
        )
    with writing(folder, lambda: due_parts(folder, parts)) as due:
        if due:
            notice = None if replace else check_replacement(folder, due)
            _write(folder, due, compute, deleting)
            if notice:
                warnings.warn(spelled(notice), stacklevel=2)
    return Result(bool(due), read_stored)


def add_batch(
    folder: ExperimentFolder,
    table: Table,
    rows: pd.DataFrame,
    parameters: Mapping[str, Any],
    inputs: Mapping[str, str],
    suffix: str = "",
) -> None:
    """Commit some rows of a table that is filled in batches, as a file of their own.

    `parameters` and `inputs` are recorded in the file's provenance, as for a `Part`. The file's
    name is the next batch number, followed by `suffix`.
    """
    stem = f"{next_batch(folder, table):019d}{suffix}"
    write_part(folder, Part(table, None, {**parameters, "batch": stem}, inputs, stem), rows)


def write_part(folder: ExperimentFolder, part: Part, rows: pd.DataFrame) -> None:
    """Commit one file of a table, in place of any with its name. The caller must hold the lock."""
    _write(folder, [part], lambda output: output.append(part.table, rows), ())


def next_batch(folder: ExperimentFolder, table: Table) -> int:
    """Return the number that names the next batch file of `table`, which exceeds earlier ones."""
    if not folder.storage.allows_late_writes:
        return time.time_ns()
    # A paused writer's batch then has the name of its successor's, and only one is kept.
    names = names_in(folder.path / "results" / table.name)
    return max((int(name[:19]) for name in names if BATCH_NAME.match(name)), default=0) + 1


def remove_rows(
    folder: ExperimentFolder, table: Table, file: Location, keys: Collection[Any], stem: str = ""
) -> None:
    """Delete the rows of a batch file whose values in the columns `table.key` are in `keys`.

    The file is renamed to `stem` if that is given, and deleted if no rows are left.
    """
    rows, record = read_table(file), provenance_of(file)
    own_keys = pd.MultiIndex.from_frame(rows.select(table.key).to_pandas())
    kept = rows.filter(pa.array(~own_keys.isin(keys)))
    if len(kept) == len(rows) and not stem:
        return
    written = (
        [final_file(folder, table.name, stem) if stem else file] if len(kept) and record else []
    )
    with replacing(folder, written, [] if written == [file] else [file]) as targets:
        for target in targets:
            assert record is not None
            if stem:
                parameters = {k: v for k, v in record.parameters.items() if k != "part"}
                record = replace(record, parameters=parameters | {"batch": stem})
            with (
                atomic_write(target) as draft,
                table_writer(draft, kept.schema.remove_metadata()) as writer,
            ):
                writer.write_table(kept.replace_schema_metadata())
                writer.add_key_value_metadata({PROVENANCE: json.dumps(asdict(record))})


def keys_in(table: Table, files: Iterable[Location]) -> set[Any]:
    """Return the distinct tuples of values that these files have in the columns `table.key`."""
    columns = list(table.key)
    found = (read_table(file, columns=columns).group_by(columns).aggregate([]) for file in files)
    return {key for keys in found for key in keys.to_pandas().itertuples(False, None)}


def due_parts(
    folder: ExperimentFolder, parts: Sequence[Part], staleness: Staleness | None = None
) -> list[Part]:
    """Return the parts that must be computed, because no current file holds them.

    A stored file is not current if it has other parameters, or if the activations or results that
    it was computed from have changed. `staleness` lets several calls share their cached checks.
    """
    staleness, version = staleness or Staleness(), _data_version(folder, staleness)

    def is_stored(part: Part) -> bool:
        file = result_file(folder, part.table.name, part.file_stem)
        record = provenance_of(file)
        results = {key for key in _inputs(folder, part, parts) if not is_column_input(key)}
        return (
            record is not None
            and not part.differences(record)
            and record.data_version == (version if part.uses_activations else "")
            and results <= {*record.inputs, f"@{(record.other_experiment or [''])[0]}"}
            and not staleness.has_changed(folder, file)
        )

    return [part for part in parts if not is_stored(part)]


@contextmanager
def writing(
    folder: ExperimentFolder, find_work: Callable[[], Work], *, refreshes_catalog: bool = True
) -> Iterator[Work]:
    """Lock an experiment for writing results, and yield what `find_work` returns.

    `find_work` is called once the lock is held, and returns what needs writing, or a false value if
    nothing does. A read-only database raises ReadOnlyError only if something needs writing. The
    context can be nested, so one API call can hold the lock over several commits.
    """
    if folder.name in folder.log.locked:
        yield find_work()
        return
    with ExitStack() as held:
        try:
            held.enter_context(folder.lock())
        except ReadOnlyError:
            if work := find_work():
                raise
        else:
            folder.log.locked.add(folder.name)
            held.callback(folder.log.locked.discard, folder.name)
            finish_commit(folder)
            work = find_work()
        yield work
    if work and refreshes_catalog:
        refresh_catalog(folder.root)


@contextmanager
def replacing(
    folder: ExperimentFolder, files: Sequence[Location], deleted: Collection[Location] = ()
) -> Iterator[list[Location]]:
    """Replace `files` and delete `deleted` atomically, yielding the paths to write to.

    The caller must hold the lock. Writing a journal commits the change. After a crash, readers
    follow the journal, and the next writer completes it.
    """
    for file in (*files, *deleted):
        require_inside(file, folder.path)
    if len(files) == 1 and not deleted:
        yield list(files)
        return
    yield [file.with_name(file.name + STAGED) for file in files]
    keys = {"written": files, "deleted": [file for file in deleted if file not in files]}
    listed = {name: [f"{file.parent.name}/{file.name}" for file in of] for name, of in keys.items()}
    replace_file(folder.path.joinpath("results", JOURNAL), json.dumps(listed).encode())
    finish_commit(folder)


def finish_commit(folder: ExperimentFolder) -> None:
    """Move committed files into place, and delete staged ones that were never committed."""
    results, commit = folder.path / "results", unfinished_commit(folder)
    for key in commit["written"]:
        require_inside(results / key, folder.path)
        if (staged := results / (key + STAGED)).exists():
            move(staged, results / key)
    for key in commit["deleted"]:
        require_inside(results / key, folder.path)
        (results / key).unlink(missing_ok=True)
    if lexists(results / JOURNAL):
        require_inside(results / JOURNAL, folder.path)
        (results / JOURNAL).unlink()
        return
    for table in filter(TABLE_NAME.fullmatch, names_in(results)):
        for name in (name for name in names_in(results / table) if name.endswith(STAGED)):
            require_inside(results / table / name, folder.path)
            (results / table / name).unlink()


def move_saved_table(folder: ExperimentFolder, table: str) -> None:
    """Rename any user-saved table named `table` to `user_TABLE`, with a warning.

    This frees the name for a table that fcdb computes. The caller must hold the lock.
    """
    if saved_metadata(saved := final_file(folder, table)) is None:
        return
    for name in user_names(table):
        moved = final_file(folder, name)
        # An equal file is left by an interrupted move in a bucket, or by an earlier copy.
        if not moved.exists() or moved.read_bytes() == saved.read_bytes():
            break
    require_inside(moved, folder.path)
    move(saved, moved)
    warnings.warn(
        f"fcdb now has a table {table!r} of its own in {folder.name!r}. Yours is kept as the "
        f"table {name!r}.",
        stacklevel=1,
    )


def schema_of(rows: pd.DataFrame) -> pa.Schema:
    try:
        return pa.Schema.from_pandas(rows, preserve_index=False)
    except (ValueError, TypeError) as error:
        raise UsageError(
            f"The table cannot be saved: {error}. Give each column one type."
        ) from error


def _data_version(folder: ExperimentFolder, staleness: Staleness | None = None) -> str:
    """Return the experiment's data version as the current API call first read it, or else now."""
    return folder.log.versions.get((folder.name,)) or (staleness or Staleness()).version(folder)


def _inputs(folder: ExperimentFolder, part: Part, parts: Sequence[Part]) -> dict[str, str]:
    """Return the versions of a part's inputs, without the files of `parts`, which it replaces."""
    inputs = inputs_read(folder) if part.inputs is None else part.inputs
    own = {key for p in parts for key in (p.table.name, f"{p.table.name}/{p.file_stem}")}
    return {key: version for key, version in inputs.items() if key not in own}


def check_replacement(folder: ExperimentFolder, parts: Sequence[Part]) -> str | None:
    """Check whether these parts would overwrite a different stored result of the same name.

    If so, raise SettingsMismatchError if its table `is_costly`, and otherwise return the text of a
    warning. If not, return None.
    """
    for part in sorted(parts, key=lambda part: not part.table.is_costly):
        if changes := _changes(folder, part):
            held = f"Table {part.table.name} of experiment {folder.name!r}"
            if part.table.is_costly:
                raise SettingsMismatchError(
                    f"{held} already holds a different result of this name ({changes}). Keep both "
                    "with another `--name`, or delete the first with `--replace`."
                )
            return (
                f"{held} held a different result of this name ({changes}), which has been "
                "replaced. To keep both, give each its own `--name`."
            )
    return None


def _changes(folder: ExperimentFolder, part: Part) -> str:
    """Describe how `part` differs from the stored result of the same name, for a message.

    Return "" if nothing is stored, or if `part` is the same result computed from newer inputs.
    """
    file = result_file(folder, part.table.name, part.file_stem)
    if (stored := provenance_of(file)) is None:
        return ""
    options = []
    if stored.call and folder.log.call:
        old, new = stored.call["arguments"], folder.log.call["arguments"]
        changed = [name for name in old | new if old.get(name) != new.get(name) and name != "name"]
        options = [f"its {n} was {repr(old[n]) if n in old else 'not given':.80}" for n in changed]
    differences = [name for name in part.differences(stored) if name not in part.additions]
    if Staleness().is_stale_file(folder, file):  # Its other parameters change with its inputs.
        differences = options or [name for name in differences if name in part.given]
    return ("; ".join(options) or f"it differs in {', '.join(differences)}") if differences else ""


def _as_arrow(rows: pd.DataFrame, schema: pa.Schema) -> pa.Table:
    filled = rows.assign(**dict.fromkeys(name for name in schema.names if name not in rows))
    return pa.Table.from_pandas(filled, schema, preserve_index=False, nthreads=1)


def _in_memory(parts: Mapping[str, Part], compute: Callable[[Output], None]) -> Result:
    tables = {name: [part.table.schema.empty_table()] for name, part in parts.items()}

    def keep(name: str, rows: pd.DataFrame) -> None:
        tables[name].append(_as_arrow(rows, parts[name].table.schema))

    compute(Output(parts, keep))
    return Result(True, lambda table: pa.concat_tables(tables[table.name]))


def _write(
    folder: ExperimentFolder,
    parts: Sequence[Part],
    compute: Callable[[Output], None],
    deleting: Collection[Location],
) -> None:
    version, coverage = "", None
    if any(part.uses_activations for part in parts):  # Both read every commit.
        version, coverage = _data_version(folder), folder.coverage()
    n_run_additions = folder.manifest.n_run_additions
    files = [final_file(folder, part.table.name, part.file_stem) for part in parts]
    with replacing(folder, files, deleting) as targets, ExitStack() as stack:
        places = {part.table.name: target for part, target in zip(parts, targets, strict=True)}
        writers: dict[str, Any] = {}

        def start(name: str, schema: pa.Schema) -> None:
            draft = stack.enter_context(atomic_write(places[name]))
            writers[name] = stack.enter_context(table_writer(draft, schema))

        def append(name: str, rows: pd.DataFrame) -> None:
            if name not in writers:
                start(name, schema_of(rows))
            if len(rows):
                writers[name].write_table(_as_arrow(rows, writers[name].schema))

        for part in (part for part in parts if part.table.columns):
            start(part.table.name, part.table.schema)
        compute(output := Output(places, append))
        for part in parts:
            name = part.table.name
            record = Provenance(
                version if part.uses_activations else "",
                {name: value for name, value in part.recorded.items() if value is not None},
                output.notes[name],
                _inputs(folder, part, parts),
                folder.log.call,
            )
            if part.table.grows and part.uses_activations and n_run_additions:
                added = {RUN_ADDITIONS: n_run_additions}
                record = replace(record, parameters=record.parameters | added)
            if coverage and coverage.note and not part.table.grows and part.uses_activations:
                record = replace(record, parameters=record.parameters | {"coverage": coverage})
            writers[name].add_key_value_metadata({PROVENANCE: json.dumps(asdict(record))})
            move_saved_table(folder, name)
