"""Losses of the difference between a prediction and its target, and of the angle between them."""

import math
from collections.abc import Callable
from typing import Any

from optimcore.arrays import validation
from optimcore.arrays.namespace import Array, Scalar, array_namespace, astype
from optimcore.losses import checks, stable
from optimcore.losses.checks import Axis
from optimcore.losses.gradients import definition_of, with_gradient


def _errors(predictions: Array, targets: Array | None, check: Callable[..., Any]) -> Array:
    predictions = checks.floating("predictions", predictions)
    return predictions if targets is None else predictions - check("targets", targets, predictions)


@with_gradient
def squared_error(predictions: Array, targets: Array | None = None) -> Array:
    """Return `(predictions - targets)**2`, element by element.

    Args:
        predictions: An array of any shape.
        targets: An array of the same shape, or a number. `None` stands for 0.
    """
    errors = _errors(predictions, targets, checks.exact_targets)
    return errors * errors, lambda: 2 * errors


@with_gradient
def l2_loss(predictions: Array, targets: Array | None = None) -> Array:
    """Return `(predictions - targets)**2 / 2`, element by element.

    Its arguments are `squared_error`'s.
    """
    losses, gradient = definition_of(squared_error)(predictions, targets)
    return losses / 2, lambda: gradient() / 2


@with_gradient
def huber_loss(predictions: Array, targets: Array | None = None, *, delta: Scalar = 1.0) -> Array:
    """Return `e**2 / 2` for an error `e` up to `delta`, and `delta * (|e| - delta / 2)` beyond.

    Args:
        predictions: An array of any shape.
        targets: An array of the same shape, or one that the examples share. `None` stands for 0.
        delta: Where the loss turns from quadratic to linear: a number, or an array of them.
    """
    errors = _errors(predictions, targets, checks.targets)
    delta = checks.coefficient("delta", delta, errors)
    xp = array_namespace(errors)
    slopes = xp.minimum(xp.maximum(errors, -delta), delta)
    return slopes * (errors - slopes / 2), lambda: slopes


@with_gradient
def log_cosh(predictions: Array, targets: Array | None = None) -> Array:
    """Return `log(cosh(predictions - targets))`, element by element.

    It takes `predictions` and `targets` as `huber_loss` does.
    """
    errors = _errors(predictions, targets, checks.targets)
    xp = array_namespace(errors)
    return xp.logaddexp(errors, -errors) - math.log(2), lambda: xp.tanh(errors)


@with_gradient
def cosine_similarity(
    predictions: Array,
    targets: Array,
    *,
    epsilon: Scalar = 0.0,
    axis: Axis = -1,
    where: Array | None = None,
) -> Array:
    """Return `dot(a, b) / (|a| |b|)` for each prediction `a` and its target `b`.

    With no `epsilon`, a vector of zeros has a similarity of 0, and a gradient of 0.

    Args:
        predictions: Vectors along `axis`.
        targets: An array of the same shape, or one vector for all.
        epsilon: The least value of each squared norm.
        axis: The axis or axes of a vector, or `None` for all.
        where: Which elements count; it broadcasts to `predictions`.
    """
    predictions = checks.floating("predictions", predictions)
    over = checks.axes(axis, predictions)
    targets = checks.targets("targets", targets, predictions, over)
    where = checks.mask("where", where, predictions)
    epsilon = astype(validation.non_negative("epsilon", epsilon), predictions.dtype)
    xp = array_namespace(predictions)

    def normalized(vectors: Array) -> tuple[Array, Array, Array]:
        vectors = stable.masked(vectors, where)
        square = xp.sum(vectors * vectors, axis=over, keepdims=True)
        floored = xp.maximum(square, epsilon)
        norm = xp.sqrt(stable.masked(floored, floored != 0, 1.0))
        inverse_norm = stable.masked(1 / norm, floored != 0)
        return vectors * inverse_norm, inverse_norm, square

    unit, inverse_norm, square = normalized(predictions)
    unit_targets, _, _ = normalized(targets)
    similarity = xp.sum(unit * unit_targets, axis=over, keepdims=True)

    def gradient() -> Array:
        _, above_floor = stable.hinge(square - epsilon)
        return (unit_targets - above_floor * similarity * unit) * inverse_norm

    return stable.squeezed(similarity, over), gradient


@with_gradient
def cosine_distance(
    predictions: Array,
    targets: Array,
    *,
    epsilon: Scalar = 0.0,
    axis: Axis = -1,
    where: Array | None = None,
) -> Array:
    """Return `1 - cosine_similarity(predictions, targets)`, which has the same arguments."""
    similarity, gradient = definition_of(cosine_similarity)(
        predictions, targets, epsilon=epsilon, axis=axis, where=where
    )
    return 1 - similarity, lambda: -gradient()
