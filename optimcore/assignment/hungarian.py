"""The assignment problem for a matrix of any library. SciPy solves it, on the host."""

import functools
import importlib
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import array_api_compat
import numpy as np

from optimcore.arrays.memory import place_of, to_numpy
from optimcore.arrays.namespace import Array, dtype_name, holds_reals, is_array

Matrix: TypeAlias = np.ndarray[Any, Any]
Indices: TypeAlias = np.ndarray[Any, Any]

# The solver adds up a few differences of costs, and float64 holds integers up to 2**53.
_EXACT_RANGE = 2**50
# With forbidden pairs, it may add up one difference for each row.
_HEADROOM = 2.0**32


def base_hungarian_algorithm(cost_matrix: Array) -> tuple[Array, Array]:
    """Return the `min(n, m)` pairs `(i, j)` that minimize `cost_matrix[i, j].sum()`.

    No row and no column is used twice. The pairs come with `i` ascending, as SciPy's do.

    Args:
        cost_matrix: Real costs of shape `(n, m)`. Integers are compared exactly, and `inf`
            forbids a pair. To maximize, negate them.

    Returns:
        The rows and the columns, as integers in the library and on the device of `cost_matrix`.

    Raises:
        ValueError: A cost is NaN or `-inf`, every assignment has a forbidden pair, or integer
            costs span `2**50` or more.
    """
    return _assign(cost_matrix, lambda rows, columns, shape: np.argsort(rows))


def hungarian_algorithm(cost_matrix: Array) -> tuple[Array, Array]:
    """Return the pairs of `base_hungarian_algorithm`, in the order of optax's function.

    That is `j` ascending for a square matrix, `i` descending for a wide one, and `j` descending
    for a tall one. The argument is the same.
    """

    def order(rows: Indices, columns: Indices, shape: tuple[int, ...]) -> Indices:
        height, width = shape
        return np.argsort(columns if height == width else -rows if height < width else -columns)

    return _assign(cost_matrix, order)


def _assign(cost_matrix: Array, order: Callable[..., Indices]) -> tuple[Array, Array]:
    if not is_array(cost_matrix):
        raise TypeError(
            f"cost_matrix must be an array, not {type(cost_matrix).__name__}; "
            "convert it with asarray()"
        )
    if cost_matrix.ndim != 2:
        raise ValueError(f"cost_matrix must have two axes, not shape {tuple(cost_matrix.shape)}")
    if not holds_reals(cost_matrix):
        raise TypeError(f"cost_matrix must hold real numbers, not {dtype_name(cost_matrix.dtype)}")

    if array_api_compat.is_jax_array(cost_matrix):
        jax = importlib.import_module("jax")
        if isinstance(cost_matrix, jax.core.Tracer):
            return _assign_when_known(jax, cost_matrix, order)
    rows, columns = _pairs(to_numpy(cost_matrix), order, np.intp)
    place = place_of(cost_matrix)
    return place.copy(rows), place.copy(columns)


def _assign_when_known(
    jax: Any, tracer: Array, order: Callable[..., Indices]
) -> tuple[Array, Array]:
    """Have JAX call us back, once it has the costs."""
    # int32, since the callback may run on a thread that is not in the caller's 64-bit mode.
    indices = jax.ShapeDtypeStruct((min(tracer.shape),), np.int32)
    solve = functools.partial(_pairs, order=order, dtype=np.int32)
    costs = jax.lax.stop_gradient(tracer)
    rows, columns = jax.pure_callback(solve, (indices, indices), costs, vmap_method="sequential")
    return rows.astype(int), columns.astype(int)


def _pairs(costs: Matrix, order: Callable[..., Indices], dtype: Any) -> tuple[Indices, Indices]:
    from scipy.optimize import linear_sum_assignment  # Importing it takes longer than all of ours.

    costs = _as_float64(np.asarray(costs))
    try:
        rows, columns = linear_sum_assignment(costs)
    except ValueError as error:
        raise ValueError(
            "cost_matrix has no assignment of finite cost: too many pairs are forbidden by inf; "
            "give some of them a large finite cost"
        ) from error
    positions = order(rows, columns, costs.shape)
    return rows[positions].astype(dtype), columns[positions].astype(dtype)


def _as_float64(costs: Matrix) -> Matrix:
    """Return costs with the same best pairs, whose sums neither overflow nor round integers."""
    if costs.size and costs.dtype.kind in "iu":
        lowest, highest = int(costs.min()), int(costs.max())
        if highest - lowest >= _EXACT_RANGE:
            raise ValueError(
                f"cost_matrix has integers from {lowest} to {highest}, and float64 adds them "
                "exactly only within a span below 2**50; scale them down, or convert them to "
                "floats to accept rounding"
            )
        costs = costs.astype(f"{costs.dtype.kind}8") - lowest
    costs = costs.astype(np.float64)
    if not (is_valid := costs > -math.inf).all():
        row, column = np.argwhere(~is_valid)[0]
        raise ValueError(
            f"cost_matrix[{row}, {column}] is {costs[row, column]}, but a cost must be finite, "
            "or inf to forbid the pair"
        )
    largest = np.abs(costs).max(where=costs < math.inf, initial=0.0)
    return costs / _HEADROOM if largest > np.finfo(np.float64).max / _HEADROOM else costs
