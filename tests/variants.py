"""Leaving the variants of a test that repeat another's path to `make test-all`."""

import pytest


def with_exhaustive(values, *rarely_run):
    """Return parameters for `values`, of which those in `rarely_run` are marked `exhaustive`."""
    assert set(rarely_run) < set(values)
    return [
        pytest.param(value, marks=pytest.mark.exhaustive) if value in rarely_run else value
        for value in values
    ]
