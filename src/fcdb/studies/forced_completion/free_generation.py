"""The model's own responses to the study's prompts."""

from collections.abc import Sequence
from dataclasses import replace

from fcdb.errors import SettingsMismatchError
from fcdb.ingest.options import IngestOptions
from fcdb.ingest.resuming import prompter_for
from fcdb.ingest.tokenising import token_limit
from fcdb.model.anatomy import fixed_tokens
from fcdb.model.fingerprint import require_same_by_steps
from fcdb.model.generation import greedy_responses
from fcdb.model.identity import open_model
from fcdb.model.source import ModelSource
from fcdb.queries.schema import LabelledQuery, report_faults
from fcdb.store.folder import ExperimentFolder
from fcdb.terminal import Reporter


def responses(
    folder: ExperimentFolder,
    source: ModelSource,
    queries: Sequence[LabelledQuery],
    options: IngestOptions,
    max_new_tokens: int,
    reporter: Reporter,
) -> list[str]:
    """The model's response to each query. Those that the experiment holds are not made again.

    The caller ingests them, which refuses a model that is not the experiment's.
    """
    if source.hooks:
        with open_model(folder, source, options.dtype, options.own_device) as anatomy:
            prompter = prompter_for(folder, source, replace(options, join=""))
            longest = max((query.prompt for query in queries), key=len)
            tokens = [token.id for token in prompter.tokens(longest, "")] + fixed_tokens(
                anatomy.model
            )[:1]
            require_same_by_steps(anatomy, tokens[: source.context_length], options.dtype)
    known: dict[str, str] = {}
    if folder.exists():
        known = (
            folder.queries(["query_id", "response"])
            .dropna()
            .set_index("query_id")["response"]
            .to_dict()
        )
        lengths = folder.queries().get("max_new_tokens", [max_new_tokens])
        if lengths[0] != max_new_tokens:
            raise SettingsMismatchError(
                f"Experiment {folder.name!r} was generated with --max-new-tokens {lengths[0]}. "
                "Use the same, or choose another --name."
            )
    new = [query for query in queries if query.id not in known]
    if new:
        prompter = prompter_for(folder, source, replace(options, join=""))
        limit = token_limit(source)
        if long := [q for q in new if len(prompter.tokens(q.prompt, "")) + max_new_tokens > limit]:
            faults = [f"query {query.id!r} is too long" for query in long]
            remedy = f"A prompt and its response must fit in {limit:,} tokens. Shorten them."
            raise report_faults("The query set", faults, remedy)
        with open_model(folder, source, options.dtype, options.own_device) as anatomy:
            texts = greedy_responses(
                anatomy.model, prompter, [q.prompt for q in new], max_new_tokens, reporter
            )
        known |= {query.id: text for query, text in zip(new, texts, strict=True)}
    return [known[query.id] for query in queries]
