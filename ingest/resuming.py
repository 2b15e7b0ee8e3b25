"""Checking that an ingest continues an experiment: the same settings, queries and tokens."""

from collections import defaultdict
from dataclasses import asdict
from datetime import datetime, timedelta
from shlex import quote
from typing import Any

import pyarrow.compute as pc

from fcdb.errors import SettingsMismatchError
from fcdb.ingest.options import IngestOptions
from fcdb.ingest.plan_tables import query_cells, stored_name
from fcdb.model.prompting import Prompter
from fcdb.model.source import ModelSource
from fcdb.queries.cells import as_text, comparable, with_plain_spaces
from fcdb.store.folder import ExperimentFolder
from fcdb.store.manifest import Settings
from fcdb.store.tables import QUERIES, read_table
from fcdb.studies.forced_completion.encoding import EncodedQuery

# From the UTC day on which an experiment was created to the local day on which it was planned.
_DAY_OFFSETS = (0, -1, 1, -2)
# An experiment need not have recorded these. If it did not, its queries' tokens decide.
_OPTIONAL_SETTINGS = ("tokenizer_rules", "chat_template", "special_tokens")


def resumed_prompter(
    folder: ExperimentFolder, source: ModelSource, options: IngestOptions
) -> Prompter:
    """A prompter that prints the experiment's own date. A changed chat template is refused."""
    manifest = folder.manifest
    if not manifest.settings.template == options.template == "chat":
        return Prompter.create(source.tokenizer, source.config, options)
    created = datetime.fromisoformat(manifest.created).date()
    for offset in _DAY_OFFSETS:
        day = created + timedelta(days=offset)
        prompter = Prompter.create(source.tokenizer, source.config, options, day)
        has_same_source = manifest.settings.chat_template in (None, prompter.chat_template_digest)
        if has_same_source and prompter.frame == manifest.frame:
            return prompter
    raise SettingsMismatchError(
        f"Experiment {folder.name!r} was captured with another chat template than {source.name} "
        "has now. Use the same model and template, or choose another --name."
    )


def require_same_settings(folder: ExperimentFolder, source: ModelSource, asked: Settings) -> None:
    stored = folder.manifest.settings
    differences = [
        "other tokenizer rules (its merges, normaliser or added tokens)"
        if name == "tokenizer_rules"
        else f"{name} {old!r}, not {new!r}"
        for name, old in asdict(stored).items()
        if old != (new := getattr(asked, name))
        and not (name in _OPTIONAL_SETTINGS and None in (old, new))
    ]
    if not differences:
        return
    if folder.manifest.model != source.name and stored.revision != asked.revision:
        differences = [f"the model {folder.manifest.model}, not {source.name}"]
    on_hub = folder.manifest.model == source.name and stored.hub_commit and asked.hub_commit
    pin = (
        f" (--revision {quote(stored.revision)})"
        if on_hub and stored.revision != asked.revision
        else ""
    )
    raise SettingsMismatchError(
        f"Experiment {folder.name!r} was captured with {'; '.join(differences)}. "
        f"Use the same model and settings{pin}, or choose another --name."
    )


def new_queries(folder: ExperimentFolder, encoded: list[EncodedQuery]) -> list[EncodedQuery]:
    """The queries to add. The set may be the stored one, a part of it or a longer version of it."""
    stored = dict(folder.queries(["query_id", "query_hash"]).itertuples(index=False))
    # A digest leaves out the contrast run, and early ones depend on the types of the columns.
    unproven = [
        q
        for q in encoded
        if q.query.id in stored and (stored[q.query.id] != q.digest or q.query.contrast_prompt)
    ]
    if unproven:
        _require_as_stored(folder, unproven)
    new = [q for q in encoded if q.query.id not in stored]
    if new and (absent := sorted(stored.keys() - {q.query.id for q in encoded})):
        raise SettingsMismatchError(
            f"Experiment {folder.name!r} holds another query set: this one lacks {absent[0]!r}. "
            "To add queries, give the stored ones too; otherwise choose another --name."
        )
    return new


def _require_as_stored(folder: ExperimentFolder, encoded: list[EncodedQuery]) -> None:
    wanted = pc.field("query_id").isin([q.query.id for q in encoded])
    rows: dict[str, dict[str, Any]] = {}
    tokens: dict[str, dict[str, list[int]]] = defaultdict(dict)
    for part in folder.plan_parts():
        for row in read_table(part / "queries.parquet", filters=wanted).to_pylist():
            rows[row["query_id"]] = row
        columns = ["query_id", "run", "token_ids"]
        for run in read_table(part / "runs.parquet", columns=columns, filters=wanted).to_pylist():
            if run["run"] != "control":
                tokens[run["query_id"]][run["run"]] = run["token_ids"]
    changed = {q.query.id: name for q in encoded if (name := _changed_cell(q, rows[q.query.id]))}
    if changed:
        query_id, column = next(iter(changed.items()))
        raise SettingsMismatchError(
            f"Experiment {folder.name!r} holds another query under the id {query_id!r}: it differs "
            f"in {column!r} ({len(changed):,} changed in all). Restore the queries, or choose "
            "another --name."
        )
    if retokenised := [q.query.id for q in encoded if _run_tokens(q) != tokens[q.query.id]]:
        causes = "Its white space, --special-tokens or the tokenizer has changed."
        if folder.manifest.settings.tokenizer_rules is None:
            causes = (
                "An earlier fcdb made it, which trimmed white space, kept no-break spaces, put an "
                "answer straight after a chat template's generation prompt, and read special "
                "tokens as --special-tokens text does. Or else the tokenizer or its chat template "
                "has changed."
            )
        raise SettingsMismatchError(
            f"Experiment {folder.name!r} holds other tokens for {retokenised[0]!r} than that query "
            f"gives now ({len(retokenised):,} in all). {causes} It can still be read. To capture "
            "today's tokens, choose another --name."
        )


def _changed_cell(encoded: EncodedQuery, row: dict[str, Any]) -> str | None:
    """The first column whose stored value differs by more than white space or a number's type."""
    for name, cell in query_cells(encoded.query).items():
        if _trimmed(cell) != _trimmed(row[name]):
            return name
    extras = ((stored_name(name), cell) for name, cell in encoded.query.extras.items())
    stored = ((name, cell) for name, cell in row.items() if name not in QUERIES.names)
    # A stored name gains underscores where it would equal another but for letter case.
    given, kept = (
        {(name.rstrip("_"), as_text(comparable(cell))) for name, cell in cells if cell is not None}
        for cells in (extras, stored)
    )
    return min(given ^ kept)[0] if given != kept else None


def _trimmed(cell: Any) -> Any:
    if isinstance(cell, list | tuple):
        return [_trimmed(word) for word in cell]
    return with_plain_spaces(cell).strip() if isinstance(cell, str) else cell


def _run_tokens(encoded: EncodedQuery) -> dict[str, list[int]]:
    return {
        run: [*branching.stem[:, 0].tolist(), *tail[:, 0].tolist()]
        for branching in encoded.branchings
        for run, tail in branching.tails.items()
        if run != "control"
    }
