"""Comparisons of estimates with known means, by their own standard error."""

import numpy as np

# A fair estimate strays this far once in 150,000 comparisons.
STANDARD_ERRORS = 4.5


def assert_mean_is(estimates, expected):
    """Check estimates, one a row, and that they are tight enough to tell a wrong sign or factor."""
    estimates = np.asarray(estimates)
    assert estimates.shape[1:] == np.shape(expected)
    bound = STANDARD_ERRORS * estimates.std(0, ddof=1) / np.sqrt(len(estimates))
    np.testing.assert_array_less(abs(estimates.mean(0) - expected), bound)
    assert np.max(bound) < 0.4 * np.max(np.abs(expected))


def variance(estimates):
    return np.var(estimates, axis=0).sum()
