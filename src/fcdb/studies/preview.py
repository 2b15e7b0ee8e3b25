"""How a model's tokenizer cuts up a query set, without its weights."""

from collections import Counter
from collections.abc import Iterator, Sequence

from fcdb.ingest.options import IngestOptions
from fcdb.ingest.plan import require_usable
from fcdb.model.prompting import Prompter, vocabulary_texts
from fcdb.model.source import SavedModel
from fcdb.queries import LabelledQuery
from fcdb.queries.responses import answer_word
from fcdb.store.tables import OK
from fcdb.studies.forced_completion.encoding import encode_query

N_SAMPLES = 3
N_SPLITS_SHOWN = 12


def describe_tokens(
    model: str, queries: Sequence[LabelledQuery], options: IngestOptions
) -> Iterator[tuple[str, str]]:
    source = SavedModel(model, options.revision, options.trust_remote_code)
    prompter = Prompter.create(source.tokenizer, source.config, options)
    encoded = [encode_query(query, prompter, control=False) for query in queries]
    require_usable(encoded, source)
    vocabulary = vocabulary_texts(source.tokenizer, len(source.tokenizer))

    def cut(ids: Sequence[int]) -> str:
        return "|".join(vocabulary[token] for token in ids).replace("\n", "\\n")

    for sample in [entry for entry in encoded if entry.branchings][:N_SAMPLES]:
        branching = sample.branchings[0]
        yield sample.query.id, cut(branching.stem[:, 0].tolist())
        for run, tail in branching.tails.items():
            if len(tail):
                yield f"  {run}", cut(tail[:, 0].tolist())
    yield "Longest run", f"{max(entry.longest_run for entry in encoded):,} tokens"
    for status, count in Counter(entry.status for entry in encoded if entry.status != OK).items():
        yield "Skipped", f"{count:,}: {status}"
    if unfound := [word for entry in encoded for word in entry.missing_keywords]:
        yield "Keywords", f"{len(unfound):,} are not in their prompts, such as {unfound[0]!r}"
    if queries[0].kind != "pairs":
        return
    prompts = {_spaced_word(answer): query.prompt for query in queries for answer in query.answers}
    splits = []
    for word, prompt in prompts.items():
        rendering = prompter.forced(prompt, word)
        ids = [token.id for token in prompter.encode(rendering) if token.stop > rendering.answer[0]]
        if len(ids) > 1:
            splits.append(cut(ids).strip())
    examples = f", such as {', '.join(split[:40] for split in splits[:N_SPLITS_SHOWN])}"
    yield "Split answers", f"{len(splits):,} of {len(prompts):,}{examples if splits else ''}"


def _spaced_word(answer: str) -> str:
    """The answer's word, after any white space that joins it to the prompt."""
    return answer.removesuffix(answer.lstrip()) + answer_word(answer).lstrip()
