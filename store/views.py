"""The SQL views over a database's files."""

import glob
from collections.abc import Sequence

from fcdb.store.folder import ExperimentFolder
from fcdb.store.tables import OK, TOKEN_LISTS

_MANIFEST_COLUMNS = """{
    model: 'VARCHAR', lens: 'VARCHAR', created: 'VARCHAR', format_version: 'INTEGER',
    settings: 'STRUCT(revision VARCHAR, dtype VARCHAR, bos BOOLEAN, template VARCHAR,
                      "join" VARCHAR, control BOOLEAN, seed BIGINT,
                      kind VARCHAR, attention VARCHAR)',
    shape: 'STRUCT(n_layers INTEGER, n_units INTEGER, n_heads INTEGER, n_vocab INTEGER)'
}"""


def define_views(
    computed: dict[ExperimentFolder, list[str]], *, open_ended: bool = False
) -> dict[str, str]:
    """Each view's SELECT, over committed data only.

    `computed` gives the experiments to cover, each with its result tables. If `open_ended`, the
    views cover experiments that are added later too.
    """
    folders = list(computed)

    def patterns(tail: str, among: Sequence[ExperimentFolder] = folders) -> str:
        names = ["*"] if open_ended else [folder.name for folder in among]
        paths = (f"{glob.escape(str(folders[0].root))}/{name}/{tail}" for name in names)
        return "[" + ", ".join("'" + path.replace("'", "''") + "'" for path in paths) + "]"

    def parquet(tail: str, among: Sequence[ExperimentFolder] = folders) -> str:
        # An experiment is named by its folder, so that the folder can be renamed or copied.
        return f"""(
            SELECT parse_path(_file)[-4] AS experiment, * EXCLUDE (_file)
            FROM read_parquet({patterns(tail, among)},
                              filename = '_file', union_by_name = true, hive_partitioning = false)
        )"""

    commits = f"""(
        SELECT parse_path(file)[-3] AS experiment,
               try_cast(parse_filename(file, true) AS BIGINT) AS partition
        FROM glob({patterns("commits/[0-9]*.json")})
    )"""
    queries = f"""
        {parquet("plan/[0-9]*/queries.parquet")} AS planned
        LEFT JOIN (SELECT *, true AS _stored FROM {commits}) USING (experiment, partition)"""
    runs = (
        f"{parquet('plan/[0-9]*/runs.parquet')} SEMI JOIN {commits} USING (experiment, partition)"
    )
    unnested = ", ".join(f"unnest({lists}) AS {column}" for lists, column in TOKEN_LISTS.items())
    views = {
        "experiments": f"""
            SELECT experiment, model, settings.revision, settings.dtype, shape.n_layers, n_queries,
                   if(n_stored + n_skipped = n_queries, 'complete', 'partial') AS status,
                   n_stored, n_skipped, shape.n_units, shape.n_heads, shape.n_vocab,
                   settings.bos, settings.template, settings."join" AS joiner, settings.control,
                   settings.seed, settings.kind, settings.attention,
                   lens, created, format_version
            FROM (
                SELECT parse_path(filename)[-2] AS experiment, *
                FROM read_json({patterns("manifest.json")}, columns = {_MANIFEST_COLUMNS},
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
        "runs": f"SELECT * EXCLUDE ({', '.join(TOKEN_LISTS)}) FROM {runs}",
        "tokens": f"""
            SELECT experiment, query_id, run, unnest(range(n_tokens)) AS position, {unnested}
            FROM {runs}""",
    }
    for table in sorted(set().union(*computed.values()) - set(views)):
        among = [folder for folder in folders if table in computed[folder]]
        views[table] = f"SELECT * FROM {parquet(f'results/{table}/[!.]*.parquet', among)}"
    return views
