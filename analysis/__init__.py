"""Measures and statistics over stored activations. Nothing here needs the model or torch.

This namespace also offers the measures of the forced-completion study, which are defined in
`fcdb.studies.forced_completion.measures`.
"""

from importlib import import_module
from typing import Any

_STUDY = "fcdb.studies.forced_completion.measures"
_NAMES_BY_MODULE = {
    "fcdb.analysis.lens": ["apply_lens"],
    "fcdb.analysis.recovery": ["direction_difference", "ratio_of_means"],
    "fcdb.analysis.statistics": [
        "bootstrap_mean",
        "corrected",
        "grouped_t_test",
        "mann_whitney",
        "t_test",
        "wilcoxon",
    ],
    f"{_STUDY}.answers": ["commitment", "continuation_logprob", "knowledge", "logit_diff"],
    f"{_STUDY}.attention": ["attention_allocation"],
    f"{_STUDY}.baselines": ["bag_of_words"],
    f"{_STUDY}.controls": ["answer_imbalance", "control_verdict", "random_token_control"],
    f"{_STUDY}.geometry": ["displacements", "geometry", "isometry_tolerance", "trajectory_cos"],
    f"{_STUDY}.labels": ["independent_groups"],
    f"{_STUDY}.probes": [
        "headline_scheme",
        "label_swap_accuracy",
        "make_folds",
        "null_band",
        "probe",
    ],
    f"{_STUDY}.transfer": ["transfer"],
}
_MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    # Loaded on first use, because SciPy and scikit-learn take longer to import than a search takes.
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'fcdb.analysis' has no attribute {name!r}")
    return getattr(import_module(_MODULE_OF[name]), name)


def __dir__() -> list[str]:
    return __all__
