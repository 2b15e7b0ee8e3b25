"""Measures and statistics over stored activations. Nothing here needs the model or torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fcdb.analysis.attention import attention_allocation
    from fcdb.analysis.behaviour import continuation_logprob
    from fcdb.analysis.controls import answer_imbalance, control_verdict, random_token_control
    from fcdb.analysis.divergence import displacements, geometry, isometry_tolerance, trajectory_cos
    from fcdb.analysis.groups import independent_groups
    from fcdb.analysis.kappa import commitment, logit_diff
    from fcdb.analysis.known_facts import knowledge
    from fcdb.analysis.lens import apply_lens
    from fcdb.analysis.probes.baselines import bag_of_words
    from fcdb.analysis.probes.cross_domain import transfer
    from fcdb.analysis.probes.fitting import probe
    from fcdb.analysis.probes.folds import headline_scheme, make_folds
    from fcdb.analysis.probes.label_swaps import label_swap_accuracy, null_band
    from fcdb.analysis.recovery import direction_difference, ratio_of_means
    from fcdb.analysis.statistics import (
        bootstrap_mean,
        corrected,
        grouped_t_test,
        mann_whitney,
        t_test,
        wilcoxon,
    )

__all__ = [
    "answer_imbalance",
    "apply_lens",
    "attention_allocation",
    "bag_of_words",
    "bootstrap_mean",
    "commitment",
    "continuation_logprob",
    "control_verdict",
    "corrected",
    "direction_difference",
    "displacements",
    "geometry",
    "grouped_t_test",
    "headline_scheme",
    "independent_groups",
    "isometry_tolerance",
    "knowledge",
    "label_swap_accuracy",
    "logit_diff",
    "make_folds",
    "mann_whitney",
    "null_band",
    "probe",
    "random_token_control",
    "ratio_of_means",
    "t_test",
    "trajectory_cos",
    "transfer",
    "wilcoxon",
]
_MODULES = {
    "attention": ["attention_allocation"],
    "behaviour": ["continuation_logprob"],
    "controls": ["answer_imbalance", "control_verdict", "random_token_control"],
    "divergence": ["displacements", "geometry", "isometry_tolerance", "trajectory_cos"],
    "groups": ["independent_groups"],
    "kappa": ["commitment", "logit_diff"],
    "known_facts": ["knowledge"],
    "lens": ["apply_lens"],
    "probes.baselines": ["bag_of_words"],
    "probes.cross_domain": ["transfer"],
    "probes.fitting": ["probe"],
    "probes.folds": ["headline_scheme", "make_folds"],
    "probes.label_swaps": ["label_swap_accuracy", "null_band"],
    "recovery": ["direction_difference", "ratio_of_means"],
    "statistics": [
        "bootstrap_mean",
        "corrected",
        "grouped_t_test",
        "mann_whitney",
        "t_test",
        "wilcoxon",
    ],
}


def __getattr__(name: str) -> Any:
    # Loaded on first use, because SciPy and scikit-learn take longer to import than a search takes.
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"fcdb.analysis.{module}"), name)
    raise AttributeError(f"module 'fcdb.analysis' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
