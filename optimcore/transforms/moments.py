"""The arithmetic that rules share: moving averages, and the precision that they are kept in."""

from typing import Any

from optimcore import tree
from optimcore.arrays.namespace import (
    Array,
    Scalar,
    array_namespace,
    at_least_float32,
    dtype_name,
    is_16_bit,
    is_complex,
    is_known_zero,
    is_number,
)
from optimcore.tree import Tree
from optimcore.tree.averages import abs_square as abs_square
from optimcore.tree.averages import bias_correction as bias_correction
from optimcore.tree.averages import moving_average as moving_average
from optimcore.tree.averages import times as times

_REAL_PART_DTYPES = {"complex64": "float32", "complex128": "float64"}


def init_moment(params: Tree, dtype: Any = None) -> Tree:
    """Return zeros like `params`: in `dtype` if it is given, and otherwise at least float32."""

    def zeros(param: Array) -> Array:
        return tree.zeros_like(param, "float32" if dtype is None and is_16_bit(param) else dtype)

    return tree.map(zeros, params)


def init_magnitude(params: Tree, value: Scalar = 0.0) -> Tree:
    """Return state for squares or absolute values, which are real even for complex parameters."""

    def filled(param: Array) -> Array:
        dtype = _REAL_PART_DTYPES[dtype_name(param.dtype)] if is_complex(param) else None
        zeros = init_moment(param, dtype)
        if is_known_zero(value):
            return zeros
        return value if is_number(zeros) else array_namespace(zeros).full_like(zeros, value)

    return tree.map(filled, params)


def moving_mean_square(average: Tree, latest: Tree, decay: Scalar) -> Tree:
    """Return `decay * average + (1 - decay) * |latest|**2`."""
    return moving_average(average, tree.map(abs_square, latest), decay)


def divide_by_root(numerator: Tree, square: Tree, eps: Scalar, eps_root: Scalar) -> Tree:
    """Return `numerator / (sqrt(square + eps_root) + eps)`."""
    xp = array_namespace(square)

    def divided(x: Array, v: Array) -> Array:
        root = xp.sqrt(v if is_known_zero(eps_root) else v + eps_root)
        return at_least_float32(x) / (root if is_known_zero(eps) else root + eps)

    return tree.map(divided, numerator, square)
