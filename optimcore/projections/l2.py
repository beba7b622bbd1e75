"""Sets that fix or limit the Euclidean norm of a tree."""

import math

import numpy as np

from optimcore import tree as trees
from optimcore.arrays.namespace import Scalar, array_namespace, dtype_name, is_array, widest_float
from optimcore.projections.checks import finite_radius, radius
from optimcore.projections.leaves import floating, restored, widened
from optimcore.transforms.clipping import scale_to_norm
from optimcore.tree import Tree
from optimcore.tree.norms import wide_norm

# The least numbers whose squares are not subnormal.
_LEAST_NORM = {"float32": 2.0**-63, "float64": 2.0**-511}
# XLA divides by multiplying with a reciprocal, which it flushes to 0 if that is subnormal.
_LARGEST_DIVISOR = 2.0**100


def projection_l2_ball(tree: Tree, scale: Scalar = 1) -> Tree:
    """Return the nearest tree whose norm is at most `scale`: `x * min(1, scale / norm(x))`."""
    tree, scale = floating(tree), radius(scale)
    wide = next(map(widest_float, filter(is_array, trees.leaves(tree))), "float64")
    # The extra term keeps the root away from 0, where its derivative would make that of all NaN.
    norm = wide_norm([tree, _LEAST_NORM[dtype_name(wide)]])
    return restored(scale_to_norm(tree, norm, scale), tree)


def projection_l2_sphere(tree: Tree, scale: Scalar = 1) -> Tree:
    """Return the nearest tree whose norm is `scale`: `x * scale / norm(x)`.

    All points of the sphere are equally near to zero, which goes to the one whose elements are
    equal and positive.
    """
    tree, scale = floating(tree), finite_radius(scale)
    if not trees.size(tree):
        return tree
    unit, _ = direction_and_length(widened(tree, tree))
    return restored(trees.scale(scale, unit), tree)


def direction_and_length(wide: Tree) -> tuple[Tree, Scalar]:
    """Split a tree into a unit vector and a norm, whatever its size. Zero points along ones."""
    xp = array_namespace(wide)
    largest = trees.norm(wide, ord=math.inf)
    is_zero = largest == 0
    divisor = xp.where(is_zero, 1.0, xp.minimum(largest, _LARGEST_DIVISOR))
    moderate = trees.map(lambda x: xp.where(is_zero, xp.ones_like(x), x / divisor), wide)
    norm = wide_norm(moderate)
    with np.errstate(over="ignore"):
        length = xp.where(is_zero, 0.0, norm * divisor)
    return trees.map(lambda x: x / norm, moderate), length
