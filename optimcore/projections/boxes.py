"""Sets that bound each element by itself."""

import math
import operator
from typing import Any

import numpy as np

from optimcore import tree as trees
from optimcore.arrays import namespace, pytrees, validation
from optimcore.arrays.namespace import Array, array_namespace, astype, is_number
from optimcore.projections.leaves import beside, floating, restored
from optimcore.transforms.complex import require_real
from optimcore.transforms.numerics import shape_of
from optimcore.tree import Tree


def projection_box(tree: Tree, lower: Tree, upper: Tree) -> Tree:
    """Return the nearest tree between two bounds: `min(max(x, lower), upper)`. NaN stays NaN.

    Args:
        lower: A number or an array for all leaves, or a tree with one for each leaf or subtree.
            An array broadcasts to its leaf, and `None` is no bound.
        upper: The same, and nowhere below `lower`.
    """
    lower, upper = _spread("lower", lower, tree, -math.inf), _spread("upper", upper, tree, math.inf)
    return _clipped(tree, lower, upper, "lower must be at most upper")


def projection_hypercube(tree: Tree, scale: Tree = 1) -> Tree:
    """Return the nearest tree with all elements in `[0, scale]`: `min(max(x, 0), scale)`.

    Args:
        scale: The length of a side, in any form that `projection_box` takes for a bound.
    """
    upper = _spread("scale", scale, tree, math.inf)
    return _clipped(tree, trees.map(lambda _: 0.0, tree), upper, "scale must be 0 or more")


def projection_linf_ball(tree: Tree, scale: Tree = 1) -> Tree:
    """Return the nearest tree with no magnitude above `scale`: `min(max(x, -scale), scale)`.

    Args:
        scale: The radius, in any form that `projection_box` takes for a bound.
    """
    upper = _spread("scale", scale, tree, math.inf)
    return _clipped(tree, trees.map(operator.neg, upper), upper, "scale must be 0 or more")


def projection_non_negative(tree: Tree) -> Tree:
    """Return the nearest tree with no negative element: `max(x, 0)`."""
    return projection_box(tree, 0.0, None)


def _spread(name: str, bound: Tree, tree: Tree, unbounded: float) -> Tree:
    """Return a tree like `tree`, with the bound of each leaf."""

    def checked(limit: Any, leaf: Array) -> Array:
        if limit is None:
            return unbounded
        if not namespace.is_array(limit) or isinstance(limit, np.generic):
            return validation.real(name, limit, "a number or an array", lambda x: x == x)
        require_real(limit, "a box")
        own, shape = shape_of(limit), shape_of(leaf)
        lengths = zip(reversed(own), reversed(shape), strict=False)
        if len(own) > len(shape) or any(n not in (1, length) for n, length in lengths):
            raise ValueError(f"shape {own} does not broadcast to a leaf of shape {shape}")
        return floating(limit if is_number(leaf) else beside(limit, leaf))

    def over_subtree(limit: Any, subtree: Tree) -> Tree:
        return trees.map(lambda leaf: checked(limit, leaf), subtree)

    try:
        return trees.map(over_subtree, bound, tree, is_leaf=lambda x: x is None)
    except ValueError as error:
        raise ValueError(
            f"{name} must be a number, an array, or a tree of them that fits the leaves: {error}"
        ) from None


def _clipped(tree: Tree, lowers: Tree, uppers: Tree, requirement: str) -> Tree:
    tree = floating(tree)
    require_real(tree, "a box")

    def clipped(path: tuple[Any, ...], leaf: Array, lower: Array, upper: Array) -> Array:
        x = namespace.at_least_float32(leaf)
        if not is_number(x):
            lower, upper = astype(lower, x.dtype), astype(upper, x.dtype)
        if validation.is_known_to_fail(lower <= upper):
            place = f" at {path}" if path else ""
            found = f": from {lower} to {upper}" if is_number(lower) and is_number(upper) else ""
            raise ValueError(f"{requirement}, and not NaN, but the box is empty{place}{found}")
        xp = array_namespace(x, lower, upper)
        return xp.minimum(xp.maximum(x, lower), upper)

    with np.errstate(over="ignore"):  # A bound beyond the range of a dtype is no bound.
        return restored(pytrees.map_with_path(clipped, tree, lowers, uppers), tree)
