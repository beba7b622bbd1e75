"""The arithmetic that rules share: moving averages, and the precision that they are kept in."""

from typing import Any

from optimcore import tree
from optimcore.namespace import (
    Array,
    Scalar,
    array_namespace,
    astype,
    at_least_float32,
    dtype_name,
    is_16_bit,
    is_complex,
    is_known_zero,
    is_number,
)
from optimcore.tree import Tree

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


def times(factor: Scalar, x: Array) -> Array:
    """Return `factor * x`, at least in float32, and no wider because `factor` is."""
    x = at_least_float32(x)
    return (factor if is_number(x) else astype(factor, x.dtype)) * x


def abs_square(x: Array) -> Array:
    """Return `|x|**2`, which is real, at least in float32."""
    if is_complex(x):
        xp = array_namespace(x)
        return abs_square(xp.real(x)) + abs_square(xp.imag(x))
    x = at_least_float32(x)
    return x * x


def moving_average(average: Tree, latest: Tree, decay: Scalar) -> Tree:
    """Return `decay * average + (1 - decay) * latest`."""
    weight = 1 - decay
    return tree.map(lambda old, new: times(decay, old) + times(weight, new), average, latest)


def moving_mean_square(average: Tree, latest: Tree, decay: Scalar) -> Tree:
    """Return `decay * average + (1 - decay) * |latest|**2`."""
    return moving_average(average, tree.map(abs_square, latest), decay)


def bias_correction(moment: Tree, decay: Scalar, count: Scalar) -> Tree:
    """Return `moment / (1 - decay**count)`, which undoes an average's start from zero."""
    correction = 1 / (1 - decay**count)
    return tree.map(lambda x: times(correction, x), moment)


def divide_by_root(numerator: Tree, square: Tree, eps: Scalar, eps_root: Scalar) -> Tree:
    """Return `numerator / (sqrt(square + eps_root) + eps)`."""
    xp = array_namespace(square)

    def divided(x: Array, v: Array) -> Array:
        root = xp.sqrt(v if is_known_zero(eps_root) else v + eps_root)
        return at_least_float32(x) / (root if is_known_zero(eps) else root + eps)

    return tree.map(divided, numerator, square)
