"""Numbers that a rule keeps for the whole tree, and the sums that they are made from."""

import numpy as np

from optimcore import tree
from optimcore.arrays.memory import place_of
from optimcore.arrays.namespace import (
    Array,
    Scalar,
    Symbolic,
    array_namespace,
    astype,
    at_least_float32,
    dtype_name,
    is_complex,
    is_number,
)
from optimcore.transforms.moments import abs_square, times
from optimcore.tree import Tree


def init_scalar(params: Tree, value: Scalar = 0.0, shape: tuple[int, ...] = ()) -> Array:
    """Return `value` beside `params`, as a real array: float32 unless a parameter is wider."""
    arrays = [leaf for leaf in tree.leaves(params) if not is_number(leaf)]
    if not arrays:
        return np.full(shape, value) if shape else value
    xp = array_namespace(arrays)
    is_wide = any(dtype_name(x.dtype) in ("float64", "complex128") for x in arrays)
    dtype = xp.float64 if is_wide else xp.float32
    if isinstance(arrays[0], Symbolic):  # A wrapper is restarting the rule within a step.
        zeros = xp.zeros(shape, dtype=dtype)
    else:
        zeros = place_of(arrays[0]).zeros(shape, dtype)
    return zeros + astype(value, dtype)


def snapshot(params: Tree) -> Tree:
    """Return a copy, at least in float32, that the caller's in-place updates will not reach."""
    return tree.map(lambda p: times(1.0, p), params)


def scaled(factor: Scalar, vector: Tree) -> Tree:
    """Return `factor * vector`, leaf by leaf as `times` does."""
    return tree.map(lambda x: times(factor, x), vector)


def difference(first: Tree, second: Tree) -> Tree:
    """Return `first - second`, at least in float32."""
    return tree.map(lambda x, y: at_least_float32(x) - at_least_float32(y), first, second)


def dot(first: Tree, second: Tree) -> Scalar:
    """Return the inner product of two trees. A complex number counts as two real ones."""

    def product(x: Array, y: Array) -> Array:
        xp = array_namespace(x)
        if is_complex(x):
            return xp.real(xp.conj(x) * y)
        return at_least_float32(x) * at_least_float32(y)

    return tree.sum(tree.map(product, first, second))


def squared_norm(vector: Tree) -> Scalar:
    """Return `dot(vector, vector)`."""
    return tree.sum(tree.map(abs_square, vector))


def l1_norm(vector: Tree) -> Scalar:
    """Return the sum of the absolute values."""
    return tree.sum(tree.map(abs, vector))


def ratio(numerator: Scalar, denominator: Scalar, negligible: float = 0.0) -> Scalar:
    """Return the quotient, or 0 where the denominator is at most `negligible`. NaN stays NaN."""
    xp = array_namespace(numerator, denominator)
    vanishes = denominator <= negligible
    return xp.where(vanishes, 0.0, numerator / xp.where(vanishes, 1.0, denominator))
