"""Limits on the size of updates, and the norms that they need."""

import math
from typing import Any

import numpy as np

from optimcore import tree as trees
from optimcore import validation
from optimcore.namespace import (
    Array,
    Scalar,
    Symbolic,
    array_namespace,
    astype,
    at_least_float32,
    dtype_name,
    is_complex,
    is_number,
    library_of,
    widest_float,
)
from optimcore.transforms.base import EmptyState, GradientTransformation, init_empty_state
from optimcore.tree import Tree

# Powers of two, so that they round nothing. Each brings the square of its dtype's largest number
# well into range, and loses only terms that are negligible in a sum that overflowed.
_SHRINK = {"float32": 2.0**-90, "float64": 2.0**-600}

# A smaller factor is near the end of float32's range, and is applied as its root, twice.
_SMALLEST_WHOLE_FACTOR = 2.0**-100


def clip(max_delta: float) -> GradientTransformation:
    """Limit each element: `u = min(max(g, -max_delta), max_delta)`. NaN stays NaN.

    Args:
        max_delta: The largest magnitude.
    """
    max_delta = validation.real("max_delta", max_delta, "a number, 0 or more", lambda x: x >= 0)

    def update(updates: Tree, state: EmptyState, params: Tree = None) -> tuple[Tree, EmptyState]:
        xp = array_namespace(updates)
        lowest = -max_delta
        return trees.map(lambda g: xp.minimum(xp.maximum(g, lowest), max_delta), updates), state

    return GradientTransformation(init_empty_state, update)


def clip_by_global_norm(max_norm: float) -> GradientTransformation:
    """Shrink all updates together: `u = g * min(1, max_norm / global_norm(g))`.

    From Pascanu et al., 2013, "On the difficulty of training recurrent neural networks".

    Args:
        max_norm: The largest norm.
    """
    max_norm = validation.positive("max_norm", max_norm)

    def update(updates: Tree, state: EmptyState, params: Tree = None) -> tuple[Tree, EmptyState]:
        return scale_to_norm(updates, wide_norm(updates), max_norm), state

    return GradientTransformation(init_empty_state, update)


def clip_by_block_norm(max_norm: float) -> GradientTransformation:
    """Shrink each array by itself: `u = g * min(1, max_norm / norm(g))`.

    This is what Keras calls `clipnorm`.

    Args:
        max_norm: The largest norm of an array.
    """
    max_norm = validation.positive("max_norm", max_norm)

    def update(updates: Tree, state: EmptyState, params: Tree = None) -> tuple[Tree, EmptyState]:
        return trees.map(lambda g: scale_to_norm(g, wide_norm(g), max_norm), updates), state

    return GradientTransformation(init_empty_state, update)


def clip_by_block_rms(threshold: float) -> GradientTransformation:
    """Shrink each array by itself: `u = g / max(1, sqrt(mean(|g|**2)) / threshold)`.

    From Shazeer and Stern, 2018, "Adafactor: adaptive learning rates with sublinear memory cost".

    Args:
        threshold: The largest root mean square of an array.
    """
    threshold = validation.positive("threshold", threshold)

    def clipped(g: Array) -> Array:
        size = 1 if is_number(g) else max(math.prod(g.shape), 1)
        return scale_to_norm(g, wide_norm(g) / math.sqrt(size), threshold)

    def update(updates: Tree, state: EmptyState, params: Tree = None) -> tuple[Tree, EmptyState]:
        return trees.map(clipped, updates), state

    return GradientTransformation(init_empty_state, update)


def global_norm(updates: Tree) -> Scalar:
    """Return the Euclidean norm of all the elements of a tree, as a 0-d array.

    It is float32 unless a leaf is wider. The squares do not overflow on the way.
    """
    names = {dtype_name(leaf.dtype) for leaf in trees.leaves(updates) if not is_number(leaf)}
    norm = wide_norm(updates)
    if names & {"float64", "complex128"}:
        return norm
    with np.errstate(over="ignore"):
        return astype(norm, array_namespace(updates).float32)


def wide_norm(tree: Tree) -> Scalar:
    """Return the norm of a tree, in the widest float that its library has.

    For finite leaves it is finite, unless the norm itself is beyond that float's range.
    """
    leaves = trees.leaves(tree)
    xp = array_namespace(leaves)
    wide = next((widest_float(leaf) for leaf in leaves if not is_number(leaf)), np.float64)
    shrink = _SHRINK[dtype_name(wide)]
    parts = [
        part
        for leaf in leaves
        for part in ((xp.real(leaf), xp.imag(leaf)) if is_complex(leaf) else (leaf,))
    ]

    # The scalars of different libraries meet as Python's. A fused step moves them by itself.
    is_mixed = len({library_of(x) for x in parts if not isinstance(x, Symbolic)} - {None}) > 1

    def sum_of_squares(x: Array) -> Scalar:
        if is_number(x):
            return x * x
        total = array_namespace(x).sum(x * x)
        return float(total) if is_mixed else total

    def may_overflow(x: Array) -> bool:
        return is_number(x) or dtype_name(x.dtype) == "float64" or dtype_name(wide) == "float32"

    with np.errstate(over="ignore", under="ignore"):
        safe_sums = [sum_of_squares(astype(x, wide)) for x in parts if not may_overflow(x)]
        safe_total = _add_pairwise(safe_sums)
        at_risk = [astype(x, wide) for x in parts if may_overflow(x)]
        if not at_risk:
            return xp.sqrt(safe_total)
        total = _add_pairwise([sum_of_squares(x) for x in at_risk])
        shrunk = _add_pairwise([sum_of_squares(x * shrink) for x in at_risk])
        overflowed = xp.isinf(total)
        if safe_sums:
            total, shrunk = total + safe_total, shrunk + safe_total * shrink * shrink
        return xp.where(overflowed, xp.sqrt(shrunk) * (1 / shrink), xp.sqrt(total))


def _add_pairwise(terms: list[Scalar]) -> Scalar:
    """Add in a balanced tree, which rounds less than a chain and keeps a traced graph shallow."""
    if len(terms) <= 1:
        return terms[0] if terms else 0.0
    middle = len(terms) // 2
    return _add_pairwise(terms[:middle]) + _add_pairwise(terms[middle:])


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
        if is_number(leaf):
            return leaf * factors[0] * factors[1]
        x = at_least_float32(leaf)
        if x.dtype not in factors_by_dtype:
            factors_by_dtype[x.dtype] = [astype(each, x.dtype) for each in factors]
        first, second = factors_by_dtype[x.dtype]
        return astype(x * first * second, leaf.dtype)

    return trees.map(scaled, tree)
