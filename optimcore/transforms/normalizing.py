"""Rescaling and centring of updates, by statistics of a whole array or tree."""

import math
from collections.abc import Callable

from optimcore import tree
from optimcore.arrays import validation
from optimcore.arrays.namespace import Array, Scalar, array_namespace, at_least_float32
from optimcore.transforms import base, numerics, ranges
from optimcore.tree import Tree
from optimcore.tree.norms import wide_norm


@base.recorded
def scale_by_param_block_norm(min_scale: float = 1e-3) -> base.GradientTransformation:
    """Multiply by each parameter's norm: `u = g * max(norm(p), min_scale)`.

    `min_scale` lets a parameter leave zero.
    """
    return _scale_by_size(wide_norm, min_scale, "scale_by_param_block_norm")


@base.recorded
def scale_by_param_block_rms(min_scale: float = 1e-3) -> base.GradientTransformation:
    """Multiply by each parameter's typical size: `u = g * max(sqrt(mean(|p|**2)), min_scale)`.

    From Shazeer and Stern, 2018, "Adafactor: adaptive learning rates with sublinear memory cost".
    `min_scale` lets a parameter leave zero.
    """
    return _scale_by_size(_root_mean_square, min_scale, "scale_by_param_block_rms")


def _root_mean_square(x: Array) -> Scalar:
    return wide_norm(x) / math.sqrt(max(tree.size(x), 1))


def _scale_by_size(
    size: Callable[[Array], Scalar], min_scale: float, name: str
) -> base.GradientTransformation:
    min_scale = validation.non_negative("min_scale", min_scale)

    def update(updates: Tree, params: Tree) -> Tree:
        base.require_params(params, name)
        xp = array_namespace(updates)
        factors = tree.map(lambda p: xp.maximum(size(p), min_scale), params)
        return tree.map(lambda g, factor: numerics.times(factor, g), updates, factors)

    return base.without_state(update)


@base.recorded
def normalize_by_update_norm(
    scale_factor: float = 1.0, eps: float = 1e-6
) -> base.GradientTransformation:
    """Give all updates together one length: `u = scale_factor * g / (global_norm(g) + eps)`.

    Args:
        scale_factor: That length. Negative, it makes a step of descent.
        eps: Added to the norm.
    """
    scale_factor = validation.real("scale_factor", scale_factor)
    eps = validation.non_negative("eps", eps)

    def update(updates: Tree, params: Tree) -> Tree:
        xp = array_namespace(updates)
        divisor = wide_norm(updates) + eps

        def normalized(g: Array) -> Array:
            least = ranges.smallest_normal(g) * xp.maximum(abs(scale_factor), 1.0)
            return numerics.times(scale_factor / xp.maximum(divisor, least), g)

        return tree.map(normalized, updates)

    return base.without_state(update)


@base.recorded
def centralize() -> base.GradientTransformation:
    """Remove the mean of each slice: `u[i] = g[i] - mean(g[i])`. Vectors and scalars pass.

    From Yong et al., 2020, "Gradient centralization: a new optimization technique for deep neural
    networks".
    """

    def centered(g: Array) -> Array:
        shape = numerics.shape_of(g)
        if len(shape) < 2 or 0 in shape:
            return g
        g = at_least_float32(g)
        return g - array_namespace(g).mean(g, axis=tuple(range(1, len(shape))), keepdims=True)

    return base.without_state(lambda updates, params: tree.map(centered, updates))
