"""Capturing a model's activations on given texts."""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from fcdb.errors import NotStoredError, UsageError
from fcdb.ingest.options import IngestOptions, options_for
from fcdb.operation import PYTHON_ONLY, Doc, Flag, command, operation
from fcdb.parameters import ColumnMap, Tokenizer
from fcdb.printing import print_text
from fcdb.terminal import Reporter

if TYPE_CHECKING:
    from fcdb.handles import DatabaseHandle
    from fcdb.ingest.plan import Plan
    from fcdb.model.source import ModelSource
    from fcdb.queries import QuerySet

Model = Annotated[
    Any, Doc("An alias, a Hugging Face id or a folder. In Python, also a loaded model.")
]
Queries = Annotated[
    Any,
    Flag(kind=Path),
    Doc(
        "A CSV, TSV, JSON, JSONL, Parquet, xlsx, txt, CoNLL or CoNLL-U file, a folder or glob of "
        "JSONL or Parquet files, builtin:facts or builtin:surprise. In Python, also a DataFrame, "
        "an Arrow table, a Hugging Face Dataset, or a list of strings, dicts or chats. Rows may "
        "have `input_ids` in place of a text. The default is builtin:constraints."
    ),
]
OwnStudy = Annotated[
    Any,
    PYTHON_ONLY,
    Doc(
        "A subclass of `fcdb.Study` that turns each row into runs. Without one, the columns decide "
        "between plain texts, chats, multiple choice, pairs and statements."
    ),
]
Append = Annotated[
    bool,
    Doc(
        "Take the queries as new rows, to follow the experiment's own. Options that are not given "
        "are the experiment's."
    ),
]
DryRun = Annotated[bool, Doc("Print the plan. Load no weights and write nothing.")]


@operation(options=IngestOptions)
def plan(
    db: "DatabaseHandle",
    model: Model,
    queries: Queries = None,
    *,
    tokenizer: Tokenizer = None,
    map: ColumnMap = None,
    study: OwnStudy = None,
    append: Append = False,
    **options: Any,
) -> "Plan":
    """Work out what `ingest` would do with the same arguments, without loading any weights.

    Returns
    -------
    The plan. Print it to see the queries, the arrays to store, and the memory and disk needed.
    """
    from fcdb.queries import load_queries
    from fcdb.studies.built_in import BUILT_IN

    query_set = load_queries(queries, map) if study is None else _records(queries, map, study)
    checked = options_for(options, query_set.template)
    encoder = (study or BUILT_IN[query_set.kind])()
    # This imports torch, so it comes after the check of the queries, which then fails quickly.
    from fcdb.ingest.pipeline import find_model, prepare

    if append:
        source, checked = _for_append(db, model, tokenizer, checked, options)
    else:
        source = find_model(model, tokenizer, checked)
    return prepare(db.path, source, encoder, query_set, checked, append)


def _for_append(
    db: "DatabaseHandle", model: Any, tokenizer: Any, options: IngestOptions, given: dict[str, Any]
) -> "tuple[ModelSource, IngestOptions]":
    """Return the model, and `options` with the name and settings of the experiment to append to.

    `given` has the call's own keywords, which are kept.
    """
    from fcdb.ingest.appending import only_experiment_of, stored_commit, with_stored_options
    from fcdb.ingest.pipeline import find_model
    from fcdb.store.folder import ExperimentFolder

    source = None
    if options.name is None:
        source = find_model(model, tokenizer, options)
        options = replace(options, name=only_experiment_of(db.path, source))
    if options.name is not None and (folder := ExperimentFolder(db.path, options.name)).exists():
        folder.require_model()
        options = with_stored_options(options, given, folder.manifest)
        if options.revision is None and (commit := stored_commit(folder.manifest, model)):
            source, options = None, replace(options, revision=commit)
    return source or find_model(model, tokenizer, options), options


def _records(queries: Any, map: Any, study: Any) -> "QuerySet":
    from fcdb.queries import load_records
    from fcdb.studies.built_in import BUILT_IN
    from fcdb.studies.study import Study

    if not (isinstance(study, type) and issubclass(study, Study) and "name" in vars(study)):
        raise UsageError("study must be a subclass of fcdb.Study that has a `name` of its own.")
    if study.name in BUILT_IN or queries is None:
        taken = ", ".join(BUILT_IN)
        raise UsageError(f"Give the study its rows as `queries`, and a name other than {taken}.")
    return load_records(queries, map)


