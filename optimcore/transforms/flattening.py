"""A transformation that sees all the parameters as one vector."""

import math
from typing import Any

from optimcore import tree
from optimcore.arrays import meshes, pytrees
from optimcore.arrays.namespace import (
    Array,
    array_namespace,
    astype,
    is_complex,
    is_number,
)
from optimcore.transforms import base, combining, missing
from optimcore.tree import Tree, groups
from optimcore.tree.averages import as_float


@base.recorded
def flatten(inner: base.GradientTransformation) -> base.GradientTransformationExtraArgs:
    """Join all the arrays into one vector, apply `inner` to it, and cut the result up again.

    What `inner` does to each array, such as a trust ratio, then spans the whole tree. It saves
    calls in eager code; a fused step needs no such help, and is only slowed by the copies.
    """
    inner = combining.wrapped("inner", inner)

    def init(params: Tree) -> Any:
        vector = as_vector(params)
        with groups.narrowed(vector, is_flat=True):
            return inner.init(vector)

    def update(
        updates: Tree, state: Any, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, Any]:
        if not tree.leaves(updates):
            return updates, state
        vector, point = as_vector(updates), as_vector(params)
        if gaps := missing.gaps():
            gaps.joined[id(point)] = (
                point,
                lambda x: missing.still_owed(params, cut_like(x, params)),
            )
        with groups.narrowed(vector, is_flat=True):
            vector, new_state = inner.update(vector, state, point, **extra_args)
        if gaps and params is not None:
            new_state = _rested(gaps, params, new_state, state)
        return cut_like(vector, updates), new_state

    return base.GradientTransformationExtraArgs(init, update)


def _rested(gaps: missing.Presence, params: Tree, new_state: Any, state: Any) -> Any:
    """Return `new_state`, with the old elements for the parameters that have no gradient."""
    xp = array_namespace(params)
    flags: Array = as_vector(
        tree.map(lambda p: xp.where(gaps.of(p), xp.ones_like(p), xp.zeros_like(p)), params)
    )
    before = dict(zip(pytrees.paths(state), tree.leaves(state), strict=True))

    def chosen(path: tuple[Any, ...], new: Any) -> Any:
        old, shape = before.get(path), tuple(getattr(new, "shape", ()))
        is_by_element = shape[-1:] == tuple(flags.shape) and getattr(old, "shape", None) == shape
        return xp.where(flags != 0, new, old) if is_by_element else new

    return pytrees.map_with_path(chosen, new_state)


def as_vector(values: Tree) -> Array | None:
    """Return the leaves end to end, in float32 or wider, or `None` if there are none."""
    xp = array_namespace(values)
    arrays = [xp.asarray(x) if is_number(x) else as_float(x) for x in tree.leaves(values)]
    vectors = [xp.reshape(meshes.replicated(x), (math.prod(x.shape),)) for x in arrays]
    return xp.concat(vectors) if vectors else None


def cut_like(vector: Array, like: Tree) -> Tree:
    """The inverse of `as_vector`."""
    xp = array_namespace(vector)
    leaves, structure = pytrees.flatten(like)
    pieces, start = [], 0
    for leaf in leaves:
        shape = () if is_number(leaf) else tuple(leaf.shape)
        size = math.prod(shape)
        # The array API standard leaves a slice that starts at the end undefined.
        piece = xp.reshape(vector[start : start + size] if size else vector[:0], shape)
        if not is_complex(leaf) and is_complex(piece):
            piece = xp.real(piece)
        piece = meshes.sharded_like(piece, leaf)
        pieces.append(piece if is_number(leaf) else astype(piece, as_float(leaf).dtype))
        start += size
    return structure.unflatten(pieces)
