"""The SQL views over a database's files.

They use CASE, because older clients cannot read an `if()` that DuckDB 2 has stored in a catalog.
"""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain

import duckdb
import pyarrow as pa

from fcdb.errors import FcdbError, UnreadableError
from fcdb.store.column_types import Change, reconcile, unused_name
from fcdb.store.files import broken_links, cached_by_file, local_folder, reading
from fcdb.store.folder import ANNOTATIONS, ExperimentFolder, experiment_folders, is_experiment
from fcdb.store.locations import Location, read_ahead
from fcdb.store.parquet import (
    CHARACTER_OFFSETS,
    GRADES,
    OK,
    RESPONSE_PREFIX,
    RESPONSES,
    TOKEN_LISTS,
    TOKEN_PREFIX,
    Footer,
    read_every_row,
    read_footer,
)
from fcdb.store.results import (
    BATCH_NAME,
    PART_NAME,
    STAGED,
    USER_PREFIX,
    files_by_table,
    final_file,
    result_files,
    saved_metadata,
    stem_of,
    user_names,
)
from fcdb.store.tables import TABLES

RESPONSES_VIEW = "responses"
LABELLED_VIEWS = ("queries", "runs", "tokens", RESPONSES_VIEW)
LABEL_HISTORY = "label_history"
_PLAN_TABLES = ("queries", "runs", "partitions")
# The views that read each kind of file of the plan and the annotations.
_VIEWS_OF = {
    "queries": {"experiments", "queries"},
    "runs": {"runs", "tokens", RESPONSES_VIEW},
    "partitions": set(),
    LABEL_HISTORY: {LABEL_HISTORY},
}


@dataclass
class Survey:
    """The readable experiments and result tables of a database, and the errors of the others."""

    tables: dict[ExperimentFolder, dict[str, list[Location]]] = field(default_factory=dict)
    """Each readable experiment, with the files of its readable result tables, by view."""
    plan_files: dict[str, list[Location]] = field(default_factory=dict)
    """The files of every experiment's plan and annotations, by the keys of `_VIEWS_OF`."""
    committed: dict[str, list[int]] = field(default_factory=dict)
    footers: list[Footer] = field(default_factory=list)
    """The footer of each of those files, so that two surveys differ if a file has changed."""
    faults: list[FcdbError] = field(default_factory=list)

    @property
    def table_names(self) -> set[str]:
        """The names of the result tables, and of their views where those differ."""
        tables = [table for of in self.tables.values() for table in of.items()]
        return {view for view, _ in tables} | {fs[0].parent.name for _, fs in tables if fs}


def survey(root: Location, experiment: str | None = None, in_use: Collection[str] = ()) -> Survey:
    """List the readable experiments and result tables of a database, or of one experiment.

    Errors are collected in the result's `faults`, and not raised. DuckDB ignores Parquet's
    checksums, so the files of the views named in `in_use` are verified here.
    """
    found = Survey()
    for path in [root / experiment] if experiment else experiment_folders(root):
        if is_experiment(path):
            try:
                _add_experiment(found, ExperimentFolder(root, path.name), in_use)
            except FcdbError as fault:
                found.faults.append(fault)
    for path in broken_links(root, experiment or "[!.]*"):
        message = f"The link {path} leads nowhere. Mount its disk, or delete the link."
        found.faults.append(UnreadableError(message))
    _rename_saved_views(found.tables.values())
    return found


def _add_experiment(found: Survey, folder: ExperimentFolder, in_use: Collection[str]) -> None:
    history, parts = folder.history_files(), folder.plan_parts()
    plan = {table: [folder.table_file(part, table) for part in parts] for table in _PLAN_TABLES}
    plan[LABEL_HISTORY] = history
    read_ahead(read_footer, chain(*plan.values()))
    for name, files in plan.items():
        found.footers += _checked_footers(files, whole=not _VIEWS_OF[name].isdisjoint(in_use))
    found.committed[folder.name] = folder.committed()
    for name, files in plan.items():
        found.plan_files.setdefault(name, []).extend(files)
    found.tables[folder], tables = {}, files_by_table(folder)
    read_ahead(read_footer, (final_file(folder, table) for table in tables))
    for table in tables:
        try:
            is_in_use = table in in_use or USER_PREFIX + table in in_use
            files = tables[table] or result_files(folder, table)
            found.footers += _checked_footers(files, whole=is_in_use)
            found.tables[folder][table] = files
        except FcdbError as fault:
            found.faults.append(fault)