@operation(options=IngestOptions)
def ingest(
    db: "DatabaseHandle",
    model: Model,
    queries: Queries = None,
    *,
    tokenizer: Tokenizer = None,
    map: ColumnMap = None,
    study: OwnStudy = None,
    append: Append = False,
    quiet: bool = False,
    **options: Any,
) -> Any:
    """Capture a model's activations on some queries, or resume doing so.

    The same call again stores only what is missing. So it finishes an interrupted ingest, and adds
    any rows that have been appended to the queries. With `append`, give only the new rows.

    Returns
    -------
    The experiment.

    Notes
    -----
    The plan is printed first, and the call is refused if the disk or the memory is too small. A
    loaded model is handed back unchanged. The options that say what is stored and how texts are
    tokenised are fixed when the experiment is created, so other choices need another `name`. Only
    layers and sites can be added later, with `extend`.

    With `append`, a missing experiment is created. Without a `name`, the experiment is the
    database's only one of this model. `map` and `study` describe the rows, so give them each time.
    A row whose id is stored is skipped if it is unchanged, and refused otherwise. Rows without ids
    are numbered after the stored ones. If they are exactly the rows that one earlier call added, in
    the same order, the call counts as a repeat: it finishes that call, adds nothing, and says so.
    To store the same rows twice, give them ids. An append also finishes any interrupted ingest.

    The manual's pages "What is stored", "From text to tokens", "Models" and "How an ingest works"
    have the rules in full.

    Examples
    --------
    >>> exp = db.ingest("gpt2", ["One text.", "Another."], layers=[6, 9])  # doctest: +SKIP
    """
    planned = plan(
        db, model, queries, tokenizer=tokenizer, map=map, study=study, append=append, **options
    )
    from fcdb.ingest.pipeline import execute

    execute(planned, Reporter(quiet))
    return db[planned.folder.name]


def _print_plan(db: "DatabaseHandle", call: "partial[Any]") -> None:
    planned = plan(db, **call.keywords)
    print_text(str(planned))
    planned.require_room()


@command(ingest, "ingest")
def _ingest(db: "DatabaseHandle", call: "partial[Any]", dry_run: DryRun = False) -> None:
    if dry_run:
        return _print_plan(db, call)
    folder = call(db).folder
    n_stored = folder.coverage().n_stored
    print_text(f"{folder.name}: {n_stored:,} of {folder.n_queries():,} queries stored")


@command(ingest, "run")
def _run(db: "DatabaseHandle", call: "partial[Any]", dry_run: DryRun = False) -> None:
    """Ingest, analyze, write the report and print the main results."""
    if dry_run:
        return _print_plan(db, call)
    exp, quiet = call(db), call.keywords.get("quiet", False)
    headline = repr(exp)
    if exp.study().jobs(exp):
        try:
            exp.analyze(quiet=quiet)
            headline = exp.headline()
        except NotStoredError as lack:
            headline += f"\n\n{lack}"
    print_text(f"{headline}\n\nThe report is {db.report(exp.name, quiet=quiet)}")


_NOT_CHECKED = (
    *("queries", "name", "limit", "sites", "layers", "tokens", "attention", "store_dtype"),
    *("max_tokens", "control", "seed", "dtype", "device", "device_map", "scheduler", "append"),
    *("partition_tokens", "predictions", "edits", "quiet"),
)


@command(plan, "queries check", ["file"], without=_NOT_CHECKED)
def _check(
    call: "partial[Any]",
    file: Annotated[Path | None, Flag(kind=Path)] = None,
    model: str | None = None,
) -> None:
    """Show how a file is read, and whether words alone predict its labels. No weights are loaded.

    Parameters
    ----------
    file
        The file of queries to check. The default is builtin:constraints.
    model
        A model whose tokenisation of the queries is shown too.
    """
    from fcdb.queries import load_queries
    from fcdb.queries.leaks import describe_set

    options = dict(call.keywords)
    read = partial(load_queries, file, options.pop("map", None))
    lines = describe_set(read())
    if model is not None:
        from fcdb.display import describe_tokens

        query_set = read()  # A stream can be read only once.
        lines += describe_tokens(model, query_set, options_for(options, query_set.template))
    print_text("\n".join(f"{label:<13} {text}" for label, text in lines))


@command(None, "queries export", ["file"])
def _export(
    file: Annotated[Path | None, Flag(kind=Path)] = None,
    queries: Annotated[str, Flag(metavar="SET")] = "builtin:constraints",
) -> None:
    """Write a built-in query set, as a starting point for your own.

    Parameters
    ----------
    file
        A new .csv or .jsonl file. The default is standard output.
    queries
        The set to write: builtin:constraints, builtin:facts or builtin:surprise.
    """
    from fcdb.queries.readers import BUILTIN, builtin_queries, export_pairs

    rows = builtin_queries(queries.removeprefix(BUILTIN))
    if file is None:
        export_pairs(rows, sys.stdout, as_jsonl=False)
    elif file.exists() or file.suffix.lower() not in (".csv", ".jsonl"):
        raise UsageError(f"{file} exists, or is not a .csv or .jsonl file. Give another name.")
    else:
        with file.open("x", encoding="utf-8", newline="") as opened:
            export_pairs(rows, opened, as_jsonl=file.suffix.lower() == ".jsonl")
