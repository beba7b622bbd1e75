"""A guess at the final prices of the columns, which shortens searches and changes no total."""

from typing import Any, TypeAlias

import numpy as np

Matrix: TypeAlias = np.ndarray[Any, Any]

_COOLINGS = 9
_BALANCINGS = 15
_LOWEST_EXPONENT = -50.0  # No column's weight may vanish, and subnormal numbers are slow.


def estimated_prices(costs: Matrix, limit: float) -> Matrix:
    """Return prices in `[0, limit]` at which the rows of a square matrix want different columns.

    Each row spreads itself over the columns by a softmax, and the prices are set so that every
    column is wanted equally (Sinkhorn's iteration). The softmax is sharpened in stages.
    """
    approximate = costs.astype(np.float64)
    approximate = approximate - approximate.min(axis=1, keepdims=True)
    limit = min(limit, approximate.max(where=np.isfinite(approximate), initial=0.0))
    shares = np.minimum(approximate, limit) / (limit or 1.0)
    prices, temperature = np.zeros(len(costs)), 1.0
    for _ in range(_COOLINGS):
        temperature /= 3
        exponents = (shares + prices) / -temperature
        exponents -= exponents.max(axis=1, keepdims=True)
        weights = np.exp(np.maximum(exponents, _LOWEST_EXPONENT))
        appeal = np.ones(len(costs))
        for _ in range(_BALANCINGS):
            # Not `@`, whose threads take longer to wake than this takes.
            totals = np.einsum("ij,j->i", weights, appeal)
            appeal = 1 / np.einsum("ij,i->j", weights, 1 / totals)
        prices -= temperature * np.log(appeal)
    estimate: Matrix = np.minimum(prices - prices.min(), 1.0) * limit
    # Whole costs need whole prices for their sums to stay exact.
    if costs.dtype == object:
        return np.array([int(price) for price in estimate], object)
    if (costs == np.floor(costs)).all():
        np.floor(estimate, out=estimate)
    return estimate
