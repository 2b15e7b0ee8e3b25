"""Free generation: storing what the model writes, and testing the forced pairs' probe on it."""

from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from fcdb.errors import NotApplicableError, UsageError
from fcdb.ingest.options import options_for
from fcdb.queries import LabelledQuery, LabelledSet, QuerySet, RecordSet
from fcdb.queries.responses import asking_for_an_option, with_response
from fcdb.store.folder import ExperimentFolder
from fcdb.studies.continuations import Continuations, stored_continuations
from fcdb.terminal import Reporter
from fcdb.validation import Between

if TYPE_CHECKING:
    import pandas as pd

    from fcdb.handles import DatabaseHandle
    from fcdb.model.source import ModelSource


@dataclass(frozen=True)
class Generation:
    name: str
    """The experiment that holds the responses."""
    counts: dict[str, int]
    """How many responses are `correct`, `incorrect` and `other`, or else how they ended."""
    transfer: "pd.DataFrame | None" = None
    """The rows of `cross_transfer`, or None if the result is not measurable."""
    obstacle: str = ""

    def __str__(self) -> str:
        total = sum(self.counts.values())
        shares = ", ".join(f"{n:,} {kind} ({n / total:.0%})" for kind, n in self.counts.items())
        lines = [f"{self.name}: the model's own answers are {shares}."]
        if self.transfer is None:
            return "\n".join([*lines, self.obstacle]).rstrip()
        rows = self.transfer[self.transfer["readout"] == "answer"]
        first = rows.iloc[0]
        lines += [
            f"AUROC for right against wrong, of the probe trained on {first.train_experiment}:",
            *(
                f"  layer {r.layer:>3}  {r.auroc:.3f} ({r.low:.3f} to {r.high:.3f})"
                for r in rows.itertuples()
            ),
            f"Baseline, the answer's log-probability: {first.baseline_auroc:.3f} "
            f"({first.baseline_low:.3f} to {first.baseline_high:.3f})",
        ]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return str(self)


class Request(NamedTuple):
    query_set: QuerySet
    ask_options: bool
    max_new_tokens: int
    forced: str | None
    quiet: bool


def generate(
    db: "DatabaseHandle", model: Any, tokenizer: Any, request: Request, options: dict[str, Any]
) -> Generation:
    query_set = request.query_set
    if isinstance(query_set, LabelledSet) and query_set.kind != "pairs":
        raise UsageError(
            f"Generation takes plain prompts, chats, or prompts with two answers, not "
            f"{query_set.kind}. To continue one column as plain text, give --map text=COLUMN."
        )
    if isinstance(query_set, RecordSet) and (request.ask_options or request.forced):
        raise UsageError("--ask-options and --forced need prompts with two answers.")
    if options.get("max_tokens") is not None:
        raise UsageError("max_tokens would cut the responses. Give --max-new-tokens instead.")
    from fcdb.ingest.pipeline import find_model
    from fcdb.ingest.plan import experiment_name
    from fcdb.ingest.tokenising import token_limit

    checked = options_for(options, query_set.template)
    source = find_model(model, tokenizer, checked)
    Between(1, token_limit(source) - 1)("max_new_tokens", request.max_new_tokens)
    # A set's own template may show answers in another form than --ask-options asks for.
    is_suited = query_set.template == "chat" or not request.ask_options
    template = query_set.template if is_suited else None
    template = template or ("chat" if source.tokenizer.chat_template else "raw")
    stem = "-".join(filter(None, [query_set.stem, "options" * request.ask_options, "generated"]))
    options = options | {
        "template": options_for(options, template).template,
        "name": options.get("name") or experiment_name(db.path, source, stem),
    }
    if isinstance(query_set, RecordSet):
        return _continue(db, source, query_set, request, options)
    return _answer(db, source, query_set, request, options)


def _continue(
    db: "DatabaseHandle",
    source: "ModelSource",
    query_set: RecordSet,
    request: Request,
    options: dict[str, Any],
) -> Generation:
    from fcdb.ingest.pipeline import execute, generate_tokens, prepare, require_same_length

    checked, reporter = options_for(options, None), Reporter(request.quiet)
    folder, length = ExperimentFolder(db.path, options["name"]), request.max_new_tokens
    require_same_length(folder, length)
    query_set = replace(query_set, queries=list(islice(query_set.queries, checked.limit)))
    generated = stored_continuations(folder)
    are_chats = query_set.kind == "chats"
    study = Continuations(generated, length, are_chats=are_chats)
    # Whatever would stop the ingest stops it before the slow part.
    longest_plan = prepare(db.path, source, study, query_set, checked)
    longest_plan.require_room()
    new = (record for record in query_set.queries if record.id not in generated)
    openings = {record.id: study.opening(record, longest_plan.prompter) for record in new}
    prompts = {query_id: run.token_ids for query_id, run in openings.items() if run}
    generated = generated | generate_tokens(folder, source, prompts, checked, length, reporter)
    study = Continuations(generated, length, are_chats=are_chats)
    execute(prepare(db.path, source, study, query_set, checked), reporter)
    n_long = sum(len(tokens) == length for tokens in generated.values())
    counts = {"complete": len(generated) - n_long, "at the length limit": n_long}
    return Generation(folder.name, counts)


def _answer(
    db: "DatabaseHandle",
    source: "ModelSource",
    query_set: LabelledSet,
    request: Request,
    options: dict[str, Any],
) -> Generation:
    from fcdb.studies.forced_completion.free_generation import responses

    _, ask_options, max_new_tokens, forced, quiet = request
    trainer, checked = None if forced is None else db[forced], options_for(options, None)
    queries, name = query_set.queries[: checked.limit], options["name"]
    asked = [asking_for_an_option(query) for query in queries] if ask_options else queries
    folder = ExperimentFolder(db.path, name)
    texts = responses(folder, source, asked, checked, max_new_tokens, Reporter(quiet))
    answered = [
        replace(
            with_response(query, text), extras=query.extras | {"max_new_tokens": max_new_tokens}
        )
        for query, text in zip(asked, texts, strict=True)
    ]
    labels = [query.label for query in answered]
    kinds = {"correct": True, "incorrect": False, "other": None}
    counts = {kind: labels.count(label) for kind, label in kinds.items()}

    def ingest(rows: list[LabelledQuery], **changes: Any) -> Any:
        chosen = replace(query_set, queries=rows)
        return db.ingest(source, chosen, quiet=quiet, **options | changes)

    if not any(text.strip() for text in texts):
        return Generation(name, counts, None, "Every response is empty. " + _shortfall(answered))
    ingest(answered, name=name, join="")
    if shortfall := _shortfall(answered):
        return Generation(name, counts, None, shortfall)
    trainer = trainer or ingest(asked, name=f"{name}-forced", control=False, attention="none")
    try:
        return Generation(name, counts, db.transfer(trainer.name, name, quiet=quiet))
    except NotApplicableError as obstacle:
        return Generation(name, counts, None, str(obstacle))


def _shortfall(answered: list[LabelledQuery]) -> str:
    from fcdb.studies.forced_completion.cross_experiment import MIN_GENERATED_PER_CLASS as NEEDED

    labels = [query.label for query in answered if query.category != "neutral"]
    if min(labels.count(True), labels.count(False)) >= NEEDED:
        return ""
    return (
        f"The result is not measurable: it needs {NEEDED} correct and {NEEDED} incorrect answers "
        "that are not neutral. Use more queries, or --ask-options."
    )
