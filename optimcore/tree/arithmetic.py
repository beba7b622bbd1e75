"""Arithmetic on trees, element by element."""

import functools
import operator

from optimcore.arrays.namespace import Array, Scalar, array_namespace, is_complex
from optimcore.tree.core import Tree, map, map_present


def add(tree_x: Tree, tree_y: Tree, *other_trees: Tree) -> Tree:
    """Return the sum of two or more trees."""
    return map(lambda *terms: functools.reduce(operator.add, terms), tree_x, tree_y, *other_trees)


def sub(tree_x: Tree, tree_y: Tree) -> Tree:
    """Return `tree_x - tree_y`."""
    return map(operator.sub, tree_x, tree_y)


def mul(tree_x: Tree, tree_y: Tree) -> Tree:
    """Return `tree_x * tree_y`."""
    return map(operator.mul, tree_x, tree_y)


def div(tree_x: Tree, tree_y: Tree) -> Tree:
    """Return `tree_x / tree_y`."""
    return map(operator.truediv, tree_x, tree_y)


def scale(scalar: Scalar, tree: Tree) -> Tree:
    """Return `scalar * tree`."""
    return map(lambda x: scalar * x, tree)


def add_scale(tree_x: Tree, scalar: Scalar, tree_y: Tree) -> Tree:
    """Return `tree_x + scalar * tree_y`. A `None` in `tree_x` stays."""
    return map_present(lambda x, y: x + scalar * y, tree_x, tree_y)


def conj(tree: Tree) -> Tree:
    """Return the complex conjugate of `tree`."""
    return map(lambda x: array_namespace(x).conj(x) if is_complex(x) else x, tree)


def real(tree: Tree) -> Tree:
    """Return the real part of `tree`."""
    return map(lambda x: array_namespace(x).real(x) if is_complex(x) else x, tree)


def clip(tree: Tree, min_value: Scalar = None, max_value: Scalar = None) -> Tree:
    """Return `min(max(tree, min_value), max_value)`. `None` is no limit, and NaN stays NaN."""
    xp = array_namespace(tree)

    def clipped(x: Array) -> Array:
        x = x if min_value is None else xp.maximum(x, min_value)
        return x if max_value is None else xp.minimum(x, max_value)

    return map(clipped, tree)


def where(condition: Scalar, tree_x: Tree, tree_y: Tree) -> Tree:
    """Return `tree_x` where `condition` holds and `tree_y` elsewhere. It serves all leaves."""
    xp = array_namespace(condition, tree_x, tree_y)
    return map(lambda x, y: xp.where(condition, x, y), tree_x, tree_y)
