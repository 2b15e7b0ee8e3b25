"""The probe's logistic regression, fitted to many labelings of the same rows at once.

The rows are rotated onto their principal axes, which changes no fit and makes the Hessian nearly
diagonal. Newton-CG then advances every labeling with the same two matrix products.
"""

import numpy as np
from scipy import linalg

from fcdb.analysis.statistics import Array

MAX_NEWTON_STEPS = 60
MAX_CG_STEPS = 30
# A fit is done when a whole Newton step would lower its loss by less than about this.
TOLERANCE = 1e-4
# Each step's linear system is solved to this share of its squared residual.
CG_TOLERANCE = 0.03


def held_out_scores(train: Array, labelings: Array, test: Array, *, c: float) -> Array:
    """The log-odds (test row, labeling) of L2 logistic regressions with a free intercept.

    `train` has centred columns, `labelings` is (train row, labeling) of ±1, and `c` is
    scikit-learn's C.
    """
    train, test, variances = _on_principal_axes(train, test)
    train, test = (np.column_stack([rows, np.ones(len(rows))]) for rows in (train, test))
    penalty = np.append(np.full(len(variances), 1 / c), 0)
    parts = (train, labelings, penalty[:, None], np.append(variances, len(train))[:, None])
    return np.asarray(test @ _newton(*(part.astype(np.float32) for part in parts)))


def _on_principal_axes(train: Array, test: Array) -> tuple[Array, Array, Array]:
    """Both sets of rows on the axes that `train` spans, and its sum of squares along each."""
    is_wide = train.shape[0] < train.shape[1]
    gram = train @ train.T if is_wide else train.T @ train
    variances, axes = linalg.eigh(gram, overwrite_a=True, check_finite=False, driver="evd")
    kept = variances > 1e-6
    variances, axes = variances[kept], axes[:, kept]
    if is_wide:
        return axes * variances**0.5, test @ train.T @ axes / variances**0.5, variances
    return train @ axes, test @ axes, variances


def _newton(rows: Array, signs: Array, penalty: Array, variances: Array) -> Array:
    fitted = np.zeros((rows.shape[1], signs.shape[1]), np.float32)
    active, weights, margins = np.arange(signs.shape[1]), fitted.copy(), np.zeros_like(signs)
    for _ in range(MAX_NEWTON_STEPS):
        errors = _error_probability(margins)
        curvature = errors * (1 - errors)
        descent = rows.T @ (signs * errors) - penalty * weights
        diagonal = penalty + variances * curvature.mean(axis=0)
        step, shift = _conjugate_gradients(rows, curvature, penalty, descent, diagonal)
        gain = _dot(descent, step)
        shift *= signs
        length = _step_length(margins, shift, penalty * weights, penalty * step, step, gain)
        weights += length * step
        margins += length * shift
        is_open = gain > TOLERANCE
        # A fit that starts at its optimum stays at zero, so that rounding cannot break its ties.
        fitted[:, active[is_open]] = weights[:, is_open]
        if not is_open.any():
            break
        if not is_open.all():
            active, signs = active[is_open], signs[:, is_open]
            weights, margins = weights[:, is_open], margins[:, is_open]
    return fitted


def _conjugate_gradients(
    rows: Array, curvature: Array, penalty: Array, target: Array, diagonal: Array
) -> tuple[Array, Array]:
    """Each labeling's Newton step, and how it shifts the rows' scores."""
    step, shift = np.zeros_like(target), np.zeros_like(curvature)
    residual, direction = target.copy(), target / diagonal
    size = _dot(residual, direction)
    goal = CG_TOLERANCE * size
    for _ in range(MAX_CG_STEPS):
        scores = rows @ direction
        curved = rows.T @ (curvature * scores) + penalty * direction
        length = _ratio(size, _dot(direction, curved))
        step += length * direction
        shift += length * scores
        residual -= length * curved
        scaled = residual / diagonal
        previous, size = size, _dot(residual, scaled)
        if (size <= goal).all():
            break
        direction = scaled + _ratio(size, previous) * direction
    return step, shift


def _step_length(
    margins: Array, shift: Array, pull: Array, stiffness: Array, step: Array, gain: Array
) -> Array:
    """Near the minimum along the step: one secant update from the slopes at 0 and at 1."""
    slope = _dot(pull + stiffness, step) - _dot(_error_probability(margins + shift), shift)
    return np.asarray(_ratio(gain, gain + slope).clip(0, 2))


def _error_probability(margins: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(np.minimum(margins, 50))))


def _dot(first: Array, second: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->j", first, second))


def _ratio(above: Array, below: Array) -> Array:
    return np.asarray(np.divide(above, below, out=np.zeros_like(above), where=below > 0))
