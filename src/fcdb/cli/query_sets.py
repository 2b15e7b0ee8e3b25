"""`fcdb queries`: checking and exporting query sets."""

import sys
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

from fcdb.cli.options import (
    BosOption,
    Db,
    Join,
    Map,
    SpecialTokensOption,
    Template,
    Trust,
    parse_map,
    unescape,
)
from fcdb.cli.output import print_text
from fcdb.errors import UsageError
from fcdb.ingest.options import IngestOptions

app = typer.Typer(help="Check a query set, or export the built-in one.", no_args_is_help=True)


@app.command()
def check(
    file: Annotated[Path | None, typer.Argument(help="Default: the built-in set.")] = None,
    model: Annotated[
        str | None, typer.Option(help="Also show how this model tokenises it.")
    ] = None,
    mapping: Map = None,
    bos: BosOption = IngestOptions.bos,
    template: Template = None,
    join: Join = None,
    special_tokens: SpecialTokensOption = None,
    trust_remote_code: Trust = False,
    db: Db = None,
) -> None:
    """Show how a file is read, and what in it gives the label away. No weights are loaded."""
    from fcdb.queries import LabelledSet, load_queries
    from fcdb.queries.leaks import describe_leaks

    query_set = load_queries(file, parse_map(mapping))
    lines = [("Columns", query_set.mapping)]
    if isinstance(query_set, LabelledSet):
        queries = query_set.queries
        lines.append(("Queries", f"{len(queries):,} {query_set.kind}"))
        for query in queries[:3]:
            is_pair = query.kind == "pairs"
            ending = " / ".join(map(repr, query.answers)) if is_pair else query.label
            lines.append((query.id, f"{query.prompt[:300]!r} -> {ending}"))
        lines += describe_leaks(queries).items()
    else:
        records = iter(query_set.queries)
        first = list(islice(records, 3))
        lines.append(("Queries", f"{len(first) + sum(1 for _ in records):,} texts"))
        lines += [(record.id, repr(record.columns["text"][:300])) for record in first]
        query_set = load_queries(file, parse_map(mapping))  # A stream is read only once.
    if model is not None:
        from fcdb.studies.preview import describe_tokens

        options = IngestOptions(
            bos=bos,
            template=unescape(template) or IngestOptions.template,
            join=unescape(join),
            special_tokens=special_tokens,
            trust_remote_code=trust_remote_code,
        )
        lines += describe_tokens(model, query_set, options)
    print_text("\n".join(f"{label:<13} {text}" for label, text in lines))


@app.command()
def export(
    file: Annotated[
        Path | None, typer.Argument(help="A new .csv or .jsonl. Default: stdout.")
    ] = None,
    db: Db = None,
) -> None:
    """Write the built-in set, as a starting point for your own."""
    from fcdb.queries.export import export_builtin

    if file is None:
        export_builtin(sys.stdout, as_jsonl=False)
    elif file.exists() or file.suffix.lower() not in (".csv", ".jsonl"):
        raise UsageError(f"{file} exists, or is not a .csv or .jsonl file. Give another name.")
    else:
        with file.open("x", encoding="utf-8", newline="") as opened:
            export_builtin(opened, as_jsonl=file.suffix.lower() == ".jsonl")
