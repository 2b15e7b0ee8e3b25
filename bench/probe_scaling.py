"""How a fold's probe and its 199 permutations grow with the queries, beside their arithmetic."""

import argparse
import time
from unittest import mock

import numpy as np
from threadpoolctl import threadpool_limits

from fcdb.analysis.probes.logistic import MAX_ROWS_PER_UNIT, Logistic, Ridge

N_LABELINGS = 200


def measure(n: int, d: int) -> tuple[float, float, float]:
    """Return one fold's CPU time, its mean iterations, and its floating-point operations.

    The states are random, with 64 strong directions. The operations are those that
    docs/study/probes.md gives.
    """
    rng = np.random.default_rng(0)
    states = rng.normal(size=(n, d)) + rng.normal(size=(n, 64)) @ rng.normal(size=(64, d)) / 4
    labelings, steps, smoother = rng.random((N_LABELINGS, n)) < 0.5, [], Ridge.smoother

    def counting(ridge, dtype):
        smooth = smoother(ridge, dtype)
        return lambda targets: steps.append(len(targets)) or smooth(targets)

    with mock.patch.object(Ridge, "smoother", counting):
        started = time.process_time()
        training_set = Logistic(states)
        training_set.fit(labelings[0])
        training_set.fit_predict(labelings[1:], states[: n // 4])
        taken = time.process_time() - started
    if n <= MAX_ROWS_PER_UNIT * d:
        operations = n**2 * d + n**3 + sum(steps) * 2 * n**2
    else:
        operations = 3 * n * d**2 + 2 * d**3 / 3 + sum(steps) * 4 * n * d
    return taken, sum(steps) / N_LABELINGS, operations


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--units", type=int, default=4096)
    parser.add_argument("--pairs", type=int, nargs="+", default=[300, 3000])
    options = parser.parse_args()
    with threadpool_limits(1):
        measure(100, options.units)  # The first call loads BLAS.
        results = [measure(2 * pairs * 4 // 5, options.units) for pairs in options.pairs]
    for pairs, (taken, iterations, operations) in zip(options.pairs, results, strict=True):
        print(
            f"{pairs:,} pairs: {taken:.2f} s and {iterations:.0f} iterations, which is "
            f"{taken / results[0][0]:.0f} times the first time for "
            f"{operations / results[0][2]:.0f} times the arithmetic"
        )