def _rename_saved_views(experiments: Collection[dict[str, list[Location]]]) -> None:
    """Rename the view of a user's table if another experiment has a computed one of that name.

    `experiments` has each experiment's files by view name, and its dicts are changed in place.
    """
    computed = {table for of in experiments for table, files in of.items() if not are_saved(files)}
    for tables in experiments:
        for table in [t for t, files in tables.items() if t in computed and are_saved(files)]:
            name = next(name for name in user_names(table) if name not in {*tables, *computed})
            tables[name] = tables.pop(table)


def are_saved(files: list[Location]) -> bool:
    """Return whether a table's files were saved by the user, and not computed by fcdb."""
    return all(file.name == "all.parquet" and saved_metadata(file) is not None for file in files)


_read_every_row_once = cached_by_file(2**16)(read_every_row)


def _checked_footers(files: list[Location], whole: bool) -> list[Footer]:
    """Return the files' footers, or raise if one is damaged. `whole` checks every row too."""
    footers = []
    for file in files:
        with reading(file):
            footers.append(read_footer(file))
            if whole:
                _read_every_row_once(file)
    return footers


NO_DOWNLOADS: dict[str, str | bool | int | float | list[str]] = {
    "autoinstall_known_extensions": False
}
_MANIFEST_COLUMNS = """{
    model: 'VARCHAR', lens: 'VARCHAR', created: 'VARCHAR', format_version: 'INTEGER',
    settings: 'STRUCT(revision VARCHAR, dtype VARCHAR, bos BOOLEAN, template VARCHAR,
                      "join" VARCHAR, control BOOLEAN, seed BIGINT,
                      kind VARCHAR, attention VARCHAR, sites VARCHAR[], tokens VARCHAR[],
                      layers MAP(VARCHAR, INTEGER[]), store_dtype VARCHAR, max_tokens BIGINT,
                      system VARCHAR, prefix VARCHAR, template_args JSON)',
    query_set: 'VARCHAR',
    shape: 'STRUCT(n_layers INTEGER, n_units INTEGER, n_heads INTEGER, n_vocab INTEGER)'
}"""
_DIGIT = "[0-9]"
_EXPERIMENT = "[0-9A-Za-z_]*"


def create_views(connection: duckdb.DuckDBPyConnection, selects: dict[str, str]) -> None:
    for name, select in selects.items():
        connection.execute(f'CREATE OR REPLACE VIEW "{name}" AS {select}')


def sql_text(text: str) -> str:
    """Quote text as a SQL string literal."""
    return "'" + text.replace("'", "''") + "'"


def sql_name(name: str) -> str:
    """Quote a name as a SQL identifier."""
    return '"' + name.replace('"', '""') + '"'


