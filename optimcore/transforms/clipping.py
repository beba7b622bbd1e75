"""Limits on the size of updates."""

import math
from typing import Any

from optimcore import tree as trees
from optimcore.arrays import namespace, validation
from optimcore.arrays.namespace import Array, Scalar, array_namespace
from optimcore.transforms import base
from optimcore.tree import Tree
from optimcore.tree.averages import as_float, is_integral
from optimcore.tree.norms import wide_norm

# A smaller factor is near the end of float32's range, and is applied as its root, twice.
_SMALLEST_WHOLE_FACTOR = 2.0**-100


@base.recorded
def clip(max_delta: float) -> base.GradientTransformation:
    """Limit each element: `u = min(max(g, -max_delta), max_delta)`. NaN stays NaN."""
    max_delta = validation.real("max_delta", max_delta, "a number, 0 or more", lambda x: x >= 0)

    def update(updates: Tree, params: Tree) -> Tree:
        xp = array_namespace(updates)
        lowest = -max_delta
        return trees.map(lambda g: xp.minimum(xp.maximum(g, lowest), max_delta), updates)

    return base.without_state(update)


@base.recorded
def clip_by_global_norm(max_norm: float) -> base.GradientTransformation:
    """Shrink all updates together: `u = g * min(1, max_norm / global_norm(g))`.

    From Pascanu et al., 2013, "On the difficulty of training recurrent neural networks".
    """
    max_norm = validation.positive("max_norm", max_norm)
    return base.without_state(lambda g, p: scale_to_norm(g, wide_norm(g), max_norm))


@base.recorded
def clip_by_block_norm(max_norm: float) -> base.GradientTransformation:
    """Shrink each array by itself: `u = g * min(1, max_norm / norm(g))`.

    This is what Keras calls `clipnorm`.
    """
    max_norm = validation.positive("max_norm", max_norm)

    def clipped(g: Array) -> Array:
        return scale_to_norm(g, wide_norm(g), max_norm)

    return base.without_state(lambda updates, params: trees.map(clipped, updates))


@base.recorded
def clip_by_block_rms(threshold: float) -> base.GradientTransformation:
    """Shrink each array by itself: `u = g / max(1, sqrt(mean(|g|**2)) / threshold)`.

    From Shazeer and Stern, 2018, "Adafactor: adaptive learning rates with sublinear memory cost".
    """
    threshold = validation.positive("threshold", threshold)

    def clipped(g: Array) -> Array:
        size = max(trees.size(g), 1)
        return scale_to_norm(g, wide_norm(g) / math.sqrt(size), threshold)

    return base.without_state(lambda updates, params: trees.map(clipped, updates))


def scale_to_norm(tree: Tree, norm: Scalar, max_norm: Scalar) -> Tree:
    """Return `tree * min(1, max_norm / norm)`, in its own dtypes. A NaN norm makes all NaN."""
    xp = array_namespace(norm, tree)
    within = norm <= max_norm
    target = xp.where(within, 1.0, xp.minimum(norm, max_norm))
    current = xp.where(within, 1.0, norm)
    factor = target / current
    root = xp.sqrt(target) / xp.sqrt(current)
    tiny = factor < _SMALLEST_WHOLE_FACTOR
    factors = xp.where(tiny, root, factor), xp.where(tiny, root, 1.0)
    factors_by_dtype: dict[Any, list[Scalar]] = {}

    def scaled(leaf: Array) -> Array:
        if namespace.is_number(leaf):
            return leaf * factors[0] * factors[1]
        x = as_float(leaf)
        if x.dtype not in factors_by_dtype:
            factors_by_dtype[x.dtype] = [namespace.astype(each, x.dtype) for each in factors]
        first, second = factors_by_dtype[x.dtype]
        return namespace.astype(x * first * second, None if is_integral(leaf) else leaf.dtype)

    return trees.map(scaled, tree)
