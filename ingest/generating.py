"""Generate responses, and store each batch with the activations of the passes that produced it.

An ingest plans all its tokens first. Here they are known only batch by batch, so the plan holds
placeholders, and each batch becomes a part of the experiment's plan as it is finished.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from fcdb.analysis.predictions import files
from fcdb.analysis.predictions.distributions import Records, as_records, prediction_type, summarise
from fcdb.analysis.predictions.tables import TOP_K
from fcdb.analysis.predictions.tokens import RunTokens
from fcdb.errors import SettingsMismatchError
from fcdb.ingest.capturer import Capturer
from fcdb.ingest.editing import edits_to_apply
from fcdb.ingest.encoded import EncodedQuery
from fcdb.ingest.options import IngestOptions
from fcdb.ingest.pipeline import OpenModel, capture, open_for
from fcdb.ingest.placement import Placer, stored_prompt
from fcdb.ingest.plan import Plan
from fcdb.ingest.plan_part import PlanPart
from fcdb.ingest.predicting import Predictor
from fcdb.ingest.resuming import StoredQueries
from fcdb.ingest.tokenising import token_limit
from fcdb.model.anatomy import Anatomy, fixed_tokens
from fcdb.model.check import start_runner
from fcdb.model.device_lens import DeviceLens
from fcdb.model.fingerprint import MAX_TRIED_TOKENS, require_same_by_steps
from fcdb.model.generation import Batch, Generator
from fcdb.model.identity import open_model
from fcdb.model.inputs import ModelInput, Read
from fcdb.model.linear_maps import read_lens
from fcdb.model.options import Decoding
from fcdb.model.prompting import Prompter
from fcdb.model.sampling import Request, Response
from fcdb.model.source import ModelSource
from fcdb.model.tree_generation import Recording
from fcdb.queries.schema import report_faults
from fcdb.store.folder import ExperimentFolder
from fcdb.store.layout import Indices, Partition
from fcdb.store.same_model import TOLERANCES
from fcdb.store.sites import ATTENTION
from fcdb.terminal import Reporter


class Responder(Protocol):
    """An encoder whose runs are prompts, each followed by placeholders for a response."""

    decoding: Decoding

    def seed(self, query_id: str, run: str) -> Sequence[int] | None:
        """Return the seed of a run's response, or None if it takes the likeliest tokens."""

    def answered(
        self, query: EncodedQuery, responses: Mapping[str, Response], prompter: Prompter
    ) -> EncodedQuery:
        """Return the query with only the runs named in `responses`, which complete them."""


def generate_and_store(responder: Responder, plan: Plan, reporter: Reporter) -> None:
    """Carry out a plan whose encoder is `responder`. The caller must hold the experiment's lock."""
    spare_bytes = plan.spare_bytes  # Measure this before the model is loaded.
    plan.source.has_few_passes = False  # Each new token is a pass.
    with open_for(plan, reporter) as model:
        _require_same_by_steps(model.anatomy, plan.source, plan.longest_run, plan.options)
        if plan.folder.exists():
            # The tokens of a batch that a kill interrupted are stored, and need only be captured.
            earlier = replace(plan, part=_empty_part(plan))
            model.store_queries(earlier)
            if earlier.n_tokens:
                with reporter.progress("Capturing", earlier.n_tokens) as advance:
                    capture(earlier, model.capturer, spare_bytes, advance)
        writer = _BatchWriter(responder, plan, model, spare_bytes)
        with reporter.progress("Generating", plan.part.n_runs) as advance:
            for queries, _ in plan.part.windows():
                for n_responses in writer.write(queries):
                    advance(n_responses)


def _require_same_by_steps(
    anatomy: Anatomy, source: ModelSource, longest: Indices, options: IngestOptions
) -> None:
    """Raise if the model's hooks treat a generated token otherwise than one in a whole text."""
    if source.hooks:
        tokens = [*longest[:MAX_TRIED_TOKENS].tolist()[:-1], fixed_tokens(anatomy.model)[0]]
        require_same_by_steps(anatomy, tokens, options.dtype)


def require_same_length(folder: ExperimentFolder, max_new_tokens: int) -> None:
    """Raise if the experiment was generated with a different `max_new_tokens`."""
    if folder.exists() and "max_new_tokens" in folder.query_columns():
        stored = folder.queries(["max_new_tokens"])["max_new_tokens"][0]
        if stored != max_new_tokens:
            raise SettingsMismatchError(
                f"Experiment {folder.name!r} was generated with `--max-new-tokens {stored}`. "
                "Use the same, or choose another `--name`."
            )


