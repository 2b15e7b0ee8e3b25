"""L-BFGS for many independent problems that are cheaper to evaluate together than one by one."""

from collections import deque
from collections.abc import Callable

import numpy as np

from fcdb.analysis.statistics import Array

N_REMEMBERED = 10
# Near the optimum, rounding hides a loss's decrease. It may then rise by this share of itself.
_LOSS_ROUNDING = 1e-6
# From parameters (problem, parameter) and those problems' numbers to their losses and gradients.
Objective = Callable[[Array, Array], tuple[Array, Array]]


def minimise(
    objective: Objective,
    start: Array,
    *,
    tolerance: float,
    max_evaluations: int,
    precondition: Callable[[Array], Array] = lambda gradients: gradients,
) -> tuple[Array, Array]:
    """Minimise each problem from its row of `start`, and return the optima and which converged.

    Each call of `objective` advances every unfinished problem, by a new step or by shortening one
    that went too far. A problem is finished when its next step would lower its loss by less than
    about `tolerance`. `precondition` multiplies rows by an estimate of the inverse Hessian.
    """
    point, active = start.astype(np.float64), np.arange(len(start))
    optima, converged = point.copy(), np.zeros(len(start), bool)
    loss, gradient = objective(point, active)
    # Each entry has the steps, the changes of the gradients, and the inverses of their products.
    history: deque[tuple[Array, Array, Array]] = deque(maxlen=N_REMEMBERED)
    scale, length = np.ones(len(start)), np.ones(len(start))
    direction = -precondition(gradient)
    for _ in range(max_evaluations):
        slope = np.vecdot(gradient, direction)
        if (is_done := -slope <= 2 * tolerance).any():
            optima[active], converged[active[is_done]] = point, True
            if is_done.all():
                return optima, converged
            kept = ~is_done
            active, point, loss, gradient = active[kept], point[kept], loss[kept], gradient[kept]
            direction, slope, scale, length = (v[kept] for v in (direction, slope, scale, length))
            for number, (steps, changes, inverses) in enumerate(list(history)):
                history[number] = steps[kept], changes[kept], inverses[kept]
        step = length[:, None] * direction
        new_loss, new_gradient = objective(point + step, active)
        is_accepted = (new_loss <= loss + 1e-4 * length * slope) | (
            (new_loss <= loss + _LOSS_ROUNDING * abs(loss))
            & (np.vecdot(new_gradient, direction) <= -0.8 * slope)
        )
        change = new_gradient - gradient
        product = np.vecdot(step, change)
        is_convex = is_accepted & (product > 0)
        history.append((step, change, is_convex / np.where(is_convex, product, 1)))
        np.divide(product, np.vecdot(change, precondition(change)), out=scale, where=is_convex)
        # A step that is refused is cut to the minimum of the parabola through its two losses.
        excess = np.where(is_accepted, 1, new_loss - loss - length * slope)
        length = np.where(is_accepted, 1, length * (-length * slope / (2 * excess)).clip(0.01, 0.5))
        point[is_accepted] += step[is_accepted]
        loss[is_accepted], gradient[is_accepted] = new_loss[is_accepted], new_gradient[is_accepted]
        direction[is_accepted] = _direction(gradient, history, scale, precondition)[is_accepted]
    optima[active] = point
    return optima, converged


def _direction(
    gradient: Array,
    history: deque[tuple[Array, Array, Array]],
    scale: Array,
    precondition: Callable[[Array], Array],
) -> Array:
    """Return each problem's quasi-Newton step, by the two-loop recursion."""
    direction, shares = -gradient, []
    for step, change, inverse in reversed(history):
        shares.append(inverse * np.vecdot(step, direction))
        direction -= shares[-1][:, None] * change
    direction = scale[:, None] * precondition(direction)
    for (step, change, inverse), share in zip(history, reversed(shares), strict=True):
        direction += (share - inverse * np.vecdot(change, direction))[:, None] * step
    return np.asarray(direction)
