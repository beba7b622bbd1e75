"""One number from all the elements of a tree. Sums of 16-bit leaves are float32."""

import builtins
import math
import operator
from collections.abc import Callable

import numpy as np

from optimcore.arrays.namespace import Array, Scalar, array_namespace, at_least_float32, is_number
from optimcore.arrays.wording import brief
from optimcore.tree.arithmetic import conj
from optimcore.tree.averages import abs_square
from optimcore.tree.core import Tree, leaves, map
from optimcore.tree.groups import spans_groups
from optimcore.tree.norms import global_norm, in_pairs


@spans_groups
def size(tree: Tree) -> int:
    """Return the number of elements."""
    return builtins.sum(1 if is_number(x) else math.prod(x.shape) for x in leaves(tree))


def sum(tree: Tree, associative_reduction: bool = False) -> Scalar:
    """Return the sum of all elements, or 0 if there are none.

    `associative_reduction` is ignored: the leaves' sums are always added in pairs.
    """
    return _sum(tree)


@spans_groups
def max(tree: Tree) -> Scalar:
    """Return the largest element: NaN if any is, and minus infinity if there are none."""
    return _reduce("max", array_namespace(tree).maximum, _without_empty(tree), -math.inf)


@spans_groups
def min(tree: Tree) -> Scalar:
    """Return the smallest element: NaN if any is, and infinity if there are none."""
    return _reduce("min", array_namespace(tree).minimum, _without_empty(tree), math.inf)


def vdot(tree_x: Tree, tree_y: Tree) -> Scalar:
    """Return the inner product, `sum(conj(tree_x) * tree_y)`."""

    def product(x: Array, y: Array) -> Array:
        x_shape, y_shape = (tuple(getattr(each, "shape", ())) for each in (x, y))
        if x_shape != y_shape:
            raise ValueError(f"vdot needs leaves of the same shape, not {x_shape} and {y_shape}")
        return at_least_float32(x) * at_least_float32(y)

    return sum(map(product, conj(tree_x), tree_y))


def norm(tree: Tree, ord: float | str | None = None, squared: bool = False) -> Scalar:
    """Return the norm of all elements, as of one vector. Squares do not overflow on the way.

    Args:
        ord: 1, 2 (also `None`) or infinity (also `"inf"` or `"infinity"`).
        squared: Whether to return the square of the norm.
    """
    if ord in (None, 2):
        return sum(map(abs_square, tree)) if squared else global_norm(tree)
    if ord not in (1, math.inf, "inf", "infinity"):
        raise ValueError(f"ord must be 1, 2 or infinity, not {brief(ord)}")
    magnitudes = map(abs, tree)
    result = sum(magnitudes) if ord == 1 or not size(tree) else max(magnitudes)
    return abs_square(result) if squared else result


def allclose(
    a: Tree, b: Tree, rtol: Scalar = 1e-5, atol: Scalar = 1e-8, equal_nan: bool = False
) -> Scalar:
    """Return whether `|a - b| <= atol + rtol * |b|` everywhere. An infinity is close to itself.

    With `equal_nan`, NaN is close to NaN.
    """
    xp = array_namespace(a, b)

    def close(x: Array, y: Array) -> Array:
        x, y = at_least_float32(x), at_least_float32(y)
        near = (x == y) | ((abs(x - y) <= atol + rtol * abs(y)) & xp.isfinite(y))
        return near | (xp.isnan(x) & xp.isnan(y)) if equal_nan else near

    with np.errstate(invalid="ignore", over="ignore"):
        return all_true(map(close, a, b))


@spans_groups
def all_true(tree: Tree) -> Scalar:
    """Return whether every element is true."""
    return _reduce("all", operator.and_, tree, True)


@spans_groups
def _sum(tree: Tree) -> Scalar:
    return _reduce("sum", operator.add, map(at_least_float32, tree), 0)


def _without_empty(tree: Tree) -> list[Array]:
    return [leaf for leaf in leaves(tree) if size(leaf)]


def _reduce(
    within: str, between: Callable[[Scalar, Scalar], Scalar], tree: Tree, empty: Scalar
) -> Scalar:
    """Reduce each leaf, and then the results."""
    terms = [x if is_number(x) else getattr(array_namespace(x), within)(x) for x in leaves(tree)]
    return in_pairs(between, terms, empty)