def greedy_texts(
    folder: ExperimentFolder,
    source: ModelSource,
    prompts: Mapping[str, list[int]],
    options: IngestOptions,
    max_new_tokens: int,
    reporter: Reporter,
) -> dict[str, str]:
    """Load the model, and return the text of its greedy response to each prompt. Store nothing.

    `prompts` holds token ids by query id. If the experiment in `folder` exists, the model must be
    its model.
    """
    if not prompts:
        return {}
    limit = token_limit(source)
    if long := [id for id, tokens in prompts.items() if len(tokens) + max_new_tokens > limit]:
        remedy = f"A prompt and its response must fit in {limit:,} tokens. Shorten them."
        raise report_faults("The query set", [f"query {id!r} is too long" for id in long], remedy)
    requests = [Request(ModelInput(np.array(tokens, np.int64))) for tokens in prompts.values()]
    longest = np.array([*max(prompts.values(), key=len), *[0] * max_new_tokens], np.int64)
    source.has_few_passes, texts = False, list[str]()
    edits = edits_to_apply(options, ([tokens] for tokens in prompts.values()), len(longest))
    with open_model(folder, source, options.dtype, options.own_device, edits) as anatomy:
        _require_same_by_steps(anatomy, source, longest, options)
        runner = start_runner(anatomy, longest, options.dtype, reporter)
        vocabulary = source.tokenizer_contents.texts(anatomy.shape.n_vocab)
        lens = DeviceLens(read_lens(anatomy, vocabulary, TOLERANCES[options.dtype]), anatomy.device)
        generator = Generator(runner, source.tokenizer, lens.logits, Decoding(max_new_tokens))
        with reporter.progress("Generating", len(requests)) as advance:
            for batch in generator.batches(requests):
                texts += [response.text for response in batch.responses]
                advance(len(batch.responses))
    return dict(zip(prompts, texts, strict=True))


def _empty_part(plan: Plan) -> PlanPart:
    folder = plan.folder
    return PlanPart(plan.encoder.columns, folder.n_queries(), folder.query_columns())


class _BatchWriter:
    """Generates the responses that a plan asks for, and commits each batch of them."""

    def __init__(
        self, responder: Responder, plan: Plan, model: OpenModel, spare_bytes: float
    ) -> None:
        self._plan, self._encoder, self._model = plan, responder, model
        self._spare_bytes, folder = spare_bytes, plan.folder
        self._stored = StoredQueries(folder, plan.encoder, only=[])
        layout = (plan.request.readouts, plan.request.row_readouts, plan.request.attention)
        self._placer = Placer(plan.tilings, *layout, self._stored.partitions)
        self._lens = DeviceLens(model.read_lens(), model.anatomy.device)
        top_k = min(TOP_K, model.anatomy.shape.n_vocab)
        kept = defaultdict[str, set[int]](set)
        for array in (array for array in model.captures if array.site != ATTENTION):
            kept[array.site].update(array.layers)
        self._generator = Generator(
            model.capturer.runner,
            plan.source.tokenizer,
            self._lens.logits,
            responder.decoding,
            {site: sorted(layers) for site, layers in kept.items()},
            partial(_summarise, files.top_k_to_store(folder, top_k) if folder.exists() else top_k),
            plan.options.partition_tokens,
        )

    def write(self, queries: list[EncodedQuery]) -> Iterator[int]:
        """Generate and store the queries' runs. Yield their number in each committed batch."""
        for run in self._stored.runs_that_begin_like(queries):
            self._placer.remember(run)
        keys = [(number, run) for number, query in enumerate(queries) for run in query.runs]
        prompts = [ModelInput(np.array(query.prompt, np.int64)) for query in queries]
        requests = [Request(prompts[n], self._encoder.seed(queries[n].id, run)) for n, run in keys]
        if not requests:
            self._commit(queries, None)
        first = 0
        for batch in self._generator.batches(requests):
            responses = defaultdict[int, dict[str, Response]](dict)
            for (number, name), response in zip(keys[batch.requests], batch.responses, strict=True):
                responses[number][name] = response
            # Queries that cannot be run go with the batch before them.
            stop = batch.requests.stop
            following = keys[stop][0] if stop < len(keys) else len(queries)
            numbers = range(first, max(following, max(responses) + 1))
            prompter = self._plan.prompter
            answered = [self._encoder.answered(queries[n], responses[n], prompter) for n in numbers]
            runs = self._commit(answered, batch)
            if following < numbers.stop:  # The next batch has further runs of this query.
                own = next(run for run in runs if run["query_id"] == queries[following].id)
                queries[following].stored = queries[following].stored or stored_prompt(own)
            first, n_responses = following, len(batch.responses)
            del batch  # Otherwise its activations would stay in memory beside the next batch's.
            yield n_responses

    def _commit(self, queries: list[EncodedQuery], batch: Batch | None) -> list[dict[str, Any]]:
        """Store complete queries with their activations, and return their rows of `runs`."""
        part, placed = _empty_part(self._plan), list(self._placer.place(queries))
        part.add(queries, placed)
        plan = replace(self._plan, part=part, unfinished=[], unpredicted=[])
        self._model.store_queries(plan, self._lens.lens)
        capturer = self._model.capturer
        predictor = Predictor(plan.folder, capturer.runner, self._lens)
        compute: Callable[[Partition], Any]
        compute = partial(capturer.compute, plan.folder, predictor=predictor)
        if batch and batch.recording:
            compute = _Replay(plan, capturer, predictor, batch.recording, batch.responses).compute
        capture(plan, capturer, self._spare_bytes, compute=compute)
        return [run for entry in placed for run in entry.runs]


