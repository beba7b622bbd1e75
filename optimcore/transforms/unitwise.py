"""Adaptive clipping, which limits the gradient of each unit by the norm of its weights."""

from typing import TypeAlias

from optimcore import tree
from optimcore.arrays import namespace, validation
from optimcore.arrays.autodiff import norm_from
from optimcore.arrays.namespace import Array, Scalar, array_namespace
from optimcore.transforms import base
from optimcore.transforms.numerics import abs_square, times
from optimcore.tree import Tree
from optimcore.tree.norms import wide_norm

Axes: TypeAlias = int | tuple[int, ...] | None

# The axes to reduce over, by the number of dimensions, for weights with their output units last.
_INPUT_AXES = {2: (0,), 3: (0,), 4: (0, 1, 2), 5: (0, 1, 2, 3)}


def unitwise_norm(x: Array, axis: Axes = None) -> Array:
    """Return, in the shape of `x`, the Euclidean norm of the unit that each element belongs to.

    Args:
        x: Weights or their gradient.
        axis: The axes that a unit spans. By default a scalar or a vector is one unit, even with
            extra axes of length 1. With 2 or 3 dimensions a unit spans the first axis, and with 4
            or 5 all but the last.
    """
    if namespace.is_number(x):
        return abs(x)
    norms = namespace.astype(_wide_unit_norms(x, axis), abs_square(x).dtype)
    return array_namespace(x).broadcast_to(norms, x.shape)


def _wide_unit_norms(x: Array, axis: Axes) -> Array:
    """Return one norm a unit, to be broadcast. The squares of float32 do not overflow."""
    if namespace.is_number(x) or (axis is None and sum(length != 1 for length in x.shape) <= 1):
        return wide_norm(x)
    if axis is None and x.ndim not in _INPUT_AXES:
        raise ValueError(
            f"units are only known for up to 5 dimensions, not for shape {tuple(x.shape)}; "
            "name the axes that a unit spans with axis"
        )
    xp = array_namespace(x)
    squares = abs_square(namespace.astype(xp.abs(x), namespace.widest_float(x)))
    axes = _INPUT_AXES[x.ndim] if axis is None else axis
    if any(not -x.ndim <= each < x.ndim for each in tree.leaves(axes)):
        raise ValueError(f"axis is out of range for an array of shape {tuple(x.shape)}")
    return norm_from(xp.sum(squares, axis=axes, keepdims=True))


def unitwise_clip(g_norm: Array, max_norm: Array, grad: Array, div_eps: Scalar = 1e-6) -> Array:
    """Return `grad` where `g_norm < max_norm`, and `grad * max_norm / g_norm` elsewhere.

    Args:
        g_norm: The norm of each unit of `grad`, as from `unitwise_norm`.
        max_norm: The limit for each unit.
        grad: The gradient.
        div_eps: A floor under `g_norm` in the division.
    """
    xp = array_namespace(grad, g_norm, max_norm)
    return times(xp.where(g_norm < max_norm, 1.0, max_norm / xp.maximum(g_norm, div_eps)), grad)


@base.recorded
def adaptive_grad_clip(
    clipping: float, eps: float = 1e-3, axis: Axes = None
) -> base.GradientTransformation:
    """Shrink each unit: `u = g * min(1, clipping * max(norm(p), eps) / norm(g))`.

    From Brock et al., 2021, "High-performance large-scale image recognition without
    normalization".

    Args:
        clipping: The largest ratio of a unit's gradient to its weights, in norm.
        eps: A floor under the norm of the weights, so that those that start at zero can move.
        axis: The axes that a unit spans, as for `unitwise_norm`.
    """
    clipping = validation.non_negative("clipping", clipping)
    eps = validation.non_negative("eps", eps)

    def clipped(g: Array, p: Array) -> Array:
        limit = clipping * array_namespace(p).maximum(_wide_unit_norms(p, axis), eps)
        return unitwise_clip(_wide_unit_norms(g, axis), limit, g)

    def update(updates: Tree, params: Tree) -> Tree:
        base.require_params(params, "adaptive_grad_clip")
        return tree.map(clipped, updates, params)

    return base.without_state(update)
