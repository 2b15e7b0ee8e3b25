"""Measures and statistics over stored activations. Nothing here needs the model or torch."""

from fcdb.analysis.behaviour import continuation_logprob
from fcdb.analysis.commitment import commitment, logit_diff
from fcdb.analysis.geometry import displacements, geometry, trajectory_cos
from fcdb.analysis.lens import apply_lens

__all__ = [
    "apply_lens",
    "commitment",
    "continuation_logprob",
    "displacements",
    "geometry",
    "logit_diff",
    "trajectory_cos",
]
