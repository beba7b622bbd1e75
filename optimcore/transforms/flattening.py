"""A transformation that sees all the parameters as one vector."""

import math
from typing import Any

import optree

from optimcore import tree
from optimcore.arrays.namespace import (
    Array,
    array_namespace,
    astype,
    at_least_float32,
    is_complex,
    is_number,
)
from optimcore.transforms import base, combining
from optimcore.tree import Tree


@base.recorded
def flatten(inner: base.GradientTransformation) -> base.GradientTransformationExtraArgs:
    """Join all the arrays into one vector, apply `inner` to it, and cut the result up again.

    What `inner` does to each array, such as a trust ratio, then spans the whole tree. It saves
    calls in eager code; a fused step needs no such help, and is only slowed by the copies. The
    state belongs to no one parameter, so it takes a missing gradient as zeros.
    """
    inner = combining.wrapped("inner", inner)

    def init(params: Tree) -> Any:
        return inner.init(as_vector(params))

    def update(
        updates: Tree, state: Any, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, Any]:
        if not tree.leaves(updates):
            return updates, state
        vector, state = inner.update(as_vector(updates), state, as_vector(params), **extra_args)
        return cut_like(vector, updates), state

    return base.GradientTransformationExtraArgs(init, update)


def as_vector(values: Tree) -> Array | None:
    """Return the leaves end to end, in float32 or wider, or `None` if there are none."""
    xp = array_namespace(values)
    arrays = [xp.asarray(x) if is_number(x) else at_least_float32(x) for x in tree.leaves(values)]
    return xp.concat([xp.reshape(x, (math.prod(x.shape),)) for x in arrays]) if arrays else None


def cut_like(vector: Array, like: Tree) -> Tree:
    """The inverse of `as_vector`."""
    xp = array_namespace(vector)
    leaves, structure = optree.tree_flatten(like)
    pieces, start = [], 0
    for leaf in leaves:
        shape = () if is_number(leaf) else tuple(leaf.shape)
        size = math.prod(shape)
        # The array API standard leaves a slice that starts at the end undefined.
        piece = xp.reshape(vector[start : start + size] if size else vector[:0], shape)
        if not is_complex(leaf) and is_complex(piece):
            piece = xp.real(piece)
        pieces.append(piece if is_number(leaf) else astype(piece, at_least_float32(leaf).dtype))
        start += size
    return structure.unflatten(pieces)
