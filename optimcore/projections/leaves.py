"""Leaves are brought into a form that can be computed with, and back into their own."""

from typing import Any

import numpy as np

from optimcore import tree as trees
from optimcore.arrays import namespace
from optimcore.arrays.namespace import Array, Symbolic, array_namespace, astype, is_number
from optimcore.tree import Tree


def floating(tree: Tree) -> Tree:
    """Return `tree` with floats for its integers, since the nearest point is seldom whole."""

    def converted(leaf: Any) -> Array:
        if is_number(leaf):
            return leaf * 1.0
        if not namespace.is_array(leaf):
            raise TypeError(f"the leaves must be arrays or numbers, not {type(leaf).__name__}")
        if namespace.dtype_name(leaf.dtype).startswith(("int", "uint", "bool")):
            return astype(leaf, namespace.widest_float(leaf))
        return leaf

    return trees.map(converted, tree)


def beside(value: Array, like: Array) -> Array:
    """Return a number or a NumPy array in the library and on the device of `like`."""
    if isinstance(value, Symbolic) or not (is_number(value) or isinstance(value, np.ndarray)):
        return value
    xp = array_namespace(like)
    dtype = namespace.widest_float(like) if is_number(value) else None
    return xp.asarray(value, dtype=dtype, device=namespace.device_of(like))


def widened(tree: Tree, like: Tree) -> Tree:
    """Return `tree` as arrays of the library of `like`, in its widest floats."""
    first = next(filter(namespace.is_array, trees.leaves(like)), np.zeros(()))
    xp, real = array_namespace(first), namespace.widest_float(first)

    def converted(leaf: Array) -> Array:
        array = beside(leaf, first)
        return astype(
            array, xp.result_type(real, xp.complex64) if namespace.is_complex(array) else real
        )

    return trees.map(converted, tree)


def restored(tree: Tree, like: Tree) -> Tree:
    """Return `tree` in the dtypes of `like`, with a Python float where that has one."""

    def converted(leaf: Array, original: Array) -> Array:
        if not is_number(original):
            return astype(leaf, original.dtype)
        try:
            return float(leaf)
        except TypeError:  # Traced by JAX.
            return leaf

    return trees.map(converted, tree, like)
