"""Free generation: letting the model write its own responses, and storing their activations."""

from collections import Counter
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow.compute as pc

from fcdb.errors import SettingsMismatchError, UsageError, flag
from fcdb.ingest.options import options_for
from fcdb.model.options import Decoding
from fcdb.queries import LabelledSet, QuerySet, Record, RecordSet
from fcdb.queries.responses import answer_word
from fcdb.store.folder import ExperimentFolder
from fcdb.store.manifest import needs_causal_model
from fcdb.store.parquet import GRADES, RESPONSE_PREFIX
from fcdb.store.plan import common_types
from fcdb.store.selection import has_responses
from fcdb.studies.built_in import BUILT_IN
from fcdb.studies.continuations import GREEDY_RUN, SAMPLE, Continuations
from fcdb.terminal import Reporter
from fcdb.validation import Between

if TYPE_CHECKING:
    from fcdb.handles import DatabaseHandle
    from fcdb.model.source import ModelSource


class GenerationRequest(NamedTuple):
    """The queries and generation settings given to `db.generate`, without the ingest options."""

    query_set: QuerySet
    decoding: Decoding
    runs: list[str]
    """The names of the responses to each prompt."""
    ask_options: bool = False
    forced: str | None = None
    quiet: bool = False


def run_names(n_samples: int | None, *, with_greedy: bool) -> list[str]:
    """Return the names of a prompt's runs.

    >>> run_names(None, with_greedy=False), run_names(2, with_greedy=True)
    (['text'], ['text', 'sample_0', 'sample_1'])
    """
    samples = [f"{SAMPLE}{number}" for number in range(n_samples or 0)]
    return [GREEDY_RUN, *samples] if with_greedy or not samples else samples


def generate(
    db: "DatabaseHandle",
    model: Any,
    tokenizer: Any,
    request: GenerationRequest,
    options: dict[str, Any],
) -> Any:
    """Generate the responses to each prompt, and store them with the ingest `options`.

    `db` is the database to write to. Return the experiment, with a summary of its responses.
    """
    query_set = _prompts_of(request)
    if options.get("max_tokens") is not None:
        raise UsageError("`--max-tokens` would cut the responses. Give `--max-new-tokens` instead.")
    from fcdb.ingest.pipeline import find_model
    from fcdb.ingest.plan import experiment_name
    from fcdb.ingest.tokenising import token_limit

    source = find_model(model, tokenizer, options_for(options, query_set.template))
    if source.is_encoder:
        raise needs_causal_model(source.name, "Generation")
    length = Between(1, token_limit(source) - 1)("max_new_tokens", request.decoding.max_new_tokens)
    # A set's own template may show example answers in a form that conflicts with `ask_options`.
    is_suited = query_set.template == "chat" or not request.ask_options
    template = query_set.template if is_suited else None
    template = template or ("chat" if source.tokenizer.chat_template else "raw")
    suffix = "options-generated" if request.ask_options else "generated"
    suffix = suffix if query_set.kind == request.query_set.kind else "responses"
    stem = f"{query_set.stem}-{suffix}" if query_set.stem else suffix
    name = options.get("name") or experiment_name(db.path, source, stem)
    options = options | {"template": options_for(options, template).template, "name": name}
    if isinstance(query_set, RecordSet):
        summary = {"counts": _continue_prompts(db, source, query_set, request, options)}
    else:
        answer_prompts = BUILT_IN[query_set.kind]().answer_prompts
        assert answer_prompts is not None
        settings = request.ask_options, length, request.forced, request.quiet
        summary = answer_prompts(db, source, query_set, options, *settings)._asdict()
    experiment = db._generated_type(ExperimentFolder(db.path, name))
    vars(experiment).update(summary)
    return experiment


def _prompts_of(request: GenerationRequest) -> QuerySet:
    """Return the request's queries, or raise if they do not suit it."""
    query_set = request.query_set
    if isinstance(query_set, LabelledSet):
        if BUILT_IN[query_set.kind].answer_prompts is None:
            raise UsageError(
                f"Generation takes plain prompts, chats, open questions, or prompts with two "
                f"answers, not {query_set.kind}. To continue one column as plain text, give "
                "`--map text=COLUMN`."
            )
        if request.runs == [GREEDY_RUN] and not request.decoding.stop:
            return query_set
        query_set = _as_open_questions(query_set)
    if query_set.kind == "token_ids":
        raise UsageError("Generation takes texts, not token ids. Give `--map text=COLUMN`.")
    if request.ask_options or request.forced:
        raise UsageError(
            "The options `--ask-options` and `--forced` need prompts with two answers, and greedy "
            "responses with no `--stop`."
        )
    return query_set


