"""Free generation: letting the model write its own responses, and storing their activations."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from fcdb.errors import UsageError
from fcdb.ingest.options import options_for
from fcdb.queries import LabelledSet, QuerySet, RecordSet
from fcdb.store.folder import ExperimentFolder
from fcdb.studies.built_in import BUILT_IN
from fcdb.studies.texts import Continuations, stored_continuations
from fcdb.terminal import Reporter
from fcdb.validation import Between

if TYPE_CHECKING:
    import pandas as pd

    from fcdb.handles import DatabaseHandle
    from fcdb.model.source import ModelSource


@dataclass(frozen=True)
class Generation:
    """The experiment's name, response counts and probe results that `db.generate` returns."""

    name: str
    """The name of the experiment that holds the responses."""
    counts: dict[str, int]
    """The number of responses with each label, or else by how they ended."""
    transfer: "pd.DataFrame | None" = None
    """The rows that `db.transfer` gave, or None if no probe was tested on the responses."""
    obstacle: str = ""
    """The reason why no probe could be tested, if the prompts have right and wrong answers."""
    details: Sequence[str] = ()
    """Lines of text in which the study describes its results."""

    def __str__(self) -> str:
        total = sum(self.counts.values())
        shares = ", ".join(f"{n:,} {kind} ({n / total:.0%})" for kind, n in self.counts.items())
        first = f"{self.name}: the model's own answers are {shares}."
        return "\n".join([first, *self.details, self.obstacle]).rstrip()

    def __repr__(self) -> str:
        return str(self)


class GenerationRequest(NamedTuple):
    """The queries and generation settings given to `db.generate`, without the ingest options."""

    query_set: QuerySet
    ask_options: bool
    max_new_tokens: int
    forced: str | None
    quiet: bool


def generate(
    db: "DatabaseHandle",
    model: Any,
    tokenizer: Any,
    request: GenerationRequest,
    options: dict[str, Any],
) -> Generation:
    """Generate a response to each prompt, and ingest the responses with the ingest `options`.

    `db` is the database to write to. `request` holds the queries and the generation settings.
    """
    query_set = request.query_set
    study = BUILT_IN[query_set.kind]
    if isinstance(query_set, LabelledSet) and study.answer_prompts is None:
        raise UsageError(
            f"Generation takes plain prompts, chats, or prompts with two answers, not "
            f"{query_set.kind}. To continue one column as plain text, give `--map text=COLUMN`."
        )
    if query_set.kind == "token_ids":
        raise UsageError("Generation takes texts, not token ids. Give `--map text=COLUMN`.")
    if isinstance(query_set, RecordSet) and (request.ask_options or request.forced):
        raise UsageError(
            "The options `--ask-options` and `--forced` need prompts with two answers."
        )
    if options.get("max_tokens") is not None:
        raise UsageError("`--max-tokens` would cut the responses. Give `--max-new-tokens` instead.")
    from fcdb.ingest.pipeline import find_model
    from fcdb.ingest.plan import experiment_name
    from fcdb.ingest.tokenising import token_limit

    checked = options_for(options, query_set.template)
    source = find_model(model, tokenizer, checked)
    Between(1, token_limit(source) - 1)("max_new_tokens", request.max_new_tokens)
    # A set's own template may show example answers in a form that conflicts with `ask_options`.
    is_suited = query_set.template == "chat" or not request.ask_options
    template = query_set.template if is_suited else None
    template = template or ("chat" if source.tokenizer.chat_template else "raw")
    suffix = "options-generated" if request.ask_options else "generated"
    stem = f"{query_set.stem}-{suffix}" if query_set.stem else suffix
    options = options | {
        "template": options_for(options, template).template,
        "name": options.get("name") or experiment_name(db.path, source, stem),
    }
    if isinstance(query_set, RecordSet):
        return _continue_prompts(db, source, query_set, request, options)
    answer_prompts = study().answer_prompts
    assert answer_prompts is not None
    _, ask_options, max_new_tokens, forced, quiet = request
    outcome = answer_prompts(
        db, source, query_set, options, ask_options, max_new_tokens, forced, quiet
    )
    return Generation(options["name"], *outcome)


def _continue_prompts(
    db: "DatabaseHandle",
    source: "ModelSource",
    query_set: RecordSet,
    request: GenerationRequest,
    options: dict[str, Any],
) -> Generation:
    """Continue plain prompts or chats, and store each prompt with its generated tokens.

    `source` is the model. Only the prompts that have no stored response are generated for.
    """
    from fcdb.ingest.pipeline import execute, generate_tokens, prepare, require_same_length
    from fcdb.model.generation import stop_tokens

    checked, reporter = options_for(options, None), Reporter(request.quiet)
    folder, length = ExperimentFolder(db.path, options["name"]), request.max_new_tokens
    require_same_length(folder, length)
    query_set = replace(query_set, queries=list(islice(query_set.queries, checked.limit)))
    generated = stored_continuations(folder)
    are_chats = query_set.kind == "chats"
    study = Continuations(generated, length, are_chats=are_chats)
    # Plan the longest possible responses first, so that any error comes before the slow part.
    longest_plan = prepare(db.path, source, study, query_set, checked)
    longest_plan.require_room()
    new = (record for record in query_set.queries if record.id not in generated)
    openings = {record.id: study.opening(record, longest_plan.prompter) for record in new}
    prompts = {query_id: run.token_ids for query_id, run in openings.items() if run}
    generated = generated | generate_tokens(folder, source, prompts, checked, length, reporter)
    study = Continuations(generated, length, are_chats=are_chats)
    execute(prepare(db.path, source, study, query_set, checked), reporter)
    stops = stop_tokens(source.generation_config, source.tokenizer)
    n_long = sum(len(new) == length and new[-1] not in stops for new in generated.values())
    counts = {"complete": len(generated) - n_long, "at the length limit": n_long}
    return Generation(folder.name, counts)