class _Replay:
    """Gives partitions the activations and the predictions that were recorded for a batch."""

    def __init__(
        self,
        plan: Plan,
        capturer: Capturer,
        predictor: Predictor,
        recording: Recording,
        responses: Sequence[Response],
    ) -> None:
        self._folder, self._capturer, self._predictor = plan.folder, capturer, predictor
        self._recording, prompts = recording, recording.prompts
        predicted = np.flatnonzero(prompts.positions)
        before = prompts.nodes_at(prompts.owners[predicted], prompts.positions[predicted] - 1)
        states = recording.last_states[torch.from_numpy(before)]
        summarising = partial(predictor.summarise, states, prompts.token_ids[predicted])
        of_prompts = capturer.runner.budget.retrying(summarising)()
        n_nodes = len(prompts) + sum(len(response.token_ids) for response in responses)
        self._records, token_ids = np.zeros(n_nodes, of_prompts.dtype), np.empty(n_nodes, np.int64)
        self._records[predicted], token_ids[: len(prompts)] = of_prompts, prompts.token_ids
        for path, response in zip(recording.paths, responses, strict=True):
            new = path[-len(response.token_ids) :]
            self._records[new], token_ids[new] = response.summaries, response.token_ids
        self._request_of = {token_ids[path].tobytes(): n for n, path in enumerate(recording.paths)}

    def compute(self, partition: Partition) -> Any:
        """Store a partition's predictions, and return what `Capturer.compute` does."""
        tokens = RunTokens.of(self._folder, partition.number)
        texts = np.split(tokens.token_ids, np.cumsum(tokens.lengths)[:-1])
        requests = [self._request_of[token_ids.tobytes()] for token_ids in texts]
        nodes = np.concatenate([self._recording.paths[number] for number in requests])
        sources = np.where(tokens.positions > 0, nodes, -1)
        self._predictor.store(partition.number, tokens, self._records, sources)
        return self._capturer.compute(self._folder, partition, run=partial(self._run, requests))

    def _run(
        self, requests: list[int], inputs: Sequence[ModelInput], reads: Sequence[Read]
    ) -> list[Tensor]:
        # Generation's fused attention forms no weights, so those alone take a pass of their own.
        of_weights = [read for read in reads if read.site == ATTENTION]
        weights = iter(self._capturer.runner.run(inputs, of_weights) if of_weights else ())
        return [
            next(weights) if read.site == ATTENTION else self._recording.read(read, requests)
            for read in reads
        ]


def _summarise(top_k: int, logits: Tensor, token_ids: Tensor) -> Records:
    if logits.is_cpu:
        fields = summarise(logits.numpy(), token_ids.numpy(), top_k)
    else:
        fields = [field.cpu().numpy() for field in summarise(logits, token_ids, top_k, torch)]
    return as_records(fields, prediction_type(top_k))
