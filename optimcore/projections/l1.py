"""Sets that fix or limit the sum of all elements, or of their magnitudes."""

import numpy as np

from optimcore import tree as trees
from optimcore.arrays import validation
from optimcore.arrays.control import cond
from optimcore.arrays.namespace import Array, Scalar, array_namespace
from optimcore.projections.checks import finite_radius, radius
from optimcore.projections.leaves import floating, restored, widened
from optimcore.projections.simplex import onto_simplex
from optimcore.transforms.complex import require_real
from optimcore.transforms.flattening import as_vector, cut_like
from optimcore.tree import Tree, groups
from optimcore.tree.creation import snapshot_of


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
    return cond(inside, lambda: snapshot_of(tree), lambda: _onto_sphere(tree, scale))


def _onto_simplex(wide: Tree, scale: Scalar) -> Tree:
    def project(given: list[tuple[Tree, Scalar]]) -> list[Tree]:
        parts, scales = zip(*given, strict=True)
        if any(validation.is_known_to_fail(other == scales[0]) for other in scales[1:]):
            raise ValueError("the projection covers all groups, so give them all the same scale")
        if not trees.size(parts):
            return list(parts)
        return list(cut_like(onto_simplex(as_vector(parts), scales[0]), parts))

    return groups.jointly(project, wide, (wide, scale))


def _onto_sphere(tree: Tree, scale: Scalar) -> Tree:
    wide = widened(tree, tree)
    xp = array_namespace(wide)

    def signed(magnitude: Array, x: Array) -> Array:
        return magnitude * xp.sign(xp.where(x == 0, xp.ones_like(x), x))

    return restored(trees.map(signed, _onto_simplex(trees.map(abs, wide), scale), wide), tree)
