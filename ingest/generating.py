"""Generate responses, and store each batch with the activations of the passes that produced it.

An ingest plans all its tokens first. Here they are known only batch by batch, so the plan holds
placeholders, and each batch becomes a part of the experiment's plan as it is finished.
"""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fcdb.analysis.predictions import files
from fcdb.analysis.predictions.distributions import Records, as_records, prediction_type, summarise
from fcdb.analysis.predictions.tables import TOP_K
from fcdb.analysis.predictions.tokens import RunTokens
from fcdb.ingest.capturer import Capturer
from fcdb.ingest.encoded import EncodedQuery, QueryEncoder, StoredPrompt
from fcdb.ingest.pipeline import OpenModel, capture, open_for
from fcdb.ingest.placement import Placer, stored_prompt
from fcdb.ingest.plan import Plan
from fcdb.ingest.plan_part import PlanPart
from fcdb.ingest.predicting import Predictor
from fcdb.ingest.resuming import StoredQueries
from fcdb.model.anatomy import Anatomy, fixed_tokens
from fcdb.model.device_lens import DeviceLens
from fcdb.model.fingerprint import require_same_by_steps
from fcdb.model.generation import Batch, Generator
from fcdb.model.inputs import ModelInput, Read
from fcdb.model.prompting import Prompter
from fcdb.model.sampling import Decoding, Request, Response
from fcdb.model.source import ModelSource
from fcdb.model.tree_generation import Recording
from fcdb.store.layout import Indices, Partition
from fcdb.store.sites import ATTENTION
from fcdb.terminal import Reporter


class ResponseEncoder(QueryEncoder):
    """An encoder whose runs are prompts, each followed by placeholders for a response."""

    can_gain_runs = True
    decoding: Decoding

    @abstractmethod
    def seed(self, query_id: str, run: str) -> Sequence[int] | None:
        """Return the seed of a run's response, or None if it takes the likeliest tokens."""

    @abstractmethod
    def answered(
        self, query: EncodedQuery, responses: Mapping[str, Response], prompter: Prompter
    ) -> EncodedQuery:
        """Return the query with only the runs named in `responses`, which complete them."""


def generate_and_store(plan: Plan, reporter: Reporter) -> None:
    """Carry out the plan of a `ResponseEncoder`. The caller must hold the experiment's lock."""
    spare_bytes = plan.spare_bytes  # Measure this before the model is loaded.
    plan.source.has_few_passes = False  # Each new token is a pass.
    with open_for(plan, reporter) as model:
        require_same_while_generating(model.anatomy, plan.source, plan.longest_run, plan)
        if plan.folder.exists():
            # The tokens of a batch that a kill interrupted are stored, and need only be captured.
            earlier = replace(plan, part=_empty_part(plan))
            model.store_queries(earlier)
            if earlier.n_tokens:
                with reporter.progress("Capturing", earlier.n_tokens) as advance:
                    capture(earlier, model.capturer, spare_bytes, advance)
        writer = _BatchWriter(plan, model, spare_bytes)
        with reporter.progress("Generating", plan.part.n_runs) as advance:
            for queries, _ in plan.part.windows():
                for n_responses in writer.write(queries):
                    advance(n_responses)


def require_same_while_generating(
    anatomy: Anatomy, source: ModelSource, longest: Indices, plan: Plan
) -> None:
    """Raise if the model's hooks treat a generated token otherwise than one in a whole text."""
    if source.hooks:
        tokens = [*longest.tolist()[:-1], fixed_tokens(anatomy.model)[0]]
        require_same_by_steps(anatomy, tokens, plan.options.dtype)


def _empty_part(plan: Plan) -> PlanPart:
    folder = plan.folder
    return PlanPart(plan.encoder.columns, folder.n_queries(), folder.query_columns())


class _BatchWriter:
    """Generates the responses that a plan asks for, and commits each batch of them."""

    def __init__(self, plan: Plan, model: OpenModel, spare_bytes: float) -> None:
        assert isinstance(plan.encoder, ResponseEncoder)
        self._plan, self._encoder, self._model = plan, plan.encoder, model
        self._spare_bytes, folder = spare_bytes, plan.folder
        self._stored = StoredQueries(folder, plan.encoder, only=[])
        layout = (plan.request.readouts, plan.request.row_readouts, plan.request.attention)
        self._placer = Placer(plan.tilings, *layout, self._stored.partitions)
        self._lens = DeviceLens(model.lens, model.anatomy.device)
        top_k = min(TOP_K, model.anatomy.shape.n_vocab)
        kept = defaultdict[str, set[int]](set)
        for array in (array for array in model.captures if array.site != ATTENTION):
            kept[array.site].update(array.layers)
        self._generator = Generator(
            model.capturer.runner,
            plan.source.tokenizer,
            self._lens.logits,
            plan.encoder.decoding,
            {site: sorted(layers) for site, layers in kept.items()},
            partial(_summarise, files.top_k_to_store(folder, top_k) if folder.exists() else top_k),
            plan.options.partition_tokens,
        )

    def write(self, queries: list[EncodedQuery]) -> Iterator[int]:
        """Generate and store the queries' runs. Yield the number of them in each committed batch."""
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
            for (number, run), response in zip(keys[batch.requests], batch.responses, strict=True):
                responses[number][run] = response
            # Queries that cannot be run go with the batch before them.
            following = keys[batch.requests.stop][0] if keys[batch.requests.stop :] else len(queries)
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
        self._model.store_queries(plan)
        capturer = self._model.capturer
        predictor = Predictor(plan.folder, capturer.runner, self._lens)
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
        of_prompts = predictor.summarise(states, prompts.token_ids[predicted])()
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
