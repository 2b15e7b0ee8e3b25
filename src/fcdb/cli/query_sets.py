"""`fcdb queries`: checking and exporting query sets."""

import sys
from collections import Counter
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fcdb.cli.ingest_options import with_ingest_options
from fcdb.cli.options import Db
from fcdb.cli.output import print_text
from fcdb.errors import UsageError
from fcdb.ingest.options import options_for

if TYPE_CHECKING:
    from fcdb.queries import LabelledQuery

app = typer.Typer(help="Check a query set, or export a built-in one.", no_args_is_help=True)
_PROMPTING = ("bos", "template", "system", "prefix", "template_args", "join", "special_tokens")


@app.command()
@with_ingest_options(only=["map", *_PROMPTING, "revision", "trust_remote_code"])
def check(
    file: Annotated[Path | None, typer.Argument(help="Default: builtin:constraints.")] = None,
    model: Annotated[
        str | None, typer.Option(help="Also show how this model tokenises it.")
    ] = None,
    *,
    options: dict[str, Any],
    db: Db = None,
) -> None:
    """Show how a file is read, and what in it gives the label away. No weights are loaded."""
    from fcdb.queries import LabelledSet, load_queries
    from fcdb.queries.leaks import describe_leaks
    from fcdb.queries.schema import repeated_ids

    mapping = options.pop("map")
    query_set = load_queries(file, mapping)
    lines = [("Columns", query_set.mapping)]
    if isinstance(query_set, LabelledSet):
        queries = query_set.queries
        lines.append(("Queries", f"{len(queries):,} {query_set.kind}"))
        lines += [(q.id, f"{q.prompt[:300]!r} -> {_ending(q)}") for q in queries[:3]]
        lines += describe_leaks(queries).items()
    else:
        records = iter(query_set.queries)
        first = list(islice(records, 3))
        ids = Counter(record.id for record in chain(first, records))
        if len(ids) < ids.total():
            raise repeated_ids([query_id for query_id, count in ids.items() if count > 1])
        lines.append(("Queries", f"{len(ids):,} {query_set.kind}"))
        lines += [(record.id, repr(record.columns["text"][:300])) for record in first]
        query_set = load_queries(file, mapping)  # A stream is read only once.
    if model is not None:
        from fcdb.studies.preview import describe_tokens

        lines += describe_tokens(model, query_set, options_for(options, query_set.template))
    print_text("\n".join(f"{label:<13} {text}" for label, text in lines))


def _ending(query: "LabelledQuery") -> str:
    if query.choices:
        marks = (" (right)" * (n in query.right_choices) for n in range(len(query.choices)))
        return " / ".join(
            repr(text) + mark for text, mark in zip(query.choices, marks, strict=True)
        )
    return " / ".join(map(repr, query.answers)) if query.kind == "pairs" else str(query.label)


@app.command()
def export(
    file: Annotated[
        Path | None, typer.Argument(help="A new .csv or .jsonl. Default: stdout.")
    ] = None,
    queries: Annotated[
        str, typer.Option(metavar="SET", help="builtin:constraints or builtin:facts.")
    ] = "builtin:constraints",
    db: Db = None,
) -> None:
    """Write a built-in set, as a starting point for your own."""
    from fcdb.queries.export import export_pairs
    from fcdb.queries.readers import BUILTIN, builtin_queries

    rows = builtin_queries(queries.removeprefix(BUILTIN))
    if file is None:
        export_pairs(rows, sys.stdout, as_jsonl=False)
    elif file.exists() or file.suffix.lower() not in (".csv", ".jsonl"):
        raise UsageError(f"{file} exists, or is not a .csv or .jsonl file. Give another name.")
    else:
        with file.open("x", encoding="utf-8", newline="") as opened:
            export_pairs(rows, opened, as_jsonl=file.suffix.lower() == ".jsonl")