@dataclass
class Views:
    """A builder of the SELECT statement of each SQL view, over the committed files in `found`."""

    found: Survey
    root: Location
    root_sql: str
    """A SQL expression for the database's folder, with a slash at its end."""
    open_ended: bool = False
    """Whether to use glob patterns where that is safe, so that later commits are seen too."""
    guard: str = "true"
    """A SQL condition that is checked whenever a file is read."""
    split_columns: dict[str, list[str]] = field(default_factory=dict, init=False)
    """For each column that was split by type, the names of the resulting columns."""

    def selects(self) -> dict[str, str]:
        commits = self._commits()
        queries = f"""
            {self._plan("queries")} AS planned
            LEFT JOIN (SELECT *, true AS _stored FROM {commits}) USING (experiment, partition)"""
        runs = f"{self._plan('runs')} SEMI JOIN {commits} USING (experiment, partition)"
        names = self._run_columns()
        labels = (name for name in names if name.startswith(TOKEN_PREFIX))
        lists = TOKEN_LISTS | {name: name.removeprefix(TOKEN_PREFIX) for name in labels}
        of_responses = [name for name in names if name.startswith(RESPONSE_PREFIX)]
        hidden = ", ".join(map(sql_name, [*lists, *of_responses]))
        cells = [f"unnest({sql_name(stored)}) AS {sql_name(n)}" for stored, n in lists.items()]
        cells += (f"NULL::INTEGER AS {n}" for n in CHARACTER_OFFSETS if n not in lists.values())
        manifests = [folder.path / "manifest.json" for folder in self.found.tables]
        views = {
            "experiments": f"""
                SELECT experiment, model, settings.revision, settings.dtype, shape.n_layers,
                       n_queries,
                       CASE WHEN n_stored + n_skipped = n_queries THEN 'complete'
                            ELSE 'partial' END AS status,
                       n_stored, n_skipped, shape.n_units, shape.n_heads, shape.n_vocab,
                       settings.bos, settings.template, settings."join" AS joiner, settings.control,
                       settings.seed, settings.kind, settings.attention,
                       lens, created, format_version,
                       coalesce(settings.sites, ['resid']) AS sites, settings.layers,
                       coalesce(settings.tokens, ['all']) AS tokens,
                       coalesce(settings.store_dtype, 'float32') AS store_dtype,
                       settings.max_tokens, settings.system, settings.prefix, query_set,
                       settings.template_args::VARCHAR AS template_args
                FROM (
                    SELECT parse_path(filename)[-2] AS experiment, *
                    FROM read_json({self._paths(manifests, "manifest.json")},
                                   columns = {_MANIFEST_COLUMNS},
                                   filename = true, hive_partitioning = false)
                ) JOIN (
                    SELECT experiment, count(*) AS n_queries, count(_stored) AS n_stored,
                           count(*) FILTER (status <> '{OK}') AS n_skipped
                    FROM {queries} GROUP BY experiment
                ) USING (experiment)
                ORDER BY experiment""",
            "queries": f"""
                SELECT planned.* FROM {queries} WHERE _stored OR status <> '{OK}'
                ORDER BY experiment, ordinal""",
            "runs": f"SELECT * EXCLUDE ({hidden}) FROM {runs}",
            "tokens": f"""
                SELECT experiment, query_id, run, unnest(range(n_tokens)) AS position,
                       {", ".join(cells)}
                FROM {runs}""",
        }
        for table in sorted(set().union(*self.found.tables.values()) - set(views)):
            files = [file for of in self.found.tables.values() for file in of.get(table, ())]
            stem, condition = _pattern_of(table, files)
            source = self._parquet(files, f"results/{table}/{stem}.parquet", condition)
            views[table] = f"SELECT * FROM {source}"
        if of_responses:
            # The study of pairs stores a table of this name, whose rows join these.
            stored = filter(None, [views.get(RESPONSES_VIEW)])
            views[RESPONSES_VIEW] = " UNION ALL BY NAME ".join([_responses(runs, names), *stored])
        if history := self.found.plan_files[LABEL_HISTORY]:
            source = self._parquet(history, f"{ANNOTATIONS}/none")
            views[unused_name(LABEL_HISTORY, set(views))] = f"SELECT * FROM {source}"
        return views

    def _run_columns(self) -> list[str]:
        """Return the names in SQL of all the columns of the files `runs.parquet`."""
        names: dict[bytes, str] = {}
        for changes, files in reconcile(self.found.plan_files["runs"]).groups.items():
            renamed = {change.column: change.new_name for change in changes}
            for stored in chain.from_iterable(read_footer(file).columns for file in files):
                name = renamed.get(stored) or stored
                names.setdefault(name.encode().lower(), name)  # SQL ignores ASCII's case.
        return list(names.values())

    def _commits(self) -> str:
        pattern = f"commits/{_DIGIT * 6}.json"
        numbers = self.found.committed
        if self.open_ended:
            files = [f.commit_file(n) for f in self.found.tables for n in numbers[f.name]]
            if self._matches_exactly(pattern, files):
                return f"""(
                    SELECT parse_path(file)[-3] AS experiment,
                           parse_filename(file, true)::BIGINT AS partition
                    FROM glob({self._paths(files, pattern)})
                )"""
        selects = (
            f"SELECT {sql_text(name)} AS experiment, unnest({listed}::BIGINT[]) AS partition"
            for name, listed in numbers.items()
        )
        return f"({' UNION ALL '.join(selects)})"

    def _plan(self, table: str) -> str:
        return self._parquet(self.found.plan_files[table], f"plan/{_DIGIT * 4}/{table}.parquet")

    def _parquet(self, files: list[Location], pattern: str, condition: str = "true") -> str:
        columns = reconcile(files)
        self.split_columns |= columns.split
        file = unused_name("_file", columns.names)
        footers = {path: read_footer(path) for path in files}
        # An experiment is named by its folder, so that the folder can be renamed or copied.
        selects = (
            f"""
            SELECT parse_path({file})[-4] AS experiment, * EXCLUDE ({file}) {_applying(changes)}
            FROM (SELECT * {_kept_from_filters(tuple(footers[path] for path in group), file)}
                  FROM read_parquet({self._paths(group, pattern)}, filename = '{file}',
                                    union_by_name = true, hive_partitioning = false))
            WHERE {condition.replace("FILE_NAME", f"parse_filename({file})")} AND {self.guard}"""
            for changes, group in columns.groups.items()
        )
        # Older DuckDB fixes a view's columns when it is made, so new ones must change its text.
        digest = _layout_digest(tuple(footers.values()))
        return f"(/* {digest} */ {' UNION ALL BY NAME '.join(selects)})"

    def _paths(self, files: list[Location], pattern: str) -> str:
        """Return a SQL expression for a list of these files' paths.

        `pattern` is a glob relative to an experiment's folder. If `open_ended` is set and the glob
        matches exactly these files, the list holds the glob instead of their paths.
        """
        if self.open_ended and self._matches_exactly(pattern, files):
            names = [f"{_EXPERIMENT}/{pattern}"]
        else:
            names = ["/".join(file.parts[len(self.root.parts) :]) for file in files]
        # DuckDB takes a path that has a backslash literally, and any other as a pattern.
        root = self.root_sql
        escaped = rf"""CASE WHEN contains({root}, '\') THEN {root}
                            ELSE regexp_replace({root}, '[*?[]', '[\0]', 'g') END"""
        return f"[{escaped} || name FOR name IN [{', '.join(map(sql_text, names))}]]"

    def _matches_exactly(self, pattern: str, files: list[Location]) -> bool:
        root = local_folder(self.root)
        return root is not None and set(root.glob(f"{_EXPERIMENT}/{pattern}")) == set(files)


