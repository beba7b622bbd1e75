"""What the losses share, written so that large, infinite and masked entries do no harm.

A dropped entry is replaced before it is computed with, not after: NumPy would warn of it, and
autodiff would multiply its infinite slope by zero.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import array_api_compat
import numpy as np

from optimcore.arrays.autodiff import untracked
from optimcore.arrays.namespace import Array, Scalar, array_namespace, device_of
from optimcore.losses.checks import Axis
from optimcore.losses.gradients import LossesAndGradient
from optimcore.losses.namespace import is_known_to_be, namespace_of


def masked(x: Array, where: Array | None, fill: float = 0.0) -> Array:
    """Return `x`, with `fill` where `where` is false. `None` masks nothing."""
    return x if where is None else namespace_of(x).where(where, x, fill)


def weighted(weights: Array, x: Array) -> Array:
    """Return `weights * x`, where a weight of 0 cancels even an infinite `x`."""
    xp = namespace_of(x)
    is_infinite = xp.isinf(x)
    if is_known_to_be(False, is_infinite):
        return weights * x
    return weights * xp.where(is_infinite & (weights == 0), 0.0, x)


def log(x: Array) -> Array:
    """Return the logarithm, and -inf at 0 without a warning."""
    return masked(namespace_of(x).log(masked(x, x != 0, 1.0)), x != 0, -math.inf)


def squeezed(x: Array, axis: Axis) -> Array:
    """Drop the axes that a reduction kept. Unlike `squeeze`, this takes `None` and `()`."""
    if axis == (x.ndim - 1,) != (0,):
        return x[..., 0]
    return namespace_of(x).sum(x, axis=axis)


def clamped(x: Array, low: Scalar, high: Scalar) -> Array:
    """Undo the rounding that took `x` just out of its range. Autodiff keeps the slope of `x`."""
    xp = namespace_of(x)
    return x - untracked(x - xp.minimum(xp.maximum(x, low), high))


@np.errstate(over="ignore")
def centred(x: Array, axis: Axis, where: Array | None = None) -> tuple[Array, Array]:
    """Return the maximum of the entries in `where`, and `x` less that, with -inf elsewhere."""
    x, xp = masked(x, where, -math.inf), namespace_of(x)
    peak = xp.max(x, axis=axis, keepdims=True)
    if is_known_to_be(False, xp.isinf(peak)):
        return peak, x - peak
    return peak, x - masked(peak, peak != -math.inf)


def _log_total(shifted: Array, axis: Axis) -> Array:
    """Return `log(sum(exp(shifted)))` where the maximum is 0, and 0 where it is -inf."""
    xp = namespace_of(shifted)
    terms = xp.exp(shifted)
    # The maximum's own term, 1, is kept apart: it would round away the others.
    ones = xp.floor(terms)
    maxima = xp.sum(ones, axis=axis, keepdims=True)
    return xp.log1p(xp.sum(terms - ones, axis=axis, keepdims=True) + (maxima - xp.sign(maxima)))


def logsumexp(x: Array, axis: Axis = -1, where: Array | None = None) -> Array:
    """Return `log(sum(exp(x)))` over `where`, keeping `axis`; -inf if there is no entry."""
    peak, shifted = centred(x, axis, where)
    return peak + _log_total(shifted, axis)


def log_softmax(x: Array, axis: Axis = -1, where: Array | None = None) -> Array:
    """Return `x - logsumexp(x)`, and -inf outside `where`."""
    _, shifted = centred(x, axis, where)
    return shifted - _log_total(shifted, axis)


def balanced(gradient: Array, probs: Array, axis: Axis = -1) -> Array:
    """Return `gradient - probs * sum(gradient)`.

    A gradient for the logits of a softmax sums to 0 already. Making it so again restores the entry
    of a probability near 1, whose digits have cancelled, from the other entries.
    """
    return gradient - probs * namespace_of(probs).sum(gradient, axis=axis, keepdims=True)


class Direction(NamedTuple):
    """Vectors divided by their norms. `pull_back` takes a gradient for `unit` to the vectors."""

    unit: Array
    squared_length: Array
    pull_back: Callable[[Array], Array]


def direction(vectors: Array, axis: Axis, least: Scalar = 0.0) -> Direction:
    """Divide vectors by `sqrt(max(squared norm, least))`. A vector of zeros stays as it is."""
    xp = array_namespace(vectors)
    tiny = float(xp.finfo(vectors.dtype).smallest_normal)
    with np.errstate(over="ignore"):
        size = xp.sum(xp.abs(vectors), axis=axis, keepdims=True) + xp.sqrt(least)
    # A power of two keeps the squares in range, and rounds nothing.
    scale = untracked(2.0 ** xp.floor(xp.log2(xp.minimum(xp.maximum(size, tiny), 0.5 / tiny))))
    vectors, least = vectors / scale, least / scale / scale
    square = xp.sum(vectors * vectors, axis=axis, keepdims=True)
    floored = xp.maximum(square, least)
    divisor = masked(floored, floored != 0, 1.0)
    norm = xp.sqrt(divisor)
    unit = masked(vectors / norm, floored != 0)

    def pull_back(gradient: Array) -> Array:
        # Length has no bearing on a direction, except below the least norm. The second pass takes
        # out what rounding left of the radial part.
        _, above_floor = hinge(square - least)
        for share in (above_floor, xp.floor(above_floor)):
            gradient = gradient - share * xp.sum(gradient * unit, axis=axis, keepdims=True) * unit
        return masked(gradient, floored != 0) / norm / scale

    return Direction(unit, square / divisor, pull_back)


def softplus(x: Array) -> Array:
    """Return `log(1 + exp(x))`."""
    xp = namespace_of(x)
    return xp.logaddexp(x, xp.zeros_like(x))


def sigmoid(x: Array) -> Array:
    """Return `1 / (1 + exp(-x))`."""
    return namespace_of(x).exp(-softplus(-x))


def one_hot(labels: Array, classes: int) -> Array:
    """Return booleans with a new last axis, true at each label. One out of range has none."""
    xp = namespace_of(labels)
    return labels[..., None] == xp.arange(classes, device=device_of(labels))


def at_label(x: Array, is_label: Array, axis: Axis = -1) -> Array:
    """Return the entry of `x` that `is_label` marks, keeping `axis`."""
    return namespace_of(x).sum(masked(x, is_label), axis=axis, keepdims=True)


def nan_unless(
    is_valid: Callable[[], Array], losses: Array, gradient: Callable[[], Array]
) -> LossesAndGradient:
    """Give NaN as the loss and gradient of an example whose labels fail `is_valid()`.

    Only JAX needs this: its traced labels have no values for a check to refuse.
    """
    if type(losses) is np.ndarray or not array_api_compat.is_jax_array(losses):
        return losses, gradient
    xp, valid = namespace_of(losses), is_valid()
    good = xp.reshape(valid, losses.shape)
    # Under `jax.grad` these factors overflow, and the difference gives `inf - inf`. A factor of NaN
    # would also spoil a loss that the caller drops with `where`, whose cotangent of 0 must stay 0.
    huge = masked(xp.ones_like(losses), good, float(xp.finfo(losses.dtype).max))
    losses = (losses - masked(losses, ~good)) * huge * huge
    nans = masked(xp.zeros_like(losses), good, math.nan)
    return losses + nans, lambda: masked(gradient(), valid, math.nan)


def hinge(x: Array) -> tuple[Array, Array]:
    """Return `max(x, 0)` and its slope, which at 0 is one half, as JAX takes it."""
    xp = namespace_of(x)
    return xp.maximum(x, 0.0), (xp.sign(x) + 1) / 2
