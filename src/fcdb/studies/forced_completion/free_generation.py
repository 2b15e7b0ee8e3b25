"""The model's own responses to the study's prompts."""

from collections.abc import Sequence
from dataclasses import replace

from fcdb.ingest.options import IngestOptions
from fcdb.ingest.pipeline import generate_tokens, require_same_length
from fcdb.ingest.resuming import prompter_for
from fcdb.model.prompting import response_text
from fcdb.model.source import ModelSource
from fcdb.queries.schema import LabelledQuery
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
    require_same_length(folder, max_new_tokens)
    known: dict[str, str] = {}
    if folder.exists():
        known = dict(folder.queries(["query_id", "response"]).dropna().to_numpy())
    prompter = prompter_for(folder, source, replace(options, join=""))
    prompts = {
        query.id: [token.id for token in prompter.within(query.chat).tokens(query.prompt, "")]
        for query in queries
        if query.id not in known
    }
    new = generate_tokens(folder, source, prompts, options, max_new_tokens, reporter)
    known |= {query_id: response_text(prompter, tokens) for query_id, tokens in new.items()}
    return [known[query.id] for query in queries]
