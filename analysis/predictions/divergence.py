"""The KL divergence between two experiments' next-token distributions, on the same tokens."""

from collections.abc import Iterator
from functools import partial
from os.path import commonprefix

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fcdb.analysis.predictions.distributions import DIVERGENCE_TYPE, Records, diverge
from fcdb.analysis.predictions.tables import DIVERGENCES
from fcdb.analysis.predictions.tokens import (
    RUN_COLUMNS,
    RUN_KEYS,
    LastLayer,
    RunTokens,
    SharedPrefixes,
    selected_partitions,
)
from fcdb.errors import NotApplicableError, SettingsMismatchError, UsageError
from fcdb.store.folder import ExperimentFolder
from fcdb.store.layout import Indices
from fcdb.store.lens import Lens, load_lens
from fcdb.store.token_scan import row_numbers
from fcdb.store.view import View
from fcdb.terminal import Reporter


class Divergence:
    """The runs of a view that another experiment also has, matched by query id and run name."""

    def __init__(self, view: View, other: ExperimentFolder) -> None:
        self._view, self._folder, self._other = view, view.folder, other
        self._names = f"{view.folder.name!r} and {other.name!r}"
        if other.name == view.folder.name:
            raise UsageError("Name two different experiments, such as a model and its fine-tune.")
        own, others = (
            folder.runs(folder.committed(), [*RUN_KEYS, "partition"])
            for folder in (view.folder, other)
        )
        matches = row_numbers(own, others)
        is_matched = matches >= 0
        if not is_matched.any():
            raise NotApplicableError(
                f"{self._names} have no query with the same id and run. Ingest the same queries "
                "in both."
            )
        self._runs = own.filter(is_matched)
        self._other_partitions = np.asarray(others["partition"])[matches[is_matched]]
        self._own_partitions = np.asarray(self._runs["partition"])
        self.partitions = sorted({*selected_partitions(view)} & {*self._own_partitions.tolist()})
        n_shared, n_own, n_others = (
            len(pc.unique(runs["query_id"])) for runs in (self._runs, own, others)
        )
        self.counts = {
            "n_queries": n_shared,
            "n_only_in_first": n_own - n_shared,
            "n_only_in_second": n_others - n_shared,
        }

    @property
    def notes(self) -> list[str]:
        """A sentence for each experiment that has queries which the other lacks."""
        counts = self.counts["n_only_in_first"], self.counts["n_only_in_second"]
        return [
            f"{count:,} queries that only {folder.name!r} has are left out."
            for folder, count in zip((self._folder, self._other), counts, strict=True)
            if count
        ]

    def _matched(self, partition: int) -> RunTokens:
        """Return the tokens of those runs of a partition that the other experiment has."""
        runs = RunTokens.of(self._folder, partition).runs
        matched = self._runs.filter(self._own_partitions == partition)
        return RunTokens(runs.take(row_numbers(matched, runs)))

    def _pairs(self) -> Iterator[tuple[RunTokens, RunTokens, Indices]]:
        """Yield each partition's selected runs in both experiments, and the selected rows.

        Raise SettingsMismatchError at a run whose tokens differ.
        """
        for number in self.partitions:
            tokens = self._matched(number)
            selected_runs = np.unique(tokens.owners[tokens.selected(self._view)])
            tokens = RunTokens(tokens.runs.take(selected_runs))
            holders = np.unique(self._other_partitions[self._own_partitions == number]).tolist()
            others = self._other.runs(holders, RUN_COLUMNS, pc.unique(tokens.runs["query_id"]))
            other_tokens = RunTokens(others.take(row_numbers(tokens.runs, others)))
            self._require_same_tokens(tokens, other_tokens)
            yield tokens, other_tokens, tokens.selected(self._view)

    def _require_same_tokens(self, tokens: RunTokens, others: RunTokens) -> None:
        if np.array_equal(tokens.lengths, others.lengths) and np.array_equal(
            tokens.token_ids, others.token_ids
        ):
            return
        for run, other in zip(tokens.runs.to_pylist(), others.runs.to_pylist(), strict=True):
            if run["token_ids"] != other["token_ids"]:
                position = len(commonprefix([run["token_ids"], other["token_ids"]]))  # noqa: RUF071
                raise SettingsMismatchError(
                    f"{self._names} have different tokens in the run {run['run']!r} of query "
                    f"{run['query_id']!r}, from position {position}. Ingest the same texts in "
                    "both, with the same `--template`, `--bos` and `--max-tokens`. Pairs also "
                    "need `--no-control`, because each model has its own control tokens. Or leave "
                    "that run out with `--run` or `--where`."
                )

    def _lenses(self) -> list[Lens]:
        """Return both experiments' lenses, or raise if their vocabularies differ."""
        lenses = [load_lens(folder.lens_folder) for folder in (self._folder, self._other)]
        own, others = (lens.vocabulary for lens in lenses)
        if own == others:
            return lenses
        if len(own) != len(others):
            difference = f"they have {len(own):,} and {len(others):,} tokens"
        else:
            token = len(commonprefix([own, others]))  # noqa: RUF071
            difference = (
                f"token {token} is {own[token]!r} in one and {others[token]!r} in the other"
            )
        raise SettingsMismatchError(
            f"{self._names} have different vocabularies: {difference}. A KL divergence needs the "
            "same one. To compare their layers instead, use `fcdb compare`."
        )

    def computed(self, reporter: Reporter) -> Iterator[pa.Table]:
        """Yield the rows of `divergences` for the selected tokens, a partition at a time."""
        lenses, layers = self._lenses(), [LastLayer(self._folder), LastLayer(self._other)]
        for _ in self._pairs():  # Different tokens are refused before the slow part.
            pass
        prefixes = SharedPrefixes(self._folder, self.partitions, DIVERGENCE_TYPE)

        def compute(sides: list[RunTokens], rows: Indices) -> Records:
            states = [layer.before(side, rows) for layer, side in zip(layers, sides, strict=True)]
            return diverge(lenses, states, sides[0].token_ids[rows])

        with reporter.progress(f"{self._folder.name}: divergence", len(self.partitions)) as advance:
            for tokens, other_tokens, rows in self._pairs():
                distinct, sources = tokens.distinct(rows)
                records = prefixes.records(
                    tokens, distinct, partial(compute, [tokens, other_tokens])
                )
                values = {name: pa.array(records[name]) for name in DIVERGENCE_TYPE.names or ()}
                table = tokens.table(rows, values, sources)
                names = pa.repeat(self._other.name, len(table))
                yield table.add_column(0, "other_experiment", names).cast(DIVERGENCES.schema)
                advance(1)

    def selected(self, stored: pa.Table) -> pa.Table:
        """Return those of the pair's stored rows of `divergences` that the view selects."""
        firsts = np.flatnonzero(np.asarray(stored["position"]) == 0)
        lengths = pa.array(np.diff(firsts, append=len(stored)))
        tokens = RunTokens(stored.select(RUN_KEYS).take(firsts).append_column("n_tokens", lengths))
        return stored.take(tokens.selected(self._view))
