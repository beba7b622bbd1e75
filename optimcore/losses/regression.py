"""Losses of the difference between a prediction and its target, and of the angle between them."""

from collections.abc import Callable
from typing import Any

from optimcore.arrays import validation
from optimcore.arrays.namespace import Array, Scalar, astype
from optimcore.losses import checks, stable
from optimcore.losses.checks import Axis
from optimcore.losses.gradients import with_gradient
from optimcore.losses.namespace import namespace_of


def _errors(predictions: Array, targets: Array | None, check: Callable[..., Any]) -> Array:
    predictions = checks.floating("predictions", predictions, targets)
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
    errors = _errors(predictions, targets, checks.exact_targets)
    return errors * (errors / 2), lambda: errors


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
    xp = namespace_of(errors)
    slopes = xp.minimum(xp.maximum(errors, -delta), delta)
    return slopes * (errors - slopes / 2), lambda: slopes


@with_gradient
def log_cosh(predictions: Array, targets: Array | None = None) -> Array:
    """Return `log(cosh(predictions - targets))`, element by element.

    It takes `predictions` and `targets` as `huber_loss` does.
    """
    errors = _errors(predictions, targets, checks.targets)
    xp = namespace_of(errors)
    # Past 20 the loss is a straight line, even in float64, and `sinh` would soon overflow.
    size = xp.abs(errors)
    inner = stable.masked(errors, size < 20, 20.0)
    losses = xp.log1p(2 * xp.sinh(inner / 2) ** 2) + (size - xp.abs(inner))
    return losses, lambda: xp.tanh(errors)


def _directions(
    predictions: Array, targets: Array, epsilon: Scalar, axis: Axis, where: Array | None
) -> tuple[stable.Direction, stable.Direction, tuple[int, ...]]:
    predictions = checks.floating("predictions", predictions, targets, where)
    over = checks.axes(axis, predictions)
    targets = checks.targets("targets", targets, predictions, over)
    where = checks.mask("where", where, predictions)
    epsilon = astype(validation.non_negative("epsilon", epsilon), predictions.dtype)
    a, b = (
        stable.direction(stable.masked(x, where), over, epsilon) for x in (predictions, targets)
    )
    return a, b, over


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
    a, b, over = _directions(predictions, targets, epsilon, axis, where)
    similarity = namespace_of(a.unit).sum(a.unit * b.unit, axis=over)
    return stable.clamped(similarity, -1.0, 1.0), lambda: a.pull_back(b.unit)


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
    a, b, over = _directions(predictions, targets, epsilon, axis, where)
    # By the law of cosines, since `1 - similarity` has no digits left at a small angle.
    chord = namespace_of(a.unit).sum((a.unit - b.unit) ** 2, axis=over)
    shortfall = stable.squeezed((1 - a.squared_length) + (1 - b.squared_length), over)
    return stable.clamped((chord + shortfall) / 2, 0.0, 2.0), lambda: a.pull_back(-b.unit)