def _responses(runs: str, columns: Collection[str]) -> str:
    """Return the statement of the view `responses`, given the source of `runs` and its columns."""
    text, *others = (f"{sql_name(RESPONSE_PREFIX + name)} AS {name}" for name in RESPONSES.names)
    present = {name.lower() for name in columns}
    grades = (name if name in present else f"NULL::BOOLEAN AS {name}" for name in GRADES.names)
    return f"""
        SELECT experiment, query_id, run, {", ".join([text, *grades, *others])}
        FROM {runs} WHERE "{RESPONSE_PREFIX}finish_reason" IS NOT NULL"""


def _pattern_of(table: str, files: list[Location]) -> tuple[str, str]:
    """Return a glob for the stems of a table's files, and a SQL condition on a file's name.

    The condition rejects stray copies that the glob would match. The caller replaces its
    placeholder `FILE_NAME`.
    """
    if table in TABLES and (column := TABLES[table].file_per):
        return "[!.]*", f"FILE_NAME = {sql_name(column)} || '.parquet'"
    stems = [stem_of(file) for file in files]
    if all(map(BATCH_NAME.fullmatch, stems)):
        # A committed batch keeps its staged name if its writer died before moving it.
        suffix = f"({STAGED})?" if any(file.name.endswith(STAGED) for file in files) else ""
        name = f"{BATCH_NAME.pattern}[.]parquet{suffix}"
        return f"{_DIGIT * 19}*", f"regexp_full_match(FILE_NAME, '{name}')"
    return "[0-9a-f]" * 16 if all(map(PART_NAME.fullmatch, stems)) else "all", "true"


def _layouts(footers: tuple[Footer, ...]) -> list[tuple[tuple[str, pa.DataType], ...]]:
    """Return each different list of columns and types that the footers have."""
    return list(dict.fromkeys(tuple(footer.columns.items()) for footer in footers))


@lru_cache(256)
def _layout_digest(footers: tuple[Footer, ...]) -> str:
    return hashlib.sha256(repr(_layouts(footers)).encode()).hexdigest()


@lru_cache(256)
def _kept_from_filters(footers: tuple[Footer, ...], file_column: str) -> str:
    """Return a REPLACE clause that stops filter pushdown on columns that DuckDB has to convert.

    DuckDB 1.3 can test such a condition against another column, and fail or give the wrong rows. It
    converts lists and structs, and columns whose type differs between files. A condition that also
    depends on the file's name is tested after the scan.
    """
    types: dict[bytes, pa.DataType] = {}
    converted = {}
    for name, kind in chain.from_iterable(_layouts(footers)):
        key = name.encode().lower()  # As in SQL, only ASCII letters have a case.
        if name and (types.setdefault(key, kind) != kind or pa.types.is_nested(kind)):
            converted[key] = sql_name(name)
    parts = [f"CASE WHEN {file_column} <> '' THEN {c} END AS {c}" for c in converted.values()]
    return f"REPLACE ({', '.join(parts)})" if parts else ""


def _applying(changes: tuple[Change, ...]) -> str:
    """Return the REPLACE and RENAME clauses for `SELECT *` that cast or rename these columns."""
    casts, renames = [], []
    for change in changes:
        column = sql_name(change.column)
        if change.is_empty:
            casts.append(f"NULL AS {column}")
        elif change.new_name is None:
            casts.append(f"{column}::DOUBLE AS {column}")
        else:
            renames.append(f"{column} AS {sql_name(change.new_name)}")
    clauses = {"REPLACE": casts, "RENAME": renames}
    return " ".join(f"{word} ({', '.join(parts)})" for word, parts in clauses.items() if parts)
