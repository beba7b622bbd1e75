"""Sets that fix or limit the sum of all elements, or of their magnitudes."""

import numpy as np

from optimcore import tree as trees
from optimcore.arrays.control import cond
from optimcore.arrays.namespace import Array, Scalar, array_namespace
from optimcore.projections.checks import finite_radius, radius
from optimcore.projections.leaves import floating, restored, widened
from optimcore.projections.simplex import onto_simplex
from optimcore.transforms.complex import require_real
from optimcore.transforms.flattening import as_vector, cut_like
from optimcore.tree import Tree


def projection_simplex(tree: Tree, scale: Scalar = 1) -> Tree:
    """Return the nearest non-negative tree whose elements sum to `scale`: `max(x - t, 0)`.

    The threshold `t` is one number for the whole tree, found by sorting.

    Args:
        scale: The sum. With 1 the result is a probability distribution.
    """
    tree, scale = floating(tree), finite_radius(scale)
    require_real(tree, "a simplex")
    return restored(_onto_simplex(widened(tree, tree), scale), tree)


def projection_l1_sphere(tree: Tree, scale: Scalar = 1) -> Tree:
    """Return the nearest tree whose magnitudes sum to `scale`: `sign(x) * max(|x| - t, 0)`.

    An element that is 0 and has to grow becomes positive.
    """
    return _onto_sphere(floating(tree), finite_radius(scale))


def projection_l1_ball(tree: Tree, scale: Scalar = 1) -> Tree:
    """Return `tree` if `sum(|x|) <= scale`, and otherwise the nearest point of the l1 sphere."""
    tree, scale = floating(tree), radius(scale)
    with np.errstate(over="ignore"):  # A norm that overflows is outside, which is all we ask.
        inside = trees.norm(widened(tree, tree), ord=1) <= scale
    return cond(inside, lambda: tree, lambda: _onto_sphere(tree, scale))


def _onto_simplex(wide: Tree, scale: Scalar) -> Tree:
    return cut_like(onto_simplex(as_vector(wide), scale), wide) if trees.size(wide) else wide


def _onto_sphere(tree: Tree, scale: Scalar) -> Tree:
    wide = widened(tree, tree)
    xp = array_namespace(wide)

    def signed(magnitude: Array, x: Array) -> Array:
        return magnitude * xp.sign(xp.where(x == 0, xp.ones_like(x), x))

    return restored(trees.map(signed, _onto_simplex(trees.map(abs, wide), scale), wide), tree)
