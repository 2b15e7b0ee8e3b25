"""Describing what a database holds, and running SQL over it."""

from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Annotated, Any

from fcdb.errors import FcdbError, UsageError, in_shell
from fcdb.model.options import ALIASES
from fcdb.operation import Doc, Flag, command, operation
from fcdb.parameters import Readout, RowFormat, TextFormat
from fcdb.printing import print_json, print_records, print_relation, print_text
from fcdb.terminal import human_size, printable

if TYPE_CHECKING:
    from fcdb.handles import DatabaseHandle, ExperimentHandle
    from fcdb.store.results import Provenance

_LISTED = "experiment, model, dtype, n_layers, n_queries, n_stored, status"


@operation()
def info(exp: "ExperimentHandle") -> dict[str, Any]:
    """Describe an experiment: its model, settings, size and results.

    Returns
    -------
    Its row of `experiments`, with its `path` and its size in `bytes`. `results` gives each table's
    state: "current", "stale" if something that it was computed from has changed, or "partial" if it
    lacks queries that it should have. `coverage` gives (queries covered, queries stored) for the
    tables that can cover only some. An int8 experiment also has `int8_errors`, where
    `[site][layer]` gives the `median` and the `largest` error, as a share of the centred vector.
    """
    from fcdb.store.files import folder_bytes
    from fcdb.store.results import result_tables
    from fcdb.store.staleness import Staleness, result_state

    relation, folder, staleness = exp.sql("SELECT * FROM experiments"), exp.folder, Staleness()
    states = {table: result_state(folder, table, staleness) for table in result_tables(folder)}
    coverage = {}
    for table in states:
        with suppress(FcdbError):  # Its state already says that it cannot be used.
            if counts := staleness.coverage(folder, table):
                coverage[table] = counts.n_covered, counts.n_stored
    facts = dict(zip(relation.columns, relation.fetchall()[0], strict=True))
    if folder.manifest.calibration:
        facts["int8_errors"] = folder.int8_errors()
    return facts | {
        "path": str(exp.path),
        "bytes": folder_bytes(exp.path),
        "results": states,
        "coverage": coverage,
    }


@command(info, "info", ["experiment"])
def _info(
    db: "DatabaseHandle",
    call: Callable[..., Any],
    experiment: Annotated[str | None, Doc("The experiment to show. The default is all.")] = None,
    output: TextFormat = "table",
) -> None:
    described = [call(exp) for exp in db.select([experiment] if experiment else None)]
    if output == "json":
        return print_json(described[0] if experiment else described)
    pages = []
    for facts in described:
        results, facts["size"] = facts.pop("results"), human_size(facts.pop("bytes"))
        labels = {table: table for table in results}
        for table, (covered, stored) in facts.pop("coverage").items():
            if covered < stored:
                labels[table] += f" ({covered:,} of {stored:,} queries)"
        for state in ("current", "partial", "stale"):
            listed = ", ".join(labels[table] for table in results if results[table] == state)
            facts[f"{state} results"] = listed or "none"
        for site, layers in facts.pop("int8_errors", {}).items():
            facts[f"{site} error"] = _describe_errors(list(layers.values()))
        shown = {name: value for name, value in facts.items() if value is not None}
        pages.append("\n".join(f"{name:<15} {printable(str(v))}" for name, v in shown.items()))
    print_text("\n\n".join(pages))


def _describe_errors(layers: list[dict[str, float]]) -> str:
    medians, largest = [layer["median"] for layer in layers], max(e["largest"] for e in layers)
    return f"median {min(medians):.2%} to {max(medians):.2%} by layer, largest {largest:.2%}"


@operation()
def provenance(exp: "ExperimentHandle") -> "dict[str, Provenance]":
    """Return how each table that `analyze` filled was made.

    Returns
    -------
    A record for each table, by name. It has the `parameters` of the method, the versions of its
    `inputs`, and `notes` on what did not apply.
    """
    from fcdb.store.results import read_provenance, result_tables

    folder = exp.folder
    records = {table: read_provenance(folder, table) for table in result_tables(folder)}
    return {table: record for table, record in records.items() if record}


