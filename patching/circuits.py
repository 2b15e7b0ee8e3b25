"""Finding a circuit: score the edges on some prompts, and test the best edges on others."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse, stats

from fcdb.analysis.recovery import ratio_of_means
from fcdb.analysis.statistics import CONFIDENCE, MIN_QUERIES
from fcdb.errors import UsageError
from fcdb.model.backend import GradientBackend
from fcdb.model.wiring import Wiring
from fcdb.patching.circuit_tables import (
    ATTRIBUTION,
    INTEGRATED,
    RANDOM,
    Circuit,
    circuit_key,
)
from fcdb.patching.contrast import Contrast, PatchSetup
from fcdb.patching.edges import PromptPairs
from fcdb.patching.loaded_runs import prepare_backend
from fcdb.patching.options import CircuitOptions
from fcdb.patching.session import reopened, require_same_model
from fcdb.patching.setup import check_metrics, lengths_by_run
from fcdb.patching.sweeps import aligned_ids
from fcdb.patching.tables import EDGES, FAITHFULNESS
from fcdb.store.layout import Indices
from fcdb.store.lens import Values
from fcdb.store.materialize import Output, Part, due_parts, materialize, writing
from fcdb.store.results import final_file, part_name
from fcdb.store.selection import Selection
from fcdb.terminal import Reporter

N_RANDOM = 3
# When prompts are grouped to fit memory, this many values of the senders' outputs count as one
# extra token.
SENDER_VALUES = 2**17

Result = TypeVar("Result")


def find_circuit(
    setup: PatchSetup,
    query_ids: Sequence[str] | None,
    test_ids: Sequence[str] | None,
    options: CircuitOptions,
    reporter: Reporter,
) -> Circuit:
    """Score the model's edges and measure their faithfulness, reusing results that are stored.

    `query_ids` selects the queries, or all of them if it is None. Those in `test_ids`, by default
    about half at random, are held out to measure faithfulness, and the edges are scored on the
    rest.
    """
    chosen = setup.selection if query_ids is None else setup.selection.only(query_ids)
    contrast = replace(setup.by_position, metric=options.metric or setup.by_position.metric)
    folder = chosen.folder
    if chosen.queries.empty:
        raise UsageError("No stored query is selected, so there is no circuit. Check `--where`.")
    check_metrics(setup, chosen, options.metric, reporter.say)
    usable = chosen.only(aligned_ids(chosen.runs, contrast, reporter.say, setup.if_no_target))
    scored, held_out = _split(usable, contrast, test_ids, options.seed, reporter)
    sizes = None if options.sizes is None else sorted({*map(int, options.sizes)})
    scoring: dict[str, Any] = {"metric": contrast.metric, "steps": options.steps, "scored": scored}
    variant = contrast.variant("")
    scoring["contrast"] = [variant, contrast.readout] if variant else None
    testing = {"held_out": held_out, "sizes": sizes, "seed": options.seed}
    key = circuit_key(options.name)

    @cache
    def search() -> _Search:
        backend = held.enter_context(reopened(folder, options))
        readout = str(contrast.readout)
        n_tokens = lengths_by_run(usable.runs, readout)[contrast.source].astype(int)
        wiring, longest = backend.wiring(), (n_tokens.idxmax(), contrast.target, readout)
        prepare_backend(backend, usable, longest, reporter)
        return _Search(usable, backend, wiring, contrast, n_tokens, options, reporter)

    def score(output: Output) -> None:
        output.append(EDGES, search().edges(scored).assign(name=options.name))

    def test(output: Output) -> None:
        curves = search().faithfulness(held_out, edges.to_pandas(), sizes)
        output.append(FAITHFULNESS, curves.assign(name=options.name))

    parts = [Part(EDGES, key, scoring), Part(FAITHFULNESS, key, scoring | testing)]
    store = partial(materialize, folder, replace=options.replace, save=options.save)
    with ExitStack() as held:
        if options.save:
            held.enter_context(writing(folder, lambda: due_parts(folder, parts)))
        # The edges have a commit of their own, so that an interrupted call resumes after them.
        earlier_curves = final_file(folder, FAITHFULNESS.name, part_name(key))
        edges = store(parts[:1], score, deleting=[earlier_curves]).read(EDGES)
        result = store(parts[1:], test)
        curves = result.read(FAITHFULNESS)
    if not result.is_new:
        require_same_model(folder, options)
        reporter.say("This circuit is stored already.")
    return Circuit.of(edges, curves, scored, held_out)


def _split(
    usable: Selection,
    contrast: Contrast,
    test_ids: Sequence[str] | None,
    seed: int,
    reporter: Reporter,
) -> tuple[list[str], list[str]]:
    """Return the ids of the queries to score edges on, and of those to hold out for testing.

    Both lists are in storage order. `test_ids` are held out, or else about half at random, keeping
    together queries that share a text. A query that would leak a held-out prompt is in neither
    list. Raises UsageError if a list would be empty.
    """
    runs = usable.with_runs(*contrast.runs).tokens(["token_ids"])
    queries, ids = pd.factorize(runs["query_id"])
    # One query's prompt is often another's contrast prompt.
    texts, _ = pd.factorize(runs["token_ids"].map(lambda tokens: tokens.tobytes()))
    if test_ids is not None:
        is_held_out = ids.isin(test_ids)
        fault = "`--test` must select some of the queries that have both runs, and not all."
    else:
        has_text = sparse.coo_array((np.ones(len(runs)), (queries, texts))).tocsr()
        n_groups, groups = sparse.csgraph.connected_components(has_text @ has_text.T)
        is_held_out = np.random.default_rng(seed).permutation(n_groups)[groups] < n_groups // 2
        fault = (
            "No query can be held out, because all share a prompt or a contrast prompt. "
            "Ingest more, or choose the held-out ones with `--test`."
        )
    if is_held_out.all() or not is_held_out.any():
        raise UsageError(fault)
    # Held-out prompts must not be seen in scoring. A contrast prompt that both sets share is only a
    # baseline, so it leaks nothing.
    is_prompt, is_tested = (runs["run"] == contrast.source).to_numpy(), is_held_out[queries]
    is_seen = np.isin(texts, texts[is_prompt & is_tested])
    is_seen |= is_prompt & np.isin(texts, texts[is_tested])
    is_scored = ~is_held_out & ~np.isin(np.arange(len(ids)), queries[is_seen])
    if not is_scored.any():
        raise UsageError(
            "Every query that `--test` leaves has a held-out prompt as its prompt or its contrast "
            "prompt, so none can be scored. Hold such queries out together."
        )
    if n_shared := (~is_held_out & ~is_scored).sum():
        reporter.say(f"{n_shared:,} queries share a prompt with held-out ones, and are left out.")
    return ids[is_scored].tolist(), ids[is_held_out].tolist()


@dataclass(frozen=True)
class _Search:
    """A loaded model and its graph of edges, with the queries and options of a circuit search.

    `n_tokens` has each prompt's length by query id, for grouping the prompts to fit in memory.
    """

    selection: Selection
    backend: GradientBackend
    wiring: Wiring
    contrast: Contrast
    n_tokens: pd.Series
    options: CircuitOptions
    reporter: Reporter

    def _in_groups(
        self, label: str, ids: list[str], work: Callable[[PromptPairs], Result]
    ) -> Iterator[Result]:
        def on_group(some: slice) -> Result:
            result = work(
                PromptPairs(self.selection, self.backend, self.wiring, ids[some], self.contrast)
            )
            advance(len(ids[some]))
            return result

        backend = self.backend
        weight = 2 + len(self.wiring.senders) * backend.describe().shape.n_units // SENDER_VALUES
        with self.reporter.progress(f"{label} on {len(ids):,} queries", len(ids)) as advance:
            yield from backend.budget.in_groups((weight * self.n_tokens[ids]).tolist(), on_group)

    def edges(self, ids: list[str]) -> pd.DataFrame:
        """Score every edge on these queries by both methods, and return the rows of `edges`."""
        is_edge, n = self.wiring.is_edge, len(ids)

        def sums(pairs: PromptPairs) -> tuple[float, Values]:
            scores = np.stack(pairs.scores(self.options.steps))[:, :, is_edge].astype(np.float64)
            moments = np.stack([scores.sum(1), np.square(scores).sum(1)])
            return (pairs.model - pairs.contrast).sum(), moments

        gap, moments = 0.0, np.zeros((2, 2, is_edge.sum()))
        for of_group in self._in_groups(f"Scoring {is_edge.sum():,} edges", ids, sums):
            gap, moments = gap + of_group[0] / n, moments + of_group[1] / n
        reach = np.nan
        if n >= MIN_QUERIES:
            reach = stats.t.ppf((1 + CONFIDENCE) / 2, n - 1) / np.sqrt(n - 1)
        receivers, senders = np.nonzero(is_edge)
        names = {
            "sender": np.array(self.wiring.senders, object)[senders],
            "receiver": np.array(self.wiring.receivers, object)[receivers],
        }
        frames = []
        for method, effect, square in zip((ATTRIBUTION, INTEGRATED), *moments, strict=True):
            margin = reach * np.sqrt((square - effect**2).clip(0))
            figures = {
                "score": effect / (gap or np.nan),
                "rank": stats.rankdata(-np.abs(effect), "ordinal").astype(int),
                "effect": effect,
                "effect_low": effect - margin,
                "effect_high": effect + margin,
            }
            frames.append(pd.DataFrame(names | figures).assign(method=method, n=n))
        return pd.concat(frames)

    def faithfulness(
        self, ids: list[str], edges: pd.DataFrame, sizes: Sequence[int] | None
    ) -> pd.DataFrame:
        """Run circuits of each size on the queries `ids`, and return the rows of `faithfulness`.

        A circuit keeps the top edges by the `rank` in `edges`, for each `method` and for random
        rankings. `sizes` are numbers of edges, to which zero and the total are always added.
        """
        is_edge, rng = self.wiring.is_edge, np.random.default_rng(self.options.seed)
        n_edges = int(is_edge.sum())
        if sizes is None:
            sizes = [digit * 10**power for power in range(1, 9) for digit in (1, 2, 5)]
        sizes = sorted({0, *(size for size in sizes if size < n_edges), n_edges})
        rankings = {method: [rows["rank"].to_numpy()] for method, rows in edges.groupby("method")}
        rankings[RANDOM] = [1 + rng.permutation(n_edges) for _ in range(N_RANDOM)]
        circuits = pd.MultiIndex.from_product([rankings, sizes], names=["method", "n_edges"])

        def values(pairs: PromptPairs) -> Values:
            def of_top(size: int, ranks: Indices) -> Values:
                is_kept = is_edge.copy()
                is_kept[is_edge] = ranks <= size
                return pairs.circuit_values(is_kept)

            ends = {size: of_top(size, rankings[RANDOM][0]) for size in (0, n_edges)}
            found = [
                ends[size] if size in ends else np.mean([of_top(size, r) for r in rankings[m]], 0)
                for m, size in circuits
            ]
            return np.stack([pairs.model, pairs.contrast, *found])

        measured = np.concatenate([*self._in_groups("Trying circuits", ids, values)], 1)
        model, contrast, kept = measured[0], measured[1], measured[2:]
        effects = xr.DataArray(kept - contrast, dims=("circuit", "query"))
        interval = ratio_of_means(effects, xr.DataArray(model - contrast, dims="query"))
        return circuits.to_frame(index=False).assign(
            faithfulness=(kept - contrast).mean(1) / ((model - contrast).mean() or np.nan),
            low=interval["low"].values,
            high=interval["high"].values,
            metric=self.contrast.metric,
            value=kept.mean(1),
            model=model.mean(),
            contrast=contrast.mean(),
            n=len(ids),
        )
