"""The jobs that `analyze` runs, each with the tables it fills and reads, and its parameters."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fcdb.analysis import statistics
from fcdb.analysis.jobs import Context, Frames, Job
from fcdb.analysis.probes import cross_validation, logistic
from fcdb.store.tables import TABLES
from fcdb.studies.forced_completion.comparisons import (
    corridors_job,
    deep_neutral_job,
    knowledge_curve_job,
    probe_curves_job,
    tests_job,
)
from fcdb.studies.forced_completion.findings.questions import findings_job
from fcdb.studies.forced_completion.measures import controls, labels, probes
from fcdb.studies.forced_completion.patch_summaries import patch_summaries_job
from fcdb.studies.forced_completion.per_layer import probes_job, transfer_job
from fcdb.studies.forced_completion.per_query import PER_QUERY_TABLES, per_query_job
from fcdb.studies.forced_completion.selection import study_selection
from fcdb.studies.forced_completion.summaries import (
    CURVE_TABLES,
    curves_job,
    knowledge_job,
    verdicts_job,
)
from fcdb.studies.forced_completion.tables import PATCH_SUMMARIES


def _job(
    run: Callable[[Context, Sequence[str]], Iterator[Frames]],
    tables: Sequence[str],
    parameters: dict[str, Any] | None = None,
    **options: Any,
) -> Job:
    return Job(
        run, [TABLES[name] for name in tables], parameters or {}, select=study_selection, **options
    )


_RESAMPLING = {
    "seed": statistics.SEED,
    "resamples": statistics.N_RESAMPLES,
    "confidence": statistics.CONFIDENCE,
    "max_hidden_variance": labels.MAX_HIDDEN_VARIANCE,
    "min_queries": statistics.MIN_QUERIES,
}
_PROBING = _RESAMPLING | {
    "folds": cross_validation.N_FOLDS,
    "max_group_share": cross_validation.MAX_GROUP_SHARE,
    "C": logistic.C,
    "max_iterations": logistic.MAX_ITERATIONS,
}
_TRANSFER = _PROBING | {"variance_inflation": cross_validation.VARIANCE_INFLATION}
_VERDICT = _RESAMPLING | {
    "min_depth": controls.MIN_DEPTH,
    "margin": controls.EQUIVALENCE_MARGIN,
    "max_imbalance": controls.MAX_IMBALANCE,
}
JOBS = (
    _job(per_query_job, tuple(PER_QUERY_TABLES), separable=True),
    _job(
        probes_job,
        ("probes", "probe_scores", "probe_directions", "probe_null", "probe_baseline"),
        _PROBING | {"swaps": probes.N_SWAPS},
    ),
    _job(transfer_job, ("transfer", "transfer_gap"), _TRANSFER),
    _job(knowledge_job, ("knowledge",), needs=("behaviour",)),
    _job(curves_job, ("curves",), _RESAMPLING, needs=(*CURVE_TABLES, "knowledge")),
    _job(tests_job, ("tests",), _TRANSFER, needs=(*CURVE_TABLES, "transfer", "transfer_gap")),
    _job(verdicts_job, ("verdicts",), _VERDICT, needs=("behaviour", "controls", "knowledge")),
    _job(knowledge_curve_job, ("knowledge_curve",), _RESAMPLING, needs=("commitment",)),
    _job(
        probe_curves_job,
        ("probe_curves",),
        _RESAMPLING,
        needs=("probes", "probe_scores", "knowledge"),
    ),
    _job(corridors_job, ("corridors",), _TRANSFER, needs=("knowledge",)),
    _job(deep_neutral_job, ("deep_neutral",), _RESAMPLING, needs=(*CURVE_TABLES, "tests")),
    _job(patch_summaries_job, PATCH_SUMMARIES, _RESAMPLING, needs=("patching",), summarises=True),
    _job(
        findings_job,
        ("findings",),
        _RESAMPLING | {"alpha": statistics.ALPHA},
        needs=(
            *("behaviour", "attention", "controls", "curves", "verdicts"),
            *("probe_null", "probe_scores", "transfer_gap", "patch_tests"),
            *("probes", "probe_baseline", "patching", "cross_transfer"),
            *("paper_attention", "knowledge_curve", "corridors", "deep_neutral"),
            *("patch_curves", "generation_curves"),
        ),
    ),
)