def _as_open_questions(pairs: LabelledSet) -> RecordSet:
    if any(query.chat for query in pairs.queries):
        raise UsageError(
            "To sample replies to these chats, name their column with `--map messages=COLUMN`, and "
            "any accepted answers with `--map answer=COLUMN`."
        )
    records = [
        Record(
            query.id,
            query.extras
            | {"text": query.prompt, "answer": answer_word(query.answers[0])}
            | {"domain": query.domain, "category": query.category},
        )
        for query in pairs.queries
    ]
    return RecordSet(records, "texts", pairs.mapping, pairs.stem, pairs.template, answers="answer")


def _continue_prompts(
    db: "DatabaseHandle",
    source: "ModelSource",
    prompts: RecordSet,
    request: GenerationRequest,
    options: dict[str, Any],
) -> dict[str, int]:
    """Generate and store the responses that the experiment lacks, and count all that it has."""
    from fcdb.ingest.generating import generate_and_store, require_same_length
    from fcdb.ingest.pipeline import execute, prepare

    # The states come from the generating passes, which leaves a cluster nothing to do.
    checked = replace(options_for(options, None), predictions=True, scheduler=None)
    are_chats, folder = prompts.kind == "chats", ExperimentFolder(db.path, options["name"])
    study = Continuations(
        request.decoding, request.runs, are_chats=are_chats, answers=prompts.answers
    )
    require_same_length(folder, request.decoding.max_new_tokens)
    _require_same_decoding(folder, study, request.runs)
    plan = prepare(db.path, source, study, prompts, checked)
    if not plan.work:  # An experiment of an earlier release need not be written to.
        plan = replace(plan, unpredicted=[])
    execute(plan, Reporter(request.quiet), partial(generate_and_store, study))
    return _counts(folder.sibling(folder.name), source)


def _require_same_decoding(folder: ExperimentFolder, study: Continuations, runs: list[str]) -> None:
    """Raise if the experiment's responses were generated with other settings than `runs` will."""
    if not folder.exists() or folder.manifest.settings.kind != study.name:
        return
    present, numbers = common_types(folder.table_files("runs")), range(len(folder.partitions()))
    for name, asked in study.settings(runs[-1]).items():
        stored = None  # Earlier releases recorded none of these, and had no stop strings.
        if (column := RESPONSE_PREFIX + name) in present:
            rows = folder.runs(numbers, ["run", column])
            rows = rows if name == "stop" else rows.filter(pc.field("run") != GREEDY_RUN)
            stored = rows[column][0].as_py() if len(rows) else asked
        elif name != "stop":
            continue
        if stored != asked:
            had = f"no {flag(name)}" if stored is None else f"{flag(name)} set to {stored}"
            raise SettingsMismatchError(
                f"Experiment {folder.name!r} was generated with {had}. Use the same, or choose "
                "another `--name`."
            )


def _grade(is_correct: bool | None, is_refusal: bool | None) -> str:
    """Name a response's grade. A refusal counts as one unless it is also marked correct."""
    if is_correct:
        return "correct"
    if is_refusal:
        return "refused"
    return "ungraded" if is_correct is None else "incorrect"


def _counts(folder: ExperimentFolder, source: "ModelSource") -> dict[str, int]:
    """Return the number of stored responses with each grade, or else by how they ended."""
    from fcdb.model.sampling import stop_tokens

    committed = folder.committed()
    if folder.run_labels().keys() >= {*GRADES.names}:
        grades = folder.runs(committed, GRADES.names).to_pydict().values()
        kinds = Counter(map(_grade, *grades))
        return {"correct": 0, "incorrect": 0, "refused": 0} | kinds
    if has_responses(folder):
        column = RESPONSE_PREFIX + "finish_reason"
        reasons = folder.runs(committed, [column])[column].to_pylist()
    else:
        reasons = [None] * len(folder.runs(committed, ["run"]))
    if None in reasons:  # Earlier releases recorded no reason, and stopped only at a stop token.
        stops = stop_tokens(source.generation_config, source.tokenizer)
        texts = folder.runs(committed, ["token_ids"])["token_ids"].to_pylist()
        pairs = zip(reasons, texts, strict=True)
        reasons = [why or ("stop_token" if ids[-1] in stops else "length") for why, ids in pairs]
    n_long = reasons.count("length")
    return {"complete": len(reasons) - n_long, "at the length limit": n_long}
