"""Generating for an experiment, with the model that it belongs to."""

from collections.abc import Mapping

from fcdb.errors import SettingsMismatchError
from fcdb.ingest.options import IngestOptions
from fcdb.ingest.tokenising import token_limit
from fcdb.model.anatomy import fixed_tokens
from fcdb.model.fingerprint import require_same_by_steps
from fcdb.model.generation import greedy_tokens
from fcdb.model.identity import open_model
from fcdb.model.source import ModelSource
from fcdb.queries.schema import report_faults
from fcdb.store.folder import ExperimentFolder
from fcdb.terminal import Reporter


def require_same_length(folder: ExperimentFolder, max_new_tokens: int) -> None:
    if folder.exists() and "max_new_tokens" in folder.query_columns():
        stored = folder.queries(["max_new_tokens"])["max_new_tokens"][0]
        if stored != max_new_tokens:
            raise SettingsMismatchError(
                f"Experiment {folder.name!r} was generated with --max-new-tokens {stored}. "
                "Use the same, or choose another --name."
            )


def generate_tokens(
    folder: ExperimentFolder,
    source: ModelSource,
    prompts: Mapping[str, list[int]],
    options: IngestOptions,
    max_new_tokens: int,
    reporter: Reporter,
) -> dict[str, list[int]]:
    """Return the tokens that the model writes after each prompt, by the query's id."""
    if not prompts:
        return {}
    limit = token_limit(source)
    if long := [id for id, tokens in prompts.items() if len(tokens) + max_new_tokens > limit]:
        remedy = f"A prompt and its response must fit in {limit:,} tokens. Shorten them."
        raise report_faults("The query set", [f"query {id!r} is too long" for id in long], remedy)
    runs = list(prompts.values())
    with open_model(folder, source, options.dtype, options.own_device) as anatomy:
        if source.hooks:
            tokens = max(runs, key=len) + fixed_tokens(anatomy.model)[:1]
            require_same_by_steps(anatomy, tokens, options.dtype)
        new = greedy_tokens(anatomy.model, source.tokenizer, runs, max_new_tokens, reporter)
    return dict(zip(prompts, new, strict=True))
