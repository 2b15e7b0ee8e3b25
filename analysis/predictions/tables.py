"""The tables `predictions` and `divergences`. `fcdb --help` imports this module."""

from typing import Any

from fcdb.store.tables import QueryCoverage, Table

TOP_K = 5


def _coverage(folder: Any) -> QueryCoverage | None:
    from fcdb.analysis.predictions.files import coverage

    return coverage(folder)


def _is_outdated(folder: Any, file: Any) -> bool:
    from fcdb.store.partition_tables import is_outdated

    return is_outdated(folder, file)


PREDICTIONS = Table(
    "predictions",
    """query_id:text run:text position:int logprob rank:int entropy
    top_token_ids:ids top_texts:texts top_logprobs:vector""",
    "fcdb predictions",
    grows=True,
    coverage=_coverage,
    is_outdated=_is_outdated,
)
DIVERGENCES = Table(
    "divergences",
    "other_experiment:text query_id:text run:text position:int kl kl_reverse logprob_change",
    "fcdb divergence",
    needs_other=True,
)
