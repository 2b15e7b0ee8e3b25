"""How a model's tokenizer cuts up a query set, without its weights."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fcdb.ingest.encoded import EncodedQuery
from fcdb.ingest.options import IngestOptions
from fcdb.ingest.tokenising import Tally, windows
from fcdb.model.prompting import Prompter
from fcdb.model.source import SavedModel
from fcdb.queries import QuerySet
from fcdb.queries.responses import answer_word
from fcdb.studies import BUILT_IN

MAX_TOKENS_SHOWN = 200
N_SAMPLES = 3
N_SPLITS_SHOWN = 12


def describe_tokens(
    model: str, query_set: QuerySet, options: IngestOptions
) -> Iterator[tuple[str, str]]:
    source = SavedModel(model, options.revision, options.trust_remote_code)
    prompter = Prompter.create(source.tokenizer, source.config, options)
    study, tally, samples = BUILT_IN[query_set.kind](), Tally(), list[EncodedQuery]()
    without_control = replace(options, control=False)
    for window in windows(query_set.queries, study, prompter, source, without_control, tally):
        samples = [*samples, *(query for query in window if query.runs)][:N_SAMPLES]
    vocabulary = source.tokenizer_contents.texts(len(source.tokenizer))

    def cut(ids: Sequence[int]) -> str:
        return "|".join(vocabulary[token] for token in ids).replace("\n", "\\n")

    for sample in samples:
        first = next(iter(sample.runs.values()))
        stem = first.token_ids[: first.n_stem]
        yield sample.id, "...|" * (len(stem) > MAX_TOKENS_SHOWN) + cut(stem[-MAX_TOKENS_SHOWN:])
        for name, run in sample.runs.items():
            if tail := run.token_ids[run.n_stem :]:
                yield f"  {name}", cut(tail)
    yield "Longest run", f"{len(tally.longest_run):,} tokens"
    yield from tally.notes()
    if query_set.kind != "pairs":
        return
    prompts = {_spaced_word(answer): q for q in query_set.queries for answer in q.answers}
    splits = []
    for word, query in prompts.items():
        rendering = prompter.within(query.chat).forced(query.prompt, word)
        ids = [token.id for token in prompter.encode(rendering) if token.stop > rendering.answer[0]]
        if len(ids) > 1:
            splits.append(cut(ids).strip())
    examples = f", such as {', '.join(split[:40] for split in splits[:N_SPLITS_SHOWN])}"
    yield "Split answers", f"{len(splits):,} of {len(prompts):,}{examples if splits else ''}"


def _spaced_word(answer: str) -> str:
    """The answer's word, after any white space that joins it to the prompt."""
    return answer.removesuffix(answer.lstrip()) + answer_word(answer).lstrip()
