"""Trees as vectors of one real space, in which a complex number is two coordinates."""

from typing import Any

from optimcore import tree
from optimcore.arrays.memory import place_of
from optimcore.arrays.namespace import (
    Array,
    Scalar,
    array_namespace,
    dtype_beside,
    dtype_name,
    is_complex,
)
from optimcore.arrays.namespace import at_least_float32 as widened
from optimcore.transforms.moments import times
from optimcore.tree import Tree


def dot(x: Tree, y: Tree) -> Scalar:
    """Return the real part of the inner product, at least in float32."""
    xp = array_namespace(x, y)

    def summed(a: Array, b: Array) -> Scalar:
        if is_complex(a) or is_complex(b):
            return xp.sum(xp.real(xp.conj(a) * b))
        return xp.sum(widened(a) * widened(b))

    return sum(tree.leaves(tree.map(summed, x, y)), 0.0)


def scaled(factor: Scalar, x: Tree) -> Tree:
    """Return `factor * x`, in new arrays that are no wider because `factor` is."""
    return tree.map(lambda leaf: times(factor, leaf), x)


def add_scaled(x: Tree, factor: Scalar, y: Tree) -> Tree:
    """Return `x + factor * y`."""
    return tree.map(lambda a, b: widened(a) + times(factor, b), x, y)


def copied(x: Tree) -> Tree:
    """Return a copy, at least in float32, that stays as it is if the caller refills `x`."""
    return scaled(1.0, x)


def coordinate_zeros(params: Tree, shape: tuple[int, ...]) -> Array:
    """Return zeros beside `params`, in the dtype of their inner product."""
    leaves = [array_namespace(x).asarray(x) if type(x) is float else x for x in tree.leaves(params)]
    if not leaves:
        return array_namespace().zeros(shape)
    is_double = any(dtype_name(x.dtype) in ("float64", "complex128") for x in leaves)
    dtype: Any = dtype_beside(leaves[0], "float64" if is_double else "float32")
    return place_of(leaves[0]).zeros(shape, dtype)


def stacked_zeros(params: Tree, rows: int) -> Tree:
    """Return room for `rows` vectors like `params`, along a new first axis."""

    def zeros(param: Array) -> Array:
        param = widened(array_namespace(param).asarray(param) if type(param) is float else param)
        return place_of(param).zeros((rows, *param.shape), param.dtype)

    return tree.map(zeros, params)