@operation(command="show", arguments=["experiment", "query_id"])
def show(exp: "ExperimentHandle", query_id: str | int, readout: Readout = None) -> str:
    """Show one query as text: its tokens, and the logit lens's top tokens at each layer.

    Parameters
    ----------
    query_id
        The query's id.
    """
    from fcdb.display import show_query

    readout = readout or exp._view().default_readout()
    lens = None if exp.manifest.is_encoder else exp.load_lens()
    return "\n".join(show_query(exp._query(query_id), lens, readout, exp.study()))


@operation()
def save(exp: "ExperimentHandle", name: str, data: Any, *, replace: bool = False) -> None:
    """Store your own result as a table, so that SQL, `where` and `probe` can use it.

    Parameters
    ----------
    name
        The table's name, in lower-case letters, digits and underscores.
    data
        A DataFrame, a DataArray or a Dataset. The dimension `query` becomes the column `query_id`.
    replace
        Overwrite a table that you saved under this name before.

    Notes
    -----
    If the experiment grows, SQL warns that the table lacks the new queries until you save it again.
    To drop a table, delete its folder under the experiment's `results/`.

    The names of fcdb's core tables and of the study's tables are refused. A name such as `features`
    is accepted until you run the command that fills that table, here `encode`. Your table is then
    renamed `user_features`, with a warning. If only another experiment has fcdb's `features`, yours
    is `user_features` in `db.sql` and keeps its name in `exp.sql`.
    """
    from fcdb.store.user_tables import save_table

    save_table(exp.folder, name, data, replace)


@command(None, "sql", ["statement"])
def _sql(
    db: "DatabaseHandle",
    statement: str | None = None,
    saved: Annotated[str | None, Flag(metavar="NAME")] = None,
    listing: Annotated[bool, Flag("--list")] = False,
    output: RowFormat = "table",
    verbatim: bool = False,
) -> None:
    """Run SQL over the tables of every experiment.

    Parameters
    ----------
    statement
        DuckDB SQL. SHOW TABLES lists the tables.
    saved
        The name of a ready-made statement to run, in place of your own.
    listing
        List the ready-made statements.
    verbatim
        In CSV, put no apostrophe before text that a spreadsheet would run as a formula.
    """
    from fcdb.store.catalog import session
    from fcdb.studies.built_in import saved_statement, saved_statements

    if [statement is not None, saved is not None, listing].count(True) != 1:
        raise UsageError("Give one of a statement, --saved NAME and --list.")
    if listing:
        records = [{"name": s.name, "description": s.description} for s in saved_statements()]
        return print_json(records) if output == "json" else print_records(records)
    text = (statement or "") if saved is None else saved_statement(saved).sql
    with session(db.path, None).explaining():
        if (relation := db.sql(text)) is not None:
            print_relation(relation, output, verbatim=verbatim)


@command(None, "ls")
def _ls(db: "DatabaseHandle", output: TextFormat = "table") -> None:
    """List the experiments."""
    if db.experiments:
        print_relation(db.sql(f"SELECT {_LISTED} FROM experiments"), output)
    elif output == "json":
        print_json([])
    else:
        print_text(f"There are no experiments in {db.path}. `fcdb ingest` makes one.")


@command(None, "models")
def _models(output: TextFormat = "table") -> None:
    """List the model aliases. Any other causal language model works by its id."""
    records = [alias._asdict() for alias in ALIASES.values()]
    print_json(records) if output == "json" else print_records(records)


@command(None, "shell")
def _shell(db: "DatabaseHandle") -> None:
    """Open IPython with the database as `db`."""
    from IPython import start_ipython

    print_text(repr(db))
    in_shell.set(False)  # From here on, options are keywords.
    start_ipython(["--no-banner"], user_ns={"db": db, "fcdb": import_module("fcdb")})
