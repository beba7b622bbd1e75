"""What the losses share, written so that large, infinite and masked entries do no harm.

A dropped entry is replaced before it is computed with, not after: NumPy would warn of it, and
autodiff would multiply its infinite slope by zero.
"""

import math

from optimcore.arrays.namespace import Array, array_namespace, device_of
from optimcore.losses.checks import Axis


def masked(x: Array, where: Array | None, fill: float = 0.0) -> Array:
    """Return `x`, with `fill` where `where` is false. `None` masks nothing."""
    return x if where is None else array_namespace(x).where(where, x, fill)


def weighted(weights: Array, x: Array) -> Array:
    """Return `weights * x`, where a weight of 0 cancels even an infinite `x`."""
    return weights * masked(x, (weights != 0) | ~array_namespace(x).isinf(x))


def log(x: Array) -> Array:
    """Return the logarithm, and -inf at 0 without a warning."""
    return masked(array_namespace(x).log(masked(x, x != 0, 1.0)), x != 0, -math.inf)


def squeezed(x: Array, axis: Axis) -> Array:
    """Drop the axes that a reduction kept. Unlike `squeeze`, this takes `None` and `()`."""
    return array_namespace(x).sum(x, axis=axis)


def centred(x: Array, axis: Axis, where: Array | None) -> tuple[Array, Array, Array]:
    """Return the maximum, `x` less the maximum, and the sum of the exponentials of that."""
    xp = array_namespace(x)
    x = masked(x, where, -math.inf)
    peak = xp.max(x, axis=axis, keepdims=True)
    peak = masked(peak, peak != -math.inf)
    x = x - peak
    return peak, x, xp.sum(xp.exp(x), axis=axis, keepdims=True)


def logsumexp(
    x: Array, axis: Axis = -1, where: Array | None = None, keepdims: bool = False
) -> Array:
    """Return `log(sum(exp(x)))` over the entries in `where`, and -inf if there is none."""
    peak, _, total = centred(x, axis, where)
    return peak + log(total) if keepdims else squeezed(peak + log(total), axis)


def log_softmax(x: Array, axis: Axis = -1, where: Array | None = None) -> Array:
    """Return `x - logsumexp(x)`, and -inf outside `where`."""
    _, shifted, total = centred(x, axis, where)
    return shifted - array_namespace(x).log(masked(total, total != 0, 1.0))


def softplus(x: Array) -> Array:
    """Return `log(1 + exp(x))`."""
    xp = array_namespace(x)
    return xp.logaddexp(x, xp.zeros_like(x))


def sigmoid(x: Array) -> Array:
    """Return `1 / (1 + exp(-x))`."""
    return array_namespace(x).exp(-softplus(-x))


def one_hot(labels: Array, classes: int) -> Array:
    """Return booleans with a new last axis, true at each label. One out of range has none."""
    xp = array_namespace(labels)
    return labels[..., None] == xp.arange(classes, device=device_of(labels))


def at_label(x: Array, is_label: Array, axis: Axis = -1, where: Array | None = None) -> Array:
    """Return the entry of `x` that `is_label` marks, keeping `axis`; 0 for a masked example.

    A traced label cannot be checked, so one that marks nothing shows as NaN.
    """
    xp = array_namespace(x)
    found = xp.any(is_label, axis=axis, keepdims=True)
    picked = xp.sum(masked(x, is_label), axis=axis, keepdims=True)
    return masked(masked(picked, found, math.nan), where)


def hinge(x: Array) -> tuple[Array, Array]:
    """Return `max(x, 0)` and its slope, which at 0 is one half, as JAX takes it."""
    xp = array_namespace(x)
    return xp.maximum(x, 0.0), (xp.sign(x) + 1) / 2
